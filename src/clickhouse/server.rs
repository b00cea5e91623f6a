//! What the flusher asks of a ClickHouse server, and the words it answers in.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::block::Block;
use super::error::Error;
use super::mapping::Mapping;
use super::row::{Row, Sought};
use super::statement::Statement;
use super::tally::Tally;
pub use crate::event::Finding;

/// One server, seen through blocking calls. The simulation puts a model in its place.
pub trait Server {
    /// Holds no credentials.
    fn url(&self) -> &str;

    /// Whether anything answers. It runs no query, so a service that sleeps when idle stays asleep.
    fn ping(&self) -> Result<(), Error>;

    /// One small query: which server this is, since when it runs, and whether the table has
    /// changed.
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

    /// Fails as [`Class::Unsure`](super::Class::Unsure) while the insert under `token` is still
    /// running. See [`Table::can_ask`].
    fn ensure_ended(&self, token: Token) -> Result<(), Error>;

    /// Waits a moment for a replica to fetch what the others have. A look in that session then
    /// reaches the same replica, or fails as [`Class::Unsure`](super::Class::Unsure). So does this,
    /// if the replica lags.
    fn catch_up(&self, statement: &Statement) -> Result<Session, Error>;

    /// What the table holds of `stream` within the bounds of each of `expected`, in one query.
    fn tally(&self, statement: &Statement, expected: &[(&str, Tally)])
    -> Result<Vec<Tally>, Error>;

    /// How many copies the table holds of each row.
    fn count_identities(
        &self,
        statement: &Statement,
        sought: &[Sought],
        session: Option<Session>,
    ) -> Result<Vec<u32>, Error>;

    /// The same for each [`payload_hash`](super::payload_hash). This may scan the whole table.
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
    fn may_hide_rows(&self, statement: &Statement, session: Option<Session>)
    -> Result<bool, Error>;

    /// Dry run: the first of `rows` that the table would refuse, with the server's words.
    fn first_refused(
        &self,
        table: &Table,
        rows: &[Row<'_>],
    ) -> Result<Option<(usize, String)>, Error>;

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

/// A table as one server has it now.
#[derive(Debug, Clone)]
pub struct Table {
    pub statement: Statement,
    /// Of its definition and the INSERT.
    pub fingerprint: u64,
    /// Whether [`Server::ensure_ended`] can tell. It cannot see another replica, and a gateway may
    /// replace the id that it goes by.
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
    /// The text on either side of the result in a SELECT that has all of the table's columns in
    /// scope.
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
