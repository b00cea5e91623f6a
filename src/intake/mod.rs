//! From JetStream into the log: pull, sync, and only then acknowledge.
//!
//! The log, not the consumer, knows our position. Each connection rewinds the consumer to it and then
//! demands an unbroken run of deliveries. Whatever else happens, the answer is a new connection.

mod burst;
mod consumer;
mod expiry;
mod findings;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod journal;
mod position;
mod rewind;
mod run;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use spool_wal::{Sequence, Synced, Tail};

pub use consumer::check_owner;
pub use findings::findings;
pub use journal::{Missed, State as JournalState};

use crate::clock::{Clock, backoff};
use crate::config;
use crate::event::{Condition, Event, Failure, Loss, LossCause, Observer, Side, State, StreamView};
use crate::handoff::Handoff;
use crate::jetstream::{self, Connector, ConsumerInfo, JetStream};
use journal::Journal;
use rewind::{Rewind, next_of_ours};
use run::Run;

/// The longest that a step waits for NATS, so that a stop is noticed.
const STEP_WAIT: Duration = Duration::from_millis(500);
const REVIEW_INTERVAL: Duration = Duration::from_secs(5);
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
}

struct Connection {
    link: Box<dyn JetStream>,
    run: Run,
    began: Instant,
    next_review: Instant,
}

enum Trouble {
    Nats(jetstream::Error),
    Disk(spool_wal::Error),
}

impl From<jetstream::Error> for Trouble {
    fn from(error: jetstream::Error) -> Self {
        Self::Nats(error)
    }
}

impl From<spool_wal::Error> for Trouble {
    fn from(error: spool_wal::Error) -> Self {
        Self::Disk(error)
    }
}

impl Intake {
    pub fn new(settings: Settings, parts: Parts) -> Self {
        Self { settings, parts, journal: None, connection: None, failures: 0, refusals: 0 }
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
                self.parts.observer.observe(Event::Condition(Side::Intake, &condition));
                self.connection = None;
                return REVIEW_INTERVAL;
            }
            Trouble::Disk(error) if error.is_full() => {
                self.parts.handoff.starve();
                self.parts.observer.observe(Event::Condition(Side::Intake, &Condition::of_disk(error)));
                // Each try compresses the group again, which an outage of days should not pay for.
                self.refusals = self.refusals.saturating_add(1);
                let wait = (ROOM_POLL * self.refusals).min(LONGEST_RETRY);
                return if self.connection.is_some() { wait } else { LONGEST_RETRY };
            }
            Trouble::Disk(error) => {
                self.journal = None;
                (Condition::of_disk(error), Failure::Disk)
            }
            Trouble::Nats(error) => (error.condition(), Failure::Nats),
        };
        self.parts.observer.observe(Event::Failed(failure));
        // A connection that has worked is simply made again. Only if that fails is there news.
        if let Some(connection) = self.connection.take().filter(|_| condition.state == State::CutOff) {
            tracing::debug!("connecting again: {}", condition.reason.as_deref().unwrap_or_default());
            if connection.run.has_taken_any()
                || self.parts.clock.since(connection.began) > REVIEW_INTERVAL * 2
            {
                self.failures = 0;
                return RECONNECT_PAUSE;
            }
        }
        self.parts.observer.observe(Event::Condition(Side::Intake, &condition));
        self.failures += 1;
        backoff(self.failures - 1, LONGEST_RETRY, &mut self.parts.random)
    }

    /// Syncs and acknowledges what has been received.
    pub fn stop(&mut self) {
        if let (Some(journal), Some(connection)) = (&mut self.journal, &mut self.connection)
            && connection.commit(journal, &self.settings, &self.parts).is_ok()
        {
            // A round trip, so that the acks have arrived before the socket closes.
            let _ = connection.check_consumer();
        }
    }

    fn try_step(&mut self) -> Result<(), Trouble> {
        let Some(journal) = &mut self.journal else {
            let (handoff, named) = (&self.parts.handoff, (self.parts.named_tail)()?);
            let opened = Journal::open(&handoff.log, &named, self.settings.remembered_messages);
            handoff.wake();
            (self.parts.on_missed)(self.journal.insert(opened?).missed());
            return Ok(());
        };
        match &mut self.connection {
            Some(connection) => connection.step(journal, &self.settings, &self.parts),
            None => {
                let connection = Connection::open(journal, &self.settings, &mut self.parts);
                (self.parts.on_missed)(journal.missed());
                self.parts.handoff.wake();
                self.connection = Some(connection?);
                self.settings.take_over = false;
                Ok(())
            }
        }
    }
}

