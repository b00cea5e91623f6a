//! The flusher's own files: the checkpoint, and the dead letters with their list.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use spool_wal::{Checkpoint, Durability, Group, Log, Offset, Result, Sequence, Tail, Writer};

use super::batch::Batch;
use super::context::Context;
use super::dead::{self, Gone, LeftOut};
use super::extent::{Extent, Origin};
use super::format;
use super::keys::Keys;
use super::ledger::{Book, Ledger};
use super::map::{Change, Save};
use super::pace::Limit;
use super::settings::{MAX_BATCH_ROWS, Settings};
use super::state::Timer;
use super::trouble::Trouble;
use crate::event::{Event, Loss, Observer};
use crate::facts::Doubt;
use crate::source::{Provenance, Turn};

/// After a failed write it is dropped and opened again, so what it holds never runs ahead of the
/// disk for long.
pub struct Store {
    pub ledger: Ledger,
    pub log: Arc<Log>,
    pub dead: Arc<Log>,
    pub dead_writer: Writer,
    /// The dead letters' own room, beside the ledger's `log_limit_bytes`.
    pub dead_bytes: u64,
    pub gone: Gone,
    checkpoint: Checkpoint,
    gone_file: Checkpoint,
    observer: Arc<dyn Observer>,
}

/// For a checkpoint that is missing: all that the logs hold is waiting, and may have been sent.
pub fn lost_ledger(log: Range<Offset>, letters: Range<Offset>, gone: &Gone) -> Ledger {
    let mut ledger = Ledger::default();
    if log.start.0 > 0 {
        // Some may have been deleted before they were settled.
        ledger.change(
            Book::Log,
            0..log.start.0,
            Change::Unconfirm(None, Doubt::Forgotten, log.start.0),
        );
    }
    let mut done = Keys::of(0..letters.start.0);
    gone.evicted
        .iter()
        .for_each(|evicted| done = done.without(&Keys::of(evicted.offsets())));
    done.runs()
        .iter()
        .for_each(|keys| ledger.change(Book::Letters, keys.clone(), Change::Settle(None)));
    ledger.doubt_until(Book::Log, log.end.0);
    ledger.doubt_until(Book::Letters, letters.end.0);
    ledger
}

impl Store {
    /// Recovery must have found the log's end.
    pub fn open(context: &Context) -> Result<Self> {
        let (disk, dir, log) = (
            &context.disk,
            &context.settings.dir,
            context.handoff.log.clone(),
        );
        let dead_dir = dead::dir(dir);
        let (mut checkpoint, mut stored) = Checkpoint::open(disk.clone(), dir)?;
        let mut may_be_old = stored.is_some() && !checkpoint.had_both_slots();
        if stored.is_none() && is_first_start(context, &dead_dir)? {
            // Before the dead letters' folder is made, so that a crash cannot make this look like a
            // loss.
            let value = format::encode(&Ledger::default());
            (0..2).try_for_each(|_| checkpoint.store(&value, Durability::Synced))?;
            stored = Some(value.into());
        }
        let is_current = stored
            .as_ref()
            .is_some_and(|bytes| format::is_current(bytes));
        let stored = stored
            .map(|bytes| format::ledger(&bytes, dir))
            .transpose()?;
        // Nothing is sent before the dead letters' folder has been made.
        may_be_old = may_be_old && !is_first_start(context, &dead_dir)?;

        let (gone_file, gone) = Checkpoint::open(disk.clone(), &dead_dir)?;
        let gone = gone
            .map(|bytes| format::gone(&bytes, &dead_dir))
            .transpose()?
            .unwrap_or_default();
        let dead = Log::new(disk.clone(), &dead_dir, context.settings.dead_limits);
        let named = stored
            .as_ref()
            .map(|ledger| ledger.letters_tail.clone())
            .unwrap_or_default();
        let dead_writer = Writer::open(dead.clone(), &named)?;
        let may_be_sent_until = log.found_end().max(context.planned_until);
        let ledger = stored.unwrap_or_else(|| {
            let letters = dead.start().unwrap_or_default()..dead_writer.tail().end;
            lost_ledger(
                log.start().unwrap_or_default()..may_be_sent_until,
                letters,
                &gone,
            )
        });
        let observer = context.observer.clone();
        let mut store = Self {
            ledger,
            log,
            dead,
            dead_writer,
            dead_bytes: 0,
            gone,
            checkpoint,
            gone_file,
            observer,
        };
        store.reconcile(context)?;
        if may_be_old {
            // The slot that is gone may have held one more plan, for the first rows that wait.
            let waiting = store
                .ledger
                .map(Book::Log)
                .waiting(may_be_sent_until.0)
                .next()
                .unwrap_or_default();
            store
                .ledger
                .doubt_until(Book::Log, waiting.end.min(waiting.start + MAX_BATCH_ROWS));
        }
        store.set_room(&context.settings);
        if !is_current || may_be_old {
            store.ledger.must_save(Save::Twice);
        }
        store.commit()?;
        store.make_first_dead_segment()?;
        Ok(store)
    }

