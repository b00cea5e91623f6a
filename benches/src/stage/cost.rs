//! What quiet boxes cost their link and their ClickHouse, audits included, beside their bare
//! inserts.
//!
//! Two servers hold the table that `spool init` writes, with the same rows in it. The daemons fill
//! one. The other gets blocks of the same size and columns at the same times, and nothing else.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use spool_rig::{ClickHouse, Daemon, Load, Telemetry, Value};
use spool_wal::{put_string, put_varint};

use crate::Options;
use crate::ceiling::post::Poster;
use crate::meter::Meter;
use crate::report::{Report, Samples, Target, figure};
use crate::rows::{Published, Shape, Tally};
use crate::site::{self, Site, TABLE, Table};
use crate::usage::Usage;

const ROWS_PER_SECOND: u64 = 4;
const INTERVAL: Duration = Duration::from_secs(10);
/// The default of `spool.retain`.
const RETAIN: Duration = Duration::from_mins(10);
const OLD_ROWS: u64 = 20_000_000;
const OLD_STREAM: &str = "OLD";
const IDLE_WATCH: Duration = Duration::from_secs(20);

pub fn run(options: &Options, report: &mut Report) {
    let (count, retain) = (
        options.daemons,
        options.time.map_or(RETAIN, |time| time / 3),
    );
    let mut site = Site::new(&options.binary, count, &Value::Null, Table::Plain);
    let mut bare = ClickHouse::started();
    let sql = table_of_init(&Daemon::new(&options.binary));
    let pids = [&mut site.clickhouse, &mut bare].map(|server| {
        fill(server, &sql, options.rows.unwrap_or(OLD_ROWS), count);
        server.process().pid()
    });
    let cpu = || pids.map(|pid| Usage::of(pid).cpu.as_secs_f64());
    let before = cpu();
    sleep(IDLE_WATCH);
    let idle_cores = [0, 1].map(|side| (cpu()[side] - before[side]) / IDLE_WATCH.as_secs_f64());

    let (meter, published) = (Meter::before(&site.clickhouse), Published::default());
    let messages = published.counting(Shape::Telemetry.messages(0, count));
    let load = Load::start(&site.nats, messages, count * ROWS_PER_SECOND);
    let _daemons = site.start_quiet_daemons(count, INTERVAL, |daemon| {
        daemon
            .set("clickhouse.url", meter.url())
            .set("spool.retain", format!("{}s", retain.as_secs()));
    });
    let inserts = || {
        site.clickhouse
            .number("SELECT sum(value) FROM system.events WHERE event='MergeTreeDataWriterBlocks'")
    };
    let read = || {
        let counts = [
            meter.requests(),
            inserts(),
            meter.bytes(),
            published.tally().bytes,
        ];
        (counts.map(|count| count as f64), cpu())
    };
    let is_over = AtomicBool::new(false);
    let (before, after) = thread::scope(|scope| {
        scope.spawn(|| post_bare(&bare, count, &is_over));
        sleep(2 * INTERVAL);
        let before = read();
        sleep(3 * retain);
        let after = read();
        is_over.store(true, Ordering::Relaxed);
        (before, after)
    });
    load.stop();
    site.clickhouse
        .wait_for_rows(&new_rows(), published.tally().rows);
    assert_eq!(
        Tally::of_table(&site.clickhouse, &new_rows()),
        published.tally(),
        "not what was published"
    );

    let [requests, inserts, wire, payload] =
        std::array::from_fn(|index| after.0[index] - before.0[index]);
    let seconds = (3 * retain).as_secs_f64();
    let [ours, bare] =
        [0, 1].map(|side| (after.1[side] - before.1[side]) / seconds - idle_cores[side]);
    let mut ratio = |name, (ours, beside): (f64, f64), most| {
        let value = Samples::one(ours / beside);
        report.derived(
            name,
            (&figure(ours), &figure(beside)),
            &value,
            "",
            Target::AtMost(most),
        );
    };
    ratio(
        "A quiet fleet's requests, beside its inserts",
        (requests, inserts),
        1.5,
    );
    ratio(
        "Bytes on the wire, beside the payload",
        (wire, payload),
        0.4,
    );
    ratio(
        "ClickHouse's cores above idle, beside bare inserts",
        (ours, bare),
        1.3,
    );
}

