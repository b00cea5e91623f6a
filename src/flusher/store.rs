//! The flusher's own files, the checkpoint and the dead letters, and the deleting of segments.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use spool_wal::{Checkpoint, Disk, Durability, Group, Identity, Limits, Log, Offset, Result, Writer};

use super::batch::{Batch, Window};
use super::dead::{self, Burial, Discarded, LeftOut};
use super::keys::Keys;
use super::ledger::{Hole, Ledger, Sent};
use super::plan::{Origin, Purpose};
use crate::event::{Event, Loss, LossCause, Observer};

/// After a failed write it is dropped and opened again, so what it holds never runs ahead of the disk for long.
pub struct Store {
    pub ledger: Ledger,
    pub log: Arc<Log>,
    pub dead: Arc<Log>,
    checkpoint: Checkpoint,
    dead_writer: Writer,
    disk: Arc<dyn Disk>,
    dead_dir: PathBuf,
    discarded: Discarded,
    discarded_file: Checkpoint,
    observer: Arc<dyn Observer>,
}

impl Store {
    /// `log` must have been recovered.
    pub fn open(
        disk: &Arc<dyn Disk>,
        dir: &Path,
        log: Arc<Log>,
        dead_limits: Limits,
        observer: Arc<dyn Observer>,
    ) -> Result<Self> {
        let (checkpoint, stored) = Checkpoint::open(disk.clone(), dir)?;
        let stored: Option<Ledger> = stored.and_then(|bytes| spool_wal::decode(&bytes));
        let (discarded_file, discarded) = Checkpoint::open(disk.clone(), &dead::dir(dir))?;
        let dead = Log::new(disk.clone(), &dead::dir(dir), dead_limits);
        let dead_writer = Writer::open(
            dead.clone(),
            &stored.as_ref().map(|ledger| ledger.dead.tail.clone()).unwrap_or_default(),
        )?;

        let mut ledger = stored.unwrap_or_else(|| Ledger {
            forgotten_until: log.tail().unwrap_or_default().end,
            ..Ledger::starting_at(log.start().unwrap_or_default(), dead.start().unwrap_or_default())
        });
        dead::catch_up(&mut ledger, &mut dead.reader())?;
        let has_new_limit =
            std::mem::replace(&mut ledger.log_limit_bytes, log.limits().max_bytes) != ledger.log_limit_bytes;
        let discarded = Discarded::decode(discarded.as_deref());
        let mut store = Self {
            ledger,
            log,
            dead,
            checkpoint,
            dead_writer,
            disk: disk.clone(),
            dead_dir: dead::dir(dir),
            discarded,
            discarded_file,
            observer,
        };
        store.keep_holes();
        // A letter beyond the cut was never taken out of its plan, and is buried again.
        store.dead.release_cuts()?;
        if has_new_limit {
            store.save(Durability::Synced)?;
        }
        if store.dead.start().is_none() {
            // An empty frame makes the first segment, which is the reserve for when the disk is full.
            match store.dead_writer.append(&Group::default(), &[], |_| Vec::new()) {
                Err(error) if !error.is_full() => return Err(error),
                _ => {}
            }
        }
        Ok(store)
    }

    pub fn end(&self) -> Offset {
        self.log.tail().map_or(self.ledger.tail.end, |tail| tail.end)
    }

    pub fn save(&mut self, durability: Durability) -> Result<()> {
        if let Some(tail) = self.log.tail().filter(|tail| tail.end > self.ledger.tail.end) {
            self.ledger.tail = tail;
        }
        self.keep_holes();
        self.checkpoint.store(&spool_wal::encode(&self.ledger), durability)
    }

    /// A hole's segment may have been unreadable rather than damaged, so it stays while the hole does.
    fn keep_holes(&self) {
        let (mut in_log, mut in_dead) = (Vec::new(), Vec::new());
        for Hole { offsets, extent, .. } in &self.ledger.holes {
            match extent.origin {
                Origin::DeadLetters => in_dead.push(Offset(extent.keys.start)..Offset(extent.keys.end)),
                _ => in_log.push(offsets.clone()),
            }
        }
        self.log.keep(in_log);
        self.dead.keep(in_dead);
    }

