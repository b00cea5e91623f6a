//! One connection's unbroken run of deliveries, gathered into groups.

use std::ops::{ControlFlow, Range};
use std::time::{Duration, Instant};

use spool_wal::{Group, Sequence, Synced};

use super::Settings;
use super::accountant::Accountant;
use super::burst::{self, Burst};
use super::position::{Position, Replay};
use super::rewind::Rewound;
use crate::config::filter::subject_matches;
use crate::handoff::MAX_FRAME_ROWS;
use crate::jetstream::{
    AckPolicy, Amount, ConsumerConfig, Delivery, Error, JetStream, Pull, Result,
};

const PULL_MESSAGES: usize = 5000;
const PULL_EXPIRES: Duration = Duration::from_secs(2);
/// After a sync that took so long, as an SD card's does, the next group may be twice as large.
const SLOW_SYNC: Duration = Duration::from_millis(20);

pub struct Run {
    pub pull: Pull,
    /// As it was when the run began. Any change may have cost deliveries.
    pub consumer: ConsumerConfig,
    pub accountant: Accountant,
    unenforced_filter: Option<String>,
    pub replay: Replay,
    next_number: u64,
    last_sequence: Sequence,
    has_received: bool,
    broken: Option<Error>,

    pub group: Group,
    /// Whether the group looks as it would if someone had changed the consumer.
    pub is_suspect: bool,
    /// The sequences before the first delivery. A consumer that was moved counts from 1 too, so the
    /// stream must confirm that none of them is ours.
    pub skipped: Range<Sequence>,
    /// When the oldest unacknowledged delivery came.
    pub arrived: Option<Instant>,
    replies: String,
    unacknowledged: usize,
    usual_group: Amount,
    large_group: Amount,
    was_sync_slow: bool,

    pub burst: Burst,
    is_first_group: bool,
    has_taken_any: bool,
}

impl Run {
    pub fn new(rewound: Rewound, settings: &Settings, now: Instant) -> Self {
        let Rewound {
            consumer,
            delivered,
            replay,
            accountant,
            unenforced_filter,
            ..
        } = rewound;
        let limited = |ours: usize, theirs: usize| if theirs > 0 { ours.min(theirs) } else { ours };
        let window = limited(
            settings.remembered_messages,
            consumer.max_ack_pending.max(0) as usize,
        );
        Self {
            pull: Pull {
                stream: settings.nats.stream.clone(),
                consumer: settings.nats.consumer.clone(),
                messages: limited(PULL_MESSAGES.min(window.div_ceil(4)), consumer.max_batch),
                bytes: limited(settings.group_bytes * 2, consumer.max_bytes),
                expires: Duration::from_nanos(limited(
                    PULL_EXPIRES.as_nanos() as usize,
                    consumer.max_expires_ns as usize,
                ) as u64),
            },
            consumer,
            accountant,
            unenforced_filter,
            last_sequence: delivered.stream_seq,
            replay,
            next_number: delivered.consumer_seq + 1,
            has_received: false,
            broken: None,
            group: Group::default(),
            is_suspect: false,
            skipped: Range::default(),
            arrived: None,
            replies: String::new(),
            unacknowledged: 0,
            usual_group: Amount {
                messages: PULL_MESSAGES.min(window.div_ceil(4)),
                bytes: settings.group_bytes,
            },
            // The server's window must hold the group that is being synced, the next one, and a
            // pull.
            large_group: Amount {
                messages: MAX_FRAME_ROWS.min(window.div_ceil(3)),
                bytes: 2 * settings.group_bytes,
            },
            was_sync_slow: false,
            burst: Burst::new(now),
            is_first_group: true,
            has_taken_any: false,
        }
    }

