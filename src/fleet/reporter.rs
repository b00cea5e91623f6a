//! The thread that sends a box's reports. It has a connection of its own, so it never delays a row.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tracing::{info, warn};

use super::problem;
use super::report::Report;
use super::table::StatusTable;
use crate::config::{self, Config};
use crate::status::{Board, RateLimit};

/// How often it looks for a change of state. The first report waits as long, for the start to be
/// over.
const LONGEST_TICK: Duration = Duration::from_secs(1);
/// So many reports in a row may go early. After that, one for each interval.
const EARLY_REPORTS: u32 = 4;
/// After a failure it tries again so many times an interval.
const TRIES: u32 = 4;

/// Dropping it ends the thread.
pub struct Reporter {
    board: Arc<Board>,
    runtime: Handle,
    /// Tells this process from another that reports under the same name. Never 0.
    run: u64,
    thread: Option<Sender<Option<Settings>>>,
}

struct Settings {
    fleet: config::Fleet,
    batch_intervals: BTreeMap<String, Duration>,
}

impl Reporter {
    pub fn new(board: Arc<Board>, runtime: Handle) -> Self {
        Self {
            board,
            runtime,
            run: crate::pipeline::random().u64(1..),
            thread: None,
        }
    }

    /// Reports as `config` says from now on, or not at all.
    pub fn follow(&mut self, config: &Config) {
        let batch_intervals = config
            .pipelines
            .iter()
            .map(|pipeline| (pipeline.name.clone(), pipeline.clickhouse.batch_interval));
        let settings = config.fleet.clone().map(|fleet| Settings {
            fleet,
            batch_intervals: batch_intervals.collect(),
        });
        if self.thread.is_none() && settings.is_some() {
            let (sender, receiver) = mpsc::channel();
            let (board, runtime, run) = (self.board.clone(), self.runtime.clone(), self.run);
            match thread::Builder::new()
                .name("fleet".into())
                .spawn(move || report(&board, &runtime, run, &receiver))
            {
                Ok(_) => self.thread = Some(sender),
                Err(error) => {
                    warn!("cannot start the thread for reports: {error}. Delivery is not affected.")
                }
            }
        }
        if let Some(thread) = &self.thread {
            let _ = thread.send(settings);
        }
    }
}

fn report(board: &Board, runtime: &Handle, run: u64, news: &Receiver<Option<Settings>>) {
    let mut schedule: Option<Schedule> = None;
    loop {
        let wait = schedule.as_ref().map_or(LONGEST_TICK, Schedule::wait);
        match (news.recv_timeout(wait), &mut schedule) {
            (Ok(Some(settings)), Some(running)) if running.settings.fleet == settings.fleet => {
                running.settings = settings
            }
            (Ok(settings), schedule) => {
                *schedule = settings.map(|settings| Schedule::new(settings, runtime))
            }
            (Err(RecvTimeoutError::Timeout), Some(running)) => running.tick(board, run),
            (Err(RecvTimeoutError::Timeout), None) => {}
            (Err(RecvTimeoutError::Disconnected), _) => return,
        }
    }
}

struct Schedule {
    settings: Settings,
    table: StatusTable,
    next_tick: Instant,
    due: Instant,
    early: RateLimit,
    /// [`Board::changes`] when it was last found to need no report.
    changes: u64,
    /// What the last report that arrived came to.
    summary: String,
    is_failing: bool,
}

impl Schedule {
    fn new(settings: Settings, runtime: &Handle) -> Self {
        let (now, every) = (Instant::now(), settings.fleet.every);
        let first = now + every.min(LONGEST_TICK);
        Self {
            table: StatusTable::new(&settings.fleet.server, runtime.clone()),
            next_tick: first,
            due: first,
            early: RateLimit::new(EARLY_REPORTS, every, now),
            changes: 0,
            summary: String::new(),
            is_failing: false,
            settings,
        }
    }

    fn wait(&self) -> Duration {
        self.next_tick
            .min(self.due)
            .saturating_duration_since(Instant::now())
    }

    fn tick(&mut self, board: &Board, run: u64) {
        let (now, changes) = (Instant::now(), board.changes());
        self.next_tick = now + LONGEST_TICK;
        let is_due = now >= self.due;
        if !is_due && (changes == self.changes || self.is_failing) {
            return;
        }
        let reports = self.reports(board);
        let summary = problem::summary(&reports);
        if !is_due && summary == self.summary {
            self.changes = changes;
        } else if is_due || self.early.take(now) {
            (self.changes, self.summary) = (changes, summary);
            self.send(&reports, run, now);
        }
    }

    fn reports(&self, board: &Board) -> Vec<Report> {
        let Settings {
            fleet,
            batch_intervals,
        } = &self.settings;
        let mut daemon = board.status();
        let pipelines = std::mem::take(&mut daemon.pipelines).into_iter();
        let reports = pipelines.map(|pipeline| {
            let batch_interval = batch_intervals
                .get(&pipeline.name)
                .copied()
                .unwrap_or_default();
            Report::new(fleet, &daemon, pipeline, batch_interval)
        });
        reports.collect()
    }

    fn send(&mut self, reports: &[Report], run: u64, now: Instant) {
        let fleet = &self.settings.fleet;
        let sent = self.table.insert(&Vec::from_iter(
            reports.iter().map(|report| report.row(&fleet.name, run)),
        ));
        match &sent {
            Err(error) if !self.is_failing => {
                let fix = error.fix.as_deref().unwrap_or_default();
                warn!(
                    "cannot report to {}: {error}. Delivery does not depend on it. {fix}",
                    self.table.name()
                );
            }
            Ok(()) if self.is_failing => info!("reports reach {} again", self.table.name()),
            _ => {}
        }
        self.is_failing = sent.is_err();
        let wait = if self.is_failing {
            fleet.every / TRIES
        } else {
            fleet.every
        };
        // Boxes that got their power back together drift apart.
        self.due = now + wait.mul_f64(0.9 + fastrand::f64() / 10.0);
    }
}
