//! Taking the plan through its steps.

use std::time::{Duration, Instant};

use spool_wal::Durability;

use super::batch::Batch;
use super::keys::Keys;
use super::ledger::Sent;
use super::link::News;
use super::look::{self, Fate, WINDOW_BYTES, WINDOW_ROWS};
use super::plan::{Plan, Purpose, Step, Tries};
use super::{Context, Trouble, Work, cause_kind};
use crate::clickhouse::{Block, Class, Error, Input, Landed, Level, Statement};
use crate::clock::backoff;
use crate::event::{Condition, Event, Failure, State};

/// The probes between uploads are cheap. The uploads are not.
const LONGEST_UPLOAD_WAIT: Duration = Duration::from_secs(5);
/// So many cut uploads, and the batch is made smaller. More, if that may double its rows.
const CUTS_BEFORE_SHRINKING: (u32, u32) = (3, 8);
/// So that a screening stays short between chances to stop.
const GUILTY_PER_STEP: usize = 64;
const SCREENING_STEP: Duration = Duration::from_secs(1);

/// The plan's batch in memory, and how it has fared.
pub struct Attempt {
    pub batch: Batch,
    pub tries: Tries,
    /// Good while it has as many rows as are to be sent, and no look has changed which.
    pub block: Option<Block>,
    /// What the last look found.
    present: Keys,
    /// Whether any look has found a row before we sent it.
    was_there: bool,
    /// Rows that were sent under an earlier token, in the belief that the table had lost them.
    renewed_rows: u64,
    failures: u32,
    cuts: u32,
    /// No upload before this, unless the table's fingerprint changes.
    hold: Option<(Instant, u64)>,
    pub refusal: Option<Error>,
    guilty_rows: usize,
    dry_run_rows: usize,
}

/// The next batch, made while one was in flight.
pub struct Prepared {
    pub batch: Batch,
    pub fields: Vec<(String, Input)>,
    pub block: Block,
}

impl Attempt {
    pub fn new(batch: Batch, tries: Tries) -> Self {
        Self {
            batch,
            tries,
            block: None,
            present: Keys::default(),
            was_there: false,
            renewed_rows: 0,
            failures: 0,
            cuts: 0,
            hold: None,
            refusal: None,
            guilty_rows: 0,
            dry_run_rows: WINDOW_ROWS,
        }
    }

    /// The rows that the plan is to get into the table.
    pub fn owed(&self, plan: &Plan) -> Keys {
        self.batch.wanted().without(&plan.set_aside).without(&plan.found)
    }

    /// Those of them that no look has found there.
    pub fn absent(&self, plan: &Plan) -> Keys {
        self.owed(plan).without(&self.present)
    }

    /// How its rows were sent, if even one that the table refuses now may have landed.
    pub fn tried(&self, plan: &Plan) -> Option<Sent> {
        self.tried_at_all(plan).filter(|_| self.tries.landed != Landed::Others)
    }

    /// How its rows were sent, if any of them may have landed.
    pub fn tried_at_all(&self, plan: &Plan) -> Option<Sent> {
        (self.tries.landed != Landed::Nothing || self.tries.is_confirmed)
            .then(|| Sent::with(plan.statement.by_identity))
    }
}

fn is_same_request(left: &Statement, right: &Statement) -> bool {
    (&left.sql, &left.fields) == (&right.sql, &right.fields)
}

impl Work {
    pub(super) fn deliver(&mut self, context: &mut Context) -> Result<Duration, Trouble> {
        let Some(mut attempt) = self.take_attempt(context)? else { return Ok(Duration::ZERO) };
        let Some(mut plan) = self.store.ledger.plan.clone() else { return Ok(Duration::ZERO) };
        let outcome = self.take_step(context, &mut plan, &mut attempt);
        let goes_on = self.attempt.is_none()
            && self.store.ledger.plan.as_ref().is_some_and(|now| now.token == plan.token);
        let was_paused = self.store.ledger.is_paused_on_plan;
        let is_refused = matches!(outcome, Err(Trouble::ClickHouse(Error { class: Class::Operator, .. })));
        if was_paused != (goes_on && (was_paused || is_refused)) {
            self.store.ledger.is_paused_on_plan = !was_paused;
            self.store.save(Durability::Cached)?;
        }
        if goes_on {
            self.attempt = Some(attempt);
        }
        outcome
    }

