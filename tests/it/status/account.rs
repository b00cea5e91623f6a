//! Every view tells the same story, and the table bears it out.

use spool_rig::telemetry::TABLE;
use spool_rig::{Count, Daemon, Message, Plant, Value, json, wait_for, wait_until};

use super::{PRIVATE, hide_table, refused_rows, served_status, wait_for_status};
use crate::plant;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct Account {
    delivered: u64,
    waiting: u64,
    filtered: u64,
    dead: u64,
    lost: u64,
}

impl Account {
    #[track_caller]
    fn adding_up([received, delivered, waiting, filtered, dead, lost]: [u64; 6]) -> Self {
        let account = Self {
            delivered,
            waiting,
            filtered,
            dead,
            lost,
        };
        assert_eq!(
            received,
            delivered + waiting + filtered + dead + lost,
            "{account:?}"
        );
        account
    }

    fn of_json(pipeline: &Value) -> Self {
        let terms = [
            "received",
            "delivered",
            "backlog",
            "filtered",
            "dead",
            "lost",
        ];
        Self::adding_up(terms.map(|term| pipeline[format!("{term}_rows")].as_u64().unwrap()))
    }

    fn of_report(report: &str) -> Self {
        let line = report
            .lines()
            .find(|line| line.contains(" received = "))
            .expect("an account");
        let numbers = line
            .split_whitespace()
            .filter_map(|word| word.replace(',', "").parse().ok());
        Self::adding_up(numbers.collect::<Vec<_>>().try_into().unwrap())
    }

    fn of_metrics(scrape: &str) -> Self {
        let value = |name| {
            let series = format!("spool_{name}{{pipeline=\"default\"}} ");
            scrape
                .lines()
                .find_map(|line| line.strip_prefix(&series)?.parse().ok())
                .expect(name)
        };
        let names = [
            "received_rows_total",
            "delivered_rows_total",
            "backlog_rows",
            "filtered_rows_total",
            "dead_letter_rows",
            "lost_rows_total",
        ];
        Self::adding_up(names.map(value))
    }
}

fn look(daemon: &Daemon) -> [Account; 4] {
    [
        Account::of_report(&daemon.run(&["inspect"]).stdout),
        Account::of_json(&daemon.inspect()),
        Account::of_json(&served_status(daemon)),
        Account::of_metrics(&daemon.get("/metrics").body),
    ]
}

/// Waits until every view shows `state` and `account`. Returns the report of `inspect`.
#[track_caller]
fn agree(daemon: &Daemon, state: &str, account: Account) -> String {
    wait_for_status(daemon, "/state", state);
    wait_for("each view's account", [account; 4], || look(daemon));
    assert_eq!(daemon.inspect()["state"], state);
    assert_eq!(
        daemon.metric(&format!(
            "spool_state{{pipeline=\"default\",state=\"{state}\""
        )),
        1.0
    );
    assert_eq!(
        daemon.get("/readyz").status,
        if state == "flowing" { 200 } else { 503 }
    );
    assert_eq!(daemon.get("/healthz").status, 200);

    let report = daemon
        .run(&["inspect"])
        .expect_code((state == "paused").into())
        .stdout;
    let headline = served_status(daemon)["verdict"]["headline"].take();
    assert!(
        report.starts_with(&format!("default: {}", headline.as_str().unwrap())),
        "{headline}\n{report}"
    );
    println!("{report}");
    report
}

#[track_caller]
fn assert_says(report: &str, phrases: &[&str]) {
    phrases
        .iter()
        .for_each(|phrase| assert!(report.contains(phrase), "no {phrase:?} in:\n{report}"));
}

/// The states that the log has named for one side, in order. Every line must be JSON.
fn logged_states(plant: &Plant, side: &str) -> Vec<String> {
    let parse = |line: &str| {
        serde_json::from_str::<Value>(line).unwrap_or_else(|_| panic!("not JSON: {line}"))
    };
    let lines: Vec<_> = plant.daemon.log().lines().map(parse).collect();
    assert!(
        lines
            .iter()
            .all(|line| line["timestamp"].is_string() && line["level"].is_string())
    );
    let own = lines
        .iter()
        .filter(|line| line["message"].as_str().unwrap().starts_with(side));
    own.filter_map(|line| Some(line["state"].as_str()?.to_owned()))
        .collect()
}

