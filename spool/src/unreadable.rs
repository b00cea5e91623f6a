//! Pages that the disk will not give up.
//!
//! A failed read says nothing of the bytes, so it is an error, and whoever read must try again.
//! Only the holder of the lock may decide that a page has failed for long enough, and set it aside.
//! Readers then step over it for as long as it fails, and nothing writes over it.

use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::checkpoint;
use crate::disk::{self, Disk, PAGE_BYTES};
use crate::error::{Doing, Result};
use crate::marker::{Kind, Marker, Markers};
use crate::segment::Segment;

const PAGE: u64 = PAGE_BYTES as u64;
/// A scan reads so much at once, until that fails.
const CHUNK_BYTES: usize = 64 * PAGE_BYTES;

/// What a read gave.
pub(crate) struct Read {
    /// With zeros in the place of `skipped`.
    pub bytes: Vec<u8>,
    /// The pages that were stepped over.
    pub skipped: Vec<Range<u64>>,
}

/// Which failing pages a read steps over.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Skip {
    SetAside,
    Any,
}

/// One file, as its directory describes it.
struct Listed {
    name: String,
    length: u64,
    markers: Markers,
}

impl Listed {
    fn of(disk: &dyn Disk, path: &Path) -> Result<Option<Self>> {
        let dir = disk::parent(path);
        let files = disk.list(dir).doing("list", dir)?;
        let markers = Markers::among(&files);
        let file = files.into_iter().find(|(name, _)| path.ends_with(name));
        Ok(file.map(|(name, length)| Self {
            name,
            length,
            markers,
        }))
    }
}

/// Reads up to `length` bytes at `position`.
pub(crate) fn read(
    disk: &dyn Disk,
    path: &Path,
    position: u64,
    length: usize,
    skip: Skip,
) -> Result<Read> {
    let error = match disk::read(disk, path, position, length) {
        Err(error) if error.unreadable_file().is_some() => error,
        bytes => {
            return Ok(Read {
                bytes: bytes?,
                skipped: Vec::new(),
            });
        }
    };
    let Some(file) = Listed::of(disk, path)? else {
        return Err(error);
    };
    if skip == Skip::SetAside && file.markers.of(&file.name).next().is_none() {
        return Err(error);
    }
    // A medium that fails does not say where the file ends.
    let end = file.length.min(position + length as u64);
    let mut read = Read {
        bytes: Vec::new(),
        skipped: Vec::new(),
    };
    let mut at = position;
    while at < end {
        let piece = at..end.min((at + 1).next_multiple_of(PAGE));
        let piece_bytes = (piece.end - piece.start) as usize;
        let may_skip = skip == Skip::Any || file.markers.is_set_aside(&file.name, at);
        match disk::read(disk, path, at, piece_bytes) {
            Ok(bytes) => read.bytes.extend(bytes),
            Err(error) if may_skip && error.unreadable_file().is_some() => {
                read.skipped.push(piece.clone())
            }
            Err(error) => return Err(error),
        }
        at = piece.end;
        read.bytes.resize((at - position) as usize, 0);
    }
    Ok(read)
}

/// A page of a segment or a checkpoint that fails to read, and has not been set aside.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Unreadable {
    path: PathBuf,
    position: u64,
}

impl Unreadable {
    /// The first such page of the file that an [error](crate::Error::unreadable_file) names. `None`
    /// if it reads now.
    pub fn find(disk: &dyn Disk, path: &Path) -> Result<Option<Self>> {
        let Some(file) = Listed::of(disk, path)? else {
            return Ok(None);
        };
        let position = next_failing(disk, path, &file, 0)?;
        Ok(position.map(|position| Self {
            path: path.to_owned(),
            position,
        }))
    }

    /// Whether it lies in a checkpoint. Unlike rows, a checkpoint cannot be taken back once it is
    /// replaced.
    pub fn is_in_checkpoint(&self) -> bool {
        self.path.ends_with(checkpoint::NAME)
    }

    /// Tries the page again. A file that has been deleted holds nothing up.
    pub fn retry(&self, disk: &dyn Disk) -> Result<()> {
        match disk::read(disk, &self.path, self.position, PAGE_BYTES) {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(()),
        }
    }

    /// Lets readers step over it, and over the other pages of its file that fail now. Only the
    /// holder of the [`Lock`](crate::Lock) may call this.
    ///
    /// Returns those bytes, or `None` if the whole disk fails. There would be nothing to go on to.
    pub fn set_aside(&self, disk: &dyn Disk) -> Result<Option<Range<u64>>> {
        let dir = disk::parent(&self.path);
        let Some(file) = Listed::of(disk, &self.path)? else {
            return Ok(None);
        };
        if fails_as_a_whole(disk, dir)? {
            return Ok(None);
        }
        let mut bytes = self.position..self.position + PAGE;
        while let Some(position) = next_failing(disk, &self.path, &file, bytes.end)? {
            bytes.end = position + PAGE;
        }
        Marker {
            file: file.name,
            kind: Kind::Unread(bytes.clone()),
        }
        .create(disk, dir)?;
        Ok(Some(bytes))
    }
}

/// Whether the medium is at fault. Any other error is passed on.
fn fails(disk: &dyn Disk, path: &Path, position: u64, length: usize) -> Result<bool> {
    match disk::read(disk, path, position, length) {
        Err(error) if error.unreadable_file().is_some() => Ok(true),
        Err(error) if !error.is_not_found() => Err(error),
        _ => Ok(false),
    }
}

fn next_failing(disk: &dyn Disk, path: &Path, file: &Listed, from: u64) -> Result<Option<u64>> {
    for chunk in (from..file.length).step_by(CHUNK_BYTES) {
        let end = file.length.min(chunk + CHUNK_BYTES as u64);
        if !fails(disk, path, chunk, (end - chunk) as usize)? {
            continue;
        }
        for page in (chunk..end).step_by(PAGE_BYTES) {
            if !file.markers.is_set_aside(&file.name, page) && fails(disk, path, page, PAGE_BYTES)?
            {
                return Ok(Some(page));
            }
        }
    }
    Ok(None)
}

/// Whether several files fail at their first page, and no segment reads.
fn fails_as_a_whole(disk: &dyn Disk, dir: &Path) -> Result<bool> {
    let mut failing_files = usize::from(fails(disk, &dir.join(checkpoint::NAME), 0, PAGE_BYTES)?);
    for segment in Segment::list(disk, dir)? {
        if !fails(disk, &segment.path(dir), 0, PAGE_BYTES)? {
            return Ok(false);
        }
        failing_files += 1;
    }
    Ok(failing_files > 1)
}
