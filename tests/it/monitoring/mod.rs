//! The page in Chromium, and the metrics in Prometheus. `scripts/test-monitoring` runs these.

mod browser;
mod page;
mod prometheus;
