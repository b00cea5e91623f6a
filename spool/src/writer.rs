//! Appending to a log.

use std::sync::Arc;

use crate::disk::{self, Durability, PAGE_BYTES};
use crate::error::{Doing, Error, Result};
use crate::frame::{Frame, Tail};
use crate::group::Group;
use crate::log::Log;
use crate::recovery::{End, Last};
use crate::segment::{self, Segment};

/// The first write to a preallocated page also costs a journal commit. Small frames share that cost
/// by zeroing this much ahead at once.
const ZERO_AHEAD_BYTES: u64 = 128 << 10;

/// Payloads of this size get a write of their own, which costs less than a copy of them.
const UNCOPIED_BYTES: usize = 256 << 10;

/// Proof that all that the log holds is durable. Only a [`Writer`] can make one.
#[derive(Debug)]
pub struct Synced(());

/// Appends to a log. There is one at a time.
pub struct Writer {
    log: Arc<Log>,
    tail: Tail,
    /// `None` if the next frame must begin a segment.
    active: Option<Active>,
    next_number: u64,
    poisoned: bool,
    cut_tail: bool,
}

#[derive(Clone, Copy)]
struct Active {
    segment: Segment,
    position: u64,
    written_end: u64,
}

impl Writer {
    /// Recovers `log`, which is known to have reached `named` at some time. Needs no free space.
    ///
    /// Should it fail while writing, [`Log::tail`] still tells how much can safely be read.
    pub fn open(log: Arc<Log>, named: &Tail) -> Result<Self> {
        let end = End::find(&log, named)?;
        end.repair(&log)?;
        let mut writer = Self {
            log,
            tail: end.tail.clone(),
            active: None,
            next_number: end.next_number,
            poisoned: false,
            cut_tail: end.is_torn(),
        };
        if let Some(last) = &end.last {
            writer.rewrite_end(last, end.zero_until())?;
        }
        if end.last.is_some() || writer.cut_tail {
            writer.log.sync_dir()?;
        }
        writer.log.state().tail = Some(writer.tail.clone());
        Ok(writer)
    }

    /// After a failed sync the page cache still shows the last frame, though the disk may not have
    /// it. With no `zero_until`, what follows the frame is left as it is.
    fn rewrite_end(
        &mut self,
        Last {
            frame,
            segment,
            end,
        }: &Last,
        zero_until: Option<u64>,
    ) -> Result<()> {
        self.write_frame(
            frame,
            *segment,
            end - frame.stored_bytes() as u64,
            zero_until.unwrap_or(*end),
        )?;
        self.active = zero_until.map(|written_end| Active {
            segment: *segment,
            position: *end,
            written_end,
        });
        Ok(())
    }

    /// Whether recovery cut something off the end.
    pub fn cut_tail(&self) -> bool {
        self.cut_tail
    }

    /// Where the log ends.
    pub fn tail(&self) -> &Tail {
        &self.tail
    }

    /// For when there is nothing to append.
    pub fn synced(&self) -> Result<Synced> {
        if self.poisoned {
            Err(Error::Poisoned)
        } else {
            Ok(Synced(()))
        }
    }

    /// Writes `group` as one frame, and syncs it.
    ///
    /// `note` is told whether the frame opens a segment. Earlier segments may be deleted after
    /// that, so such a note should repeat whatever must outlive them.
    ///
    /// If the error [is full](Error::is_full), nothing was written. Any other is final for this
    /// writer.
    pub fn append(
        &mut self,
        group: &Group,
        source: &[u8],
        note: impl Fn(bool) -> Vec<u8>,
    ) -> Result<Synced> {
        self.synced()?;
        let mut frame = Frame::pack(group, source, &self.tail)?;
        frame.set_note(&note(false));
        let fits =
            |active: &Active| active.position + frame.stored_bytes() as u64 <= active.segment.bytes;
        let active = match self.active.filter(fits) {
            Some(active) => active,
            None => {
                frame.set_note(&note(true));
                self.allocate(frame.stored_bytes() as u64)?
            }
        };
        let Active {
            segment,
            position,
            mut written_end,
        } = active;
        let end = position + frame.stored_bytes() as u64;
        let mut zero_until = end;
        if end > written_end && frame.stored_bytes() < 4 * PAGE_BYTES {
            zero_until = end.next_multiple_of(ZERO_AHEAD_BYTES).min(segment.bytes);
            written_end = zero_until;
        }

        self.poisoned = true;
        self.write_frame(&frame, segment, position, zero_until)?;
        let opens_segment = position == segment::HEADER_BYTES;
        if opens_segment {
            self.log.sync_dir()?;
        }
        self.poisoned = false;

        self.active = Some(Active {
            segment,
            position: end,
            written_end,
        });
        self.next_number = segment.number + 1;
        self.tail = frame.tail();
        let mut state = self.log.state();
        state.segments.extend(opens_segment.then_some(segment));
        state.tail = Some(self.tail.clone());
        Ok(Synced(()))
    }