fn table_of_init(daemon: &Daemon) -> String {
    let (database, table) = TABLE.split_once('.').expect("a name with its database");
    let args = [
        "init",
        "--config",
        "init.yaml",
        "--database",
        database,
        "--table",
        table,
    ];
    daemon.run_bare(&args).expect_code(0).stdout
}

fn new_rows() -> String {
    format!("(SELECT raw FROM {TABLE} WHERE nats_stream != '{OLD_STREAM}')")
}

/// With what the same fleet would have sent until now. The parts are merged, so that no merge is
/// owed.
fn fill(server: &ClickHouse, sql: &str, rows: u64, boxes: u64) {
    server.query("CREATE DATABASE IF NOT EXISTS opex");
    server.query(&format!("DROP TABLE IF EXISTS {TABLE} SYNC"));
    server.query(sql);
    let step_ns = 1_000_000_000 / (boxes * ROWS_PER_SECOND);
    server.query(&format!(
        "INSERT INTO {TABLE} (raw, nats_stream, nats_sequence, nats_timestamp, nats_spool) \
         SELECT concat('{{\"sequence\":', toString(number), '}}'), '{OLD_STREAM}', intDiv(number, {boxes}), \
         fromUnixTimestamp64Nano(toInt64({} - ({rows} - number) * {step_ns})), cityHash64(number % {boxes}) \
         FROM numbers({rows})",
        now_ns()
    ));
    server.query(&format!("OPTIMIZE TABLE {TABLE} FINAL"));
}

fn post_bare(server: &ClickHouse, boxes: u64, is_over: &AtomicBool) {
    let columns = "raw,nats_stream,nats_subject,nats_sequence,nats_timestamp,nats_spool";
    let (poster, started) = (Poster::of_columns(server, columns), Instant::now());
    for number in (0..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
        sleep(
            INTERVAL
                .mul_f64(number as f64 / boxes as f64)
                .saturating_sub(started.elapsed()),
        );
        poster.post(bare_block(number % boxes, number / boxes, boxes));
    }
}

/// The rows of one box's interval, as a compressed Native block.
fn bare_block(pipeline: u64, interval: u64, boxes: u64) -> Bytes {
    let rows = ROWS_PER_SECOND * INTERVAL.as_secs();
    let (telemetry, began_ns) = (Telemetry::run("a"), now_ns() - INTERVAL.as_nanos() as u64);
    let sequences = interval * rows..(interval + 1) * rows;
    let messages = Vec::from_iter(
        sequences
            .clone()
            .map(|at| telemetry.message(at * boxes + pipeline)),
    );
    let strings = |value: &dyn Fn(usize) -> Vec<u8>| {
        let mut column = Vec::new();
        (0..rows as usize).for_each(|row| put_string(&mut column, &value(row)));
        column
    };
    let numbers = |value: &dyn Fn(u64) -> u64| {
        Vec::from_iter((0..rows).flat_map(|row| value(row).to_le_bytes()))
    };
    let columns = [
        (
            "raw",
            "String",
            strings(&|row| messages[row].payload.to_vec()),
        ),
        (
            "nats_stream",
            "String",
            strings(&|_| site::stream(pipeline).into()),
        ),
        (
            "nats_subject",
            "String",
            strings(&|row| messages[row].subject.clone().into()),
        ),
        (
            "nats_sequence",
            "UInt64",
            numbers(&|row| sequences.start + row),
        ),
        (
            "nats_timestamp",
            "DateTime64(9)",
            numbers(&|row| began_ns + row * 1_000_000_000 / ROWS_PER_SECOND),
        ),
        ("nats_spool", "UInt64", numbers(&|_| pipeline)),
    ];
    let mut block = Vec::new();
    put_varint(&mut block, columns.len() as u64);
    put_varint(&mut block, rows);
    for (name, kind, values) in columns {
        put_string(&mut block, name.as_bytes());
        put_string(&mut block, kind.as_bytes());
        block.extend(values);
    }
    zstd::bulk::compress(&block, 1).expect("compress").into()
}

fn now_ns() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .expect("a clock after 1970")
        .as_nanos() as u64
}
