//! A pipeline's files as a reader without the lock sees them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use spool_wal::{Checkpoint, Disk, Offset, Reader, Result, Segment, Sequence, Tail};

use super::causes::{self, Cause};
use super::dead::{self, Gone, Letter};
use super::extent::Origin;
use super::keys::Keys;
use super::ledger::{Book, Ledger};
use super::plan::Plan;
use super::{format, store};
use crate::facts::{BatchFacts, Doubt, Facts};
use crate::source::Source;

pub struct Snapshot {
    pub ledger: Ledger,
    pub tail: Tail,
    pub(super) disk: Arc<dyn Disk>,
    pub(super) dir: PathBuf,
}

impl Snapshot {
    /// The checkpoint alone, which may lag behind both logs.
    pub fn read_ledger(disk: &dyn Disk, dir: &Path) -> Result<Option<Ledger>> {
        Checkpoint::read(disk, dir)?
            .map(|bytes| format::ledger(&bytes, dir))
            .transpose()
    }

    /// The dead letters whose bytes are gone. Read afresh each time, since letters may be discarded
    /// meanwhile.
    pub(super) fn gone(&self) -> Result<Gone> {
        read_gone(&*self.disk, &self.dir)
    }

    /// The sequences of the dead letters that only the stream still has, oldest first.
    pub fn evicted_letters(&self) -> Result<Vec<Sequence>> {
        let evicted = self.gone()?.evicted;
        let all = evicted
            .iter()
            .flat_map(|letters| letters.offsets().zip(letters.sequences.iter()));
        Ok(all
            .filter(|(offset, _)| self.ledger.is_dead(Offset(*offset)))
            .map(|(_, at)| Sequence(at))
            .collect())
    }

    /// Reads the checkpoint and the newest segment, and changes nothing.
    pub fn read(disk: Arc<dyn Disk>, dir: &Path) -> Result<Self> {
        Self::read_with(&mut Reader::new(disk.clone(), dir), disk, dir)
    }

    /// The same past any page of that segment that fails to read. Also returns whether there was
    /// one.
    pub fn salvage(disk: Arc<dyn Disk>, dir: &Path) -> Result<(Self, bool)> {
        let mut log = Reader::new(disk.clone(), dir).past_read_errors();
        Ok((
            Self::read_with(&mut log, disk, dir)?,
            !log.take_unread().is_empty(),
        ))
    }

    fn read_with(log: &mut Reader, disk: Arc<dyn Disk>, dir: &Path) -> Result<Self> {
        let start = |dir: &Path| {
            Ok(Segment::list(&*disk, dir)?
                .first()
                .map(|first| first.first_offset)
                .unwrap_or_default())
        };
        let mut ledger = match Self::read_ledger(&*disk, dir)? {
            Some(ledger) => ledger,
            None => {
                let (log, letters): (Offset, Offset) = (start(dir)?, start(&dead::dir(dir))?);
                store::lost_ledger(log..log, letters..letters, &read_gone(&*disk, dir)?)
            }
        };
        dead::add_to_ledger(&mut ledger, &mut Reader::new(disk.clone(), &dead::dir(dir)))?;
        let last = log.last_before(Offset(u64::MAX))?;
        Ok(Self::of(disk, dir, ledger, last.map(|frame| frame.tail())))
    }

    /// From what a running pipeline holds in memory. `tail` must have been read after `ledger`.
    pub fn of(disk: Arc<dyn Disk>, dir: &Path, ledger: Ledger, tail: Option<Tail>) -> Self {
        let tail = tail
            .filter(|tail| tail.end >= ledger.tail.end)
            .unwrap_or_else(|| ledger.tail.clone());
        Self {
            ledger,
            tail,
            disk,
            dir: dir.to_owned(),
        }
    }

