//! From the log into ClickHouse. There is one way to send rows: a durable plan, which takes the
//! steps load, look, send and screen.
//!
//! | File | Job |
//! |---|---|
//! | `plan`, `ledger`, `store`, `dead` | What is on disk |
//! | `schedule` | Which rows become the next plan |
//! | `deliver`, `advance` | Taking a plan through its steps, with `load`, `fetch`, `look` and `batch` |
//! | `settle` | Believing ClickHouse, or looking again with a `survey` |
//! | `room` | Deleting segments |
//! | `unread` | Rows that the disk cannot read |
//! | `link`, `pace` | Which server, and how much at once |
//! | `request`, `snapshot` | What other processes ask for, and read |
//! | `verify` | Comparing all that was delivered with the table |

mod advance;
mod batch;
mod causes;
mod dead;
mod deliver;
mod fetch;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod keys;
mod ledger;
mod link;
mod load;
mod look;
mod pace;
mod plan;
mod request;
mod room;
mod schedule;
mod settle;
mod snapshot;
mod store;
mod survey;
mod unread;
pub mod verify;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use spool_wal::{Disk, Limits};

pub use causes::cause_kind;
pub use ledger::Ledger;
pub use load::Limit;
pub use request::Request;
pub use snapshot::Snapshot;

use crate::clickhouse::{self, Class, Server};
use crate::clock::{Clock, backoff};
use crate::config::{DropRule, OnFull};
use crate::event::{Condition, Event, Failure, Finding, Observer, Side, State};
use crate::handoff::Handoff;
use crate::jetstream::{self, Connector};
use crate::read_retry::{ReadRetry, Rereads};
use deliver::{Attempt, Prepared};
use link::Link;
use load::Loader;
use pace::Pace;
use plan::Rules;
use settle::Settling;
use store::Store;

/// The longest that the flusher sleeps, so that requests are noticed.
const IDLE_WAIT: Duration = Duration::from_millis(500);
const LONGEST_PROBE_WAIT: Duration = Duration::from_secs(1);
const STREAM_RETRY: Duration = Duration::from_secs(2);

#[derive(Debug, Clone)]
pub struct Settings {
    pub dir: PathBuf,
    pub dead_limits: Limits,
    pub batch: Limit,
    pub batch_interval: Duration,
    pub retain: Duration,
    pub on_full: OnFull,
    pub rules: Vec<DropRule>,
    /// For a copy of a spool, whose rows another copy may have delivered.
    pub always_look: bool,
}

/// What the flusher works with.
pub struct Parts {
    pub disk: Arc<dyn Disk>,
    pub handoff: Arc<Handoff>,
    /// None at all if ClickHouse is switched off.
    pub servers: Vec<Box<dyn Server + Send>>,
    pub connector: Option<Connector>,
    pub observer: Arc<dyn Observer>,
    pub clock: Clock,
    pub random: fastrand::Rng,
}

