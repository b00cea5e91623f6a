//! Asking the table which of a batch's rows it has.
//!
//! A row that is seen counts from any replica. That a row is absent counts only from one that has
//! caught up.

use std::collections::HashMap;

use super::batch::{Batch, HEAVY_BYTES, Items};
use super::keys::Keys;
use super::link::Link;
use super::trouble::Trouble;
use crate::clickhouse::{
    Among, Class, Error, Server, Session, Sought, Statement, Table, payload_hash,
};

pub const WINDOW_ROWS: usize = 2000;
pub const WINDOW_BYTES: usize = 2 << 20;

pub struct Look<'a> {
    pub link: &'a mut Link,
    pub statement: &'a Statement,
    pub batch: &'a Batch,
}

/// What became of rows that may have landed under a token that will not be used again.
#[derive(Debug, Default)]
pub struct Resolution {
    pub found: Keys,
    /// So many of them were found by payload, which an earlier message may have had too.
    pub unsure_rows: u64,
    /// Not found, though the table has their payloads, may hide them or cannot be asked. Sending
    /// them may well double them.
    pub suspects: Keys,
    /// Not found, though some of their rows are.
    pub in_part: Keys,
}

/// How often the table has each of some messages.
#[derive(Debug, Default)]
pub struct Presence {
    /// By key. 0 unless every row of the message is there, and otherwise the count of its most
    /// frequent row.
    pub copies: Vec<(u64, u32)>,
    /// The rows that are there of the messages that have no copy.
    pub items: Items,
}

impl Presence {
    /// `count` says how often the table has each row.
    pub fn of(
        batch: &Batch,
        keys: &Keys,
        with_payloads: bool,
        count: impl FnOnce(&[Sought]) -> Result<Vec<u32>, Error>,
    ) -> Result<Self, Trouble> {
        let mut sought = Vec::new();
        let messages = batch.collect(keys, with_payloads, |key, row| {
            let (start, first) = (sought.len(), Sought::from(row));
            sought.extend(
                row.sought_items()
                    .iter()
                    .map(|&item| Sought { item, ..first }),
            );
            (key, start..sought.len())
        })?;
        let counts = if sought.is_empty() {
            Vec::new()
        } else {
            count(&sought)?
        };
        let mut presence = Self::default();
        for (key, rows) in messages {
            let most = counts[rows.clone()].iter().max();
            let is_whole = !counts[rows.clone()].contains(&0);
            presence
                .copies
                .push((key, most.copied().filter(|_| is_whole).unwrap_or(0)));
            if !is_whole && most > Some(&0) {
                presence.items.insert(
                    key,
                    rows.filter(|row| counts[*row] > 0)
                        .map(|row| sought[row].item)
                        .collect(),
                );
            }
        }
        Ok(presence)
    }

    fn with(&self, has_copies: fn(u32) -> bool) -> Keys {
        self.copies
            .iter()
            .filter(|(_, copies)| has_copies(*copies))
            .map(|(key, _)| *key)
            .collect()
    }
}

/// The messages that the table lacks, wholly or in part.
#[derive(Debug, Default)]
pub struct Absent {
    pub keys: Keys,
    /// What it has of them.
    pub present_items: Items,
}

impl From<Presence> for Absent {
    fn from(presence: Presence) -> Self {
        Self {
            keys: presence.with(|copies| copies == 0),
            present_items: presence.items,
        }
    }
}

impl Absent {
    /// Those that the table's TTL would have kept.
    pub fn despite_ttl(
        &self,
        server: &dyn Server,
        table: &Table,
        batch: &Batch,
    ) -> Result<Keys, Trouble> {
        Ok(self.keys.without(&past_ttl(
            server,
            table,
            &batch.lacking(&self.present_items),
            &self.keys,
        )?))
    }
}

