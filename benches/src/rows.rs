//! What is published, and a tally that shows whether exactly that arrived.

use std::path::Path;
use std::sync::{Arc, Mutex};

use spool_rig::{ClickHouse, Message, Telemetry};
use spool_wal::{FileSystem, Frame, Reader};

#[derive(Clone, Copy)]
pub enum Shape {
    /// The plant's records of about 300 bytes.
    Telemetry,
    /// The same, where one machine in four sends no valid time.
    QuarterBad,
    /// Records of 100 bytes.
    Short,
    /// Nearly 1 MiB of the plant's records in each message.
    Bundle,
    /// So many random bytes.
    Random(usize),
}

impl Shape {
    /// Endless, and dealt out in turn to the streams of this many pipelines.
    pub fn messages(
        self,
        first: u64,
        pipelines: u64,
    ) -> impl Iterator<Item = Message> + Send + 'static {
        let telemetry = Telemetry::run("a");
        (first..).map(move |number| {
            let mut message = telemetry.message(number);
            if let Some(payload) = self.payload(&telemetry, number) {
                message.payload = payload.into();
            }
            let subject = message
                .subject
                .replacen("opex", &subject_prefix(number % pipelines), 1);
            message.to(subject)
        })
    }

    fn payload(self, telemetry: &Telemetry, number: u64) -> Option<Vec<u8>> {
        /// With its headers, a message must stay within the 1 MiB that NATS takes by default.
        const BUNDLE_BYTES: usize = (1 << 20) - 1024;
        let mut random = fastrand::Rng::with_seed(number);
        match self {
            Self::Telemetry => None,
            Self::QuarterBad => number.is_multiple_of(4).then(|| {
                let record =
                    String::from_utf8_lossy(&telemetry.message(number).payload).into_owned();
                record
                    .replacen(r#""timestamp":""#, r#""timestamp":"n/a","was":""#, 1)
                    .into()
            }),
            Self::Short => {
                let (second, machine, load) =
                    (number / 40 % 60, number % 4 + 1, random.f64() * 100.0);
                let record = format!(
                    r#"{{"timestamp":"2026-12-17T09:33:{second:02}.{:03}Z","machine":{{"id":"cnc-{machine}"}},"load":{load:.3},"sequence":{number}}}"#,
                    number % 40 * 25,
                );
                Some(record.into())
            }
            Self::Bundle => {
                let mut bundle = br#"{"timestamp":"2026-12-17T09:33:20Z","records":["#.to_vec();
                let mut sequence = number * 4000;
                while bundle.len() < BUNDLE_BYTES {
                    bundle.extend_from_slice(&telemetry.message(sequence).payload);
                    bundle.push(b',');
                    sequence += 1;
                }
                bundle.pop();
                bundle.extend_from_slice(b"]}");
                Some(bundle)
            }
            Self::Random(bytes) => {
                let mut payload = vec![0; bytes];
                random.fill(&mut payload);
                Some(payload)
            }
        }
    }
}

/// The first token of the subjects in a pipeline's stream.
pub fn subject_prefix(pipeline: u64) -> String {
    format!("opex{pipeline}")
}

/// Equal tallies mean equal payloads, in any order: a loss cannot hide behind a double.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Tally {
    pub rows: u64,
    pub bytes: u64,
    hashes: u64,
}

impl Tally {
    pub fn add(&mut self, payload: &[u8]) {
        self.rows += 1;
        self.bytes += payload.len() as u64;
        self.hashes = self
            .hashes
            .wrapping_add(xxhash_rust::xxh64::xxh64(payload, 0));
    }

    pub fn of_table(clickhouse: &ClickHouse, table: &str) -> Self {
        let sums = clickhouse.query(&format!(
            "SELECT count(), sum(length(raw)), sum(xxHash64(raw)) FROM {table}"
        ));
        let sums: Vec<u64> = sums
            .split('\t')
            .map(|sum| sum.parse().expect("a number"))
            .collect();
        Self {
            rows: sums[0],
            bytes: sums[1],
            hashes: sums[2],
        }
    }

    pub fn add_log(&mut self, dir: &Path) {
        for frame in frames(dir) {
            frame
                .unpack()
                .expect("a good frame")
                .records()
                .for_each(|record| self.add(record.payload));
        }
    }
}

pub fn frames(dir: &Path) -> impl Iterator<Item = Frame> + use<> {
    let mut reader = Reader::new(Arc::new(FileSystem), dir);
    std::iter::from_fn(move || reader.next_frame().expect("read the log"))
}

/// The tally of what a publisher, perhaps on another thread, has taken so far.
#[derive(Clone, Default)]
pub struct Published(Arc<Mutex<Tally>>);

impl Published {
    pub fn counting<I: Iterator<Item = Message>>(
        &self,
        messages: I,
    ) -> impl Iterator<Item = Message> + use<I> {
        let tally = self.0.clone();
        messages.inspect(move |message| {
            tally
                .lock()
                .expect("no holder panics")
                .add(&message.payload)
        })
    }

    pub fn tally(&self) -> Tally {
        *self.0.lock().expect("no holder panics")
    }
}
