//! The log between intake and the flusher, with hints about timing. No row's safety rests on a hint.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use spool_wal::{Log, Offset};

const ARRIVALS_KEPT: usize = 1024;

pub struct Handoff {
    pub log: Arc<Log>,
    hints: Mutex<Hints>,
    changed: Condvar,
}

#[derive(Default)]
struct Hints {
    /// Each recent frame's first offset, and when that record arrived.
    arrivals: VecDeque<(Offset, Instant)>,
    burst_end: Offset,
    starved: bool,
    news: bool,
}

impl Handoff {
    pub fn new(log: Arc<Log>) -> Arc<Self> {
        Arc::new(Self { log, hints: Mutex::default(), changed: Condvar::new() })
    }

    fn hints(&self) -> MutexGuard<'_, Hints> {
        self.hints.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn tell(&self, change: impl FnOnce(&mut Hints)) {
        let mut hints = self.hints();
        change(&mut hints);
        hints.news = true;
        self.changed.notify_all();
    }

    pub fn wake(&self) {
        self.tell(|_| {});
    }

    /// Returns early if there has been news since the last call.
    pub fn wait(&self, longest: Duration) {
        let waited = self.changed.wait_timeout_while(self.hints(), longest, |hints| !hints.news);
        waited.unwrap_or_else(PoisonError::into_inner).0.news = false;
    }

    pub fn appended(&self, first: Offset, arrived: Instant) {
        self.tell(|hints| {
            if hints.arrivals.len() == ARRIVALS_KEPT {
                hints.arrivals.pop_front();
            }
            hints.arrivals.push_back((first, arrived));
        });
    }

    /// When the frame that holds `offset` began to arrive. `None` if that was long ago.
    pub fn arrival(&self, offset: Offset) -> Option<Instant> {
        let arrivals = &self.hints().arrivals;
        let later = arrivals.partition_point(|(first, _)| *first <= offset);
        Some(arrivals.get(later.checked_sub(1)?)?.1)
    }

    /// A burst has ended at `end`, so its tail need not wait for more.
    pub fn end_burst(&self, end: Offset) {
        self.tell(|hints| hints.burst_end = end);
    }

    pub fn burst_end(&self) -> Offset {
        self.hints().burst_end
    }

    /// Intake has just failed to find room.
    pub fn starve(&self) {
        self.tell(|hints| hints.starved = true);
    }

    pub fn take_starved(&self) -> bool {
        std::mem::take(&mut self.hints().starved)
    }
}
