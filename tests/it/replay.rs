//! `spool replay`, counted in the table.

use std::process::Stdio;

use spool_rig::telemetry::{CONSUMER, IDENTITY_COLUMNS, STREAM, TABLE, table_sql};
use spool_rig::{
    Count, Fault, Message, NatsVersion, Plant, Telemetry, Value, json, rounds, wait_until,
};

use crate::status::{refused_rows, wait_for_status};
use crate::{on_each_nats_version, plant, plant_on};

on_each_nats_version!(the_first_users_loss_is_undone_by_key);

const KEY: [&str; 2] = ["--key", "machine_id,ts"];

/// The first pipeline's report.
#[track_caller]
fn replay(plant: &Plant, flags: &[&str], code: i32) -> Value {
    plant
        .daemon
        .run(&[&["replay", "--json"], flags].concat())
        .expect_code(code)
        .json()["pipelines"][0]
        .take()
}

fn counts(report: &Value) -> [u64; 3] {
    ["stored_rows", "missing_rows", "sent_rows"]
        .map(|field| report[field].as_u64().unwrap_or_else(|| panic!("{report}")))
}

#[track_caller]
fn assert_refuses(plant: &Plant, flags: &[&str], words: &str) {
    let (before, report) = (
        plant
            .clickhouse
            .number(&format!("SELECT count() FROM {TABLE}")),
        replay(plant, flags, 1),
    );
    assert!(
        report["error"]
            .as_str()
            .is_some_and(|error| error.contains(words)),
        "{report}"
    );
    assert_eq!(
        plant
            .clickhouse
            .number(&format!("SELECT count() FROM {TABLE}")),
        before
    );
}

/// Stores payloads as another writer would.
fn store(plant: &Plant, payloads: impl IntoIterator<Item = String>) {
    let rows = Vec::from_iter(
        payloads
            .into_iter()
            .map(|raw| json!({"raw": raw}).to_string()),
    );
    plant.clickhouse.query(&format!(
        "INSERT INTO {TABLE} (raw) FORMAT JSONEachRow\n{}",
        rows.join("\n")
    ));
}

fn payload(sequence: u64) -> String {
    String::from_utf8(Telemetry::run("a").message(sequence).payload.into()).unwrap()
}

/// An earlier sink has acknowledged `rows` messages, and stored those that `keeps`, with another
/// `source`.
fn after_an_old_sink(mut plant: Plant, rows: u64, keeps: impl Fn(&u64) -> bool) -> Plant {
    plant.publish(rows);
    let consumer = json!({"durable_name": CONSUMER, "ack_policy": "all", "deliver_policy": "by_start_sequence", "opt_start_seq": rows + 1});
    plant.nats.create_consumer(STREAM, &consumer);
    store(
        &plant,
        (0..rows)
            .filter(keeps)
            .map(|sequence| payload(sequence).replace("focas", "sink")),
    );
    plant.daemon.unset("clickhouse.sink_batch");
    plant
}

/// The daemon has delivered `rows` messages, and they have settled.
fn after_delivery(mut plant: Plant, rows: u64) -> Plant {
    plant
        .daemon
        .set("spool.retain", "0s")
        .set("clickhouse.sink_batch.sink_batch_interval_ms", 50)
        .start();
    plant.publish(rows);
    plant.wait_until_drained();
    plant
}

fn delete(plant: &Plant, condition: &str) {
    plant.clickhouse.query(&format!(
        "ALTER TABLE {TABLE} DELETE WHERE {condition} SETTINGS mutations_sync = 1"
    ));
}

