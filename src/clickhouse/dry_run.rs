//! Has the server compute what an INSERT would, in a SELECT that stores nothing.
//!
//! An error does not say which row it is about. But the server answers block by block, so the lines
//! before the error clear the rows before it. That only narrows the search: a row is named when a
//! run has failed in which every other row was cleared.

use parking_lot::Mutex;

use super::block::BlockBuilder;
use super::connection::{Connection, Data, Effort, Query};
use super::error::{Class, Error, Landed};
use super::gateway::Parameters;
use super::mapping::{self, Contents};
use super::row::Row;
use super::server::Table;
use super::settings::Profile;

/// A run of more rows than this is computed in blocks, which is far quicker than row by row.
const MAX_SINGLY_ROWS: usize = 128;
const BLOCK_ROWS: usize = 64;
/// Dry runs travel uncompressed. This stays below nginx's default limit on a body.
const MAX_RUN_BYTES: usize = 900 << 10;

/// What one search leaves for the next.
pub struct SearchHints {
    /// The table whose dry run is known to pass when given no rows.
    proven: Option<u64>,
    /// How many rows to try first.
    span: usize,
    /// Lowered when a run is too large for a proxy.
    run_bytes: usize,
}

impl Default for SearchHints {
    fn default() -> Self {
        Self {
            proven: None,
            span: usize::MAX,
            run_bytes: MAX_RUN_BYTES,
        }
    }
}

