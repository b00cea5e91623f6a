//! Limits that the server puts on consumers, so that a consumer never is what the daemon asked for.

use spool_rig::{ClickHouse, Nats, NatsVersion, Plant, json};

use super::{consumer, quick_plant};
use crate::{on_each_nats_version, spool};

on_each_nats_version!(a_servers_own_limits_are_respected);

/// Takes many times what the limits allow at once, before and after a restart.
fn deliver_through_a_restart(plant: &mut Plant, version: NatsVersion) {
    plant.publish(500);
    plant.daemon.start();
    plant.wait_for_exactly(500);
    let before = consumer(plant);
    assert_eq!(before["config"]["max_ack_pending"], 100);

    plant.daemon.stop();
    plant.publish(500);
    plant.daemon.start();

    plant.wait_for_exactly(1_000);
    plant.assert_no_loss_is_reported();
    // Older servers cannot reset a consumer.
    if version == NatsVersion::Newest {
        assert_eq!(
            consumer(plant)["created"],
            before["created"],
            "the consumer was made again"
        );
    }
}

fn a_servers_own_limits_are_respected(version: NatsVersion) {
    let limits = "limits { max_ack_pending: 100, max_request_batch: 30 }";
    let nats = Nats::builder().version(version).jetstream(limits).start();
    let mut plant = Plant::with(spool(), nats, ClickHouse::started());
    plant.shorten_intervals();

    deliver_through_a_restart(&mut plant, version);

    assert_eq!(consumer(&plant)["config"]["max_batch"], 30);
}

#[test]
fn a_streams_consumer_limits_are_respected() {
    // They came with 2.10.
    for version in [NatsVersion::V2_10, NatsVersion::Newest] {
        println!("{version:?}");
        let mut plant = quick_plant(version);
        let limits = json!({"max_ack_pending": 100, "inactive_threshold": 3_600_000_000_000_u64});
        plant.recreate_stream(&json!({"consumer_limits": limits}));

        deliver_through_a_restart(&mut plant, version);
    }
}
