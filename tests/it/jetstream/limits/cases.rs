//! The kinds of stream that remove messages by themselves.

use std::time::Duration;

use spool_rig::telemetry::SUBJECTS;
use spool_rig::{Message, Plant, json};

/// What a record takes in a stream, with its subject and header.
const MESSAGE_BYTES: u64 = 400;
const MACHINES: u64 = 4;

/// How much a stream holds, whichever limit it has.
#[derive(Clone, Copy)]
pub struct Size {
    pub messages: u64,
    pub age: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Limit {
    Messages,
    Bytes,
    Age,
    MessagesPerSubject,
}

#[derive(Debug, Clone, Copy)]
pub struct Case {
    retention: &'static str,
    limit: Limit,
    /// The daemon takes only the last of the four machines.
    pub is_filtered: bool,
}

impl Case {
    pub const WORK_QUEUE: Case = Case {
        retention: "workqueue",
        limit: Limit::Messages,
        is_filtered: false,
    };
    pub const INTEREST: Case = Case {
        retention: "interest",
        limit: Limit::Messages,
        is_filtered: false,
    };

    /// Limits retention with each limit, filtered and not.
    pub fn each_limit() -> impl Iterator<Item = Case> {
        let limits = [
            Limit::Messages,
            Limit::Bytes,
            Limit::Age,
            Limit::MessagesPerSubject,
        ];
        let both = |limit| {
            [false, true].map(|is_filtered| Case {
                retention: "limits",
                limit,
                is_filtered,
            })
        };
        limits.into_iter().flat_map(both)
    }

    pub fn filtered(self) -> Case {
        Case {
            is_filtered: true,
            ..self
        }
    }

    /// Leaves a new stream of this kind, and a daemon that has never run.
    pub fn set_up(self, plant: &mut Plant, size: Size) {
        println!("{self:?}");
        let (key, value) = match self.limit {
            Limit::Messages => ("max_msgs", size.messages),
            Limit::Bytes => ("max_bytes", size.messages * MESSAGE_BYTES),
            Limit::Age => ("max_age", size.age.as_nanos() as u64),
            Limit::MessagesPerSubject => ("max_msgs_per_subject", size.messages / MACHINES),
        };
        plant.start_over(&json!({"retention": self.retention, key: value}));
        let pattern = if self.is_filtered {
            "opex.v1.telemetry.cnc-4"
        } else {
            SUBJECTS
        };
        plant.daemon.set("nats.subjects", json!([pattern]));

        // A quiet machine's message stays at the head of such a stream, so the first sequence never
        // moves and every removal is from the middle. A drop rule keeps it out of the table's
        // count.
        if self.limit == Limit::MessagesPerSubject {
            plant
                .daemon
                .set("drop", json!([{"subject": "opex.v1.telemetry.quiet"}]));
            plant
                .nats
                .publish([Message::new("opex.v1.telemetry.quiet", "{}")]);
        }
    }

    /// Whether the daemon is to take the record with this number.
    pub fn takes(self, number: u64) -> bool {
        !self.is_filtered || number % MACHINES == MACHINES - 1
    }
}
