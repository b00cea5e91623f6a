//! A pipeline's files as a reader without the lock sees them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use spool_wal::{Checkpoint, Disk, Offset, Reader, Result, Segment, Tail};

use super::dead::{self, Letter};
use super::keys::Keys;
use super::ledger::Ledger;
use super::plan::Origin;
use crate::facts::{BatchFacts, Facts};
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
        Ok(Checkpoint::read(disk, dir)?.and_then(|bytes| spool_wal::decode(&bytes)))
    }

    /// Reads the checkpoint and the newest segment, and changes nothing.
    pub fn read(disk: Arc<dyn Disk>, dir: &Path) -> Result<Self> {
        Self::read_with(&mut Reader::new(disk.clone(), dir), disk, dir)
    }

    /// The same past any page of that segment that fails to read. Also returns whether there was one.
    pub fn salvage(disk: Arc<dyn Disk>, dir: &Path) -> Result<(Self, bool)> {
        let mut log = Reader::new(disk.clone(), dir).past_read_errors();
        Ok((Self::read_with(&mut log, disk, dir)?, !log.take_unread().is_empty()))
    }

    fn read_with(log: &mut Reader, disk: Arc<dyn Disk>, dir: &Path) -> Result<Self> {
        let start = |dir: &Path| {
            Ok(Segment::list(&*disk, dir)?.first().map(|first| first.first_offset).unwrap_or_default())
        };
        let mut ledger = match Self::read_ledger(&*disk, dir)? {
            Some(ledger) => ledger,
            None => Ledger::starting_at(start(dir)?, start(&dead::dir(dir))?),
        };
        dead::catch_up(&mut ledger, &mut Reader::new(disk.clone(), &dead::dir(dir)))?;
        let last = log.last_before(Offset(u64::MAX))?;
        Ok(Self::of(disk, dir, ledger, last.map(|frame| frame.tail())))
    }

    /// From what a running pipeline holds in memory. `tail` must have been read after `ledger`.
    pub fn of(disk: Arc<dyn Disk>, dir: &Path, ledger: Ledger, tail: Option<Tail>) -> Self {
        let tail = tail.filter(|tail| tail.end >= ledger.tail.end).unwrap_or_else(|| ledger.tail.clone());
        Self { ledger, tail, disk, dir: dir.to_owned() }
    }

    /// About how much of the log the plan's batch takes. Zero for a batch from elsewhere.
    pub fn planned_bytes(&self) -> Result<u64> {
        let Some(plan) = self.ledger.plan.as_ref().filter(|plan| plan.extent.origin == Origin::Log) else {
            return Ok(0);
        };
        let rows = Keys::of(plan.batch().keys).without(&plan.set_aside).without(&plan.found);
        let (mut reader, mut bytes) = (Reader::new(self.disk.clone(), &self.dir), 0);
        reader.seek(Offset(plan.extent.keys.start))?;
        while let Some(frame) = reader.next_frame()?.filter(|frame| frame.offsets().start.0 < plan.cut) {
            let ours = rows.within(frame.offsets().start.0..frame.offsets().end.0).count();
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
        let marks = &self.ledger.dead;
        dead::visit(&mut self.dead_reader(), marks.delivered.max(from)..marks.tail.end, |letter| {
            if self.ledger.is_dead(letter.offset) { visit(letter) } else { Ok(()) }
        })
    }

    /// All but what intake knows, and the size of the folder.
    pub fn facts(&self) -> Result<Facts> {
        let (ledger, received_rows) = (&self.ledger, self.tail.end.0);
        let mut rest = received_rows;
        // Clamped, so that the sum holds even while an old checkpoint catches up with the dead letters.
        let [lost_rows, filtered_rows, dead_rows, backlog_rows] =
            [ledger.lost_rows, ledger.filtered_rows, ledger.dead_rows(), ledger.backlog_rows(self.tail.end)]
                .map(|rows| {
                    let rows = rows.min(rest);
                    rest -= rows;
                    rows
                });
        let mut reader = Reader::new(self.disk.clone(), &self.dir);
        let segments = reader.segments()?.to_vec();
        let owed_rows = reader.owed().into_iter().map(|sequences| sequences.end - sequences.start);
        let first_needed =
            segments.partition_point(|segment| segment.first_offset <= ledger.delivered).saturating_sub(1);
        let head = if ledger.delivered < self.tail.end { head(&mut reader, ledger.delivered)? } else { None };
        let logged_rows = self.tail.end - ledger.delivered;
        let logged_bytes =
            head.map_or(0, |(_, bytes_before)| self.tail.payload_bytes.saturating_sub(bytes_before));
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
            unsettled_rows: (ledger.delivered - ledger.settled.offset).min(rest),
            unconfirmed_rows: ledger.unconfirmed.as_ref().map_or(0, |range| range.end - range.start),
            possibly_doubled_rows: ledger.possibly_doubled_rows,
            discarded_rows: ledger.discarded_rows,
            losses: ledger.losses.clone(),
            segments: segments.len() as u64,
            backlog_disk_bytes: segments[first_needed..].iter().map(|segment| segment.bytes).sum(),
            backlog_limit_bytes: Some(ledger.log_limit_bytes).filter(|bytes| *bytes > 0),
            stream: Some(Source::decode(&self.tail.source).stream).filter(|stream| !stream.is_empty()),
            table: ledger.table.as_ref().map(|table| table.name.clone()),
            guarantee: ledger.level(),
            batch: ledger.plan.as_ref().map(|plan| BatchFacts {
                rows: Keys::of(plan.batch().keys).without(&plan.set_aside).without(&plan.found).count(),
                token: plan.token.to_string(),
                server: plan.server.clone(),
                in_doubt: true,
            }),
            ..Facts::default()
        })
    }
}

/// The timestamp of the first readable record from `offset` on, and the log's payload bytes before it.
fn head(reader: &mut Reader, offset: Offset) -> Result<Option<(i64, u64)>> {
    reader.seek(offset)?;
    let Some(frame) = reader.next_frame()? else { return Ok(None) };
    let (mut timestamp_ns, mut bytes) = (frame.first().timestamp_ns, frame.payload_bytes().start);
    let passed = (offset - frame.offsets().start) as usize;
    if let Some(unpacked) = (passed > 0).then(|| frame.unpack()).flatten() {
        bytes += unpacked.records().take(passed).map(|record| record.payload.len() as u64).sum::<u64>();
        timestamp_ns =
            unpacked.records().nth(passed).map_or(timestamp_ns, |record| record.identity.timestamp_ns);
    }
    Ok(Some((timestamp_ns, bytes)))
}
