//! What can go wrong, with the file that it went wrong on.

use std::io;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

/// A result of this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// Damage is no error: readers step over it and report it. A failed read is one.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
    #[error("the log has reached its size limit")]
    Full,
    #[error("a frame of {bytes} bytes does not fit in the log, however much is deleted")]
    NeverFits { bytes: u64 },
    #[error("the disk that holds {} is full", .0.display())]
    NoSpace(PathBuf),
    #[error("an earlier write failed, so the log must be opened again")]
    Poisoned,
    #[error(
        "{} has format version {version}, and this spool reads up to {}",
        path.display(),
        crate::FORMAT_VERSION
    )]
    NewerFormat { path: PathBuf, version: u32 },
    #[error("{} is in use by {holder}", dir.display())]
    Locked { dir: PathBuf, holder: String },
    #[error("{what} of {bytes} bytes is too large to store")]
    TooLarge { what: &'static str, bytes: usize },
}

impl Error {
    /// Whether it failed for want of room. Nothing was written, and the writer can go on.
    pub fn is_full(&self) -> bool {
        matches!(self, Self::Full | Self::NeverFits { .. } | Self::NoSpace(_))
    }

    /// The file that the medium would not give up. See [`Unreadable`](crate::Unreadable).
    pub fn unreadable_file(&self) -> Option<&Path> {
        // File systems that keep checksums have their own words for it.
        const OF_THE_MEDIUM: [Errno; 4] = [Errno::IO, Errno::BADMSG, Errno::UCLEAN, Errno::NODATA];
        let Self::Io {
            action: "read",
            path,
            cause,
        } = self
        else {
            return None;
        };
        OF_THE_MEDIUM
            .contains(&Errno::from_io_error(cause)?)
            .then_some(path)
    }

    pub(crate) fn is_not_found(&self) -> bool {
        matches!(self, Self::Io { cause, .. } if cause.kind() == io::ErrorKind::NotFound)
    }
}

pub(crate) trait Doing<T> {
    fn doing(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T> Doing<T> for io::Result<T> {
    fn doing(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Io {
            action,
            path: path.to_owned(),
            cause,
        })
    }
}
