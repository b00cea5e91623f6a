//! A JetStream server with one stream, that does what real ones were measured to do.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use spool_wal::{Identity, Sequence, Synced};

use super::stage::{Passage, Stage};
use crate::config::filter::subject_matches;
use crate::jetstream::{
    AckPolicy, Connector, ConsumerConfig, ConsumerInfo, Delivery, Error, JetStream, Pull, Result, Retention,
    ServerInfo, Stored, StreamInfo,
};

pub const CONSUMER: &str = "spool";
const FIRST_ERA: i64 = 1000;
const ERA_NS: i64 = 1_000_000_000_000_000;

pub struct Nats {
    stage: Arc<Stage>,
    retention: Retention,
    can_reset: bool,
    /// What the stream says that it takes. It may hold others, as if it had once taken those too.
    subjects: &'static str,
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
    pub down_until: Duration,
    /// The messages that an ack has spoken for, by id, whether or not they were delivered.
    pub acknowledged: BTreeSet<usize>,
    /// Those that the stream's limits have removed.
    pub expired: BTreeSet<usize>,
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
        !slot.is_removed && (filter.is_empty() || subject_matches(filter, slot.message.subject.as_bytes()))
    }

    fn awaits(&self, slot: &Slot) -> bool {
        let sequence = slot.message.identity.sequence.0;
        self.takes(slot) && (sequence >= self.next || self.pending.contains_key(&sequence))
    }
}

impl Nats {
    pub fn new(stage: &Arc<Stage>, retention: Retention, subjects: &'static str) -> Self {
        Self {
            stage: stage.clone(),
            retention,
            can_reset: stage.one_in(2),
            subjects,
            slots: Vec::new(),
            consumers: BTreeMap::new(),
            synced: Default::default(),
            torn: None,
            clock_offset_ns: FIRST_ERA * ERA_NS,
            era: FIRST_ERA,
            boots: 0,
            down_until: Duration::ZERO,
            acknowledged: BTreeSet::new(),
            expired: BTreeSet::new(),
        }
    }

    pub fn is_up(&self) -> bool {
        self.down_until <= self.stage.now()
    }

    pub fn publish(&mut self, id: usize, subject: &str, payload: Vec<u8>) {
        self.stage.pass(Duration::from_nanos(self.stage.roll(1..1_000_000)));
        let identity = Identity {
            sequence: Sequence(self.slots.len() as u64 + 1),
            timestamp_ns: self.clock_offset_ns + self.stage.now().as_nanos() as i64,
        };
        let message = Stored { identity, subject: subject.to_owned(), payload, ..Stored::default() };
        let mut slot = Slot { id, message, is_removed: false, is_removal_synced: false };
        slot.is_removed = self.retention == Retention::Interest
            && !self.consumers.values().any(|consumer| consumer.takes(&slot));
        self.slots.push(slot);
    }

    pub fn kept_ids(&self) -> impl Iterator<Item = usize> {
        self.kept().map(|slot| slot.id)
    }

    pub fn is_all_taken(&self) -> bool {
        self.consumers.get(CONSUMER).is_some_and(|ours| !self.slots.iter().any(|slot| ours.awaits(slot)))
    }

    pub fn unsynced_messages(&self) -> usize {
        self.slots.len() - self.synced.0
    }

    pub fn sync(&mut self) {
        self.synced = (self.slots.len(), self.consumers.clone());
        self.slots.iter_mut().for_each(|slot| slot.is_removal_synced = slot.is_removed);
    }

    /// Messages stay, but confirmed acks may come undone.
    pub fn kill(&mut self) {
        if self.stage.one_in(2) {
            self.consumers = self.synced.1.clone();
            self.slots.iter_mut().for_each(|slot| slot.is_removed = slot.is_removal_synced);
        }
        self.boots += 1;
        self.down_until = self.stage.now() + self.stage.millis(..3000);
    }

    /// The newest messages go and their sequences are used again, while the consumer may stay ahead of them.
    pub fn cut_power(&mut self, has_battery_clock: bool) {
        self.kill();
        self.slots.truncate(self.stage.roll(self.synced.0 as u64..=self.slots.len() as u64) as usize);
        if self.stage.one_in(4) {
            self.torn = self.consumers.remove(CONSUMER);
        }
        if !has_battery_clock {
            self.clock_offset_ns = self.era * ERA_NS - self.stage.now().as_nanos() as i64;
        }
        self.sync();
    }

    /// Goes back to a backup of any age, or to nothing, under a clock that may now be far behind.
    pub fn restore(&mut self) {
        self.kill();
        let kept = if self.stage.one_in(2) { 0 } else { self.stage.roll(..=self.slots.len() as u64) };
        self.slots.truncate(kept as usize);
        self.consumers.clear();
        // Either way, to a time that the clock has not shown before.
        self.era = FIRST_ERA + self.stage.pick(&[-1, 1]) * self.boots as i64;
        self.clock_offset_ns = self.era * ERA_NS;
        self.sync();
    }

