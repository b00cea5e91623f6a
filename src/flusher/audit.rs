//! A 200 is not yet safe. Rows settle when they are seen in the table, `retain` after they were
//! sent.
//!
//! One query compares the count and digest of many runs. A run that differs is narrowed to rows. A
//! restart or a failed request brings a look forward, so that a loss is mended in seconds, but
//! settles nothing.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::context::Context;
use super::extent::Extent;
use super::ledger::{BOOKS, Book};
use super::look::Look;
use super::map::{Change, Run, Save};
use super::pace::Limit;
use super::schedule;
use super::state::{Proof, Receipt, State};
use super::store::Store;
use super::survey::Survey;
use super::trouble::Trouble;
use crate::clickhouse::{Class, Tally};
use crate::clock::backoff;
use crate::facts::Doubt;

const RUNS_AT_ONCE: usize = 16;
const NARROWING_ROWS: u64 = 50_000;
/// Audits take at most about a tenth of the time. Beyond that, rows simply stay longer.
const REST_FOR_EACH_SECOND: u32 = 9;
const LONGEST_WAIT: Duration = Duration::from_secs(20);

pub struct Audit {
    narrowing: Option<Narrowing>,
    not_before: Instant,
    failures: u32,
    /// It has found lost rows, and goes on without a rest until no run differs.
    is_mending: bool,
}

/// A run whose time for a look has come.
#[derive(Clone)]
struct Candidate {
    book: Book,
    run: Run,
    receipt: Receipt,
    /// Whether `retain` has passed, so that seeing its rows settles them.
    is_due: bool,
}

/// A look for each row of one run.
struct Narrowing {
    candidate: Candidate,
    survey: Survey,
    /// What the table holds within the run's bounds, and what it lacks of the rows that were
    /// walked.
    seen: Tally,
    absent: Tally,
    /// Missing, and not to be sent again.
    missing: Option<(Doubt, u64)>,
    /// They could not be loaded, or may be dead letters.
    unknown_rows: u64,
}

/// Has every unsettled row looked for soon.
pub fn bring_forward(store: &mut Store, now: Instant) {
    let timers = store
        .ledger
        .receipts_mut()
        .filter_map(|(_, _, receipt)| receipt.timer.as_mut());
    timers.for_each(|timer| timer.next_look = timer.next_look.min(now));
}

fn candidates(context: &Context, store: &Store) -> impl Iterator<Item = Candidate> {
    let (now, retain) = (context.clock.now(), context.settings.retain);
    let all = BOOKS.into_iter().flat_map(|book| {
        store
            .ledger
            .map(book)
            .receipts()
            .map(move |sent| (book, sent))
    });
    all.filter_map(move |(book, (run, receipt))| {
        let timer = receipt.timer.filter(|timer| timer.next_look <= now)?;
        let is_due = timer.sent_at + retain <= now && !receipt.is_unanswered;
        Some(Candidate {
            book,
            run: run.clone(),
            receipt: receipt.clone(),
            is_due,
        })
    })
}

impl Audit {
    pub fn new(now: Instant) -> Self {
        Self {
            narrowing: None,
            not_before: now,
            failures: 0,
            is_mending: false,
        }
    }

    /// Whether every look that is wanted now has been tried.
    pub fn is_idle(&self, context: &Context, store: &Store) -> bool {
        self.narrowing.is_none() && candidates(context, store).next().is_none()
    }

    /// Returns whether it had anything to do. It opens a plan only if it `may_plan`.
    pub fn step(
        &mut self,
        context: &mut Context,
        store: &mut Store,
        may_plan: bool,
    ) -> Result<bool, Trouble> {
        let began = context.clock.now();
        if began < self.not_before || self.is_idle(context, store) {
            return Ok(false);
        }
        context.link.refresh()?;
        let may_repair = may_plan && !store.ledger.is_repairing();
        let mut candidates = Vec::from_iter(candidates(context, store).take(RUNS_AT_ONCE));
        let looked = match self.narrowing.take().filter(|_| may_repair) {
            Some(narrowing) => {
                candidates = vec![narrowing.candidate.clone()];
                let rest = narrowing.step(context, store);
                self.is_mending |= store.ledger.is_repairing();
                rest.map(|rest| self.narrowing = rest)
            }
            None => compare(context, store, &candidates).map(|differing| {
                if differing.is_some() && !may_repair {
                    self.not_before = began + Duration::from_secs(1);
                }
                self.is_mending &= differing.is_some();
                self.narrowing = differing.filter(|_| may_repair);
            }),
        };
        let now = context.clock.now();
        let is_urgent = self.is_mending || context.settings.is_draining;
        if !is_urgent || looked.is_err() {
            self.not_before = self
                .not_before
                .max(now + (now - began) * REST_FOR_EACH_SECOND);
        }
        match looked {
            Ok(()) => self.failures = 0,
            // These rows wait, and all else goes on.
            Err(trouble @ (Trouble::ClickHouse(_) | Trouble::Nats(_))) => {
                let later = now + backoff(2 * self.failures, LONGEST_WAIT, &mut context.random);
                let was_told = store.ledger.unchecked_rows() > 0;
                for candidate in &candidates {
                    look_again_at(store, candidate, |_| later);
                    note_failure(
                        context,
                        store,
                        candidate,
                        later.max(self.not_before) - began,
                    );
                }
                self.failures += 1;
                if !was_told && store.ledger.unchecked_rows() > 0 {
                    context.remark(&format!(
                        "delivered rows cannot be checked, and are kept: {trouble}"
                    ));
                    store.ledger.must_save(Save::Cached);
                }
                if matches!(&trouble, Trouble::ClickHouse(error) if error.class == Class::Operator)
                {
                    context.link.forget_table();
                }
            }
            Err(trouble) => return Err(trouble),
        }
        if !store.ledger.has_unsettled() {
            // While rows flow, the next plan carries what has settled to the disk.
            store.ledger.must_save(Save::Cached);
        }
        Ok(true)
    }
}

