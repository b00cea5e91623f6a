//! Reading frames in order, past damage, while a writer appends and segments are deleted.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;

use crate::FORMAT_VERSION;
use crate::disk::Disk;
use crate::error::{Doing, Error, Result};
use crate::frame::{self, Frame, Header};
use crate::marker::Markers;
use crate::record::{Offset, Sequence};
use crate::segment::{self, Segment};
use crate::unreadable::{self, Skip};

const WINDOW_BYTES: usize = 64 << 10;
const MAX_DAMAGE_REPORTS: usize = 1000;

/// Bytes that should have been frames.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Damage {
    /// The file that they lie in.
    pub segment: Segment,
    /// Where in it.
    pub bytes: Range<u64>,
}

/// Yields each good frame. What is missing shows as a gap between their offsets.
pub struct Reader {
    disk: Arc<dyn Disk>,
    dir: PathBuf,
    /// As last listed: later ones may exist by now, and these may be gone.
    segments: Vec<Segment>,
    markers: Markers,
    /// How often the log has been cut in this process, and how often when it was last listed.
    cuts: (Arc<AtomicU64>, u64),
    ends_in_cut: bool,
    ignores_cuts: bool,
    skip: Skip,
    current: Option<Segment>,
    position: u64,
    /// Frames that end at or before this are passed over.
    wanted: Option<Offset>,
    window: Bytes,
    window_position: u64,
    damage: Vec<Damage>,
    unfinished: Option<Damage>,
    unread: Vec<Damage>,
}

#[expect(
    clippy::large_enum_variant,
    reason = "it is only returned, and a box would cost each frame an allocation"
)]
enum Found {
    Frame(Frame),
    Unwanted { next: u64 },
    Nothing { search_from: u64 },
}

impl Reader {
    /// Starts at the log's first frame.
    pub fn new(disk: Arc<dyn Disk>, dir: &Path) -> Self {
        Self {
            disk,
            dir: dir.to_owned(),
            segments: Vec::new(),
            markers: Markers::default(),
            cuts: Default::default(),
            ends_in_cut: false,
            ignores_cuts: false,
            skip: Skip::SetAside,
            current: None,
            position: 0,
            wanted: None,
            window: Bytes::new(),
            window_position: 0,
            damage: Vec::new(),
            unfinished: None,
            unread: Vec::new(),
        }
    }

    /// Steps over every page that fails to read, set aside or not. For one who only looks, and says
    /// [what was left out](Self::take_unread).
    pub fn past_read_errors(self) -> Self {
        Self {
            skip: Skip::Any,
            ..self
        }
    }

    /// Lists the segments again whenever `cuts` has changed.
    pub(crate) fn watching(self, cuts: &Arc<AtomicU64>) -> Self {
        Self {
            cuts: (cuts.clone(), cuts.load(Ordering::SeqCst)),
            ..self
        }
    }

    /// Takes a log that was cut as it lies on disk, with the frames that are no part of it.
    pub(crate) fn ignoring_cuts(self) -> Self {
        Self {
            ignores_cuts: true,
            ..self
        }
    }

    /// Lists the segments afresh.
    pub fn segments(&mut self) -> Result<&[Segment]> {
        let cuts = self.cuts.0.load(Ordering::SeqCst);
        let files = self.disk.list(&self.dir).doing("list", &self.dir)?;
        self.cuts.1 = cuts;
        self.markers = if self.ignores_cuts {
            Markers::default()
        } else {
            Markers::among(&files)
        };
        self.segments = Segment::among(&files);
        self.ends_in_cut = self
            .segments
            .last()
            .is_some_and(|last| self.markers.cut(&last.name()).is_some());
        self.segments
            .retain(|segment| segment.is_in_log(&self.markers));
        Ok(&self.segments)
    }

    /// Whether, as it was last [listed](Self::segments), the log's end could not be read and
    /// nothing had been appended since.
    pub fn ends_in_cut(&self) -> bool {
        self.ends_in_cut
    }

    /// What [`Log::owed`](crate::Log::owed) was, as it was last listed.
    pub fn owed(&self) -> Vec<Range<Sequence>> {
        self.markers.owed()
    }

    /// The first offset that the log has used twice, because recovery could not read its end.
    pub fn first_cut(&self) -> Result<Option<Offset>> {
        let markers = Markers::list(&*self.disk, &self.dir)?;
        Ok(markers
            .0
            .iter()
            .filter_map(|marker| markers.cut(&marker.file))
            .min())
    }

    /// From now on yields only frames that hold `offset` or later records.
    pub fn seek(&mut self, offset: Offset) -> Result<()> {
        let segment = self
            .segments()?
            .iter()
            .rev()
            .find(|segment| segment.first_offset <= offset)
            .copied();
        self.enter(segment);
        self.wanted = Some(offset);
        Ok(())
    }

