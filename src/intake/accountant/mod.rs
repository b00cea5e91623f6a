//! The one place that knows: "every sequence up to here is taken, not ours, or expired".
//!
//! The stream never says what it has removed. So the accountant is told of each delivery and of
//! what the stream says of itself, and counts the sequences that never came. It does no I/O, and
//! needs neither a quiet moment nor a new connection.

use std::ops::Range;

use spool_wal::{Identity, Sequence};

use super::expiry;
use super::missed::Missed;
use crate::config;
use crate::event::{Loss, LossCause};
use crate::jetstream::{Retention, StreamInfo};

#[derive(Debug, Clone)]
pub struct Accountant {
    stream: String,
    subjects: Vec<String>,
    /// As it will be stored with the group that is being gathered.
    missed: Missed,
    /// The last message that was taken, and what that was when gaps were last counted.
    newest: Identity,
    newest_at_last_count: Identity,
    /// Whether every message that the stream has taken in this connection's time is ours.
    takes_all: bool,
    /// By the stream's clock, no message beyond the watermark is older.
    watched_ns: i64,
    /// A new spool begins with the first message that it gets. Those up to here came before it did.
    begins_by: Option<Sequence>,
    /// A limit for each subject may have pushed ours out up to here, however few of them wait now.
    pushed_out_until: Sequence,
    gaps: Vec<Gap>,
    /// What has been counted since the last save.
    unsaved_losses: Vec<Loss>,
    is_worth_saving: bool,
    saved_watermark: Sequence,
}

/// Sequences that were passed with no delivery, and have not been judged.
#[derive(Debug, Clone)]
struct Gap {
    sequences: Range<Sequence>,
    /// How many of our messages waited behind it.
    waiting: u64,
}

impl Accountant {
    pub fn new(
        nats: &config::Nats,
        missed: &Missed,
        newest: Identity,
        stream: &StreamInfo,
    ) -> Self {
        // The sequences beyond its end will be used again, by messages that may expire in their
        // turn.
        let accounted = missed.accounted.min(stream.state.last_seq);
        let has_gone_back = accounted < missed.accounted;
        let vacant = missed
            .vacant
            .filter(|vacant| vacant.until <= stream.state.last_seq && !has_gone_back);
        Self {
            stream: nats.stream.clone(),
            subjects: nats.subjects.clone(),
            missed: Missed {
                accounted,
                vacant,
                ..missed.clone()
            },
            newest,
            newest_at_last_count: newest,
            takes_all: expiry::takes_whole_stream(&nats.subjects, stream),
            watched_ns: match stream.state.first_seq {
                _ if accounted == stream.state.last_seq => stream.now_ns,
                first if first <= accounted + 1 => {
                    newest.timestamp_ns.max(stream.state.first().timestamp_ns)
                }
                _ => newest.timestamp_ns,
            },
            begins_by: None,
            pushed_out_until: Sequence(0),
            gaps: Vec::new(),
            unsaved_losses: Vec::new(),
            is_worth_saving: has_gone_back,
            saved_watermark: accounted,
        }
    }

    pub fn missed(&self) -> &Missed {
        &self.missed
    }

    /// For a spool's first connection. Until a message has come, those up to `last` that the stream
    /// removes do not count as lost.
    pub fn begin_by(&mut self, last: Sequence) {
        self.begins_by = Some(last);
    }

    /// The stream no longer has the last message that we took. A limit for each subject removes the
    /// oldest first, so it may have gone on to those that we had not taken. The newer messages that
    /// would show this are gone too, if the stream has gone back since.
    pub fn note_newest_removed(&mut self, stream: &StreamInfo) {
        let has_other_cause = !expiry::has_no_gaps_of_its_own(stream)
            || expiry::limits_reach(stream, self.newest.sequence, self.newest.timestamp_ns);
        if stream.config.max_msgs_per_subject > 0
            && stream.state.num_deleted > 0
            && !has_other_cause
        {
            self.pushed_out_until = stream.state.last_seq;
        }
    }

    /// At most `count` of the sequences from our start on were empty when this spool began.
    pub fn limit_vacancies(&mut self, count: u64) {
        if let Some(vacant) = self
            .missed
            .vacant
            .as_mut()
            .filter(|vacant| count < vacant.count)
        {
            vacant.count = count;
            self.is_worth_saving = true;
        }
    }

    /// `sequences` are gone, and may have held messages of ours: for a moment no consumer kept them
    /// in the stream.
    pub fn count_as_possibly_expired(&mut self, sequences: Range<Sequence>) {
        let sequences = sequences.start.max(self.missed.accounted + 1)..sequences.end;
        if !sequences.is_empty() {
            self.pass(Sequence(sequences.end - Sequence(1)));
            self.count(Loss::of_sequences(
                LossCause::PossiblyExpired,
                &self.stream,
                sequences,
            ));
        }
    }

