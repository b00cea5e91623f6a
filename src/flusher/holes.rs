//! Rows that the log cannot give. They come from the stream, or wait until the disk reads again.

use std::ops::Range;

use spool_wal::{Offset, Sequence};

use super::batch::{Batch, Gap};
use super::context::Context;
use super::dead;
use super::dead_store;
use super::delivered;
use super::extent::Extent;
use super::ledger::Book;
use super::map::{Change, Run};
use super::pace::Limit;
use super::plan::{Plan, Purpose};
use super::state::{Hole, Receipt};
use super::store::Store;
use super::stretch::{Beyond, Edge, Located, Stretch, locate};
use super::trouble::Trouble;
use crate::event::{Event, LossCause};
use crate::facts::Doubt;
use crate::source::Provenance;

/// Beyond this, the oldest hole is given up: the checkpoint must stay small.
const MAX_HOLES: usize = 512;

/// Names the first rows of `gap`, which begins in the waiting rows that end at `end`.
pub fn locate_gap(store: &Store, gap: &Gap, end: u64) -> Located {
    let (map, tail) = (store.ledger.map(Book::Log), store.tail());
    let stretch_at = |key| map.run_at(key).and_then(|run| run.stretch.as_ref());
    let after_waiting = stretch_at(end).map(|next| Beyond {
        edge: next.left.flipped(),
        source: next.source.clone(),
        turn: next.turn,
    });
    let in_log = gap.next.clone().filter(|_| gap.keys.end <= tail.end.0);
    let beyond = if gap.keys.end <= end {
        in_log.or(after_waiting)
    } else {
        after_waiting.or(in_log)
    };
    let beyond = beyond.unwrap_or_else(|| {
        let Provenance { source, turn, .. } = Provenance::decode(&tail.source);
        Beyond {
            edge: Edge::inside(tail.last),
            source,
            turn,
        }
    });
    let before = gap.keys.start.checked_sub(1).and_then(stretch_at);
    locate(gap.keys.start..gap.keys.end.min(end), before, beyond)
}

/// Notes that the first rows of a gap in the log must come from the stream. Returns where they
/// begin.
pub fn open(context: &Context, store: &mut Store, gap: &Gap, end: u64) -> Range<u64> {
    let Located {
        offsets,
        stretch,
        sequences,
    } = locate_gap(store, gap, end);
    // Rows before the first segment were probably delivered and deleted, and the checkpoint is out
    // of date. So check the table before sending them.
    let is_before_log = store
        .log
        .start()
        .is_some_and(|start| offsets.start < start.0);
    let is_doubted = is_before_log || offsets.start < store.ledger.map(Book::Log).doubted_until();
    let stretch = Stretch {
        rules: context.rules.clone(),
        by_identity: !is_doubted,
        ..stretch
    };
    let rows = offsets.end - offsets.start;
    context.observer.observe(Event::Damage(&format!(
        "{rows} rows are damaged, missing or unreadable in the log: sequences {} to {} of stream {} are to be fetched again",
        sequences.start,
        sequences.end - Sequence(1),
        stretch.source.stream
    )));
    let hole = Hole {
        rest: Some(stretch.in_stream()),
        sequences,
        is_doubted,
        ..Hole::of(rows)
    };
    store.ledger.change(
        Book::Log,
        offsets.clone(),
        Change::Damage(Some(stretch), hole),
    );
    if store.ledger.holes().count() > MAX_HOLES {
        let oldest = free_holes(store)
            .next()
            .map(|(book, run)| (book, run.keys.start));
        oldest
            .into_iter()
            .for_each(|(book, start)| close(context, store, book, start));
    }
    offsets
}

/// For dead letters that a retry has found missing. They wait if their pages may yet read, and are
/// lost if not.
pub fn open_among_letters(
    context: &Context,
    store: &mut Store,
    offsets: Range<u64>,
) -> Result<(), Trouble> {
    let mut is_evicted = store.gone.is_evicted(Offset(offsets.start));
    // If a record can be read here, it is the identity that an evicted letter left behind, even if
    // the list of evicted letters no longer names it.
    dead::visit(
        &mut store.dead.reader(),
        Offset(offsets.start)..Offset(offsets.start + 1),
        |_| {
            is_evicted = true;
            spool_wal::Result::Ok(())
        },
    )?;
    if is_evicted
        || !store
            .dead
            .has_set_aside(&(Offset(offsets.start)..Offset(offsets.end)))?
    {
        let cause = if is_evicted {
            LossCause::DeadLettersFull
        } else {
            LossCause::Damage
        };
        return Ok(dead_store::discard_within(store, offsets, cause)?);
    }
    let hole = Hole::of(offsets.end - offsets.start);
    report_unread(context, &hole);
    store
        .ledger
        .change(Book::Letters, offsets, Change::Damage(None, hole));
    Ok(())
}

