//! The checkpoint's contents: the maps, the open plans and the lifetime totals.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use spool_wal::{Offset, Sequence, Tail};

use super::keys::Keys;
use super::map::{Change, Map, Run, Save};
use super::plan::{Plan, Purpose};
use super::state::{Hole, Receipt, State};
use crate::clickhouse::{Level, Token};
use crate::event::Loss;
use crate::facts::Doubt;

/// Longer than a replica usually lags.
const FAILING_MS_TO_TELL: u64 = 20_000;

/// The ledger keeps three maps. This selects one, and says what its keys are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Book {
    /// Offsets in the log.
    Log,
    /// Offsets among the dead letters. Those that are waiting are still dead.
    Letters,
    /// Rows that have been repaired, numbered as they went. They must be audited like any others.
    Repairs,
}

pub const BOOKS: [Book; 3] = [Book::Log, Book::Letters, Book::Repairs];

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    /// The log has been this long, and must never be shorter.
    pub tail: Tail,
    /// Letters beyond this were appended after the last checkpoint, and their plan does not know of
    /// them yet.
    pub letters_tail: Tail,
    maps: [Map; 3],
    plans: Vec<Plan>,
    /// The dead letters before this are to be sent again.
    pub retry_until: Offset,
    pub totals: Totals,
    pub table: Option<SeenTable>,
    /// The table hides rows that spool has stored, as a row policy does. So not finding a row
    /// proves nothing.
    pub hides_rows: bool,
    /// The last repair request that became a plan, so that it never becomes two.
    pub last_repair: u64,
    /// What the log may take. It is stored for readers that have no config.
    pub log_limit_bytes: u64,
    /// What the changes since the last write ask for.
    #[serde(skip)]
    unsaved: Save,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    pub filtered_rows: u64,
    pub lost_rows: u64,
    pub discarded_rows: u64,
    pub possibly_doubled_rows: u64,
    /// Those of them that `verify` has since found only once.
    pub cleared_doubles: u64,
    pub losses: Vec<Loss>,
}