    /// About how much of the log the batch of `plan` takes. Zero for a batch from elsewhere.
    pub fn planned_bytes(&self, plan: &Plan) -> Result<u64> {
        if plan.extent.origin != Origin::Log {
            return Ok(0);
        }
        let rows = plan.owed_now(&Keys::of(plan.extent.keys.clone()));
        let (mut reader, mut bytes) = (Reader::new(self.disk.clone(), &self.dir), 0);
        reader.seek(Offset(plan.extent.keys.start))?;
        while let Some(frame) = reader
            .next_frame()?
            .filter(|frame| frame.offsets().start.0 < plan.cut)
        {
            let ours = rows
                .within(frame.offsets().start.0..frame.offsets().end.0)
                .count();
            bytes += frame.stored_bytes() as u64 * ours / frame.count().max(1);
        }
        Ok(bytes)
    }

    pub fn dead_reader(&self) -> Reader {
        Reader::new(self.disk.clone(), &dead::dir(&self.dir))
    }

    /// Visits the dead letters at `from` and beyond, oldest first, until `visit` fails.
    pub fn dead_letters<E: From<spool_wal::Error>>(
        &self,
        from: Offset,
        mut visit: impl FnMut(Letter<'_>) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let (ledger, gone) = (&self.ledger, self.gone()?);
        let offsets = ledger.first_open(Book::Letters).max(from)..ledger.letters_tail.end;
        dead::visit(&mut self.dead_reader(), offsets, |letter| {
            let is_evicted = gone.is_evicted(letter.offset) || letter.record.subject.is_empty();
            if ledger.is_dead(letter.offset) && !is_evicted {
                visit(letter)
            } else {
                Ok(())
            }
        })
    }

    /// Of the dead letters at `from` and beyond, the most frequent first. Reads each of them.
    pub fn dead_causes(&self, from: Offset) -> Result<Vec<Cause>> {
        let mut causes: Vec<Cause> = Vec::new();
        self.dead_letters(from, |letter| {
            causes::count(&mut causes, letter.cause, letter.record.identity.sequence);
            Result::Ok(())
        })?;
        let evicted = self.evicted_letters()?;
        if let (Some(&first_sequence), Some(&last_sequence)) =
            (evicted.iter().min(), evicted.iter().max())
        {
            let cause =
                "deleted to make room: `spool dead retry` fetches them from JetStream".to_owned();
            causes.push(Cause {
                example: cause.clone(),
                cause,
                rows: evicted.len() as u64,
                first_sequence,
                last_sequence,
            });
        }
        causes.sort_by_key(|cause| std::cmp::Reverse(cause.rows));
        Ok(causes)
    }

    /// So many dead letters were deleted for room, and only the stream has them.
    pub fn evicted_rows(&self) -> Result<u64> {
        let evicted = self.gone()?.evicted;
        Ok(evicted
            .iter()
            .map(|letters| self.ledger.open_rows(Book::Letters, letters.offsets()))
            .sum())
    }

    /// All but what intake knows, and the size of the folder.
    pub fn facts(&self) -> Result<Facts> {
        let (ledger, received_rows) = (&self.ledger, self.tail.end.0);
        let (totals, first_open) = (&ledger.totals, ledger.first_open(Book::Log));
        let mut rest = received_rows;
        // Clamped, so that the sum holds even while an old checkpoint catches up with the dead
        // letters.
        let [lost_rows, filtered_rows, dead_rows, backlog_rows] = [
            totals.lost_rows,
            totals.filtered_rows,
            ledger.dead_rows(),
            ledger.backlog_rows(self.tail.end),
        ]
        .map(|rows| {
            let rows = rows.min(rest);
            rest -= rows;
            rows
        });
        let mut reader = Reader::new(self.disk.clone(), &self.dir);
        let segments = reader.segments()?.to_vec();
        let owed_rows = reader
            .owed()
            .into_iter()
            .map(|sequences| sequences.end - sequences.start);
        let first_needed = segments
            .partition_point(|segment| segment.first_offset <= first_open)
            .saturating_sub(1);
        let head = if first_open < self.tail.end {
            head(&mut reader, first_open)?
        } else {
            None
        };
        let logged_rows = self.tail.end - first_open;
        let logged_bytes = head.map_or(0, |(_, bytes_before)| {
            self.tail.payload_bytes.saturating_sub(bytes_before)
        });
        let unchecked_rows = ledger.unchecked_rows();
        let mut causes = BTreeSet::from_iter(ledger.unconfirmed().map(|(.., doubt)| doubt));
        causes.extend((unchecked_rows > 0).then_some(Doubt::Unchecked));
        Ok(Facts {
            received_rows,
            delivered_rows: rest,
            backlog_rows,
            filtered_rows,
            dead_rows,
            lost_rows,
            // Rows that were dropped or set aside are taken to be of the average size.
            backlog_bytes: (u128::from(logged_bytes) * u128::from(backlog_rows)
                / u128::from(logged_rows.max(1))) as u64,
            oldest_waiting_at_ms: head.map(|(timestamp_ns, _)| timestamp_ns / 1_000_000),
            damaged_rows: ledger.damaged_rows() - ledger.unread_rows(),
            unread_rows: owed_rows.fold(ledger.unread_rows(), u64::saturating_add),
            has_unread_end: reader.ends_in_cut(),
            unsettled_rows: ledger.unsettled_rows().min(rest),
            unconfirmed_rows: ledger
                .unconfirmed_rows()
                .saturating_add(unchecked_rows)
                .min(received_rows),
            unconfirmed_causes: causes.into_iter().collect(),
            possibly_doubled_rows: totals.possibly_doubled_rows,
            suspected_double_rows: totals.suspected_doubles(),
            discarded_rows: totals.discarded_rows,
            losses: totals.losses.clone(),
            segments: segments.len() as u64,
            backlog_disk_bytes: segments[first_needed..]
                .iter()
                .map(|segment| segment.bytes)
                .sum(),
            backlog_limit_bytes: Some(ledger.log_limit_bytes).filter(|bytes| *bytes > 0),
            stream: Some(Source::decode(&self.tail.source).stream)
                .filter(|stream| !stream.is_empty()),
            table: ledger.table.as_ref().map(|table| table.name.clone()),
            guarantee: ledger.level(),
            batch: ledger.plans().first().map(|plan| BatchFacts {
                rows: plan.owed_now(&Keys::of(plan.extent.keys.clone())).count(),
                token: plan.token.to_string(),
                server: plan.server.clone(),
                in_doubt: true,
                stuck: false,
            }),
            ..Facts::default()
        })
    }
}

fn read_gone(disk: &dyn Disk, pipeline_dir: &Path) -> Result<Gone> {
    let dir = dead::dir(pipeline_dir);
    Ok(Checkpoint::read(disk, &dir)?
        .map(|bytes| format::gone(&bytes, &dir))
        .transpose()?
        .unwrap_or_default())
}

/// The timestamp of the first readable record from `offset` on, and the log's payload bytes before
/// it.
fn head(reader: &mut Reader, offset: Offset) -> Result<Option<(i64, u64)>> {
    reader.seek(offset)?;
    let Some(frame) = reader.next_frame()? else {
        return Ok(None);
    };
    let (mut timestamp_ns, mut bytes) = (frame.first().timestamp_ns, frame.payload_bytes().start);
    let passed = (offset - frame.offsets().start) as usize;
    if let Some(unpacked) = (passed > 0).then(|| frame.unpack()).flatten() {
        bytes += unpacked
            .records()
            .take(passed)
            .map(|record| record.payload.len() as u64)
            .sum::<u64>();
        timestamp_ns = unpacked
            .records()
            .nth(passed)
            .map_or(timestamp_ns, |record| record.identity.timestamp_ns);
    }
    Ok(Some((timestamp_ns, bytes)))
}
