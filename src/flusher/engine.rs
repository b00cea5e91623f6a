//! Whose turn it is: an open plan, new rows, or the audit. It follows from the files, and is thrown
//! away with them.

use std::time::{Duration, Instant};

use super::attempt::{Attempt, FirstLook};
use super::audit::{self, Audit};
use super::context::Context;
use super::execute::Executor;
use super::ledger::{Book, SeenTable};
use super::link::Activity;
use super::machine::{Outcome, Stage};
use super::map::{Change, Save};
use super::plan::{Plan, TokenUse};
use super::request::{self, Request};
use super::schedule::{self, Backlog};
use super::state::State as RunState;
use super::store::Store;
use super::trouble::Trouble;
use super::{close, dead_store, holes};
use crate::clickhouse::{Class, Error, Landed, Token};
use crate::clock::backoff;
use crate::event::{Condition, Event, Finding, Side, State};
use crate::facts::Doubt;
use crate::read_retry::Rereads;

/// So many plans may be open at once.
const MAX_PLANS: usize = 16;
/// The longest that a plan waits for a replica, or for an insert to end, before it asks again.
const LONGEST_PLAN_WAIT: Duration = Duration::from_secs(6);
const EVICTED_CHECK: Duration = Duration::from_secs(20);

pub struct Engine {
    pub store: Store,
    /// One for each of the ledger's plans.
    attempts: Vec<Attempt>,
    backlog: Backlog,
    audit: Audit,
    rereads: Rereads,
    next_evicted_check: Instant,
    /// Counts round the kinds of work, so that none starves.
    turn: usize,
}

#[derive(Clone, Copy)]
enum Turn {
    Backlog,
    Audit,
    PassedPlan,
    Restore,
    Retry,
}

const TURNS: [Turn; 5] = [
    Turn::Audit,
    Turn::Backlog,
    Turn::PassedPlan,
    Turn::Restore,
    Turn::Retry,
];

impl Engine {
    pub fn new(store: Store, now: Instant) -> Self {
        let mut engine = Self {
            backlog: Backlog::new(store.end().max(store.log.found_end())),
            store,
            attempts: Vec::new(),
            audit: Audit::new(now),
            rereads: Rereads::new(now),
            next_evicted_check: now,
            turn: 0,
        };
        engine.follow_plans(now);
        engine
    }

    /// Brings the attempts in line with plans that were read, made or changed elsewhere.
    fn follow_plans(&mut self, now: Instant) {
        let ledger = &self.store.ledger;
        self.attempts
            .retain(|attempt| ledger.plan(attempt.plan).is_some());
        for plan in ledger.plans() {
            match self
                .attempts
                .iter_mut()
                .find(|attempt| attempt.plan == plan.id)
            {
                Some(attempt)
                    if plan.token_use == TokenUse::Spent
                        && !matches!(attempt.stage, Stage::Ending(_)) =>
                {
                    // Another process may have used the token too.
                    attempt.stage = Stage::of_stored(TokenUse::Spent);
                    attempt.tries.hold = None;
                }
                Some(attempt) if plan.token_use == TokenUse::None => {
                    attempt.stage = Stage::Resolving
                }
                Some(_) => {}
                None => {
                    let mut attempt = Attempt::new(plan.id, Stage::of_stored(plan.token_use), None);
                    attempt.tries.unanswered_at = (plan.token_use != TokenUse::None).then_some(now);
                    self.attempts.push(attempt);
                }
            }
        }
    }

    /// Whether the oldest plan may have landed without our knowing.
    pub fn is_in_doubt(&self) -> bool {
        self.attempts
            .first()
            .is_some_and(|attempt| attempt.stage.landed() == Some(Landed::Unknown))
    }

    pub fn is_stuck(&self, now: Instant) -> bool {
        self.attempts.iter().any(|attempt| attempt.is_stuck(now))
    }

    /// Whether nothing is left that can be done without the stream.
    pub fn is_drained(&self, context: &Context) -> bool {
        self.attempts.is_empty()
            && self.backlog.wait(context, &self.store).is_none()
            && self.audit.is_idle(context, &self.store)
            && (self.store.ledger.holes().next().is_none() || self.rereads.has_looked())
    }

