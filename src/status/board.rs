//! The daemon's pipelines together, and the two threads that look after their charts and history.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::warn;

use super::changes::Allowance;
use super::metrics::Metrics;
use super::model::{Overall, PipelineStatus, Status};
use super::monitor::{Monitor, Unsaved};
use super::store::Store;
use super::{http, socket};
use crate::facts::Facts;

const TICK: Duration = Duration::from_secs(1);
const CLOSE_WITHIN: Duration = Duration::from_secs(1);
/// To spare the flash, the history is written hourly. Trouble is written sooner, within an allowance.
const SAVE_EVERY: Duration = Duration::from_secs(3_600);
const CONSIDER_SAVING_EVERY: Duration = Duration::from_secs(30);
const EARLY_SAVES: u32 = 4;

pub struct Board {
    pub(super) spool_dir: PathBuf,
    pub(super) metrics: Metrics,
    history_bytes: u64,
    started: Instant,
    monitors: Mutex<Vec<Arc<Monitor>>>,
    orphans: Mutex<Vec<(String, Facts)>>,
    health: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
    /// Dropping the first asks the history's thread to finish, and the second closes when it has.
    historian: Mutex<Option<(Sender<()>, Receiver<()>)>>,
    /// A disk that hangs must not gather a thread for each client.
    readers: Arc<tokio::sync::Semaphore>,
}

impl Board {
    /// Touches nothing. `<spool_dir>/history` will never hold more than `history_bytes`.
    pub fn new(spool_dir: &Path, history_bytes: u64) -> Arc<Self> {
        Arc::new(Self {
            spool_dir: spool_dir.to_owned(),
            metrics: Metrics::new(),
            history_bytes,
            started: Instant::now(),
            monitors: Mutex::default(),
            orphans: Mutex::default(),
            health: OnceLock::new(),
            historian: Mutex::default(),
            readers: Arc::new(tokio::sync::Semaphore::new(1)),
        })
    }

    pub fn monitor(&self, name: &str, share_bytes: u64) -> Arc<Monitor> {
        let instruments = self.metrics.instruments(name);
        let monitor = Arc::new(Monitor::new(name, self.spool_dir.join(name), share_bytes, instruments));
        self.monitors.lock().push(monitor.clone());
        monitor
    }

    /// Folders with a backlog that the config no longer names.
    pub fn orphans(&self, orphans: Vec<(String, Facts)>) {
        *self.orphans.lock() = orphans;
    }

    /// `is_healthy` must not wait for anything.
    pub fn set_health(&self, is_healthy: Box<dyn Fn() -> bool + Send + Sync>) {
        let _ = self.health.set(is_healthy);
    }

    /// For the holder of the directory's lock, once it has made its monitors. Never fails.
    pub fn serve(self: &Arc<Self>, listen: Option<SocketAddr>, runtime: &tokio::runtime::Handle) {
        let _inside = runtime.enter();
        socket::serve(self.clone());
        if let Some(address) = listen {
            runtime.spawn(http::serve(self.clone(), address));
        }

        let board = self.clone();
        spawn("status", move || {
            loop {
                board.monitors().iter().for_each(|monitor| monitor.tick());
                thread::sleep(TICK);
            }
        });

        let (board, (finish, finishing), (done, finished)) = (self.clone(), mpsc::channel(), mpsc::channel());
        *self.historian.lock() = Some((finish, finished));
        spawn("history", move || {
            board.keep_history(&finishing);
            drop(done);
        });
    }

    /// Saves the history, unless that takes more than a second.
    pub fn close(&self) {
        let Some((finish, finished)) = self.historian.lock().take() else { return };
        drop(finish);
        let _ = finished.recv_timeout(CLOSE_WITHIN);
        socket::remove(&self.spool_dir);
    }

    pub(super) fn is_healthy(&self) -> bool {
        self.health.get().is_none_or(|is_healthy| is_healthy())
    }

    /// Draws `view` from the present status, off the runtime's threads. `None` if that panicked.
    pub(super) async fn view<T: Send + 'static>(
        self: Arc<Self>,
        view: impl FnOnce(&Self, &Status) -> T + Send + 'static,
    ) -> Option<T> {
        let turn = self.readers.clone().acquire_owned().await.ok()?;
        let draw = move || {
            let _turn = turn;
            view(&self, &self.status())
        };
        tokio::task::spawn_blocking(draw).await.ok()
    }

    fn monitors(&self) -> Vec<Arc<Monitor>> {
        self.monitors.lock().clone()
    }

    fn status(&self) -> Status {
        let mut status = Status::of(&self.spool_dir);
        (status.running, status.uptime_seconds) = (true, Some(self.started.elapsed().as_secs()));
        let free_bytes = status.filesystem_free_bytes;
        status.pipelines.extend(self.monitors().iter().map(|monitor| monitor.status(free_bytes)));
        for (name, facts) in self.orphans.lock().iter() {
            status.pipelines.push(PipelineStatus::from_files(name, Overall::Orphaned, facts.clone()));
        }
        status.judge();
        status
    }

    fn keep_history(&self, finishing: &Receiver<()>) {
        let mut store = Store::new(&self.spool_dir, self.history_bytes);
        let (monitors, mut stored) = (self.monitors(), store.load());
        for monitor in &monitors {
            monitor.follow(stored.remove(&monitor.name).unwrap_or_default());
        }
        drop(stored);

        let mut saved = Instant::now();
        let mut early = Allowance::new(EARLY_SAVES, SAVE_EVERY, saved);
        loop {
            let is_last = finishing.recv_timeout(CONSIDER_SAVING_EVERY) != Err(RecvTimeoutError::Timeout);
            let is_due = match monitors.iter().map(|monitor| monitor.unsaved()).max().unwrap_or_default() {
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
