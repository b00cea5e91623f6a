//! A large backlog beside an empty spool, with neither in the page cache.
//!
//! The bulk is random bytes, which fill the disk soonest. The newest segments, which a start reads,
//! hold the plant's records.

use std::fs::File;
use std::time::Instant;

use spool_rig::telemetry::CONSUMER;
use spool_rig::{Daemon, json};

use crate::Options;
use crate::report::{Report, Samples, Target};
use crate::rows::{Published, Shape, Tally};
use crate::site::{self, Site, Table, settle_disk, start_until_ready};
use crate::usage::Usage;

const BULK_MESSAGE_BYTES: usize = 64 << 10;
/// Published at once. The stream keeps twice as much.
const STEP_MIB: u64 = 128;
/// Nearly two segments, so that the last is long.
const NEWEST_ROWS: u64 = 300_000;

pub fn run(options: &Options, report: &mut Report) {
    let stream = json!({"storage": "memory", "max_bytes": (2 * STEP_MIB) << 20});
    let site = Site::new(&options.binary, 2, &stream, Table::Plain);
    let (mut full, mut empty) = (site.daemon([0]), site.daemon([1]));
    let (published, filling_mib) = fill(&site, &mut full, options.backlog_mib);
    start_until_ready(&mut empty);
    empty.stop();

    let [mut with_backlog, mut without, mut inspect] = <[Samples; 3]>::default();
    let rounds = options.rounds.unwrap_or(5);
    for _ in 0..rounds {
        evict(&full);
        let started = Instant::now();
        let seen = full
            .command(&["inspect", "--json"])
            .arg(full.dir())
            .output()
            .expect("run spool inspect");
        inspect.push(started.elapsed().as_secs_f64() * 1000.0);
        let seen: spool_rig::Value = String::from_utf8_lossy(&seen.stdout).parse().expect("JSON");
        assert_eq!(
            seen["pipelines"][0]["backlog_rows"], published.rows,
            "the backlog is not what was published"
        );
    }
    for _ in 0..rounds {
        for (daemon, seconds) in [(&mut empty, &mut without), (&mut full, &mut with_backlog)] {
            evict(daemon);
            seconds.push(start_until_ready(daemon).as_secs_f64());
            daemon.stop();
        }
    }
    start_until_ready(&mut full);
    site.check_table(published);
    let peak = Usage::of(full.process().pid())
        .peak_memory_mib
        .max(filling_mib);

    let size = format!("{} MiB", options.backlog_mib);
    let from = (
        with_backlog.show("s"),
        format!("an empty spool: {}", without.show("s")),
    );
    let more = with_backlog.against(&without, |ours, empty| ours - empty);
    report.derived(
        &format!("Start-up with a backlog of {size}"),
        (&from.0, &from.1),
        &more,
        "s more",
        Target::AtMost(0.5),
    );
    report.value(
        "`spool inspect` on that backlog",
        &inspect,
        "ms",
        Target::AtMost(200.0),
    );
    report.value(
        "Peak memory, filling and draining it",
        &Samples::one(peak),
        "MiB",
        Target::AtMost(64.0),
    );
}

/// Returns what was published, and the daemon's peak memory in MiB.
fn fill(site: &Site, daemon: &mut Daemon, backlog_mib: u64) -> (Tally, f64) {
    daemon
        .set("spool.max_size", format!("{}MiB", backlog_mib + 1024))
        .set("clickhouse.enabled", false)
        .start();
    let published = Published::default();
    let publish = |shape: Shape, rows: u64| {
        site.nats.publish(
            published.counting(
                shape
                    .messages(published.tally().rows, 1)
                    .take(rows as usize),
            ),
        );
        site.nats
            .wait_until_acknowledged(&site::stream(0), CONSUMER);
    };
    for _ in 0..backlog_mib.div_ceil(STEP_MIB) {
        publish(
            Shape::Random(BULK_MESSAGE_BYTES),
            (STEP_MIB << 20) / BULK_MESSAGE_BYTES as u64,
        );
    }
    publish(Shape::Telemetry, NEWEST_ROWS);
    let peak = Usage::of(daemon.process().pid()).peak_memory_mib;
    daemon.stop();
    daemon.unset("clickhouse.enabled");
    (published.tally(), peak)
}

/// Drops a spool's segments from the page cache, as a reboot would.
fn evict(daemon: &Daemon) {
    settle_disk();
    for segment in ["p0", "p1"]
        .iter()
        .flat_map(|pipeline| daemon.segments(pipeline))
    {
        let file = File::open(segment).expect("open a segment");
        rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).expect("evict a segment");
    }
}
