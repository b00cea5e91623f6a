//! A config that changes under a running daemon. `SPOOL_TEST_ROUNDS=100` runs the long story at
//! full scale.

use std::fs;

use rustix::process::Signal;
use spool_rig::telemetry::{CONSUMER, IDENTITY_COLUMNS, STREAM, TABLE, table_sql};
use spool_rig::{Fault, Plant, json, rounds, wait_for, wait_until};

use crate::plant;
use crate::status::{served_status, wait_for_status};

#[track_caller]
fn reload(plant: &Plant, code: i32) -> String {
    let output = plant.daemon.run(&["reload"]).expect_code(code);
    output.stdout + &output.stderr
}

fn open_files_and_threads(pid: u32) -> [usize; 2] {
    ["fd", "task"].map(|list| fs::read_dir(format!("/proc/{pid}/{list}")).unwrap().count())
}

#[test]
fn a_changed_table_takes_the_next_rows_and_the_consumer_is_left_alone() {
    let mut plant = plant();
    plant.clickhouse.query(&table_sql("opex.second", &[]));
    plant.daemon.start();
    plant.publish(100);
    plant.wait_for_exactly(100);
    let consumer = |plant: &Plant| plant.nats.consumer_info(STREAM, CONSUMER).unwrap();
    let before = consumer(&plant);

    plant.daemon.set("clickhouse.sink_table", "second");
    assert!(
        plant
            .daemon
            .run(&["inspect"])
            .stdout
            .contains("differs from the config that runs")
    );
    assert_eq!(
        reload(&plant, 0),
        "pipeline default has changed: clickhouse.sink_table\n"
    );
    assert!(!plant.daemon.run(&["inspect"]).stdout.contains("differs"));
    plant.publish(50);
    plant.clickhouse.wait_for_exactly_in("opex.second", 50);
    plant.wait_for_exactly(100);

    let after = consumer(&plant);
    assert_eq!(
        (&after["created"], &after["delivered"]["consumer_seq"]),
        (&before["created"], &json!(150))
    );
    assert!(reload(&plant, 0).starts_with("nothing has changed"));
}

#[test]
fn a_pipeline_is_not_renamed_into_storing_its_stream_again() {
    let mut plant = plant();
    plant.daemon.start();
    plant.publish(100);
    plant.wait_for_exactly(100);
    plant.daemon.set("pipelines.main", json!({}));
    assert!(
        plant
            .daemon
            .run(&["check"])
            .stdout
            .contains("call it default again")
    );
    assert!(reload(&plant, 2).contains("would store again all that pipeline default has stored"));
    plant.publish(10);
    plant.wait_for_exactly(110);

    plant.daemon.set("pipelines.default", json!({}));
    reload(&plant, 0);
    assert!(
        served_status(&plant.daemon)["findings"]
            .to_string()
            .contains("stored twice")
    );
}

#[test]
fn a_pipeline_that_comes_and_goes_costs_its_neighbour_only_room() {
    let mut plant = plant();
    plant.clickhouse.query(&table_sql("opex.second", &[]));
    let proxy = plant.proxy();
    plant.daemon.set("pipelines.default", json!({})).start();
    plant.publish(100);
    plant.wait_for_exactly(100);
    let whole = served_status(&plant.daemon)["backlog_limit_bytes"]
        .as_u64()
        .unwrap();
    let requests = proxy.traffic().requests;

    let second = json!({"clickhouse": {"url": plant.clickhouse.url(), "sink_table": "second", "enabled": false}});
    plant.daemon.set("pipelines.second", second);
    assert!(reload(&plant, 0).contains("pipeline second is added"));
    plant.nats.wait_until_acknowledged(STREAM, "spool-second");
    wait_until("the first has given up half of its room", || {
        served_status(&plant.daemon)["backlog_limit_bytes"]
            .as_u64()
            .unwrap()
            < whole / 2
    });
    // Reading the table again takes six. It may have taken the server's pulse meanwhile.
    assert!(proxy.traffic().requests <= requests + 2);

    plant.daemon.unset("pipelines.second");
    assert!(reload(&plant, 0).contains("pipeline second is removed"));
    let orphan = plant.daemon.inspect_all()["pipelines"][1].take();
    assert_eq!(
        (&orphan["state"], &orphan["backlog_rows"]),
        (&json!("orphaned"), &json!(100))
    );

    plant
        .daemon
        .set("pipelines.second.clickhouse.sink_table", "second");
    plant.daemon.process().signal(Signal::HUP);
    plant.clickhouse.wait_for_exactly_in("opex.second", 100);
    assert_eq!(
        plant.nats.consumer_info(STREAM, CONSUMER).unwrap()["delivered"]["consumer_seq"],
        100
    );
}

