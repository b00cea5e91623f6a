//! How fast `spool replay` compares a stream with a table that lacks a few of its messages, beside
//! intake.

use std::process::Stdio;
use std::time::{Duration, Instant};

use super::course::{Course, Run};
use crate::Options;
use crate::report::{Report, Samples, Target};
use crate::rows::Shape;
use crate::site::{TABLE, Table, settle_disk};
use crate::usage::peak_memory_mib;

const WAYS: [(&str, Table, &[&str]); 3] = [
    ("Replay, by identity", Table::ExactlyOnce, &[]),
    ("Replay, by payload", Table::Deduplicated, &[]),
    (
        "Replay, by a key of two columns",
        Table::Deduplicated,
        &["--key", "machine_id,ts"],
    ),
];

pub fn run(options: &Options, report: &mut Report) {
    let course = Course::new(
        &options.binary,
        Shape::Telemetry,
        options.rows.unwrap_or(1_000_000),
        1,
    );
    let (mut intakes, mut rates, mut peaks) =
        (Vec::new(), <[Samples; 3]>::default(), Samples::default());
    for _ in 0..options.rounds.unwrap_or(3) {
        intakes.push(course.intake());
        for ((_, table, flags), rates) in WAYS.into_iter().zip(&mut rates) {
            course.drain(table);
            let lost = "JSONExtractUInt(raw, 'metadata', 'sequence') BETWEEN 5000 AND 6499";
            course.site.clickhouse.query(&format!(
                "ALTER TABLE {TABLE} DELETE WHERE {lost} SETTINGS mutations_sync = 1"
            ));
            course
                .site
                .clickhouse
                .query(&format!("OPTIMIZE TABLE {TABLE} FINAL"));
            let (seconds, peak) = replay(&course, flags);
            course.site.check_table(course.published);
            rates.push(course.published.rows as f64 / seconds);
            peaks.push(peak);
        }
    }
    for ((name, ..), rates) in WAYS.into_iter().zip(&rates) {
        report.ratio(
            name,
            rates,
            ("intake", &Run::rates(&intakes)),
            "rows/s",
            Target::AtLeast(0.5),
        );
    }
    report.value(
        "Peak memory of a replay",
        &Samples::one(peaks.max()),
        "MiB",
        Target::AtMost(64.0),
    );
}

/// Its seconds and its peak memory.
fn replay(course: &Course, flags: &[&str]) -> (f64, f64) {
    let mut commands = course.site.daemon([0]);
    commands
        .set("pipelines.p0.nats.consumer", "replay")
        .set("nats.start", "new");
    settle_disk();
    let (started, mut peak) = (Instant::now(), 0.0);
    let mut child = commands
        .command(&[&["replay"], flags].concat())
        .stdout(Stdio::null())
        .spawn()
        .expect("start spool");
    loop {
        if let Some(status) = child.try_wait().expect("wait for our own child") {
            assert!(status.success(), "the replay has failed");
            return (started.elapsed().as_secs_f64(), peak);
        }
        peak = peak_memory_mib(child.id()).unwrap_or(peak);
        std::thread::sleep(Duration::from_millis(20));
    }
}