    /// `plan` is a copy of the ledger's. `attempt` goes on only if the two end with the same token.
    fn take_step(
        &mut self,
        context: &mut Context,
        plan: &mut Plan,
        attempt: &mut Attempt,
    ) -> Result<Duration, Trouble> {
        let (table, url) = (context.table()?, context.link.server().url());
        let is_home = table.statement.home == plan.statement.home || url == plan.server;
        let is_current = is_home && is_same_request(&table.statement, &plan.statement);
        let is_untried = attempt.tried_at_all(plan).is_none();
        if is_current {
            plan.statement = table.statement.clone();
        } else if !is_home && !is_untried && context.link.lists(&plan.server) {
            let message = format!(
                "a batch is in doubt on {}, and {url} does not share that server's table",
                plan.server
            );
            return Err(Error {
                class: Class::Transient,
                landed: Landed::Nothing,
                message,
                fix: None,
                code: None,
            }
            .into());
        } else if !is_home || is_untried || attempt.refusal.is_some() {
            self.replace(context, plan, attempt)?;
            return Ok(Duration::ZERO);
        }
        if let Some(stored) =
            self.store.ledger.plan.as_mut().filter(|stored| is_untried && stored.server != url)
        {
            // A doubt must name the server that it is on.
            (stored.server, stored.statement) = (url.to_owned(), plan.statement.clone());
            self.store.save(Durability::Synced)?;
        }

        let absent = attempt.absent(plan);
        match attempt.tries.next_step(!absent.is_empty(), plan.statement.can_look()) {
            Step::Look => match self.look(context, plan, attempt) {
                // The plan's table or columns are gone, so the next step replaces it.
                Err(Trouble::ClickHouse(error)) if !is_current && error.class == Class::Operator => {
                    attempt.refusal = Some(error)
                }
                looked => looked?,
            },
            Step::Send => return self.send(context, plan, attempt, &absent),
            Step::Screen { from } => self.screen(context, plan, attempt, &absent.within(from..u64::MAX))?,
            Step::RenewToken if !self.store.ledger.is_blind => {
                self.renew_token(context, plan, attempt, &absent)?
            }
            Step::RenewToken => self.finish(context, plan, attempt)?,
            Step::GoBlind => self.go_blind(context, plan, attempt, &absent)?,
            Step::Finish => {
                if attempt.tries.is_confirmed && !attempt.was_there {
                    self.is_wary &= plan.purpose != Purpose::Backlog;
                    self.store.ledger.is_blind &= !plan.statement.can_look();
                }
                self.finish(context, plan, attempt)?;
            }
        }
        Ok(Duration::ZERO)
    }

    fn look(&mut self, context: &Context, plan: &Plan, attempt: &mut Attempt) -> Result<(), Trouble> {
        let (server, owed) = (context.link.server(), attempt.owed(plan));
        let after = (attempt.tries.landed == Landed::Unknown).then_some(plan.token);
        let mut present = look::present(server, &plan.statement, &attempt.batch, &owed, after)?;
        if attempt.tries.is_confirmed {
            present.add_all(&look::past_ttl(
                server,
                context.table()?,
                &attempt.batch,
                &owed.without(&present),
            )?);
        } else {
            attempt.was_there |= !present.is_empty();
        }
        if present != attempt.present {
            (attempt.present, attempt.block) = (present, None);
        }
        attempt.tries.owes_look = false;
        Ok(())
    }

