//! An open plan in memory: its stage, its rows, and how it has fared.

use std::time::{Duration, Instant};

use super::batch::{Batch, Items};
use super::keys::Keys;
use super::machine::{Outcome, Stage};
use super::make::Made;
use super::screen::Screening;
use crate::clickhouse::{Error, Statement, Token};

/// A plan that has not moved for so long, while ClickHouse answers, is called stuck in the status.
const STUCK_AFTER: Duration = Duration::from_secs(10);

pub struct Attempt {
    pub plan: Token,
    pub stage: Stage,
    /// `None` after a start, and while it waits behind other plans.
    pub batch: Option<Batch>,
    pub first_look: FirstLook,
    /// Under the present token.
    pub tries: Tries,
    /// The most rows and payload bytes for one token, once a batch has proved too large.
    pub ceiling: Ceiling,
    /// What it waits for does not affect later batches, so those may be sent first.
    pub may_be_passed: bool,
    /// Since when it has not moved, how often it has been put off since, and why the last time.
    pub troubled_since: Option<Instant>,
    pub waits: u32,
    pub waits_for: Option<Error>,
}

#[derive(Clone, Copy)]
pub struct Ceiling {
    pub rows: u64,
    pub payload_bytes: u64,
}

impl Ceiling {
    pub const NONE: Self = Self {
        rows: u64::MAX,
        payload_bytes: u64::MAX,
    };
}

/// Whether to check the table for the rows before the first insert under a token. That is possible
/// only if the table has the identity columns.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FirstLook {
    None,
    /// The rows are probably absent, so the table is asked without waiting for a replica to catch
    /// up.
    Quick,
    Proved,
}

#[derive(Default)]
pub struct Tries {
    /// What the last look has found.
    pub present: Keys,
    /// What it has found of the messages that are there in part.
    pub present_items: Items,
    /// With the rows that it holds.
    pub block: Option<(Keys, Made)>,
    pub is_answered: bool,
    /// When a request last ended with no word from ClickHouse.
    pub unanswered_at: Option<Instant>,
    pub failures: u32,
    /// How many of the failures a smaller batch might have avoided.
    pub strains: u32,
    pub refusal: Option<Error>,
    /// Nothing is tried before this, unless the table's fingerprint changes.
    pub hold: Option<(Instant, Option<u64>)>,
    pub screening: Screening,
}

/// The next batch, made while one was in flight.
pub struct Prepared {
    pub batch: Batch,
    pub statement: Statement,
    pub block: Made,
}

impl Attempt {
    pub fn new(plan: Token, stage: Stage, batch: Option<Batch>) -> Self {
        Self {
            plan,
            stage,
            batch,
            first_look: FirstLook::Proved,
            tries: Tries::default(),
            ceiling: Ceiling::NONE,
            may_be_passed: false,
            troubled_since: None,
            waits: 0,
            waits_for: None,
        }
    }

    pub fn advance(&mut self, outcome: Outcome) {
        self.stage = self.stage.after(outcome);
    }

    pub fn note_progress(&mut self) {
        self.troubled_since = None;
        self.waits = 0;
        self.waits_for = None;
    }

    /// How long it must still wait.
    pub fn wait(&self, now: Instant, fingerprint: Option<u64>) -> Duration {
        let hold = self.tries.hold.filter(|(_, then)| *then == fingerprint);
        hold.map_or(Duration::ZERO, |(until, _)| {
            until.saturating_duration_since(now)
        })
    }

    pub fn is_stuck(&self, now: Instant) -> bool {
        self.troubled_since
            .is_some_and(|since| now >= since + STUCK_AFTER)
    }
}
