//! Several pipelines in one daemon.

use spool_rig::telemetry::{STREAM, table_sql};
use spool_rig::{Plant, Telemetry, Value, directory_bytes, json, wait_for};

use super::{status_of, wait_for_condition};
use crate::plant;

/// It reads the subject, and fills the table, of its own name.
fn add_pipeline(plant: &mut Plant, name: &str) {
    let pipeline = json!({
        "nats": {"subjects": format!("opex.v1.telemetry.{name}")},
        "clickhouse": {"sink_table": name},
    });
    plant.daemon.set(&format!("pipelines.{name}"), pipeline);
}

fn create_table(plant: &Plant, name: &str) {
    plant
        .clickhouse
        .query(&table_sql(&format!("opex.{name}"), &[]));
}

fn publish(plant: &Plant, name: &str, telemetry: Telemetry, rows: usize) {
    plant.nats.publish(
        telemetry
            .take(rows)
            .map(|message| message.to(format!("opex.v1.telemetry.{name}"))),
    );
}

#[track_caller]
fn wait_for_exactly(plant: &Plant, name: &str, rows: u64) {
    plant
        .nats
        .wait_until_acknowledged(STREAM, &format!("spool-{name}"));
    wait_for("the backlog", json!(0), || {
        status_of(&plant.daemon, name).unwrap()["backlog_rows"].take()
    });
    plant
        .clickhouse
        .wait_for_exactly_in(&format!("opex.{name}"), rows);
}

#[test]
fn one_of_twenty_fills_its_share_and_holds_up_no_other() {
    const SHARE_BYTES: u64 = 4 << 20;
    let mut plant = plant();
    let others: Vec<_> = (1..20).map(|number| format!("line{number}")).collect();
    for name in &others {
        add_pipeline(&mut plant, name);
        create_table(&plant, name);
    }
    add_pipeline(&mut plant, "stuck");
    plant.daemon.set("spool.max_size", 20 * SHARE_BYTES).start();

    publish(
        &plant,
        "stuck",
        Telemetry::run("stuck").with_noise(8 << 10),
        1_500,
    );
    wait_for_condition(&plant.daemon, "stuck", "flusher", "paused", "stuck");
    wait_for_condition(&plant.daemon, "stuck", "intake", "full", "");
    for name in &others {
        publish(&plant, name, Telemetry::run(name), 700);
    }
    for name in &others {
        wait_for_exactly(&plant, name, 700);
    }
    assert!(directory_bytes(&plant.daemon.dir().join("stuck")) <= SHARE_BYTES);
    assert!(plant.daemon.disk_bytes() <= 20 * SHARE_BYTES);
    let readiness = plant.daemon.get("/readyz");
    assert_eq!(readiness.status, 503);
    assert!(
        readiness.body.contains("stuck") && !readiness.body.contains("line1"),
        "{}",
        readiness.body
    );

    create_table(&plant, "stuck");
    wait_for_exactly(&plant, "stuck", 1_500);
    wait_for("/readyz", 200, || plant.daemon.get("/readyz").status);
    plant.daemon.stop();
}

#[test]
fn the_backlog_of_a_removed_pipeline_is_reported_and_kept() {
    let mut plant = plant();
    add_pipeline(&mut plant, "alarms");
    plant.daemon.start();
    publish(&plant, "alarms", Telemetry::run("a"), 250);
    plant.nats.wait_until_acknowledged(STREAM, "spool-alarms");
    plant.daemon.stop();
    plant
        .nats
        .api(&format!("STREAM.PURGE.{STREAM}"), &Value::Null);

    add_pipeline(&mut plant, "renamed");
    create_table(&plant, "renamed");
    plant.daemon.unset("pipelines.alarms").start();
    publish(&plant, "renamed", Telemetry::run("b"), 10);
    wait_for_exactly(&plant, "renamed", 10);

    let orphan = plant
        .daemon
        .run(&["inspect", "--json", "--pipeline", "alarms"])
        .json()["pipelines"][0]
        .take();
    assert_eq!(
        (&orphan["state"], &orphan["backlog_rows"]),
        (&json!("orphaned"), &json!(250))
    );
    assert_eq!(
        plant
            .daemon
            .metric(r#"spool_backlog_rows{pipeline="alarms""#),
        250.0
    );
    let check = plant.daemon.run(&["check"]).stdout;
    assert!(
        check.contains("alarms is not in the config, and holds 250 rows"),
        "{check}"
    );
    assert_eq!(
        plant
            .daemon
            .run(&["dump", "--pipeline", "alarms"])
            .expect_code(0)
            .json_lines()
            .len(),
        250
    );

    create_table(&plant, "alarms");
    add_pipeline(&mut plant, "alarms");
    plant.daemon.restart();
    wait_for_exactly(&plant, "alarms", 250);
}
