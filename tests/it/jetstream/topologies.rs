//! Clusters, leaf nodes, and streams that copy other streams.

use spool_rig::telemetry::{CONSUMER, STREAM, SUBJECTS, TABLE, stream_config};
use spool_rig::{ClickHouse, Nats, NatsVersion, Plant, Value, json, wait_until_ok};

use super::quick_plant;
use crate::spool;

#[test]
fn a_cluster_loses_the_leader_of_the_stream_and_then_of_the_consumer() {
    let mut nodes = Nats::builder().start_cluster();
    let mut config = stream_config();
    config["num_replicas"] = json!(3);
    nodes[0].create_stream(&config);
    // The plant's own server stands by unused.
    let mut plant = quick_plant(NatsVersion::Default);
    plant
        .daemon
        .set("nats.url", json!(nodes.each_ref().map(|node| node.url())))
        .start();
    let mut published = 0;

    for leader_of in [
        format!("STREAM.INFO.{STREAM}"),
        format!("CONSUMER.INFO.{STREAM}.{CONSUMER}"),
    ] {
        nodes[0].publish(plant.telemetry.by_ref().take(200));
        plant.clickhouse.wait_for_exactly(published + 200);
        let leader = wait_until_ok("there is a leader, and every replica is current", || {
            let cluster = nodes[0].try_api(&leader_of, &Value::Null)?["cluster"].take();
            anyhow::ensure!(
                (0..2).all(|index| cluster["replicas"][index]["current"] == true),
                "{cluster}"
            );
            nodes
                .iter()
                .position(|node| cluster["leader"] == node.name())
                .ok_or(anyhow::anyhow!("{cluster}"))
        });
        nodes.swap(leader, 2);

        nodes[0].publish(plant.telemetry.by_ref().take(500));
        nodes[2].kill();
        nodes[0].publish(plant.telemetry.by_ref().take(300));
        published += 1_000;
        plant.clickhouse.wait_for_exactly(published);
        nodes[2].start();
    }

    nodes[0].wait_until_acknowledged(STREAM, CONSUMER);
    let facts = plant.daemon.inspect();
    assert_eq!(
        (&facts["received_rows"], &facts["losses"]),
        (&json!(published), &json!([]))
    );
}

#[test]
fn a_stream_that_sources_another_under_new_subjects_is_read_and_so_is_a_mirror() {
    let mut plant = quick_plant(NatsVersion::Newest);
    let renaming = json!([{"src": SUBJECTS, "dest": "site.{{wildcard(1)}}"}]);
    plant.nats.create_stream(
        &json!({"name": "SITE", "sources": [{"name": STREAM, "subject_transforms": renaming}]}),
    );
    plant
        .nats
        .create_stream(&json!({"name": "MIRROR", "mirror": {"name": STREAM}}));
    plant
        .clickhouse
        .query(&format!("CREATE TABLE opex.mirrored AS {TABLE}"));
    plant.daemon.set(
        "pipelines.site.nats",
        json!({"stream": "SITE", "subjects": ["site.*"]}),
    );
    let mirror = json!({"nats": {"stream": "MIRROR"}, "clickhouse": {"sink_table": "mirrored"}});
    plant.daemon.set("pipelines.mirror", mirror).start();

    for published in [300, 600] {
        if published > 300 {
            plant.nats.restart();
        }
        plant.publish(300);
        plant.clickhouse.wait_for_exactly(published);
        plant
            .clickhouse
            .wait_for_exactly_in("opex.mirrored", published);
    }
    for pipeline in plant.daemon.inspect_all()["pipelines"].as_array().unwrap() {
        assert_eq!(
            (&pipeline["received_rows"], &pipeline["losses"]),
            (&json!(600), &json!([]))
        );
    }
}

#[test]
fn a_leaf_node_is_read_through_its_hub_by_its_domain() {
    let (hub, leaf) = Nats::builder().start_hub_and_leaf("cell");
    let mut plant = Plant::with(spool(), leaf, ClickHouse::started());
    plant.shorten_intervals();
    plant
        .daemon
        .set("nats.url", hub.url())
        .set("nats.domain", "cell")
        .start();
    plant.publish(300);
    plant.wait_for_exactly(300);

    // The daemon's own connection never notices this.
    plant.publish(300);
    plant.nats.kill();
    plant.nats.start();
    plant.publish(300);

    plant.wait_for_exactly(900);
}
