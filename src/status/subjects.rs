//! When each subject last spoke, so that a machine that has gone silent shows.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::time::{Duration, Instant};

use spool_wal::Group;

use super::model::SubjectStatus;

/// Each is a series in Prometheus, times the boxes of a fleet.
const MAX_SUBJECTS: usize = 128;
const MAX_SUBJECT_BYTES: usize = 200;
const SILENT_AFTER: Duration = Duration::from_secs(60);
/// A machine that was scrapped gives up its place.
const FORGET_AFTER: Duration = Duration::from_secs(7 * 86_400);

#[derive(Default)]
pub struct Subjects {
    by_hash: HashMap<u64, Seen, BuildHasherDefault<Unhashed>>,
    pub truncated: bool,
}

struct Seen {
    subject: String,
    timestamp_ns: i64,
    taken: Instant,
}

impl Subjects {
    /// Runs for every row, and allocates only for a new subject.
    pub fn note(&mut self, group: &Group, now: Instant) {
        for record in group.envelopes() {
            let hash = xxhash_rust::xxh64::xxh64(record.subject, 0);
            let timestamp_ns = record.identity.timestamp_ns;
            if let Some(seen) = self.by_hash.get_mut(&hash) {
                (seen.timestamp_ns, seen.taken) = (timestamp_ns, now);
            } else if self.by_hash.len() < MAX_SUBJECTS && record.subject.len() <= MAX_SUBJECT_BYTES
            {
                let subject = String::from_utf8_lossy(record.subject).into_owned();
                self.by_hash.insert(
                    hash,
                    Seen {
                        subject,
                        timestamp_ns,
                        taken: now,
                    },
                );
            } else {
                self.truncated = true;
            }
        }
    }

    /// Silence while intake was not `listening` says nothing of a machine.
    pub fn list(&mut self, listening: Duration, now: Instant) -> Vec<SubjectStatus> {
        self.by_hash
            .retain(|_, seen| now.duration_since(seen.taken) < FORGET_AFTER);
        let status = |seen: &Seen| {
            let quiet = now.duration_since(seen.taken);
            SubjectStatus {
                subject: seen.subject.clone(),
                last_seen_ms: seen.timestamp_ns / 1_000_000,
                quiet_seconds: quiet.as_secs(),
                silent: quiet.min(listening) >= SILENT_AFTER,
            }
        };
        let mut list: Vec<_> = self.by_hash.values().map(status).collect();
        list.sort_unstable_by(|a, b| a.subject.cmp(&b.subject));
        list
    }
}

/// The keys are hashes already, and too few for collisions to matter.
#[derive(Default)]
struct Unhashed(u64);

impl Hasher for Unhashed {
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, bytes: &[u8]) {
        self.0 = xxhash_rust::xxh64::xxh64(bytes, self.0);
    }

    fn write_u64(&mut self, hash: u64) {
        self.0 = hash;
    }
}

#[cfg(test)]
mod tests {
    use spool_wal::Record;

    use super::*;

    fn group(subjects: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Group {
        let mut group = Group::default();
        for subject in subjects {
            group.push(&Record {
                subject: subject.as_ref(),
                ..Record::default()
            });
        }
        group
    }

    #[test]
    fn a_machine_is_silent_after_a_minute_in_which_we_listened() {
        let (mut subjects, start) = (Subjects::default(), Instant::now());
        subjects.note(&group(["cnc-1", "cnc-2"]), start);
        subjects.note(&group(["cnc-2"]), start + SILENT_AFTER);
        let mut silent = |listening| -> Vec<_> {
            subjects
                .list(listening, start + SILENT_AFTER)
                .iter()
                .map(|subject| subject.silent)
                .collect()
        };
        assert_eq!(silent(SILENT_AFTER), [true, false]);
        assert_eq!(silent(Duration::ZERO), [false, false]);
    }

    #[test]
    fn subjects_are_bounded_and_forgotten_in_the_end() {
        let (mut subjects, start) = (Subjects::default(), Instant::now());
        subjects.note(
            &group((0..10_000).map(|order| format!("order.{order}"))),
            start,
        );
        assert_eq!(
            (
                subjects.list(Duration::ZERO, start).len(),
                subjects.truncated
            ),
            (MAX_SUBJECTS, true)
        );
        assert!(
            subjects
                .list(Duration::ZERO, start + FORGET_AFTER)
                .is_empty()
        );
    }
}
