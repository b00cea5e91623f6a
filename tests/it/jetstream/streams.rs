//! Streams of each kind, and streams that lose or change their past.

use spool_rig::telemetry::{STREAM, TABLE, stream_config};
use spool_rig::{
    ClickHouse, Nats, NatsVersion, Plant, Telemetry, Value, copy_directory, json, wait_for,
};

use super::{
    behind_its_back, publish_raw, quick_plant, stopped_behind_a_filter, wait_until_pulling,
};
use crate::{on_each_nats_version, spool};

on_each_nats_version!(
    each_retention_survives_a_kill_and_being_made_again,
    reused_sequences_are_new_messages_whatever_the_clock_says,
);

fn each_retention_survives_a_kill_and_being_made_again(version: NatsVersion) {
    let mut plant = quick_plant(version);
    plant.daemon.start();
    let mut published = 0;
    // Each new stream is longer or shorter than the one before it.
    for (retention, rows) in [
        ("limits", 300),
        ("workqueue", 100),
        ("interest", 400),
        ("limits", 50),
    ] {
        println!("{retention}");
        if published > 0 {
            plant.recreate_stream(&json!({"retention": retention}));
        }
        wait_until_pulling(&plant);
        plant.publish(rows);
        plant.nats.kill();
        plant.nats.start();
        plant.publish(rows);
        published += 2 * rows;
        plant.wait_for_exactly(published);
        // A kill brings acknowledged messages back, and on a work queue they must not pile up.
        if retention == "workqueue" {
            wait_for("what the stream keeps", json!(0), || {
                plant.nats.stream_info(STREAM)["state"]["messages"].take()
            });
        }
    }

    let facts = plant.daemon.inspect();
    assert_eq!(facts["losses"], json!([]), "{facts:#}");
    let has_warned = plant
        .daemon
        .log()
        .contains("this server cannot reset a consumer");
    assert_eq!(
        has_warned,
        version != NatsVersion::Newest,
        "{}",
        plant.daemon.log()
    );
}

/// Keeps the stream's messages as they are now, under `name`.
fn keep(plant: &mut Plant, name: &str) {
    plant.nats.stop();
    copy_directory(
        &plant.nats.messages_dir(STREAM),
        &plant.daemon.home().join(name),
    );
    plant.nats.start();
}

/// As after a power cut of NATS: the messages go back, and the consumer's ack floor does not.
fn go_back_to(plant: &mut Plant, name: &str) {
    plant.nats.stop();
    copy_directory(
        &plant.daemon.home().join(name),
        &plant.nats.messages_dir(STREAM),
    );
    plant.nats.start();
}

/// No test may set the clock. Messages that were stored early and are shown late look the same.
fn reused_sequences_are_new_messages_whatever_the_clock_says(version: NatsVersion) {
    let mut plant = quick_plant(version);
    plant.publish(900);
    keep(&mut plant, "a stream from long ago");
    plant.recreate_stream(&json!({}));
    plant.publish(200);
    keep(&mut plant, "a beginning");
    plant.publish(500);
    keep(&mut plant, "an early sequel");
    go_back_to(&mut plant, "a beginning");
    plant.publish(300);
    plant.daemon.start();
    plant.wait_for_exactly(500);

    println!("rolled back, to below the ack floor");
    go_back_to(&mut plant, "a beginning");
    plant.publish(150);
    plant.wait_for_exactly(650);

    println!("rolled back, with the clock set back");
    go_back_to(&mut plant, "an early sequel");
    plant.wait_for_exactly(1_150);

    println!("made again, with the clock set back");
    go_back_to(&mut plant, "a stream from long ago");
    plant.wait_for_exactly(2_050);

    plant.publish(10);
    plant.wait_for_exactly(2_060);
    assert_eq!(plant.daemon.inspect()["losses"], json!([]));
}

#[test]
fn a_rollback_deeper_than_the_messages_remembered_takes_only_what_is_new() {
    let mut plant = quick_plant(NatsVersion::Default);
    plant
        .daemon
        .set("clickhouse.sink_batch.sink_batch_rows", 50_000);
    plant.publish(2_000);
    keep(&mut plant, "a beginning");
    plant.publish(36_000);
    plant.daemon.start();
    plant.wait_for_exactly(38_000);

    go_back_to(&mut plant, "a beginning");
    plant.publish(100);
    plant.wait_for_exactly(38_100);
}

