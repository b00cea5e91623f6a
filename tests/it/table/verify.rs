//! `spool verify`, by identity and by payload.

use std::os::unix::fs::FileExt;

use spool_rig::telemetry::{STREAM, TABLE};
use spool_rig::{Fault, Process, Telemetry};

use super::*;

const BOTH: [(&str, bool); 2] = [("by_identity", true), ("by_payload", false)];
const REPAIR: &[&str] = &["verify", "--repair"];

fn plant_with_both() -> Plant {
    let mut plant = plant();
    BOTH.into_iter()
        .for_each(|(name, has_identity)| plant.usual_case(name, has_identity));
    plant
}

fn span(first: u64, last: u64, rows: u64) -> Value {
    json!({"stream": STREAM, "first_sequence": first, "last_sequence": last, "rows": rows})
}

/// The same bytes every time.
fn heartbeat() -> Message {
    Message::new(
        "opex.v1.telemetry.cnc-1",
        r#"{"timestamp":"2026-12-17T00:00:00Z","alive":true}"#,
    )
}

#[test]
fn deleted_rows_are_named_and_restored_once_by_two_repairs() {
    let mut plant = plant_with_both();
    // Unsettled rows the daemon might repair by itself, if it cannot tell a young server from a
    // restarted one.
    plant.daemon.set("spool.retain", "0s").start();
    plant.publish(2_000);
    for (name, _) in BOTH {
        plant.expect_all_once(name, 2_000);
        assert_has(
            &plant.report(name, &["verify"], 0),
            json!({"stored_rows": 2_000, "missing_rows": 0}),
        );
    }

    for is_running in [true, false] {
        if !is_running {
            plant.daemon.stop();
        }
        for (name, _) in BOTH {
            plant.sql(format!(
                "DELETE FROM opex.{name} WHERE {NUMBER} BETWEEN 100 AND 799 OR {NUMBER} = 1999"
            ));
            let missing = [span(101, 800, 700), span(2_000, 2_000, 1)];
            let expected = json!({"stored_rows": 1_299, "missing_rows": 701, "duplicate_rows": 0, "missing": missing});
            assert_has(&plant.report(name, &["verify"], 1), expected);
            assert_eq!(plant.rows_in(name), Count::exactly(1_299));
            for repaired in [701, 0] {
                let expected =
                    json!({"repaired_rows": repaired, "stored_rows": 2_000, "missing_rows": 0});
                assert_has(&plant.report(name, REPAIR, 0), expected);
                assert_eq!(plant.rows_in(name), Count::exactly(2_000));
            }
        }
    }

    for (name, _) in BOTH {
        plant.sql(format!(
            "INSERT INTO opex.{name} SELECT * FROM opex.{name} WHERE {NUMBER} BETWEEN 10 AND 12"
        ));
        let expected =
            json!({"stored_rows": 2_000, "duplicate_rows": 3, "duplicates": [span(11, 13, 3)]});
        assert_has(&plant.report(name, REPAIR, 1), expected);
    }
    assert_says(
        plant.daemon.run(&["verify"]).expect_code(1).stdout,
        "3  doubled in sequences 11 to 13",
    );
    plant.clickhouse.stop();
    let away = plant
        .daemon
        .run(&["verify", "--pipeline", "by_payload"])
        .expect_code(1);
    assert_says(away.stderr, "refuses connections");
}

