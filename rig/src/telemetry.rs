//! Four simulated CNC machines, and the stream and table that their plant uses.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{Message, NatsClient};

pub const STREAM: &str = "OPEX_TELEMETRY";
pub const CONSUMER: &str = "spool";
pub const TABLE: &str = "opex.telemetry";
pub const SUBJECTS: &str = "opex.v1.telemetry.*";

/// Added to the table, these raise it to `exactly-once`.
pub const IDENTITY_COLUMNS: [&str; 2] = ["nats_sequence UInt64", "nats_timestamp DateTime64(9)"];

/// 2026-12-17T09:33:20Z. A fixed start makes a row depend on its run and sequence alone.
const FIRST_ROW_MS: i64 = 1_797_500_000_000;

/// Limits retention for 30 days.
pub fn stream_config() -> Value {
    let max_age_ns = Duration::from_secs(30 * 24 * 3600).as_nanos() as u64;
    json!({"name": STREAM, "subjects": [SUBJECTS], "retention": "limits", "max_age": max_age_ns})
}

/// The plant's `CREATE TABLE`, under any name and with any further columns.
pub fn table_sql(table: &str, more_columns: &[&str]) -> String {
    let more: String = more_columns
        .iter()
        .map(|column| format!(",\n    {column}"))
        .collect();
    format!(
        "CREATE TABLE {table} (
    raw String,
    ts DateTime64(3, 'UTC') MATERIALIZED parseDateTime64BestEffort(JSONExtractString(raw, 'timestamp'), 3, 'UTC'),
    machine_id LowCardinality(String) MATERIALIZED JSONExtractString(raw, 'machine', 'id'),
    state LowCardinality(String) MATERIALIZED JSONExtractString(raw, 'status', 'state'),
    spindle_speed Float64 MATERIALIZED JSONExtractFloat(raw, 'spindle', 'speed'){more}
) ENGINE = MergeTree PARTITION BY toYYYYMM(ts) ORDER BY (machine_id, ts)
SETTINGS non_replicated_deduplication_window = 1000"
    )
}

/// An endless run of records of about 300 bytes, numbered from 0, each with a `Nats-Msg-Id`.
#[derive(Debug, Clone)]
pub struct Telemetry {
    run: String,
    next_sequence: u64,
    noise_bytes: usize,
}

impl Telemetry {
    pub fn run(label: &str) -> Telemetry {
        Telemetry {
            run: label.to_owned(),
            next_sequence: 0,
            noise_bytes: 0,
        }
    }

    /// Adds a field of random letters and digits, which hardly compresses.
    pub fn with_noise(self, noise_bytes: usize) -> Telemetry {
        Telemetry {
            noise_bytes,
            ..self
        }
    }

    /// The record with this number. It is the same at every call.
    pub fn message(&self, sequence: u64) -> Message {
        let mut random = fastrand::Rng::with_seed(sequence);
        let machine = sequence % 4 + 1;
        let timestamp = jiff::Timestamp::from_millisecond(FIRST_ROW_MS + sequence as i64 * 25)
            .expect("within the calendar");
        let job = sequence / 2_000 + machine;
        let state = [
            "RUNNING",
            "RUNNING",
            "RUNNING",
            "IDLE",
            "RUNNING",
            "TOOL_CHANGE",
        ][job as usize % 6];
        let program = 4100 + job % 17 * 10;
        let speed = 6000.0 + (job % 5) as f64 * 800.0 + random.f64() * 40.0;
        let load = 35.0 + random.f64() * 15.0;
        // The tool circles a pocket and sinks a little on each turn.
        let angle = (sequence / 4) as f64 / 40.0 + machine as f64;
        let (x, y, z) = (
            120.0 + 45.0 * angle.cos(),
            -30.0 + 45.0 * angle.sin(),
            -(angle / 8.0 % 25.0),
        );
        let noise = match self.noise_bytes {
            0 => String::new(),
            bytes => {
                format!(
                    r#","noise":"{}""#,
                    (0..bytes)
                        .map(|_| random.alphanumeric())
                        .collect::<String>()
                )
            }
        };
        let (run, line) = (json!(self.run), machine.div_ceil(2));
        let payload = format!(
            r#"{{"schema":"telemetry.v1","timestamp":"{timestamp:.3}","source":"focas","machine":{{"id":"cnc-{machine}","line":"cell-{line}"}},"status":{{"state":"{state}","program":"O{program}"}},"spindle":{{"speed":{speed:.1},"load":{load:.1}}},"axes":{{"x":{x:.3},"y":{y:.3},"z":{z:.3}}},"metadata":{{"run":{run},"sequence":{sequence}}}{noise}}}"#
        );
        Message::new(format!("opex.v1.telemetry.cnc-{machine}"), payload)
            .header("Nats-Msg-Id", &format!("{}-{sequence}", self.run))
    }
}

impl Iterator for Telemetry {
    type Item = Message;

    fn next(&mut self) -> Option<Message> {
        self.next_sequence += 1;
        Some(self.message(self.next_sequence - 1))
    }
}

/// Publishes in the background at a steady rate, and waits out a server that is away.
pub struct Load {
    stopping: Arc<AtomicBool>,
    confirmed: Arc<AtomicU64>,
    publisher: Option<JoinHandle<()>>,
}

impl Load {
    pub fn start(
        nats: &NatsClient,
        messages: impl Iterator<Item = Message> + Send + 'static,
        rows_per_second: u64,
    ) -> Load {
        Load::with_tick(nats, messages, rows_per_second, Duration::from_millis(10))
    }

    /// Publishes what is due once every `tick`. A short one leaves the stream no quiet moment.
    pub fn with_tick(
        nats: &NatsClient,
        mut messages: impl Iterator<Item = Message> + Send + 'static,
        rows_per_second: u64,
        tick: Duration,
    ) -> Load {
        let mut load = Load {
            stopping: Arc::default(),
            confirmed: Arc::default(),
            publisher: None,
        };
        let (nats, stopping, confirmed) =
            (nats.clone(), load.stopping.clone(), load.confirmed.clone());
        load.publisher = Some(thread::spawn(move || {
            let started = Instant::now();
            while !stopping.load(Ordering::Relaxed) {
                let due = (started.elapsed().as_secs_f64() * rows_per_second as f64) as u64;
                let behind = (due - confirmed.load(Ordering::Relaxed)).min(rows_per_second);
                let rows: Vec<_> = messages.by_ref().take(behind as usize).collect();
                let count = rows.len() as u64;
                nats.publish(rows);
                confirmed.fetch_add(count, Ordering::Relaxed);
                thread::sleep(tick);
            }
        }));
        load
    }

    /// How many messages NATS has confirmed so far.
    pub fn published(&self) -> u64 {
        self.confirmed.load(Ordering::Relaxed)
    }

    /// Returns how many were published, every one of them confirmed. NATS must be running.
    #[track_caller]
    pub fn stop(mut self) -> u64 {
        self.stopping.store(true, Ordering::Relaxed);
        let ended = self.publisher.take().map(JoinHandle::join);
        assert!(
            matches!(ended, Some(Ok(()))),
            "the background publisher failed"
        );
        self.published()
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stopping.store(true, Ordering::Relaxed);
    }
}
