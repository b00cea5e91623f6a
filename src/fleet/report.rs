//! What a box says of one pipeline: the status model, cut down to a small row.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config;
use crate::status::{self, Counters, PipelineStatus, Status, Tone};

/// Of each list in the status.
const KEPT: usize = 4;
const KEPT_SUBJECTS: usize = 8;

/// The column `report`. Boxes of several releases share a table, so fields may be added and never
/// changed.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// With one pipeline. Every time in it is by the clock that gave `at_ms`.
    pub status: Status,
    pub labels: BTreeMap<String, String>,
    pub every_ms: u64,
    pub batch_interval_ms: u64,
    pub last_loss_at_ms: Option<i64>,
    pub counters: Counters,
}

/// One row of the table. Beside `report` it has what the last day is drawn from, and what people
/// query by.
#[derive(Serialize)]
pub struct Row {
    #[serde(rename = "box")]
    pub name: String,
    pub run: u64,
    pipeline: String,
    version: String,
    config_hash: String,
    labels: BTreeMap<String, String>,
    state: &'static str,
    tone: Tone,
    headline: String,
    received_rows: u64,
    delivered_rows: u64,
    backlog_rows: u64,
    dead_rows: u64,
    lost_rows: u64,
    report: String,
}

impl Report {
    /// `daemon` is the status without its pipelines.
    pub fn new(
        fleet: &config::Fleet,
        daemon: &Status,
        mut pipeline: PipelineStatus,
        batch_interval: Duration,
    ) -> Self {
        let (last_loss_at_ms, counters) = (
            pipeline.last_loss_at_ms(),
            std::mem::take(&mut pipeline.counters),
        );
        shorten(&mut pipeline);
        let stream_clock_ahead_ms = pipeline.stream_clock_ahead_ms;
        shift_times(&mut pipeline, -stream_clock_ahead_ms);
        let mut status = Status {
            pipelines: vec![pipeline],
            ..daemon.clone()
        };
        status
            .config
            .iter_mut()
            .for_each(|config| config.changes.clear());
        Self {
            status,
            labels: fleet.labels.clone(),
            every_ms: fleet.every.as_millis() as u64,
            batch_interval_ms: batch_interval.as_millis() as u64,
            last_loss_at_ms,
            counters,
        }
    }

    /// Moves its times to the server's clock, which said `at_ms` when it came. A box's clock may be
    /// years off.
    pub fn set_clock(&mut self, at_ms: i64) {
        let shift_ms = at_ms.saturating_sub(self.status.at_ms);
        self.status.at_ms = at_ms;
        self.last_loss_at_ms = self.last_loss_at_ms.map(|ms| ms.saturating_add(shift_ms));
        self.status
            .pipelines
            .iter_mut()
            .for_each(|pipeline| shift_times(pipeline, shift_ms));
    }

    pub fn row(&self, name: &str, run: u64) -> Row {
        let pipeline = &self.status.pipelines[0];
        let facts = &pipeline.facts;
        Row {
            name: name.to_owned(),
            run,
            pipeline: pipeline.name.clone(),
            version: self.status.version.clone(),
            config_hash: self
                .status
                .config
                .as_ref()
                .map(|config| config.hash.clone())
                .unwrap_or_default(),
            labels: self.labels.clone(),
            state: pipeline.state.name(),
            tone: pipeline.verdict.tone,
            headline: pipeline.verdict.headline.clone(),
            received_rows: facts.received_rows,
            delivered_rows: facts.delivered_rows,
            backlog_rows: facts.backlog_rows,
            dead_rows: facts.dead_rows,
            lost_rows: pipeline.unwanted_loss_rows(),
            report: serde_json::to_string(self).unwrap_or_default(),
        }
    }
}

/// Leaves out what grows with the box's age or size. The verdict does not rest on any of it.
fn shorten(pipeline: &mut PipelineStatus) {
    pipeline.history = Default::default();
    pipeline.samples.clear();
    pipeline.dead_causes.truncate(KEPT);
    let losses = &mut pipeline.facts.losses;
    losses.drain(..losses.len().saturating_sub(KEPT));

    pipeline.findings.retain(|finding| finding.warning);
    pipeline.findings.truncate(KEPT);
    for finding in &mut pipeline.findings {
        finding.message = status::without_values(&finding.message);
    }

    pipeline
        .subjects
        .sort_by_key(|subject| subject.last_seen_ms);
    pipeline.subjects_truncated |= pipeline.subjects.len() > KEPT_SUBJECTS;
    pipeline.subjects.truncate(KEPT_SUBJECTS);
}

/// Those that the stream has stamped.
fn shift_times(pipeline: &mut PipelineStatus, shift_ms: i64) {
    let subjects = pipeline
        .subjects
        .iter_mut()
        .map(|subject| &mut subject.last_seen_ms);
    for ms in subjects.chain(&mut pipeline.facts.oldest_waiting_at_ms) {
        *ms = ms.saturating_add(shift_ms);
    }
}
