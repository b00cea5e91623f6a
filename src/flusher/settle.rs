//! A 200 is not yet safe. Rows settle once ClickHouse has run on for a while after taking them; if it
//! restarts first, they are looked for again.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use spool_wal::{Durability, Offset};

use super::deliver::Attempt;
use super::keys::Keys;
use super::ledger::{Ledger, Mark, SeenTable, Sent, Stretch};
use super::link::News;
use super::load::Limit;
use super::look::{self, Fate};
use super::plan::{Plan, Purpose};
use super::survey::Survey;
use super::{Context, Trouble, Work};
use crate::clickhouse::Landed;

const BUSY_PULSE: Duration = Duration::from_secs(2);
const IDLE_PULSE: Duration = Duration::from_secs(10);
const BUSY_DESCRIBE: Duration = Duration::from_secs(10);
const IDLE_DESCRIBE: Duration = Duration::from_secs(30);
/// How often a table whose rows we cannot see is given another chance.
const SIGHT_RETEST: Duration = Duration::from_mins(10);
const RECHECK_ROWS: u64 = 50_000;

pub struct Settling {
    /// How far the two logs were delivered, and by when. Oldest first.
    waits: VecDeque<Wait>,
    /// The unsettled rows must be looked for, from the beginning.
    is_in_doubt: bool,
    survey: Survey,
    /// A survey has passed over a hole, some of whose rows had been restored.
    has_passed_restored: bool,
    has_met_server: bool,
    last_sight_test: Instant,
}

struct Wait {
    opened: Instant,
    last_delivery: Instant,
    log: Mark,
    dead: Offset,
}

impl Settling {
    /// After a start, every unsettled row is in doubt.
    pub fn new(now: Instant) -> Self {
        Self {
            waits: VecDeque::new(),
            is_in_doubt: true,
            survey: Survey::default(),
            has_passed_restored: false,
            has_met_server: false,
            last_sight_test: now,
        }
    }

    pub fn doubt(&mut self) {
        self.is_in_doubt = true;
        self.restart_wait();
    }

    pub fn hole_closed(&mut self) {
        self.is_in_doubt |= std::mem::take(&mut self.has_passed_restored);
    }

    pub fn restart_wait(&mut self) {
        self.waits.clear();
    }

    pub fn is_sure(&self) -> bool {
        !self.is_in_doubt && self.survey.is_done()
    }

    /// Begins the wait for all that is delivered now.
    pub fn delivered(&mut self, context: &Context, ledger: &mut Ledger) {
        let (now, retain) = (context.clock.now(), context.settings.retain);
        let (log, dead) = (ledger.delivered_mark(), ledger.dead.delivered);
        if retain.is_zero() {
            (ledger.settled, ledger.dead.settled) = (log, dead);
            return;
        }
        // Deliveries that are close in time wait together, which bounds the list.
        let opened =
            self.waits.pop_back_if(|last| now < last.opened + retain / 32).map_or(now, |last| last.opened);
        self.waits.push_back(Wait { opened, last_delivery: now, log, dead });
    }
}

fn has_unsettled(ledger: &Ledger) -> bool {
    ledger.settled.offset < ledger.delivered || ledger.dead.settled < ledger.dead.delivered
}

impl Work {
    /// Makes sure of the server and the table, and draws the conclusions.
    pub(super) fn watch_server(&mut self, context: &mut Context) -> Result<(), Trouble> {
        let ledger = &self.store.ledger;
        let is_busy = ledger.plan.is_some() || ledger.delivered < self.store.end();
        context
            .link
            .pulse(&context.clock, if is_busy || has_unsettled(ledger) { BUSY_PULSE } else { IDLE_PULSE })?;
        if context.link.news() == News::Restarted {
            context.link.forget_table();
        }
        if context.link.describe(&context.clock, if is_busy { BUSY_DESCRIBE } else { IDLE_DESCRIBE })? {
            context.report_findings(ledger.is_blind);
        }
        if ledger.is_blind && context.clock.since(self.settling.last_sight_test) > SIGHT_RETEST {
            (self.is_wary, self.settling.last_sight_test) = (true, context.clock.now());
        }
        if ledger.plan.is_none() {
            self.adopt_table(context)?;
        }
        if self
            .store
            .ledger
            .table
            .as_ref()
            .is_some_and(|seen| context.link.table().is_some_and(|now| seen.home == now.statement.home))
        {
            self.heed_news(context)?;
            self.settle(context)?;
        }
        Ok(())
    }

