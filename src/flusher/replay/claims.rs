//! Comparing by a key or a payload. Neither need be unique, so this compares how many rows claim
//! each with how many the table has.
//!
//! The claims wait in a temporary file. They are divided into classes that fit in memory, and each
//! class costs one scan of the table.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};

use crate::flusher::verify::scratch_dir;

const CLASS_ROWS: u64 = 200_000;

/// One row that a message makes.
#[derive(Debug, Clone, Copy)]
pub struct Claim {
    pub sequence: u64,
    pub item: u32,
    pub kind: Kind,
    /// Of its key or payload.
    pub hash: u64,
    /// Equal for rows that are alike in all that was published.
    pub content: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// It is ours to send if the table lacks it.
    Owed,
    /// Not ours to send, though it may be in the table.
    Excused,
    /// The daemon has yet to send it, and may do so while we count.
    Coming,
}

const KINDS: [Kind; 3] = [Kind::Owed, Kind::Excused, Kind::Coming];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Stored,
    Missing,
    /// Some row of its key is absent, and nothing tells which.
    Unknown,
}

pub struct Claims {
    file: BufWriter<File>,
    rows: u64,
    /// One for each claim, once they have been judged.
    verdicts: Vec<Verdict>,
}

/// The claims on one hash.
#[derive(Debug, Default)]
struct Tally {
    /// By [`Kind`].
    claims: [u32; KINDS.len()],
    stored: u32,
    /// How many of the owed rows have been judged.
    judged: u32,
    /// Of the first owed row.
    content: u64,
    /// Whether a later one differs from it.
    is_mixed: bool,
}

impl Tally {
    fn add(&mut self, claim: &Claim) {
        if claim.kind == Kind::Owed {
            if self.claims[Kind::Owed as usize] == 0 {
                self.content = claim.content;
            }
            self.is_mixed |= self.content != claim.content;
        }
        let count = &mut self.claims[claim.kind as usize];
        *count = count.saturating_add(1);
    }

    /// Of the next owed row. Among rows that are alike, it makes no difference which are sent.
    fn judge(&mut self) -> Verdict {
        let [owed, excused, coming] = self.claims;
        let surely_absent = owed.saturating_sub(self.stored);
        let claimed = owed.saturating_add(excused).saturating_add(coming);
        let perhaps_absent = claimed.saturating_sub(self.stored);
        self.judged += 1;
        match self.stored {
            0 => Verdict::Missing,
            // It repeats, and some of its rows are of messages that the stream no longer has.
            _ if claimed > 1 && self.stored > claimed => Verdict::Unknown,
            _ if perhaps_absent == 0 => Verdict::Stored,
            _ if self.is_mixed => Verdict::Unknown,
            _ if self.judged <= surely_absent => Verdict::Missing,
            _ if self.judged <= perhaps_absent => Verdict::Unknown,
            _ => Verdict::Stored,
        }
    }

    /// How many of the table's rows are explained by messages that are not still to come.
    fn explained_rows(&self) -> u64 {
        let [owed, excused, _] = self.claims;
        self.stored.min(owed.saturating_add(excused)).into()
    }
}

impl Claims {
    pub fn new() -> io::Result<Self> {
        let file = tempfile::tempfile_in(scratch_dir()).map_err(no_room)?;
        Ok(Self {
            file: BufWriter::new(file),
            rows: 0,
            verdicts: Vec::new(),
        })
    }

    pub fn push(&mut self, claim: &Claim) -> io::Result<()> {
        let item_and_kind = u64::from(claim.item) << 8 | claim.kind as u64;
        let words =
            [claim.sequence, item_and_kind, claim.hash, claim.content].map(u64::to_le_bytes);
        self.rows += 1;
        self.file.write_all(words.as_flattened()).map_err(no_room)
    }

    /// Has `count` say how many rows the table has of each hash. Returns how many of those the
    /// claims explain.
    pub fn judge(
        &mut self,
        mut count: impl FnMut(&[u64]) -> anyhow::Result<Vec<u32>>,
        progress: impl Fn(u64, u64),
    ) -> anyhow::Result<u64> {
        let (classes, mut explained_rows) = (self.rows.div_ceil(CLASS_ROWS), 0);
        let mut verdicts = vec![Verdict::Unknown; self.rows as usize];
        for class in 0..classes {
            progress(self.rows * class / classes, self.rows);
            let mut tallies = HashMap::<u64, Tally>::new();
            self.each(|_, claim| {
                if claim.hash % classes == class {
                    tallies.entry(claim.hash).or_default().add(claim);
                }
            })?;
            let stored = count(&Vec::from_iter(tallies.keys().copied()))?;
            tallies
                .values_mut()
                .zip(stored)
                .for_each(|(tally, stored)| tally.stored = stored);
            explained_rows += tallies.values().map(Tally::explained_rows).sum::<u64>();
            self.each(|index, claim| {
                if claim.kind == Kind::Owed && claim.hash % classes == class {
                    verdicts[index] = tallies
                        .get_mut(&claim.hash)
                        .map_or(Verdict::Unknown, Tally::judge);
                }
            })?;
        }
        self.verdicts = verdicts;
        Ok(explained_rows)
    }

