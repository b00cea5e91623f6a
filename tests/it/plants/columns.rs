//! Typed columns, from the stream to the table. The mapping's own tests go through each type's
//! edges.

use spool_rig::telemetry::{IDENTITY_COLUMNS, STREAM};
use spool_rig::{Message, Plant, Value, json, wait_for};

use super::wait_for_condition;
use crate::manual::blocks;
use crate::plant;

fn create_table(plant: &mut Plant, columns: &str, mapping: Value) {
    plant.clickhouse.query(&format!(
        "CREATE TABLE opex.typed ({columns}, {}) ENGINE = MergeTree ORDER BY nats_sequence
         SETTINGS non_replicated_deduplication_window = 1000",
        IDENTITY_COLUMNS.join(", ")
    ));
    plant
        .daemon
        .set("clickhouse.sink_table", "typed")
        .set("clickhouse.columns", mapping);
}

fn publish<P: AsRef<str>>(plant: &Plant, payloads: impl IntoIterator<Item = P>) {
    let message = |payload: P| Message::new("opex.v1.telemetry.press-7", payload.as_ref());
    plant.nats.publish(payloads.into_iter().map(message));
}

fn stored(plant: &Plant, columns: &str) -> Vec<String> {
    let rows = plant.clickhouse.query(&format!(
        "SELECT {columns} FROM opex.typed ORDER BY nats_sequence"
    ));
    rows.lines().map(|row| row.replace('\t', " | ")).collect()
}