#[derive(Debug, thiserror::Error)]
pub enum Trouble {
    #[error(transparent)]
    ClickHouse(#[from] clickhouse::Error),
    #[error(transparent)]
    Nats(#[from] jetstream::Error),
    #[error(transparent)]
    Disk(#[from] spool_wal::Error),
    #[error(transparent)]
    Rows(#[from] std::io::Error),
}

pub struct Flusher {
    context: Context,
    /// `None` until the files have been opened, and again after a write has failed.
    work: Option<Work>,
    failures: u32,
    next_try: Instant,
    read_retry: ReadRetry,
}

/// What outlives a failure of the disk.
struct Context {
    settings: Settings,
    rules: Rules,
    disk: Arc<dyn Disk>,
    handoff: Arc<Handoff>,
    observer: Arc<dyn Observer>,
    clock: Clock,
    random: fastrand::Rng,
    link: Link,
    loader: Loader,
    pace: Pace,
}

/// What follows from the files, and is thrown away with them.
struct Work {
    store: Store,
    attempt: Option<Attempt>,
    prepared: Option<Prepared>,
    settling: Settling,
    /// The checkpoint may be old, so look before each send until a batch was wholly absent and then seen.
    is_wary: bool,
    /// Whether rows that are not backlog have the next turn.
    is_others_turn: bool,
    next_stream_try: Instant,
    rereads: Rereads,
    /// When the tail of a burst was last sent early, and where that burst ended.
    last_hurry: Option<(Instant, spool_wal::Offset)>,
}

impl Flusher {
    pub fn new(settings: Settings, parts: Parts) -> Self {
        let Parts { disk, handoff, servers, connector, observer, clock, random } = parts;
        let dead_reader = spool_wal::Reader::new(disk.clone(), &dead::dir(&settings.dir));
        let context = Context {
            rules: Rules::new(&settings.rules),
            loader: Loader::new(handoff.log.reader(), dead_reader, connector),
            link: Link::new(servers),
            pace: Pace::new(settings.batch),
            settings,
            disk,
            handoff,
            observer,
            clock,
            random,
        };
        Self { next_try: context.clock.now(), context, work: None, failures: 0, read_retry: ReadRetry::None }
    }

    pub fn ledger(&self) -> Option<&Ledger> {
        self.work.as_ref().map(|work| &work.store.ledger)
    }

    /// Whether a try of the plan has ended without an answer.
    pub fn is_in_doubt(&self) -> bool {
        let attempt = self.work.as_ref().and_then(|work| work.attempt.as_ref());
        attempt.is_none_or(|attempt| attempt.tries.landed == clickhouse::Landed::Unknown)
    }

    /// Whether it is paused by a read error, which waiting ends one way or the other.
    pub fn is_waiting_to_read(&self) -> bool {
        !matches!(self.read_retry, ReadRetry::None)
    }

    /// Whether nothing is left that can be done without the stream.
    pub fn is_drained(&self) -> bool {
        self.work.as_ref().is_some_and(|work| {
            let ledger = &work.store.ledger;
            let has_passed_all = ledger.plan.is_none() && ledger.delivered >= work.store.end();
            has_passed_all
                && work.settling.is_sure()
                && (ledger.holes.is_empty() || work.rereads.has_looked())
        })
    }

    /// Does a little work, and returns how long it has nothing to do unless more rows come.
    pub fn step(&mut self) -> Duration {
        self.try_step().unwrap_or_else(|trouble| self.fail(&trouble)).min(IDLE_WAIT)
    }

    /// Acts on a request from another process. Call it between steps until it returns true.
    pub fn serve(&mut self, id: u64, request: &Request) -> bool {
        let Some(work) = &mut self.work else { return false };
        match work.serve(&mut self.context, id, request) {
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
        if let Some(work) = &mut self.work {
            let _ = work.store.save(spool_wal::Durability::Synced);
        }
    }

    fn try_step(&mut self) -> Result<Duration, Trouble> {
        let context = &mut self.context;
        let wait = context.clock.until(self.next_try);
        let work = match &mut self.work {
            Some(work) => work,
            None if !wait.is_zero() => return Ok(wait),
            // Intake recovers the log, and says so if it cannot.
            None if context.handoff.log.tail().is_none() => return Ok(IDLE_WAIT),
            none => {
                self.read_retry.check(&*context.disk, context.clock.now(), &*context.observer)?;
                none.insert(Work::open(context)?)
            }
        };
        work.make_room(context)?;
        if context.link.is_disabled() {
            context.report(&Condition::of(State::Disabled));
            return Ok(IDLE_WAIT);
        }
        if !wait.is_zero() {
            return Ok(wait);
        }
        work.watch_server(context)?;
        self.failures = 0;
        if work.store.ledger.plan.is_some() {
            return work.deliver(context);
        }
        context.report(&Condition::of(State::Flowing));
        work.schedule(context)
    }

    fn fail(&mut self, trouble: &Trouble) -> Duration {
        let context = &mut self.context;
        let (condition, failure) = match trouble {
            Trouble::ClickHouse(error) => {
                context.link.shake(true);
                match error.class {
                    Class::Transient | Class::Strained => {
                        (Condition::because(State::CutOff, error), Failure::Transient)
                    }
                    _ => (
                        Condition { fix: error.fix.clone(), ..Condition::because(State::Paused, error) },
                        Failure::Operator,
                    ),
                }
            }
            Trouble::Nats(error) => (error.condition(), Failure::Nats),
            Trouble::Disk(error) => {
                self.work = None;
                self.read_retry.note(error);
                (Condition { state: State::Paused, ..Condition::of_disk(error) }, Failure::Disk)
            }
            Trouble::Rows(error) => {
                (Condition::paused(error, "Keep a copy of the spool, and report this."), Failure::Disk)
            }
        };
        context.observer.observe(Event::Failed(failure));
        context.report(&condition);
        let longest =
            if condition.state == State::Paused { 2 * LONGEST_PROBE_WAIT } else { LONGEST_PROBE_WAIT };
        let wait = backoff(self.failures, longest, &mut context.random);
        self.failures += 1;
        self.next_try = context.clock.now() + wait;
        wait
    }
}

impl Context {
    fn report(&self, condition: &Condition) {
        self.observer.observe(Event::Condition(Side::Flusher, condition));
    }

    fn remark(&self, sentence: &str) {
        self.observer.observe(Event::Remark(sentence));
    }

    fn new_token(&mut self) -> clickhouse::Token {
        clickhouse::Token(self.random.u128(..).to_be_bytes())
    }

    /// The table as it was last read. A failure forgets it, and the next step reads it again.
    fn table(&self) -> Result<&clickhouse::Table, Trouble> {
        self.link.table().ok_or_else(|| std::io::Error::other("the table has not been read").into())
    }

    fn report_findings(&self, is_blind: bool) {
        let mut findings = self.link.table().map(|table| table.findings.clone()).unwrap_or_default();
        findings.extend(is_blind.then(|| Finding {
            warning: true,
            message: "rows that we have just stored cannot be seen in the table, so a doubt cannot be ended by looking".into(),
            fix: Some("Exempt spool's user from the table's row policies.".into()),
        }));
        self.observer.observe(Event::Findings(Side::Flusher, &findings));
    }
}

impl Work {
    fn open(context: &mut Context) -> Result<Self, Trouble> {
        let Context { disk, settings, handoff, observer, .. } = &*context;
        let store =
            Store::open(disk, &settings.dir, handoff.log.clone(), settings.dead_limits, observer.clone())?;
        Ok(Self {
            store,
            attempt: None,
            prepared: None,
            settling: Settling::new(context.clock.now()),
            is_wary: true,
            is_others_turn: true,
            next_stream_try: context.clock.now(),
            rereads: Rereads::new(context.clock.now()),
            last_hurry: None,
        })
    }

    /// While the stream is away, what needs it waits and all else goes on.
    fn unless_stream_is_away<T>(
        &mut self,
        context: &Context,
        result: Result<T, Trouble>,
    ) -> Result<Option<T>, Trouble> {
        match result {
            Err(Trouble::Nats(_)) => {
                self.next_stream_try = context.clock.now() + STREAM_RETRY;
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    fn may_try_stream(&self, context: &Context) -> bool {
        context.loader.has_stream() && self.next_stream_try <= context.clock.now()
    }
}
