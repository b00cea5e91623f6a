//! Kinds of table. Replicated ones need a Keeper, and are left to the simulation.

use spool_rig::Fault;

use super::*;

#[test]
fn each_kind_of_target_keeps_the_level_that_it_is_given() {
    const ROWS: u64 = 700;
    let mut plant = plant();
    let columns = format!("raw String, {}", IDENTITY_COLUMNS.join(", "));
    let plain = format!("MergeTree ORDER BY tuple() {WINDOW}");
    let create = |name: &str, engine: &str| {
        format!("CREATE TABLE opex.{name} ({columns}) ENGINE = {engine}")
    };
    for name in ["shard", "destination", "after_table", "after_null"] {
        plant.sql(create(name, &plain));
    }
    let cases = [
        ("plain", plain.clone(), "exactly-once", vec!["plain"]),
        (
            "sharded",
            "Distributed(here, opex, shard, cityHash64(raw))".into(),
            "deduplicated",
            vec!["shard"],
        ),
        (
            "buffer",
            "Buffer(opex, destination, 1, 900, 900, 1e6, 1e6, 1e9, 1e9)".into(),
            "exactly-once",
            vec!["destination"],
        ),
        (
            "replacing",
            format!("ReplacingMergeTree ORDER BY raw {WINDOW}"),
            "deduplicated",
            vec!["replacing"],
        ),
        (
            "viewed",
            plain.clone(),
            "deduplicated",
            vec!["viewed", "after_table"],
        ),
        ("funnel", "Null".into(), "deduplicated", vec!["after_null"]),
        ("memory", "Memory".into(), "at-least-once", vec!["memory"]),
        (
            "windowless",
            "MergeTree ORDER BY tuple()".into(),
            "at-least-once",
            vec!["windowless"],
        ),
    ];
    let cases = cases.map(|(name, engine, level, stores)| {
        plant.sql(create(name, &engine));
        if name == "windowless" {
            plant.sql("ALTER TABLE opex.windowless DROP COLUMN nats_sequence");
        }
        plant.case(name);
        let proxy = plant.proxy_for(name);
        proxy.set(Fault::LoseReply);
        (name, proxy, level, stores)
    });
    // A merge would hide a double.
    plant.sql("SYSTEM STOP MERGES opex.replacing");
    for (from, to) in [("viewed", "after_table"), ("funnel", "after_null")] {
        plant.sql(format!(
            "CREATE MATERIALIZED VIEW opex.{from}_view TO opex.{to} AS SELECT * FROM opex.{from}"
        ));
    }
    plant.publish(ROWS);
    plant.daemon.start();

    for &(name, ref proxy, level, ref stores) in &cases {
        let status = plant.wait_for_delivery(name, ROWS);
        assert_eq!(proxy.traffic().faults, 1, "{name}");
        assert_eq!(status["guarantee"], level, "{status}");
        assert_eq!(
            plant.report(name, &["check"], 0)["guarantee"],
            level,
            "{name}"
        );
        let doubled = status["possibly_doubled_rows"].as_u64().unwrap();
        // The Memory table has no window either, but its rows can be looked for.
        assert_eq!(doubled > 0, name == "windowless", "{status}");
        for store in stores {
            assert_eq!(
                plant.rows_in(store),
                Count {
                    rows: ROWS + doubled,
                    distinct: ROWS
                },
                "{store}"
            );
        }
        if ["plain", "sharded", "buffer", "viewed"].contains(&name) {
            assert_has(
                &plant.report(name, &["verify"], 0),
                json!({"stored_rows": ROWS}),
            );
        }
    }
    plant
        .daemon
        .wait_for_log("writes to its destination, opex.destination");
    let unverifiable = plant.report("funnel", &["verify", "--repair"], 1);
    assert_has(
        &unverifiable,
        json!({"unchecked_rows": ROWS, "missing_rows": 0, "repaired_rows": 0}),
    );
}

#[test]
fn a_random_sharding_key_is_refused_until_it_is_replaced() {
    let mut plant = plant();
    let spread = |key| {
        format!(
            "CREATE OR REPLACE TABLE opex.spread (raw String) ENGINE = Distributed(here, opex, telemetry, {key})"
        )
    };
    plant.sql(spread("rand()"));
    plant.daemon.set("clickhouse.sink_table", "spread").start();
    publish_with_bad(&mut plant, 100, |number| number == 7);

    let status =
        plant.wait_for_status("default", "is paused", |status| status["state"] == "paused");
    assert_says(&status["flusher"], "cityHash64(raw)");
    assert_eq!(plant.clickhouse.count().rows, 0);

    plant.sql(spread("cityHash64(raw)"));
    assert_has(
        &plant.wait_for_delivery("default", 100),
        json!({"dead_rows": 1}),
    );
    assert_eq!(plant.clickhouse.count(), Count::exactly(99));
}

#[test]
fn a_table_that_hides_its_rows_is_not_filled_again_and_again() {
    let policy =
        "<password/><databases><opex><telemetry><filter>0</filter></telemetry></opex></databases>";
    let mut plant = plant_with_users(
        &user("blind", "", "INSERT, SELECT ON opex.*").replace("<password/>", policy),
    );
    plant.add_identity_columns();
    spool_rig::wait_until("ClickHouse has run for a while", || {
        plant.clickhouse.number("SELECT uptime()") > 1
    });
    plant.daemon.set("clickhouse.user", "blind").start();
    plant.publish(700);
    plant.wait_for_exactly(700);
    assert_has(
        &plant.status("default"),
        json!({"guarantee": "deduplicated"}),
    );

    plant.daemon.restart();
    plant.publish(1);
    plant.wait_for_exactly(701);
    let report = plant.report("default", &["verify", "--repair"], 1);
    assert_has(&report, json!({"unchecked_rows": 701, "repaired_rows": 0}));
    plant.wait_for_exactly(701);
}

#[test]
fn seconds_milliseconds_and_nanoseconds_give_the_same_instant() {
    let mut plant = plant();
    plant.sql("CREATE TABLE opex.times (at DateTime64(9, 'UTC')) ENGINE = MergeTree ORDER BY at");
    plant
        .daemon
        .set("clickhouse.sink_table", "times")
        .set("clickhouse.columns.at", "at")
        .start();

    let times = ["", "000", "000000000"].map(|zeros| format!(r#"{{"at":1797500000{zeros}}}"#));
    plant
        .nats
        .publish(times.map(|time| Message::new("opex.v1.telemetry.clock", time)));

    plant.wait_for_delivery("default", 3);
    let instants = plant
        .clickhouse
        .query("SELECT at, count() FROM opex.times GROUP BY at");
    assert_eq!(instants, "2026-12-17 09:33:20.000000000\t3");
}
