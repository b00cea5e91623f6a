//! From the log into ClickHouse. One map says what became of every offset, one machine takes each
//! batch into the table, and an audit settles rows by seeing them there.
//!
//! | File | Job |
//! |---|---|
//! | `map`, `state`, `stretch` | What became of each run of offsets, and which messages it held |
//! | `ledger`, `plan`, `dead`, `store`, `format` | What is on disk |
//! | `engine`, `schedule`, `live` | Whose turn it is, and which rows become the next plan |
//! | `machine`, `attempt`, `execute`, `close`, `delivered` | A plan's life |
//! | `load`, `fetch`, `batch`, `look`, `screen` | Its steps |
//! | `audit`, `survey` | Settling rows, or finding that they are missing |
//! | `holes`, `dead_store`, `room` | Damaged rows, dead letters, and deleting segments |
//! | `link`, `pace` | Which server, and how much at once |
//! | `request`, `snapshot` | What other processes ask for, and read |
//! | `verify` | Comparing all that was delivered with the table |
//! | `replay` | Sending those of the stream's messages that the table lacks |

mod attempt;
mod audit;
mod batch;
mod causes;
mod close;
mod context;
mod dead;
mod dead_store;
mod delivered;
mod engine;
mod execute;
mod extent;
mod fetch;
mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod holes;
mod keys;
mod ledger;
mod link;
mod live;
mod load;
mod look;
mod machine;
mod make;
mod map;
mod pace;
mod plan;
pub mod replay;
mod request;
mod room;
mod schedule;
mod screen;
mod selection;
mod settings;
mod snapshot;
mod state;
mod store;
mod stretch;
mod survey;
mod trouble;
pub mod verify;

use std::time::{Duration, Instant};

pub use causes::cause_kind;
pub use ledger::{Book, Ledger};
pub use pace::Limit;
pub use request::Request;
pub use selection::Selection;
pub use settings::{MAX_BATCH_ROWS, Parts, Settings};
pub use snapshot::Snapshot;

use crate::clock::backoff;
use crate::event::{Condition, Event, State};
use crate::read_retry::ReadRetry;
use context::Context;
use engine::Engine;
use map::Save;
use store::Store;
use trouble::Trouble;

/// The longest that the flusher sleeps, so that requests are noticed.
const IDLE_WAIT: Duration = Duration::from_millis(500);
/// A server that does not answer is retried often, since a pulse is a cheap query. One that answers
/// and then fails a request is retried less often, since that request may be costly.
const LONGEST_PULSE_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(10);

pub struct Flusher {
    context: Context,
    /// `None` until the files have been opened, and again after the disk has failed.
    engine: Option<Engine>,
    failures: u32,
    next_try: Instant,
    read_retry: ReadRetry,
}

/// What a running flusher knows of its plans, and the files do not.
#[derive(Debug, Clone, Copy, Default)]
pub struct Progress {
    /// A try of the oldest has ended without an answer.
    pub is_in_doubt: bool,
    /// One has not moved for a while, though ClickHouse answers.
    pub is_stuck: bool,
}

impl Flusher {
    pub fn new(settings: Settings, parts: Parts) -> Self {
        let context = Context::new(settings, parts);
        Self {
            next_try: context.clock.now(),
            context,
            engine: None,
            failures: 0,
            read_retry: ReadRetry::None,
        }
    }

    /// Goes on with other settings and servers. Open plans are taken up as after a restart, but
    /// sent rows do not begin their wait again.
    pub fn reconfigure(&mut self, settings: Settings, parts: Parts) {
        let mut new = Self::new(settings, parts);
        new.context.planned_until = self.context.planned_until;
        new.read_retry = std::mem::take(&mut self.read_retry);
        if let Some(Engine { mut store, .. }) = self.engine.take() {
            store.set_room(&new.context.settings);
            // If that fails, the files are opened again.
            let is_saved = store.save(Save::Synced).is_ok();
            new.engine = is_saved.then(|| Engine::new(store, new.next_try));
        }
        *self = new;
    }

    /// Takes the room that `settings` give, and changes nothing else.
    pub fn resize(&mut self, settings: &Settings) {
        self.context.settings.log_bytes = settings.log_bytes;
        self.context.settings.dead_limits.max_bytes = settings.dead_limits.max_bytes;
        if let Some(engine) = &mut self.engine {
            engine.store.set_room(settings);
        }
    }