#[test]
fn a_bad_file_leaves_the_old_config_running_and_the_status_says_why() {
    let mut plant = plant();
    plant.daemon.start();
    let good = fs::read_to_string(plant.daemon.config_path()).unwrap();
    let broken = [
        (
            good.replace("sink_table", "sink_tabel"),
            "did you mean sink_table",
        ),
        (format!("drop: [\n{good}"), "not valid YAML"),
        (
            good.replace("\"telemetry\"", "\"${UNSET_TABLE}\""),
            "UNSET_TABLE is not set",
        ),
    ];
    for (rows, (text, words)) in (10..).step_by(10).zip(broken) {
        plant.daemon.write_config(text);
        assert!(reload(&plant, 2).contains(words));
        let shown = plant.daemon.run(&["inspect"]).expect_code(0).stdout;
        assert!(
            shown.contains("The last reload was refused") && shown.contains(words),
            "{shown}"
        );
        assert_eq!(plant.daemon.metric("spool_config_outdated"), 1.0);
        plant.publish(10);
        plant.wait_for_exactly(rows);
    }
    plant.daemon.write_config(good);
    reload(&plant, 0);
    assert_eq!(plant.daemon.metric("spool_config_outdated"), 0.0);
}

#[test]
fn a_key_that_needs_a_restart_is_named_and_the_rest_is_taken() {
    let mut plant = plant();
    let dir = plant.daemon.dir();
    plant.daemon.set("clickhouse.enabled", false).start();
    plant.publish(10);
    plant
        .daemon
        .set("metrics.listen", "off")
        .set("clickhouse.enabled", true);
    assert!(reload(&plant, 1).contains("metrics.listen keeps its old value"));
    plant.wait_for_exactly(10);
    assert_eq!(plant.daemon.get("/healthz").status, 200);

    let elsewhere = plant.daemon.home().join("elsewhere");
    plant.daemon.set("spool.dir", json!(elsewhere));
    assert!(reload(&plant, 1).contains("spool.dir needs a restart"));
    let said = plant
        .daemon
        .run_bare(&["reload", dir.to_str().unwrap()])
        .expect_code(1)
        .stdout;
    assert!(said.contains("spool.dir keeps its old value"), "{said}");
    assert!(!elsewhere.exists());
}

#[test]
fn inspect_needs_no_variable_but_those_of_the_directory() {
    let mut plant = plant();
    plant
        .daemon
        .set("clickhouse.password", "${ONLY_FOR_THE_SERVICE}")
        .env("ONLY_FOR_THE_SERVICE", "")
        .start();
    plant.publish(10);
    plant.clickhouse.wait_for_exactly(10);
    let without_variable = |args: &[&str]| {
        plant
            .daemon
            .command(args)
            .env_remove("ONLY_FOR_THE_SERVICE")
            .output()
            .unwrap()
    };
    for command in [&["inspect"][..], &["dead", "list"], &["reload"]] {
        let output = without_variable(command);
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{output:?}"
        );
    }
    assert_eq!(without_variable(&["check"]).status.code(), Some(2));
}

