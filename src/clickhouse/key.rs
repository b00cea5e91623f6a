//! Telling rows apart by some of their columns, for rows that another writer has stored.
//!
//! The server computes a message's key, since the columns may be `MATERIALIZED` from its payload.

use super::block::BlockBuilder;
use super::client::{Client, Data, Effort, Query};
use super::dry_run;
use super::look::Look;
use super::server::{Among, Class, Error, Landed, Row, Session, Statement, Table};
use super::sql::identifier;

pub struct Key {
    /// An expression over the table's columns.
    hash_sql: String,
    /// Gives it for each row that some messages would make.
    dry_run_sql: String,
}

impl Key {
    /// Fails with the reason why these columns will not do.
    pub fn new(table: &Table, columns: &[String]) -> Result<Self, String> {
        let Some(dry_run) = &table.dry_run else { return Err("the table cannot be read".into()) };
        for name in columns {
            match dry_run.columns.iter().find(|(known, _)| known == name) {
                Some((_, None)) => {}
                Some((_, Some(why_not))) => {
                    return Err(format!("the column {name} cannot be part of a key: {why_not}"));
                }
                None => {
                    let usable = dry_run.columns.iter().filter(|(_, why_not)| why_not.is_none());
                    let usable = Vec::from_iter(usable.map(|(name, _)| name.as_str())).join(", ");
                    return Err(format!("the table has no column {name:?}. A key can be made of: {usable}"));
                }
            }
        }
        // Of the values and not their text, which depends on settings such as the time zone.
        let hash = |name: &String| format!("ifNull(cityHash64({}),1)", identifier(name));
        let hash_sql = format!("cityHash64({})", Vec::from_iter(columns.iter().map(hash)).join(","));
        Ok(Self { dry_run_sql: dry_run.select(&hash_sql), hash_sql })
    }
}

impl Client {
    /// The key of each row of each of `messages`. One that does not fit the table has none.
    pub fn keys_of(&self, table: &Table, key: &Key, messages: &[Row<'_>]) -> Result<Vec<Vec<u64>>, Error> {
        let unsent =
            |error| Error::new(Class::Transient, Landed::Nothing, format!("cannot make a block: {error}"));
        let contents = &table.dry_run.as_ref().expect("a key was made of it").mapping.selected;
        let mut builder = BlockBuilder::new(&contents.inputs, &contents.conversion).map_err(unsent)?;
        let mut rows_of = Vec::with_capacity(messages.len());
        for message in messages {
            rows_of.push(builder.push(message).map_err(unsent)?.unwrap_or(0));
        }
        let block = builder.finish().map_err(unsent)?;
        if block.rows == 0 {
            return Ok(vec![Vec::new(); messages.len()]);
        }
        let body = self.call(|profile| {
            let rows = zstd::decode_all(block.chunks.concat().as_slice()).map_err(unsent)?;
            let data = Data::External { format: "Native", structure: &contents.structure, rows };
            let parameters = dry_run::parameters(self, profile, table)?;
            self.run(Query { data, ..Query::new(&key.dry_run_sql, parameters, Effort::Bulky) })
        })?;
        let hashes = String::from_utf8_lossy(&body).lines().map(str::parse).collect::<Result<Vec<u64>, _>>();
        let hashes = hashes.ok().filter(|hashes| hashes.len() == block.rows && body.ends_with(b"\n"));
        let mut hashes = hashes.ok_or_else(|| self.asked(None).garbled())?.into_iter();
        Ok(rows_of.into_iter().map(|rows| hashes.by_ref().take(rows).collect()).collect())
    }

    /// How many rows the table has of each of `hashes`. This scans the key's columns.
    pub fn count_keys(
        &self,
        statement: &Statement,
        key: &Key,
        hashes: &[u64],
        (among, session): (Among, Option<Session>),
    ) -> Result<Vec<u32>, Error> {
        self.call(|profile| {
            Look::new(self, profile, statement, session)?.hashes(&key.hash_sql, "1", hashes, among)
        })
    }

    pub fn count_rows(
        &self,
        statement: &Statement,
        (among, session): (Among, Option<Session>),
    ) -> Result<u64, Error> {
        self.call(|profile| Look::new(self, profile, statement, session)?.rows(among))
    }
}
