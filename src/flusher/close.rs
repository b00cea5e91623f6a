//! The end of a plan: its rows move on in the map, or go back to waiting.

use std::ops::Range;
use std::time::Instant;

use spool_wal::Sequence;

use super::batch::Batch;
use super::context::Context;
use super::extent::{Extent, Origin};
use super::keys::Keys;
use super::ledger::{Book, Ledger};
use super::map::{Change, Save};
use super::plan::{Plan, Purpose};
use super::state::{Proof, Receipt, Repaired};
use super::store::Store;
use super::stretch::{Edge, Stretch};
use super::trouble::Trouble;
use super::{delivered, holes};
use crate::clickhouse::{Class, Error, Landed};
use crate::event::Event;
use crate::facts::Doubt;

/// Every row of the plan is in the table or accounted for elsewhere.
pub fn close(
    context: &Context,
    store: &mut Store,
    plan: &Plan,
    batch: &Batch,
) -> Result<(), Trouble> {
    let mut plan = plan.clone();
    let resent = plan.resent.clone();
    report_doubles(store, &mut plan, &resent);
    let stored = plan
        .stored
        .shared_with(&batch.wanted())
        .without(&plan.set_aside);
    let deliver = |store: &mut Store, book, keys: Range<u64>, stretch, receipt| {
        let change = match plan.unsure_rows.min(keys.end - keys.start) {
            0 => delivered::sent(context, stretch, receipt),
            rows => Change::Unconfirm(
                Some(stretch),
                delivered::doubt_for(&plan.extent.rules),
                rows,
            ),
        };
        store.ledger.change(book, keys, change);
    };
    match plan.purpose {
        Purpose::Backlog => {
            for (keys, stretch) in batch.stretches(&plan.extent.rules, plan.by_identity)? {
                let receipt = receipt(context, &plan, batch, &stored.within(keys.clone()))?;
                deliver(store, Book::Log, keys, stretch, receipt);
            }
            store.ledger.totals.filtered_rows += batch.filtered.without(&plan.set_aside).count();
        }
        Purpose::Retry => {
            // The same message can be among them twice, and is in the table once.
            let receipt = receipt(
                context,
                &plan,
                batch,
                &stored.without(&batch.repeats(&stored)?),
            )?;
            deliver(
                store,
                Book::Letters,
                plan.extent.keys.clone(),
                stretch_of(&plan, batch),
                receipt,
            );
            store.ledger.totals.filtered_rows += batch.filtered.count();
        }
        Purpose::Repair => {
            if !stored.is_empty() {
                let elsewhere = Some(Repaired {
                    extent: plan.extent.clone(),
                    messages: batch.loaded.count(),
                });
                let receipt = Receipt {
                    elsewhere,
                    ..receipt(context, &plan, batch, &stored)?
                };
                let start = store.ledger.map(Book::Repairs).end();
                deliver(
                    store,
                    Book::Repairs,
                    start..start + stored.count(),
                    stretch_of(&plan, batch),
                    receipt,
                );
            }
            // The stream has removed them since they were found missing.
            let gone = to_repair(&plan).without(&batch.loaded).count();
            if gone > 0 {
                leave_unrepaired(&mut store.ledger, &plan, gone);
            }
        }
        Purpose::Restore(start) => {
            let receipt = receipt(context, &plan, batch, &stored)?;
            holes::note_restored(context, store, start.0, &plan, batch, receipt)?;
        }
    }
    if batch.empty_messages > 0 && plan.purpose != Purpose::Repair {
        context.observer.observe(Event::Empty {
            messages: batch.empty_messages,
        });
    }
    // Not synced here: the next plan's sync covers it. A power cut before that only means that this
    // batch is checked or sent again under its token.
    store.ledger.remove_plan(plan.id);
    Ok(store.commit()?)
}

fn receipt(
    context: &Context,
    plan: &Plan,
    batch: &Batch,
    stored: &Keys,
) -> Result<Receipt, Trouble> {
    let statement = &plan.statement;
    let can_look = plan.by_identity && statement.can_look() && !context.settings.retain.is_zero();
    let is_unanswered = plan.is_unanswered && statement.replicated && can_look;
    let mut timer = delivered::timer(context);
    // The server may have restarted while the plan was open.
    if is_unanswered || plan.server_run.as_ref() != context.link.run() {
        timer.next_look = timer.sent_at;
    }
    Ok(Receipt {
        home: plan.home.clone(),
        server_run: plan.server_run.clone(),
        fingerprint: plan.steady_fingerprint,
        proof: if can_look {
            Proof::Tally(batch.tally(stored)?)
        } else {
            Proof::ServerRun
        },
        is_unanswered,
        failing_ms: 0,
        elsewhere: None,
        timer: Some(timer),
    })
}

