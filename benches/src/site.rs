//! The two servers with their streams and tables, and daemons on the default config between them.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use spool_rig::telemetry::{self, CONSUMER};
use spool_rig::{ClickHouse, Daemon, Nats, Value, json, patience, wait_until_ok};

use crate::rows::{Tally, subject_prefix};

pub const TABLE: &str = telemetry::TABLE;

#[derive(Clone, Copy, PartialEq)]
pub enum Table {
    /// The plant's, which parses each payload for four of its columns.
    Deduplicated,
    /// The same, raised as `spool check` advises.
    ExactlyOnce,
    /// Eight typed columns beside `raw`, which `clickhouse.columns` fills.
    Typed,
    /// The same with no `raw`.
    OnlyTyped,
    /// Takes any bytes.
    Plain,
}

/// Each column's name, type and path.
pub const TYPED_COLUMNS: [(&str, &str, &str); 8] = [
    ("ts", "DateTime64(3, 'UTC')", "timestamp"),
    ("machine_id", "LowCardinality(String)", "machine.id"),
    ("state", "LowCardinality(String)", "status.state"),
    ("speed", "Float64", "spindle.speed"),
    ("load", "Float32", "spindle.load"),
    ("x", "Float64", "axes.x"),
    ("y", "Float64", "axes.y"),
    ("sequence", "UInt64", "metadata.sequence"),
];

impl Table {
    fn sql(self) -> String {
        let create = |columns: &str, order: &str| {
            format!(
                "CREATE TABLE {TABLE} (raw String{columns}) ENGINE = MergeTree ORDER BY ({order}) \
                 SETTINGS non_replicated_deduplication_window = 1000"
            )
        };
        match self {
            Self::Deduplicated => telemetry::table_sql(TABLE, &[]),
            Self::ExactlyOnce => {
                let columns = telemetry::IDENTITY_COLUMNS
                    .map(|column| format!("{column} CODEC(Delta, ZSTD)"));
                let index = "INDEX spool_look nats_timestamp TYPE minmax GRANULARITY 1";
                telemetry::table_sql(TABLE, &[&columns[0], &columns[1], index])
            }
            Self::Typed => create(
                &TYPED_COLUMNS
                    .map(|(name, kind, _)| format!(", {name} {kind}"))
                    .concat(),
                "machine_id, ts",
            ),
            Self::OnlyTyped => Self::Typed.sql().replace("raw String, ", ""),
            Self::Plain => create("", ""),
        }
    }

    pub fn configure(self, daemon: &mut Daemon) {
        for (name, _, path) in TYPED_COLUMNS
            .iter()
            .filter(|_| matches!(self, Self::Typed | Self::OnlyTyped))
        {
            daemon.set(&format!("clickhouse.columns.{name}"), *path);
        }
    }
}

pub fn stream(pipeline: u64) -> String {
    format!("ROWS_{pipeline}")
}

pub fn log_dir(spool_dir: &Path, pipeline: u64) -> PathBuf {
    spool_dir.join(format!("p{pipeline}"))
}

pub struct Site {
    pub nats: Nats,
    pub clickhouse: ClickHouse,
    binary: PathBuf,
}

impl Site {
    /// With a stream for each of `pipelines`, whose config has `changes` laid over the plant's.
    pub fn new(binary: &Path, pipelines: u64, changes: &Value, table: Table) -> Self {
        Self::with(Nats::started(), binary, pipelines, changes, table)
    }

    pub fn with(nats: Nats, binary: &Path, pipelines: u64, changes: &Value, table: Table) -> Self {
        let site = Self {
            nats,
            clickhouse: ClickHouse::started(),
            binary: binary.to_owned(),
        };
        for pipeline in 0..pipelines {
            let mut config = telemetry::stream_config();
            config["name"] = stream(pipeline).into();
            config["subjects"] = json!([format!("{}.>", subject_prefix(pipeline))]);
            for (key, value) in changes.as_object().into_iter().flatten() {
                config[key] = value.clone();
            }
            site.nats.create_stream(&config);
        }
        site.clickhouse.query("CREATE DATABASE opex");
        site.new_table(table);
        site
    }

    pub fn new_table(&self, table: Table) {
        self.clickhouse
            .query(&format!("DROP TABLE IF EXISTS {TABLE} SYNC"));
        self.clickhouse.query(&table.sql());
    }

