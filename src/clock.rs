//! Monotonic time, which the simulation can drive, and how long to wait before trying again.

use std::sync::Arc;
use std::time::{Duration, Instant};

#[derive(Clone)]
pub struct Clock(pub Arc<dyn Fn() -> Instant + Send + Sync>);

impl Clock {
    pub fn system() -> Self {
        Self(Arc::new(Instant::now))
    }

    pub fn now(&self) -> Instant {
        (self.0)()
    }

    pub fn since(&self, earlier: Instant) -> Duration {
        self.now().saturating_duration_since(earlier)
    }

    pub fn until(&self, later: Instant) -> Duration {
        later.saturating_duration_since(self.now())
    }
}

/// Waits that begin near 250 ms and grow, with jitter so that a fleet does not return in step.
pub fn backoff(failures: u32, longest: Duration, random: &mut fastrand::Rng) -> Duration {
    let wait = Duration::from_millis(250)
        .mul_f64(1.25_f64.powi(failures.min(40) as i32))
        .min(longest);
    wait.mul_f64(0.75 + random.f64() / 4.0)
}
