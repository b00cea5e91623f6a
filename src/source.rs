//! Where a frame's records came from. Every frame says so, and so the frames around a damaged one
//! tell which messages to fetch again.

use serde::{Deserialize, Serialize};
use spool_wal::{Identity, Offset, Sequence};

use crate::config::filter::subject_matches;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    pub stream: String,
    /// Empty for the whole stream.
    pub subjects: Vec<String>,
    /// Where this spool began to read the stream.
    pub start: Sequence,
}

/// A place where the log does not go on in the stream's order: the stream went back, or rows that
/// could not be read were taken back late. Between two turns, sequences ascend.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Turn {
    /// 0 in a log that has never turned.
    pub offset: Offset,
    /// The message there.
    pub first: Identity,
    /// No message before it has a higher sequence.
    pub highest: Sequence,
    /// The offset of the turn before it.
    pub previous: Offset,
}

impl Turn {
    /// Whether `earlier` was rolled back here and `later` came afterwards, as far as their times
    /// tell. Then the stream may have another message at the sequence of `earlier`.
    pub fn separates(&self, earlier: Identity, later: Identity) -> bool {
        (self.first.sequence..=self.highest).contains(&earlier.sequence)
            && earlier.timestamp_ns < self.first.timestamp_ns
            && self.first.timestamp_ns <= later.timestamp_ns
    }
}

/// What a frame holds in its source section.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Provenance {
    pub source: Source,
    /// The last one at or before the frame.
    pub turn: Turn,
    /// Where the last frames end that intake could not read, and whose messages it does not
    /// remember.
    pub unseen_until: Offset,
    /// Whether intake has taken a message that it may have had before, and no longer remembers.
    pub may_repeat: bool,
}

impl Provenance {
    /// One that cannot be read has no stream: its records are still delivered.
    pub fn decode(bytes: &[u8]) -> Self {
        let source_alone = || {
            spool_wal::decode(bytes).map(|source| Self {
                source,
                ..Self::default()
            })
        };
        source_alone()
            .or_else(|| spool_wal::decode(bytes))
            .unwrap_or_default()
    }

    /// Most logs never turn, and their frames hold the source alone.
    pub fn encode(&self) -> Vec<u8> {
        if self.turn == Turn::default() && self.unseen_until == Offset(0) && !self.may_repeat {
            return spool_wal::encode(&self.source);
        }
        spool_wal::encode(self)
    }
}

impl Source {
    pub fn decode(bytes: &[u8]) -> Self {
        Provenance::decode(bytes).source
    }

    pub fn takes(&self, subject: &[u8]) -> bool {
        self.subjects.is_empty()
            || self
                .subjects
                .iter()
                .any(|pattern| subject_matches(pattern, subject))
    }
}