    fn send(
        &mut self,
        context: &mut Context,
        plan: &Plan,
        attempt: &mut Attempt,
        keys: &Keys,
    ) -> Result<Duration, Trouble> {
        let fingerprint = context.table()?.fingerprint;
        if let Some((until, _)) =
            attempt.hold.filter(|(until, then)| *until > context.clock.now() && *then == fingerprint)
        {
            return Ok(context.clock.until(until));
        }
        let block = match attempt.block.take().filter(|block| block.rows as u64 == keys.count()) {
            Some(block) => block,
            None => attempt.batch.block(keys, &plan.statement)?,
        };
        let (rows, bytes) = (keys.count(), block.len() as u64);
        let next = self.backlog_from(spool_wal::Offset(plan.extent.keys.end), &context.rules);
        let limit = context.pace.limit();
        let wants_next =
            plan.purpose == Purpose::Backlog && next.keys.end - next.keys.start >= limit.rows.min(rows * 2);
        let (prepared, loader) = (&mut self.prepared, &mut context.loader);
        let mut prepare_next = || {
            // Whatever goes wrong here goes wrong again when the batch is planned, and is dealt with there.
            if wants_next
                && prepared.is_none()
                && rows * 2 >= limit.rows.min(limit.bytes * rows / bytes.max(1))
            {
                *prepared = loader.load(&next, Some(limit)).ok().and_then(|batch| {
                    let block = batch.block(&batch.wanted(), &plan.statement).ok()?;
                    batch.gaps.is_empty().then(|| Prepared {
                        batch,
                        fields: plan.statement.fields.clone(),
                        block,
                    })
                });
            }
        };

        let began = context.clock.now();
        let answer = context.link.server().insert(&plan.statement, plan.token, &block, &mut prepare_next);
        let may_have_landed = answer.as_ref().err().is_none_or(|error| error.landed == Landed::Unknown);
        let is_unguarded = plan.statement.level == Level::AtLeastOnce && !plan.statement.can_look();
        if is_unguarded && may_have_landed && attempt.tries.landed == Landed::Unknown {
            self.store.count_possibly_doubled(&attempt.batch, keys, rows)?;
        }
        let Err(error) = answer else {
            let took = context.clock.since(began);
            context.pace.succeeded(bytes, took);
            context.observer.observe(Event::Inserted { rows, wire_bytes: bytes, took });
            context.report(&Condition::of(State::Flowing));
            attempt.tries.is_confirmed = true;
            attempt.tries.owes_look =
                attempt.tries.landed != Landed::Nothing || self.is_wary || attempt.renewed_rows > 0;
            if !attempt.tries.owes_look {
                self.finish(context, plan, attempt)?;
            }
            return Ok(Duration::ZERO);
        };

        attempt.tries.landed = attempt.tries.landed.max(error.landed);
        attempt.tries.owes_look |= error.landed != Landed::Nothing;
        attempt.block = Some(block);
        attempt.failures += 1;
        attempt.refusal = (!matches!(error.class, Class::Transient | Class::Strained)).then(|| error.clone());
        let wait = match error.class {
            // Each try of a failing view stores the rows again, so tries become rare.
            Class::Operator if is_unguarded && may_have_landed => {
                Duration::from_secs(1 << attempt.failures.min(12))
            }
            _ => backoff(3 * (attempt.failures - 1), LONGEST_UPLOAD_WAIT, &mut context.random),
        };
        attempt.hold = Some((context.clock.now() + wait, fingerprint));
        self.after_failure(context, plan, attempt, keys, error, bytes)?;
        Ok(Duration::ZERO)
    }

    fn after_failure(
        &mut self,
        context: &mut Context,
        plan: &Plan,
        attempt: &mut Attempt,
        keys: &Keys,
        error: Error,
        bytes: u64,
    ) -> Result<(), Trouble> {
        match error.class {
            Class::Row => {
                context.observer.observe(Event::Failed(Failure::Row));
                // The dry run must be of the table as it is now.
                context.link.shake(false);
                (attempt.tries.screen_from, attempt.guilty_rows) = (Some(0), 0);
                Ok(())
            }
            Class::TooLarge if keys.count() == 1 => {
                let window = attempt.batch.window(keys, 1, 0)?;
                Ok(self.store.bury(&window, vec![(0, error.message)], attempt.tried(plan))?)
            }
            Class::TooLarge => {
                context.pace.refused(keys.count(), bytes);
                self.replace(context, plan, attempt)
            }
            Class::Strained => {
                attempt.cuts += 1;
                context.pace.strained(bytes);
                let is_safe = look::can_tell_fate(&plan.statement, Sent::with(plan.statement.by_identity));
                let patience = if is_safe { CUTS_BEFORE_SHRINKING.0 } else { CUTS_BEFORE_SHRINKING.1 };
                if attempt.cuts >= patience && keys.count() > 1 && context.pace.would_shrink(bytes) {
                    self.replace(context, plan, attempt)?;
                }
                Err(error.into())
            }
            Class::Transient | Class::Operator => Err(error.into()),
        }
    }