impl Connection {
    fn open(journal: &mut Journal, settings: &Settings, parts: &mut Parts) -> Result<Self, Trouble> {
        let mut link = (parts.connector)()?;
        let on_loss = |loss: &Loss| parts.observer.observe(Event::Loss(loss));
        let rewound =
            Rewind { link: &mut *link, journal, settings, on_loss: &on_loss }.run(parts.random.u64(1..))?;
        let now = parts.clock.now();
        let run = Run::new(rewound, settings, journal.missed().accounted, now);
        parts.observer.observe(Event::Condition(Side::Intake, &Condition::of(State::Flowing)));
        Ok(Self { link, run, began: now, next_review: now })
    }

    fn step(&mut self, journal: &mut Journal, settings: &Settings, parts: &Parts) -> Result<(), Trouble> {
        let clock = &parts.clock;
        let is_due = |run: &Run| {
            run.is_full() || run.due(settings.sync_interval).is_some_and(|due| due <= clock.now())
        };
        let mut outcome = Ok(());
        if self.next_review <= clock.now() {
            self.next_review = clock.now() + REVIEW_INTERVAL;
            outcome = self.review(journal, settings, parts);
        }
        if outcome.is_ok() && !is_due(&self.run) {
            let wait =
                self.run.due(settings.sync_interval).map_or(STEP_WAIT, |due| clock.until(due).min(STEP_WAIT));
            outcome = self.run.receive(&mut *self.link, &journal.state().position, wait, || clock.now());
        }
        if let Err(error) = outcome {
            return match self.keep_prefix(journal, settings, parts) {
                Err(Trouble::Disk(error)) if !error.is_full() => Err(error.into()),
                _ => Err(error.into()),
            };
        }
        if is_due(&self.run) {
            let has_burst_ended =
                !self.run.is_full() && self.run.burst.ends().is_some_and(|end| end <= clock.now());
            self.commit(journal, settings, parts)?;
            parts.observer.observe(Event::Condition(Side::Intake, &Condition::of(State::Flowing)));
            if has_burst_ended {
                self.run.burst.end();
                parts.handoff.end_burst(journal.end());
            }
            self.run.burst.resume(clock.now());
        }
        Ok(())
    }

    /// Saves what came before a break. It would come again, but perhaps only to break at the same place.
    fn keep_prefix(
        &mut self,
        journal: &mut Journal,
        settings: &Settings,
        parts: &Parts,
    ) -> Result<(), Trouble> {
        match self.commit(journal, settings, parts) {
            // A new link may vouch for the group, but must not acknowledge another's deliveries.
            Err(Trouble::Nats(_)) if !self.run.group.is_empty() => {
                self.link = (parts.connector)()?;
                self.sync(journal, settings, parts).map(drop)
            }
            kept => kept,
        }
    }

    fn commit(&mut self, journal: &mut Journal, settings: &Settings, parts: &Parts) -> Result<(), Trouble> {
        let synced = self.sync(journal, settings, parts)?;
        Ok(self.run.acknowledge(&mut *self.link, &synced)?)
    }

    fn sync(&mut self, journal: &mut Journal, settings: &Settings, parts: &Parts) -> Result<Synced, Trouble> {
        self.check_none_is_ours(self.run.skipped.clone(), settings)?;
        self.run.skipped = Range::default();
        if self.run.is_suspect {
            self.check_consumer()?;
            self.run.is_suspect = false;
        }
        self.drop_others_gaps(journal, settings)?;
        self.count_gaps(journal, parts);
        let run = &self.run;
        let (first, began) = (journal.end(), parts.clock.now());
        let synced = journal.commit(&run.group)?;
        if !run.group.is_empty() {
            parts.handoff.appended(first, run.arrived.unwrap_or(began));
            parts.observer.observe(Event::Synced { group: &run.group, took: parts.clock.since(began) });
        }
        Ok(synced)
    }

