//! Which rows become the next plan.

use std::ops::Range;
use std::time::{Duration, Instant};

use spool_wal::Offset;

use super::attempt::{Attempt, FirstLook, Prepared};
use super::batch::Batch;
use super::context::Context;
use super::dead::{DeadLetterNote, Sent};
use super::extent::{Extent, Origin};
use super::keys::Keys;
use super::ledger::Book;
use super::live::LiveFirst;
use super::look::Look;
use super::machine::Stage;
use super::map::{Change, Save};
use super::plan::{Plan, Purpose, TokenUse};
use super::store::Store;
use super::trouble::Trouble;
use super::{close, holes, room};
use crate::clickhouse::{Statement, Tally};
use crate::config::CatchUp;
use crate::handoff::MAX_FRAME_ROWS;
use crate::source::Provenance;

/// The next rows of the log.
pub struct Backlog {
    /// A checkpoint may have been put back from a backup, so the rows that it found waiting are
    /// looked for.
    look_until: Offset,
    /// Whether one look at all of them has been tried, which as a rule spares a look for each
    /// batch.
    has_looked_at_all: bool,
    /// When the tail of a burst was last sent early, and where that burst ended.
    last_early_send: Option<(Instant, Offset)>,
    live_first: LiveFirst,
    /// Always of the oldest rows.
    pub prepared: Option<Prepared>,
}

impl Backlog {
    pub fn new(end: Offset) -> Self {
        Self {
            look_until: end,
            has_looked_at_all: false,
            last_early_send: None,
            live_first: LiveFirst::new(),
            prepared: None,
        }
    }

    /// For rows that may well be in the table, so each batch has its own look.
    pub fn look_until(&mut self, end: Offset) {
        (self.look_until, self.has_looked_at_all) = (end, true);
    }

    /// For rows that are most likely not in the table, so one look may do for all.
    pub fn look_once_until(&mut self, end: Offset) {
        (self.look_until, self.has_looked_at_all) = (end, false);
    }

    /// A full batch goes at once, and any other one batch interval after its first row arrived.
    /// `None` if no row waits.
    pub fn wait(&self, context: &Context, store: &Store) -> Option<Duration> {
        let waiting = room::first_waiting(store, store.end())?;
        let (start, interval) = (Offset(waiting.start), context.settings.batch_interval);
        let arrival = context
            .handoff
            .arrival(start)
            .filter(|_| waiting.end == store.end().0);
        let wait = arrival.map_or(Duration::ZERO, |arrived| {
            context.clock.until(arrived + interval)
        });
        let is_full = waiting.end - waiting.start >= context.pace.limit().rows;
        // The tail of a burst does not wait, but bursts cannot make more than one small insert an
        // interval.
        let burst_end = context.handoff.burst_end();
        let may_send_early =
            |(at, end): (Instant, Offset)| end == burst_end || context.clock.since(at) >= interval;
        let is_early = start < burst_end && self.last_early_send.is_none_or(may_send_early);
        Some(if is_full || is_early || room::is_short(store) {
            Duration::ZERO
        } else {
            wait
        })
    }

    /// Returns `None` if it has found a hole instead.
    pub fn plan(
        &mut self,
        context: &mut Context,
        store: &mut Store,
    ) -> Result<Option<Attempt>, Trouble> {
        let Some(waiting) = room::first_waiting(store, store.end()) else {
            return Ok(None);
        };
        context.planned_until = context.planned_until.max(store.end());
        if waiting.start < context.handoff.burst_end().0 {
            self.last_early_send = Some((context.clock.now(), context.handoff.burst_end()));
        }
        if let Some(batch) = self.load_out_of_turn(context, store, &waiting)? {
            return self.plan_batch(context, store, batch).map(Some);
        }
        let extent = Extent::in_log(
            first_alike(store, Book::Log, waiting.clone()),
            &context.rules,
        );
        let now = &context.table()?.statement;
        let prepared = self.prepared.take().filter(
            |Prepared {
                 batch, statement, ..
             }| {
                batch.range.start == extent.keys.start
                    && batch.range.end <= extent.keys.end
                    && statement.is_same_request(now)
            },
        );
        let (batch, block) = match prepared {
            Some(prepared) => (prepared.batch, Some(prepared.block)),
            None => (
                store.load(context, &extent, Some(context.pace.limit()))?,
                None,
            ),
        };
        if let Some(gap) = batch.gaps.first() {
            holes::open(context, store, &gap.as_far_as(waiting.end), waiting.end);
            return Ok(None);
        }
        let is_long = batch.range.end + batch.loaded.count() < self.look_until.0;
        if is_long && !self.has_looked_at_all {
            self.has_looked_at_all = true;
            // If that look fails, each batch has its own.
            let statement = context.statement()?;
            if is_all_unsent(context, store, &statement, &batch).unwrap_or(false) {
                self.look_until = Offset(0);
            }
        }
        let block = block.map(|block| (batch.wanted(), block));
        let mut attempt = self.plan_batch(context, store, batch)?;
        attempt.tries.block = block;
        Ok(Some(attempt))
    }

