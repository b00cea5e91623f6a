//! Loading a stored plan's batch, and moving the marks when it is done.

use spool_wal::{Durability, Offset};

use super::batch::Batch;
use super::deliver::Attempt;
use super::fetch::Edge;
use super::keys::Keys;
use super::ledger::{Sent, Stretch};
use super::plan::{Origin, Plan, Purpose, Tries};
use super::{Context, Trouble, Work};
use crate::event::{Loss, LossCause};

impl Work {
    /// The plan's attempt. After a start there is none, and its batch is loaded again, in doubt.
    pub(super) fn take_attempt(&mut self, context: &mut Context) -> Result<Option<Attempt>, Trouble> {
        let (None, Some(plan)) = (&self.attempt, self.store.ledger.plan.clone()) else {
            return Ok(self.attempt.take());
        };
        if matches!(plan.extent.origin, Origin::Stream { .. }) {
            let loaded = context.loader.load(&plan.batch(), None);
            let Some(batch) = self.unless_stream_is_away(context, loaded)? else {
                // The backlog must not wait for NATS.
                self.put_plan_off(context, &plan)?;
                return Ok(None);
            };
            return Ok(Some(Attempt::new(batch, Tries::unknown())));
        }
        let batch = context.loader.load(&plan.batch(), None)?;
        let tried = Some(Sent::with(plan.statement.by_identity));
        match plan.purpose {
            _ if batch.gaps.is_empty() => {}
            Purpose::Backlog => {
                context.link.ensure_ended(plan.token)?;
                self.set_gaps_aside(context, &batch, tried);
                self.store.save(Durability::Synced)?;
            }
            Purpose::Restore => return self.put_plan_off(context, &plan).map(|()| None),
            Purpose::Retry => {
                context.link.ensure_ended(plan.token)?;
                self.keep_unread_letters(context, &batch, tried)?;
            }
            Purpose::Repair => {}
        }
        Ok(Some(Attempt::new(batch, Tries::unknown())))
    }

    /// Drops a plan whose rows cannot be had now. They will be looked for when they can.
    fn put_plan_off(&mut self, context: &Context, plan: &Plan) -> Result<(), Trouble> {
        context.link.ensure_ended(plan.token)?;
        let ledger = &mut self.store.ledger;
        if let Some(hole) = ledger.holes.first_mut().filter(|_| plan.purpose == Purpose::Restore) {
            hole.bury(plan.set_aside.count());
            hole.tried = hole.tried.or(Some(Sent::with(plan.statement.by_identity)));
        }
        ledger.plan = None;
        self.settling.doubt();
        Ok(self.store.save(Durability::Synced)?)
    }

    /// Damage has struck a planned range. Its rows leave the plan for good, even should they be
    /// readable again: the token may by then stand for a batch without them.
    fn set_gaps_aside(&mut self, context: &mut Context, batch: &Batch, tried: Option<Sent>) {
        context.loader.take_damage().iter().for_each(|damage| self.store.log.keep_evidence(damage));
        for gap in &batch.gaps {
            let Some(plan) = &self.store.ledger.plan else { break };
            let known = self.store.ledger.holes.iter().map(|hole| hole.offsets.start.0..hole.offsets.end.0);
            let known = known.fold(Keys::default(), |mut keys, run| {
                keys.add_run(run);
                keys
            });
            if known.covers(gap.keys.start..gap.keys.end.min(plan.extent.keys.end)) {
                continue;
            }
            let before = batch.parts.iter().find(|part| part.keys().end == gap.keys.start);
            let left = before.map(|part| Edge {
                identity: part.frame.last(),
                source: &part.source,
                is_inside: false,
            });
            let buried_rows = plan.set_aside.within(gap.keys.clone()).count();
            let offsets = self.open_hole(context, gap, left, buried_rows, tried).offsets;
            if let Some(plan) = &mut self.store.ledger.plan {
                plan.set_aside.add_run(offsets.start.0..offsets.end.0);
                plan.extent.keys.end = plan.extent.keys.end.max(offsets.end.0);
            }
        }
    }

    /// Makes the beginning of the plan's extent its next batch, under a new token.
    pub(super) fn cut_batch(&mut self, context: &mut Context) -> Result<(), Trouble> {
        let Some(extent) = self.store.ledger.plan.as_ref().map(|plan| plan.extent.clone()) else {
            return Ok(());
        };
        let batch = context.loader.load(&extent, Some(context.pace.limit()))?;
        if let Some(plan) = self.store.ledger.plan_for(Purpose::Restore).filter(|_| !batch.gaps.is_empty()) {
            return self.put_plan_off(context, &plan.clone());
        }
        let (server, statement) =
            (context.link.server().url().to_owned(), context.table()?.statement.clone());
        self.adopt_table(context)?;
        if self.store.ledger.plan_for(Purpose::Backlog).is_some() {
            self.set_gaps_aside(context, &batch, None);
        }
        if let Some(plan) = &mut self.store.ledger.plan {
            (plan.cut, plan.server, plan.statement, plan.token) =
                (batch.range.end, server, statement, context.new_token());
        }
        self.store.save(Durability::Synced)?;
        self.attempt = Some(Attempt::new(batch, Tries::none(true)));
        Ok(())
    }