/// Deals with the candidates that need no look at single rows. Returns the narrowing of the first
/// that does.
fn compare(
    context: &mut Context,
    store: &mut Store,
    candidates: &[Candidate],
) -> Result<Option<Narrowing>, Trouble> {
    let statement = context.statement()?;
    let mut to_compare = Vec::new();
    for candidate in candidates {
        let Receipt {
            home,
            server_run,
            proof,
            is_unanswered,
            ..
        } = &candidate.receipt;
        // A server's run says nothing of its replicas, so there rows count only if they are seen.
        let goes_by_run = store.ledger.hides_rows && !statement.replicated;
        let can_look = statement.can_look() && *proof != Proof::ServerRun && !goes_by_run;
        if context.settings.retain.is_zero() {
            store.ledger.change(
                candidate.book,
                candidate.run.keys.clone(),
                Change::Settle(None),
            );
        } else if *home != statement.home {
            // Looking for them in this table would find them missing, and copy them here.
            unconfirm(
                context,
                store,
                candidate,
                Doubt::TableChanged,
                candidate.run.rows(),
            );
        } else if !can_look {
            match context.link.is_still_running(server_run.as_ref())? {
                true => pass(context, store, candidate),
                false => unconfirm(
                    context,
                    store,
                    candidate,
                    Doubt::Restarted,
                    candidate.run.rows(),
                ),
            }
        } else if *is_unanswered && statement.replicated {
            begin_wait(context, store, candidate)?;
        } else if !candidate.is_due && !may_have_lost(context, candidate)? {
            pass(context, store, candidate);
        } else {
            to_compare.push(candidate);
        }
    }
    let tally_of = |candidate: &Candidate| {
        if let Proof::Tally(tally) = candidate.receipt.proof {
            tally
        } else {
            Tally::default()
        }
    };
    let stream_of = |candidate: &Candidate| {
        candidate
            .run
            .stretch
            .as_ref()
            .map(|stretch| stretch.source.stream.clone())
    };
    let streams = Vec::from_iter(
        to_compare
            .iter()
            .map(|candidate| stream_of(candidate).unwrap_or_default()),
    );
    let expected = Vec::from_iter(
        to_compare
            .iter()
            .zip(&streams)
            .map(|(candidate, stream)| (&**stream, tally_of(candidate))),
    );
    let seen = if expected.is_empty() {
        Vec::new()
    } else {
        context.link.server().tally(&statement, &expected)?
    };

    let mut narrowing = None;
    for (candidate, seen) in to_compare.into_iter().zip(seen) {
        // `spool drain` ends before its rows are due.
        let has_later_check = !candidate.is_due && !context.settings.is_draining;
        match candidate.receipt.proof {
            Proof::Tally(tally) if tally.rows == 0 || tally.has_same_rows(seen) => {
                pass(context, store, candidate)
            }
            _ if store.ledger.hides_rows && has_later_check => pass(context, store, candidate),
            _ if store.ledger.hides_rows => unconfirm(
                context,
                store,
                candidate,
                Doubt::Missing,
                candidate.run.rows(),
            ),
            _ if narrowing.is_none() => narrowing = Some(Narrowing::new(candidate.clone(), seen)),
            _ => {}
        }
    }
    Ok(narrowing)
}

/// Whether ClickHouse itself can have lost the rows. If not, only someone else can have removed
/// them.
fn may_have_lost(context: &Context, candidate: &Candidate) -> Result<bool, Trouble> {
    let statement = &context.table()?.statement;
    Ok(statement.replicated
        || statement.is_distributed()
        || !context
            .link
            .is_still_running(candidate.receipt.server_run.as_ref())?)
}

