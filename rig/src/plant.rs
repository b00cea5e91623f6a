//! NATS, ClickHouse and the daemon, wired together as in a plant with four CNC machines.

use std::path::Path;

use anyhow::ensure;
use serde_json::{Value, json};

use crate::telemetry::{self, CONSUMER, IDENTITY_COLUMNS, STREAM, SUBJECTS, TABLE};
use crate::{ClickHouse, Count, Daemon, Load, Nats, Proxy, Telemetry, wait_until_ok};

/// The servers are running and have their stream and table. The daemon waits to be started.
pub struct Plant {
    pub daemon: Daemon,
    pub nats: Nats,
    pub clickhouse: ClickHouse,
    /// The run `a`, which [`publish`](Plant::publish) draws from.
    pub telemetry: Telemetry,
    loads_started: u32,
}

impl Plant {
    pub fn new(binary: impl AsRef<Path>) -> Plant {
        Plant::with(binary, Nats::started(), ClickHouse::started())
    }

    /// On servers of the caller's making. A stream or table that is already there is kept.
    pub fn with(binary: impl AsRef<Path>, nats: Nats, clickhouse: ClickHouse) -> Plant {
        if nats
            .try_api(&format!("STREAM.INFO.{STREAM}"), &Value::Null)
            .is_err()
        {
            nats.create_stream(&telemetry::stream_config());
        }
        clickhouse.query("CREATE DATABASE IF NOT EXISTS opex");
        if clickhouse.number(&format!("EXISTS {TABLE}")) == 0 {
            clickhouse.query(&telemetry::table_sql(TABLE, &[]));
        }
        let mut daemon = Daemon::new(binary);
        daemon.set(
            "nats",
            json!({"url": nats.url(), "stream": STREAM, "subjects": [SUBJECTS], "consumer": CONSUMER}),
        );
        daemon.set(
            "clickhouse",
            json!({
                "enabled": true,
                "url": clickhouse.url(),
                "database": "opex",
                "sink_table": "telemetry",
                "sink_batch": {
                    "sink_batch_rows": 500,
                    "sink_batch_interval_ms": 1000,
                    "max_backlog_rows": 2000,
                    "on_full": "block",
                },
            }),
        );
        Plant {
            daemon,
            nats,
            clickhouse,
            telemetry: Telemetry::run("a"),
            loads_started: 0,
        }
    }

    /// Raises the table to `exactly-once`.
    #[track_caller]
    pub fn add_identity_columns(&self) {
        let additions = IDENTITY_COLUMNS
            .map(|column| format!("ADD COLUMN {column}"))
            .join(", ");
        self.clickhouse
            .query(&format!("ALTER TABLE {TABLE} {additions}"));
    }

    /// Deletes the stream and makes it again, with `changes` laid over its usual config.
    #[track_caller]
    pub fn recreate_stream(&self, changes: &Value) {
        let mut config = telemetry::stream_config();
        for (key, value) in changes.as_object().expect("changes are a JSON object") {
            config[key] = value.clone();
        }
        self.nats
            .api(&format!("STREAM.DELETE.{STREAM}"), &Value::Null);
        self.nats.create_stream(&config);
    }

    /// Begins another story on the same servers: no daemon, spool or rows, and a new stream with
    /// `changes`.
    #[track_caller]
    pub fn start_over(&mut self, changes: &Value) {
        // A clean stop leaves no insert on its way to the next story's table.
        if self.daemon.process().is_running() {
            self.daemon.stop();
        }
        if self.daemon.dir().exists() {
            std::fs::remove_dir_all(self.daemon.dir()).expect("delete the spool");
        }
        self.recreate_stream(changes);
        self.clickhouse.query(&format!("DROP TABLE {TABLE} SYNC"));
        self.clickhouse.query(&telemetry::table_sql(TABLE, &[]));
        self.telemetry = Telemetry::run("a");
    }

    /// Puts a proxy between the daemon and ClickHouse, from the daemon's next start.
    pub fn proxy(&mut self) -> Proxy {
        let proxy = Proxy::before(&self.clickhouse);
        self.daemon.set("clickhouse.url", proxy.url());
        proxy
    }

    /// Publishes the next `rows` records, and waits until NATS has confirmed them.
    #[track_caller]
    pub fn publish(&mut self, rows: u64) {
        self.nats
            .publish(self.telemetry.by_ref().take(rows as usize));
    }

    /// Starts publishing in the background, under a new run label.
    pub fn load(&mut self, rows_per_second: u64) -> Load {
        self.loads_started += 1;
        Load::start(
            &self.nats,
            Telemetry::run(&format!("load-{}", self.loads_started)),
            rows_per_second,
        )
    }

    #[track_caller]
    pub fn wait_until_acknowledged(&self) {
        self.nats.wait_until_acknowledged(STREAM, CONSUMER);
    }

    /// Waits until the daemon has taken everything from NATS and has no backlog.
    #[track_caller]
    pub fn wait_until_drained(&self) {
        self.wait_until_acknowledged();
        wait_until_ok("the backlog is empty", || {
            let pipeline = self.daemon.inspect();
            ensure!(pipeline["backlog_rows"] == 0, "inspect says {pipeline:#}");
            Ok(())
        });
    }

    /// Demands `rows` distinct rows and no more, once the daemon has nothing left that could double
    /// one.
    #[track_caller]
    pub fn wait_for_exactly(&self, rows: u64) {
        self.clickhouse.wait_for_rows(TABLE, rows);
        self.wait_until_drained();
        let count = self.clickhouse.count();
        assert_eq!(
            count,
            Count::exactly(rows),
            "by run: {:?}",
            self.clickhouse.count_by_run(TABLE)
        );
    }
}
