//! What a pipeline's files say, whether they were read from disk or from a running pipeline.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::clickhouse::Level;
use crate::event::Loss;

/// Reads them from a running pipeline. It may wait for the disk, so it is never called on the data
/// path.
pub type FactsSource = Arc<dyn Fn() -> anyhow::Result<Facts> + Send + Sync>;

/// `received_rows` is always the sum of the five counts that follow it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    pub received_rows: u64,
    pub delivered_rows: u64,
    pub backlog_rows: u64,
    pub filtered_rows: u64,
    pub dead_rows: u64,
    pub lost_rows: u64,

    /// Payload bytes as published.
    pub backlog_bytes: u64,
    /// The stream timestamp of the oldest waiting row, in milliseconds since 1970.
    pub oldest_waiting_at_ms: Option<i64>,
    /// The part of the backlog whose frames are damaged, and which must be fetched from the stream.
    pub damaged_rows: u64,
    /// At most so many lie in pages that the disk cannot read, and are kept until it can.
    pub unread_rows: u64,
    /// The log's end cannot be read, and the stream has yet to tell how many rows that may be.
    pub has_unread_end: bool,
    /// Confirmed by ClickHouse, and still kept in case it takes that back.
    pub unsettled_rows: u64,
    /// Delivered, but they cannot be shown to be in the table. `verify` decides.
    pub unconfirmed_rows: u64,
    /// Why, each cause once.
    pub unconfirmed_causes: Vec<Doubt>,
    /// Sent again where nothing could tell whether the first try had landed. Over the spool's life.
    pub possibly_doubled_rows: u64,
    /// Those of them that `verify` has not cleared since.
    pub suspected_double_rows: u64,
    /// Removed from the stream before we took them.
    pub expired_rows: u64,
    /// An upper bound on more of those, where they cannot be counted.
    pub possibly_expired_rows: u64,
    /// The part of `lost_rows` that an operator discarded with `spool dead drop`.
    pub discarded_rows: u64,
    /// The most recent, oldest first.
    pub losses: Vec<Loss>,

    /// Everything in the pipeline's folder.
    pub disk_bytes: u64,
    pub segments: u64,
    /// The segments that hold waiting rows. Intake stops when this reaches `backlog_limit_bytes`.
    pub backlog_disk_bytes: u64,
    /// The part of the pipeline's share that is for segments. `None` if no flusher has run yet.
    pub backlog_limit_bytes: Option<u64>,

    pub stream: Option<String>,
    /// As `database.table`, when it was last seen.
    pub table: Option<String>,
    pub guarantee: Option<Level>,
    /// The oldest batch whose plan is on disk. If no daemon is running, it is in doubt.
    pub batch: Option<BatchFacts>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BatchFacts {
    pub rows: u64,
    pub token: String,
    pub server: String,
    /// A try has ended with no answer.
    pub in_doubt: bool,
    /// It, or a batch behind it, has not moved for a while though ClickHouse answers.
    #[serde(default)]
    pub stuck: bool,
}

/// Why rows are unconfirmed. Stored by its index, so new causes go at the end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Doubt {
    /// The server that took them has restarted, or another answers, and they cannot be looked for.
    Restarted,
    /// Another table has taken the place of the one that they went to.
    TableChanged,
    /// They are not in the table, though its server has run all the time.
    Removed,
    /// They are not in the table, and sending them again has not helped or would not be safe.
    Missing,
    /// They were found only by their payloads, which other messages may have too.
    PayloadOnly,
    /// What was known of them is gone: the checkpoint was lost, or they can no longer be read.
    Forgotten,
    /// The query for them keeps failing, or a replica does not catch up. It is tried again.
    Unchecked,
}

/// Completes "the rows may be missing from the table, because".
impl std::fmt::Display for Doubt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Restarted => "ClickHouse has restarted or changed since it took them",
            Self::TableChanged => {
                "the table has been replaced, or the config names another, since they went to it"
            }
            Self::Removed => {
                "they are no longer in the table: it was emptied, they were deleted, or they are hidden"
            }
            Self::Missing => "they were not found in the table",
            Self::PayloadOnly => "the table has their payloads, but those may belong to other messages",
            Self::Forgotten => "spool no longer has what it needs to check them",
            Self::Unchecked => "the query that checks them keeps failing",
        })
    }
}
