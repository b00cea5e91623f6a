//! A small value that is replaced atomically and needs no free space: two slots, written in turn.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};

use crate::FORMAT_VERSION;
use crate::disk::{self, Disk, Durability};
use crate::error::{Doing, Error, Result};
use crate::marker::Markers;
use crate::section::Section;
use crate::unreadable::{self, Skip};

const MAGIC: &[u8; 4] = b"SPCK";
const HEADER_BYTES: usize = 28;
const SLOT_BYTES: usize = 128 << 10;
pub(crate) const NAME: &str = "checkpoint";

/// The file `checkpoint` in a directory.
pub struct Checkpoint {
    disk: Arc<dyn Disk>,
    path: PathBuf,
    generation: u64,
    /// The other slot holds the newest synced value, and must not be touched.
    free_slot: usize,
    poisoned: bool,
    had_both_slots: bool,
}

struct Slot {
    index: usize,
    version: u32,
    generation: u64,
    value: Bytes,
}

/// What the file holds, as far as it can be read.
#[derive(Default)]
struct Contents {
    newest: Option<Slot>,
    good_slots: usize,
    /// A page that was set aside has been stepped over.
    is_partly_unread: bool,
}

impl Checkpoint {
    /// What the file takes on disk.
    pub const BYTES: u64 = 2 * SLOT_BYTES as u64;

    /// The newest whole value, without writing. `None` if the file is missing or holds none.
    pub fn read(disk: &dyn Disk, dir: &Path) -> Result<Option<Bytes>> {
        Ok(Contents::read(disk, &dir.join(NAME))?
            .newest
            .map(|slot| slot.value))
    }

    /// Creates the file if need be, and returns the newest value, having made sure that it is
    /// durable.
    ///
    /// A file that was [set aside](crate::Unreadable::set_aside) and still fails is not written to.
    /// It is kept as `checkpoint.old`, and a new one gets the newest value that could be read.
    pub fn open(disk: Arc<dyn Disk>, dir: &Path) -> Result<(Self, Option<Bytes>)> {
        let path = dir.join(NAME);
        finish_replacement(&*disk, dir)?;
        let Contents {
            newest,
            good_slots,
            is_partly_unread,
        } = Contents::read(&*disk, &path)?;
        let files = disk.list(dir).doing("list", dir)?;
        let had_both_slots = good_slots == 2;
        let mut checkpoint = Self {
            disk,
            path,
            generation: 0,
            free_slot: 0,
            poisoned: false,
            had_both_slots,
        };
        if is_partly_unread {
            checkpoint.replace_file(newest.as_ref())?;
        } else {
            if !files
                .iter()
                .any(|(name, length)| name == NAME && *length >= Self::BYTES)
            {
                disk::allocate(&*checkpoint.disk, &checkpoint.path, Self::BYTES)?;
            }
            checkpoint.write_again(newest.as_ref())?;
        }
        checkpoint.disk.sync_dir(dir).doing("sync", dir)?;
        for marker in Markers::among(&files).of(NAME) {
            disk::remove(&*checkpoint.disk, &marker.path(dir))?;
        }
        Ok((checkpoint, newest.map(|slot| slot.value)))
    }

    /// Whether both slots held a value when it was opened. If one did not, that may have been the
    /// newer.
    pub fn had_both_slots(&self) -> bool {
        self.had_both_slots
    }

    fn write_again(&mut self, newest: Option<&Slot>) -> Result<()> {
        let Some(slot) = newest else {
            // Some file systems need free space to write into space that was only reserved.
            return self.write_bytes(0, &vec![0; Self::BYTES as usize], Durability::Synced);
        };
        // In place, and byte for byte: the other slot may be the only one that the disk really has.
        self.write(
            slot.index,
            (slot.version, slot.generation),
            &slot.value,
            Durability::Synced,
        )?;
        (self.generation, self.free_slot) = (slot.generation, 1 - slot.index);
        Ok(())
    }

    fn replace_file(&mut self, newest: Option<&Slot>) -> Result<()> {
        let path = self.path.clone();
        self.path = path.with_extension("new");
        disk::allocate(&*self.disk, &self.path, Self::BYTES)?;
        self.write_again(None)?;
        if newest.is_some() {
            self.write_again(newest)?;
        }
        self.disk
            .rename(&path, &path.with_extension("old"))
            .doing("rename", &path)?;
        self.disk
            .rename(&self.path, &path)
            .doing("rename", &self.path)?;
        self.path = path;
        Ok(())
    }

