//! What a command may ask of the holder of the lock. Each request is safe to serve twice.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use spool_wal::{Identity, Offset, Sequence};

use super::context::Context;
use super::extent::Extent;
use super::keys::Keys;
use super::ledger::Book;
use super::look::WINDOW_ROWS;
use super::map::{Change, Save};
use super::pace::Limit;
use super::plan::{Plan, Purpose, TokenUse};
use super::schedule::{self, FoundBy};
use super::state::{Hole, Proof, Receipt, ServerRun, State};
use super::store::Store;
use super::stretch::{Edge, Stretch};
use super::trouble::Trouble;
use super::{close, dead_store, delivered, holes, room};
use crate::clickhouse::Token;
use crate::event::LossCause;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Send the dead letters before this offset again.
    RetryDead {
        until: Offset,
    },
    /// Discard the dead letters before this offset.
    DropDead {
        until: Offset,
    },
    /// Move the batch with this token to the dead letters.
    Skip {
        token: Token,
    },
    /// The rows before this offset were delivered from a copy, where the last had this sequence.
    Release {
        until: Offset,
        #[serde(default)]
        sequence: Option<Sequence>,
        /// If those rows end at damage, the copy has also sent later ones, up to this offset.
        #[serde(default)]
        sent_until: Offset,
    },
    /// The first release's `verify` has found the rows before this offset in the table.
    Confirm {
        until: Offset,
    },
    Verified(Verified),
    /// `verify` has not found these rows.
    Repair {
        extent: Extent,
        missing: Keys,
    },
    /// Finish the repair that is under way, and never begin one that was asked for before this.
    EndRepairs,
}

/// What `verify` has settled.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Verified {
    /// Unconfirmed runs whose rows it has found, or that the operator accepts as they are.
    pub runs: Vec<(Book, Range<u64>)>,
    /// The table and the server that showed them. They wait for `retain` once more, unless this is
    /// `None`.
    pub seen_in: Option<(String, ServerRun)>,
    /// So many of all the rows that were ever possibly doubled are not.
    pub cleared_doubles: u64,
}

/// Returns whether it is done. A plan is opened only if it `may_plan`. `refusal` is why a batch is
/// stuck.
pub fn serve(
    context: &mut Context,
    store: &mut Store,
    (id, request): (u64, &Request),
    may_plan: bool,
    refusal: Option<&str>,
) -> Result<bool, Trouble> {
    let is_recovered = store.end() >= store.log.found_end();
    let ledger = &mut store.ledger;
    match request {
        Request::RetryDead { until } => {
            let until = ledger.letters_tail.end.min(*until);
            if ledger.retry_until < until {
                ledger.retry_until = until;
                context.link.forget_table();
            }
            if ledger.first_open(Book::Letters) < until {
                return Ok(false);
            }
        }
        Request::DropDead { .. } if ledger.is_retrying() => return Ok(false),
        Request::DropDead { until } => {
            dead_store::discard_within(store, 0..until.0, LossCause::DeadLettersDropped)?
        }
        Request::Skip { token } => {
            if let Some(plan) = ledger
                .plans()
                .iter()
                .find(|plan| plan.token == *token)
                .cloned()
            {
                skip(
                    context,
                    store,
                    plan,
                    refusal.unwrap_or("no reason is known"),
                )?;
            }
        }
        // Until it has been recovered, the log may seem shorter than it is.
        Request::Release { .. } if !is_recovered => return Ok(false),
        Request::Release {
            until,
            sequence,
            sent_until,
        } => release(context, store, *until, *sequence, *sent_until)?,
        Request::Confirm { until } => {
            let runs = ledger
                .unconfirmed()
                .map(|(book, run, _)| (book, run.keys.clone()));
            let runs = runs
                .filter(|(book, keys)| *book == Book::Log && keys.end <= until.0)
                .collect();
            confirm(
                context,
                store,
                &Verified {
                    runs,
                    seen_in: None,
                    cleared_doubles: 0,
                },
            );
        }
        Request::Verified(verified) => confirm(context, store, verified),
        Request::Repair { extent, missing } if ledger.last_repair < id => {
            if may_plan && !ledger.is_repairing() && context.link.table().is_some() {
                let loaded = store.load(context, extent, None);
                if let Some(batch) = context.unless_stream_is_away(loaded)? {
                    store.ledger.last_repair = id;
                    schedule::plan_repair(
                        context,
                        store,
                        extent.clone(),
                        &batch,
                        missing,
                        FoundBy::Verify,
                    )?;
                }
            }
            return Ok(false);
        }
        Request::Repair { .. } | Request::EndRepairs => {
            ledger.last_repair = ledger.last_repair.max(id);
            if ledger.is_repairing() {
                return Ok(false);
            }
        }
    }
    store.save(Save::Twice)?;
    room::make(context, store)?;
    Ok(true)
}

