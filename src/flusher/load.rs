//! The first step of every plan: its rows, from a log or else from the stream.

use std::ops::Range;
use std::sync::Arc;

use spool_wal::{Frame, Group, Offset, Reader, Tail};

use super::batch::{Batch, Gap, Part};
use super::dead::{self, Evicted};
use super::extent::{Extent, Origin};
use super::fetch::fetch;
use super::keys::Keys;
use super::pace::Limit;
use super::stretch::{Beyond, Edge};
use super::trouble::Trouble;
use crate::jetstream::{self, Connector, JetStream, StreamInfo};
use crate::source::{Provenance, Turn};

/// What ClickHouse must hold in memory for one block.
const MAX_RAW_BYTES: u64 = 64 << 20;
/// A frame up to this size is worth keeping while there is nothing to do, to spare the next load a
/// seek.
const IDLE_FRAME_BYTES: u64 = 256 << 10;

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
            log: Cursor {
                reader: log,
                last: None,
            },
            dead: Cursor {
                reader: dead,
                last: None,
            },
            connector,
            link: None,
        }
    }

    pub fn has_stream(&self) -> bool {
        self.connector.is_some()
    }

    pub fn take_damage(&mut self) -> Vec<spool_wal::Damage> {
        self.log.reader.take_damage()
    }

    /// Whether it has stepped over a page that is set aside, since it was last asked.
    pub fn has_skipped_pages(&mut self) -> bool {
        let in_log = self.log.reader.take_unread();
        let in_dead_letters = self.dead.reader.take_unread();
        !in_log.is_empty() || !in_dead_letters.is_empty()
    }

    /// Lets go of what is kept only for the next load: a large frame, and the connection, since
    /// nothing answers the server's pings between calls.
    pub fn disconnect(&mut self) {
        self.link = None;
        for cursor in [&mut self.log, &mut self.dead] {
            cursor
                .last
                .take_if(|last| last.payload_bytes() > IDLE_FRAME_BYTES);
        }
    }

    /// Loads all of `extent`, which must be durable. With a limit, loads at least one key of it,
    /// and either no gap or nothing else. `evicted` are the dead letters that only the stream has.
    pub fn load(
        &mut self,
        extent: &Extent,
        limit: Option<Limit>,
        evicted: &[Evicted],
    ) -> Result<Batch, Trouble> {
        let keys = extent.keys.clone();
        let mut batch = match &extent.origin {
            Origin::Log => self.log.load(keys, limit)?,
            Origin::DeadLetters => match evicted
                .iter()
                .find(|letters| letters.offsets().end > keys.start)
            {
                Some(letters) if letters.first_offset.0 <= keys.start => {
                    self.load_evicted(letters, keys, limit)?
                }
                Some(later) => self
                    .dead
                    .load(keys.start..keys.end.min(later.first_offset.0), limit)?,
                None => self.dead.load(keys, limit)?,
            },
            Origin::Stream {
                source,
                left,
                right,
            } => {
                let mut batch = self.with_stream(|link| {
                    fetch(
                        link,
                        source,
                        (*left, *right),
                        &Keys::of(keys.clone()),
                        limit,
                    )
                })?;
                batch.range = if keys.is_empty() { keys } else { batch.range };
                batch
            }
        };
        batch.apply(&extent.rules, limit.map_or(u64::MAX, |limit| limit.rows))?;
        Ok(batch)
    }

    /// `None` if there is no such stream.
    pub fn stream(&mut self, name: &str) -> Result<Option<StreamInfo>, Trouble> {
        self.with_stream(|link| Ok(link.stream(name)?))
    }

    fn with_stream<T>(
        &mut self,
        ask: impl FnOnce(&mut dyn JetStream) -> Result<T, Trouble>,
    ) -> Result<T, Trouble> {
        let mut link = match (self.link.take(), &self.connector) {
            (Some(link), _) => link,
            (None, Some(connect)) => connect()?,
            (None, None) => {
                return Err(jetstream::Error::passing("these rows can only come from NATS").into());
            }
        };
        let answer = ask(&mut *link)?;
        self.link = Some(link);
        Ok(answer)
    }

    /// Fetches the first of `keys`, and gives them their offsets again: a run of letters, or else a
    /// gap.
    fn load_evicted(
        &mut self,
        letters: &Evicted,
        keys: Range<u64>,
        limit: Option<Limit>,
    ) -> Result<Batch, Trouble> {
        let wanted = letters.sequences_at(keys.clone());
        let fetched =
            self.with_stream(|link| fetch(link, &letters.source, letters.ends, &wanted, limit))?;
        let asked = wanted.within(0..fetched.range.end);
        // Where the stream has gone back among them, newer messages would pass for ours and hide
        // the loss.
        let has = |sequence| fetched.loaded.contains(sequence) && !fetched.is_forked;
        let is_there = asked.first().is_some_and(has);
        let alike: Keys = asked
            .iter()
            .take_while(|sequence| has(*sequence) == is_there)
            .collect();
        let range = keys.start..keys.start + alike.count();
        if !is_there {
            return Ok(Batch {
                gaps: vec![Gap {
                    keys: range.clone(),
                    next: None,
                }],
                range,
                ..Batch::default()
            });
        }
        let mut group = Group::default();
        fetched.collect(&alike, true, |_, row| group.push(&row.record))?;
        let frame = Frame::pack(
            &group,
            &[],
            &Tail {
                end: Offset(range.start),
                ..Tail::default()
            },
        )?;
        let source = Arc::new(letters.source.clone());
        let part = Part {
            frame,
            source,
            turn: Turn::default(),
            is_by_sequence: false,
            unpacked: None,
        };
        Ok(Batch {
            parts: vec![part],
            loaded: Keys::of(range.clone()),
            range,
            ..Batch::default()
        })
    }
}

