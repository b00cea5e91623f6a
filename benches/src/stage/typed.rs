//! A backlog into eight typed columns, beside ClickHouse parsing flat JSON and beside prepared
//! typed blocks.

use bytes::Bytes;
use spool_rig::{ClickHouse, block_on};

use super::course::{Course, Run};
use crate::Options;
use crate::report::{Report, Samples, Target};
use crate::rows::Shape;
use crate::site::{TABLE, TYPED_COLUMNS, Table};
use crate::usage::Usage;

const BODY_ROWS: u64 = 100_000;
const EXPECTED: &str = "opex.expected";
const RATE: &str = "rows/s";
const CPU: &str = "µs a row";

pub fn run(options: &Options, report: &mut Report) {
    let rows = options.rows.unwrap_or(2_000_000).next_multiple_of(4);
    let [mut clean, mut spoilt] = [Shape::Telemetry, Shape::QuarterBad].map(|shape| {
        let course = Course::new(&options.binary, shape, rows, 1);
        course.intake();
        parse_on_the_server(&course);
        course
    });
    let [flat, native] = ["JSONEachRow", "Native"]
        .map(|format| (format, bodies(&clean.site.clickhouse, rows, format)));

    let (mut runs, mut spoilt_runs) = (Vec::new(), Vec::new());
    let [mut flat_rates, mut server_cpu, mut native_cpu] = <[Samples; 3]>::default();
    for _ in 0..options.rounds.unwrap_or(5) {
        flat_rates.push(checked(&mut clean, |course| post(course, &flat)).0);
        let (run, cpu) = checked(&mut clean, |course| {
            course.drain_unchecked(Table::OnlyTyped, rows)
        });
        runs.push(run);
        server_cpu.push(cpu);
        native_cpu.push(checked(&mut clean, |course| post(course, &native)).1);
        spoilt_runs.push(
            checked(&mut spoilt, |course| {
                course.drain_unchecked(Table::OnlyTyped, rows / 4 * 3)
            })
            .0,
        );
    }
    let ours = Run::rates(&runs);
    report.ratio(
        "Drain into typed columns",
        &ours,
        ("posting flat JSON", &flat_rates),
        RATE,
        Target::AtLeast(1.0),
    );
    report.ratio(
        "ClickHouse's CPU",
        &server_cpu,
        ("for prepared blocks", &native_cpu),
        CPU,
        Target::AtMost(2.0),
    );
    report.value(
        "spool's CPU",
        &Run::each(&runs, |run| run.cpu_us_per_row),
        CPU,
        Target::AtMost(3.0),
    );
    let good = Run::rates(&spoilt_runs);
    report.ratio(
        "Good rows, with a quarter bad",
        &good,
        ("with none bad", &ours),
        RATE,
        Target::AtLeast(0.5),
    );
    let peak = Run::each(&[runs, spoilt_runs].concat(), |run| run.peak_memory_mib).max();
    report.value(
        "Peak memory with typed columns",
        &Samples::one(peak),
        "MiB",
        Target::AtMost(64.0),
    );
}

/// Makes the rows that must arrive with ClickHouse's own JSON functions.
fn parse_on_the_server(course: &Course) {
    course.drain(Table::Plain);
    let values = TYPED_COLUMNS.map(|(name, kind, path)| {
        let json = format!("JSONExtractString(raw, '{}')", path.replace('.', "', '"));
        match name {
            "ts" => format!("parseDateTime64BestEffortOrNull({json}, 3, 'UTC') AS ts"),
            _ => format!("CAST({json} AS {kind}) AS {name}"),
        }
    });
    course.site.clickhouse.query(&format!(
        "CREATE TABLE {EXPECTED} ENGINE = MergeTree ORDER BY sequence AS SELECT * REPLACE assumeNotNull(ts) AS ts \
         FROM (SELECT {} FROM {TABLE}) AS parsed WHERE parsed.ts IS NOT NULL SETTINGS precise_float_parsing = 1",
        values.join(", ")
    ));
    course
        .site
        .clickhouse
        .query(&format!("OPTIMIZE TABLE {EXPECTED} FINAL"));
}

/// Runs `fill` on an empty table. Returns its result, and the server's CPU for each row in
/// microseconds.
fn checked<T>(course: &mut Course, fill: impl FnOnce(&Course) -> T) -> (T, f64) {
    course.site.new_table(Table::OnlyTyped);
    let pid = course.site.clickhouse.process().pid();
    let before = Usage::of(pid).cpu;
    let result = fill(course);
    let cpu = (Usage::of(pid).cpu - before).as_secs_f64() * 1e6 / course.published.rows as f64;
    let digest = |table| {
        course
            .site
            .clickhouse
            .query(&format!("SELECT count(), sum(cityHash64(*)) FROM {table}"))
    };
    assert_eq!(
        digest(TABLE),
        digest(EXPECTED),
        "the table is not what was published"
    );
    (result, cpu)
}

fn bodies(clickhouse: &ClickHouse, rows: u64, format: &str) -> Vec<Bytes> {
    let body = |first| {
        let range = format!("sequence >= {first} AND sequence < {}", first + BODY_ROWS);
        request(
            clickhouse,
            &format!("SELECT * FROM {EXPECTED} WHERE {range} FORMAT {format}"),
            Bytes::new(),
        )
    };
    (0..rows).step_by(BODY_ROWS as usize).map(body).collect()
}

/// In rows a second.
fn post(course: &Course, (format, bodies): &(&str, Vec<Bytes>)) -> f64 {
    let insert = |body: &Bytes| {
        let settings = format!(
            "async_insert = 0, precise_float_parsing = 1, insert_deduplication_token = '{}'",
            fastrand::u64(..)
        );
        request(
            &course.site.clickhouse,
            &format!("INSERT INTO {TABLE} SETTINGS {settings} FORMAT {format}"),
            body.clone(),
        );
    };
    course.time_ceiling(
        || bodies.iter().for_each(insert),
        || course.site.stored_rows(),
    )
}

fn request(clickhouse: &ClickHouse, sql: &str, body: Bytes) -> Bytes {
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .build()
        .expect("an HTTP client");
    let url = reqwest::Url::parse_with_params(&clickhouse.url(), [("query", sql)]).expect("a URL");
    block_on(async {
        let request = client
            .post(url)
            .header("Content-Length", body.len())
            .body(body);
        let response = request.send().await.expect("ClickHouse answers");
        assert!(
            response.status() == 200,
            "ClickHouse says {:?}",
            response.text().await
        );
        response.bytes().await.expect("the answer is whole")
    })
}
