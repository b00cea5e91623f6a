//! Consumers that were there before us, and consumers that someone meddles with.

use futures_util::StreamExt;
use spool_rig::telemetry::{CONSUMER, STREAM};
use spool_rig::{
    Daemon, NatsVersion, Plant, Value, async_nats, block_on, json, wait_for, wait_until,
};

use super::{behind_its_back, consumer, quick_plant, stopped_behind_a_filter, wait_until_pulling};
use crate::{on_each_nats_version, spool};

on_each_nats_version!(
    a_consumer_is_taken_over_at_its_ack_floor,
    a_consumer_that_is_meddled_with_is_put_right,
    a_consumer_whose_files_are_torn_is_replaced,
);

/// Receives `messages` as another program would.
fn pull(plant: &Plant, messages: usize) -> Vec<async_nats::Message> {
    let client = plant.nats.connection().unwrap();
    block_on(async {
        let inbox = client.new_inbox();
        let deliveries = client.subscribe(inbox.clone()).await.unwrap();
        let subject = format!("$JS.API.CONSUMER.MSG.NEXT.{STREAM}.{CONSUMER}");
        client
            .publish_with_reply(subject, inbox, messages.to_string().into())
            .await
            .unwrap();
        tokio::time::timeout(spool_rig::patience(), deliveries.take(messages).collect())
            .await
            .unwrap()
    })
}

fn acknowledge(plant: &Plant, messages: &[async_nats::Message]) {
    let client = plant.nats.connection().unwrap();
    for message in messages {
        block_on(client.request(message.reply.clone().unwrap(), "".into())).unwrap();
    }
}

fn a_consumer_is_taken_over_at_its_ack_floor(version: NatsVersion) {
    let mut plant = quick_plant(version);
    plant.publish(300);
    let config = json!({"durable_name": CONSUMER, "ack_policy": "explicit", "max_deliver": 1});
    plant.nats.create_consumer(STREAM, &config);
    acknowledge(&plant, &pull(&plant, 150)[..100]);

    plant.daemon.start();

    plant.wait_for_exactly(200);
    assert_eq!(plant.stored_once().first(), Some(&100));
    assert_eq!(consumer(&plant)["config"]["max_deliver"], -1);
}

fn a_consumer_that_is_meddled_with_is_put_right(version: NatsVersion) {
    let mut plant = quick_plant(version);
    plant.daemon.start();
    let delete = |plant: &Plant| {
        plant.nats.api(
            &format!("CONSUMER.DELETE.{STREAM}.{CONSUMER}"),
            &Value::Null,
        )
    };
    let mut published = 0;
    let mut go_on = |plant: &mut Plant| {
        plant.publish(100);
        published += 100;
        plant.wait_for_exactly(published);
        wait_until_pulling(plant);
    };
    go_on(&mut plant);

    println!("deleted");
    delete(&plant);
    go_on(&mut plant);

    for (setting, value) in [
        ("headers_only", json!(true)),
        ("filter_subject", json!("opex.v1.telemetry.cnc-4")),
    ] {
        println!("given {setting}");
        let mut config = consumer(&plant)["config"].take();
        config[setting] = value.clone();
        plant.nats.create_consumer(STREAM, &config);
        go_on(&mut plant);
        assert_ne!(consumer(&plant)["config"][setting], value);
    }
    assert_eq!(plant.daemon.inspect()["losses"], json!([]));
}

fn a_consumer_whose_files_are_torn_is_replaced(version: NatsVersion) {
    let mut plant = quick_plant(version);
    plant.daemon.start();
    plant.publish(100);
    plant.wait_for_exactly(100);

    plant.nats.stop();
    let files = plant
        .nats
        .messages_dir(STREAM)
        .with_file_name("obs")
        .join(CONSUMER);
    std::fs::write(files.join("meta.inf"), "").unwrap();
    std::fs::write(files.join("o.dat"), [0; 10]).unwrap();
    for published in [200, 300] {
        plant.nats.kill();
        plant.nats.start();
        plant.publish(100);
        plant.wait_for_exactly(published);
    }

    if version == NatsVersion::Newest {
        plant
            .daemon
            .wait_for_log(&format!("Delete streams/{STREAM}/obs/{CONSUMER}"));
        std::fs::remove_dir_all(files).unwrap();
        plant.daemon.restart();
        plant.publish(100);
        plant.wait_for_exactly(400);
    }
    assert!(consumer(&plant)["config"]["mem_storage"].is_null());
}

