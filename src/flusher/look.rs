//! Asking the table which of a batch's rows it has.
//!
//! A row that is seen counts from any replica. That a row is absent counts only from one that has caught up.

use std::collections::HashMap;

use super::batch::{Batch, HEAVY_BYTES};
use super::keys::Keys;
use super::link::Link;
use super::trouble::Trouble;
use crate::clickhouse::{Among, Class, Server, Session, Sought, Statement, Table, payload_hash};

pub const WINDOW_ROWS: usize = 2000;
pub const WINDOW_BYTES: usize = 2 << 20;

pub struct Look<'a> {
    pub link: &'a mut Link,
    pub statement: &'a Statement,
    pub batch: &'a Batch,
}

/// What became of rows that may have landed under a token that will not be used again.
#[derive(Debug, Default)]
pub struct Fate {
    pub found: Keys,
    /// So many of them were found by payload, which an earlier message may have had too.
    pub unsure_rows: u64,
    /// Not found, though the table has their payloads, may hide them or cannot be asked. Sending
    /// them may well double them.
    pub suspects: Keys,
}

impl Look<'_> {
    /// Those of `keys` whose identity this server does not show. It may be a replica that lags.
    fn unseen(&self, keys: &Keys) -> Result<Keys, Trouble> {
        Ok(with_no_copy(self.by_identity(keys, None)?))
    }

    /// The same, for rows that are most likely all absent. That can be told without unpacking their payloads.
    pub fn likely_unseen(&self, keys: &Keys) -> Result<Keys, Trouble> {
        if self.statement.compares_payloads() && !self.statement.names_spool() && !keys.is_empty() {
            let seen = self.link.server().tally(self.statement, &[("", self.batch.tally(keys)?)])?;
            if seen.iter().all(|tally| tally.rows == 0) {
                return Ok(keys.clone());
            }
        }
        self.unseen(keys)
    }

    pub fn seen_twice(&self, keys: &Keys) -> Result<Keys, Trouble> {
        let copies = self.by_identity(keys, None)?;
        Ok(copies.into_iter().filter(|(_, copies)| *copies > 1).map(|(key, _)| key).collect())
    }

    /// Those of `keys` whose identity is not in the table.
    pub fn absent(&mut self, keys: &Keys) -> Result<Keys, Trouble> {
        let unseen = self.unseen(keys)?;
        if unseen.is_empty() || !self.statement.replicated {
            return Ok(unseen);
        }
        let session = self.session()?;
        Ok(with_no_copy(self.by_identity(&unseen, session)?))
    }

    /// Looks by identity, and then by payload among the rows that have none.
    pub fn fate(&mut self, keys: &Keys) -> Result<Fate, Trouble> {
        // A double is better than a loss.
        if self.is_in_vain() {
            return Ok(Fate { suspects: keys.clone(), ..Fate::default() });
        }
        let rest = if self.statement.by_identity { self.absent(keys)? } else { keys.clone() };
        let mut fate = Fate { found: keys.without(&rest), ..Fate::default() };
        if rest.is_empty() {
            return Ok(fate);
        }
        let session = self.session()?;
        if self.statement.payload_column.is_some() {
            // Payloads repeat, so one that is found may be another message's. Only all of the rest, each
            // payload as often as expected, is taken as a sign that they have landed.
            let payloads = self.by_payload(&rest, session)?;
            if payloads.iter().all(|payload| payload.stored == payload.expected) {
                return Ok(Fate { found: keys.clone(), unsure_rows: rest.count(), ..fate });
            }
            fate.suspects =
                payloads.iter().filter(|payload| payload.stored > 0).map(|payload| payload.key).collect();
        }
        // The look after the resend would tell as well, but the plan may be lost before that.
        if self.link.server().may_hide_rows(self.statement, session)? {
            fate.suspects = rest;
        }
        Ok(fate)
    }

    /// Those of `keys` that cannot be shown to be in the table exactly once.
    pub fn not_once(&mut self, keys: &Keys) -> Result<Keys, Trouble> {
        let Statement { by_identity, payload_column, .. } = self.statement;
        if self.is_in_vain() {
            return Ok(keys.clone());
        }
        let (session, mut doubtful) = (self.session()?, Keys::default());
        if *by_identity {
            let copies = self.by_identity(keys, session)?;
            doubtful = copies.into_iter().filter(|(_, copies)| *copies != 1).map(|(key, _)| key).collect();
        }
        if payload_column.is_some() {
            for payload in self.by_payload(keys, session)? {
                if payload.stored != if *by_identity { 0 } else { payload.expected } {
                    doubtful.add(payload.key);
                }
            }
        }
        Ok(doubtful)
    }

    /// A row in the table says nothing of its views' targets.
    fn is_in_vain(&self) -> bool {
        let Statement { by_identity, payload_column, feeds_views, .. } = self.statement;
        *feeds_views || !by_identity && payload_column.is_none()
    }

    fn session(&mut self) -> Result<Option<Session>, Trouble> {
        Ok(self.statement.replicated.then(|| self.link.catch_up(self.statement)).transpose()?)
    }

    fn by_identity(&self, keys: &Keys, session: Option<Session>) -> Result<Vec<(u64, u32)>, Trouble> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let with_payloads = self.statement.compares_payloads();
        let rows = self.batch.collect(keys, with_payloads, |key, row| (key, Sought::from(row)))?;
        let (keys, sought): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
        let copies = self.link.server().count_identities(self.statement, &sought, session)?;
        Ok(keys.into_iter().zip(copies).collect())
    }

    fn by_payload(&self, keys: &Keys, session: Option<Session>) -> Result<Vec<Payload>, Trouble> {
        let rows = self.batch.collect(keys, true, |key, row| (key, payload_hash(row.record.payload)))?;
        let mut expected = HashMap::<u64, u32>::new();
        rows.iter().for_each(|(_, hash)| *expected.entry(*hash).or_default() += 1);
        let hashes = Vec::from_iter(rows.iter().map(|(_, hash)| *hash));
        let among = if self.statement.by_identity { Among::RowsWithoutIdentity } else { Among::AllRows };
        let stored = self.link.server().count_payloads(self.statement, &hashes, among, session)?;
        let payload = |((key, hash), stored)| Payload { key, expected: expected[&hash], stored };
        Ok(rows.into_iter().zip(stored).map(payload).collect())
    }
}

