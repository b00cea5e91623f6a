//! What each connection begins with: finding our place in the stream, and putting the consumer there.

use std::time::Duration;

use spool_wal::{Group, Identity, Sequence};

use super::journal::Journal;
use super::position::{Position, Replay, Testimony};
use super::{Settings, Trouble, consumer, expiry};
use crate::config::{self, Start};
use crate::event::{Loss, LossCause};
use crate::jetstream::{self, ConsumerConfig, ConsumerInfo, JetStream, Retention, Stored, StreamInfo};
use crate::source::Source;

/// A consumer that will deliver from the right place.
pub struct Rewound {
    pub stream: StreamInfo,
    pub consumer: ConsumerConfig,
    pub replay: Replay,
    /// Our subject pattern, if the consumer was given no filter and each delivery must be held against it.
    pub unenforced_filter: Option<String>,
}

pub struct Rewind<'a> {
    pub link: &'a mut dyn JetStream,
    pub journal: &'a mut Journal,
    pub settings: &'a Settings,
    pub on_loss: &'a dyn Fn(&Loss),
}

impl Rewind<'_> {
    pub fn run(mut self, new_id: u64) -> Result<Rewound, Trouble> {
        let nats = &self.settings.nats;
        let stream =
            self.link.stream(&nats.stream)?.ok_or_else(|| jetstream::Error::no_stream(&nats.stream))?;
        let existing = self.link.consumer(&nats.stream, &nats.consumer)?;
        if let Some(existing) = existing.as_ref().filter(|_| !self.settings.take_over) {
            consumer::check_owner(&existing.config, self.journal.state().id, &self.settings.place)?;
        }

        if self.journal.state().id == 0 {
            self.journal.state_mut().id = new_id;
        }
        let is_work_queue = stream.config.retention == Retention::WorkQueue;
        if self.journal.state().source.stream != nats.stream {
            self.begin(&stream, existing.as_ref())?;
        } else if self.journal.state().source.subjects != nats.subjects {
            let state = self.journal.state_mut();
            state.source.subjects.clone_from(&nats.subjects);
            if is_work_queue {
                state.position.forget_spans();
            }
        }
        self.count_missed(&stream)?;
        // Once the consumer has been replaced, only the log knows where we were to start.
        self.journal.commit(&Group::default())?;

        let mut replay = self.replay(&stream)?;
        if replay.is_forked {
            // The sequences beyond its end will be used again, by messages that may expire in their turn.
            self.journal.set_accounted(self.journal.missed().accounted.min(stream.state.last_seq));
        }
        if self.take_undeliverable(&stream, &replay)? {
            replay = self.replay(&stream)?;
        }
        let mut wanted = consumer::wanted(self.settings, self.journal.state().id, &stream, replay.start);
        let unenforced_filter =
            self.can_spare_filter(&stream, &replay)?.then(|| std::mem::take(&mut wanted.filter_subject));
        let consumer = consumer::put(self.link, &nats.stream, &stream, existing, &wanted, replay.start)?;
        Ok(Rewound { stream, consumer, replay, unenforced_filter })
    }

    /// Whether a server that is slow to filter need not, because all that its stream takes is ours.
    ///
    /// A message of another subject ends such a connection. The first to come must therefore be one
    /// that we will store, or each connection would end at the same place.
    fn can_spare_filter(&mut self, stream: &StreamInfo, replay: &Replay) -> jetstream::Result<bool> {
        let (nats, state) = (&self.settings.nats, self.journal.state());
        let is_needless = nats.subjects.len() == 1
            && stream.config.retention == Retention::Limits
            && expiry::takes_whole_stream(&nats.subjects, stream);
        if !is_needless || !self.link.server().is_slow_to_filter {
            return Ok(false);
        }
        Ok(self.link.next_message(&nats.stream, replay.start, ">")?.is_none_or(|first| {
            state.source.takes(first.subject.as_bytes())
                && !state.position.holds(first.identity, &mut replay.clone())
        }))
    }

    fn replay(&mut self, stream: &StreamInfo) -> jetstream::Result<Replay> {
        let (link, name, state) = (&mut *self.link, &self.settings.nats.stream, &stream.state);
        let ask = |known: Identity| {
            if known.sequence < state.first_seq.max(Sequence(1)) {
                return Ok(Testimony::Passed);
            }
            if known.sequence > state.last_seq {
                return Ok(Testimony::Denied);
            }
            Ok(match link.messages(name, &[known.sequence])?.pop().flatten() {
                Some(message) if message.identity == known => Testimony::Confirmed,
                Some(_) => Testimony::Denied,
                None => Testimony::Missing,
            })
        };
        let is_work_queue = stream.config.retention == Retention::WorkQueue;
        self.journal.state().position.replay(is_work_queue, state.last_seq, ask)
    }

    /// Chooses where to begin on a stream that this spool has not read before.
    fn begin(&mut self, stream: &StreamInfo, existing: Option<&ConsumerInfo>) -> jetstream::Result<()> {
        let (nats, state) = (&self.settings.nats, &stream.state);
        let end = state.last_seq + 1;
        let start = match (existing, nats.start) {
            // Whatever a work queue still holds, nobody has acknowledged.
            _ if stream.config.retention == Retention::WorkQueue => state.first_seq,
            (Some(consumer), _) if consumer.num_ack_pending == 0 => consumer.delivered.stream_seq + 1,
            (Some(consumer), _) => (consumer.ack_floor.stream_seq + 1).max(consumer.config.opt_start_seq),
            (None, Start::All) => state.first_seq,
            (None, Start::New) => end,
            (None, Start::Sequence(sequence)) => Sequence(sequence),
            (None, Start::Time(time)) => self.first_at(time.as_nanosecond(), state.first_seq, end)?,
        };
        let start = start.max(state.first_seq).max(Sequence(1)).min(end);
        let sequence = Sequence(start - Sequence(1));
        let stored = if sequence.0 > 0 {
            self.link.messages(&nats.stream, &[sequence])?.pop().flatten()
        } else {
            None
        };
        // Its time must be no earlier than those that we pass over, and else no later than those that we take.
        let timestamp_ns = if start > state.first_seq { state.last().timestamp_ns } else { 0 };
        let before = stored.map_or(Identity { sequence, timestamp_ns }, |message| message.identity);
        let journal = self.journal.state_mut();
        journal.source = Source { stream: nats.stream.clone(), subjects: nats.subjects.clone(), start };
        journal.position = Position::after(state.first(), before);
        // Gaps that the stream had before we came are not ours to report.
        self.journal.set_accounted(if state.num_deleted > 0 { state.last_seq } else { sequence });
        Ok(())
    }

    /// The first sequence in `low..high` whose message is no older than `time_ns`.
    fn first_at(
        &mut self,
        time_ns: i128,
        mut low: Sequence,
        mut high: Sequence,
    ) -> jetstream::Result<Sequence> {
        while low < high {
            let middle = low + (high - low) / 2;
            match self.link.next_message(&self.settings.nats.stream, middle.max(Sequence(1)), ">")? {
                Some(message) if i128::from(message.identity.timestamp_ns) < time_ns => {
                    low = message.identity.sequence.max(middle) + 1;
                }
                _ => high = middle,
            }
        }
        Ok(low)
    }

    /// Counts what the stream has removed beyond our position. It never says so itself.
    fn count_missed(&mut self, stream: &StreamInfo) -> jetstream::Result<()> {
        let nats = &self.settings.nats;
        let (next, state) = (self.journal.missed().accounted + 1, &stream.state);
        let mut end = state.first_seq;
        let cause = if self.journal.has_cut_tail && stream.config.retention != Retention::Limits {
            end = next_of_ours(self.link, nats, next)?
                .map_or(state.last_seq + 1, |message| message.identity.sequence);
            Some(LossCause::CutTail)
        } else {
            expiry::cause(&nats.subjects, stream)
        };
        self.journal.has_cut_tail = false;
        if let Some(cause) = cause.filter(|_| end > next) {
            let loss = Loss::of_sequences(cause, &nats.stream, next..end);
            (self.on_loss)(&loss);
            self.journal.miss(loss);
        }
        Ok(())
    }

    /// A message that our client cannot parse would end every connection at the same place. Such
    /// messages are read by sequence instead. Returns whether there were any.
    fn take_undeliverable(&mut self, stream: &StreamInfo, replay: &Replay) -> Result<bool, Trouble> {
        let is_work_queue = stream.config.retention == Retention::WorkQueue;
        let newest = self.journal.state().position.newest();
        let mut from = if replay.is_forked { replay.start } else { newest.sequence.max(replay.start) };
        let mut took_any = false;
        while let Some(message) = next_of_ours(self.link, &self.settings.nats, from)?
            .filter(|next| next.is_undeliverable || next.identity == newest)
        {
            from = message.identity.sequence + 1;
            if !message.is_undeliverable {
                continue;
            }
            let mut group = Group::default();
            if !self.journal.state().position.holds(message.identity, &mut Replay::default()) {
                group.push(&message.record());
            }
            let synced = self.journal.commit(&group)?;
            if is_work_queue {
                self.link.delete_message(&synced, &self.settings.nats.stream, message.identity.sequence)?;
            }
            took_any = true;
        }
        Ok(took_any)
    }
}

/// The first message at or after `from` that our filter takes.
pub fn next_of_ours(
    link: &mut dyn JetStream,
    nats: &config::Nats,
    from: Sequence,
) -> jetstream::Result<Option<Stored>> {
    let mut first: Option<Stored> = None;
    for subject in nats.subjects.iter().map(String::as_str).chain(nats.subjects.is_empty().then_some(">")) {
        let next = link.next_message(&nats.stream, from.max(Sequence(1)), subject)?;
        first = first.into_iter().chain(next).min_by_key(|message| message.identity);
    }
    Ok(first)
}

/// Each connection rewinds, so nothing ever waits for this. It only has to outlast a group.
pub fn ack_wait(sync_interval: Duration) -> Duration {
    sync_interval * 2 + Duration::from_secs(60)
}
