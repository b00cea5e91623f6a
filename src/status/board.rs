//! The daemon's pipelines together, and the two threads that look after their charts and history.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::warn;

use super::changes::RateLimit;
use super::model::{Overall, PipelineStatus, Status};
use super::monitor::{Monitor, Unsaved};
use super::running_config::RunningConfig;
use super::store::Store;
use super::verdict::add_verdicts;
use crate::config::{self, Config, Digest};
use crate::facts::Facts;

const TICK: Duration = Duration::from_secs(1);
const CLOSE_WITHIN: Duration = Duration::from_secs(1);
/// To spare the flash, the history is written hourly. Trouble is written sooner, within a rate
/// limit.
const SAVE_EVERY: Duration = Duration::from_secs(3_600);
const CONSIDER_SAVING_EVERY: Duration = Duration::from_secs(30);
const EARLY_SAVES: u32 = 4;

pub struct Board {
    pub(super) spool_dir: PathBuf,
    config_file: PathBuf,
    config: Mutex<Configured>,
    started: Instant,
    monitors: Mutex<Vec<Arc<Monitor>>>,
    orphans: Mutex<Vec<(String, Facts)>>,
    health: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
    /// Dropping the first asks the history's thread to finish, and the second closes when it has.
    history_thread: Mutex<Option<(Sender<()>, Receiver<()>)>>,
    /// A disk that hangs must not gather a thread for each client.
    readers: Arc<tokio::sync::Semaphore>,
}

struct Configured {
    shown: RunningConfig,
    digest: Digest,
    history_bytes: u64,
}

impl Board {
    /// Touches nothing. `<spool_dir>/history` will never hold more than `history_bytes`.
    pub fn new(config: &Config, config_file: &Path, history_bytes: u64) -> Arc<Self> {
        let (file, hash) = (config_file.display().to_string(), config.digest.shown());
        let shown = RunningConfig {
            file,
            hash,
            ..RunningConfig::default()
        };
        Arc::new(Self {
            spool_dir: config.dir.clone(),
            config_file: config_file.to_owned(),
            config: Mutex::new(Configured {
                shown,
                digest: config.digest,
                history_bytes,
            }),
            started: Instant::now(),
            monitors: Mutex::default(),
            orphans: Mutex::default(),
            health: OnceLock::new(),
            history_thread: Mutex::default(),
            readers: Arc::new(tokio::sync::Semaphore::new(1)),
        })
    }

    /// A pipeline that starts anew keeps the one that it had.
    pub fn monitor(&self, name: &str, share_bytes: u64) -> Arc<Monitor> {
        let mut monitors = self.monitors.lock();
        let monitor = monitors
            .iter()
            .find(|monitor| monitor.name == name)
            .cloned()
            .unwrap_or_else(|| {
                let new = Arc::new(Monitor::new(name, self.spool_dir.join(name)));
                monitors.push(new.clone());
                new
            });
        monitor.set_share(share_bytes);
        monitor
    }

    pub fn remove_monitor(&self, name: &str) {
        self.monitors
            .lock()
            .extract_if(.., |monitor| monitor.name == name)
            .for_each(|monitor| monitor.detach());
    }

    /// A reload has taken `config`.
    pub fn accept_config(
        &self,
        config: &Config,
        history_bytes: u64,
        changes: Vec<String>,
        needs_restart: Vec<String>,
    ) {
        for monitor in self.monitors() {
            if let Some(pipeline) = config.pipeline(&monitor.name) {
                monitor.set_share(pipeline.share_bytes);
            }
        }
        let mut configured = self.config.lock();
        let before = std::mem::take(&mut configured.shown);
        let (hash, reloads) = (config.digest.shown(), before.reloads + 1);
        let shown = RunningConfig {
            hash,
            reloads,
            error: None,
            changes,
            needs_restart,
            ..before
        };
        *configured = Configured {
            shown,
            digest: config.digest,
            history_bytes,
        };
    }

    pub fn refuse_config(&self, error: String) {
        let shown = &mut self.config.lock().shown;
        shown.reloads += 1;
        shown.error = Some(error);
        shown.changes.clear();
    }

    pub fn show_pending(&self, pipelines: Vec<String>) {
        self.config.lock().shown.pending = pipelines;
    }

    /// A number that differs from before whenever a state has changed. It reads no file.
    pub fn changes(&self) -> u64 {
        let of_pipelines: u64 = self
            .monitors()
            .iter()
            .map(|monitor| monitor.changes())
            .sum();
        of_pipelines + self.config.lock().shown.reloads
    }

