//! Finds out which rows a table holds.
//!
//! A look by identity first asks for a count and a checksum of each of a few stretches of the batch. That
//! settles a stretch that is all there or all absent. Only the rows of the others are sent to the server.

use std::collections::HashMap;

use xxhash_rust::xxh64::xxh64;

use super::client::{Client, Data, EXTERNAL, Effort, Query};
use super::server::{Error, Sought, Statement, Tiebreaker, Token, payload_hash};
use super::settings::{Parameters, Profile};
use super::sql::identifier;

const MAX_STRETCHES: usize = 32;
const MIN_STRETCH_ROWS: usize = 256;
const NANOSECONDS: &str = "toUnixTimestamp64Nano(nats_timestamp)";

/// The server refuses a `query_id` that is in use. This is a request of its own, so that the id is long
/// free again when the next insert needs it.
pub fn ensure_ended(client: &Client, profile: &Profile, token: Token) -> Result<(), Error> {
    let mut parameters = profile.for_query_id();
    parameters.push(("query_id".to_owned(), token.to_string()));
    client.run(Query::new("SELECT 1", parameters, Effort::Light)).map(drop)
}

pub struct Look<'a> {
    client: &'a Client,
    statement: &'a Statement,
    table: String,
    parameters: Parameters,
}

impl<'a> Look<'a> {
    /// Makes sure that the insert under `after` has ended, and then that this replica has caught up.
    pub fn begin(
        client: &'a Client,
        profile: &Profile,
        statement: &'a Statement,
        after: Option<Token>,
    ) -> Result<Self, Error> {
        let table = format!("{}.{}", identifier(&statement.database), identifier(&statement.table));
        let parameters = profile.for_look()?;
        if let Some(token) = after {
            ensure_ended(client, profile, token)?;
        }
        if statement.replicated {
            sync_replica(client, profile, &table)?;
        }
        Ok(Self { client, statement, table, parameters })
    }

    pub fn identities(&self, sought: &[Sought]) -> Result<Vec<u32>, Error> {
        let mut sorted = sought.to_vec();
        sorted.sort_unstable();
        sorted.dedup();
        let stretches = stretches(&sorted);
        let mut counts = HashMap::with_capacity(sorted.len());
        let mut unsettled = Vec::new();
        for (&stretch, found) in stretches.iter().zip(self.summarize(&stretches)?) {
            let keys = stretch.iter().map(|message| self.key(message));
            if found == summary(keys.clone()) {
                counts.extend(keys.map(|key| (key, 1)));
            } else if found.rows > 0 {
                unsettled.extend_from_slice(stretch);
            }
        }
        let keys = unsettled.iter().flat_map(|message| self.keys(message)).collect();
        counts.extend(self.count(&self.key_sql(), &bounds_sql(&unsettled), keys, Effort::Heavy)?);
        let copies = |message| self.keys(message).filter_map(|key| counts.get(&key)).sum();
        Ok(sought.iter().map(copies).collect())
    }

    /// What [`Self::key_sql`] gives for the row that `message` would become today.
    fn key(&self, message: &Sought) -> u64 {
        identity_hash(message)
            ^ match self.statement.tiebreaker {
                Some(Tiebreaker::Stream) => message.stream_hash,
                Some(Tiebreaker::Payload) => message.payload_hash,
                None => 0,
            }
    }

    /// That key, and the key of its row if that is older than the tiebreaker's column and so has it empty.
    fn keys(&self, message: &Sought) -> impl Iterator<Item = u64> {
        let key = self.key(message);
        let older = self.statement.tiebreaker.map(|_| identity_hash(message) ^ payload_hash(b""));
        older.filter(|older| *older != key).into_iter().chain([key])
    }

    fn key_sql(&self) -> String {
        let identity = format!(
            "xxHash64(concat(reinterpretAsFixedString(nats_sequence),reinterpretAsFixedString({NANOSECONDS})))"
        );
        match self.statement.tiebreaker.map(Tiebreaker::column) {
            Some(column) => format!("bitXor({identity},xxHash64(CAST(ifNull({column},''),'String')))"),
            None => identity,
        }
    }

    pub fn payloads(&self, hashes: &[u64]) -> Result<Vec<u32>, Error> {
        let column = self.statement.payload_column.as_deref().ok_or_else(|| {
            Error::operator(
                format!("{} has no payload column that spool may read", self.table),
                "Run `spool check` to see what the table lacks.",
            )
        })?;
        let key = format!("xxHash64(CAST(assumeNotNull({0}),'String'))", identifier(column));
        let filter = format!("isNotNull({})", identifier(column));
        let counts = self.count(&key, &filter, hashes.to_vec(), Effort::Scan)?;
        Ok(hashes.iter().map(|hash| counts.get(hash).copied().unwrap_or(0)).collect())
    }

