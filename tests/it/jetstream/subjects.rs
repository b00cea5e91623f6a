//! `nats.subjects` names all that the stream takes, until the stream's own subjects change.

use spool_rig::telemetry::{STREAM, SUBJECTS};
use spool_rig::{Message, NatsVersion, Plant, Value, json};

use super::{behind_its_back, consumer, publish_raw, quick_plant, wait_until_pulling};
use crate::on_each_nats_version;

const OTHER: &str = "opex.v1.alarms";

on_each_nats_version!(
    a_subject_that_the_stream_gains_is_neither_stored_nor_missed,
    messages_of_a_subject_that_the_stream_once_had_are_neither_stored_nor_missed,
);

fn set_stream_subjects(plant: &Plant, subjects: &[&str]) {
    let mut config = plant.nats.stream_info(STREAM)["config"].take();
    config["subjects"] = json!(subjects);
    plant.nats.api(&format!("STREAM.UPDATE.{STREAM}"), &config);
}

fn publish_others_then_ours(plant: &mut Plant) {
    plant
        .nats
        .publish((0..7).map(|_| Message::new(OTHER, "{}")));
    plant.publish(10);
}

fn expect_only_ours(plant: &Plant, rows: u64) {
    plant.wait_for_exactly(rows);
    let facts = plant.daemon.inspect();
    assert_eq!(
        (&facts["received_rows"], &facts["losses"]),
        (&json!(rows), &json!([]))
    );
}

fn a_subject_that_the_stream_gains_is_neither_stored_nor_missed(version: NatsVersion) {
    let mut plant = quick_plant(version);
    plant.daemon.start();
    plant.publish(10);
    plant.wait_for_exactly(10);

    set_stream_subjects(&plant, &[SUBJECTS, OTHER]);
    publish_others_then_ours(&mut plant);
    expect_only_ours(&plant, 20);
}

fn messages_of_a_subject_that_the_stream_once_had_are_neither_stored_nor_missed(
    version: NatsVersion,
) {
    let mut plant = quick_plant(version);
    set_stream_subjects(&plant, &[SUBJECTS, OTHER]);
    plant.publish(10);
    // A delivery of this one would break the connection before intake saw its subject.
    publish_raw(
        &plant,
        b"NATS/1.0\r\nno colon\r\n\r\n",
        &Message::new(OTHER, "{}"),
    );
    publish_others_then_ours(&mut plant);
    set_stream_subjects(&plant, &[SUBJECTS]);

    plant.daemon.start();
    expect_only_ours(&plant, 20);
}

#[test]
fn a_subject_that_an_interest_stream_gains_and_nobody_wants_is_not_missed() {
    let mut plant = quick_plant(NatsVersion::Default);
    plant.recreate_stream(&json!({"retention": "interest"}));
    plant.daemon.start();
    wait_until_pulling(&plant);

    behind_its_back(&mut plant, |plant| {
        set_stream_subjects(plant, &[SUBJECTS, OTHER]);
        publish_others_then_ours(plant);
    });
    expect_only_ours(&plant, 10);
}

#[test]
fn nats_2_9_is_given_no_filter_that_it_does_not_need() {
    let mut plant = quick_plant(NatsVersion::V2_9);
    plant.publish(10);
    plant.daemon.start();
    plant.wait_for_exactly(10);
    assert_eq!(consumer(&plant)["config"]["filter_subject"], Value::Null);

    set_stream_subjects(&plant, &[SUBJECTS, OTHER]);
    publish_others_then_ours(&mut plant);
    plant.wait_for_exactly(20);
    assert_eq!(consumer(&plant)["config"]["filter_subject"], SUBJECTS);
}

#[test]
fn another_subjects_messages_neither_hide_a_loss_nor_add_to_it() {
    for retention in ["limits", "workqueue"] {
        let mut plant = quick_plant(NatsVersion::Default);
        plant.recreate_stream(&json!({"retention": retention}));
        set_stream_subjects(&plant, &[SUBJECTS, OTHER]);
        plant.publish(10);
        plant.daemon.start();
        plant.wait_for_exactly(10);
        plant.daemon.stop();

        // Sequences 11 to 20, then 28 to 37, then 45 to 54 are ours.
        plant.publish(10);
        publish_others_then_ours(&mut plant);
        publish_others_then_ours(&mut plant);
        set_stream_subjects(&plant, &[SUBJECTS]);
        for sequence in [15, 20, 30, 50] {
            plant.nats.api(
                &format!("STREAM.MSG.DELETE.{STREAM}"),
                &json!({"seq": sequence}),
            );
        }
        plant.daemon.start();

        plant.wait_for_exactly(36);
        assert_eq!(plant.daemon.inspect()["expired_rows"], 4, "{retention}");
    }
}
