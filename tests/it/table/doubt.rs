//! What a token alone does not survive.

use std::thread;
use std::time::Duration;

use spool_rig::telemetry::{STREAM, table_sql};
use spool_rig::{Fault, Telemetry, wait_for, wait_until};

use super::*;

#[test]
fn a_lost_reply_whose_token_other_writers_evict_doubles_nothing() {
    let mut plant = plant();
    plant.publish(300);
    let cases = [("looking", true), ("trusting", false)].map(|(name, has_identity)| {
        plant.usual_case(name, has_identity);
        let proxy = plant.proxy_for(name);
        proxy.set(Fault::LoseReplyThenRefuse);
        (name, proxy)
    });
    plant.daemon.start();

    let foreign = String::from_utf8(Telemetry::run("foreign").message(0).payload.into()).unwrap();
    for (name, proxy) in &cases {
        proxy.wait_for_faults(1);
        plant.sql(format!(
            "INSERT INTO opex.{name} (raw) SELECT '{foreign}' FROM numbers(1001) SETTINGS max_block_size = 1,
             min_insert_block_size_rows = 1, max_threads = 1, insert_deduplication_token = 'foreign'"
        ));
        proxy.set(Fault::Pass);
        plant.wait_for_delivery(name, 300);
    }

    assert_eq!(
        plant.clickhouse.count_by_run("opex.looking")["a"],
        Count::exactly(300)
    );
    // The table without identity shows that the token was really gone.
    let doubled = plant.clickhouse.count_by_run("opex.trusting")["a"].rows - 300;
    assert!(doubled > 0);
    assert_has(
        &plant.report("trusting", &["verify"], 1),
        json!({"duplicate_rows": doubled, "missing_rows": 0}),
    );
}

#[test]
fn an_insert_that_outlives_the_daemon_is_waited_for_and_not_cancelled() {
    let mut plant = plant_with_users(&user(
        "eager",
        "<replace_running_query>1</replace_running_query>",
        "ALL ON *.*",
    ));
    plant.publish(50);
    plant.usual_case("slow", true);
    plant.sql("ALTER TABLE opex.slow ADD CONSTRAINT slow CHECK sleep(3) + length(raw) > 0");
    plant.configure("slow", "user", "eager");
    plant.daemon.start();
    let inserts =
        "SELECT count() FROM system.processes WHERE query_kind = 'Insert' AND elapsed > 0.2";
    wait_until("an insert runs", || plant.clickhouse.number(inserts) == 1);

    plant.daemon.kill();
    plant.daemon.start();

    plant.expect_all_once("slow", 50);
    let cancelled = "SELECT sum(value) FROM system.errors WHERE name = 'QUERY_WAS_CANCELLED'";
    assert_eq!(plant.clickhouse.number(cancelled), 0);
}

#[test]
fn another_streams_row_with_the_same_identity_does_not_stand_in_for_ours() {
    let mut plant = plant();
    plant.publish(50);
    plant.usual_case("shared", true);
    let ours = plant
        .nats
        .api(&format!("STREAM.MSG.GET.{STREAM}"), &json!({"seq": 7}));
    let foreign = String::from_utf8(Telemetry::run("foreign").message(0).payload.into()).unwrap();
    plant.sql(format!(
        "INSERT INTO opex.shared (raw, nats_sequence, nats_timestamp)
         SELECT '{foreign}', 7, parseDateTime64BestEffort('{}', 9)",
        ours["message"]["time"].as_str().unwrap()
    ));

    plant.daemon.start();
    plant.wait_for_delivery("shared", 50);

    assert_eq!(
        plant.clickhouse.count_by_run("opex.shared")["a"],
        Count::exactly(50)
    );
    assert_has(
        &plant.report("shared", &["verify"], 0),
        json!({"duplicate_rows": 0, "missing_rows": 0}),
    );
}

