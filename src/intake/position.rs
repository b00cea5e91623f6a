//! "Do I hold this message?" and "where do I start?", as plain functions of what the log holds.
//!
//! Recent messages are remembered exactly. Older ones are remembered only as spans of sequences and
//! timestamps. A stream that was rolled back or recreated could hold other messages in such a span,
//! so a span is trusted only as far as the stream still has the messages at its ends. If that
//! cannot be decided, the message is taken again: a duplicate is better than a loss.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use spool_wal::{Identity, Sequence};

const MAX_SPANS: usize = 32;
/// A week. A longer time between two messages is taken for a jump of the clock.
const LONGEST_SILENCE_NS: i64 = 7 * 86_400 * 1_000_000_000;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// The last message appended, or the one before our start.
    newest: Identity,
    /// In ascending order of sequence.
    #[serde(with = "deltas")]
    recent: VecDeque<Identity>,
    /// Recent messages that the log has since gone back behind, or that came out of their turn.
    /// Sorted.
    #[serde(with = "deltas")]
    superseded: VecDeque<Identity>,
    spans: Vec<Span>,
}

/// A range of messages that the log holds, or that lie before our start, and that are not
/// remembered one by one.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Span {
    first: Identity,
    last: Identity,
    /// Not always those of `first` and `last`: clocks are set back.
    earliest_ns: i64,
    latest_ns: i64,
}

/// What the stream says of a message that we remember.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lookup {
    /// It still has this very message.
    Same,
    /// Its sequence is another message's, or has not been reached.
    Different,
    /// The stream begins after it.
    BeforeStart,
    /// It was removed from among others.
    Missing,
}

/// How to judge the deliveries of one connection.
#[derive(Debug, Clone, Default)]
pub struct Replay {
    /// Where the consumer must start.
    pub start: Sequence,
    /// Whether the stream has gone back behind our newest message.
    pub is_forked: bool,
    /// Whether the stream has removed the last message that we took.
    pub has_removed_newest: bool,
    trusted_spans: Vec<Span>,
    /// The timestamp of the previous delivery, while in a span whose last message the stream no
    /// longer has. A timestamp that goes backwards then marks where the stream was rolled back.
    previous_ns: Option<i64>,
    /// The last delivery that counted as held because it lay in a span.
    last_in_span: Option<Identity>,
}

impl Span {
    fn between(first: Identity, last: Identity) -> Self {
        let (a, b) = (first.timestamp_ns, last.timestamp_ns);
        Self {
            first,
            last,
            earliest_ns: a.min(b),
            latest_ns: a.max(b),
        }
    }

    fn join(self, later: Self) -> Self {
        Self {
            first: self.first.min(later.first),
            last: self.last.max(later.last),
            earliest_ns: self.earliest_ns.min(later.earliest_ns),
            latest_ns: self.latest_ns.max(later.latest_ns),
        }
    }

    fn covers(&self, message: Identity) -> bool {
        (self.first.sequence..=self.last.sequence).contains(&message.sequence)
            && (self.earliest_ns..=self.latest_ns).contains(&message.timestamp_ns)
    }
}

impl Position {
    /// Begins after `before`. The messages from `first` up to it count as held.
    pub fn after(first: Identity, before: Identity) -> Self {
        // An empty stream begins at sequence 0. That is no message, so a span from it could never
        // be checked.
        let is_any = Sequence(0) < first.sequence && first.sequence <= before.sequence;
        let spans = Vec::from_iter(is_any.then(|| Span::between(first, before)));
        Self {
            newest: before,
            spans,
            ..Self::default()
        }
    }

    pub fn newest(&self) -> Identity {
        self.newest
    }

    /// Notes an append. At most `capacity` messages are remembered exactly.
    pub fn push(&mut self, message: Identity, capacity: usize) {
        if message.sequence <= self.newest.sequence {
            self.go_back_to(message.sequence, capacity);
        }
        self.newest = message;
        while self.recent.len() >= capacity.max(1) {
            self.forget_oldest(capacity);
        }
        self.recent.push_back(message);
    }

