//! `drop` rules.

use spool_rig::telemetry::TABLE;
use spool_rig::{Count, Fault, Plant, json};

use crate::plant;

/// Rows by machine, once nothing is waiting.
fn stored(plant: &Plant) -> String {
    plant.wait_until_drained();
    let count = plant.clickhouse.count();
    assert_eq!(count, Count::exactly(count.rows));
    let sql = format!("SELECT machine_id, count() FROM {TABLE} GROUP BY 1 ORDER BY 1");
    plant
        .clickhouse
        .query(&sql)
        .replace('\t', ": ")
        .replace('\n', ", ")
}

fn filtered_rows_are_counted_and_never_missing(mut plant: Plant) {
    let rules =
        json!([{"field": "machine.id", "equals": "cnc-1"}, {"subject": "opex.*.telemetry.cnc-2"}]);
    plant.daemon.set("drop", rules).start();
    plant.publish(400);
    assert_eq!(stored(&plant), "cnc-3: 100, cnc-4: 100");
    assert_eq!(plant.daemon.inspect()["filtered_rows"], 200);

    plant
        .daemon
        .set(
            "drop",
            json!([{"field": "machine.line", "equals": "cell-2"}]),
        )
        .restart();
    plant.publish(40);
    assert_eq!(
        stored(&plant),
        "cnc-1: 10, cnc-2: 10, cnc-3: 100, cnc-4: 100"
    );

    plant.daemon.unset("drop").restart();
    let found = plant
        .daemon
        .run(&["verify", "--json"])
        .expect_code(0)
        .json()["pipelines"][0]
        .take();
    assert_eq!(
        [
            &found["stored_rows"],
            &found["missing_rows"],
            &found["duplicate_rows"]
        ],
        [220, 0, 0]
    );
    assert_eq!(plant.daemon.metric("spool_filtered_rows_total"), 220.0);

    // A repair goes by the rules of the time too.
    plant.clickhouse.query(&format!("TRUNCATE TABLE {TABLE}"));
    plant.daemon.run(&["verify", "--repair"]).expect_code(0);
    assert_eq!(
        stored(&plant),
        "cnc-1: 10, cnc-2: 10, cnc-3: 100, cnc-4: 100"
    );
}

#[test]
fn verify_remembers_the_rules_for_rows_in_the_log() {
    filtered_rows_are_counted_and_never_missing(plant());
}

#[test]
fn verify_remembers_the_rules_for_rows_that_only_the_stream_has() {
    let mut plant = plant();
    plant.add_identity_columns();
    plant.daemon.set("spool.retain", "0s");
    filtered_rows_are_counted_and_never_missing(plant);
}

#[test]
fn a_batch_in_doubt_keeps_the_rules_that_it_was_planned_under() {
    let mut plant = plant();
    let proxy = plant.proxy();
    proxy.set(Fault::LoseReplyThenRefuse);
    plant.publish(100);
    plant
        .daemon
        .set(
            "drop",
            json!([{"field": "machine.line", "equals": "cell-1"}]),
        )
        .start();
    proxy.wait_for_faults(1);
    plant.wait_until_acknowledged();
    plant.daemon.kill();

    proxy.set(Fault::Pass);
    plant.daemon.unset("drop").start();
    // Under the spent token, the rows that were dropped would vanish uncounted.
    assert_eq!(stored(&plant), "cnc-3: 25, cnc-4: 25");
    assert_eq!(plant.daemon.inspect()["filtered_rows"], 50);
}