#[test]
fn kills_of_clickhouse_under_load_lose_and_double_nothing() {
    let (kills, seed) = (spool_rig::rounds(5), fastrand::u64(..));
    println!("the moments come from the seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let mut plant = plant();
    plant.add_identity_columns();
    plant.sql("ALTER TABLE opex.telemetry ADD INDEX look nats_timestamp TYPE minmax GRANULARITY 1");
    // An insert is then nearly always in flight.
    plant
        .daemon
        .set("clickhouse.sink_batch.sink_batch_interval_ms", 5)
        .start();
    let load = plant.load(1_000);

    for _ in 0..kills {
        let delivered = plant.status("default")["delivered_rows"].as_u64();
        plant.wait_for_status("default", "delivers", |status| {
            status["delivered_rows"].as_u64() > delivered
        });
        thread::sleep(Duration::from_micros(random.u64(..300_000)));
        plant.clickhouse.kill();
        plant.clickhouse.start();
    }

    let published = load.stop();
    plant.wait_for_exactly(published);
    let report = plant.report("default", &["verify"], 0);
    assert_has(
        &report,
        json!({"stored_rows": published, "unchecked_rows": 0}),
    );
    let log = plant.daemon.log();
    let (renewed, repaired) = (
        log.matches("under a new token").count(),
        log.matches("has lost").count(),
    );
    println!(
        "{kills} kills, {published} rows; {renewed} tokens had outlived their rows; {repaired} repairs"
    );
}

/// A kill does this only now and then. `DELETE` does it every time.
#[test]
fn rows_that_clickhouse_forgets_while_it_remembers_their_token_are_sent_again() {
    let mut plant = plant();
    plant.add_identity_columns();
    let proxy = plant.proxy();
    proxy.set(Fault::LoseReplyThenRefuse);
    plant.publish(300);
    plant.daemon.start();
    proxy.wait_for_faults(1);

    plant.sql(format!("DELETE FROM opex.telemetry WHERE {NUMBER} % 3 = 0"));
    proxy.set(Fault::Pass);

    plant.wait_for_exactly(300);
    plant.daemon.wait_for_log("under a new token");
}

#[test]
fn what_a_restart_takes_back_is_repaired_or_else_reported() {
    let mut plant = plant();
    plant.usual_case("looking", true);
    plant.usual_case("trusting", false);
    plant.daemon.start();
    plant.publish(1_000);
    for name in ["looking", "trusting"] {
        plant.expect_all_once(name, 1_000);
    }
    // Uptime comes in whole seconds, and cannot prove the restart of a server that has only just
    // started.
    spool_rig::wait_until("ClickHouse has run for a while", || {
        plant.clickhouse.number("SELECT uptime()") > 3
    });

    for name in ["looking", "trusting"] {
        plant.sql(format!("DELETE FROM opex.{name} WHERE {NUMBER} >= 900"));
    }
    plant.clickhouse.kill();
    plant.clickhouse.start();

    wait_for("the count", Count::exactly(1_000), || {
        plant.rows_in("looking")
    });
    plant.wait_for_status("trusting", "is unconfirmed", |status| {
        status["unconfirmed_rows"] == 1_000
    });
    assert_has(
        &plant.report("trusting", &["verify"], 1),
        json!({"missing_rows": 100}),
    );
    assert_has(
        &plant.status("trusting"),
        json!({"unconfirmed_rows": 1_000}),
    );
    plant.report("trusting", &["verify", "--repair"], 0);
    assert_has(&plant.status("trusting"), json!({"unconfirmed_rows": 0}));
    plant.expect_all_once("trusting", 1_000);
}

#[test]
fn the_identity_columns_may_be_added_while_a_batch_is_in_doubt() {
    for is_killed in [false, true] {
        let mut plant = plant();
        let cases = [
            ("landed", Fault::LoseReplyThenRefuse),
            ("stalled", Fault::StallInserts),
        ];
        let cases = cases.map(|(name, fault)| {
            plant.usual_case(name, false);
            (name, plant.proxy_for(name), fault)
        });
        plant.daemon.start();
        plant.publish(200);
        for (name, proxy, fault) in &cases {
            plant.expect_all_once(name, 200);
            proxy.set(fault.clone());
        }
        plant.publish(700);
        for (name, proxy, _) in &cases {
            proxy.wait_for_faults(1);
            let columns = IDENTITY_COLUMNS.join(", ADD COLUMN ");
            plant.sql(format!("ALTER TABLE opex.{name} ADD COLUMN {columns}"));
        }
        if is_killed {
            plant.daemon.kill();
            plant.daemon.start();
        }
        cases
            .iter()
            .for_each(|(_, proxy, _)| proxy.set(Fault::Pass));
        plant.publish(100);

        for (name, ..) in &cases {
            plant.expect_all_once(name, 1_000);
        }
        // A slow reading of the table outlives a cut, so the columns may be noticed only at the
        // next.
        let load = plant.load(20);
        for (name, ..) in &cases {
            // That is up to a minute away, which is as long as one wait may last.
            plant.wait_for_status(name, "goes on", |status| {
                status["guarantee"] == "exactly-once"
                    || status["delivered_rows"].as_u64() > Some(1_400)
            });
            plant.wait_for_status(name, "has noticed", |status| {
                status["guarantee"] == "exactly-once"
            });
        }
        let rows = 1_000 + load.stop() + 1;
        plant.publish(1);
        for (name, ..) in &cases {
            plant.expect_all_once(name, rows);
            let newest = format!("SELECT max(nats_sequence) FROM opex.{name}");
            assert_eq!(plant.clickhouse.number(&newest), rows);
        }
        // A start looks for every unsettled row, and must not take the zeros of the old ones for
        // absence.
        plant.daemon.restart();
        plant.publish(1);
        for (name, ..) in &cases {
            plant.expect_all_once(name, rows + 1);
            assert_has(
                &plant.report(name, &["verify"], 0),
                json!({"stored_rows": rows + 1}),
            );
        }
    }
}

#[test]
fn a_backlog_follows_the_config_to_another_address_or_table() {
    let mut plant = plant();
    plant.publish(1_200);
    let cases = [
        ("address", Fault::LoseReplyThenRefuse),
        ("renamed", Fault::CutBody),
    ]
    .map(|(name, fault)| {
        plant.usual_case(name, false);
        let proxy = plant.proxy_for(name);
        proxy.set(fault);
        (name, proxy)
    });
    plant.daemon.start();
    cases.iter().for_each(|(_, proxy)| proxy.wait_for_faults(1));
    plant.daemon.kill();

    plant.sql(table_sql("opex.other", &[]));
    plant.configure("renamed", "sink_table", "other");
    for (name, _) in &cases {
        plant.configure(name, "url", plant.clickhouse.url());
    }
    plant
        .daemon
        .set("clickhouse.sink_batch.sink_batch_rows", 70)
        .start();

    plant.expect_all_once("address", 1_200);
    plant.wait_for_delivery("renamed", 1_200);
    assert_eq!(
        (plant.rows_in("renamed").rows, plant.rows_in("other")),
        (0, Count::exactly(1_200))
    );
}

#[test]
fn a_batch_in_doubt_is_looked_for_under_the_new_name_of_its_table() {
    let mut plant = plant();
    plant.add_identity_columns();
    let proxy = plant.proxy();
    proxy.set(Fault::LoseReplyThenRefuse);
    plant.publish(700);
    plant.daemon.start();
    proxy.wait_for_faults(1);
    plant.daemon.kill();

    plant.sql("RENAME TABLE opex.telemetry TO opex.renamed");
    proxy.set(Fault::Pass);
    plant.daemon.set("clickhouse.sink_table", "renamed").start();

    plant.wait_for_delivery("default", 700);
    assert_eq!(plant.rows_in("renamed"), Count::exactly(700));
}
