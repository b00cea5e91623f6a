//! A plan: what is on disk before a batch's first byte leaves.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use spool_wal::{Offset, Sequence};

use super::batch::Batch;
use super::extent::Extent;
use super::keys::Keys;
use super::link::Link;
use super::state::ServerRun;
use crate::clickhouse::{Statement, Token};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// The next rows of the log.
    Backlog,
    /// Rows of the hole that begins there, from the stream.
    Restore(Offset),
    /// Dead letters, sent again.
    Retry,
    /// Delivered rows that the table turned out not to have.
    Repair,
}

/// A plan has one token at a time. Most plans need only their first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum TokenUse {
    /// No request under it is running, and none will be made.
    None,
    /// Any request under it may have been made.
    Open,
    /// It has been given up, but a request under it may still be running.
    Spent,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// Its first token, which names it for good.
    pub id: Token,
    pub purpose: Purpose,
    pub extent: Extent,
    /// No row of it lies outside these.
    pub sequences: Range<Sequence>,

    /// Left out because they are accounted for elsewhere, as a rule as dead letters.
    pub set_aside: Keys,
    /// Answered or found under an earlier token.
    pub stored: Keys,
    /// They may be in the table, and must be looked for before they go under a token.
    pub doubted: Keys,
    /// Some doubted rows may have been sent under another `decode`, where the same item number
    /// meant another row. So a message that is only partly in the table is not completed.
    pub may_be_renumbered: bool,
    /// They are sent again although they may be in the table. They are reported as possible
    /// duplicates unless a check then finds exactly one copy.
    pub resent: Keys,
    /// Those that have been counted as possibly stored twice.
    pub reported: Keys,
    /// How many more times rows of `resent` have been sent. It is added to the next report of
    /// duplicates.
    pub further_copies: u64,
    /// So many of `stored` were found only in part, or only by a payload, which another message may
    /// have too.
    pub unsure_rows: u64,

    pub token: Token,
    pub token_use: TokenUse,
    /// The token stands for the rows before this key.
    pub cut: u64,
    pub server: String,
    pub statement: Statement,
    /// The table's fingerprint when the token was made, or when the doubted rows were sent, if
    /// known.
    pub fingerprint: Option<u64>,

    /// These five go into the receipt.
    pub home: String,
    pub server_run: Option<ServerRun>,
    /// The table's fingerprint, if it has been the same under every token so far.
    pub steady_fingerprint: Option<u64>,
    pub by_identity: bool,
    pub is_unanswered: bool,
    /// A try has failed, and none has succeeded since. Only then may it be skipped.
    pub is_stuck: bool,
}

impl Plan {
    /// From now on its rows go under `token`, to the server that `link` talks to.
    pub fn address(&mut self, token: Token, statement: Statement, link: &Link) {
        (self.token, self.token_use, self.fingerprint) =
            (token, TokenUse::Open, link.fingerprint());
        self.by_identity &= statement.by_identity;
        self.statement = statement;
        self.move_to(link.server().url());
        if self.stored.is_empty() {
            (self.home, self.server_run) = (self.statement.home.clone(), link.run().cloned());
            self.steady_fingerprint = self.fingerprint;
        } else if self.steady_fingerprint != self.fingerprint {
            self.steady_fingerprint = None;
        }
    }

    pub fn move_to(&mut self, url: &str) {
        if self.server != url && self.statement.replicated {
            // Its rows may now be on either replica, so no one server's run speaks for them.
            self.server_run = None;
        }
        url.clone_into(&mut self.server);
    }

    /// Whether `batch`, which was loaded again, has every row that the plan needs. A batch from the
    /// stream has no gaps: messages that are gone are simply left out.
    pub fn can_go_on_with(&self, batch: &Batch) -> bool {
        let mut lacking = Keys::default();
        batch
            .gaps
            .iter()
            .for_each(|gap| lacking.add_run(gap.keys.clone()));
        lacking.add_run(batch.range.end..self.extent.keys.end);
        let lacking = lacking.within(self.extent.keys.clone());
        if self.purpose == Purpose::Repair {
            lacking.without(&self.set_aside).is_empty()
        } else {
            lacking.is_empty()
        }
    }

    /// Those of `rows` that it has yet to get into the table.
    pub fn owed(&self, rows: &Keys) -> Keys {
        rows.without(&self.set_aside).without(&self.stored)
    }

    /// Whether the doubted rows can be in the table with no identity, now that it has this
    /// `fingerprint`.
    pub fn may_lack_identity(&self, fingerprint: Option<u64>) -> bool {
        let is_unaltered = self.fingerprint.is_some() && self.fingerprint == fingerprint;
        self.may_be_renumbered || !self.by_identity || !is_unaltered
    }

    pub fn resends(&self) -> bool {
        !self.resent.is_empty() || !self.reported.is_empty()
    }

    /// Those that go under the present token.
    pub fn owed_now(&self, rows: &Keys) -> Keys {
        self.owed(rows).within(0..self.cut)
    }

    /// For a token that is given up: any row that went under it may have landed.
    pub fn doubt_batch(&mut self) {
        let batch = self.owed_now(&Keys::of(self.extent.keys.clone()));
        self.doubted.add_all(&batch);
    }
}