    fn allocate(&self, frame_bytes: u64) -> Result<Active> {
        // A limit that was lowered for a time may make the log full, but says nothing of what can
        // ever fit.
        let (room_bytes, mut limits) = (self.log.max_bytes(), self.log.limits());
        limits.max_bytes = limits.max_bytes.max(room_bytes);
        let bytes = fitted_bytes(limits.segment_bytes, frame_bytes);
        // The newest segment is never deleted. One that was made under a higher limit and leaves no
        // room for another must be given a successor all the same, or it would stay for ever.
        let newest_bytes = self
            .log
            .state()
            .segments
            .back()
            .map_or(0, |newest| newest.bytes);
        let is_outsized = newest_bytes + limits.segment_bytes > limits.max_bytes;
        let counted_bytes = if is_outsized {
            limits.segment_bytes
        } else {
            newest_bytes
        };
        if counted_bytes + bytes > limits.max_bytes {
            return Err(Error::NeverFits { bytes: frame_bytes });
        }
        let older_bytes = self.log.used_bytes().saturating_sub(newest_bytes);
        let is_full =
            older_bytes + counted_bytes + bytes > room_bytes || is_outsized && older_bytes > 0;
        self.log.state().refused_bytes = is_full.then_some(bytes);
        if is_full {
            return Err(Error::Full);
        }
        let segment = Segment {
            number: self.next_number,
            first_offset: self.tail.end,
            bytes,
        };
        let path = segment.path(&self.log.dir);
        if let Err(error) = disk::allocate(&*self.log.disk, &path, bytes) {
            self.log.remove_file(&path)?;
            return Err(error);
        }
        Ok(Active {
            segment,
            position: segment::HEADER_BYTES,
            written_end: 0,
        })
    }

    fn write_frame(
        &self,
        frame: &Frame,
        segment: Segment,
        position: u64,
        zero_until: u64,
    ) -> Result<()> {
        let path = segment.path(&self.log.dir);
        let write = |at, bytes: &[u8], durability| {
            self.log
                .disk
                .write(&path, at, bytes, durability)
                .doing("write", &path)
        };
        let mut buffer = Vec::new();
        let mut start = position;
        if position == segment::HEADER_BYTES {
            start = 0;
            segment::write_header(&mut buffer);
        }
        frame.write_front(segment.place(position), &mut buffer);
        let payloads = frame.stored_payloads();
        if payloads.len() < UNCOPIED_BYTES {
            buffer.extend_from_slice(payloads);
        } else {
            for piece in [&buffer[..], payloads] {
                write(start, piece, Durability::Cached)?;
                start += piece.len() as u64;
            }
            buffer.clear();
        }
        buffer.resize((zero_until - start) as usize, 0);
        write(start, &buffer, Durability::Synced)
    }
}

/// The size of a segment that opens with a frame of `frame_bytes`. Those that follow tend to be
/// alike, and a remainder too small for one of them would be wasted.
fn fitted_bytes(usual_bytes: u64, frame_bytes: u64) -> u64 {
    let in_pages = |frames_bytes: u64| {
        (segment::HEADER_BYTES + frames_bytes).next_multiple_of(PAGE_BYTES as u64)
    };
    let whole_frames = usual_bytes / frame_bytes * frame_bytes;
    in_pages(whole_frames + usual_bytes / 64)
        .min(usual_bytes)
        .max(in_pages(frame_bytes))
}
