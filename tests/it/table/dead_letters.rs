//! Rows that the table refuses.

use std::time::Instant;

use spool_rig::telemetry::{STREAM, TABLE};
use spool_rig::{Answer, Fault, Telemetry, wait_until};

use super::*;

const MEND: &str = "ALTER TABLE opex.telemetry MODIFY COLUMN ts DateTime64(3, 'UTC')
    MATERIALIZED parseDateTime64BestEffortOrZero(JSONExtractString(raw, 'timestamp'), 3, 'UTC')";

/// Delivers a stream with bad rows, and demands that exactly those are dead, with their bytes and
/// their cause.
fn screened(rows: u64, is_bad: fn(u64) -> bool) -> Plant {
    let mut plant = crate::plant();
    publish_with_bad(&mut plant, rows, is_bad);
    let bad: Vec<u64> = (0..rows).filter(|number| is_bad(*number)).collect();

    let started = Instant::now();
    plant.daemon.start();
    // In steps, so that patience is asked for progress and not for the whole.
    for step in 1..=20 {
        plant.wait_for_status("default", "gets on", |status| {
            status["dead_rows"].as_u64() >= Some(bad.len() as u64 * step / 20)
        });
    }
    plant.wait_for_delivery("default", rows);
    println!(
        "{rows} rows with {} bad were delivered in {:.1?}",
        bad.len(),
        started.elapsed()
    );

    assert_eq!(
        plant.clickhouse.count(),
        Count::exactly(rows - bad.len() as u64)
    );
    let letters = plant
        .daemon
        .run(&["dump", "--dead"])
        .expect_code(0)
        .json_lines();
    assert_eq!(letters.len(), bad.len());
    for (letter, &number) in letters.iter().zip(&bad) {
        let message = spoiled(plant.telemetry.message(number));
        let payload = String::from_utf8_lossy(&message.payload);
        assert_has(
            letter,
            json!({"sequence": number + 1, "subject": message.subject, "payload": payload}),
        );
        assert_says(&letter["error"], "DateTime");
    }
    plant
}

#[test]
fn of_100_000_rows_exactly_the_100_bad_are_dead_until_they_are_retried() {
    let plant = screened(100_000, |number| number % 1_000 == number / 1_000 * 7);
    let list = plant.report("default", &["dead", "list"], 0);
    assert_eq!(list["causes"].as_array().unwrap().len(), 1, "{list}");
    assert_has(
        &list["causes"][0],
        json!({"rows": 100, "first_sequence": 1, "last_sequence": 99_694}),
    );
    let verified = plant.report("default", &["verify"], 0);
    assert_has(
        &verified,
        json!({"stored_rows": 99_900, "missing_rows": 0, "dead_rows": 100}),
    );

    plant.sql(MEND);
    assert_says(
        plant.daemon.run(&["dead", "retry"]).expect_code(0).stdout,
        "retried 100 dead letters, which leaves 0",
    );
    assert_says(
        plant.daemon.run(&["dead", "retry"]).expect_code(0).stdout,
        "no dead letters",
    );
    plant.wait_for_exactly(100_000);
}

/// `SPOOL_TEST_ROWS=100000` runs it at full scale.
#[test]
fn every_fourth_row_may_be_bad_and_a_retry_needs_no_daemon() {
    let rows = std::env::var("SPOOL_TEST_ROWS").map_or(600, |text| text.parse().expect("a number"));
    let mut plant = screened(rows, |number| number % 4 == 3);
    plant.daemon.stop();

    plant.sql(MEND);
    plant.daemon.run(&["dead", "retry"]).expect_code(0);

    assert_eq!(plant.clickhouse.count(), Count::exactly(rows));
    assert_has(
        &plant.daemon.inspect(),
        json!({"dead_rows": 0, "lost_rows": 0, "delivered_rows": rows}),
    );
}