    /// What the table holds within the bounds of each stretch, other writers' rows included.
    fn summarize(&self, stretches: &[&[Sought]]) -> Result<Vec<Summary>, Error> {
        if stretches.is_empty() {
            return Ok(Vec::new());
        }
        let list = |value: fn(&[Sought]) -> String| {
            stretches.iter().map(|stretch| value(stretch)).collect::<Vec<_>>().join(",")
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
            bounds = bounds_sql(&stretches.concat()),
            earliest = list(|stretch| time_span(stretch).0.to_string()),
            latest = list(|stretch| time_span(stretch).1.to_string()),
        );
        let mut summaries = vec![Summary::default(); stretches.len()];
        for row in self.client.rows(&select, self.parameters.clone(), Effort::Heavy)? {
            let mut note = || {
                let [stretch, rows, checksum] = row.as_slice() else { return None };
                let summary = summaries.get_mut(stretch.parse::<usize>().ok()?.checked_sub(1)?)?;
                *summary = Summary { rows: rows.parse().ok()?, checksum: checksum.parse().ok()? };
                Some(())
            };
            note().ok_or_else(|| self.client.asked(None).garbled())?;
        }
        Ok(summaries)
    }

    /// How many rows have each key. The answer has a line for every key, so none can go missing unseen.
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
        let rows = keys.iter().flat_map(|key| key.to_le_bytes()).collect();
        let data = Data::External { structure: "_key UInt64", rows };
        let body = self.client.run(Query { data, ..Query::new(&sql, self.parameters.clone(), effort) })?;
        let counts = String::from_utf8_lossy(&body).lines().map(str::parse).collect::<Result<Vec<u32>, _>>();
        match counts {
            Ok(counts) if counts.len() == keys.len() && body.ends_with(b"\n") => {
                Ok(keys.into_iter().zip(counts).collect())
            }
            _ => Err(self.client.asked(None).garbled()),
        }
    }
}

/// Waits for the parts that other replicas have, but not for merges.
pub fn sync_replica(client: &Client, profile: &Profile, table: &str) -> Result<(), Error> {
    let sql = format!("SYSTEM SYNC REPLICA {table} LIGHTWEIGHT");
    client.run(Query::new(&sql, profile.for_catalog(), Effort::Heavy)).map(drop)
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Summary {
    rows: u64,
    checksum: u64,
}

fn summary(keys: impl ExactSizeIterator<Item = u64>) -> Summary {
    Summary { rows: keys.len() as u64, checksum: keys.fold(0, u64::wrapping_add) }
}

/// A sequence that was used twice stays within one stretch.
fn stretches(mut sorted: &[Sought]) -> Vec<&[Sought]> {
    let rows = sorted.len().div_ceil(MAX_STRETCHES).max(MIN_STRETCH_ROWS);
    let mut stretches = Vec::new();
    while let Some(last) = sorted.get(rows - 1).or(sorted.last()) {
        let (stretch, rest) =
            sorted.split_at(sorted.partition_point(|next| next.identity.sequence <= last.identity.sequence));
        stretches.push(stretch);
        sorted = rest;
    }
    stretches
}

fn identity_hash(Sought { identity, .. }: &Sought) -> u64 {
    let both = u128::from(identity.sequence.0) | u128::from(identity.timestamp_ns.cast_unsigned()) << 64;
    xxh64(&both.to_le_bytes(), 0)
}

/// Clocks jump, so the first and the last say nothing.
fn time_span(messages: &[Sought]) -> (i64, i64) {
    let times = messages.iter().map(|message| message.identity.timestamp_ns);
    (times.clone().min().unwrap_or(0), times.max().unwrap_or(0))
}

/// In the plain form that lets an index on either column skip the rest of the table.
fn bounds_sql(sorted: &[Sought]) -> String {
    let sequence = |message: Option<&Sought>| message.map_or(0, |message| message.identity.sequence.0);
    let time = |nanoseconds: i64| format!("fromUnixTimestamp64Nano(toInt64({nanoseconds}))");
    let (earliest, latest) = time_span(sorted);
    format!(
        "nats_sequence BETWEEN {} AND {} AND nats_timestamp BETWEEN {} AND {}",
        sequence(sorted.first()),
        sequence(sorted.last()),
        time(earliest),
        time(latest)
    )
}