    pub fn ledger(&self) -> Option<&Ledger> {
        self.engine.as_ref().map(|engine| &engine.store.ledger)
    }

    pub fn progress(&self) -> Progress {
        let Some(engine) = &self.engine else {
            return Progress {
                is_in_doubt: true,
                is_stuck: false,
            };
        };
        let is_stuck =
            self.context.link.is_answering() && engine.is_stuck(self.context.clock.now());
        Progress {
            is_in_doubt: engine.is_in_doubt(),
            is_stuck,
        }
    }

    /// Whether it is paused by a read error, which waiting ends one way or the other.
    pub fn is_waiting_to_read(&self) -> bool {
        !matches!(self.read_retry, ReadRetry::None)
    }

    /// Whether nothing is left that can be done without the stream.
    pub fn is_drained(&self) -> bool {
        self.engine
            .as_ref()
            .is_some_and(|engine| engine.is_drained(&self.context))
    }

    /// Does a little work, and returns how long it has nothing to do unless more rows come.
    pub fn step(&mut self) -> Duration {
        let stepped = self.try_step();
        // What a step has learnt before it failed is kept too.
        let committed = match (&stepped, &mut self.engine) {
            (Err(Trouble::Disk(_)), _) | (_, None) => Ok(()),
            (_, Some(engine)) => engine.store.commit().map_err(Trouble::from),
        };
        committed
            .and(stepped)
            .unwrap_or_else(|trouble| self.fail(&trouble))
            .min(IDLE_WAIT)
    }

    /// Acts on a request from another process. Call it between steps until it returns true.
    pub fn serve(&mut self, id: u64, request: &Request) -> bool {
        let Some(engine) = &mut self.engine else {
            return false;
        };
        match engine.serve(&mut self.context, id, request) {
            Ok(is_done) => {
                if is_done {
                    self.next_try = self.context.clock.now();
                }
                is_done
            }
            Err(trouble) => {
                self.fail(&trouble);
                false
            }
        }
    }

    /// Makes the last delivery durable, so that it is not in doubt after a power cut.
    pub fn stop(&mut self) {
        if let Some(engine) = &mut self.engine {
            let _ = engine.store.save(Save::Synced);
        }
    }

    fn try_step(&mut self) -> Result<Duration, Trouble> {
        let context = &mut self.context;
        let (now, wait) = (context.clock.now(), context.clock.until(self.next_try));
        let engine = match &mut self.engine {
            Some(engine) => engine,
            None if !wait.is_zero() => return Ok(wait),
            none => {
                // Intake recovers the log, and says so if it cannot.
                if context.handoff.log.tail().is_none() {
                    return Ok(IDLE_WAIT);
                }
                self.read_retry
                    .check(&*context.disk, now, &*context.observer)?;
                none.insert(Engine::new(Store::open(context)?, now))
            }
        };
        room::make(context, &mut engine.store)?;
        engine.check_evicted(context)?;
        if context.link.is_disabled() {
            context.report(&Condition::of(State::Disabled));
            return Ok(IDLE_WAIT);
        }
        if !wait.is_zero() {
            return Ok(wait);
        }
        let wait = engine.step(context)?;
        self.failures = 0;
        Ok(wait)
    }

    fn fail(&mut self, trouble: &Trouble) -> Duration {
        let context = &mut self.context;
        let mut longest = 2 * LONGEST_PULSE_WAIT;
        match trouble {
            Trouble::ClickHouse(error) => {
                // With a list, the next try goes to another server, which may well be fine.
                let is_cheap = !context.link.is_answering() || context.link.has_other_servers();
                longest = if is_cheap {
                    LONGEST_PULSE_WAIT
                } else {
                    LONGEST_WAIT
                };
                context.link.note_failure(error);
                context.pace.link_failed();
            }
            Trouble::Disk(error) => {
                self.engine = None;
                self.read_retry.note(error);
            }
            Trouble::Nats(_) | Trouble::Rows(_) => {}
        }
        let (condition, failure) = trouble.explain();
        context.observer.observe(Event::Failed(failure));
        context.report(&condition);
        let wait = backoff(self.failures, longest, &mut context.random);
        self.failures += 1;
        self.next_try = context.clock.now() + wait;
        wait
    }
}
