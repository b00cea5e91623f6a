//! A JetStream server with one stream, that does what real ones were measured to do.

mod connection;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use spool_wal::{Identity, Sequence};

pub use connection::connector;

use super::message::{Message, Mix, Removal};
use super::setup::{Limit, Setup, Share, Stream};
use super::stage::Stage;
use crate::jetstream::{AckPolicy, ConsumerConfig, Retention, Stored, StreamInfo};

pub const CONSUMER: &str = "spool";
pub const OURS: &str = "plant.ours";
const OTHER: &str = "plant.other";
const FIRST_ERA: i64 = 1000;
const ERA_NS: i64 = 1_000_000_000_000_000;

pub struct Nats {
    stage: Arc<Stage>,
    stream: Stream,
    mix: Mix,
    /// A power cut that takes more than spool remembers, under a clock that repeats itself, is
    /// outside the promise.
    most_unsynced: usize,
    /// All that was ever published, by id.
    pub messages: Vec<Message>,
    /// One in so many calls finds a message published since the last. None does at 0.
    pub trickle: u64,
    pub is_paused: bool,
    pub published_at_first_pull: Option<usize>,
    highest_sequence: Sequence,
    /// The first message under a clock that was set back, until one of those is acknowledged.
    unseen_clock_from: Option<usize>,
    /// By sequence, from 1.
    slots: Vec<Slot>,
    consumers: BTreeMap<String, Consumer>,
    /// What a crash may go back to.
    synced: (usize, BTreeMap<String, Consumer>),
    /// It is not found, yet hands its state to its namesake.
    torn: Option<Consumer>,
    /// The wall clock is this plus the stage's time.
    clock_offset_ns: i64,
    era: i64,
    boots: u64,
    down_until: Duration,
}

struct Slot {
    id: usize,
    message: Stored,
    is_removed: bool,
    is_removal_synced: bool,
}

#[derive(Clone)]
struct Consumer {
    config: ConsumerConfig,
    next: u64,
    deliveries: u64,
    /// When each unacknowledged sequence was delivered.
    pending: BTreeMap<u64, Duration>,
}

impl Consumer {
    fn takes(&self, slot: &Slot) -> bool {
        let filter = &self.config.filter_subject;
        !slot.is_removed && (filter.is_empty() || *filter == slot.message.subject)
    }

    fn awaits(&self, slot: &Slot) -> bool {
        let sequence = slot.message.identity.sequence.0;
        self.takes(slot) && (sequence >= self.next || self.pending.contains_key(&sequence))
    }
}

impl Nats {
    pub fn new(stage: &Arc<Stage>, setup: &Setup) -> Self {
        Self {
            stage: stage.clone(),
            stream: setup.stream,
            mix: setup.mix,
            most_unsynced: setup.remembered_messages / 2,
            messages: Vec::new(),
            trickle: 0,
            is_paused: false,
            published_at_first_pull: None,
            highest_sequence: Sequence(0),
            unseen_clock_from: None,
            slots: Vec::new(),
            consumers: BTreeMap::new(),
            synced: Default::default(),
            torn: None,
            clock_offset_ns: FIRST_ERA * ERA_NS,
            era: FIRST_ERA,
            boots: 0,
            down_until: Duration::ZERO,
        }
    }

    pub fn is_up(&self) -> bool {
        self.down_until <= self.stage.now()
    }

    fn clock_ns(&self) -> i64 {
        self.clock_offset_ns + self.stage.now().as_nanos() as i64
    }

    pub fn publish(&mut self) {
        if !self.is_up() {
            return;
        }
        self.stage
            .pass(Duration::from_nanos(self.stage.roll(1..1_000_000)));
        let (id, sequence) = (self.messages.len(), Sequence(self.slots.len() as u64 + 1));
        let (message, payload) = self.mix.draw(&self.stage, id);
        self.messages.push(Message {
            sequence,
            is_successor: sequence <= self.highest_sequence,
            ..message
        });
        self.highest_sequence = self.highest_sequence.max(sequence);

        let identity = Identity {
            sequence,
            timestamp_ns: self.clock_ns(),
        };
        let subject = if message.is_ours { OURS } else { OTHER }.to_owned();
        let stored = Stored {
            identity,
            subject,
            payload,
            ..Stored::default()
        };
        let is_skipped = self.stream.share == Share::Mirrored && !message.is_ours;
        let mut slot = Slot {
            id,
            message: stored,
            is_removed: is_skipped,
            is_removal_synced: is_skipped,
        };
        slot.is_removed |= self.stream.retention == Retention::Interest
            && !self
                .consumers
                .values()
                .any(|consumer| consumer.takes(&slot));
        self.messages[id].was_unwanted = slot.is_removed;
        self.messages[id].has_seen_clock_set_back = self.unseen_clock_from.is_some();
        self.slots.push(slot);
        self.enforce_limit();
        if self.slots.len() - self.synced.0 >= self.most_unsynced {
            self.sync();
        }
    }

