//! Finds out which rows a table holds.
//!
//! A look by identity first asks for a count and a checksum of each of a few stretches of the
//! batch. That settles a stretch that is all there or all absent. Only the rows of the others are
//! sent to the server.

use std::collections::HashMap;

use super::connection::{Connection, Data, EXTERNAL, Effort, Query, unless_refused};
use super::error::{Class, Error};
use super::gateway::Parameters;
use super::replica;
use super::row::{Sought, Tiebreaker, payload_hash};
use super::server::{Among, Session, Token};
use super::settings::Profile;
use super::sql::{identifier, string};
use super::statement::Statement;
use super::tally::{Tally, row_hash};

const MAX_STRETCHES: usize = 32;
const MIN_STRETCH_ROWS: usize = 256;
const NANOSECONDS: &str = "toUnixTimestamp64Nano(nats_timestamp)";
/// The server's side of [`row_hash`], for item 0.
const IDENTITY_HASH: &str = "xxHash64(concat(reinterpretAsFixedString(nats_sequence),\
    reinterpretAsFixedString(toUnixTimestamp64Nano(nats_timestamp))))";
const HAS_NO_IDENTITY: &str =
    "(nats_sequence=0 OR nats_timestamp=fromUnixTimestamp64Nano(toInt64(0)))";
const QUERY_IS_RUNNING: u32 = 216;

/// The server refuses a `query_id` that is in use. This is a request of its own, so that the id is
/// long free again when the next insert needs it.
pub fn ensure_ended(connection: &Connection, profile: &Profile, token: Token) -> Result<(), Error> {
    let mut parameters = profile.for_query_id();
    parameters.push(("query_id".to_owned(), token.to_string()));
    match connection.run(Query::new("SELECT 1", parameters, Effort::Light)) {
        Err(error) if error.code == Some(QUERY_IS_RUNNING) => Err(Error {
            class: Class::Unsure,
            ..error
        }),
        answer => answer.map(drop),
    }
}

pub struct Look<'a> {
    connection: &'a Connection,
    statement: &'a Statement,
    table: String,
    parameters: Parameters,
    session: Option<Session>,
}

impl<'a> Look<'a> {
    pub fn new(
        connection: &'a Connection,
        profile: &Profile,
        statement: &'a Statement,
        session: Option<Session>,
    ) -> Result<Self, Error> {
        let table = format!(
            "{}.{}",
            identifier(&statement.database),
            identifier(&statement.table)
        );
        Ok(Self {
            connection,
            statement,
            table,
            parameters: profile.for_look()?,
            session,
        })
    }

    fn ask<T>(&self, ask: impl Fn(Parameters) -> Result<T, Error>) -> Result<T, Error> {
        replica::within(
            self.connection,
            (self.statement, self.session),
            self.parameters.clone(),
            ask,
        )
    }

    /// It leaves out other writers' rows as far as the table tells them apart, so it may miss rows
    /// of ours that are older than those columns. Only a look by identity can show that a row is
    /// absent.
    pub fn tally(&self, expected: &[(&str, Tally)]) -> Result<Vec<Tally>, Error> {
        let (mut names, mut sums, mut ranges) = (Vec::new(), Vec::new(), Vec::new());
        for (index, (stream, tally)) in expected.iter().enumerate() {
            let mut condition = bounds_sql(tally);
            if self.statement.tiebreaker == Some(Tiebreaker::Stream) {
                condition += &format!(" AND nats_stream={}", string(stream));
            }
            names.push(format!("({condition}) AS _in{index}"));
            sums.push(format!(
                "toString(countIf(_in{index})),toString(sumIf(_hash,_in{index}))"
            ));
            ranges.push(format!("_in{index}"));
        }
        let spool = match self.statement.names_spool() {
            true => format!("nats_spool={} AND ", self.statement.spool_id),
            false => String::new(),
        };
        let (names, sums, ranges) = (names.join(","), sums.join(","), ranges.join(" OR "));
        let select = format!(
            "WITH {} AS _hash,{names} SELECT [{sums}] AS r FROM {} WHERE {spool}({ranges})",
            self.hash_sql(),
            self.table
        );
        let numbers = self
            .ask(|parameters| self.connection.rows(&select, parameters, Effort::Heavy))?
            .concat();
        let found = numbers
            .chunks_exact(2)
            .zip(expected)
            .map(|(pair, (_, tally))| {
                Some(Tally {
                    rows: pair[0].parse().ok()?,
                    digest: pair[1].parse().ok()?,
                    ..*tally
                })
            });
        let found = found
            .collect::<Option<Vec<_>>>()
            .filter(|found| found.len() == expected.len());
        found.ok_or_else(|| self.connection.asked(None).garbled())
    }

