//! Taking messages that the consumer cannot bring, by asking the stream for each.

use spool_wal::{Group, Sequence, Synced};

use super::accountant::Accountant;
use super::commit::{commit, judge_gaps};
use super::journal::Journal;
use super::position::Replay;
use super::trouble::Trouble;
use crate::config;
use crate::event::Observer;
use crate::jetstream::{self, JetStream, Retention, Stored, StreamInfo};

/// So that one step stays short enough for a stop to be noticed.
const MESSAGES_PER_STEP: usize = 50_000;

pub struct BySequence<'a> {
    pub link: &'a mut dyn JetStream,
    pub journal: &'a mut Journal,
    pub accountant: &'a mut Accountant,
    pub stream: &'a StreamInfo,
    pub nats: &'a config::Nats,
    pub observer: &'a dyn Observer,
    pub group_bytes: usize,
}

impl BySequence<'_> {
    /// A message that our client cannot parse would end every connection at the same place. Takes
    /// those that come next, and returns whether there were any.
    pub fn take_undeliverable(&mut self, replay: &Replay) -> Result<bool, Trouble> {
        let newest = self.journal.state().position.newest();
        let mut from = if replay.is_forked {
            replay.start
        } else {
            newest.sequence.max(replay.start)
        };
        let mut took_any = false;
        while let Some(message) = next_of_ours(self.link, self.nats, self.stream, from)?
            .filter(|next| next.is_undeliverable || next.identity == newest)
        {
            from = message.identity.sequence + 1;
            if !message.is_undeliverable {
                continue;
            }
            let (mut group, mut replay) = (Group::default(), Replay::default());
            self.add(&message, &mut group, &mut replay);
            let synced = self.commit(&mut group, &replay)?;
            if self.stream.config.retention == Retention::WorkQueue {
                self.link
                    .delete_message(&synced, &self.nats.stream, message.identity.sequence)?;
            }
            took_any = true;
        }
        Ok(took_any)
    }

    /// Takes all that the stream has of ours, from the start of `replay` up to and including
    /// `last`.
    pub fn take_until(&mut self, last: Sequence, replay: &mut Replay) -> Result<Synced, Trouble> {
        let (mut from, mut group, mut taken) = (replay.start, Group::default(), 0);
        while from <= last
            && let Some(message) = next_of_ours(self.link, self.nats, self.stream, from)?
            && message.identity.sequence <= last
        {
            from = message.identity.sequence + 1;
            self.add(&message, &mut group, replay);
            if group.raw_bytes() >= self.group_bytes {
                taken += group.len();
                self.commit(&mut group, replay)?;
            }
            if taken >= MESSAGES_PER_STEP {
                let words = "the consumer cannot be moved, so messages are being read one by one";
                return Err(jetstream::Error::passing(words).into());
            }
        }
        self.commit(&mut group, replay)
    }

    fn add(&mut self, message: &Stored, group: &mut Group, replay: &mut Replay) {
        if self
            .journal
            .state()
            .position
            .holds(message.identity, replay)
        {
            self.accountant.pass(message.identity.sequence);
        } else {
            self.accountant.take(
                message.identity,
                self.stream.state.last_seq - message.identity.sequence,
            );
            group.push(&message.record());
        }
    }

    fn commit(&mut self, group: &mut Group, replay: &Replay) -> Result<Synced, Trouble> {
        judge_gaps(self.link, self.accountant, self.nats, self.stream)?;
        let synced = commit(
            self.journal,
            self.accountant,
            (group, replay),
            self.observer,
        )?;
        group.clear();
        Ok(synced)
    }
}

/// The first message at or after `from` that our filter takes.
pub fn next_of_ours(
    link: &mut dyn JetStream,
    nats: &config::Nats,
    stream: &StreamInfo,
    from: Sequence,
) -> jetstream::Result<Option<Stored>> {
    let from = from.max(stream.state.first_seq).max(Sequence(1));
    let mut first: Option<Stored> = None;
    for subject in nats
        .subjects
        .iter()
        .map(String::as_str)
        .chain(nats.subjects.is_empty().then_some(">"))
    {
        let next = link.next_message(&nats.stream, from, subject)?;
        first = first
            .into_iter()
            .chain(next)
            .min_by_key(|message| message.identity);
    }
    Ok(first)
}
