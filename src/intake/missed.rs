//! What the stream removed before we could take it, and how far that has been counted.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use spool_wal::Sequence;

use crate::event::{Loss, LossCause};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct Missed {
    pub expired_rows: u64,
    pub possibly_expired_rows: u64,
    pub losses: Vec<Loss>,
    /// Every message up to here has been taken, counted, or seen not to be ours.
    pub accounted: Sequence,
    /// The stream no longer has these, and they may lie in the end of the log that could not be read.
    /// They are counted once that is known.
    pub unread: Vec<Range<Sequence>>,
    pub vacant: Option<Vacant>,
}

/// Sequences that held no message when this spool began. The stream says how many, but not which.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Vacant {
    /// Those that have not been passed yet.
    pub count: u64,
    /// The stream's last sequence at that time.
    pub until: Sequence,
}

impl Missed {
    pub fn add(&mut self, loss: Loss) {
        match loss.cause {
            LossCause::Expired => self.expired_rows = self.expired_rows.saturating_add(loss.rows),
            _ => self.possibly_expired_rows = self.possibly_expired_rows.saturating_add(loss.rows),
        }
        loss.add_to(&mut self.losses);
    }

    /// An upper bound.
    pub fn unread_rows(&self) -> u64 {
        self.unread.iter().map(|range| range.end - range.start).fold(0, u64::saturating_add)
    }

    pub fn is_unread(&self, sequence: Sequence) -> bool {
        self.unread.iter().any(|range| range.contains(&sequence))
    }

    /// Notes that the log has every message of ours among `sequences` again.
    pub fn take_back(&mut self, sequences: &Range<Sequence>) {
        let around = |range: &Range<Sequence>| {
            [range.start..range.end.min(sequences.start), range.start.max(sequences.end)..range.end]
        };
        self.unread = self.unread.iter().flat_map(around).filter(|range| !range.is_empty()).collect();
    }
}

/// As it lies on disk. What is not counted yet stands among the losses, with no rows.
#[derive(Serialize, Deserialize)]
struct Stored {
    expired_rows: u64,
    possibly_expired_rows: u64,
    losses: Vec<Loss>,
    accounted: Sequence,
}

impl From<Missed> for Stored {
    fn from(missed: Missed) -> Self {
        let Missed { expired_rows, possibly_expired_rows, mut losses, accounted, unread, vacant } = missed;
        let uncounted = |cause, sequences| Loss { rows: 0, ..Loss::of_sequences(cause, "", sequences) };
        losses.extend(unread.into_iter().map(|sequences| uncounted(LossCause::CutTail, sequences)));
        if let Some(Vacant { count, until }) = vacant {
            let first = Sequence((until + 1) - Sequence(count));
            losses.push(uncounted(LossCause::Expired, first..until + 1));
        }
        Self { expired_rows, possibly_expired_rows, losses, accounted }
    }
}

impl From<Stored> for Missed {
    fn from(Stored { expired_rows, possibly_expired_rows, losses, accounted }: Stored) -> Self {
        let mut missed = Self { expired_rows, possibly_expired_rows, accounted, ..Self::default() };
        for loss in losses {
            let sequences = loss.first.sequence..loss.last.sequence + 1;
            match (loss.rows, loss.cause) {
                (0, LossCause::CutTail) => missed.unread.push(sequences),
                (0, _) => {
                    let count = sequences.end - sequences.start;
                    missed.vacant = Some(Vacant { count, until: loss.last.sequence });
                }
                _ => missed.losses.push(loss),
            }
        }
        missed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_not_counted_yet_survives_being_stored_and_is_no_loss() {
        for count in [0, 7] {
            let mut missed = Missed {
                unread: vec![Sequence(10)..Sequence(20), Sequence(30)..Sequence(31)],
                vacant: Some(Vacant { count, until: Sequence(90) }),
                ..Missed::default()
            };
            missed.add(Loss::of_sequences(LossCause::Expired, "S", Sequence(1)..Sequence(4)));
            assert_eq!(spool_wal::decode(&spool_wal::encode(&missed)).as_ref(), Some(&missed));
            assert_eq!((missed.expired_rows, missed.losses.len(), missed.unread_rows()), (3, 1, 11));
        }
    }

    #[test]
    fn taking_back_the_middle_of_a_range_leaves_its_ends() {
        let mut missed = Missed::default();
        missed.unread.push(Sequence(10)..Sequence(20));
        missed.take_back(&(Sequence(12)..Sequence(15)));
        assert_eq!(missed.unread, [Sequence(10)..Sequence(12), Sequence(15)..Sequence(20)]);
    }
}
