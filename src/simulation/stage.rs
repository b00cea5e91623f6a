//! What every part of a run shares: the time, the dice, the disk, and whether the daemon is alive.

use std::ops::RangeBounds;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use spool_wal::simulation::{Fault, SimulatedDisk};

use crate::clock::Clock;

/// The pipeline's folder.
pub const DIR: &str = "/spool";

pub struct Stage {
    pub disk: Arc<SimulatedDisk>,
    is_told: bool,
    /// Every clock counts from here. Intake hands instants to the flusher, so with a start for each
    /// clock, the real time between their making would get into the run.
    start: Instant,
    state: Mutex<State>,
}

struct State {
    now: Duration,
    random: fastrand::Rng,
    /// One in so many calls to a server goes wrong. None do at 0.
    flakiness: u64,
    /// The daemon dies in this many calls to a server.
    fuse: Option<u64>,
    is_killed: bool,
    upsets: u64,
}

/// How one call to a server fares on its way.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Passage {
    Whole,
    RequestLost,
    ReplyLost,
}

impl Stage {
    pub fn new(seed: u64, is_told: bool) -> Arc<Self> {
        let mut random = fastrand::Rng::with_seed(seed);
        let disk = SimulatedDisk::new(random.u64(..));
        let state = State {
            now: Duration::ZERO,
            random,
            flakiness: 0,
            fuse: None,
            is_killed: false,
            upsets: 0,
        };
        Arc::new(Self {
            disk,
            is_told,
            start: Instant::now(),
            state: Mutex::new(state),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn is_told(&self) -> bool {
        self.is_told
    }

    pub fn tell(&self, what: std::fmt::Arguments<'_>) {
        if self.is_told {
            println!("{:8.3} {what}", self.now().as_secs_f64());
        }
    }

    pub fn now(&self) -> Duration {
        self.state().now
    }

    pub fn pass(&self, time: Duration) {
        self.state().now += time;
    }

    pub fn clock(self: &Arc<Self>) -> Clock {
        let stage = self.clone();
        Clock(Arc::new(move || stage.start + stage.now()))
    }

    pub fn roll(&self, range: impl RangeBounds<u64>) -> u64 {
        self.state().random.u64(range)
    }

    pub fn one_in(&self, chances: u64) -> bool {
        chances > 0 && self.roll(..chances) == 0
    }

    pub fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.roll(..choices.len() as u64) as usize]
    }

    pub fn millis(&self, range: impl RangeBounds<u64>) -> Duration {
        Duration::from_millis(self.roll(range))
    }

    pub fn set_flakiness(&self, one_in: u64) {
        self.state().flakiness = one_in;
    }

    pub fn is_unlucky(&self) -> bool {
        let flakiness = self.state().flakiness;
        self.one_in(flakiness)
    }

    /// Notes that something has happened that may give the daemon a reason to doubt what it was
    /// told.
    pub fn upset(&self) {
        self.state().upsets += 1;
    }

    pub fn upsets(&self) -> u64 {
        self.state().upsets
    }

    /// Runs a command of another process, which the daemon's faults do not strike.
    pub fn undisturbed<T>(&self, command: impl FnOnce() -> T) -> T {
        let mut state = self.state();
        let armed = (std::mem::take(&mut state.flakiness), state.fuse.take());
        drop(state);
        let outcome = command();
        let mut state = self.state();
        (state.flakiness, state.fuse) = armed;
        outcome
    }

    pub fn light_fuse(&self, calls: u64) {
        self.state().fuse = Some(calls);
    }

    /// A step cannot be stopped halfway, so a dead daemon runs on to its end with no effect on
    /// anything.
    pub fn is_daemon_dead(&self) -> bool {
        self.state().is_killed || self.disk.struck() == Some(Fault::Crash)
    }

    /// Calls off every fault that is armed against the daemon.
    pub fn revive(&self) {
        let mut state = self.state();
        (state.fuse, state.is_killed) = (None, false);
        self.disk.mend();
    }

    pub fn passage(&self) -> Passage {
        if self.is_daemon_dead() {
            return Passage::RequestLost;
        }
        self.pass(self.millis(..4));
        let mut state = self.state();
        state.fuse = state.fuse.map(|calls| calls.saturating_sub(1));
        state.is_killed = state.fuse == Some(0);
        let is_killed = state.is_killed;
        drop(state);
        if is_killed {
            self.disk.fail(1, Fault::Crash);
        }
        match is_killed || self.is_unlucky() {
            true => self.pick(&[Passage::RequestLost, Passage::ReplyLost]),
            false => Passage::Whole,
        }
    }
}

#[test]
fn all_clocks_of_a_run_agree() {
    let stage = Stage::new(0, false);
    let earlier = stage.clock();
    std::thread::sleep(Duration::from_millis(1));
    assert_eq!(stage.clock().now(), earlier.now());
}