fn the_first_users_loss_is_undone_by_key(version: NatsVersion) {
    let mut plant = after_an_old_sink(plant_on(version), 10_000, |sequence| {
        !(8_000..9_500).contains(sequence)
    });
    plant.daemon.start();
    plant.publish(200);
    plant.wait_for_exactly(8_700);
    let consumer = |plant: &Plant| {
        plant.nats.consumer_info(STREAM, CONSUMER).unwrap()["delivered"]["consumer_seq"].take()
    };
    let deliveries = consumer(&plant);

    assert_refuses(&plant, &[], "Give --key");
    assert_refuses(&plant, &["--key", "raw"], "Give another --key");
    assert_refuses(
        &plant,
        &["--key", "machine,ts"],
        "A key can be made of: raw, ts, machine_id",
    );
    assert_eq!(
        counts(&replay(&plant, &[&KEY[..], &["--dry-run"]].concat(), 0)),
        [8_500, 1_500, 0]
    );
    assert_eq!(plant.clickhouse.count().rows, 8_700);

    let report = replay(&plant, &KEY, 0);
    assert_eq!(
        (counts(&report), &report["daemon_rows"]),
        ([8_500, 1_500, 1_500], &json!(200))
    );
    plant.wait_for_exactly(10_200);
    assert_eq!(counts(&replay(&plant, &KEY, 0)), [10_000, 0, 0]);
    plant.wait_for_exactly(10_200);
    assert_eq!(consumer(&plant), deliveries);
    assert_eq!(plant.nats.stream_info(STREAM)["state"]["consumer_count"], 1);
}

#[test]
fn rows_with_an_identity_and_rows_without_share_a_table() {
    let mut plant = after_an_old_sink(plant(), 1_000, |sequence| sequence % 10 != 0);
    plant.add_identity_columns();
    plant.clickhouse.query(&format!(
        "ALTER TABLE {TABLE} ADD COLUMN stored_at DateTime DEFAULT now()"
    ));
    plant = after_delivery(plant, 100);
    delete(&plant, "nats_sequence > 1090");

    assert_refuses(&plant, &["--key", "stored_at"], "depends on now()");
    let report = replay(&plant, &KEY, 0);
    assert_eq!(
        (counts(&report), &report["compared_by"]),
        ([990, 110, 110], &json!("identity and key"))
    );
    assert_eq!(counts(&replay(&plant, &KEY, 0)), [1_100, 0, 0]);
    plant.wait_for_exactly(1_100);
}

#[test]
fn a_key_that_is_not_unique_is_counted() {
    let mut plant = plant();
    let message = |payload: &String| Message::new("opex.v1.telemetry.cnc-1", payload.clone());
    // Three alike, two that share only their key, and two more such that are both missing.
    let others = [1, 2].map(|sequence| payload(sequence).replace("focas", "opcua"));
    let published = [
        payload(0),
        payload(0),
        payload(0),
        payload(1),
        others[0].clone(),
        payload(2),
        others[1].clone(),
    ];
    plant.nats.publish(published.iter().map(message));
    store(&plant, [payload(0), payload(1)]);
    plant.daemon.set("nats.start", "new");

    let report = replay(&plant, &KEY, 1);
    assert_eq!(
        (counts(&report), &report["unchecked_rows"]),
        ([1, 4, 4], &json!(2))
    );
    // By payload the last two can be told apart.
    assert_eq!(counts(&replay(&plant, &[], 0)), [6, 1, 1]);
    let mut expected = published.map(String::into_bytes);
    expected.sort();
    assert_eq!(plant.clickhouse.payloads(TABLE), expected);
}

