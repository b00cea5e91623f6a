//! One run: what it is made of, and how its time passes.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::clickhouse::{ClickHouse, Shape};
use super::daemon::{Daemon, RETAIN, Witness};
use super::faults::Mishap;
use super::nats::Nats;
use super::stage::Stage;
use crate::config::OnFull;
use crate::flusher::Request;
use crate::jetstream::Retention;

const STORM_TICKS: u64 = 120;
const CALM_TICKS: u32 = 3000;

#[derive(Debug, Clone)]
pub struct Setup {
    pub retention: Retention,
    pub has_subject_filter: bool,
    /// Whether a limits stream claims to take no subject but ours.
    pub is_stream_narrowed: bool,
    pub remembered_messages: usize,
    pub segments: u64,
    pub dead_segments: u64,
    pub on_full: OnFull,
    pub has_drop_rule: bool,
    /// One in so many rows is bad. None are at 0.
    pub bad_rows: u64,
    /// As it is at first.
    pub shape: Shape,
}

#[derive(Debug, Clone, Copy)]
pub struct Message {
    pub is_ours: bool,
    pub is_bad: bool,
    pub is_offline: bool,
}

impl Message {
    /// The noise keeps frames from shrinking to nothing, so that segments roll.
    fn payload(&self, id: usize, noise: &mut fastrand::Rng) -> Vec<u8> {
        let Self { is_bad, is_offline, .. } = self;
        let noise: String = (0..noise.usize(..10)).map(|_| format!("{:016x}", noise.u64(..))).collect();
        format!(r#"{{"id":{id},"bad":{is_bad},"offline":{is_offline},"noise":"{noise}"}}"#).into_bytes()
    }

    /// A payload's id, and whether it is bad.
    pub fn read(payload: &[u8]) -> (usize, bool) {
        let (id, rest) = str::from_utf8(&payload[6..]).unwrap().split_once(',').unwrap();
        (id.parse().unwrap(), rest.starts_with(r#""bad":true"#))
    }
}

pub struct World {
    pub stage: Arc<Stage>,
    pub setup: Setup,
    pub nats: Arc<Mutex<Nats>>,
    pub clickhouse: Arc<Mutex<ClickHouse>>,
    pub witness: Arc<Witness>,
    pub daemon: Option<Daemon>,
    /// By id.
    pub messages: Vec<Message>,
    /// A request outlives the daemon, as its file does.
    pub request: Option<Request>,
    /// What may happen in this run, and what has.
    pub possible: Vec<Mishap>,
    pub happened: BTreeSet<Mishap>,
    pub crashes: u32,
}

impl World {
    pub fn new(seed: u64, is_told: bool) -> Self {
        let stage = Stage::new(seed, is_told);
        let has_window = !stage.one_in(10);
        let setup = Setup {
            retention: stage.pick(&[
                Retention::Limits,
                Retention::Limits,
                Retention::WorkQueue,
                Retention::Interest,
            ]),
            has_subject_filter: stage.one_in(4),
            is_stream_narrowed: seed.is_multiple_of(2),
            remembered_messages: stage.pick(&[32, 128]),
            segments: stage.pick(&[4, 1000, 1000]),
            dead_segments: stage.pick(&[4, 1000, 1000, 1000]),
            on_full: if stage.one_in(8) { OnFull::DropOldest } else { OnFull::Block },
            has_drop_rule: stage.one_in(4),
            bad_rows: stage.pick(&[0, 0, 40, 4]),
            shape: Shape {
                has_window,
                has_identity: has_window && !stage.one_in(3),
                has_view: stage.one_in(8),
                replicas: stage.pick(&[1, 1, 1, 2]),
                is_strict: true,
                throws_late: stage.one_in(2),
                max_rows: stage.pick(&[7, usize::MAX, usize::MAX, usize::MAX]),
            },
        };
        let mut world = Self::of(stage, setup);
        world.possible = Mishap::some(&world.stage);
        world.stage.tell(format_args!("{:?}\n{:?}", world.setup, world.possible));
        world
    }

    /// A work queue and a table that only deduplicates: neither forgives anything.
    pub fn plain(seed: u64, adjust: impl FnOnce(&mut Setup)) -> Self {
        let Self { stage, setup, .. } = Self::new(seed, false);
        let shape = Shape {
            has_window: true,
            has_identity: false,
            has_view: false,
            replicas: 1,
            max_rows: usize::MAX,
            ..setup.shape
        };
        let mut setup = Setup {
            retention: Retention::WorkQueue,
            has_subject_filter: false,
            is_stream_narrowed: false,
            remembered_messages: 128,
            segments: 4,
            dead_segments: 1000,
            on_full: OnFull::Block,
            has_drop_rule: false,
            bad_rows: 40,
            shape,
        };
        adjust(&mut setup);
        Self::of(stage, setup)
    }

    fn of(stage: Arc<Stage>, setup: Setup) -> Self {
        let is_narrowed = setup.is_stream_narrowed && setup.retention == Retention::Limits;
        let subjects = if is_narrowed { "plant.ours" } else { "plant.*" };
        Self {
            nats: Arc::new(Mutex::new(Nats::new(&stage, setup.retention, subjects))),
            clickhouse: Arc::new(Mutex::new(ClickHouse::new(&stage, setup.shape))),
            witness: Witness::new(&stage),
            daemon: None,
            messages: Vec::new(),
            request: None,
            possible: Vec::new(),
            happened: BTreeSet::new(),
            crashes: 0,
            stage,
            setup,
        }
    }

    pub fn nats(&self) -> MutexGuard<'_, Nats> {
        self.nats.lock().unwrap()
    }

    pub fn clickhouse(&self) -> MutexGuard<'_, ClickHouse> {
        self.clickhouse.lock().unwrap()
    }

    pub fn storm(&mut self) {
        self.stage.set_flakiness(self.stage.pick(&[0, 60, 12]));
        self.clickhouse().may_die_inserting = self.possible.contains(&Mishap::ClickHousePowerCut);
        let calmness = self.stage.pick(&[4, 12]);
        for _ in 0..self.stage.roll(..STORM_TICKS) {
            if self.stage.one_in(calmness) {
                self.strike(self.stage.pick(&self.possible));
            }
            if self.stage.one_in(12) {
                self.mend();
            }
            if self.stage.one_in(2) {
                self.publish(self.stage.roll(..12));
            }
            let pause = if self.stage.one_in(30) { 9000 } else { 400 };
            self.tick(self.stage.millis(..pause), self.stage.roll(..3), self.stage.roll(..5));
        }
    }

    /// Rows flow, and nothing new goes wrong.
    pub fn work(&mut self, ticks: u32) {
        for _ in 0..ticks {
            self.publish(12);
            self.tick(Duration::from_millis(500), 2, 4);
        }
    }

    /// Takes the smallest steps, so as to stop just where `is_reached`.
    pub fn step_until(&mut self, is_reached: impl Fn(&Self) -> bool) {
        for _ in 0..CALM_TICKS {
            if is_reached(self) {
                return;
            }
            self.tick(Duration::from_millis(10), 1, 1);
        }
        panic!("the story has stalled");
    }

    /// Ends every fault, and waits until all has drained and settled.
    pub fn calm(&mut self) -> Result<(), String> {
        self.stage.tell(format_args!("CALM"));
        self.stage.set_flakiness(0);
        self.stage.revive();
        self.mend();
        self.drain()?;
        if self.stage.one_in(2) {
            self.clickhouse().shape.is_strict = false;
            self.strike(Mishap::RetryDead);
            self.drain()?;
        }
        Ok(())
    }

    fn drain(&mut self) -> Result<(), String> {
        let mut busy_at = self.stage.now();
        for tick in 0..CALM_TICKS {
            let is_drained = self.request.is_none()
                && self.nats().is_all_taken()
                && self.clickhouse().is_quiet()
                && self.daemon.as_ref().is_some_and(|Daemon { flusher, .. }| {
                    flusher.is_drained() && flusher.ledger().is_some_and(|ledger| ledger.holes.is_empty())
                });
            if !is_drained {
                busy_at = self.stage.now();
            } else if self.stage.now() > busy_at + 3 * RETAIN {
                return Ok(());
            }
            let pause =
                if is_drained { RETAIN * 2 / 3 } else { Duration::from_millis(300) * (1 + tick / 100) };
            self.tick(pause, 4, 8);
        }
        Err(format!("it does not drain: {:?}", self.witness.conditions.lock().unwrap()))
    }

    pub fn publish(&mut self, count: u64) {
        let (stage, mut nats) = (&self.stage, self.nats.lock().unwrap());
        let mut noise = fastrand::Rng::with_seed(stage.roll(..));
        for _ in 0..if nats.is_up() { count } else { 0 } {
            let message = Message {
                is_ours: !(self.setup.has_subject_filter && stage.one_in(3)),
                is_bad: stage.one_in(self.setup.bad_rows),
                is_offline: self.setup.has_drop_rule && stage.one_in(10),
            };
            let (id, subject) =
                (self.messages.len(), if message.is_ours { "plant.ours" } else { "plant.other" });
            nats.publish(id, subject, message.payload(id, &mut noise));
            self.messages.push(message);
            // A power cut that takes more than we remember, under a clock that repeats itself, is outside the promise.
            if nats.unsynced_messages() >= self.setup.remembered_messages / 2 {
                nats.sync();
            }
        }
    }

    fn tick(&mut self, pause: Duration, mut intake_steps: u64, mut flusher_steps: u64) {
        self.stage.pass(pause);
        self.clickhouse().finish_abandoned_inserts();
        let mut daemon = self.daemon.take().unwrap_or_else(|| Daemon::start(self));
        while intake_steps + flusher_steps > 0 && !self.stage.is_daemon_dead() {
            if self.stage.roll(..intake_steps + flusher_steps) < intake_steps {
                intake_steps -= 1;
                daemon.intake.step();
            } else {
                flusher_steps -= 1;
                if !daemon.flusher.step().is_zero() {
                    flusher_steps = 0;
                }
                self.request
                    .take_if(|request| daemon.flusher.serve(1, request) && !self.stage.is_daemon_dead());
            }
        }
        if !self.stage.is_daemon_dead() {
            self.daemon = Some(daemon);
            return;
        }
        self.crashes += 1;
        self.stage.revive();
        match self.stage.one_in(2) {
            true => self.cut_power(),
            false => self.stage.tell(format_args!("THE DAEMON DIES")),
        }
    }

    pub fn cut_power(&mut self) {
        self.stage.tell(format_args!("THE SPOOL LOSES POWER"));
        self.daemon = None;
        self.stage.revive();
        self.stage.disk.cut_power();
        // On one box, they go together.
        for other in [Mishap::NatsPowerCut, Mishap::ClickHousePowerCut] {
            if self.possible.contains(&other) && self.stage.one_in(2) {
                self.strike(other);
            }
        }
    }
}
