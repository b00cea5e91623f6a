//! Dead letters: a second log, whose notes say why each record is there.

use std::collections::HashSet;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use spool_wal::{Frame, Identity, Offset, Reader, Record, Result, Sequence, Unpacked};

use super::extent::{Numbering, ONE_ROW};
use super::keys::Keys;
use super::ledger::{Book, Ledger};
use super::map::Save;
use crate::clickhouse::Token;
use crate::source::{Source, Turn};

const MAX_DISCARDED_RUNS: usize = 2048;
const MAX_EVICTED_RUNS: usize = 12_000;

pub fn dir(pipeline_dir: &Path) -> PathBuf {
    pipeline_dir.join("dead")
}

/// The note of a frame of dead letters.
#[derive(Debug, Serialize, Deserialize)]
pub struct DeadLetterNote {
    /// The token of the plan that they were removed from, and their keys in it. After a crash, this
    /// frame is enough to remove them from the plan again.
    pub token: Token,
    pub keys: Keys,
    /// How a try that may have landed sent them, if there was one.
    pub tried: Option<Sent>,
    /// Why each was refused.
    pub causes: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sent {
    WithIdentity,
    WithoutIdentity,
    /// Only in a checkpoint of version 1.
    Never,
    /// Each message as several rows, numbered in this way.
    Numbered(Numbering),
}

impl Sent {
    pub fn numbering(self) -> Numbering {
        if let Self::Numbered(numbering) = self {
            numbering
        } else {
            ONE_ROW
        }
    }
}

impl DeadLetterNote {
    pub fn of(frame: &Frame) -> Option<Self> {
        spool_wal::decode(&frame.note()?)
    }
}

/// Whether `frame` only holds the places of letters that did not fit. No message has an empty
/// subject.
pub fn has_only_identities(frame: &Frame) -> bool {
    let has_no_subject =
        |unpacked: Unpacked| unpacked.records().any(|record| record.subject.is_empty());
    frame.payload_bytes().is_empty() && frame.unpack_envelopes().is_some_and(has_no_subject)
}

#[derive(Debug, Clone, Copy)]
pub struct Letter<'a> {
    pub offset: Offset,
    pub source: &'a Source,
    pub record: Record<'a>,
    pub cause: &'a str,
    /// Whether an insert that may have landed has held it.
    pub was_tried: bool,
}

/// Visits the readable letters within `offsets`. Returns early with the first error of `visit`.
pub fn visit<E: From<spool_wal::Error>>(
    reader: &mut Reader,
    offsets: Range<Offset>,
    mut visit: impl FnMut(Letter<'_>) -> std::result::Result<(), E>,
) -> std::result::Result<(), E> {
    if offsets.is_empty() {
        return Ok(());
    }
    reader.seek(offsets.start)?;
    while let Some(frame) = reader
        .next_frame()?
        .filter(|frame| frame.offsets().start < offsets.end)
    {
        let (source, note) = (Source::decode(frame.source()), DeadLetterNote::of(&frame));
        let was_tried = note.as_ref().is_some_and(|note| note.tried.is_some());
        let causes = note.map(|note| note.causes);
        let Some(unpacked) = frame.unpack() else {
            continue;
        };
        for (index, record) in unpacked.records().enumerate() {
            let offset = frame.offsets().start + index as u64;
            let cause = causes
                .as_ref()
                .and_then(|causes| causes.get(index))
                .map_or("", String::as_str);
            if offsets.contains(&offset) {
                visit(Letter {
                    offset,
                    source: &source,
                    record,
                    cause,
                    was_tried,
                })?;
            }
        }
    }
    Ok(())
}

/// Tells `ledger` of the letters that were appended after it was stored.
pub fn add_to_ledger(ledger: &mut Ledger, reader: &mut Reader) -> Result<()> {
    reader.seek(ledger.letters_tail.end)?;
    while let Some(frame) = reader.next_frame()? {
        if let Some(note) = DeadLetterNote::of(&frame)
            && let Some(mut plan) = ledger
                .plans()
                .iter()
                .find(|plan| plan.token == note.token)
                .cloned()
        {
            plan.set_aside.add_all(&note.keys);
            // As durably as when they were added: the batch goes without them under the same token.
            ledger.put_plan(plan, Save::Synced);
        }
        ledger.letters_tail = frame.tail();
    }
    Ok(())
}

/// The dead letters whose bytes are gone. Stored in the dead letters' own checkpoint.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Gone {
    pub discarded: Discarded,
    /// In the order of their offsets.
    pub evicted: Vec<Evicted>,
}