#[test]
fn messages_that_are_removed_untaken_are_counted_exactly() {
    let mut plant = quick_plant(NatsVersion::Default);
    plant.daemon.start();
    plant.publish(100);
    plant.wait_for_exactly(100);
    let limit = |plant: &Plant, key: &str, value: u64| {
        let mut config = stream_config();
        (config[key], config["duplicate_window"]) = (json!(value), json!(100_000_000));
        plant.nats.api(&format!("STREAM.UPDATE.{STREAM}"), &config);
    };

    println!("purged, and then pushed out by newer ones");
    behind_its_back(&mut plant, |plant| {
        plant.publish(70);
        plant
            .nats
            .api(&format!("STREAM.PURGE.{STREAM}"), &Value::Null);
        limit(plant, "max_msgs", 50);
        plant.publish(80);
    });
    assert_eq!(plant.wait_until_accounted_for(250)["expired_rows"], 100);

    println!("expired, with none to follow them");
    behind_its_back(&mut plant, |plant| {
        limit(plant, "max_age", 100_000_000);
        plant.publish(40);
        wait_for("what the stream keeps", json!(0), || {
            plant.nats.stream_info(STREAM)["state"]["messages"].take()
        });
        limit(plant, "max_msgs", 1_000);
    });
    assert_eq!(plant.wait_until_accounted_for(290)["expired_rows"], 140);

    plant.publish(10);
    plant.wait_for_exactly(160);
    plant.daemon.restart();
    let facts = plant.wait_until_accounted_for(300);
    assert_eq!(
        (&facts["expired_rows"], &facts["lost_rows"]),
        (&json!(140), &json!(0))
    );

    println!("purged from a stream that was made again");
    plant.recreate_stream(&json!({}));
    wait_until_pulling(&plant);
    behind_its_back(&mut plant, |plant| {
        plant.publish(20);
        plant
            .nats
            .api(&format!("STREAM.PURGE.{STREAM}"), &Value::Null);
    });
    wait_for("the count of expired rows", json!(160), || {
        plant.daemon.inspect()["expired_rows"].take()
    });
}

#[test]
fn behind_a_filter_removed_messages_are_an_upper_bound() {
    let mut plant = stopped_behind_a_filter();
    plant
        .nats
        .api(&format!("STREAM.PURGE.{STREAM}"), &Value::Null);
    plant.publish(100);
    plant.daemon.start();

    plant.wait_for_exactly(50);
    let facts = plant.daemon.inspect();
    assert_eq!(
        (&facts["expired_rows"], &facts["possibly_expired_rows"]),
        (&json!(0), &json!(100))
    );

    println!("in the middle of a connection");
    behind_its_back(&mut plant, |plant| {
        plant.publish(100);
        plant
            .nats
            .api(&format!("STREAM.PURGE.{STREAM}"), &Value::Null);
        plant.publish(100);
    });
    plant.wait_for_exactly(75);
    assert_eq!(plant.daemon.inspect()["possibly_expired_rows"], 200);
}

#[test]
fn intake_resumes_after_ten_kills_and_lame_duck_modes() {
    let nats = Nats::builder()
        .config("lame_duck_grace_period: \"50ms\"")
        .start();
    let mut plant = Plant::with(spool(), nats, ClickHouse::started());
    plant.shorten_intervals();
    plant.daemon.start();

    for round in 0..10 {
        plant.publish(100);
        plant.wait_until_acknowledged();
        plant.publish(100);
        if round % 2 == 0 {
            plant.nats.kill();
        } else {
            plant.nats.enter_lame_duck_mode();
            plant.nats.process().wait();
        }
        plant.nats.start();
    }

    plant.wait_for_exactly(2_000);
}

#[test]
fn neither_a_huge_message_nor_a_malformed_header_blocks_those_behind_it() {
    let nats = Nats::builder().config("max_payload: 8MB").start();
    let mut plant = Plant::with(spool(), nats, ClickHouse::started());
    plant.shorten_intervals();
    plant.daemon.start();

    for (round, retention) in [(1, "limits"), (2, "workqueue")] {
        plant.recreate_stream(&json!({"retention": retention}));
        plant.publish(10);
        let odd = Telemetry::run(retention);
        for (number, headers) in [
            (0, &b"NATS/1.0\r\nA: \xff\r\n\r\n"[..]),
            (1, b"NATS/1.0\r\nno colon\r\n\r\n"),
        ] {
            publish_raw(&plant, headers, &odd.message(number));
            plant.publish(10);
        }
        plant.nats.publish([odd.with_noise(6 << 20).message(2)]);
        plant.publish(10);
        plant.wait_for_exactly(round * 43);
    }
    assert_eq!(
        plant.clickhouse.number(&format!(
            "SELECT countIf(length(raw) > 6000000) FROM {TABLE}"
        )),
        2
    );
}
