//! [`Server`] over HTTP, and the further requests of `preview`, `replay` and the fleet.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use reqwest::Method;
use reqwest::header::{self, HeaderMap, HeaderValue};
use tokio::runtime::Handle;
use url::Url;

use super::block::{Block, BlockBuilder, compress};
use super::connection::{Connection, Data, Effort, Query, Rows};
use super::describe::Described;
use super::dry_run::SearchHints;
use super::error::{Class, Error, Landed};
use super::gateway::TOKEN;
use super::key::Key;
use super::look::Look;
use super::row::{Row, Sought};
use super::server::{Among, Pulse, Server, Session, Table, Token};
use super::statement::Statement;
use super::tally::Tally;
use super::throttle::Throttle;
use super::{describe, dry_run, look, replica};
use crate::config;

/// One ClickHouse server. Calls block, so they must come from outside the runtime.
pub struct Client {
    connection: Connection,
    described: Mutex<Described>,
    hints: Mutex<SearchHints>,
}

impl Client {
    /// One for each URL. They share `max_bytes_per_second`. The runtime must have threads of its
    /// own.
    pub fn new(config: &config::ClickHouse, runtime: Handle) -> Vec<Self> {
        let throttle = Arc::new(Throttle::new(config.max_bytes_per_second));
        let client = |url: &Url| Self {
            connection: Connection::new(config, url, runtime.clone(), throttle.clone()),
            described: Mutex::new(Described::nothing(config)),
            hints: Mutex::default(),
        };
        config.urls.iter().map(client).collect()
    }