#[test]
fn screening_is_exact_when_it_is_killed_whatever_throws() {
    const ROWS: u64 = 600;
    const BAD: u64 = ROWS / 25;
    let throws = format!("intDiv(1, {NUMBER} % 25 - 7)");
    let identity = format!(", {}", IDENTITY_COLUMNS.join(", "));
    let index = format!("INDEX bad {throws} TYPE minmax GRANULARITY 1");
    let cases = [
        (
            "column",
            format!("bad Int8 MATERIALIZED {throws}"),
            "DROP COLUMN bad",
        ),
        (
            "constraint",
            format!("CONSTRAINT bad CHECK {NUMBER} % 25 != 7"),
            "DROP CONSTRAINT bad",
        ),
        // An insert commits the partitions before the one in which an index throws.
        ("index", index.clone(), "DROP INDEX bad"),
        ("index_and_identity", index + &identity, "DROP INDEX bad"),
    ];
    let mut plant = plant();
    for (name, more, _) in &cases {
        plant.sql(format!(
            "CREATE TABLE opex.{name} (raw String, {more}) ENGINE = MergeTree
             PARTITION BY {NUMBER} % 5 ORDER BY tuple() {WINDOW}"
        ));
        plant.case(name);
    }
    plant.publish(ROWS);
    plant
        .daemon
        .set("clickhouse.sink_batch.sink_batch_rows", 100);

    let (mut dead, mut kills) = (0.0, 0);
    while dead < (cases.len() as u64 * BAD) as f64 {
        plant.daemon.start();
        let before = dead;
        wait_until("more rows are dead", || {
            dead = plant.daemon.metric("spool_dead_letter_rows");
            dead > before
        });
        plant.daemon.kill();
        kills += 1;
    }
    assert!(kills > 1, "no kill came while it was screening");

    plant.daemon.start();
    for (name, _, mend) in &cases {
        assert_has(
            &plant.wait_for_delivery(name, ROWS),
            json!({"dead_rows": BAD, "lost_rows": 0}),
        );
        assert_eq!(plant.rows_in(name), Count::exactly(ROWS - BAD), "{name}");
        if *name == "constraint" {
            let in_vain = plant
                .daemon
                .run(&["dead", "retry", "--pipeline", name])
                .expect_code(1);
            assert_says(in_vain.stdout, &format!("which leaves {BAD}"));
        }
        plant.sql(format!("ALTER TABLE opex.{name} {mend}"));
        plant
            .daemon
            .run(&["dead", "retry", "--pipeline", name])
            .expect_code(0);
        plant.expect_all_once(name, ROWS);
    }
}

#[test]
fn dead_letters_borrow_the_room_that_the_log_does_not_need() {
    let mut plant = plant();
    plant.telemetry = Telemetry::run("a").with_noise(64 << 10);
    plant.daemon.set("spool.max_size", "16MiB").start();
    publish_with_bad(&mut plant, 160, |number| number % 2 == 1);

    let status = plant.wait_for_delivery("default", 160);
    assert_eq!(plant.clickhouse.count(), Count::exactly(80));
    assert_has(&status, json!({"dead_rows": 80, "lost_rows": 0}));

    let dropped = plant.daemon.run(&["dead", "drop"]).expect_code(0);
    assert_says(dropped.stderr, "80 dead letters will be discarded");
    assert_has(
        &plant.daemon.inspect(),
        json!({"dead_rows": 0, "lost_rows": 80, "discarded_rows": 80}),
    );
    plant.sql(MEND);
    let verified = plant.report("default", &["verify", "--repair"], 0);
    assert_has(
        &verified,
        json!({"stored_rows": 80, "dead_rows": 80, "repaired_rows": 0}),
    );
    assert_eq!(plant.clickhouse.count_in(TABLE), Count::exactly(80));
}

/// Three in four messages are bad, and together they take more than the whole cap.
fn plant_with_too_many_letters() -> Plant {
    let mut plant = plant();
    plant.telemetry = Telemetry::run("a").with_noise(64 << 10);
    plant.daemon.set("spool.max_size", "16MiB").start();
    publish_with_bad(&mut plant, 600, |number| number % 4 != 0);
    // Each bad row costs a dry run, so patience is asked for progress and not for the whole.
    (30..=150)
        .step_by(30)
        .for_each(|rows| plant.clickhouse.wait_for_rows(TABLE, rows));
    plant.wait_for_delivery("default", 600);
    assert!(spool_rig::directory_bytes(&plant.daemon.dir()) <= 16 << 20);
    plant
}

