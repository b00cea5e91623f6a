//! Which rows become the next plan.

use std::time::Duration;

use spool_wal::{Durability, Identity, Offset, Sequence};

use super::batch::{Batch, Gap};
use super::dead::Burial;
use super::deliver::Attempt;
use super::fetch::{Edge, locate};
use super::keys::Keys;
use super::ledger::{Hole, Sent, Stretch};
use super::look::{self, Fate};
use super::plan::{Extent, Origin, Plan, Purpose, Rules, Tries};
use super::{Context, IDLE_WAIT, Trouble, Work};
use crate::event::{Event, Loss, LossCause};
use crate::source::Source;

/// Beyond this, the oldest hole is given up: the checkpoint must stay small.
const MAX_HOLES: usize = 512;

impl Work {
    /// Makes a plan if there are rows for one. Backlog takes turns with the rest, so neither starves.
    pub(super) fn schedule(&mut self, context: &mut Context) -> Result<Duration, Trouble> {
        let wait = self.backlog_wait(context);
        if (std::mem::take(&mut self.is_others_turn) || !wait.is_zero()) && self.plan_others(context)? {
            return Ok(Duration::ZERO);
        }
        if wait.is_zero() {
            self.is_others_turn = true;
            self.plan_backlog(context)?;
        } else {
            context.loader.disconnect();
        }
        Ok(wait)
    }

    fn plan_others(&mut self, context: &mut Context) -> Result<bool, Trouble> {
        Ok(self.recheck(context)?
            || self.plan_restore(context)?
            || self.plan_take_back(context)?
            || self.plan_retry(context)?)
    }

    /// The backlog from `start`, as far as it is durable and not dropped.
    pub(super) fn backlog_from(&self, start: Offset, rules: &Rules) -> Extent {
        let dropped = self.store.ledger.dropped.iter().find(|stretch| stretch.offsets.end > start);
        let end = dropped.map_or(self.store.end(), |stretch| stretch.offsets.start);
        Extent { origin: Origin::Log, keys: start.0..end.0.max(start.0), rules: rules.clone() }
    }

    /// A full batch goes at once, and any other one batch interval after its first row arrived.
    fn backlog_wait(&mut self, context: &Context) -> Duration {
        let (start, interval) = (self.store.ledger.delivered, context.settings.batch_interval);
        let rows = self.store.end() - start;
        if rows == 0 {
            return IDLE_WAIT;
        }
        let wait = context
            .handoff
            .arrival(start)
            .map_or(Duration::ZERO, |arrived| context.clock.until(arrived + interval));
        if wait.is_zero() || rows >= context.pace.limit().rows || self.is_short_of_room() {
            return Duration::ZERO;
        }
        // The tail of a burst does not wait, but bursts cannot make more than one small insert an interval.
        let burst_end = context.handoff.burst_end();
        let may_hurry =
            |(at, end): (std::time::Instant, Offset)| end == burst_end || context.clock.since(at) >= interval;
        if start < burst_end && self.last_hurry.is_none_or(may_hurry) {
            self.last_hurry = Some((context.clock.now(), burst_end));
            return Duration::ZERO;
        }
        wait
    }

    fn plan_backlog(&mut self, context: &mut Context) -> Result<(), Trouble> {
        let extent = self.backlog_from(self.store.ledger.delivered, &context.rules);
        let statement = &context.table()?.statement;
        let prepared = self.prepared.take().filter(|prepared| {
            prepared.batch.range.start == extent.keys.start
                && prepared.batch.range.end <= extent.keys.end
                && prepared.fields == statement.fields
        });
        let (batch, block) = match prepared {
            Some(prepared) => (prepared.batch, Some(prepared.block)),
            None => (context.loader.load(&extent, Some(context.pace.limit()))?, None),
        };
        context.loader.take_damage().iter().for_each(|damage| self.store.log.keep_evidence(damage));
        if let Some(gap) = batch.gaps.first() {
            // Segments before the first are more likely delivered than lost: the checkpoint may be old.
            let is_before_log = self.store.log.start().is_some_and(|start| gap.keys.start < start.0);
            let tried = is_before_log.then_some(Sent::WithoutIdentity);
            self.pass_gap(context, gap, tried);
            return Ok(self.store.save(Durability::Synced)?);
        }

        let mut fate = Fate::default();
        let statement = &context.table()?.statement;
        let is_forgotten = self.store.ledger.delivered < self.store.ledger.forgotten_until;
        self.is_wary |= is_forgotten || self.goes_back(&batch)?;
        if is_forgotten && (!statement.by_identity || statement.feeds_views) {
            let rows = batch.wanted().without(&self.store.left_out(&batch, &batch.wanted())?.surely);
            // Views' targets get the benefit of the doubt here, or all that the log keeps would be doubled.
            fate = look::by_payload(context.link.server(), statement, &batch, &rows, None)?;
            if fate.found.is_empty() && !rows.is_empty() {
                // Each of these looks is a full scan, so the first that fails is the last.
                self.store.ledger.forgotten_until = Offset(0);
            }
        }
        self.begin(context, Purpose::Backlog, extent, batch, fate)?;
        if let Some(attempt) = &mut self.attempt {
            attempt.block = block;
        }
        Ok(())
    }