/// How many of the rows in question have this row's payload, and how many in the table.
struct Payload {
    key: u64,
    expected: u32,
    stored: u32,
}

fn with_no_copy(copies: Vec<(u64, u32)>) -> Keys {
    copies.into_iter().filter(|(_, copies)| *copies == 0).map(|(key, _)| key).collect()
}

/// Those of `keys` that the table's TTL does not keep, and that are therefore not missing.
pub fn past_ttl(server: &dyn Server, table: &Table, batch: &Batch, keys: &Keys) -> Result<Keys, Trouble> {
    let (mut expired, mut rest) = (Keys::default(), keys.clone());
    while !rest.is_empty() && table.has_ttl {
        let mut window = batch.window(&rest, 10 * WINDOW_ROWS, WINDOW_BYTES)?;
        // A heavy row may break the request, so it goes alone.
        if let Some(heavy) = window.rows().iter().position(|row| row.record.payload.len() >= HEAVY_BYTES) {
            window = batch.window(&rest, heavy.max(1), WINDOW_BYTES)?;
        }
        let verdicts = match server.past_ttl(table, &window.rows()) {
            Err(error) if window.is_one_heavy_row() && error.class != Class::Operator => Vec::new(),
            verdicts => verdicts?,
        };
        let past = window.keys.iter().zip(verdicts).filter(|(_, is_past)| *is_past);
        past.for_each(|(key, _)| expired.add(*key));
        rest = rest.within(window.end()..u64::MAX);
    }
    Ok(expired)
}
