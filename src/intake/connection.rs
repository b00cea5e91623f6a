//! One connection at work: receive, sync, acknowledge, and now and then review the stream.

use std::ops::Range;
use std::time::{Duration, Instant};

use spool_wal::{Sequence, Synced};

use super::by_sequence::next_of_ours;
use super::commit::{commit, judge_gaps};
use super::journal::Journal;
use super::rewind::Rewound;
use super::run::Run;
use super::trouble::Trouble;
use super::{Parts, Settings, consumer, findings};
use crate::clock::Clock;
use crate::event::{Condition, Event, Side, State, StreamView};
use crate::jetstream::{self, ConsumerInfo, JetStream, StreamInfo};

pub const REVIEW_INTERVAL: Duration = Duration::from_secs(5);
/// The longest that a step waits for NATS, so that a stop is noticed.
const STEP_WAIT: Duration = Duration::from_millis(500);

pub struct Connection {
    link: Box<dyn JetStream>,
    run: Run,
    /// As of the last review.
    stream: StreamInfo,
    /// The consumer as of the last review, until the deliveries that it had made by then have come.
    awaited: Option<Awaited>,
    began: Instant,
    next_review: Instant,
}

struct Awaited {
    consumer: ConsumerInfo,
    /// Whether we have since listened, and heard nothing.
    was_silent: bool,
}

impl Connection {
    pub fn new(
        link: Box<dyn JetStream>,
        rewound: Rewound,
        settings: &Settings,
        now: Instant,
    ) -> Self {
        let stream = rewound.stream.clone();
        Self {
            link,
            run: Run::new(rewound, settings, now),
            stream,
            awaited: None,
            began: now,
            next_review: now,
        }
    }

    pub fn has_worked(&self, clock: &Clock) -> bool {
        self.run.has_taken_any() || clock.since(self.began) > REVIEW_INTERVAL * 2
    }

    /// The messages before such a one are kept, so it is the first that the next connection is
    /// sent.
    pub fn may_have_met_undeliverable(&self) -> bool {
        let had_messages = self.stream.state.last_seq >= self.run.next_sequence();
        had_messages && !self.run.has_taken_any()
    }

    pub fn step(
        &mut self,
        journal: &mut Journal,
        settings: &Settings,
        parts: &Parts,
    ) -> Result<(), Trouble> {
        if let Err(error) = self.listen(journal, settings, parts) {
            return match self.keep_prefix(journal, settings, parts) {
                Err(Trouble::Disk(error)) if !error.is_full() => Err(error.into()),
                _ => Err(error.into()),
            };
        }
        let clock = &parts.clock;
        if self.is_due(settings, clock) {
            let has_burst_ended =
                !self.run.is_full() && self.run.burst.ends().is_some_and(|end| end <= clock.now());
            self.commit(journal, settings, parts)?;
            parts.observer.observe(Event::Condition(
                Side::Intake,
                &Condition::of(State::Flowing),
            ));
            if has_burst_ended {
                self.run.burst.end();
                parts.handoff.end_burst(journal.next_offset());
            }
            self.run.burst.resume(clock.now());
        }
        Ok(())
    }

    /// Syncs and acknowledges what has been received.
    pub fn finish(
        &mut self,
        journal: &mut Journal,
        settings: &Settings,
        parts: &Parts,
    ) -> Result<(), Trouble> {
        self.commit(journal, settings, parts)?;
        // A round trip, so that the acks have arrived before the socket closes.
        self.check_consumer()?;
        Ok(())
    }

    fn is_due(&self, settings: &Settings, clock: &Clock) -> bool {
        match self.run.due(settings.sync_interval) {
            Some(due) => self.run.is_full() || due <= clock.now(),
            // No delivery will carry it to the disk.
            None => self.run.accountant.needs_saving(),
        }
    }

    fn listen(
        &mut self,
        journal: &Journal,
        settings: &Settings,
        parts: &Parts,
    ) -> jetstream::Result<()> {
        let clock = &parts.clock;
        let is_due = self.is_due(settings, clock);
        // Receiving comes first: a stream at its limit removes messages while we ask questions.
        if !is_due {
            let due = self
                .run
                .due(settings.sync_interval)
                .unwrap_or(self.next_review);
            let (wait, before) = (clock.until(due).min(STEP_WAIT), self.run.last_number());
            self.run
                .receive(&mut *self.link, &journal.state().position, wait, || {
                    clock.now()
                })?;
            if let Some(awaited) = &mut self.awaited {
                awaited.was_silent = self.run.last_number() == before && !wait.is_zero();
            }
        }
        self.tell_accountant();
        if self.next_review <= clock.now() {
            self.next_review = clock.now() + REVIEW_INTERVAL;
            self.review(journal, settings, parts)?;
            self.tell_accountant();
        }
        Ok(())
    }

    /// A message that the stream has removed may still be on its way to us. So what the stream said
    /// counts from the moment when all that was sent before has come.
    fn tell_accountant(&mut self) {
        let last_number = self.run.last_number();
        if let Some(awaited) = self
            .awaited
            .take_if(|awaited| awaited.consumer.delivered.consumer_seq <= last_number)
        {
            self.run
                .accountant
                .note_stream(&self.stream, awaited.consumer.num_pending);
        }
    }

    /// Saves what came before a break. It would come again, but perhaps only to break at the same
    /// place.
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

