//! The manual's examples are run, and its links are followed.

use std::fs;
use std::path::{Path, PathBuf};

use spool_rig::telemetry::table_sql;
use spool_rig::{ClickHouse, Daemon, Value, json};

use crate::spool;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn pages() -> Vec<(PathBuf, String)> {
    let files =
        [PathBuf::from(ROOT), Path::new(ROOT).join("docs")].map(|dir| fs::read_dir(dir).unwrap());
    let paths = files
        .into_iter()
        .flatten()
        .map(|entry| entry.unwrap().path());
    let pages = paths.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    pages
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
        .collect()
}

pub fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```")
        .skip(1)
        .step_by(2)
        .filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

#[test]
fn every_config_is_accepted() {
    let pages = pages();
    let examples = pages.iter().flat_map(|(_, page)| blocks(page, "yaml"));
    let mut checked = 0;
    for example in examples.chain([include_str!("../../deploy/compose/spool.yaml")]) {
        println!("{example}");
        let config: Value = serde_saphyr::from_str(example).unwrap();
        if config["scrape_configs"].is_null() {
            check_config(example, config);
            checked += 1;
        } else {
            check_prometheus_config(example);
        }
    }
    check_prometheus_config(include_str!("../../deploy/compose/prometheus.yml"));
    assert!(checked > 5, "only {checked} examples were found");
}

/// An example may leave out what is required. The command reads the config, and asks no server.
fn check_config(example: &str, mut config: Value) {
    let mut daemon = Daemon::new(spool());
    for (section, key) in [("nats", "stream"), ("clickhouse", "sink_table")] {
        if config[section][key].is_null() {
            config[section][key] = json!("example");
        }
    }
    config["spool"]["dir"] = json!(daemon.dir());
    for (name, _) in example
        .split("${")
        .skip(1)
        .filter_map(|rest| rest.split_once('}'))
    {
        daemon.env(name, "example");
    }
    daemon
        .write_config(config.to_string())
        .run(&["dead", "list"])
        .expect_code(0);
}

fn check_prometheus_config(example: &str) {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("prometheus.yml"), example).unwrap();
    fs::copy(
        Path::new(ROOT).join("deploy/prometheus/alerts.yml"),
        dir.path().join("alerts.yml"),
    )
    .unwrap();
    let mut promtool = std::process::Command::new(spool_rig::servers::promtool());
    let output = promtool
        .args(["check", "config", "prometheus.yml"])
        .current_dir(&dir)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn every_sql_statement_runs() {
    let server = ClickHouse::started();
    let mut scripts: Vec<String> = pages()
        .iter()
        .map(|(_, page)| blocks(page, "sql").collect::<Vec<_>>().join("\n;"))
        .collect();
    scripts.retain(|script| !script.is_empty());
    assert!(scripts.len() > 2, "only {} pages have SQL", scripts.len());
    scripts.push(include_str!("../../deploy/compose/table.sql").to_owned());

    for script in scripts {
        create_the_tables_that_examples_assume(&server, &script);
        let lines: Vec<_> = script
            .lines()
            .map(|line| line.split("-- ").next().unwrap())
            .collect();
        for statement in lines
            .join("\n")
            .split(';')
            .map(str::trim)
            .filter(|sql| !sql.is_empty())
        {
            // ClickHouse's library build cannot manage users, but it parses the statements.
            let manages_users = [
                "GRANT",
                "REVOKE",
                "CREATE USER",
                "CREATE ROLE",
                "CREATE ROW POLICY",
            ];
            if manages_users
                .iter()
                .any(|words| statement.starts_with(words))
            {
                server.query(&format!("SELECT formatQuery($sql${statement}$sql$)"));
            } else {
                server.query(statement);
            }
        }
    }
}

fn create_the_tables_that_examples_assume(server: &ClickHouse, script: &str) {
    server.query(
        "CREATE OR REPLACE TABLE metrics (group_id String, message_type String, node String, device String,
         timestamp DateTime, name String, alias Nullable(UInt64), datatype Nullable(UInt32), value Nullable(String),
         value_number Nullable(Float64), nats_timestamp DateTime64(9)) ENGINE = Log",
    );
    for table in ["db.t", "opex.telemetry", "plant.telemetry"] {
        let (database, _) = table.split_once('.').unwrap();
        server.query(&format!("DROP DATABASE IF EXISTS {database}"));
        server.query(&format!("CREATE DATABASE {database}"));
        let mut created = script.split("CREATE TABLE ").skip(1);
        if !created.any(|rest| rest.split([' ', '\n', '(']).next() == Some(table)) {
            server.query(&table_sql(table, &[]));
            let engine =
                table.replace('.', ", ") + ", 1, 10, 100, 10000, 100000, 1000000, 10000000";
            server.query(&format!(
                "CREATE TABLE {table}_buffer (raw String) ENGINE = Buffer({engine})"
            ));
        }
    }
}

#[test]
fn every_link_leads_somewhere() {
    let anchors = |page: String| -> Vec<String> {
        let headings = page.lines().filter(|line| line.starts_with('#'));
        let anchor = |heading: &str| {
            let words = heading
                .trim_start_matches(['#', ' '])
                .to_lowercase()
                .replace(' ', "-");
            words
                .chars()
                .filter(|&c| c.is_alphanumeric() || c == '-' || c == '_')
                .collect()
        };
        headings.map(anchor).collect()
    };
    let mut broken = Vec::new();
    for (path, page) in pages() {
        let prose: String = page.split("```").step_by(2).collect();
        let links = prose
            .split("](")
            .skip(1)
            .filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                path.clone()
            } else {
                path.with_file_name(file)
            };
            let has_anchor =
                || anchors(fs::read_to_string(&target).unwrap()).contains(&anchor.to_owned());
            if !(target.exists() && (anchor.is_empty() || has_anchor())) {
                broken.push(format!("{}: {link}", path.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
