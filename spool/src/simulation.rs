//! A disk in memory that knows written from durable.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::io::Errno;

use crate::disk::{Disk, Durability, PAGE_BYTES};

/// The unit in which writes are torn, reordered and lost. Small, so that small frames tear too.
const SECTOR_BYTES: usize = 128;

/// How a call goes wrong.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// That call fails. A failed sync leaves its pages in the cache and never writes them, as Linux
    /// does.
    Once,
    /// That call and all later ones fail, until [`SimulatedDisk::mend`].
    Lasting,
    /// The process dies in that call. Like `Lasting`, but what it wrote may yet reach the disk.
    Crash,
}

/// How far a read error reaches. All but the first last until [`SimulatedDisk::mend_reads`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReadFault {
    /// That call fails.
    Once,
    /// One of the pages that the call wanted fails, or the listing that it wanted.
    Page,
    /// All of that file fails, or that listing.
    File,
    /// Every read and every listing fails. Writes go on.
    Disk,
}

/// Every choice that it makes follows from its seed.
pub struct SimulatedDisk(Mutex<State>);

#[derive(Clone, Default)]
struct File {
    cached: Vec<u8>,
    durable: Vec<u8>,
    dirty: Vec<usize>,
    name_is_durable: bool,
    unreadable: Vec<Range<u64>>,
}

#[derive(Clone)]
struct State {
    random: fastrand::Rng,
    files: BTreeMap<PathBuf, File>,
    /// Deleted, but the directory has not been synced since.
    unlinked: BTreeMap<PathBuf, File>,
    calls: u64,
    fault: Option<(u64, Fault)>,
    no_space: bool,
    reads: Reads,
}

#[derive(Clone, Default)]
struct Reads {
    calls: u64,
    fault: Option<(u64, ReadFault)>,
    is_disk_failing: bool,
    failing_dir: Option<PathBuf>,
}

impl File {
    fn write_back(&mut self, mut reaches_disk: impl FnMut() -> bool) {
        for sector in std::mem::take(&mut self.dirty)
            .into_iter()
            .filter(|_| reaches_disk())
        {
            let bytes = sector * SECTOR_BYTES..self.cached.len().min((sector + 1) * SECTOR_BYTES);
            self.durable.resize(self.cached.len(), 0);
            self.durable[bytes.clone()].copy_from_slice(&self.cached[bytes]);
        }
    }
}

impl State {
    fn fault(&mut self) -> Option<Fault> {
        self.calls += 1;
        let (at, fault) = self.fault?;
        (self.calls == at || self.calls > at && fault != Fault::Once).then_some(fault)
    }

    fn call(&mut self) -> io::Result<()> {
        self.fault().map_or(Ok(()), |_| Err(Errno::IO.into()))
    }

    /// Counts a read or a listing. Returns a fault that is to begin with it.
    fn read_call(&mut self) -> io::Result<Option<ReadFault>> {
        self.call()?;
        let reads = &mut self.reads;
        reads.calls += 1;
        let fault = reads
            .fault
            .take_if(|(at, _)| *at == reads.calls)
            .map(|(_, fault)| fault);
        reads.is_disk_failing |= fault == Some(ReadFault::Disk);
        if reads.is_disk_failing || fault == Some(ReadFault::Once) {
            return Err(Errno::IO.into());
        }
        Ok(fault)
    }

    fn list(&self, dir: &Path) -> Vec<(String, u64)> {
        let within = self
            .files
            .iter()
            .filter(|(path, _)| path.parent() == Some(dir));
        within
            .filter_map(|(path, file)| {
                Some((
                    path.file_name()?.to_str()?.to_owned(),
                    file.cached.len() as u64,
                ))
            })
            .collect()
    }

    fn read(&self, path: &Path, position: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let file = self.files.get(path).ok_or(Errno::NOENT)?;
        io::Read::read(
            &mut file.cached.get(position as usize..).unwrap_or_default(),
            buffer,
        )
    }
}