/// A replica that has lost ZooKeeper shows a part that may never be committed. So the wait for rows
/// that got no 200 begins only when a sync has succeeded.
fn begin_wait(
    context: &mut Context,
    store: &mut Store,
    candidate: &Candidate,
) -> Result<(), Trouble> {
    let statement = context.statement()?;
    context.link.catch_up(&statement)?;
    let now = context.clock.now();
    if let Some(receipt) = receipt_of(store, candidate) {
        receipt.is_unanswered = false;
        receipt
            .timer
            .iter_mut()
            .for_each(|timer| timer.sent_at = now);
    }
    Ok(())
}

/// Nothing is amiss: the run settles, or waits until it is due.
fn pass(context: &Context, store: &mut Store, candidate: &Candidate) {
    // It may have grown while it was narrowed, and is then not due.
    let is_whole = store
        .ledger
        .map(candidate.book)
        .run_at(candidate.run.keys.start)
        .is_some_and(|run| run.keys == candidate.run.keys);
    if candidate.is_due && is_whole && receipt_of(store, candidate).is_some() {
        return store.ledger.change(
            candidate.book,
            candidate.run.keys.clone(),
            Change::Settle(None),
        );
    }
    if let Some(receipt) = receipt_of(store, candidate) {
        (receipt.is_unanswered, receipt.failing_ms) = (false, 0);
    }
    look_again_at(store, candidate, |sent_at| {
        sent_at + context.settings.retain
    });
}

fn receipt_of<'a>(store: &'a mut Store, candidate: &Candidate) -> Option<&'a mut Receipt> {
    let is_it = |book, keys: &Range<u64>| {
        book == candidate.book && keys.contains(&candidate.run.keys.start)
    };
    store
        .ledger
        .receipts_mut()
        .find(|(book, keys, _)| is_it(*book, keys))
        .map(|(_, _, receipt)| receipt)
}

/// Adds to the time for which the run's check has been failing. A check before `retain` has passed
/// does not count, since those fail whenever a replica restarts.
fn note_failure(
    context: &Context,
    store: &mut Store,
    candidate: &Candidate,
    until_next_look: Duration,
) {
    let Some(receipt) = receipt_of(store, candidate) else {
        return;
    };
    if receipt
        .timer
        .is_some_and(|timer| context.clock.since(timer.sent_at) >= context.settings.retain)
    {
        receipt.failing_ms = receipt
            .failing_ms
            .saturating_add(until_next_look.as_millis() as u64);
    }
}

fn look_again_at(store: &mut Store, candidate: &Candidate, when: impl FnOnce(Instant) -> Instant) {
    if let Some(timer) = receipt_of(store, candidate).and_then(|receipt| receipt.timer.as_mut()) {
        timer.next_look = when(timer.sent_at);
    }
}

fn unconfirm(context: &Context, store: &mut Store, candidate: &Candidate, doubt: Doubt, rows: u64) {
    let run = store
        .ledger
        .map(candidate.book)
        .run_at(candidate.run.keys.start);
    let Some(run) = run.filter(|run| matches!(run.state, State::Sent(_))) else {
        return;
    };
    // Rows that it has gained since are given up with it.
    let (keys, rows) = (
        run.keys.clone(),
        rows + run.rows().saturating_sub(candidate.run.rows()),
    );
    store
        .ledger
        .change(candidate.book, keys, Change::Unconfirm(None, doubt, rows));
    context.remark(&format!(
        "{rows} delivered rows may be missing from the table, because {doubt}. Run `spool verify`"
    ));
}

impl Narrowing {
    fn new(candidate: Candidate, seen: Tally) -> Self {
        let Run { keys, stretch, .. } = &candidate.run;
        let rules = stretch
            .as_ref()
            .map(|stretch| stretch.rules.clone())
            .unwrap_or_default();
        let rows = candidate.run.rows();
        let (extent, messages) = match (&candidate.receipt.elsewhere, candidate.book) {
            (Some(repaired), _) => (repaired.extent.clone(), repaired.messages),
            (None, Book::Letters) => (Extent::in_dead_letters(keys.clone(), &rules), rows),
            (None, _) => (Extent::in_log(keys.clone(), &rules), rows),
        };
        let mut survey = Survey::default();
        survey.add(extent, messages, true, stretch.as_ref());
        Self {
            candidate,
            survey,
            seen,
            absent: Tally::default(),
            missing: None,
            unknown_rows: 0,
        }
    }

