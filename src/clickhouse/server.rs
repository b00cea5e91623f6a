//! What the flusher asks of a ClickHouse server, and the words it answers in.

use std::{fmt, io};

use serde::{Deserialize, Serialize};
use spool_wal::{Identity, Record};

use super::block::{Block, BlockBuilder};
use super::mapping::{Input, Mapping};
use super::tally::Tally;
pub use crate::event::Finding;
use crate::rows::Conversion;

/// One server, seen through blocking calls. The simulation puts a model in its place.
pub trait Server {
    /// Holds no credentials.
    fn url(&self) -> &str;

    /// Whether anything answers. It runs no query, so a service that sleeps when idle stays asleep.
    fn ping(&self) -> Result<(), Error>;

    /// One small query: which server this is, since when it runs, and whether the table has changed.
    fn pulse(&self) -> Result<Pulse, Error>;

    /// Reads the configured table as it is now, and tries an empty INSERT into it.
    fn describe(&self) -> Result<Table, Error>;

    /// Sends one block under `token`, and runs `meanwhile` once while it is in flight.
    fn insert(
        &self,
        statement: &Statement,
        token: Token,
        block: &Block,
        meanwhile: &mut dyn FnMut(),
    ) -> Result<(), Error>;

    /// Fails as [`Class::Unsure`] while the insert under `token` is still running. See [`Table::can_ask`].
    fn ensure_ended(&self, token: Token) -> Result<(), Error>;

    /// Waits a moment for a replica to fetch what the others have. A look in that session then reaches the
    /// same replica, or fails as [`Class::Unsure`]. So does this, if the replica lags.
    fn catch_up(&self, statement: &Statement) -> Result<Session, Error>;

    /// What the table holds of `stream` within the bounds of each of `expected`, in one query.
    fn tally(&self, statement: &Statement, expected: &[(&str, Tally)]) -> Result<Vec<Tally>, Error>;

    /// How many copies the table holds of each row.
    fn count_identities(
        &self,
        statement: &Statement,
        sought: &[Sought],
        session: Option<Session>,
    ) -> Result<Vec<u32>, Error>;

    /// The same for each [`payload_hash`]. This may scan the whole table.
    fn count_payloads(
        &self,
        statement: &Statement,
        hashes: &[u64],
        among: Among,
        session: Option<Session>,
    ) -> Result<Vec<u32>, Error>;

    /// Whether any row is from before the table had its identity columns.
    fn has_rows_without_identity(
        &self,
        statement: &Statement,
        session: Option<Session>,
    ) -> Result<bool, Error>;

    /// Whether a row policy applies to our looks. It may or may not hide rows of ours.
    fn may_hide_rows(&self, statement: &Statement, session: Option<Session>) -> Result<bool, Error>;

    /// Dry run: the first of `rows` that the table would refuse, with the server's words.
    fn first_refused(&self, table: &Table, rows: &[Row<'_>]) -> Result<Option<(usize, String)>, Error>;

    /// Dry run: of which of `rows` the table's TTL keeps nothing.
    fn past_ttl(&self, table: &Table, rows: &[Row<'_>]) -> Result<Vec<bool>, Error>;
}

/// Ties requests to one server process, whatever stands in front of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Session(pub u64);

/// The rows in which a payload is looked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Among {
    AllRows,
    /// Those from before the table had its identity columns, which hold zeros there.
    RowsWithoutIdentity,
}

/// What ClickHouse's `xxHash64` gives for a String.
pub fn payload_hash(payload: &[u8]) -> u64 {
    xxhash_rust::xxh64::xxh64(payload, 0)
}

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
        Self { stream, record, items: None }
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

/// The column that tells our row from another stream's. Streams on one server share its clock, so two
/// that are published to in step do make messages with the same identity.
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

/// Names a batch to ClickHouse: its deduplication token, and the id of its query.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Token(pub [u8; 16]);

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "spool-{:032x}", u128::from_be_bytes(self.0))
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pulse {
    pub uptime_seconds: u64,
    /// When it started, in seconds since 1970 by its own clock.
    pub started_at: i64,
    /// Differs between the servers behind one load balancer.
    pub host: String,
    /// Changes when the table or a view of it is altered or replaced, even if that is undone again.
    pub fingerprint: u64,
}

/// What a table lets us promise.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Level {
    AtLeastOnce,
    Deduplicated,
    ExactlyOnce,
}

impl Level {
    pub fn name(self) -> &'static str {
        match self {
            Self::AtLeastOnce => "at-least-once",
            Self::Deduplicated => "deduplicated",
            Self::ExactlyOnce => "exactly-once",
        }
    }
}

