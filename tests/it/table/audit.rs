//! Rows that leave the table after ClickHouse has confirmed them.

use spool_rig::telemetry::TABLE;
use spool_rig::{Fault, wait_for, wait_until};

use super::*;

fn plant_with_rows(retain: &str, rows: u64) -> Plant {
    let mut plant = plant();
    plant.add_identity_columns();
    plant.daemon.set("spool.retain", retain).start();
    plant.publish(rows);
    plant.wait_for_exactly(rows);
    plant
}

fn wait_until_settled(plant: &Plant) -> Value {
    plant.wait_for_status("default", "has settled", |status| {
        status["unsettled_rows"] == 0 && status["backlog_rows"] == 0
    })
}

fn wait_until_unconfirmed(plant: &Plant, rows: u64) {
    let status = plant.wait_for_status("default", "doubts the rows", |status| {
        status["unconfirmed_rows"] == rows
    });
    assert_eq!(status["verdict"]["headline"], "Rows may be missing.");
    assert_says(&status["verdict"]["next"], "spool verify");
}

fn assert_repairs(plant: &Plant, rows: u64) {
    plant.daemon.run(&["verify", "--repair"]);
    plant.clickhouse.wait_for_exactly(rows);
    plant.daemon.run(&["verify"]).expect_code(0);
    wait_for("the unconfirmed rows", json!(0), || {
        plant.status("default")["unconfirmed_rows"].take()
    });
}

#[test]
fn a_table_that_is_emptied_before_its_rows_have_settled_is_not_called_safe() {
    let plant = plant_with_rows("8s", 300);
    plant.sql(format!("TRUNCATE TABLE {TABLE}"));

    wait_until_unconfirmed(&plant, 300);
    assert_repairs(&plant, 300);
}

#[test]
fn rows_that_are_deleted_long_after_their_delivery_stay_deleted_though_the_box_was_off() {
    let mut plant = plant_with_rows("3s", 300);
    plant.daemon.stop();
    let delivered_at = plant.clickhouse.number("SELECT uptime()");
    wait_until("retain has passed twice", || {
        plant.clickhouse.number("SELECT uptime()") > delivered_at + 6
    });
    plant.sql(format!("DELETE FROM {TABLE} WHERE {NUMBER} < 100"));

    plant.daemon.start();
    wait_until_unconfirmed(&plant, 100);
    plant.daemon.run(&["verify", "--accept"]);
    assert_has(&wait_until_settled(&plant), json!({"unconfirmed_rows": 0}));
    assert_eq!(plant.clickhouse.count().rows, 200);
}

#[test]
fn a_table_that_was_replaced_is_not_called_safe_until_verify_has_filled_it() {
    let mut plant = plant_with_rows("1s", 300);
    wait_until_settled(&plant);
    plant.sql(format!("CREATE OR REPLACE TABLE {TABLE} AS {TABLE}"));
    plant.daemon.restart();

    wait_until_unconfirmed(&plant, 300);
    assert_repairs(&plant, 300);
}

#[test]
fn rows_that_verify_has_cleared_are_looked_for_like_any_others() {
    let plant = plant_with_rows("6s", 300);
    plant.sql(format!(
        "CREATE TABLE opex.copy ENGINE = Log AS SELECT * FROM {TABLE}"
    ));
    plant.sql(format!("TRUNCATE TABLE {TABLE}"));
    wait_until_unconfirmed(&plant, 300);
    plant.sql(format!("INSERT INTO {TABLE} SELECT * FROM opex.copy"));
    plant.daemon.run(&["verify"]).expect_code(0);

    plant.sql(format!("TRUNCATE TABLE {TABLE}"));
    wait_until_unconfirmed(&plant, 300);
}

#[test]
fn the_audit_tells_of_rows_that_are_there_twice() {
    let plant = plant_with_rows("6s", 300);
    plant.sql(format!(
        "INSERT INTO {TABLE} SELECT * FROM {TABLE} LIMIT 40"
    ));

    assert_has(
        &wait_until_settled(&plant),
        json!({"suspected_double_rows": 40}),
    );
}

/// The server takes the first batch, and shows none of it.
#[test]
fn one_batch_that_vanishes_at_once_is_not_blamed_on_a_row_policy() {
    let filter = format!("<opex><telemetry><filter>{NUMBER} > 99</filter></telemetry></opex>");
    let mut plant = plant_with_users(&format!(
        "<users><writer><password/><databases>{filter}</databases>
             <grants><query>GRANT INSERT, SELECT ON opex.*</query></grants></writer></users>"
    ));
    plant.add_identity_columns();
    plant
        .daemon
        .set("clickhouse.user", "writer")
        .set("spool.retain", "3s")
        .start();
    for received in [100, 200] {
        plant.publish(100);
        plant.wait_for_delivery("default", received);
    }
    wait_until_unconfirmed(&plant, 100);
}

#[test]
fn a_release_inside_a_batch_in_doubt_doubles_nothing() {
    for has_identity in [false, true] {
        let mut plant = plant();
        if has_identity {
            plant.add_identity_columns();
        }
        let proxy = plant.proxy();
        proxy.set(Fault::LoseReplyThenRefuse);
        plant.publish(100);
        plant.daemon.start();
        proxy.wait_for_faults(1);
        plant.wait_until_acknowledged();
        plant.daemon.stop();
        plant
            .daemon
            .run(&["release", "--through", "49"])
            .expect_code(0);

        proxy.set(Fault::Pass);
        plant.daemon.start();
        plant.wait_for_delivery("default", 100);
        assert_eq!(plant.clickhouse.count(), Count::exactly(100));
    }
}

#[test]
fn a_steady_pipeline_asks_little_besides_its_inserts() {
    let mut plant = plant();
    plant.add_identity_columns();
    let proxy = plant.proxy();
    plant.daemon.start();
    let mut deliver = |batches: std::ops::RangeInclusive<u64>| {
        for batch in batches {
            plant.publish(10);
            plant.clickhouse.wait_for_rows(TABLE, 10 * batch);
        }
        proxy.traffic()
    };
    let (before, after) = (deliver(1..=2), deliver(3..=22));

    let (requests, inserts) = (
        after.requests - before.requests,
        after.inserts - before.inserts,
    );
    assert!(
        2 * requests <= 3 * inserts,
        "{requests} requests for {inserts} inserts"
    );
}
