//! `max_bytes_per_second`.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Idle time that may be made up for, so that the pause between two batches does not lower the
/// rate.
const CREDIT: Duration = Duration::from_millis(100);
const LARGEST_PIECE_BYTES: u64 = 64 << 10;

pub struct Throttle {
    bytes_per_second: Option<u64>,
    free_at: Mutex<Instant>,
}

impl Throttle {
    pub fn new(bytes_per_second: Option<u64>) -> Self {
        Self {
            bytes_per_second: bytes_per_second.filter(|&rate| rate > 0),
            free_at: Instant::now().into(),
        }
    }

    /// How much to send at a time: little enough that the server never waits long for the next
    /// piece.
    pub fn piece_bytes(&self) -> usize {
        self.bytes_per_second.map_or(LARGEST_PIECE_BYTES, |rate| {
            (rate / 20).clamp(1, LARGEST_PIECE_BYTES)
        }) as usize
    }

    /// Books the link for `bytes`, and says when they may go. `None` if there is no limit.
    pub fn book(&self, bytes: usize) -> Option<Instant> {
        let takes = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second? as f64);
        let mut free_at = self.free_at.lock();
        let now = Instant::now();
        let start = (*free_at).max(now.checked_sub(CREDIT).unwrap_or(now));
        *free_at = start + takes;
        Some(start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_piece_waits_for_those_booked_before_it() {
        let throttle = Throttle::new(Some(1000));
        throttle.book(1_000_000);
        let (second, third) = (throttle.book(500).unwrap(), throttle.book(1).unwrap());
        assert_eq!(third - second, Duration::from_millis(500));
    }
}