    fn enforce_limit(&mut self) {
        let (Some(limit), now_ns) = (self.stream.limit, self.clock_ns()) else {
            return;
        };
        // Age removes from the front only, whatever the clock has done.
        let is_young = |slot: &&Slot, most: Duration| {
            now_ns - slot.message.identity.timestamp_ns < most.as_nanos() as i64
        };
        let first_young = match limit {
            Limit::Age(most) => self
                .kept()
                .find(|slot| is_young(slot, most))
                .map(|slot| slot.id),
            _ => None,
        };
        let (mut newer, mut newer_ours) = (0, 0);
        for slot in self.slots.iter_mut().rev().filter(|slot| !slot.is_removed) {
            let is_ours = self.messages[slot.id].is_ours;
            let is_beyond = match limit {
                Limit::Messages(most) => newer >= most,
                Limit::PerSubject(most) => {
                    (if is_ours {
                        newer_ours
                    } else {
                        newer - newer_ours
                    }) >= most
                }
                Limit::Age(_) => first_young.is_none_or(|first| slot.id < first),
            };
            (newer, newer_ours) = (newer + 1, newer_ours + usize::from(is_ours));
            if is_beyond {
                (slot.is_removed, slot.is_removal_synced) = (true, true);
                self.messages[slot.id].removal = Some(Removal::Limit);
            }
        }
    }

    pub fn kept_ids(&self) -> impl Iterator<Item = usize> {
        self.kept().map(|slot| slot.id)
    }

    pub fn is_all_taken(&self) -> bool {
        self.consumers
            .get(CONSUMER)
            .is_some_and(|ours| !self.slots.iter().any(|slot| ours.awaits(slot)))
    }

    pub fn sync(&mut self) {
        self.synced = (self.slots.len(), self.consumers.clone());
        self.slots
            .iter_mut()
            .for_each(|slot| slot.is_removal_synced = slot.is_removed);
    }

    /// Messages stay, but confirmed acks may come undone.
    pub fn kill(&mut self) {
        if self.stage.one_in(2) {
            self.consumers = self.synced.1.clone();
            self.slots
                .iter_mut()
                .for_each(|slot| slot.is_removed = slot.is_removal_synced);
        }
        self.boots += 1;
        self.down_until = self.stage.now() + self.stage.millis(..3000);
    }

    /// The newest messages go and their sequences are used again, while the consumer may stay ahead
    /// of them.
    pub fn cut_power(&mut self, has_battery_clock: bool) {
        self.kill();
        self.go_back_to(
            self.stage
                .roll(self.synced.0 as u64..=self.slots.len() as u64) as usize,
        );
        if self.stage.one_in(4) {
            self.torn = self.consumers.remove(CONSUMER);
        }
        if !has_battery_clock {
            self.set_clock(self.era * ERA_NS - self.stage.now().as_nanos() as i64);
        }
        self.sync();
    }

    fn set_clock(&mut self, offset_ns: i64) {
        if offset_ns < std::mem::replace(&mut self.clock_offset_ns, offset_ns) {
            self.messages
                .iter_mut()
                .for_each(|message| message.has_seen_clock_set_back = true);
            self.unseen_clock_from = Some(self.messages.len());
        }
    }

    pub fn go_back_to(&mut self, length: usize) {
        self.stage.tell(format_args!(
            "nats: goes back from {} to {length}",
            self.slots.len()
        ));
        if length < self.slots.len() {
            self.lose_evidence();
        }
        self.slots
            .drain(length..)
            .for_each(|slot| self.messages[slot.id].is_rolled_back = true);
    }

    /// Goes back to a backup of any age, or to nothing, under a clock that may now be far behind.
    pub fn restore(&mut self) {
        let kept = if self.stage.one_in(2) {
            0
        } else {
            self.stage.roll(..=self.slots.len() as u64)
        };
        self.restore_to(kept as usize);
    }

    pub fn restore_to(&mut self, length: usize) {
        self.kill();
        self.go_back_to(length);
        self.consumers.clear();
        // Either way, to a time that the clock has not shown before.
        self.era = FIRST_ERA + self.stage.pick(&[-1, 1]) * self.boots as i64;
        self.set_clock(self.era * ERA_NS);
        self.sync();
    }

    pub fn purge(&mut self) {
        self.purge_until(self.stage.roll(..=self.slots.len() as u64) as usize);
    }

    pub fn purge_until(&mut self, end: usize) {
        self.stage.tell(format_args!("nats: purged up to {end}"));
        for slot in &mut self.slots[..end] {
            // It also takes the newer messages that showed that a limit had pushed an older one
            // out.
            let removal = &mut self.messages[slot.id].removal;
            if !std::mem::replace(&mut slot.is_removed, true) || removal.is_some() {
                *removal = Some(Removal::Purge);
            }
        }
        self.sync();
    }

    /// Someone else deletes our consumer, or moves it.
    pub fn meddle(&mut self) {
        let next = self.stage.roll(1..=self.slots.len() as u64 + 1);
        match self.consumers.get_mut(CONSUMER) {
            Some(ours) if self.stream.can_reset && self.stage.one_in(2) => ours.reset(next),
            _ => return self.delete_our_consumer(),
        }
        let kept = self.kept().count();
        self.drop_unwanted();
        if self.kept().count() < kept {
            self.lose_evidence();
        }
    }