    /// Notes that damaged frames held the messages between our newest and `next`.
    pub fn bridge(&mut self, next: Identity) {
        if self.newest.sequence < next.sequence {
            self.add_span(Span::between(self.newest, next));
        }
    }

    /// Call it before pushing a message of `replay` that goes back to `fork`. If the stream was
    /// rolled back into the middle of a span, the part before the fork stays valid, and a second
    /// rollback may need it.
    pub fn shorten_span(&mut self, replay: &Replay, fork: Sequence) {
        let Some(last) = replay.last_in_span else {
            return;
        };
        for span in self
            .spans
            .iter_mut()
            .filter(|span| span.covers(last) && fork <= span.last.sequence)
        {
            span.last = last;
        }
    }

    /// Notes messages that are about to be appended though newer ones were appended before them.
    pub fn add_out_of_turn(&mut self, messages: impl Iterator<Item = Identity>, capacity: usize) {
        self.superseded
            .drain(..self.superseded.len().saturating_sub(capacity));
        self.superseded.extend(messages);
        self.superseded.make_contiguous().sort_unstable();
    }

    pub fn holds_out_of_turn(&self, message: Identity) -> bool {
        is_in(&self.superseded, message)
    }

    /// Whether `message` is among those that are remembered one by one.
    pub fn remembers(&self, message: Identity) -> bool {
        is_in(&self.recent, message) || is_in(&self.superseded, message)
    }

    /// Whether `message` lies among those that are remembered only as a span.
    pub fn may_have_forgotten(&self, message: Identity) -> bool {
        self.spans.iter().any(|span| span.covers(message))
    }

    /// The same, but for a span that stands for the log's first frames, and so covers any time at
    /// all.
    pub fn is_within_known_span(&self, message: Identity) -> bool {
        self.spans
            .iter()
            .any(|span| span.first.timestamp_ns != 0 && span.covers(message))
    }

    /// On a work queue, a widened filter finds old messages that lie in our spans and are not ours
    /// yet.
    pub fn forget_spans(&mut self) {
        self.spans.clear();
    }

    fn go_back_to(&mut self, sequence: Sequence, capacity: usize) {
        let kept = self
            .recent
            .partition_point(|known| known.sequence < sequence);
        let older = self
            .superseded
            .len()
            .min(capacity.saturating_sub(self.recent.len() - kept));
        self.superseded.truncate(older);
        self.superseded.extend(self.recent.drain(kept..));
        self.superseded.make_contiguous().sort_unstable();
        self.spans.retain(|span| span.first.sequence < sequence);
        for span in self
            .spans
            .iter_mut()
            .filter(|span| span.last.sequence >= sequence)
        {
            span.last = self
                .recent
                .back()
                .copied()
                .filter(|known| span.covers(*known))
                .unwrap_or(span.first);
        }
    }

    fn forget_oldest(&mut self, capacity: usize) {
        let Some(oldest) = self.recent.pop_front() else {
            return;
        };
        if self
            .superseded
            .back()
            .is_some_and(|last| last.sequence <= oldest.sequence)
        {
            self.superseded = VecDeque::new();
        }
        let single = Span::between(oldest, oldest);
        let can_extend = |span: &Span| {
            // A span across a jump of the clock would cover timestamps that new messages may still
            // get.
            let silence_ns = oldest.timestamp_ns.saturating_sub(span.last.timestamp_ns);
            let is_clock_steady = (0..LONGEST_SILENCE_NS).contains(&silence_ns);
            let has_room = oldest.sequence - span.first.sequence < capacity as u64;
            span.last < oldest && is_clock_steady && has_room
        };
        match self.spans.last_mut() {
            Some(span) if can_extend(span) => *span = span.join(single),
            _ => self.add_span(single),
        }
    }

    fn add_span(&mut self, span: Span) {
        self.spans.push(span);
        if self.spans.len() > MAX_SPANS {
            let second = self.spans.remove(1);
            self.spans[0] = self.spans[0].join(second);
        }
    }

