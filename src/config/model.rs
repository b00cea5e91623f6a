//! The config as the rest of the daemon sees it: checked, with defaults and overrides applied.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use url::Url;

use super::{Decode, Digest, Error, Secret};

#[derive(Debug, Clone)]
pub struct Config {
    /// Holds one folder a pipeline.
    pub dir: PathBuf,
    /// `None` when the listener is switched off.
    pub listen: Option<SocketAddr>,
    pub pipelines: Vec<Pipeline>,
    pub fleet: Option<Fleet>,
    pub digest: Digest,
    /// What was accepted but deserves a word, such as a key that has no effect.
    pub notices: Vec<String>,
}

impl Config {
    pub fn pipeline(&self, name: &str) -> Option<&Pipeline> {
        self.pipelines.iter().find(|pipeline| pipeline.name == name)
    }

    /// The pipeline of that name, or all of them.
    pub fn select(&self, name: Option<&str>) -> Result<Vec<&Pipeline>, Error> {
        let Some(name) = name else {
            return Ok(self.pipelines.iter().collect());
        };
        match self.pipeline(name) {
            Some(pipeline) => Ok(vec![pipeline]),
            None => {
                let names: Vec<_> = self
                    .pipelines
                    .iter()
                    .map(|pipeline| pipeline.name.as_str())
                    .collect();
                Err(Error::new(format!(
                    "the config has no pipeline {name:?}; it has: {}",
                    names.join(", ")
                )))
            }
        }
    }
}

/// How this box reports on itself.
#[derive(Debug, Clone, PartialEq)]
pub struct Fleet {
    /// Its table is the one for reports.
    pub server: ClickHouse,
    pub name: String,
    pub every: Duration,
    pub labels: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Pipeline {
    /// Safe as a folder name and as a metric label.
    pub name: String,
    pub dir: PathBuf,
    /// This pipeline's part of `spool.max_size`.
    pub share_bytes: u64,
    pub sync_interval: Duration,
    pub retain: Duration,
    pub on_full: OnFull,
    pub nats: Nats,
    pub clickhouse: ClickHouse,
    pub drop: Vec<DropRule>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnFull {
    Block,
    DropOldest,
}

/// Which rows go first while there is a backlog.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CatchUp {
    OldestFirst,
    LiveFirst,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Nats {
    /// Never hold credentials: those in a URL are moved to `login`.
    pub urls: Vec<Url>,
    pub stream: String,
    /// Empty for the whole stream.
    pub subjects: Vec<String>,
    pub consumer: String,
    pub start: Start,
    pub domain: Option<String>,
    pub login: NatsLogin,
    pub tls: Option<Tls>,
}

/// Where a new spool begins when there is no consumer to take over.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Start {
    All,
    New,
    Sequence(u64),
    Time(jiff::Timestamp),
}

#[derive(Debug, Clone, PartialEq)]
pub enum NatsLogin {
    None,
    Password { user: String, password: Secret },
    Token(Secret),
    NkeyFile(PathBuf),
    CredsFile(PathBuf),
}

/// A URL, which may hold a password.
#[derive(Debug, Clone)]
pub struct Proxy(pub SecretString);

impl PartialEq for Proxy {
    fn eq(&self, other: &Self) -> bool {
        self.0.expose_secret() == other.0.expose_secret()
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Tls {
    pub ca_file: Option<PathBuf>,
    /// The client's certificate and key.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// For a NATS server that says nothing before the TLS handshake.
    pub handshake_first: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ClickHouse {
    pub enabled: bool,
    /// Replicas, in order of preference. Never hold credentials or a query; the path ends in `/`.
    pub urls: Vec<Url>,
    pub database: String,
    /// Empty only when `enabled` is false and the config names no table.
    pub table: String,
    pub user: Option<String>,
    pub password: Option<Secret>,
    pub tls: Option<Tls>,
    pub proxy: Option<Proxy>,
    pub settings: BTreeMap<String, String>,
    pub max_bytes_per_second: Option<u64>,
    pub catch_up: CatchUp,
    pub batch_rows: usize,
    pub batch_interval: Duration,
    pub decode: Decode,
    pub columns: Columns,
}

/// How a payload becomes a row.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Columns {
    /// Byte for byte into one String column.
    Raw,
    /// Each column from the top-level field of its name.
    ByName,
    Mapped(Vec<(String, ColumnSource)>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ColumnSource {
    Path(Vec<String>),
    /// An expression over `payload`, `subject`, `document` and `element`.
    Sql(String),
    /// The index or key of the element after so many steps of `decode.split`.
    Key(usize),
    Value(String),
    Header(String),
    /// A token, from 1, or from -1 for the last.
    Subject(i32),
}

/// Names rows that are counted and not inserted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DropRule {
    Field {
        path: Vec<String>,
        equals: serde_json::Value,
    },
    /// A NATS subject, with wildcards.
    Subject(String),
}
