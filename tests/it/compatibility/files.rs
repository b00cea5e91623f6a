//! A spool directory of each release must be understood, and delivered whole.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use spool_rig::telemetry::TABLE;
use spool_rig::{Daemon, Fault, Message, Plant, Value, json, wait_for};

use super::{fixtures_dir, is_recording};
use crate::{plant, spool};

// What became of each numbered row. Recorded spools hold these, so they never change.
const DELIVERED: Range<u64> = 0..100;
const FILTERED: Range<u64> = 100..105;
const DISCARDED: Range<u64> = 105..107;
const DEAD: Range<u64> = 107..110;
const IN_DOUBT: Range<u64> = 110..130;
const WAITING: Range<u64> = 130..530;

/// The oldest release comes first.
pub static FIXTURES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let present = fixtures_dir().join(concat!("spool-", env!("CARGO_PKG_VERSION"), ".tar.gz"));
    // Recording a new name must not replace the archive of a version that was released.
    if is_recording() && !present.exists() {
        record(&present);
    }
    let files = fs::read_dir(fixtures_dir())
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let mut archives: Vec<_> = files
        .filter(|path| path.to_string_lossy().ends_with(".tar.gz"))
        .collect();
    archives.sort();
    assert!(!archives.is_empty(), "no spool has been recorded");
    archives
});

fn payload(row: u64) -> String {
    let is_refused = DISCARDED.contains(&row) || DEAD.contains(&row);
    let timestamp = if is_refused {
        "never"
    } else {
        "2026-03-04T05:06:07Z"
    };
    let state = if FILTERED.contains(&row) {
        "OFFLINE"
    } else {
        "RUNNING"
    };
    format!(r#"{{"timestamp":"{timestamp}","status":{{"state":"{state}"}},"row":{row}}}"#)
}

pub fn publish(plant: &Plant, rows: Range<u64>) {
    let message =
        |row| Message::new("opex.v1.telemetry.cnc-1", payload(row)).header("Row", &row.to_string());
    plant.nats.publish(rows.map(message));
}

fn count(rows: Range<u64>) -> u64 {
    rows.end - rows.start
}

fn record(archive: &Path) {
    let mut plant = plant();
    let proxy = plant.proxy();
    plant.daemon.set("spool.max_size", "16MiB");
    plant
        .daemon
        .set(
            "drop",
            json!([{"field": "status.state", "equals": "OFFLINE"}]),
        )
        .start();
    publish(&plant, DELIVERED.start..DISCARDED.end);
    plant.wait_until_drained();
    plant.daemon.run(&["dead", "drop", "--yes"]).expect_code(0);
    publish(&plant, DEAD);
    plant.wait_until_drained();
    plant.daemon.stop();

    publish(&plant, IN_DOUBT);
    proxy.set(Fault::LoseReplyThenRefuse);
    plant.daemon.start();
    proxy.wait_for_faults(1);
    publish(&plant, WAITING);
    plant.wait_until_acknowledged();
    wait_for("the state", json!("cut_off"), || {
        plant.daemon.inspect()["state"].take()
    });
    plant.daemon.stop();

    let mut tar = Command::new("tar");
    tar.args([
        "--sort=name",
        "--numeric-owner",
        "--owner=0",
        "--group=0",
        "--mtime=@0",
        "-czf",
    ])
    .arg(archive);
    assert!(
        tar.args(["default", "history"])
            .current_dir(plant.daemon.dir())
            .status()
            .unwrap()
            .success()
    );
}

pub fn unpack(archive: &Path, daemon: &Daemon) {
    println!("unpacking {}", archive.display());
    fs::create_dir_all(daemon.dir()).unwrap();
    let tar = Command::new("tar")
        .arg("-xzf")
        .arg(archive)
        .current_dir(daemon.dir())
        .status();
    assert!(tar.unwrap().success());
}

/// Its stream is empty, so rows can come only from the spool. Its table has the batch in doubt, as
/// the recorded one had, and takes any row.
pub fn plant_with(archive: &Path) -> Plant {
    let plant = plant();
    plant.clickhouse.query(&format!("DROP TABLE {TABLE}"));
    plant.clickhouse.query(&format!(
        "CREATE TABLE {TABLE} (raw String) ENGINE = MergeTree ORDER BY ()"
    ));
    let landed: Vec<_> = IN_DOUBT.map(payload).collect();
    plant.clickhouse.query(&format!(
        "INSERT INTO {TABLE} FORMAT LineAsString\n{}",
        landed.join("\n")
    ));
    unpack(archive, &plant.daemon);
    plant
}

#[track_caller]
fn assert_table_has(plant: &Plant, rows: Range<u64>) {
    let mut expected: Vec<_> = rows.map(payload).collect();
    expected.sort();
    let stored = plant
        .clickhouse
        .payloads(TABLE)
        .into_iter()
        .map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(stored.collect::<Vec<_>>(), expected);
}

#[test]
fn a_recorded_spool_is_read_as_it_was_left() {
    for archive in FIXTURES.iter() {
        let daemon = Daemon::new(spool());
        unpack(archive, &daemon);
        let dir = daemon.dir();
        let run = |args: &[&str]| {
            daemon
                .run_bare(&[args, &[dir.to_str().unwrap()]].concat())
                .expect_code(0)
        };

        let pipeline = run(&["inspect", "--deep", "--json"]).json()["pipelines"][0].take();
        for (field, rows) in [
            ("/received_rows", 0..WAITING.end),
            ("/delivered_rows", DELIVERED),
            ("/filtered_rows", FILTERED),
            ("/lost_rows", DISCARDED),
            ("/dead_rows", DEAD),
            ("/batch/rows", IN_DOUBT),
            ("/backlog_rows", IN_DOUBT.start..WAITING.end),
        ] {
            assert_eq!(
                pipeline.pointer(field),
                Some(&json!(count(rows))),
                "{field} in {pipeline:#}"
            );
        }

        let payloads =
            |lines: &[Value]| Vec::from_iter(lines.iter().map(|line| line["payload"].clone()));
        let expected = |rows: Range<u64>| Vec::from_iter(rows.map(|row| json!(payload(row))));
        assert_eq!(
            payloads(&run(&["dump"]).json_lines()),
            expected(IN_DOUBT.start..WAITING.end)
        );
        let dead = run(&["dump", "--dead"]).json_lines();
        assert_eq!(payloads(&dead), expected(DEAD));
        assert!(
            dead[0]["error"].as_str().unwrap().contains("DateTime"),
            "{}",
            dead[0]
        );

        // A reader gives sled little time, which a busy machine can use up.
        wait_for(
            "the history's count of delivered rows",
            count(DELIVERED),
            || {
                let batches =
                    run(&["inspect", "--json"]).json()["pipelines"][0]["history"]["batches"].take();
                batches
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|batch| batch["rows"].as_u64().unwrap())
                    .sum()
            },
        );
    }
}

#[test]
fn a_recorded_spool_is_drained_whole() {
    for archive in FIXTURES.iter() {
        let plant = plant_with(archive);
        plant.daemon.run(&["drain"]).expect_code(0);
        assert_table_has(&plant, IN_DOUBT.start..WAITING.end);
    }
}

#[test]
fn the_daemon_goes_on_from_a_recorded_spool() {
    for archive in FIXTURES.iter() {
        let mut plant = plant_with(archive);
        plant.daemon.start();
        publish(&plant, WAITING.end..WAITING.end + 10);
        plant.wait_until_drained();
        plant.daemon.run(&["dead", "retry"]).expect_code(0);
        assert_table_has(&plant, DEAD.start..WAITING.end + 10);
    }
}