    /// Visits each message whose rows are owed, with the item and the verdict of each.
    pub fn each_message(mut self, mut visit: impl FnMut(u64, &[(u32, Verdict)])) -> io::Result<()> {
        let verdicts = std::mem::take(&mut self.verdicts);
        let (mut sequence, mut rows) = (0, Vec::new());
        self.each(|index, claim| {
            if claim.sequence != sequence && !rows.is_empty() {
                visit(sequence, &rows);
                rows.clear();
            }
            sequence = claim.sequence;
            rows.extend((claim.kind == Kind::Owed).then(|| (claim.item, verdicts[index])));
        })?;
        if !rows.is_empty() {
            visit(sequence, &rows);
        }
        Ok(())
    }

    fn each(&mut self, mut visit: impl FnMut(usize, &Claim)) -> io::Result<()> {
        self.file.flush().map_err(no_room)?;
        let mut file = BufReader::with_capacity(1 << 16, self.file.get_ref());
        file.rewind()?;
        let mut words = [[0; 8]; 4];
        for index in 0..self.rows as usize {
            file.read_exact(words.as_flattened_mut())?;
            let [sequence, item_and_kind, hash, content] = words.map(u64::from_le_bytes);
            let kind = KINDS[item_and_kind as u8 as usize % KINDS.len()];
            visit(
                index,
                &Claim {
                    sequence,
                    item: (item_and_kind >> 8) as u32,
                    kind,
                    hash,
                    content,
                },
            );
        }
        Ok(())
    }
}

fn no_room(error: io::Error) -> io::Error {
    io::Error::new(
        error.kind(),
        format!("cannot write a temporary file: {error}. Set TMPDIR"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whatever the table really holds of these rows, no verdict may be wrong about it.
    #[test]
    fn no_row_is_sent_that_may_be_there_and_none_is_called_stored_that_may_not_be() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut claims = Claims::new().unwrap();
            let mut rows = Vec::new();
            for sequence in 0..random.u64(1..12) {
                let (hash, kind) = (random.u64(..4), KINDS[random.usize(..6).saturating_sub(3)]);
                let claim = Claim {
                    sequence,
                    item: 0,
                    kind,
                    hash,
                    content: hash * 2 + u64::from(random.u8(..4) == 0),
                };
                claims.push(&claim).unwrap();
                rows.push((claim, random.bool()));
            }
            let stored = |hash: &u64| {
                rows.iter()
                    .filter(|(claim, is_there)| claim.hash == *hash && *is_there)
                    .count() as u32
            };
            claims
                .judge(|hashes| Ok(hashes.iter().map(stored).collect()), |_, _| {})
                .unwrap();
            let mut verdicts = HashMap::new();
            claims
                .each_message(|sequence, rows| _ = verdicts.insert(sequence, rows[0].1))
                .unwrap();

            for content in 0..8 {
                let alike = rows
                    .iter()
                    .filter(|(claim, _)| (claim.content, claim.kind) == (content, Kind::Owed));
                let absent = alike.clone().filter(|(_, is_there)| !is_there).count();
                let judged = |verdict| {
                    alike
                        .clone()
                        .filter(|(claim, _)| verdicts[&claim.sequence] == verdict)
                        .count()
                };
                let (missing, unknown) = (judged(Verdict::Missing), judged(Verdict::Unknown));
                assert!(
                    (missing..=missing + unknown).contains(&absent),
                    "{rows:?} gave {verdicts:?}"
                );
            }
        }
    }

    #[test]
    fn older_rows_of_a_key_that_repeats_prove_nothing() {
        let verdict = |claims| {
            Tally {
                claims: [claims, 0, 0],
                stored: 9,
                ..Tally::default()
            }
            .judge()
        };
        assert_eq!(
            [verdict(1), verdict(5)],
            [Verdict::Stored, Verdict::Unknown]
        );
    }

    #[test]
    fn of_three_rows_that_are_alike_the_one_that_the_table_lacks_is_sent() {
        let mut tally = Tally {
            claims: [3, 0, 0],
            stored: 2,
            ..Tally::default()
        };
        assert_eq!(
            [(); 3].map(|()| tally.judge()),
            [Verdict::Missing, Verdict::Stored, Verdict::Stored]
        );
    }
}
