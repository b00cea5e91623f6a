//! One table's parts and tokens, and the inserts that make them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use spool_wal::{Identity, Sequence};

use super::WRITEBACK;
use crate::clickhouse::{Block, Level, Token, block, payload_hash};
use crate::simulation::message::Payload;

/// Or shards: a batch can fail between any two.
pub const PARTITIONS: usize = 3;
pub const WINDOW: usize = 12;

#[derive(Default)]
pub struct Target {
    pub parts: Vec<Part>,
    pub window: VecDeque<(Token, usize)>,
    /// Tokens that newer ones do not push out of the window.
    pub spared: Vec<Token>,
    /// By id.
    pub lost: BTreeSet<usize>,
    pub past_ttl: BTreeSet<usize>,
}

pub struct Part {
    pub rows: Vec<StoredRow>,
    pub server: usize,
    pub safe_from: Duration,
    /// The other replica has it for certain.
    pub is_fetched: bool,
    /// For a part that ZooKeeper never recorded.
    pub detached_at: Option<Duration>,
}

#[derive(Clone, Copy)]
pub struct StoredRow {
    pub id: usize,
    /// Which of its message's readings it is, whether or not the table has a column for that.
    pub item: u32,
    pub hash: u64,
    pub identity: Identity,
    pub is_bad: bool,
    is_stale: bool,
    pub token: Token,
    /// What spool could promise of the insert that stored it.
    pub level: Level,
}

#[derive(Clone)]
pub struct Insert {
    pub server: usize,
    pub token: Token,
    pub has_identity: bool,
    pub partitions: BTreeMap<usize, Vec<StoredRow>>,
}

impl Insert {
    pub fn of(server: usize, token: Token, level: Level, block: &Block, readings: u32) -> Self {
        let columns = block::decode(block);
        let number = |column: usize, row: usize| {
            columns.get(column).map_or(0, |(_, values)| {
                u64::from_le_bytes(values[row][..].try_into().unwrap())
            })
        };
        let mut partitions = BTreeMap::<_, Vec<_>>::new();
        for (row, payload) in columns[0].1.iter().enumerate() {
            let Payload {
                id,
                is_bad,
                is_stale,
            } = Payload::read(payload);
            let identity = Identity {
                sequence: Sequence(number(1, row)),
                timestamp_ns: number(2, row) as i64,
            };
            let item = match columns.get(3) {
                Some((_, items)) => u32::from_le_bytes(items[row][..].try_into().unwrap()),
                None => row as u32 % readings,
            };
            let row = StoredRow {
                id,
                item,
                hash: payload_hash(payload),
                identity,
                is_bad,
                is_stale,
                token,
                level,
            };
            partitions
                .entry((id + item as usize) % PARTITIONS)
                .or_default()
                .push(row);
        }
        Self {
            server,
            token,
            has_identity: columns.len() > 1,
            partitions,
        }
    }

    pub fn before(&self, partition: usize) -> Self {
        let mut earlier = self.clone();
        earlier.partitions.retain(|other, _| *other < partition);
        earlier
    }
}

impl Target {
    /// A known token is dropped in silence, whatever its rows.
    pub fn commit(&mut self, insert: &Insert, has_window: bool, now: Duration) {
        for (&partition, rows) in &insert.partitions {
            if !has_window || self.remember(insert.token, partition) {
                self.parts.push(Part {
                    rows: rows.clone(),
                    server: insert.server,
                    safe_from: now + WRITEBACK,
                    is_fetched: false,
                    detached_at: None,
                });
            }
        }
    }

    /// The server dies with the token of this partition recorded, and its part not.
    pub fn commit_token_alone(&mut self, insert: &Insert, partition: usize) {
        if self.remember(insert.token, partition) {
            self.note_lost(
                insert
                    .partitions
                    .get(&partition)
                    .cloned()
                    .unwrap_or_default(),
            );
        }
    }

    fn remember(&mut self, token: Token, partition: usize) -> bool {
        let is_new = !self.window.contains(&(token, partition));
        self.window.extend(is_new.then_some((token, partition)));
        while self.window.len() > WINDOW
            && let Some(oldest) = self
                .window
                .iter()
                .position(|(token, _)| !self.spared.contains(token))
        {
            self.window.remove(oldest);
        }
        is_new
    }

    pub fn rows(&self) -> impl Iterator<Item = &StoredRow> {
        self.parts.iter().flat_map(|part| &part.rows)
    }

    pub fn lose_parts(&mut self, is_lost: impl FnMut(&mut Part) -> bool) {
        let rows = self
            .parts
            .extract_if(.., is_lost)
            .flat_map(|part| part.rows)
            .collect();
        self.note_lost(rows);
    }

    fn note_lost(&mut self, rows: Vec<StoredRow>) {
        self.lost.extend(rows.iter().map(|row| row.id));
        self.past_ttl
            .extend(rows.iter().filter(|row| row.is_stale).map(|row| row.id));
    }

    pub fn lose_rows(&mut self, is_lost: impl Fn(usize) -> bool) {
        for part in &mut self.parts {
            self.lost.extend(
                part.rows
                    .extract_if(.., |row| is_lost(row.id))
                    .map(|row| row.id),
            );
        }
    }

    pub fn drop_stale_rows(&mut self) {
        for part in &mut self.parts {
            self.past_ttl.extend(
                part.rows
                    .extract_if(.., |row| row.is_stale)
                    .map(|row| row.id),
            );
        }
    }

    pub fn forget_identities(&mut self) {
        for row in self.parts.iter_mut().flat_map(|part| &mut part.rows) {
            row.identity = Identity::default();
            row.level = row.level.min(Level::Deduplicated);
        }
    }
}
