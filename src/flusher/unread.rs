//! Rows in pages that the disk will not give up. They are not lost: they wait as a hole whose extent
//! names the log that they lie in, and their segments are kept.

use std::ops::Range;

use spool_wal::{Durability, Identity, Offset, Sequence};

use super::batch::Batch;
use super::keys::Keys;
use super::ledger::{Hole, Ledger, Mark, Sent};
use super::plan::{Extent, Origin, Purpose, Rules};
use super::{Context, Trouble, Work};
use crate::event::{Event, Loss, LossCause};
use crate::read_retry::Rereads;

impl Work {
    /// The stream has given what it has of the oldest hole. The rest waits, if the log may yet give it.
    pub(super) fn close_or_keep_hole(&mut self, context: &Context, sent: Sent) -> Result<(), Trouble> {
        let sent = self.store.ledger.least_sent(0, sent);
        let hole = &mut self.store.ledger.holes[0];
        if hole.is_unread() || hole.rows == 0 || !self.store.log.has_set_aside(&hole.offsets)? {
            self.close_hole(0);
            return Ok(());
        }
        hole.leave_to_log(sent);
        let rows = hole.rows;
        self.settling.hole_closed();
        self.tell_of_unread(context, rows);
        Ok(())
    }

    /// Takes the dead letters that cannot be read out of a plan that retries them.
    pub(super) fn keep_unread_letters(
        &mut self,
        context: &Context,
        batch: &Batch,
        tried: Option<Sent>,
    ) -> Result<(), Trouble> {
        for gap in &batch.gaps {
            let keys = gap.keys.start..gap.keys.end.min(batch.range.end);
            let ledger = &mut self.store.ledger;
            let Some(plan) = ledger.plan.as_mut().filter(|plan| plan.purpose == Purpose::Retry) else {
                break;
            };
            let rows = Keys::of(keys.clone()).without(&plan.set_aside).count();
            if rows == 0 || !self.store.dead.has_set_aside(&(Offset(keys.start)..Offset(keys.end)))? {
                continue;
            }
            plan.set_aside.add_run(keys.clone());
            let buried_rows = keys.end - keys.start - rows;
            let extent = Extent { origin: Origin::DeadLetters, keys, rules: Rules::default() };
            self.add_hole(Hole { offsets: Range::default(), rows, buried_rows, extent, tried });
            self.store.save(Durability::Synced)?;
            self.tell_of_unread(context, rows);
        }
        Ok(())
    }

    fn tell_of_unread(&mut self, context: &Context, rows: u64) {
        self.rereads = Rereads::new(context.clock.now());
        let sentence = format!("{rows} rows cannot be read from the disk: they are kept until they can");
        context.observer.observe(Event::Damage(&sentence));
    }

    /// Plans the first of them that read again. Returns whether it did anything.
    pub(super) fn plan_take_back(&mut self, context: &mut Context) -> Result<bool, Trouble> {
        if !self.rereads.is_due(context.clock.now()) {
            return Ok(false);
        }
        for index in 0..self.store.ledger.holes.len() {
            if !self.store.ledger.holes[index].is_unread() && !self.spare_stream(context, index)? {
                continue;
            }
            let hole = &self.store.ledger.holes[index];
            context.loader.has_skipped_pages();
            let batch = context.loader.load(&hole.extent, Some(context.pace.limit()))?;
            if batch.gaps.is_empty() {
                self.plan_restore_of(context, index, batch)?;
                return Ok(true);
            }
            if batch.range.end < hole.extent.keys.end {
                // What follows the bad page may read.
                let rest = self.store.ledger.holes[index].split_off(batch.range.end);
                self.add_hole(rest);
            } else if context.loader.has_skipped_pages() {
                continue;
            } else {
                // Its pages read, and hold no good frame.
                self.close_hole(index);
            }
            self.store.save(Durability::Synced)?;
            return Ok(true);
        }
        if !self.store.ledger.holes.is_empty() {
            self.rereads.put_off(context.clock.now());
        }
        Ok(false)
    }

