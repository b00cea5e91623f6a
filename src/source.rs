//! Where a frame's records came from. Every frame says so, and so can be fetched again on its neighbours' word.

use serde::{Deserialize, Serialize};
use spool_wal::Sequence;

use crate::config::filter::subject_matches;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    pub stream: String,
    /// Empty for the whole stream.
    pub subjects: Vec<String>,
    /// Where this spool began to read the stream.
    pub start: Sequence,
}

impl Source {
    /// A source that cannot be read has no stream: its records are still delivered.
    pub fn decode(bytes: &[u8]) -> Self {
        spool_wal::decode(bytes).unwrap_or_default()
    }

    pub fn takes(&self, subject: &[u8]) -> bool {
        self.subjects.is_empty() || self.subjects.iter().any(|pattern| subject_matches(pattern, subject))
    }
}
