//! Fifty real daemons on one config file, ten of them broken, as the desk and a real Prometheus see
//! them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use spool_rig::telemetry::table_sql;
use spool_rig::{Daemon, Message, Plant, Port, Telemetry, Value, json, wait_for};

use super::{Desk, STATUS_TABLE};
use crate::monitoring::prometheus::{Prometheus, dashboard_queries};
use crate::status::refused_rows;
use crate::{plant, spool};

const MANUAL: &str = include_str!("../../../docs/fleet.md");
const BOXES: usize = 50;
/// Each is a box's name and its worst problem.
const BROKEN: [&str; 10] = [
    "silent",
    "losing",
    "paused",
    "filling",
    "cut_off",
    "behind",
    "dead_letters",
    "shared_name",
    "config_outdated",
    "other_config",
];

/// It has a stream and a table of its own name. What differs between boxes comes from the
/// environment.
fn new_box(plant: &Plant, name: &str, variables: &[(&str, &str)]) -> Daemon {
    plant.nats.create_stream(
        &json!({"name": name, "subjects": [format!("{name}.>")], "storage": "memory"}),
    );
    plant
        .clickhouse
        .query(&table_sql(&format!("opex.{name}"), &[]));
    let mut daemon = Daemon::new(spool());
    let (dir, listen) = (daemon.dir(), daemon.port().to_string());
    daemon
        .env("DIR", dir)
        .env("LISTEN", listen)
        .env("NAME", name)
        .env("BOX", name)
        .env("NATS", plant.nats.url());
    for (variable, value) in variables {
        daemon.env(variable, value);
    }
    daemon.write_config(config(plant));
    daemon
}

fn config(plant: &Plant) -> String {
    let clickhouse = plant.clickhouse.url();
    format!(
        "nats: {{url: '${{NATS}}', stream: '${{NAME}}'}}
spool: {{dir: '${{DIR}}', max_size: 16MiB}}
metrics: {{listen: '${{LISTEN}}'}}
clickhouse:
  url: {clickhouse}
  sink_table: opex.${{NAME}}
  enabled: ${{ENABLED:-true}}
  max_bytes_per_second: ${{RATE:-1GB}}
fleet: {{table: {STATUS_TABLE}, box: '${{BOX}}', every: 5s}}
"
    )
}

fn publish(plant: &Plant, name: &str, messages: impl Iterator<Item = Message>) {
    plant
        .nats
        .publish(messages.map(|message| message.to(format!("{name}.machine"))));
}

fn firing(prometheus: &Prometheus) -> BTreeSet<(String, String)> {
    let alerts = prometheus
        .query("ALERTS{alertname=~'Spool.*',alertstate='firing'}")
        .unwrap();
    let label = |alert: &Value, name: &str| {
        alert["metric"][name]
            .as_str()
            .unwrap_or_default()
            .to_owned()
    };
    alerts
        .iter()
        .map(|alert| (label(alert, "instance"), label(alert, "alertname")))
        .collect()
}

#[test]
#[ignore = "needs prometheus: run scripts/test-monitoring"]
fn the_desk_names_each_broken_box_and_prometheus_fires_its_alert() {
    let plant = plant();
    let (mut desk, closed) = (Desk::new(&plant.clickhouse), Port::claim());
    let names = BROKEN
        .map(String::from)
        .into_iter()
        .chain((BROKEN.len()..BOXES).map(|number| format!("fine_{number}")));
    let mut boxes = BTreeMap::new();
    for name in names {
        let variables: &[_] = match name.as_str() {
            "filling" => &[("ENABLED", "false")],
            "behind" => &[("RATE", "2kB")],
            _ => &[],
        };
        let mut daemon = new_box(&plant, &name, variables);
        daemon.start();
        publish(&plant, &name, Telemetry::run("a").take(4));
        boxes.insert(name, daemon);
    }
    let mut twin = new_box(&plant, "twin", &[("BOX", "shared_name")]);
    desk.listen();
    let prometheus = Prometheus::scraping_as(
        &desk.commands,
        crate::manual::blocks(MANUAL, "yaml").last().unwrap(),
        20,
    );
    prometheus.wait_for_data(&format!("count(spool_dead_lettered_rows_total) == {BOXES}"));
    // A quantile of no syncs is no number.
    publish(&plant, "fine_10", Telemetry::run("b").take(4));
    dashboard_queries()
        .iter()
        .for_each(|query| prometheus.wait_for_data(query));
    boxes.get_mut("losing").unwrap().stop();

    publish(&plant, "losing", Telemetry::run("b").take(10));
    plant.nats.api("STREAM.PURGE.losing", &Value::Null);
    publish(&plant, "losing", Telemetry::run("c").take(1));
    publish(
        &plant,
        "filling",
        Telemetry::run("b").with_noise(100_000).take(250),
    );
    let broken_at = Instant::now();
    for name in BROKEN {
        let daemon = boxes.get_mut(name).unwrap();
        match name {
            "silent" => daemon.kill(),
            "losing" => daemon.start(),
            "paused" => {
                plant.clickhouse.query("DROP TABLE opex.paused");
                publish(&plant, name, Telemetry::run("b").take(500));
            }
            "cut_off" => daemon.env("NATS", format!("nats://{closed}")).restart(),
            "behind" => publish(
                &plant,
                name,
                Telemetry::run("b").with_noise(300).take(5_000),
            ),
            "dead_letters" => publish(&plant, name, refused_rows(3)),
            "shared_name" => twin.start(),
            "config_outdated" => {
                _ = daemon
                    .write_config(config(&plant) + "drop: everything")
                    .run(&["reload"])
                    .expect_code(2)
            }
            "other_config" => {
                _ = daemon
                    .write_config(config(&plant) + "drop: []")
                    .run(&["reload"])
                    .expect_code(0)
            }
            _ => {}
        }
    }

    let problem = |name: &String| {
        if BROKEN.contains(&name.as_str()) {
            name.clone()
        } else {
            "none".into()
        }
    };
    let expected = BTreeMap::from_iter(boxes.keys().map(|name| (name.clone(), problem(name))));
    let mut named = BTreeSet::new();
    wait_for("each box's worst problem", expected, || {
        let worst = desk.worst();
        for (name, _) in worst
            .iter()
            .filter(|(name, problem)| name == problem && named.insert(name.to_string()))
        {
            println!("{name} is named after {:.1?}", broken_at.elapsed());
        }
        worst
    });
    let listed = Vec::from_iter(
        desk.boxes()
            .iter()
            .map(|member| member["box"].as_str().unwrap().to_owned()),
    );
    let mut troubled = listed[..=BROKEN.len()].to_vec();
    troubled.dedup();
    assert_eq!(troubled, BROKEN, "worst first");
    println!("{}", desk.commands.run(&["fleet"]).expect_code(1).stdout);

    let alerts = [
        ("silent", "SpoolDown"),
        ("losing", "SpoolRowsLost"),
        ("paused", "SpoolPaused"),
        ("paused", "SpoolBacklogOld"),
        ("filling", "SpoolDiskFilling"),
        ("filling", "SpoolBacklogOld"),
        ("cut_off", "SpoolCutOff"),
        ("behind", "SpoolBacklogOld"),
        ("dead_letters", "SpoolDeadLetters"),
    ];
    let expected = BTreeSet::from(alerts.map(|(name, alert)| (name.to_owned(), alert.to_owned())));
    wait_for("what fires", expected, || {
        let mut firing = firing(&prometheus);
        // Whether that is foreseen depends on how long ago its last rows came.
        firing.remove(&("paused".into(), "SpoolDiskFilling".into()));
        firing
    });
}
