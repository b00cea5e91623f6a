//! Recovering a log, and appending to it.
//!
//! # Recovery
//! Only one frame is ever unsynced, so only the end of the log needs a decision.
//!
//! | Case | Found | Done |
//! |---|---|---|
//! | A | Zeros after the last good frame | Go on from there. |
//! | B | Other bytes after it | A torn write, or damage that looks the same: copy, zero, report the cut. |
//! | C | Later segments with no good frame | An unfinished roll: copy what they hold, delete them. |
//! | D | The log ends below the checkpoint's tail | Damage: go on from that tail, and leave a gap in offsets. |
//! | E | Bad bytes before the last good frame | Damage: left for readers, who step over it. |
//!
//! In every case the last good frame is written and synced again. After a failed sync the page cache
//! still shows it, though the disk may not have it.

use std::sync::Arc;

use crate::disk::{self, Durability, PAGE_BYTES};
use crate::error::{Doing, Error, Result};
use crate::frame::{Frame, Tail};
use crate::group::Group;
use crate::log::Log;
use crate::reader::Damage;
use crate::segment::{self, Segment};

/// The first write to a preallocated page also costs a journal commit. Small frames share that cost
/// by zeroing this much ahead at once.
const ZERO_AHEAD_BYTES: u64 = 128 << 10;

/// Proof that all that the log holds is durable. Only a [`Writer`] can make one.
#[derive(Debug)]
pub struct Synced(());

/// Appends to a log. There is one at a time.
pub struct Writer {
    log: Arc<Log>,
    tail: Tail,
    active: Option<Active>,
    buffer: Vec<u8>,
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
        let mut reader = log.reader();
        let mut segments = reader.segments()?.to_vec();
        let (mut unfinished, mut last, mut before_last) = (Vec::new(), None, None);
        while let (None, Some(&segment)) = (&last, segments.last()) {
            reader.seek_segment(segment);
            while let Some(frame) = reader.next_frame()? {
                before_last = last.replace((frame, reader.place())).map(|(frame, _)| frame);
            }
            if last.is_none() {
                unfinished.extend(segments.pop());
            }
        }
        let last = last.and_then(|(frame, place)| Some((frame, place?)));
        let mut damage = reader.take_damage();
        damage.extend(reader.unfinished().cloned());
        let end = last.as_ref().map(|(_, (segment, position))| (segment.number, *position));
        damage.retain(|bad| Some((bad.segment.number, bad.bytes.start)) >= end);

        let named = log.tail().filter(|known| known.end > named.end).unwrap_or_else(|| named.clone());
        let at_least_named = |frame: Option<&Frame>| {
            frame.map(Frame::tail).filter(|tail| tail.end >= named.end).unwrap_or_else(|| named.clone())
        };
        let tail = at_least_named(last.as_ref().map(|(frame, _)| frame));
        let mut state = log.state();
        state.segments = segments.into();
        state.tail = Some(at_least_named(before_last.as_ref()));
        drop(state);

