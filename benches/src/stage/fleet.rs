//! What many quiet boxes cost one ClickHouse, at each batch interval.

use std::thread::sleep;
use std::time::{Duration, Instant};

use spool_rig::{Load, Value};

use crate::Options;
use crate::report::{Report, Samples, figure};
use crate::rows::{Published, Shape};
use crate::site::{Site, Table};
use crate::usage::Usage;

const ROWS_PER_SECOND: u64 = 4;
const INTERVAL_SECONDS: [u64; 3] = [1, 5, 10];

pub fn run(options: &Options) {
    let mut report = Report::new(&[
        "Batch interval",
        "Daemons",
        "Inserts/s",
        "Other queries/s",
        "ClickHouse's cores",
        "Its CPU, ms a second for each box",
        "Most active parts",
        "Inserts delayed or refused",
        "Seconds of rows not yet stored",
    ]);
    for seconds in INTERVAL_SECONDS {
        measure(options, seconds, &mut report);
    }
    report.print();
}

fn measure(options: &Options, interval_seconds: u64, report: &mut Report) {
    let count = options.daemons;
    let mut site = Site::new(&options.binary, count, &Value::Null, Table::ExactlyOnce);
    let published = Published::default();
    let load = Load::start(
        &site.nats,
        published.counting(Shape::Telemetry.messages(0, count)),
        count * ROWS_PER_SECOND,
    );
    let _daemons = site.start_quiet_daemons(count, Duration::from_secs(interval_seconds), |_| {});
    sleep(Duration::from_secs(3));

    let pid = site.clickhouse.process().pid();
    let events = |names| {
        site.clickhouse.number(&format!(
            "SELECT sum(value) FROM system.events WHERE event IN ({names})"
        ))
    };
    // A daemon also tries empty inserts. They make no part, and count with the other queries.
    let read = || {
        let [parts, queries] =
            ["'MergeTreeDataWriterBlocks'", "'Query'"].map(|name| events(name) as f64);
        [parts, queries - parts, Usage::of(pid).cpu.as_secs_f64()]
    };
    let (before, started, mut parts) = (read(), Instant::now(), Samples::default());
    while started.elapsed() < options.time.unwrap_or(Duration::from_secs(30)) {
        parts.push(
            site.clickhouse
                .number("SELECT count() FROM system.parts WHERE active") as f64,
        );
        sleep(Duration::from_secs(2));
    }
    let (mut after, seconds) = (read(), started.elapsed().as_secs_f64());
    after[1] -= (parts.len() + 2) as f64; // Our own questions.
    let behind = load.published().saturating_sub(site.stored_rows());
    let [inserts, others, cores] =
        std::array::from_fn(|index| (after[index] - before[index]) / seconds);
    load.stop();
    site.check_table(published.tally());
    report.row(&[
        &format!("{interval_seconds} s"),
        &count,
        &figure(inserts),
        &figure(others),
        &figure(cores),
        &figure(cores * 1000.0 / count as f64),
        &parts.max(),
        &events("'DelayedInserts', 'RejectedInserts'"),
        &figure(behind as f64 / (count * ROWS_PER_SECOND) as f64),
    ]);
}
