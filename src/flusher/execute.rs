//! The executor: it does the I/O that a plan's stage asks for, and feeds the outcome to the
//! machine.

use std::time::Duration;

use super::attempt::{Attempt, Ceiling, FirstLook, Prepared, Tries};
use super::batch::{Batch, HEAVY_BYTES};
use super::context::Context;
use super::extent::{Extent, ONE_ROW};
use super::keys::Keys;
use super::ledger::Book;
use super::look::{Look, WINDOW_BYTES};
use super::machine::{Outcome, Remedy, Stage};
use super::make::{self, Made};
use super::map::Save;
use super::plan::{Plan, Purpose, TokenUse};
use super::store::Store;
use super::trouble::Trouble;
use super::{close, dead_store, screen};
use crate::clickhouse::{Block, Class, Error, Landed, Level, Statement};
use crate::clock::backoff;
use crate::event::{Condition, Event, Failure, State};
use crate::rows::Refusal;

/// The longest wait between two tries of an upload.
const LONGEST_UPLOAD_WAIT: Duration = Duration::from_secs(5);
/// After this many uploads that were cut, stalled or ran out of memory, the batch is made smaller.
/// A batch of one row becomes a dead letter.
const STRAINS: u32 = 3;
/// The same limit where a smaller batch, which needs a new token, could store rows twice.
const STRAINS_AT_A_RISK: u32 = 8;
/// How often a table whose rows we cannot see is given another chance.
const VISIBILITY_RETEST: Duration = Duration::from_mins(10);

pub struct Executor<'a> {
    pub context: &'a mut Context,
    pub store: &'a mut Store,
    pub attempt: &'a mut Attempt,
    pub batch: &'a Batch,
    /// A copy of the ledger's, which [`Self::put`] writes back.
    pub plan: Plan,
    pub prepared: &'a mut Option<Prepared>,
}