    /// Later batches may pass a plan only if its rows can be looked for. Otherwise all rests on its
    /// token, and their inserts would push that out of the table's window.
    fn holds_up(&self, attempt: &Attempt) -> bool {
        let Some(plan) = self.store.ledger.plan(attempt.plan) else {
            return false;
        };
        let can_look = plan.statement.can_look() && !self.store.ledger.hides_rows;
        let needs_token = !can_look && plan.token_use != TokenUse::Spent;
        // The stream may give a hole the same messages as the log gives a batch, and a look for one
        // of the two cannot see an insert of the other that still runs.
        let may_have_twin =
            self.store.ledger.holes().next().is_some() && self.store.may_hold_repeats();
        let may_race_twin = may_have_twin && attempt.tries.unanswered_at.is_some();
        !attempt.may_be_passed || needs_token || may_race_twin
    }

    fn may_plan(&self) -> bool {
        self.attempts.len() < MAX_PLANS
            && !self.attempts.iter().any(|attempt| self.holds_up(attempt))
    }

    pub fn serve(
        &mut self,
        context: &mut Context,
        id: u64,
        request: &Request,
    ) -> Result<bool, Trouble> {
        let refusal = self
            .attempts
            .iter()
            .find_map(|attempt| attempt.tries.refusal.as_ref());
        let (may_plan, words) = (
            self.may_plan(),
            refusal.map(|refusal| refusal.message.clone()),
        );
        let is_done = request::serve(
            context,
            &mut self.store,
            (id, request),
            may_plan,
            words.as_deref(),
        );
        self.follow_plans(context.clock.now());
        if matches!(request, Request::Release { .. }) {
            self.backlog.look_until(self.store.end());
            // A plan may have lost its first rows.
            for attempt in &mut self.attempts {
                (attempt.batch, attempt.tries.block) = (None, None);
            }
        }
        is_done
    }

    /// Does one thing, and returns how long there is nothing to do unless more rows come.
    pub fn step(&mut self, context: &mut Context) -> Result<Duration, Trouble> {
        let backlog_wait = self.backlog.wait(context, &self.store);
        self.watch(context, backlog_wait == Some(Duration::ZERO))?;
        let (now, fingerprint) = (context.clock.now(), context.link.fingerprint());
        let is_ready = |attempt: &Attempt| attempt.wait(now, fingerprint).is_zero();
        if let Some(index) = self
            .attempts
            .iter()
            .position(|attempt| self.holds_up(attempt) && is_ready(attempt))
        {
            return self.execute(context, index).map(|()| Duration::ZERO);
        }
        let may_plan = self.may_plan();
        if may_plan {
            context.report(&Condition::of(State::Flowing));
        }
        for _ in TURNS {
            self.turn = (self.turn + 1) % TURNS.len();
            let has_worked = match TURNS[self.turn] {
                Turn::Audit => self.audit.step(context, &mut self.store, may_plan)?,
                Turn::PassedPlan => match self.attempts.iter().rposition(is_ready) {
                    Some(index) => self.execute(context, index).map(|()| true)?,
                    None => false,
                },
                Turn::Backlog if may_plan && backlog_wait == Some(Duration::ZERO) => {
                    self.attempts
                        .extend(self.backlog.plan(context, &mut self.store)?);
                    true
                }
                Turn::Restore if may_plan => {
                    self.add(schedule::plan_restore, context)? || self.reread(context)?
                }
                Turn::Retry if may_plan => self.add(schedule::plan_retry, context)?,
                _ => false,
            };
            if has_worked {
                self.follow_plans(now);
                return Ok(Duration::ZERO);
            }
        }
        context.loader.disconnect();
        let waits = self
            .attempts
            .iter()
            .map(|attempt| attempt.wait(now, fingerprint));
        Ok(waits
            .chain(backlog_wait.filter(|_| may_plan))
            .min()
            .unwrap_or(Duration::MAX))
    }

