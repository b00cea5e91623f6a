//! From JetStream into the log: pull, sync, and only then acknowledge.
//!
//! The log, not the consumer, knows our position. Each connection rewinds the consumer to it and
//! then demands an unbroken run of deliveries. Whatever else happens, the answer is a new
//! connection.

mod accountant;
mod burst;
mod by_sequence;
mod commit;
mod connection;
mod consumer;
mod expiry;
mod findings;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod journal;
mod missed;
mod position;
mod rewind;
mod run;
mod start;
mod take_back;
mod trouble;

use std::sync::Arc;
use std::time::Duration;

use spool_wal::Tail;

pub use consumer::check_owner;
pub use findings::{check_consumer, findings, unmatched_subjects};
pub use journal::State as JournalState;
pub use missed::Missed;
pub use start::{first_at, first_sequence};

use crate::clock::{Clock, backoff};
use crate::config;
use crate::event::{Condition, Event, Failure, Observer, Side, State};
use crate::handoff::Handoff;
use crate::jetstream::Connector;
use crate::read_retry::{ReadRetry, Rereads};
use connection::{Connection, REVIEW_INTERVAL};
use journal::{Journal, LogEnd};
use rewind::Rewind;
use trouble::Trouble;

const ROOM_POLL: Duration = Duration::from_millis(10);
/// The server tells of a consumer's deletion before it has removed its files, and would take those
/// of a new one with them.
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(1);

#[derive(Debug, Clone)]
pub struct Settings {
    pub nats: config::Nats,
    /// This host and directory, as the consumer's description names them.
    pub place: String,
    /// Whether to take the consumer even from another spool. Holds for the first connection only.
    pub take_over: bool,
    pub sync_interval: Duration,
    /// A group of this size is synced at once.
    pub group_bytes: usize,
    pub remembered_messages: usize,
}

/// What intake works with.
pub struct Parts {
    pub handoff: Arc<Handoff>,
    /// The tail that the checkpoint names, below which the log must not end.
    pub named_tail: Box<dyn Fn() -> spool_wal::Result<Tail> + Send>,
    pub connector: Connector,
    pub observer: Arc<dyn Observer>,
    pub on_missed: Box<dyn Fn(&Missed) + Send>,
    pub clock: Clock,
    pub random: fastrand::Rng,
}

pub struct Intake {
    settings: Settings,
    parts: Parts,
    journal: Option<Journal>,
    connection: Option<Connection>,
    failures: u32,
    /// How often in a row the log has had no room.
    refusals: u32,
    suspects_undeliverable: bool,
    read_retry: ReadRetry,
    rereads: Rereads,
}

impl Intake {
    pub fn new(settings: Settings, parts: Parts) -> Self {
        Self {
            rereads: Rereads::new(parts.clock.now()),
            settings,
            parts,
            journal: None,
            connection: None,
            failures: 0,
            refusals: 0,
            suspects_undeliverable: false,
            read_retry: ReadRetry::default(),
        }
    }

    /// Does a little work, and returns how long to wait before the next step.
    pub fn step(&mut self) -> Duration {
        let trouble = match self.try_step() {
            Ok(()) => {
                self.refusals = 0;
                return Duration::ZERO;
            }
            Err(trouble) => trouble,
        };
        let (condition, failure) = match &trouble {
            // Dropping the whole backlog would not help, so the flusher is not asked to.
            Trouble::Disk(error @ spool_wal::Error::NeverFits { .. }) => {
                let condition = Condition::paused(
                    format!("a message is too large: {error}"),
                    "Raise spool.max_size, or delete the message from the stream.",
                );
                self.parts
                    .observer
                    .observe(Event::Condition(Side::Intake, &condition));
                self.connection = None;
                return REVIEW_INTERVAL;
            }
            Trouble::Disk(error) if error.is_full() => {
                self.parts.handoff.starve();
                self.parts
                    .observer
                    .observe(Event::Condition(Side::Intake, &Condition::of_disk(error)));
                // Each try compresses the group again, which an outage of days should not pay for.
                self.refusals = self.refusals.saturating_add(1);
                let wait = (ROOM_POLL * self.refusals).min(LONGEST_RETRY);
                return if self.connection.is_some() {
                    wait
                } else {
                    LONGEST_RETRY
                };
            }
            Trouble::Disk(error) => {
                self.journal = None;
                self.read_retry.note(error);
                (Condition::of_disk(error), Failure::Disk)
            }
            Trouble::Nats(error) => (error.condition(), Failure::Nats),
        };
        self.parts.observer.observe(Event::Failed(failure));
        // A connection that has worked is simply made again. Only if that fails is there news.
        if let Some(connection) = self
            .connection
            .take()
            .filter(|_| condition.state == State::CutOff)
        {
            tracing::debug!(
                "connecting again: {}",
                condition.reason.as_deref().unwrap_or_default()
            );
            self.suspects_undeliverable |= connection.may_have_met_undeliverable();
            if connection.has_worked(&self.parts.clock) {
                self.failures = 0;
                return RECONNECT_PAUSE;
            }
        }
        self.parts
            .observer
            .observe(Event::Condition(Side::Intake, &condition));
        self.failures += 1;
        backoff(self.failures - 1, LONGEST_RETRY, &mut self.parts.random)
    }

