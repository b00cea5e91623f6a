//! The log between intake and the flusher, with hints about timing. No row's safety rests on a
//! hint.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use spool_wal::{Log, Offset};

/// The most rows that intake puts in a frame.
pub const MAX_FRAME_ROWS: usize = 15_000;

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
    is_intake_behind: bool,
    starved: bool,
    news: bool,
}

impl Handoff {
    pub fn new(log: Arc<Log>) -> Arc<Self> {
        Arc::new(Self {
            log,
            hints: Mutex::default(),
            changed: Condvar::new(),
        })
    }

    fn tell(&self, change: impl FnOnce(&mut Hints)) {
        let mut hints = self.hints.lock();
        change(&mut hints);
        hints.news = true;
        self.changed.notify_all();
    }

    pub fn wake(&self) {
        self.tell(|_| {});
    }

    /// Returns early if there has been news since the last call.
    pub fn wait(&self, longest: Duration) {
        let mut hints = self.hints.lock();
        self.changed
            .wait_while_for(&mut hints, |hints| !hints.news, longest);
        hints.news = false;
    }

    pub fn appended(&self, first: Offset, arrived: Instant, is_intake_behind: bool) {
        self.tell(|hints| {
            hints.is_intake_behind = is_intake_behind;
            if hints.arrivals.len() == ARRIVALS_KEPT {
                hints.arrivals.pop_front();
            }
            hints.arrivals.push_back((first, arrived));
        });
    }

    /// When the frame that holds `offset` began to arrive. `None` if that was long ago.
    pub fn arrival(&self, offset: Offset) -> Option<Instant> {
        let arrivals = &self.hints.lock().arrivals;
        let later = arrivals.partition_point(|(first, _)| *first <= offset);
        Some(arrivals.get(later.checked_sub(1)?)?.1)
    }

    /// Whether the last frame was part of a long run, of which the stream had more.
    pub fn is_intake_behind(&self) -> bool {
        self.hints.lock().is_intake_behind
    }

    /// A burst has ended at `end`, so its tail need not wait for more.
    pub fn end_burst(&self, end: Offset) {
        self.tell(|hints| hints.burst_end = end);
    }

    pub fn burst_end(&self) -> Offset {
        self.hints.lock().burst_end
    }

    /// Intake has just failed to find room.
    pub fn starve(&self) {
        self.tell(|hints| hints.starved = true);
    }

    pub fn take_starved(&self) -> bool {
        std::mem::take(&mut self.hints.lock().starved)
    }
}