fn report_unread(context: &Context, hole: &Hole) {
    let sentence = format!(
        "{} rows cannot be read from the disk: they are kept until they can",
        hole.rows
    );
    context.observer.observe(Event::Damage(&sentence));
}

/// The holes that no plan is restoring.
pub fn free_holes(store: &Store) -> impl Iterator<Item = (Book, &Run)> {
    let is_restored = |book, run: &Run| {
        let purpose = Purpose::Restore(Offset(run.keys.start));
        book == Book::Log
            && store
                .ledger
                .plans()
                .iter()
                .any(|plan| plan.purpose == purpose)
    };
    store
        .ledger
        .holes()
        .map(|(book, run, _)| (book, run))
        .filter(move |(book, run)| !is_restored(*book, run))
}

fn hole_at(store: &Store, book: Book, start: u64) -> Option<(Run, Hole)> {
    store
        .ledger
        .hole_at(book, start)
        .map(|(run, hole)| (run.clone(), hole.clone()))
}

/// `plan` has dealt with the rows of `batch`, which the stream gave for the hole at `start`.
pub fn note_restored(
    context: &Context,
    store: &mut Store,
    start: u64,
    plan: &Plan,
    batch: &Batch,
    receipt: Receipt,
) -> Result<(), Trouble> {
    let Some((run, mut hole)) = hole_at(store, Book::Log, start) else {
        return Ok(());
    };
    let mut given = plan.set_aside.clone();
    given.add_all(&batch.loaded);
    // If the stream has gone back, only timestamps show that these are the same messages, and a
    // clock that was set back defeats that.
    let has_turned_since = store.turn().offset > Offset(start);
    let may_be_newer = batch.is_forked || (batch.is_judged_by_time && has_turned_since);
    let has_passed_some = hole.sequences.end - hole.sequences.start > run.rows();
    let may_be_others = batch.may_have_untaken && has_passed_some;
    let is_unproven = may_be_newer || may_be_others;
    let rows = if is_unproven { 0 } else { given.count() };
    hole.is_doubted |= is_unproven && !given.is_empty();
    // The plan may have sent rows that the stream has removed since.
    hole.is_doubted |= batch.sequences(true)? != plan.sequences;
    let filtered_rows = batch
        .filtered
        .without(&plan.set_aside)
        .count()
        .min(hole.rows)
        .min(rows);
    hole.pass(rows);
    hole.filtered_rows += filtered_rows;
    hole.unsure_rows += plan.unsure_rows;
    if rows > 0 {
        hole.receipt = Some(
            hole.receipt
                .take()
                .map_or(receipt.clone(), |earlier| earlier.and(receipt)),
        );
    }
    let rest = hole.rest.take().map(|rest| Extent {
        keys: plan.extent.keys.end..rest.keys.end,
        ..rest
    });
    hole.rest = rest.filter(|rest| !rest.keys.is_empty());
    let may_read = store
        .log
        .has_set_aside(&(Offset(run.keys.start)..Offset(run.keys.end)))?;
    let is_done = hole.is_unread() && (hole.rows == 0 || !may_read);
    if hole.is_unread() && !is_done {
        report_unread(context, &hole);
    }
    let stretch = run.stretch.map(|stretch| Stretch {
        by_identity: stretch.by_identity && plan.by_identity,
        ..stretch
    });
    store.ledger.totals.filtered_rows += filtered_rows;
    store
        .ledger
        .change(Book::Log, run.keys, Change::Damage(stretch, hole));
    if is_done {
        close(context, store, Book::Log, start);
    }
    Ok(())
}

