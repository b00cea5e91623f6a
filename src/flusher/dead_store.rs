//! Making dead letters, finding room for them, and giving them up.
//!
//! Dead letters have a reserved part of the disk, and may borrow what the log does not use. When
//! the log needs that room back, the oldest letters are evicted: only their identities are kept,
//! and a retry must fetch them from the stream.

use std::ops::Range;

use spool_wal::{Frame, Group, Identity, Limits, Offset, Record, Result, Sequence, Tail};

use super::batch::Window;
use super::context::Context;
use super::dead::{self, DeadLetterNote, Sent};
use super::extent::ONE_ROW;
use super::keys::Keys;
use super::ledger::Book;
use super::map::{Change, Save};
use super::plan::{Plan, Purpose};
use super::store::Store;
use super::trouble::Trouble;
use crate::event::{Event, Loss, LossCause};
use crate::jetstream::Retention;
use crate::source::{Provenance, Source};

/// Moves `bad_rows` from `plan` to the dead letters. Each is an index into `window`, with its
/// cause.
pub fn add(
    context: &Context,
    store: &mut Store,
    plan: &mut Plan,
    window: &Window,
    bad_rows: Vec<(usize, String)>,
    may_have_landed: bool,
) -> Result<()> {
    assert!(
        bad_rows.is_sorted_by(|a, b| a.0 < b.0),
        "causes must be in the order of their keys"
    );
    let (rows, mut group) = (window.rows(), Group::default());
    bad_rows
        .iter()
        .for_each(|(index, _)| group.push(&rows[*index].record));
    let keys: Keys = bad_rows
        .iter()
        .map(|(index, _)| window.keys[*index])
        .collect();
    let was_tried = [&plan.resent, &plan.doubted]
        .iter()
        .any(|tried| !tried.shared_with(&keys).is_empty());
    let sent = match plan.extent.rules.numbering() {
        ONE_ROW if plan.by_identity => Sent::WithIdentity,
        ONE_ROW => Sent::WithoutIdentity,
        numbering => Sent::Numbered(numbering),
    };
    let causes = Vec::from_iter(bad_rows.into_iter().map(|(_, cause)| cause));
    let note = DeadLetterNote {
        token: plan.token,
        keys,
        tried: (may_have_landed || was_tried).then_some(sent),
        causes,
    };

    let is_kept = append(
        store,
        &group,
        &window.source,
        &note,
        plan.purpose == Purpose::Retry,
    )? || append_identities(store, &group, &window.source, &note)?;
    share_room(store);
    store.ledger.letters_tail = store.dead_writer.tail().clone();
    plan.set_aside.add_all(&note.keys);
    if !may_have_landed {
        plan.resent = plan.resent.without(&note.keys);
    }
    // The batch is about to be sent without these rows under the same token. The plan must say so
    // durably, in case the frame of dead letters becomes unreadable.
    store.ledger.put_plan(plan.clone(), Save::Synced);
    if is_kept {
        let cause = note.causes.first().map_or("", String::as_str);
        context.observer.observe(Event::DeadLettered {
            rows: note.keys.count(),
            cause,
        });
        return Ok(());
    }
    let messages = Vec::from_iter(group.records().map(|record| record.identity));
    store.lose(loss(
        LossCause::DeadLettersFull,
        &window.source.stream,
        messages.len() as u64,
        &messages,
    ));
    // The report comes first, because a row that is listed as discarded is never sent again.
    messages
        .iter()
        .for_each(|message| store.gone.discarded.add(*message));
    store.save_gone()?;
    store.commit()
}