    pub fn set_room(&mut self, settings: &Settings) {
        self.dead_bytes = settings.dead_limits.max_bytes;
        if self.ledger.log_limit_bytes != settings.log_bytes {
            self.ledger.log_limit_bytes = settings.log_bytes;
            self.ledger.must_save(Save::Twice);
        }
    }

    /// Makes the ledger and the list agree with the dead letters, and begins every wait anew.
    fn reconcile(&mut self, context: &Context) -> Result<()> {
        dead::add_to_ledger(&mut self.ledger, &mut self.dead.reader())?;
        let end = self.dead_writer.tail().end.0;
        if self
            .gone
            .evicted
            .iter()
            .any(|letters| letters.offsets().end > end)
        {
            self.gone
                .evicted
                .iter_mut()
                .for_each(|letters| letters.sequences = letters.sequences_at(0..end));
            self.gone
                .evicted
                .retain(|letters| !letters.sequences.is_empty());
            // Other letters will get those offsets, and must never pass for these.
            self.save_gone()?;
        }
        self.keep_segments();
        // A letter in a cut-off end was never removed from its plan, so it will be refused and
        // stored again.
        self.dead.release_cuts()?;
        let now = context.clock.now();
        for (_, _, receipt) in self.ledger.receipts_mut() {
            receipt.timer = Some(Timer {
                sent_at: now,
                next_look: now,
                open_until: now,
            });
        }
        Ok(())
    }

    /// Made in advance, so that there is room for dead letters when the disk is full.
    fn make_first_dead_segment(&mut self) -> Result<()> {
        if self.dead.start().is_some() {
            return Ok(());
        }
        match self
            .dead_writer
            .append(&Group::default(), &[], |_| Vec::new())
        {
            Err(error) if !error.is_full() => Err(error),
            _ => Ok(()),
        }
    }

    pub fn tail(&self) -> Tail {
        self.log
            .tail()
            .filter(|tail| tail.end >= self.ledger.tail.end)
            .unwrap_or_else(|| self.ledger.tail.clone())
    }

    /// Where the stream last went back, or changed.
    pub fn turn(&self) -> Turn {
        Provenance::decode(&self.tail().source).turn
    }

    /// Whether intake may have taken some messages a second time.
    pub fn may_hold_repeats(&self) -> bool {
        let provenance = Provenance::decode(&self.tail().source);
        provenance.unseen_until > Offset(0) || provenance.may_repeat
    }

    pub fn end(&self) -> Offset {
        self.tail().end
    }

    /// Makes the ledger's changes as durable as they must be.
    pub fn commit(&mut self) -> Result<()> {
        let writes: &[Durability] = match self.ledger.take_unsaved() {
            Save::Later => return Ok(()),
            Save::Cached => &[Durability::Cached],
            Save::Synced => &[Durability::Synced],
            Save::Twice => &[Durability::Synced; 2],
        };
        self.ledger.tail = self.tail();
        let value = format::encode(&self.ledger);
        writes
            .iter()
            .try_for_each(|durability| self.checkpoint.store(&value, *durability))?;
        self.keep_segments();
        Ok(())
    }

