//! What each connection begins with: finding our place in the stream, and putting the consumer
//! there.

use std::ops::Range;

use spool_wal::{Group, Identity, Log, Sequence};

use super::accountant::Accountant;
use super::by_sequence::{BySequence, next_of_ours};
use super::journal::{Journal, LogEnd};
use super::missed::{Missed, Vacant};
use super::position::{Lookup, Position, Replay};
use super::trouble::Trouble;
use super::{Settings, consumer, expiry, findings, start};
use crate::event::{Event, Loss, LossCause, Observer, StreamView};
use crate::jetstream::{
    self, ConsumerConfig, ConsumerInfo, ConsumerPosition, JetStream, Retention, StreamInfo,
    delivery,
};
use crate::source::Source;

/// A consumer that will deliver from the right place.
pub struct Rewound {
    pub stream: StreamInfo,
    pub consumer: ConsumerConfig,
    /// What its next delivery follows.
    pub delivered: ConsumerPosition,
    pub replay: Replay,
    pub accountant: Accountant,
    /// Our subject pattern, if the consumer was given no filter and each delivery must be held
    /// against it.
    pub unenforced_filter: Option<String>,
    /// Whether a message had to be read by sequence, because no delivery of it can be parsed.
    pub found_undeliverable: bool,
}

pub struct Rewind<'a> {
    pub link: &'a mut dyn JetStream,
    pub journal: &'a mut Journal,
    pub log: &'a Log,
    pub settings: &'a Settings,
    pub observer: &'a dyn Observer,
    /// The last connection broke as it would at a message that our client cannot parse.
    pub suspects_undeliverable: bool,
    /// Gets what has expired by now, if nothing can be taken and so nothing is counted in the log.
    pub foreseen: &'a mut Option<Missed>,
}

