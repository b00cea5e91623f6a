//! Waiting on conditions, so that no test depends on the speed of the machine.

use std::fmt::{Debug, Display};
use std::time::{Duration, Instant};

/// How long a wait may last before the test fails: 60 s, or `SPOOL_TEST_PATIENCE` seconds.
pub fn patience() -> Duration {
    let seconds = std::env::var("SPOOL_TEST_PATIENCE").map_or(60, |text| {
        text.parse()
            .expect("SPOOL_TEST_PATIENCE must be a number of seconds")
    });
    Duration::from_secs(seconds)
}

/// Waits until `condition` holds. `what` completes "gave up waiting until …".
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_until_ok(what, || {
        if condition() {
            Ok(())
        } else {
            Err("it never did")
        }
    });
}

/// Waits until `look` gives `expected`. A failure shows what it gave last.
#[track_caller]
pub fn wait_for<T: PartialEq + Debug>(what: &str, expected: T, mut look: impl FnMut() -> T) {
    wait_until_ok(&format!("{what} is {expected:?}"), || match look() {
        seen if seen == expected => Ok(()),
        seen => Err(format!("it is {seen:?}")),
    });
}

/// Waits until `attempt` succeeds, and returns its value. A failure shows its last error.
#[track_caller]
pub fn wait_until_ok<T, E: Display>(what: &str, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let started = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) if started.elapsed() > patience() => {
                panic!(
                    "gave up after {:?} waiting until {what}: {error:#}",
                    patience()
                )
            }
            // Looking less often as time passes keeps short waits sharp and long ones cheap.
            Err(_) => std::thread::sleep(
                (started.elapsed() / 10)
                    .clamp(Duration::from_millis(5), Duration::from_millis(100)),
            ),
        }
    }
}
