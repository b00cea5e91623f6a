//! A message as a row of the table, and what tells it from other rows.

use serde::{Deserialize, Serialize};
use spool_wal::{Identity, Record};

/// A message on its way to the table.
#[derive(Debug, Clone, Copy)]
pub struct Row<'a> {
    pub stream: &'a str,
    pub record: Record<'a>,
    /// Which of the message's rows are meant, in ascending order. `None` for all that it makes.
    pub items: Option<&'a [u32]>,
}

impl<'a> Row<'a> {
    pub fn whole(stream: &'a str, record: Record<'a>) -> Self {
        Self {
            stream,
            record,
            items: None,
        }
    }

    /// Those that a look goes by. A message whose rows are not listed has one.
    pub fn sought_items(&self) -> &'a [u32] {
        self.items.unwrap_or(&[0])
    }
}

/// A row as a look knows it: its message's identity, its item, and a hash for each [`Tiebreaker`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sought {
    pub identity: Identity,
    pub item: u32,
    pub stream_hash: u64,
    pub payload_hash: u64,
}

impl From<Row<'_>> for Sought {
    fn from(Row { stream, record, .. }: Row<'_>) -> Self {
        Self {
            identity: record.identity,
            item: 0,
            stream_hash: payload_hash(stream.as_bytes()),
            payload_hash: payload_hash(record.payload),
        }
    }
}

/// The column that tells our row from another stream's. Streams on one server share its clock, so
/// two that are published to in step do make messages with the same identity.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tiebreaker {
    Stream,
    Payload,
}

impl Tiebreaker {
    pub fn column(self) -> &'static str {
        match self {
            Self::Stream => "nats_stream",
            Self::Payload => "raw",
        }
    }
}

/// What ClickHouse's `xxHash64` gives for a String.
pub fn payload_hash(payload: &[u8]) -> u64 {
    xxhash_rust::xxh64::xxh64(payload, 0)
}
