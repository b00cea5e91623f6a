//! `spool dump`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::ops::RangeInclusive;

use spool_rig::{Message, Process, Telemetry, Value, json, wait_for};

use super::{PRIVATE, Piped, Site, proc_figure, refused_rows};
use crate::plant;

fn sequences(rows: &[Value]) -> Vec<u64> {
    rows.iter()
        .map(|row| row["sequence"].as_u64().unwrap())
        .collect()
}

fn range(range: RangeInclusive<u64>) -> Vec<u64> {
    range.collect()
}

#[test]
fn it_selects_by_sequence_time_and_subject() {
    let mut site = Site::new();
    site.daemon.start();
    (0..4).for_each(|_| site.publish(10));
    site.nats
        .publish([Message::new("opex.v1.telemetry.raw", *b"\xff\x00")]);
    site.publish(0);
    let dump = |args: &[&str]| {
        site.daemon
            .run(&[&["dump"], args].concat())
            .expect_code(0)
            .json_lines()
    };

    let all = dump(&[]);
    assert_eq!(sequences(&all), range(1..=41));
    let published = site.telemetry.message(6);
    assert_eq!(
        all[6]["payload"].as_str().unwrap().as_bytes(),
        published.payload
    );
    assert_eq!(all[6]["subject"], published.subject);
    assert_eq!(all[6]["headers"], json!({"Nats-Msg-Id": ["a-6"]}));
    assert_eq!(
        (all[40].get("payload"), &all[40]["payload_base64"]),
        (None, &json!("/wA="))
    );

    let time = |sequence: usize| all[sequence - 1]["timestamp"].as_str().unwrap();
    let cases: [(&[&str], _); 9] = [
        (
            &["--from-sequence", "8", "--to-sequence", "23"],
            range(8..=23),
        ),
        (
            &["--from-sequence", "10", "--to-sequence", "11"],
            range(10..=11),
        ),
        (&["--from-sequence", "42"], vec![]),
        (&["--since", time(11), "--until", time(31)], range(11..=30)),
        (&["--since", "1h"], range(1..=41)),
        (&["--until", "2001-01-01"], vec![]),
        (
            &["--subject", "opex.*.*.cnc-3", "--to-sequence", "12"],
            vec![3, 7, 11],
        ),
        (&["--subject", "opex.>"], range(1..=41)),
        (&["--subject", "opex.*"], vec![]),
    ];
    for (args, expected) in cases {
        assert_eq!(sequences(&dump(args)), expected, "{args:?}");
    }
    assert!(
        site.daemon
            .run(&["dump", "--since", "soon"])
            .expect_code(2)
            .stderr
            .contains("10m")
    );
}

#[test]
fn it_follows_rows_and_dead_letters_through_a_restart() {
    let mut plant = plant();
    plant
        .daemon
        .set("clickhouse.sink_batch.sink_batch_interval_ms", 20)
        .start();
    plant.publish(10);
    plant.nats.publish(refused_rows(1));
    plant.wait_until_drained();
    assert_eq!(
        plant.daemon.run(&["dump"]).expect_code(0).stdout,
        "",
        "delivered rows do not wait"
    );

    let followers = ["--all", "--dead"].map(|flag| {
        let mut follower = Process::new("dump");
        follower.start(plant.daemon.command(&["dump", "spool", "--follow", flag]));
        follower
    });
    let printed = |follower: &Process| -> Vec<Value> {
        follower
            .log()
            .lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect()
    };
    wait_for("what it has printed", range(1..=11), || {
        sequences(&printed(&followers[0]))
    });
    plant.publish(600);
    plant.daemon.restart();
    plant.nats.publish(refused_rows(2));

    wait_for("what it has printed", range(1..=613), || {
        sequences(&printed(&followers[0]))
    });
    wait_for("the dead letters", vec![11, 612, 613], || {
        sequences(&printed(&followers[1]))
    });
    let letter = &printed(&followers[1])[0];
    assert!(letter["payload"].as_str().unwrap().contains(PRIVATE));
    assert!(
        letter["error"].as_str().unwrap().contains("DateTime"),
        "{letter}"
    );
}

#[test]
fn it_holds_one_frame_at_a_time() {
    const ROWS: usize = 8_000;
    const ROW_KIB: usize = 8;
    let mut site = Site::new();
    site.daemon.set("spool.max_size", "16MiB").start();
    let row = Telemetry::run("a").message(0).subject;
    site.nats.publish(std::iter::repeat_n(
        Message::new(row, vec![b'x'; ROW_KIB << 10]),
        ROWS,
    ));
    site.publish(0);

    let mut dump = Piped::start(site.daemon.command(&["dump", "spool"]));
    let mut lines = BufReader::new(dump.0.stdout.take().unwrap()).lines();
    // It cannot end while more is left to print than a pipe holds.
    assert_eq!(lines.by_ref().take(ROWS - 100).count(), ROWS - 100);
    let status = fs::read_to_string(format!("/proc/{}/status", dump.0.id())).unwrap();

    let held_kib = proc_figure(&status, "VmHWM:") - proc_figure(&status, "RssFile:");
    assert!(
        held_kib < (ROWS * ROW_KIB / 3) as u64,
        "it held {held_kib} KiB"
    );
    assert_eq!(lines.count(), 100);
}