pub fn first_refused(
    connection: &Connection,
    hints: &Mutex<SearchHints>,
    profile: &Profile,
    table: &Table,
    rows: &[Row<'_>],
) -> Result<Option<(usize, String)>, Error> {
    let Some(dry_run) = &table.dry_run else {
        return Ok(None);
    };
    let search = Search::new(connection, hints, profile, table, &dry_run.refused)?;
    let mut cleared = Vec::new();
    let span = search.hints.lock().span;
    let words = search.until_refused(rows, span, &mut cleared)?;
    // Bad rows often come at regular intervals: all of them, or those of one machine among several.
    // If the next is as far away as this one was, it is the last row of the first run, and that one
    // run finds it.
    search.hints.lock().span = match words {
        Some(_) if cleared.len() < BLOCK_ROWS => cleared.len() + 1,
        Some(_) => cleared.len() * 2,
        None => span.saturating_mul(2),
    };
    Ok(words.map(|words| (cleared.len(), words)))
}

pub fn past_ttl(
    connection: &Connection,
    hints: &Mutex<SearchHints>,
    profile: &Profile,
    table: &Table,
    sql: &str,
    rows: &[Row<'_>],
) -> Result<Vec<bool>, Error> {
    let search = Search::new(connection, hints, profile, table, sql)?;
    let (mut expired, mut span) = (Vec::with_capacity(rows.len()), usize::MAX);
    loop {
        let start = expired.len();
        if search
            .until_refused(&rows[start..], span, &mut expired)?
            .is_none()
        {
            return Ok(expired);
        }
        expired.push(false);
        span = expired.len() - start;
    }
}

pub fn show(
    connection: &Connection,
    hints: &Mutex<SearchHints>,
    profile: &Profile,
    table: &Table,
    mut rows: &[Row<'_>],
) -> Result<Vec<Vec<Option<String>>>, Error> {
    let Some(dry_run) = &table.dry_run else {
        return Ok(Vec::new());
    };
    let (search, mut shown) = (
        Search::new(connection, hints, profile, table, &dry_run.shown)?,
        Vec::new(),
    );
    while !rows.is_empty() {
        let upload = search.encode(rows)?;
        rows = &rows[upload.rows_of.len().max(1)..];
        let body = connection.run(search.query(upload.data))?;
        for line in String::from_utf8_lossy(&body).lines() {
            shown.push(serde_json::from_str(line).map_err(|_| connection.asked(None).garbled())?);
        }
    }
    Ok(shown)
}

/// The settings under which a SELECT computes what the INSERT would.
pub fn parameters(
    connection: &Connection,
    profile: &Profile,
    table: &Table,
) -> Result<Parameters, Error> {
    let mut parameters = profile.for_insert(&table.statement, &connection.config.settings)?;
    // One thread keeps the rows in order.
    let ordered = [
        ("max_threads", "1"),
        ("output_format_parallel_formatting", "0"),
    ];
    let mapped = if table.statement.selects() {
        mapping::SETTINGS
    } else {
        &[]
    };
    for (name, value) in ordered.iter().chain(mapped) {
        profile.set(&mut parameters, name, value);
    }
    Ok(parameters)
}

/// Some messages as Native blocks.
#[derive(Default)]
struct Upload {
    data: Vec<u8>,
    /// How many rows each message makes.
    rows_of: Vec<usize>,
    /// How many messages share a block.
    block_messages: usize,
    /// The box itself refuses the next message.
    refusal: Option<String>,
}

struct Search<'a> {
    connection: &'a Connection,
    hints: &'a Mutex<SearchHints>,
    fingerprint: u64,
    /// Gives 0 or 1 for each row.
    sql: &'a str,
    contents: &'a Contents,
    parameters: Parameters,
}

/// The results for the rows that were cleared, and the server's words if it then refused one.
struct Run {
    results: Vec<bool>,
    refusal: Option<String>,
}

impl<'a> Search<'a> {
    fn new(
        connection: &'a Connection,
        hints: &'a Mutex<SearchHints>,
        profile: &Profile,
        table: &'a Table,
        sql: &'a str,
    ) -> Result<Self, Error> {
        let parameters = parameters(connection, profile, table)?;
        let contents = &table
            .dry_run
            .as_ref()
            .expect("its SQL is a dry run's")
            .mapping
            .selected;
        Ok(Self {
            connection,
            hints,
            fingerprint: table.fingerprint,
            sql,
            contents,
            parameters,
        })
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
            let upload = self.encode(&rows[..span.min(rows.len())])?;
            let (bytes, count, block_rows) = (
                upload.data.len(),
                upload.rows_of.len(),
                upload.block_messages,
            );
            if count == 0 {
                return Ok(upload.refusal);
            }
            let run = match self.run(upload) {
                Err(error) if error.class == Class::TooLarge && count > 1 => {
                    self.hints.lock().run_bytes = bytes / 2;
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
                // A server that holds its answer back clears nothing in a failed run. Then this
                // bisects.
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
        if self.hints.lock().proven == Some(self.fingerprint) {
            return Ok(());
        }
        if let Some(words) = self.run(Upload::default())?.refusal {
            return Err(Error::operator(
                format!("the table's expressions fail whatever the row: {words}"),
                "Correct clickhouse.columns, or the table.",
            ));
        }
        self.hints.lock().proven = Some(self.fingerprint);
        Ok(())
    }

    /// As many of `rows` as fit in one run. That is at least one, unless the box refuses the first.
    fn encode(&self, rows: &[Row<'_>]) -> Result<Upload, Error> {
        let unsent = |error| {
            Error::new(
                Class::Transient,
                Landed::Nothing,
                format!("cannot make a dry run: {error}"),
            )
        };
        let mut builder =
            BlockBuilder::new(&self.contents.inputs, &self.contents.conversion).map_err(unsent)?;
        let block_messages = if rows.len() > MAX_SINGLY_ROWS {
            BLOCK_ROWS
        } else {
            1
        };
        let (mut upload, limit) = (
            Upload {
                block_messages,
                ..Upload::default()
            },
            self.hints.lock().run_bytes,
        );
        for messages in rows.chunks(block_messages) {
            let (mut rows_of, mut refusal) = (Vec::new(), None);
            for message in messages {
                match builder.push(message).map_err(unsent)? {
                    Ok(made) => rows_of.push(made),
                    Err(words) => {
                        refusal = Some(words);
                        break;
                    }
                }
            }
            let block = builder.finish().map_err(unsent)?;
            let bytes = zstd::decode_all(block.chunks.concat().as_slice()).map_err(unsent)?;
            if upload.data.len() + bytes.len() > limit {
                match (upload.rows_of.len(), rows_of.len()) {
                    (0, 0 | 1) => {}
                    (0, _) => return self.encode(messages),
                    _ => break,
                }
            }
            upload
                .data
                .extend(if block.rows > 0 { bytes } else { Vec::new() });
            upload.rows_of.extend(rows_of);
            upload.refusal = refusal;
            if upload.refusal.is_some() {
                break;
            }
        }
        Ok(upload)
    }

    fn query(&self, rows: Vec<u8>) -> Query<'_> {
        let data = Data::External {
            format: "Native",
            structure: &self.contents.structure,
            rows,
        };
        Query {
            data,
            ..Query::new(self.sql, self.parameters.clone(), Effort::Heavy)
        }
    }

    fn run(&self, Upload { data, rows_of, .. }: Upload) -> Result<Run, Error> {
        let (count, table_rows) = (rows_of.len(), rows_of.iter().sum::<usize>());
        // An error in mid-answer costs the connection, and a single message has nothing to tell
        // before its error.
        let query = Query {
            whole_reply: count <= 1,
            ..self.query(data)
        };
        let reply = self.connection.send(query, &mut || {})?;

        let lines = reply.body.chunks_exact(2).map_while(|line| match line {
            b"0\n" => Some(false),
            b"1\n" => Some(true),
            _ => None,
        });
        let lines: Vec<bool> = lines.collect();
        // A message's result is 1 if that of each of its rows is.
        let mut rest = lines.as_slice();
        let of_messages = rows_of.iter().map_while(|rows| rest.split_off(..*rows));
        let results =
            Vec::from_iter(of_messages.map(|rows| !rows.is_empty() && !rows.contains(&false)));
        let asked = self.connection.asked(None);
        if results.len() == count && reply.body.len() == 2 * table_rows {
            return asked.success(reply).map(|_| Run {
                results,
                refusal: None,
            });
        }
        match asked.refusal(&reply) {
            error if error.class == Class::Row && results.len() < count.max(1) => Ok(Run {
                results,
                refusal: Some(error.message),
            }),
            error if error.class == Class::Row => Err(asked.garbled()),
            error => Err(error),
        }
    }
}
