//! The first step of every plan: its rows, from a log or else from the stream.

use std::ops::Range;
use std::sync::Arc;

use spool_wal::{Offset, Reader};

use super::Trouble;
use super::batch::{Batch, Gap, Part};
use super::fetch::fetch;
use super::plan::{Extent, Origin};
use crate::jetstream::{self, Connector, JetStream};
use crate::source::Source;

/// What ClickHouse must hold in memory for one block.
const MAX_RAW_BYTES: u64 = 64 << 20;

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

    /// Whether it has stepped over a page that is set aside, since it was last asked.
    pub fn has_skipped_pages(&mut self) -> bool {
        [&mut self.log, &mut self.dead].map(|cursor| cursor.reader.take_unread().is_empty()) != [true; 2]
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
            raw_bytes += part.payload_bytes();
            batch.range.end += rows;
            batch.loaded.add_run(at..at + rows);
            batch.parts.push(part.clone());
        }
        self.last = last;
        Ok(batch)
    }
}
