//! The metrics, the alert rules and the dashboard, on a real Prometheus.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::process::Command;

use anyhow::ensure;
use spool_rig::{Daemon, Port, Process, Value, block_on, json, wait_for, wait_until_ok};

use crate::plant;
use crate::status::{hide_table, refused_rows};

const RULES: &str = include_str!("../../../deploy/prometheus/alerts.yml");
const RULE_TESTS: &str = include_str!("../../../deploy/prometheus/alerts.test.yml");
const DASHBOARD: &str = include_str!("../../../deploy/grafana/fleet.json");
const RUNBOOK: &str = include_str!("../../../docs/runbook.md");
const MANUAL: &str = include_str!("../../../docs/metrics.md");

pub struct Prometheus {
    _process: Process,
    port: Port,
}

impl Prometheus {
    fn scraping(daemon: &Daemon) -> Self {
        Self::scraping_as(
            daemon,
            crate::manual::blocks(MANUAL, "yaml").last().unwrap(),
            1_800,
        )
    }

    /// With the manual's `example` of a config, and the rules as shipped, less their waits.
    pub fn scraping_as(daemon: &Daemon, example: &str, old_backlog_seconds: u64) -> Self {
        let rules: Vec<_> = RULES
            .lines()
            .filter(|line| !line.trim_start().starts_with("for:"))
            .collect();
        let rules = rules.join("\n").replace("[1h:1m]", "[1h:1s]");
        let rules = rules.replace("> 1800", &format!("> {old_backlog_seconds}"));
        fs::write(daemon.home().join("alerts.yml"), rules).unwrap();
        let mut config: Value = serde_saphyr::from_str(example).unwrap();
        config["global"] = json!({"scrape_interval": "2s", "evaluation_interval": "1s"});
        config["scrape_configs"][0]["static_configs"] =
            json!([{"targets": [daemon.port().to_string()]}]);
        fs::write(daemon.home().join("prometheus.yml"), config.to_string()).unwrap();

        let (mut process, port) = (Process::new("prometheus"), Port::claim());
        let mut command = Command::new("prometheus");
        command
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"])
            .current_dir(daemon.home());
        command.arg(format!("--web.listen-address={port}"));
        process.start(command);
        process.wait_until_ready(|| port.is_listening());
        Self {
            _process: process,
            port,
        }
    }

    pub fn query(&self, expression: &str) -> anyhow::Result<Vec<Value>> {
        let url = format!("http://{}/api/v1/query", self.port);
        let url = url::Url::parse_with_params(&url, [("query", expression)])?;
        let client = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .build()?;
        let answer = block_on(async { client.get(url).send().await?.text().await })?;
        let series = serde_json::from_str::<Value>(&answer)?["data"]["result"]
            .as_array()
            .cloned();
        series.ok_or_else(|| anyhow::anyhow!("{answer}"))
    }

    #[track_caller]
    pub fn wait_for_data(&self, expression: &str) {
        wait_until_ok(&format!("{expression} gives data"), || {
            let series = self.query(expression)?;
            ensure!(
                series.iter().any(|series| series["value"][1] != "NaN"),
                "it gives {series:?}"
            );
            Ok(())
        });
    }

    #[track_caller]
    fn wait_for_alerts<const N: usize>(&self, expected: [&str; N]) {
        wait_for(
            "what fires",
            BTreeSet::from(expected.map(String::from)),
            || {
                let alerts = self.query("ALERTS{alertstate='firing'}").unwrap();
                alerts
                    .iter()
                    .map(|alert| alert["metric"]["alertname"].as_str().unwrap().into())
                    .collect()
            },
        );
    }
}

#[track_caller]
fn promtool(args: &[&str], input: impl Into<std::process::Stdio>) {
    let mut command = Command::new("promtool");
    let output = command
        .args(args)
        .stdin(input)
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
    );
}