    /// Goes on with other settings. The connection is kept unless the consumer would have to be
    /// another.
    pub fn reconfigure(&mut self, settings: Settings, connector: Connector) {
        // The consumer's wait for acknowledgements follows from the interval, and must outlast it.
        if settings.nats != self.settings.nats
            || settings.sync_interval > self.settings.sync_interval
        {
            self.stop();
            self.connection = None;
            self.parts.connector = connector;
            self.failures = 0;
        }
        self.settings.nats = settings.nats;
        self.settings.sync_interval = settings.sync_interval;
    }

    /// Syncs and acknowledges what has been received.
    pub fn stop(&mut self) {
        let (Some(journal), Some(connection)) = (&mut self.journal, &mut self.connection) else {
            return;
        };
        match connection.finish(journal, &self.settings, &self.parts) {
            // The log must be recovered before anything more is appended.
            Err(Trouble::Disk(error)) if !error.is_full() => self.journal = None,
            _ => {}
        }
    }

    fn try_step(&mut self) -> Result<(), Trouble> {
        let (handoff, clock, observer) =
            (&self.parts.handoff, &self.parts.clock, &self.parts.observer);
        self.read_retry
            .check(handoff.log.disk(), clock.now(), &**observer)?;
        let Some(journal) = &mut self.journal else {
            let named = (self.parts.named_tail)()?;
            let opened = Journal::open(&handoff.log, &named, self.settings.remembered_messages);
            handoff.wake();
            (self.parts.on_missed)(self.journal.insert(opened?).missed());
            return Ok(());
        };

        let has_cuts = !handoff.log.cut_segments().is_empty();
        if has_cuts && journal.end == LogEnd::Whole && self.rereads.is_due(clock.now()) {
            self.rereads.put_off(clock.now());
            if take_back::is_worthwhile(journal, &handoff.log)? {
                // The connection knows what the log holds, and that is about to change.
                if let Some(mut connection) = self.connection.take() {
                    connection.finish(journal, &self.settings, &self.parts)?;
                }
                let taken = take_back::run(journal, &handoff.log, &**observer);
                (self.parts.on_missed)(journal.missed());
                handoff.wake();
                return Ok(taken?);
            }
        }
        if has_cuts && handoff.log.is_full_of_kept() {
            self.connection = None;
            take_back::give_up(journal, &handoff.log, &**observer)?;
        }

        if let Some(connection) = &mut self.connection {
            return connection.step(journal, &self.settings, &self.parts);
        }
        let mut link = (self.parts.connector)()?;
        let mut foreseen = None;
        let rewind = Rewind {
            link: &mut *link,
            journal,
            log: &handoff.log,
            settings: &self.settings,
            observer: &**observer,
            suspects_undeliverable: self.suspects_undeliverable,
            foreseen: &mut foreseen,
        };
        let rewound = rewind.run(self.parts.random.u64(1..));
        (self.parts.on_missed)(foreseen.as_ref().unwrap_or(journal.missed()));
        handoff.wake();
        let rewound = rewound?;
        // Where there was one such message, the next break is likely to be another.
        self.suspects_undeliverable = rewound.found_undeliverable;
        self.connection = Some(Connection::new(link, rewound, &self.settings, clock.now()));
        self.settings.take_over = false;
        observer.observe(Event::Condition(
            Side::Intake,
            &Condition::of(State::Flowing),
        ));
        Ok(())
    }
}
