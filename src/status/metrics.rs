//! `/metrics`, drawn from the status model at each scrape. `docs/metrics.md` lists them.

use std::collections::BTreeMap;

use prometheus::TextEncoder;
use prometheus::core::Collector;
use prometheus::process_collector::ProcessCollector;
use prometheus::proto::{self, MetricFamily, MetricType};

use super::counters::{BUCKETS_SECONDS, Durations, ERROR_CLASSES};
use super::model::{Overall, PipelineStatus, Status};
use super::terminal::printable;
use crate::clickhouse::Level;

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
    ("sent_bytes_total", "INSERT bodies, as compressed.", |p| p.counters.sent_bytes as f64),
    ("dead_lettered_rows_total", "Rows made dead letters.", |p| p.counters.buried_rows as f64),
    ("empty_messages_total", "Messages with nothing to split.", |p| p.counters.empty_messages as f64),
    ("table_rows_total", "Rows made from messages, and inserted.", |p| p.counters.table_rows as f64),
];

type Labels<'a> = &'a [(&'a str, &'a str)];

#[derive(Default)]
pub struct Scrape(BTreeMap<&'static str, MetricFamily>);

impl Scrape {
    /// Each of its series gets `labels` too.
    pub fn add_daemon(&mut self, labels: Labels<'_>, status: &Status) {
        let version = [("version", status.version.as_str())];
        self.add("build_info", "Always 1.", &[labels, &version].concat(), 1.0);
        let free_bytes = status
            .filesystem_free_bytes
            .map_or(f64::NAN, |bytes| bytes as f64);
        self.add(
            "filesystem_free_bytes",
            "Free space on the disk that holds spool.dir.",
            labels,
            free_bytes,
        );
        if let Some(config) = &status.config {
            let is_outdated = u8::from(config.trouble().is_some()).into();
            self.add(
                "config_outdated",
                "1 if the config file is not what runs.",
                labels,
                is_outdated,
            );
        }
        for pipeline in &status.pipelines {
            self.add_pipeline(
                &[labels, &[("pipeline", pipeline.name.as_str())]].concat(),
                pipeline,
            );
        }
    }

    fn add_pipeline(&mut self, labels: Labels<'_>, pipeline: &PipelineStatus) {
        for (name, help, value) in SERIES {
            self.add(name, help, labels, value(pipeline));
        }
        let counters = &pipeline.counters;
        self.add_histogram(
            "sync_duration_seconds",
            "Writing and syncing one group.",
            labels,
            &counters.syncs,
        );
        self.add_histogram(
            "insert_duration_seconds",
            "One INSERT that succeeded.",
            labels,
            &counters.inserts,
        );
        for ((_, class), errors) in ERROR_CLASSES.into_iter().zip(counters.errors) {
            self.add(
                "errors_total",
                "Failed tries.",
                &[&[("class", class)], labels].concat(),
                errors as f64,
            );
        }
        for (column, rows) in &counters.missing_fields {
            let help = "Inserted rows in which a mapped column found no value.";
            self.add(
                "missing_fields_total",
                help,
                &[&[("column", column.as_str())], labels].concat(),
                *rows as f64,
            );
        }

        let mut add = |name, help, label: (&str, &str), value: f64| {
            self.add(name, help, &[labels, &[label]].concat(), value)
        };
        for state in STATES {
            let is_so = u8::from(pipeline.state == state).into();
            add(
                "state",
                "1 for the state that the pipeline is in.",
                ("state", state.name()),
                is_so,
            );
        }
        for level in [Level::AtLeastOnce, Level::Deduplicated, Level::ExactlyOnce] {
            let is_so = u8::from(pipeline.facts.guarantee == Some(level)).into();
            add(
                "guarantee",
                "1 for the level that the table allows.",
                ("level", level.name()),
                is_so,
            );
        }
        for subject in &pipeline.subjects {
            add(
                "subject_last_seen_timestamp_seconds",
                "When the stream stored the subject's newest message.",
                ("subject", &subject.subject),
                subject.last_seen_ms as f64 / 1e3,
            );
        }
    }

    /// `name` lacks its `spool_`. It is a counter if it ends in `_total`, and else a gauge.
    pub fn add(&mut self, name: &'static str, help: &str, labels: Labels<'_>, value: f64) {
        if name.ends_with("_total") {
            let mut counter = proto::Counter::default();
            counter.set_value(value);
            self.push(name, help, MetricType::COUNTER, labels, |metric| {
                metric.set_counter(counter)
            });
        } else {
            let mut gauge = proto::Gauge::default();
            gauge.set_value(value);
            self.push(name, help, MetricType::GAUGE, labels, |metric| {
                metric.set_gauge(gauge)
            });
        }
    }

    fn add_histogram(
        &mut self,
        name: &'static str,
        help: &str,
        labels: Labels<'_>,
        durations: &Durations,
    ) {
        let bucket = |(bound, count)| {
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound(bound);
            bucket.set_cumulative_count(count);
            bucket
        };
        let mut histogram = proto::Histogram::default();
        histogram.set_bucket(
            BUCKETS_SECONDS
                .into_iter()
                .zip(durations.within)
                .map(bucket)
                .collect(),
        );
        histogram.set_sample_count(durations.count);
        histogram.set_sample_sum(durations.seconds);
        self.push(name, help, MetricType::HISTOGRAM, labels, |metric| {
            metric.set_histogram(histogram)
        });
    }

    fn push(
        &mut self,
        name: &'static str,
        help: &str,
        kind: MetricType,
        labels: Labels<'_>,
        set_value: impl FnOnce(&mut proto::Metric),
    ) {
        let label = |(name, value): &(&str, &str)| {
            let mut pair = proto::LabelPair::default();
            pair.set_name((*name).into());
            pair.set_value(printable(value));
            pair
        };
        let mut metric = proto::Metric::from_label(labels.iter().map(label).collect());
        set_value(&mut metric);
        let family = self.0.entry(name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(format!("spool_{name}"));
            family.set_help(help.into());
            family.set_field_type(kind);
            family
        });
        family.mut_metric().push(metric);
    }

    pub fn render(self) -> String {
        encode(&Vec::from_iter(self.0.into_values()))
    }

    /// With this process's own memory, CPU and open files.
    pub(super) fn render_with_process(self) -> String {
        self.render() + &encode(&ProcessCollector::for_self().collect())
    }
}

fn encode(families: &[MetricFamily]) -> String {
    let text = TextEncoder::new()
        .encode_to_string(families)
        .unwrap_or_default();
    // The encoder spells infinity as Rust does, which stricter parsers refuse.
    text.replace("} inf\n", "} +Inf\n")
}
