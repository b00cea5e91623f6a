//! One run, and how its time passes: a storm, a calm, and then a steady flow.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::clickhouse::ClickHouse;
use super::daemon::{Daemon, RETAIN};
use super::faults::Mishap;
use super::harm::Harmed;
use super::nats::Nats;
use super::setup::Setup;
use super::stage::Stage;
use super::witness::Witness;
use crate::flusher::Request;
use crate::read_retry::SEGMENT_PATIENCE;

const STORM_TICKS: u64 = 120;
const CALM_TICKS: u32 = 3000;
const STEADY_TICKS: u32 = 12;

pub struct World {
    pub stage: Arc<Stage>,
    pub setup: Setup,
    pub nats: Arc<Mutex<Nats>>,
    pub clickhouse: Arc<Mutex<ClickHouse>>,
    pub witness: Arc<Witness>,
    pub daemon: Option<Daemon>,
    /// A request outlives the daemon, as its file does. Each has its id.
    pub requests: VecDeque<(u64, Request)>,
    pub requests_posted: u64,
    /// What may happen in this run, and what has.
    pub possible: Vec<Mishap>,
    pub happened: BTreeSet<Mishap>,
    pub crashes: u32,
    pub harmed: Harmed,
    pub has_bad_page: bool,
    pub reads_fail_since: Option<Duration>,
    /// What copies that were drained elsewhere show, by id.
    pub dead_in_copies: BTreeSet<usize>,
    pub unconfirmed_in_copies: BTreeSet<usize>,
}

impl World {
    pub fn new(seed: u64, is_told: bool) -> Self {
        let stage = Stage::new(seed, is_told);
        let setup = Setup::draw(&stage, seed);
        let possible = Mishap::some(&stage, &setup.shape);
        stage.tell(format_args!("{setup:?}\n{possible:?}"));
        Self {
            possible,
            ..Self::of(stage, setup)
        }
    }

    /// For a story. With `SPOOL_TELL` set, it is told.
    pub fn plain(seed: u64, adjust: impl FnOnce(&mut Setup)) -> Self {
        let stage = Stage::new(seed, std::env::var_os("SPOOL_TELL").is_some());
        let mut setup = Setup::plain(&stage);
        adjust(&mut setup);
        stage.tell(format_args!("SEED {seed}: {setup:?}"));
        Self::of(stage, setup)
    }

