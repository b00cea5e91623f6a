//! Has the server compute what an INSERT would, in a SELECT that stores nothing.
//!
//! An error does not say which row it is about. But the server answers block by block, so the lines before
//! the error clear the rows before it. That only narrows the search: a row is named when a run has failed
//! in which every other row was cleared.

use super::client::{Client, Data, Effort, Query};
use super::mapping::{self, Input};
use super::server::{Class, Error, Row, Table};
use super::settings::{Parameters, Profile};
use super::values::{Encoder, structure};

/// A run of more rows than this is computed in blocks, which is far quicker than row by row.
const MAX_SINGLY_ROWS: usize = 128;
const BLOCK_ROWS: usize = 64;
/// Dry runs travel uncompressed. This stays below nginx's default limit on a body.
const MAX_RUN_BYTES: usize = 900 << 10;

/// What one search leaves for the next.
pub struct Screening {
    /// The table whose dry run is known to pass when given no rows.
    proven: Option<u64>,
    /// How many rows to try first.
    span: usize,
    /// Lowered when a run is too large for a proxy.
    run_bytes: usize,
}

impl Default for Screening {
    fn default() -> Self {
        Self { proven: None, span: usize::MAX, run_bytes: MAX_RUN_BYTES }
    }
}

pub fn first_refused(
    client: &Client,
    profile: &Profile,
    table: &Table,
    rows: &[Row<'_>],
) -> Result<Option<(usize, String)>, Error> {
    let Some(dry_run) = &table.dry_run else { return Ok(None) };
    let search = Search::new(client, profile, table, &dry_run.refused)?;
    let mut cleared = Vec::new();
    let span = search.client.screening.lock().span;
    let words = search.until_refused(rows, span, &mut cleared)?;
    // Bad rows tend to come in a rhythm: all of them, or one machine's in turn. If the next is as far away
    // as this one was, it is the last row of the first run, and that one run names it.
    search.client.screening.lock().span = match words {
        Some(_) if cleared.len() < BLOCK_ROWS => cleared.len() + 1,
        Some(_) => cleared.len() * 2,
        None => span.saturating_mul(2),
    };
    Ok(words.map(|words| (cleared.len(), words)))
}

pub fn past_ttl(
    client: &Client,
    profile: &Profile,
    table: &Table,
    sql: &str,
    rows: &[Row<'_>],
) -> Result<Vec<bool>, Error> {
    let search = Search::new(client, profile, table, sql)?;
    let (mut expired, mut span) = (Vec::with_capacity(rows.len()), usize::MAX);
    loop {
        let start = expired.len();
        if search.until_refused(&rows[start..], span, &mut expired)?.is_none() {
            return Ok(expired);
        }
        expired.push(false);
        span = expired.len() - start;
    }
}

struct Search<'a> {
    client: &'a Client,
    profile: &'a Profile,
    fingerprint: u64,
    /// Gives 0 or 1 for each row.
    sql: &'a str,
    inputs: &'a [Input],
    parameters: Parameters,
}

/// The results for the rows that were cleared, and the server's words if it then refused one.
struct Run {
    results: Vec<bool>,
    refusal: Option<String>,
}

impl<'a> Search<'a> {
    fn new(client: &'a Client, profile: &'a Profile, table: &'a Table, sql: &'a str) -> Result<Self, Error> {
        let mut parameters = profile.for_insert(&table.statement, &client.config.settings)?;
        // One thread keeps the rows in order.
        let ordered = [("max_threads", "1"), ("output_format_parallel_formatting", "0")];
        let mapped = if table.statement.selects() { mapping::SETTINGS } else { &[] };
        for (name, value) in ordered.iter().chain(mapped) {
            profile.set(&mut parameters, name, value);
        }
        let inputs = table.dry_run.as_ref().map_or(&[][..], |dry_run| &dry_run.mapping.inputs);
        Ok(Self { client, profile, fingerprint: table.fingerprint, sql, inputs, parameters })
    }

    /// Adds each row's result to `results`, up to the first row that is refused.
    fn until_refused(
        &self,
        mut rows: &[Row<'_>],
        mut span: usize,
        results: &mut Vec<bool>,
    ) -> Result<Option<String>, Error> {
        // How many of the next rows are known to hold a bad one.
        let mut suspects: usize = 0;
        while !rows.is_empty() {
            let (data, count) = self.encode(&rows[..span.min(rows.len())]);
            let (bytes, block_rows) = (data.len(), if count > MAX_SINGLY_ROWS { BLOCK_ROWS } else { 1 });
            let run = match self.run(data, count, block_rows) {
                Err(error) if error.class == Class::TooLarge && count > 1 => {
                    self.client.screening.lock().run_bytes = bytes / 2;
                    continue;
                }
                run => run?,
            };
            let cleared = run.results.len();
            results.extend(run.results);
            rows = &rows[cleared..];
            match run.refusal {
                Some(words) if count - cleared == 1 => {
                    self.prove_innocent_without_rows()?;
                    return Ok(Some(words));
                }
                Some(_) => {
                    suspects = count - cleared;
                    span = block_rows.min(suspects);
                }
                // A server that holds its answer back clears nothing in a failed run. Then this bisects.
                None if suspects > cleared => {
                    suspects -= cleared;
                    span = suspects.div_ceil(2);
                }
                None => (suspects, span) = (0, span.saturating_mul(8)),
            }
        }
        Ok(None)
    }

    /// An error that needs no row to appear is the table's or ours, whatever its code.
    fn prove_innocent_without_rows(&self) -> Result<(), Error> {
        if self.client.screening.lock().proven == Some(self.fingerprint) {
            return Ok(());
        }
        if let Some(words) = self.run(Vec::new(), 0, 1)?.refusal {
            return Err(Error::operator(
                format!("the table's expressions fail whatever the row: {words}"),
                "Correct clickhouse.columns, or the table.",
            ));
        }
        self.client.screening.lock().proven = Some(self.fingerprint);
        Ok(())
    }

    /// As many of `rows` as fit in one run, and at least one.
    fn encode(&self, rows: &[Row<'_>]) -> (Vec<u8>, usize) {
        let (mut data, mut encoder, limit) =
            (Vec::new(), Encoder::default(), self.client.screening.lock().run_bytes);
        for (index, row) in rows.iter().enumerate() {
            let start = data.len();
            self.inputs.iter().for_each(|&input| encoder.put(&mut data, input, row));
            if data.len() > limit && index > 0 {
                data.truncate(start);
                return (data, index);
            }
        }
        (data, rows.len())
    }

    fn run(&self, rows: Vec<u8>, count: usize, block_rows: usize) -> Result<Run, Error> {
        let mut parameters = self.parameters.clone();
        self.profile.set(&mut parameters, "max_block_size", &block_rows.to_string());
        let data = Data::External { structure: &structure(self.inputs), rows };
        // An error in mid-answer costs the connection, and a single row has nothing to tell before its error.
        let query =
            Query { data, whole_reply: count <= 1, ..Query::new(self.sql, parameters, Effort::Heavy) };
        let reply = self.client.send(query, &mut || {})?;

        let lines = reply.body.chunks_exact(2).map_while(|line| match line {
            b"0\n" => Some(false),
            b"1\n" => Some(true),
            _ => None,
        });
        let results: Vec<bool> = lines.collect();
        let asked = self.client.asked(None);
        if results.len() == count && reply.body.len() == 2 * count {
            return asked.success(reply).map(|_| Run { results, refusal: None });
        }
        match asked.refusal(&reply) {
            error if error.class == Class::Row && results.len() < count.max(1) => {
                Ok(Run { results, refusal: Some(error.message) })
            }
            error if error.class == Class::Row => Err(asked.garbled()),
            error => Err(error),
        }
    }
}
