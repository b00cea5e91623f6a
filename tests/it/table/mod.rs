//! The ClickHouse side. The cases of one test are pipelines of one daemon: each reads the whole
//! stream into a table of its own name, so they run side by side.

mod answers;
mod audit;
mod check;
mod dead_letters;
mod doubt;
mod gateways;
mod pauses;
mod targets;
mod verify;

use anyhow::ensure;
use spool_rig::telemetry::{IDENTITY_COLUMNS, table_sql};
use spool_rig::{ClickHouse, Count, Message, Nats, Plant, Proxy, Value, json, wait_until_ok};

/// A record's own number, in SQL.
const NUMBER: &str = "JSONExtractUInt(raw, 'metadata', 'sequence')";
const WINDOW: &str = "SETTINGS non_replicated_deduplication_window = 1000";

/// A plant whose ClickHouse has these users, and a cluster `here` whose one shard is itself.
fn plant_with_users(users: &str) -> Plant {
    let cluster = "<remote_servers><here><shard><replica>
        <host>127.0.0.1</host><port>{tcp_port}</port>
    </replica></shard></here></remote_servers>";
    let clickhouse = ClickHouse::builder().config(cluster).users(users).start();
    let mut plant = Plant::with(crate::spool(), Nats::started(), clickhouse);
    plant
        .daemon
        .set("clickhouse.sink_batch.sink_batch_interval_ms", 100);
    plant
}

fn plant() -> Plant {
    plant_with_users("")
}

/// A user with no password, and a profile of the same name.
fn user(name: &str, profile: &str, grant: &str) -> String {
    format!(
        "<profiles><{name}>{profile}</{name}></profiles><users><{name}><password/><profile>{name}</profile>
         <grants><query>GRANT {grant}</query></grants></{name}></users>"
    )
}

/// Joins what [`user`] gave.
fn users(all: &[String]) -> String {
    let part = |tag: &str| {
        let (open, close) = (format!("<{tag}>"), format!("</{tag}>"));
        let inner = all.iter().map(|xml| {
            xml.split_once(&open)
                .unwrap()
                .1
                .split_once(&close)
                .unwrap()
                .0
        });
        format!("{open}{}{close}", inner.collect::<String>())
    };
    part("profiles") + &part("users")
}

fn locked(setting: &str, value: &str) -> String {
    format!(
        "<{setting}>{value}</{setting}><constraints><{setting}><readonly/></{setting}></constraints>"
    )
}

/// The same record with a timestamp that the plant's table cannot parse.
fn spoiled(message: Message) -> Message {
    let payload = String::from_utf8_lossy(&message.payload)
        .replace(r#""timestamp":"2"#, r#""timestamp":"","was":"2"#);
    Message {
        payload: payload.into_bytes().into(),
        ..message
    }
}

/// Publishes the next `rows` records, with those spoiled whose number `is_bad`.
fn publish_with_bad(plant: &mut Plant, rows: u64, is_bad: impl Fn(u64) -> bool) {
    let messages = (0..rows).zip(plant.telemetry.by_ref());
    plant
        .nats
        .publish(messages.map(|(number, row)| if is_bad(number) { spoiled(row) } else { row }));
}

trait Cases {
    /// Adds a pipeline that writes to `opex.NAME`.
    fn case(&mut self, name: &str);
    /// The same, with the plant's usual table, with or without the identity columns.
    fn usual_case(&mut self, name: &str, has_identity: bool);
    /// Sets a key of the pipeline's `clickhouse` section.
    fn configure(&mut self, name: &str, key: &str, value: impl Into<Value>);
    fn proxy_for(&mut self, name: &str) -> Proxy;
    fn sql(&self, sql: impl AsRef<str>);
    fn rows_in(&self, name: &str) -> Count;
    fn status(&self, name: &str) -> Value;
    fn wait_for_status(&self, name: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Value;
    /// Waits until the pipeline has taken so many messages, and none of them is waiting.
    fn wait_for_delivery(&self, name: &str, received: u64) -> Value;
    /// The same, and demands that each is in the table once.
    fn expect_all_once(&self, name: &str, rows: u64);
    /// One pipeline's part of `spool ARGS --json`, which must end with `code`.
    fn report(&self, name: &str, args: &[&str], code: i32) -> Value;
}

impl Cases for Plant {
    fn case(&mut self, name: &str) {
        let pipeline = json!({"nats": {"consumer": name}, "clickhouse": {"sink_table": name}});
        self.daemon.set(&format!("pipelines.{name}"), pipeline);
    }

    #[track_caller]
    fn usual_case(&mut self, name: &str, has_identity: bool) {
        self.sql(table_sql(
            &format!("opex.{name}"),
            if has_identity { &IDENTITY_COLUMNS } else { &[] },
        ));
        self.case(name);
    }

    fn configure(&mut self, name: &str, key: &str, value: impl Into<Value>) {
        self.daemon
            .set(&format!("pipelines.{name}.clickhouse.{key}"), value);
    }

    fn proxy_for(&mut self, name: &str) -> Proxy {
        let proxy = Proxy::before(&self.clickhouse);
        self.configure(name, "url", proxy.url());
        proxy
    }

    #[track_caller]
    fn sql(&self, sql: impl AsRef<str>) {
        self.clickhouse.query(sql.as_ref());
    }

    #[track_caller]
    fn rows_in(&self, name: &str) -> Count {
        self.clickhouse.count_in(&format!("opex.{name}"))
    }

    #[track_caller]
    fn status(&self, name: &str) -> Value {
        let status: Value = serde_json::from_str(&self.daemon.get("/status.json").body).unwrap();
        let mut pipelines = status["pipelines"].as_array().unwrap().iter();
        let mut pipeline = pipelines
            .find(|pipeline| pipeline["name"] == name)
            .unwrap()
            .clone();
        // They would bury a failure's message.
        pipeline
            .as_object_mut()
            .unwrap()
            .retain(|key, _| !["history", "samples", "subjects"].contains(&&**key));
        pipeline
    }

    #[track_caller]
    fn wait_for_status(&self, name: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        wait_until_ok(&format!("{name} {what}"), || {
            let status = self.status(name);
            ensure!(holds(&status), "{status}");
            Ok(status)
        })
    }

    #[track_caller]
    fn wait_for_delivery(&self, name: &str, received: u64) -> Value {
        self.wait_for_status(name, &format!("has delivered {received} rows"), |status| {
            status["received_rows"] == received
                && status["backlog_rows"] == 0
                && status["batch"].is_null()
        })
    }

    #[track_caller]
    fn expect_all_once(&self, name: &str, rows: u64) {
        let status = self.wait_for_delivery(name, rows);
        assert_eq!(self.rows_in(name), Count::exactly(rows), "{status}");
    }

    #[track_caller]
    fn report(&self, name: &str, args: &[&str], code: i32) -> Value {
        let args = [args, &["--json", "--pipeline", name]].concat();
        self.daemon.run(&args).expect_code(code).json()["pipelines"][0].take()
    }
}

/// Demands that `report` has the fields of `expected`, with the same values.
#[track_caller]
fn assert_has(report: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&report[key], value, "{key} in {report}");
    }
}

#[track_caller]
fn assert_says(text: impl ToString, words: &str) {
    let text = text.to_string();
    assert!(text.contains(words), "no {words:?} in: {text}");
}