/// Ends the hole at `start`. Its rows that were not restored count as lost.
pub fn close(context: &Context, store: &mut Store, book: Book, start: u64) {
    let Some((run, hole)) = hole_at(store, book, start) else {
        return;
    };
    let stretch = run.stretch.clone().unwrap_or_default();
    if hole.rows > 0 {
        let tail = store.tail();
        let Provenance { source, turn, .. } = Provenance::decode(&tail.source);
        store.lose(match book {
            Book::Log => stretch.loss(LossCause::Damage, hole.rows, hole.sequences),
            // An unreadable letter could be any message received so far, so report the widest
            // range.
            _ => {
                let all = Sequence(1)..tail.last.sequence.max(turn.highest) + 1;
                Stretch {
                    source,
                    ..Stretch::default()
                }
                .loss(LossCause::Damage, hole.rows, all)
            }
        });
    }
    let change = match hole.receipt {
        _ if hole.unsure_rows > 0 => Change::Unconfirm(
            None,
            delivered::doubt_for(&context.rules),
            hole.unsure_rows.min(run.rows()),
        ),
        // They are counted as lost, but may as well be in the table.
        _ if hole.is_doubted && hole.rows > 0 => {
            Change::Unconfirm(None, Doubt::Forgotten, run.rows())
        }
        Some(receipt) => delivered::sent(
            context,
            stretch,
            Receipt {
                timer: Some(delivered::timer(context)),
                ..receipt
            },
        ),
        None => Change::Lose(None, LossCause::Damage),
    };
    store.ledger.change(book, run.keys, change);
}

/// Sees whether pages that were set aside read again. Returns whether that has changed a hole.
pub fn reread(context: &mut Context, store: &mut Store) -> Result<bool, Trouble> {
    for (book, start) in Vec::from_iter(free_holes(store).map(|(book, run)| (book, run.keys.start)))
    {
        let Some((Run { keys, .. }, hole)) = hole_at(store, book, start) else {
            continue;
        };
        let (log, extent) = match book {
            Book::Log => (
                &store.log,
                Extent::in_log(keys.clone(), &Default::default()),
            ),
            _ => (
                &store.dead,
                Extent::in_dead_letters(keys.clone(), &Default::default()),
            ),
        };
        if !hole.is_unread() && !log.has_set_aside(&(Offset(keys.start)..Offset(keys.end)))? {
            continue;
        }
        context.loader.has_skipped_pages();
        let batch = store.load(
            context,
            &extent,
            Some(Limit {
                rows: 1,
                bytes: u64::MAX,
            }),
        )?;
        if batch.gaps.is_empty() || batch.range.end < keys.end {
            // All of it waits again. What still cannot be read becomes a hole anew.
            let may_be_sent = hole.is_doubted || hole.rows < keys.end - keys.start;
            let may_be_repeats = book == Book::Log && store.may_hold_repeats();
            if may_be_sent || may_be_repeats {
                store.ledger.doubt_until(book, keys.end);
            }
            store.ledger.totals.filtered_rows = store
                .ledger
                .totals
                .filtered_rows
                .saturating_sub(hole.filtered_rows);
            store.ledger.change(book, keys, Change::WaitAgain);
            return Ok(true);
        }
        if hole.is_unread() && !context.loader.has_skipped_pages() {
            // Its pages read, and hold no good frame.
            close(context, store, book, start);
            return Ok(true);
        }
    }
    Ok(false)
}

/// Gives up the oldest segment's worth of unread rows, for when such segments alone keep intake out
/// of the log.
pub fn give_up_unread(context: &Context, store: &mut Store) -> Result<(), Trouble> {
    let starts = free_holes(store)
        .filter(|(book, _)| *book == Book::Log)
        .map(|(_, run)| run.keys.start);
    let mut holes = starts.filter_map(|start| hole_at(store, Book::Log, start));
    let Some((Run { keys, .. }, mut hole)) = holes.find(|(_, hole)| hole.is_unread()) else {
        return Ok(());
    };
    drop(holes);
    let mut reader = store.log.reader();
    let mut segments = reader
        .segments()?
        .iter()
        .map(|segment| segment.first_offset.0);
    if let Some(split) = segments.find(|start| (keys.start + 1..keys.end).contains(start)) {
        let rows = hole.rows.min(split - keys.start);
        let first = Hole {
            rows,
            dead_rows: 0,
            filtered_rows: 0,
            ..hole.clone()
        };
        hole.rows -= rows;
        store
            .ledger
            .change(Book::Log, split..keys.end, Change::Damage(None, hole));
        store
            .ledger
            .change(Book::Log, keys.start..split, Change::Damage(None, first));
    }
    close(context, store, Book::Log, keys.start);
    Ok(())
}