    pub fn identities(&self, sought: &[Sought]) -> Result<Vec<u32>, Error> {
        let mut sorted = sought.to_vec();
        sorted.sort_unstable();
        sorted.dedup();
        let stretches = stretches(&sorted);
        let mut counts = HashMap::with_capacity(sorted.len());
        let mut undecided = Vec::new();
        for (&stretch, found) in stretches.iter().zip(self.summarize(&stretches)?) {
            let keys = stretch.iter().map(|message| self.key(message));
            if found == summary(keys.clone()) {
                counts.extend(keys.map(|key| (key, 1)));
            } else if found.rows > 0 {
                undecided.extend_from_slice(stretch);
            }
        }
        let keys = undecided
            .iter()
            .flat_map(|message| self.keys(message))
            .collect();
        counts.extend(self.count(
            &self.key_sql(),
            &bounds_sql(&tally_of(&undecided)),
            keys,
            Effort::Heavy,
        )?);
        let copies = |message| self.keys(message).filter_map(|key| counts.get(&key)).sum();
        Ok(sought.iter().map(copies).collect())
    }

    /// What [`Self::key_sql`] gives for the row that `message` would become today.
    fn key(&self, message: &Sought) -> u64 {
        self.hash(message)
            ^ match self.statement.tiebreaker {
                Some(Tiebreaker::Stream) => message.stream_hash,
                Some(Tiebreaker::Payload) => message.payload_hash,
                None => 0,
            }
    }

    /// That key, and the key of its row if that is older than the tiebreaker's column and so has it
    /// empty.
    fn keys(&self, message: &Sought) -> impl Iterator<Item = u64> {
        let key = self.key(message);
        let older = self
            .statement
            .tiebreaker
            .map(|_| self.hash(message) ^ payload_hash(b""));
        older.filter(|older| *older != key).into_iter().chain([key])
    }

    fn hash(&self, message: &Sought) -> u64 {
        row_hash(
            message.identity,
            if self.statement.numbers_rows() {
                message.item
            } else {
                0
            },
        )
    }

    fn hash_sql(&self) -> String {
        let factor = if self.statement.numbers_rows() {
            "*(2*toUInt64(nats_item)+1)"
        } else {
            ""
        };
        format!("({IDENTITY_HASH}{factor})")
    }

    fn key_sql(&self) -> String {
        let hash = self.hash_sql();
        match self.statement.tiebreaker.map(Tiebreaker::column) {
            Some(column) => format!("bitXor({hash},xxHash64(CAST(ifNull({column},''),'String')))"),
            None => hash,
        }
    }

    pub fn payloads(&self, hashes: &[u64], among: Among) -> Result<Vec<u32>, Error> {
        let column = self.statement.payload_column.as_deref().ok_or_else(|| {
            Error::operator(
                format!("{} has no payload column that spool may read", self.table),
                "Run `spool check` to see what the table lacks.",
            )
        })?;
        let key = format!(
            "xxHash64(CAST(assumeNotNull({0}),'String'))",
            identifier(column)
        );
        self.hashes(
            &key,
            &format!("isNotNull({})", identifier(column)),
            hashes,
            among,
        )
    }

    /// For how many of the rows that pass `filter` the expression `key` gives each of `hashes`.
    pub fn hashes(
        &self,
        key: &str,
        filter: &str,
        hashes: &[u64],
        among: Among,
    ) -> Result<Vec<u32>, Error> {
        let filter = format!("{filter} AND {}", among_sql(among));
        let counts = self.count(key, &filter, hashes.to_vec(), Effort::Scan)?;
        Ok(hashes
            .iter()
            .map(|hash| counts.get(hash).copied().unwrap_or(0))
            .collect())
    }

    pub fn rows(&self, among: Among) -> Result<u64, Error> {
        let select = format!(
            "SELECT [toString(count())] AS r FROM {} WHERE {}",
            self.table,
            among_sql(among)
        );
        let answer = self
            .ask(|parameters| self.connection.rows(&select, parameters, Effort::Scan))?
            .concat();
        answer
            .first()
            .and_then(|rows| rows.parse().ok())
            .ok_or_else(|| self.connection.asked(None).garbled())
    }

    pub fn has_rows_without_identity(&self) -> Result<bool, Error> {
        let select = format!(
            "SELECT ['1'] AS r FROM {} WHERE {HAS_NO_IDENTITY} LIMIT 1",
            self.table
        );
        Ok(!self
            .ask(|parameters| self.connection.rows(&select, parameters, Effort::Scan))?
            .is_empty())
    }

    /// A query's plan shows a row policy to a user who may not read `system.row_policies`. It shows
    /// none on an empty table, where nothing is hidden.
    pub fn is_filtered(&self) -> Result<bool, Error> {
        let sql = format!(
            "EXPLAIN actions=1 SELECT 1 FROM {} FORMAT TSVRaw",
            self.table
        );
        let plan = self.ask(|parameters| {
            self.connection
                .run(Query::new(&sql, parameters, Effort::Heavy))
        });
        let plan = unless_refused(plan)?.unwrap_or_default();
        let plan = String::from_utf8_lossy(&plan);
        // A step of the read, or one of its own.
        Ok(plan.contains("Row level filter") || plan.contains("Row-level security filter"))
    }