#[test]
fn it_leaves_out_what_is_the_daemons_and_what_was_left_out_on_purpose() {
    let mut plant = plant();
    plant.add_identity_columns();
    plant
        .daemon
        .set("drop", json!([{"subject": "opex.v1.telemetry.cnc-4"}]));
    plant.nats.publish(refused_rows(2));
    let mut plant = after_delivery(plant, 100);
    plant.daemon.run(&["dead", "drop", "--yes"]).expect_code(0);
    plant.nats.publish(refused_rows(1));
    wait_for_status(&plant.daemon, "/dead_rows", 1);

    plant
        .daemon
        .unset("drop")
        .set("spool.retain", "1h")
        .restart();
    plant.publish(10);
    plant.wait_for_exactly(85);
    plant.daemon.set("clickhouse.enabled", false).restart();
    plant.publish(20);
    plant.wait_until_acknowledged();
    plant.daemon.stop();
    plant.publish(30);
    // The first 40 rows are past this, and the table is empty.
    plant.clickhouse.query(&format!("TRUNCATE TABLE {TABLE}"));
    let ttl = "TTL if(nats_sequence <= 42, toDateTime('2000-01-01'), toDateTime('2100-01-01'))";
    plant
        .clickhouse
        .query(&format!("ALTER TABLE {TABLE} MODIFY {ttl}"));

    let report = replay(&plant, &[], 0);
    let others = [
        "dead_rows",
        "filtered_rows",
        "past_ttl_rows",
        "daemon_rows",
        "daemon_from_sequence",
    ];
    assert_eq!(
        others.map(|field| report[field].as_u64().unwrap()),
        [3, 25, 30, 10, 114],
        "{report}"
    );
    assert_eq!(counts(&report), [0, 45, 45]);
    plant.daemon.set("clickhouse.enabled", true).start();
    plant.wait_for_exactly(45 + 20 + 30);
}

#[test]
fn a_range_bounds_replay_and_verify_alike() {
    let plant = plant();
    plant.add_identity_columns();
    let plant = after_delivery(plant, 300);
    let time = |sequence| {
        let sql = format!(
            "SELECT toString(nats_timestamp, 'UTC') FROM {TABLE} WHERE nats_sequence = {sequence}"
        );
        plant.clickhouse.query(&sql) + "Z"
    };
    let times = [time(201), time(251)];
    delete(&plant, "nats_sequence % 10 = 0");
    let ranges = [
        ["--from-sequence", "101", "--to-sequence", "150"],
        ["--since", &times[0], "--until", &times[1]],
    ];
    for range in ranges {
        let verify = |code| {
            plant
                .daemon
                .run(&[&["verify", "--json"], &range[..]].concat())
                .expect_code(code)
                .json()["pipelines"][0]
                .take()
        };
        assert_eq!(
            [&verify(1)["stored_rows"], &verify(1)["missing_rows"]],
            [45, 5]
        );
        assert_eq!(counts(&replay(&plant, &range, 0)), [45, 5, 5]);
        assert_eq!(verify(0)["stored_rows"], 50);
    }
    plant.wait_for_exactly(280);
    plant
        .daemon
        .run(&["replay", "--from-sequence", "9", "--to-sequence", "1"])
        .expect_code(2);
}

#[test]
fn it_fills_a_new_table_with_split_rows_and_passes_over_what_does_not_fit() {
    let mut plant = plant();
    let identity = IDENTITY_COLUMNS.join(", ");
    plant.clickhouse.query(&format!(
        "CREATE TABLE opex.readings (n UInt32, {identity}, nats_item UInt32, CONSTRAINT small CHECK n < 5000)
         ENGINE = MergeTree ORDER BY n SETTINGS non_replicated_deduplication_window = 100"
    ));
    let message = |readings: Value| Message::new("opex.v1.telemetry.cnc-1", readings.to_string());
    let good = (0..1_000).map(|number| message(json!([{"n": number * 2}, {"n": number * 2 + 1}])));
    plant.nats.publish(
        [
            message(json!([{"n": 9_999}])),
            message(json!([{"n": "many"}])),
        ]
        .into_iter()
        .chain(good),
    );
    plant
        .daemon
        .set("nats.start", "new")
        .set("decode.split", "*");
    plant
        .daemon
        .set("clickhouse.sink_table", "readings")
        .set("clickhouse.columns", "by_name");

    let report = replay(&plant, &[], 1);
    assert_eq!(
        (counts(&report), &report["refused_rows"]),
        ([0, 1_000, 1_000], &json!(2))
    );
    assert_eq!(
        plant
            .clickhouse
            .query("SELECT count(), uniqExact(n), max(n) FROM opex.readings"),
        "2000\t2000\t1999"
    );

    // Nothing says under which rules a message was stored in part.
    plant
        .clickhouse
        .query("ALTER TABLE opex.readings DELETE WHERE n IN (0, 1, 2) SETTINGS mutations_sync = 1");
    let report = replay(&plant, &["--from-sequence", "3"], 1);
    assert_eq!(
        (counts(&report), &report["unchecked_rows"]),
        ([998, 1, 1], &json!(1))
    );
}