    /// Whether `batch` goes back among the sequences of unsettled rows. A repair from the stream may have sent it.
    fn goes_back(&self, batch: &Batch) -> std::io::Result<bool> {
        let ledger = &self.store.ledger;
        let unsettled = ledger.trail.iter().filter(|stretch| stretch.offsets.end > ledger.settled.offset);
        let highest = unsettled.map(|stretch| stretch.last.sequence).max();
        for part in &batch.parts {
            if Some(part.first_from(batch.range.start)?.sequence) <= highest {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Moves the delivered mark over a gap that begins there, and leaves a hole in its place.
    pub(super) fn pass_gap(&mut self, context: &Context, gap: &Gap, tried: Option<Sent>) {
        let stretch = self.open_hole(context, gap, None, 0, tried);
        self.store.ledger.pass(stretch);
        self.store.ledger.pass_dropped();
    }

    /// Notes that a gap's rows must come from the stream, and returns what the trail is to say of them.
    /// `left` is the record before it, if that is not the last delivered. `buried_rows` of it are dead letters.
    pub(super) fn open_hole(
        &mut self,
        context: &Context,
        gap: &Gap,
        left: Option<Edge<'_>>,
        buried_rows: u64,
        tried: Option<Sent>,
    ) -> Stretch {
        let ledger = &self.store.ledger;
        let tail = self.store.log.tail().unwrap_or_else(|| ledger.tail.clone());
        let tail_source = Source::decode(&tail.source);
        let dropped = ledger
            .dropped
            .iter()
            .find(|next| (gap.keys.start + 1..=gap.keys.end).contains(&next.offsets.start.0));
        let (end, right) = match (dropped, &gap.next) {
            (Some(next), _) => {
                (next.offsets.start, Edge { identity: next.first, source: &next.source, is_inside: false })
            }
            (None, Some((identity, source))) if gap.keys.end <= tail.end.0 => {
                (Offset(gap.keys.end), Edge { identity: *identity, source, is_inside: false })
            }
            _ => (tail.end, Edge { identity: tail.last, source: &tail_source, is_inside: true }),
        };
        let offsets = Offset(gap.keys.start)..end;
        let delivered = ledger.trail.last().map(|last| Edge {
            identity: last.last,
            source: &last.source,
            is_inside: false,
        });
        let left = left.or(delivered);
        let (origin, keys) = locate(&(offsets.start.0..offsets.end.0), left, right);

        let rules = ledger.plan.as_ref().map_or(&context.rules, |plan| &plan.extent.rules).clone();
        let at = |sequence, side: Option<Edge<'_>>| Identity {
            sequence: Sequence(sequence),
            timestamp_ns: side.map_or(0, |side| side.identity.timestamp_ns),
        };
        let stretch = Stretch {
            offsets: offsets.clone(),
            source: right.source.clone(),
            first: at(keys.start, None),
            last: at(keys.end.saturating_sub(1), Some(right)),
            rules: rules.clone(),
            sent: Sent::with(
                ledger.table.as_ref().is_some_and(|table| table.by_identity)
                    && tried != Some(Sent::WithoutIdentity),
            ),
        };
        let rows = (offsets.end - offsets.start).saturating_sub(buried_rows);
        context.observer.observe(Event::Damage(&format!(
            "{rows} rows are damaged, missing or unreadable in the log: sequences {} to {} of stream {} are to be fetched again",
            stretch.first.sequence, stretch.last.sequence, stretch.source.stream
        )));
        let extent = Extent { origin, keys, rules };
        self.add_hole(Hole { offsets, rows, buried_rows, extent, tried });
        stretch
    }

    pub(super) fn add_hole(&mut self, hole: Hole) {
        self.store.ledger.holes.push(hole);
        if self.store.ledger.holes.len() > MAX_HOLES {
            self.close_hole(0);
        }
    }

    /// What was not restored of it is lost.
    pub(super) fn close_hole(&mut self, index: usize) {
        let hole = self.store.ledger.holes.remove(index);
        self.settling.hole_closed();
        if hole.is_unread() && hole.rows > 0 {
            self.store.lose(self.store.ledger.loss_of_unread(&hole));
        }
        if let (1.., Origin::Stream { source, left, right }) = (hole.rows, hole.extent.origin) {
            let first = if left.sequence < right.sequence { left } else { Identity::default() };
            let inside = |side: Identity, sequence| {
                if side.sequence == sequence { side } else { Identity { sequence, timestamp_ns: 0 } }
            };
            let last = inside(right, Sequence(hole.extent.keys.end.saturating_sub(1)));
            let first = inside(first, (first.sequence + 1).max(source.start).min(last.sequence));
            self.store.lose(Loss {
                cause: LossCause::Damage,
                rows: hole.rows,
                stream: source.stream,
                first,
                last,
            });
        }
    }

    fn plan_restore(&mut self, context: &mut Context) -> Result<bool, Trouble> {
        let holes = &self.store.ledger.holes;
        let Some(index) =
            holes.iter().position(|hole| !hole.is_unread()).filter(|_| self.may_try_stream(context))
        else {
            return Ok(false);
        };
        let loaded = context.loader.load(&holes[index].extent, Some(context.pace.limit()));
        let Some(batch) = self.unless_stream_is_away(context, loaded)? else { return Ok(false) };
        self.plan_restore_of(context, index, batch)?;
        Ok(true)
    }

    /// `batch` is the beginning of what is left of the hole at `index`.
    pub(super) fn plan_restore_of(
        &mut self,
        context: &mut Context,
        index: usize,
        batch: Batch,
    ) -> Result<(), Trouble> {
        let hole = self.store.ledger.holes[index].clone();
        let buried = self.store.left_out(&batch, &batch.wanted())?.surely;
        let (server, statement) = (context.link.server(), &context.table()?.statement);
        let mut fate = match hole.tried {
            Some(sent) => {
                look::fate(server, statement, &batch, &batch.wanted().without(&buried), sent, None)?
            }
            None if hole.extent.origin == Origin::DeadLetters => fate_of_letters(context, &batch)?,
            None => Fate::default(),
        };
        fate.found.add_all(&buried);
        self.store.ledger.holes[..=index].rotate_right(1);
        self.begin(context, Purpose::Restore, hole.extent, batch, fate)
    }

    fn plan_retry(&mut self, context: &mut Context) -> Result<bool, Trouble> {
        let marks = &self.store.ledger.dead;
        let keys = marks.delivered.0..marks.retry_until.min(marks.tail.end).0;
        if keys.is_empty() {
            return Ok(false);
        }
        let extent = Extent { origin: Origin::DeadLetters, keys, rules: Rules::default() };
        let mut limit = context.pace.limit();
        limit.bytes = limit.bytes.min(self.store.burial_bytes() as u64 / 2);
        let batch = context.loader.load(&extent, Some(limit))?;
        let fate = fate_of_letters(context, &batch)?;
        self.begin(context, Purpose::Retry, extent, batch, fate)?;
        Ok(true)
    }

    /// Makes the plan for `batch`, the beginning of `extent`, and makes it durable.
    pub(super) fn begin(
        &mut self,
        context: &mut Context,
        purpose: Purpose,
        extent: Extent,
        batch: Batch,
        fate: Fate,
    ) -> Result<(), Trouble> {
        let is_wary = self.is_wary || context.settings.always_look;
        let set_aside = match purpose {
            Purpose::Backlog if is_wary => self.store.left_out(&batch, &batch.wanted())?.surely,
            _ => Keys::default(),
        };
        let plan = Plan {
            purpose,
            // A repair is planned whole. The others are planned a batch at a time, from their marks.
            extent: if purpose == Purpose::Repair {
                extent
            } else {
                Extent { keys: batch.range.clone(), ..extent }
            },
            cut: batch.range.end,
            set_aside,
            found: Keys::default(),
            server: context.link.server().url().to_owned(),
            statement: context.table()?.statement.clone(),
            token: context.new_token(),
        };
        (self.store.ledger.plan, self.store.ledger.is_paused_on_plan) = (Some(plan), false);
        self.note_fate(&batch, &fate)?;
        self.store.save(Durability::Synced)?;
        self.attempt = Some(Attempt::new(batch, Tries::none(is_wary || purpose != Purpose::Backlog)));
        Ok(())
    }

    pub(super) fn note_fate(&mut self, batch: &Batch, fate: &Fate) -> std::io::Result<()> {
        self.store.count_possibly_doubled(batch, &fate.doubted, fate.possibly_doubled_rows)?;
        let ledger = &mut self.store.ledger;
        let Some(plan) = &mut ledger.plan else { return Ok(()) };
        plan.found.add_all(&fate.found);
        if let Some((first, last)) = fate.unsure {
            let offsets = match plan.purpose {
                Purpose::Backlog => Offset(plan.extent.keys.start)..Offset(plan.cut),
                _ => ledger.offsets_around(first, last),
            };
            ledger.unconfirm(offsets);
        }
        Ok(())
    }
}

/// What became of those dead letters that a try may have stored before they were buried.
fn fate_of_letters(context: &Context, batch: &Batch) -> Result<Fate, Trouble> {
    let (server, statement) = (context.link.server(), &context.table()?.statement);
    let mut fate = Fate { found: batch.repeats(&batch.loaded)?, ..Fate::default() };
    for sent in [Sent::WithIdentity, Sent::WithoutIdentity] {
        let mut tried = Keys::default();
        for part in batch
            .parts
            .iter()
            .filter(|part| Burial::of(&part.frame).is_some_and(|burial| burial.tried == Some(sent)))
        {
            tried.add_all(&batch.loaded.within(part.keys()));
        }
        let more = look::fate(server, statement, batch, &tried, sent, None)?;
        fate.found.add_all(&more.found);
        let both = fate.unsure.into_iter().chain(more.unsure);
        fate.unsure = both.reduce(|one, other| (one.0.min(other.0), one.1.max(other.1)));
        fate.possibly_doubled_rows += more.possibly_doubled_rows;
        fate.doubted.add_all(&more.doubted);
    }
    Ok(fate)
}
