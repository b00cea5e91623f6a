//! Comparing by payload. Payloads repeat, so this compares how often each is owed with how often it
//! is stored.
//!
//! The entries wait in a temporary file. Their hashes are divided into classes that fit in memory,
//! and each class costs one scan of the table.

use std::collections::HashMap;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::PathBuf;

use spool_wal::Sequence;
use tempfile::SpooledTempFile;

use super::{Basis, Entry};

const CLASS_ROWS: u64 = 200_000;
const IN_MEMORY_BYTES: usize = 4 << 20;
const ENTRY_BYTES: usize = 32;

/// Lists of entries, each with a label.
pub struct Pages<T> {
    file: SpooledTempFile,
    pages: Vec<(T, Range<u64>)>,
    payload_rows: u64,
}

/// The payloads of one class.
pub struct Tally(HashMap<u64, Claims>);

/// Who has a claim on the table's rows of one payload, and how many rows there are.
#[derive(Default)]
struct Claims {
    /// Rows that were found by identity.
    taken: u32,
    owed: u32,
    /// Rows that may or may not be there.
    excused: u32,
    stored: u32,
}

impl Claims {
    fn unclaimed(&self) -> u32 {
        self.stored.saturating_sub(self.taken)
    }

    fn surplus(&self) -> u32 {
        self.unclaimed()
            .saturating_sub(self.owed)
            .saturating_sub(self.excused)
    }

    /// The copies of the next owed row. Of rows that are alike the oldest go short, since only
    /// they can be past the TTL, and the newest gets the surplus.
    fn deal(&mut self) -> u32 {
        let copies = match self.owed {
            owed if owed > self.unclaimed() => 0,
            1 => 1 + self.surplus(),
            _ => 1,
        };
        (self.owed, self.stored) = (
            self.owed.saturating_sub(1),
            self.stored.saturating_sub(copies),
        );
        copies
    }
}

/// Where a temporary file goes. /tmp is often in memory.
pub fn scratch_dir() -> PathBuf {
    let on_disk = Some(PathBuf::from("/var/tmp")).filter(|dir| dir.is_dir());
    on_disk
        .filter(|_| std::env::var_os("TMPDIR").is_none())
        .unwrap_or_else(std::env::temp_dir)
}

impl<T: Clone> Pages<T> {
    pub fn new() -> Self {
        Self {
            file: tempfile::spooled_tempfile_in(IN_MEMORY_BYTES, scratch_dir()),
            pages: Vec::new(),
            payload_rows: 0,
        }
    }

    pub fn count(&self) -> usize {
        self.pages.len()
    }

    pub fn payload_rows(&self) -> u64 {
        self.payload_rows
    }

    pub fn classes(&self) -> u64 {
        self.payload_rows.div_ceil(CLASS_ROWS)
    }

    pub fn push(&mut self, label: T, entries: &[Entry]) -> io::Result<()> {
        let start = self.pages.last().map_or(0, |(_, bytes)| bytes.end);
        self.write(start, entries)?;
        self.pages
            .push((label, start..start + (entries.len() * ENTRY_BYTES) as u64));
        self.payload_rows += entries
            .iter()
            .filter(|entry| entry.basis == Basis::Payload)
            .count() as u64;
        Ok(())
    }

    pub fn read(&mut self, index: usize) -> io::Result<(T, Vec<Entry>)> {
        let (label, place) = self.pages[index].clone();
        let mut bytes = vec![0; (place.end - place.start) as usize];
        self.file.seek(SeekFrom::Start(place.start))?;
        self.file.read_exact(&mut bytes)?;
        let (words, _) = bytes.as_chunks::<8>();
        Ok((label, words.as_chunks::<4>().0.iter().map(decode).collect()))
    }

    fn write(&mut self, position: u64, entries: &[Entry]) -> io::Result<()> {
        let words: Vec<[u8; 8]> = entries.iter().flat_map(encode).collect();
        self.file.seek(SeekFrom::Start(position))?;
        self.file.write_all(words.as_flattened()).map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("cannot write a temporary file: {error}. Set TMPDIR."),
            )
        })
    }

    pub fn tally(&mut self, class: u64, classes: u64) -> io::Result<Tally> {
        let mut all = HashMap::<u64, Claims>::new();
        for index in 0..self.count() {
            let (_, entries) = self.read(index)?;
            for entry in entries.iter().filter(|entry| entry.basis == Basis::Payload) {
                if entry.hash % classes == class {
                    let claims = all.entry(entry.hash).or_default();
                    claims.owed = claims.owed.saturating_add(1);
                }
            }
        }
        // A second pass, so that the rows which need no comparing take no memory.
        for index in 0..self.count() {
            for entry in self
                .read(index)?
                .1
                .iter()
                .filter(|entry| entry.basis != Basis::Payload)
            {
                if let Some(claims) = all.get_mut(&entry.hash) {
                    claims.taken = claims.taken.saturating_add(entry.copies);
                    claims.excused = claims
                        .excused
                        .saturating_add((entry.basis == Basis::Excused).into());
                }
            }
        }
        Ok(Tally(all))
    }

    /// Gives each entry of the tally's class its copies.
    pub fn deal(&mut self, Tally(mut all): Tally) -> io::Result<()> {
        for index in 0..self.count() {
            let (_, mut entries) = self.read(index)?;
            for entry in entries
                .iter_mut()
                .filter(|entry| entry.basis == Basis::Payload)
            {
                if let Some(claims) = all.get_mut(&entry.hash) {
                    entry.copies = claims.deal();
                }
            }
            self.write(self.pages[index].1.start, &entries)?;
        }
        Ok(())
    }
}