    /// Folders with a backlog that the config no longer names.
    pub fn orphans(&self, orphans: Vec<(String, Facts)>) {
        *self.orphans.lock() = orphans;
    }

    /// `is_healthy` must not wait for anything.
    pub fn set_health(&self, is_healthy: Box<dyn Fn() -> bool + Send + Sync>) {
        let _ = self.health.set(is_healthy);
    }

    pub(super) fn start_threads(self: &Arc<Self>) {
        let board = self.clone();
        spawn("status", move || {
            loop {
                board.monitors().iter().for_each(|monitor| monitor.tick());
                thread::sleep(TICK);
            }
        });

        let board = self.clone();
        let (finish, finishing) = mpsc::channel();
        let (done, finished) = mpsc::channel();
        *self.history_thread.lock() = Some((finish, finished));
        spawn("history", move || {
            board.keep_history(&finishing);
            drop(done);
        });
    }

    /// Saves the history, unless that takes more than a second. Returns whether its thread was
    /// running.
    pub(super) fn stop_history(&self) -> bool {
        let Some((finish, finished)) = self.history_thread.lock().take() else {
            return false;
        };
        drop(finish);
        let _ = finished.recv_timeout(CLOSE_WITHIN);
        true
    }

    pub(super) fn is_healthy(&self) -> bool {
        self.health.get().is_none_or(|is_healthy| is_healthy())
    }

    /// Draws `view` from the present status, off the runtime's threads. `None` if that panicked.
    pub(super) async fn view<T: Send + 'static>(
        self: Arc<Self>,
        view: impl FnOnce(&Status) -> T + Send + 'static,
    ) -> Option<T> {
        let turn = self.readers.clone().acquire_owned().await.ok()?;
        let draw = move || {
            let _turn = turn;
            view(&self.status())
        };
        tokio::task::spawn_blocking(draw).await.ok()
    }

    fn monitors(&self) -> Vec<Arc<Monitor>> {
        self.monitors.lock().clone()
    }

    fn running_config(&self) -> RunningConfig {
        let in_file = config::digest(&self.config_file).ok();
        let configured = self.config.lock();
        RunningConfig {
            differs: in_file != Some(configured.digest),
            ..configured.shown.clone()
        }
    }

    /// It may wait for the disk.
    pub fn status(&self) -> Status {
        let mut status = Status::of(&self.spool_dir);
        (status.running, status.uptime_seconds) = (true, Some(self.started.elapsed().as_secs()));
        status.config = Some(self.running_config());
        let free_bytes = status.filesystem_free_bytes;
        status.pipelines.extend(
            self.monitors()
                .iter()
                .map(|monitor| monitor.status(free_bytes)),
        );
        for (name, facts) in self.orphans.lock().iter() {
            status.pipelines.push(PipelineStatus::from_files(
                name,
                Overall::Orphaned,
                facts.clone(),
            ));
        }
        add_verdicts(&mut status);
        status
    }

    fn keep_history(&self, finishing: &Receiver<()>) {
        let mut store = Store::new(&self.spool_dir, self.config.lock().history_bytes);
        let mut stored = store.load();
        for monitor in self.monitors() {
            monitor.follow(stored.remove(&monitor.name).unwrap_or_default());
        }
        drop(stored);

        let mut saved = Instant::now();
        let mut early = RateLimit::new(EARLY_SAVES, SAVE_EVERY, saved);
        loop {
            let is_last =
                finishing.recv_timeout(CONSIDER_SAVING_EVERY) != Err(RecvTimeoutError::Timeout);
            let monitors = self.monitors();
            store.allowed_bytes = self.config.lock().history_bytes;
            let is_due = match monitors
                .iter()
                .map(|monitor| monitor.unsaved())
                .max()
                .unwrap_or_default()
            {
                Unsaved::Nothing => false,
                _ if is_last || saved.elapsed() >= SAVE_EVERY => true,
                Unsaved::Trouble => early.take(Instant::now()),
                Unsaved::Routine => false,
            };
            if is_due {
                store.save(
                    monitors
                        .iter()
                        .map(|monitor| (monitor.name.clone(), monitor.history_to_save()))
                        .collect(),
                );
                saved = Instant::now();
            }
            if is_last {
                return;
            }
        }
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) {
    if let Err(error) = thread::Builder::new().name(name.into()).spawn(work) {
        warn!("cannot start the {name} thread: {error}. Delivery is not affected.");
    }
}
