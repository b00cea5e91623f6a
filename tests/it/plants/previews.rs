//! From a stream that spool has never seen to typed rows: `init --sample`, `preview` and `check`.

use spool_rig::telemetry::STREAM;
use spool_rig::{Message, Plant, json, wait_for};

use crate::plant;

const SUBJECT: &str = "opex.v1.telemetry.press-7";

/// Runs `init --sample`, its SQL and the daemon. Returns the rows, in order.
fn rows_by_sample(plant: &mut Plant, name: &str, payloads: &[&[u8]], columns: &str) -> String {
    plant
        .nats
        .create_stream(&json!({"name": name, "subjects": [format!("{name}.>")]}));
    plant.nats.publish(
        payloads
            .iter()
            .map(|payload| Message::new(format!("{name}.line-1.NDATA.press"), *payload)),
    );
    let path = plant.daemon.home().join(format!("{name}.yaml"));
    let dir = plant.daemon.home().join(name);
    let (nats, clickhouse) = (plant.nats.url(), plant.clickhouse.url());
    let init = format!(
        "init --sample 9 --stream {name} --table {name} --nats-url {nats} --clickhouse-url {clickhouse}"
    );
    let mut args = Vec::from_iter(init.split(' '));
    args.extend([
        "--config",
        path.to_str().unwrap(),
        "--dir",
        dir.to_str().unwrap(),
    ]);
    plant
        .clickhouse
        .query(&plant.daemon.run_bare(&args).expect_code(0).stdout);

    let config = std::fs::read_to_string(path)
        .unwrap()
        .replace("127.0.0.1:9464", &plant.daemon.port().to_string());
    plant.daemon.write_config(config).start();
    wait_for("the delivered messages", json!(payloads.len()), || {
        plant.daemon.inspect()["delivered_rows"].take()
    });
    assert_eq!(plant.daemon.inspect()["guarantee"], "exactly-once");
    plant.daemon.stop();
    plant
        .clickhouse
        .query(&format!(
            "SELECT {columns} FROM {name} ORDER BY nats_sequence, nats_item"
        ))
        .replace('\t', " | ")
}

#[test]
fn a_sample_is_enough_to_get_typed_rows_with_nothing_edited() {
    let mut plant = plant();
    let flat = br#"{"time": "2026-03-04T05:06:07Z", "a b": {"@id": "x"}, "null": true, "load": 3, "raw": [1], "id": 9007199254740993}"#;
    assert_eq!(
        rows_by_sample(
            &mut plant,
            "flat",
            &[flat],
            "time, a_b_id, `null`, load, toTypeName(load), message_raw, id"
        ),
        "2026-03-04 05:06:07.000000000 | x | true | 3 | Nullable(Float64) | [1] | 9007199254740993"
    );

    let columns = "timestamp, name, tags, field, value, value_number";
    let expected = "2026-03-04 05:06:07.000000000 | oven | {'cell':'a'} | celsius | 861.5 | 861.5\n\
                    2026-03-04 05:06:07.000000000 | oven | {'cell':'a'} | door | shut | \\N";
    let batch = br#"{"metrics": [{"fields": {"celsius": 861.5, "door": "shut"}, "name": "oven", "tags": {"cell": "a"}, "timestamp": 1772600767}]}"#;
    assert_eq!(
        rows_by_sample(&mut plant, "telegraf", &[batch], columns),
        expected
    );
    let line = zstd::encode_all(
        &b"oven,cell=a celsius=861.5,door=\"shut\" 1772600767000\n"[..],
        1,
    )
    .unwrap();
    assert_eq!(
        rows_by_sample(&mut plant, "influx", &[&line], columns),
        expected
    );

    // A timestamp, and one metric: the name `a`, Int8, and the bits of -1.
    let sparkplug = b"\x08\x01\x12\x08\x0a\x01a\x20\x01\x50\xff\x01";
    assert_eq!(
        rows_by_sample(
            &mut plant,
            "sparkplug",
            &[sparkplug],
            "group_id, node, device, timestamp, name, value_number"
        ),
        "line-1 | press |  | 1970-01-01 00:00:00.001000000 | a | -1"
    );
}

