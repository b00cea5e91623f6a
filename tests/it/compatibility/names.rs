//! The names that users' scripts rely on, as the binary shows them, against
//! `tests/fixtures/names.txt`.

use std::collections::BTreeSet;
use std::fs;

use spool_rig::{Daemon, Plant, Value, json, wait_until};

use super::files::{FIXTURES, plant_with, publish};
use super::{fixtures_dir, is_recording};
use crate::spool;

type Names = BTreeSet<String>;

#[test]
fn no_command_flag_key_field_or_metric_changes_unnoticed() {
    let mut names = config_keys();
    add_commands(&mut names, &Daemon::new(spool()), &[]);
    add_fields_and_metrics(&mut names);

    let file = fixtures_dir().join("names.txt");
    if is_recording() {
        fs::write(
            &file,
            names
                .iter()
                .map(|name| format!("{name}\n"))
                .collect::<String>(),
        )
        .unwrap();
    }
    let recorded: Names = fs::read_to_string(file)
        .unwrap()
        .lines()
        .map(str::to_owned)
        .collect();
    let (gone, new) = (
        Vec::from_iter(recorded.difference(&names)),
        Vec::from_iter(names.difference(&recorded)),
    );
    assert!(
        gone.is_empty(),
        "users rely on these, and they are gone: {gone:#?}"
    );
    assert!(
        new.is_empty(),
        "if these are to last for good, record them with SPOOL_RECORD=1: {new:#?}"
    );
}

#[test]
fn the_manual_has_every_config_key() {
    let manual = include_str!("../../../docs/configuration.md");
    let words: BTreeSet<_> = manual
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .collect();
    let mut missing = config_keys();
    missing.retain(|name| !words.contains(name.rsplit([' ', '.']).next().unwrap()));
    assert!(
        missing.is_empty(),
        "docs/configuration.md lacks {missing:?}"
    );
}

fn add_commands(names: &mut Names, daemon: &Daemon, command: &[&str]) {
    let help = daemon
        .run_bare(&[command, &["-h"]].concat())
        .expect_code(0)
        .stdout;
    let prefix = [&["command spool"], command].concat().join(" ");
    let mut heading = "";
    for line in help.lines() {
        let term = line.trim_start().split("  ").next().unwrap();
        if !line.starts_with(' ') {
            heading = line;
        } else if heading == "Commands:" && term != "help" {
            add_commands(names, daemon, &[command, &[term]].concat());
        } else if heading == "Arguments:" && term.starts_with(['[', '<']) || term.starts_with('-') {
            let spellings = term
                .split(", ")
                .filter(|spelling| !["-h", "--help"].contains(spelling));
            names.extend(spellings.map(|spelling| format!("{prefix} {spelling}")));
        }
        if let Some((_, variable)) = line.split_once("[env: ") {
            names.insert(format!(
                "environment {}",
                variable.split('=').next().unwrap()
            ));
        }
    }
    names.insert(prefix);
}

/// Each section lists its keys when it is given one that it does not know.
fn config_keys() -> Names {
    const SECTIONS: [&str; 13] = [
        "",
        "nats.",
        "nats.tls.",
        "spool.",
        "clickhouse.",
        "clickhouse.tls.",
        "clickhouse.sink_batch.",
        "clickhouse.columns.NAME.",
        "decode.",
        "metrics.",
        "fleet.",
        "pipelines.NAME.",
        "drop[].",
    ];
    let mut names = Names::new();
    for section in SECTIONS {
        let mut daemon = Daemon::new(spool());
        daemon
            .set("nats.stream", "S")
            .set("clickhouse.sink_table", "t");
        match section {
            "drop[]." => daemon.set("drop", json!([{"unheard_of": 1}])),
            _ => daemon.set(&format!("{section}unheard_of"), 1),
        };
        let said = daemon.run(&["dead", "list"]).expect_code(2).stderr;
        let (_, keys) = said
            .split_once("The keys here are: ")
            .unwrap_or_else(|| panic!("it said: {said}"));
        names.extend(
            keys.trim()
                .split(", ")
                .map(|key| format!("config {section}{key}")),
        );
    }
    names
}

