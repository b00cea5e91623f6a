//! An interest stream with `max_consumers: 1`. Its messages go with its consumer, and a guard has
//! no room.

use spool_rig::telemetry::{CONSUMER, STREAM, TABLE};
use spool_rig::{Load, NatsVersion, Plant, Value, json, wait_for};

use super::{quick_plant, wait_until_pulling};
use crate::on_each_nats_version;

on_each_nats_version!(
    a_restart_and_a_kill_under_load_lose_nothing,
    a_guard_that_was_left_in_the_slot_gives_up_its_messages_and_goes,
);

fn plant_with_one_slot(version: NatsVersion) -> Plant {
    let plant = quick_plant(version);
    plant.recreate_stream(&json!({"retention": "interest", "max_consumers": 1}));
    plant
}

fn consumer_names(plant: &Plant) -> Value {
    plant
        .nats
        .api(&format!("CONSUMER.NAMES.{STREAM}"), &Value::Null)["consumers"]
        .take()
}

/// Lets messages pile up that only the consumer keeps in the stream.
fn wait_for_more_messages(load: &Load) {
    let before = load.published();
    spool_rig::wait_until("more is published", || load.published() >= before + 200);
}

fn a_restart_and_a_kill_under_load_lose_nothing(version: NatsVersion) {
    let mut plant = plant_with_one_slot(version);
    plant.daemon.start();
    wait_until_pulling(&plant);
    let load = plant.load(1_000);
    plant.clickhouse.wait_for_rows(TABLE, 200);

    plant.daemon.stop();
    wait_for_more_messages(&load);
    plant.daemon.start();
    plant.clickhouse.wait_for_rows(TABLE, load.published());

    plant.daemon.kill();
    wait_for_more_messages(&load);
    plant.daemon.start();
    plant.clickhouse.wait_for_rows(TABLE, load.published());

    plant.wait_for_exactly(load.stop());
    plant.assert_no_loss_is_reported();
    assert_eq!(consumer_names(&plant), json!([CONSUMER]));
}

fn a_guard_that_was_left_in_the_slot_gives_up_its_messages_and_goes(version: NatsVersion) {
    let mut plant = plant_with_one_slot(version);
    // The first release made this one, and then found no room for its own.
    let guard = json!({
        "durable_name": format!("{CONSUMER}-guard"),
        "description": format!("keeps the messages of consumer {CONSUMER} while it is replaced"),
        "deliver_policy": "all",
        "ack_policy": "all",
        "max_deliver": -1,
        "max_ack_pending": 32_768,
    });
    plant.nats.create_consumer(STREAM, &guard);
    plant.publish(300);

    plant.daemon.start();

    plant.clickhouse.wait_for_exactly(300);
    wait_for("the list of consumers", json!([CONSUMER]), || {
        consumer_names(&plant)
    });
    wait_until_pulling(&plant);
    plant.publish(100);
    plant.wait_for_exactly(400);
    plant.assert_no_loss_is_reported();
}

#[test]
fn what_goes_in_a_swap_behind_a_filter_is_counted() {
    let mut plant = plant_with_one_slot(NatsVersion::Default);
    plant.nats.create_consumer(
        STREAM,
        &json!({"durable_name": CONSUMER, "ack_policy": "explicit"}),
    );
    plant
        .daemon
        .set("nats.subjects", json!(["opex.v1.telemetry.cnc-4"]));
    plant.publish(101);

    plant.daemon.start();

    plant.clickhouse.wait_for_exactly(25);
    // The last message was not ours, but one of ours that came in the swap would have left the same
    // gap.
    spool_rig::wait_until("the doubt is shown", || {
        plant.daemon.inspect()["possibly_expired_rows"].as_u64() > Some(0)
    });
}