    /// Dry-runs the first of `keys`, and buries the guilty. Inserts would not do: a failed one may commit rows.
    fn screen(
        &mut self,
        context: &Context,
        plan: &Plan,
        attempt: &mut Attempt,
        keys: &Keys,
    ) -> Result<(), Trouble> {
        if keys.is_empty() {
            attempt.tries.screen_from = None;
            return match attempt.refusal.clone().filter(|_| attempt.guilty_rows == 0) {
                Some(refusal) => Err(Trouble::ClickHouse(Error {
                    class: Class::Operator,
                    message: format!(
                        "ClickHouse refuses a batch in which no row is at fault: {}",
                        cause_kind(&refusal.message)
                    ),
                    fix: Some(
                        "Mend the table, or move the batch to the dead letters with `spool skip`.".into(),
                    ),
                    ..refusal
                })),
                None => Ok(()),
            };
        }
        let window = attempt.batch.window(keys, WINDOW_ROWS, WINDOW_BYTES.min(self.store.burial_bytes()))?;
        let (rows, mut guilty, mut at) = (window.rows(), Vec::new(), 0);
        let (mut outcome, deadline) = (Ok(()), context.clock.now() + SCREENING_STEP);
        let is_over = |guilty_rows| guilty_rows >= GUILTY_PER_STEP || context.clock.now() > deadline;
        while at < rows.len() && outcome.is_ok() && !is_over(guilty.len()) {
            // Where bad rows are dense, small dry runs find them as soon and upload less.
            let slice = &rows[at..rows.len().min(at + attempt.dry_run_rows)];
            match context.link.server().first_refused(context.table()?, slice) {
                Ok(Some((index, words))) if index < slice.len() => {
                    guilty.push((at + index, words));
                    attempt.dry_run_rows = (4 * (index + 1)).clamp(16, WINDOW_ROWS);
                    at += index + 1;
                }
                Ok(_) => {
                    attempt.dry_run_rows = (2 * attempt.dry_run_rows).min(WINDOW_ROWS);
                    at += slice.len();
                }
                Err(error) => {
                    // A thin link may be cut before a dry run of this size ever ends.
                    attempt.dry_run_rows = slice.len().div_ceil(4);
                    outcome = Err(error);
                }
            }
        }
        if !guilty.is_empty() {
            attempt.guilty_rows += guilty.len();
            (attempt.hold, attempt.failures) = (None, 0);
            self.store.bury(&window, guilty, attempt.tried(plan))?;
        }
        attempt.tries.screen_from = Some(window.keys.get(at).copied().unwrap_or(window.end()));
        Ok(outcome?)
    }

    fn renew_token(
        &mut self,
        context: &mut Context,
        plan: &mut Plan,
        attempt: &mut Attempt,
        absent: &Keys,
    ) -> Result<(), Trouble> {
        context.remark(&format!(
            "ClickHouse confirmed {} rows that it does not have: sending them under a new token",
            absent.count()
        ));
        plan.token = context.new_token();
        self.store.ledger.plan = Some(plan.clone());
        self.store.save(Durability::Synced)?;
        (attempt.tries, attempt.renewed_rows, attempt.hold) = (Tries::none(true), absent.count(), None);
        Ok(())
    }

    fn go_blind(
        &mut self,
        context: &mut Context,
        plan: &mut Plan,
        attempt: &mut Attempt,
        absent: &Keys,
    ) -> Result<(), Trouble> {
        // A crash between the insert and the look would explain it too.
        context.link.pulse(&context.clock, Duration::ZERO)?;
        if context.link.news() != News::None {
            self.heed_news(context)?;
            return self.renew_token(context, plan, attempt, absent);
        }
        self.store.ledger.is_blind = true;
        if attempt.renewed_rows > 0 || plan.purpose == Purpose::Repair {
            self.store.count_possibly_doubled(&attempt.batch, absent, absent.count())?;
        }
        self.is_wary = false;
        context.report_findings(true);
        self.finish(context, plan, attempt)
    }

    /// Gives the plan's rows a new token, the table as it is now, and a batch within today's limits.
    fn replace(&mut self, context: &mut Context, plan: &Plan, attempt: &Attempt) -> Result<(), Trouble> {
        let (server, statement, owed) =
            (context.link.server(), context.table()?.statement.clone(), attempt.owed(plan));
        let fate = match attempt.tried_at_all(plan) {
            None => Fate::default(),
            Some(sent) => look::fate(server, &statement, &attempt.batch, &owed, sent, Some(plan.token))?,
        };
        self.note_fate(&attempt.batch, &fate)?;
        self.prepared = None;
        if !fate.found.is_empty() && fate.found == owed {
            return self.finish(context, plan, attempt);
        }
        self.cut_batch(context)
    }
}