    fn count(&mut self, loss: Loss) {
        self.missed.add(loss.clone());
        self.unsaved_losses.push(loss);
        self.is_worth_saving = true;
    }

    /// A message has come that the log holds already.
    pub fn pass(&mut self, sequence: Sequence) {
        self.missed.accounted = self.missed.accounted.max(sequence);
    }

    /// A message has come that is new, with `waiting` more of ours behind it.
    pub fn take(&mut self, message: Identity, waiting: u64) {
        self.pass_gap(message.sequence, waiting.saturating_add(1));
        if message.sequence <= self.newest.sequence {
            // The stream has gone back, so what was known of later sequences no longer applies.
            self.missed.accounted = message.sequence;
            self.is_worth_saving |= self.missed.vacant.take().is_some();
        }
        self.pass(message.sequence);
        self.pushed_out_until = self.pushed_out_until.min(message.sequence);
        self.newest = message;
        self.begins_by = None;
    }

    /// Takes in the stream's state. Call it once every delivery made before that state was read has
    /// come. `waiting` is how many messages of ours the stream had yet to deliver.
    pub fn note_stream(&mut self, stream: &StreamInfo, waiting: u64) {
        self.takes_all &= expiry::takes_whole_stream(&self.subjects, stream);
        self.pass_gap(stream.state.first_seq, waiting);
        if !self.takes_all && waiting == 0 {
            self.pass_gap(self.pushed_out_until + 1, waiting);
            // The rest are not ours. Knowing that keeps the upper bound tight.
            self.pass(stream.state.last_seq);
        }
        if self.gaps.is_empty() && self.missed.accounted >= stream.state.last_seq {
            self.watched_ns = stream.now_ns;
        }
        // Only the saved watermark survives a restart. Save it before the stream removes the
        // messages above it, or other subjects' messages would count as possibly lost.
        let kept = stream.state.last_seq - stream.state.first_seq;
        let is_near_removal = self.saved_watermark < stream.state.first_seq + kept / 2;
        let has_moved = self.saved_watermark < self.missed.accounted;
        self.is_worth_saving |= !self.takes_all && waiting == 0 && is_near_removal && has_moved;
    }

    /// What the count would be if the deliveries up to `delivered`, which are on their way, had
    /// come.
    pub fn preview(&self, stream: &StreamInfo, delivered: Sequence, waiting: u64) -> Missed {
        let mut later = self.clone();
        // Those may yet turn out to be another subject's.
        later
            .gaps
            .retain(|gap| gap.sequences.end <= stream.state.first_seq);
        later.pass(delivered);
        later.note_stream(stream, waiting);
        later.count_gaps(stream, &[]);
        later.missed
    }

    fn pass_gap(&mut self, end: Sequence, waiting: u64) {
        let mut start = self.missed.accounted + 1;
        if start >= end {
            return;
        }
        if let Some(last) = self.begins_by.filter(|last| start <= *last) {
            let ours_from = end.min(last + 1);
            self.use_vacancies(&(start..ours_from));
            start = ours_from;
            self.is_worth_saving = true;
        }
        self.gaps.extend((start < end).then_some(Gap {
            sequences: start..end,
            waiting,
        }));
        self.missed.accounted = Sequence(end - Sequence(1));
    }

    /// Whether there are gaps that can be judged only by what the stream says now.
    pub fn needs_stream(&self) -> bool {
        let is_plain = self.takes_all && self.subjects.is_empty();
        !self.gaps.is_empty() && !is_plain
    }

    /// The gaps that would count as lost, but may hold messages of a subject that the stream once
    /// had.
    pub fn doubtful_gaps(&self, stream: &StreamInfo) -> Vec<Range<Sequence>> {
        if !self.takes_all || !expiry::takes_whole_stream(&self.subjects, stream) {
            return Vec::new();
        }
        let gaps = self.gaps.iter().map(|gap| gap.sequences.clone());
        gaps.filter(|gap| gap.end > stream.state.first_seq)
            .collect()
    }