impl Cursor {
    fn load(&mut self, keys: Range<u64>, limit: Option<Limit>) -> spool_wal::Result<Batch> {
        let mut batch = Batch {
            range: keys.start..keys.start,
            ..Batch::default()
        };
        let mut last = self
            .last
            .take()
            .filter(|last| (last.keys().start..=last.keys().end).contains(&keys.start));
        match last {
            Some(_) => self.reader.refresh(),
            None => self.reader.seek(Offset(keys.start))?,
        }
        let (mut stored_bytes, mut raw_bytes) = (0, 0);
        while batch.range.end < keys.end {
            // The next frame would be read only to be kept for later, and it may be large.
            if limit.is_some_and(|limit| stored_bytes >= limit.bytes) && !batch.parts.is_empty() {
                break;
            }
            let at = batch.range.end;
            while last.as_ref().is_none_or(|last| last.keys().end <= at) {
                // The earlier frame may be large, so it goes before the next is read.
                let earlier = last
                    .take()
                    .map(|part| (part.frame.source().to_vec(), part.source, part.turn));
                let Some(frame) = self.reader.next_frame()? else {
                    break;
                };
                if dead::has_only_identities(&frame) {
                    continue;
                }
                let (source, turn) = match earlier {
                    Some((encoded, source, turn)) if encoded == frame.source() => (source, turn),
                    _ => {
                        let Provenance { source, turn, .. } = Provenance::decode(frame.source());
                        (Arc::new(source), turn)
                    }
                };
                last = Some(Part {
                    frame,
                    source,
                    turn,
                    is_by_sequence: false,
                    unpacked: None,
                });
            }
            let Some(part) = last.as_mut().filter(|part| part.keys().start <= at) else {
                if limit.is_none() || batch.parts.is_empty() {
                    let end = last.as_ref().map_or(keys.end, |next| next.keys().start);
                    let next = last.as_ref().map(|next| Beyond {
                        // A frame with no records repeats the last record before it.
                        edge: Edge {
                            identity: next.frame.first(),
                            is_inside: next.frame.count() == 0,
                        },
                        source: (*next.source).clone(),
                        turn: next.turn,
                    });
                    batch.gaps.push(Gap {
                        keys: at..end,
                        next,
                    });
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
                let room = limit
                    .rows
                    .saturating_sub(batch.loaded.count())
                    .min(by_bytes);
                if raw_bytes < MAX_RAW_BYTES {
                    room.max(batch.parts.is_empty().into())
                } else {
                    0
                }
            });
            // A frame that is split must be unpacked and compressed again, so a good batch rather
            // ends early.
            let splits_for_little = room < available && room < batch.loaded.count() / 4;
            if room == 0 || splits_for_little {
                break;
            }
            let rows = room.min(available);
            if rows < part.frame.count() && part.unpacked.is_none() {
                part.unpacked = part.frame.unpack();
            }
            stored_bytes += rows * row_bytes;
            raw_bytes += part.payload_bytes();
            batch.range.end += rows;
            batch.loaded.add_run(at..at + rows);
            batch.parts.push(part.clone());
        }
        self.last = last;
        self.reader.refresh();
        Ok(batch)
    }
}