    fn of(stage: Arc<Stage>, setup: Setup) -> Self {
        Self {
            nats: Arc::new(Mutex::new(Nats::new(&stage, &setup))),
            clickhouse: Arc::new(Mutex::new(ClickHouse::new(
                &stage,
                setup.shape,
                setup.mix.decode(),
            ))),
            witness: Witness::new(&stage),
            daemon: None,
            requests: VecDeque::new(),
            requests_posted: 0,
            possible: Vec::new(),
            happened: BTreeSet::new(),
            crashes: 0,
            harmed: Harmed::default(),
            has_bad_page: false,
            reads_fail_since: None,
            dead_in_copies: BTreeSet::new(),
            unconfirmed_in_copies: BTreeSet::new(),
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

    pub fn saw(&self, mishaps: &[Mishap]) -> bool {
        mishaps.iter().any(|mishap| self.happened.contains(mishap))
    }

    pub fn storm(&mut self) {
        self.stage.set_flakiness(self.stage.pick(&[0, 60, 12]));
        self.clickhouse().may_die_inserting = self.possible.contains(&Mishap::ClickHousePowerCut);
        self.nats().trickle = self.stage.pick(&[0, 0, 4]);
        // A stream in service is full before spool comes.
        self.publish(self.stage.pick(&[0, 0, 0, 70]));
        let calmness = self.stage.pick(&[4, 12]);
        for _ in 0..self.stage.roll(..STORM_TICKS) {
            if self.stage.one_in(calmness) {
                self.strike(self.stage.pick(&self.possible));
            }
            if self.stage.one_in(12) {
                self.mend();
            }
            if self.has_bad_page && self.stage.one_in(30) {
                self.mend_reads();
            }
            if self.stage.one_in(2) {
                self.publish(self.stage.roll(..12));
            }
            let pause = if self.stage.one_in(30) { 9000 } else { 400 };
            self.tick(
                self.stage.millis(..pause),
                self.stage.roll(..3),
                self.stage.roll(..5),
            );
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
        self.nats().trickle = 0;
        self.clickhouse().may_die_inserting = false;
        self.mend();
        if self.has_bad_page && self.stage.one_in(2) {
            // It must hold nothing else up.
            self.drain()?;
        }
        self.mend_reads();
        self.drain()?;
        if self.stage.one_in(2) {
            self.clickhouse().shape.is_strict = false;
            self.strike(Mishap::RetryDead);
            self.drain()?;
        }
        Ok(())
    }

    /// Publishes without a pause and with no fault, and demands that rows arrive and none expires.
    pub fn steady(&mut self) -> Result<(), String> {
        self.stage.tell(format_args!("STEADY"));
        if self.setup.stream.limit.is_some() && self.stage.one_in(2) {
            // The hard case: spool starts at the very edge from which the stream removes messages.
            self.stop_daemon();
            for _ in 0..30 {
                self.publish(2);
                self.stage.pass(Duration::from_millis(450));
            }
        }
        let (first, stored_rows) = (self.nats().messages.len(), self.clickhouse().inserted_rows);
        self.nats().trickle = 12;
        for _ in 0..STEADY_TICKS {
            for _ in 0..4 {
                self.publish(1);
                self.tick(Duration::from_millis(100), 1, 4);
                self.publish(self.stage.roll(..2));
                self.tick(Duration::from_millis(100), 1, 2);
            }
        }
        self.nats().trickle = 0;
        if self.clickhouse().inserted_rows == stored_rows {
            return Err(format!(
                "no row arrives under load: {:?}",
                self.witness.heard().conditions
            ));
        }
        self.drain()?;
        let (nats, heard) = (self.nats(), self.witness.heard());
        let is_missed = |id: &usize| nats.messages[*id].is_ours && !heard.logged.contains(id);
        let missed = Vec::from_iter((first..nats.messages.len()).filter(is_missed));
        if missed.is_empty() {
            Ok(())
        } else {
            Err(format!("with no fault, these were never taken: {missed:?}"))
        }
    }

    fn is_drained(&self) -> bool {
        let Some(Daemon { flusher, log, .. }) = &self.daemon else {
            return false;
        };
        let Some(ledger) = flusher.ledger() else {
            return false;
        };
        let has_all_back = match self.has_bad_page {
            true => ledger.holes().all(|(.., hole)| hole.is_unread()),
            false => ledger.holes().next().is_none() && log.cut_segments().is_empty(),
        };
        self.requests.is_empty()
            && self.nats().is_all_taken()
            && self.clickhouse().is_quiet()
            && flusher.is_drained()
            && has_all_back
            && !ledger.has_unsettled()
    }

    pub fn drain(&mut self) -> Result<(), String> {
        let mut busy_at = self.stage.now();
        for tick in 0..CALM_TICKS {
            let is_drained = self.is_drained();
            if !is_drained {
                busy_at = self.stage.now();
            } else if self.stage.now() > busy_at + 2 * RETAIN {
                return Ok(());
            }
            let pause = if is_drained {
                RETAIN * 2 / 3
            } else {
                Duration::from_millis(300) * (1 + tick / 20)
            };
            self.tick(pause, 4, 8);
        }
        Err(format!(
            "it does not drain: {:?}",
            self.witness.heard().conditions
        ))
    }

    pub fn publish(&mut self, count: u64) {
        let mut nats = self.nats();
        (0..count).for_each(|_| nats.publish());
    }

    pub fn tick(&mut self, pause: Duration, mut intake_steps: u64, mut flusher_steps: u64) {
        self.stage.pass(pause);
        self.clickhouse().finish_abandoned_inserts();
        // One that lasted any longer would be a bad page, which is a fault of its own.
        if self
            .reads_fail_since
            .is_some_and(|since| self.stage.now() > since + SEGMENT_PATIENCE * 9 / 10)
        {
            self.mend_reads();
        }
        let mut daemon = self.daemon.take().unwrap_or_else(|| self.start_daemon());
        while intake_steps + flusher_steps > 0 && !self.stage.is_daemon_dead() {
            if self.stage.roll(..intake_steps + flusher_steps) < intake_steps {
                intake_steps -= 1;
                daemon.intake.step();
                self.follow_log(&daemon);
            } else {
                flusher_steps -= 1;
                if !daemon.flusher.step().is_zero() {
                    flusher_steps = 0;
                }
                self.serve_request(&mut daemon);
            }
        }
        if self.has_bad_page {
            self.note_unread();
        }
        if !self.stage.is_daemon_dead() {
            daemon
                .flusher
                .ledger()
                .inspect(|ledger| self.witness.see_ledger(ledger));
            self.daemon = Some(daemon);
            return;
        }
        self.crashes += 1;
        self.stage.upset();
        self.stage.revive();
        match self.stage.one_in(2) {
            true => self.cut_power(),
            false => self.stage.tell(format_args!("THE DAEMON DIES")),
        }
    }

    pub fn follow_log(&self, daemon: &Daemon) {
        daemon
            .log
            .tail()
            .inspect(|tail| self.witness.follow_log(tail.end));
    }

    fn serve_request(&mut self, daemon: &mut Daemon) {
        let is_done = |(id, request): &mut (u64, Request)| {
            daemon.flusher.serve(*id, request) && !self.stage.is_daemon_dead()
        };
        if let Some((_, Request::Release { .. })) = self.requests.pop_front_if(is_done) {
            self.clickhouse().is_box_cut_off = false;
        }
    }

    pub fn stop_daemon(&mut self) {
        if let Some(mut daemon) = self.daemon.take() {
            daemon.intake.stop();
            self.follow_log(&daemon);
            daemon.flusher.stop();
        }
        if self.stage.is_daemon_dead() {
            self.stage.revive();
        }
    }

    pub fn cut_power(&mut self) {
        self.stage.tell(format_args!("THE SPOOL LOSES POWER"));
        self.daemon = None;
        self.stage.upset();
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