/// It needs no server. The plan stays open, with no rows, until its request is known to have ended.
fn skip(
    context: &mut Context,
    store: &mut Store,
    mut plan: Plan,
    refusal: &str,
) -> Result<(), Trouble> {
    let loaded = store.load(context, &plan.extent, None);
    let Some(batch) = context.unless_stream_is_away(loaded)? else {
        // Only the stream has its rows, so they stay owed.
        give_up_token(
            store,
            Plan {
                is_stuck: false,
                ..plan
            },
        );
        return Ok(());
    };
    let (cause, bytes) = (
        format!("skipped by an operator: {refusal}"),
        store.dead.limits().segment_bytes as usize,
    );
    loop {
        let window = batch.window(&plan.owed_now(&batch.wanted()), WINDOW_ROWS, bytes)?;
        if window.keys.is_empty() {
            break;
        }
        let bad_rows = (0..window.keys.len())
            .map(|index| (index, cause.clone()))
            .collect();
        dead_store::add(context, store, &mut plan, &window, bad_rows, true)?;
    }
    plan.is_stuck = false;
    give_up_token(store, plan);
    Ok(())
}

fn give_up_token(store: &mut Store, mut plan: Plan) {
    if plan.token_use == TokenUse::Open {
        plan.token_use = TokenUse::Spent;
    }
    store.ledger.put_plan(plan, Save::Twice);
}

fn release(
    context: &mut Context,
    store: &mut Store,
    until: Offset,
    sequence: Option<Sequence>,
    sent_until: Offset,
) -> Result<(), Trouble> {
    if sent_until > until {
        store.ledger.doubt_until(Book::Log, sent_until.0);
    }
    // The copy has the same dead letters, and may have sent them again.
    store
        .ledger
        .doubt_until(Book::Letters, store.ledger.letters_tail.end.0);
    if until > store.end() || !holds(context, store, until, sequence)? {
        // The log has lost its end since it was copied, and has used those offsets again.
        store
            .ledger
            .doubt_until(Book::Log, until.max(store.end()).0);
        let plans = store.ledger.plans().to_vec();
        return plans
            .into_iter()
            .try_for_each(|plan| release_plan(context, store, plan, Offset(0)));
    }
    for plan in store.ledger.plans().to_vec() {
        release_plan(context, store, plan, until)?;
    }
    while let Some(waiting) = room::first_waiting(store, until) {
        let extent = Extent::in_log(waiting.start..waiting.end.min(until.0), &Default::default());
        let batch = store.load(
            context,
            &extent,
            Some(Limit {
                rows: u64::MAX,
                ..context.settings.batch
            }),
        )?;
        if let Some(gap) = batch.gaps.first() {
            holes::open(context, store, &gap.as_far_as(waiting.end), waiting.end);
        }
        // How the copy sent them is not known, so `verify` falls back on their payloads.
        for (keys, stretch) in batch.stretches(&context.rules, false)? {
            store
                .ledger
                .change(Book::Log, keys, Change::Settle(Some(stretch)));
        }
    }
    // The copy may have had the same damage, so these rows do not count as delivered.
    let holes = holes::free_holes(store)
        .filter(|(book, run)| *book == Book::Log && run.keys.end <= until.0);
    for start in Vec::from_iter(holes.map(|(_, run)| run.keys.start)) {
        holes::close(context, store, Book::Log, start);
    }
    // If the copy's rows end at damage, it has delivered those after that as well. The operator may
    // not have said how far.
    let next = Extent::in_log(until.0..store.end().0, &Default::default());
    let is_at_gap = !store
        .load(
            context,
            &next,
            Some(Limit {
                rows: 1,
                bytes: u64::MAX,
            }),
        )?
        .gaps
        .is_empty();
    if is_at_gap || store.ledger.map(Book::Log).holes().next().is_some() {
        store.ledger.doubt_until(Book::Log, store.end().0);
        for (run, hole) in Vec::from_iter(
            store
                .ledger
                .map(Book::Log)
                .holes()
                .map(|(run, hole)| (run.clone(), hole.clone())),
        ) {
            store.ledger.change(
                Book::Log,
                run.keys,
                Change::Damage(
                    None,
                    Hole {
                        is_doubted: true,
                        ..hole
                    },
                ),
            );
        }
    }
    Ok(())
}