#[test]
fn it_refuses_where_it_cannot_tell_what_is_missing() {
    let mut plant = after_delivery(plant(), 10);
    plant.daemon.stop();
    delete(&plant, "1");

    let replacing = table_sql("opex.replacing", &[]).replace("MergeTree", "ReplacingMergeTree");
    plant.clickhouse.query(&replacing);
    plant.daemon.set("clickhouse.sink_table", "replacing");
    assert_refuses(&plant, &KEY, "does not keep rows");
    plant
        .clickhouse
        .query("CREATE TABLE opex.typed (source String) ENGINE = MergeTree ORDER BY ()");
    plant
        .daemon
        .set("clickhouse.sink_table", "typed")
        .set("clickhouse.columns", "by_name");
    assert_refuses(&plant, &[], "Give --key");
    plant
        .daemon
        .set("clickhouse.sink_table", "telemetry")
        .unset("clickhouse.columns");

    let (own, elsewhere) = (plant.daemon.dir(), plant.daemon.home().join("elsewhere"));
    plant.daemon.set("spool.dir", json!(elsewhere));
    assert_refuses(&plant, &[], "Run this on that box");
    plant.daemon.set("spool.dir", json!(own));

    // These have sequences that the daemon has passed, and yet it will take them.
    plant.recreate_stream(&json!({}));
    plant.publish(20);
    assert_refuses(&plant, &[], "no longer has the last message");
    plant.recreate_stream(&json!({"retention": "workqueue"}));
    assert_refuses(&plant, &[], "nothing to replay");
}

#[test]
fn it_waits_for_an_earlier_sink_to_be_stopped() {
    let plant = after_an_old_sink(plant(), 100, |sequence| *sequence < 90);
    let connection = plant.nats.connection().unwrap();
    let pull = format!("$JS.API.CONSUMER.MSG.NEXT.{STREAM}.{CONSUMER}");
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let deliveries = runtime.block_on(async {
        let deliveries = connection.subscribe("sink").await.unwrap();
        connection
            .publish_with_reply(pull, "sink", "1".into())
            .await
            .unwrap();
        deliveries
    });
    wait_until("the sink is pulling", || {
        plant.nats.consumer_info(STREAM, CONSUMER).unwrap()["num_waiting"] == 1
    });
    assert_refuses(&plant, &KEY, "Stop it first");
    // A subscription ends itself through the runtime.
    let _context = runtime.enter();
    drop(deliveries);
}

#[test]
fn a_key_that_matches_only_by_chance_sends_nothing() {
    let plant = after_an_old_sink(plant(), 1_000, |sequence| sequence % 100 == 0);
    let renamed = (0..1_000).filter(|sequence| sequence % 100 != 0);
    store(
        &plant,
        renamed.map(|sequence| payload(sequence).replace("cnc-", "CNC-")),
    );
    assert_refuses(
        &plant,
        &KEY,
        "10 have their key in opex.telemetry and 990 do not",
    );
}

#[test]
fn a_key_is_the_same_in_any_time_zone() {
    let mut plant = plant();
    plant.clickhouse.query(&format!(
        "ALTER TABLE {TABLE} ADD COLUMN local DateTime64(3) MATERIALIZED ts, ADD COLUMN none Nullable(UInt8) DEFAULT NULL"
    ));
    plant = after_an_old_sink(plant, 100, |sequence| *sequence >= 10);
    plant.daemon.set(
        "clickhouse.settings",
        json!({"session_timezone": "Asia/Kolkata"}),
    );
    assert_eq!(
        counts(&replay(&plant, &["--key", "machine_id,local,none"], 0)),
        [90, 10, 10]
    );
    plant.wait_for_exactly(100);
}

