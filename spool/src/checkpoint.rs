//! A small value that is replaced atomically and needs no free space: two slots, written in turn.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};

use crate::FORMAT_VERSION;
use crate::disk::{self, Disk, Durability};
use crate::error::{Doing, Error, Result};
use crate::section::Section;

const MAGIC: &[u8; 4] = b"SPCK";
const HEADER_BYTES: usize = 28;
const SLOT_BYTES: usize = 128 << 10;
const NAME: &str = "checkpoint";

/// The file `checkpoint` in a directory.
pub struct Checkpoint {
    disk: Arc<dyn Disk>,
    path: PathBuf,
    generation: u64,
    /// The other slot holds the newest synced value, and must not be touched.
    free_slot: usize,
    poisoned: bool,
}

struct Slot {
    index: usize,
    generation: u64,
    value: Bytes,
}

impl Checkpoint {
    /// What the file takes on disk.
    pub const BYTES: u64 = 2 * SLOT_BYTES as u64;

    /// The newest whole value, without writing. `None` if the file is missing or holds none.
    pub fn read(disk: &dyn Disk, dir: &Path) -> Result<Option<Bytes>> {
        Ok(newest_slot(disk, &dir.join(NAME))?.map(|slot| slot.value))
    }

    /// Creates the file if need be, and returns the newest value, having made sure that it is durable.
    pub fn open(disk: Arc<dyn Disk>, dir: &Path) -> Result<(Self, Option<Bytes>)> {
        let path = dir.join(NAME);
        let newest = newest_slot(&*disk, &path)?;
        let files = disk.list(dir).doing("list", dir)?;
        if !files.iter().any(|(name, length)| name == NAME && *length >= Self::BYTES) {
            disk::allocate(&*disk, &path, Self::BYTES)?;
        }
        let mut checkpoint = Self { disk, path, generation: 0, free_slot: 0, poisoned: false };
        match &newest {
            Some(slot) => {
                // In place: the other slot may be the only one that the disk really has.
                checkpoint.write(slot.index, slot.generation, &slot.value, Durability::Synced)?;
                (checkpoint.generation, checkpoint.free_slot) = (slot.generation, 1 - slot.index);
            }
            // Some file systems need free space to write into space that was only reserved.
            None => checkpoint.write_bytes(0, &vec![0; Self::BYTES as usize], Durability::Synced)?,
        }
        checkpoint.disk.sync_dir(dir).doing("sync", dir)?;
        Ok((checkpoint, newest.map(|slot| slot.value)))
    }

    /// Replaces the value. After a power cut, the value is this one or, unless this one was synced,
    /// any since the last that was. A failed write is final: open the checkpoint again.
    pub fn store(&mut self, value: &[u8], durability: Durability) -> Result<()> {
        self.generation = self.generation.saturating_add(1);
        self.write(self.free_slot, self.generation, value, durability)?;
        if durability == Durability::Synced {
            self.free_slot = 1 - self.free_slot;
        }
        Ok(())
    }

    fn write(&mut self, index: usize, generation: u64, value: &[u8], durability: Durability) -> Result<()> {
        let section = Section::pack(value);
        if HEADER_BYTES + section.stored.len() > SLOT_BYTES {
            return Err(Error::TooLarge { what: "a checkpoint", bytes: section.stored.len() });
        }
        let mut slot = Vec::with_capacity(HEADER_BYTES + section.stored.len());
        slot.put_slice(MAGIC);
        slot.put_u32_le(0);
        slot.put_u32_le(FORMAT_VERSION);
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
        self.disk.write(&self.path, position as u64, bytes, durability).doing("write", &self.path)?;
        self.poisoned = false;
        Ok(())
    }
}

fn newest_slot(disk: &dyn Disk, path: &Path) -> Result<Option<Slot>> {
    let file = match disk::read(disk, path, 0, Checkpoint::BYTES as usize) {
        Err(error) if error.is_not_found() => return Ok(None),
        file => file?,
    };
    let mut newest: Option<Slot> = None;
    for (index, bytes) in file.chunks(SLOT_BYTES).enumerate() {
        let Some((version, generation, section)) = parse_slot(bytes) else { continue };
        if version > FORMAT_VERSION {
            return Err(Error::NewerFormat { path: path.to_owned(), version });
        }
        if newest.as_ref().is_none_or(|slot| slot.generation < generation) {
            newest = section.unpack().map(|value| Slot { index, generation, value }).or(newest);
        }
    }
    Ok(newest)
}

fn parse_slot(bytes: &[u8]) -> Option<(u32, u64, Section)> {
    let mut header = bytes.get(..HEADER_BYTES)?.strip_prefix(MAGIC)?;
    let (crc, version) = (header.get_u32_le(), header.get_u32_le());
    let (stored_length, raw_length) = (header.get_u32_le() as usize, header.get_u32_le() as usize);
    let stored = bytes[HEADER_BYTES..].get(..stored_length)?;
    (crc == crc32fast::hash(&bytes[8..HEADER_BYTES + stored_length])).then(|| {
        (version, header.get_u64_le(), Section { stored: Bytes::copy_from_slice(stored), raw_length })
    })
}
