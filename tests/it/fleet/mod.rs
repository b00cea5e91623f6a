//! Boxes that report to ClickHouse, and the desk that reads their reports.

mod page;
mod trouble;

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use spool_rig::telemetry::TABLE;
use spool_rig::{
    ClickHouse, Daemon, Fault, Plant, Process, Proxy, Value, json, wait_for, wait_until,
    wait_until_ok,
};

use crate::status::{PRIVATE, hide_table, refused_rows};
use crate::{plant, spool};

pub const STATUS_TABLE: &str = "opex.status";

/// It has a config with no stream, and never a spool directory.
pub struct Desk {
    commands: Daemon,
    server: Process,
}

impl Desk {
    /// Creates the table for reports too.
    pub fn new(clickhouse: &ClickHouse) -> Self {
        let mut commands = Daemon::new(spool());
        commands.write_config(format!(
            "clickhouse: {{url: '{}'}}\nfleet: {{table: {STATUS_TABLE}, box: '${{UNSET}}'}}",
            clickhouse.url()
        ));
        clickhouse.query(&commands.run(&["fleet", "--sql"]).expect_code(0).stdout);
        Self {
            commands,
            server: Process::new("spool fleet"),
        }
    }

    pub fn boxes(&self) -> Vec<Value> {
        self.commands.run(&["fleet", "--json"]).json()["boxes"]
            .as_array()
            .unwrap()
            .clone()
    }

    /// Each box's worst problem, or "none".
    fn worst(&self) -> BTreeMap<String, String> {
        let text = |value: &Value| value.as_str().unwrap_or("none").to_owned();
        self.boxes()
            .iter()
            .map(|member| (text(&member["box"]), text(&member["problems"][0])))
            .collect()
    }

    #[track_caller]
    fn wait_for(&self, name: &str, problem: &str) -> Value {
        wait_until_ok(&format!("{name} is {problem}"), || {
            let member = self
                .boxes()
                .into_iter()
                .find(|member| member["box"] == name)
                .unwrap_or_default();
            let is_so =
                !member.is_null() && member["problems"][0].as_str().unwrap_or("none") == problem;
            if is_so { Ok(member) } else { Err(member) }
        })
    }

    fn listen(&mut self) {
        let port = self.commands.port();
        self.server.start(self.commands.command(&[
            "fleet",
            "--listen",
            &port.number().to_string(),
        ]));
        self.server.wait_until_ready(|| port.is_listening());
    }
}

fn reporting_plant(every: &str) -> (Plant, Desk) {
    let mut plant = plant();
    let desk = Desk::new(&plant.clickhouse);
    plant.daemon.set(
        "fleet",
        json!({"table": "status", "box": "a", "every": every, "labels": {"plant": "leeds"}}),
    );
    (plant, desk)
}

fn reports(plant: &Plant) -> u64 {
    plant
        .clickhouse
        .number(&format!("SELECT count() FROM {STATUS_TABLE}"))
}

#[test]
fn a_change_of_state_is_reported_long_before_the_interval_ends_and_holds_no_payload_or_secret() {
    const PASSWORD: &str = "correct-horse";
    let (mut plant, desk) = reporting_plant("1h");
    let grants = format!(
        "<query>GRANT INSERT ON {STATUS_TABLE}</query><query>GRANT INSERT ON {TABLE}</query>"
    );
    plant.clickhouse.set_users(&format!(
        "<users><edge><password>{PASSWORD}</password><profile>default</profile><grants>{grants}</grants></edge></users>"
    ));
    plant
        .daemon
        .set("clickhouse.user", "edge")
        .set("clickhouse.password", PASSWORD);
    assert!(
        plant
            .daemon
            .run(&["check"])
            .expect_code(0)
            .stdout
            .contains("can report to opex.status as a")
    );
    assert_eq!(reports(&plant), 0);
    plant.daemon.start();
    let fine = desk.wait_for("a", "none");
    assert_eq!(
        (&fine["silent"], &fine["labels"]["plant"]),
        (&json!(false), &json!("leeds"))
    );

    hide_table(&plant, true);
    plant.publish(500);
    plant.nats.publish(refused_rows(1));
    let paused = desk.wait_for("a", "paused");
    assert_eq!(paused["pipelines"][0]["state"], "paused");
    let said = desk.commands.run(&["fleet"]).expect_code(1).stdout;
    assert!(
        said.contains("opex.telemetry") && said.contains("Next: Create the table"),
        "{said}"
    );

    hide_table(&plant, false);
    assert_eq!(
        desk.wait_for("a", "dead_letters")["pipelines"][0]["dead_rows"],
        1
    );
    let stored = plant
        .clickhouse
        .query(&format!("SELECT * FROM {STATUS_TABLE}"));
    assert!(
        !stored.contains(PRIVATE) && !stored.contains(PASSWORD),
        "{stored}"
    );
}

