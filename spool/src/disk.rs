//! The one way to the disk.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use crate::error::{Doing, Error, Result};

pub(crate) const PAGE_BYTES: usize = 4096;

/// What a write promises when it returns.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// It survives the process, but perhaps not a power cut.
    Cached,
    /// It survives a power cut, as does every earlier write to that file.
    Synced,
}

/// Files are named on each call and never held open. Beside a sync that costs nothing, and a
/// deleted segment frees its space at once, whoever was reading it.
pub trait Disk: Send + Sync {
    /// The files in `dir`, with their lengths. A missing directory has none.
    fn list(&self, dir: &Path) -> io::Result<Vec<(String, u64)>>;
    /// Fills `buffer` from `position`, and returns less than its length only at the file's end.
    fn read(&self, path: &Path, position: u64, buffer: &mut [u8]) -> io::Result<usize>;
    /// Creates the file and its directory if need be, and reserves `length` bytes that read as
    /// zeros.
    fn allocate(&self, path: &Path, length: u64) -> io::Result<()>;
    /// Writes into a file that exists.
    fn write(
        &self,
        path: &Path,
        position: u64,
        bytes: &[u8],
        durability: Durability,
    ) -> io::Result<()>;
    /// Deletes a file.
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Makes the names in `dir` durable, and its own name too.
    fn sync_dir(&self, dir: &Path) -> io::Result<()>;
    /// Gives a file another name in its directory, in the place of any file that has that name.
    fn rename(&self, _from: &Path, _to: &Path) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }
}

/// The real disk.
#[derive(Debug, Clone, Copy)]
pub struct FileSystem;

impl FileSystem {
    /// Creates `dir` and its parents durably, each owned like the directory above it.
    pub fn create_dir(dir: &Path) -> io::Result<()> {
        if dir.as_os_str().is_empty() || dir.is_dir() {
            return Ok(());
        }
        Self::create_dir(parent(dir))?;
        match fs::create_dir(dir) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists || !dir.is_dir() => {
                return Err(error);
            }
            _ => inherit_owner(dir),
        }
        File::open(parent(dir))?.sync_all()
    }

    /// Opens a file for writing, and creates it if need be, owned like its directory.
    pub fn create_file(path: &Path) -> io::Result<File> {
        Self::create_dir(parent(path))?;
        let file = OpenOptions::new()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(path)?;
        inherit_owner(path);
        Ok(file)
    }
}

pub(crate) fn parent(path: &Path) -> &Path {
    path.parent()
        .filter(|dir| !dir.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}

/// A command run with sudo must not leave files that the daemon's own user cannot write.
fn inherit_owner(path: &Path) {
    if let (Ok(own), Ok(above)) = (fs::symlink_metadata(path), fs::metadata(parent(path)))
        && own.uid() == 0
        && above.uid() != 0
    {
        let _ = std::os::unix::fs::lchown(path, Some(above.uid()), Some(above.gid()));
    }
}

impl Disk for FileSystem {
    fn list(&self, dir: &Path) -> io::Result<Vec<(String, u64)>> {
        let entries = match fs::read_dir(dir) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let mut files = Vec::new();
        for entry in entries {
            let entry = entry?;
            match (entry.file_name().into_string(), entry.metadata()) {
                (Ok(name), Ok(metadata)) if metadata.is_file() => {
                    files.push((name, metadata.len()))
                }
                (_, Err(error)) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(files)
    }

    fn read(&self, path: &Path, position: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let file = File::open(path)?;
        let mut filled = 0;
        while filled < buffer.len() {
            match file.read_at(&mut buffer[filled..], position + filled as u64) {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(filled)
    }

    fn allocate(&self, path: &Path, length: u64) -> io::Result<()> {
        let file = Self::create_file(path)?;
        if length == 0 {
            return Ok(());
        }
        match rustix::io::retry_on_intr(|| fallocate(&file, FallocateFlags::empty(), 0, length)) {
            // Written zeros reserve the space as well, only more slowly.
            Err(Errno::OPNOTSUPP) => {
                let present = file.metadata()?.len();
                file.write_all_at(&vec![0; length.saturating_sub(present) as usize], present)
            }
            result => Ok(result?),
        }
    }

    fn write(
        &self,
        path: &Path,
        position: u64,
        bytes: &[u8],
        durability: Durability,
    ) -> io::Result<()> {
        let file = OpenOptions::new().write(true).open(path)?;
        file.write_all_at(bytes, position)?;
        match durability {
            Durability::Cached => Ok(()),
            Durability::Synced => file.sync_data(),
        }
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        File::open(dir)?.sync_all()?;
        // The process that made the directory may have died before it synced the parent.
        File::open(parent(dir))?.sync_all()
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }
}

/// Allocates, and tells a full disk from a broken one.
pub(crate) fn allocate(disk: &dyn Disk, path: &Path, length: u64) -> Result<()> {
    match disk.allocate(path, length) {
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded
            ) =>
        {
            Err(Error::NoSpace(parent(path).to_owned()))
        }
        result => result.doing("create", path),
    }
}

/// Reads up to `length` bytes, or fails.
pub(crate) fn read(disk: &dyn Disk, path: &Path, position: u64, length: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    let filled = disk.read(path, position, &mut bytes).doing("read", path)?;
    bytes.truncate(filled);
    Ok(bytes)
}

/// Deletes a file that may be gone already.
pub(crate) fn remove(disk: &dyn Disk, path: &Path) -> Result<()> {
    match disk.remove(path).doing("delete", path) {
        Err(error) if error.is_not_found() => Ok(()),
        result => result,
    }
}
