//! Making room: settled segments go, then delivered ones, and waiting ones only under `drop_oldest`.

use spool_wal::{Durability, Identity, Offset};

use super::ledger::{Sent, Stretch};
use super::plan::{Purpose, Rules};
use super::{Context, Trouble, Work};
use crate::config::OnFull;
use crate::event::{Loss, LossCause};
use crate::source::Source;

impl Work {
    /// Whether the log has fewer than two segments to spare.
    pub(super) fn is_short_of_room(&self) -> bool {
        let limits = self.store.log.limits();
        self.store.log.used_bytes() + 2 * limits.segment_bytes > limits.max_bytes
    }

    pub(super) fn make_room(&mut self, context: &mut Context) -> Result<(), Trouble> {
        let (log, dead) = (self.store.log.clone(), self.store.dead.clone());
        self.store.remove(&log, Offset(0)..self.store.ledger.settled.offset)?;
        let marks = &self.store.ledger.dead;
        let unneeded =
            if dead.used_bytes() > dead.limits().max_bytes { marks.delivered } else { marks.settled };
        self.store.remove(&dead, Offset(0)..unneeded)?;
        // The checkpoint must know of each segment, or the loss of the last would go unseen.
        let named = self.store.ledger.tail.end;
        if self.store.end() > named && log.newest_start().is_some_and(|start| start >= named) {
            self.store.save(Durability::Synced)?;
        }

        let is_starved = context.handoff.take_starved();
        if is_starved || self.is_short_of_room() {
            let oldest_end = log.first_end(Offset(0)).filter(|end| *end <= self.store.ledger.delivered);
            match oldest_end {
                Some(end) => self.store.remove(&log, Offset(0)..end)?,
                None if is_starved && log.is_full_of_kept() => self.make_room_from_unread()?,
                None if is_starved && context.settings.on_full == OnFull::DropOldest => {
                    self.drop_oldest(context)?
                }
                None => {}
            }
        }
        Ok(())
    }

    /// Drops the waiting rows up to the end of the oldest segment that no plan needs.
    fn drop_oldest(&mut self, context: &mut Context) -> Result<(), Trouble> {
        let (log, ledger) = (self.store.log.clone(), &self.store.ledger);
        let planned_end = ledger.plan_for(Purpose::Backlog).map(|plan| Offset(plan.extent.keys.end));
        let start =
            ledger.dropped.last().map(|last| last.offsets.end).or(planned_end).unwrap_or(ledger.delivered);
        let first_segment =
            planned_end.or(ledger.dropped.first().map(|first| first.offsets.start)).unwrap_or_default();
        let Some(end) = log.first_end(first_segment) else { return Ok(()) };
        if start < end {
            let stretch = dropped_stretch(context.loader.log_reader(), start..end)?;
            let (first, last, stream) = (stretch.first, stretch.last, stretch.source.stream.clone());
            self.store.lose(Loss { cause: LossCause::DropOldest, rows: end - start, stream, first, last });
            let ledger = &mut self.store.ledger;
            match ledger.dropped.last_mut() {
                Some(before) if before.offsets.end == start => {
                    (before.offsets.end, before.last) = (end, last)
                }
                _ => ledger.dropped.push(stretch),
            }
            if planned_end.is_none() {
                ledger.pass_dropped();
            }
            self.prepared = None;
        }
        Ok(self.store.remove(&log, first_segment..end)?)
    }
}

/// Names the messages at `offsets`, as far as their frames are readable.
fn dropped_stretch(
    reader: &mut spool_wal::Reader,
    offsets: std::ops::Range<Offset>,
) -> spool_wal::Result<Stretch> {
    let (source, first, last) = (Source::default(), Identity::default(), Identity::default());
    let mut stretch =
        Stretch { offsets: offsets.clone(), source, first, last, rules: Rules::default(), sent: Sent::Never };
    reader.seek(offsets.start)?;
    let mut first = None;
    while let Some(frame) = reader.next_frame()?.filter(|frame| frame.offsets().start < offsets.end) {
        first = first.or_else(|| {
            let unpacked = frame.unpack_envelopes()?;
            Some(unpacked.records().nth((offsets.start - frame.offsets().start) as usize)?.identity)
        });
        (stretch.last, stretch.source) = (frame.last(), Source::decode(frame.source()));
    }
    Ok(Stretch { first: first.unwrap_or_default(), ..stretch })
}