    /// Replaces the value. After a power cut, the value is this one or, unless this one was synced,
    /// any since the last that was. A failed write is final: open the checkpoint again.
    pub fn store(&mut self, value: &[u8], durability: Durability) -> Result<()> {
        self.generation = self.generation.saturating_add(1);
        self.write(
            self.free_slot,
            (FORMAT_VERSION, self.generation),
            value,
            durability,
        )?;
        if durability == Durability::Synced {
            self.free_slot = 1 - self.free_slot;
        }
        Ok(())
    }

    fn write(
        &mut self,
        index: usize,
        (version, generation): (u32, u64),
        value: &[u8],
        durability: Durability,
    ) -> Result<()> {
        let section = Section::pack(value);
        if HEADER_BYTES + section.stored.len() > SLOT_BYTES {
            return Err(Error::TooLarge {
                what: "a checkpoint",
                bytes: section.stored.len(),
            });
        }
        let mut slot = Vec::with_capacity(HEADER_BYTES + section.stored.len());
        slot.put_slice(MAGIC);
        slot.put_u32_le(0);
        slot.put_u32_le(version);
        slot.put_u32_le(section.stored.len() as u32);
        slot.put_u32_le(section.raw_length as u32);
        slot.put_u64_le(generation);
        slot.put_slice(&section.stored);
        let crc = crc32fast::hash(&slot[8..]);
        slot[4..8].copy_from_slice(&crc.to_le_bytes());
        self.write_bytes(index * SLOT_BYTES, &slot, durability)
    }

    fn write_bytes(&mut self, position: usize, bytes: &[u8], durability: Durability) -> Result<()> {
        if std::mem::replace(&mut self.poisoned, true) {
            return Err(Error::Poisoned);
        }
        self.disk
            .write(&self.path, position as u64, bytes, durability)
            .doing("write", &self.path)?;
        self.poisoned = false;
        Ok(())
    }
}

impl Contents {
    fn read(disk: &dyn Disk, path: &Path) -> Result<Self> {
        let mut contents = Self::default();
        for index in 0..2 {
            let bytes = match contents.read_slot(disk, path, index) {
                Err(error) if error.is_not_found() => break,
                bytes => bytes?,
            };
            let Some((version, generation, section)) = parse_slot(&bytes) else {
                continue;
            };
            if version > FORMAT_VERSION {
                return Err(Error::NewerFormat {
                    path: path.to_owned(),
                    version,
                });
            }
            contents.good_slots += 1;
            if contents
                .newest
                .as_ref()
                .is_none_or(|slot| slot.generation < generation)
                && let Some(value) = section.unpack()
            {
                contents.newest = Some(Slot {
                    index,
                    version,
                    generation,
                    value,
                });
            }
        }
        Ok(contents)
    }

    /// Only as much as its header claims, so that a bad page in the unused rest costs nothing.
    fn read_slot(&mut self, disk: &dyn Disk, path: &Path, index: usize) -> Result<Vec<u8>> {
        let mut read = |length| {
            let read = unreadable::read(
                disk,
                path,
                (index * SLOT_BYTES) as u64,
                length,
                Skip::SetAside,
            )?;
            self.is_partly_unread |= !read.skipped.is_empty();
            Ok(read.bytes)
        };
        let header = read(HEADER_BYTES)?;
        match header.get(12..16).filter(|_| header.starts_with(MAGIC)) {
            Some(mut length) => read(SLOT_BYTES.min(HEADER_BYTES + length.get_u32_le() as usize)),
            None => Ok(header),
        }
    }
}

fn parse_slot(bytes: &[u8]) -> Option<(u32, u64, Section)> {
    let mut header = bytes.get(..HEADER_BYTES)?.strip_prefix(MAGIC)?;
    let (crc, version) = (header.get_u32_le(), header.get_u32_le());
    let (stored_length, raw_length) = (header.get_u32_le() as usize, header.get_u32_le() as usize);
    let stored = bytes[HEADER_BYTES..].get(..stored_length)?;
    (crc == crc32fast::hash(&bytes[8..HEADER_BYTES + stored_length])).then(|| {
        (
            version,
            header.get_u64_le(),
            Section {
                stored: Bytes::copy_from_slice(stored),
                raw_length,
            },
        )
    })
}

/// After a crash between the two renames, the new file is whole and lacks only its name.
fn finish_replacement(disk: &dyn Disk, dir: &Path) -> Result<()> {
    let (path, files) = (dir.join(NAME), disk.list(dir).doing("list", dir)?);
    let exists = |path: &Path| files.iter().any(|(name, _)| dir.join(name) == path);
    let new = path.with_extension("new");
    if exists(&path) || !exists(&new) {
        return Ok(());
    }
    disk.rename(&new, &path).doing("rename", &new)
}
