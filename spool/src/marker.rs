//! Empty files whose names say which bytes of another file are set aside.
//!
//! A name needs no free space, is never torn, and is seen by every reader.

use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::disk::{self, Disk};
use crate::error::{Doing, Result};
use crate::record::{Offset, Sequence};

/// What `Owed` is said of.
pub(crate) const WHOLE_LOG: &str = "log";

/// Something that is known of the file called `file`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Marker {
    pub file: String,
    pub kind: Kind,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Pages among these bytes stayed unreadable. A reader steps over those that still are.
    Unread(Range<u64>),
    /// The segment's end could not be read, so the log went on from this offset in another segment.
    /// Frames that reach beyond it are no part of the log.
    Cut(Offset),
    /// Records with these sequences that lie beyond a cut are to be taken back.
    Owed(Range<Sequence>),
}

impl Marker {
    fn name(&self) -> String {
        match &self.kind {
            Kind::Unread(bytes) => format!("{}.{}-{}.unread", self.file, bytes.start, bytes.end),
            Kind::Cut(offset) => format!("{}.{offset}.cut", self.file),
            Kind::Owed(sequences) => {
                format!("{}.{}-{}.owed", self.file, sequences.start, sequences.end)
            }
        }
    }

    fn parse(name: &str) -> Option<Self> {
        let (rest, extension) = name.rsplit_once('.')?;
        let (file, numbers) = rest.rsplit_once('.')?;
        let range = || {
            let (start, end) = numbers.split_once('-')?;
            Some(start.parse().ok()?..end.parse().ok()?)
        };
        let kind = match extension {
            "unread" => Kind::Unread(range()?),
            "owed" => Kind::Owed(range().map(|range| Sequence(range.start)..Sequence(range.end))?),
            "cut" => Kind::Cut(Offset(numbers.parse().ok()?)),
            _ => return None,
        };
        Some(Self {
            file: file.to_owned(),
            kind,
        })
        .filter(|marker| marker.name() == name)
    }

    pub fn path(&self, dir: &Path) -> PathBuf {
        dir.join(self.name())
    }

    pub fn create(&self, disk: &dyn Disk, dir: &Path) -> Result<()> {
        disk::allocate(disk, &self.path(dir), 0)?;
        disk.sync_dir(dir).doing("sync", dir)
    }
}

/// The markers of one directory.
#[derive(Debug, Clone, Default)]
pub(crate) struct Markers(pub Vec<Marker>);

impl Markers {
    pub fn among(files: &[(String, u64)]) -> Self {
        Self(
            files
                .iter()
                .filter_map(|(name, _)| Marker::parse(name))
                .collect(),
        )
    }

    pub fn list(disk: &dyn Disk, dir: &Path) -> Result<Self> {
        Ok(Self::among(&disk.list(dir).doing("list", dir)?))
    }

    pub fn of<'a>(&'a self, file: &'a str) -> impl Iterator<Item = &'a Marker> {
        self.0.iter().filter(move |marker| marker.file == file)
    }

    /// Whether the byte at `position` of `file` may be stepped over.
    pub fn is_set_aside(&self, file: &str, position: u64) -> bool {
        self.of(file)
            .any(|marker| matches!(&marker.kind, Kind::Unread(bytes) if bytes.contains(&position)))
    }

    pub fn owed(&self) -> Vec<Range<Sequence>> {
        let range = |marker: &Marker| match &marker.kind {
            Kind::Owed(sequences) => Some(sequences.clone()),
            _ => None,
        };
        let mut ranges: Vec<_> = self.of(WHOLE_LOG).filter_map(range).collect();
        ranges.sort_by_key(|range| range.start);
        // A crash can leave a range beside the ones that were to replace it.
        ranges.dedup_by(|later, earlier| {
            let overlaps = later.start < earlier.end;
            if overlaps {
                earlier.end = earlier.end.max(later.end);
            }
            overlaps
        });
        ranges
    }

    /// Where the log left `file`, if it was cut.
    pub fn cut(&self, file: &str) -> Option<Offset> {
        let offset = |marker: &Marker| match marker.kind {
            Kind::Cut(offset) => Some(offset),
            _ => None,
        };
        self.of(file).filter_map(offset).min()
    }
}