    /// From now on rows go to the table that was last read.
    pub(super) fn adopt_table(&mut self, context: &Context) -> Result<(), Trouble> {
        let statement = &context.table()?.statement;
        let now = SeenTable {
            name: format!("{}.{}", statement.database, statement.table),
            home: statement.home.clone(),
            level: statement.level,
            by_identity: statement.by_identity,
        };
        let ledger = &mut self.store.ledger;
        if ledger.table.as_ref() == Some(&now) {
            return Ok(());
        }
        if let Some(before) = ledger.table.replace(now) {
            if before.home != statement.home {
                // Looking for them here would copy them here.
                ledger.unconfirm(ledger.settled.offset..ledger.delivered);
                (ledger.settled, ledger.server_start) = (ledger.delivered_mark(), None);
                self.settling.doubt();
                self.is_wary = true;
                context.remark(&format!(
                    "rows now go to another table than before, on {}",
                    context.link.server().url()
                ));
            }
            if before.home != statement.home || before.by_identity != statement.by_identity {
                ledger.dead.settled = ledger.dead.delivered;
                self.is_wary = true;
            }
        }
        Ok(self.store.save(Durability::Cached)?)
    }

    pub(super) fn heed_news(&mut self, context: &mut Context) -> Result<(), Trouble> {
        let mut news = context.link.take_news();
        let start = context.link.last_pulse().map(|(pulse, _)| (pulse.host.clone(), pulse.started_at));
        let before = self.store.ledger.server_start.clone();
        let is_first = !std::mem::replace(&mut self.settling.has_met_server, true);
        let differs = |(before, now): (&(String, i64), &(String, i64))| {
            before.0 != now.0 || before.1.abs_diff(now.1) > 1
        };
        if is_first && before.as_ref().zip(start.as_ref()).is_some_and(differs) {
            news = News::Restarted;
        }
        if news != News::None {
            self.settling.doubt();
            if let Some(Attempt { tries, .. }) = &mut self.attempt {
                // What a look has seen may be gone, and rows that the next one misses may be lost, not hidden.
                tries.owes_look = true;
                if tries.is_confirmed {
                    tries.landed = Landed::Unknown;
                }
            }
        }
        if news == News::Restarted {
            self.unconfirm_beyond_looking(context)?;
        }
        if news == News::Restarted || before.is_none() {
            self.store.ledger.server_start = start;
            // A power cut must not make us forget that a batch in doubt went to this server too.
            let has_plan = self.store.ledger.plan.is_some();
            self.store.save(if has_plan { Durability::Synced } else { Durability::Cached })?;
        }
        Ok(())
    }

    /// After a restart of the server, counts the unsettled rows that no look can find as unconfirmed.
    fn unconfirm_beyond_looking(&mut self, context: &Context) -> Result<(), Trouble> {
        let can_look = self.can_recheck(context)?;
        let (ledger, attempt) = (&mut self.store.ledger, self.attempt.as_ref());
        let settled = ledger.settled.offset;
        let is_beyond_looking = |stretch: &&Stretch| {
            stretch.sent == Sent::WithoutIdentity || !can_look && stretch.sent != Sent::Never
        };
        let mut ranges: Vec<_> = ledger
            .trail
            .iter()
            .filter(is_beyond_looking)
            .map(|stretch| stretch.offsets.start.max(settled)..stretch.offsets.end)
            .collect();
        // It may have kept the token of a batch in doubt and lost the rows.
        let is_tried = |plan: &&Plan| attempt.is_none_or(|attempt| attempt.tried_at_all(plan).is_some());
        let doubted = ledger.plan.as_ref().filter(|plan| !plan.statement.can_look()).filter(is_tried);
        let is_retry = |plan: &Plan| plan.purpose == Purpose::Retry;
        if doubted.is_some_and(is_retry) || !can_look && ledger.dead.settled < ledger.dead.delivered {
            // A dead letter does not say where in the log it lay.
            ranges = Vec::from_iter(ledger.trail.iter().map(|stretch| stretch.offsets.clone()));
        }
        let backlog = doubted.filter(|plan| plan.purpose == Purpose::Backlog);
        ranges.extend(backlog.map(|plan| Offset(plan.extent.keys.start)..Offset(plan.cut)));
        let rows: u64 = ranges.iter().map(|range| range.end - range.start).sum();
        ranges.into_iter().for_each(|range| ledger.unconfirm(range));
        if rows > 0 {
            context.remark(&format!(
                "ClickHouse has restarted, and {rows} recent rows are unconfirmed: `spool verify` will tell"
            ));
        }
        Ok(())
    }

    fn can_recheck(&self, context: &Context) -> Result<bool, Trouble> {
        Ok(context.table()?.statement.can_look() && !self.store.ledger.is_blind)
    }

