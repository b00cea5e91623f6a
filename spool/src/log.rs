//! A log's segments and its durable end, shared by the thread that appends and the one that deletes.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::disk::{self, Disk, Durability};
use crate::error::{Doing, Result};
use crate::frame::Tail;
use crate::reader::{Damage, Reader};
use crate::record::Offset;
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
}

#[derive(Default)]
pub(crate) struct State {
    /// The last one holds a good frame.
    pub segments: VecDeque<Segment>,
    pub tail: Option<Tail>,
}

impl Log {
    /// Touches nothing: a [`Writer`](crate::Writer) recovers it.
    pub fn new(disk: Arc<dyn Disk>, dir: &Path, limits: Limits) -> Arc<Self> {
        Arc::new(Self { disk, dir: dir.to_owned(), limits, state: Mutex::default() })
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What it was made with.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// Starts at its first frame.
    pub fn reader(&self) -> Reader {
        Reader::new(self.disk.clone(), &self.dir)
    }

    /// The end of what is durable. `None` until the log has been recovered.
    pub fn tail(&self) -> Option<Tail> {
        self.state().tail.clone()
    }

    /// What its segments take.
    pub fn used_bytes(&self) -> u64 {
        self.state().segments.iter().map(|segment| segment.bytes).sum()
    }

    /// Where its oldest segment begins.
    pub fn start(&self) -> Option<Offset> {
        self.state().segments.front().map(|segment| segment.first_offset)
    }

    /// Where its newest segment begins.
    pub fn newest_start(&self) -> Option<Offset> {
        self.state().segments.back().map(|segment| segment.first_offset)
    }

    /// The end of the oldest finished segment that begins at or after `from`.
    pub fn first_end(&self, from: Offset) -> Option<Offset> {
        let state = self.state();
        let index = state.segments.partition_point(|segment| segment.first_offset < from);
        state.segments.get(index + 1).map(|next| next.first_offset)
    }

    /// Deletes the segments whose offsets all lie within `from..to`. The newest always stays.
    pub fn remove(&self, from: Offset, to: Offset) -> Result<()> {
        let doomed: Vec<Segment> = {
            let segments = &self.state().segments;
            let pairs = segments.iter().zip(segments.iter().skip(1));
            let within =
                pairs.filter(|(segment, next)| from <= segment.first_offset && next.first_offset <= to);
            within.map(|(segment, _)| *segment).collect()
        };
        for segment in &doomed {
            self.remove_file(&segment.path(&self.dir))?;
            self.state().segments.retain(|other| other != segment);
        }
        if doomed.is_empty() { Ok(()) } else { self.sync_dir() }
    }

    /// Copies damaged bytes to a `.bad` file. Evidence is never worth stopping for, so this may fail silently.
    pub fn keep_evidence(&self, damage: &Damage) {
        let _ = self.copy_evidence(damage);
    }

    fn copy_evidence(&self, Damage { segment, bytes }: &Damage) -> Result<()> {
        let name = format!("{:012}-{:010}.bad", segment.number, bytes.start);
        let files = self.disk.list(&self.dir).doing("list", &self.dir)?;
        let is_evidence = |other: &String| other.len() == name.len() && other.ends_with(".bad");
        let mut kept: Vec<_> = files.into_iter().map(|(name, _)| name).filter(is_evidence).collect();
        if kept.contains(&name) {
            return Ok(());
        }
        kept.sort_unstable();
        for old in kept.iter().rev().skip(EVIDENCE_FILES - 1) {
            self.remove_file(&self.dir.join(old))?;
        }
        let length = (bytes.end - bytes.start).min(self.limits.evidence_bytes / EVIDENCE_FILES as u64);
        let copy = disk::read(&*self.disk, &segment.path(&self.dir), bytes.start, length as usize)?;
        let path = self.dir.join(name);
        disk::allocate(&*self.disk, &path, length)?;
        self.disk.write(&path, 0, &copy, Durability::Synced).doing("write", &path)
    }

    pub(crate) fn remove_file(&self, path: &Path) -> Result<()> {
        match self.disk.remove(path).doing("delete", path) {
            Err(error) if error.is_not_found() => Ok(()),
            result => result,
        }
    }

    pub(crate) fn sync_dir(&self) -> Result<()> {
        self.disk.sync_dir(&self.dir).doing("sync", &self.dir)
    }
}
