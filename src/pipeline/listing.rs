//! The real disk, with a short memory of what its folders hold.
//!
//! Every reader of a log begins by listing it, and a start makes about twenty readers. Each listing
//! asks for the length of every segment, of which a long outage leaves thousands.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use spool_wal::{Disk, Durability, FileSystem};

/// Someone else can change a file without changing its folder's time. That shows after so long.
const LIFETIME: Duration = Duration::from_secs(1);

/// For the holder of the lock, whose own changes must all go through it.
#[derive(Default)]
pub struct RememberingDisk {
    listings: Mutex<HashMap<PathBuf, Listing>>,
}

struct Listing {
    files: Vec<(String, u64)>,
    folder_modified: SystemTime,
    made: Instant,
}

impl RememberingDisk {
    /// A listing that has begun ends first, since it holds the mutex. So none outlives the change.
    fn after_change<T>(&self, outcome: T) -> T {
        self.listings.lock().clear();
        outcome
    }
}

impl Disk for RememberingDisk {
    fn list(&self, dir: &Path) -> io::Result<Vec<(String, u64)>> {
        let mut listings = self.listings.lock();
        let Ok(folder_modified) = dir.metadata().and_then(|folder| folder.modified()) else {
            return FileSystem.list(dir);
        };
        if let Some(known) = listings.get(dir)
            && known.folder_modified == folder_modified
            && known.made.elapsed() < LIFETIME
        {
            return Ok(known.files.clone());
        }
        let made = Instant::now();
        let files = FileSystem.list(dir)?;
        listings.insert(
            dir.to_owned(),
            Listing {
                files: files.clone(),
                folder_modified,
                made,
            },
        );
        Ok(files)
    }

    fn read(&self, path: &Path, position: u64, buffer: &mut [u8]) -> io::Result<usize> {
        // A reader that misses a file lists the folder again, and must not be given the same
        // answer.
        FileSystem
            .read(path, position, buffer)
            .map_err(|error| self.after_change(error))
    }

    fn allocate(&self, path: &Path, length: u64) -> io::Result<()> {
        self.after_change(FileSystem.allocate(path, length))
    }

    fn write(
        &self,
        path: &Path,
        position: u64,
        bytes: &[u8],
        durability: Durability,
    ) -> io::Result<()> {
        FileSystem
            .write(path, position, bytes, durability)
            .map_err(|error| self.after_change(error))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.after_change(FileSystem.remove(path))
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        FileSystem.sync_dir(dir)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.after_change(FileSystem.rename(from, to))
    }
}

#[test]
fn a_listing_shows_each_of_our_own_changes_at_once() {
    let folder = tempfile::tempdir().unwrap();
    let (disk, dir) = (RememberingDisk::default(), folder.path());
    let listed = || disk.list(dir).unwrap();
    assert_eq!(listed(), []);
    for length in [1, 2] {
        disk.allocate(&dir.join("a"), length).unwrap();
        assert_eq!(listed(), [("a".into(), length)]);
    }
    disk.rename(&dir.join("a"), &dir.join("b")).unwrap();
    assert_eq!(listed(), [("b".into(), 2)]);
    disk.remove(&dir.join("b")).unwrap();
    assert_eq!(listed(), []);
}
