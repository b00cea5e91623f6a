//! What a command may ask of the holder of the lock. Each request is safe to serve twice.

use serde::{Deserialize, Serialize};
use spool_wal::{Durability, Offset};

use super::keys::Keys;
use super::ledger::{Hole, Sent, Stretch};
use super::load::Limit;
use super::look::WINDOW_ROWS;
use super::plan::{Extent, Origin, Purpose};
use super::{Context, Trouble, Work};
use crate::clickhouse::Token;
use crate::event::LossCause;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Send the dead letters before this offset again.
    RetryDead { until: Offset },
    /// Discard the dead letters before this offset.
    DropDead { until: Offset },
    /// Move the batch with this token to the dead letters.
    Skip { token: Token },
    /// The rows before this offset were delivered from a copy.
    Release { until: Offset },
    /// `verify` has found the rows before this offset in the table.
    Confirm { until: Offset },
    /// `verify` has not found these rows.
    Repair { extent: Extent, missing: Keys },
    /// Finish the repair that is under way, and never begin one that was asked for before this.
    EndRepairs,
}

impl Work {
    pub(super) fn serve(
        &mut self,
        context: &mut Context,
        id: u64,
        request: &Request,
    ) -> Result<bool, Trouble> {
        let ledger = &mut self.store.ledger;
        match request {
            Request::RetryDead { until } => {
                let until = ledger.dead.tail.end.min(*until);
                if ledger.dead.retry_until < until {
                    ledger.dead.retry_until = until;
                    context.link.forget_table();
                }
                if ledger.dead.delivered < until {
                    return Ok(false);
                }
            }
            Request::DropDead { .. } if ledger.is_retrying() => return Ok(false),
            Request::DropDead { until } => self.store.discard_dead(*until, LossCause::DeadLettersDropped)?,
            Request::Skip { token } if ledger.plan.as_ref().is_some_and(|plan| plan.token == *token) => {
                self.skip(context)?
            }
            Request::Skip { .. } => {}
            Request::Release { until } => self.release(context, *until)?,
            Request::Confirm { until } => {
                let rest = ledger.unconfirmed.take().map(|range| range.start.max(*until)..range.end);
                ledger.unconfirmed = rest.filter(|range| !range.is_empty());
            }
            Request::EndRepairs => {
                ledger.last_repair = ledger.last_repair.max(id);
                if ledger.is_repairing() {
                    return Ok(false);
                }
            }
            Request::Repair { .. } if ledger.last_repair >= id => {
                if ledger.is_repairing() {
                    return Ok(false);
                }
            }
            Request::Repair { extent, missing } => {
                if ledger.plan.is_none() && context.link.table().is_some() {
                    let before = std::mem::replace(&mut ledger.last_repair, id);
                    let planned = self.plan_repair(context, extent.clone(), missing);
                    if planned.is_err() {
                        self.store.ledger.last_repair = before;
                    }
                    self.unless_stream_is_away(context, planned)?;
                }
                return Ok(false);
            }
        }
        self.store.save(Durability::Synced)?;
        self.make_room(context)?;
        Ok(true)
    }

    fn skip(&mut self, context: &mut Context) -> Result<(), Trouble> {
        let Some(attempt) = self.take_attempt(context)? else { return Ok(()) };
        let words = attempt.refusal.as_ref().map_or("no reason is known", |refusal| &refusal.message);
        let cause = format!("skipped by an operator: {words}");
        while let Some(plan) = self.store.ledger.plan.clone() {
            let window =
                attempt.batch.window(&attempt.absent(&plan), WINDOW_ROWS, self.store.burial_bytes())?;
            if window.keys.is_empty() {
                return self.finish(context, &plan, &attempt);
            }
            let guilty = (0..window.keys.len()).map(|index| (index, cause.clone())).collect();
            self.store.bury(&window, guilty, attempt.tried_at_all(&plan))?;
        }
        Ok(())
    }

    fn release(&mut self, context: &mut Context, until: Offset) -> Result<(), Trouble> {
        let until = until.min(self.store.end());
        let ledger = &mut self.store.ledger;
        let is_released =
            |hole: &Hole| hole.extent.origin != Origin::DeadLetters && hole.offsets.end <= until;
        let is_overtaken = |purpose| match purpose {
            Purpose::Backlog => ledger.delivered < until,
            Purpose::Restore => ledger.holes.first().is_some_and(is_released),
            Purpose::Retry | Purpose::Repair => false,
        };
        if ledger.plan.as_ref().is_some_and(|plan| is_overtaken(plan.purpose)) {
            (ledger.plan, self.attempt, self.prepared, self.is_wary) = (None, None, None, true);
        }
        while self.store.ledger.delivered < until {
            let mut extent = self.backlog_from(self.store.ledger.delivered, &Default::default());
            extent = Extent {
                origin: Origin::Log,
                keys: extent.keys.start..extent.keys.end.min(until.0),
                ..extent
            };
            let batch =
                context.loader.load(&extent, Some(Limit { rows: u64::MAX, ..context.settings.batch }))?;
            if let Some(gap) = batch.gaps.first() {
                self.pass_gap(context, gap, None);
                continue;
            }
            for part in &batch.parts {
                let (keys, first, last) = part.ends(&batch.range)?;
                let (offsets, source) = (Offset(keys.start)..Offset(keys.end), (*part.source).clone());
                // How the copy sent them is not known. `verify` falls back on payloads if the table has no identity.
                self.store.ledger.pass(Stretch {
                    offsets,
                    source,
                    first,
                    last,
                    rules: context.rules.clone(),
                    sent: Sent::WithIdentity,
                });
            }
            self.store.ledger.delivered = Offset(batch.range.end);
            self.store.ledger.pass_dropped();
        }
        // No copy can be trusted to have had what is damaged here.
        while let Some(index) = self.store.ledger.holes.iter().position(is_released) {
            self.close_hole(index);
        }
        let ledger = &mut self.store.ledger;
        if ledger.holes.is_empty() {
            ledger.settled = ledger.delivered_mark();
        }
        Ok(())
    }
}