    /// Counts the gaps so far. `kept` are sequences in them, ascending, where the stream still has
    /// a message. From the first of these on, a gap is not counted as certainly expired.
    pub fn count_gaps(&mut self, stream: &StreamInfo, kept: &[Sequence]) {
        self.takes_all &= expiry::takes_whole_stream(&self.subjects, stream);
        let (mut expired, mut possibly_expired) = (None, None);
        for gap in std::mem::take(&mut self.gaps) {
            let Range { start, end } = gap.sequences;
            // Up to here every sequence was ours, or empty before we came.
            let ours_until = match kept.get(kept.partition_point(|kept| *kept < start)) {
                _ if !self.takes_all => start,
                Some(first_kept) => end.min(*first_kept),
                None => end,
            };
            let vacancies = self.use_vacancies(&(start..ours_until));
            self.add_to(
                &mut expired,
                LossCause::Expired,
                start..ours_until,
                vacancies,
            );
            // The vacancies may lie in the rest of the gap too. Use them up, or they could hide a
            // later loss.
            self.use_vacancies(&(ours_until..end));
            let doubtful = ours_until..self.possibly_lost_until(&gap, stream);
            self.add_to(
                &mut possibly_expired,
                LossCause::PossiblyExpired,
                doubtful,
                0,
            );
        }
        for mut loss in [expired, possibly_expired].into_iter().flatten() {
            let is_among_vacancies = self
                .missed
                .vacant
                .is_some_and(|vacant| loss.first.sequence <= vacant.until);
            if self.takes_all && is_among_vacancies {
                // An earlier gap that was taken for a vacancy may be the one that held the message.
                loss.first.sequence = Sequence(1);
            }
            self.count(loss);
        }
        let accounted = self.missed.accounted;
        self.is_worth_saving |= self
            .missed
            .vacant
            .take_if(|vacant| vacant.until <= accounted)
            .is_some();
        if std::mem::replace(&mut self.newest_at_last_count, self.newest) != self.newest {
            self.watched_ns = self.newest.timestamp_ns;
        }
    }

    /// Widens `loss` by `sequences`, of which `vacancies` held no message.
    fn add_to(
        &self,
        loss: &mut Option<Loss>,
        cause: LossCause,
        sequences: Range<Sequence>,
        vacancies: u64,
    ) {
        let rows = (sequences.end - sequences.start) - vacancies;
        if rows > 0 {
            let found = Loss::of_sequences(cause, &self.stream, sequences);
            let loss = loss.get_or_insert(Loss {
                rows: 0,
                ..found.clone()
            });
            loss.rows += rows;
            (loss.first, loss.last) = (loss.first.min(found.first), loss.last.max(found.last));
        }
    }

    /// How many of `sequences` are taken to have been empty when this spool began.
    fn use_vacancies(&mut self, sequences: &Range<Sequence>) -> u64 {
        let Some(vacant) = &mut self.missed.vacant else {
            return 0;
        };
        let used = vacant
            .count
            .min(sequences.end.min(vacant.until + 1) - sequences.start);
        vacant.count -= used;
        self.is_worth_saving |= used > 0;
        used
    }

    /// Where the part of `gap` ends that may have held messages of ours, when other messages make
    /// gaps too.
    fn possibly_lost_until(&self, gap: &Gap, stream: &StreamInfo) -> Sequence {
        let Range { start, end } = gap.sequences;
        let (config, state) = (&stream.config, &stream.state);
        // A limit for each subject removes from among others, but only for as many newer ones of
        // that subject. The server's count of those lags a little, hence the margin.
        let has_grown = self
            .missed
            .vacant
            .is_none_or(|vacant| state.last_seq > vacant.until);
        let has_as_many_newer = gap.waiting.saturating_mul(2) >= config.max_msgs_per_subject as u64;
        let is_limit_ours = has_as_many_newer || start <= self.pushed_out_until;
        let is_pushed_out = config.max_msgs_per_subject > 0 && is_limit_ours && has_grown;
        if is_pushed_out && state.num_deleted > 0 {
            return end;
        }
        // A later message with an earlier time shows that the clock was set back, and ages are
        // unknown.
        let is_set_back =
            (1..self.newest_at_last_count.timestamp_ns).contains(&state.last().timestamp_ns);
        let watched_ns = if is_set_back {
            i64::MAX
        } else {
            self.watched_ns
        };
        let is_within_reach = is_pushed_out || expiry::limits_reach(stream, start, watched_ns);
        let may_have_held_ours = match config.retention {
            // Its first sequence also moves over messages that it never copied.
            Retention::Limits if config.is_filtered_mirror() => {
                let is_purged = self.newest_at_last_count.timestamp_ns != 0
                    && !expiry::limits_reach(stream, start, self.newest_at_last_count.timestamp_ns);
                is_within_reach || is_purged
            }
            Retention::Limits => true,
            // Other consumers remove their own messages here, so only a limit can have taken ours.
            Retention::Interest | Retention::WorkQueue => is_within_reach,
        };
        if may_have_held_ours {
            end.min(state.first_seq)
        } else {
            start
        }
    }

    /// Whether it must be written to the log even if no message is.
    pub fn needs_saving(&self) -> bool {
        self.is_worth_saving || !self.gaps.is_empty()
    }

    /// [`Self::missed`] is durable. Returns the losses that are new in it.
    pub fn saved(&mut self) -> Vec<Loss> {
        assert!(self.gaps.is_empty(), "a gap was passed and never counted");
        self.saved_watermark = match std::mem::take(&mut self.is_worth_saving) {
            true => self.missed.accounted,
            false => self.saved_watermark.max(self.newest.sequence),
        };
        std::mem::take(&mut self.unsaved_losses)
    }
}

#[cfg(test)]
mod tests;
