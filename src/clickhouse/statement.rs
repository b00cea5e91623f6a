//! The INSERT for a table, and the guarantee that the table allows.

use std::io;

use serde::{Deserialize, Serialize};

use super::block::BlockBuilder;
use super::mapping::Input;
use super::row::Tiebreaker;
use crate::rows::Conversion;

/// How [`Statement::home`] begins for a Distributed table, and for one of ClickHouse Cloud.
pub(super) const DISTRIBUTED_HOME: &str = "cluster ";
pub(super) const SHARED_HOME: &str = "shared ";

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

/// All that it takes to send a batch, and to look for it later. A plan stores it, so that a retry
/// is the same request whatever has been altered or reconfigured since.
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
    /// The [`Conversion`] that fills its other columns, as JSON. Empty if there is nothing to
    /// convert.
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
        (&self.sql, &self.fields, &self.conversion)
            == (&other.sql, &other.fields, &other.conversion)
    }

    pub fn block_builder(&self) -> io::Result<BlockBuilder> {
        let conversion = match self.conversion.as_str() {
            "" => Conversion::default(),
            json => serde_json::from_str(json)?,
        };
        Ok(BlockBuilder::new(&self.fields, &conversion)?.sent_by(self.spool_id))
    }

    /// Whether a query can show that the rows were stored. With views it cannot, since a row in the
    /// table says nothing of their targets. Then only the token makes a retry safe.
    pub fn can_look(&self) -> bool {
        self.by_identity && !self.feeds_views
    }

    /// Whether a look by identity needs [`Sought::payload_hash`](super::Sought::payload_hash).
    pub fn compares_payloads(&self) -> bool {
        self.tiebreaker == Some(Tiebreaker::Payload)
    }

    /// Whether it is a table of ClickHouse Cloud, whose replicas share their storage.
    pub(super) fn is_shared(&self) -> bool {
        self.home.starts_with(SHARED_HOME)
    }

    pub fn is_distributed(&self) -> bool {
        self.home.starts_with(DISTRIBUTED_HOME)
    }

    /// Whether the rows pass through a SELECT on their way in.
    pub(super) fn selects(&self) -> bool {
        !self.sql.ends_with("`) FORMAT Native")
    }
}