    pub fn save(&mut self, save: Save) -> Result<()> {
        self.ledger.must_save(save);
        self.commit()
    }

    /// A plan needs its segments. So does a hole, whose segment may be unreadable rather than
    /// damaged.
    fn keep_segments(&self) {
        for (log, book, origin) in [
            (&self.log, Book::Log, Origin::Log),
            (&self.dead, Book::Letters, Origin::DeadLetters),
        ] {
            let holes = self.ledger.map(book).holes().map(|(run, _)| &run.keys);
            let extents = self.ledger.plans().iter().map(|plan| &plan.extent);
            let planned = extents
                .filter(|extent| extent.origin == origin)
                .map(|extent| &extent.keys);
            log.keep(
                holes
                    .chain(planned)
                    .map(|keys| Offset(keys.start)..Offset(keys.end))
                    .collect(),
            );
        }
    }

    /// Deletes the segments of `log` that lie within `offsets`, which the ledger must have given
    /// up. Returns whether there were any.
    pub fn remove(&mut self, log: &Arc<Log>, offsets: Range<Offset>) -> Result<bool> {
        if log
            .first_end(offsets.start)
            .is_none_or(|end| end > offsets.end)
        {
            return Ok(false);
        }
        // Both slots, or damage to one would bring back a map that points at deleted rows.
        self.save(Save::Twice)?;
        log.remove(offsets.start, offsets.end)?;
        Ok(true)
    }

    pub fn save_gone(&mut self) -> Result<()> {
        let value = format::encode(&self.gone);
        (0..2).try_for_each(|_| self.gone_file.store(&value, Durability::Synced))
    }

    pub fn lose(&mut self, loss: Loss) {
        self.observer.observe(Event::Loss(&loss));
        self.ledger.totals.lost_rows += loss.rows;
        loss.add_to(&mut self.ledger.totals.losses);
        self.ledger.must_save(Save::Twice);
    }

    /// Says that `rows` among `sequences` may be stored twice. `new_rows` of them have not been
    /// counted before.
    pub fn report_doubles(&mut self, rows: u64, new_rows: u64, sequences: Range<Sequence>) {
        if rows > 0 {
            let sequences = sequences.start..=Sequence(sequences.end - Sequence(1));
            self.observer
                .observe(Event::PossiblyDoubled { rows, sequences });
            self.ledger.totals.possibly_doubled_rows += new_rows;
            self.ledger.must_save(Save::Twice);
        }
    }

    pub fn load(
        &self,
        context: &mut Context,
        extent: &Extent,
        limit: Option<Limit>,
    ) -> std::result::Result<Batch, Trouble> {
        let batch = context.loader.load(extent, limit, &self.gone.evicted);
        context
            .loader
            .take_damage()
            .iter()
            .for_each(|damage| self.log.keep_evidence(damage));
        batch
    }

    /// Which of the rows `keys` of `batch` are absent from the table on purpose.
    pub fn left_out(&self, batch: &Batch, keys: &Keys) -> std::result::Result<LeftOut, Trouble> {
        if self.ledger.letters_tail.end == Offset(0) && self.gone.discarded.is_empty() {
            return Ok(LeftOut::default());
        }
        let rows = batch.collect(keys, false, |key, row| (key, row.record.identity))?;
        Ok(dead::left_out(
            &rows,
            &self.ledger,
            &self.gone,
            &mut self.dead.reader(),
        )?)
    }
}

fn is_first_start(context: &Context, dead_dir: &Path) -> Result<bool> {
    let unlisted = |cause| spool_wal::Error::Io {
        action: "list",
        path: PathBuf::from(dead_dir),
        cause,
    };
    let has_dead_files = !context.disk.list(dead_dir).map_err(unlisted)?.is_empty();
    Ok(!has_dead_files && context.handoff.log.start().unwrap_or_default() == Offset(0))
}
