//! What is counted since the daemon's start, since the files do not hold it: durations, failures
//! and sizes.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::event::{Event, Failure};

pub const BUCKETS_SECONDS: [f64; 10] = [0.001, 0.004, 0.016, 0.05, 0.1, 0.25, 1.0, 4.0, 15.0, 60.0];
/// In the order of [`Counters::errors`].
pub const ERROR_CLASSES: [(Failure, &str); 5] = [
    (Failure::Nats, "nats"),
    (Failure::Disk, "disk"),
    (Failure::Transient, "transient"),
    (Failure::Operator, "operator"),
    (Failure::Row, "row"),
];

/// Boxes of several releases report them to one table, so fields may be added and never changed.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    pub(super) syncs: Durations,
    pub(super) inserts: Durations,
    pub(super) errors: [u64; ERROR_CLASSES.len()],
    pub(super) sent_bytes: u64,
    pub(super) buried_rows: u64,
    pub(super) table_rows: u64,
    pub(super) empty_messages: u64,
    /// By column.
    pub(super) missing_fields: BTreeMap<String, u64>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Durations {
    /// How many took no longer than each of [`BUCKETS_SECONDS`].
    pub within: [u64; BUCKETS_SECONDS.len()],
    pub count: u64,
    pub seconds: f64,
}

impl Durations {
    fn add(&mut self, took: Duration) {
        let seconds = took.as_secs_f64();
        for (count, bound) in self.within.iter_mut().zip(BUCKETS_SECONDS) {
            *count += u64::from(seconds <= bound);
        }
        self.count += 1;
        self.seconds += seconds;
    }
}

impl Counters {
    pub(super) fn count(&mut self, event: &Event<'_>) {
        match event {
            Event::Synced { took, .. } => self.syncs.add(*took),
            Event::Inserted {
                wire_bytes, took, ..
            } => {
                self.inserts.add(*took);
                self.sent_bytes += wire_bytes;
            }
            Event::Failed(failure) => {
                for (count, (class, _)) in self.errors.iter_mut().zip(ERROR_CLASSES) {
                    *count += u64::from(class == *failure);
                }
            }
            Event::DeadLettered { rows, .. } => self.buried_rows += rows,
            Event::Empty { messages } => self.empty_messages += messages,
            Event::TableRows { rows, missing } => {
                self.table_rows += rows;
                for (column, rows) in *missing {
                    *self.missing_fields.entry((*column).to_owned()).or_default() += rows;
                }
            }
            _ => {}
        }
    }
}
