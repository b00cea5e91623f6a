//! Rows in memory. They stay compressed, and are unpacked a frame at a time when they are needed.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::io;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use spool_wal::{Frame, Identity, Sequence, Unpacked};

use super::extent::Rules;
use super::keys::Keys;
use super::stretch::{Beyond, Edge, Stretch};
use crate::clickhouse::{Row, Tally};
use crate::rows::Kept;
use crate::source::{Source, Turn};

/// A row that is smaller than this is never taken for the cause of a failed upload.
pub const HEAVY_BYTES: usize = 64 << 10;

/// Some rows of each of some messages, by key.
pub type Items = BTreeMap<u64, Vec<u32>>;

#[derive(Default, Clone)]
pub struct Batch {
    /// The range that was read, with its gaps.
    pub range: Range<u64>,
    pub parts: Vec<Part>,
    pub gaps: Vec<Gap>,
    /// The rows that were loaded.
    pub loaded: Keys,
    /// Those of them that the rules drop.
    pub filtered: Keys,
    /// How many of the filtered messages decoded to no rows at all.
    pub empty_messages: u64,
    /// Where a message can make many rows in the table, those that the rules keep.
    pub items: Items,
    /// They are from a stream that has gone back, so some may be newer messages in the place of
    /// ours.
    pub is_forked: bool,
    /// The stream no longer has the message at the edge of the range, so only their timestamps show
    /// that they are the messages that the log held.
    pub is_judged_by_time: bool,
    /// A crash of NATS can bring back messages that an interest stream had dropped. So these may
    /// include messages that spool never took, in place of some that it did take.
    pub may_have_untaken: bool,
}

/// A frame, some or all of whose records are in a batch.
#[derive(Clone)]
pub struct Part {
    pub frame: Frame,
    pub source: Arc<Source>,
    pub turn: Turn,
    /// Rows from a stream are named by sequence, the others by offset.
    pub is_by_sequence: bool,
    /// Kept for a frame that several small batches share.
    pub unpacked: Option<Unpacked>,
}

/// Offsets that the log has no good frame for.
#[derive(Debug, Clone)]
pub struct Gap {
    /// May reach beyond the batch.
    pub keys: Range<u64>,
    /// The first record after it.
    pub next: Option<Beyond>,
}

impl Gap {
    /// A gap with no frame after it is reported as ending where the read ended. This extends it to
    /// `end`.
    pub fn as_far_as(&self, end: u64) -> Self {
        let keys = if self.next.is_some() {
            self.keys.clone()
        } else {
            self.keys.start..end
        };
        Self {
            keys,
            next: self.next.clone(),
        }
    }
}

fn malformed() -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        "a frame has a good checksum and malformed records",
    )
}

impl Part {
    pub fn keys(&self) -> Range<u64> {
        match self.is_by_sequence {
            true => self.frame.first().sequence.0..self.frame.last().sequence.0.saturating_add(1),
            false => self.frame.offsets().start.0..self.frame.offsets().end.0,
        }
    }

    /// Of the whole frame, uncompressed.
    pub fn payload_bytes(&self) -> u64 {
        let totals = self.frame.payload_bytes();
        totals.end - totals.start
    }