#[test]
fn all_views_agree_through_an_outage_a_pause_dead_letters_and_restarts() {
    let mut plant = plant();
    plant.add_identity_columns();
    plant.daemon.set(
        "drop",
        json!([{"field": "status.state", "equals": "OFFLINE"}]),
    );
    plant
        .daemon
        .set("clickhouse.sink_batch.sink_batch_interval_ms", 50);
    plant.daemon.start_with(&["--log-format", "json"]);
    let mut account = Account::default();
    assert_says(
        &agree(&plant.daemon, "flowing", account),
        &["Safe. No message has arrived yet."],
    );

    // Under load no two looks are alike, but each adds up and claims no more than the table has.
    let load = plant.load(1_000);
    wait_until("a thousand rows are delivered", || {
        let claimed = look(&plant.daemon).map(|account| account.delivered);
        assert!(
            claimed.is_sorted() && claimed[3] <= plant.clickhouse.count().rows,
            "{claimed:?}"
        );
        claimed[0] >= 1_000
    });
    account.delivered = load.stop();
    let report = agree(&plant.daemon, "flowing", account);
    assert_says(
        &report,
        &[
            "Safe. Everything received is in the table.",
            "exactly-once",
            "until they have been checked in the table",
        ],
    );
    assert_eq!(plant.clickhouse.count(), Count::exactly(account.delivered));

    plant.clickhouse.stop();
    plant.publish(1_200);
    let report = agree(
        &plant.daemon,
        "cut_off",
        Account {
            waiting: 1_200,
            ..account
        },
    );
    assert_says(
        &report,
        &[
            "Safe. 1,200 rows waiting on disk since ",
            "refuses connections",
            "`spool check`",
        ],
    );
    wait_until("it says when the disk will be full", || {
        plant
            .daemon
            .run(&["inspect"])
            .stdout
            .contains("Disk full in ")
    });
    plant.clickhouse.start();
    account.delivered += 1_200;
    agree(&plant.daemon, "flowing", account);

    hide_table(&plant, true);
    plant.publish(300);
    let report = agree(
        &plant.daemon,
        "paused",
        Account {
            waiting: 300,
            ..account
        },
    );
    assert_says(
        &report,
        &[
            "Paused. 300 rows waiting",
            "Nothing is lost.",
            "clickhouse.sink_table",
        ],
    );
    hide_table(&plant, false);
    account.delivered += 300;

    let offline = Message::new(
        "opex.v1.telemetry.cnc-2",
        r#"{"status":{"state":"OFFLINE"}}"#,
    );
    plant
        .nats
        .publish(refused_rows(3).chain(std::iter::repeat_n(offline, 5)));
    (account.dead, account.filtered) = (3, 5);
    let report = agree(&plant.daemon, "flowing", account);
    assert_says(
        &report,
        &[
            "3 rows set aside as dead letters.",
            "`spool dead list`",
            "3 rows: Cannot",
        ],
    );
    assert_eq!(plant.clickhouse.count(), Count::exactly(account.delivered));
    for view in [
        report,
        plant.daemon.get("/status.json").body,
        plant.daemon.get("/metrics").body,
    ] {
        assert!(!view.contains(PRIVATE), "a payload shows in:\n{view}");
    }

    plant.daemon.run(&["dead", "drop", "--yes"]).expect_code(0);
    plant.nats.publish(refused_rows(2));
    (account.dead, account.lost) = (2, 3);
    assert_says(
        &agree(&plant.daemon, "flowing", account),
        &["discarded with `spool dead drop`"],
    );

    plant.daemon.stop();
    assert_eq!(
        logged_states(&plant, "delivery"),
        ["flowing", "cut_off", "flowing", "paused", "flowing"]
    );
    assert_eq!(logged_states(&plant, "intake"), ["flowing"]);
    let report = plant.daemon.run(&["inspect"]).expect_code(0).stdout;
    println!("{report}");
    assert_eq!(
        [
            Account::of_report(&report),
            Account::of_json(&plant.daemon.inspect())
        ],
        [account; 2]
    );
    assert_says(
        &report,
        &[
            "No daemon answers",
            "2 rows: Cannot",
            "ClickHouse outage",
            "paused",
        ],
    );

    // Were the totals to dip at a start, Prometheus would take that for a reset and count them
    // again.
    plant.daemon.start();
    assert_eq!(look(&plant.daemon), [account; 4]);

    plant.publish(500);
    plant.daemon.kill();
    Account::of_json(&plant.daemon.inspect());
    plant.daemon.start();
    account.delivered += 500;
    agree(&plant.daemon, "flowing", account);
    assert_eq!(
        plant.clickhouse.count_in(TABLE),
        Count::exactly(account.delivered)
    );
}
