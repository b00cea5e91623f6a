//! The checkpoint of format version 1. These types are frozen: the order of their fields is the
//! format.
//!
//! The types that they borrow are the same in every version, and the recorded spools in
//! `tests/fixtures` fail if one of those changes.

use std::ops::Range;

use serde::Deserialize;
use spool_wal::{Identity, Offset, Tail};

use crate::clickhouse::{Input, Level, Tiebreaker, Token};
use crate::event::Loss;
use crate::flusher::dead::Sent;
use crate::flusher::extent::{Extent, Rules};
use crate::flusher::keys::Keys;
use crate::source::Source;

#[derive(Deserialize)]
pub struct Ledger {
    pub tail: Tail,
    pub delivered: Offset,
    pub settled: Mark,
    pub forgotten_until: Offset,
    pub plan: Option<Plan>,
    pub is_paused_on_plan: bool,
    pub holes: Vec<Hole>,
    pub dropped: Vec<Stretch>,
    pub trail: Vec<Stretch>,
    pub dead: DeadMarks,
    pub filtered_rows: u64,
    pub lost_rows: u64,
    pub discarded_rows: u64,
    pub possibly_doubled_rows: u64,
    pub losses: Vec<Loss>,
    pub unconfirmed: Option<Range<Offset>>,
    pub table: Option<Table>,
    pub server_start: Option<(String, i64)>,
    pub hides_rows: bool,
    pub last_repair: u64,
    pub log_limit_bytes: u64,
}

#[derive(Deserialize)]
pub struct Mark {
    pub offset: Offset,
    pub after: Identity,
}

#[derive(Deserialize)]
pub struct DeadMarks {
    pub tail: Tail,
    pub delivered: Offset,
    pub settled: Offset,
    pub retry_until: Offset,
}

#[derive(Deserialize)]
pub struct Hole {
    pub offsets: Range<Offset>,
    pub rows: u64,
    pub dead_rows: u64,
    pub extent: Extent,
    pub tried: Option<Sent>,
}

#[derive(Deserialize)]
pub struct Stretch {
    pub offsets: Range<Offset>,
    pub source: Source,
    pub first: Identity,
    pub last: Identity,
    pub rules: Rules,
    pub sent: Sent,
}

#[derive(Deserialize)]
pub struct Table {
    pub name: String,
    pub home: String,
    pub level: Level,
    pub by_identity: bool,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
pub enum Purpose {
    Backlog,
    Restore,
    Retry,
    Repair,
}

#[derive(Deserialize)]
pub struct Plan {
    pub purpose: Purpose,
    pub extent: Extent,
    pub cut: u64,
    pub set_aside: Keys,
    pub found: Keys,
    pub server: String,
    pub statement: Statement,
    pub token: Token,
}

#[derive(Deserialize)]
pub struct Statement {
    pub database: String,
    pub table: String,
    pub home: String,
    pub sql: String,
    pub fields: Vec<(String, Input)>,
    pub level: Level,
    pub by_identity: bool,
    pub payload_column: Option<String>,
    pub feeds_views: bool,
    pub replicated: bool,
    pub tiebreaker: Option<Tiebreaker>,
}