#[test]
fn rows_from_before_a_column_was_added_are_not_sent_again() {
    let mut plant = plant();
    let identity = IDENTITY_COLUMNS.join(", ");
    for (table, columns) in [
        ("plain", "n UInt32".to_owned()),
        ("split", format!("n UInt32, {identity}")),
    ] {
        plant.clickhouse.query(&format!(
            "CREATE TABLE opex.{table} ({columns}) ENGINE = MergeTree ORDER BY n"
        ));
    }
    plant
        .daemon
        .set("spool.retain", "0s")
        .set("clickhouse.columns", "by_name");
    plant
        .daemon
        .set("pipelines.plain.clickhouse.sink_table", "plain");
    let split = json!({"clickhouse": {"sink_table": "split"}, "decode": {"split": "all.*"}});
    plant.daemon.set("pipelines.split", split).start();
    let message = |n: u32| json!({"n": n, "all": [{"n": 1}, {"n": 2}]}).to_string();
    plant
        .nats
        .publish((0..50).map(|n| Message::new("opex.v1.telemetry.cnc-1", message(n))));
    plant.clickhouse.wait_for_rows("opex.plain", 50);
    plant.clickhouse.wait_for_rows("opex.split", 100);
    wait_until("all have settled", || {
        let status = plant.daemon.run(&["inspect", "--json"]).json();
        let is_settled =
            |pipeline: &Value| pipeline["backlog_rows"] == 0 && pipeline["unsettled_rows"] == 0;
        status["pipelines"]
            .as_array()
            .unwrap()
            .iter()
            .all(is_settled)
    });
    plant
        .clickhouse
        .query("ALTER TABLE opex.plain ADD COLUMN raw String");
    plant
        .clickhouse
        .query("ALTER TABLE opex.split ADD COLUMN nats_item UInt32");

    assert_refuses(
        &plant,
        &["--pipeline", "plain"],
        "before a column was added",
    );
    assert_eq!(
        replay(&plant, &["--pipeline", "split"], 1)["unchecked_rows"],
        50
    );
    let rows = plant
        .clickhouse
        .query("SELECT (SELECT count() FROM opex.plain), (SELECT count() FROM opex.split)");
    assert_eq!(rows, "50\t100");
}

#[test]
fn rows_that_were_dropped_for_room_come_back_among_other_writers_rows() {
    let mut plant = plant();
    store(&plant, [payload(0).replace("focas", "another box")]);
    plant
        .daemon
        .set("spool.max_size", "16MiB")
        .set("spool.retain", "0s");
    plant
        .daemon
        .set("clickhouse.sink_batch.on_full", "drop_oldest")
        .set("clickhouse.enabled", false)
        .start();
    plant
        .nats
        .publish(Telemetry::run("b").with_noise(100_000).take(300));
    plant.wait_until_acknowledged();
    plant.daemon.set("clickhouse.enabled", true).restart();
    plant.wait_until_drained();
    let lost = plant.daemon.inspect()["lost_rows"].as_u64().unwrap();
    assert!(lost > 0);
    assert_eq!(counts(&replay(&plant, &[], 0))[2], lost);
    plant.wait_for_exactly(301);
}

#[test]
fn rows_that_were_sent_lately_are_left_to_verify() {
    let mut plant = plant();
    plant.daemon.set("spool.retain", "10m").start();
    plant.publish(100);
    plant.wait_for_exactly(100);
    plant.daemon.stop();
    plant.clickhouse.query(&format!("TRUNCATE TABLE {TABLE}"));

    let said = plant.daemon.run(&["replay"]).expect_code(1).stdout;
    assert!(said.contains("100  not compared"), "{said}");
    assert!(said.contains("run `spool verify --repair`"), "{said}");
    plant.daemon.run(&["verify", "--repair"]).expect_code(0);
    plant.wait_for_exactly(100);
}

