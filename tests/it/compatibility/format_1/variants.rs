//! Between them, the archives hold every variant of every stored value.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use spool_rig::{Value, json};

use super::archive::{self, Unpacked};
use super::decoder::Stored;
use super::stories::ALL;

const LEVELS: &[&str] = &["AtLeastOnce", "Deduplicated", "ExactlyOnce"];
const BOTH: &[&str] = &["false", "true"];
/// A try has sent its rows, so it is never `Never`.
const TRIED: &[&str] = &["none", "WithIdentity", "WithoutIdentity"];

/// Each field, and what it must be in one archive or another.
const WANTED: &[(&str, &[&str])] = &[
    ("ledger.plan", &["none", "some"]),
    (
        "ledger.plan.purpose",
        &["Backlog", "Restore", "Retry", "Repair"],
    ),
    ("ledger.plan.extent.origin", &["Log", "DeadLetters"]),
    ("ledger.plan.extent.origin.Stream", &["some"]),
    ("ledger.plan.extent.drop_rules", &["empty", "some"]),
    ("ledger.plan.set_aside", &["empty", "some"]),
    ("ledger.plan.found", &["empty", "some"]),
    ("ledger.plan.statement.fields.name", &["raw", "payload"]),
    (
        "ledger.plan.statement.fields.input",
        &[
            "Payload",
            "Subject",
            "Sequence",
            "Timestamp",
            "Stream",
            "Headers",
        ],
    ),
    ("ledger.plan.statement.level", LEVELS),
    ("ledger.plan.statement.by_identity", BOTH),
    ("ledger.plan.statement.payload_column", &["none", "raw"]),
    ("ledger.plan.statement.feeds_views", BOTH),
    ("ledger.plan.statement.replicated", BOTH),
    (
        "ledger.plan.statement.tiebreaker",
        &["none", "Stream", "Payload"],
    ),
    ("ledger.is_paused_on_plan", BOTH),
    ("ledger.holes.tried", TRIED),
    ("ledger.holes.buried_rows", &["zero", "not zero"]),
    ("ledger.dropped.sent", &["Never"]),
    (
        "ledger.trail.sent",
        &["WithIdentity", "WithoutIdentity", "Never"],
    ),
    (
        "ledger.losses.cause",
        &[
            "Damage",
            "DropOldest",
            "DeadLettersFull",
            "DeadLettersDropped",
        ],
    ),
    ("ledger.unconfirmed", &["none", "some"]),
    ("ledger.table", &["none", "some"]),
    ("ledger.table.level", LEVELS),
    ("ledger.table.by_identity", BOTH),
    ("ledger.server_start", &["none", "some"]),
    ("ledger.is_blind", BOTH),
    (
        "discarded",
        &["empty", "one letter", "joined exactly", "joined over gaps"],
    ),
    ("burials.tried", TRIED),
    (
        "notes.missed.losses.cause",
        &["Expired", "PossiblyExpired", "CutTail"],
    ),
    ("notes.state", &["none", "some"]),
    ("notes.state.recent", &["empty", "some"]),
    ("notes.state.superseded", &["empty", "some"]),
    ("notes.state.spans", &["empty", "some"]),
    ("requests.retry_dead", &["some"]),
    ("requests.repair", &["some"]),
];

/// What no archive holds.
const EXCEPTIONS: &[(&str, &str)] = &[
    // The test servers have no Keeper. Without one a replicated table refuses even the empty INSERT
    // that comes before any plan, and the rig's proxy cannot answer that one request alone.
    ("ledger.plan.statement.replicated", "true"),
];

/// Numbers that the release never sets.
const ALWAYS_ZERO: &[&str] = &[
    // The stream does not say when it stored the messages that it has removed.
    "notes.missed.losses.first.timestamp_ns",
    "notes.missed.losses.last.timestamp_ns",
];

/// For each field, all that it is in any archive. The items of a list count as the list's field.
#[derive(Default)]
struct Seen(BTreeMap<String, BTreeSet<String>>);

impl Seen {
    fn in_all_archives() -> Seen {
        let mut seen = Seen::default();
        for story in ALL {
            let stored = Stored::read(&Unpacked::of(story).pipeline_dir());
            for (name, value) in json!(stored).as_object().unwrap() {
                seen.add_value(name, value);
            }
            for run in &stored.discarded {
                let kind = match (run.first == run.last, run.is_exact) {
                    (true, _) => "one letter",
                    (false, true) => "joined exactly",
                    (false, false) => "joined over gaps",
                };
                seen.add("discarded", kind);
            }
        }
        seen
    }

    fn add_value(&mut self, field: &str, value: &Value) {
        match value {
            Value::Null => self.add(field, "none"),
            Value::Bool(flag) => self.add(field, &flag.to_string()),
            Value::Number(_) if value == 0 => self.add(field, "zero"),
            Value::Number(_) => self.add(field, "not zero"),
            Value::String(text) if text.is_empty() => self.add(field, "empty"),
            Value::String(text) => {
                self.add(field, "some");
                self.add(field, text);
            }
            Value::Array(items) if items.is_empty() => self.add(field, "empty"),
            Value::Array(items) => items.iter().for_each(|item| self.add_value(field, item)),
            Value::Object(parts) => {
                self.add(field, "some");
                for (name, part) in parts {
                    self.add_value(&format!("{field}.{name}"), part);
                }
            }
        }
    }

    fn add(&mut self, field: &str, variant: &str) {
        self.0
            .entry(field.to_owned())
            .or_default()
            .insert(variant.to_owned());
    }

    fn has(&self, field: &str, variant: &str) -> bool {
        self.0
            .get(field)
            .is_some_and(|variants| variants.contains(variant))
    }
}

#[test]
fn every_checkpoint_and_note_decodes() {
    for story in ALL {
        let stored = Stored::read(&Unpacked::of(story).pipeline_dir());
        assert!(!stored.notes.is_empty(), "{} has no note", story.name);
    }
}

#[test]
fn the_archives_hold_every_variant() {
    let seen = Seen::in_all_archives();
    let mut absent = Vec::new();
    for &(field, variants) in WANTED {
        let unseen = variants.iter().filter(|variant| !seen.has(field, variant));
        absent.extend(unseen.map(|&variant| (field, variant)));
    }
    assert_eq!(absent, EXCEPTIONS);
}

/// A number that is 0 everywhere could be dropped or swapped, and no test would notice.
#[test]
fn every_number_is_set_in_some_archive() {
    let seen = Seen::in_all_archives();
    let is_never_set = |field: &&String| seen.has(field, "zero") && !seen.has(field, "not zero");
    assert_eq!(
        Vec::from_iter(seen.0.keys().filter(is_never_set)),
        ALWAYS_ZERO
    );
}

#[test]
fn every_archive_has_its_story() {
    let told = BTreeSet::from_iter(ALL.iter().map(|story| archive::path(story)));
    let kept = BTreeSet::from_iter(
        fs::read_dir(archive::dir())
            .unwrap()
            .map(|entry| entry.unwrap().path()),
    );
    assert_eq!(kept, told);
}