/// Returns whether there was room.
fn append(
    store: &mut Store,
    group: &Group,
    source: &Source,
    note: &DeadLetterNote,
    is_retry: bool,
) -> Result<bool> {
    let source = spool_wal::encode(source);
    let encoded_note = spool_wal::encode(note);
    let own = Limits {
        max_bytes: store.dead_bytes,
        ..store.dead.limits()
    };
    let log = Limits {
        max_bytes: store.ledger.log_limit_bytes,
        ..store.log.limits()
    };
    loop {
        // Intake appends concurrently, so lower the log's limit before using the room that this
        // frees.
        let for_log = (store.log.used_bytes() + 2 * log.segment_bytes).min(log.max_bytes);
        store.log.set_max_bytes(for_log.min(store.log.max_bytes()));
        // A letter that is refused again is appended before its first copy can be deleted.
        let room =
            own.max_bytes.saturating_mul(1 + u64::from(is_retry)) + (log.max_bytes - for_log);
        store.dead.set_max_bytes(room);
        match store
            .dead_writer
            .append(group, &source, |_| encoded_note.clone())
        {
            Err(error) if error.is_full() => {}
            appended => return appended.map(|_| true),
        }
        let open = store.ledger.first_open(Book::Log);
        if store.remove(&store.log.clone(), Offset(0)..open)? {
            continue;
        }
        // Do not evict older letters for one that would not fit anyway.
        let bytes = Frame::pack(group, &source, &Tail::default())?.stored_bytes() as u64;
        if bytes + 2 * own.segment_bytes > room || !evict_oldest(store)? {
            return Ok(false);
        }
    }
}

/// Stores only the identities of letters that do not fit, as if they had been evicted at once.
fn append_identities(
    store: &mut Store,
    group: &Group,
    source: &Source,
    note: &DeadLetterNote,
) -> Result<bool> {
    if note.tried.is_some() {
        keep_doubt(store, store.dead_writer.tail().end + group.len() as u64)?;
    }
    let (before, turn) = (store.gone.clone(), store.turn());
    let mut stubs = Group::default();
    for (offset, record) in (store.dead_writer.tail().end.0..).zip(group.records()) {
        store
            .gone
            .evict(Offset(offset), source, record.identity, turn);
        stubs.push(&Record {
            identity: record.identity,
            ..Record::default()
        });
    }
    store.save_gone()?;
    match store
        .dead_writer
        .append(&stubs, &spool_wal::encode(source), |_| {
            spool_wal::encode(note)
        }) {
        Err(error) if error.is_full() => store.gone = before,
        appended => return appended.map(|_| true),
    }
    Ok(false)
}

/// Eviction deletes the note that says a letter may be in the table, so record that in the ledger.
fn keep_doubt(store: &mut Store, until: Offset) -> Result<()> {
    store.ledger.doubt_until(Book::Letters, until.0);
    store.commit()
}

pub fn borrowed_bytes(store: &Store) -> u64 {
    store.dead.used_bytes().saturating_sub(store.dead_bytes)
}

/// Leaves the log all of its room that the dead letters have not borrowed.
pub fn share_room(store: &Store) {
    store.log.set_max_bytes(
        store
            .ledger
            .log_limit_bytes
            .saturating_sub(borrowed_bytes(store)),
    );
}

fn dead_within(store: &Store, end: Offset) -> Vec<Range<u64>> {
    store
        .ledger
        .map(Book::Letters)
        .waiting(end.min(store.ledger.letters_tail.end).0)
        .collect()
}

/// Each readable letter within `offsets` that has not been evicted.
fn read(store: &Store, offsets: &Range<u64>) -> Result<Vec<(Offset, Source, Identity)>> {
    let mut letters = Vec::new();
    dead::visit(
        &mut store.dead.reader(),
        Offset(offsets.start)..Offset(offsets.end),
        |letter| {
            if !store.gone.is_evicted(letter.offset) {
                letters.push((letter.offset, letter.source.clone(), letter.record.identity));
            }
            Result::Ok(())
        },
    )?;
    Ok(letters)
}

/// Deletes the oldest segment of dead letters that no plan needs. Returns whether there was one.
pub fn evict_oldest(store: &mut Store) -> Result<bool> {
    let Some(end) = store.dead.first_end(Offset(0)) else {
        return Ok(false);
    };
    let mut tried_until = Offset(0);
    dead::visit(
        &mut store.dead.reader(),
        store.ledger.first_open(Book::Letters)..end,
        |letter| {
            tried_until = if letter.was_tried {
                letter.offset + 1
            } else {
                tried_until
            };
            Result::Ok(())
        },
    )?;
    keep_doubt(store, tried_until)?;
    let turn = store.turn();
    for offsets in dead_within(store, end) {
        let mut unread = Keys::of(offsets.clone());
        for (offset, source, message) in read(store, &offsets)? {
            store.gone.evict(offset, &source, message, turn);
        }
        store
            .gone
            .evicted
            .iter()
            .for_each(|letters| unread = unread.without(&Keys::of(letters.offsets())));
        for offsets in unread.runs() {
            discard(store, offsets.clone(), LossCause::DeadLettersFull)?;
        }
    }
    while store.gone.is_crowded() {
        let Some(oldest) = store.gone.evicted.first().map(dead::Evicted::offsets) else {
            break;
        };
        discard_within(store, oldest, LossCause::DeadLettersFull)?;
        store.gone.evicted.remove(0);
    }
    store.save_gone()?;
    store.remove(&store.dead.clone(), Offset(0)..end)
}

