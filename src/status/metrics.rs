//! `/metrics`. `docs/metrics.md` lists them.
//!
//! Whatever the status model holds is read from it at each scrape. Only durations and failures, which
//! it does not hold, are counted here.

use std::collections::BTreeMap;

use prometheus::proto::{self, MetricFamily, MetricType};
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry, TextEncoder,
};

use super::model::{Overall, PipelineStatus, Status};
use super::terminal::printable;
use crate::clickhouse::Level;
use crate::event::{Event, Failure};

const BUCKETS_SECONDS: [f64; 10] = [0.001, 0.004, 0.016, 0.05, 0.1, 0.25, 1.0, 4.0, 15.0, 60.0];
const STATES: [Overall; 7] = [
    Overall::Flowing,
    Overall::Disabled,
    Overall::Starting,
    Overall::CutOff,
    Overall::Full,
    Overall::Paused,
    Overall::Orphaned,
];

/// Name, help and value. A name that ends in `_total` is a counter.
type Series = (&'static str, &'static str, fn(&PipelineStatus) -> f64);

#[rustfmt::skip]
const SERIES: &[Series] = &[
    ("received_rows_total", "Rows taken from JetStream and synced to disk.", |p| p.facts.received_rows as f64),
    ("delivered_rows_total", "Rows that ClickHouse has confirmed.", |p| p.facts.delivered_rows as f64),
    ("filtered_rows_total", "Rows left out by a drop rule.", |p| p.facts.filtered_rows as f64),
    ("lost_rows_total", "Rows that were received and will never be delivered.", |p| p.facts.lost_rows as f64),
    ("discarded_rows_total", "The lost rows that an operator discarded.", |p| p.facts.discarded_rows as f64),
    ("expired_rows_total", "Messages that JetStream removed before they were taken.", |p| p.facts.expired_rows as f64),
    ("possibly_expired_rows_total", "An upper bound on more of them.", |p| p.facts.possibly_expired_rows as f64),
    ("possibly_doubled_rows_total", "Rows that may be stored twice.", |p| p.facts.possibly_doubled_rows as f64),
    ("backlog_rows", "Rows on disk that wait for delivery.", |p| p.facts.backlog_rows as f64),
    ("backlog_bytes", "Their payloads, as published.", |p| p.facts.backlog_bytes as f64),
    ("backlog_oldest_timestamp_seconds", "When the stream stored the oldest waiting row; 0 if none waits.",
        |p| p.facts.oldest_waiting_at_ms.unwrap_or(0) as f64 / 1e3),
    ("backlog_disk_bytes", "The segments that hold waiting rows.", |p| p.facts.backlog_disk_bytes as f64),
    ("backlog_limit_bytes", "What those segments may take.", |p| p.facts.backlog_limit_bytes.unwrap_or(0) as f64),
    ("time_to_full_seconds", "Until the backlog fills its disk; +Inf if it is not growing.",
        |p| p.time_to_full_seconds.map_or(f64::INFINITY, |seconds| seconds as f64)),
    ("dead_letter_rows", "Rows that ClickHouse refused, kept on disk.", |p| p.facts.dead_rows as f64),
    ("damaged_rows", "Waiting rows that must be fetched from JetStream again.", |p| p.facts.damaged_rows as f64),
    ("unread_rows", "Rows that the disk cannot read, kept until it can.", |p| p.facts.unread_rows as f64),
    ("unsettled_rows", "Delivered rows that are still kept.", |p| p.facts.unsettled_rows as f64),
    ("unconfirmed_rows", "Delivered rows that ClickHouse may have lost.", |p| p.facts.unconfirmed_rows as f64),
    ("suspected_double_rows", "Rows that may be stored twice, until `spool verify` clears them.",
        |p| p.facts.suspected_double_rows as f64),
    ("disk_bytes", "Everything in the pipeline's folder.", |p| p.facts.disk_bytes as f64),
    ("disk_limit_bytes", "The pipeline's share of spool.max_size.", |p| p.disk_limit_bytes.unwrap_or(0) as f64),
    ("stream_pending_messages", "Messages in JetStream that are not yet taken.",
        |p| p.jetstream.unwrap_or_default().pending_messages as f64),
    ("stream_expiry_ratio", "How near the oldest of them is to the stream's limits; at 1 it is removed.",
        |p| p.jetstream.unwrap_or_default().expiry_ratio),
    ("warnings", "Findings that put rows at risk.", |p| p.findings.iter().filter(|f| f.warning).count() as f64),
];