#[test]
fn identical_payloads_are_counted_across_the_whole_range() {
    let mut plant = plant();
    let proxy = plant.proxy();
    let heartbeats = |plant: &Plant| {
        plant
            .clickhouse
            .number("SELECT count() FROM opex.telemetry WHERE raw LIKE '%alive%'")
    };
    // Three stretches: two without identity, under different rules, and one with it.
    for stretch in 1..=3 {
        if stretch == 3 {
            plant.add_identity_columns();
        }
        plant
            .daemon
            .set("drop", json!([{"field": "never", "equals": stretch}]))
            .start();
        plant.nats.publish(vec![heartbeat(); 5]);
        plant.wait_for_delivery("default", 5 * stretch);
        plant.daemon.stop();
    }
    // Seven of the first ten are left: enough for either stretch, but not for both.
    plant.sql("INSERT INTO opex.telemetry (raw, nats_timestamp) SELECT raw, 1 FROM opex.telemetry LIMIT 7");
    plant.sql(
        "DELETE FROM opex.telemetry WHERE toUnixTimestamp64Nano(nats_timestamp) = 0 OR nats_sequence = 12",
    );
    assert_eq!(heartbeats(&plant), 11);
    assert_has(
        &plant.report("default", &["verify"], 1),
        json!({"stored_rows": 11, "missing_rows": 4}),
    );
    for _ in 0..2 {
        plant.report("default", REPAIR, 0);
        assert_eq!(heartbeats(&plant), 15);
    }

    // A batch that has landed, though the daemon cannot know, is no double of the earlier ones.
    proxy.set(Fault::LoseReplyThenRefuse);
    plant.nats.publish([heartbeat()]);
    plant.daemon.start();
    proxy.wait_for_faults(1);
    plant.daemon.kill();
    proxy.set(Fault::Pass);
    assert_eq!(heartbeats(&plant), 16);
    let expected = json!({"stored_rows": 15, "duplicate_rows": 0, "waiting_rows": 1});
    assert_has(&plant.report("default", &["verify"], 0), expected);
}

#[test]
fn a_repair_that_was_interrupted_or_is_under_way_is_not_made_twice() {
    let mut plant = plant();
    let proxy = plant.proxy();
    plant.daemon.start();
    plant.publish(1_200);
    plant.wait_for_exactly(1_200);

    for (round, is_running) in [(1, true), (2, false)] {
        if !is_running {
            plant.daemon.stop();
        }
        plant.sql(format!("DELETE FROM {TABLE} WHERE {NUMBER} % 2 = 0"));
        proxy.set(Fault::StallInserts);
        let mut first = Process::new("the first repair");
        first.start(plant.daemon.command(REPAIR));
        proxy.wait_for_faults(round);
        assert_says(
            plant.daemon.run(REPAIR).expect_code(1).stderr,
            "is at work already",
        );
        first.kill();

        proxy.set(Fault::Pass);
        plant.report("default", REPAIR, 0);
        assert_eq!(plant.clickhouse.count(), Count::exactly(1_200));
    }
    plant.daemon.start();
    plant.publish(1);
    plant.wait_for_exactly(1_201);
}

#[test]
fn what_the_log_has_let_go_comes_from_the_stream_or_is_named_as_unchecked() {
    const ROWS: u64 = 1_000;
    let mut plant = plant_with_both();
    plant.telemetry = Telemetry::run("a").with_noise(4 << 10);
    plant
        .daemon
        .set("spool.max_size", "32MiB")
        .set("spool.retain", "0s")
        .start();
    plant.publish(ROWS);
    for (name, _) in BOTH {
        plant.expect_all_once(name, ROWS);
        spool_rig::wait_for("the number of segments", 1, || {
            plant.daemon.segments(name).len()
        });
        plant.sql(format!(
            "DELETE FROM opex.{name} WHERE {NUMBER} < 20 OR {NUMBER} >= 300"
        ));
        let missing = [span(1, 20, 20), span(301, ROWS, 700)];
        assert_has(
            &plant.report(name, &["verify"], 1),
            json!({"missing": missing, "unchecked_rows": 0}),
        );
        assert_has(
            &plant.report(name, REPAIR, 0),
            json!({"repaired_rows": 720}),
        );
        plant.expect_all_once(name, ROWS);
    }

    plant
        .nats
        .api(&format!("STREAM.PURGE.{STREAM}"), &json!({"seq": 101}));
    for (name, _) in BOTH {
        let report = plant.report(name, &["verify"], 0);
        assert_has(&report, json!({"stored_rows": 900, "unchecked_rows": 100}));
        assert_says(&report["unchecked"], "neither the log nor JetStream");
    }
    plant.nats.stop();
    let report = plant.report("by_identity", &["verify"], 0);
    assert_says(&report["unchecked"], "only JetStream may still have them");
    assert_eq!(
        report["stored_rows"].as_u64().unwrap() + report["unchecked_rows"].as_u64().unwrap(),
        ROWS
    );
}

