//! Tells a burst of messages from a trickle. The end of a burst is synced at once. A trickle waits
//! for the sync interval, which spares the flash.

use std::time::{Duration, Instant};

use crate::jetstream::Delivery;

/// So many messages with no pause between them are a burst. A large one counts once for each KiB.
const WEIGHT: usize = 1000;
pub const PAUSE: Duration = Duration::from_millis(25);

pub struct Burst {
    weight: usize,
    /// Of the deliveries that have not been given a time yet.
    new_weight: usize,
    last_arrival: Instant,
    /// While the stream has more, silence is no pause: the server or this box is busy.
    has_more: bool,
    had_more: bool,
}

impl Burst {
    pub fn new(now: Instant) -> Self {
        Self {
            weight: 0,
            new_weight: 0,
            last_arrival: now,
            has_more: false,
            had_more: false,
        }
    }

    pub fn add(&mut self, delivery: &Delivery<'_>) {
        self.new_weight += (delivery.record.payload.len() >> 10).max(1);
        self.has_more = delivery.waiting > 0;
    }

    /// Gives a time to the deliveries that were just added.
    pub fn note_arrival(&mut self, now: Instant) {
        let has_paused = !self.had_more && now > self.last_arrival + PAUSE;
        self.had_more = self.has_more;
        if has_paused && self.weight < WEIGHT {
            self.weight = 0;
        }
        self.weight = self
            .weight
            .saturating_add(std::mem::take(&mut self.new_weight));
        self.last_arrival = now;
    }

    /// When it counts as over, unless more comes.
    pub fn ends(&self) -> Option<Instant> {
        (self.weight >= WEIGHT && !self.has_more).then(|| self.last_arrival + PAUSE)
    }

    /// Whether it is one, and the stream has more.
    pub fn goes_on(&self) -> bool {
        self.weight >= WEIGHT && self.has_more
    }

    pub fn end(&mut self) {
        self.weight = 0;
    }

    /// Call it after a sync. Nothing was received meanwhile, so that time is no pause.
    pub fn resume(&mut self, now: Instant) {
        self.last_arrival = now;
    }
}

#[cfg(test)]
mod tests {
    use spool_wal::Record;

    use super::*;

    /// Whether messages that come a second apart, each with its size and whether more wait, end as
    /// a burst.
    fn is_burst(messages: impl IntoIterator<Item = (usize, bool)>) -> bool {
        let mut now = Instant::now();
        let mut burst = Burst::new(now);
        for (bytes, has_more) in messages {
            let record = Record {
                payload: &vec![0; bytes],
                ..Record::default()
            };
            burst.add(&Delivery {
                record,
                number: 1,
                is_redelivery: false,
                waiting: has_more.into(),
                reply: "",
            });
            now += Duration::from_secs(1);
            burst.note_arrival(now);
        }
        burst.ends().is_some()
    }

    #[test]
    fn a_backlog_is_a_burst_however_slowly_it_comes_and_a_trickle_never() {
        assert!(is_burst((0..WEIGHT).rev().map(|left| (300, left > 0))));
        assert!(
            !is_burst((0..WEIGHT).map(|_| (300, true))),
            "it is not over"
        );
        assert!(!is_burst((0..2 * WEIGHT).map(|_| (300, false))));
    }

    #[test]
    fn a_few_large_messages_are_a_burst() {
        assert!(is_burst([(600 << 10, true), (600 << 10, false)]));
    }
}