    /// The mapped columns of the rows that `rows` would become, as text. Nothing is stored.
    pub fn show(&self, table: &Table, rows: &[Row<'_>]) -> Result<Vec<Vec<Option<String>>>, Error> {
        self.connection
            .call(|profile| dry_run::show(&self.connection, &self.hints, profile, table, rows))
    }

    /// The key of each row of each of `messages`. One that does not fit the table has none.
    pub fn keys_of(
        &self,
        table: &Table,
        key: &Key,
        messages: &[Row<'_>],
    ) -> Result<Vec<Vec<u64>>, Error> {
        let unsent = |error| {
            Error::new(
                Class::Transient,
                Landed::Nothing,
                format!("cannot make a block: {error}"),
            )
        };
        let contents = &table
            .dry_run
            .as_ref()
            .expect("a key was made of it")
            .mapping
            .selected;
        let mut builder =
            BlockBuilder::new(&contents.inputs, &contents.conversion).map_err(unsent)?;
        let mut rows_of = Vec::with_capacity(messages.len());
        for message in messages {
            rows_of.push(builder.push(message).map_err(unsent)?.unwrap_or(0));
        }
        let block = builder.finish().map_err(unsent)?;
        if block.rows == 0 {
            return Ok(vec![Vec::new(); messages.len()]);
        }
        let body = self.connection.call(|profile| {
            let rows = zstd::decode_all(block.chunks.concat().as_slice()).map_err(unsent)?;
            let data = Data::External {
                format: "Native",
                structure: &contents.structure,
                rows,
            };
            let parameters = dry_run::parameters(&self.connection, profile, table)?;
            self.connection.run(Query {
                data,
                ..Query::new(&key.dry_run_sql, parameters, Effort::Bulky)
            })
        })?;
        let hashes = String::from_utf8_lossy(&body)
            .lines()
            .map(str::parse)
            .collect::<Result<Vec<u64>, _>>();
        let hashes = hashes
            .ok()
            .filter(|hashes| hashes.len() == block.rows && body.ends_with(b"\n"));
        let mut hashes = hashes
            .ok_or_else(|| self.connection.asked(None).garbled())?
            .into_iter();
        Ok(rows_of
            .into_iter()
            .map(|rows| hashes.by_ref().take(rows).collect())
            .collect())
    }

    /// How many rows the table has of each of `hashes`. This scans the key's columns.
    pub fn count_keys(
        &self,
        statement: &Statement,
        key: &Key,
        hashes: &[u64],
        (among, session): (Among, Option<Session>),
    ) -> Result<Vec<u32>, Error> {
        self.look(statement, session, |look| {
            look.hashes(&key.hash_sql, "1", hashes, among)
        })
    }

    pub fn count_rows(
        &self,
        statement: &Statement,
        (among, session): (Among, Option<Session>),
    ) -> Result<u64, Error> {
        self.look(statement, session, |look| look.rows(among))
    }

    /// One request, with no token and no setting. It works where a pipeline pauses because those do
    /// not arrive.
    pub fn insert_plainly(&self, sql: &str, rows: &[u8]) -> Result<(), Error> {
        let unsent =
            |error| Error::new(Class::Transient, Landed::Nothing, format!("zstd: {error}"));
        let body: Bytes = compress(&[sql.as_bytes(), b"\n", rows].concat()).map_err(unsent)?;
        let headers =
            HeaderMap::from_iter([(header::CONTENT_ENCODING, HeaderValue::from_static("zstd"))]);
        let reply = self
            .connection
            .send_plainly(Method::POST, "", headers, vec![body])?;
        self.connection.asked(None).success(reply).map(drop)
    }

    /// Runs a SELECT whose one column, `r`, is an array of `N` strings, and has `parse` read each
    /// row.
    pub fn select<const N: usize, T>(
        &self,
        select: &str,
        parse: impl Fn([String; N]) -> Option<T>,
    ) -> Result<Vec<T>, Error> {
        let rows = self.connection.call(|profile| {
            self.connection
                .rows(select, profile.for_catalog(), Effort::Bulky)
        })?;
        let parsed = rows.into_iter().map(|row| parse(row.try_into().ok()?));
        parsed
            .collect::<Option<_>>()
            .ok_or_else(|| self.connection.asked(None).garbled())
    }

    /// Runs one query for rows of `statement`'s table.
    fn look<T>(
        &self,
        statement: &Statement,
        session: Option<Session>,
        query: impl FnOnce(Look<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.connection
            .call(|profile| query(Look::new(&self.connection, profile, statement, session)?))
    }
}

impl Server for Client {
    fn url(&self) -> &str {
        self.connection.url()
    }

    fn ping(&self) -> Result<(), Error> {
        let reply =
            self.connection
                .send_plainly(Method::GET, "ping", HeaderMap::new(), Vec::new())?;
        // A gateway need not know this path. It answers with a 5xx when its servers are away.
        if reply.status < 500 {
            Ok(())
        } else {
            Err(self.connection.asked(None).refusal(&reply))
        }
    }

    fn pulse(&self) -> Result<Pulse, Error> {
        let sql = format!(
            "SELECT [toString(uptime()),toString(toUnixTimestamp(now())),hostName(),toString({})] AS r",
            self.described.lock().fingerprint_sql()
        );
        let parse = |rows: Rows| {
            let [uptime, now, host, fingerprint] =
                <[String; 4]>::try_from(rows.into_iter().next()?).ok()?;
            let (uptime, now) = (uptime.parse::<u32>().ok()?, now.parse::<u32>().ok()?);
            Some(Pulse {
                uptime_seconds: uptime.into(),
                started_at: i64::from(now) - i64::from(uptime),
                host,
                fingerprint: fingerprint.parse().ok()?,
            })
        };
        let pulse = self.connection.call(|profile| {
            parse(
                self.connection
                    .rows(&sql, profile.for_catalog(), Effort::Light)?,
            )
            .ok_or_else(|| self.connection.asked(None).garbled())
        })?;
        self.connection.note_uptime(pulse.uptime_seconds);
        Ok(pulse)
    }

    fn describe(&self) -> Result<Table, Error> {
        self.connection.call(|profile| {
            self.connection
                .table(|| describe::describe(&self.connection, profile, &self.described))
        })
    }

    fn insert(
        &self,
        statement: &Statement,
        token: Token,
        block: &Block,
        meanwhile: &mut dyn FnMut(),
    ) -> Result<(), Error> {
        let mut pending = Some(meanwhile);
        let mut once = || pending.take().into_iter().for_each(|meanwhile| meanwhile());
        let result = self.connection.call(|profile| {
            let mut parameters = profile.for_insert(statement, &self.connection.config.settings)?;
            profile.set(&mut parameters, TOKEN, &token.to_string());
            parameters.push(("query_id".to_owned(), token.to_string()));
            self.connection
                .send_insert(statement, parameters, &block.chunks, &mut once)
        });
        once();
        result
    }

    fn ensure_ended(&self, token: Token) -> Result<(), Error> {
        self.connection
            .call(|profile| look::ensure_ended(&self.connection, profile, token))
    }

    fn catch_up(&self, statement: &Statement) -> Result<Session, Error> {
        self.connection
            .call(|profile| replica::catch_up(&self.connection, profile, statement))
    }

    fn tally(
        &self,
        statement: &Statement,
        expected: &[(&str, Tally)],
    ) -> Result<Vec<Tally>, Error> {
        self.look(statement, None, |look| look.tally(expected))
    }

    fn count_identities(
        &self,
        statement: &Statement,
        sought: &[Sought],
        session: Option<Session>,
    ) -> Result<Vec<u32>, Error> {
        self.look(statement, session, |look| look.identities(sought))
    }

    fn count_payloads(
        &self,
        statement: &Statement,
        hashes: &[u64],
        among: Among,
        session: Option<Session>,
    ) -> Result<Vec<u32>, Error> {
        self.look(statement, session, |look| look.payloads(hashes, among))
    }

    fn has_rows_without_identity(
        &self,
        statement: &Statement,
        session: Option<Session>,
    ) -> Result<bool, Error> {
        self.look(statement, session, |look| look.has_rows_without_identity())
    }

    fn may_hide_rows(
        &self,
        statement: &Statement,
        session: Option<Session>,
    ) -> Result<bool, Error> {
        self.look(statement, session, |look| look.is_filtered())
    }

    fn first_refused(
        &self,
        table: &Table,
        rows: &[Row<'_>],
    ) -> Result<Option<(usize, String)>, Error> {
        self.connection.call(|profile| {
            dry_run::first_refused(&self.connection, &self.hints, profile, table, rows)
        })
    }

    fn past_ttl(&self, table: &Table, rows: &[Row<'_>]) -> Result<Vec<bool>, Error> {
        match table
            .dry_run
            .as_ref()
            .and_then(|dry_run| dry_run.expired.as_ref())
        {
            Some(sql) => self.connection.call(|profile| {
                dry_run::past_ttl(&self.connection, &self.hints, profile, table, sql, rows)
            }),
            None => Ok(vec![false; rows.len()]),
        }
    }
}