impl Look<'_> {
    /// Those of `keys` whose identity this server does not show. It may be a replica that lags.
    fn unseen(&self, keys: &Keys) -> Result<Absent, Trouble> {
        Ok(self.by_identity(keys, None)?.into())
    }

    /// The same, for rows that are most likely all absent. That can be told without unpacking their
    /// payloads.
    pub fn likely_unseen(&self, keys: &Keys) -> Result<Absent, Trouble> {
        if self.statement.compares_payloads() && !self.statement.names_spool() && !keys.is_empty() {
            let seen = self
                .link
                .server()
                .tally(self.statement, &[("", self.batch.tally(keys)?)])?;
            if seen.iter().all(|tally| tally.rows == 0) {
                return Ok(Absent {
                    keys: keys.clone(),
                    ..Absent::default()
                });
            }
        }
        self.unseen(keys)
    }

    pub fn seen_twice(&self, keys: &Keys) -> Result<Keys, Trouble> {
        Ok(self.by_identity(keys, None)?.with(|copies| copies > 1))
    }

    /// Those of `keys` whose identity is not in the table.
    pub fn absent(&mut self, keys: &Keys) -> Result<Absent, Trouble> {
        let unseen = self.unseen(keys)?;
        if unseen.keys.is_empty() || !self.statement.replicated {
            return Ok(unseen);
        }
        let session = self.session()?;
        Ok(self.by_identity(&unseen.keys, session)?.into())
    }

    /// Looks by identity, and then by payload among the rows that have none.
    pub fn resolve(&mut self, keys: &Keys, may_lack_identity: bool) -> Result<Resolution, Trouble> {
        // Send them again: a duplicate is better than a loss.
        if self.cannot_tell() {
            return Ok(Resolution {
                suspects: keys.clone(),
                ..Resolution::default()
            });
        }
        let Absent {
            keys: rest,
            present_items,
        } = match self.statement.by_identity {
            true => self.absent(keys)?,
            false => Absent {
                keys: keys.clone(),
                ..Absent::default()
            },
        };
        let mut resolution = Resolution {
            found: keys.without(&rest),
            in_part: present_items.into_keys().collect(),
            ..Resolution::default()
        };
        if rest.is_empty() {
            return Ok(resolution);
        }
        let session = self.session()?;
        if self.statement.payload_column.is_some() {
            // Payloads repeat, so one that is found may be another message's. Only all of the rest,
            // each payload as often as expected, is taken as a sign that they have landed.
            let payloads = self.by_payload(&rest, session)?;
            if payloads
                .iter()
                .all(|payload| payload.stored == payload.expected)
            {
                return Ok(Resolution {
                    found: keys.clone(),
                    unsure_rows: rest.count(),
                    ..resolution
                });
            }
            resolution.suspects = payloads
                .iter()
                .filter(|payload| payload.stored > 0)
                .map(|payload| payload.key)
                .collect();
        } else if may_lack_identity
            && self
                .link
                .server()
                .has_rows_without_identity(self.statement, session)?
        {
            // With no payload to compare, any of those rows may be one of these.
            resolution.suspects = rest.clone();
        }
        // The check after the resend would show this too, but a crash could lose the plan before
        // then.
        if self.link.server().may_hide_rows(self.statement, session)? {
            resolution.suspects = rest;
        }
        Ok(resolution)
    }

    /// Those of `keys` that cannot be shown to be in the table exactly once.
    pub fn not_once(&mut self, keys: &Keys) -> Result<Keys, Trouble> {
        let Statement {
            by_identity,
            payload_column,
            ..
        } = self.statement;
        if self.cannot_tell() {
            return Ok(keys.clone());
        }
        let (session, mut doubtful) = (self.session()?, Keys::default());
        if *by_identity {
            doubtful = self.by_identity(keys, session)?.with(|copies| copies != 1);
        }
        if payload_column.is_some() {
            for payload in self.by_payload(keys, session)? {
                // With identities, this counts only rows that have none, and those would be second
                // copies.
                let expected = if *by_identity { 0 } else { payload.expected };
                if payload.stored != expected {
                    doubtful.add(payload.key);
                }
            }
        }
        Ok(doubtful)
    }

    /// Whether no query can show that the rows were stored. With views, a row in the table says
    /// nothing of the views' targets.
    fn cannot_tell(&self) -> bool {
        let Statement {
            by_identity,
            payload_column,
            feeds_views,
            ..
        } = self.statement;
        let can_find_rows = *by_identity || payload_column.is_some();
        *feeds_views || !can_find_rows
    }

    fn session(&mut self) -> Result<Option<Session>, Trouble> {
        Ok(self
            .statement
            .replicated
            .then(|| self.link.catch_up(self.statement))
            .transpose()?)
    }

    fn by_identity(&self, keys: &Keys, session: Option<Session>) -> Result<Presence, Trouble> {
        Presence::of(
            self.batch,
            keys,
            self.statement.compares_payloads(),
            |sought| {
                self.link
                    .server()
                    .count_identities(self.statement, sought, session)
            },
        )
    }

    fn by_payload(&self, keys: &Keys, session: Option<Session>) -> Result<Vec<Payload>, Trouble> {
        let rows = self.batch.collect(keys, true, |key, row| {
            (key, payload_hash(row.record.payload))
        })?;
        let mut expected = HashMap::<u64, u32>::new();
        rows.iter()
            .for_each(|(_, hash)| *expected.entry(*hash).or_default() += 1);
        let hashes = Vec::from_iter(rows.iter().map(|(_, hash)| *hash));
        let among = if self.statement.by_identity {
            Among::RowsWithoutIdentity
        } else {
            Among::AllRows
        };
        let stored = self
            .link
            .server()
            .count_payloads(self.statement, &hashes, among, session)?;
        let payload = |((key, hash), stored)| Payload {
            key,
            expected: expected[&hash],
            stored,
        };
        Ok(rows.into_iter().zip(stored).map(payload).collect())
    }
}

/// How many of the rows in question have this row's payload, and how many in the table.
struct Payload {
    key: u64,
    expected: u32,
    stored: u32,
}

/// Those of `keys` that the table's TTL does not keep, and that are therefore not missing.
pub fn past_ttl(
    server: &dyn Server,
    table: &Table,
    batch: &Batch,
    keys: &Keys,
) -> Result<Keys, Trouble> {
    let (mut expired, mut rest) = (Keys::default(), keys.clone());
    while !rest.is_empty() && table.has_ttl {
        let mut window = batch.window(&rest, 10 * WINDOW_ROWS, WINDOW_BYTES)?;
        // A heavy row may break the request, so it goes alone.
        if let Some(heavy) = window
            .rows()
            .iter()
            .position(|row| row.record.payload.len() >= HEAVY_BYTES)
        {
            window = batch.window(&rest, heavy.max(1), WINDOW_BYTES)?;
        }
        let verdicts = match server.past_ttl(table, &window.rows()) {
            Err(error) if window.is_one_heavy_row() && error.class != Class::Operator => Vec::new(),
            verdicts => verdicts?,
        };
        let past = window
            .keys
            .iter()
            .zip(verdicts)
            .filter(|(_, is_past)| *is_past);
        past.for_each(|(key, _)| expired.add(*key));
        rest = rest.within(window.end()..u64::MAX);
    }
    Ok(expired)
}