    fn commit(
        &mut self,
        journal: &mut Journal,
        settings: &Settings,
        parts: &Parts,
    ) -> Result<(), Trouble> {
        let synced = self.sync(journal, settings, parts)?;
        Ok(self.run.acknowledge(&mut *self.link, &synced)?)
    }

    fn sync(
        &mut self,
        journal: &mut Journal,
        settings: &Settings,
        parts: &Parts,
    ) -> Result<Synced, Trouble> {
        self.check_none_is_ours(self.run.skipped.clone(), settings)?;
        self.run.skipped = Range::default();
        if self.run.is_suspect {
            self.check_consumer()?;
            self.run.is_suspect = false;
        }
        let should_receive_ahead = self.run.should_receive_ahead();
        let next_group = self.run.full_group();
        let Run {
            accountant,
            group,
            replay,
            arrived,
            burst,
            pull,
            ..
        } = &mut self.run;
        judge_gaps(&mut *self.link, accountant, &settings.nats, &self.stream)?;
        if accountant.needs_saving() {
            // Shown even if the log has no room to store it.
            (parts.on_missed)(accountant.missed());
        }
        let (first, began) = (journal.next_offset(), parts.clock.now());
        let mut outcome = None;
        let mut write = || {
            outcome = Some(commit(
                journal,
                accountant,
                (group, replay),
                &*parts.observer,
            ))
        };
        if should_receive_ahead {
            self.link.receive_during(pull, next_group, &mut write);
        } else {
            write();
        }
        let synced = outcome.expect("the group has been written, or refused")?;
        if !group.is_empty() {
            let took = parts.clock.since(began);
            parts
                .handoff
                .appended(first, arrived.unwrap_or(began), burst.goes_on());
            parts.observer.observe(Event::Synced { group, took });
            self.run.note_sync(took);
        }
        Ok(synced)
    }

    fn check_none_is_ours(
        &mut self,
        skipped: Range<Sequence>,
        settings: &Settings,
    ) -> jetstream::Result<()> {
        if skipped.start.max(self.stream.state.first_seq) >= skipped.end {
            return Ok(());
        }
        match next_of_ours(&mut *self.link, &settings.nats, &self.stream, skipped.start)? {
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

    /// Looks for what deliveries do not tell: a consumer that was changed, moved or paused, and
    /// messages that expire with none to follow them.
    fn review(
        &mut self,
        journal: &Journal,
        settings: &Settings,
        parts: &Parts,
    ) -> jetstream::Result<()> {
        if self
            .awaited
            .as_ref()
            .is_some_and(|awaited| awaited.was_silent)
        {
            return Err(jetstream::Error::passing("a delivery went missing"));
        }
        let nats = &settings.nats;
        // In this order, so that every message that the stream has removed was delivered before, or
        // never is.
        self.awaited = None;
        self.stream = self.link.existing_stream(&nats.stream)?;
        let consumer = self.check_consumer()?;
        consumer::check_unpaused(&nats.stream, &consumer)?;
        if consumer.num_ack_pending == 0 {
            self.check_none_is_ours(
                self.run.next_sequence()..consumer.delivered.stream_seq + 1,
                settings,
            )?;
        }

        let log_bytes = parts.handoff.log.max_bytes();
        let mut findings = findings(nats, &self.stream, self.link.server(), log_bytes);
        findings.extend(
            consumer
                .config
                .mem_storage
                .then(|| findings::torn_consumer(nats)),
        );
        parts
            .observer
            .observe(Event::Findings(Side::Intake, &findings));

        let pending = consumer
            .num_pending
            .saturating_add(consumer.num_ack_pending);
        let oldest_ns = if pending > 0 {
            self.oldest_untaken_ns(journal, settings)?
        } else {
            None
        };
        let expiry_ratio = findings::expiry_ratio(&self.stream, pending, oldest_ns);
        let view = StreamView {
            pending_messages: pending,
            expiry_ratio,
            now_ns: self.stream.now_ns,
        };
        parts.observer.observe(Event::Stream(view));

        // While the log is full the awaited deliveries stay unread, and the operator must not wait
        // for them.
        if self.run.is_full() || consumer.delivered.consumer_seq > self.run.last_number() {
            let delivered = consumer.delivered.stream_seq;
            (parts.on_missed)(&self.run.accountant.preview(
                &self.stream,
                delivered,
                consumer.num_pending,
            ));
        }
        self.awaited = Some(Awaited {
            consumer,
            was_silent: false,
        });
        Ok(())
    }

    /// When the oldest message that the log lacks was stored, if its age matters.
    fn oldest_untaken_ns(
        &mut self,
        journal: &Journal,
        settings: &Settings,
    ) -> jetstream::Result<Option<i64>> {
        let (first, max_age_ns) = (self.stream.state.first(), self.stream.config.max_age_ns);
        let next = journal.missed().accounted + 1;
        // It is no older than this. Only if that is old is it worth fetching a message to know.
        let earliest_ns = first
            .timestamp_ns
            .max(journal.state().position.newest().timestamp_ns);
        let is_young = self.stream.now_ns.saturating_sub(earliest_ns) < max_age_ns / 2;
        Ok(match max_age_ns {
            ..=0 => None,
            _ if next <= first.sequence => Some(first.timestamp_ns),
            _ if is_young => Some(earliest_ns),
            _ => self
                .link
                .next_message(&settings.nats.stream, next, ">")?
                .map(|next| next.identity.timestamp_ns),
        })
    }
}
