//! What two replicas, their ZooKeeper and a balancer were seen to do.

use std::collections::HashMap;
use std::hash::Hash;
use std::time::Duration;

use super::target::{Insert, Part};
use super::{ClickHouse, StoredRow, WRITEBACK, error};
use crate::clickhouse::{Class, Error, Landed, Session};

/// How long a replica shows a part that was never committed, once ZooKeeper is back. As on a real
/// server, that is less than `retain`.
const FALSE_PART: Duration = Duration::from_secs(7);

impl ClickHouse {
    /// Where a balancer sends the next request.
    pub(super) fn route(&self) -> usize {
        let first = self.stage.roll(..2) as usize;
        if self.is_up(first) { first } else { 1 - first }
    }

    /// The parts that are there stay on one replica for longer. They are on its disk as soon as
    /// ever.
    pub fn stop_fetches(&mut self) {
        if self.shape.replicas > 1 {
            self.fetches_stop_until = self.stage.now() + self.stage.millis(..20_000);
        }
    }

    /// The replica shows the rows, though no other will get them and their token is not recorded.
    pub(super) fn lose_zookeeper_at_commit(&mut self, insert: &Insert) -> Error {
        self.zookeeper_away_until = self.stage.now() + self.stage.millis(..15_000);
        let (first, now) = (self.table.parts.len(), self.stage.now());
        let is_new = |partition: &usize| !self.table.window.contains(&(insert.token, *partition));
        let mut unrecorded = insert.clone();
        unrecorded
            .partitions
            .retain(|partition, _| is_new(partition));
        self.table.commit(&unrecorded, false, now);
        let detached_at = self.zookeeper_away_until + FALSE_PART;
        self.table.parts[first..]
            .iter_mut()
            .for_each(|part| part.detached_at = Some(detached_at));
        error(
            Class::Transient,
            Landed::Unknown,
            "319: the status of the insert is unknown",
        )
    }

    fn has(&self, server: usize, part: &Part) -> bool {
        let was_fetched = part.safe_from <= self.stage.now()
            && (self.fetches_stop_until <= self.stage.now() || part.is_fetched);
        part.server == server || was_fetched && part.detached_at.is_none()
    }

    pub(super) fn visible(&self, server: usize) -> impl Iterator<Item = &StoredRow> {
        let parts = self
            .table
            .parts
            .iter()
            .filter(move |part| !self.hides_rows && self.has(server, part));
        parts.flat_map(|part| &part.rows)
    }

    pub(super) fn catch_up(&mut self, server: usize) -> Result<Session, Error> {
        let now = self.stage.now();
        let is_lacking = |part: &&Part| !self.has(server, part) && part.detached_at.is_none();
        let cannot_fetch = |part: &Part| !self.is_up(part.server) || self.fetches_stop_until > now;
        if self.zookeeper_away_until > now
            || self.table.parts.iter().filter(is_lacking).any(cannot_fetch)
        {
            self.stage.pass(WRITEBACK / 5);
            return Err(error(
                Class::Unsure,
                Landed::Nothing,
                "159: the replica cannot catch up",
            ));
        }
        for part in self
            .table
            .parts
            .iter_mut()
            .filter(|part| part.server != server)
        {
            (part.safe_from, part.is_fetched) = (part.safe_from.min(now), true);
        }
        Ok(Session(
            2 * self.starts[server].as_millis() as u64 + server as u64,
        ))
    }

    /// The server that answers a look which has reached `server` first. After a 372 the client
    /// tries again.
    pub(super) fn server_of(
        &self,
        session: Option<Session>,
        server: usize,
    ) -> Result<usize, Error> {
        let Some(Session(number)) = session else {
            return Ok(server);
        };
        let owner = (number % 2) as usize;
        let is_known = number / 2 == self.starts[owner].as_millis() as u64 && self.is_up(owner);
        if !is_known {
            return Err(error(
                Class::Unsure,
                Landed::Nothing,
                "372: no such session",
            ));
        }
        Ok(owner)
    }

    pub(super) fn count<K: Eq + Hash>(
        &self,
        server: usize,
        wanted: &[K],
        key: impl Fn(&StoredRow) -> Option<K>,
    ) -> Vec<u32> {
        let mut copies = HashMap::<K, u32>::new();
        self.visible(server)
            .filter_map(key)
            .for_each(|key| *copies.entry(key).or_default() += 1);
        wanted
            .iter()
            .map(|key| copies.get(key).copied().unwrap_or(0))
            .collect()
    }
}