    /// Behind a filter, what the stream still has was simply not ours.
    fn drop_others_gaps(&mut self, journal: &Journal, settings: &Settings) -> jetstream::Result<()> {
        let config::Nats { stream: name, subjects, .. } = &settings.nats;
        let Run { gaps, expiry_cause, .. } = &mut self.run;
        if gaps.is_empty() || subjects.is_empty() {
            return Ok(());
        }
        let stream = self.link.stream(name)?.ok_or_else(|| jetstream::Error::no_stream(name))?;
        // It may have gained a subject since we connected.
        if *expiry_cause == Some(LossCause::Expired) {
            *expiry_cause = expiry::cause(subjects, &stream);
        }
        match expiry_cause {
            None => gaps.clear(),
            Some(LossCause::Expired) => *gaps = expiry::without_kept(&mut *self.link, name, &stream, gaps)?,
            Some(_) => gaps.retain_mut(|gap| {
                *gap = gap.start.max(journal.missed().accounted + 1)..gap.end.min(stream.state.first_seq);
                gap.start < gap.end
            }),
        }
        Ok(())
    }

    /// Counts the messages that expired between deliveries.
    fn count_gaps(&mut self, journal: &mut Journal, parts: &Parts) {
        let Run { gaps, pull, expiry_cause, .. } = &mut self.run;
        if let (Some(cause), Some(first), Some(last)) = (*expiry_cause, gaps.first(), gaps.last()) {
            let rows = gaps.iter().map(|gap| gap.end - gap.start).sum();
            let loss = Loss { rows, ..Loss::of_sequences(cause, &pull.stream, first.start..last.end) };
            parts.observer.observe(Event::Loss(&loss));
            journal.miss(loss);
            (parts.on_missed)(journal.missed());
            gaps.clear();
        }
    }

    fn check_none_is_ours(&mut self, skipped: Range<Sequence>, settings: &Settings) -> jetstream::Result<()> {
        if skipped.is_empty() {
            return Ok(());
        }
        match next_of_ours(&mut *self.link, &settings.nats, skipped.start)? {
            Some(message) if message.identity.sequence < skipped.end => {
                Err(jetstream::Error::passing(format!(
                    "consumer {} has passed over message {}",
                    settings.nats.consumer, message.identity.sequence
                )))
            }
            _ => Ok(()),
        }
    }

    fn check_consumer(&mut self) -> jetstream::Result<ConsumerInfo> {
        let pull = &self.run.pull;
        match self.link.consumer(&pull.stream, &pull.consumer)? {
            Some(info) if info.config == self.run.consumer => Ok(info),
            _ => Err(jetstream::Error::passing(format!(
                "someone changed or deleted consumer {}",
                pull.consumer
            ))),
        }
    }

    /// Looks for what deliveries do not tell: a consumer that was changed or moved, and messages that expire untaken.
    fn review(&mut self, journal: &mut Journal, settings: &Settings, parts: &Parts) -> jetstream::Result<()> {
        let name = self.run.pull.stream.clone();
        let stream = self.link.stream(&name)?.ok_or_else(|| jetstream::Error::no_stream(&name))?;
        let consumer = self.check_consumer()?;
        if consumer.num_ack_pending == 0 {
            self.check_none_is_ours(self.run.next_sequence()..consumer.delivered.stream_seq + 1, settings)?;
        }
        let pending = consumer.num_pending.saturating_add(consumer.num_ack_pending);
        let mut findings =
            findings(&settings.nats, &stream, self.link.server(), parts.handoff.log.limits().max_bytes);
        findings.extend(consumer.config.mem_storage.then(|| findings::torn_consumer(&settings.nats)));
        parts.observer.observe(Event::Findings(Side::Intake, &findings));

        let next = journal.missed().accounted.max(Sequence(stream.state.first_seq - Sequence(1))) + 1;
        let oldest = match pending > 0 && stream.config.max_age_ns > 0 {
            true => self.link.next_message(&name, next, ">")?.map(|message| message.identity.timestamp_ns),
            false => None,
        };
        let expiry_ratio = findings::expiry_ratio(&stream, pending, oldest);
        parts.observer.observe(Event::Stream(StreamView { pending_messages: pending, expiry_ratio }));

        let accounted = self.run.accounted().max(journal.missed().accounted);
        if self.run.expiry_cause.is_some() && stream.state.first_seq > accounted + 1 {
            // Only with no delivery on its way can they be counted, and a new connection does that.
            return Err(jetstream::Error::passing(format!(
                "stream {name} has removed messages that we had not taken"
            )));
        }
        if pending == 0
            && self.run.expiry_cause == Some(LossCause::PossiblyExpired)
            && self.run.group.is_empty()
        {
            journal.set_accounted(accounted.max(stream.state.last_seq));
        }
        Ok(())
    }
}