        damage.iter().for_each(|bad| log.keep_evidence(bad));
        for segment in &unfinished {
            log.remove_file(&segment.path(&log.dir))?;
        }
        let cut_tail = !damage.is_empty() || !unfinished.is_empty();
        let mut writer = Self { log, tail, active: None, buffer: Vec::new(), poisoned: false, cut_tail };
        if let Some((frame, (segment, end))) = last {
            writer.rewrite_end(&frame, segment, end, &damage)?;
        }
        if writer.active.is_some() || cut_tail {
            writer.log.sync_dir()?;
        }
        writer.log.state().tail = Some(writer.tail.clone());
        Ok(writer)
    }

    fn rewrite_end(&mut self, last: &Frame, segment: Segment, end: u64, damage: &[Damage]) -> Result<()> {
        let torn_ends = damage.iter().filter(|bad| bad.segment == segment).map(|bad| bad.bytes.end);
        let zero_until = torn_ends.max().unwrap_or(end).min(segment.bytes).max(end);
        self.write_frame(last, segment, end - last.stored_bytes() as u64, zero_until)?;
        self.active = Some(Active { segment, position: end, written_end: zero_until });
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
        if self.poisoned { Err(Error::Poisoned) } else { Ok(Synced(())) }
    }

    /// Writes `group` as one frame, and syncs it.
    ///
    /// `note` is told whether the frame opens a segment. Earlier segments may be deleted after that,
    /// so such a note should repeat whatever must outlive them.
    ///
    /// If the error [is full](Error::is_full), nothing was written. Any other is final for this writer.
    pub fn append(&mut self, group: &Group, source: &[u8], note: impl Fn(bool) -> Vec<u8>) -> Result<Synced> {
        self.synced()?;
        let mut frame = Frame::pack(group, source, &self.tail)?;
        frame.set_note(&note(false));
        let fits = |active: &Active| active.position + frame.stored_bytes() as u64 <= active.segment.bytes;
        let active = match self.active.filter(fits) {
            Some(active) => active,
            None => {
                frame.set_note(&note(true));
                self.allocate(frame.stored_bytes() as u64)?
            }
        };
        let Active { segment, position, mut written_end } = active;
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

        self.active = Some(Active { segment, position: end, written_end });
        self.tail = frame.tail();
        let mut state = self.log.state();
        state.segments.extend(opens_segment.then_some(segment));
        state.tail = Some(self.tail.clone());
        Ok(Synced(()))
    }

    fn allocate(&self, frame_bytes: u64) -> Result<Active> {
        let limits = self.log.limits();
        let bytes = fitted_bytes(limits.segment_bytes, frame_bytes);
        // The newest segment is never deleted. One that was made under a higher limit and leaves no
        // room for another must be given a successor all the same, or it would stay for ever.
        let newest_bytes = self.active.map_or(0, |active| active.segment.bytes);
        let is_outsized = newest_bytes + limits.segment_bytes > limits.max_bytes;
        let counted_bytes = if is_outsized { limits.segment_bytes } else { newest_bytes };
        if counted_bytes + bytes > limits.max_bytes {
            return Err(Error::NeverFits { bytes: frame_bytes });
        }
        let older_bytes = self.log.used_bytes().saturating_sub(newest_bytes);
        if older_bytes + counted_bytes + bytes > limits.max_bytes || is_outsized && older_bytes > 0 {
            return Err(Error::Full);
        }
        let number = self.active.map_or(0, |active| active.segment.number + 1);
        let segment = Segment { number, first_offset: self.tail.end, bytes };
        let path = segment.path(&self.log.dir);
        if let Err(error) = disk::allocate(&*self.log.disk, &path, bytes) {
            self.log.remove_file(&path)?;
            return Err(error);
        }
        Ok(Active { segment, position: segment::HEADER_BYTES, written_end: 0 })
    }

    fn write_frame(&mut self, frame: &Frame, segment: Segment, position: u64, zero_until: u64) -> Result<()> {
        self.buffer.clear();
        let start = if position == segment::HEADER_BYTES { 0 } else { position };
        if start == 0 {
            segment::write_header(&mut self.buffer);
        }
        frame.write(segment.place(position), &mut self.buffer);
        self.buffer.resize((zero_until - start) as usize, 0);
        let path = segment.path(&self.log.dir);
        self.log.disk.write(&path, start, &self.buffer, Durability::Synced).doing("write", &path)
    }
}

/// The size of a segment that opens with a frame of `frame_bytes`. Those that follow tend to be alike,
/// and a remainder too small for one of them would be wasted.
fn fitted_bytes(usual_bytes: u64, frame_bytes: u64) -> u64 {
    let in_pages =
        |frames_bytes: u64| (segment::HEADER_BYTES + frames_bytes).next_multiple_of(PAGE_BYTES as u64);
    let whole_frames = usual_bytes / frame_bytes * frame_bytes;
    in_pages(whole_frames + usual_bytes / 64).min(usual_bytes).max(in_pages(frame_bytes))
}
