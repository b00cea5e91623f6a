//! The history on disk, in sled.
//!
//! sled never runs inside the daemon. It can hang on a full disk, it trusts lengths that it reads,
//! it keeps a pool of threads, and on opening it runs `sync` on the whole machine. So each load or
//! save is a short-lived child of our own binary, with an empty `PATH`, which is killed if it
//! lingers.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use tracing::warn;

use super::history::History;
use super::model::free_bytes;

/// The hidden subcommand that [`run_store`] serves.
pub const STORE_COMMAND: &str = "history-store";

/// Small, since sled writes a whole leaf for each changed entry.
const LEAF_ENTRIES: usize = 64;
/// What a save may add beside its entries: metadata, and a partly used block in each of sled's
/// files.
const OVERHEAD_BYTES: u64 = 192 << 10;
const LARGEST_STORE_BYTES: u64 = 16 << 20;
const DAEMON_PATIENCE: Duration = Duration::from_secs(60);
const READER_PATIENCE: Duration = Duration::from_secs(2);

type Histories = BTreeMap<String, History>;
/// Keys are `pipeline/list/time/place`, and values are JSON.
type Entries = BTreeMap<String, String>;

/// The daemon's side. Whatever fails here costs the history and nothing else.
pub struct Store {
    dir: PathBuf,
    pub allowed_bytes: u64,
    failures: u32,
}

impl Store {
    pub fn new(spool_dir: &Path, allowed_bytes: u64) -> Self {
        Self {
            dir: spool_dir.join("history"),
            allowed_bytes,
            failures: 0,
        }
    }

    /// A store that cannot be read is set aside, or deleted if there is no room to keep it.
    pub fn load(&mut self) -> Histories {
        let [store, aside] = self.folders();
        if !self.fits(0) {
            self.clear();
        }
        // Opening writes, and the last of a disk belongs to the rows.
        if !store.exists() || !self.has_room() {
            return Histories::new();
        }
        load(&store, DAEMON_PATIENCE).unwrap_or_else(|error| {
            warn!(
                "the history in {} starts afresh: {error:#}. No row depends on it.",
                store.display()
            );
            remove(&aside);
            if size(&store) > self.allowed_bytes / 4 || fs::rename(&store, &aside).is_err() {
                remove(&store);
            }
            Histories::new()
        })
    }

    pub fn save(&mut self, mut histories: Histories) {
        let input = loop {
            let input = json(&entries(&histories));
            if input.len() as u64 <= (self.allowed_bytes / 8).max(2) {
                break input;
            }
            histories.values_mut().for_each(History::halve);
        };
        if !self.has_room() {
            return;
        }
        // Each save is the whole history, so starting afresh loses nothing.
        if self.failures > 0 || !self.fits(2 * input.len() as u64) {
            self.clear();
        }
        match run_child(&self.dir.join("sled"), Some(input), DAEMON_PATIENCE) {
            Ok(_) => self.failures = 0,
            Err(error) => {
                if self.failures == 0 {
                    warn!(
                        "cannot save the history in {}: {error:#}. No row depends on it.",
                        self.dir.display()
                    );
                }
                self.failures += 1;
            }
        }
    }

    /// The store, and one that was set aside. Whatever else lies beside them is not ours.
    fn folders(&self) -> [PathBuf; 2] {
        ["sled", "broken"].map(|name| self.dir.join(name))
    }

    fn fits(&self, more_bytes: u64) -> bool {
        let used_bytes: u64 = self.folders().iter().map(|folder| size(folder)).sum();
        used_bytes + more_bytes + OVERHEAD_BYTES <= self.allowed_bytes
    }

    fn clear(&self) {
        self.folders().iter().for_each(|folder| remove(folder));
    }

    fn has_room(&self) -> bool {
        self.dir
            .parent()
            .and_then(free_bytes)
            .is_none_or(|free| free > self.allowed_bytes)
    }
}

/// The history of a spool that no daemon runs, read from a copy because opening sled writes to it.
pub fn read_history(spool_dir: &Path) -> Histories {
    let read = || {
        let store = spool_dir.join("history/sled");
        ensure!(store.is_dir() && size(&store) <= LARGEST_STORE_BYTES);
        // In memory if we can, where sled's syncs cost nothing.
        let scratch = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir())?;
        copy(&store, scratch.path())?;
        load(scratch.path(), READER_PATIENCE)
    };
    read().unwrap_or_default()
}

fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}

fn entries(histories: &Histories) -> Entries {
    let mut entries = Entries::new();
    for (pipeline, history) in histories {
        let mut add = |list: &str, at_ms: i64, value: String| {
            let keys = (0..).map(|place| format!("{pipeline}/{list}/{at_ms:014}/{place:03}"));
            let key = keys.into_iter().find(|key| !entries.contains_key(key));
            entries.extend(key.map(|key| (key, value)));
        };
        history
            .events
            .iter()
            .for_each(|event| add("event", event.at_ms, json(event)));
        history
            .batches
            .iter()
            .for_each(|batch| add("batch", batch.at_ms, json(batch)));
        history
            .hours
            .iter()
            .for_each(|hour| add("hour", hour.at_ms, json(hour)));
    }
    entries
}

