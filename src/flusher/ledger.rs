//! The checkpoint's contents: the marks, the plan and the lifetime totals.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use spool_wal::{Identity, Offset, Sequence, Tail};

use super::plan::{Extent, Origin, Plan, Purpose, Rules};
use crate::clickhouse::Level;
use crate::event::Loss;
use crate::source::Source;

const TRAIL_STRETCHES: usize = 64;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    /// The log has been this long, and must never be shorter.
    pub tail: Tail,
    /// Every row before this has left the backlog, but for those in `holes`.
    pub delivered: Offset,
    /// ClickHouse has run on long enough to be believed about every row before this.
    pub settled: Mark,
    /// A checkpoint was lost, so rows before this may have been delivered already.
    pub forgotten_until: Offset,
    pub plan: Option<Plan>,
    /// ClickHouse refuses the plan's batch, and waiting will not help. Only then may it be skipped.
    pub is_paused_on_plan: bool,
    /// Ranges that the log could not give, and that wait for the stream or the disk. A plan restores the first.
    pub holes: Vec<Hole>,
    /// What `drop_oldest` has dropped beyond `delivered`, behind a plan that it must not touch.
    pub dropped: Vec<Stretch>,
    /// Which messages the rows before `delivered` were. It outlives their segments.
    pub trail: Vec<Stretch>,
    pub dead: DeadMarks,

    pub filtered_rows: u64,
    pub lost_rows: u64,
    pub discarded_rows: u64,
    pub possibly_doubled_rows: u64,
    pub losses: Vec<Loss>,
    pub unconfirmed: Option<Range<Offset>>,

    pub table: Option<SeenTable>,
    /// ClickHouse's host, and when it started by its own clock. Tells of a restart while we were down.
    pub server_start: Option<(String, i64)>,
    /// Rows that we store cannot be seen, so their absence means nothing.
    pub is_blind: bool,
    /// The last repair request that became a plan, so that it never becomes two.
    pub last_repair: u64,
    /// For readers that have no config.
    pub log_limit_bytes: u64,
}