fn add_fields_and_metrics(names: &mut Names) {
    let mut plant = plant_with(&FIXTURES[0]);
    let run = |daemon: &Daemon, command: &str| daemon.run(&Vec::from_iter(command.split(' ')));
    // The history is read only if sled is quick enough.
    wait_until("inspect shows the history", || {
        let status = run(&plant.daemon, "inspect --deep --json").json();
        add_fields(names, "json status ", &status);
        status["pipelines"][0]["history"]["events"] != json!([])
    });
    add_fields(
        names,
        "json dead-list ",
        &run(&plant.daemon, "dead list --json").json(),
    );
    add_fields(
        names,
        "json check ",
        &run(&plant.daemon, "check --json").json(),
    );
    add_fields(names, "json preview ", &preview(&plant));
    add_fields(
        names,
        "json dump ",
        &run(&plant.daemon, "dump --dead").json_lines()[0],
    );

    let desk = crate::fleet::Desk::new(&plant.clickhouse);
    plant
        .daemon
        .set("fleet.table", crate::fleet::STATUS_TABLE)
        .start();
    publish(&plant, 1000..1001);
    plant.wait_until_drained();
    add_fields(
        names,
        "json verify ",
        &run(&plant.daemon, "verify --json").json(),
    );
    add_fields(
        names,
        "json replay ",
        &run(&plant.daemon, "replay --dry-run --force --json").json(),
    );
    wait_until("the box has reported", || !desk.boxes().is_empty());
    // A pipeline there is as in the status.
    let mut member = desk.boxes().remove(0);
    member["pipelines"] = json!([]);
    add_fields(names, "json fleet ", &json!({"boxes": [member]}));
    let status = || serde_json::from_str::<Value>(&plant.daemon.get("/status.json").body).unwrap();
    wait_until("the daemon has something to say of each kind", || {
        let pipeline = status()["pipelines"][0].take();
        ["/jetstream", "/findings/0", "/samples/0"]
            .iter()
            .all(|part| pipeline.pointer(part).is_some_and(Value::is_object))
    });
    add_fields(names, "json status ", &status());

    for line in plant
        .daemon
        .get("/metrics")
        .body
        .lines()
        .filter(|line| line.starts_with("spool_"))
    {
        let (name, labels) = line.split_once(['{', ' ']).unwrap();
        let labels = labels
            .split("\",")
            .filter_map(|label| label.split_once("=\""))
            .map(|(label, value)| match label {
                "state" | "level" | "class" => {
                    format!("{label}={}", value.split('"').next().unwrap())
                }
                _ => label.to_owned(),
            });
        names.insert(format!(
            "metric {name}{{{}}}",
            Vec::from_iter(BTreeSet::from_iter(labels)).join(",")
        ));
    }
}

/// Of a mapping that goes wrong in every way.
fn preview(plant: &Plant) -> Value {
    plant
        .clickhouse
        .query("CREATE TABLE default.previewed (a UInt8, b UInt8) ENGINE = Log");
    let mut daemon = Daemon::new(spool());
    let clickhouse = json!({"url": plant.clickhouse.url(), "sink_table": "default.previewed", "columns": "by_name"});
    daemon.set("nats.stream", "S").set("clickhouse", clickhouse);
    let file = daemon.home().join("messages");
    fs::write(&file, "{\"a\":1,\"c\":1}\n{\"a\":-1}").unwrap();
    let preview = |daemon: &Daemon| {
        daemon
            .run(&["preview", "--json", file.to_str().unwrap()])
            .json()["pipelines"][0]
            .take()
    };
    json!({"pipelines": [preview(&daemon), preview(daemon.set("decode.split", "d.*"))]})
}

fn add_fields(names: &mut Names, path: &str, value: &Value) {
    match value {
        Value::Array(items) => items
            .iter()
            .for_each(|item| add_fields(names, &format!("{path}[]"), item)),
        // The names of headers are the publisher's.
        Value::Object(fields) if !path.ends_with(".headers") => {
            for (name, field) in fields {
                names.insert(format!("{path}.{name}"));
                add_fields(names, &format!("{path}.{name}"), field);
            }
        }
        _ => {}
    }
}
