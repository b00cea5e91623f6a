//! A plan: what is on disk before a batch's first byte leaves, and which step it takes next.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use spool_wal::Identity;

use super::keys::Keys;
use crate::clickhouse::{Landed, Statement, Token};
use crate::config::DropRule;
use crate::source::Source;

/// Some rows, and where to load them from.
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

/// The `drop` rules as JSON. Rows keep the rules under which they were first planned.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Rules(String);

impl Rules {
    pub fn new(rules: &[DropRule]) -> Self {
        Self(if rules.is_empty() { String::new() } else { serde_json::to_string(rules).unwrap_or_default() })
    }

    pub fn parse(&self) -> Vec<DropRule> {
        serde_json::from_str(&self.0).unwrap_or_default()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// The next rows of the log.
    Backlog,
    /// Rows of the oldest hole, from the stream.
    Restore,
    /// Dead letters, sent again.
    Retry,
    /// Delivered rows that the table turned out not to have.
    Repair,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub purpose: Purpose,
    pub extent: Extent,
    /// The batch is the extent up to here. The rest follows under new tokens.
    pub cut: u64,
    /// Left out because they are accounted for elsewhere: as dead letters, in a hole, or as lost.
    pub set_aside: Keys,
    /// Left out because the table had them before this token was drawn.
    pub found: Keys,
    pub server: String,
    pub statement: Statement,
    pub token: Token,
}

impl Plan {
    pub fn batch(&self) -> Extent {
        Extent { keys: self.extent.keys.start..self.cut, ..self.extent.clone() }
    }
}

/// What is known of the tries under a plan's present token. It is not stored: after a start, any try may have landed.
#[derive(Debug, Clone, Copy)]
pub struct Tries {
    pub landed: Landed,
    /// The table has not been asked since rows may have reached it.
    pub owes_look: bool,
    /// ClickHouse has answered 200.
    pub is_confirmed: bool,
    /// A row was refused, and the rows from this key on have not been dry-run since.
    pub screen_from: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Look,
    Send,
    Screen {
        from: u64,
    },
    /// The token is spent and rows are missing: ClickHouse remembers a try whose rows it has lost.
    RenewToken,
    /// Rows that were just stored under a fresh token cannot be seen, so looking proves nothing here.
    GoBlind,
    Finish,
}

impl Tries {
    pub fn none(look_first: bool) -> Self {
        Self { landed: Landed::Nothing, owes_look: look_first, is_confirmed: false, screen_from: None }
    }

    pub fn unknown() -> Self {
        Self { landed: Landed::Unknown, ..Self::none(true) }
    }

    /// `has_rows` is whether any row is neither left out nor known to be in the table.
    pub fn next_step(&self, has_rows: bool, can_look: bool) -> Step {
        match self {
            _ if !has_rows => Step::Finish,
            Self { owes_look: true, .. } if can_look => Step::Look,
            Self { is_confirmed: true, .. } if !can_look => Step::Finish,
            Self { is_confirmed: true, landed: Landed::Nothing, .. } => Step::GoBlind,
            Self { is_confirmed: true, .. } => Step::RenewToken,
            Self { screen_from: Some(from), .. } => Step::Screen { from: *from },
            _ => Step::Send,
        }
    }
}
