//! A segmented write-ahead log of stream messages. `docs/format.md` in the repository gives its
//! bytes.
//!
//! # What it keeps to
//! 1. [`Writer::append`] returns once its frame, and its segment's directory entry, are durable.
//! 2. After a failed write or sync, the writer does nothing more. A new one must recover the log.
//! 3. An offset that has been durable is never used again, so a gap in offsets counts a loss.
//! 4. Damage costs the frames that it touches, and no others.
//! 5. Segments never take more than [`Limits::max_bytes`], once those from under a higher limit
//!    have gone.
//! 6. A [`Reader`] takes no lock and never writes, so any process may read a live log.
//! 7. A failed read is an error, not damage. Recovery neither deletes nor overwrites bytes that it
//!    has not read.
//!
//! # What it assumes of the disk
//! A sync that succeeds has reached the medium. A power cut may tear, reorder or lose the writes
//! since the last sync, but leaves other bytes alone.
//!
//! This crate is a part of the `spool` daemon. Its files are a stable format; its Rust interface
//! follows the daemon's needs, and is not stable.

#![warn(missing_docs)]

mod checkpoint;
mod compression;
mod disk;
mod error;
mod frame;
#[cfg(any(test, feature = "simulation"))]
pub mod fuzz;
mod group;
mod lock;
mod log;
mod marker;
mod reader;
mod record;
mod recovery;
mod section;
mod segment;
#[cfg(any(test, feature = "simulation"))]
pub mod simulation;
#[cfg(test)]
mod tests;
mod unreadable;
mod writer;

pub use checkpoint::Checkpoint;
pub use compression::compress;
pub use disk::{Disk, Durability, FileSystem};
pub use error::{Error, Result};
pub use frame::{Frame, Tail};
pub use group::{Group, Unpacked};
pub use lock::Lock;
pub use log::{Limits, Log};
pub use reader::{Damage, Reader};
pub use record::{Identity, Offset, Record, Sequence};
pub use section::{decode, encode, put_string, put_varint};
pub use segment::Segment;
pub use unreadable::Unreadable;
pub use writer::{Synced, Writer};

/// The version of every file that this crate writes.
pub const FORMAT_VERSION: u32 = 2;
