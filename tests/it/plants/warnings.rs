//! What `check` says of set-ups that look right and are not.

use spool_rig::{Plant, Telemetry, json};

use crate::plant;
use crate::status::{hide_table, wait_for_status};

#[track_caller]
fn check(plant: &Plant, code: i32) -> String {
    plant.daemon.run(&["check"]).expect_code(code).stdout
}

#[test]
fn two_pipelines_that_would_store_a_message_twice() {
    let mut plant = plant();
    plant
        .daemon
        .set("pipelines.default", json!({}))
        .set("pipelines.one.nats.subjects", "opex.v1.telemetry.cnc-1");
    assert!(check(&plant, 0).contains("pipeline one takes the same messages"));
    plant
        .daemon
        .set("pipelines.default.nats.subjects", "opex.v1.telemetry.cnc-2");
    assert!(!check(&plant, 0).contains("stored twice"));
}

#[test]
fn a_spool_that_is_full() {
    let mut plant = plant();
    hide_table(&plant, true);
    plant.daemon.set("spool.max_size", "16MiB").start();
    assert!(!check(&plant, 1).contains("is full"));
    plant
        .nats
        .publish(Telemetry::run("a").with_noise(100_000).take(250));
    let status = wait_for_status(&plant.daemon, "/intake/state", "full");
    assert!(
        status["verdict"]["detail"]
            .as_str()
            .unwrap()
            .contains("The spool is full."),
        "{status}"
    );
    plant.daemon.stop();

    hide_table(&plant, false);
    assert!(check(&plant, 0).contains("WARNING disk       the spool is full"));
}

#[test]
fn a_native_port_in_the_url() {
    let mut plant = plant();
    // The library build listens on it only when told to.
    plant.clickhouse.try_query("SYSTEM START LISTEN TCP").ok();
    plant.daemon.set(
        "clickhouse.url",
        format!("http://{}", plant.clickhouse.tcp_port()),
    );
    assert!(check(&plant, 1).contains("this is its native port"));
}