pub struct Metrics {
    registry: Registry,
    sync_seconds: HistogramVec,
    insert_seconds: HistogramVec,
    errors: IntCounterVec,
    sent_bytes: IntCounterVec,
    buried_rows: IntCounterVec,
    table_rows: IntCounterVec,
    empty_messages: IntCounterVec,
    missing_fields: IntCounterVec,
}

/// One pipeline's share of them.
pub struct Instruments {
    sync_seconds: Histogram,
    insert_seconds: Histogram,
    errors: [(Failure, IntCounter); 5],
    sent_bytes: IntCounter,
    buried_rows: IntCounter,
    table_rows: IntCounter,
    empty_messages: IntCounter,
    /// The columns are known only once the table has been read.
    missing_fields: IntCounterVec,
    pipeline: String,
}

impl Instruments {
    pub fn count(&self, event: &Event<'_>) {
        match event {
            Event::Synced { took, .. } => self.sync_seconds.observe(took.as_secs_f64()),
            Event::Inserted { wire_bytes, took, .. } => {
                self.insert_seconds.observe(took.as_secs_f64());
                self.sent_bytes.inc_by(*wire_bytes);
            }
            Event::Failed(failure) => {
                self.errors.iter().filter(|(class, _)| class == failure).for_each(|(_, errors)| errors.inc());
            }
            Event::Buried { rows, .. } => self.buried_rows.inc_by(*rows),
            Event::Empty { messages } => self.empty_messages.inc_by(*messages),
            Event::TableRows { rows, missing } => {
                self.table_rows.inc_by(*rows);
                for (column, rows) in *missing {
                    self.missing_fields
                        .with_label_values(&[&self.pipeline, &*printable(column)])
                        .inc_by(*rows);
                }
            }
            _ => {}
        }
    }
}

impl Metrics {
    pub fn new() -> Self {
        Self::register().expect("the metrics' names are valid and distinct")
    }

    fn register() -> prometheus::Result<Self> {
        let registry = Registry::new();
        let histogram = |name, help| {
            let options = HistogramOpts::new(name, help).buckets(BUCKETS_SECONDS.into());
            let histogram = HistogramVec::new(options, &["pipeline"])?;
            registry.register(Box::new(histogram.clone())).map(|()| histogram)
        };
        let counter = |name, help, labels: &[&str]| {
            let counter = IntCounterVec::new(Opts::new(name, help), labels)?;
            registry.register(Box::new(counter.clone())).map(|()| counter)
        };
        #[cfg(target_os = "linux")]
        registry.register(Box::new(prometheus::process_collector::ProcessCollector::for_self()))?;
        Ok(Self {
            sync_seconds: histogram("spool_sync_duration_seconds", "Writing and syncing one group.")?,
            insert_seconds: histogram("spool_insert_duration_seconds", "One INSERT that succeeded.")?,
            errors: counter("spool_errors_total", "Failed tries.", &["pipeline", "class"])?,
            sent_bytes: counter("spool_sent_bytes_total", "INSERT bodies, as compressed.", &["pipeline"])?,
            buried_rows: counter("spool_dead_lettered_rows_total", "Rows made dead letters.", &["pipeline"])?,
            empty_messages: counter(
                "spool_empty_messages_total",
                "Messages with nothing to split.",
                &["pipeline"],
            )?,
            table_rows: counter(
                "spool_table_rows_total",
                "Rows made from messages, and inserted.",
                &["pipeline"],
            )?,
            missing_fields: counter(
                "spool_missing_fields_total",
                "Inserted rows in which a mapped column found no value.",
                &["pipeline", "column"],
            )?,
            registry,
        })
    }