impl Rewind<'_> {
    pub fn run(mut self, new_id: u64) -> Result<Rewound, Trouble> {
        let nats = &self.settings.nats;
        let stream = self.link.existing_stream(&nats.stream)?;
        let existing = self.link.consumer(&nats.stream, &nats.consumer)?;
        if let Some(existing) = &existing {
            if !self.settings.take_over {
                consumer::check_owner(
                    &existing.config,
                    self.journal.state().id,
                    &self.settings.place,
                )?;
            }
            consumer::check_unpaused(&nats.stream, existing)
                .inspect_err(|_| self.watch_while_paused(&stream, existing))?;
        }

        if self.journal.state().id == 0 {
            self.journal.state_mut().id = new_id;
        }
        let is_new = self.journal.state().source.stream != nats.stream;
        // We create the consumer only after our first frame is durable. So if it exists, we have
        // been here before, whatever the log says.
        let has_own_consumer = existing
            .as_ref()
            .is_some_and(|existing| consumer::was_made_at(&existing.config, &self.settings.place));
        let was_ours = has_own_consumer || self.journal.lost_start(&nats.stream).is_some();
        if is_new {
            self.begin(&stream, existing.as_ref(), was_ours)?;
        } else if self.journal.state().source.subjects != nats.subjects {
            let state = self.journal.state_mut();
            state.source.subjects.clone_from(&nats.subjects);
            if stream.config.retention == Retention::WorkQueue {
                state.position.forget_spans();
            }
        }
        // A spool that has lost its first frame looks new, but must still count what the stream has
        // removed since.
        let is_first_start = is_new && !was_ours && self.journal.end == LogEnd::Whole;
        self.account_for_log_end(&stream, existing.as_ref())?;
        if !is_new && existing.is_none() {
            self.account_for_deleted_consumer(&stream)?;
        }
        // Once the consumer has been replaced, only the log knows where we were to start.
        self.journal.commit(&Group::default())?;

        let mut replay = self.replay(&stream)?;
        let newest = self.journal.state().position.newest();
        let mut accountant = Accountant::new(nats, self.journal.missed(), newest, &stream);
        if replay.has_removed_newest && !is_new {
            accountant.note_newest_removed(&stream);
        }
        let found_undeliverable = self.suspects_undeliverable
            && self
                .by_sequence(&stream, &mut accountant)
                .take_undeliverable(&replay)?;
        if found_undeliverable {
            replay = self.replay(&stream)?;
        }

        let mut wanted = consumer::wanted(
            self.settings,
            self.journal.state().id,
            &stream,
            replay.start,
        );
        let unenforced_filter = self
            .can_spare_filter(&stream, &replay)?
            .then(|| std::mem::take(&mut wanted.filter_subject));
        let put = consumer::put(
            self.link,
            &nats.stream,
            &stream,
            existing.as_ref(),
            &wanted,
            replay.start,
        )?;
        let (consumer, delivered) = match put {
            Some(config) => (config, ConsumerPosition::before(replay.start)),
            None => {
                self.put_without_guard(&stream, existing, &wanted, &mut replay, &mut accountant)?
            }
        };
        if is_first_start
            && self.journal.state().source.start <= stream.state.first_seq.max(Sequence(1))
        {
            // A stream at its limit has removed some more while we got ready.
            let state = self.link.existing_stream(&nats.stream)?.state;
            accountant.begin_by(
                stream
                    .state
                    .last_seq
                    .max(Sequence(state.first_seq - Sequence(1))),
            );
        } else if is_new && stream.state.num_deleted > 0 {
            self.recount_vacancies(replay.start, &mut accountant)?;
        }
        Ok(Rewound {
            stream,
            consumer,
            delivered,
            replay,
            accountant,
            unenforced_filter,
            found_undeliverable,
        })
    }

    /// The stream's limits do not pause with the consumer.
    fn watch_while_paused(&mut self, stream: &StreamInfo, consumer: &ConsumerInfo) {
        let (nats, state) = (&self.settings.nats, self.journal.state());
        let newest = state.position.newest();
        let pending = consumer
            .num_pending
            .saturating_add(consumer.num_ack_pending);
        let oldest_ns =
            (pending > 0).then(|| stream.state.first().timestamp_ns.max(newest.timestamp_ns));
        let expiry_ratio = findings::expiry_ratio(stream, pending, oldest_ns);
        let view = StreamView {
            pending_messages: pending,
            expiry_ratio,
            now_ns: stream.now_ns,
        };
        self.observer.observe(Event::Stream(view));
        if state.source.stream == nats.stream {
            let accountant = Accountant::new(nats, self.journal.missed(), newest, stream);
            *self.foreseen = Some(accountant.preview(stream, Sequence(0), pending));
        }
    }

    /// The stream tells only how many gaps it has in all, and those before our start must hide no
    /// loss.
    fn recount_vacancies(
        &mut self,
        start: Sequence,
        accountant: &mut Accountant,
    ) -> jetstream::Result<()> {
        let nats = &self.settings.nats;
        if let Some(ours) = self.link.consumer(&nats.stream, &nats.consumer)? {
            let sequences = self.link.existing_stream(&nats.stream)?.state.last_seq + 1 - start;
            let messages = ours.num_pending.saturating_add(ours.num_ack_pending);
            accountant.limit_vacancies(sequences.saturating_sub(messages));
        }
        Ok(())
    }

    fn by_sequence<'a>(
        &'a mut self,
        stream: &'a StreamInfo,
        accountant: &'a mut Accountant,
    ) -> BySequence<'a> {
        let (nats, observer) = (&self.settings.nats, self.observer);
        let group_bytes = self.settings.group_bytes;
        BySequence {
            link: self.link,
            journal: self.journal,
            accountant,
            stream,
            nats,
            observer,
            group_bytes,
        }
    }

    /// For an interest stream that has room for one consumer only, and would drop its messages with
    /// it. So the consumer stays where it is, and what it has passed is read by sequence.
    fn put_without_guard(
        &mut self,
        stream: &StreamInfo,
        existing: Option<ConsumerInfo>,
        wanted: &ConsumerConfig,
        replay: &mut Replay,
        accountant: &mut Accountant,
    ) -> Result<(ConsumerConfig, ConsumerPosition), Trouble> {
        let nats = &self.settings.nats;
        let usable = existing.filter(|existing| consumer::can_go_on(existing, wanted, stream));
        let Some(ConsumerInfo {
            config,
            delivered,
            num_ack_pending,
            ..
        }) = usable
        else {
            self.by_sequence(stream, accountant)
                .take_until(Sequence(u64::MAX), replay)?;
            let config = consumer::put_unguarded(self.link, &nats.stream, wanted)?;
            if !expiry::takes_whole_stream(&nats.subjects, stream) {
                let now = self.link.existing_stream(&nats.stream)?;
                accountant.count_as_possibly_expired(self.lacking(&now)?);
            }
            return Ok((config, ConsumerPosition::before(replay.start)));
        };
        let synced = self
            .by_sequence(stream, accountant)
            .take_until(delivered.stream_seq, replay)?;
        if num_ack_pending > 0 {
            let reply = delivery::ack_subject(&nats.stream, &nats.consumer, delivered);
            self.link
                .acknowledge(&synced, &mut std::iter::once(reply.as_str()))?;
        }
        Ok((config, delivered))
    }

    /// Whether a server that is slow to filter need not, because all that its stream takes is ours.
    ///
    /// A message of another subject ends such a connection. The first to come must therefore be one
    /// that we will store, or each connection would end at the same place.
    fn can_spare_filter(
        &mut self,
        stream: &StreamInfo,
        replay: &Replay,
    ) -> jetstream::Result<bool> {
        let (nats, state) = (&self.settings.nats, self.journal.state());
        let is_needless = nats.subjects.len() == 1
            && stream.config.retention == Retention::Limits
            && expiry::takes_whole_stream(&nats.subjects, stream);
        if !is_needless || !self.link.server().is_slow_to_filter {
            return Ok(false);
        }
        Ok(self
            .link
            .next_message(&nats.stream, replay.start, ">")?
            .is_none_or(|first| {
                state.source.takes(first.subject.as_bytes())
                    && !state.position.holds(first.identity, &mut replay.clone())
            }))
    }

    /// Decides, once for each connection, whether the stream has forked, and where to start.
    fn replay(&mut self, stream: &StreamInfo) -> jetstream::Result<Replay> {
        let (link, name, state) = (&mut *self.link, &self.settings.nats.stream, &stream.state);
        let ask = |known: Identity| {
            if known.sequence < state.first_seq.max(Sequence(1)) {
                return Ok(Lookup::BeforeStart);
            }
            if known.sequence > state.last_seq {
                return Ok(Lookup::Different);
            }
            // The message may be large, and the link thin.
            if known == state.first() || known == state.last() {
                return Ok(Lookup::Same);
            }
            Ok(
                match link.messages(name, &[known.sequence])?.pop().flatten() {
                    Some(message) if message.identity == known => Lookup::Same,
                    Some(_) => Lookup::Different,
                    None => Lookup::Missing,
                },
            )
        };
        let is_work_queue = stream.config.retention == Retention::WorkQueue;
        self.journal
            .state()
            .position
            .replay(is_work_queue, state.last_seq, ask)
    }

    /// Chooses where to begin on a stream that this spool has not read before.
    fn begin(
        &mut self,
        stream: &StreamInfo,
        existing: Option<&ConsumerInfo>,
        was_ours: bool,
    ) -> Result<(), Trouble> {
        let (nats, state) = (&self.settings.nats, &stream.state);
        let end = state.last_seq + 1;
        let is_work_queue = stream.config.retention == Retention::WorkQueue;
        let has_unread_start = was_ours && self.journal.end == LogEnd::Unread && !is_work_queue;
        let lost_start = self.journal.lost_start(&nats.stream);
        let start = match (lost_start, existing) {
            // The stream has gone back behind our start, or holds only what nobody has taken.
            (Some(start), _) if start > end || is_work_queue => start.min(state.first_seq),
            // Nothing has been sent, or the checkpoint would name a row.
            (Some(start), _) => start,
            // Our first frames cannot be read, and the stream may have gone back behind the
            // consumer since.
            (None, Some(consumer)) if has_unread_start => consumer.config.opt_start_seq,
            _ => start::first_sequence(self.link, nats, stream, existing)?,
        };
        // A copy of the lost frames may have been drained.
        self.journal.may_repeat |= lost_start.is_some();
        let removed_meanwhile = start.max(Sequence(1))..state.first_seq;
        let start = start.max(state.first_seq).max(Sequence(1)).min(end);
        let sequence = Sequence(start - Sequence(1));
        let stored = if sequence.0 > 0 {
            self.link
                .messages(&nats.stream, &[sequence])?
                .pop()
                .flatten()
        } else {
            None
        };
        // Its time must be no earlier than those that we pass over, and else no later than those
        // that we take.
        let timestamp_ns = if start > state.first_seq {
            state.last().timestamp_ns
        } else {
            0
        };
        let before = stored.map_or(
            Identity {
                sequence,
                timestamp_ns,
            },
            |message| message.identity,
        );
        let has_read_another = !self.journal.state().source.stream.is_empty();
        if has_read_another {
            self.give_up_owed(LossCause::CutTail)?;
        }
        let journal = self.journal.state_mut();
        journal.source = Source {
            stream: nats.stream.clone(),
            subjects: nats.subjects.clone(),
            start,
        };
        journal.position = Position::after(state.first(), before);

        let is_queue = stream.config.retention != Retention::Limits;
        let may_have_removed_ours = expiry::has_no_gaps_of_its_own(stream)
            || expiry::limits_reach(stream, removed_meanwhile.start, 0)
            || stream.config.max_msgs_per_subject > 0
            || (is_queue && lost_start.is_some());
        match self.journal.end {
            LogEnd::Unread if !has_read_another => {
                self.note_gone_with_log_end(Sequence(1)..start)?
            }
            LogEnd::Torn if !has_read_another && was_ours => {
                self.note_gone_with_log_end(Sequence(1)..start)?
            }
            // No frame is left of an earlier log, and the stream has moved on from where it began or
            // its consumer stands.
            _ if was_ours && may_have_removed_ours && !removed_meanwhile.is_empty() => {
                self.journal.end = LogEnd::Whole;
                self.lose(LossCause::PossiblyExpired, removed_meanwhile);
            }
            _ => self.journal.end = LogEnd::Whole,
        }
        let missed = self.journal.missed_mut();
        missed.accounted = sequence;
        // Gaps that the stream had before we came are not ours to report. Our own consumer shows
        // that we came before this log began, and nothing tells which gaps are older.
        let count = state.num_deleted.min(end - start);
        missed.vacant = (start < end && !was_ours).then_some(Vacant {
            count,
            until: state.last_seq,
        });
        Ok(())
    }

    /// Accounts for the messages that were in the log's end, if recovery could not keep that.
    fn account_for_log_end(
        &mut self,
        stream: &StreamInfo,
        consumer: Option<&ConsumerInfo>,
    ) -> Result<(), Trouble> {
        let nats = &self.settings.nats;
        let next = self.journal.missed().accounted + 1;
        let is_queue = stream.config.retention != Retention::Limits;
        let is_all_ours =
            nats.subjects.is_empty() && expiry::takes_whole_stream(&nats.subjects, stream);
        match self.journal.end {
            LogEnd::Torn | LogEnd::Unread if is_queue => {
                let lacking = self.lacking(stream)?;
                self.note_gone_with_log_end(self.acknowledged_before_start(consumer))?;
                self.note_gone_with_log_end(lacking)?;
            }
            LogEnd::Unread => self.note_gone_with_log_end(next..stream.state.first_seq)?,
            // What that end did not hold was never taken.
            LogEnd::TakenBack if is_all_ours && stream.config.has_limits() => {
                self.give_up_owed(LossCause::Expired)?
            }
            // It may have been another subject's, or in a page that was replaced by zeros.
            LogEnd::TakenBack => self.give_up_owed(LossCause::CutTail)?,
            // What a limits stream lacks of a torn end, it has removed, and that is counted as
            // always.
            LogEnd::Torn | LogEnd::Whole => {}
        }
        self.journal.end = LogEnd::Whole;
        if self.log.cut_segments().is_empty() {
            self.give_up_owed(LossCause::CutTail)?;
        }
        Ok(())
    }

    /// A stream that has gone back can hold messages from before our start. If the consumer has
    /// acknowledged some of those and the log knows nothing of it, they were in the lost end of the
    /// log.
    fn acknowledged_before_start(&self, consumer: Option<&ConsumerInfo>) -> Range<Sequence> {
        let start = self.journal.state().source.start;
        let used = consumer.filter(|consumer| consumer.delivered.consumer_seq > 0);
        let end = used
            .map(|consumer| consumer.ack_floor.stream_seq + 1)
            .filter(|end| *end < start);
        Sequence(1)..end.unwrap_or_default()
    }

    /// An interest stream drops our messages with our consumer. Behind a filter, the gap that this
    /// leaves looks like any other, so it is counted now, while the missing consumer still shows
    /// it.
    fn account_for_deleted_consumer(&mut self, stream: &StreamInfo) -> Result<(), Trouble> {
        let nats = &self.settings.nats;
        if stream.config.retention != Retention::Interest
            || expiry::takes_whole_stream(&nats.subjects, stream)
            || self
                .link
                .consumer(&nats.stream, &consumer::guard_name(&nats.consumer))?
                .is_some()
        {
            return Ok(());
        }
        let lacking = self.lacking(stream)?;
        if !lacking.is_empty() {
            self.journal.missed_mut().accounted = Sequence(lacking.end - Sequence(1));
            self.lose(LossCause::PossiblyExpired, lacking);
        }
        Ok(())
    }

    /// The sequences from the watermark to the first message of ours that the stream has beyond it.
    fn lacking(&mut self, stream: &StreamInfo) -> jetstream::Result<Range<Sequence>> {
        let next = self.journal.missed().accounted + 1;
        let first_kept = next_of_ours(self.link, &self.settings.nats, stream, next)?;
        Ok(
            next..first_kept.map_or(stream.state.last_seq + 1, |message| {
                message.identity.sequence
            }),
        )
    }

    /// The stream lacks `sequences`, and we may have acknowledged them.
    fn note_gone_with_log_end(&mut self, sequences: Range<Sequence>) -> spool_wal::Result<()> {
        if sequences.is_empty() {
            return Ok(());
        }
        let last = Sequence(sequences.end - Sequence(1));
        if self.journal.end == LogEnd::Unread {
            let first = sequences.start;
            self.log
                .set_owed(&[self.log.owed()?, vec![sequences]].concat())?;
            self.observer.observe(Event::Damage(&format!(
                "sequences {first} to {last} have left the stream, and may lie in bytes that cannot be read"
            )));
        } else {
            self.lose(LossCause::CutTail, sequences);
        }
        let accounted = &mut self.journal.missed_mut().accounted;
        *accounted = last.max(*accounted);
        Ok(())
    }

    /// Counts as lost the sequences that may lie in unreadable bytes, once those bytes will not be
    /// read again.
    fn give_up_owed(&mut self, cause: LossCause) -> spool_wal::Result<()> {
        let owed = self.log.owed()?;
        if owed.is_empty() {
            return Ok(());
        }
        let mut missed = self.journal.missed().clone();
        let stream = &self.journal.state().source.stream;
        let loss = |range: Range<Sequence>| {
            // The log has been beyond these before it turned, and may have delivered them then.
            let may_be_delivered = range.start <= self.journal.turn().highest;
            let cause = if may_be_delivered {
                LossCause::CutTail
            } else {
                cause
            };
            Loss::of_sequences(cause, stream, range)
        };
        let mut losses = Vec::from_iter(owed.into_iter().map(loss));
        // A crash can come between counting them and clearing the list.
        losses.retain(|loss| {
            missed
                .losses
                .iter()
                .all(|told| (told.first, told.last) != (loss.first, loss.last))
        });
        losses.iter().for_each(|loss| missed.add(loss.clone()));
        self.journal
            .commit_counted(&Group::default(), &missed, true)?;
        losses
            .iter()
            .for_each(|loss| self.observer.observe(Event::Loss(loss)));
        self.log.set_owed(&[])
    }

    fn lose(&mut self, cause: LossCause, sequences: Range<Sequence>) {
        let loss = Loss::of_sequences(cause, &self.journal.state().source.stream, sequences);
        self.observer.observe(Event::Loss(&loss));
        self.journal.missed_mut().add(loss);
    }
}