    fn settle(&mut self, context: &Context) -> Result<(), Trouble> {
        let (settling, ledger) = (&mut self.settling, &mut self.store.ledger);
        if settling
            .waits
            .back()
            .is_none_or(|last| (last.log.offset, last.dead) != (ledger.delivered, ledger.dead.delivered))
            && has_unsettled(ledger)
        {
            settling.delivered(context, ledger);
        }
        let Some((_, alive_at)) = context.link.last_pulse().filter(|_| settling.is_sure()) else {
            return Ok(());
        };
        // Restored and repaired rows begin their wait when they are sent, and hold the mark back until then.
        let is_held_back = ledger.is_repairing();
        // Unread rows may wait for good, so they move the mark back instead.
        let first_hole =
            ledger.holes.iter().filter(|hole| !hole.is_unread()).map(|hole| hole.offsets.start).min();
        let is_over = |wait: &mut Wait| {
            !is_held_back
                && wait.last_delivery + context.settings.retain <= alive_at
                && first_hole.is_none_or(|hole| wait.log.offset <= hole)
        };
        let mut has_moved = false;
        while let Some(wait) = settling.waits.pop_front_if(is_over) {
            if wait.log.offset > ledger.settled.offset {
                ledger.settled = wait.log;
            }
            ledger.dead.settled = ledger.dead.settled.max(wait.dead);
            has_moved = true;
        }
        // While rows flow, the next plan carries the mark to the disk.
        if has_moved && settling.waits.is_empty() {
            self.store.save(Durability::Cached)?;
        }
        Ok(())
    }

    /// Looks for the next unsettled rows, and plans a repair if any are missing. Returns whether it did anything.
    pub(super) fn recheck(&mut self, context: &mut Context) -> Result<bool, Trouble> {
        let (can_look, ledger) = (self.can_recheck(context)?, &self.store.ledger);
        if std::mem::take(&mut self.settling.is_in_doubt) || !can_look {
            self.settling.survey =
                Survey::new(ledger, ledger.settled, |stretch| can_look && stretch.sent == Sent::WithIdentity);
            if can_look {
                self.settling.survey.add_retried(ledger.dead.settled..ledger.dead.delivered);
            }
        }
        while self.settling.survey.needs_stream() && !context.loader.has_stream() {
            self.settling.survey.skip_stream();
        }
        if self.settling.survey.needs_stream() && !self.may_try_stream(context) {
            return Ok(false);
        }
        let limit = Limit { rows: RECHECK_ROWS, bytes: context.settings.batch.bytes };
        let loaded = self.settling.survey.load(&mut context.loader, limit);
        let Some(chunk) = self.unless_stream_is_away(context, loaded)?.flatten() else { return Ok(false) };

        let (server, table, batch) = (context.link.server(), context.table()?, &chunk.batch);
        let mut missing =
            batch.wanted().without(&look::present(server, &table.statement, batch, &batch.wanted(), None)?);
        if !missing.is_empty() {
            missing = missing.without(&batch.repeats(&missing)?);
            missing = missing.without(&self.store.left_out(batch, &missing)?.surely);
            missing = missing.without(&look::past_ttl(server, table, batch, &missing)?);
        }
        if !missing.is_empty() {
            context.remark(&format!(
                "ClickHouse has lost {} rows that it had confirmed: sending them again",
                missing.count()
            ));
            self.plan_repair(context, chunk.extent.clone(), &missing)?;
        }
        self.settling.survey.advance(&chunk)?;
        for (offsets, _) in std::mem::take(&mut self.settling.survey.unreachable) {
            match self.store.ledger.holes.iter().find(|hole| hole.offsets == offsets) {
                Some(hole) => self.settling.has_passed_restored |= hole.rows < offsets.end - offsets.start,
                None => self.store.ledger.unconfirm(offsets),
            }
        }
        Ok(true)
    }

    pub(super) fn plan_repair(
        &mut self,
        context: &mut Context,
        mut extent: super::plan::Extent,
        missing: &Keys,
    ) -> Result<(), Trouble> {
        extent.keys.start = missing.first().unwrap_or(extent.keys.end).max(extent.keys.start);
        let batch = context.loader.load(&extent, Some(context.pace.limit()))?;
        let found = Keys::of(extent.keys.clone()).without(missing);
        // Should its rows be hidden rather than lost, the look after the first batch ends the repair.
        self.is_wary = true;
        self.settling.restart_wait();
        self.begin(context, Purpose::Repair, extent, batch, Fate { found, ..Fate::default() })
    }
}
