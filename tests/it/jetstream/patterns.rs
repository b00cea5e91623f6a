//! `spool check` warns of a pattern in `nats.subjects` that can match nothing, and of no other.

use spool_rig::telemetry::{STREAM, SUBJECTS};
use spool_rig::{NatsVersion, Plant, json, wait_for};

use crate::{on_each_nats_version, plant_on};

const FIRST_MACHINE: &str = "opex.v1.telemetry.cnc-1";
const SECOND_MACHINE: &str = "opex.v1.telemetry.cnc-2";

on_each_nats_version!(
    a_pattern_is_held_against_the_subjects_and_the_messages_of_a_stream,
    a_pattern_is_held_against_the_filter_of_a_mirror,
);

/// What `check` warns of about NATS. A warning must not fail the command.
#[track_caller]
fn warnings(plant: &mut Plant, stream: &str, pattern: &str) -> Vec<String> {
    plant
        .daemon
        .set("nats.stream", stream)
        .set("nats.subjects", json!([pattern]));
    let report = plant.daemon.run(&["check", "--json"]).expect_code(0).json();
    let checks = report["pipelines"][0]["checks"].as_array().unwrap().iter();
    let warnings = checks.filter(|check| check["part"] == "nats" && check["result"] == "warning");
    warnings
        .map(|check| check["message"].as_str().unwrap().to_owned())
        .collect()
}

#[track_caller]
fn assert_warns(plant: &mut Plant, stream: &str, pattern: &str) {
    let warnings = warnings(plant, stream, pattern);
    assert!(
        warnings.iter().any(|warning| warning.contains(pattern)),
        "no word of {pattern}: {warnings:?}"
    );
}

#[track_caller]
fn assert_accepts(plant: &mut Plant, stream: &str, patterns: &[&str]) {
    for pattern in patterns {
        assert_eq!(warnings(plant, stream, pattern), [""; 0], "for {pattern}");
    }
}

#[track_caller]
fn wait_for_messages(plant: &Plant, stream: &str, messages: u64) {
    wait_for("what the stream holds", json!(messages), || {
        plant.nats.stream_info(stream)["state"]["messages"].take()
    });
}

fn a_pattern_is_held_against_the_subjects_and_the_messages_of_a_stream(version: NatsVersion) {
    const MISSPELT: &str = "opex.v1.telemetry.cnc_1";
    let mut plant = plant_on(version);

    println!("while it is empty, only its subjects tell");
    assert_warns(&mut plant, STREAM, "opex.v2.>");
    assert_warns(&mut plant, STREAM, "opex.v1.telemetry.*.spindle");
    assert_accepts(
        &mut plant,
        STREAM,
        &[SUBJECTS, "opex.>", FIRST_MACHINE, MISSPELT],
    );

    println!("once it holds messages");
    plant.publish(100);
    assert_warns(&mut plant, STREAM, MISSPELT);
    assert_accepts(
        &mut plant,
        STREAM,
        &[SUBJECTS, "opex.>", FIRST_MACHINE, "*.*.*.cnc-2"],
    );
}

fn a_pattern_is_held_against_the_filter_of_a_mirror(version: NatsVersion) {
    let mut plant = plant_on(version);
    let origin = json!({"name": STREAM, "filter_subject": FIRST_MACHINE});
    plant
        .nats
        .create_stream(&json!({"name": "MIRROR", "mirror": origin}));

    for published in [0, 100] {
        println!("after {published} messages");
        plant.publish(published);
        wait_for_messages(&plant, "MIRROR", published / 4);
        assert_warns(&mut plant, "MIRROR", SECOND_MACHINE);
        assert_accepts(&mut plant, "MIRROR", &[FIRST_MACHINE, SUBJECTS]);
    }
}

#[test]
fn a_pattern_is_held_against_the_subjects_that_a_source_is_given() {
    // Transforms came with 2.10.
    for version in [NatsVersion::V2_10, NatsVersion::Newest] {
        let mut plant = plant_on(version);
        let renaming = json!([{"src": SUBJECTS, "dest": "site.{{wildcard(1)}}"}]);
        let sources = json!([{"name": STREAM, "subject_transforms": renaming}]);
        plant
            .nats
            .create_stream(&json!({"name": "SITE", "sources": sources}));

        for published in [0, 100] {
            println!("{version:?}, after {published} messages");
            plant.publish(published);
            wait_for_messages(&plant, "SITE", published);
            assert_warns(&mut plant, "SITE", SUBJECTS);
            assert_accepts(&mut plant, "SITE", &["site.*", "site.cnc-1"]);
        }
    }
}
