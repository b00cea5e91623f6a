//! What an operator sees: `inspect`, `dump`, the listener, the history and the log.

mod account;
mod dump;
mod history;
mod inspect;
mod listener;
mod terminal;

use std::process::{Child, Command, Stdio};

use spool_rig::telemetry::{self, CONSUMER, STREAM};
use spool_rig::{Daemon, Message, Nats, Plant, Telemetry, Value, json, wait_until_ok};

/// Stands in the rows that the table refuses, and so in the server's words about them.
pub const PRIVATE: &str = "private-recipe";

/// Rows whose timestamp the plant's table cannot parse.
pub fn refused_rows(rows: u64) -> impl Iterator<Item = Message> {
    let row = |row| json!({"timestamp": format!("{PRIVATE} {row}")}).to_string();
    (0..rows).map(move |number| Message::new("opex.v1.telemetry.cnc-1", row(number)))
}

/// The first pipeline in `/status.json`.
#[track_caller]
pub fn served_status(daemon: &Daemon) -> Value {
    let mut status: Value = serde_json::from_str(&daemon.get("/status.json").body).expect("JSON");
    status["pipelines"][0].take()
}

#[track_caller]
pub fn wait_for_status(daemon: &Daemon, pointer: &str, expected: impl Into<Value>) -> Value {
    let expected = expected.into();
    wait_until_ok(
        &format!("{pointer} is {expected}"),
        || match served_status(daemon) {
            status if status.pointer(pointer) == Some(&expected) => Ok(status),
            status => Err(format!(
                "it is {:?}: {}",
                status.pointer(pointer),
                status["verdict"]
            )),
        },
    )
}

/// Pauses delivery, or lets it go on.
pub fn hide_table(plant: &Plant, is_hidden: bool) {
    let (from, to) = if is_hidden {
        ("telemetry", "hidden")
    } else {
        ("hidden", "telemetry")
    };
    plant
        .clickhouse
        .query(&format!("RENAME TABLE opex.{from} TO opex.{to}"));
}

/// A site with no link: it has NATS and a daemon, and every row waits.
struct Site {
    daemon: Daemon,
    nats: Nats,
    telemetry: Telemetry,
}

impl Site {
    fn new() -> Self {
        let (mut daemon, nats) = (Daemon::new(crate::spool()), Nats::started());
        nats.create_stream(&telemetry::stream_config());
        daemon.set(
            "nats",
            json!({"url": nats.url(), "stream": STREAM, "consumer": CONSUMER}),
        );
        daemon.set(
            "clickhouse",
            json!({"enabled": false, "sink_table": "telemetry"}),
        );
        daemon.set("spool.sync_interval", "20ms");
        Self {
            daemon,
            nats,
            telemetry: Telemetry::run("a"),
        }
    }

    /// Returns once they are in the spool.
    #[track_caller]
    fn publish(&mut self, rows: usize) {
        self.nats.publish(self.telemetry.by_ref().take(rows));
        self.nats.wait_until_acknowledged(STREAM, CONSUMER);
    }
}

/// A command whose output the test reads as it comes.
struct Piped(Child);

impl Piped {
    fn start(mut command: Command) -> Self {
        Self(
            command
                .stdin(Stdio::null())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    }
}

impl Drop for Piped {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

/// A figure from a file such as `/proc/PID/status`.
#[track_caller]
fn proc_figure(text: &str, label: &str) -> u64 {
    let figure = text
        .lines()
        .find_map(|line| line.strip_prefix(label)?.split_whitespace().next());
    figure
        .and_then(|figure| figure.parse().ok())
        .unwrap_or_else(|| panic!("no {label} in:\n{text}"))
}
