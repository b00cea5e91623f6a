//! The second step of a plan: asking the table which rows it has.

use std::collections::HashMap;

use spool_wal::Sequence;

use super::Trouble;
use super::batch::Batch;
use super::keys::Keys;
use super::ledger::Sent;
use crate::clickhouse::{Server, Sought, Statement, Table, Token, payload_hash};

pub const WINDOW_ROWS: usize = 2000;
pub const WINDOW_BYTES: usize = 2 << 20;

/// Those of `keys` whose identity is in the table.
pub fn present(
    server: &dyn Server,
    statement: &Statement,
    batch: &Batch,
    keys: &Keys,
    after: Option<Token>,
) -> Result<Keys, Trouble> {
    if keys.is_empty() {
        return Ok(Keys::default());
    }
    let rows = batch.collect(keys, statement.compares_payloads(), |key, row| (key, Sought::from(row)))?;
    let (keys, sought): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
    let copies = server.count_identities(statement, &sought, after)?;
    Ok(keys.into_iter().zip(copies).filter(|(_, copies)| *copies > 0).map(|(key, _)| key).collect())
}

/// Those of `keys` that the table's TTL does not keep, and that are therefore not missing.
pub fn past_ttl(server: &dyn Server, table: &Table, batch: &Batch, keys: &Keys) -> Result<Keys, Trouble> {
    let (mut expired, mut rest) = (Keys::default(), keys.clone());
    while !rest.is_empty() {
        let window = batch.window(&rest, 10 * WINDOW_ROWS, WINDOW_BYTES)?;
        let verdicts = server.past_ttl(table, &window.rows())?;
        window
            .keys
            .iter()
            .zip(verdicts)
            .filter(|(_, is_past)| *is_past)
            .for_each(|(key, _)| expired.add(*key));
        rest = rest.within(window.end()..u64::MAX);
    }
    Ok(expired)
}

/// What became of rows that may have landed under a token that will not be used again.
#[derive(Debug, Default)]
pub struct Fate {
    pub found: Keys,
    /// Their first and last sequence, if they were found by payload, which an earlier message may have had too.
    pub unsure: Option<(Sequence, Sequence)>,
    /// So many of the `doubted` will be sent though they may be there.
    pub possibly_doubled_rows: u64,
    pub doubted: Keys,
}

impl Fate {
    fn unknown(keys: &Keys) -> Self {
        Self { possibly_doubled_rows: keys.count(), doubted: keys.clone(), ..Self::default() }
    }
}

/// A row in the table says nothing of its views' targets, and a double is better than a loss.
pub fn can_tell_fate(statement: &Statement, sent: Sent) -> bool {
    let can_find = sent == Sent::WithIdentity && statement.by_identity || statement.payload_column.is_some();
    can_find && !statement.feeds_views
}

pub fn fate(
    server: &dyn Server,
    statement: &Statement,
    batch: &Batch,
    keys: &Keys,
    sent: Sent,
    after: Option<Token>,
) -> Result<Fate, Trouble> {
    if !can_tell_fate(statement, sent) {
        Ok(Fate::unknown(keys))
    } else if sent == Sent::WithIdentity && statement.by_identity {
        Ok(Fate { found: present(server, statement, batch, keys, after)?, ..Fate::default() })
    } else {
        by_payload(server, statement, batch, keys, after)
    }
}

/// What the table's payloads say of `keys`, whatever its views hold. This is a full scan.
pub fn by_payload(
    server: &dyn Server,
    statement: &Statement,
    batch: &Batch,
    keys: &Keys,
    after: Option<Token>,
) -> Result<Fate, Trouble> {
    if keys.is_empty() || statement.payload_column.is_none() {
        return Ok(Fate::unknown(keys));
    }
    let mut expected = HashMap::<u64, u32>::new();
    for hash in batch.collect(keys, true, |_, row| payload_hash(row.record.payload))? {
        *expected.entry(hash).or_default() += 1;
    }
    let (hashes, expected): (Vec<_>, Vec<_>) = expected.into_iter().unzip();
    let copies = server.count_payloads(statement, &hashes, after)?;
    // Payloads repeat, so one that is found may be another message's. Only the whole batch, each
    // payload as often as expected, is taken as proof: a double is better than a loss.
    Ok(if copies == expected {
        let sequences = batch.collect(keys, false, |_, row| row.record.identity.sequence)?;
        let unsure = sequences.iter().copied().min().zip(sequences.iter().copied().max());
        Fate { found: keys.clone(), unsure, ..Fate::default() }
    } else {
        let seen =
            copies.iter().zip(&expected).map(|(copies, expected)| u64::from(*copies.min(expected))).sum();
        Fate { possibly_doubled_rows: seen, doubted: keys.clone(), ..Fate::default() }
    })
}
