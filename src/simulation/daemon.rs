//! The real intake and flusher, put together for one life of the process.

use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use spool_wal::{Disk, Limits, Log, Tail};

use super::clickhouse::{self, Place};
use super::nats;
use super::setup::{ROOMY, Share};
use super::stage::DIR;
use super::world::World;
use crate::config::{self, CatchUp, DropRule};
use crate::flusher::{self, Flusher, Limit, Snapshot};
use crate::handoff::Handoff;
use crate::intake::{self, Intake};

pub const RETAIN: Duration = clickhouse::WRITEBACK.saturating_mul(2);

static NATS: LazyLock<config::Nats> = LazyLock::new(|| {
    let text = b"{nats: {stream: PLANT}, clickhouse: {sink_table: telemetry}}";
    config::parse(text, Path::new("/"), &|_| None)
        .unwrap()
        .pipelines[0]
        .nats
        .clone()
});

pub struct Daemon {
    pub intake: Intake,
    pub flusher: Flusher,
    pub log: Arc<Log>,
    handoff: Arc<Handoff>,
}

pub fn named_tail(disk: &dyn Disk) -> spool_wal::Result<Tail> {
    Ok(Snapshot::read_ledger(disk, Path::new(DIR))?
        .map(|ledger| ledger.tail)
        .unwrap_or_default())
}

impl World {
    fn limits(&self, segments: u64, segment_bytes: u64) -> Limits {
        Limits {
            max_bytes: segments * segment_bytes,
            segment_bytes,
            evidence_bytes: 800,
        }
    }

    pub fn log_on(&self, disk: Arc<dyn Disk>) -> Arc<Log> {
        Log::new(
            disk,
            Path::new(DIR),
            self.limits(self.setup.segments, self.setup.segment_bytes),
        )
    }

    /// The config is edited between any two lives.
    pub fn start_daemon(&self) -> Daemon {
        let stage = &self.stage;
        let log = self.log_on(stage.disk.clone());
        let handoff = Handoff::new(log.clone());
        let settings = self.intake_settings();
        let (disk, witness) = (stage.disk.clone(), self.witness.clone());
        let parts = intake::Parts {
            handoff: handoff.clone(),
            named_tail: Box::new(move || named_tail(&*disk)),
            connector: nats::connector(&self.nats),
            observer: self.witness.clone(),
            on_missed: Box::new(move |missed| witness.see_missed(missed)),
            clock: stage.clock(),
            random: fastrand::Rng::with_seed(stage.roll(..)),
        };
        let intake = Intake::new(settings, parts);
        Daemon {
            intake,
            flusher: self.flusher(stage.disk.clone(), handoff.clone(), Place::Box),
            handoff,
            log,
        }
    }

    /// The config is edited, and the daemon goes on.
    pub fn reload(&mut self) {
        let Some(mut daemon) = self.daemon.take() else {
            return;
        };
        daemon
            .intake
            .reconfigure(self.intake_settings(), nats::connector(&self.nats));
        self.follow_log(&daemon);
        if !self.stage.is_daemon_dead() {
            let (settings, parts) =
                self.flusher_config(self.stage.disk.clone(), daemon.handoff.clone(), Place::Box);
            daemon.flusher.reconfigure(settings, parts);
        }
        self.daemon = Some(daemon);
    }

    fn intake_settings(&self) -> intake::Settings {
        let (stage, setup) = (&self.stage, &self.setup);
        let has_filter = matches!(setup.stream.share, Share::Filtered | Share::Narrowed);
        intake::Settings {
            nats: config::Nats {
                subjects: Vec::from_iter(has_filter.then(|| nats::OURS.into())),
                ..NATS.clone()
            },
            place: "box".into(),
            take_over: false,
            sync_interval: stage.millis(1..400),
            group_bytes: 1024,
            remembered_messages: setup.remembered_messages,
        }
    }

    /// In the office it works on a copy, as `spool drain` does.
    pub fn flusher(&self, disk: Arc<dyn Disk>, handoff: Arc<Handoff>, place: Place) -> Flusher {
        let (settings, parts) = self.flusher_config(disk, handoff, place);
        Flusher::new(settings, parts)
    }

    fn flusher_config(
        &self,
        disk: Arc<dyn Disk>,
        handoff: Arc<Handoff>,
        place: Place,
    ) -> (flusher::Settings, flusher::Parts) {
        let (stage, setup, is_copy) = (&self.stage, &self.setup, place == Place::Office);
        let may_change_order = setup.catch_up == CatchUp::LiveFirst && !self.possible.is_empty();
        let offline = DropRule::Field {
            path: vec!["offline".into()],
            equals: true.into(),
        };
        let settings = flusher::Settings {
            dir: DIR.into(),
            log_bytes: handoff.log.limits().max_bytes,
            dead_limits: self.limits(if is_copy { ROOMY } else { setup.dead_segments }, 4096),
            batch: Limit {
                rows: setup
                    .batch_rows
                    .unwrap_or_else(|| stage.pick(&[5, 20, 1000])),
                bytes: 1 << 20,
            },
            batch_interval: stage.millis(1..1000),
            catch_up: if may_change_order && stage.one_in(5) {
                CatchUp::OldestFirst
            } else {
                setup.catch_up
            },
            retain: RETAIN,
            on_full: setup.on_full,
            rules: Vec::from_iter((setup.mix.offline > 0 && !stage.one_in(3)).then_some(offline)),
            decode: setup.mix.decode(),
            is_draining: is_copy,
        };
        let parts = flusher::Parts {
            disk,
            handoff,
            servers: clickhouse::servers(&self.clickhouse, place),
            spool_id: Box::new(|| Ok(0)),
            connector: (!is_copy).then(|| nats::connector(&self.nats)),
            observer: self.witness.clone(),
            clock: stage.clock(),
            random: fastrand::Rng::with_seed(stage.roll(..)),
        };
        (settings, parts)
    }
}