    /// A hole need not wait for a stream that is away if the log gives all of it again. Returns whether it does.
    fn spare_stream(&mut self, context: &mut Context, index: usize) -> Result<bool, Trouble> {
        let sent = self.store.ledger.least_sent(index, Sent::with(context.table()?.statement.by_identity));
        let hole = &mut self.store.ledger.holes[index];
        if !self.store.log.has_set_aside(&hole.offsets)? {
            return Ok(false);
        }
        let keys = hole.offsets.start.0..hole.offsets.end.0;
        let mut rest = Extent { origin: Origin::Log, keys, rules: Rules::default() };
        while !rest.keys.is_empty() {
            let batch = context.loader.load(&rest, Some(context.settings.batch))?;
            if !batch.gaps.is_empty() {
                return Ok(false);
            }
            rest.keys.start = batch.range.end;
        }
        hole.leave_to_log(sent);
        Ok(true)
    }

    /// Gives up the oldest, for when their segments alone keep intake out of the log.
    pub(super) fn make_room_from_unread(&mut self) -> Result<(), Trouble> {
        let ledger = &self.store.ledger;
        if ledger.plan_for(Purpose::Restore).is_some() {
            return Ok(());
        }
        let in_log = ledger.holes.iter().enumerate().filter(|(_, hole)| hole.extent.origin == Origin::Log);
        if let Some((index, _)) = in_log.min_by_key(|(_, hole)| hole.offsets.start) {
            // One segment's worth is enough.
            let hole = &mut self.store.ledger.holes[index];
            let inside = hole.extent.keys.start + 1..hole.extent.keys.end;
            let mut reader = self.store.log.reader();
            let mut starts = reader.segments()?.iter().map(|segment| segment.first_offset.0);
            let rest = starts.find(|start| inside.contains(start)).map(|start| hole.split_off(start));
            self.close_hole(index);
            self.store.ledger.holes.extend(rest);
            self.store.save(Durability::Synced)?;
        }
        Ok(())
    }
}

impl Ledger {
    /// How the stream's rows of a hole were sent, if they go so `now`. The table may have had no identity
    /// columns when the hole was opened.
    fn least_sent(&self, hole: usize, now: Sent) -> Sent {
        let start = self.holes[hole].offsets.start;
        let opened = self.trail.iter().find(|stretch| stretch.offsets.contains(&start));
        Sent::with(
            now == Sent::WithIdentity && opened.is_some_and(|stretch| stretch.sent == Sent::WithIdentity),
        )
    }

    /// The keys in a log that wait as holes. They may read again before the flusher has taken them back.
    pub(super) fn holes_in(&self, origin: &Origin) -> Keys {
        let mut keys = Keys::default();
        for Hole { offsets, extent, .. } in &self.holes {
            match origin {
                Origin::Log => keys.add_run(offsets.start.0..offsets.end.0),
                Origin::DeadLetters if extent.origin == *origin => keys.add_run(extent.keys.clone()),
                _ => {}
            }
        }
        keys
    }

    /// Rows that are taken back are delivered long after their neighbours, and must settle too.
    pub(super) fn unsettle(&mut self, origin: &Origin, batch: &Batch) {
        let (start, Some(part)) = (Offset(batch.range.start), batch.parts.first()) else { return };
        match origin {
            Origin::Log if start < self.settled.offset => {
                let sequence = Sequence(part.frame.first().sequence - Sequence(1));
                self.settled = Mark { offset: start, after: Identity { sequence, timestamp_ns: 0 } };
            }
            Origin::DeadLetters => self.dead.settled = self.dead.settled.min(start),
            _ => {}
        }
    }

    /// Names the rest of such a hole by what the trail says of its place. Dead letters have no place there.
    pub(super) fn loss_of_unread(&self, hole: &Hole) -> Loss {
        let offsets = Offset(hole.extent.keys.start)..hole.offsets.end;
        let around = self
            .trail
            .iter()
            .filter(|near| near.offsets.start < offsets.end && offsets.start < near.offsets.end);
        let bounds = around.map(|near| {
            let first = near.first.sequence + (offsets.start - near.offsets.start);
            (first, Sequence(near.last.sequence - Sequence(near.offsets.end - offsets.end)))
        });
        let (first, last) =
            bounds.reduce(|one, other| (one.0.min(other.0), one.1.max(other.1))).unwrap_or_default();
        let stream = self.trail.last().map_or("", |stretch| &stretch.source.stream);
        Loss { rows: hole.rows, ..Loss::of_sequences(LossCause::Damage, stream, first..last + 1) }
    }
}
