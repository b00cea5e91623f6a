//! A range of a stream's messages, as a command's flags give it.

use std::ops::Range;

use spool_wal::{Identity, Sequence};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Selection {
    pub sequences: Range<Sequence>,
    /// In nanoseconds since 1970.
    pub times: Range<i128>,
}

impl Selection {
    pub const ALL: Self = Self {
        sequences: Sequence(0)..Sequence(u64::MAX),
        times: i128::MIN..i128::MAX,
    };

    pub fn contains(&self, message: Identity) -> bool {
        self.sequences.contains(&message.sequence)
            && self.times.contains(&i128::from(message.timestamp_ns))
    }

    pub fn may_overlap(&self, sequences: &Range<Sequence>) -> bool {
        self.sequences.start < sequences.end && sequences.start < self.sequences.end
    }
}