    pub fn visit(
        &self,
        keys: &Keys,
        with_payloads: bool,
        visit: &mut dyn FnMut(u64, Row<'_>) -> ControlFlow<()>,
    ) -> io::Result<ControlFlow<()>> {
        let keys = keys.within(self.keys());
        if keys.is_empty() {
            return Ok(ControlFlow::Continue(()));
        }
        let unpack = || {
            if with_payloads {
                self.frame.unpack()
            } else {
                self.frame.unpack_envelopes()
            }
        };
        let unpacked = self
            .unpacked
            .clone()
            .or_else(unpack)
            .ok_or_else(malformed)?;
        let keyed = (self.frame.offsets().start.0..)
            .zip(unpacked.records())
            .map(|(offset, record)| {
                (
                    if self.is_by_sequence {
                        record.identity.sequence.0
                    } else {
                        offset
                    },
                    record,
                )
            });
        // Both ascend.
        let mut runs = keys.runs().iter().peekable();
        let wanted = keyed.filter(|(key, _)| {
            while runs.next_if(|run| run.end <= *key).is_some() {}
            runs.peek().is_some_and(|run| run.start <= *key)
        });
        Ok(wanted
            .take(keys.count() as usize)
            .try_for_each(|(key, record)| visit(key, Row::whole(&self.source.stream, record))))
    }

    /// The first and the last of a log's records within `range`, with their keys.
    pub fn ends(&self, range: &Range<u64>) -> io::Result<(Range<u64>, Identity, Identity)> {
        let own = self.keys();
        let keys = own.start.max(range.start)..own.end.min(range.end);
        let last = if keys.end == own.end {
            self.frame.last()
        } else {
            self.first_from(keys.end - 1)?
        };
        Ok((keys, self.first_from(range.start)?, last))
    }

    /// Its first record at or after `key`.
    pub fn first_from(&self, key: u64) -> io::Result<Identity> {
        let mut first = (key <= self.keys().start).then(|| self.frame.first());
        if first.is_none() {
            let _ = self.visit(&Keys::of(key..u64::MAX), false, &mut |_, row| {
                first = Some(row.record.identity);
                ControlFlow::Break(())
            })?;
        }
        first.ok_or_else(malformed)
    }
}

impl Batch {
    /// For rows fetched from the stream: whether newer messages may have reused their sequences. If
    /// the stream has gone back over them, only timestamps tell old from new, and a clock that was
    /// set back defeats that.
    pub fn may_be_newer(&self, turn: Turn) -> bool {
        let may_be_reused = self.range.start <= turn.highest.0;
        self.is_forked || (self.is_judged_by_time && may_be_reused)
    }

    /// The rows that the rules let through.
    pub fn wanted(&self) -> Keys {
        self.loaded.without(&self.filtered)
    }

    /// Sees what `rules` keep. Where that is many rows of a message, the batch ends once it has
    /// `most_rows`.
    pub fn apply(&mut self, rules: &Rules, most_rows: u64) -> io::Result<()> {
        let mut sieve = rules.sieve();
        if sieve.keeps_all() {
            return Ok(());
        }
        let mut filtered = Keys::default();
        let mut items = Items::new();
        let mut rows = 0;
        let mut end = None;
        let mut empty_messages = 0;
        self.visit(&self.loaded, true, |key, row, _| {
            match sieve.sift(row.record.subject, row.record.payload) {
                Kept::Nothing => filtered.add(key),
                Kept::Empty => {
                    filtered.add(key);
                    empty_messages += 1;
                }
                Kept::Whole => {}
                Kept::Items(kept) if rows > 0 && rows + kept.len() as u64 > most_rows => {
                    end = Some(key);
                    return ControlFlow::Break(());
                }
                Kept::Items(kept) => {
                    rows += kept.len() as u64;
                    items.insert(key, kept);
                }
            }
            ControlFlow::Continue(())
        })?;
        (self.filtered, self.items, self.empty_messages) = (filtered, items, empty_messages);
        if let Some(end) = end {
            (self.range.end, self.loaded) = (end, self.loaded.within(0..end));
            self.parts.retain(|part| part.keys().start < end);
        }
        Ok(())
    }

    /// The same messages, without the rows that are `there` already.
    pub fn lacking(&self, there: &Items) -> Cow<'_, Self> {
        let mut batch = Cow::Borrowed(self);
        for (key, there) in there {
            if let Some(items) = batch.to_mut().items.get_mut(key) {
                items.retain(|item| there.binary_search(item).is_err());
            }
        }
        batch
    }

    /// Those of `keys` that are the same message as an earlier one. After damage to the checkpoint,
    /// a message can be among the dead letters twice.
    pub fn repeats(&self, keys: &Keys) -> io::Result<Keys> {
        let mut seen = HashSet::new();
        let repeats = self.collect(keys, false, |key, row| {
            (!seen.insert(row.record.identity)).then_some(key)
        })?;
        Ok(repeats.into_iter().flatten().collect())
    }

    /// For a batch from the log: its keys, parted wherever the stream's order or the source
    /// changes.
    pub fn stretches(
        &self,
        rules: &Rules,
        by_identity: bool,
    ) -> io::Result<Vec<(Range<u64>, Stretch)>> {
        let mut all: Vec<(Range<u64>, Stretch)> = Vec::new();
        for part in &self.parts {
            let (keys, first, last) = part.ends(&self.range)?;
            let (source, left, right) = (
                (*part.source).clone(),
                Edge::inside(first),
                Edge::inside(last),
            );
            let next = Stretch {
                source,
                turn: part.turn,
                left,
                right,
                rules: rules.clone(),
                by_identity,
            };
            match all.last_mut() {
                Some((earlier, stretch)) if stretch.is_continued_by(&next) => {
                    (earlier.end, stretch.right) = (keys.end, right);
                }
                _ => all.push((keys, next)),
            }
        }
        Ok(all)
    }

