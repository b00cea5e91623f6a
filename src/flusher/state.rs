//! What can have become of a run of rows, and the evidence that goes with it.

use std::ops::Range;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use spool_wal::Sequence;

use super::extent::Extent;
use crate::clickhouse::Tally;
use crate::event::LossCause;
use crate::facts::Doubt;

/// Rows that are in none of these states are waiting.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum State {
    /// The log lacks them. The stream may have them, or the disk may yet read.
    Damaged(Hole),
    /// They belong to an open plan.
    Planned,
    /// ClickHouse has answered for them, or they were found in the table.
    Sent(Receipt),
    /// They need no more checks, and may leave the log. Usually the audit has seen them in the
    /// table; where it cannot look, the server has run for `retain` since it took them.
    Settled,
    /// The check could not show that they are all in the table. `rows` of them are in question.
    Unconfirmed {
        doubt: Doubt,
        rows: u64,
    },
    Lost(LossCause),
}

/// What the audit needs to know of rows that were sent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    /// The table. See [`Statement::home`](crate::clickhouse::Statement::home).
    pub home: String,
    /// The server process that was last seen before the insert. `None` if the rows may have gone to
    /// another.
    pub server_run: Option<ServerRun>,
    /// The table's fingerprint at the insert, if that is known. If it has changed since, an ALTER
    /// may have dropped the rows' identity columns.
    pub fingerprint: Option<u64>,
    pub proof: Proof,
    /// Some were found on a replica with no 200. A replica can show a part for minutes and then
    /// take it back.
    pub is_unanswered: bool,
    /// How long their check has been failing, counted from when it was due, while ClickHouse
    /// answered other requests.
    pub failing_ms: u64,
    /// For rows that were repaired, which have no offsets of their own.
    pub elsewhere: Option<Repaired>,
    /// `None` in a ledger that was only read. No clock outlives the process, so each start begins
    /// the wait anew.
    #[serde(skip)]
    pub timer: Option<Timer>,
}

/// Where repaired rows were read from.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Repaired {
    pub extent: Extent,
    /// How many messages it held then, with those that needed no repair.
    pub messages: u64,
}

/// What will show that they are in the table.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Proof {
    /// The table has this count and digest. Filtered rows and dead letters are no part of it.
    Tally(Tally),
    /// A look for each row.
    Rows,
    /// They cannot be looked for, so only that the server has not restarted.
    ServerRun,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Timer {
    /// Of the last rows.
    pub sent_at: Instant,
    pub next_look: Instant,
    /// Rows that are sent until then share this receipt, which bounds the map.
    pub open_until: Instant,
}

/// One server process, from its start to its end.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServerRun {
    pub host: String,
    /// In seconds since 1970, by its own clock.
    pub started_at: i64,
}

impl ServerRun {
    /// The start is reckoned from two numbers in whole seconds, so it wavers by one.
    pub fn is(&self, other: &Self) -> bool {
        self.host == other.host && self.started_at.abs_diff(other.started_at) <= 1
    }
}

impl Receipt {
    pub fn can_share_with(&self, later: &Self) -> bool {
        let Some((ours, theirs)) = self.timer.zip(later.timer) else {
            return false;
        };
        let is_same_proof =
            std::mem::discriminant(&self.proof) == std::mem::discriminant(&later.proof);
        (&self.home, &self.server_run, self.is_unanswered)
            == (&later.home, &later.server_run, later.is_unanswered)
            && is_same_proof
            && self.elsewhere.is_none()
            && theirs.sent_at <= ours.open_until
    }

    /// One receipt for the rows of both. Where they differ, it claims no more than the earlier one.
    pub fn and(self, later: Self) -> Self {
        let proof = match (self.proof, later.proof) {
            (Proof::Tally(ours), Proof::Tally(theirs)) => Proof::Tally(ours.and(theirs)),
            (Proof::ServerRun, _) | (_, Proof::ServerRun) => Proof::ServerRun,
            _ => Proof::Rows,
        };
        let timer = self.timer.zip(later.timer).map(|(ours, theirs)| Timer {
            sent_at: ours.sent_at.max(theirs.sent_at),
            next_look: ours.next_look.min(theirs.next_look),
            open_until: ours.open_until,
        });
        Self {
            server_run: self
                .server_run
                .filter(|run| Some(run) == later.server_run.as_ref()),
            fingerprint: self
                .fingerprint
                .filter(|_| self.fingerprint == later.fingerprint),
            is_unanswered: self.is_unanswered || later.is_unanswered,
            proof,
            timer: timer.or(later.timer),
            ..self
        }
    }
}

/// How far the rows of a damaged run have been brought back.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Hole {
    /// Those not yet restored.
    pub rows: u64,
    /// Those that became dead letters. They are not among `rows`, but the stream gives them too.
    pub dead_rows: u64,
    /// What has not been fetched yet. `None` once the stream has given all it has, and the rest
    /// waits for the disk.
    pub rest: Option<Extent>,
    /// No row of it lies outside these.
    pub sequences: Range<Sequence>,
    /// Some may be in the table already.
    pub is_doubted: bool,
    /// What the stream has given so far.
    pub filtered_rows: u64,
    pub unsure_rows: u64,
    pub receipt: Option<Receipt>,
}

impl Hole {
    /// Of rows that wait for the disk.
    pub fn of(rows: u64) -> Self {
        let sequences = Range::default();
        Self {
            rows,
            dead_rows: 0,
            rest: None,
            sequences,
            is_doubted: false,
            filtered_rows: 0,
            unsure_rows: 0,
            receipt: None,
        }
    }

    pub fn is_unread(&self) -> bool {
        self.rest.is_none()
    }

    pub fn count_as_dead(&mut self, rows: u64) {
        self.rows = self.rows.saturating_sub(rows);
        self.dead_rows = self.dead_rows.saturating_add(rows);
    }

    /// Notes that the stream has given `rows`. A letter that was retried cannot be told from the
    /// rest, so the first count as the dead ones: a loss is rather overstated than hidden.
    pub fn pass(&mut self, rows: u64) {
        let buried = rows.min(self.dead_rows);
        self.dead_rows -= buried;
        self.rows = self.rows.saturating_sub(rows - buried);
    }
}
