//! Intake and a flusher, made from the config and the real disk, clock and servers.

use std::sync::Arc;

use spool_wal::{Disk, Limits, Log, Tail, Writer};
use tokio::runtime::Handle;

use super::budget::Budget;
use super::listing::RememberingDisk;
use crate::clickhouse::{Client, Server};
use crate::clock::Clock;
use crate::config::{self, Config};
use crate::event::Observer;
use crate::flusher::{self, Flusher, Limit, Snapshot};
use crate::handoff::Handoff;
use crate::intake::{self, Intake, Missed};
use crate::jetstream;

/// Only the holder of the lock may make one.
pub struct Assembly {
    pub pipeline: config::Pipeline,
    pub handoff: Arc<Handoff>,
    pub(super) disk: Arc<dyn Disk>,
    budget: Budget,
    observer: Arc<dyn Observer>,
}

/// Which servers a flusher may use.
#[derive(Clone, Copy)]
pub enum Reach<'a> {
    Nothing,
    /// For a copy of a spool, away from its stream.
    ClickHouse(&'a Handle),
    Both(&'a Handle),
}

/// This host and the pipeline's folder, as its consumer's description names them.
pub fn place(pipeline: &config::Pipeline) -> String {
    let dir = std::path::absolute(&pipeline.dir).unwrap_or_else(|_| pipeline.dir.clone());
    // Boxes made from one image often share a hostname. The machine id is not to be shown, hence
    // the hash.
    let machine = std::fs::read_to_string("/etc/machine-id").map(|id| {
        format!(
            " ({:08x})",
            xxhash_rust::xxh64::xxh64(id.trim().as_bytes(), 0) as u32
        )
    });
    let host = rustix::system::uname();
    format!(
        "{}:{}{}",
        host.nodename().to_string_lossy(),
        dir.display(),
        machine.unwrap_or_default()
    )
}

/// Tokens must differ between boxes that boot alike, so the seed is the kernel's.
pub fn random() -> fastrand::Rng {
    use std::hash::BuildHasher;
    fastrand::Rng::with_seed(std::hash::RandomState::new().hash_one(std::time::SystemTime::now()))
}

fn named_tail(disk: &dyn Disk, dir: &std::path::Path) -> spool_wal::Result<Tail> {
    Ok(Snapshot::read_ledger(disk, dir)?
        .map(|ledger| ledger.tail)
        .unwrap_or_default())
}

impl Assembly {
    pub fn new(config: &Config, pipeline: &config::Pipeline, observer: Arc<dyn Observer>) -> Self {
        let budget = Budget::of(config, pipeline);
        let disk = Arc::new(RememberingDisk::default());
        let handoff = Handoff::new(Log::new(disk.clone(), &pipeline.dir, budget.log));
        Self {
            pipeline: pipeline.clone(),
            handoff,
            disk,
            budget,
            observer,
        }
    }

    /// For the same log under a new config. `None` if the log would have to be opened anew.
    pub fn changed_to(&self, config: &Config, pipeline: &config::Pipeline) -> Option<Self> {
        let budget = self.budget.resized(Budget::of(config, pipeline))?;
        Some(Self {
            pipeline: pipeline.clone(),
            handoff: self.handoff.clone(),
            disk: self.disk.clone(),
            budget,
            observer: self.observer.clone(),
        })
    }

    /// What intake does first. For a flusher that runs without it.
    pub fn recover_log(&self) -> spool_wal::Result<()> {
        Writer::open(
            self.handoff.log.clone(),
            &named_tail(&*self.disk, &self.pipeline.dir)?,
        )
        .map(drop)
    }

    fn intake_settings(&self, take_over: bool) -> intake::Settings {
        let pipeline = &self.pipeline;
        let batch_interval =
            Some(pipeline.clickhouse.batch_interval).filter(|_| pipeline.clickhouse.enabled);
        intake::Settings {
            nats: pipeline.nats.clone(),
            place: place(pipeline),
            take_over,
            sync_interval: batch_interval.map_or(pipeline.sync_interval, |batch| {
                batch.min(pipeline.sync_interval)
            }),
            group_bytes: self.budget.group_bytes,
            remembered_messages: self.budget.remembered_messages,
        }
    }

    pub fn intake(&self, take_over: bool, on_missed: Box<dyn Fn(&Missed) + Send>) -> Intake {
        let pipeline = &self.pipeline;
        let (disk, dir) = (self.disk.clone(), pipeline.dir.clone());
        let parts = intake::Parts {
            handoff: self.handoff.clone(),
            named_tail: Box::new(move || named_tail(&*disk, &dir)),
            connector: jetstream::connector(&pipeline.nats),
            observer: self.observer.clone(),
            on_missed,
            clock: Clock::system(),
            random: random(),
        };
        Intake::new(self.intake_settings(take_over), parts)
    }

    pub fn reconfigure_intake(&self, intake: &mut Intake) {
        intake.reconfigure(
            self.intake_settings(false),
            jetstream::connector(&self.pipeline.nats),
        );
    }

    pub fn flusher(&self, reach: Reach<'_>) -> Flusher {
        Flusher::new(self.flusher_settings(reach), self.flusher_parts(reach))
    }

    /// `flusher` was made by `earlier`. Where only its room differs, it keeps its connections and
    /// its pace.
    pub fn reconfigure_flusher(&self, flusher: &mut Flusher, earlier: &Self, reach: Reach<'_>) {
        let resized = config::Pipeline {
            share_bytes: self.pipeline.share_bytes,
            ..earlier.pipeline.clone()
        };
        if resized == self.pipeline {
            flusher.resize(&self.flusher_settings(reach));
        } else {
            flusher.reconfigure(self.flusher_settings(reach), self.flusher_parts(reach));
        }
    }

    /// What the daemon's own flusher may use.
    pub fn reach<'a>(&self, runtime: &'a Handle) -> Reach<'a> {
        if self.pipeline.clickhouse.enabled {
            Reach::Both(runtime)
        } else {
            Reach::Nothing
        }
    }

    fn flusher_settings(&self, reach: Reach<'_>) -> flusher::Settings {
        let pipeline = &self.pipeline;
        flusher::Settings {
            dir: pipeline.dir.clone(),
            log_bytes: self.budget.log.max_bytes,
            // The box frees what a copy has refused, so the copy must keep all of it.
            dead_limits: match reach {
                Reach::ClickHouse(_) => Limits {
                    max_bytes: 1 << 50,
                    ..self.budget.dead
                },
                _ => self.budget.dead,
            },
            batch: Limit {
                rows: flusher::MAX_BATCH_ROWS.min(pipeline.clickhouse.batch_rows as u64),
                bytes: self.budget.batch_bytes,
            },
            batch_interval: pipeline.clickhouse.batch_interval,
            catch_up: pipeline.clickhouse.catch_up,
            retain: pipeline.retain,
            on_full: pipeline.on_full,
            rules: pipeline.drop.clone(),
            decode: pipeline.clickhouse.decode.clone(),
            is_draining: matches!(reach, Reach::ClickHouse(_)),
        }
    }

    fn flusher_parts(&self, reach: Reach<'_>) -> flusher::Parts {
        let pipeline = &self.pipeline;
        let clients = match reach {
            Reach::Nothing => Vec::new(),
            Reach::ClickHouse(runtime) | Reach::Both(runtime) => {
                Client::new(&pipeline.clickhouse, runtime.clone())
            }
        };
        let log = self.handoff.log.clone();
        flusher::Parts {
            spool_id: Box::new(move || {
                Ok(intake::JournalState::read(&mut log.reader().past_read_errors())?.id)
            }),
            disk: self.disk.clone(),
            handoff: self.handoff.clone(),
            servers: clients
                .into_iter()
                .map(|client| Box::new(client) as Box<dyn Server + Send>)
                .collect(),
            connector: matches!(reach, Reach::Both(_))
                .then(|| jetstream::connector(&pipeline.nats)),
            observer: self.observer.clone(),
            clock: Clock::system(),
            random: random(),
        }
    }
}