#[test]
fn a_range_that_was_not_compared_is_no_success() {
    let plant = after_delivery(plant(), 100);
    plant
        .nats
        .api(&format!("STREAM.PURGE.{STREAM}"), &json!({"seq": 51}));
    let report = replay(&plant, &["--from-sequence", "41", "--to-sequence", "60"], 1);
    assert_eq!(
        (counts(&report), &report["unchecked_rows"]),
        ([10, 0, 0], &json!(10))
    );
    for command in ["replay", "verify"] {
        plant
            .daemon
            .run(&[command, "--from-sequence", "500"])
            .expect_code(1);
    }
    let ttl = "ADD COLUMN stored_at DateTime DEFAULT now(), MODIFY TTL stored_at + INTERVAL 1 DAY";
    plant
        .clickhouse
        .query(&format!("ALTER TABLE {TABLE} {ttl}"));
    assert_refuses(&plant, &[], "Give --since");
}

#[test]
fn an_insert_that_outlives_its_replay_is_waited_for() {
    let mut plant = plant();
    plant.publish(10);
    plant.clickhouse.query(&format!("ALTER TABLE {TABLE} ADD COLUMN slow UInt8 DEFAULT sleepEachRow(0.25) + sleepEachRow(0.26) + sleepEachRow(0.27)"));
    plant.daemon.set("nats.start", "new");
    let mut first = plant
        .daemon
        .command(&["replay"])
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    wait_until("its insert runs", || {
        plant.clickhouse.number(
            "SELECT count() FROM system.processes WHERE query_id LIKE 'spool-%' AND query LIKE 'INSERT%'",
        ) > 0
    });
    assert_refuses(&plant, &[], "at work already");
    first.kill().unwrap();
    first.wait().unwrap();
    assert!(
        plant
            .daemon
            .run(&["verify", "--repair"])
            .expect_code(1)
            .stderr
            .contains("left an insert running")
    );

    replay(&plant, &[], 0);
    wait_until("no insert runs", || {
        plant
            .clickhouse
            .number("SELECT count() FROM system.processes WHERE query LIKE 'INSERT%'")
            == 0
    });
    assert_eq!(plant.clickhouse.count(), Count::exactly(10));
}

#[test]
fn kills_and_lost_replies_beside_a_daemon_with_a_backlog_double_nothing() {
    let kills = rounds(3);
    let rows = 4_000 * kills;
    let mut plant = after_an_old_sink(plant(), rows, |sequence| sequence % 2 == 0);
    plant
        .daemon
        .set("clickhouse.enabled", false)
        .set("spool.retain", "0s")
        .start();
    plant.publish(5_000);
    plant.wait_until_acknowledged();
    let proxy = plant.proxy();
    plant
        .daemon
        .set("clickhouse.enabled", true)
        .set("clickhouse.max_bytes_per_second", "20kB");
    plant
        .daemon
        .set("clickhouse.catch_up", "live_first")
        .restart();
    // The daemon keeps what it has started with.
    plant
        .daemon
        .unset("clickhouse.max_bytes_per_second")
        .set("clickhouse.sink_batch.sink_batch_rows", 100);
    let later = Telemetry::run("a").skip(rows as usize + 5_000);
    let load = spool_rig::Load::start(&plant.nats, later, 200);

    let replayed = || {
        plant.clickhouse.number(&format!("SELECT countIf(source = 'focas') FROM (SELECT JSONExtractString(raw, 'source') AS source FROM {TABLE} WHERE JSONExtractUInt(raw, 'metadata', 'sequence') < {rows})"))
    };
    for round in 0..kills {
        let before = replayed();
        let mut running = plant
            .daemon
            .command(&[&["replay"], &KEY[..]].concat())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        wait_until("it has sent some", || {
            replayed() > before || running.try_wait().unwrap().is_some()
        });
        if round % 3 == 1 {
            proxy.set(Fault::LoseReply);
            wait_until("a reply is lost", || {
                proxy.traffic().faults > round / 3 || running.try_wait().unwrap().is_some()
            });
        }
        running.kill().unwrap();
        running.wait().unwrap();
    }
    replay(&plant, &KEY, 0);
    plant.daemon.run(&["reload"]).expect_code(0);
    plant.wait_for_exactly(rows + 5_000 + load.stop());
}
