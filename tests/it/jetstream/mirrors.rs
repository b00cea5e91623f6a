//! A mirror with a filter keeps its origin's sequences, so it has gaps where nothing was lost.

use spool_rig::telemetry::{CONSUMER, STREAM};
use spool_rig::{NatsVersion, Plant, Value, json, wait_for};

use super::quick_plant;
use crate::on_each_nats_version;

const MIRROR: &str = "MIRROR";

on_each_nats_version!(the_gaps_of_a_filtered_mirror_are_no_loss);

/// Publishes 100 records, of which the mirror takes 25, and waits until it has them.
fn publish_and_mirror(plant: &mut Plant) {
    let mirrored = |plant: &Plant| {
        plant.nats.stream_info(MIRROR)["state"]["messages"]
            .as_u64()
            .unwrap()
    };
    let before = mirrored(plant);
    plant.publish(100);
    wait_for("what the mirror holds", before + 25, || mirrored(plant));
}

#[track_caller]
fn expect_rows_and_no_loss(plant: &Plant, rows: u64) {
    plant.clickhouse.wait_for_exactly(rows);
    plant.nats.wait_until_acknowledged(MIRROR, CONSUMER);
    plant.assert_no_loss_is_reported();
}

fn the_gaps_of_a_filtered_mirror_are_no_loss(version: NatsVersion) {
    let mut plant = quick_plant(version);
    plant
        .daemon
        .set("nats.stream", MIRROR)
        .unset("nats.subjects");
    // The first machine has the origin's first sequence. The third has neither its first nor its
    // last.
    for (machine, starts_empty) in [("cnc-1", true), ("cnc-3", true), ("cnc-3", false)] {
        println!("{machine}; the mirror is empty at the first start: {starts_empty}");
        plant.start_over(&json!({}));
        let origin =
            json!({"name": STREAM, "filter_subject": format!("opex.v1.telemetry.{machine}")});
        plant
            .nats
            .create_stream(&json!({"name": MIRROR, "mirror": origin}));
        if starts_empty {
            plant.daemon.start();
            plant.nats.wait_until_acknowledged(MIRROR, CONSUMER);
            publish_and_mirror(&mut plant);
        } else {
            publish_and_mirror(&mut plant);
            plant.daemon.start();
        }
        expect_rows_and_no_loss(&plant, 25);

        plant.daemon.stop();
        publish_and_mirror(&mut plant);
        plant.daemon.start();
        expect_rows_and_no_loss(&plant, 50);

        plant.daemon.restart();
        publish_and_mirror(&mut plant);
        expect_rows_and_no_loss(&plant, 75);

        plant.daemon.stop();
        plant
            .nats
            .api(&format!("STREAM.DELETE.{MIRROR}"), &Value::Null);
    }
}