/// Letters that were deleted for room. They are still dead letters, and a retry fetches them from
/// the stream.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Evicted {
    pub first_offset: Offset,
    /// One for each offset from there on.
    pub sequences: Keys,
    pub source: Source,
    /// The first message and the last.
    pub ends: (Identity, Identity),
}

impl Evicted {
    pub fn offsets(&self) -> Range<u64> {
        self.first_offset.0..(self.first_offset + self.sequences.count()).0
    }

    pub fn sequences_at(&self, offsets: Range<u64>) -> Keys {
        let skipped = Offset(offsets.start) - self.first_offset;
        let count = Offset(offsets.end) - self.first_offset.max(Offset(offsets.start));
        self.sequences
            .iter()
            .skip(skipped as usize)
            .take(count as usize)
            .collect()
    }

    fn offset_of(&self, message: Identity) -> Option<Offset> {
        let (first, last) = self.ends;
        let is_of_our_time =
            (first.timestamp_ns..=last.timestamp_ns).contains(&message.timestamp_ns);
        (is_of_our_time && self.sequences.contains(message.sequence.0))
            .then(|| self.first_offset + self.sequences.within(0..message.sequence.0).count())
    }
}

impl Gone {
    pub fn is_evicted(&self, offset: Offset) -> bool {
        self.evicted
            .iter()
            .any(|letters| letters.offsets().contains(&offset.0))
    }

    /// A retry checks only the ends of a run against the stream, so no run may reach across `turn`.
    pub fn evict(&mut self, offset: Offset, source: &Source, message: Identity, turn: Turn) {
        let index = self
            .evicted
            .partition_point(|letters| letters.first_offset < offset);
        let before = index
            .checked_sub(1)
            .map(|before| &mut self.evicted[before])
            .filter(|before| {
                let last = before.ends.1;
                let is_later =
                    last.sequence < message.sequence && last.timestamp_ns <= message.timestamp_ns;
                let is_same_history = before.source == *source && !turn.separates(last, message);
                before.offsets().end == offset.0 && is_same_history && is_later
            });
        match before {
            Some(before) => {
                before.sequences.add(message.sequence.0);
                before.ends.1 = message;
            }
            None => {
                let (sequences, source) = (Keys::from_iter([message.sequence.0]), source.clone());
                self.evicted.insert(
                    index,
                    Evicted {
                        first_offset: offset,
                        sequences,
                        source,
                        ends: (message, message),
                    },
                );
            }
        }
    }

    /// Whether it has grown too long for a checkpoint's slot.
    pub fn is_crowded(&self) -> bool {
        self.evicted
            .iter()
            .map(|letters| 16 + letters.sequences.runs().len())
            .sum::<usize>()
            > MAX_EVICTED_RUNS
    }
}

/// The stream ranges of dead letters that were given up, so that nobody takes them for missing
/// rows.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Discarded(Vec<Run>);

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Run {
    first: Identity,
    last: Identity,
    /// Old runs are joined to keep the list short, and then also cover rows that were never dead.
    is_exact: bool,
}

impl Run {
    fn leads_to(&self, next: &Self) -> bool {
        self.is_exact
            && next.is_exact
            && self.last.sequence + 1 == next.first.sequence
            && self.last.timestamp_ns <= next.first.timestamp_ns
    }

    fn covers(&self, row: Identity) -> bool {
        let (a, b) = (self.first.timestamp_ns, self.last.timestamp_ns);
        (self.first.sequence..=self.last.sequence).contains(&row.sequence)
            && (a.min(b)..=a.max(b)).contains(&row.timestamp_ns)
    }
}

impl Discarded {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Letters are listed one by one while there is room. A range is less exact: if the stream goes
    /// back and its clock repeats, the range also covers a new message that reuses a letter's
    /// sequence.
    pub fn add(&mut self, row: Identity) {
        self.add_run(row, row);
    }

    /// Of these, only the sequences and the times of the first and the last are known.
    pub fn add_evicted(&mut self, letters: &Evicted, sequences: &Keys) {
        let at = |sequence, end: Identity| Identity {
            sequence: Sequence(sequence),
            ..end
        };
        for run in sequences.runs() {
            self.add_run(
                at(run.start, letters.ends.0),
                at(run.end - 1, letters.ends.1),
            );
        }
    }