    /// Takes what comes within `wait`. After an error, the group still holds the unbroken prefix.
    pub fn receive(
        &mut self,
        link: &mut dyn JetStream,
        position: &Position,
        wait: Duration,
        now: impl Fn() -> Instant,
    ) -> Result<()> {
        let (pull, before) = (self.pull.clone(), self.unacknowledged);
        let received = link.receive(&pull, wait, &mut |delivery| {
            self.broken = self.accept(&delivery, position).err();
            if self.broken.is_some() || self.is_full() {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        if self.unacknowledged > before {
            let now = now();
            self.arrived.get_or_insert(now);
            self.burst.note_arrival(now);
        }
        self.broken.take().map_or(received, Err)
    }

    fn accept(&mut self, delivery: &Delivery<'_>, position: &Position) -> Result<()> {
        let record = &delivery.record;
        let sequence = record.identity.sequence;
        let is_repeat = sequence <= self.last_sequence;
        let has_gone_back = is_repeat && !delivery.is_redelivery;
        if delivery.number != self.next_number || has_gone_back {
            return Err(Error::passing(
                "a delivery went missing, or someone else moved the consumer",
            ));
        }
        if self
            .unenforced_filter
            .as_ref()
            .is_some_and(|ours| !subject_matches(ours, record.subject))
        {
            return Err(Error::passing(
                "the stream has messages of other subjects, so the consumer needs a filter",
            ));
        }
        if !is_repeat && !self.has_received {
            self.has_received = true;
            self.skipped = self.last_sequence + 1..sequence;
        }
        self.next_number += 1;
        self.unacknowledged += 1;
        self.burst.add(delivery);

        // With AckAll, the newest message speaks for the rest.
        let acknowledges_each = self.consumer.ack_policy == AckPolicy::Explicit;
        if acknowledges_each || !is_repeat {
            if !acknowledges_each {
                self.replies.clear();
            }
            self.replies.push_str(delivery.reply);
            self.replies.push(' ');
        }
        if is_repeat {
            return Ok(());
        }

        let follows_gap = sequence > self.last_sequence + 1;
        let has_only_headers = record.payload.is_empty() && !record.headers.is_empty();
        self.is_suspect |= follows_gap || has_only_headers;
        self.last_sequence = sequence;
        if position.holds(record.identity, &mut self.replay) {
            self.accountant.pass(sequence);
        } else {
            self.accountant.take(record.identity, delivery.waiting);
            self.group.push(record);
        }
        Ok(())
    }

    pub fn is_full(&self) -> bool {
        let most = self.full_group();
        self.unacknowledged >= most.messages || self.group.raw_bytes() >= most.bytes
    }

    /// Whether the next group is worth receiving while this one is synced. On a quick disk the
    /// socket holds all that comes meanwhile, and a second thread would only cost memory.
    pub fn should_receive_ahead(&self) -> bool {
        self.was_sync_slow && self.is_full() && self.burst.goes_on()
    }

    pub fn full_group(&self) -> Amount {
        if self.was_sync_slow {
            self.large_group
        } else {
            self.usual_group
        }
    }

    pub fn note_sync(&mut self, took: Duration) {
        self.was_sync_slow = took >= SLOW_SYNC;
    }

    pub fn has_taken_any(&self) -> bool {
        self.has_taken_any
    }

    /// When the group must be synced, full or not. A connection's first has waited long enough
    /// already.
    pub fn due(&self, sync_interval: Duration) -> Option<Instant> {
        let wait = if self.is_first_group {
            sync_interval.min(burst::PAUSE)
        } else {
            sync_interval
        };
        self.arrived
            .map(|arrived| arrived + wait)
            .into_iter()
            .chain(self.burst.ends())
            .min()
    }

    /// The sequence after the last delivery.
    pub fn next_sequence(&self) -> Sequence {
        self.last_sequence + 1
    }

    /// The number of the last delivery that has come.
    pub fn last_number(&self) -> u64 {
        self.next_number - 1
    }

    /// Acknowledges the group, held messages too, and begins the next.
    pub fn acknowledge(&mut self, link: &mut dyn JetStream, proof: &Synced) -> Result<()> {
        let sent = match std::mem::take(&mut self.unacknowledged) {
            0 => Ok(()),
            _ => link.acknowledge(proof, &mut self.replies.split_terminator(' ')),
        };
        // The last AckAll is kept: it is also the answer to a redelivery.
        if self.consumer.ack_policy == AckPolicy::Explicit {
            self.replies.clear();
        }
        self.has_taken_any |= !self.group.is_empty();
        if self.burst.goes_on() {
            self.group.clear();
        } else {
            // Its buffers may have grown large, and nothing waits to fill them again.
            self.group = Group::default();
        }
        (self.arrived, self.is_first_group) = (None, false);
        sent
    }
}
