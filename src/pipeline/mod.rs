//! A pipeline at work: one thread for intake, one for the flusher, and nothing between them but the
//! log.

mod assemble;
mod budget;
mod doubling;
mod files;
mod listing;
mod mailbox;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::Handle;

pub use assemble::{Assembly, Reach, place, random};
pub use budget::{Budget, history_bytes};
pub use doubling::{doubling_pipelines, former_name};
pub use files::{disk_bytes, folders, is_pipeline, orphans, read_facts};
pub use mailbox::Mailbox;

use crate::config::{self, Config};
use crate::event::Side;
use crate::facts::{Facts, FactsSource};
use crate::flusher::{Flusher, Ledger, Progress, Snapshot};
use crate::intake::{Intake, Missed};

/// Every call to a server ends by a timeout well before this, so a step that takes longer hangs.
const LONGEST_STEP: Duration = Duration::from_mins(20);

pub struct Pipeline {
    shared: Arc<Shared>,
    threads: [JoinHandle<()>; 2],
}

struct Shared {
    /// What the pipeline was started with. Its name, folder and log never change.
    first: Arc<Assembly>,
    /// What it should be like now. Each thread follows this between two steps.
    wanted: Mutex<Arc<Assembly>>,
    /// Whether each has yet to do so.
    is_outdated: [AtomicBool; 2],
    is_stopping: AtomicBool,
    seen: Mutex<Seen>,
}

/// What the two threads last showed of themselves.
#[derive(Clone)]
struct Seen {
    ledger: Option<(Arc<Ledger>, Progress)>,
    missed: Missed,
    steps: [Instant; 2],
}

impl Seen {
    /// A count that could not be stored is made again by the next connection. The totals must not
    /// fall meanwhile.
    fn show_missed(&mut self, missed: &Missed) {
        self.missed = Missed {
            expired_rows: missed.expired_rows.max(self.missed.expired_rows),
            possibly_expired_rows: missed
                .possibly_expired_rows
                .max(self.missed.possibly_expired_rows),
            ..missed.clone()
        };
    }
}

impl Pipeline {
    pub fn start(assembly: Assembly, take_over: bool, runtime: &Handle) -> io::Result<Self> {
        let seen = Mutex::new(Seen {
            ledger: None,
            missed: Missed::default(),
            steps: [Instant::now(); 2],
        });
        let first = Arc::new(assembly);
        let shared = Arc::new(Shared {
            wanted: Mutex::new(first.clone()),
            first,
            is_outdated: Default::default(),
            is_stopping: AtomicBool::new(false),
            seen,
        });
        let (for_missed, for_intake, for_flusher) =
            (shared.clone(), shared.clone(), shared.clone());
        let intake = shared.first.intake(
            take_over,
            Box::new(move |missed| for_missed.seen.lock().show_missed(missed)),
        );
        let runtime = runtime.clone();
        let threads = [
            thread::Builder::new()
                .name("intake".into())
                .spawn(move || for_intake.run_intake(intake))?,
            thread::Builder::new()
                .name("flusher".into())
                .spawn(move || for_flusher.run_flusher(&runtime))?,
        ];
        Ok(Self { shared, threads })
    }

    pub fn name(&self) -> &str {
        &self.shared.first.pipeline.name
    }

    /// Has both threads go on with `pipeline`. Returns false if that takes a new start.
    pub fn reconfigure(&self, config: &Config, pipeline: &config::Pipeline) -> bool {
        let Some(changed) = self
            .shared
            .first
            .changed_to(config, pipeline)
            .filter(|_| !self.is_stopping())
        else {
            return false;
        };
        let mut wanted = self.shared.wanted.lock();
        if wanted.pipeline != *pipeline {
            *wanted = Arc::new(changed);
            self.shared
                .is_outdated
                .iter()
                .for_each(|flag| flag.store(true, Ordering::Relaxed));
            self.wake();
        }
        true
    }

