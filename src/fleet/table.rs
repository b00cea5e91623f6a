//! The table that boxes report to.

use std::sync::atomic::{AtomicUsize, Ordering};

use serde::Serialize;
use tokio::runtime::Handle;

use super::report::Row;
use crate::clickhouse::sql::{identifier, string};
use crate::clickhouse::{Client, Error};
use crate::config;
use crate::status::Tone;

/// The `run` of a row which says that a box is forgotten.
pub const FORGOTTEN: u64 = 0;
/// Enough to find a second box of the same name beside one that restarts now and then.
const RUNS_OF_A_BOX: usize = 16;
/// Keeps a query below ClickHouse's limit on its length.
const RUNS_AT_ONCE: usize = 1_000;
const STEP_SECONDS: i64 = 600;
const DAY_SECONDS: i64 = 86_400;
const COLUMNS: &str = "box,run,pipeline,version,config_hash,labels,state,tone,headline,\
                       received_rows,delivered_rows,backlog_rows,dead_rows,lost_rows,report";

/// Sorted by time, so that the newest report of every box lies in the last few granules.
pub fn create_sql(database: &str, table: &str) -> String {
    format!(
        "CREATE TABLE IF NOT EXISTS {}.{} (
    at DateTime64(3, 'UTC') DEFAULT now64(3) CODEC(Delta, LZ4),
    box LowCardinality(String),
    run UInt64,
    pipeline LowCardinality(String),
    version LowCardinality(String),
    config_hash LowCardinality(String),
    labels Map(LowCardinality(String), String) CODEC(ZSTD),
    state LowCardinality(String),
    tone LowCardinality(String),
    headline LowCardinality(String),
    received_rows UInt64 CODEC(ZSTD),
    delivered_rows UInt64 CODEC(ZSTD),
    backlog_rows UInt64 CODEC(ZSTD),
    dead_rows UInt64 CODEC(ZSTD),
    lost_rows UInt64 CODEC(ZSTD),
    report String CODEC(ZSTD)
) ENGINE = MergeTree
PARTITION BY toDate(at)
ORDER BY at
TTL toDateTime(at) + INTERVAL 14 DAY
SETTINGS index_granularity = 1024, ttl_only_drop_parts = 1",
        identifier(database),
        identifier(table)
    )
}

pub struct StatusTable {
    /// One for each URL.
    clients: Vec<Client>,
    /// The one that answered last.
    current: AtomicUsize,
    name: String,
    quoted: String,
}

/// The reports of one process. Times are the server's, in milliseconds since 1970.
#[derive(Debug, Clone, PartialEq)]
pub struct Run {
    pub name: String,
    pub id: u64,
    pub first_ms: i64,
    pub last_ms: i64,
}

/// A box's name, and a run's id.
type RunKey = (String, u64);

/// One pipeline during [`STEP_SECONDS`].
#[derive(Serialize)]
pub struct Step {
    pipeline: String,
    start_ms: i64,
    /// The worst that it has reported.
    tone: Tone,
    headline: String,
    state: String,
    /// The most.
    backlog_rows: u64,
    /// The last report, and its totals.
    at_ms: i64,
    received_rows: u64,
    delivered_rows: u64,
}

