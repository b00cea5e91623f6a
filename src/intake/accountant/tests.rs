use std::path::Path;

use serde_json::{Value, json};

use super::*;
use crate::intake::missed::Vacant;

const SECOND_NS: i64 = 1_000_000_000;

/// It keeps `first..=last`, and its clock stands a second after the last.
fn stream(mut config: Value, first: u64, last: u64) -> StreamInfo {
    if config["mirror"].is_null() {
        config["subjects"] = json!(["a.*"]);
    }
    let state = json!({"first_seq": first, "last_seq": last, "messages": last + 1 - first});
    let stream = serde_json::from_value(json!({"config": config, "state": state})).unwrap();
    StreamInfo {
        now_ns: (last as i64 + 1) * SECOND_NS,
        ..stream
    }
}

fn message(sequence: u64) -> Identity {
    Identity {
        sequence: Sequence(sequence),
        timestamp_ns: sequence as i64 * SECOND_NS,
    }
}

/// For a log that ends with message `newest`.
fn accountant(subjects: &str, stream: &StreamInfo, newest: u64) -> Accountant {
    let yaml = format!("{{nats: {{stream: S{subjects}}}, clickhouse: {{sink_table: t}}}}");
    let config = config::parse(yaml.as_bytes(), Path::new("/"), &|_| None).unwrap();
    let missed = Missed {
        accounted: Sequence(newest),
        ..Missed::default()
    };
    Accountant::new(&config.pipelines[0].nats, &missed, message(newest), stream)
}

const ALL: &str = "";
const FILTERED: &str = ", subjects: [a.ours]";

/// Expired, and possibly expired.
fn counts(accountant: &mut Accountant, stream: &StreamInfo) -> (u64, u64) {
    accountant.count_gaps(stream, &[]);
    (
        accountant.missed.expired_rows,
        accountant.missed.possibly_expired_rows,
    )
}

#[test]
fn each_sequence_that_never_came_is_counted_once() {
    let stream = stream(json!({}), 20, 50);
    let mut accountant = accountant(ALL, &stream, 10);
    accountant.note_stream(&stream, 30);
    accountant.take(message(25), 25);
    accountant.note_stream(&stream, 25);
    accountant.take(message(26), 24);
    assert_eq!(counts(&mut accountant, &stream), (14, 0));
    assert_eq!(accountant.saved().len(), 1);
    assert!(!accountant.needs_saving());
}

#[test]
fn what_is_foreseen_leaves_out_the_deliveries_on_their_way_and_changes_nothing() {
    let stream = stream(json!({}), 40, 50);
    let accountant = accountant(ALL, &stream, 10);
    assert_eq!(
        accountant.preview(&stream, Sequence(15), 11).expired_rows,
        24
    );
    assert!(!accountant.needs_saving());
}

#[test]
fn gaps_from_before_the_first_start_are_no_loss_and_hide_none() {
    let stream = stream(json!({}), 1, 20);
    let mut accountant = accountant(ALL, &stream, 0);
    accountant.missed.vacant = Some(Vacant {
        count: 10,
        until: Sequence(20),
    });
    [1, 8]
        .into_iter()
        .for_each(|sequence| accountant.take(message(sequence), 0));
    assert_eq!(counts(&mut accountant, &stream), (0, 0));
    accountant.take(message(20), 0);
    assert_eq!(counts(&mut accountant, &stream), (7, 0));
    assert_eq!(accountant.missed.vacant, None);
}

#[test]
fn a_new_spool_begins_with_the_first_message_that_it_gets() {
    let stream = stream(json!({}), 14, 100);
    let mut accountant = accountant(ALL, &stream, 10);
    accountant.begin_by(Sequence(100));
    accountant.take(message(14), 86);
    assert_eq!(counts(&mut accountant, &stream), (0, 0));
    accountant.take(message(16), 84);
    assert_eq!(counts(&mut accountant, &stream), (1, 0));
}

#[test]
fn a_stream_that_has_gone_back_is_counted_from_its_new_history() {
    let stream = stream(json!({}), 1, 8);
    let mut accountant = accountant(ALL, &stream, 10);
    [6, 9]
        .into_iter()
        .for_each(|sequence| accountant.take(message(sequence), 0));
    assert_eq!(counts(&mut accountant, &stream), (2, 0));
}

#[test]
fn behind_a_filter_only_what_the_stream_has_removed_unseen_may_be_ours() {
    let mut accountant = accountant(FILTERED, &stream(json!({}), 1, 10), 10);
    accountant.note_stream(&stream(json!({}), 5, 30), 0);
    let later = stream(json!({}), 36, 50);
    accountant.take(message(50), 0);
    assert_eq!(counts(&mut accountant, &later), (0, 5));
}

#[test]
fn behind_a_filter_a_limit_for_each_subject_counts_only_when_we_are_that_far_behind() {
    let mut stream = stream(json!({"max_msgs_per_subject": 100}), 1, 1000);
    stream.state.num_deleted = 500;
    let mut accountant = accountant(FILTERED, &stream, 10);
    accountant.take(message(20), 3);
    assert_eq!(counts(&mut accountant, &stream), (0, 0));
    accountant.take(message(30), 99);
    assert_eq!(counts(&mut accountant, &stream), (0, 9));
}

#[test]
fn on_a_shared_queue_only_a_limit_that_reaches_the_gap_makes_it_doubtful() {
    for (limit, value, bound) in [
        ("max_msgs", 1000, 0),
        ("max_msgs", 30, 9),
        ("max_age", 1000 * SECOND_NS, 0),
        ("max_age", 30 * SECOND_NS, 9),
    ] {
        let stream = stream(json!({"retention": "workqueue", limit: value}), 20, 49);
        let mut accountant = accountant(FILTERED, &stream, 10);
        accountant.take(message(20), 0);
        assert_eq!(
            counts(&mut accountant, &stream),
            (0, bound),
            "{limit}: {value}"
        );
    }
}

#[test]
fn a_filtered_mirror_loses_nothing_by_its_gaps_until_it_is_purged() {
    let mirror = |first, last| stream(json!({"mirror": {"filter_subject": "a.ours"}}), first, last);
    let mut accountant = accountant(ALL, &mirror(1, 0), 0);
    [4, 8]
        .into_iter()
        .for_each(|sequence| accountant.take(message(sequence), 0));
    assert_eq!(counts(&mut accountant, &mirror(4, 8)), (0, 0));
    accountant.take(message(20), 0);
    assert_eq!(counts(&mut accountant, &mirror(20, 20)), (0, 11));
}

#[test]
fn on_a_shared_queue_a_clock_that_was_set_back_says_nothing_of_age() {
    for (last_second, possibly_expired) in [(40, 0), (5, 9)] {
        let mut stream = stream(
            json!({"retention": "interest", "max_age": 100 * SECOND_NS}),
            20,
            50,
        );
        stream.state.last_ts = jiff::Timestamp::from_second(last_second).unwrap();
        let mut accountant = accountant(FILTERED, &stream, 10);
        accountant.note_stream(&stream, 5);
        assert_eq!(counts(&mut accountant, &stream), (0, possibly_expired));
    }
}