    pub fn lose(&mut self, loss: Loss) {
        self.observer.observe(Event::Loss(&loss));
        self.ledger.lose(loss);
    }

    /// Counts `rows` that are sent though they may be in the table, and names the `keys` that they are among.
    pub fn count_possibly_doubled(&mut self, batch: &Batch, keys: &Keys, rows: u64) -> std::io::Result<()> {
        let sequences = batch.collect(keys, false, |_, row| row.record.identity.sequence)?;
        if let (1.., Some(&first), Some(&last)) = (rows, sequences.iter().min(), sequences.iter().max()) {
            self.ledger.possibly_doubled_rows += rows;
            self.observer.observe(Event::PossiblyDoubled { rows, sequences: first..=last });
        }
        Ok(())
    }

    /// Deletes the segments of `log` that lie within `offsets`, which the ledger must have given up.
    pub fn remove(&mut self, log: &Arc<Log>, offsets: Range<Offset>) -> Result<()> {
        if log.first_end(offsets.start).is_some_and(|end| end <= offsets.end) {
            // Both slots, or damage to one would bring back a mark that points at deleted rows.
            self.save(Durability::Synced)?;
            self.save(Durability::Synced)?;
            log.remove(offsets.start, offsets.end)?;
        }
        Ok(())
    }

    /// Which of the rows `keys` of `batch` are absent from the table on purpose.
    pub fn left_out(&self, batch: &Batch, keys: &Keys) -> std::result::Result<LeftOut, super::Trouble> {
        if self.ledger.dead.tail.end == Offset(0) && self.ledger.lost_rows == 0 {
            return Ok(LeftOut::default());
        }
        let rows = batch.collect(keys, false, |key, row| (key, row.record.identity))?;
        Ok(dead::left_out(&rows, &self.ledger, &self.discarded, &mut self.dead.reader())?)
    }

    /// The most that one burial should hold, uncompressed.
    pub fn burial_bytes(&self) -> usize {
        self.dead.limits().segment_bytes as usize
    }

    /// Takes the `guilty` rows of `window`, given by index with their causes, out of the plan for good.
    pub fn bury(&mut self, window: &Window, guilty: Vec<(usize, String)>, tried: Option<Sent>) -> Result<()> {
        let (Some(plan), Some((_, first_cause))) = (&self.ledger.plan, guilty.first().cloned()) else {
            return Ok(());
        };
        let (rows, mut group) = (window.rows(), Group::default());
        guilty.iter().for_each(|(index, _)| group.push(&rows[*index].record));
        let keys: Keys = guilty.iter().map(|(index, _)| window.keys[*index]).collect();
        let causes = guilty.into_iter().map(|(_, cause)| cause).collect();
        let note = spool_wal::encode(&Burial { token: plan.token, keys: keys.clone(), tried, causes });
        let source = spool_wal::encode(&*window.source);

        // A retry buries again before it frees anything, so other burials leave room for that.
        let limits = self.dead.limits();
        let is_retry = plan.purpose == Purpose::Retry;
        let spare_bytes = if is_retry { 0 } else { 2 * limits.segment_bytes };
        while self.dead.used_bytes() + spare_bytes > limits.max_bytes && self.free_dead_segment()? {}
        let could_fit = (group.raw_bytes() as u64) < 8 * limits.max_bytes;
        let is_kept = loop {
            match self.dead_writer.append(&group, &source, |_| note.clone()) {
                Ok(_) => break true,
                Err(error) if !error.is_full() => return Err(error),
                Err(_) if could_fit && (self.free_delivered_segments()? || self.free_dead_segment()?) => {}
                Err(_) => break is_retry && self.bury_beyond_limit(&group, &source, &note)?,
            }
        };
        self.ledger.dead.tail = self.dead_writer.tail().clone();
        if let Some(plan) = &mut self.ledger.plan {
            plan.set_aside.add_all(&keys);
        }
        if is_kept {
            self.observer.observe(Event::Buried { rows: keys.count(), cause: &first_cause });
            return Ok(());
        }
        let identities: Vec<_> = group.records().map(|record| record.identity).collect();
        identities.iter().for_each(|identity| self.discarded.add(*identity));
        self.forget(&identities, identities.len() as u64, &window.source.stream, LossCause::DeadLettersFull)?;
        self.save(Durability::Synced)
    }