    pub fn delete_our_consumer(&mut self) {
        self.consumers.remove(CONSUMER);
        self.drop_unwanted();
    }

    fn lose_evidence(&mut self) {
        for message in &mut self.messages {
            message.has_outlived_its_evidence |= message.removal.is_some();
        }
    }

    fn kept(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().filter(|slot| !slot.is_removed)
    }

    fn slot(&self, sequence: u64) -> Option<&Slot> {
        self.slots
            .get(sequence.checked_sub(1)? as usize)
            .filter(|slot| !slot.is_removed)
    }

    fn drop_unwanted(&mut self) {
        for slot in self
            .slots
            .iter_mut()
            .filter(|_| self.stream.retention == Retention::Interest)
        {
            if !slot.is_removed
                && !self
                    .consumers
                    .values()
                    .any(|consumer| consumer.awaits(slot))
            {
                slot.is_removed = true;
                self.messages[slot.id].was_unwanted = true;
            }
        }
    }

    fn info(&self) -> StreamInfo {
        let time = |slot: &Slot| {
            jiff::Timestamp::from_nanosecond(slot.message.identity.timestamp_ns.into()).unwrap()
        };
        let mut info = StreamInfo {
            now_ns: self.clock_ns(),
            ..StreamInfo::default()
        };
        let (config, state) = (&mut info.config, &mut info.state);
        config.retention = self.stream.retention;
        config.max_consumers = self.stream.has_one_consumer_slot.into();
        match self.stream.share {
            Share::All | Share::Filtered => config.subjects = vec!["plant.*".into()],
            Share::Narrowed => config.subjects = vec![OURS.into()],
            Share::Mirrored => {
                config.mirror =
                    serde_json::from_value(serde_json::json!({"filter_subject": OURS})).ok()
            }
        }
        match self.stream.limit {
            Some(Limit::Messages(most)) => config.max_msgs = most as i64,
            Some(Limit::PerSubject(most)) => config.max_msgs_per_subject = most as i64,
            Some(Limit::Age(most)) => config.max_age_ns = most.as_nanos() as i64,
            None => {}
        }
        state.consumer_count = self.consumers.len() as u64;
        if let Some(last) = self.slots.last() {
            (state.last_seq, state.last_ts) = (last.message.identity.sequence, time(last));
            state.first_seq = state.last_seq + 1;
        }
        if let Some(first) = self.kept().next() {
            (state.first_seq, state.first_ts) = (first.message.identity.sequence, time(first));
            state.messages = self.kept().count() as u64;
            state.num_deleted = (state.last_seq + 1 - state.first_seq) - state.messages;
        }
        info
    }

    /// The next sequence for our consumer, its delivery number, and whether it is a redelivery.
    fn deliver(&mut self) -> Option<(u64, u64, bool)> {
        let (ours, now) = (
            self.consumers
                .get_mut(CONSUMER)
                .filter(|_| !self.is_paused)?,
            self.stage.now(),
        );
        ours.pending.retain(|sequence, _| {
            self.slots
                .get(*sequence as usize - 1)
                .is_some_and(|slot| !slot.is_removed)
        });
        let ack_wait = Duration::from_nanos(ours.config.ack_wait_ns);
        let overdue = ours
            .pending
            .iter()
            .find(|(_, sent)| **sent + ack_wait < now)
            .map(|(sequence, _)| *sequence);
        let has_room = (ours.pending.len() as i64) < ours.config.max_ack_pending;
        let fresh = self
            .slots
            .iter()
            .skip(ours.next as usize - 1)
            .find(|slot| has_room && ours.takes(slot));
        let sequence = overdue.or(fresh.map(|slot| slot.message.identity.sequence.0))?;
        ours.pending.insert(sequence, now);
        ours.next = ours.next.max(sequence + 1);
        ours.deliveries += 1;
        Some((sequence, ours.deliveries, overdue.is_some()))
    }

    fn undelivered(&self, consumer: &Consumer) -> u64 {
        self.slots
            .iter()
            .skip(consumer.next as usize - 1)
            .filter(|slot| consumer.takes(slot))
            .count() as u64
    }

    /// An ack matches by sequence alone.
    fn acknowledge(&mut self, sequence: u64) {
        let Some(ours) = self.consumers.get_mut(CONSUMER) else {
            return;
        };
        let first = if ours.config.ack_policy == AckPolicy::All {
            0
        } else {
            sequence
        };
        for (sequence, _) in ours.pending.extract_if(first..=sequence, |_, _| true) {
            if let Some(slot) = self.slots.get_mut(sequence as usize - 1) {
                self.unseen_clock_from.take_if(|first| slot.id >= *first);
                let message = &mut self.messages[slot.id];
                message.is_acknowledged |= !slot.is_removed && !message.was_unwanted;
                slot.is_removed |= self.stream.retention == Retention::WorkQueue;
            }
        }
    }
}

impl Consumer {
    fn reset(&mut self, next: u64) {
        (self.next, self.deliveries) = (next.max(1), 0);
        self.pending.clear();
    }
}
