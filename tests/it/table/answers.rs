//! Answers that are not ClickHouse's own clean 200.

use spool_rig::{Answer, Fault};

use super::*;

#[test]
fn no_answer_but_a_clean_200_moves_the_mark() {
    const ROWS: u64 = 700;
    let mut plant = plant();
    let to_inserts = Fault::AnswerInserts;
    let redirect = Answer::new(307, "").header("Location", &plant.clickhouse.url());
    let late = Answer::new(200, "Code: 241. DB::Exception: Memory limit")
        .header("X-ClickHouse-Summary", "{}");
    let cases = [
        (
            "empty_200",
            to_inserts(Answer::new(200, "")),
            "paused",
            "HTTP 200",
        ),
        (
            "portal",
            Fault::Answer(Answer::new(200, "<title>Sign in</title>")),
            "paused",
            "HTTP 200",
        ),
        ("redirect", to_inserts(redirect), "paused", "a redirect"),
        (
            "code_in_header",
            to_inserts(Answer::exception(200, 159, "Timeout")),
            "cut_off",
            "code 159",
        ),
        ("code_in_body", to_inserts(late), "cut_off", "code 241"),
        (
            "gateway",
            to_inserts(Answer::new(502, "")),
            "cut_off",
            "Bad Gateway",
        ),
        (
            "read_only",
            to_inserts(Answer::exception(500, 242, "Table is in readonly mode")),
            "cut_off",
            "readonly",
        ),
        ("cut", Fault::CutBody, "cut_off", "lost the connection"),
        (
            "stalled",
            Fault::StallInserts,
            "cut_off",
            "has not answered",
        ),
    ];
    let cases = cases.map(|(name, fault, state, words)| {
        plant.usual_case(name, false);
        let proxy = plant.proxy_for(name);
        proxy.set(fault);
        (name, proxy, state, words)
    });
    plant.publish(ROWS);
    plant.daemon.start();

    for (name, proxy, state, words) in cases {
        let status = plant.wait_for_status(name, &format!("is {state} for {words:?}"), |status| {
            status["state"] == state
                && status["flusher"].to_string().contains(words)
                && status["received_rows"] == ROWS
        });
        assert_has(&status, json!({"backlog_rows": ROWS, "dead_rows": 0}));
        assert_eq!(plant.rows_in(name).rows, 0, "{name}");
        proxy.set(Fault::Pass);
        plant.expect_all_once(name, ROWS);
    }
}

#[test]
fn a_batch_that_is_too_large_is_made_smaller() {
    const ROWS: u64 = 1_000;
    let narrow = user(
        "narrow",
        &locked("max_partitions_per_insert_block", "4"),
        "INSERT, SELECT ON opex.*",
    );
    let mut plant = plant_with_users(&narrow);
    plant.usual_case("proxied", true);
    let proxy = plant.proxy_for("proxied");
    proxy.set(Fault::BodyLimit(5_000));
    plant.sql(format!(
        "CREATE TABLE opex.partitioned (raw String) ENGINE = MergeTree
         PARTITION BY intDiv({NUMBER}, 50) ORDER BY tuple() {WINDOW}"
    ));
    plant.case("partitioned");
    plant.configure("partitioned", "user", "narrow");
    // Each row takes 100 kB while it is inserted.
    plant.sql(format!(
        "CREATE TABLE opex.hungry (raw String, n UInt64 MATERIALIZED length(repeat(raw, 300)))
         ENGINE = MergeTree ORDER BY tuple() {WINDOW}"
    ));
    plant.case("hungry");
    plant.configure("hungry", "settings.max_memory_usage", 50_000_000);
    plant.publish(ROWS);
    // A whole backlog, so that the first batch is as large as it can be.
    plant.daemon.set("clickhouse.enabled", false).start();
    for name in ["proxied", "partitioned", "hungry"] {
        plant.wait_for_status(name, "has the rows", |status| {
            status["backlog_rows"] == ROWS
        });
    }
    plant
        .daemon
        .set("clickhouse.enabled", true)
        .set("clickhouse.sink_batch.sink_batch_rows", ROWS)
        .restart();

    for name in ["proxied", "partitioned", "hungry"] {
        plant.expect_all_once(name, ROWS);
        assert_has(
            &plant.status(name),
            json!({"dead_rows": 0, "possibly_doubled_rows": 0}),
        );
    }
    assert!(proxy.traffic().faults > 0);
    for code in [241, 252] {
        let thrown = format!("SELECT sum(value) FROM system.errors WHERE code = {code}");
        assert!(
            plant.clickhouse.number(&thrown) > 0,
            "the server never said {code}"
        );
    }

    plant
        .nats
        .publish(spool_rig::Telemetry::run("huge").with_noise(20_000).take(1));
    plant.publish(1);
    assert_has(
        &plant.wait_for_delivery("proxied", ROWS + 2),
        json!({"dead_rows": 1}),
    );
    assert_says(plant.report("proxied", &["dead", "list"], 0), "413");
    assert_eq!(plant.rows_in("proxied"), Count::exactly(ROWS + 1));
}

#[test]
fn too_many_parts_is_waited_out_and_ends_in_few_large_inserts() {
    let mut plant = plant();
    let proxy = plant.proxy();
    plant
        .daemon
        .set("clickhouse.sink_batch.sink_batch_rows", 100_000)
        .start();
    plant.sql("ALTER TABLE opex.telemetry MODIFY SETTING parts_to_throw_insert = 1");
    plant.publish(1);
    plant.wait_for_exactly(1);

    for _ in 0..20 {
        plant.publish(500);
        plant.wait_until_acknowledged();
    }
    let status = plant.wait_for_status("default", "waits", |status| status["state"] == "cut_off");
    assert_says(&status["flusher"], "Too many parts");
    plant.sql("ALTER TABLE opex.telemetry RESET SETTING parts_to_throw_insert");

    plant.wait_for_exactly(10_001);
    let mut tokens = proxy.traffic().tokens;
    tokens.dedup();
    assert!(tokens.len() <= 6, "{} batches", tokens.len());
}

#[test]
fn a_read_only_table_is_waited_for_or_left_for_the_next_replica() {
    let mut plant = plant();
    plant.usual_case("alone", true);
    plant.usual_case("replicas", true);
    let read_only = plant.proxy_for("replicas");
    read_only.set(Fault::AnswerInserts(Answer::exception(
        500,
        242,
        "Table is in readonly mode",
    )));
    plant.configure(
        "replicas",
        "url",
        json!([read_only.url(), plant.clickhouse.url()]),
    );
    plant.sql("ALTER TABLE opex.alone MODIFY SETTING table_readonly = 1");
    plant.daemon.start();
    plant.publish(700);

    plant.expect_all_once("replicas", 700);
    assert!(read_only.traffic().faults > 0);
    let status = plant.wait_for_status("alone", "waits", |status| {
        status["flusher"].to_string().contains("readonly") && status["backlog_rows"] == 700
    });
    assert_has(&status, json!({"dead_rows": 0}));
    plant.sql("ALTER TABLE opex.alone MODIFY SETTING table_readonly = 0");
    plant.expect_all_once("alone", 700);
}