#[test]
fn a_preview_shows_rows_dead_letters_typos_and_unused_fields_and_stores_nothing() {
    let mut plant = plant();
    plant.clickhouse.query(
        "CREATE TABLE opex.typed (load UInt8, speed UInt8, line String, CONSTRAINT sane CHECK load != 13) ENGINE = Log",
    );
    let columns = json!({"load": "spindle.load", "speed": "spindle.sped", "line": {"sql": "upper(right(subject, 7))"}});
    plant
        .daemon
        .set("clickhouse.sink_table", "typed")
        .set("clickhouse.columns", columns);
    let payloads = [7, 300, 13].map(|load| {
        json!({"spindle": {"load": load, "speed": 1}, "note": "\u{1b}[2J"}).to_string()
    });
    plant.nats.publish(
        payloads
            .iter()
            .map(|payload| Message::new(SUBJECT, payload.as_str())),
    );

    let preview = plant
        .daemon
        .run(&["preview", "--json"])
        .expect_code(1)
        .json()["pipelines"][0]
        .take();
    assert_eq!(preview["rows"], json!([["7", "0", "PRESS-7"]]));
    assert_eq!(
        preview["dead_letters"][0],
        json!({"sequence": 2, "reason": "column \"load\": not a UInt8: 300"})
    );
    assert!(
        preview["dead_letters"][1]["reason"]
            .as_str()
            .unwrap()
            .contains("sane")
    );
    assert_eq!(preview["missing"][0]["nearest"], "spindle.speed");
    let check = plant.daemon.run(&["check"]).expect_code(0).stdout;
    assert!(
        check.contains("would be dead letters")
            && check.contains("the nearest path is spindle.speed"),
        "{check}"
    );
    assert_eq!(plant.clickhouse.number("SELECT count() FROM opex.typed"), 0);
    assert_eq!(plant.nats.stream_info(STREAM)["state"]["consumer_count"], 0);

    let file = plant.daemon.home().join("messages.jsonl");
    std::fs::write(&file, format!("\u{feff}{}\r\n\r\n", payloads[0])).unwrap();
    let text = plant
        .daemon
        .run(&["preview", file.to_str().unwrap()])
        .expect_code(0)
        .stdout;
    assert!(
        text.contains("1 message would become 1 row") && text.contains("ADD COLUMN `note` String"),
        "{text}"
    );

    plant.daemon.start();
    plant.wait_until_drained();
    let series = r#"spool_missing_fields_total{column="speed",pipeline="default"} 1"#;
    assert!(plant.daemon.get("/metrics").body.contains(series));
}

#[test]
fn a_bad_sql_is_named_by_its_column_with_the_names_in_scope() {
    let mut plant = plant();
    plant
        .clickhouse
        .query("CREATE TABLE opex.typed (a String, b String) ENGINE = Log");
    for (sql, words) in [
        ("upper(topic)", "topic"),
        ("uper(subject)", "uper"),
        ("upper(subject", "Syntax error"),
    ] {
        let columns = json!({"a": {"sql": "lower(subject)"}, "b": {"sql": sql}});
        plant
            .daemon
            .set("clickhouse.sink_table", "typed")
            .set("clickhouse.columns", columns);
        let said = plant.daemon.run(&["check"]).expect_code(1).stdout;
        let is_named = said.contains(r#"the sql of column "b""#)
            && said.contains("in scope are payload, subject");
        assert!(
            is_named && said.contains(words) && !said.contains("SELECT"),
            "{said}"
        );
    }
}

#[test]
fn the_recipe_names_sparkplug_aliases_from_their_births() {
    let mut plant = plant();
    // One metric each. A birth has the name, the alias and the datatype; data has only the alias.
    let birth = |time: u8, name: u8, datatype: u8| {
        [
            0x08, time, 0x12, 9, 0x0a, 1, name, 0x10, 7, 0x20, datatype, 0x50, 1,
        ]
    };
    let data = |time: u8| {
        [
            0x08, time, 0x12, 8, 0x10, 7, 0x50, 0xfe, 0xff, 0xff, 0xff, 0x0f,
        ]
    };
    rows_by_sample(
        &mut plant,
        "metrics",
        &[&birth(1, b'a', 3), &data(2), &birth(3, b'b', 7), &data(4)],
        "name",
    );
    plant.clickhouse.query(
        "ALTER TABLE metrics UPDATE message_type = 'NBIRTH' WHERE name != '' SETTINGS mutations_sync = 1",
    );

    let page = include_str!("../../../docs/decoding.md");
    plant.clickhouse.query(
        crate::manual::blocks(page, "sql")
            .find(|sql| sql.contains("named_metrics"))
            .unwrap(),
    );
    let rows = plant
        .clickhouse
        .query("SELECT name, number FROM named_metrics ORDER BY timestamp");
    assert_eq!(rows, "a\t1\na\t-2\nb\t1\nb\t4294967294");
}