    /// Decides where to start, by asking the stream about messages that we remember.
    ///
    /// A work queue can only start at its beginning. `stream_end` is the stream's last sequence
    /// now.
    pub fn replay<E>(
        &self,
        is_work_queue: bool,
        stream_end: Sequence,
        mut ask: impl FnMut(Identity) -> Result<Lookup, E>,
    ) -> Result<Replay, E> {
        let newest = ask(self.newest)?;
        let is_removed = matches!(newest, Lookup::BeforeStart | Lookup::Missing);
        let mut replay = Replay {
            start: Sequence(1),
            is_forked: newest == Lookup::Different,
            has_removed_newest: is_removed && self.newest.timestamp_ns != 0,
            ..Replay::default()
        };
        if !is_work_queue && matches!(newest, Lookup::Same | Lookup::BeforeStart) {
            return Ok(Replay {
                start: self.newest.sequence + 1,
                ..replay
            });
        }
        if let Some(&oldest) = self.recent.front().filter(|_| !is_work_queue)
            && ask(oldest)? == Lookup::Same
        {
            replay.start = oldest.sequence + 1;
        }
        for span in self.spans.iter().rev() {
            if span.last.sequence < replay.start {
                continue;
            }
            let is_bridge = self
                .recent
                .front()
                .is_some_and(|oldest| oldest.sequence <= span.last.sequence);
            match ask(span.last)? {
                Lookup::Same if !is_work_queue => replay.start = span.last.sequence + 1,
                // This span stands for damaged frames among the recent messages, so even a short
                // rollback may end inside it. If the clock was set back too, new messages would
                // pass for old ones.
                Lookup::Different | Lookup::Missing if is_bridge => {}
                // This span stands for the log's lost first frames. It has no start time, so it
                // would cover any message.
                Lookup::Different if span.first.timestamp_ns == 0 => {}
                Lookup::Different if is_work_queue || ask(span.first)? == Lookup::Different => {}
                Lookup::Different => {
                    replay.previous_ns = Some(i64::MIN);

                    let last = Identity {
                        sequence: span.last.sequence.min(stream_end),
                        ..span.last
                    };
                    replay.trusted_spans.push(Span { last, ..*span });
                }
                Lookup::Missing if replay.is_forked => {}
                _ => replay.trusted_spans.push(*span),
            }
        }
        Ok(replay)
    }

    /// Whether the log already has `message`. Call it for each of a connection's deliveries, in
    /// order.
    pub fn holds(&self, message: Identity, replay: &mut Replay) -> bool {
        // A consumer that cannot be moved may begin before the start.
        if message.sequence < replay.start || self.remembers(message) {
            return true;
        }
        let stepped_back = replay
            .previous_ns
            .is_some_and(|previous| message.timestamp_ns < previous);
        replay.previous_ns = replay.previous_ns.map(|_| message.timestamp_ns);
        // A jump of the clock that we have seen before began a span of its own, unless spans were
        // joined since. So a step back at the first message of a span is no rollback.
        let is_in_span =
            |span: &Span| span.first == message || (!stepped_back && span.covers(message));
        let is_held = replay.trusted_spans.iter().any(is_in_span);
        if is_held {
            replay.last_in_span = Some(message);
        } else {
            // This message is new, so the stream has forked here, and later deliveries cannot be
            // old ones.
            replay.trusted_spans.clear();
        }
        is_held
    }
}

fn is_in(sorted: &VecDeque<Identity>, message: Identity) -> bool {
    sorted.back() >= Some(&message) && sorted.binary_search(&message).is_ok()
}

/// Neighbours differ by little, so their differences take a few bytes each.
mod deltas {
    use serde::{Deserializer, Serializer};

    use super::*;