/// With Grafana's variables filled in.
pub fn dashboard_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let list = |list: &Value| list.as_array().unwrap().clone();
    let targets = list(&dashboard["panels"])
        .into_iter()
        .flat_map(|panel| list(&panel["targets"]));
    let of_panels = targets.map(|target| target["expr"].as_str().unwrap().to_owned());
    let of_variables = list(&dashboard["templating"]["list"])
        .into_iter()
        .filter_map(|variable| {
            let arguments = variable["query"]
                .as_str()?
                .strip_prefix("label_values(")?
                .strip_suffix(')')?;
            arguments
                .rsplit_once(", ")
                .map(|(series, label)| format!("count by ({label}) ({series})"))
        });
    let values = [
        ("$job", "spool"),
        ("$instance", ".*"),
        ("$pipeline", ".*"),
        ("$__rate_interval", "1m"),
    ];
    let fill = |query: String| {
        values
            .iter()
            .fold(query, |query, (name, value)| query.replace(name, value))
    };
    of_panels.chain(of_variables).map(fill).collect()
}

#[test]
#[ignore = "needs promtool: run scripts/test-monitoring"]
fn each_rule_has_a_case_that_passes_and_a_part_of_the_runbook() {
    promtool(
        &["test", "rules", "deploy/prometheus/alerts.test.yml"],
        std::process::Stdio::null(),
    );

    let names: Vec<_> = RULES
        .lines()
        .filter_map(|line| line.trim().strip_prefix("- alert: "))
        .collect();
    assert!(!names.is_empty());
    for name in names {
        assert!(
            RULE_TESTS.contains(&format!("- alertname: {name}\n")),
            "{name} has no case"
        );
        assert!(
            RULES.contains(&format!("runbook.md#{}\n", name.to_lowercase())),
            "{name} has no link"
        );
        assert!(
            RUNBOOK.contains(&format!("\n## {name}\n")),
            "{name} is not in the runbook"
        );
    }
}

#[test]
#[ignore = "needs prometheus: run scripts/test-monitoring"]
fn trouble_fires_its_alert_and_every_dashboard_query_gives_data() {
    let mut plant = plant();
    plant.add_identity_columns();
    plant.daemon.set("spool.max_size", "16MiB").start();
    let prometheus = Prometheus::scraping(&plant.daemon);
    let load = plant.load(100);

    dashboard_queries()
        .iter()
        .for_each(|query| prometheus.wait_for_data(query));
    prometheus.wait_for_alerts([]);

    let scrape = plant.daemon.get("/metrics").body;
    fs::write(plant.daemon.home().join("scrape"), &scrape).unwrap();
    promtool(
        &["check", "metrics"],
        File::open(plant.daemon.home().join("scrape")).unwrap(),
    );
    for name in scrape
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE spool_")?.split(' ').next())
    {
        assert!(
            MANUAL.contains(&format!("`spool_{name}")),
            "spool_{name} is not in the manual"
        );
    }

    plant.clickhouse.stop();
    prometheus.wait_for_alerts(["SpoolCutOff", "SpoolDiskFilling"]);
    plant.clickhouse.start();
    let published = load.stop();
    plant.wait_for_exactly(published);
    prometheus.wait_for_data(&format!("spool_delivered_rows_total == {published}"));

    hide_table(&plant, true);
    plant.nats.publish(refused_rows(1));
    prometheus.wait_for_data("ALERTS{alertname='SpoolPaused'}");
    hide_table(&plant, false);
    prometheus.wait_for_data("ALERTS{alertname='SpoolDeadLetters'}");
    plant.daemon.run(&["dead", "drop", "--yes"]).expect_code(0);
    prometheus.wait_for_alerts([]);

    plant.daemon.stop();
    prometheus.wait_for_alerts(["SpoolDown"]);

    // The stream forgets messages while the daemon is away.
    plant.publish(10);
    plant.nats.api(
        &format!("STREAM.PURGE.{}", spool_rig::telemetry::STREAM),
        &Value::Null,
    );
    plant.publish(1);
    plant.daemon.start();
    prometheus.wait_for_data("ALERTS{alertname='SpoolRowsLost'}");
}
