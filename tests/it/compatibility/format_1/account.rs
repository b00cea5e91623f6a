//! `inspect` says of each archive what the release said.
//!
//! A checkpoint that no longer decodes is taken for a lost one, and most rows would still arrive.
//! Here it shows.

use std::path::Path;

use spool_rig::{Daemon, Value};

use super::archive::Unpacked;
use super::stories::ALL;

/// The fields of a pipeline that follow from its files alone, and not from the date or the file
/// system.
const FIELDS: [&str; 25] = [
    "received_rows",
    "delivered_rows",
    "backlog_rows",
    "filtered_rows",
    "dead_rows",
    "lost_rows",
    "backlog_bytes",
    "oldest_waiting_at_ms",
    "damaged_rows",
    "unsettled_rows",
    "unconfirmed_rows",
    "possibly_doubled_rows",
    "expired_rows",
    "possibly_expired_rows",
    "discarded_rows",
    "losses",
    "segments",
    "backlog_disk_bytes",
    "backlog_limit_bytes",
    "stream",
    "table",
    "guarantee",
    "batch",
    "dead_causes",
    "deep",
];

/// What the binary under test says of a directory on which no daemon runs.
pub fn account_of(spool_dir: &Path) -> Value {
    let args = ["inspect", "--deep", "--json", spool_dir.to_str().unwrap()];
    let pipeline = Daemon::new(crate::spool()).run_bare(&args).json()["pipelines"][0].take();
    assert_eq!(pipeline["unreadable"], Value::Null);
    FIELDS
        .iter()
        .map(|&field| (field, pipeline[field].clone()))
        .collect()
}

/// A later build may add fields, at any depth.
fn assert_includes(now: &Value, recorded: &Value, place: &str) {
    match (now, recorded) {
        (Value::Object(_), Value::Object(fields)) => {
            for (name, field) in fields {
                assert_includes(&now[name], field, &format!("{place}.{name}"));
            }
        }
        (Value::Array(items), Value::Array(recorded_items))
            if items.len() == recorded_items.len() =>
        {
            for (item, recorded_item) in items.iter().zip(recorded_items) {
                assert_includes(item, recorded_item, &format!("{place}[]"));
            }
        }
        _ => assert_eq!(now, recorded, "{place}"),
    }
}

#[test]
fn inspect_gives_the_recorded_account_of_every_archive() {
    for story in ALL {
        let files = Unpacked::of(story);
        assert_includes(
            &account_of(&files.spool_dir()),
            &files.account(),
            story.name,
        );
    }
}
