//! The cap on the spool's size, and a backlog that outlives its config.

use spool_rig::telemetry::{CONSUMER, STREAM, TABLE};
use spool_rig::{ClickHouse, Fault, Nats, Plant, Telemetry, Value, json, wait_until};

use crate::{plant, spool};

const CAP_BYTES: u64 = 16 << 20;
/// Three times what fits.
const ROWS: u64 = 3_000;

fn small_plant() -> Plant {
    let mut plant = plant();
    plant.telemetry = Telemetry::run("a").with_noise(16 << 10);
    plant.shorten_intervals();
    plant.daemon.set("spool.max_size", "16MiB");
    plant
}

#[test]
fn a_full_spool_acknowledges_only_what_it_holds_and_shrinks_when_it_has_drained() {
    let mut plant = small_plant();
    plant.clickhouse.stop();
    plant.daemon.set("spool.retain", "0s").start();
    plant.publish(ROWS);
    wait_until("the spool is full", || {
        plant.daemon.inspect()["intake"]["state"] == "full"
    });

    plant.daemon.kill();
    let acknowledged =
        plant.nats.consumer_info(STREAM, CONSUMER).unwrap()["ack_floor"]["stream_seq"].as_u64();
    assert!(
        acknowledged <= plant.daemon.inspect()["backlog_rows"].as_u64()
            && acknowledged > Some(ROWS / 6)
    );
    assert!(plant.daemon.disk_bytes() <= CAP_BYTES);
    plant.daemon.start();
    plant.clickhouse.start();

    plant.wait_for_exactly(ROWS);
    wait_until("the spool has shrunk", || {
        plant.daemon.disk_bytes() < CAP_BYTES / 4
    });
}

#[test]
fn drop_oldest_counts_exactly_what_it_drops_and_spares_the_batch_in_doubt() {
    let mut plant = small_plant();
    let proxy = plant.proxy();
    proxy.set(Fault::LoseReplyThenRefuse);
    plant
        .daemon
        .set("clickhouse.sink_batch.on_full", "drop_oldest")
        .start();
    plant.publish(10);
    proxy.wait_for_faults(1);

    plant.publish(ROWS / 2 - 10);
    plant.daemon.kill();
    plant.daemon.start();
    plant.publish(ROWS / 2);
    plant.wait_until_acknowledged();
    assert!(plant.daemon.disk_bytes() <= CAP_BYTES);
    proxy.set(Fault::Pass);

    let facts = plant.wait_until_accounted_for(ROWS);
    let losses = facts["losses"].as_array().unwrap();
    assert!(
        losses.iter().all(|loss| loss["cause"] == "drop_oldest"),
        "{facts:#}"
    );
    let length = |loss: &Value| {
        loss["last"]["sequence"].as_u64().unwrap() + 1 - loss["first"]["sequence"].as_u64().unwrap()
    };
    assert_eq!(facts["lost_rows"], losses.iter().map(length).sum::<u64>());
    let stored = plant.stored_once();
    assert!(stored.contains(&0) && (ROWS - ROWS / 6..ROWS).all(|number| stored.contains(&number)));
    assert!((stored.len() as u64) < ROWS / 2, "{facts:#}");
}

#[test]
fn a_share_too_small_for_the_largest_message_is_named_before_one_comes() {
    let nats = Nats::builder().config("max_payload: 32MB").start();
    let mut plant = Plant::with(spool(), nats, ClickHouse::started());
    plant.shorten_intervals();
    plant.daemon.set("spool.max_size", "16MiB");
    let advice = "max_size of at least";
    let checked = plant.daemon.run(&["check"]);
    assert!(checked.stdout.contains(advice), "{checked:?}");
    plant.daemon.start();
    plant.daemon.wait_for_log(advice);

    plant.publish(10);
    plant.wait_for_exactly(10);
    plant
        .nats
        .publish([Telemetry::run("huge").with_noise(18 << 20).message(0)]);
    plant.publish(10);
    wait_until("the spool says what blocks it", || {
        plant.daemon.get("/readyz").body.contains("does not fit")
    });

    plant.daemon.set("spool.max_size", "128MiB").restart();
    plant.wait_for_exactly(21);
}

#[test]
fn a_segment_that_is_larger_than_a_lowered_share_does_not_stop_intake() {
    let mut plant = small_plant();
    plant.daemon.set("spool.max_size", "1GiB").start();
    plant.publish(10);
    plant.wait_for_exactly(10);

    let idle = json!({"consumer": "idle", "subjects": ["opex.v1.telemetry.idle"]});
    plant
        .daemon
        .set("pipelines.default.nats.consumer", CONSUMER)
        .set("pipelines.idle.nats", idle);
    plant.daemon.set("spool.max_size", "16MiB").restart();
    plant.publish(ROWS / 3);

    plant.wait_for_exactly(10 + ROWS / 3);
    assert!(plant.daemon.disk_bytes() <= CAP_BYTES);
}

#[test]
fn a_backlog_follows_a_new_server_table_batch_size_stream_and_cap() {
    let mut plant = small_plant();
    plant.clickhouse.stop();
    plant.daemon.set("spool.max_size", "64MiB").start();
    plant.publish(ROWS / 2);
    plant.wait_until_acknowledged();
    plant.daemon.kill();
    assert!(plant.daemon.disk_bytes() > CAP_BYTES);

    plant
        .nats
        .api(&format!("STREAM.DELETE.{STREAM}"), &Value::Null);
    plant
        .nats
        .create_stream(&json!({"name": "OTHER", "subjects": ["opex.>"]}));
    plant.publish(100);
    let other = ClickHouse::started();
    other.query("CREATE DATABASE opex");
    let table = format!("{TABLE}_v2");
    other.query(&spool_rig::telemetry::table_sql(&table, &[]));
    plant
        .daemon
        .set("nats.stream", "OTHER")
        .set("spool.max_size", "16MiB");
    plant
        .daemon
        .set("clickhouse.url", other.url())
        .set("clickhouse.sink_table", "telemetry_v2");
    plant
        .daemon
        .set("clickhouse.sink_batch.sink_batch_rows", 170)
        .start();

    other.wait_for_exactly_in(&table, ROWS / 2 + 100);
    wait_until("the spool is within its new cap", || {
        plant.daemon.disk_bytes() <= CAP_BYTES
    });
}
