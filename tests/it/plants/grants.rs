//! The least grants on both servers, as the manual gives them.

use spool_rig::async_nats::ConnectOptions;
use spool_rig::telemetry::{STREAM, TABLE};
use spool_rig::{ClickHouse, Fault, Message, Nats, NatsVersion, Plant, json};

use super::wait_for_condition;
use crate::manual::blocks;
use crate::{on_each_nats_version, spool};

const PAGE: &str = include_str!("../../../docs/security.md");

on_each_nats_version!(the_least_grants_are_enough);

/// With only the lines of the manual's grants that `keep` accepts.
fn plant_with_grants(version: NatsVersion, keep: impl Fn(&&str) -> bool) -> Plant {
    let permissions: Vec<_> = blocks(PAGE, "text")
        .next()
        .unwrap()
        .lines()
        .filter(&keep)
        .collect();
    let permissions = permissions.join("\n").replace("TELEMETRY", STREAM);
    let users =
        format!("{{user: rig, password: rig}}\n{{user: spool, password: spool\n{permissions}\n}}");
    let nats = (Nats::builder().version(version))
        .config(&format!(
            "authorization {{ timeout: 30, users: [{users}] }}"
        ))
        .login(|| ConnectOptions::with_user_and_password("rig".into(), "rig".into()));

    let grants: String = (blocks(PAGE, "sql").next().unwrap().lines().filter(&keep))
        .filter_map(|line| {
            Some(
                line.split_once(" TO spool")?
                    .0
                    .replace("plant.telemetry", TABLE),
            )
        })
        .map(|grant| format!("<query>{grant}</query>"))
        .collect();
    let user =
        format!("<password>spool</password><profile>default</profile><grants>{grants}</grants>");
    let clickhouse = ClickHouse::builder().users(&format!("<users><spool>{user}</spool></users>"));

    let mut plant = Plant::with(spool(), nats.start(), clickhouse.start());
    plant.add_identity_columns();
    for section in ["nats", "clickhouse"] {
        plant
            .daemon
            .set(&format!("{section}.user"), "spool")
            .set(&format!("{section}.password"), "spool");
    }
    plant
}

/// Goes through all that the daemon asks of a server: mapping, screening, looking, rewinding and
/// fetching.
fn the_least_grants_are_enough(version: NatsVersion) {
    let mut plant = plant_with_grants(version, |_| true);
    plant
        .clickhouse
        .query(&format!("ALTER TABLE {TABLE} ADD COLUMN number UInt16"));
    plant
        .daemon
        .set("clickhouse.columns", json!({"number": "metadata.sequence"}))
        .set("spool.retain", "0s");
    let check = plant.daemon.run(&["check", "--json"]).expect_code(0).json();
    assert_eq!(check["pipelines"][0]["guarantee"], "exactly-once");

    let proxy = plant.proxy();
    proxy.set(Fault::LoseReply);
    plant.daemon.start();
    plant.publish(100);
    plant
        .nats
        .publish([Message::new("opex.v1.telemetry.cnc-1", "not JSON")]);
    plant.wait_for_exactly(100);
    plant.daemon.kill();
    plant.publish(100);
    plant.daemon.start();
    plant.wait_for_exactly(200);

    plant.clickhouse.query(&format!("TRUNCATE TABLE {TABLE}"));
    plant.daemon.run(&["verify", "--repair"]).expect_code(0);
    plant.wait_for_exactly(200);
    assert_eq!(plant.daemon.inspect()["dead_rows"], 1);
    assert!(!plant.nats.process().log().contains("Violation"));
}

#[test]
fn a_missing_grant_is_named() {
    let keep = |line: &&str| !line.contains("MSG.NEXT") && !line.contains("INSERT");
    let mut plant = plant_with_grants(NatsVersion::Default, keep);
    let check = plant.daemon.run(&["check"]).expect_code(1).stdout;
    assert!(check.contains("GRANT INSERT"), "{check}");

    plant.daemon.start();
    wait_for_condition(
        &plant.daemon,
        "default",
        "intake",
        "paused",
        "CONSUMER.MSG.NEXT",
    );
    wait_for_condition(&plant.daemon, "default", "flusher", "paused", "INSERT");
}
