//! `spool check`, and the same findings in the daemon's log.

use spool_rig::telemetry::{CONSUMER, STREAM};

use super::*;

fn results<'a>(report: &'a Value, result: &'a str) -> impl Iterator<Item = &'a Value> {
    report["checks"]
        .as_array()
        .unwrap()
        .iter()
        .filter(move |check| check["result"] == result)
}

#[test]
fn it_stores_nothing_and_prints_the_sql_that_raises_the_level() {
    let mut plant = plant();
    plant.sql("ALTER TABLE opex.telemetry RESET SETTING non_replicated_deduplication_window");
    plant.publish(10);

    let report = plant.report("default", &["check"], 0);
    assert_eq!(report["guarantee"], "at-least-once");
    assert_says(
        plant.daemon.run(&["check"]).expect_code(0).stdout,
        "ADD COLUMN nats_sequence UInt64",
    );
    assert_eq!(
        plant
            .clickhouse
            .number("SELECT count() FROM system.parts WHERE database = 'opex'"),
        0
    );
    assert!(plant.nats.consumer_info(STREAM, CONSUMER).is_err() && !plant.daemon.dir().exists());

    plant.daemon.start();
    plant.wait_for_exactly(10);
    let fixes = report["checks"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|check| check["fix"].as_str());
    let mut levels = Vec::new();
    for fix in fixes.filter(|fix| fix.starts_with("ALTER")) {
        plant.sql(fix);
        levels.push(plant.report("default", &["check"], 0)["guarantee"].take());
    }
    assert_eq!(levels, ["deduplicated", "exactly-once"]);

    // The daemon notices by itself.
    let load = plant.load(20);
    let exported = r#"spool_guarantee{pipeline="default",level="exactly-once""#;
    spool_rig::wait_for(exported, 1.0, || plant.daemon.metric(exported));
    plant.wait_for_exactly(10 + load.stop());
}

#[test]
fn it_warns_of_what_endangers_rows_and_so_does_the_daemon() {
    let mut plant = plant();
    plant.recreate_stream(
        &json!({"storage": "memory", "max_msgs": 1_000, "max_age": 3_600_000_000_000_u64}),
    );
    plant.sql("ALTER TABLE opex.telemetry MODIFY SETTING non_replicated_deduplication_window = 3");
    for day in 1..=5 {
        plant.sql(format!(
            r#"INSERT INTO opex.telemetry VALUES ('{{"timestamp":"2026-01-0{day}"}}')"#
        ));
    }
    let in_memory = tempfile::tempdir_in("/dev/shm").unwrap();
    plant
        .daemon
        .set("spool.dir", json!(in_memory.path()))
        .set("spool.max_size", "16MiB");

    let report = plant.report("default", &["check"], 0);
    plant.daemon.start();

    for words in [
        "kept in memory",
        "beyond 1000 messages",
        "after 1h",
        "window of 3",
        "tmpfs",
    ] {
        let mut warnings = results(&report, "warning");
        let warning = warnings.find(|warning| warning["message"].to_string().contains(words));
        assert!(
            warning.is_some_and(|warning| warning["fix"].is_string()),
            "no {words:?} in {report}"
        );
        plant.daemon.wait_for_log(words);
    }
    plant.daemon.stop();
}

#[test]
fn it_fails_for_each_part_that_would_not_deliver() {
    let mut plant = plant();
    let failing_parts = |plant: &Plant| {
        let report = plant.report("default", &["check"], 1);
        assert!(report["guarantee"].is_null());
        results(&report, "error")
            .map(|check| check["part"].clone())
            .collect::<Vec<_>>()
    };
    plant
        .daemon
        .set("nats.stream", "OTHER")
        .set("clickhouse.sink_table", "other");
    assert_eq!(failing_parts(&plant), ["nats", "clickhouse"]);

    plant.nats.stop();
    plant.clickhouse.stop();
    let below_a_file = plant.daemon.config_path().join("spool");
    plant.daemon.set("spool.dir", json!(below_a_file));
    assert_eq!(failing_parts(&plant), ["disk", "nats", "clickhouse"]);

    plant.daemon.set("clickhouse.sink_tabel", "telemetry");
    assert_says(
        plant.daemon.run(&["check"]).expect_code(2).stderr,
        "sink_table",
    );
}