    pub fn expire(&mut self) {
        let end = self.stage.roll(..=self.slots.len() as u64) as usize;
        for slot in self.slots[..end].iter_mut().filter(|slot| !slot.is_removed) {
            slot.is_removed = true;
            self.expired.insert(slot.id);
        }
        self.sync();
    }

    /// Someone else deletes our consumer, or moves it.
    pub fn meddle(&mut self) {
        let next = self.stage.roll(1..=self.slots.len() as u64 + 1);
        match self.consumers.get_mut(CONSUMER) {
            Some(ours) if self.can_reset && self.stage.one_in(2) => ours.reset(next),
            _ => drop(self.consumers.remove(CONSUMER)),
        }
        self.drop_unwanted();
    }

    fn kept(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().filter(|slot| !slot.is_removed)
    }

    fn slot(&self, sequence: u64) -> Option<&Slot> {
        self.slots.get(sequence.checked_sub(1)? as usize).filter(|slot| !slot.is_removed)
    }

    fn drop_unwanted(&mut self) {
        for slot in self.slots.iter_mut().filter(|_| self.retention == Retention::Interest) {
            slot.is_removed |= !self.consumers.values().any(|consumer| consumer.awaits(slot));
        }
    }

    fn info(&self) -> StreamInfo {
        let time = |slot: &Slot| {
            jiff::Timestamp::from_nanosecond(slot.message.identity.timestamp_ns.into()).unwrap()
        };
        let mut info = StreamInfo::default();
        (info.config.retention, info.config.subjects) = (self.retention, vec![self.subjects.into()]);
        let state = &mut info.state;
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
        let (ours, now) = (self.consumers.get_mut(CONSUMER)?, self.stage.now());
        ours.pending.retain(|sequence, _| {
            self.slots.get(*sequence as usize - 1).is_some_and(|slot| !slot.is_removed)
        });
        let ack_wait = Duration::from_nanos(ours.config.ack_wait_ns);
        let overdue =
            ours.pending.iter().find(|(_, sent)| **sent + ack_wait < now).map(|(sequence, _)| *sequence);
        let has_room = (ours.pending.len() as i64) < ours.config.max_ack_pending;
        let fresh = self.slots.iter().skip(ours.next as usize - 1).find(|slot| has_room && ours.takes(slot));
        let sequence = overdue.or(fresh.map(|slot| slot.message.identity.sequence.0))?;
        ours.pending.insert(sequence, now);
        ours.next = ours.next.max(sequence + 1);
        ours.deliveries += 1;
        Some((sequence, ours.deliveries, overdue.is_some()))
    }