#[test]
fn a_state_that_flaps_is_reported_at_a_bounded_rate() {
    let (mut plant, desk) = reporting_plant("1h");
    plant.daemon.start();
    desk.wait_for("a", "none");
    for round in 0..8 {
        let before = reports(&plant);
        plant
            .daemon
            .set("clickhouse.enabled", round % 2 == 1)
            .run(&["reload"])
            .expect_code(0);
        if before < 5 {
            wait_until("the change is reported", || reports(&plant) > before);
        } else {
            let uptime = || {
                plant.daemon.inspect_all()["uptime_seconds"]
                    .as_u64()
                    .unwrap()
            };
            let since = uptime();
            wait_until("the reporter has had its turn", || uptime() > since + 1);
        }
    }
    assert_eq!(reports(&plant), 5);
}

#[test]
fn rows_do_not_wait_for_a_report_that_hangs_or_has_no_table() {
    let (mut plant, desk) = reporting_plant("200ms");
    let for_reports = Proxy::before(&plant.clickhouse);
    for_reports.set(Fault::Stall);
    plant
        .daemon
        .set("clickhouse.url", for_reports.url())
        .set("pipelines.default.clickhouse.url", plant.clickhouse.url());
    plant.daemon.start();
    for_reports.wait_for_faults(1);
    plant.publish(100);
    plant.wait_for_exactly(100);

    for_reports.set(Fault::Pass);
    wait_until("it reports", || !desk.boxes().is_empty());
    plant
        .clickhouse
        .query(&format!("DROP TABLE {STATUS_TABLE}"));
    plant.daemon.wait_for_log("spool fleet --sql");
    assert!(
        plant
            .daemon
            .run(&["check"])
            .expect_code(0)
            .stdout
            .contains("this box cannot report")
    );
    assert!(
        desk.commands
            .run(&["fleet"])
            .expect_code(1)
            .stderr
            .contains("spool fleet --sql")
    );
    plant.publish(100);
    plant.wait_for_exactly(200);
    plant.daemon.stop();
}

/// Its URL. It carries at most 32 kB a second from the server.
fn slow_link_to_nats(plant: &Plant) -> String {
    let (listener, server) = (
        TcpListener::bind("127.0.0.1:0").unwrap(),
        plant.nats.port().to_string(),
    );
    let url = format!("nats://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect(&server) else {
                return;
            };
            let (mut from_client, mut to_server) =
                (client.try_clone().unwrap(), server.try_clone().unwrap());
            thread::spawn(move || io::copy(&mut from_client, &mut to_server));
            thread::spawn(move || {
                while io::copy(&mut (&server).take(1_600), &mut client).is_ok_and(|bytes| bytes > 0)
                {
                    thread::sleep(Duration::from_millis(50));
                }
            });
        }
    });
    url
}

#[test]
fn a_box_that_takes_its_stream_slowly_is_behind_though_its_disk_is_empty() {
    let (mut plant, desk) = reporting_plant("1s");
    plant.publish(50_000);
    plant
        .daemon
        .set("nats.url", slow_link_to_nats(&plant))
        .start();
    wait_until("the desk says what is still in the stream", || {
        let behind = desk.wait_for("a", "behind");
        behind["verdict"]["detail"]
            .to_string()
            .contains("not yet taken from JetStream")
    });
}

#[test]
fn a_box_that_restarts_is_one_and_a_silent_one_can_be_forgotten() {
    let (mut plant, mut desk) = reporting_plant("500ms");
    plant.daemon.start();
    desk.wait_for("a", "none");
    plant.daemon.kill();
    plant.daemon.start();
    wait_for("the number of runs", 2, || {
        plant
            .clickhouse
            .number(&format!("SELECT uniq(run) FROM {STATUS_TABLE}"))
    });
    assert_eq!(desk.boxes().len(), 1);
    desk.commands
        .run(&["fleet", "--label", "mistyped=yes"])
        .expect_code(1);
    // As if the server's clock had been set back since.
    plant.clickhouse.query(&format!(
        "INSERT INTO {STATUS_TABLE} SELECT * REPLACE (at + INTERVAL 1 HOUR AS at) FROM {STATUS_TABLE}"
    ));

    plant.daemon.kill();
    let silent = desk.wait_for("a", "silent");
    assert!(
        silent["silent"] == true && !silent.to_string().contains("Safe"),
        "{silent}"
    );
    desk.listen();
    let metrics = desk.commands.get("/metrics").body;
    assert!(
        metrics.contains(r#"spool_box_silent{box="a"} 1"#) && !metrics.contains("spool_state"),
        "{metrics}"
    );

    desk.commands
        .run(&["fleet", "--forget", "b"])
        .expect_code(1);
    desk.commands
        .run(&["fleet", "--forget", "a"])
        .expect_code(0);
    assert_eq!(desk.boxes(), [] as [Value; 0]);
    plant.daemon.start();
    desk.wait_for("a", "none");

    plant.clickhouse.stop();
    wait_for("the answer to a scrape", 503, || {
        desk.commands.get("/metrics").status
    });
}
