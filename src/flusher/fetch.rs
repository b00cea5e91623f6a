//! Reading rows from the stream that the log no longer has.

use std::sync::Arc;

use spool_wal::{Frame, Group, Identity, Sequence, Tail};

use super::batch::{Batch, Part};
use super::keys::Keys;
use super::pace::Limit;
use super::trouble::Trouble;
use crate::jetstream::{self, JetStream, Retention};
use crate::source::{Source, Turn};

/// Requests in flight. Each answer may be as large as a message can be.
const FETCH_AT_ONCE: u64 = 16;
/// So that one step stays short, however few of the sequences are ours.
const MAX_FETCHED_SEQUENCES: u64 = 5000;

/// How the stream's present history compares with the one that spool read.
#[derive(Clone, Copy, PartialEq)]
enum History {
    Same,
    /// The message at the right edge is gone, so a message counts only if its timestamp lies
    /// between those of the edges.
    Unproven,
    /// It went back somewhere after the left edge.
    Forked,
    /// It was recreated, or went back behind the left edge. None of its messages counts.
    Different,
}

/// Asks the stream about the messages at either edge. A left edge of time 0 is not known.
fn compare_edges(
    link: &mut dyn JetStream,
    stream: &str,
    stream_end: Sequence,
    (left, right): (Identity, Identity),
) -> jetstream::Result<History> {
    let at_edges = link.messages(
        stream,
        &[left, right].map(|edge| edge.sequence.max(Sequence(1))),
    )?;
    let found = |index: usize| {
        at_edges
            .get(index)
            .and_then(Option::as_ref)
            .map(|message| message.identity)
    };
    let is_ascending = left.sequence <= right.sequence;
    let is_left_denied = found(0).is_some_and(|identity| identity != left) && is_ascending;
    let is_left_confirmed = found(0) == Some(left) || !is_ascending;
    let is_right_denied =
        found(1).is_some_and(|identity| identity != right) || right.sequence > stream_end;
    let differs_at_left = is_left_denied && left.timestamp_ns != 0;
    let matches_nowhere = is_right_denied && !is_left_confirmed;
    Ok(if found(1) == Some(right) && is_ascending {
        History::Same
    } else if differs_at_left || matches_nowhere {
        History::Different
    } else if is_right_denied {
        History::Forked
    } else {
        History::Unproven
    })
}

/// Reads messages by sequence, which needs no consumer, and keeps those that are still the ones we
/// took.
pub fn fetch(
    link: &mut dyn JetStream,
    source: &Source,
    (left, right): (Identity, Identity),
    wanted: &Keys,
    limit: Option<Limit>,
) -> Result<Batch, Trouble> {
    let keys = wanted.first().unwrap_or(0)..wanted.last().map_or(0, |last| last + 1);
    let mut batch = Batch {
        range: keys.clone(),
        ..Batch::default()
    };
    if source.stream.is_empty() || keys.is_empty() {
        return Ok(batch);
    }
    let Some(stream) = link.stream(&source.stream)? else {
        return Ok(batch);
    };
    let history = compare_edges(link, &source.stream, stream.state.last_seq, (left, right))?;
    if history == History::Different {
        return Ok(batch);
    }
    let earliest_ns = left
        .timestamp_ns
        .saturating_add((left.sequence > right.sequence).into());
    let is_ours = |message: &Identity| {
        history == History::Same
            || (earliest_ns..=right.timestamp_ns).contains(&message.timestamp_ns)
    };

    let start = keys.start.max(stream.state.first_seq.0).max(1);
    let end = keys.end.min(stream.state.last_seq.0 + 1);
    let (mut group, mut asked) = (Group::default(), 0);
    let wanted = wanted.within(start..end);
    let mut rest = wanted.iter().peekable();
    let mut previous_ns = i64::MIN;
    batch.is_forked = history == History::Forked;
    batch.is_judged_by_time = history != History::Same;
    let has_removed = stream.state.first_seq.0 > keys.start || stream.state.num_deleted > 0;
    batch.may_have_untaken = stream.config.retention == Retention::Interest && has_removed;
    if batch.is_forked && start > left.sequence.0 + 1 {
        let before = link
            .messages(&source.stream, &[Sequence(start - 1)])?
            .pop()
            .flatten();
        previous_ns = before.map_or(previous_ns, |message| message.identity.timestamp_ns);
    }
    'fetch: while let Some(&at) = rest.peek() {
        let room = limit.map_or(FETCH_AT_ONCE, |limit| {
            limit
                .rows
                .saturating_sub(group.len() as u64)
                .min(FETCH_AT_ONCE)
        });
        let is_full = |limit: Limit| {
            group.raw_bytes() as u64 >= limit.bytes || asked >= MAX_FETCHED_SEQUENCES
        };
        if asked > 0 && (room == 0 || limit.is_some_and(is_full)) {
            batch.range.end = at;
            break;
        }
        let sequences: Vec<_> = rest
            .by_ref()
            .take(room.max(1) as usize)
            .map(Sequence)
            .collect();
        for (message, sequence) in link
            .messages(&source.stream, &sequences)?
            .iter()
            .zip(&sequences)
        {
            let message = message
                .as_ref()
                .filter(|message| message.identity.sequence == *sequence);
            if let Some(message) = message.filter(|_| batch.is_forked) {
                // The clock steps back where the stream did.
                if std::mem::replace(&mut previous_ns, message.identity.timestamp_ns) > previous_ns
                {
                    break 'fetch;
                }
            }
            if let Some(message) = message.filter(|message| {
                is_ours(&message.identity) && source.takes(message.subject.as_bytes())
            }) {
                group.push(&message.record());
                batch.loaded.add(sequence.0);
            }
        }
        asked += sequences.len() as u64;
    }
    if !group.is_empty() {
        let frame = Frame::pack(&group, &[], &Tail::default())?;
        batch.parts.push(Part {
            frame,
            source: Arc::new(source.clone()),
            turn: Turn::default(),
            is_by_sequence: true,
            unpacked: None,
        });
    }
    Ok(batch)
}