    pub fn is_reconfiguring(&self) -> bool {
        self.shared
            .is_outdated
            .iter()
            .any(|flag| flag.load(Ordering::Relaxed))
    }

    pub fn facts(&self) -> FactsSource {
        let (shared, last) = (self.shared.clone(), Mutex::new(None));
        // While the disk fails, the pipeline's condition says so and the counts stand still.
        Arc::new(move || match (shared.facts(), &mut *last.lock()) {
            (Ok(facts), last) => Ok(Facts::clone(last.insert(facts))),
            (Err(error), last) => last.clone().ok_or(error),
        })
    }

    /// Whether neither thread has died or hangs, whatever the servers do.
    pub fn is_working(&self) -> bool {
        (self.is_stopping() || !self.threads.iter().any(JoinHandle::is_finished))
            && self
                .shared
                .seen
                .lock()
                .steps
                .iter()
                .all(|step| step.elapsed() < LONGEST_STEP)
    }

    pub fn ask_to_stop(&self) {
        self.shared.is_stopping.store(true, Ordering::Relaxed);
        self.wake();
    }

    pub fn is_stopping(&self) -> bool {
        self.shared.is_stopping.load(Ordering::Relaxed)
    }

    fn wake(&self) {
        self.shared.first.handoff.wake();
        self.threads
            .iter()
            .for_each(|thread| thread.thread().unpark());
    }

    pub fn has_stopped(&self) -> bool {
        self.threads.iter().all(JoinHandle::is_finished)
    }
}

impl Shared {
    /// What `side` must now follow, if that is news to it.
    fn take_change(&self, side: Side) -> Option<Arc<Assembly>> {
        let wanted = self.wanted.lock();
        self.is_outdated[side as usize]
            .swap(false, Ordering::Relaxed)
            .then(|| wanted.clone())
    }

    fn run_intake(&self, mut intake: Intake) {
        while !self.is_stopping.load(Ordering::Relaxed) {
            if let Some(wanted) = self.take_change(Side::Intake) {
                wanted.reconfigure_intake(&mut intake);
            }
            let wait = intake.step();
            self.seen.lock().steps[0] = Instant::now();
            if !wait.is_zero() {
                thread::park_timeout(wait);
            }
        }
        intake.stop();
    }

    fn run_flusher(&self, runtime: &Handle) {
        let mut current = self.first.clone();
        let mut flusher = current.flusher(current.reach(runtime));
        let mut mailbox = Mailbox::new(&current.pipeline.dir);
        while !self.is_stopping.load(Ordering::Relaxed) {
            if let Some(wanted) = self.take_change(Side::Flusher) {
                wanted.reconfigure_flusher(&mut flusher, &current, wanted.reach(runtime));
                current = wanted;
            }
            let wait = flusher.step();
            let has_served = mailbox.serve(&mut flusher, |flusher| self.show(flusher));
            self.show(&flusher);
            if !wait.is_zero() && !has_served {
                self.first.handoff.wait(wait);
            }
        }
        flusher.stop();
    }

    fn show(&self, flusher: &Flusher) {
        let ledger = flusher
            .ledger()
            .map(|ledger| (Arc::new(ledger.clone()), flusher.progress()));
        let mut seen = self.seen.lock();
        (seen.ledger, seen.steps[1]) = (ledger, Instant::now());
    }

    fn facts(&self) -> anyhow::Result<Facts> {
        let (seen, dir) = (self.seen.lock().clone(), &self.first.pipeline.dir);
        let Some((ledger, progress)) = seen.ledger else {
            return read_facts(dir);
        };
        let snapshot = Snapshot::of(
            self.first.disk.clone(),
            dir,
            (*ledger).clone(),
            self.first.handoff.log.tail(),
        );
        let mut facts = files::facts(&snapshot, &seen.missed, dir)?;
        if let Some(batch) = &mut facts.batch {
            (batch.in_doubt, batch.stuck) = (progress.is_in_doubt, progress.is_stuck);
        }
        Ok(facts)
    }
}