    /// What the table holds within the bounds of each stretch, other writers' rows included.
    fn summarize(&self, stretches: &[&[Sought]]) -> Result<Vec<Summary>, Error> {
        if stretches.is_empty() {
            return Ok(Vec::new());
        }
        let list = |value: fn(&[Sought]) -> String| {
            stretches
                .iter()
                .map(|stretch| value(stretch))
                .collect::<Vec<_>>()
                .join(",")
        };
        let firsts = list(|stretch| stretch[0].identity.sequence.to_string());
        let select = format!(
            "WITH CAST([{firsts}],'Array(UInt64)') AS _firsts,\
             indexOf(_firsts,roundDown(nats_sequence,_firsts)) AS _stretch \
             SELECT [toString(_stretch),toString(count()),toString(sum({key}))] AS r FROM {table} \
             WHERE {bounds} AND {NANOSECONDS} BETWEEN [{earliest}][_stretch] AND [{latest}][_stretch] \
             GROUP BY _stretch",
            key = self.key_sql(),
            table = self.table,
            bounds = bounds_sql(&tally_of(&stretches.concat())),
            earliest = list(|stretch| time_span(stretch).0.to_string()),
            latest = list(|stretch| time_span(stretch).1.to_string()),
        );
        let mut summaries = vec![Summary::default(); stretches.len()];
        for row in
            self.ask(|parameters| self.connection.rows(&select, parameters, Effort::Heavy))?
        {
            let mut note = || {
                let [stretch, rows, checksum] = row.as_slice() else {
                    return None;
                };
                let summary = summaries.get_mut(stretch.parse::<usize>().ok()?.checked_sub(1)?)?;
                *summary = Summary {
                    rows: rows.parse().ok()?,
                    checksum: checksum.parse().ok()?,
                };
                Some(())
            };
            note().ok_or_else(|| self.connection.asked(None).garbled())?;
        }
        Ok(summaries)
    }

    /// How many rows have each key. The answer has a line for every key, so none can go missing
    /// unseen.
    fn count(
        &self,
        key: &str,
        filter: &str,
        mut keys: Vec<u64>,
        effort: Effort,
    ) -> Result<HashMap<u64, u32>, Error> {
        if keys.is_empty() {
            return Ok(HashMap::new());
        }
        keys.sort_unstable();
        keys.dedup();
        let sql = format!(
            "SELECT toUInt32(count()-1) FROM (SELECT _key FROM {EXTERNAL} UNION ALL \
             SELECT {key} AS _key FROM {table} WHERE {filter} AND {key} GLOBAL IN (SELECT _key FROM {EXTERNAL})) \
             GROUP BY _key ORDER BY _key FORMAT TSV",
            table = self.table
        );
        let body = self.ask(|parameters| {
            let rows = keys.iter().flat_map(|key| key.to_le_bytes()).collect();
            let data = Data::External {
                format: "RowBinary",
                structure: "_key UInt64",
                rows,
            };
            self.connection.run(Query {
                data,
                ..Query::new(&sql, parameters, effort)
            })
        })?;
        let counts = String::from_utf8_lossy(&body)
            .lines()
            .map(str::parse)
            .collect::<Result<Vec<u32>, _>>();
        match counts {
            Ok(counts) if counts.len() == keys.len() && body.ends_with(b"\n") => {
                Ok(keys.into_iter().zip(counts).collect())
            }
            _ => Err(self.connection.asked(None).garbled()),
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Summary {
    rows: u64,
    checksum: u64,
}

fn summary(keys: impl ExactSizeIterator<Item = u64>) -> Summary {
    Summary {
        rows: keys.len() as u64,
        checksum: keys.fold(0, u64::wrapping_add),
    }
}

/// A sequence that was used twice stays within one stretch.
fn stretches(mut sorted: &[Sought]) -> Vec<&[Sought]> {
    let rows = sorted.len().div_ceil(MAX_STRETCHES).max(MIN_STRETCH_ROWS);
    let mut stretches = Vec::new();
    while let Some(last) = sorted.get(rows - 1).or(sorted.last()) {
        let (stretch, rest) = sorted.split_at(
            sorted.partition_point(|next| next.identity.sequence <= last.identity.sequence),
        );
        stretches.push(stretch);
        sorted = rest;
    }
    stretches
}

fn among_sql(among: Among) -> &'static str {
    match among {
        Among::AllRows => "1",
        Among::RowsWithoutIdentity => HAS_NO_IDENTITY,
    }
}

fn tally_of(messages: &[Sought]) -> Tally {
    messages.iter().map(|message| message.identity).collect()
}

/// Clocks jump, so the first and the last say nothing.
fn time_span(messages: &[Sought]) -> (i64, i64) {
    let times = messages.iter().map(|message| message.identity.timestamp_ns);
    (times.clone().min().unwrap_or(0), times.max().unwrap_or(0))
}

/// In the plain form that lets an index on either column skip the rest of the table.
fn bounds_sql(Tally { low, high, .. }: &Tally) -> String {
    let time = |nanoseconds: i64| format!("fromUnixTimestamp64Nano(toInt64({nanoseconds}))");
    format!(
        "nats_sequence BETWEEN {} AND {} AND nats_timestamp BETWEEN {} AND {}",
        low.sequence,
        high.sequence,
        time(low.timestamp_ns),
        time(high.timestamp_ns)
    )
}
