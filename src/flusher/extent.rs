//! Some rows, and where to load them from.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use spool_wal::Identity;

use crate::config::DropRule;
use crate::source::Source;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    pub origin: Origin,
    /// Offsets in a log, or sequences in a stream.
    pub keys: Range<u64>,
    pub rules: Rules,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    Log,
    DeadLetters,
    /// For rows that the log no longer has. The two identities are messages of ours at or just beyond
    /// either end, by which we know that the stream is still the one that we read.
    Stream {
        source: Source,
        left: Identity,
        right: Identity,
    },
}

impl Extent {
    pub fn in_log(keys: Range<u64>, rules: &Rules) -> Self {
        Self { origin: Origin::Log, keys, rules: rules.clone() }
    }

    /// No rule applies to them: they have passed the rules once.
    pub fn in_dead_letters(keys: Range<u64>) -> Self {
        Self { origin: Origin::DeadLetters, keys, rules: Rules::default() }
    }
}

/// The `drop` rules as JSON. Rows keep the rules under which they were planned.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Rules(pub(super) String);

impl Rules {
    pub fn new(rules: &[DropRule]) -> Self {
        Self(if rules.is_empty() { String::new() } else { serde_json::to_string(rules).unwrap_or_default() })
    }

    pub fn parse(&self) -> Vec<DropRule> {
        serde_json::from_str(&self.0).unwrap_or_default()
    }
}
