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
    pub most: (u64, u64),
    /// It waits for something that no later batch needs, so those may go first.
    pub may_be_passed: bool,
    /// Since when it has not moved, how often it has been put off since, and why the last time.
    pub troubled_since: Option<Instant>,
    pub waits: u32,
    pub waits_for: Option<Error>,
}

/// Whether the table is asked before a token's first insert. It can be only where rows have their identity.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FirstLook {
    None,
    /// Nothing says that the rows are there, so this is not worth waiting for a replica.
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
    /// The failures that a smaller batch might have been spared.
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
            most: (u64::MAX, u64::MAX),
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
        (self.troubled_since, self.waits, self.waits_for) = (None, 0, None);
    }

    /// How long it must still wait.
    pub fn wait(&self, now: Instant, fingerprint: Option<u64>) -> Duration {
        let hold = self.tries.hold.filter(|(_, then)| *then == fingerprint);
        hold.map_or(Duration::ZERO, |(until, _)| until.saturating_duration_since(now))
    }

    pub fn is_stuck(&self, now: Instant) -> bool {
        self.troubled_since.is_some_and(|since| now >= since + STUCK_AFTER)
    }
}