    /// Not yet running. Its config only says where things are.
    pub fn daemon(&self, pipelines: impl IntoIterator<Item = u64>) -> Daemon {
        let mut daemon = Daemon::new(&self.binary);
        daemon.set("nats.url", self.nats.url());
        daemon.set(
            "clickhouse",
            json!({"url": self.clickhouse.url(), "sink_table": TABLE}),
        );
        for pipeline in pipelines {
            let nats = json!({"stream": stream(pipeline), "consumer": CONSUMER});
            daemon.set(&format!("pipelines.p{pipeline}.nats"), nats);
        }
        daemon
    }

    /// One for each pipeline, which syncs and sends once in each `interval`. They are started over
    /// one interval, since real boxes are not in step.
    pub fn start_quiet_daemons(
        &self,
        count: u64,
        interval: Duration,
        configure: impl Fn(&mut Daemon),
    ) -> Vec<Daemon> {
        let started = Instant::now();
        let start = |pipeline| {
            let mut daemon = self.daemon([pipeline]);
            daemon.set("spool.sync_interval", format!("{}s", interval.as_secs()));
            daemon.set(
                "clickhouse.sink_batch.sink_batch_interval_ms",
                interval.as_millis() as u64,
            );
            configure(&mut daemon);
            let its_turn = interval.mul_f64(pipeline as f64 / count as f64);
            std::thread::sleep(its_turn.saturating_sub(started.elapsed()));
            start_until_ready(&mut daemon);
            daemon
        };
        (0..count).map(start).collect()
    }

    /// So that the next daemon begins at the beginning.
    pub fn delete_consumer(&self, pipeline: u64, consumer: &str) {
        self.nats
            .try_api(
                &format!("CONSUMER.DELETE.{}.{consumer}", stream(pipeline)),
                &Value::Null,
            )
            .ok();
    }

    pub fn acknowledged_rows(&self, pipeline: u64, consumer: &str) -> u64 {
        let info = self.nats.consumer_info(&stream(pipeline), consumer);
        info.ok()
            .and_then(|info| info["ack_floor"]["stream_seq"].as_u64())
            .unwrap_or(0)
    }

    pub fn stored_rows(&self) -> u64 {
        self.clickhouse
            .number(&format!("SELECT count() FROM {TABLE}"))
    }

    /// Demands that the table comes to hold exactly what was published.
    #[track_caller]
    pub fn check_table(&self, published: Tally) {
        self.clickhouse.wait_for_rows(TABLE, published.rows);
        assert_eq!(
            Tally::of_table(&self.clickhouse, TABLE),
            published,
            "the table is not what was published"
        );
    }
}

/// From starting the process until every pipeline has both its servers and has begun to move rows.
pub fn start_until_ready(daemon: &mut Daemon) -> Duration {
    let started = Instant::now();
    daemon.spawn(&[]);
    wait_until_ok("spool is ready", || {
        assert!(daemon.process().is_running(), "spool has ended by itself");
        let answer = daemon
            .port()
            .is_listening()
            .then(|| daemon.get("/readyz"))
            .ok_or("it does not listen")?;
        if answer.status == 200 {
            Ok::<_, String>(started.elapsed())
        } else {
            Err(answer.body)
        }
    })
}

/// Writes out what earlier runs left in the page cache, so that the next does not pay for it.
pub fn settle_disk() {
    let dir = File::open(std::env::temp_dir()).expect("open the temporary directory");
    rustix::fs::syncfs(dir).expect("sync the temporary directory");
}

/// Seconds from `started` until `progress` reaches `total`. Looking costs the servers time, so it
/// looks seldom until the end is near.
#[track_caller]
pub fn seconds_until(started: Instant, total: u64, mut progress: impl FnMut() -> u64) -> f64 {
    const PAUSES: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(200));
    let (mut done, mut expected_end) = (0, Duration::ZERO);
    loop {
        let (now_done, elapsed) = (progress(), started.elapsed());
        if now_done >= total {
            return elapsed.as_secs_f64();
        }
        assert!(
            elapsed < patience(),
            "gave up with {now_done} of {total} rows"
        );
        if now_done != done {
            (done, expected_end) = (
                now_done,
                elapsed.mul_f64(total as f64 / now_done.max(1) as f64),
            );
        }
        let pause = if done == 0 {
            elapsed / 4
        } else {
            expected_end.saturating_sub(elapsed) / 4
        };
        std::thread::sleep(pause.max(elapsed / 100).clamp(PAUSES.0, PAUSES.1));
    }
}
