//! `catch_up: live_first`: how long a new reading takes while three days of backlog cross a thin
//! link.

use std::time::{Duration, Instant};

use spool_rig::{Fault, Load, Proxy, Value, wait_until};

use crate::Options;
use crate::report::{Report, Samples, Target, figure};
use crate::rows::{Published, Shape};
use crate::site::{Site, TABLE, Table, start_until_ready};

const ROWS_PER_SECOND: u64 = 4;
const BACKLOG_ROWS: u64 = 3 * 86_400 * ROWS_PER_SECOND;
const LINK_BYTES_PER_SECOND: u64 = 256_000 / 8;
const BATCH_INTERVAL_SECONDS: f64 = 1.0;

fn thin_link(cut_every: Option<Duration>) -> Fault {
    Fault::ThinLink {
        bytes_per_second: LINK_BYTES_PER_SECOND,
        delay: Duration::from_millis(100),
        cut_every,
    }
}

pub fn run(options: &Options, report: &mut Report) {
    let backlog_rows = options.rows.unwrap_or(BACKLOG_ROWS);
    let time = options.time.unwrap_or(Duration::from_mins(1));
    let site = Site::new(&options.binary, 1, &Value::Null, Table::ExactlyOnce);
    let (proxy, published) = (Proxy::before(&site.clickhouse), Published::default());
    let mut daemon = site.daemon([0]);
    daemon
        .set("clickhouse.url", proxy.url())
        .set("clickhouse.catch_up", "live_first");
    start_until_ready(&mut daemon);
    proxy.set(Fault::Refuse);
    site.nats
        .publish(published.counting(Shape::Telemetry.messages(0, 1).take(backlog_rows as usize)));
    wait_until("the backlog is on disk", || {
        site.acknowledged_rows(0, spool_rig::telemetry::CONSUMER) == backlog_rows
    });

    let load = Load::start(
        &site.nats,
        published.counting(Shape::Telemetry.messages(backlog_rows, 1)),
        ROWS_PER_SECOND,
    );
    proxy.set(thin_link(None));
    wait_until("the link is in use again", || site.stored_rows() > 0);
    let began = Instant::now();
    let (sent_bytes, stored_rows) = (proxy.traffic().bytes, site.stored_rows());
    let mut waits = Samples::default();
    while began.elapsed() < time {
        let (sequence, published_at) = (backlog_rows + load.published() + 1, Instant::now());
        let is_stored = format!("SELECT count() FROM {TABLE} WHERE nats_sequence = {sequence}");
        wait_until("a new reading is in the table", || {
            site.clickhouse.number(&is_stored) > 0
        });
        waits.push(published_at.elapsed().as_secs_f64());
        std::thread::sleep(Duration::from_millis(fastrand::u64(..1_500)));
    }
    let seconds = began.elapsed().as_secs_f64();
    let used = (proxy.traffic().bytes - sent_bytes) as f64 / seconds / LINK_BYTES_PER_SECOND as f64;
    let foreseen = daemon.inspect()["time_to_empty_seconds"]
        .as_f64()
        .expect("inspect says when the backlog will be gone");
    let at_this_pace = (backlog_rows - site.stored_rows()) as f64 * seconds
        / (site.stored_rows() - stored_rows) as f64;

    // The rest would take a quarter of an hour, so the link is widened after some cuts and kills.
    proxy.set(thin_link(Some(Duration::from_secs(5))));
    for _ in 0..5 {
        std::thread::sleep(Duration::from_millis(fastrand::u64(3_000..8_000)));
        daemon.kill();
        daemon.start();
    }
    proxy.set(Fault::Pass);
    load.stop();
    site.check_table(published.tally());

    let others = format!(
        "median {} s of {} readings",
        figure(waits.median()),
        waits.len()
    );
    report.derived(
        "A new reading behind three days of backlog, at worst",
        (
            &others,
            &format!("the batch interval: {BATCH_INTERVAL_SECONDS} s"),
        ),
        &Samples::one(waits.max()),
        "s",
        Target::AtMost(BATCH_INTERVAL_SECONDS + 5.0),
    );
    report.value(
        "The share of the link that was used",
        &Samples::one(used),
        "",
        Target::None,
    );
    report.ratio(
        "Until the backlog is gone",
        &Samples::one(foreseen),
        ("at the pace so far", &Samples::one(at_this_pace)),
        "s",
        Target::None,
    );
}
