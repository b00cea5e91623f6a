//! A set of rows, named by offset or by sequence, and kept as runs.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Runs that are sorted, not empty, and do not touch.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<(u64, u64)>", into = "Vec<(u64, u64)>")]
pub struct Keys(Vec<Range<u64>>);

impl Keys {
    pub fn of(run: Range<u64>) -> Self {
        let mut keys = Self::default();
        keys.add_run(run);
        keys
    }

    pub fn add(&mut self, key: u64) {
        self.add_run(key..key.saturating_add(1));
    }

    pub fn add_run(&mut self, run: Range<u64>) {
        if run.is_empty() {
            return;
        }
        // Most sets are built in order.
        if self.0.last().is_none_or(|last| last.end < run.start) {
            return self.0.push(run);
        }
        let from = self.0.partition_point(|known| known.end < run.start);
        let to = self.0.partition_point(|known| known.start <= run.end);
        let merged = self.0[from..to].iter().fold(run, |all, known| {
            all.start.min(known.start)..all.end.max(known.end)
        });
        self.0.splice(from..to, [merged]);
    }

    pub fn add_all(&mut self, other: &Self) {
        other.0.iter().for_each(|run| self.add_run(run.clone()));
    }

    pub fn contains(&self, key: u64) -> bool {
        self.covers(key..key.saturating_add(1))
    }

    pub fn covers(&self, run: Range<u64>) -> bool {
        self.overlapping(&run)
            .first()
            .is_some_and(|known| known.start <= run.start && run.end <= known.end)
    }

    fn overlapping(&self, run: &Range<u64>) -> &[Range<u64>] {
        let later = &self.0[self.0.partition_point(|known| known.end <= run.start)..];
        &later[..later.partition_point(|known| known.start < run.end)]
    }

    pub fn within(&self, run: Range<u64>) -> Self {
        let clipped = self
            .overlapping(&run)
            .iter()
            .map(|known| known.start.max(run.start)..known.end.min(run.end));
        Self(clipped.filter(|run| !run.is_empty()).collect())
    }

    pub fn without(&self, other: &Self) -> Self {
        let mut rest = Self::default();
        for run in &self.0 {
            let mut start = run.start;
            for cut in other.overlapping(run) {
                rest.add_run(start..cut.start);
                start = cut.end;
            }
            rest.add_run(start..run.end);
        }
        rest
    }

    pub fn shared_with(&self, other: &Self) -> Self {
        self.without(&self.without(other))
    }

    pub fn runs(&self) -> &[Range<u64>] {
        &self.0
    }

    pub fn iter(&self) -> impl Iterator<Item = u64> {
        self.0.iter().cloned().flatten()
    }

    pub fn last(&self) -> Option<u64> {
        self.0.last().map(|run| run.end - 1)
    }

    pub fn first(&self) -> Option<u64> {
        self.0.first().map(|run| run.start)
    }

    /// The first that is `key` or above.
    pub fn first_from(&self, key: u64) -> Option<u64> {
        self.overlapping(&(key..u64::MAX))
            .first()
            .map(|run| run.start.max(key))
    }

    pub fn count(&self) -> u64 {
        self.0.iter().map(|run| run.end - run.start).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromIterator<u64> for Keys {
    fn from_iter<I: IntoIterator<Item = u64>>(keys: I) -> Self {
        let mut set = Self::default();
        keys.into_iter().for_each(|key| set.add(key));
        set
    }
}

/// Stored as each run's distance from the last, and its length.
impl From<Keys> for Vec<(u64, u64)> {
    fn from(keys: Keys) -> Self {
        let mut end = 0;
        keys.0
            .iter()
            .map(|run| {
                (
                    run.start - std::mem::replace(&mut end, run.end),
                    run.end - run.start,
                )
            })
            .collect()
    }
}

impl From<Vec<(u64, u64)>> for Keys {
    fn from(runs: Vec<(u64, u64)>) -> Self {
        let (mut keys, mut end) = (Self::default(), 0_u64);
        for (distance, length) in runs {
            let start = end.saturating_add(distance);
            end = start.saturating_add(length);
            keys.add_run(start..end);
        }
        keys
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_behaves_like_a_set_of_numbers() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let [(left, left_set), (right, right_set)] = [(); 2].map(|()| {
                let (mut keys, mut set) = (Keys::default(), BTreeSet::new());
                for _ in 0..random.u8(..8) {
                    let start = random.u64(..40);
                    let run = start..start + random.u64(..6);
                    keys.add_run(run.clone());
                    set.extend(run);
                }
                (keys, set)
            });
            assert_eq!(left.count(), left_set.len() as u64);
            assert!((0..50).all(|key| left.contains(key) == left_set.contains(&key)));
            assert_eq!(
                left.without(&right),
                left_set.difference(&right_set).copied().collect()
            );
            assert_eq!(
                left.within(10..20),
                left_set.range(10..20).copied().collect()
            );
            assert_eq!(spool_wal::decode(&spool_wal::encode(&left)), Some(left));
        }
    }
}