#[test]
fn a_batch_in_doubt_is_stored_once_though_its_mapping_changes() {
    let mut plant = plant();
    let proxy = plant.proxy();
    plant.daemon.start();
    wait_for_status(&plant.daemon, "/state", "flowing");
    proxy.set(Fault::LoseReplyThenRefuse);
    plant.publish(100);
    proxy.wait_for_faults(1);

    plant.daemon.set("clickhouse.columns.raw.sql", "payload");
    reload(&plant, 0);
    proxy.set(Fault::Pass);
    plant.wait_for_exactly(100);
}

#[test]
fn many_reloads_under_load_store_each_message_once_and_leak_nothing() {
    let mut plant = plant();
    plant.add_identity_columns();
    for table in ["opex.second", "opex.copy"] {
        plant.clickhouse.query(&table_sql(
            table,
            &[IDENTITY_COLUMNS[0], IDENTITY_COLUMNS[1], "program String"],
        ));
    }
    plant
        .clickhouse
        .query(&format!("ALTER TABLE {TABLE} ADD COLUMN program String"));
    plant
        .daemon
        .set(
            "clickhouse.sink_batch",
            json!({"sink_batch_interval_ms": 50}),
        )
        .set("pipelines.default", json!({}));
    plant.daemon.start();
    wait_for_status(&plant.daemon, "/state", "flowing");
    let (pid, load) = (plant.daemon.process().pid(), plant.load(1_000));
    let (mut random, mut early) = (fastrand::Rng::with_seed(1), None);

    let copy = json!({"clickhouse": {"sink_table": "copy"}});
    for round in 0..rounds(24) {
        match random.u8(..6) {
            0 => plant.daemon.set(
                "clickhouse.sink_table",
                *random.choice(&["telemetry", "second"]).unwrap(),
            ),
            1 => plant
                .daemon
                .set("clickhouse.columns", json!({"program": "status.program"})),
            2 => plant.daemon.set("clickhouse.columns", "raw"),
            3 => plant.daemon.set("pipelines.copy", copy.clone()),
            4 => plant.daemon.unset("pipelines.copy"),
            // A share this small needs smaller segments, so the pipelines start anew.
            _ => plant.daemon.set(
                "spool.max_size",
                *random.choice(&["32MiB", "1GiB"]).unwrap(),
            ),
        };
        if round % 5 == 4 {
            let good = fs::read_to_string(plant.daemon.config_path()).unwrap();
            plant.daemon.write_config(format!("{good}nats: twice\n"));
            reload(&plant, 2);
            plant.daemon.write_config(good);
        }
        reload(&plant, 0);
        let published = load.published();
        wait_until("more has been published", || {
            load.published() > published + 100
        });
        if round % 20 == 0 {
            println!(
                "reload {round}: {} MiB, {:?}",
                plant.daemon.metric("process_resident_memory_bytes") as u64 >> 20,
                open_files_and_threads(pid)
            );
        }
        early = early.or(Some(open_files_and_threads(pid)));
    }
    plant.daemon.set("pipelines.copy", copy);
    reload(&plant, 0);
    let published = load.stop();
    plant.wait_until_drained();
    plant.clickhouse.wait_for_exactly_in("opex.copy", published);
    plant.clickhouse.wait_for_exactly_in(
        &format!("(SELECT raw FROM {TABLE} UNION ALL SELECT raw FROM opex.second)"),
        published,
    );

    plant.daemon.unset("pipelines.copy");
    reload(&plant, 0);
    println!(
        "at the end: {} MiB, {:?}",
        plant.daemon.metric("process_resident_memory_bytes") as u64 >> 20,
        open_files_and_threads(pid)
    );
    // Connections and the runtime's spare threads come and go by themselves.
    let limits = early.unwrap().map(|count| count + 2);
    wait_for(
        "whether its open files and threads are as few as at first",
        [true; 2],
        || {
            let now = open_files_and_threads(pid);
            [0, 1].map(|index| now[index] <= limits[index])
        },
    );
}