    /// The rows that are to go before the `oldest`, if there are any and that is safe.
    fn load_out_of_turn(
        &mut self,
        context: &mut Context,
        store: &Store,
        oldest: &Range<u64>,
    ) -> Result<Option<Batch>, Trouble> {
        // `drain` prints the end of an unbroken run.
        if context.settings.catch_up == CatchUp::OldestFirst || context.settings.is_draining {
            return Ok(None);
        }
        let Some(rows) = self
            .live_first
            .next_rows(context, store)
            .filter(|rows| rows != oldest)
        else {
            return Ok(None);
        };
        let extent = Extent::in_log(first_alike(store, Book::Log, rows), &context.rules);
        let batch = store.load(context, &extent, Some(context.pace.limit()))?;
        // Of two copies of a message only the later is looked for, so the earlier must go first.
        let turn = store.turn();
        let may_have_duplicates = store.may_hold_repeats()
            && turn.offset.0 > oldest.start
            && batch.sequences(true)?.start <= turn.highest;
        // Damaged rows are identified from the rows before them, so they cannot be sent out of
        // order.
        Ok((batch.gaps.is_empty() && !may_have_duplicates).then_some(batch))
    }

    fn plan_batch(
        &mut self,
        context: &mut Context,
        store: &mut Store,
        batch: Batch,
    ) -> Result<Attempt, Trouble> {
        self.live_first.note_size(&batch);
        let extent = Extent::in_log(batch.range.clone(), &context.rules);
        let mut plan = draft(context, Purpose::Backlog, extent, &batch)?;
        // Where the stream has gone back, rows may have been fetched from it already. And intake
        // takes a message again if it remembered it only in frames that damage has destroyed.
        let highest = batch
            .parts
            .iter()
            .map(|part| part.turn.highest)
            .max()
            .unwrap_or_default();
        let goes_back = plan.sequences.start <= highest;
        let doubted_until = store.ledger.map(Book::Log).doubted_until();
        let is_doubted = batch.range.start < doubted_until;
        // Doubt ends where the log did, but a copy of the log can have had one more frame, not yet
        // synced.
        let follows_doubt = doubted_until > 0
            && batch.range.start < doubted_until.saturating_add(MAX_FRAME_ROWS as u64);
        let may_be_repeats = goes_back
            && (store.may_hold_repeats() || store.ledger.may_have_restored(&plan.sequences));
        if is_doubted || may_be_repeats {
            plan.set_aside = dead_letters_among(store, &batch)?;
            plan.set_aside.add_all(&batch.repeats(&batch.wanted())?);
            (plan.doubted, plan.may_be_renumbered) = (batch.wanted(), true);
        }
        let first_look = if context.settings.is_draining || goes_back || !plan.doubted.is_empty() {
            FirstLook::Proved
        } else if batch.range.start < self.look_until.0 || follows_doubt {
            FirstLook::Quick
        } else {
            FirstLook::None
        };
        if room::first_waiting(store, Offset(batch.range.start)).is_some() {
            // If one checkpoint slot is damaged, the next start assumes a forgotten plan only for
            // the oldest waiting rows. These are not the oldest, so both slots need the plan.
            store.ledger.must_save(Save::Twice);
        }
        for (keys, stretch) in batch.stretches(&plan.extent.rules, plan.by_identity)? {
            store
                .ledger
                .change(Book::Log, keys, Change::Plan(Some(stretch)));
        }
        Ok(Attempt {
            first_look,
            ..open(store, plan, batch)?
        })
    }
}

