//! The first step of every plan: its rows, from a log or else from the stream.

use std::ops::Range;
use std::sync::Arc;

use spool_wal::{Frame, Group, Identity, Offset, Reader, Sequence, Tail};

use super::Trouble;
use super::batch::{Batch, Gap, Part};
use super::plan::{Extent, Origin};
use crate::jetstream::{self, Connector, JetStream};
use crate::source::Source;

/// What ClickHouse must hold in memory for one block.
const MAX_RAW_BYTES: u64 = 64 << 20;
/// Requests in flight. Each answer may be as large as a message can be.
const FETCH_AT_ONCE: u64 = 16;
/// So that one step stays short, however few of the sequences are ours.
const MAX_FETCHED_SEQUENCES: u64 = 5000;

#[derive(Debug, Clone, Copy)]
pub struct Limit {
    pub rows: u64,
    /// Compressed.
    pub bytes: u64,
}

pub struct Loader {
    log: Cursor,
    dead: Cursor,
    connector: Option<Connector>,
    link: Option<Box<dyn JetStream>>,
}

struct Cursor {
    reader: Reader,
    /// The last frame read. The reader stands just behind it.
    last: Option<Part>,
}

impl Loader {
    pub fn new(log: Reader, dead: Reader, connector: Option<Connector>) -> Self {
        Self {
            log: Cursor { reader: log, last: None },
            dead: Cursor { reader: dead, last: None },
            connector,
            link: None,
        }
    }

    pub fn has_stream(&self) -> bool {
        self.connector.is_some()
    }

    pub fn log_reader(&mut self) -> &mut Reader {
        self.log.last = None;
        &mut self.log.reader
    }

    pub fn take_damage(&mut self) -> Vec<spool_wal::Damage> {
        self.log.reader.take_damage()
    }

    /// Nothing answers the server's pings between calls, so a connection is not kept for long.
    pub fn disconnect(&mut self) {
        self.link = None;
    }

    /// Loads all of `extent`, which must be durable. With a limit, loads at least one key of it, and
    /// either no gap or nothing else.
    pub fn load(&mut self, extent: &Extent, limit: Option<Limit>) -> Result<Batch, Trouble> {
        let mut batch = match &extent.origin {
            Origin::Log => self.log.load(extent.keys.clone(), limit)?,
            Origin::DeadLetters => self.dead.load(extent.keys.clone(), limit)?,
            Origin::Stream { source, left, right } => {
                let mut link = match (self.link.take(), &self.connector) {
                    (Some(link), _) => link,
                    (None, Some(connect)) => connect()?,
                    (None, None) => {
                        return Err(jetstream::Error::passing("these rows can only come from NATS").into());
                    }
                };
                let batch = fetch(&mut *link, source, (*left, *right), extent.keys.clone(), limit)?;
                self.link = Some(link);
                batch
            }
        };
        batch.apply(&extent.rules.parse())?;
        Ok(batch)
    }
}

impl Cursor {
    fn load(&mut self, keys: Range<u64>, limit: Option<Limit>) -> spool_wal::Result<Batch> {
        let mut batch = Batch { range: keys.start..keys.start, ..Batch::default() };
        let mut last =
            self.last.take().filter(|last| (last.keys().start..=last.keys().end).contains(&keys.start));
        match last {
            Some(_) => self.reader.refresh(),
            None => self.reader.seek(Offset(keys.start))?,
        }
        let (mut stored_bytes, mut raw_bytes) = (0, 0);
        while batch.range.end < keys.end {
            let at = batch.range.end;
            while last.as_ref().is_none_or(|last| last.keys().end <= at) {
                let source = last.take().map(|last| (last.frame.source().to_vec(), last.source));
                let Some(frame) = self.reader.next_frame()? else { break };
                let source = source.filter(|(bytes, _)| bytes == frame.source()).map(|(_, source)| source);
                let source = source.unwrap_or_else(|| Arc::new(Source::decode(frame.source())));
                last = Some(Part { frame, source, is_by_sequence: false, unpacked: None });
            }
            let Some(part) = last.as_mut().filter(|part| part.keys().start <= at) else {
                if limit.is_none() || batch.parts.is_empty() {
                    let end = last.as_ref().map_or(keys.end, |next| next.keys().start);
                    let next = last.as_ref().map(|next| (next.frame.first(), next.source.clone()));
                    batch.gaps.push(Gap { keys: at..end, next });
                    batch.range.end = end.min(keys.end);
                }
                if limit.is_none() && batch.range.end < keys.end {
                    continue;
                }
                // The frame beyond a gap may not be durable yet, so it is not kept.
                return Ok(batch);
            };

            let available = part.keys().end.min(keys.end) - at;
            let row_bytes = (part.frame.stored_bytes() as u64).div_ceil(part.frame.count());
            let room = limit.map_or(available, |limit| {
                let by_bytes = limit.bytes.saturating_sub(stored_bytes) / row_bytes;
                let room = limit.rows.saturating_sub(batch.loaded.count()).min(by_bytes);
                if raw_bytes < MAX_RAW_BYTES { room.max(batch.parts.is_empty().into()) } else { 0 }
            });
            // A frame that is split must be unpacked and compressed again, so a good batch rather ends early.
            if room == 0 || room < available && room < batch.loaded.count() / 4 {
                break;
            }
            let rows = room.min(available);
            if rows < part.frame.count() && part.unpacked.is_none() {
                part.unpacked = part.frame.unpack();
            }
            stored_bytes += rows * row_bytes;
            raw_bytes += part.frame.payload_bytes().end - part.frame.payload_bytes().start;
            batch.range.end += rows;
            batch.loaded.add_run(at..at + rows);
            batch.parts.push(part.clone());
        }
        self.last = last;
        Ok(batch)
    }
}