#[test]
fn messages_that_a_consumer_skips_or_gives_to_another_are_taken_all_the_same() {
    let mut plant = quick_plant(NatsVersion::Newest);
    plant.daemon.start();
    plant.publish(100);
    plant.wait_for_exactly(100);
    let reset = |plant: &Plant, sequence: u64| {
        plant.nats.api(
            &format!("CONSUMER.RESET.{STREAM}.{CONSUMER}"),
            &json!({"seq": sequence}),
        );
    };

    println!("reset to the beginning");
    reset(&plant, 1);
    plant.publish(100);
    plant.wait_for_exactly(200);

    println!("reset beyond the last message");
    behind_its_back(&mut plant, |plant| {
        plant.publish(100);
        reset(plant, 301);
    });
    plant.wait_for_exactly(300);

    println!("reset before its first delivery");
    plant.daemon.restart();
    wait_until_pulling(&plant);
    behind_its_back(&mut plant, |plant| {
        plant.publish(100);
        reset(plant, 351);
    });
    plant.wait_for_exactly(400);

    println!("emptied by another program");
    behind_its_back(&mut plant, |plant| {
        plant.publish(100);
        acknowledge(plant, &pull(plant, 100)[99..]);
    });
    plant.wait_for_exactly(500);

    println!("replaced by one whose every setting loses data");
    behind_its_back(&mut plant, |plant| {
        plant.publish(100);
        plant.nats.api(
            &format!("CONSUMER.DELETE.{STREAM}.{CONSUMER}"),
            &Value::Null,
        );
        let config = json!({
            "durable_name": CONSUMER, "deliver_policy": "new", "ack_policy": "none", "max_deliver": 1,
            "mem_storage": true, "inactive_threshold": 600_000_000_000_u64,
        });
        plant.nats.create_consumer(STREAM, &config);
        plant.publish(100);
    });
    plant.wait_for_exactly(700);
    let config = consumer(&plant)["config"].take();
    assert_eq!(
        (&config["ack_policy"], &config["max_deliver"]),
        (&json!("all"), &json!(-1))
    );
    assert!(
        config["mem_storage"].is_null() && config["inactive_threshold"].is_null(),
        "{config}"
    );
    assert_eq!(plant.daemon.inspect()["losses"], json!([]));
}

#[test]
fn the_consumer_of_another_spool_is_named_and_left_alone_until_it_is_taken_over() {
    let mut plant = quick_plant(NatsVersion::Default);
    plant.daemon.start();
    plant.publish(100);
    plant.wait_for_exactly(100);
    let before = consumer(&plant);

    let mut second = Daemon::new(spool());
    second.set(
        "nats",
        json!({"url": plant.nats.url(), "stream": STREAM, "consumer": CONSUMER}),
    );
    second.set(
        "clickhouse",
        json!({"url": plant.clickhouse.url(), "database": "opex", "sink_table": "telemetry"}),
    );
    second.start();
    let names_owner = |daemon: &Daemon, owner: &Daemon| {
        let answer = daemon.get("/readyz");
        answer.status == 503 && answer.body.contains(owner.dir().to_str().unwrap())
    };
    wait_until("the second names the first", || {
        names_owner(&second, &plant.daemon)
    });
    plant.publish(100);
    plant.wait_for_exactly(200);
    let after = consumer(&plant);
    assert_eq!(
        (&after["created"], &after["config"]),
        (&before["created"], &before["config"])
    );
    assert_eq!(second.inspect()["received_rows"], 0);

    second.stop();
    behind_its_back(&mut plant, |plant| {
        second.start_with(&["--take-over"]);
        wait_until_pulling(plant);
    });
    wait_until("the first names the second", || {
        names_owner(&plant.daemon, &second)
    });
    plant.publish(100);
    wait_for("what the second has delivered", json!(100), || {
        second.inspect()["delivered_rows"].take()
    });
    plant.wait_for_exactly(300);
}

#[test]
fn a_changed_filter_applies_from_the_present_position() {
    let mut plant = stopped_behind_a_filter();
    plant.daemon.unset("nats.subjects").start();

    plant.wait_for_exactly(125);
    assert_eq!(plant.daemon.inspect()["losses"], json!([]));
}
