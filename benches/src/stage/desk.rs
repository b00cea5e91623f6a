//! How long `spool fleet` takes over a week of reports, one a minute, from a thousand boxes.

use std::time::Instant;

use spool_rig::{Value, json};

use crate::Options;
use crate::report::{Report, Samples, Target};
use crate::rows::Shape;
use crate::site::{Site, Table, start_until_ready};

const BOXES: u64 = 1_000;
/// Each of the first so many fell silent three hours before the one after it.
const SILENT_BOXES: u64 = 50;
const DAY_MINUTES: u64 = 1_440;

pub fn run(options: &Options, report: &mut Report) {
    let site = Site::new(&options.binary, 1, &Value::Null, Table::ExactlyOnce);
    let mut daemon = site.daemon([0]);
    daemon.set(
        "fleet",
        json!({"table": "opex.status", "every": "1h", "labels": {"plant": "leeds"}}),
    );
    site.clickhouse
        .query(&daemon.run(&["fleet", "--sql"]).expect_code(0).stdout);
    site.nats
        .publish(Shape::Telemetry.messages(0, 1).take(1_000));
    start_until_ready(&mut daemon);
    site.clickhouse.wait_for_rows("opex.status", 1);
    daemon.stop();

    // Copies of that real report. Its first number differs in each, as a real box's would.
    site.clickhouse.query(
        "CREATE TABLE opex.real ENGINE = Memory AS SELECT * FROM opex.status ORDER BY at DESC LIMIT 1",
    );
    site.clickhouse.query("TRUNCATE TABLE opex.status");
    let began = site.clickhouse.number("SELECT toUnixTimestamp(now())");
    for hours in (0..7 * 24).step_by(6) {
        site.clickhouse.query(&format!(
            "INSERT INTO opex.status WITH number % {BOXES} AS n, intDiv(number, {BOXES}) + {hours} * 60 AS ago
             SELECT real.* REPLACE (
                 toDateTime64({began} - ago * 60 - n * 0.06, 3) AS at, 'box-' || toString(n) AS box,
                 cityHash64(n, intDiv(ago + n * 7, 3 * {DAY_MINUTES})) AS run,
                 replaceOne(real.report, '\"at_ms\":1', '\"serial\":' || toString(number) || ',\"at_ms\":1') AS report)
             FROM numbers({BOXES} * 360) AS numbers, opex.real AS real WHERE n >= {SILENT_BOXES} OR ago >= ({SILENT_BOXES} - n) * 180"
        ));
    }
    spool_rig::wait_until("the merges have ended", || {
        site.clickhouse.number("SELECT count() FROM system.merges") == 0
    });

    let mut seconds = Samples::default();
    for _ in 0..options.rounds.unwrap_or(5) {
        let started = Instant::now();
        let output = daemon.run(&["fleet", "--json"]);
        seconds.push(started.elapsed().as_secs_f64());
        let boxes = output.json()["boxes"].as_array().map_or(0, Vec::len);
        assert_eq!(boxes as u64, BOXES, "it has not listed each box once");
    }
    let rows = format!(
        "{} reports",
        site.clickhouse.number("SELECT count() FROM opex.status")
    );
    let size = format!(
        "{} bytes each",
        site.clickhouse
            .number("SELECT length(report) FROM opex.real")
    );
    report.derived(
        "`spool fleet`, with 1,000 boxes",
        (&rows, &size),
        &seconds,
        "s",
        Target::AtMost(1.0),
    );
}
