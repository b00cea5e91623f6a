//! The real intake and flusher, put together for one life of the process.

use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use spool_wal::{Limits, Log};

use super::stage::Stage;
use super::world::World;
use super::{clickhouse, nats};
use crate::config::{self, DropRule};
use crate::event::{Condition, Event, LossCause, Observer};
use crate::flusher::{self, Flusher, Limit, Snapshot};
use crate::handoff::Handoff;
use crate::intake::{self, Intake};

pub const DIR: &str = "/spool";
pub const RETAIN: Duration = clickhouse::WRITEBACK.saturating_mul(2);
const SEGMENT_BYTES: u64 = 4096;

static NATS: LazyLock<config::Nats> = LazyLock::new(|| {
    let text = b"{nats: {stream: PLANT}, clickhouse: {sink_table: telemetry}}";
    config::parse(text, Path::new("/"), &|_| None).unwrap().pipelines[0].nats.clone()
});

pub struct Daemon {
    pub intake: Intake,
    pub flusher: Flusher,
}

/// Hears what the daemon tells its operator, over all its lives.
pub struct Witness {
    stage: Arc<Stage>,
    pub conditions: Mutex<[Condition; 2]>,
    pub loss_causes: Mutex<Vec<LossCause>>,
}

impl Witness {
    pub fn new(stage: &Arc<Stage>) -> Arc<Self> {
        Arc::new(Self { stage: stage.clone(), conditions: Mutex::default(), loss_causes: Mutex::default() })
    }
}

impl Observer for Witness {
    fn observe(&self, event: Event<'_>) {
        let stage = &self.stage;
        match event {
            _ if stage.is_daemon_dead() => {}
            Event::Condition(side, condition) => {
                let known = &mut self.conditions.lock().unwrap()[side as usize];
                if known != condition {
                    stage.tell(format_args!("{side:?}: {:?} {:?}", condition.state, condition.reason));
                    known.clone_from(condition);
                }
            }
            Event::Loss(loss) => {
                stage.tell(format_args!("{loss:?}"));
                self.loss_causes.lock().unwrap().push(loss.cause);
            }
            Event::Synced { group, .. } => {
                let rows = group.records().map(|record| {
                    (record.identity.sequence.0, super::world::Message::read(record.payload).0)
                });
                stage.tell(format_args!("synced (sequence, id) {:?}", Vec::from_iter(rows)));
            }
            Event::Buried { rows, .. } => stage.tell(format_args!("{rows} dead letters")),
            Event::Remark(sentence) | Event::Damage(sentence) => stage.tell(format_args!("{sentence}")),
            _ => {}
        }
    }
}

impl Daemon {
    /// The config is edited between any two lives.
    pub fn start(world: &World) -> Self {
        let (stage, setup) = (&world.stage, &world.setup);
        let limits = |segments| Limits {
            max_bytes: segments * SEGMENT_BYTES,
            segment_bytes: SEGMENT_BYTES,
            evidence_bytes: 800,
        };
        let handoff = Handoff::new(Log::new(stage.disk.clone(), Path::new(DIR), limits(setup.segments)));
        let random = || fastrand::Rng::with_seed(stage.roll(..));

        let subjects = Vec::from_iter(setup.has_subject_filter.then(|| "plant.ours".to_owned()));
        let settings = intake::Settings {
            nats: config::Nats { subjects, ..NATS.clone() },
            place: "box".into(),
            take_over: false,
            sync_interval: stage.millis(1..400),
            group_bytes: 1024,
            remembered_messages: setup.remembered_messages,
        };
        let disk = stage.disk.clone();
        let named_tail = move || {
            Ok(Snapshot::read_ledger(&*disk, Path::new(DIR))?.map(|ledger| ledger.tail).unwrap_or_default())
        };
        let parts = intake::Parts {
            handoff: handoff.clone(),
            named_tail: Box::new(named_tail),
            connector: nats::connector(&world.nats),
            observer: world.witness.clone(),
            on_missed: Box::new(|_| {}),
            clock: stage.clock(),
            random: random(),
        };
        let intake = Intake::new(settings, parts);

        let offline = DropRule::Field { path: vec!["offline".into()], equals: true.into() };
        let settings = flusher::Settings {
            dir: DIR.into(),
            dead_limits: limits(setup.dead_segments),
            batch: Limit { rows: stage.pick(&[5, 20, 1000]), bytes: 1 << 20 },
            batch_interval: stage.millis(1..1000),
            retain: RETAIN,
            on_full: setup.on_full,
            rules: Vec::from_iter((setup.has_drop_rule && !stage.one_in(3)).then_some(offline)),
            always_look: false,
        };
        let parts = flusher::Parts {
            disk: stage.disk.clone(),
            handoff,
            servers: clickhouse::servers(&world.clickhouse),
            connector: Some(nats::connector(&world.nats)),
            observer: world.witness.clone(),
            clock: stage.clock(),
            random: random(),
        };
        Self { intake, flusher: Flusher::new(settings, parts) }
    }
}