/// All that it takes to send a batch, and to look for it later. A plan stores it, so that a retry is
/// the same request whatever has been altered or reconfigured since.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Statement {
    /// Where the rows go: the destination, if the config names a Buffer table.
    pub database: String,
    pub table: String,
    /// Equal for two servers only if they share this table's rows and tokens.
    pub home: String,
    /// The INSERT, up to and including `FORMAT Native`.
    pub sql: String,
    /// The block's columns from the envelope: the name that each is sent under, and what it holds.
    pub fields: Vec<(String, Input)>,
    /// The [`Conversion`] that fills its other columns, as JSON. Empty if there is nothing to convert.
    pub conversion: String,
    pub level: Level,
    /// The rows carry their identity, the engine keeps them as inserted, and we may SELECT.
    pub by_identity: bool,
    /// The column that holds the payload, if the engine keeps rows as inserted and we may SELECT.
    pub payload_column: Option<String>,
    /// Finding a row in the table then says nothing of the views' targets.
    pub feeds_views: bool,
    /// The replica must catch up before a look.
    pub replicated: bool,
    pub tiebreaker: Option<Tiebreaker>,
    /// The value of [`Input::Spool`]. The flusher fills it in.
    pub spool_id: u64,
}

impl Statement {
    pub fn names_spool(&self) -> bool {
        self.fields.iter().any(|(_, input)| *input == Input::Spool)
    }

    pub fn numbers_rows(&self) -> bool {
        self.fields.iter().any(|(_, input)| *input == Input::Item)
    }

    /// Whether both make the same request of the same messages.
    pub fn is_same_request(&self, other: &Self) -> bool {
        (&self.sql, &self.fields, &self.conversion) == (&other.sql, &other.fields, &other.conversion)
    }

    pub fn block_builder(&self) -> io::Result<BlockBuilder> {
        let conversion = match self.conversion.as_str() {
            "" => Conversion::default(),
            json => serde_json::from_str(json)?,
        };
        Ok(BlockBuilder::new(&self.fields, &conversion)?.sent_by(self.spool_id))
    }

    /// With views, a row in the table says nothing of their targets, so only the token can end a doubt.
    pub fn can_look(&self) -> bool {
        self.by_identity && !self.feeds_views
    }

    /// Whether a look by identity needs [`Sought::payload_hash`].
    pub fn compares_payloads(&self) -> bool {
        self.tiebreaker == Some(Tiebreaker::Payload)
    }
}

/// A table as one server has it now.
#[derive(Debug, Clone)]
pub struct Table {
    pub statement: Statement,
    /// Of its definition and the INSERT.
    pub fingerprint: u64,
    /// Whether [`Server::ensure_ended`] can tell. It cannot see another replica, and a gateway may replace
    /// the id that it goes by.
    pub can_ask: bool,
    /// Whether it deletes rows by itself.
    pub has_ttl: bool,
    /// Why the level is no higher, and whatever else endangers rows.
    pub findings: Vec<Finding>,
    /// `None` in the simulation.
    pub dry_run: Option<DryRun>,
}

/// What a dry run evaluates.
#[derive(Debug, Clone)]
pub struct DryRun {
    pub mapping: Mapping,
    /// Computes all that an INSERT would, and gives 0 for each row.
    pub(super) refused: String,
    /// Gives each row's mapped columns.
    pub(super) shown: String,
    /// Gives 1 for each row past the table's TTL. `None` if it keeps rows for ever.
    pub(super) expired: Option<String>,
    /// The text on either side of the result in a SELECT that has all of the table's columns in scope.
    pub(super) around_result: (String, String),
    /// The table's columns, each with the reason why a message does not decide its value, if so.
    pub(super) columns: Vec<(String, Option<String>)>,
    /// Whether the engine keeps rows as they are inserted.
    pub keeps_rows: bool,
    /// Whether a row's TTL depends on when it is inserted, so that `expired` never finds it past.
    pub expires_by_insert_time: bool,
}

impl DryRun {
    pub(super) fn select(&self, result: &str) -> String {
        format!("{}{result}{}", self.around_result.0, self.around_result.1)
    }
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub class: Class,
    pub landed: Landed,
    /// One line, bounded, without secrets: the server's words if it had any.
    pub message: String,
    /// What the operator can do about it.
    pub fix: Option<String>,
    /// ClickHouse's, if it took our login and then refused the query itself.
    pub code: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// Waiting helps.
    Transient,
    /// The server works, but cannot answer this yet: its replica lags, or an insert still runs.
    Unsure,
    /// Waiting may help, or a smaller batch: a cut or stalled upload, a memory limit.
    Strained,
    /// Only a smaller batch helps: 413, too many partitions.
    TooLarge,
    /// A person must mend something. Never makes a dead letter.
    Operator,
    /// Some row of the batch is at fault.
    Row,
}

/// What a failed insert may have left in the table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Landed {
    /// It never reached ClickHouse, or was turned away before any row was written.
    Nothing,
    /// ClickHouse refused a row, after it may have committed other rows.
    Others,
    /// Any row may be there.
    Unknown,
}
