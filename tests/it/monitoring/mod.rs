//! The page in Chromium, and the metrics in Prometheus. `scripts/test-monitoring` runs these.

pub mod browser;
pub mod page;
pub mod prometheus;
