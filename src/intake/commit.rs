//! Making a group durable together with the count of what was missed before its end.

use spool_wal::{Group, Sequence, Synced};

use super::accountant::Accountant;
use super::expiry;
use super::journal::Journal;
use super::position::Replay;
use crate::config;
use crate::event::{Event, Observer};
use crate::jetstream::{self, JetStream, StreamInfo};

/// Has the gaps so far judged. `known` is the stream as it was last seen.
pub fn judge_gaps(
    link: &mut dyn JetStream,
    accountant: &mut Accountant,
    nats: &config::Nats,
    known: &StreamInfo,
) -> jetstream::Result<()> {
    if !accountant.needs_stream() {
        accountant.count_gaps(known, &[]);
        return Ok(());
    }
    let stream = link.existing_stream(&nats.stream)?;
    let kept = expiry::kept_in(link, nats, &stream, &accountant.doubtful_gaps(&stream))?;
    accountant.count_gaps(&stream, &kept);
    Ok(())
}

/// Call [`judge_gaps`] first. A loss is told once it is durable, so that it is told once.
pub fn commit(
    journal: &mut Journal,
    accountant: &mut Accountant,
    (group, replay): (&Group, &Replay),
    observer: &dyn Observer,
) -> spool_wal::Result<Synced> {
    let newest = journal.state().position.newest();
    let first = group
        .envelopes()
        .next()
        .map(|record| record.identity.sequence);
    if let Some(fork) = first.filter(|first| *first <= newest.sequence) {
        let position = &journal.state().position;
        journal.may_repeat |= group
            .envelopes()
            .any(|record| position.may_have_forgotten(record.identity));
        journal.state_mut().position.shorten_span(replay, fork);
        if fork <= journal.missed().accounted {
            // In a frame of its own. If the group's is torn later, its loss is counted from the
            // watermark.
            journal.missed_mut().accounted = Sequence(fork - Sequence(1));
            journal.commit(&Group::default())?;
        }
    }
    let synced = journal.commit_counted(group, accountant.missed(), accountant.needs_saving())?;
    accountant
        .saved()
        .iter()
        .for_each(|loss| observer.observe(Event::Loss(loss)));
    Ok(synced)
}