/// Whether the row before `until` is the message `sequence`, as far as can be told.
fn holds(
    context: &mut Context,
    store: &Store,
    until: Offset,
    sequence: Option<Sequence>,
) -> Result<bool, Trouble> {
    let found = message_in(context, store, until.0.saturating_sub(1)..until.0)?;
    Ok(found
        .zip(sequence)
        .is_none_or(|(found, sequence)| found.sequence == sequence))
}

/// The message at `offsets`, which are one at most. `None` if the log lacks it.
fn message_in(
    context: &mut Context,
    store: &Store,
    offsets: Range<u64>,
) -> Result<Option<Identity>, Trouble> {
    let batch = store.load(context, &Extent::in_log(offsets, &Default::default()), None)?;
    let found = batch.tally(&batch.loaded)?;
    Ok((found.rows > 0).then_some(found.low))
}

/// The copy has worked on the same plans, and may have given up their tokens.
fn release_plan(
    context: &mut Context,
    store: &mut Store,
    mut plan: Plan,
    until: Offset,
) -> Result<(), Trouble> {
    let keys = plan.extent.keys.clone();
    match plan.purpose {
        Purpose::Backlog if keys.end <= until.0 => {
            let resent = plan.resent.clone();
            close::report_doubles(store, &mut plan, &resent);
            for run in Vec::from_iter(store.ledger.planned(Book::Log, &keys).cloned()) {
                let stretch = run.stretch.map(|stretch| Stretch {
                    by_identity: false,
                    ..stretch
                });
                store
                    .ledger
                    .change(Book::Log, run.keys, Change::Settle(stretch));
            }
            store.ledger.remove_plan(plan.id);
            return Ok(());
        }
        Purpose::Restore(hole) if hole < until => return close::abandon(store, &plan),
        Purpose::Backlog if keys.start < until.0 => shorten(context, store, &mut plan, until)?,
        _ => {}
    }
    plan.doubted = Keys::of(plan.extent.keys.clone());
    give_up_token(store, plan);
    Ok(())
}

/// Takes the rows before `until` out of `plan`. They wait again, and are released like any others.
fn shorten(
    context: &mut Context,
    store: &mut Store,
    plan: &mut Plan,
    until: Offset,
) -> Result<(), Trouble> {
    let first_left = message_in(context, store, until.0..until.0 + 1)?;
    let ledger = &mut store.ledger;
    let planned = ledger.planned(Book::Log, &plan.extent.keys);
    for mut run in Vec::from_iter(planned.filter(|run| run.keys.start < until.0).cloned()) {
        ledger.change(Book::Log, run.keys.clone(), Change::WaitAgain);
        if let Some((stretch, first_left)) = run.stretch.as_mut().zip(first_left) {
            stretch.left = Edge::inside(first_left);
        }
        if until.0 < run.keys.end {
            ledger.change(Book::Log, until.0..run.keys.end, Change::Plan(run.stretch));
        }
    }
    plan.extent.keys.start = until.0;
    Ok(())
}

fn confirm(context: &Context, store: &mut Store, verified: &Verified) {
    for (book, keys) in &verified.runs {
        // One that has grown since has rows that `verify` did not see.
        let run = store
            .ledger
            .map(*book)
            .run_at(keys.start)
            .filter(|run| run.keys == *keys);
        let Some(run) = run.filter(|run| matches!(run.state, State::Unconfirmed { .. })) else {
            continue;
        };
        let change = match verified.seen_in.clone().zip(run.stretch.clone()) {
            Some(((home, server_run), stretch)) => {
                let (server_run, timer) = (Some(server_run), Some(delivered::timer(context)));
                let can_look = *book == Book::Log && stretch.by_identity;
                let proof = if can_look {
                    Proof::Rows
                } else {
                    Proof::ServerRun
                };
                let receipt = Receipt {
                    home,
                    server_run,
                    fingerprint: None,
                    proof,
                    is_unanswered: false,
                    failing_ms: 0,
                    elsewhere: None,
                    timer,
                };
                delivered::sent(context, stretch, receipt)
            }
            None => Change::Settle(None),
        };
        store.ledger.change(*book, keys.clone(), change);
    }
    let totals = &mut store.ledger.totals;
    totals.cleared_doubles = totals
        .cleared_doubles
        .max(verified.cleared_doubles)
        .min(totals.possibly_doubled_rows);
}
