//! For how long messages have been waiting in the stream.
//!
//! It follows those that were pending at one moment until all of them are taken. That needs no
//! clock of the stream's and no request, and never gives too long a time.

use std::time::Instant;

#[derive(Default)]
pub struct Untaken(Option<Followed>);

struct Followed {
    since: Instant,
    messages: u64,
}

impl Untaken {
    pub fn note_pending(&mut self, pending_messages: u64, now: Instant) {
        let followed = self.0.get_or_insert(Followed {
            since: now,
            messages: pending_messages,
        });
        followed.messages = followed.messages.min(pending_messages);
        self.0.take_if(|followed| followed.messages == 0);
    }

    pub fn note_taken(&mut self, messages: u64) {
        if let Some(followed) = &mut self.0 {
            followed.messages = followed.messages.saturating_sub(messages);
        }
        self.0.take_if(|followed| followed.messages == 0);
    }

    pub fn seconds(&self, now: Instant) -> Option<u64> {
        self.0
            .as_ref()
            .map(|followed| (now - followed.since).as_secs())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_stream_that_always_has_a_few_messages_pending_is_not_behind() {
        let (mut keeping_up, mut behind, start) =
            (Untaken::default(), Untaken::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        for second in 0..60 {
            keeping_up.note_taken(100);
            keeping_up.note_pending(100, at(second));
            behind.note_taken(100);
            behind.note_pending(90_000, at(second));
        }
        assert_eq!(
            [keeping_up.seconds(at(60)), behind.seconds(at(60))],
            [Some(1), Some(60)]
        );
    }
}
