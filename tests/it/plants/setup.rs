//! From nothing to rows in a table, with a config as people save it.

use std::fs;

use spool_rig::telemetry::{STREAM, TABLE};
use spool_rig::{Daemon, Fault, Message, Proxy, json};

use crate::{plant, spool};

#[test]
fn init_its_sql_check_and_run_reach_exactly_once() {
    let mut plant = plant();
    let proxy = Proxy::before(&plant.clickhouse);
    plant.clickhouse.query(&format!("DROP TABLE {TABLE}"));
    fs::remove_file(plant.daemon.config_path()).unwrap();
    let (nats, clickhouse) = (plant.nats.url(), proxy.url());
    let names = [
        "init",
        "--stream",
        STREAM,
        "--database",
        "opex",
        "--dir",
        "spool",
    ];
    let init = [
        &names[..],
        &["--nats-url", &nats, "--clickhouse-url", &clickhouse],
    ]
    .concat();
    let sql = plant.daemon.run_bare(&init).expect_code(0).stdout;
    plant.daemon.run_bare(&init).expect_code(1);
    let config = fs::read_to_string(plant.daemon.config_path()).unwrap();
    let listen = plant.daemon.port().to_string();
    plant
        .daemon
        .write_config(config.replace("127.0.0.1:9464", &listen));

    plant.daemon.run_bare(&["check"]).expect_code(1);
    plant.clickhouse.query(&sql);
    let report = plant
        .daemon
        .run_bare(&["check", "--json"])
        .expect_code(0)
        .json()["pipelines"][0]
        .take();
    assert_eq!(report["guarantee"], "exactly-once");
    let mut checks = report["checks"].as_array().unwrap().iter();
    assert!(
        checks.all(|check| check["part"] != "clickhouse" || check["result"] == "ok"),
        "{report:#}"
    );

    proxy.set(Fault::LoseReply);
    plant.daemon.start();
    plant.publish(1_000);
    plant.wait_for_exactly(1_000);
    plant.clickhouse.kill();
    plant.publish(1_000);
    plant.clickhouse.start();
    plant.wait_for_exactly(2_000);
}

#[test]
fn a_config_from_notepad_with_odd_names_delivers() {
    const ODD_TABLE: &str = r"opex.`a'; DROP TABLE b -- \\ {x:String} ü`";
    let mut plant = plant();
    plant.clickhouse.query(&format!(
        r"CREATE TABLE {ODD_TABLE} (raw String, `it's \`odd\`` UInt8 DEFAULT 7) ENGINE = MergeTree ORDER BY ()"
    ));
    let text = format!(
        r#"{bom}nats:
  url: {}
  stream: {STREAM}
  start: All
spool:
  dir: spool
  max_size: 64 mib
clickhouse:
  enabled: Yes
  url: {}/
  sink_table: opex.`a'; DROP TABLE b -- \ {{x:String}} ü`
  sink_batch: {{sink_batch_rows: "500", on_full: BLOCK}}
  columns:
    it's `odd`: ["x'), ('\\"]
metrics:
  listen: {}
"#,
        plant.nats.port(),
        plant.clickhouse.http_port(),
        plant.daemon.port(),
        bom = '\u{feff}',
    );
    let saved: Vec<u8> = text
        .replace('\n', "\r\n")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    plant.daemon.write_config(saved).start();

    plant.nats.publish([Message::new(
        "opex.v1.telemetry.odd",
        json!({"x'), ('\\": 9}).to_string(),
    )]);
    plant.wait_until_drained();
    assert_eq!(
        plant
            .clickhouse
            .query(&format!("SELECT * EXCEPT raw FROM {ODD_TABLE}")),
        "9"
    );
}

#[test]
fn an_ambiguous_or_absurd_config_is_refused_by_name() {
    let mut daemon = Daemon::new(spool());
    let with = |more: &str| format!("nats:\n  stream: S\nclickhouse:\n  sink_table: t\n{more}");
    for (config, words) in [
        (with("spool:\n\tdir: x"), "tab"),
        (with("nats: {stream: T}"), "line 1"),
        (with("spool: {max_size: 1M}"), "MiB"),
        (with(&"# filler\n".repeat(200_000)), "MiB"),
        (with(&format!("drop: {}", "[".repeat(100_000))), "nest"),
    ] {
        let said = daemon
            .write_config(config)
            .run(&["inspect"])
            .expect_code(2)
            .stderr;
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn init_keeps_a_password_from_other_users() {
    use std::os::unix::fs::PermissionsExt;
    let daemon = Daemon::new(spool());
    daemon
        .run_bare(&[
            "init",
            "--config",
            "new.yaml",
            "--nats-url",
            "nats://plant:secret@127.0.0.1",
        ])
        .expect_code(0);
    assert_eq!(
        fs::metadata(daemon.home().join("new.yaml"))
            .unwrap()
            .permissions()
            .mode()
            & 0o077,
        0
    );
}