/// Reads messages by sequence, which needs no consumer, and keeps those that are still the ones we took.
fn fetch(
    link: &mut dyn JetStream,
    source: &Source,
    (left, right): (Identity, Identity),
    keys: Range<u64>,
    limit: Option<Limit>,
) -> Result<Batch, Trouble> {
    let mut batch = Batch { range: keys.clone(), ..Batch::default() };
    if source.stream.is_empty() || keys.is_empty() {
        return Ok(batch);
    }
    let Some(stream) = link.stream(&source.stream)? else { return Ok(batch) };
    let witnesses =
        link.messages(&source.stream, &[left.sequence.max(Sequence(1)), right.sequence.max(Sequence(1))])?;
    let found = |index: usize| witnesses.get(index).and_then(Option::as_ref).map(|message| message.identity);
    let is_same_stream = found(1) == Some(right) && left.sequence <= right.sequence;
    // With less than that, a message must be of the right time too. A left side of 0 is not known.
    let is_left_denied = found(0).is_some_and(|identity| identity != left) && left.sequence <= right.sequence;
    let is_right_denied =
        found(1).is_some_and(|identity| identity != right) || right.sequence > stream.state.last_seq;
    // A stream that went back did so after the left side, if it confirms that, and else anywhere.
    let is_left_confirmed = found(0) == Some(left) || left.sequence > right.sequence;
    if !is_same_stream && (is_left_denied && left.timestamp_ns != 0 || is_right_denied && !is_left_confirmed)
    {
        return Ok(batch);
    }
    let earliest_ns = left.timestamp_ns.saturating_add((left.sequence > right.sequence).into());
    let is_ours = |message: &Identity| {
        is_same_stream || (earliest_ns..=right.timestamp_ns).contains(&message.timestamp_ns)
    };

    let (start, end) =
        (keys.start.max(stream.state.first_seq.0).max(1), keys.end.min(stream.state.last_seq.0 + 1));
    let (mut group, mut at) = (Group::default(), start);
    let mut previous_ns = i64::MIN;
    batch.is_forked = is_right_denied;
    if is_right_denied && start > left.sequence.0 + 1 {
        let before = link.messages(&source.stream, &[Sequence(start - 1)])?.pop().flatten();
        previous_ns = before.map_or(previous_ns, |message| message.identity.timestamp_ns);
    }
    'fetch: while at < end {
        let room = limit
            .map_or(FETCH_AT_ONCE, |limit| limit.rows.saturating_sub(group.len() as u64).min(FETCH_AT_ONCE));
        let is_full =
            |limit: Limit| group.raw_bytes() as u64 >= limit.bytes || at - start >= MAX_FETCHED_SEQUENCES;
        if at > start && (room == 0 || limit.is_some_and(is_full)) {
            batch.range.end = at;
            break;
        }
        let sequences: Vec<_> = (at..end.min(at + room.max(1))).map(Sequence).collect();
        for (message, sequence) in link.messages(&source.stream, &sequences)?.iter().zip(&sequences) {
            let message = message.as_ref().filter(|message| message.identity.sequence == *sequence);
            if let Some(message) = message.filter(|_| is_right_denied) {
                // The clock steps back where the stream did.
                if std::mem::replace(&mut previous_ns, message.identity.timestamp_ns) > previous_ns {
                    break 'fetch;
                }
            }
            if let Some(message) = message
                .filter(|message| is_ours(&message.identity) && source.takes(message.subject.as_bytes()))
            {
                group.push(&message.record());
                batch.loaded.add(sequence.0);
            }
        }
        at += sequences.len() as u64;
    }
    if !group.is_empty() {
        let frame = Frame::pack(&group, &[], &Tail::default())?;
        batch.parts.push(Part {
            frame,
            source: Arc::new(source.clone()),
            is_by_sequence: true,
            unpacked: None,
        });
    }
    Ok(batch)
}

/// One side of a gap.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub identity: Identity,
    pub source: &'a Source,
    /// Whether that message was itself in the gap.
    pub is_inside: bool,
}

/// Names a gap's messages in the stream, by the identities on either side.
pub fn locate(gap: &Range<u64>, left: Option<Side<'_>>, right: Side<'_>) -> (Origin, Range<u64>) {
    let end = right.identity.sequence.0.saturating_add(right.is_inside.into());
    let is_first_of_stream = left.map_or(gap.start == 0, |left| left.source.stream != right.source.stream);
    let left = left.filter(|_| !is_first_of_stream);
    let start = match left {
        Some(left) if left.identity.sequence.0 + u64::from(!left.is_inside) < end => {
            left.identity.sequence.0 + u64::from(!left.is_inside)
        }
        None if is_first_of_stream && right.source.start.0 < end => right.source.start.0,
        // The stream went back within the gap, or its left side is gone: count backwards.
        _ => end.saturating_sub(gap.end - gap.start),
    };
    let left = left.map(|left| left.identity).unwrap_or_default();
    (Origin::Stream { source: right.source.clone(), left, right: right.identity }, start..end)
}
