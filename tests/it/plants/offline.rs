//! A site with no link, whose rows travel as a copy of the directory.

use std::path::PathBuf;
use std::process::Command;

use spool_rig::{Count, Daemon, Output, Plant, Port, json, wait_until};

use crate::{plant, spool};

/// Has a way to ClickHouse, and none to NATS.
struct Office {
    desk: Daemon,
    _no_nats: Port,
}

impl Office {
    fn of(plant: &Plant) -> Office {
        let (mut desk, no_nats) = (Daemon::new(spool()), Port::claim());
        desk.set(
            "nats",
            json!({"url": no_nats.to_string(), "stream": "OPEX_TELEMETRY"}),
        );
        desk.set(
            "clickhouse",
            json!({"url": plant.clickhouse.url(), "sink_table": "opex.telemetry"}),
        );
        Office {
            desk,
            _no_nats: no_nats,
        }
    }

    fn copy(&self, plant: &Plant, name: &str) -> PathBuf {
        let copy = self.desk.home().join(name);
        assert!(
            Command::new("cp")
                .arg("-r")
                .arg(plant.daemon.dir())
                .arg(&copy)
                .status()
                .unwrap()
                .success()
        );
        copy
    }

    #[track_caller]
    fn drain(&self, name: &str) -> Output {
        self.desk.run(&["drain", name])
    }
}

fn spool_more(plant: &mut Plant, rows: u64) {
    plant.publish(rows);
    plant.wait_until_acknowledged();
}

/// Starts the box with no link, and gives it rows that fill several segments.
fn spool_segments(plant: &mut Plant, rows: u64) {
    plant
        .daemon
        .set("clickhouse.enabled", false)
        .set("spool.max_size", "16MiB")
        .start();
    plant.telemetry = plant.telemetry.clone().with_noise(2 << 10);
    spool_more(plant, rows);
}

#[test]
fn rows_travel_by_copy_and_arrive_once() {
    let mut plant = plant();
    plant.add_identity_columns();
    let office = Office::of(&plant);
    spool_segments(&mut plant, 3_000);
    assert_eq!(
        (
            plant.clickhouse.count().rows,
            plant.daemon.get("/readyz").status
        ),
        (0, 200)
    );

    for copy in ["stick", "spare"] {
        office.copy(&plant, copy);
    }
    spool_more(&mut plant, 500);
    for copy in ["stick", "stick", "spare"] {
        assert_eq!(office.drain(copy).expect_code(0).stdout, "2999\n");
        assert_eq!(plant.clickhouse.count(), Count::exactly(3_000));
    }

    plant
        .daemon
        .run(&["release", "--through", "3500"])
        .expect_code(1);
    plant
        .daemon
        .run(&["release", "--through", "2999", "--sequence", "2900"])
        .expect_code(1);
    assert_eq!(plant.daemon.inspect()["backlog_rows"], 3_500);
    let held_bytes = plant.daemon.disk_bytes();
    for _ in 0..2 {
        plant
            .daemon
            .run(&["release", "--through", "2999", "--sequence", "3000"])
            .expect_code(0);
        assert_eq!(plant.daemon.inspect()["backlog_rows"], 500);
    }
    assert!(plant.daemon.disk_bytes() < held_bytes - (2 << 20));

    spool_more(&mut plant, 500);
    plant.daemon.stop();
    office.copy(&plant, "second trip");
    assert_eq!(office.drain("second trip").expect_code(0).stdout, "3999\n");
    assert_eq!(plant.clickhouse.count(), Count::exactly(4_000));

    // The link comes before the second trip was released.
    plant.daemon.set("clickhouse.enabled", true).start();
    plant.publish(100);
    plant.wait_for_exactly(4_100);
    plant.daemon.run(&["verify"]).expect_code(0);
}

#[test]
fn below_exactly_once_drain_says_what_a_second_run_would_do() {
    let mut plant = plant();
    let office = Office::of(&plant);
    plant
        .daemon
        .set("clickhouse", json!({"enabled": false}))
        .start();
    spool_more(&mut plant, 200);
    plant.daemon.stop();
    office.copy(&plant, "stick");

    for _ in 0..2 {
        let said = office.drain("stick").expect_code(0).stderr;
        assert!(said.contains("--through 199 --sequence 200"), "{said}");
        assert!(
            said.contains("a fresh copy would store these rows again"),
            "{said}"
        );
        assert_eq!(plant.clickhouse.count(), Count::exactly(200));
    }
    plant
        .daemon
        .run(&["release", "--through", "199"])
        .expect_code(0);
    plant.daemon.start();
    spool_more(&mut plant, 50);
    office.copy(&plant, "second trip");
    office.drain("second trip").expect_code(0);
    assert_eq!(plant.clickhouse.count(), Count::exactly(250));
}