impl Tally {
    /// `count` says how many rows the table has of each hash.
    pub fn find<E>(&mut self, count: impl FnOnce(&[u64]) -> Result<Vec<u32>, E>) -> Result<(), E> {
        let (hashes, claims): (Vec<u64>, Vec<_>) = self
            .0
            .iter_mut()
            .map(|(hash, claims)| (*hash, claims))
            .unzip();
        claims
            .into_iter()
            .zip(count(&hashes)?)
            .for_each(|(claims, stored)| claims.stored = stored);
        Ok(())
    }

    pub fn has_surplus(&self) -> bool {
        self.0.values().any(|claims| claims.surplus() > 0)
    }

    /// One more row of this payload may rightly be in the table.
    pub fn excuse(&mut self, hash: u64) {
        if let Some(claims) = self.0.get_mut(&hash) {
            claims.excused = claims.excused.saturating_add(1);
        }
    }

    /// For when some rows could not be read: a payload that recurs among the others is likely
    /// theirs too.
    pub fn excuse_recurring(&mut self) {
        let recurring = self
            .0
            .values_mut()
            .filter(|claims| claims.owed > 1 || claims.taken > 0);
        recurring.for_each(|claims| claims.excused = u32::MAX);
    }
}

const BASES: [Basis; 3] = [Basis::Identity, Basis::Payload, Basis::Excused];

fn encode(entry: &Entry) -> [[u8; 8]; 4] {
    let state = (entry.basis as u64) << 32 | u64::from(entry.copies);
    let state = state | u64::from(entry.is_selected) << 40;
    [entry.key, entry.sequence.0, entry.hash, state].map(u64::to_le_bytes)
}

fn decode(words: &[[u8; 8]; 4]) -> Entry {
    let [key, sequence, hash, state] = words.map(u64::from_le_bytes);
    let basis = BASES[(state >> 32) as u8 as usize % BASES.len()];
    Entry {
        key,
        sequence: Sequence(sequence),
        hash,
        copies: state as u32,
        basis,
        is_selected: state >> 40 != 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_pages_and_classes_gives_the_difference_of_two_multisets() {
        const HASHES: usize = 12;
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut pages = Pages::new();
            let mut claimed = [[0_u32; BASES.len()]; HASHES];
            for _ in 0..random.u8(1..5) {
                let entries = (0..random.u64(..15)).map(|key| {
                    let (hash, basis) =
                        (random.usize(..HASHES), BASES[random.usize(..BASES.len())]);
                    claimed[hash][basis as usize] += 1;
                    let copies = (basis == Basis::Identity).into();
                    Entry {
                        key,
                        sequence: Sequence(key),
                        hash: hash as u64,
                        copies,
                        basis,
                        is_selected: true,
                    }
                });
                pages.push((), &entries.collect::<Vec<_>>()).unwrap();
            }
            let unnamed = [(); HASHES].map(|()| random.u32(..5));

            let classes = random.u64(1..4);
            for class in 0..classes {
                let mut tally = pages.tally(class, classes).unwrap();
                let stored = |&hash: &u64| claimed[hash as usize][0] + unnamed[hash as usize];
                tally
                    .find(|hashes| io::Result::Ok(hashes.iter().map(stored).collect()))
                    .unwrap();
                pages.deal(tally).unwrap();
            }

            let entries: Vec<_> = (0..pages.count())
                .flat_map(|index| pages.read(index).unwrap().1)
                .collect();
            for (hash, [_, owed, excused]) in claimed
                .into_iter()
                .enumerate()
                .filter(|(_, rows)| rows[1] > 0)
            {
                let alike = entries
                    .iter()
                    .filter(|row| (row.hash, row.basis) == (hash as u64, Basis::Payload));
                let missing = alike.clone().filter(|row| row.copies == 0).count() as u32;
                let doubled: u32 = alike.map(|row| row.copies.saturating_sub(1)).sum();
                assert_eq!(missing, owed.saturating_sub(unnamed[hash]));
                assert_eq!(doubled, unnamed[hash].saturating_sub(owed + excused));
            }
        }
    }
}