fn refusals(plant: &Plant) -> Vec<String> {
    let letters = plant
        .daemon
        .run(&["dump", "--dead"])
        .expect_code(0)
        .json_lines();
    letters
        .iter()
        .map(|letter| letter["error"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
fn each_value_is_stored_exactly_or_is_a_dead_letter_that_names_it() {
    let mut plant = plant();
    create_table(
        &mut plant,
        "load UInt8 DEFAULT 42, count Nullable(Int64), price Decimal(20, 4), state Enum8('off' = 0, 'on' = 1),
         batch UUID, tool LowCardinality(String), axes Array(Float64), tags Map(String, UInt16), extra JSON,
         machine String, nats_subject String, nats_stream String, nats_headers Map(String, String)",
        json!({
            "load": "spindle.load", "count": "count", "price": "price", "state": "state", "batch": ["@batch.id"],
            "tool": "tools.1", "axes": "axes", "tags": "tags", "extra": "extra",
            "machine": {"sql": "upper(splitByChar('.', subject)[-1])"},
        }),
    );
    plant.daemon.start();
    let full = r#"{"spindle": {"load": "9"}, "count": 9007199254740993, "price": 1234567890123456.7891,
        "state": "on", "@batch.id": "0b9e3c52-77aa-4d10-9f00-5a1c2e3d4f60", "tools": ["drill", "Fräser"],
        "axes": [0.1, -2e3], "tags": {"cell": 3}, "extra": {"a": {"b": true}}}"#;
    plant
        .nats
        .publish([Message::new("opex.v1.telemetry.press-7", full).header("Shift", "late")]);
    let refused = [
        (
            r#"{"spindle": {"load": 300}}"#,
            r#"column "load": not a UInt8: 300"#,
        ),
        (r#"{"count": 1.5}"#, r#"column "count": not an Int64: 1.5"#),
        (
            r#"{"state": "it's idle"}"#,
            r#"column "state": not in the Enum: it's idle"#,
        ),
        (
            r#"{"tags": {"cell": -1}}"#,
            r#"column "tags": not a UInt16: -1"#,
        ),
        ("load=9", "payload: not JSON: load=9"),
        ("[{}, {}]", "payload: not a JSON object: [{}, {}]"),
    ];
    publish(&plant, refused.map(|(payload, _)| payload));
    publish(
        &plant,
        ["{}", r#"{"spindle": {"load": null}, "count": null}"#],
    );
    plant.wait_until_drained();

    let defaults =
        r"42 | \N | 0 | off | 00000000-0000-0000-0000-000000000000 |  | [] | {} | {} | PRESS-7";
    assert_eq!(
        stored(&plant, "* EXCEPT ('nats_')"),
        [
            "9 | 9007199254740993 | 1234567890123456.7891 | on | 0b9e3c52-77aa-4d10-9f00-5a1c2e3d4f60 | Fräser | \
             [0.1,-2000] | {'cell':3} | {\"a\":{\"b\":true}} | PRESS-7",
            defaults,
            defaults,
        ]
    );
    assert_eq!(
        stored(
            &plant,
            "nats_sequence, nats_subject, nats_stream, nats_headers"
        )[0],
        "1 | opex.v1.telemetry.press-7 | OPEX_TELEMETRY | {'Shift':'late'}"
    );
    assert_eq!(refusals(&plant), refused.map(|(_, error)| error));
    plant.daemon.run(&["verify"]).expect_code(0);
}

#[test]
fn times_are_read_as_machines_write_them() {
    let read = [
        (r#""2026-03-04T05:06:07Z""#, "1772600767000000000"),
        (
            r#""2026-03-03T22:06:07.1234567-07:00""#,
            "1772600767123456700",
        ),
        (r#""2026-03-04 06:06:07""#, "1772600767000000000"),
        (r#""2026-03-04""#, "1772578800000000000"),
        (r#""2026-10-25T02:30:00+01:00""#, "1792891800000000000"),
        ("1772600767", "1772600767000000000"),
        (r#""1772600767250""#, "1772600767250000000"),
        ("1772600767123456789", "1772600767123456789"),
        ("1.772600767123456e15", "1772600767123456000"),
    ];
    let refused = [
        ("03/04/2026", "ambiguous date (write it as YYYY-MM-DD)"),
        (
            "2026-10-25 02:30:00",
            "ambiguous time (the clocks go back over it, so add its offset)",
        ),
        ("2026-03-29 02:30:00", "not a valid time"),
    ];
    let mut plant = plant();
    create_table(
        &mut plant,
        "time DateTime64(9, 'Europe/Berlin')",
        json!("by_name"),
    );
    plant.daemon.start();
    publish(
        &plant,
        refused.map(|(text, _)| json!({"time": text}).to_string()),
    );
    publish(
        &plant,
        read.map(|(json, _)| format!(r#"{{"time": {json}}}"#)),
    );
    plant.wait_until_drained();

    assert_eq!(
        stored(&plant, "toUnixTimestamp64Nano(time)"),
        read.map(|(_, nanoseconds)| nanoseconds)
    );
    assert_eq!(
        refusals(&plant),
        refused.map(|(text, cause)| format!(r#"column "time": {cause}: {text}"#))
    );
}

#[test]
fn a_mended_mapping_applies_to_the_backlog_and_to_dead_letters() {
    let reading = |percent: u32| json!({"percent": percent, "permille": percent * 10}).to_string();
    let mut plant = plant();
    create_table(&mut plant, "load UInt8", json!({"load": "permille"}));
    plant.daemon.start();
    publish(&plant, (30..35).map(reading));
    plant.wait_until_drained();
    assert_eq!(refusals(&plant).len(), 5);

    plant
        .daemon
        .set("clickhouse.columns", json!({"lode": "percent"}))
        .restart();
    publish(&plant, (35..100).map(reading));
    plant.wait_until_acknowledged();
    wait_for_condition(
        &plant.daemon,
        "default",
        "flusher",
        "paused",
        r#"has no column "lode""#,
    );
    plant
        .nats
        .api(&format!("STREAM.PURGE.{STREAM}"), &Value::Null);

    plant
        .daemon
        .set("clickhouse.columns", json!({"load": "percent"}))
        .restart();
    plant.daemon.run(&["dead", "retry"]).expect_code(0);
    plant.wait_until_drained();
    assert_eq!(
        stored(&plant, "load"),
        (30..100).map(|load| load.to_string()).collect::<Vec<_>>()
    );
    assert_eq!(plant.daemon.inspect()["dead_rows"], 0);
}

#[test]
fn the_recipes_give_the_rows_that_the_manual_shows() {
    let page = include_str!("../../../docs/columns.md");
    let recipes: Vec<_> = page.split("\n### ").skip(1).collect();
    assert_eq!(recipes.len(), 3);
    let mut plant = plant();
    plant
        .nats
        .create_stream(&json!({"name": "TELEMETRY", "subjects": ["plant.*"]}));
    for recipe in recipes {
        let [sql, yaml, payload, row] =
            ["sql", "yaml", "json", "text"].map(|kind| blocks(recipe, kind).next().unwrap());
        let table = sql.split_whitespace().nth(2).unwrap();
        plant.clickhouse.query(sql);
        let config = (yaml.replace("nats:\n", &format!("nats:\n  url: {}\n", plant.nats.url())))
            .replace(
                "clickhouse:\n",
                &format!("clickhouse:\n  url: {}\n", plant.clickhouse.url()),
            );
        let port = plant.daemon.port().to_string();
        plant
            .daemon
            .write_config(format!(
                "{config}spool: {{dir: spool}}\nmetrics: {{listen: '{port}'}}"
            ))
            .start();
        plant.nats.publish([Message::new("plant.lathe-4", payload)]);
        plant.clickhouse.wait_for_rows(table, 1);
        wait_for("the backlog", json!(0), || {
            plant.daemon.inspect()["backlog_rows"].take()
        });
        plant.daemon.stop();

        let stored = plant.clickhouse.query(&format!(
            "SELECT * EXCEPT ('nats_') FROM {table} FORMAT TSVRaw SETTINGS asterisk_include_materialized_columns = 1"
        ));
        assert_eq!(stored.replace('\t', " | "), row.trim_end());
    }
}