#[test]
fn a_damaged_copy_releases_only_what_arrived() {
    let mut plant = plant();
    plant.add_identity_columns();
    let office = Office::of(&plant);
    spool_segments(&mut plant, 2_500);
    plant.daemon.stop();
    let second_segment = plant.daemon.segments("default")[1]
        .file_name()
        .unwrap()
        .to_owned();
    std::fs::remove_file(
        office
            .copy(&plant, "bad stick")
            .join("default")
            .join(second_segment),
    )
    .unwrap();

    let drained = office.drain("bad stick").expect_code(1);
    assert!(drained.stderr.contains("copy again"), "{}", drained.stderr);
    plant
        .daemon
        .run(&["release", "--through", drained.stdout.trim()])
        .expect_code(0);

    office.copy(&plant, "good stick");
    office.drain("good stick").expect_code(0);
    assert_eq!(plant.clickhouse.count(), Count::exactly(2_500));
}

#[test]
fn the_box_looks_for_what_a_damaged_copy_has_sent_after_the_damage() {
    let mut plant = plant();
    let office = Office::of(&plant);
    spool_segments(&mut plant, 2_500);
    plant.daemon.stop();
    let second_segment = &plant.daemon.segments("default")[1];
    let copy = office.copy(&plant, "bad stick").join("default");
    std::fs::remove_file(copy.join(second_segment.file_name().unwrap())).unwrap();

    let said = office.drain("bad stick").expect_code(1).stderr;
    let (_, command) = said.split_once("run: spool ").unwrap();
    let command = command.lines().next().unwrap();
    assert!(command.ends_with("--sent-through 2499"), "{said}");
    let sent = plant.clickhouse.count().rows;
    plant
        .daemon
        .run(&Vec::from_iter(command.split(' ')))
        .expect_code(0);

    plant.daemon.set("clickhouse.enabled", true).start();
    plant.publish(1);
    wait_until("the backlog is delivered", || {
        let account = plant.daemon.inspect();
        account["received_rows"] == 2_501 && account["backlog_rows"] == 0
    });
    let doubled = plant.clickhouse.count().rows - 2_501;
    let reported = plant.daemon.inspect()["possibly_doubled_rows"].as_u64();
    assert!(Some(doubled) <= reported && doubled < sent, "{doubled}");
}

#[test]
fn a_copy_that_may_lack_its_beginning_is_refused() {
    let mut plant = plant();
    let office = Office::of(&plant);
    spool_segments(&mut plant, 1_500);
    let copy = office.copy(&plant, "pulled stick").join("default");
    std::fs::remove_file(copy.join(plant.daemon.segments("default")[0].file_name().unwrap()))
        .unwrap();
    std::fs::remove_file(copy.join("checkpoint")).unwrap();

    let drained = office.drain("pulled stick").expect_code(1);
    assert!(
        drained.stdout.is_empty() && drained.stderr.contains("copy again"),
        "{drained:?}"
    );
}

#[test]
fn a_copy_keeps_every_row_that_is_refused() {
    let mut plant = plant();
    plant
        .clickhouse
        .query("ALTER TABLE opex.telemetry ADD CONSTRAINT small CHECK length(raw) < 1000");
    let mut office = Office::of(&plant);
    office.desk.set("spool.max_size", "16MiB");
    plant.daemon.set("clickhouse.enabled", false).start();
    plant.telemetry = plant.telemetry.clone().with_noise(200 << 10);
    spool_more(&mut plant, 30);
    office.copy(&plant, "stick");

    office.drain("stick").expect_code(0);
    assert_eq!(
        office
            .desk
            .run_bare(&["dump", "--dead", "stick"])
            .json_lines()
            .len(),
        30
    );
}

#[test]
fn rows_that_are_damaged_on_the_box_are_released_as_a_named_loss() {
    let mut plant = plant();
    let office = Office::of(&plant);
    spool_segments(&mut plant, 2_500);
    plant.daemon.stop();
    std::fs::remove_file(&plant.daemon.segments("default")[1]).unwrap();
    office.copy(&plant, "stick");

    assert!(
        office
            .drain("stick")
            .expect_code(1)
            .stderr
            .contains("releasing through 2499")
    );
    plant
        .daemon
        .run(&["release", "--through", "2499"])
        .expect_code(0);
    let (account, stored) = (plant.daemon.inspect(), plant.clickhouse.count().rows);
    assert!(stored < 2_500);
    assert_eq!(
        (&account["lost_rows"], &account["backlog_rows"]),
        (&json!(2_500 - stored), &json!(0))
    );
}

#[test]
fn a_drain_warns_of_rows_that_may_be_missing() {
    let mut plant = plant();
    let office = Office::of(&plant);
    plant.daemon.set("spool.retain", "10m").start();
    plant.publish(100);
    plant.wait_for_exactly(100);
    plant.daemon.stop();
    plant.daemon.set("clickhouse.enabled", false).start();
    spool_more(&mut plant, 50);
    plant.daemon.stop();
    office.copy(&plant, "copy");
    for sql in [
        "CREATE TABLE opex.empty AS opex.telemetry",
        "EXCHANGE TABLES opex.empty AND opex.telemetry",
    ] {
        plant.clickhouse.query(sql);
    }

    let said = office.drain("copy").expect_code(0).stderr;
    assert!(said.contains("100 rows may be missing"), "{said}");
    assert_eq!(plant.clickhouse.count().rows, 50);
}
