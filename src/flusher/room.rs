//! Deleting segments from the log.
//!
//! One whose rows have settled is deleted at once. One whose rows are sent but not yet settled is
//! deleted when the log is nearly full. One with waiting rows is deleted only under `drop_oldest`.

use std::ops::Range;

use spool_wal::Offset;

use super::context::Context;
use super::extent::Extent;
use super::keys::Keys;
use super::ledger::Book;
use super::map::{Change, Save};
use super::pace::Limit;
use super::state::State;
use super::store::Store;
use super::trouble::Trouble;
use super::{dead_store, holes};
use crate::config::OnFull;
use crate::event::LossCause;

/// Whether the log has fewer than two segments to spare.
pub fn is_short(store: &Store) -> bool {
    store.log.used_bytes() + 2 * store.log.limits().segment_bytes > store.log.max_bytes()
}

pub fn make(context: &mut Context, store: &mut Store) -> Result<(), Trouble> {
    let (log, dead) = (store.log.clone(), store.dead.clone());
    for (log, book) in [(&log, Book::Log), (&dead, Book::Letters)] {
        for keys in runs_where(store, book, |state| {
            matches!(state, State::Settled | State::Lost(_))
        })
        .runs()
        {
            store.remove(log, Offset(keys.start)..Offset(keys.end))?;
        }
    }
    if dead_store::borrowed_bytes(store) > 0 {
        store.remove(&dead, Offset(0)..store.ledger.first_open(Book::Letters))?;
    }
    dead_store::share_room(store);
    // The checkpoint must know of each segment, or the loss of the last would go unseen.
    let named = store.ledger.tail.end;
    let has_new_segment =
        store.end() > named && log.newest_start().is_some_and(|start| start >= named);
    // The first frame has no rows, but says where in the stream this spool began.
    let has_first_frame = store.ledger.tail.source.is_empty() && !store.tail().source.is_empty();
    if has_new_segment || has_first_frame {
        store.save(Save::Synced)?;
    }

    let is_starved = context.handoff.take_starved();
    let has_removed = (is_starved || is_short(store)) && remove_oldest_sent(store)?;
    if has_removed || !is_starved {
        return Ok(());
    }
    if dead_store::borrowed_bytes(store) > 0 && dead_store::evict_oldest(store)? {
        dead_store::share_room(store);
    } else if log.is_full_of_kept() {
        holes::give_up_unread(context, store)?;
    } else if context.settings.on_full == OnFull::DropOldest {
        drop_oldest(context, store)?;
    }
    Ok(store.commit()?)
}

fn runs_where(store: &Store, book: Book, includes: fn(&State) -> bool) -> Keys {
    let mut keys = Keys::default();
    let runs = store
        .ledger
        .map(book)
        .runs()
        .iter()
        .filter(|run| includes(&run.state));
    runs.for_each(|run| keys.add_run(run.keys.clone()));
    keys
}

/// Deletes the oldest segment that has no waiting row, and that nothing keeps. Returns whether
/// there was one.
fn remove_oldest_sent(store: &mut Store) -> Result<bool, Trouble> {
    let log = store.log.clone();
    for keys in runs_where(store, Book::Log, |_| true).runs() {
        if let Some(end) = log
            .first_end(Offset(keys.start))
            .filter(|end| end.0 <= keys.end)
        {
            return Ok(store.remove(&log, Offset(keys.start)..end)?);
        }
    }
    Ok(false)
}

/// Drops the waiting rows up to the end of the oldest segment that nothing keeps.
fn drop_oldest(context: &mut Context, store: &mut Store) -> Result<(), Trouble> {
    let Some(end) = store.log.first_end(Offset(0)) else {
        return Ok(());
    };
    while let Some(waiting) = first_waiting(store, end) {
        let extent = Extent::in_log(waiting.start..waiting.end.min(end.0), &Default::default());
        let batch = store.load(
            context,
            &extent,
            Some(Limit {
                rows: u64::MAX,
                ..context.settings.batch
            }),
        )?;
        let mut dropped = Vec::new();
        if let Some(gap) = batch.gaps.first() {
            let located = holes::locate_gap(store, &gap.as_far_as(waiting.end), waiting.end);
            dropped.push((located.offsets, located.sequences, located.stretch));
        }
        let stretches = batch.stretches(&extent.rules, false)?.into_iter();
        dropped.extend(stretches.map(|(keys, stretch)| (keys, stretch.sequences(), stretch)));
        for (keys, sequences, stretch) in dropped {
            store.lose(stretch.loss(LossCause::DropOldest, keys.end - keys.start, sequences));
            store.ledger.change(
                Book::Log,
                keys,
                Change::Lose(Some(stretch), LossCause::DropOldest),
            );
        }
    }
    store.remove(&store.log.clone(), Offset(0)..end)?;
    Ok(())
}

/// The first waiting rows, if they begin before `end`.
pub fn first_waiting(store: &Store, end: Offset) -> Option<Range<u64>> {
    store
        .ledger
        .map(Book::Log)
        .waiting(store.end().0)
        .next()
        .filter(|waiting| waiting.start < end.0)
}
