//! A log's segments and its durable end, shared by the thread that appends and the one that
//! deletes.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::disk::{self, Disk, Durability};
use crate::error::{Doing, Result};
use crate::frame::{Frame, Tail};
use crate::marker::{Kind, Marker, Markers, WHOLE_LOG};
use crate::reader::{Damage, Reader};
use crate::record::{Offset, Sequence};
use crate::segment::Segment;

const EVIDENCE_FILES: usize = 8;

/// How much disk a log may take.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// For all segments together.
    pub max_bytes: u64,
    /// The most for each segment, unless a single frame is larger.
    pub segment_bytes: u64,
    /// For copies of damaged bytes, beside `max_bytes`.
    pub evidence_bytes: u64,
}

/// A log in one directory. Only the holder of the [`Lock`](crate::Lock) may make one.
pub struct Log {
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) dir: PathBuf,
    limits: Limits,
    state: Mutex<State>,
    /// How often recovery has cut it. Its readers must learn of that before they read on.
    pub(crate) cut_count: Arc<AtomicU64>,
}

#[derive(Default)]
pub(crate) struct State {
    pub segments: VecDeque<Segment>,
    pub tail: Option<Tail>,
    pub found_end: Offset,
    /// Segments whose end recovery could not read, with the offset from which the log went on.
    pub cut: Vec<(Segment, Offset)>,
    /// Whether nothing more is wanted of what lies beyond those offsets.
    pub are_cuts_released: bool,
    /// The size of the segment that the limit last refused, until one is made.
    pub refused_bytes: Option<u64>,
    kept_offsets: Vec<Range<Offset>>,
    /// What holds in the place of [`Limits::max_bytes`].
    max_bytes: Option<u64>,
}

impl State {
    /// Each segment but the newest, with the offset at which it ends.
    fn finished(&self) -> impl Iterator<Item = (Segment, Offset)> {
        let pairs = self.segments.iter().zip(self.segments.iter().skip(1));
        pairs.map(|(segment, next)| (*segment, next.first_offset))
    }

    fn is_kept(&self, segment: Segment, end: Offset) -> bool {
        let is_wanted =
            |offsets: &Range<Offset>| offsets.start < end && segment.first_offset < offsets.end;
        let is_cut = self.cut.iter().any(|(cut, _)| *cut == segment);
        self.kept_offsets.iter().any(is_wanted) || is_cut && !self.are_cuts_released
    }

    /// The segments that were cut before they began, and so are not among `segments`.
    fn outside(&self) -> impl Iterator<Item = Segment> {
        self.cut
            .iter()
            .filter(|(segment, cut)| *cut < segment.first_offset)
            .map(|(segment, _)| *segment)
    }
}