impl Executor<'_> {
    /// Goes on until the plan closes, must wait, or is about to send a second time.
    pub fn run(&mut self) -> Result<(), Trouble> {
        self.attempt.advance(Outcome::NotYet);
        let is_first_try = self.attempt.stage == Stage::Looking(Landed::Nothing)
            && self.attempt.tries.failures == 0;
        if !is_first_try {
            // What a look finds means something only for the table as it is at that moment.
            self.context.link.refresh()?;
        }
        self.follow_table()?;
        let mut has_sent = false;
        loop {
            let outcome = match self.attempt.stage {
                Stage::Looking(_) | Stage::Screening(_) if has_sent => return Ok(()),
                Stage::Resolving => self.resolve()?,
                // `decode` has changed since the plan was made, so its rows can no longer be
                // produced.
                Stage::Renewing
                    if self.plan.extent.rules.numbering() != self.context.rules.numbering() =>
                {
                    return close::abandon(self.store, &self.plan);
                }
                Stage::Renewing => self.renew()?,
                Stage::Looking(landed) => self.look(landed)?,
                Stage::Sending(landed) => {
                    has_sent = true;
                    self.send(landed)?
                }
                Stage::Screening(landed) => {
                    has_sent = true;
                    self.screen(landed)?
                }
                Stage::Confirming => self.confirm()?,
                Stage::Finishing => self.finish()?,
                Stage::Ending(landed) => self.end(landed)?,
                Stage::Closed => {
                    return close::close(self.context, self.store, &self.plan, self.batch);
                }
            };
            self.attempt.advance(outcome);
        }
    }

    fn put(&mut self, save: Save) -> Result<(), Trouble> {
        self.store.ledger.put_plan(self.plan.clone(), save);
        Ok(self.store.commit()?)
    }

    fn owed_now(&self) -> Keys {
        self.plan.owed_now(&self.batch.wanted())
    }

    fn absent(&self) -> Keys {
        self.owed_now().without(&self.attempt.tries.present)
    }

    /// Gives the token up if it can no longer go to the table that the config names.
    fn follow_table(&mut self) -> Result<(), Trouble> {
        let Some(landed) = self.attempt.stage.landed() else {
            return Ok(());
        };
        let (now, link, plan) = (
            self.context.statement()?,
            &self.context.link,
            &mut self.plan,
        );
        let url = link.server().url();
        let is_same_table = now.home == plan.statement.home || url == plan.server;
        let is_same_request = now.is_same_request(&plan.statement);
        let must_give_up = if landed == Landed::Nothing {
            // Nothing was stored under the token, so a new one is safe. The receipt must name the
            // server that really takes the rows.
            let is_same_run = !plan.stored.is_empty() || plan.server_run.as_ref() == link.run();
            let is_same_place = url == plan.server && now.home == plan.statement.home;
            !(is_same_request && is_same_run && is_same_place)
        } else if !is_same_table && link.lists(&plan.server) {
            let why = format!(
                "an insert to {} got no answer, and {url} does not share its table",
                plan.server
            );
            let explain = |error: Error| Error {
                message: format!("{why}: {}", error.message),
                ..error
            };
            self.context.link.turn_to(&plan.server).map_err(explain)?;
            return self.follow_table();
        } else {
            let is_refused_and_outdated = !is_same_request && self.attempt.tries.refusal.is_some();
            !is_same_table || is_refused_and_outdated
        };
        if must_give_up {
            self.attempt.advance(Outcome::GiveUp);
            return Ok(());
        }
        if is_same_request {
            plan.statement = now;
        }
        if url != plan.server {
            plan.move_to(url);
            self.put(Save::Twice)?;
        }
        Ok(())
    }

    fn resolve(&mut self) -> Result<Outcome, Trouble> {
        let doubted = self
            .plan
            .owed(&self.batch.wanted())
            .shared_with(&self.plan.doubted);
        if !doubted.is_empty() {
            let statement = &self.context.statement()?;
            let may_lack_identity = self.plan.may_lack_identity(self.context.link.fingerprint());
            let mut look = Look {
                link: &mut self.context.link,
                statement,
                batch: self.batch,
            };
            let mut resolution = look.resolve(&doubted, may_lack_identity)?;
            if self.plan.may_be_renumbered {
                resolution.found.add_all(&resolution.in_part);
                resolution.unsure_rows += resolution.in_part.count();
            }
            self.plan.is_unanswered |= !resolution.found.is_empty();
            self.plan.unsure_rows += resolution.unsure_rows;
            self.plan.stored.add_all(&resolution.found);
            let resent_before = self.plan.resent.shared_with(&doubted);
            self.plan.further_copies += resent_before.without(&resolution.found).count();
            // These were found, so they are not inserted now, and the check for duplicates that
            // follows an insert will not see them.
            self.report_doubles(&resent_before.shared_with(&resolution.found));
            self.plan
                .resent
                .add_all(&doubted.without(&resolution.found));
            self.report_doubles(&resolution.suspects);
        }
        (self.plan.doubted, self.plan.may_be_renumbered) = (Keys::default(), false);
        self.store.ledger.put_plan(self.plan.clone(), Save::Later);
        Ok(rows_left(&self.plan.owed(&self.batch.wanted())))
    }

    fn renew(&mut self) -> Result<Outcome, Trouble> {
        self.plan.cut = self.next_cut()?;
        let (statement, token) = (self.context.statement()?, self.context.new_token());
        self.plan.address(token, statement, &self.context.link);
        self.put(Save::Twice)?;
        self.attempt.tries = Tries::default();
        if self.plan.resends() && self.attempt.first_look == FirstLook::None {
            // Check once more before sending: whatever hid these rows may have ended by then.
            self.attempt.first_look = FirstLook::Quick;
        }
        Ok(Outcome::RowsLeft)
    }

    /// Where the rows end that fit today's limits. There is at least one.
    fn next_cut(&self) -> Result<u64, Trouble> {
        let limit = self.context.pace.limit();
        let (stored_bytes, raw_bytes) = self.batch.stored_and_raw_bytes();
        let paced_bytes =
            (limit.bytes as f64 * raw_bytes as f64 / stored_bytes.max(1) as f64) as u64;
        let most_rows = limit.rows.min(self.attempt.ceiling.rows);
        let most_bytes = paced_bytes.min(self.attempt.ceiling.payload_bytes);
        let sizes = self.payload_sizes(&self.plan.owed(&self.batch.wanted()))?;
        let mut bytes = 0;
        let too_many = sizes.iter().zip(0..).find(|((_, size), rows)| {
            bytes += size;
            *rows > 0 && (*rows >= most_rows || bytes > most_bytes)
        });
        Ok(too_many.map_or(self.plan.extent.keys.end, |((key, _), _)| *key))
    }

    fn payload_sizes(&self, keys: &Keys) -> Result<Vec<(u64, u64)>, Trouble> {
        Ok(self.batch.collect(keys, true, |key, row| {
            (key, row.record.payload.len() as u64)
        })?)
    }

    fn look(&mut self, landed: Landed) -> Result<Outcome, Trouble> {
        let (owed, statement) = (self.owed_now(), &self.plan.statement);
        let is_tried = landed != Landed::Nothing;
        let wants_look = is_tried || self.attempt.first_look != FirstLook::None;
        // The stream can remove a restore's messages while their insert runs, and the log can then
        // become readable and give them again. So the plan must outlast that insert.
        let has_lost_its_rows = owed.is_empty() && matches!(self.plan.purpose, Purpose::Restore(_));
        if has_lost_its_rows && self.attempt.tries.unanswered_at.is_some() {
            return Ok(Outcome::GiveUp);
        }
        if !statement.can_look() || !wants_look {
            return Ok(rows_left(&owed));
        }
        if self.attempt.tries.unanswered_at.is_some() && self.context.table()?.can_ask {
            self.context.link.server().ensure_ended(self.plan.token)?;
        }
        // Only this look tells which rows are there of a message that has landed in part.
        let may_top_up = self.plan.resends() && self.plan.extent.rules.numbering() != ONE_ROW;
        let needs_proof = is_tried || may_top_up || self.attempt.first_look == FirstLook::Proved;
        let mut look = Look {
            link: &mut self.context.link,
            statement,
            batch: self.batch,
        };
        let absent = if needs_proof {
            look.absent(&owed)
        } else {
            look.likely_unseen(&owed)
        };
        let Some(absent) = self.unless_columns_are_gone(absent)? else {
            return Ok(Outcome::GiveUp);
        };
        let is_altered = self
            .plan
            .fingerprint
            .is_some_and(|then| Some(then) != self.context.link.fingerprint());
        if is_tried && is_altered && !absent.keys.is_empty() {
            // An ALTER since the insert may have dropped the identity columns, so rows that seem
            // absent may be in the table.
            return Ok(Outcome::GiveUp);
        }
        let tries = &mut self.attempt.tries;
        if tries.present_items != absent.present_items {
            (tries.present_items, tries.block) = (absent.present_items, None);
        }
        tries.present = owed.without(&absent.keys);
        Ok(rows_left(&absent.keys))
    }

    /// A look goes by the plan's statement, whose table or columns may no longer exist.
    fn unless_columns_are_gone<T>(&self, looked: Result<T, Trouble>) -> Result<Option<T>, Trouble> {
        let now = &self.context.table()?.statement;
        let is_outdated = now.sql != self.plan.statement.sql || !now.can_look();
        match looked {
            Err(Trouble::ClickHouse(error)) if is_outdated && error.class == Class::Operator => {
                Ok(None)
            }
            looked => looked.map(Some),
        }
    }

    fn send(&mut self, landed: Landed) -> Result<Outcome, Trouble> {
        let keys = self.absent();
        let made = match self.attempt.tries.block.take() {
            Some((held, made)) if held == keys => made,
            _ => make::block(
                &self.batch.lacking(&self.attempt.tries.present_items),
                &keys,
                &self.plan.statement,
            )?,
        };
        let (block, refused) = match made {
            Made::Block(block, refused) => (block, refused),
            Made::TooLarge(fitting) => {
                self.context.pace.filled(fitting.rows);
                self.attempt.ceiling = Ceiling {
                    rows: fitting.messages,
                    ..Ceiling::NONE
                };
                return Ok(Outcome::Failed(Landed::Nothing, Remedy::SmallerBatch));
            }
        };
        self.dead_letter_refused(refused)?;
        let keys = self.absent();
        if keys.is_empty() {
            return Ok(Outcome::NotYet);
        }
        let began = self.context.clock.now();
        let answer = self.insert(&block);
        let may_have_landed = answer
            .as_ref()
            .err()
            .is_none_or(|error| error.landed == Landed::Unknown);
        if is_unguarded(&self.plan.statement) && may_have_landed && landed == Landed::Unknown {
            self.report_doubles(&keys.without(&self.plan.reported));
            self.put(Save::Later)?;
        }
        let Err(error) = answer else {
            let (took, wire_bytes) = (self.context.clock.since(began), block.len() as u64);
            self.context.pace.succeeded(wire_bytes, took);
            self.context.link.note_insert();
            self.context.observer.observe(Event::Inserted {
                rows: keys.count(),
                wire_bytes,
                took,
            });
            let missing = Vec::from_iter(
                block
                    .lacks
                    .iter()
                    .map(|(column, lack)| (column.as_str(), lack.rows)),
            );
            self.context.observer.observe(Event::TableRows {
                rows: block.rows as u64,
                missing: &missing,
            });
            self.context.report(&Condition::of(State::Flowing));
            self.attempt.tries.is_answered = true;
            return Ok(Outcome::AllDone);
        };
        self.delay_next_try(&error);
        let remedy = self.remedy(&keys, &error, landed.max(error.landed), &block);
        self.attempt.tries.block = Some((keys, Made::Block(block, Vec::new())));
        let outcome = Outcome::Failed(error.landed, *remedy.as_ref().unwrap_or(&Remedy::TryAgain));
        match error.class {
            Class::Row | Class::TooLarge if remedy.is_ok() => Ok(outcome),
            _ => {
                self.attempt.advance(outcome);
                remedy.and(Err(error.into()))
            }
        }
    }

    /// For rows that conversion refused on this box. It does so on every try, so no request under
    /// this token has held them.
    fn dead_letter_refused(&mut self, refused: Vec<(u64, Refusal)>) -> Result<(), Trouble> {
        let mut keys: Keys = refused.iter().map(|(key, _)| *key).collect();
        let mut causes = refused.into_iter().map(|(_, cause)| cause);
        let max_bytes = WINDOW_BYTES.min(self.context.settings.dead_limits.segment_bytes as usize);
        while !keys.is_empty() {
            let window = self.batch.window(&keys, usize::MAX, max_bytes)?;
            let bad_rows = causes
                .by_ref()
                .take(window.keys.len())
                .enumerate()
                .collect();
            dead_store::add(
                self.context,
                self.store,
                &mut self.plan,
                &window,
                bad_rows,
                false,
            )?;
            self.attempt.note_progress();
            keys = keys.within(window.end()..u64::MAX);
        }
        Ok(())
    }

    /// While a batch that is at least half full is in flight, the next such one is read and
    /// compressed.
    fn insert(&mut self, block: &Block) -> Result<(), Error> {
        let Context {
            link,
            loader,
            pace,
            rules,
            ..
        } = &mut *self.context;
        let (plan, limit, rows) = (&self.plan, pace.limit(), block.rows as u64);
        let waiting = self
            .store
            .ledger
            .map(Book::Log)
            .waiting(self.store.end().0)
            .next()
            .unwrap_or_default();
        let is_full = rows * 2
            >= limit
                .rows
                .min(limit.bytes * rows / (block.len() as u64).max(1));
        let has_more = (waiting.end - waiting.start) * 2 >= limit.rows.min(rows * 2);
        let wants_next =
            plan.purpose == Purpose::Backlog && is_full && has_more && self.prepared.is_none();
        // One message can be larger than any batch should be, and the next may be like it.
        let is_outsized = rows == 1 && block.len() as u64 > limit.bytes;
        let mut prepare_next = || {
            if !wants_next || is_outsized {
                return;
            }
            // Whatever goes wrong here goes wrong again when the batch is planned, and is dealt
            // with there.
            let batch = loader
                .load(&Extent::in_log(waiting.clone(), rules), Some(limit), &[])
                .ok();
            *self.prepared = batch
                .filter(|batch| batch.gaps.is_empty())
                .and_then(|batch| {
                    let block = make::block(&batch, &batch.wanted(), &plan.statement).ok()?;
                    Some(Prepared {
                        batch,
                        statement: plan.statement.clone(),
                        block,
                    })
                });
        };
        link.server()
            .insert(&plan.statement, plan.token, block, &mut prepare_next)
    }

    fn delay_next_try(&mut self, error: &Error) {
        let (tries, now) = (&mut self.attempt.tries, self.context.clock.now());
        let is_refusal = !matches!(
            error.class,
            Class::Transient | Class::Unsure | Class::Strained
        );
        tries.refusal = is_refusal.then(|| error.clone());
        let has_ended = error.class == Class::Strained && error.code.is_some();
        if error.landed == Landed::Unknown && !has_ended {
            tries.unanswered_at = Some(now);
        }
        tries.failures += 1;
        let stores_again = is_unguarded(&self.plan.statement) && error.landed == Landed::Unknown;
        let wait = match error.class {
            // Each try of a failing view stores the rows again, so tries become rare.
            Class::Operator if stores_again => Duration::from_secs(1 << tries.failures.min(12)),
            Class::Row | Class::TooLarge if tries.screening.found_nothing == 0 => Duration::ZERO,
            _ => backoff(
                3 * (tries.failures - 1),
                LONGEST_UPLOAD_WAIT,
                &mut self.context.random,
            ),
        };
        tries.hold = Some((now + wait, self.context.link.fingerprint()));
    }

    /// What may help after `error`. A single row that is too large becomes a dead letter here.
    fn remedy(
        &mut self,
        keys: &Keys,
        error: &Error,
        landed: Landed,
        block: &Block,
    ) -> Result<Remedy, Trouble> {
        let wire_bytes = block.len() as u64;
        match error.class {
            Class::Row => {
                self.context.observer.observe(Event::Failed(Failure::Row));
                self.attempt.tries.screening.begin();
                return Ok(Remedy::Screen);
            }
            Class::TooLarge => self.context.pace.refused(block.rows as u64, wire_bytes),
            Class::Strained => {
                self.context.pace.strained(wire_bytes);
                self.attempt.tries.strains += 1;
                let statement = &self.plan.statement;
                let can_find = statement.by_identity || statement.payload_column.is_some();
                let can_check = can_find && !statement.feeds_views;
                let is_safe_to_split = can_check || keys.count() == 1;
                let max_strains = if is_safe_to_split {
                    STRAINS
                } else {
                    STRAINS_AT_A_RISK
                };
                if self.attempt.tries.strains < max_strains {
                    return Ok(Remedy::TryAgain);
                }
                self.attempt.may_be_passed = true;
            }
            Class::Transient | Class::Unsure | Class::Operator => return Ok(Remedy::TryAgain),
        }
        let raw_bytes: u64 = self.payload_sizes(keys)?.iter().map(|(_, size)| size).sum();
        let is_to_blame = error.class == Class::TooLarge || raw_bytes >= HEAVY_BYTES as u64;
        if keys.count() > 1 && (is_to_blame || self.context.pace.would_shrink(wire_bytes)) {
            self.attempt.ceiling = Ceiling {
                rows: keys.count() / 2,
                payload_bytes: raw_bytes / 2,
            };
            return Ok(Remedy::SmallerBatch);
        }
        if keys.count() == 1 && is_to_blame {
            let window = self.batch.window(keys, 1, 0)?;
            let bad_rows = vec![(0, error.message.clone())];
            dead_store::add(
                self.context,
                self.store,
                &mut self.plan,
                &window,
                bad_rows,
                landed == Landed::Unknown,
            )?;
            self.attempt.tries.hold = None;
            self.attempt.ceiling = Ceiling::NONE;
        }
        Ok(Remedy::TryAgain)
    }

    fn screen(&mut self, landed: Landed) -> Result<Outcome, Trouble> {
        self.attempt.may_be_passed = true;
        let keys = self.absent();
        let Attempt { tries, .. } = &mut *self.attempt;
        let step = screen::step(
            self.context,
            &mut tries.screening,
            &self.batch.lacking(&tries.present_items),
            &keys,
        )?;
        if !step.bad_rows.is_empty() {
            (tries.hold, tries.failures) = (None, 0);
            self.attempt.note_progress();
            dead_store::add(
                self.context,
                self.store,
                &mut self.plan,
                &step.window,
                step.bad_rows,
                landed == Landed::Unknown,
            )?;
        }
        let tries = &mut self.attempt.tries;
        match (step.is_done?, tries.refusal.clone()) {
            (false, _) => Ok(Outcome::NotYet),
            (true, Some(refusal)) if tries.screening.found_nothing > 0 => {
                self.attempt.may_be_passed = false;
                self.attempt.advance(Outcome::AllDone);
                Err(screen::batch_refusal(refusal).into())
            }
            (true, _) => Ok(Outcome::AllDone),
        }
    }

    fn confirm(&mut self) -> Result<Outcome, Trouble> {
        if !self.plan.statement.can_look() || self.store.ledger.hides_rows {
            // The rows cannot be looked up. The receipt names the server process from before the
            // first try, so the audit will notice if it has crashed since.
            return Ok(Outcome::AllDone);
        }
        let missing = self.missing(&self.owed_now());
        let Some(missing) = self.unless_columns_are_gone(missing)? else {
            return Ok(Outcome::GiveUp);
        };
        self.attempt.tries.present = self.owed_now().without(&missing);
        if !missing.is_empty() {
            let rows = missing.count();
            self.context.remark(&format!(
                "ClickHouse accepted {rows} rows that it does not have: sending them under a new token"
            ));
        }
        Ok(rows_left(&missing))
    }

    /// Those of `keys` that are absent, though the table's TTL would keep them.
    fn missing(&mut self, keys: &Keys) -> Result<Keys, Trouble> {
        let (link, statement) = (&mut self.context.link, &self.plan.statement);
        let absent = Look {
            link,
            statement,
            batch: self.batch,
        }
        .absent(keys)?;
        absent.despite_ttl(
            self.context.link.server(),
            self.context.table()?,
            self.batch,
        )
    }

    fn finish(&mut self) -> Result<Outcome, Trouble> {
        let keys = self.owed_now();
        let resent = keys.shared_with(&self.plan.resent);
        if !resent.is_empty() {
            self.check_resent(&resent)?;
        }
        let is_test_due = self
            .context
            .next_visibility_test
            .is_some_and(|due| due <= self.context.clock.now());
        if is_test_due && self.attempt.tries.is_answered && self.plan.statement.can_look() {
            self.test_visibility(&keys)?;
        }
        // Rows that were resent under this token and have since become dead letters, or been
        // released, may be stored twice too.
        self.report_doubles(&self.plan.resent.within(0..self.plan.cut).without(&keys));
        self.plan.resent = self.plan.resent.without(&keys);
        self.plan.is_unanswered |= !keys.is_empty() && !self.attempt.tries.is_answered;
        self.plan.stored.add_all(&keys);
        (self.plan.token_use, self.plan.is_stuck) = (TokenUse::None, false);
        self.attempt.may_be_passed = false;
        self.attempt.note_progress();
        self.store.ledger.put_plan(self.plan.clone(), Save::Later);
        Ok(Outcome::AllDone)
    }

    fn check_resent(&mut self, resent: &Keys) -> Result<(), Trouble> {
        let statement = &self.context.statement()?;
        let doubtful = match (Look {
            link: &mut self.context.link,
            statement,
            batch: self.batch,
        })
        .not_once(resent)
        {
            // Report them all as possible duplicates. Waiting for an answer would hold up rows that
            // are already stored, only to make a warning more exact.
            Err(Trouble::ClickHouse(error))
                if !matches!(error.class, Class::Transient | Class::Strained) =>
            {
                resent.clone()
            }
            doubtful => doubtful?,
        };
        if !doubtful.is_empty() {
            self.report_doubles(&doubtful);
            self.context.next_visibility_test = Some(self.context.clock.now());
        }
        Ok(())
    }

    /// `keys` have just been stored. If they cannot be seen, something hides rows from us.
    fn test_visibility(&mut self, keys: &Keys) -> Result<(), Trouble> {
        let run = self.context.link.run().cloned();
        let is_hidden = self.missing(keys).and_then(|missing| {
            if missing.is_empty() {
                return Ok(Some(false));
            }
            // A crash between the insert and the look would explain it too.
            self.context.link.refresh()?;
            Ok(self
                .context
                .link
                .is_still_running(run.as_ref())?
                .then_some(true))
        });
        match is_hidden {
            // Someone may just have emptied the table. If so, the next batch will be seen.
            Ok(Some(true))
                if !self.store.ledger.hides_rows && !self.context.has_failed_visibility_test =>
            {
                self.context.has_failed_visibility_test = true;
            }
            Ok(Some(is_hidden)) => {
                self.context.has_failed_visibility_test = false;
                self.context.next_visibility_test =
                    is_hidden.then(|| self.context.clock.now() + VISIBILITY_RETEST);
                if std::mem::replace(&mut self.store.ledger.hides_rows, is_hidden) != is_hidden {
                    self.store.ledger.must_save(Save::Cached);
                }
            }
            // A later batch will do as well.
            Ok(None) | Err(Trouble::ClickHouse(_)) => {
                self.context.next_visibility_test =
                    Some(self.context.clock.now() + LONGEST_UPLOAD_WAIT);
            }
            Err(trouble) => return Err(trouble),
        }
        Ok(())
    }

    /// The one way in which a token is given up, whatever the reason.
    fn end(&mut self, landed: Landed) -> Result<Outcome, Trouble> {
        if let Some(since) = self.attempt.tries.unanswered_at {
            close::ensure_ended(self.context, &self.plan, since)?;
        }
        if landed != Landed::Nothing {
            self.plan.doubt_batch();
        }
        self.plan.token_use = TokenUse::None;
        self.store.ledger.put_plan(self.plan.clone(), Save::Later);
        self.attempt.tries = Tries::default();
        Ok(Outcome::AllDone)
    }

    fn report_doubles(&mut self, keys: &Keys) {
        close::report_doubles(self.store, &mut self.plan, keys);
    }
}

fn rows_left(keys: &Keys) -> Outcome {
    if keys.is_empty() {
        Outcome::AllDone
    } else {
        Outcome::RowsLeft
    }
}

/// Whether neither a token nor a look can keep a second try from storing the rows again.
fn is_unguarded(statement: &Statement) -> bool {
    statement.level == Level::AtLeastOnce && !statement.can_look()
}
