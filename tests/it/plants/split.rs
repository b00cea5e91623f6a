//! Messages that make many rows: each reading once, though a message can land in part.

use spool_rig::telemetry::IDENTITY_COLUMNS;
use spool_rig::{Fault, Message, Plant, Value, json, wait_for};

use crate::plant;

const READINGS: u64 = 50;

/// A message's readings lie in five partitions.
fn plant_with(more: &str) -> Plant {
    let mut plant = plant();
    plant.clickhouse.query(&format!(
        "CREATE TABLE opex.readings (message UInt64, reading UInt64, level Int64, {}{more}) ENGINE = MergeTree
         PARTITION BY reading % 5 ORDER BY (message, reading) SETTINGS non_replicated_deduplication_window = 1000",
        IDENTITY_COLUMNS.join(", ")
    ));
    let columns = json!({"message": "n", "reading": "readings.*.id", "level": "readings.*.level"});
    plant
        .daemon
        .set("clickhouse.sink_table", "readings")
        .set("clickhouse.columns", columns);
    plant
        .daemon
        .set("decode.split", "readings.*")
        .set("clickhouse.sink_batch.sink_batch_rows", 100_000);
    plant
}

fn exactly_once() -> Plant {
    plant_with(", nats_item UInt32")
}

fn message(number: u64, last_level: Value) -> Message {
    let mut readings =
        Vec::from_iter((0..READINGS).map(|id| json!({"id": id, "level": number % 7 + id + 1})));
    readings[READINGS as usize - 1]["level"] = last_level;
    Message::new(
        "opex.v1.telemetry.press-7",
        json!({"n": number, "readings": readings}).to_string(),
    )
}

fn publish(plant: &Plant, numbers: std::ops::Range<u64>) {
    plant
        .nats
        .publish(numbers.map(|number| message(number, json!(1))));
}

#[track_caller]
fn wait_for_each_once(plant: &Plant, readings: u64) {
    let counts = || {
        plant
            .clickhouse
            .query("SELECT count(), uniqExact(message, reading) FROM opex.readings")
    };
    wait_for("the readings", format!("{readings}\t{readings}"), counts);
    plant.wait_until_drained();
    assert_eq!(counts(), format!("{readings}\t{readings}"));
}

/// It also forgets the partition's tokens.
fn lose_a_fifth(plant: &Plant) {
    plant
        .clickhouse
        .query("ALTER TABLE opex.readings DROP PARTITION 3");
}

#[test]
fn a_message_that_has_landed_in_part_is_topped_up_after_a_crash_by_verify_and_by_drain() {
    let mut plant = exactly_once();
    plant
        .daemon
        .set("drop", json!([{"field": "readings.*.id", "equals": 0}]));
    let proxy = plant.proxy();
    plant.daemon.start();
    publish(&plant, 0..10);
    wait_for_each_once(&plant, 10 * 49);
    assert_eq!(plant.daemon.metric("spool_table_rows_total"), 490.0);
    assert_eq!(plant.daemon.inspect()["delivered_rows"], 10);
    assert_eq!(
        plant
            .clickhouse
            .number("SELECT countIf(nats_item = reading) FROM opex.readings"),
        490
    );

    lose_a_fifth(&plant);
    assert_eq!(
        plant
            .daemon
            .run(&["verify", "--json"])
            .expect_code(1)
            .json()["pipelines"][0]["missing_rows"],
        10
    );
    plant.daemon.run(&["verify", "--repair"]).expect_code(0);
    wait_for_each_once(&plant, 10 * 49);

    for (round, is_drained) in [(1, false), (2, true)] {
        proxy.set(Fault::LoseReplyThenRefuse);
        publish(&plant, round * 10..round * 10 + 10);
        plant.wait_until_acknowledged();
        plant
            .clickhouse
            .wait_for_rows("opex.readings", (round * 10 + 1) * 49);
        plant.daemon.kill();
        // The table keeps the token, so only a new one brings these back.
        let first = round * 10;
        plant.clickhouse.query(&format!(
            "DELETE FROM opex.readings WHERE message >= {first} AND reading % 5 = 3"
        ));
        proxy.set(Fault::Pass);
        if is_drained {
            plant.daemon.run(&["drain"]).expect_code(0);
        }
        plant.daemon.start();
        wait_for_each_once(&plant, (round + 1) * 10 * 49);
    }
    plant.daemon.run(&["verify"]).expect_code(0);
}

#[test]
fn one_bad_reading_makes_its_message_a_dead_letter_and_a_retry_stores_the_rest_once() {
    // The index throws for the last partition, after the others have been committed.
    let mut plant =
        plant_with(", nats_item UInt32, INDEX fussy intDiv(1, level) TYPE minmax GRANULARITY 1");
    plant.nats.publish([
        message(0, json!(1)),
        message(1, json!(0)),
        message(2, json!(1.5)),
        message(3, json!(1)),
    ]);
    plant.daemon.start();
    plant.wait_until_drained();
    assert_eq!(plant.daemon.inspect()["dead_rows"], 2);
    let rows_of = |number| {
        plant.clickhouse.number(&format!(
            "SELECT countIf(message = {number}) FROM opex.readings"
        ))
    };
    assert_eq!([0, 2, 3].map(rows_of), [50, 0, 50]);
    assert!(
        (1..50).contains(&rows_of(1)),
        "the test needs a message that has landed in part"
    );

    plant
        .clickhouse
        .query("ALTER TABLE opex.readings DROP INDEX fussy");
    plant
        .clickhouse
        .query("ALTER TABLE opex.readings MODIFY COLUMN level Float64");
    plant.daemon.restart();
    plant.daemon.run(&["dead", "retry"]).expect_code(0);
    wait_for_each_once(&plant, 4 * 50);
}

