//! `catch_up: live_first`. The newest waiting rows take turns with the backlog.
//!
//! They need no state on disk: once some have been planned, the map has a gap behind them, and the
//! waiting rows at the log's end are the live ones.

use std::ops::Range;
use std::time::Duration;

use spool_wal::Offset;

use super::batch::Batch;
use super::context::Context;
use super::ledger::Book;
use super::store::Store;

/// Rows that are this much overdue are backlog.
const OVERDUE: Duration = Duration::from_secs(1);
/// Each skip to the newest rows leaves a gap in the map, which must stay small. Past the first
/// figure the shortest gap is closed first, and at the second nothing more is skipped.
const MANY_GAPS: usize = 8;
const MAX_GAPS: usize = 24;
/// Where live rows alone would fill the link, the backlog still gets one batch after so many of
/// theirs.
const FULL_BATCHES_IN_A_ROW: u32 = 4;

pub struct LiveFirst {
    live_batches_in_a_row: u32,
    /// What a row of the last batch took on disk.
    row_bytes: u64,
}

impl LiveFirst {
    pub fn new() -> Self {
        Self {
            live_batches_in_a_row: 0,
            row_bytes: 64,
        }
    }

    /// The waiting rows that go next, if those are not the oldest.
    pub fn next_rows(&mut self, context: &Context, store: &Store) -> Option<Range<u64>> {
        let waiting = Vec::from_iter(store.ledger.map(Book::Log).waiting(store.end().0));
        let limit = context.pace.limit();
        let batch_rows = limit.rows.min(limit.bytes / self.row_bytes).max(1);

        let live = live_rows(context, &waiting, store.end(), batch_rows);
        // After a skip, the rows that were passed over have done the waiting.
        let is_due = waiting
            .last()
            .is_some_and(|newest| has_waited(context, newest, Duration::ZERO));
        if let Some(live) = live.filter(|live| self.is_turn_of(live, batch_rows, is_due)) {
            self.live_batches_in_a_row += 1;
            return Some(live);
        }
        self.live_batches_in_a_row = 0;
        let gaps = waiting.into_iter().filter(|rows| rows.end < store.end().0);
        let gaps = Vec::from_iter(gaps);
        if gaps.len() <= MANY_GAPS {
            return None;
        }
        gaps.into_iter().min_by_key(|rows| rows.end - rows.start)
    }

    pub fn note_size(&mut self, batch: &Batch) {
        let rows_in_frames: u64 = batch.parts.iter().map(|part| part.frame.count()).sum();
        let (stored_bytes, _) = batch.stored_and_raw_bytes();
        self.row_bytes = (stored_bytes / rows_in_frames.max(1)).max(1);
    }

    fn is_turn_of(&self, live: &Range<u64>, batch_rows: u64, is_due: bool) -> bool {
        if live.end - live.start >= batch_rows {
            return self.live_batches_in_a_row < FULL_BATCHES_IN_A_ROW;
        }
        self.live_batches_in_a_row == 0 && is_due
    }
}

/// Those of the `waiting` rows that are live, if any others wait.
fn live_rows(
    context: &Context,
    waiting: &[Range<u64>],
    end: Offset,
    batch_rows: u64,
) -> Option<Range<u64>> {
    let newest = waiting.last().filter(|rows| rows.end == end.0)?;
    let has_fallen_behind =
        newest.end - newest.start > 2 * batch_rows && has_waited(context, newest, OVERDUE);
    // While intake works through the stream's own backlog, the log's newest rows are old too.
    let may_skip = waiting.len() < MAX_GAPS && !context.handoff.is_intake_behind();
    if has_fallen_behind && may_skip {
        return Some(newest.end - batch_rows.div_ceil(2)..newest.end);
    }
    (waiting.len() > 1).then(|| newest.clone())
}

/// Whether the first of `rows` has waited for the batch interval, and `longer`.
fn has_waited(context: &Context, rows: &Range<u64>, longer: Duration) -> bool {
    let arrival = context.handoff.arrival(Offset(rows.start));
    arrival.is_none_or(|arrived| {
        context.clock.since(arrived) >= context.settings.batch_interval + longer
    })
}
