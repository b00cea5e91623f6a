//! What intake and the flusher tell whoever watches them. Nothing that they do depends on it.

use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use spool_wal::{Group, Identity, Sequence};

pub trait Observer: Send + Sync {
    /// Called on the data path, so it must not wait for a disk or a socket.
    fn observe(&self, event: Event<'_>);
}

pub enum Event<'a> {
    /// Sent again and again: it is for the observer to notice a change.
    Condition(Side, &'a Condition),
    /// All that this side has to say about its server now. Also sent again and again.
    Findings(Side, &'a [Finding]),
    Stream(StreamView),
    Synced {
        group: &'a Group,
        took: Duration,
    },
    Inserted {
        rows: u64,
        wire_bytes: u64,
        took: Duration,
    },
    /// What an insert's messages became, and in how many rows each mapped column found no value.
    TableRows {
        rows: u64,
        missing: &'a [(&'a str, u64)],
    },
    /// They count as filtered, because `decode` makes no row of them.
    Empty {
        messages: u64,
    },
    /// One failed try.
    Failed(Failure),
    /// New dead letters, with the cause of the first.
    DeadLettered {
        rows: u64,
        cause: &'a str,
    },
    Loss(&'a Loss),
    /// Rows between these sequences are sent though an earlier try may have stored them.
    PossiblyDoubled {
        rows: u64,
        sequences: RangeInclusive<Sequence>,
    },
    /// Something that happened once and cost no row, as a sentence: a restart of ClickHouse, a
    /// repair.
    Remark(&'a str),
    /// The same, for damage to the disk.
    Damage(&'a str),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    Intake,
    Flusher,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    Nats,
    Disk,
    Transient,
    Operator,
    Row,
}

/// How one side of a pipeline is doing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    pub state: State,
    /// Why it is not flowing. May hold a server's words.
    pub reason: Option<String>,
    pub fix: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    Starting,
    Flowing,
    /// Its server is away or busy, and waiting will help.
    CutOff,
    /// Intake has no room.
    Full,
    /// A person must mend something. It then resumes by itself.
    Paused,
    /// Switched off in the config.
    Disabled,
}

impl Condition {
    pub fn of(state: State) -> Self {
        Self {
            state,
            reason: None,
            fix: None,
        }
    }

    pub fn because(state: State, reason: impl ToString) -> Self {
        Self {
            state,
            reason: Some(reason.to_string()),
            fix: None,
        }
    }

    pub fn paused(reason: impl ToString, fix: impl ToString) -> Self {
        Self {
            fix: Some(fix.to_string()),
            ..Self::because(State::Paused, reason)
        }
    }

    /// What a failure of our own files comes to.
    pub fn of_disk(error: &spool_wal::Error) -> Self {
        use spool_wal::Error;
        match error {
            Error::Full => Self::because(
                State::Full,
                "the spool has used its share of spool.max_size",
            ),
            Error::NoSpace(_) => Self {
                fix: Some("Free some space on it.".into()),
                ..Self::because(State::Full, error)
            },
            Error::NewerFormat { .. } => Self::paused(
                error,
                "Install the release of spool that wrote it, or a later one.",
            ),
            _ if error.unreadable_file().is_some() => Self::paused(
                error,
                "Check the disk (dmesg). spool keeps trying, and goes on past a page that stays unreadable.",
            ),
            _ => Self::paused(
                error,
                "Check the disk (dmesg) and the owner of the spool's files.",
            ),
        }
    }
}

/// Something that an operator should know, and what to do about it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// Whether rows are at risk, as opposed to a mere remark.
    pub warning: bool,
    pub message: String,
    pub fix: Option<String>,
}

/// What JetStream holds that we have not taken, as of a few seconds ago.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct StreamView {
    pub pending_messages: u64,
    /// How near the oldest of them is to the stream's nearest limit (age, count or bytes). At 1 it
    /// is removed.
    pub expiry_ratio: f64,
    /// What the stream's clock said.
    #[serde(skip)]
    pub now_ns: i64,
}

/// Messages that are not in the table, or may not be, and why.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Loss {
    pub cause: LossCause,
    pub rows: u64,
    pub stream: String,
    /// They lie between these two, inclusive. A timestamp that is not known is 0.
    pub first: Identity,
    pub last: Identity,
}

impl Loss {
    pub fn of_sequences(cause: LossCause, stream: &str, sequences: Range<Sequence>) -> Self {
        let at = |sequence| Identity {
            sequence,
            timestamp_ns: 0,
        };
        let (first, last) = (
            at(sequences.start),
            at(Sequence(sequences.end - Sequence(1))),
        );
        Self {
            cause,
            rows: sequences.end - sequences.start,
            stream: stream.to_owned(),
            first,
            last,
        }
    }

    /// Adds it to a bounded list, where it extends the last entry if it continues that.
    pub fn add_to(self, losses: &mut Vec<Self>) {
        const KEPT: usize = 16;
        match losses.last_mut() {
            Some(last)
                if (last.cause, &last.stream, last.last.sequence + 1)
                    == (self.cause, &self.stream, self.first.sequence) =>
            {
                last.rows += self.rows;
                last.last = self.last;
            }
            _ => losses.push(self),
        }
        losses.drain(..losses.len().saturating_sub(KEPT));
    }
}

/// Stored by its index, so new causes go at the end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LossCause {
    /// Their frames were damaged, and the stream no longer has them. Counted as lost.
    Damage,
    /// `on_full: drop_oldest` made room. Counted as lost.
    DropOldest,
    /// The oldest dead letters, deleted to make room. Counted as lost.
    DeadLettersFull,
    /// Dead letters discarded with `spool dead drop`. Counted as lost.
    DeadLettersDropped,
    /// The stream removed them before we took them. Never received, so counted apart, as expired.
    Expired,
    /// The same behind a subject filter, where `rows` is only an upper bound.
    PossiblyExpired,
    /// Recovery cut the log's tail, and the stream no longer has what followed. `rows` is an upper
    /// bound.
    CutTail,
}