#[test]
fn rows_of_another_split_are_never_taken_for_a_part_of_this_one() {
    let mut plant = exactly_once();
    plant.daemon.start();
    publish(&plant, 0..4);
    wait_for_each_once(&plant, 200);
    lose_a_fifth(&plant);

    let columns = json!({"message": "n", "reading": {"value": 99}, "level": "readings.*.*"});
    plant
        .daemon
        .set("decode.split", "readings.*.*")
        .set("clickhouse.columns", columns)
        .restart();
    plant.daemon.run(&["verify", "--repair"]).expect_code(1);
    assert_eq!(
        plant.clickhouse.number("SELECT count() FROM opex.readings"),
        160
    );
    assert_eq!(plant.daemon.inspect()["unconfirmed_rows"], 4);
}

#[test]
fn without_nats_item_check_names_the_lower_level_and_the_sql_that_raises_it() {
    let plant = plant_with("");
    let report =
        || plant.daemon.run(&["check", "--json"]).expect_code(0).json()["pipelines"][0].take();
    assert_eq!(report()["guarantee"], "deduplicated");
    let checks = report()["checks"].take();
    let fix = checks
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|check| check["fix"].as_str())
        .find(|fix| fix.contains("nats_item"));
    plant.clickhouse.query(fix.unwrap());
    assert_eq!(report()["guarantee"], "exactly-once");
}

#[test]
fn a_batch_whose_rows_outgrow_a_block_goes_in_several() {
    let mut plant = plant_with(", nats_item UInt32, raw String");
    let proxy = plant.proxy();
    let readings = Vec::from_iter((0..READINGS).map(|id| json!({"id": id, "level": 1})));
    // Each is small on the disk, and makes 10 MB of rows.
    let padded =
        |number| json!({"n": number, "pad": " ".repeat(200_000), "readings": readings}).to_string();
    plant
        .nats
        .publish((0..24).map(|number| Message::new("opex.v1.telemetry.press-7", padded(number))));
    assert!(
        plant
            .daemon
            .run(&["check"])
            .expect_code(0)
            .stdout
            .contains("repeats its whole payload")
    );
    assert_eq!(
        plant
            .daemon
            .run(&["preview", "--json"])
            .expect_code(0)
            .json()["pipelines"][0]["table_rows"],
        500
    );

    plant.clickhouse.query("SYSTEM STOP MERGES opex.readings");
    proxy.set(Fault::Refuse);
    plant.daemon.start();
    plant.wait_until_acknowledged();
    proxy.set(Fault::Pass);
    wait_for_each_once(&plant, 24 * READINGS);
    let largest = "SELECT max(messages) FROM (SELECT uniqExact(message) AS messages FROM opex.readings GROUP BY _part)";
    assert!(plant.clickhouse.number(largest) <= 12);
}

#[test]
fn a_message_with_nothing_to_split_is_counted_and_warned_of() {
    let mut plant = exactly_once();
    publish(&plant, 0..1);
    plant.nats.publish([Message::new(
        "opex.v1.telemetry.press-7",
        r#"{"n": 1, "id": 0, "level": 5}"#,
    )]);
    assert!(
        plant
            .daemon
            .run(&["check"])
            .expect_code(0)
            .stdout
            .contains("finds nothing in 1 of the last 2")
    );
    plant.daemon.start();
    wait_for_each_once(&plant, READINGS);
    wait_for("the empty messages", 1.0, || {
        plant.daemon.metric("spool_empty_messages_total")
    });
}

fn through_kills(messages: u64, kills: u64) {
    let (mut plant, mut random) = (exactly_once(), fastrand::Rng::with_seed(kills));
    plant
        .daemon
        .set("spool.retain", "20s")
        .set("clickhouse.sink_batch.sink_batch_interval_ms", 100)
        .start();
    let (share, mut peak_kib) = (messages / kills, 0);
    let mut note_peak = |plant: &mut Plant| {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", plant.daemon.process().pid()))
                .unwrap();
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:"))
            .unwrap();
        peak_kib = line
            .trim_end_matches("kB")
            .trim()
            .parse::<u64>()
            .unwrap()
            .max(peak_kib);
    };
    for kill in 0..kills {
        publish(&plant, kill * share..(kill + 1) * share);
        std::thread::sleep(std::time::Duration::from_millis(random.u64(..400)));
        note_peak(&mut plant);
        if kill % 2 == 0 {
            plant.daemon.kill();
            plant.daemon.start();
        } else {
            plant.clickhouse.kill();
            plant.clickhouse.start();
        }
    }
    wait_for_each_once(&plant, messages * READINGS);
    note_peak(&mut plant);
    plant.daemon.run(&["verify"]).expect_code(0);
    println!(
        "{} readings, each once; the daemon's peak was {} MiB",
        messages * READINGS,
        peak_kib >> 10
    );
}

#[test]
fn each_reading_is_stored_once_through_kills_of_both_sides() {
    through_kills(600, 4);
}

#[test]
#[ignore = "takes minutes: SPOOL_BIN=target/release/spool scripts/test five_million -- --ignored --nocapture"]
fn five_million_readings_are_stored_once_through_a_hundred_kills() {
    through_kills(100_000, 100);
}