    pub fn instruments(&self, pipeline: &str) -> Instruments {
        let classes = [
            (Failure::Nats, "nats"),
            (Failure::Disk, "disk"),
            (Failure::Transient, "transient"),
            (Failure::Operator, "operator"),
            (Failure::Row, "row"),
        ];
        Instruments {
            sync_seconds: self.sync_seconds.with_label_values(&[pipeline]),
            insert_seconds: self.insert_seconds.with_label_values(&[pipeline]),
            errors: classes
                .map(|(failure, class)| (failure, self.errors.with_label_values(&[pipeline, class]))),
            sent_bytes: self.sent_bytes.with_label_values(&[pipeline]),
            buried_rows: self.buried_rows.with_label_values(&[pipeline]),
            empty_messages: self.empty_messages.with_label_values(&[pipeline]),
            table_rows: self.table_rows.with_label_values(&[pipeline]),
            missing_fields: self.missing_fields.clone(),
            pipeline: pipeline.to_owned(),
        }
    }

    pub fn render(&self, status: &Status) -> String {
        let mut scrape = Scrape::default();
        scrape.add("build_info", "Always 1.", &[("version", &status.version)], 1.0);
        let free_bytes = status.filesystem_free_bytes.map_or(f64::NAN, |bytes| bytes as f64);
        scrape.add("filesystem_free_bytes", "Free space on the disk that holds spool.dir.", &[], free_bytes);
        status.pipelines.iter().for_each(|pipeline| scrape.add_pipeline(pipeline));

        let families: Vec<_> = scrape.0.into_values().chain(self.registry.gather()).collect();
        let text = TextEncoder::new().encode_to_string(&families).unwrap_or_default();
        // The encoder spells infinity as Rust does, which stricter parsers refuse.
        text.replace("} inf\n", "} +Inf\n")
    }
}

#[derive(Default)]
struct Scrape(BTreeMap<&'static str, MetricFamily>);

impl Scrape {
    fn add_pipeline(&mut self, pipeline: &PipelineStatus) {
        let own = ("pipeline", pipeline.name.as_str());
        for (name, help, value) in SERIES {
            self.add(name, help, &[own], value(pipeline));
        }
        for state in STATES {
            let is_so = u8::from(pipeline.state == state).into();
            self.add(
                "state",
                "1 for the state that the pipeline is in.",
                &[own, ("state", state.name())],
                is_so,
            );
        }
        for level in [Level::AtLeastOnce, Level::Deduplicated, Level::ExactlyOnce] {
            let is_so = u8::from(pipeline.facts.guarantee == Some(level)).into();
            self.add(
                "guarantee",
                "1 for the level that the table allows.",
                &[own, ("level", level.name())],
                is_so,
            );
        }
        for subject in &pipeline.subjects {
            self.add(
                "subject_last_seen_timestamp_seconds",
                "When the stream stored the subject's newest message.",
                &[own, ("subject", &printable(&subject.subject))],
                subject.last_seen_ms as f64 / 1e3,
            );
        }
    }

    fn add(&mut self, name: &'static str, help: &str, labels: &[(&str, &str)], value: f64) {
        let label = |(name, value): &(&str, &str)| {
            let mut pair = proto::LabelPair::default();
            pair.set_name((*name).into());
            pair.set_value((*value).into());
            pair
        };
        let mut metric = proto::Metric::from_label(labels.iter().map(label).collect());
        let kind = if name.ends_with("_total") {
            let mut counter = proto::Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
            MetricType::COUNTER
        } else {
            let mut gauge = proto::Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
            MetricType::GAUGE
        };
        let family = self.0.entry(name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(format!("spool_{name}"));
            family.set_help(help.into());
            family.set_field_type(kind);
            family
        });
        family.mut_metric().push(metric);
    }
}