    /// Of the rows that these messages make in the table.
    pub fn tally(&self, keys: &Keys) -> io::Result<Tally> {
        let mut tally = Tally::default();
        self.collect(keys, false, |_, row| {
            let rows = row
                .sought_items()
                .iter()
                .map(|item| Tally::of_row(row.record.identity, *item));
            tally = rows.fold(tally, Tally::and);
        })?;
        Ok(tally)
    }

    fn tally_of_messages(&self, keys: &Keys) -> io::Result<Tally> {
        Ok(self
            .collect(keys, false, |_, row| row.record.identity)?
            .into_iter()
            .collect())
    }

    /// No row lies outside these. Dead letters are in no order, so each of them is read.
    pub fn sequences(&self, is_in_order: bool) -> io::Result<Range<Sequence>> {
        let tally = match is_in_order {
            true => self
                .parts
                .iter()
                .flat_map(|part| [part.frame.first(), part.frame.last()])
                .collect(),
            false => self.tally_of_messages(&self.loaded)?,
        };
        Ok(tally.low.sequence..tally.high.sequence + 1)
    }

    /// What its frames take on disk, and what their payloads would uncompressed.
    pub fn stored_and_raw_bytes(&self) -> (u64, u64) {
        let stored = self
            .parts
            .iter()
            .map(|part| part.frame.stored_bytes() as u64)
            .sum();
        (stored, self.parts.iter().map(Part::payload_bytes).sum())
    }

    /// Visits the rows of `keys` in order, until `visit` breaks.
    pub fn visit(
        &self,
        keys: &Keys,
        with_payloads: bool,
        mut visit: impl FnMut(u64, Row<'_>, &Arc<Source>) -> ControlFlow<()>,
    ) -> io::Result<()> {
        for part in &self.parts {
            let mut with_items = |key, row: Row<'_>| {
                visit(
                    key,
                    Row {
                        items: self.items.get(&key).map(Vec::as_slice),
                        ..row
                    },
                    &part.source,
                )
            };
            if part.visit(keys, with_payloads, &mut with_items)?.is_break() {
                break;
            }
        }
        Ok(())
    }

    pub fn collect<T>(
        &self,
        keys: &Keys,
        with_payloads: bool,
        mut map: impl FnMut(u64, Row<'_>) -> T,
    ) -> io::Result<Vec<T>> {
        let mut values = Vec::with_capacity(keys.count() as usize);
        self.visit(keys, with_payloads, |key, row, _| {
            values.push(map(key, row));
            ControlFlow::Continue(())
        })?;
        Ok(values)
    }

    /// The first rows of `keys` that share a source and fit the limits, unpacked. Never empty
    /// unless `keys` is.
    pub fn window(&self, keys: &Keys, max_rows: usize, max_bytes: usize) -> io::Result<Window> {
        let mut window = Window::default();
        self.visit(keys, true, |key, row, source| {
            if window.keys.is_empty() {
                window.source = source.clone();
            } else if window.keys.len() >= max_rows
                || window.group.raw_bytes() + row.record.payload.len() > max_bytes
                || window.source != *source
            {
                return ControlFlow::Break(());
            }
            window.keys.push(key);
            window.items.push(row.items.map(Vec::from));
            window.group.push(&row.record);
            ControlFlow::Continue(())
        })?;
        Ok(window)
    }
}

/// A few rows, uncompressed, for a dry run or to be stored as dead letters.
#[derive(Default)]
pub struct Window {
    pub keys: Vec<u64>,
    pub source: Arc<Source>,
    group: spool_wal::Group,
    items: Vec<Option<Vec<u32>>>,
}

impl Window {
    pub fn rows(&self) -> Vec<Row<'_>> {
        let messages = self.group.records().zip(&self.items);
        messages
            .map(|(record, items)| Row {
                stream: &self.source.stream,
                record,
                items: items.as_deref(),
            })
            .collect()
    }

    pub fn is_one_heavy_row(&self) -> bool {
        self.keys.len() == 1 && self.group.raw_bytes() >= HEAVY_BYTES
    }

    /// The key after its last.
    pub fn end(&self) -> u64 {
        self.keys.last().map_or(u64::MAX, |last| last + 1)
    }
}