/// Entries of another release that this one cannot read are passed over.
fn load(store: &Path, patience: Duration) -> Result<Histories> {
    let mut histories = Histories::new();
    for (key, value) in serde_json::from_slice::<Entries>(&run_child(store, None, patience)?)? {
        let mut parts = key.split('/');
        let history = histories
            .entry(parts.next().unwrap_or_default().to_owned())
            .or_default();
        match parts.next() {
            Some("event") => history.events.extend(serde_json::from_str(&value).ok()),
            Some("batch") => history.batches.extend(serde_json::from_str(&value).ok()),
            Some("hour") => history.hours.extend(serde_json::from_str(&value).ok()),
            _ => {}
        }
    }
    histories
        .values_mut()
        .flat_map(|history| &mut history.events)
        .for_each(|event| event.ongoing = false);
    Ok(histories)
}

fn run_child(store: &Path, input: Option<String>, patience: Duration) -> Result<Vec<u8>> {
    // This name still means us after an upgrade has replaced the file.
    let own = Path::new("/proc/self/exe");
    let mut command = Command::new(if own.exists() {
        own.to_owned()
    } else {
        std::env::current_exe()?
    });
    command
        .arg(STORE_COMMAND)
        .args(input.is_some().then_some("--save"))
        .arg("--")
        .arg(store);
    command
        .env("PATH", "/dev/null")
        .env("RAYON_NUM_THREADS", "2");
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;

    let (mut stdin, stdout) = child
        .stdin
        .take()
        .zip(child.stdout.take())
        .context("it has no pipes")?;
    let (sender, answer) = mpsc::channel();
    let talking = thread::Builder::new().spawn(move || {
        let mut output = Vec::new();
        let _ = writeln!(stdin, "{}", input.unwrap_or_default());
        let _ = stdout.take(LARGEST_STORE_BYTES).read_to_end(&mut output);
        let _ = sender.send(output);
    });
    let output = talking
        .ok()
        .and_then(|_| answer.recv_timeout(patience).ok());
    let _ = child.kill();
    child.wait()?;
    let output = output.context("sled did not finish")?;
    ensure!(
        output.starts_with(b"{"),
        "sled failed{}",
        String::from_utf8_lossy(&output)
    );
    Ok(output)
}

#[derive(Debug, clap::Args)]
pub struct StoreArgs {
    /// Make the store hold the entries on standard input
    #[arg(long)]
    save: bool,
    store: PathBuf,
}

/// The child's side. It prints the entries as a JSON object, or else what went wrong.
pub fn run_store(args: &StoreArgs) -> ! {
    let mut input = String::new();
    let _ = io::stdin().read_line(&mut input);
    // The parent keeps our input open, so its end means that we are an orphan and must stop
    // writing.
    thread::spawn(|| {
        let _ = io::stdin().read(&mut [0]);
        std::process::exit(1);
    });
    let answer = exchange(args, &input)
        .map_or_else(|error| format!(": {error:#}"), |entries| json(&entries));
    let _ = super::print(answer);
    std::process::exit(0)
}

fn exchange(args: &StoreArgs, input: &str) -> Result<Entries> {
    let wanted: Option<Entries> = args.save.then(|| serde_json::from_str(input)).transpose()?;
    let config = sled::Config::new()
        .path(&args.store)
        .flush_every_ms(None)
        .cache_capacity_bytes(4 << 20);
    // Dropping it would flush again, which is where it hangs.
    let db = std::mem::ManuallyDrop::new(config.open::<LEAF_ENTRIES>()?);
    let mut stored = Entries::new();
    for entry in db.iter() {
        let (key, value) = entry?;
        stored.insert(
            String::from_utf8(key.to_vec())?,
            String::from_utf8(value.to_vec())?,
        );
    }
    let Some(wanted) = wanted else {
        return Ok(stored);
    };
    for key in stored.keys().filter(|key| !wanted.contains_key(*key)) {
        db.remove(key)?;
    }
    for (key, value) in wanted
        .iter()
        .filter(|(key, value)| stored.get(*key) != Some(value))
    {
        db.insert(key, value.as_bytes())?;
    }
    db.flush()?;
    Ok(Entries::new())
}

/// By length or by blocks, whichever is more.
fn size(path: &Path) -> u64 {
    let Ok(metadata) = fs::symlink_metadata(path) else {
        return 0;
    };
    let children = metadata
        .is_dir()
        .then(|| fs::read_dir(path).ok())
        .flatten()
        .into_iter()
        .flatten()
        .flatten();
    metadata.len().max(metadata.blocks() * 512)
        + children.map(|child| size(&child.path())).sum::<u64>()
}

fn remove(path: &Path) {
    let _ = fs::remove_dir_all(path).or_else(|_| fs::remove_file(path));
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (kind, target) = (entry.file_type()?, to.join(entry.file_name()));
        if kind.is_dir() {
            copy(&entry.path(), &target)?;
        } else if kind.is_file() {
            // Not `fs::copy`, which would keep a read-only file read-only.
            fs::write(target, fs::read(entry.path())?)?;
        }
    }
    Ok(())
}