/// A place between two records.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    pub offset: Offset,
    /// The record before it.
    pub after: Identity,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct DeadMarks {
    /// Letters beyond this were buried after the last checkpoint, and the plan does not know of them yet.
    pub tail: Tail,
    /// Letters before this have been retried or discarded.
    pub delivered: Offset,
    pub settled: Offset,
    pub retry_until: Offset,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Hole {
    pub offsets: Range<Offset>,
    /// Those not yet restored.
    pub rows: u64,
    /// Those that became dead letters. They are not among `rows`, but the stream gives them too.
    pub buried_rows: u64,
    /// What has not been fetched yet.
    pub extent: Extent,
    /// How a try that may have landed sent them, if there was one.
    pub tried: Option<Sent>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sent {
    WithIdentity,
    WithoutIdentity,
    Never,
}

/// Rows of one stream, in ascending sequence, that were all treated alike.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Stretch {
    pub offsets: Range<Offset>,
    pub source: Source,
    pub first: Identity,
    pub last: Identity,
    pub rules: Rules,
    pub sent: Sent,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SeenTable {
    pub name: String,
    pub home: String,
    pub level: Level,
    pub by_identity: bool,
}

impl Sent {
    pub fn with(by_identity: bool) -> Self {
        if by_identity { Self::WithIdentity } else { Self::WithoutIdentity }
    }
}

impl Hole {
    /// Whether it waits for the disk, and not for the stream.
    pub fn is_unread(&self) -> bool {
        !matches!(self.extent.origin, Origin::Stream { .. })
    }

    /// From now on it waits for the disk. The log will also give the rows that the stream gave, which
    /// were `sent` so, and must be looked for first.
    pub fn leave_to_log(&mut self, sent: Sent) {
        self.buried_rows = (self.offsets.end - self.offsets.start).saturating_sub(self.rows);
        self.tried = self.tried.or((self.buried_rows > 0).then_some(sent));
        (self.extent.origin, self.extent.keys) = (Origin::Log, self.offsets.start.0..self.offsets.end.0);
    }

    /// Parts an unread hole at `key`. The first part gets the doubt about which rows are still owed.
    pub fn split_off(&mut self, key: u64) -> Self {
        let mut rest = self.clone();
        (self.extent.keys.end, rest.extent.keys.start) = (key, key);
        if self.extent.origin == Origin::Log {
            (self.offsets.end, rest.offsets.start) = (Offset(key), Offset(key));
        }
        let length = key.saturating_sub(self.extent.keys.start);
        self.rows = self.rows.min(length);
        self.buried_rows = self.buried_rows.min(length - self.rows);
        (rest.rows, rest.buried_rows) = (rest.rows - self.rows, rest.buried_rows - self.buried_rows);
        rest
    }

    pub fn bury(&mut self, rows: u64) {
        self.rows = self.rows.saturating_sub(rows);
        self.buried_rows = self.buried_rows.saturating_add(rows);
    }

    /// Notes that the stream has given `rows`. A letter that was retried cannot be told from the rest,
    /// so the first count as the buried ones: a loss is rather overstated than hidden.
    pub fn pass(&mut self, rows: u64) {
        let buried = rows.min(self.buried_rows);
        self.buried_rows -= buried;
        self.rows = self.rows.saturating_sub(rows - buried);
    }
}

impl Stretch {
    /// Appends it to a list, where it extends the last entry if it continues that.
    pub fn add_to(self, stretches: &mut Vec<Self>) {
        match stretches.last_mut() {
            Some(last)
                if (last.offsets.end, &last.source, &last.rules, last.sent)
                    == (self.offsets.start, &self.source, &self.rules, self.sent)
                    && last.last.sequence < self.first.sequence =>
            {
                last.offsets.end = self.offsets.end;
                last.last = self.last;
            }
            _ => stretches.push(self),
        }
    }
}

impl Ledger {
    /// For a checkpoint that is missing or unreadable: all that the logs hold is waiting.
    pub fn starting_at(log_start: Offset, dead_start: Offset) -> Self {
        let dead = DeadMarks { delivered: dead_start, settled: dead_start, ..DeadMarks::default() };
        Self {
            delivered: log_start,
            settled: Mark { offset: log_start, ..Mark::default() },
            dead,
            ..Self::default()
        }
    }

    pub fn delivered_mark(&self) -> Mark {
        Mark {
            offset: self.delivered,
            after: self.trail.last().map(|stretch| stretch.last).unwrap_or_default(),
        }
    }

    /// Moves the delivered mark over `stretch`, which must begin there.
    pub fn pass(&mut self, stretch: Stretch) {
        self.delivered = stretch.offsets.end;
        stretch.add_to(&mut self.trail);
        self.trail.drain(..self.trail.len().saturating_sub(TRAIL_STRETCHES));
    }

    /// Moves the delivered mark over dropped rows that it has reached.
    pub fn pass_dropped(&mut self) {
        while self.dropped.first().is_some_and(|next| next.offsets.start <= self.delivered) {
            let stretch = self.dropped.remove(0);
            if stretch.offsets.end > self.delivered {
                self.pass(stretch);
            }
        }
    }

    pub fn lose(&mut self, loss: Loss) {
        self.lost_rows += loss.rows;
        loss.add_to(&mut self.losses);
    }

    pub fn unconfirm(&mut self, offsets: Range<Offset>) {
        if !offsets.is_empty() {
            let known = self.unconfirmed.take().unwrap_or(offsets.clone());
            self.unconfirmed = Some(known.start.min(offsets.start)..known.end.max(offsets.end));
        }
    }

    /// Offsets among which the delivered messages with these sequences lie. Exact if a stretch skips no sequence.
    pub fn offsets_around(&self, first: Sequence, last: Sequence) -> Range<Offset> {
        let touched =
            self.trail.iter().filter(|near| near.first.sequence <= last && first <= near.last.sequence);
        let ranges = touched.map(|Stretch { offsets, first: oldest, last: newest, .. }| {
            let start = Offset(offsets.end.0.saturating_sub((newest.sequence - first).saturating_add(1)));
            let end = offsets.start + (last - oldest.sequence) + 1;
            Some(start.max(offsets.start)..end.min(offsets.end))
                .filter(|range| !range.is_empty())
                .unwrap_or(offsets.clone())
        });
        let all = ranges.reduce(|one, other| one.start.min(other.start)..one.end.max(other.end));
        all.unwrap_or(Offset(0)..self.delivered)
    }

    pub fn plan_for(&self, purpose: Purpose) -> Option<&Plan> {
        self.plan.as_ref().filter(|plan| plan.purpose == purpose)
    }

    pub fn is_repairing(&self) -> bool {
        self.plan_for(Purpose::Repair).is_some()
    }

    pub fn is_retrying(&self) -> bool {
        self.plan_for(Purpose::Retry).is_some()
    }

    fn set_aside_rows(&self, purpose: Purpose) -> u64 {
        self.plan_for(purpose).map_or(0, |plan| plan.set_aside.count())
    }

    pub fn damaged_rows(&self) -> u64 {
        let rows = self.holes.iter().map(|hole| hole.rows).fold(0, u64::saturating_add);
        rows.saturating_sub(self.set_aside_rows(Purpose::Restore))
    }

    /// Those of them that wait for the disk.
    pub fn unread_rows(&self) -> u64 {
        let unread = self.holes.iter().filter(|hole| hole.is_unread());
        unread.map(|hole| hole.rows).fold(0, u64::saturating_add).min(self.damaged_rows())
    }

    /// Where the first rows lie that were passed over, and still wait.
    pub fn first_hole(&self) -> Option<Offset> {
        let in_log = self.holes.iter().filter(|hole| hole.extent.origin != Origin::DeadLetters);
        in_log.map(|hole| hole.offsets.start).min()
    }

    /// For a log that ends at `end`.
    pub fn backlog_rows(&self, end: Offset) -> u64 {
        let dropped = self.dropped.iter().map(|stretch| stretch.offsets.end - stretch.offsets.start);
        let gone = dropped.fold(self.set_aside_rows(Purpose::Backlog), u64::saturating_add);
        (end - self.delivered).saturating_sub(gone).saturating_add(self.damaged_rows())
    }

    /// How many of `offsets` are neither delivered nor dropped, and so must be in the log.
    pub fn logged_rows(&self, offsets: Range<Offset>) -> u64 {
        let start = offsets.start.max(self.delivered);
        let overlap = |other: &Range<Offset>| other.end.min(offsets.end) - other.start.max(start);
        (offsets.end - start)
            .saturating_sub(self.dropped.iter().map(|stretch| overlap(&stretch.offsets)).sum())
    }

    pub fn dead_rows(&self) -> u64 {
        (self.dead.tail.end - self.dead.delivered).saturating_sub(self.set_aside_rows(Purpose::Retry))
    }

    /// Whether the record at `offset` has yet to be delivered.
    pub fn is_waiting(&self, offset: Offset) -> bool {
        offset >= self.delivered
            && !self.dropped.iter().any(|stretch| stretch.offsets.contains(&offset))
            && !self.plan_for(Purpose::Backlog).is_some_and(|plan| plan.set_aside.contains(offset.0))
    }

    /// Whether the dead letter at `offset` has been neither retried nor discarded.
    pub fn is_dead(&self, offset: Offset) -> bool {
        offset >= self.dead.delivered
            && !self.plan_for(Purpose::Retry).is_some_and(|plan| plan.set_aside.contains(offset.0))
    }

    pub fn level(&self) -> Option<Level> {
        self.table
            .as_ref()
            .map(|table| if self.is_blind { table.level.min(Level::Deduplicated) } else { table.level })
    }
}
