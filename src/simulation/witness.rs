//! What the daemon has told its operator over all its lives, and which message lay at which offset.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use spool_wal::{Offset, Reader, Sequence};

use super::message::Payload;
use super::stage::{DIR, Stage};
use crate::event::{Condition, Event, Failure, Loss, Observer};
use crate::flusher::{Book, Ledger};
use crate::intake::Missed;

pub struct Witness {
    stage: Arc<Stage>,
    heard: Mutex<Heard>,
}

#[derive(Default)]
pub struct Heard {
    pub conditions: [Condition; 2],
    pub losses: Vec<Loss>,
    /// The losses that intake has shown in the status, by their first sequence. Damage can take
    /// them from the files.
    pub once_shown: BTreeMap<Sequence, Loss>,
    pub possibly_doubled: Vec<(u64, RangeInclusive<Sequence>)>,
    /// The id of the message at each offset.
    pub at_offset: BTreeMap<Offset, usize>,
    /// Of each message there, by id.
    pub sequences: BTreeMap<usize, Sequence>,
    /// Every message that has been durable in the log.
    pub logged: BTreeSet<usize>,
    /// Those whose offsets were used again, because the log's end was lost before a checkpoint
    /// named it.
    pub displaced: BTreeSet<usize>,
    /// Those that a ledger has shown as unconfirmed at some time.
    pub once_unconfirmed: BTreeSet<usize>,
    /// How far `at_offset` is up to date.
    read_until: Offset,
}

impl Heard {
    /// A run of the log names its rows by their offsets, and any other by their sequences.
    pub fn unconfirmed(&self, ledger: &Ledger) -> impl Iterator<Item = usize> + use<> {
        let mut ids = Vec::new();
        for (book, run, _) in ledger.unconfirmed() {
            if book == Book::Log {
                ids.extend(
                    self.at_offset
                        .range(Offset(run.keys.start)..Offset(run.keys.end))
                        .map(|(_, id)| *id),
                );
            } else {
                let is_among = |at| {
                    run.stretch
                        .as_ref()
                        .is_none_or(|stretch| stretch.sequences().contains(at))
                };
                ids.extend(
                    self.sequences
                        .iter()
                        .filter(|(_, at)| is_among(*at))
                        .map(|(id, _)| *id),
                );
            }
        }
        ids.into_iter()
    }
}

impl Witness {
    pub fn new(stage: &Arc<Stage>) -> Arc<Self> {
        Arc::new(Self {
            stage: stage.clone(),
            heard: Mutex::default(),
        })
    }

    pub fn heard(&self) -> MutexGuard<'_, Heard> {
        self.heard.lock().unwrap()
    }

    /// Reads what has been appended. Events would not do: a daemon can die between a write and its
    /// event.
    pub fn follow_log(&self, end: Offset) {
        let mut heard = self.heard();
        let start = std::mem::replace(&mut heard.read_until, end);
        if start >= end {
            return;
        }
        let mut reader = Reader::new(self.stage.disk.flawless(), Path::new(DIR));
        reader.seek(start).unwrap();
        while let Some(frame) = reader.next_frame().unwrap() {
            for (offset, record) in
                (frame.offsets().start.0..).zip(frame.unpack().unwrap().records())
            {
                let id = Payload::read(record.payload).id;
                let before = heard.at_offset.insert(Offset(offset), id);
                heard
                    .displaced
                    .extend(before.filter(|before| *before != id));
                heard.logged.insert(id);
                heard.sequences.insert(id, record.identity.sequence);
            }
            if frame.offsets().end >= end {
                break;
            }
        }
    }

    pub fn see_missed(&self, missed: &Missed) {
        let losses = missed
            .losses
            .iter()
            .map(|loss| (loss.first.sequence, loss.clone()));
        self.heard().once_shown.extend(losses);
    }

    pub fn see_ledger(&self, ledger: &Ledger) {
        let mut heard = self.heard();
        let ids = Vec::from_iter(heard.unconfirmed(ledger));
        heard.once_unconfirmed.extend(ids);
    }
}

impl Observer for Witness {
    fn observe(&self, event: Event<'_>) {
        let stage = &self.stage;
        match event {
            _ if stage.is_daemon_dead() => {}
            Event::Condition(side, condition) => {
                let known = &mut self.heard().conditions[side as usize];
                if known != condition {
                    stage.tell(format_args!(
                        "{side:?}: {:?} {:?}",
                        condition.state, condition.reason
                    ));
                    known.clone_from(condition);
                }
            }
            Event::Loss(loss) => {
                let (first, last) = (loss.first.sequence, loss.last.sequence);
                stage.tell(format_args!(
                    "LOSS by {:?} of {} in {first}..={last}",
                    loss.cause, loss.rows
                ));
                self.heard().losses.push(loss.clone());
            }
            Event::PossiblyDoubled { rows, sequences } => {
                let (first, last) = (sequences.start(), sequences.end());
                stage.tell(format_args!("{rows} POSSIBLY DOUBLED in {first}..={last}"));
                self.heard().possibly_doubled.push((rows, sequences));
            }
            Event::Synced { group, .. } if stage.is_told() => {
                let rows = group
                    .records()
                    .map(|record| (record.identity.sequence.0, Payload::read(record.payload).id));
                stage.tell(format_args!(
                    "synced (sequence, id) {:?}",
                    Vec::from_iter(rows)
                ));
            }
            Event::Failed(Failure::Disk) => stage.upset(),
            Event::DeadLettered { rows, .. } => stage.tell(format_args!("{rows} dead letters")),
            Event::Remark(sentence) | Event::Damage(sentence) => {
                stage.tell(format_args!("{sentence}"))
            }
            _ => {}
        }
    }
}