    /// Every row of the batch is in the table or accounted for elsewhere.
    pub(super) fn finish(
        &mut self,
        context: &mut Context,
        plan: &Plan,
        attempt: &Attempt,
    ) -> Result<(), Trouble> {
        let (batch, done) = (&attempt.batch, plan.extent.keys.start..plan.cut);
        let stretches =
            if plan.purpose == Purpose::Backlog { self.stretches(plan, batch)? } else { Vec::new() };
        self.keep_unread_letters(context, batch, None)?;
        let ledger = &mut self.store.ledger;
        let Some(mut rest) = ledger.plan.take() else { return Ok(()) };
        let filtered_rows = batch.filtered.without(&rest.set_aside).count();
        match plan.purpose {
            Purpose::Backlog => {
                ledger.filtered_rows += filtered_rows;
                stretches.into_iter().for_each(|stretch| ledger.pass(stretch));
                ledger.delivered = Offset(done.end);
            }
            Purpose::Restore => {
                ledger.unsettle(&plan.extent.origin, batch);
                if let Some(hole) = ledger.holes.first_mut() {
                    ledger.filtered_rows += filtered_rows.min(hole.rows);
                    let mut accounted = rest.set_aside.within(done.clone());
                    accounted.add_all(&batch.loaded);
                    hole.pass(accounted.count());
                    hole.extent.keys.start = done.end;
                    if hole.extent.keys.is_empty() {
                        self.close_or_keep_hole(context, Sent::with(plan.statement.by_identity))?;
                    }
                }
                self.settling.restart_wait();
            }
            Purpose::Retry => {
                ledger.dead.delivered = Offset(done.end);
                let rows = Keys::of(done.clone()).without(&batch.loaded).without(&rest.set_aside).count();
                if rows > 0 {
                    let stream =
                        ledger.trail.last().map(|stretch| stretch.source.stream.clone()).unwrap_or_default();
                    let (first, last) = Default::default();
                    self.store.lose(Loss { cause: LossCause::Damage, rows, stream, first, last });
                }
            }
            Purpose::Repair => {
                // What the log or the stream has lost since must be looked for again, or reported.
                if !Keys::of(done.clone()).without(&rest.found).without(&batch.loaded).is_empty() {
                    self.settling.doubt();
                }
            }
        }

        rest.extent.keys.start = done.end;
        if plan.purpose == Purpose::Repair {
            self.settling.restart_wait();
            let wanted = Keys::of(rest.extent.keys.clone()).without(&rest.found);
            rest.extent.keys.start = wanted.first().unwrap_or(rest.extent.keys.end);
        }
        let ledger = &mut self.store.ledger;
        if !rest.extent.keys.is_empty() {
            rest.set_aside = rest.set_aside.within(rest.extent.keys.clone());
            rest.found = rest.found.within(rest.extent.keys.clone());
            // An empty batch: its step is to finish, which cuts the next.
            (rest.cut, rest.token) = (rest.extent.keys.start, context.new_token());
            ledger.plan = Some(rest);
        } else {
            ledger.pass_dropped();
        }
        self.settling.delivered(context, ledger);
        // The next plan's sync will carry it. Until then a power cut only leaves this batch in doubt.
        self.store.save(Durability::Cached)?;
        if self.store.ledger.plan.is_some() && context.link.table().is_some() {
            self.cut_batch(context)?;
        }
        Ok(())
    }

    /// What the trail is to say of a batch of backlog.
    fn stretches(&self, plan: &Plan, batch: &Batch) -> std::io::Result<Vec<Stretch>> {
        let stretch = |keys: std::ops::Range<u64>, source: &crate::source::Source, first, last| Stretch {
            offsets: Offset(keys.start)..Offset(keys.end),
            source: source.clone(),
            first,
            last,
            rules: plan.extent.rules.clone(),
            sent: Sent::with(plan.statement.by_identity),
        };
        let mut all = Vec::new();
        for part in &batch.parts {
            let (keys, first, last) = part.ends(&batch.range)?;
            stretch(keys, &part.source, first, last).add_to(&mut all);
        }
        for hole in &self.store.ledger.holes {
            let keys = hole.offsets.start.0.max(batch.range.start)..hole.offsets.end.0.min(batch.range.end);
            if let Origin::Stream { source, right, .. } = &hole.extent.origin
                && !keys.is_empty()
                && batch.loaded.within(keys.clone()).is_empty()
            {
                let at = |sequence| spool_wal::Identity { sequence: spool_wal::Sequence(sequence), ..*right };
                all.push(stretch(
                    keys,
                    source,
                    at(hole.extent.keys.start),
                    at(hole.extent.keys.end.saturating_sub(1)),
                ));
            }
        }
        all.sort_by_key(|stretch| stretch.offsets.start);
        Ok(all)
    }
}