/// Counts the evicted letters as lost that the stream no longer has, and forgets those that are
/// done with.
pub fn check_evicted(context: &mut Context, store: &mut Store) -> std::result::Result<(), Trouble> {
    for letters in store.gone.evicted.clone() {
        let stream = context.loader.stream(&letters.source.stream)?;
        // Interest and work-queue streams removed these messages when they were acknowledged.
        let kept = stream.filter(|stream| stream.config.retention == Retention::Limits);
        let first_kept = kept.map_or(u64::MAX, |stream| stream.state.first_seq.0);
        let start = letters.first_offset.0;
        let removed = start..start + letters.sequences.within(0..first_kept).count();
        discard_within(store, removed, LossCause::DeadLettersFull)?;
    }
    store.commit()?;
    let (ledger, count) = (&store.ledger, store.gone.evicted.len());
    store
        .gone
        .evicted
        .retain(|letters| ledger.needs_letters(letters.offsets()));
    if store.gone.evicted.len() < count {
        store.save(Save::Twice)?;
        store.save_gone()?;
    }
    Ok(())
}

/// Gives up those of the letters at `offsets` that are still dead, and counts them as lost.
pub fn discard_within(store: &mut Store, offsets: Range<u64>, cause: LossCause) -> Result<()> {
    for dead in dead_within(store, Offset(offsets.end)) {
        discard(store, dead.start.max(offsets.start)..dead.end, cause)?;
    }
    Ok(())
}

fn discard(store: &mut Store, offsets: Range<u64>, cause: LossCause) -> Result<()> {
    if offsets.is_empty() {
        return Ok(());
    }
    let (mut ends, mut stream, mut named) = (Vec::new(), String::new(), 0);
    for (_, source, message) in read(store, &offsets)? {
        store.gone.discarded.add(message);
        ends.push(message);
        (stream, named) = (source.stream, named + 1);
    }
    for letters in store.gone.evicted.clone() {
        let sequences = letters.sequences_at(offsets.clone());
        store.gone.discarded.add_evicted(&letters, &sequences);
        let bounds = sequences.first().into_iter().chain(sequences.last());
        ends.extend(bounds.map(|sequence| Identity {
            sequence: Sequence(sequence),
            timestamp_ns: 0,
        }));
        if !sequences.is_empty() {
            (stream, named) = (letters.source.stream, named + sequences.count());
        }
    }
    let rows = offsets.end - offsets.start;
    if named < rows {
        // An unreadable letter could be any message received so far, so report the widest range.
        let (tail, first) = (
            store.tail(),
            Identity {
                sequence: Sequence(1),
                timestamp_ns: 0,
            },
        );
        let provenance = Provenance::decode(&tail.source);
        ends.extend([
            first,
            tail.last,
            Identity {
                sequence: provenance.turn.highest,
                ..first
            },
        ]);
        stream = provenance.source.stream;
    }
    store.save_gone()?;
    if cause == LossCause::DeadLettersDropped {
        store.ledger.totals.discarded_rows += rows;
    }
    store
        .ledger
        .change(Book::Letters, offsets, Change::Lose(None, cause));
    store.lose(loss(cause, &stream, rows, &ends));
    Ok(())
}

/// Letters that were refused again lie out of order, so the first and the last are searched for.
fn loss(cause: LossCause, stream: &str, rows: u64, messages: &[Identity]) -> Loss {
    let (first, last) = (
        messages.iter().min().copied(),
        messages.iter().max().copied(),
    );
    Loss {
        cause,
        rows,
        stream: stream.to_owned(),
        first: first.unwrap_or_default(),
        last: last.unwrap_or_default(),
    }
}
