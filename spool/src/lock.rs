//! One writer for each directory.

use std::fs::{File, TryLockError};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::disk::FileSystem;
use crate::error::{Doing, Error, Result};

/// Of fixed length, so that a new holder's name needs no free space.
const HOLDER_BYTES: usize = 128;

/// The right to write below a directory. The kernel takes it back however its process ends.
#[derive(Debug)]
pub struct Lock {
    _file: File,
}

impl Lock {
    /// Creates `dir` if need be. Whoever is refused later is told the name `holder`.
    pub fn take(dir: &Path, holder: &str) -> Result<Self> {
        let path = dir.join("lock");
        let file = FileSystem::create_file(&path).doing("create", &path)?;
        match file.try_lock() {
            Ok(()) => {
                // The name is a courtesy, which a full disk may deny.
                let _ = file.write_all_at(format!("{holder:HOLDER_BYTES$}").as_bytes(), 0);
                Ok(Self { _file: file })
            }
            Err(TryLockError::WouldBlock) => {
                let mut name = String::new();
                let _ = file.take(HOLDER_BYTES as u64).read_to_string(&mut name);
                name.retain(|character| !character.is_control());
                let holder = Some(name.trim())
                    .filter(|name| !name.is_empty())
                    .unwrap_or("another process");
                Err(Error::Locked {
                    dir: dir.to_owned(),
                    holder: holder.to_owned(),
                })
            }
            Err(TryLockError::Error(error)) => Err(error).doing("lock", &path),
        }
    }
}