/// Whether the table shows no row of `batch`, and none between it and the log's end.
fn is_all_unsent(
    context: &mut Context,
    store: &Store,
    statement: &Statement,
    batch: &Batch,
) -> Result<bool, Trouble> {
    let (wanted, tail) = (batch.wanted(), store.tail());
    let Provenance { source, turn, .. } = Provenance::decode(&tail.source);
    // Across a turn, the first and the last row do not bound the others.
    if !statement.can_look() || wanted.is_empty() || turn.offset.0 > batch.range.start {
        return Ok(false);
    }
    let bounds = batch.tally(&wanted)?.and(Tally::from_iter([tail.last]));
    let seen = context
        .link
        .server()
        .tally(statement, &[(&source.stream, bounds)])?;
    let look = Look {
        link: &mut context.link,
        statement,
        batch,
    };
    Ok(seen.iter().all(|tally| tally.rows == 0) && look.likely_unseen(&wanted)?.keys == wanted)
}

/// The beginning of `waiting`, as far as its rows are all doubted or all not.
fn first_alike(store: &Store, book: Book, waiting: Range<u64>) -> Range<u64> {
    let doubted_until = store.ledger.map(book).doubted_until();
    if waiting.start < doubted_until {
        waiting.start..waiting.end.min(doubted_until)
    } else {
        waiting
    }
}

/// Those rows of `batch` that an earlier plan has moved to the dead letters.
fn dead_letters_among(store: &mut Store, batch: &Batch) -> Result<Keys, Trouble> {
    let left_out = store.left_out(batch, &batch.wanted())?;
    if left_out.has_unread_letters {
        // A row that is sent now may have a letter that reads again later.
        store
            .ledger
            .doubt_until(Book::Letters, store.ledger.letters_tail.end.0);
    }
    Ok(left_out.surely)
}

/// Plans the next rows of a hole, from the stream.
pub fn plan_restore(context: &mut Context, store: &mut Store) -> Result<Option<Attempt>, Trouble> {
    let is_restoring = store
        .ledger
        .plans()
        .iter()
        .any(|plan| matches!(plan.purpose, Purpose::Restore(_)));
    let mut holes = store.ledger.map(Book::Log).holes();
    let next = holes.find_map(|(run, hole)| {
        Some((Offset(run.keys.start), hole.rest.clone()?, hole.is_doubted))
    });
    drop(holes);
    let Some((start, extent, is_doubted)) =
        next.filter(|_| !is_restoring && context.may_try_stream())
    else {
        return Ok(None);
    };
    let extent = extent.numbered_by(&context.rules);
    let loaded = store.load(context, &extent, Some(context.pace.limit()));
    let Some(batch) = context.unless_stream_is_away(loaded)? else {
        return Ok(None);
    };
    let mut plan = draft(context, Purpose::Restore(start), extent, &batch)?;
    // These are dead letters already. They count as restored, but are not sent.
    plan.stored = dead_letters_among(store, &batch)?;
    // Intake may have taken them again, if the stream has gone back since.
    // Or they may themselves be messages that it took again.
    let may_be_repeats = store.may_hold_repeats() && plan.sequences.start <= store.turn().highest;
    if is_doubted || may_be_repeats || store.turn().offset > start {
        (plan.doubted, plan.may_be_renumbered) = (batch.wanted(), true);
    }
    open(store, plan, batch).map(Some)
}

