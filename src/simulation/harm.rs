//! Damage to the spool's files, pages that stay unreadable, and which messages they touch.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use spool_wal::simulation::SimulatedDisk;
use spool_wal::{Offset, Reader};

use super::clickhouse::LONGEST_INSERT;
use super::daemon::named_tail;
use super::message::Payload;
use super::stage::DIR;
use super::world::World;
use crate::read_retry::{CHECKPOINT_PATIENCE, SEGMENT_PATIENCE};

pub const PAGE_BYTES: u64 = 4096;

/// By id.
#[derive(Default)]
pub struct Harmed {
    /// Their frames were destroyed.
    pub damaged: BTreeSet<usize>,
    /// They came before the loss of every frame, when no checkpoint named any. The spool then
    /// begins anew.
    pub wiped: BTreeSet<usize>,
    /// They have lain in a file with a page that did not read.
    pub unread: BTreeSet<usize>,
}

fn is_segment(path: &Path) -> bool {
    path.extension().is_some_and(|end| end == "seg")
}

impl World {
    pub fn segments_in(&self, dir: &Path) -> Vec<PathBuf> {
        let paths = self.stage.disk.paths().into_iter();
        paths
            .filter(|path| path.parent() == Some(dir) && is_segment(path))
            .collect()
    }

    /// The ids in a segment's good frames. It is read alone on another disk, where no marker hides
    /// any.
    fn ids_in(&self, segment: &Path) -> Vec<usize> {
        let alone = SimulatedDisk::new(0);
        alone.tamper(segment, self.stage.disk.contents(segment));
        let (mut reader, mut ids) = (Reader::new(alone, segment.parent().unwrap()), Vec::new());
        while let Some(frame) = reader.next_frame().unwrap() {
            // A dead letter that found no room has no payload.
            let unpacked = frame.unpack().unwrap();
            let payloads = unpacked
                .records()
                .map(|record| record.payload)
                .filter(|payload| !payload.is_empty());
            ids.extend(payloads.map(|payload| Payload::read(payload).id));
        }
        ids
    }

    /// Replaces or deletes one of the log's segments, and notes which messages that takes.
    pub fn harm_segment(&mut self, segment: &Path, contents: Option<Vec<u8>>) {
        let disk = &self.stage.disk;
        let mut taken = BTreeSet::from_iter(self.ids_in(segment));
        disk.tamper(segment, contents);
        self.ids_in(segment)
            .iter()
            .for_each(|kept| _ = taken.remove(kept));

        let is_blank = Reader::new(disk.flawless(), Path::new(DIR))
            .next_frame()
            .unwrap()
            .is_none();
        let is_unnamed = named_tail(&*disk.flawless()).unwrap().end == Offset(0);
        if is_unnamed && is_blank {
            self.harmed
                .wiped
                .extend(0..self.nats.lock().unwrap().messages.len());
        }
        self.harmed.damaged.extend(taken);
    }

    pub fn damage_segment(&mut self) {
        self.decay();
        let segments = self.segments_in(Path::new(DIR));
        if !segments.is_empty() {
            let index = self.stage.roll(..segments.len() as u64) as usize;
            self.harm_segment(&segments[index], self.damaged(&segments[index]));
        }
    }

    /// Most often it takes the newer of the two slots.
    pub fn damage_checkpoint(&mut self) {
        self.decay();
        let path = Path::new(DIR).join("checkpoint");
        self.stage.disk.tamper(&path, self.damaged(&path));
    }

    pub fn lose_checkpoint(&mut self) {
        self.decay();
        self.stage
            .disk
            .tamper(&Path::new(DIR).join("checkpoint"), None);
    }

    /// The page cache hides decay until the next boot, which no abandoned insert outlasts.
    fn decay(&mut self) {
        self.cut_power();
        self.stage.pass(LONGEST_INSERT);
    }

    /// What is left of a file after some damage.
    fn damaged(&self, path: &Path) -> Option<Vec<u8>> {
        let mut bytes = self
            .stage
            .disk
            .contents(path)
            .filter(|bytes| !bytes.is_empty())?;
        let used = bytes.iter().rposition(|byte| *byte != 0).unwrap_or(0);
        let (at, kind) = (
            self.stage.roll(..=used as u64) as usize,
            self.stage.roll(..5),
        );
        self.stage.tell(format_args!(
            "damage of kind {kind} to {} at {at} of {used}",
            path.display()
        ));
        match kind {
            0 => return None,
            1 => bytes.truncate(at),
            2 => bytes[at..].fill(0),
            _ => bytes[at] ^= 0x40,
        }
        Some(bytes)
    }

    /// One page of a segment, most often the newest, stops reading for longer than spool waits.
    pub fn spoil_segment(&mut self, dir: &Path) {
        let segments = self.segments_in(dir);
        let Some(newest) = segments.len().checked_sub(1) else {
            return;
        };
        let index = if self.stage.one_in(2) {
            newest
        } else {
            self.stage.roll(..=newest as u64) as usize
        };
        let pages = self
            .stage
            .disk
            .contents(&segments[index])
            .map_or(0, |bytes| bytes.len() as u64 / PAGE_BYTES);
        self.spoil(
            &segments[index],
            self.stage.roll(..pages.max(1)) * PAGE_BYTES,
            SEGMENT_PATIENCE,
        );
    }

    pub fn spoil_checkpoint(&mut self) {
        let slot = self.stage.pick(&[0, 128 << 10]);
        self.spoil(
            &Path::new(DIR).join("checkpoint"),
            slot,
            CHECKPOINT_PATIENCE,
        );
    }

    /// Only one at a time: with no segment that reads, spool rightly waits for good.
    fn spoil(&mut self, path: &Path, position: u64, patience: Duration) {
        self.stage.disk.mend_reads();
        if self.stage.one_in(2) {
            self.cut_power();
        }
        self.stage.tell(format_args!(
            "the page at {position} of {} is unreadable",
            path.display()
        ));
        self.stage.disk.spoil(path, position..position + PAGE_BYTES);
        self.has_bad_page = true;
        for _ in 0..self.stage.roll(..12) {
            self.publish(self.stage.roll(..6));
            self.tick(patience / 4, 3, 5);
        }
    }

    /// Rows are also appended to a page that does not read, so this is noted after every tick.
    pub fn note_unread(&mut self) {
        for path in self
            .stage
            .disk
            .spoilt()
            .into_iter()
            .filter(|path| is_segment(path))
        {
            self.harmed.unread.extend(self.ids_in(&path));
        }
    }
}