#[test]
fn dead_letters_that_outgrow_the_disk_come_back_from_the_stream() {
    let plant = plant_with_too_many_letters();
    assert_has(
        &plant.daemon.inspect(),
        json!({"dead_rows": 450, "lost_rows": 0}),
    );
    assert_says(
        plant.daemon.run(&["dump", "--dead"]).expect_code(1).stderr,
        "that only JetStream has",
    );

    plant.sql(MEND);
    plant.daemon.run(&["dead", "retry"]).expect_code(0);
    assert_eq!(plant.clickhouse.count(), Count::exactly(600));
}

#[test]
fn dead_letters_that_neither_the_disk_nor_the_stream_keeps_never_go_silently() {
    let mut plant = plant_with_too_many_letters();
    plant
        .nats
        .api(&format!("STREAM.PURGE.{STREAM}"), &Value::Null);
    plant.daemon.stop();
    plant.daemon.start();

    let status = plant.wait_for_status("default", "counts a loss", |status| {
        status["lost_rows"] != 0
    });
    assert_eq!(status["losses"][0]["cause"], "dead_letters_full");
    plant.sql(MEND);
    plant.daemon.run(&["dead", "retry"]);
    let lost = plant.daemon.inspect()["lost_rows"].as_u64().unwrap();
    assert_eq!(plant.clickhouse.count().rows + lost, 600);
}

#[test]
fn discarded_letters_stay_discarded_after_a_restart() {
    let mut plant = plant();
    plant.add_identity_columns();
    publish_with_bad(&mut plant, 5200, |number| number % 2 == 1);
    plant.daemon.start();
    // Each bad row costs a dry run, so patience is asked for progress and not for the whole.
    for letters in (200..2600).step_by(200) {
        plant.wait_for_status("default", "buries more", |status| {
            status["dead_rows"].as_u64() >= Some(letters)
        });
    }
    plant.wait_for_delivery("default", 5200);
    plant.daemon.run(&["dead", "drop"]).expect_code(0);
    plant.daemon.stop();

    // It ends only after the unsettled rows have been looked for.
    plant.daemon.run(&["drain"]).expect_code(0);
    assert_has(
        &plant.daemon.inspect(),
        json!({"dead_rows": 0, "lost_rows": 2600, "delivered_rows": 2600}),
    );
    assert_eq!(plant.clickhouse.count().rows, 2600);
}

#[test]
fn skip_frees_a_pipeline_from_one_batch_and_a_retry_doubles_none_of_it() {
    let mut plant = plant();
    let cases = [("looking", true), ("trusting", false)];
    for (name, has_identity) in cases {
        plant.usual_case(name, has_identity);
        // It throws after the batch has been committed to the table.
        plant.sql(format!(
            "CREATE MATERIALIZED VIEW opex.{name}_view ENGINE = MergeTree ORDER BY tuple() {WINDOW}
             AS SELECT intDiv(1, {NUMBER} - 150) AS n FROM opex.{name}"
        ));
    }
    plant
        .daemon
        .set("clickhouse.sink_batch.sink_batch_rows", 100)
        .start();
    assert_says(
        plant.daemon.run(&["skip"]).expect_code(1).stderr,
        "nothing was skipped",
    );
    plant.publish(400);

    for (name, has_identity) in cases {
        let status = plant.wait_for_status(name, "is paused", |status| status["state"] == "paused");
        let rows = status["batch"]["rows"].as_u64().unwrap();
        if has_identity {
            plant.daemon.stop();
        }
        let skipped = plant
            .daemon
            .run(&["skip", "--pipeline", name])
            .expect_code(0);
        assert_says(skipped.stdout, &format!("moved {rows} rows"));
        if has_identity {
            plant.daemon.start();
        }
        assert_has(
            &plant.wait_for_delivery(name, 400),
            json!({"dead_rows": rows}),
        );
        assert_says(
            plant.report(name, &["dead", "list"], 0),
            "skipped by an operator",
        );

        plant.sql(format!("DROP VIEW opex.{name}_view"));
        plant
            .daemon
            .run(&["dead", "retry", "--pipeline", name])
            .expect_code(0);
        plant.expect_all_once(name, 400);
    }
}