impl StatusTable {
    pub fn new(server: &config::ClickHouse, runtime: Handle) -> Self {
        Self {
            clients: Client::new(server, runtime),
            current: AtomicUsize::new(0),
            name: format!("{}.{}", server.database, server.table),
            quoted: format!(
                "{}.{}",
                identifier(&server.database),
                identifier(&server.table)
            ),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn insert(&self, rows: &[Row]) -> Result<(), Error> {
        let lines = Vec::from_iter(
            rows.iter()
                .map(|row| serde_json::to_string(row).unwrap_or_default()),
        );
        self.insert_lines(COLUMNS, &lines.join("\n"))
    }

    /// Tries the login, the grant and the columns, and stores nothing.
    pub fn try_insert(&self) -> Result<(), Error> {
        self.insert(&[])
    }

    /// Hides what `name` has reported so far.
    pub fn forget(&self, name: &str) -> Result<(), Error> {
        self.insert_lines(
            "box,run",
            &serde_json::json!({"box": name, "run": FORGOTTEN}).to_string(),
        )
    }

    fn insert_lines(&self, columns: &str, lines: &str) -> Result<(), Error> {
        let sql = format!("INSERT INTO {} ({columns}) FORMAT JSONEachRow", self.quoted);
        self.ask("INSERT", |client| {
            client.insert_plainly(&sql, lines.as_bytes())
        })
    }

    /// The newest runs of each box, newest first, and the server's time. A report from before that
    /// clock was set back would hide all later ones, so it is passed over.
    pub(super) fn runs(&self) -> Result<(Vec<Run>, i64), Error> {
        let select = format!(
            "SELECT [toString(box),toString(run),{},{},{}] AS r FROM {} WHERE at<now()+5 GROUP BY box,run \
             ORDER BY max(at) DESC LIMIT {RUNS_OF_A_BOX} BY box",
            millis("min(at)"),
            millis("max(at)"),
            millis("now64(3)"),
            self.quoted
        );
        let runs = self.select(&select, |[name, id, first_ms, last_ms, now_ms]| {
            let run = Run {
                name,
                id: id.parse().ok()?,
                first_ms: first_ms.parse().ok()?,
                last_ms: last_ms.parse().ok()?,
            };
            Some((run, now_ms.parse::<i64>().ok()?))
        })?;
        let now_ms = runs.first().map_or_else(
            || jiff::Timestamp::now().as_millisecond(),
            |(_, now_ms)| *now_ms,
        );
        Ok((runs.into_iter().map(|(run, _)| run).collect(), now_ms))
    }

    /// The column `report` of the last rows of each of `runs`, with its box and run.
    pub(super) fn last_reports(&self, runs: &[Run]) -> Result<Vec<(RunKey, String)>, Error> {
        let mut reports = Vec::new();
        for runs in runs.chunks(RUNS_AT_ONCE) {
            let list = |item: fn(&Run) -> String| Vec::from_iter(runs.iter().map(item)).join(",");
            let select = format!(
                "SELECT [toString(box),toString(run),report] AS r FROM {} \
                 PREWHERE at IN ({}) AND (run,toUnixTimestamp64Milli(at)) IN ({})",
                self.quoted,
                list(|run| time(run.last_ms)),
                list(|run| format!("({},{})", run.id, run.last_ms)),
            );
            reports.extend(self.select(&select, |[name, id, report]| {
                Some(((name, id.parse().ok()?), report))
            })?);
        }
        Ok(reports)
    }

    pub(super) fn last_day(&self, name: &str) -> Result<Vec<Step>, Error> {
        let select = format!(
            "WITH (indexOf(['good','warning','bad'],toString(tone)),at) AS _worst,\
             intDiv(toUnixTimestamp(at),{STEP_SECONDS}) AS _step \
             SELECT [toString(pipeline),toString(_step),toString(argMax(tone,_worst)),toString(argMax(headline,_worst)),\
             toString(argMax(state,_worst)),toString(max(backlog_rows)),{},\
             toString(argMax(received_rows,at)),toString(argMax(delivered_rows,at))] AS r FROM {} \
             WHERE box={} AND run!={FORGOTTEN} AND at>now()-{DAY_SECONDS} GROUP BY pipeline,_step ORDER BY _step",
            millis("max(at)"),
            self.quoted,
            string(name)
        );
        self.select(
            &select,
            |[
                pipeline,
                step,
                tone,
                headline,
                state,
                backlog,
                at_ms,
                received,
                delivered,
            ]| {
                Some(Step {
                    pipeline,
                    start_ms: step
                        .parse::<i64>()
                        .ok()?
                        .checked_mul(STEP_SECONDS * 1_000)?,
                    tone: serde_json::from_value(tone.into()).unwrap_or(Tone::Warning),
                    headline,
                    state,
                    backlog_rows: backlog.parse().ok()?,
                    at_ms: at_ms.parse().ok()?,
                    received_rows: received.parse().ok()?,
                    delivered_rows: delivered.parse().ok()?,
                })
            },
        )
    }

    fn select<const N: usize, T>(
        &self,
        select: &str,
        parse: impl Fn([String; N]) -> Option<T>,
    ) -> Result<Vec<T>, Error> {
        self.ask("SELECT", |client| client.select(select, &parse))
    }

    /// Tries each server in turn. The advice that comes with an error is for a pipeline's table, so
    /// it is replaced.
    fn ask<T>(&self, grant: &str, ask: impl Fn(&Client) -> Result<T, Error>) -> Result<T, Error> {
        const UNKNOWN_TABLE: u32 = 60;
        /// No such column, twice, and no such table or database.
        const NOT_OUR_TABLE: [u32; 4] = [16, 47, UNKNOWN_TABLE, 81];
        const ACCESS_DENIED: u32 = 497;

        let mut tries_left = self.clients.len();
        loop {
            let current = self.current.load(Ordering::Relaxed);
            let error = match ask(&self.clients[current]) {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            self.current
                .store((current + 1) % self.clients.len(), Ordering::Relaxed);
            tries_left -= 1;
            if tries_left == 0 {
                let fix = match error.code {
                    Some(code) if NOT_OUR_TABLE.contains(&code) => {
                        Some("Create the table with the SQL that `spool fleet --sql` prints, or correct fleet.table.".into())
                    }
                    Some(ACCESS_DENIED) => Some(format!("Grant this user {grant} on {}.", self.name)),
                    Some(_) => None,
                    None => error.fix.clone(),
                };
                // The server quotes our whole query, which is no help to the reader.
                let message = match error.code {
                    Some(UNKNOWN_TABLE) => format!("ClickHouse has no table {}", self.name),
                    _ => error.message.clone(),
                };
                return Err(Error {
                    message,
                    fix,
                    ..error
                });
            }
        }
    }
}

fn millis(time: &str) -> String {
    format!("toString(toUnixTimestamp64Milli({time}))")
}

/// As a literal for the column `at`, whose zone is UTC.
fn time(ms: i64) -> String {
    let time = jiff::Timestamp::from_millisecond(ms).unwrap_or_default();
    string(&format!("{time:.3}").replace('T', " ").replace('Z', ""))
}