#[test]
fn rows_that_are_absent_on_purpose_are_not_missing() {
    let mut plant = plant_with_both();
    for (name, _) in BOTH {
        plant.sql(format!(
            "ALTER TABLE opex.{name} MODIFY TTL toDateTime(ts) - INTERVAL 20 YEAR WHERE {NUMBER} % 100 = 50"
        ));
    }
    plant
        .daemon
        .set("drop", json!([{"field": "machine.id", "equals": "cnc-1"}]))
        .start();
    publish_with_bad(&mut plant, 400, |number| number % 100 == 1);
    BOTH.into_iter()
        .for_each(|(name, _)| drop(plant.wait_for_delivery(name, 400)));
    plant.daemon.run(&["dead", "drop"]).expect_code(0);

    plant.daemon.unset("drop").restart();
    publish_with_bad(&mut plant, 400, |number| number % 100 == 1);
    for (name, _) in BOTH {
        plant.wait_for_delivery(name, 800);
        plant.sql(format!("OPTIMIZE TABLE opex.{name} FINAL"));
        let expected = json!({
            "stored_rows": 684, "filtered_rows": 100, "dead_rows": 8, "past_ttl_rows": 8,
            "missing_rows": 0, "unchecked_rows": 0, "repaired_rows": 0,
        });
        assert_has(&plant.report(name, REPAIR, 0), expected);
        assert_eq!(plant.rows_in(name), Count::exactly(684));
    }
}

#[test]
fn rows_that_were_dropped_for_room_or_wait_in_a_hole_are_not_missing() {
    const ROWS: u64 = 400;
    let mut plant = plant();
    plant.telemetry = Telemetry::run("a").with_noise(64 << 10);
    plant
        .daemon
        .set("spool.max_size", "16MiB")
        .set("clickhouse.sink_batch.on_full", "drop_oldest");
    plant.daemon.set("clickhouse.enabled", false).start();
    plant.publish(ROWS);
    plant.wait_until_acknowledged();
    plant.daemon.stop();
    plant.nats.stop();
    let segments = plant.daemon.segments("default");
    let damaged = std::fs::File::options()
        .write(true)
        .open(&segments[segments.len() - 3])
        .unwrap();
    damaged.write_all_at(&[0xff; 64], 20_000).unwrap();

    plant.daemon.set("clickhouse.enabled", true).start();
    let status = plant.wait_for_status("default", "has only the hole left", |status| {
        status["damaged_rows"] != 0 && status["backlog_rows"] == status["damaged_rows"]
    });
    assert_ne!(status["lost_rows"], 0);
    assert!(
        plant
            .daemon
            .log()
            .lines()
            .any(|line| line.contains("WARN") && line.contains("rows are damaged"))
    );
    let report = plant.report("default", &["verify"], 0);
    let mut unchecked = report["unchecked"].as_array().unwrap().iter();
    let hole = unchecked.find(|rows| rows["reason"].to_string().contains("damaged"));
    assert_eq!(
        hole.map(|hole| &hole["rows"]),
        Some(&status["damaged_rows"]),
        "{report}"
    );

    plant.nats.start();
    let delivered = plant.wait_for_delivery("default", ROWS)["delivered_rows"]
        .as_u64()
        .unwrap();
    let expected = json!({"stored_rows": delivered, "repaired_rows": 0, "unchecked_rows": 0});
    assert_has(&plant.report("default", REPAIR, 0), expected);
    assert_eq!(plant.clickhouse.count(), Count::exactly(delivered));
}

#[test]
fn servers_that_do_not_share_their_rows_are_added_up() {
    let mut plant = plant();
    let mut second = ClickHouse::started();
    second.query("CREATE DATABASE opex");
    second.query(&table_sql(TABLE, &[]));
    let first = plant.proxy();
    plant
        .daemon
        .set(
            "clickhouse.url",
            json!([first.url(), plant.clickhouse.url(), second.url()]),
        )
        .start();
    plant.publish(300);
    plant.wait_for_exactly(300);
    plant.clickhouse.stop();
    plant.daemon.restart();
    plant.publish(200);
    second.wait_for_exactly(200);
    plant.wait_until_drained();
    plant.clickhouse.start();

    let expected = json!({"stored_rows": 500, "duplicate_rows": 0, "repaired_rows": 0});
    assert_has(&plant.report("default", REPAIR, 0), expected);
    second.stop();
    assert_says(
        plant.daemon.run(REPAIR).expect_code(1).stderr,
        "refuses connections",
    );
    assert_eq!(plant.clickhouse.count(), Count::exactly(300));
}