#[test]
fn a_retry_that_finds_only_an_earlier_message_with_its_payload_leaves_that_to_verify() {
    let mut plant = plant();
    let proxy = plant.proxy();
    let alike = || {
        [Message::new(
            "opex.v1.telemetry.cnc-1",
            Telemetry::run("a").message(0).payload,
        )]
    };
    plant.daemon.start();
    plant.nats.publish(alike());
    plant.wait_for_delivery("default", 1);
    proxy.set(Fault::AnswerInserts(Answer::exception(
        500,
        54_321,
        "Something new",
    )));
    plant.nats.publish(alike());
    plant.wait_for_status("default", "is paused", |status| status["state"] == "paused");
    plant.daemon.run(&["skip"]).expect_code(0);
    proxy.set(Fault::Pass);

    assert_says(
        plant.daemon.run(&["dead", "retry"]).expect_code(0).stderr,
        "verify --repair",
    );
    assert_has(
        &plant.status("default"),
        json!({"dead_rows": 0, "unconfirmed_rows": 1}),
    );
    assert_has(
        &plant.report("default", &["verify", "--repair"], 0),
        json!({"repaired_rows": 1}),
    );
    assert_eq!(plant.clickhouse.count().rows, 2);
}

#[test]
fn neither_a_retry_nor_a_skip_loses_rows_for_want_of_room() {
    let mut plant = plant();
    let proxy = plant.proxy();
    let mut noise = vec![0; 1 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    plant.daemon.set("spool.max_size", "16MiB").start();
    plant
        .nats
        .publish([Message::new("opex.v1.telemetry.cnc-1", noise)]);
    plant.wait_for_delivery("default", 1);
    for _ in 0..3 {
        plant.daemon.run(&["dead", "retry"]).expect_code(1);
        assert_has(
            &plant.status("default"),
            json!({"dead_rows": 1, "lost_rows": 0}),
        );
    }
    let dead_bytes = || spool_rig::directory_bytes(&plant.daemon.dir().join("default/dead"));
    wait_until("the first copies have gone", || dead_bytes() < 2 << 20);

    proxy.set(Fault::AnswerInserts(Answer::exception(
        500,
        54_321,
        "Something new",
    )));
    plant
        .nats
        .publish(Telemetry::run("a").with_noise(1 << 19).take(1));
    plant.wait_for_status("default", "is paused", |status| status["state"] == "paused");
    // An eighth of this, less the reserve, is too little for that row.
    plant.daemon.set("pipelines.default.max_size", "4MiB");
    assert_says(
        plant.daemon.run(&["skip"]).expect_code(1).stderr,
        "have room for",
    );
    assert_has(
        &plant.status("default"),
        json!({"backlog_rows": 1, "lost_rows": 0}),
    );
}

#[test]
fn nested_arrays_of_different_lengths_make_one_dead_letter() {
    let mut plant = plant();
    plant.sql(format!(
        "CREATE TABLE opex.nest (n Nested(a UInt8, b UInt8)) ENGINE = MergeTree ORDER BY tuple() {WINDOW}"
    ));
    let columns = json!({"n.a": "a", "n.b": "b"});
    plant
        .daemon
        .set("clickhouse.sink_table", "nest")
        .set("clickhouse.columns", columns)
        .start();

    let rows = [
        r#"{"a":[1],"b":[2]}"#,
        r#"{"a":[1,2],"b":[3]}"#,
        r#"{"a":[],"b":[]}"#,
    ];
    plant
        .nats
        .publish(rows.map(|row| Message::new("opex.v1.telemetry.cnc-1", row)));

    assert_has(
        &plant.wait_for_delivery("default", 3),
        json!({"dead_rows": 1}),
    );
    assert_says(
        plant.report("default", &["dead", "list"], 0),
        "differ in length",
    );
    assert_eq!(plant.clickhouse.number("SELECT count() FROM opex.nest"), 2);
}