    /// A letter that is refused again must not be lost for want of room beside its own first copy,
    /// which goes as soon as the retry has passed it. Returns whether the disk had the room.
    fn bury_beyond_limit(&mut self, group: &Group, source: &[u8], note: &[u8]) -> Result<bool> {
        let limits = self.dead.limits();
        self.reopen_dead(Limits { max_bytes: limits.max_bytes.saturating_mul(2), ..limits })?;
        let is_kept = match self.dead_writer.append(group, source, |_| note.to_vec()) {
            Err(error) if !error.is_full() => return Err(error),
            appended => appended.is_ok(),
        };
        self.reopen_dead(limits)?;
        Ok(is_kept)
    }

    fn reopen_dead(&mut self, limits: Limits) -> Result<()> {
        self.dead = Log::new(self.disk.clone(), &self.dead_dir, limits);
        self.dead_writer = Writer::open(self.dead.clone(), self.dead_writer.tail())?;
        self.keep_holes();
        self.dead.release_cuts()
    }

    /// Deletes segments that are delivered but not settled. Returns whether there were any.
    pub fn free_delivered_segments(&mut self) -> Result<bool> {
        let (log, before) = (self.log.clone(), self.log.start());
        self.remove(&log, Offset(0)..self.ledger.delivered)?;
        Ok(log.start() != before)
    }

    /// Deletes the oldest segment of dead letters, unless a plan needs it. Returns whether it did.
    fn free_dead_segment(&mut self) -> Result<bool> {
        let Some(end) = self.dead.first_end(Offset(0)) else { return Ok(false) };
        if end > self.ledger.dead.delivered && self.ledger.is_retrying() {
            return Ok(false);
        }
        self.discard_dead(end, LossCause::DeadLettersFull)?;
        self.remove(&self.dead.clone(), Offset(0)..end)?;
        Ok(true)
    }

    /// Gives up the dead letters before `end`, and counts them as lost.
    pub fn discard_dead(&mut self, end: Offset, cause: LossCause) -> Result<()> {
        let offsets = self.ledger.dead.delivered..end.min(self.ledger.dead.tail.end);
        if offsets.is_empty() {
            return Ok(());
        }
        let (mut ends, mut stream, mut visited) = (Vec::new(), String::new(), 0);
        dead::visit(&mut self.dead.reader(), offsets.clone(), |letter| {
            self.discarded.add(letter.record.identity);
            // Letters that were refused again lie out of order.
            ends.push(letter.record.identity);
            ends.sort_unstable();
            if ends.len() > 2 {
                ends.remove(1);
            }
            visited += 1;
            stream.clone_from(&letter.source.stream);
            Result::Ok(())
        })?;
        if visited < offsets.end - offsets.start {
            // A letter that cannot be read may be any row that has been sent.
            let sent = self.ledger.trail.iter().map(|stretch| stretch.last);
            ends.extend(sent.chain([Identity::default(), self.ledger.tail.last]));
        }
        self.forget(&ends, offsets.end - offsets.start, &stream, cause)?;
        if cause == LossCause::DeadLettersDropped {
            self.ledger.discarded_rows += offsets.end - offsets.start;
        }
        self.ledger.dead.delivered = offsets.end;
        self.save(Durability::Synced)
    }

    /// Stores the list of the discarded, and counts `rows` as lost. `identities` hold the first and the last.
    fn forget(&mut self, identities: &[Identity], rows: u64, stream: &str, cause: LossCause) -> Result<()> {
        self.discarded_file.store(&spool_wal::encode(&self.discarded), Durability::Synced)?;
        let (first, last) = (identities.iter().min(), identities.iter().max());
        let (first, last) = (first.copied().unwrap_or_default(), last.copied().unwrap_or_default());
        self.lose(Loss { cause, rows, stream: stream.to_owned(), first, last });
        Ok(())
    }
}