    fn add_run(&mut self, first: Identity, last: Identity) {
        self.0.push(Run {
            first,
            last,
            is_exact: true,
        });
        if self.0.len() > MAX_DISCARDED_RUNS {
            let unbroken = self
                .0
                .windows(2)
                .position(|pair| pair[0].leads_to(&pair[1]));
            let later = self.0.remove(unbroken.unwrap_or(0) + 1);
            let run = &mut self.0[unbroken.unwrap_or(0)];
            *run = Run {
                first: run.first.min(later.first),
                last: run.last.max(later.last),
                is_exact: unbroken.is_some(),
            };
        }
    }
}

/// Which of some rows are absent from the table on purpose.
#[derive(Debug, Default)]
pub struct LeftOut {
    /// They are dead letters, or were until they were discarded.
    pub surely: Keys,
    /// They lie among discarded letters that are no longer listed one by one, or some letters
    /// cannot be read.
    pub perhaps: Keys,
    pub has_unread_letters: bool,
}

pub fn left_out(
    rows: &[(u64, Identity)],
    ledger: &Ledger,
    Gone { discarded, evicted }: &Gone,
    reader: &mut Reader,
) -> Result<LeftOut> {
    let mut left_out = LeftOut::default();
    let (Some(lowest), Some(highest)) = (
        rows.iter().map(|row| row.1).min(),
        rows.iter().map(|row| row.1).max(),
    ) else {
        return Ok(left_out);
    };
    let mut dead = HashSet::new();
    if ledger.dead_rows() > 0 {
        reader.seek(ledger.first_open(Book::Letters))?;
        while let Some(frame) = reader.next_frame()? {
            if let Some(unpacked) = frame.unpack_envelopes() {
                let letters = (frame.offsets().start.0..)
                    .zip(unpacked.records().map(|record| record.identity));
                let live = letters.filter(|(offset, row)| {
                    (lowest..=highest).contains(row) && ledger.is_dead(Offset(*offset))
                });
                dead.extend(live.map(|(_, row)| row));
            }
        }
    }
    let (singles, near): (Vec<&Run>, Vec<_>) = discarded
        .0
        .iter()
        .filter(|run| {
            run.first.sequence <= highest.sequence && run.last.sequence >= lowest.sequence
        })
        .partition(|run| run.first == run.last);
    let has_hole = ledger.map(Book::Letters).holes().next().is_some();
    left_out.has_unread_letters = !reader.take_unread().is_empty() || has_hole;
    dead.extend(singles.iter().map(|run| run.first));
    for &(key, row) in rows {
        let covering = || near.iter().filter(|run| run.covers(row));
        let mut offsets = evicted.iter().filter_map(|letters| letters.offset_of(row));
        if dead.contains(&row)
            || offsets.any(|offset| ledger.is_dead(offset))
            || covering().any(|run| run.is_exact)
        {
            left_out.surely.add(key);
        } else if left_out.has_unread_letters || covering().next().is_some() {
            left_out.perhaps.add(key);
        }
    }
    Ok(left_out)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(sequence: u64, timestamp_ns: i64) -> Identity {
        Identity {
            sequence: Sequence(sequence),
            timestamp_ns,
        }
    }

    fn is_surely_discarded(discarded: &Discarded, row: Identity) -> bool {
        discarded
            .0
            .iter()
            .any(|run| run.is_exact && run.covers(row))
    }

    #[test]
    fn a_message_that_takes_a_discarded_letters_place_is_not_taken_for_it() {
        let mut discarded = Discarded::default();
        (1..=3).for_each(|sequence| discarded.add(row(sequence, 100 * sequence as i64)));
        assert!(is_surely_discarded(&discarded, row(2, 200)));
        assert!(!is_surely_discarded(&discarded, row(2, 201)));
    }

    #[test]
    fn a_long_unbroken_run_stays_exact_and_scattered_letters_stay_few() {
        let mut discarded = Discarded::default();
        (1..=10_000).for_each(|sequence| discarded.add(row(sequence, sequence as i64)));
        assert!(is_surely_discarded(&discarded, row(5, 5)));
        (6000..12_000).for_each(|half| discarded.add(row(2 * half, 2 * half as i64)));
        assert_eq!(discarded.0.len(), MAX_DISCARDED_RUNS);
        assert!(!is_surely_discarded(&discarded, row(12_001, 12_001)));
    }
}