impl SimulatedDisk {
    /// An empty disk.
    pub fn new(seed: u64) -> Arc<Self> {
        let (files, unlinked, reads) = Default::default();
        let random = fastrand::Rng::with_seed(seed);
        Arc::new(Self(Mutex::new(State {
            random,
            files,
            unlinked,
            calls: 0,
            fault: None,
            no_space: false,
            reads,
        })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Another disk in the same state.
    pub fn copy(&self) -> Arc<Self> {
        Arc::new(Self(Mutex::new(self.state().clone())))
    }

    /// Makes the `nth` call from now go wrong, counting from 1.
    pub fn fail(&self, nth: u64, fault: Fault) {
        let mut state = self.state();
        state.fault = Some((state.calls + nth, fault));
    }

    /// How many calls it has had.
    pub fn calls(&self) -> u64 {
        self.state().calls
    }

    /// The fault that has struck, if one has.
    pub fn struck(&self) -> Option<Fault> {
        let state = self.state();
        state
            .fault
            .filter(|(at, _)| state.calls >= *at)
            .map(|(_, fault)| fault)
    }

    /// Ends or calls off the fault.
    pub fn mend(&self) {
        self.state().fault = None;
    }

    /// Makes the `nth` read or listing from now fail, counting from 1. A power cut does not mend
    /// it.
    pub fn fail_read(&self, nth: u64, fault: ReadFault) {
        let reads = &mut self.state().reads;
        reads.fault = Some((reads.calls + nth, fault));
    }

    /// Whether that call has yet to come.
    pub fn is_read_fault_armed(&self) -> bool {
        self.state().reads.fault.is_some()
    }

    /// Makes these bytes of a file fail to read.
    pub fn spoil(&self, path: &Path, bytes: Range<u64>) {
        if let Some(file) = self.state().files.get_mut(path) {
            file.unreadable.push(bytes);
        }
    }

    /// The files that have such bytes.
    pub fn spoilt(&self) -> Vec<PathBuf> {
        let files = &self.state().files;
        files
            .iter()
            .filter(|(_, file)| !file.unreadable.is_empty())
            .map(|(path, _)| path.clone())
            .collect()
    }

    /// Ends or calls off every read fault.
    pub fn mend_reads(&self) {
        let State {
            files,
            unlinked,
            reads,
            ..
        } = &mut *self.state();
        *reads = Reads::default();
        files
            .values_mut()
            .chain(unlinked.values_mut())
            .for_each(|file| file.unreadable.clear());
    }

    /// The same files for one who only reads, with no faults and no calls counted.
    pub fn flawless(self: &Arc<Self>) -> Arc<dyn Disk> {
        Arc::new(Flawless(self.clone()))
    }

    /// While set, no file can be created or grow.
    pub fn set_full(&self, full: bool) {
        self.state().no_space = full;
    }

    /// Keeps none, some or all of what was not synced, and forgets the page cache.
    pub fn cut_power(&self) {
        let State {
            random,
            files,
            unlinked,
            fault,
            ..
        } = &mut *self.state();
        *fault = None;
        let kept_in_four = random.u8(0..=4);
        files.retain(|_, file| file.name_is_durable || random.bool());
        for (path, file) in std::mem::take(unlinked)
            .into_iter()
            .filter(|_| random.bool())
        {
            files.insert(path, file);
        }
        for file in files.values_mut() {
            file.write_back(|| random.u8(0..4) < kept_in_four);
            file.cached.clone_from(&file.durable);
            file.name_is_durable = true;
        }
    }

    /// Every file's path.
    pub fn paths(&self) -> Vec<PathBuf> {
        self.state().files.keys().cloned().collect()
    }

    /// A file's bytes, as a reader would see them.
    pub fn contents(&self, path: &Path) -> Option<Vec<u8>> {
        self.state().files.get(path).map(|file| file.cached.clone())
    }

    /// Replaces, creates or deletes a file behind the log's back, durably.
    pub fn tamper(&self, path: &Path, contents: Option<Vec<u8>>) {
        let file = |bytes: Vec<u8>| File {
            cached: bytes.clone(),
            durable: bytes,
            name_is_durable: true,
            ..File::default()
        };
        match contents {
            Some(bytes) => self.state().files.insert(path.to_owned(), file(bytes)),
            None => self.state().files.remove(path),
        };
    }
}

impl Disk for SimulatedDisk {
    fn list(&self, dir: &Path) -> io::Result<Vec<(String, u64)>> {
        let mut state = self.state();
        if state.read_call()?.is_some() {
            state.reads.failing_dir = Some(dir.to_owned());
        }
        if state.reads.failing_dir.as_deref() == Some(dir) {
            return Err(Errno::IO.into());
        }
        Ok(state.list(dir))
    }

    fn read(&self, path: &Path, position: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let mut state = self.state();
        let fault = state.read_call()?;
        let State { files, random, .. } = &mut *state;
        let file = files.get_mut(path).ok_or(Errno::NOENT)?;
        let end = (position + buffer.len() as u64).min(file.cached.len() as u64);
        match fault {
            Some(ReadFault::Page) if position < end => {
                let page = random.u64(position..end) / PAGE_BYTES as u64 * PAGE_BYTES as u64;
                file.unreadable.push(page..page + PAGE_BYTES as u64);
            }
            Some(ReadFault::File) => file.unreadable.push(0..u64::MAX),
            _ => {}
        }
        if position < end
            && file
                .unreadable
                .iter()
                .any(|bytes| bytes.start < end && position < bytes.end)
        {
            return Err(Errno::IO.into());
        }
        state.read(path, position, buffer)
    }

    fn allocate(&self, path: &Path, length: u64) -> io::Result<()> {
        let mut state = self.state();
        state.call()?;
        let no_space = state.no_space;
        let file = state.files.entry(path.to_owned()).or_default();
        if file.cached.len() < length as usize {
            if no_space {
                return Err(Errno::NOSPC.into());
            }
            file.cached.resize(length as usize, 0);
        }
        Ok(())
    }

    fn write(
        &self,
        path: &Path,
        position: u64,
        bytes: &[u8],
        durability: Durability,
    ) -> io::Result<()> {
        let mut state = self.state();
        let fault = state.fault();
        let is_first_failure = state.fault.is_some_and(|(at, _)| at == state.calls);
        let State { random, files, .. } = &mut *state;
        if fault.is_some() && !is_first_failure {
            return Err(Errno::IO.into());
        }
        let file = files.get_mut(path).ok_or(Errno::NOENT)?;
        let length = if fault.is_some() && random.bool() {
            random.usize(..=bytes.len())
        } else {
            bytes.len()
        };
        let range = position as usize..position as usize + length;
        file.cached.resize(file.cached.len().max(range.end), 0);
        file.cached[range.clone()].copy_from_slice(&bytes[..length]);
        file.dirty
            .extend(range.start / SECTOR_BYTES..range.end.div_ceil(SECTOR_BYTES));
        match (fault, durability) {
            (None, Durability::Synced) => file.write_back(|| true),
            (Some(Fault::Once | Fault::Lasting), Durability::Synced) => {
                file.write_back(|| random.bool())
            }
            _ => {}
        }
        fault.map_or(Ok(()), |_| Err(Errno::IO.into()))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut state = self.state();
        state.call()?;
        let file = state.files.remove(path).ok_or(Errno::NOENT)?;
        if file.name_is_durable {
            state.unlinked.insert(path.to_owned(), file);
        }
        Ok(())
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        let mut state = self.state();
        state.call()?;
        state.unlinked.retain(|path, _| path.parent() != Some(dir));
        for (_, file) in state
            .files
            .iter_mut()
            .filter(|(path, _)| path.parent() == Some(dir))
        {
            file.name_is_durable = true;
        }
        Ok(())
    }

    /// Durable at once, as far as the file's old name was.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.state();
        state.call()?;
        let file = state.files.remove(from).ok_or(Errno::NOENT)?;
        state.files.insert(to.to_owned(), file);
        Ok(())
    }
}

struct Flawless(Arc<SimulatedDisk>);

impl Disk for Flawless {
    fn list(&self, dir: &Path) -> io::Result<Vec<(String, u64)>> {
        Ok(self.0.state().list(dir))
    }

    fn read(&self, path: &Path, position: u64, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.state().read(path, position, buffer)
    }

    fn allocate(&self, _: &Path, _: u64) -> io::Result<()> {
        Err(Errno::ROFS.into())
    }

    fn write(&self, _: &Path, _: u64, _: &[u8], _: Durability) -> io::Result<()> {
        Err(Errno::ROFS.into())
    }

    fn remove(&self, _: &Path) -> io::Result<()> {
        Err(Errno::ROFS.into())
    }

    fn sync_dir(&self, _: &Path) -> io::Result<()> {
        Err(Errno::ROFS.into())
    }
}