impl Totals {
    pub fn suspected_doubles(&self) -> u64 {
        self.possibly_doubled_rows
            .saturating_sub(self.cleared_doubles)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SeenTable {
    pub name: String,
    pub home: String,
    pub level: Level,
}

impl Ledger {
    pub fn map(&self, book: Book) -> &Map {
        &self.maps[book as usize]
    }

    pub fn change(&mut self, book: Book, keys: Range<u64>, change: Change) {
        let save = self.maps[book as usize].apply(keys, change);
        self.must_save(save);
    }

    /// The waiting rows before `key` may be in the table already.
    pub fn doubt_until(&mut self, book: Book, key: u64) {
        let save = self.maps[book as usize].doubt_until(key);
        self.must_save(save);
    }

    pub fn receipts_mut(&mut self) -> impl Iterator<Item = (Book, &Range<u64>, &mut Receipt)> {
        let maps = BOOKS.into_iter().zip(&mut self.maps);
        maps.flat_map(|(book, map)| {
            map.receipts_mut()
                .map(move |(keys, receipt)| (book, keys, receipt))
        })
    }

    pub fn must_save(&mut self, save: Save) {
        self.unsaved = self.unsaved.max(save);
    }

    pub fn take_unsaved(&mut self) -> Save {
        std::mem::take(&mut self.unsaved)
    }

    /// Oldest first.
    pub fn plans(&self) -> &[Plan] {
        &self.plans
    }

    pub fn plan(&self, id: Token) -> Option<&Plan> {
        self.plans.iter().find(|plan| plan.id == id)
    }

    /// Adds it, or replaces the one with its id.
    pub fn put_plan(&mut self, plan: Plan, save: Save) {
        match self.plans.iter_mut().find(|known| known.id == plan.id) {
            Some(known) => *known = plan,
            None => self.plans.push(plan),
        }
        self.must_save(save);
    }

    pub fn remove_plan(&mut self, id: Token) {
        self.plans.retain(|plan| plan.id != id);
        self.must_save(Save::Cached);
    }

    /// The first batch that may be skipped.
    pub fn stuck_plan(&self) -> Option<&Plan> {
        self.plans.iter().find(|plan| plan.is_stuck)
    }

    /// Whether it satisfies the invariants that the flusher asserts. A stored ledger is checked
    /// with this.
    pub fn is_sound(&self) -> bool {
        let has_its_rows = |plan: &Plan| {
            let keys = &plan.extent.keys;
            let is_planned = |book| {
                let rows = self.planned(book, keys).map(Run::rows).sum();
                keys.end.checked_sub(keys.start) == Some(rows)
            };
            match plan.purpose {
                Purpose::Backlog => is_planned(Book::Log),
                Purpose::Retry => is_planned(Book::Letters),
                Purpose::Restore(hole) => self.hole_at(Book::Log, hole.0).is_some(),
                Purpose::Repair => true,
            }
        };
        self.maps.iter().all(Map::is_sound) && self.plans.iter().all(has_its_rows)
    }

    /// The planned runs that lie within `keys`.
    pub fn planned(&self, book: Book, keys: &Range<u64>) -> impl Iterator<Item = &Run> {
        let is_within = |run: &&Run| keys.start <= run.keys.start && run.keys.end <= keys.end;
        self.map(book)
            .runs()
            .iter()
            .filter(|run| run.state == State::Planned)
            .filter(is_within)
    }

    pub fn hole_at(&self, book: Book, start: u64) -> Option<(&Run, &Hole)> {
        self.map(book)
            .holes()
            .find(|(run, _)| run.keys.start == start)
    }

    pub fn holes(&self) -> impl Iterator<Item = (Book, &Run, &Hole)> {
        BOOKS.into_iter().flat_map(|book| {
            self.map(book)
                .holes()
                .map(move |(run, hole)| (book, run, hole))
        })
    }

    pub fn unconfirmed(&self) -> impl Iterator<Item = (Book, &Run, Doubt)> {
        let runs = BOOKS
            .into_iter()
            .flat_map(|book| self.map(book).runs().iter().map(move |run| (book, run)));
        runs.filter_map(|(book, run)| match run.state {
            State::Unconfirmed { doubt, .. } => Some((book, run, doubt)),
            _ => None,
        })
    }

    /// Whether messages at `sequences` may have been sent in place of damaged rows, with no proof
    /// that they were those rows.
    pub fn may_have_restored(&self, sequences: &Range<Sequence>) -> bool {
        let is_unproven = |run: &&Run| match &run.state {
            State::Damaged(hole) => hole.is_doubted,
            State::Unconfirmed { doubt, .. } => *doubt == Doubt::Forgotten,
            _ => false,
        };
        let unproven = self.map(Book::Log).runs().iter().filter(is_unproven);
        unproven
            .filter_map(|run| Some(run.stretch.as_ref()?.sequences()))
            .any(|theirs| theirs.start < sequences.end && sequences.start < theirs.end)
    }

    pub fn has_unsettled(&self) -> bool {
        self.maps.iter().any(|map| map.receipts().next().is_some())
    }

    fn plans_for(&self, purpose: Purpose) -> impl Iterator<Item = &Plan> {
        self.plans
            .iter()
            .filter(move |plan| plan.purpose == purpose)
    }

    pub fn is_repairing(&self) -> bool {
        self.plans_for(Purpose::Repair).next().is_some()
    }

    pub fn is_retrying(&self) -> bool {
        self.plans_for(Purpose::Retry).next().is_some()
    }

    /// How many of `keys` are waiting, or planned and not yet done with.
    pub fn open_rows(&self, book: Book, keys: Range<u64>) -> u64 {
        let overlap = |other: Range<u64>| {
            other
                .end
                .min(keys.end)
                .saturating_sub(other.start.max(keys.start))
        };
        let waiting: u64 = self.map(book).waiting(keys.end).map(overlap).sum();
        let plans = self.plans_for(if book == Book::Log {
            Purpose::Backlog
        } else {
            Purpose::Retry
        });
        let planned = plans.map(|plan| {
            plan.owed(&Keys::of(plan.extent.keys.clone()))
                .within(keys.clone())
        });
        planned
            .map(|owed| owed.count())
            .fold(waiting, u64::saturating_add)
    }

    /// For a log that ends at `end`.
    pub fn backlog_rows(&self, end: Offset) -> u64 {
        self.open_rows(Book::Log, 0..end.0)
            .saturating_add(self.damaged_rows())
    }

    /// How many of `offsets` have yet to be sent from the log, and so must be in it.
    pub fn logged_rows(&self, offsets: Range<Offset>) -> u64 {
        self.open_rows(Book::Log, offsets.start.0..offsets.end.0)
    }

    /// Whether the record at `offset` has yet to be sent from the log.
    pub fn is_waiting(&self, offset: Offset) -> bool {
        self.logged_rows(offset..offset + 1) > 0
    }

    pub fn dead_rows(&self) -> u64 {
        self.open_rows(Book::Letters, 0..self.letters_tail.end.0)
    }

    /// Whether the dead letter at `offset` has been neither retried nor discarded.
    pub fn is_dead(&self, offset: Offset) -> bool {
        self.open_rows(Book::Letters, offset.0..offset.0.saturating_add(1)) > 0
    }

    /// Whether any of the letters at `offsets` may yet be sent, or looked for.
    pub fn needs_letters(&self, offsets: Range<u64>) -> bool {
        let sent = self
            .map(Book::Letters)
            .runs()
            .iter()
            .filter(|run| matches!(run.state, State::Sent(_) | State::Planned));
        let mut sent = sent.map(|run| &run.keys);
        sent.any(|keys| keys.start < offsets.end && offsets.start < keys.end)
            || self.open_rows(Book::Letters, offsets) > 0
    }

    /// The first offset that is waiting or planned.
    pub fn first_open(&self, book: Book) -> Offset {
        let map = self.map(book);
        let planned = map
            .runs()
            .iter()
            .find(|run| run.state == State::Planned)
            .map(|run| run.keys.start);
        let waiting = map.waiting(u64::MAX).next().map(|keys| keys.start);
        Offset(planned.into_iter().chain(waiting).min().unwrap_or(u64::MAX))
    }

    /// Every row before this has left the backlog.
    pub fn delivered_until(&self) -> Offset {
        let first_hole = self
            .map(Book::Log)
            .holes()
            .next()
            .map(|(run, _)| Offset(run.keys.start));
        first_hole
            .into_iter()
            .fold(self.first_open(Book::Log), Offset::min)
    }

    /// No row from here on has been planned or sent.
    pub fn sent_until(&self) -> Offset {
        Offset(self.map(Book::Log).end())
    }

    /// The sequence of the message before `offset`, if a run ends there.
    pub fn sequence_before(&self, offset: Offset) -> Option<Sequence> {
        let run = self
            .map(Book::Log)
            .run_at(offset.0.checked_sub(1)?)
            .filter(|run| run.keys.end == offset.0)?;
        let right = run.stretch.as_ref()?.right;
        right.is_inside.then_some(right.identity.sequence)
    }

    pub fn damaged_rows(&self) -> u64 {
        let rows = self
            .holes()
            .map(|(_, _, hole)| hole.rows)
            .fold(0, u64::saturating_add);
        let restoring = self
            .plans
            .iter()
            .filter(|plan| matches!(plan.purpose, Purpose::Restore(_)));
        restoring
            .map(|plan| plan.set_aside.count())
            .fold(rows, u64::saturating_sub)
    }

    /// Those of them that wait for the disk.
    pub fn unread_rows(&self) -> u64 {
        let unread = self.holes().filter(|(_, _, hole)| hole.is_unread());
        unread
            .map(|(_, _, hole)| hole.rows)
            .fold(0, u64::saturating_add)
            .min(self.damaged_rows())
    }

    pub fn unconfirmed_rows(&self) -> u64 {
        self.unconfirmed()
            .map(|(_, run, _)| run.unconfirmed_rows())
            .fold(0, u64::saturating_add)
    }

    /// Rows that the audit keeps failing to look for. It goes on trying.
    pub fn unchecked_rows(&self) -> u64 {
        let receipts = BOOKS.into_iter().flat_map(|book| self.map(book).receipts());
        let unchecked = receipts.filter(|(_, receipt)| receipt.failing_ms >= FAILING_MS_TO_TELL);
        unchecked
            .map(|(run, _)| run.rows())
            .fold(0, u64::saturating_add)
    }

    /// Rows of the log that are sent, and are still kept.
    pub fn unsettled_rows(&self) -> u64 {
        let map = self.map(Book::Log);
        let sent = map.receipts().map(|(run, _)| run.rows());
        sent.chain(map.runs().iter().map(Run::unconfirmed_rows))
            .fold(0, u64::saturating_add)
    }

    pub fn level(&self) -> Option<Level> {
        let highest = if self.hides_rows {
            Level::Deduplicated
        } else {
            Level::ExactlyOnce
        };
        self.table.as_ref().map(|table| table.level.min(highest))
    }
}