    /// Returns whether `plan` has changed anything.
    fn add(
        &mut self,
        plan: fn(&mut Context, &mut Store) -> Result<Option<Attempt>, Trouble>,
        context: &mut Context,
    ) -> Result<bool, Trouble> {
        let first_letter = self.store.ledger.first_open(Book::Letters);
        let attempt = plan(context, &mut self.store)?;
        let has_changed =
            attempt.is_some() || self.store.ledger.first_open(Book::Letters) != first_letter;
        self.attempts.extend(attempt);
        Ok(has_changed)
    }

    fn reread(&mut self, context: &mut Context) -> Result<bool, Trouble> {
        let now = context.clock.now();
        if self.store.ledger.holes().next().is_none() {
            self.rereads = Rereads::new(now);
        } else if self.rereads.is_due(now) {
            if holes::reread(context, &mut self.store)? {
                return Ok(true);
            }
            self.rereads.put_off(now);
        }
        Ok(false)
    }

    /// Needs no ClickHouse.
    pub fn check_evicted(&mut self, context: &mut Context) -> Result<(), Trouble> {
        let now = context.clock.now();
        if self.store.gone.evicted.is_empty()
            || now < self.next_evicted_check
            || !context.may_try_stream()
        {
            return Ok(());
        }
        let checked = dead_store::check_evicted(context, &mut self.store);
        if context.unless_stream_is_away(checked)?.is_some() {
            self.next_evicted_check = now + EVICTED_CHECK;
        }
        Ok(())
    }

    /// Makes sure of the server and the table, and draws the conclusions.
    fn watch(&mut self, context: &mut Context, has_backlog: bool) -> Result<(), Trouble> {
        let ledger = &self.store.ledger;
        let has_holes = ledger.holes().any(|(_, _, hole)| !hole.is_unread());
        let has_retry = ledger.first_open(Book::Letters) < ledger.retry_until;
        let is_busy = has_backlog
            || has_holes
            || has_retry
            || !self.attempts.is_empty()
            || ledger.has_unsettled();
        let activity = if is_busy {
            Activity::Busy
        } else {
            Activity::Idle
        };
        let watched = context.link.watch(activity);
        watched.inspect_err(|_| self.suspect_copy())?;
        if context.link.take_hint() {
            audit::bring_forward(&mut self.store, context.clock.now());
        }
        self.adopt_table(context)?;
        let mut findings = context.table()?.findings.clone();
        findings.extend(self.store.ledger.hides_rows.then(|| Finding {
            warning: true,
            message: "rows that spool has just stored cannot be seen in the table, so it cannot check whether an unanswered insert was stored".into(),
            fix: Some("Exempt spool's user from the table's row policies.".into()),
        }));
        let waiting = self
            .attempts
            .iter()
            .filter(|attempt| attempt.is_stuck(context.clock.now()));
        findings.extend(
            waiting
                .filter_map(|attempt| attempt.waits_for.as_ref())
                .take(1)
                .map(|error| Finding {
                    warning: true,
                    message: format!("a batch waits: {error}"),
                    fix: error.fix.clone(),
                }),
        );
        context
            .observer
            .observe(Event::Findings(Side::Flusher, &findings));
        Ok(())
    }

    /// While the box has no link, someone may drain a copy of its directory. So the rows that it
    /// holds are looked for before they are sent.
    fn suspect_copy(&mut self) {
        self.backlog.look_once_until(self.store.end());
        for attempt in &mut self.attempts {
            if attempt.first_look == FirstLook::None {
                attempt.first_look = FirstLook::Quick;
            }
        }
    }

