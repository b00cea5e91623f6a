//! From just before a row is published until a SELECT has returned that counts it.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use spool_rig::{Load, Value, patience};

use crate::Options;
use crate::report::{Report, Samples, Target, figure};
use crate::rows::{Published, Shape};
use crate::site::{Site, Table, start_until_ready};

const ROWS_PER_SECOND: u64 = 1000;
const LOOK_EVERY: Duration = Duration::from_millis(15);
const DEFAULT_BATCH_INTERVAL_MS: f64 = 1000.0;

pub fn run(options: &Options, report: &mut Report) {
    let site = Site::new(&options.binary, 1, &Value::Null, Table::ExactlyOnce);
    let mut daemon = site.daemon([0]);
    start_until_ready(&mut daemon);
    let (published, (sent, sent_times)) = (Published::default(), mpsc::channel());
    let messages = Shape::Telemetry
        .messages(0, 1)
        .inspect(move |_| sent.send(Instant::now()).expect("we listen"));
    let load = Load::start(&site.nats, published.counting(messages), ROWS_PER_SECOND);

    // One pipeline delivers in order, so a count says which rows have come.
    let time = options.time.unwrap_or(Duration::from_secs(20));
    let (rows, started) = (time.as_secs().max(1) * ROWS_PER_SECOND, Instant::now());
    let (mut seen, mut waits_ms) = (0, Samples::default());
    while seen < rows {
        assert!(
            started.elapsed() < time + patience(),
            "gave up with {seen} of {rows} rows"
        );
        let stored = site.stored_rows();
        for sent in sent_times.iter().take((stored - seen) as usize) {
            waits_ms.push(sent.elapsed().as_secs_f64() * 1000.0);
        }
        seen = stored;
        std::thread::sleep(LOOK_EVERY);
    }
    load.stop();
    site.check_table(published.tally());

    let others = format!(
        "median {} ms, most {} ms",
        figure(waits_ms.median()),
        figure(waits_ms.max())
    );
    report.derived(
        "Publish to visible, p99, at 1,000 rows a second",
        (
            &others,
            &format!("the batch interval: {DEFAULT_BATCH_INTERVAL_MS} ms"),
        ),
        &Samples::one(waits_ms.quantile(0.99)),
        "ms",
        Target::AtMost(DEFAULT_BATCH_INTERVAL_MS + 300.0),
    );
}