impl Log {
    /// Touches nothing: a [`Writer`](crate::Writer) recovers it.
    pub fn new(disk: Arc<dyn Disk>, dir: &Path, limits: Limits) -> Arc<Self> {
        Arc::new(Self {
            disk,
            dir: dir.to_owned(),
            limits,
            state: Mutex::default(),
            cut_count: Arc::default(),
        })
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The disk that it lies on.
    pub fn disk(&self) -> &dyn Disk {
        &*self.disk
    }

    /// What it was made with.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// From now on its segments may take `max_bytes`, whatever [`Self::limits`] say. So two logs
    /// can share their room. A limit below what it takes now deletes nothing, and only refuses new
    /// segments.
    pub fn set_max_bytes(&self, max_bytes: u64) {
        self.state().max_bytes = Some(max_bytes);
    }

    /// What its segments may take now.
    pub fn max_bytes(&self) -> u64 {
        self.state().max_bytes.unwrap_or(self.limits.max_bytes)
    }

    /// Starts at its first frame.
    pub fn reader(&self) -> Reader {
        Reader::new(self.disk.clone(), &self.dir).watching(&self.cut_count)
    }

    /// The end of what is durable. `None` until the log has been recovered.
    pub fn tail(&self) -> Option<Tail> {
        self.state().tail.clone()
    }

    /// Where recovery found the log to end. [`Self::tail`] stays one frame short of that until the
    /// frame has been synced again, though an earlier process may have read it.
    pub fn found_end(&self) -> Offset {
        self.state().found_end
    }

    /// What its segments take.
    pub fn used_bytes(&self) -> u64 {
        let state = self.state();
        state
            .segments
            .iter()
            .copied()
            .chain(state.outside())
            .map(|segment| segment.bytes)
            .sum()
    }

    /// Where its oldest segment begins.
    pub fn start(&self) -> Option<Offset> {
        self.state()
            .segments
            .front()
            .map(|segment| segment.first_offset)
    }

    /// Where its newest segment begins.
    pub fn newest_start(&self) -> Option<Offset> {
        self.state()
            .segments
            .back()
            .map(|segment| segment.first_offset)
    }

    /// The end of the oldest finished segment that begins at or after `from`, and is not
    /// [kept](Self::keep).
    pub fn first_end(&self, from: Offset) -> Option<Offset> {
        let state = self.state();
        let mut later = state
            .finished()
            .filter(|(segment, _)| segment.first_offset >= from);
        later
            .find(|&(segment, end)| !state.is_kept(segment, end))
            .map(|(_, end)| end)
    }

    /// Deletes the segments whose offsets all lie within `from..to`. The newest always stays, and
    /// so do those that are [kept](Self::keep).
    pub fn remove(&self, from: Offset, to: Offset) -> Result<()> {
        let doomed: Vec<Segment> = {
            let state = self.state();
            let within = state
                .finished()
                .filter(|&(segment, end)| from <= segment.first_offset && end <= to);
            within
                .filter(|&(segment, end)| !state.is_kept(segment, end))
                .map(|(segment, _)| segment)
                .collect()
        };
        self.remove_segments(&doomed)
    }

    fn remove_segments(&self, doomed: &[Segment]) -> Result<()> {
        if doomed.is_empty() {
            return Ok(());
        }
        for segment in doomed {
            self.remove_file(&segment.path(&self.dir))?;
            let mut state = self.state();
            state.segments.retain(|other| other != segment);
            state.cut.retain(|(other, _)| other != segment);
        }
        // In this order, or a power cut could bring a segment back without its markers.
        self.sync_dir()?;
        self.remove_stray_markers()
    }

    /// Deletes the markers of segments that are gone.
    pub(crate) fn remove_stray_markers(&self) -> Result<()> {
        let files = self.disk.list(&self.dir).doing("list", &self.dir)?;
        let mut stray = Markers::among(&files).0;
        stray.retain(|marker| {
            marker.file.ends_with(".seg") && files.iter().all(|(name, _)| *name != marker.file)
        });
        stray
            .iter()
            .try_for_each(|marker| self.remove_file(&marker.path(&self.dir)))?;
        if stray.is_empty() {
            Ok(())
        } else {
            self.sync_dir()
        }
    }

    /// From now on spares the segments that hold any of `offsets`, in the place of those spared
    /// before.
    pub fn keep(&self, offsets: Vec<Range<Offset>>) {
        self.state().kept_offsets = offsets;
    }

    /// Whether the last append still finds no room, and nothing could be deleted but segments that
    /// are [kept](Self::keep) or [cut](Self::cut_segments).
    pub fn is_full_of_kept(&self) -> bool {
        let (used_bytes, max_bytes) = (self.used_bytes(), self.max_bytes());
        let state = self.state();
        let has_no_room = state
            .refused_bytes
            .is_some_and(|bytes| used_bytes + bytes > max_bytes);
        has_no_room
            && state
                .finished()
                .all(|(segment, end)| state.is_kept(segment, end))
    }

    /// Whether a segment that holds any of `offsets` has pages that were set aside.
    pub fn has_set_aside(&self, offsets: &Range<Offset>) -> Result<bool> {
        let markers = Markers::list(&*self.disk, &self.dir)?;
        let state = self.state();
        let newest = state
            .segments
            .back()
            .map(|newest| (*newest, Offset(u64::MAX)));
        Ok(state.finished().chain(newest).any(|(segment, end)| {
            let is_marked = markers
                .of(&segment.name())
                .any(|marker| matches!(marker.kind, Kind::Unread(_)));
            is_marked && offsets.start < end && segment.first_offset < offsets.end
        }))
    }

    /// The segments whose end recovery could not read, oldest first, each with the offset from
    /// which the log went on. They are kept until they are released.
    pub fn cut_segments(&self) -> Vec<(Segment, Offset)> {
        let state = self.state();
        state
            .cut
            .iter()
            .filter(|_| !state.are_cuts_released)
            .copied()
            .collect()
    }

    /// Visits the frames that lie beyond the cut in a segment, and so are no part of the log.
    /// Returns whether every page could be read.
    pub fn read_beyond_cut(
        &self,
        (segment, cut): (Segment, Offset),
        mut visit: impl FnMut(Frame) -> Result<()>,
    ) -> Result<bool> {
        let mut reader = Reader::new(self.disk.clone(), &self.dir)
            .ignoring_cuts()
            .past_read_errors();
        reader.seek_segment(segment);
        while let Some(frame) = reader.next_in(segment)? {
            if frame.offsets().end > cut {
                visit(frame)?;
            }
        }
        Ok(reader.take_unread().is_empty())
    }

    /// The sequences that are to be taken back from beyond the cuts, in ascending order.
    pub fn owed(&self) -> Result<Vec<Range<Sequence>>> {
        Ok(Markers::list(&*self.disk, &self.dir)?.owed())
    }

    /// Replaces them. They are kept in file names, since the disk has just shown that it loses
    /// pages. After a failure or a crash, both the old and the new may be owed.
    pub fn set_owed(&self, ranges: &[Range<Sequence>]) -> Result<()> {
        let marker = |range: &Range<Sequence>| Marker {
            file: WHOLE_LOG.into(),
            kind: Kind::Owed(range.clone()),
        };
        let new: Vec<Marker> = ranges.iter().map(marker).collect();
        let old = Markers::list(&*self.disk, &self.dir)?;
        new.iter()
            .try_for_each(|marker| marker.create(&*self.disk, &self.dir))?;
        for marker in old.of(WHOLE_LOG).filter(|marker| !new.contains(marker)) {
            self.remove_file(&marker.path(&self.dir))?;
        }
        self.sync_dir()
    }

    /// Lets the segments that were cut be deleted like any other.
    pub fn release_cuts(&self) -> Result<()> {
        let outside: Vec<Segment> = self.state().outside().collect();
        self.remove_segments(&outside)?;
        self.state().are_cuts_released = true;
        Ok(())
    }

    /// Copies damaged bytes to a `.bad` file. Evidence is never worth stopping for, so this may
    /// fail silently.
    pub fn keep_evidence(&self, damage: &Damage) {
        let _ = self.copy_evidence(damage);
    }

    fn copy_evidence(&self, Damage { segment, bytes }: &Damage) -> Result<()> {
        let name = format!("{:012}-{:010}.bad", segment.number, bytes.start);
        let files = self.disk.list(&self.dir).doing("list", &self.dir)?;
        let is_evidence = |other: &String| other.len() == name.len() && other.ends_with(".bad");
        let mut kept: Vec<_> = files
            .into_iter()
            .map(|(name, _)| name)
            .filter(is_evidence)
            .collect();
        if kept.contains(&name) {
            return Ok(());
        }
        kept.sort_unstable();
        for old in kept.iter().rev().skip(EVIDENCE_FILES - 1) {
            self.remove_file(&self.dir.join(old))?;
        }
        let length =
            (bytes.end - bytes.start).min(self.limits.evidence_bytes / EVIDENCE_FILES as u64);
        let copy = disk::read(
            &*self.disk,
            &segment.path(&self.dir),
            bytes.start,
            length as usize,
        )?;
        let path = self.dir.join(name);
        disk::allocate(&*self.disk, &path, length)?;
        self.disk
            .write(&path, 0, &copy, Durability::Synced)
            .doing("write", &path)
    }

    pub(crate) fn remove_file(&self, path: &Path) -> Result<()> {
        disk::remove(&*self.disk, path)
    }

    pub(crate) fn sync_dir(&self) -> Result<()> {
        self.disk.sync_dir(&self.dir).doing("sync", &self.dir)
    }
}