    pub fn serialize<S: Serializer>(
        identities: &VecDeque<Identity>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        let mut previous = Identity::default();
        serializer.collect_seq(identities.iter().map(|&next| {
            let previous = std::mem::replace(&mut previous, next);
            (
                next.sequence.0.wrapping_sub(previous.sequence.0),
                next.timestamp_ns.wrapping_sub(previous.timestamp_ns),
            )
        }))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<VecDeque<Identity>, D::Error> {
        let mut identity = Identity::default();
        let add = |(sequences, nanoseconds): (u64, i64)| {
            identity.sequence.0 = identity.sequence.0.wrapping_add(sequences);
            identity.timestamp_ns = identity.timestamp_ns.wrapping_add(nanoseconds);
            identity
        };
        Ok(Vec::deserialize(deserializer)?
            .into_iter()
            .map(add)
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAPACITY: usize = 10;

    fn stream(timestamps: impl IntoIterator<Item = i64>) -> Vec<Identity> {
        (1..)
            .zip(timestamps)
            .map(|(sequence, timestamp_ns)| Identity {
                sequence: Sequence(sequence),
                timestamp_ns,
            })
            .collect()
    }

    /// Connects to `stream`, and returns the sequences that are taken from it.
    fn take(position: &mut Position, stream: &[Identity]) -> Vec<u64> {
        let ask = |known: Identity| {
            let found = stream
                .iter()
                .find(|message| message.sequence == known.sequence);
            Ok::<_, ()>(match found {
                _ if known.sequence == Sequence(0) => Lookup::BeforeStart,
                Some(&message) if message == known => Lookup::Same,
                _ => Lookup::Different,
            })
        };
        let mut replay = position
            .replay(false, Sequence(stream.len() as u64), ask)
            .unwrap();
        let mut taken = Vec::new();
        for &message in &stream[replay.start.0 as usize - 1..] {
            if !position.holds(message, &mut replay) {
                if message.sequence <= position.newest().sequence {
                    position.shorten_span(&replay, message.sequence);
                }
                position.push(message, CAPACITY);
                taken.push(message.sequence.0);
            }
        }
        *position = spool_wal::decode(&spool_wal::encode(position)).unwrap();
        taken
    }

    #[test]
    fn a_rollback_of_any_depth_gives_exactly_the_new_messages() {
        for kept in 0..=500 {
            for clock in [-9000, 9000] {
                let mut position = Position::default();
                take(&mut position, &stream(1000..1500));
                let rolled_back = stream((1000..1000 + kept).chain(clock..clock + 30));
                assert_eq!(
                    take(&mut position, &rolled_back),
                    Vec::from_iter(kept as u64 + 1..=kept as u64 + 30)
                );
                assert!(take(&mut position, &rolled_back).is_empty());
            }
        }
    }

    #[test]
    fn a_stream_made_again_under_a_clock_that_repeats_itself_is_all_new() {
        let mut position = Position::default();
        take(&mut position, &stream((0..100).map(|tick| tick * 10)));
        assert_eq!(
            take(&mut position, &stream((0..100).map(|tick| tick * 10 + 1))).len(),
            100
        );
    }

    #[test]
    fn a_stream_that_was_empty_at_first_and_is_made_again_in_the_past_is_all_new() {
        let mut position = Position::after(Identity::default(), Identity::default());
        take(&mut position, &stream(1000..1100));
        assert_eq!(take(&mut position, &stream(1..6)).len(), 5);
    }

    #[test]
    fn a_step_of_the_clock_that_we_have_passed_is_not_the_fork_of_a_later_rollback() {
        let mut position = Position::default();
        take(&mut position, &stream(1000..1003));
        // Another subject's message has taken the third place, and the clock was set back.
        let ours = |later: Vec<i64>| {
            let mut stream = stream((1000..1003).chain(later));
            stream.remove(2);
            stream
        };
        take(&mut position, &ours((1..31).collect()));
        assert_eq!(
            take(&mut position, &ours((1..6).chain(5000..5003).collect())),
            [9, 10, 11]
        );
    }

    #[test]
    fn a_second_rollback_into_what_the_first_one_left_of_a_span_takes_only_what_is_new() {
        let mut position = Position::default();
        take(&mut position, &stream(1000..1050));
        assert_eq!(
            take(&mut position, &stream((1000..1007).chain(5000..5002))),
            [8, 9]
        );
        assert_eq!(
            take(&mut position, &stream((1000..1003).chain(7000..7002))),
            [4, 5]
        );
    }

    #[test]
    fn a_takeover_followed_by_a_rollback_takes_nothing_from_before_its_start() {
        let old = stream(1000..2000);
        let mut position = Position::after(old[0], old[999]);
        assert_eq!(
            take(&mut position, &stream((1000..1900).chain(5000..5002))),
            [901, 902]
        );
    }
}