    /// An ack matches by sequence alone.
    fn acknowledge(&mut self, sequence: u64) {
        let Some(ours) = self.consumers.get_mut(CONSUMER) else { return };
        let first = if ours.config.ack_policy == AckPolicy::All { 0 } else { sequence };
        for (sequence, _) in ours.pending.extract_if(first..=sequence, |_, _| true) {
            if let Some(slot) = self.slots.get_mut(sequence as usize - 1) {
                self.acknowledged.insert(slot.id);
                slot.is_removed |= self.retention == Retention::WorkQueue;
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

struct Connection {
    nats: Arc<Mutex<Nats>>,
    boots: u64,
    is_broken: bool,
}

pub fn connector(nats: &Arc<Mutex<Nats>>) -> Connector {
    let nats = nats.clone();
    Box::new(move || {
        let boots = nats.lock().unwrap().boots;
        let mut connection = Connection { nats: nats.clone(), boots, is_broken: false };
        connection.call(|_| ())?;
        Ok(Box::new(connection))
    })
}

impl Connection {
    fn call<T>(&mut self, act: impl FnOnce(&mut Nats) -> T) -> Result<T> {
        let mut nats = self.nats.lock().unwrap();
        let passage = nats.stage.passage();
        self.is_broken |= !nats.is_up() || nats.boots != self.boots || passage == Passage::RequestLost;
        let answer = (!self.is_broken).then(|| act(&mut nats));
        self.is_broken |= passage == Passage::ReplyLost;
        answer.filter(|_| !self.is_broken).ok_or_else(|| Error::passing("the connection is lost"))
    }
}

impl JetStream for Connection {
    fn server(&self) -> ServerInfo {
        let can_reset = self.nats.lock().unwrap().can_reset;
        ServerInfo { can_reset, is_slow_to_filter: !can_reset, max_payload_bytes: 512 }
    }

    fn stream(&mut self, _: &str) -> Result<Option<StreamInfo>> {
        self.call(|nats| Some(nats.info()))
    }

    fn messages(&mut self, _: &str, sequences: &[Sequence]) -> Result<Vec<Option<Stored>>> {
        self.call(|nats| {
            sequences.iter().map(|at| nats.slot(at.0).map(|slot| slot.message.clone())).collect()
        })
    }

    fn next_messages(&mut self, _: &str, from: &[Sequence], subject: &str) -> Result<Vec<Option<Stored>>> {
        let next = |nats: &Nats, from: Sequence| {
            let is_next = |message: &&Stored| {
                message.identity.sequence >= from && subject_matches(subject, message.subject.as_bytes())
            };
            nats.kept().map(|slot| &slot.message).find(is_next).cloned()
        };
        self.call(|nats| from.iter().map(|&from| next(nats, from)).collect())
    }

    fn delete_message(&mut self, _: &Synced, _: &str, _: Sequence) -> Result<()> {
        unreachable!("every simulated message can be delivered")
    }

    fn consumer(&mut self, _: &str, name: &str) -> Result<Option<ConsumerInfo>> {
        self.call(|nats| {
            let consumer = nats.consumers.get(name)?;
            let mut info = ConsumerInfo { config: consumer.config.clone(), ..ConsumerInfo::default() };
            info.delivered.stream_seq = Sequence(consumer.next - 1);
            info.ack_floor.stream_seq =
                Sequence(consumer.pending.keys().next().unwrap_or(&consumer.next) - 1);
            info.num_ack_pending = consumer.pending.len() as u64;
            let undelivered = nats.slots.iter().skip(consumer.next as usize - 1);
            info.num_pending = undelivered.filter(|slot| consumer.takes(slot)).count() as u64;
            Some(info)
        })
    }

    fn create_consumer(&mut self, _: &str, config: &ConsumerConfig) -> Result<ConsumerConfig> {
        self.call(|nats| {
            let is_plain = config.opt_start_seq == Sequence(0) && config.ack_policy == AckPolicy::Explicit;
            assert!(is_plain || nats.retention != Retention::WorkQueue, "a work queue refuses {config:?}");
            let next = config.opt_start_seq.0.max(1);
            nats.stage.tell(format_args!("nats: consumer {} from {next}", config.durable_name));
            let new = Consumer { config: config.clone(), next, deliveries: 0, pending: BTreeMap::new() };
            let torn = nats.torn.take_if(|_| config.durable_name == CONSUMER);
            let consumer = Consumer { config: config.clone(), ..torn.unwrap_or(new) };
            nats.consumers.entry(config.durable_name.clone()).or_insert(consumer).config.clone()
        })
    }

    fn delete_consumer(&mut self, _: &str, name: &str) -> Result<bool> {
        self.call(|nats| {
            let was_there = nats.consumers.remove(name).is_some();
            nats.drop_unwanted();
            was_there
        })
    }

    fn reset_consumer(&mut self, _: &str, name: &str, start: Sequence) -> Result<bool> {
        self.call(|nats| {
            nats.stage.tell(format_args!("nats: reset to {start}"));
            let was_there = nats.consumers.get_mut(name).map(|consumer| consumer.reset(start.0)).is_some();
            nats.drop_unwanted();
            was_there
        })
    }

    fn receive(
        &mut self,
        pull: &Pull,
        _: Duration,
        take: &mut dyn FnMut(Delivery<'_>) -> ControlFlow<()>,
    ) -> Result<()> {
        let has_consumer = self.call(|nats| {
            for _ in 0..nats.stage.roll(1..=pull.messages as u64) {
                let Some((sequence, number, is_redelivery)) = nats.deliver() else { break };
                if nats.stage.is_unlucky() && nats.stage.one_in(8) {
                    nats.stage.tell(format_args!("nats: the delivery of {sequence} goes missing"));
                    continue;
                }
                let (record, reply) =
                    (nats.slots[sequence as usize - 1].message.record(), sequence.to_string());
                let has_more = sequence < nats.slots.len() as u64;
                if take(Delivery { record, number, is_redelivery, has_more, reply: &reply }).is_break() {
                    break;
                }
            }
            nats.consumers.contains_key(CONSUMER)
        })?;
        if has_consumer { Ok(()) } else { Err(Error::passing("409 Consumer Deleted")) }
    }

    fn acknowledge(&mut self, _: &Synced, replies: &mut dyn Iterator<Item = &str>) -> Result<()> {
        // Acks are only queued, so their loss shows at the next call.
        let _ = self.call(|nats| {
            replies.for_each(|reply| nats.acknowledge(reply.parse().unwrap()));
            nats.drop_unwanted();
        });
        Ok(())
    }
}