/// Plans the next dead letters that are to be sent again.
pub fn plan_retry(context: &mut Context, store: &mut Store) -> Result<Option<Attempt>, Trouble> {
    let ledger = &store.ledger;
    let waiting = ledger
        .map(Book::Letters)
        .waiting(ledger.retry_until.min(ledger.letters_tail.end).0)
        .next();
    // A skipped batch may still be running, and is a plan until it has ended.
    let must_wait = ledger.is_retrying()
        || ledger
            .plans()
            .iter()
            .any(|plan| plan.token_use == TokenUse::Spent);
    let Some(waiting) = waiting.filter(|_| !must_wait) else {
        return Ok(None);
    };
    if store.gone.is_evicted(Offset(waiting.start)) && !context.may_try_stream() {
        return Ok(None);
    }
    let extent =
        Extent::in_dead_letters(first_alike(store, Book::Letters, waiting), &context.rules);
    let mut limit = context.pace.limit();
    limit.bytes = limit.bytes.min(store.dead.limits().segment_bytes / 2);
    let loaded = store.load(context, &extent, Some(limit));
    let Some(batch) = context.unless_stream_is_away(loaded)? else {
        return Ok(None);
    };
    if !batch.gaps.is_empty() {
        holes::open_among_letters(context, store, batch.range)?;
        return Ok(None);
    }
    let mut plan = draft(context, Purpose::Retry, extent, &batch)?;
    plan.stored = batch.repeats(&batch.loaded)?;
    let is_doubted = batch.range.start < store.ledger.map(Book::Letters).doubted_until();
    for part in &batch.parts {
        let tried = DeadLetterNote::of(&part.frame).and_then(|note| note.tried);
        if is_doubted || tried.is_some() {
            plan.doubted.add_all(&batch.loaded.within(part.keys()));
            plan.fingerprint = None;
            plan.may_be_renumbered |=
                is_doubted || tried.map(Sent::numbering) != Some(context.rules.numbering());
        }
    }
    store
        .ledger
        .change(Book::Letters, batch.range.clone(), Change::Plan(None));
    open(store, plan, batch).map(Some)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FoundBy {
    /// With the table's fingerprint from when the rows were sent.
    Audit {
        fingerprint: Option<u64>,
    },
    Verify,
}

/// Plans to send the rows `missing` of `batch` again. Its attempt is made from the ledger.
pub fn plan_repair(
    context: &mut Context,
    store: &mut Store,
    extent: Extent,
    batch: &Batch,
    missing: &Keys,
    found_by: FoundBy,
) -> Result<(), Trouble> {
    let is_renumbered = extent.rules.numbering() != context.rules.numbering();
    let extent = extent.numbered_by(&context.rules);
    let mut plan = draft(context, Purpose::Repair, extent, batch)?;
    plan.set_aside = Keys::of(plan.extent.keys.clone()).without(missing);
    // Payloads say nothing of the views' targets, so there the doubles must be reported in advance.
    let goes_by_payloads = plan.statement.payload_column.is_some() && !plan.statement.feeds_views;
    match found_by {
        _ if is_renumbered => (plan.doubted, plan.may_be_renumbered) = (missing.clone(), true),
        FoundBy::Audit { fingerprint } => {
            (plan.doubted, plan.fingerprint) = (missing.clone(), fingerprint)
        }
        // It has counted payloads already, and knows better than a look at these rows alone.
        FoundBy::Verify if goes_by_payloads => {
            plan.resent = missing.shared_with(&batch.wanted());
        }
        FoundBy::Verify => (plan.doubted, plan.fingerprint) = (missing.clone(), None),
    }
    plan.token_use = TokenUse::None;
    if !plan.can_go_on_with(batch) {
        // It could not say which messages it holds, even if they could be read later.
        return close::abandon(store, &plan);
    }
    store.ledger.put_plan(plan, Save::Twice);
    Ok(store.commit()?)
}

/// A plan for `batch`, the beginning of `extent`, under a token of its own.
fn draft(
    context: &mut Context,
    purpose: Purpose,
    extent: Extent,
    batch: &Batch,
) -> Result<Plan, Trouble> {
    let (statement, token, link) = (context.statement()?, context.new_token(), &context.link);
    Ok(Plan {
        id: token,
        purpose,
        sequences: batch.sequences(extent.origin != Origin::DeadLetters)?,
        extent: Extent {
            keys: batch.range.clone(),
            ..extent
        },
        set_aside: Keys::default(),
        stored: Keys::default(),
        doubted: Keys::default(),
        may_be_renumbered: false,
        resent: Keys::default(),
        reported: Keys::default(),
        further_copies: 0,
        unsure_rows: 0,
        token,
        token_use: TokenUse::Open,
        cut: batch.range.end,
        server: link.server().url().to_owned(),
        fingerprint: link.fingerprint(),
        home: statement.home.clone(),
        server_run: link.run().cloned(),
        steady_fingerprint: link.fingerprint(),
        by_identity: statement.by_identity,
        is_unanswered: false,
        is_stuck: false,
        statement,
    })
}

/// Makes `plan` durable.
fn open(store: &mut Store, mut plan: Plan, batch: Batch) -> Result<Attempt, Trouble> {
    assert_eq!(
        plan.extent.keys, batch.range,
        "a new plan covers exactly its batch"
    );
    if !plan.doubted.is_empty() {
        plan.token_use = TokenUse::None;
    }
    let attempt = Attempt::new(plan.id, Stage::of_new(plan.token_use), Some(batch));
    // If one checkpoint slot is damaged, the next start assumes a forgotten plan only for backlog.
    // Any other plan must be in both slots.
    let save = if plan.purpose == Purpose::Backlog {
        Save::Synced
    } else {
        Save::Twice
    };
    store.ledger.put_plan(plan, save);
    store.commit()?;
    Ok(attempt)
}