    fn adopt_table(&mut self, context: &mut Context) -> Result<(), Trouble> {
        let statement = &context.table()?.statement;
        let name = format!("{}.{}", statement.database, statement.table);
        let now = SeenTable {
            name,
            home: statement.home.clone(),
            level: statement.level,
        };
        let ledger = &mut self.store.ledger;
        let before = ledger.table.replace(now.clone());
        if before.as_ref() != Some(&now) {
            ledger.must_save(Save::Cached);
        }
        let Some(before) = before.filter(|before| before.home != now.home) else {
            return Ok(());
        };
        context.remark(&format!(
            "rows now go to another table than before, on {}",
            context.link.server().url()
        ));
        context.next_visibility_test = Some(context.clock.now());
        if before.name == now.name && !context.link.has_other_servers() {
            context.remark(&format!(
                "{} has been replaced: `spool verify` tells which rows it lacks",
                now.name
            ));
            let named = ledger
                .map(Book::Log)
                .runs()
                .iter()
                .filter(|run| run.stretch.is_some());
            for run in Vec::from_iter(named.filter(|run| run.state == RunState::Settled).cloned()) {
                ledger.change(
                    Book::Log,
                    run.keys.clone(),
                    Change::Unconfirm(None, Doubt::TableChanged, run.rows()),
                );
            }
        }
        audit::bring_forward(&mut self.store, context.clock.now());
        Ok(())
    }

    fn execute(&mut self, context: &mut Context, index: usize) -> Result<(), Trouble> {
        // The one that has had its turn goes last among those that were passed.
        let mut attempt = self.attempts.remove(index);
        let outcome = self.run(context, &mut attempt);
        let now = context.clock.now();
        let outcome = match outcome {
            Err(Trouble::ClickHouse(error)) => {
                attempt.troubled_since.get_or_insert(now);
                self.mark_stuck(attempt.plan)?;
                self.wait_or_fail(context, &mut attempt, error)
            }
            outcome => outcome,
        };
        if attempt.may_be_passed && !attempt.wait(now, context.link.fingerprint()).is_zero() {
            (attempt.batch, attempt.tries.block) = (None, None);
        }
        let place = if self.holds_up(&attempt) { index } else { 0 };
        self.attempts.insert(place, attempt);
        self.follow_plans(now);
        outcome
    }

    /// A lagging replica, or an insert that still runs, is no failure of the link.
    fn wait_or_fail(
        &self,
        context: &mut Context,
        attempt: &mut Attempt,
        error: Error,
    ) -> Result<(), Trouble> {
        attempt.waits_for = Some(error.clone());
        attempt.waits += 1;
        if attempt
            .wait(context.clock.now(), context.link.fingerprint())
            .is_zero()
        {
            let wait = backoff(
                2 * (attempt.waits - 1),
                LONGEST_PLAN_WAIT,
                &mut context.random,
            );
            attempt.tries.hold = Some((context.clock.now() + wait, context.link.fingerprint()));
        }
        if error.class != Class::Unsure {
            return Err(error.into());
        }
        attempt.may_be_passed = true;
        if self.holds_up(attempt) || self.attempts.len() + 1 >= MAX_PLANS {
            context.report(&Trouble::from(error).explain().0);
        }
        Ok(())
    }

    fn mark_stuck(&mut self, id: Token) -> Result<(), Trouble> {
        if let Some(plan) = self
            .store
            .ledger
            .plan(id)
            .filter(|plan| !plan.is_stuck)
            .cloned()
        {
            self.store.ledger.put_plan(
                Plan {
                    is_stuck: true,
                    ..plan
                },
                Save::Cached,
            );
        }
        Ok(self.store.commit()?)
    }

    fn run(&mut self, context: &mut Context, attempt: &mut Attempt) -> Result<(), Trouble> {
        let Some(plan) = self.store.ledger.plan(attempt.plan).cloned() else {
            return Ok(());
        };
        let batch = match attempt.batch.take() {
            Some(batch) => Some(batch),
            None => {
                let loaded = self.store.load(context, &plan.extent, None);
                context.unless_stream_is_away(loaded)?
            }
        };
        let Some(batch) = batch.filter(|batch| plan.can_go_on_with(batch)) else {
            // The rest must not wait for NATS, or for a page of the disk.
            attempt.advance(Outcome::GiveUp);
            if let Some(since) = attempt.tries.unanswered_at {
                close::ensure_ended(context, &plan, since)?;
            }
            return close::abandon(&mut self.store, &plan);
        };
        let (store, prepared) = (&mut self.store, &mut self.backlog.prepared);
        let outcome = Executor {
            context,
            store,
            attempt,
            batch: &batch,
            plan,
            prepared,
        }
        .run();
        attempt.batch = Some(batch);
        outcome
    }
}