/// Which messages a retry or a repair has sent. If they came from the log, this is exact enough to
/// fetch them from the stream.
fn stretch_of(plan: &Plan, batch: &Batch) -> Stretch {
    let from_log = batch
        .stretches(&plan.extent.rules, plan.by_identity)
        .ok()
        .filter(|_| plan.extent.origin == Origin::Log);
    if let Some([(_, stretch)]) = from_log.as_deref() {
        return stretch.clone();
    }
    let source = batch
        .parts
        .first()
        .map(|part| (*part.source).clone())
        .unwrap_or_default();
    Stretch {
        source,
        by_identity: plan.by_identity,
        ..bounds(plan)
    }
}

fn bounds(
    Plan {
        sequences,
        extent: Extent { rules, .. },
        ..
    }: &Plan,
) -> Stretch {
    let (left, right) = (
        Edge::bound(sequences.start),
        Edge::bound(Sequence(sequences.end - Sequence(1))),
    );
    Stretch {
        left,
        right,
        rules: rules.clone(),
        ..Stretch::default()
    }
}

/// For a plan whose rows cannot be loaded. They wait again, and will be looked for when they can
/// be. No request under its token may be running.
pub fn abandon(store: &mut Store, plan: &Plan) -> Result<(), Trouble> {
    let (mut plan, resent) = (plan.clone(), plan.resent.clone());
    report_doubles(store, &mut plan, &resent);
    let ledger = &mut store.ledger;
    match plan.purpose {
        Purpose::Backlog | Purpose::Retry => {
            let book = if plan.purpose == Purpose::Backlog {
                Book::Log
            } else {
                Book::Letters
            };
            for keys in Vec::from_iter(
                ledger
                    .planned(book, &plan.extent.keys)
                    .map(|run| run.keys.clone()),
            ) {
                ledger.change(book, keys, Change::WaitAgain);
            }
            // A retry may have stored some of its letters as dead letters again, so those exist
            // twice.
            let end = if book == Book::Letters {
                ledger.letters_tail.end.0
            } else {
                plan.extent.keys.end
            };
            ledger.doubt_until(book, end);
        }
        Purpose::Restore(start) => {
            if let Some((run, hole)) = ledger.hole_at(Book::Log, start.0) {
                let (keys, mut hole) = (run.keys.clone(), hole.clone());
                hole.count_as_dead(plan.set_aside.count());
                hole.is_doubted = true;
                ledger.change(Book::Log, keys, Change::Damage(None, hole));
            }
        }
        Purpose::Repair => leave_unrepaired(ledger, &plan, to_repair(&plan).count().max(1)),
    }
    ledger.remove_plan(plan.id);
    Ok(store.save(Save::Twice)?)
}

fn to_repair(plan: &Plan) -> Keys {
    Keys::of(plan.extent.keys.clone()).without(&plan.set_aside)
}

fn leave_unrepaired(ledger: &mut Ledger, plan: &Plan, rows: u64) {
    let start = ledger.map(Book::Repairs).end();
    ledger.change(
        Book::Repairs,
        start..start + rows,
        Change::Unconfirm(Some(bounds(plan)), Doubt::Missing, rows),
    );
}

/// Fails as [`Class::Unsure`] while a request under the plan's token, unanswered `since`, may be
/// running.
pub fn ensure_ended(context: &Context, plan: &Plan, since: Instant) -> Result<(), Trouble> {
    if context.table()?.can_ask {
        return Ok(context.link.server().ensure_ended(plan.token)?);
    }
    if context.clock.since(since) >= context.settings.retain {
        return Ok(());
    }
    let message = "an insert that got no answer may still be running, and spool cannot ask the server about it, \
                   so its rows wait until spool.retain has passed";
    Err(Error {
        class: Class::Unsure,
        landed: Landed::Nothing,
        message: message.into(),
        fix: None,
        code: None,
    }
    .into())
}

/// Says that `keys` may be in the table twice. A row is counted once, however often it is sent.
pub fn report_doubles(store: &mut Store, plan: &mut Plan, keys: &Keys) {
    if keys.is_empty() {
        return;
    }
    let copies = keys
        .count()
        .saturating_add(std::mem::take(&mut plan.further_copies));
    store.report_doubles(
        copies,
        keys.without(&plan.reported).count(),
        plan.sequences.clone(),
    );
    plan.reported.add_all(keys);
    plan.resent = plan.resent.without(keys);
}