    /// Looks for the next rows, and plans a repair for those that ClickHouse has lost. `None` when
    /// it is done.
    fn step(mut self, context: &mut Context, store: &mut Store) -> Result<Option<Self>, Trouble> {
        let statement = context.statement()?;
        if !statement.can_look()
            || statement.home != self.candidate.receipt.home
            || store.ledger.hides_rows
        {
            // The next comparison knows what to do about that.
            return Ok(None);
        }
        let Some((extent, _)) = self.survey.next_extent() else {
            return self.conclude(context, store).map(|()| None);
        };
        let limit = Limit {
            rows: NARROWING_ROWS,
            bytes: context.settings.batch.bytes,
        };
        let batch = match store.load(context, extent, Some(limit)) {
            Ok(batch) if !batch.may_be_newer(store.turn()) => batch,
            Err(trouble) if context.loader.has_stream() || !matches!(trouble, Trouble::Nats(_)) => {
                return Err(trouble);
            }
            _ => {
                self.survey.skip();
                return Ok(Some(self));
            }
        };
        let wanted = batch.wanted().without(&batch.repeats(&batch.wanted())?);
        let mut look = Look {
            link: &mut context.link,
            statement: &statement,
            batch: &batch,
        };
        let mut absent = look.absent(&wanted)?;
        let doubled_rows = if self.candidate.is_due {
            look.seen_twice(&wanted)?.count()
        } else {
            0
        };
        let left_out = store.left_out(&batch, &absent.keys)?;
        absent.keys = absent
            .keys
            .without(&left_out.surely)
            .without(&left_out.perhaps);
        let missing = absent.despite_ttl(context.link.server(), context.table()?, &batch)?;
        self.absent = self
            .absent
            .and(batch.lacking(&absent.present_items).tally(&absent.keys)?);
        self.unknown_rows += left_out.perhaps.count();
        let extent = Extent {
            keys: batch.range.clone(),
            ..extent.clone()
        };
        self.survey.advance(&batch)?;
        // Most were counted when they were sent again.
        let new_rows = doubled_rows.saturating_sub(store.ledger.totals.suspected_doubles());
        store.report_doubles(new_rows, new_rows, batch.sequences(false)?);
        if missing.is_empty() {
            return Ok(Some(self));
        }
        if let Some(doubt) = self.why_not_to_resend(context)? {
            self.missing = Some((
                doubt,
                missing.count() + self.missing.map_or(0, |(_, rows)| rows),
            ));
            // A row policy would look the same.
            context.next_visibility_test = Some(context.clock.now());
            return Ok(Some(self));
        }
        let rows = missing.count();
        context.remark(&format!(
            "ClickHouse has lost {rows} rows that it had confirmed: sending them again"
        ));
        let found_by = schedule::FoundBy::Audit {
            fingerprint: self.candidate.receipt.fingerprint,
        };
        schedule::plan_repair(context, store, extent, &batch, &missing, found_by)?;
        Ok(Some(self))
    }

    fn why_not_to_resend(&self, context: &Context) -> Result<Option<Doubt>, Trouble> {
        let statement = &context.table()?.statement;
        // A shard that is away, or that reads from a replica, makes rows look missing that are not.
        if statement.is_distributed() {
            return Ok(Some(Doubt::Missing));
        }
        let may_be_resent = statement.replicated && self.candidate.book != Book::Repairs;
        if may_be_resent
            || !context
                .link
                .is_still_running(self.candidate.receipt.server_run.as_ref())?
        {
            return Ok(None);
        }
        Ok(Some(if statement.replicated {
            Doubt::Missing
        } else {
            Doubt::Removed
        }))
    }

    fn conclude(&self, context: &Context, store: &mut Store) -> Result<(), Trouble> {
        let unreachable: u64 = self.survey.unreachable.iter().map(|(_, rows)| rows).sum();
        let walked = self.seen.and(self.absent);
        // Rows that could not be looked for are vouched for, if the numbers leave no room for them
        // to be missing.
        let (adds_up, falls_short) = match self.candidate.receipt.proof {
            Proof::Tally(tally) => (tally.has_same_rows(walked), walked.rows < tally.rows),
            _ => (false, false),
        };
        let has_walked_all = unreachable + self.unknown_rows == 0;
        if !has_walked_all && !adds_up {
            let doubt = match may_have_lost(context, &self.candidate)? {
                true => Some(Doubt::Forgotten),
                false => falls_short.then_some(Doubt::Removed),
            };
            if let Some(doubt) = doubt {
                unconfirm(
                    context,
                    store,
                    &self.candidate,
                    doubt,
                    self.candidate.run.rows(),
                );
                return Ok(());
            }
        }
        match self.missing {
            Some((doubt, rows)) => unconfirm(
                context,
                store,
                &self.candidate,
                doubt,
                rows.min(self.candidate.run.rows()),
            ),
            None => pass(context, store, &self.candidate),
        }
        Ok(())
    }
}