    /// From now on yields every frame from the start of `segment`.
    pub fn seek_segment(&mut self, segment: Segment) {
        self.enter(Some(segment));
        self.wanted = None;
    }

    /// Forgets what it has read ahead, which may have been unsynced then and replaced since.
    pub fn refresh(&mut self) {
        self.window = Bytes::new();
    }

    /// The next good frame, or `None` if no more has been written yet.
    pub fn next_frame(&mut self) -> Result<Option<Frame>> {
        if self.cuts.0.load(Ordering::SeqCst) != self.cuts.1 {
            self.segments()?;
        }
        loop {
            let Some(segment) = self.current else {
                match self.segment_after(None)? {
                    None => return Ok(None),
                    first => self.enter(first),
                }
                continue;
            };
            match self.next_in(segment) {
                Ok(Some(frame)) => return Ok(Some(frame)),
                Ok(None) if self.current == Some(segment) => return Ok(None),
                Ok(None) => {}
                Err(error) if error.is_not_found() => {
                    self.segments.clear();
                    match self.segment_after(Some(segment))? {
                        None => return Ok(None),
                        next => self.enter(next),
                    }
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// The newest good frame with records that all lie before `offset`.
    pub fn last_before(&mut self, offset: Offset) -> Result<Option<Frame>> {
        let segments = self.segments()?.to_vec();
        for segment in segments
            .into_iter()
            .rev()
            .filter(|segment| segment.first_offset < offset)
        {
            self.seek_segment(segment);
            let mut last = None;
            while let Some(frame) = self
                .next_frame()?
                .filter(|frame| frame.offsets().end <= offset)
            {
                last = Some(frame).filter(|frame| frame.count() > 0).or(last);
            }
            if last.is_some() {
                return Ok(last);
            }
        }
        Ok(None)
    }

    /// The damage that it has stepped over since the last call.
    pub fn take_damage(&mut self) -> Vec<Damage> {
        std::mem::take(&mut self.damage)
    }

    /// For each segment, the span of the pages that it has stepped over since the last call. They
    /// may have been read ahead, and not needed.
    pub fn take_unread(&mut self) -> Vec<Damage> {
        std::mem::take(&mut self.unread)
    }

    /// What follows the last good frame of the log: a write in progress, a torn one, or damage.
    pub fn unfinished(&self) -> Option<&Damage> {
        self.unfinished.as_ref()
    }

    /// The segment and position just after the frame last yielded.
    pub(crate) fn place(&self) -> Option<(Segment, u64)> {
        Some((self.current?, self.position))
    }

    fn enter(&mut self, segment: Option<Segment>) {
        (self.current, self.position, self.unfinished) = (segment, 0, None);
        self.refresh();
    }

    fn segment_after(&mut self, segment: Option<Segment>) -> Result<Option<Segment>> {
        let key = |segment: &Segment| (segment.number, segment.first_offset);
        let later = |segments: &[Segment]| {
            segments
                .get(
                    segments.partition_point(|other| Some(key(other)) <= segment.as_ref().map(key)),
                )
                .copied()
        };
        // The newest that we know may have been listed before it had its length, or since been
        // replaced.
        match later(&self.segments) {
            Some(next) if Some(&next) != self.segments.last() => Ok(Some(next)),
            _ => Ok(later(self.segments()?)),
        }
    }

    /// The next frame of `segment`. At its end, enters the next one if there is one.
    pub(crate) fn next_in(&mut self, segment: Segment) -> Result<Option<Frame>> {
        // A bad place is believed only on the second look, made after something later was seen to
        // exist. Until then it may be a write in progress.
        let mut beyond = None;
        loop {
            match self.look(segment)? {
                Found::Frame(frame) => {
                    self.position += frame.stored_bytes() as u64;
                    self.unfinished = None;
                    return Ok(Some(frame));
                }
                Found::Unwanted { next } => (self.position, beyond) = (next, None),
                Found::Nothing { search_from } => {
                    let Some((next_segment, next_frame, written_end)) = beyond.take() else {
                        self.refresh();
                        if !matches!(self.look(segment)?, Found::Nothing { .. }) {
                            continue;
                        }
                        let next_segment = self.segment_after(Some(segment))?;
                        let (next_frame, written_end) = self.search(segment, search_from)?;
                        beyond = Some((next_segment, next_frame, written_end));
                        self.refresh();
                        continue;
                    };
                    let bytes = self.position..next_frame.unwrap_or(written_end);
                    let damage = (!bytes.is_empty()).then_some(Damage { segment, bytes });
                    if next_frame.is_none() && next_segment.is_none() {
                        self.unfinished = damage;
                        return Ok(None);
                    }
                    if self.damage.len() < MAX_DAMAGE_REPORTS {
                        self.damage.extend(damage);
                    }
                    match next_frame {
                        Some(position) => self.position = position,
                        None => {
                            self.enter(next_segment);
                            return Ok(None);
                        }
                    }
                }
            }
        }
    }

    fn look(&mut self, segment: Segment) -> Result<Found> {
        let position = self.position;
        let head = self.bytes(segment, position, frame::HEADER_BYTES)?;
        if position == 0 {
            return match segment::parse_header(&head) {
                Some(version) if version > FORMAT_VERSION => Err(Error::NewerFormat {
                    path: segment.path(&self.dir),
                    version,
                }),
                Some(_) => Ok(Found::Unwanted {
                    next: segment::HEADER_BYTES,
                }),
                None => Ok(Found::Nothing { search_from: 0 }),
            };
        }
        let Some(header) = Header::parse(&head, segment.place(position)) else {
            return Ok(Found::Nothing {
                search_from: position,
            });
        };
        let body_position = position + frame::HEADER_BYTES as u64;
        let next = body_position + header.body_bytes() as u64;
        if self
            .wanted
            .is_some_and(|wanted| header.offsets().end <= wanted || header.offsets().is_empty())
        {
            return Ok(Found::Unwanted { next });
        }
        if !self.markers.0.is_empty()
            && self
                .markers
                .cut(&segment.name())
                .is_some_and(|cut| header.offsets().end > cut)
        {
            return Ok(Found::Unwanted { next });
        }
        // A length is given memory only if the file bears it out. The listed length may be old.
        if next > segment.bytes && self.bytes(segment, next - 1, 1)?.is_empty() {
            return Ok(Found::Nothing { search_from: next });
        }
        let body = self.bytes(segment, body_position, header.body_bytes())?;
        Ok(Frame::parse(header, body).map_or(Found::Nothing { search_from: next }, Found::Frame))
    }

    /// The first good frame header at or after `from`; else where the last byte that is not zero
    /// ends.
    fn search(&mut self, segment: Segment, from: u64) -> Result<(Option<u64>, u64)> {
        static ZEROS: [u8; WINDOW_BYTES] = [0; WINDOW_BYTES];
        let mut written_end = from;
        for start in (from..).step_by(WINDOW_BYTES) {
            let bytes = self.bytes(segment, start, WINDOW_BYTES + frame::HEADER_BYTES)?;
            let chunk = &bytes[..bytes.len().min(WINDOW_BYTES)];
            if chunk != &ZEROS[..chunk.len()] {
                let is_header = |&index: &usize| {
                    chunk[index] == frame::MAGIC[0]
                        && Header::parse(&bytes[index..], segment.place(start + index as u64))
                            .is_some()
                };
                let found = (0..chunk.len())
                    .filter(is_header)
                    .map(|index| start + index as u64);
                if let Some(position) = found.into_iter().find(|&position| position > self.position)
                {
                    return Ok((Some(position), position));
                }
                written_end = start
                    + chunk
                        .iter()
                        .rposition(|&byte| byte != 0)
                        .map_or(0, |index| index as u64 + 1);
            }
            if chunk.len() < WINDOW_BYTES {
                break;
            }
        }
        Ok((None, written_end))
    }

    /// Up to `length` bytes at `position`, through a window that makes small frames cheap.
    fn bytes(&mut self, segment: Segment, position: u64, length: usize) -> Result<Bytes> {
        let window_end = self.window_position + self.window.len() as u64;
        if position < self.window_position || position + length as u64 > window_end {
            self.fill_window(segment, position, length)?;
        }
        let start = (position - self.window_position) as usize;
        let bytes = self
            .window
            .slice(start..self.window.len().min(start + length));
        // A small frame that is kept must not keep its whole window alive.
        if length < WINDOW_BYTES {
            return Ok(Bytes::copy_from_slice(&bytes));
        }
        // Nor must the window keep a large one alive. Nothing was read beyond it.
        self.refresh();
        Ok(bytes)
    }

    fn fill_window(&mut self, segment: Segment, position: u64, length: usize) -> Result<()> {
        let path = segment.path(&self.dir);
        let read = |length| unreadable::read(&*self.disk, &path, position, length, self.skip);
        let read = match read(length.max(WINDOW_BYTES)) {
            // A bad page further on must not hold up the frames before it.
            Err(error) if error.unreadable_file().is_some() && length < WINDOW_BYTES => {
                read(length)?
            }
            read => read?,
        };
        for bytes in read.skipped {
            match self
                .unread
                .iter_mut()
                .find(|known| known.segment == segment)
            {
                Some(known) => {
                    known.bytes = known.bytes.start.min(bytes.start)..known.bytes.end.max(bytes.end)
                }
                None => self.unread.push(Damage { segment, bytes }),
            }
        }
        (self.window, self.window_position) = (read.bytes.into(), position);
        Ok(())
    }
}
