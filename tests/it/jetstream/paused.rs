//! A consumer that someone has paused looks merely idle, unless the daemon says otherwise.

use anyhow::ensure;
use spool_rig::telemetry::STREAM;
use spool_rig::{NatsVersion, Plant, Value, json, wait_for, wait_until_ok};

use super::quick_plant;

/// Unlike the usual name, this one is in no message by chance.
const CONSUMER: &str = "line-seven";

#[track_caller]
fn wait_until_shown_as_paused(plant: &Plant) {
    wait_until_ok("the pause is shown, with the consumer's name", || {
        let facts = plant.daemon.inspect();
        let reason = facts["intake"]["reason"].as_str().unwrap_or_default();
        ensure!(
            facts["state"] == "paused" && reason.contains(CONSUMER),
            "intake is {}",
            facts["intake"]
        );
        Ok(())
    });
    assert_eq!(plant.daemon.get("/readyz").status, 503);
}

#[test]
fn a_paused_consumer_is_named_and_left_alone_until_it_is_resumed() {
    let mut plant = quick_plant(NatsVersion::Newest);
    plant.daemon.set("nats.consumer", CONSUMER).start();
    plant.publish(100);
    plant.clickhouse.wait_for_exactly(100);
    let pause = format!("CONSUMER.PAUSE.{STREAM}.{CONSUMER}");

    plant
        .nats
        .api(&pause, &json!({"pause_until": "2099-01-01T00:00:00Z"}));
    let paused = plant.nats.consumer_info(STREAM, CONSUMER).unwrap();
    plant.publish(100);
    wait_until_shown_as_paused(&plant);

    plant.daemon.restart();
    wait_until_shown_as_paused(&plant);
    let now = plant.nats.consumer_info(STREAM, CONSUMER).unwrap();
    assert_eq!(now["paused"], true);
    assert_eq!(
        (&now["created"], &now["config"]),
        (&paused["created"], &paused["config"])
    );
    assert_eq!(plant.clickhouse.count().rows, 100);

    plant.nats.api(&pause, &Value::Null);
    plant.clickhouse.wait_for_exactly(200);
    wait_for("the status of /readyz", 200, || {
        plant.daemon.get("/readyz").status
    });
    plant.assert_no_loss_is_reported();
}

#[test]
fn what_expires_behind_a_paused_consumer_is_shown_before_it_is_resumed() {
    let mut plant = quick_plant(NatsVersion::Newest);
    plant.recreate_stream(&json!({"max_msgs": 500}));
    plant.daemon.set("nats.consumer", CONSUMER).start();
    plant.publish(100);
    plant.clickhouse.wait_for_exactly(100);
    let pause = format!("CONSUMER.PAUSE.{STREAM}.{CONSUMER}");
    plant
        .nats
        .api(&pause, &json!({"pause_until": "2099-01-01T00:00:00Z"}));
    wait_until_shown_as_paused(&plant);

    plant.publish(2_000);

    let expired_rows = || plant.daemon.inspect()["expired_rows"].as_u64();
    wait_for("the expired rows", Some(1_500), expired_rows);
    plant.nats.api(&pause, &Value::Null);
    plant.clickhouse.wait_for_exactly(600);
    assert_eq!(expired_rows(), Some(1_500));
}
