//! One pipeline's events, turned into its status, its history and its lines in the log.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use spool_wal::{Frame, Group, Tail};
use tracing::{error, info, warn};

use super::causes::dead_causes;
use super::changes::{RateLimit, RecentTexts, SideWatch};
use super::counters::Counters;
use super::history::{Batch, History, Kind};
use super::model::{DeadCause, Overall, PipelineStatus, SideStatus};
use super::subjects::Subjects;
use super::trend::{Sample, Trend};
use super::untaken::Untaken;
use super::{now_ms, words};
use crate::event::{Condition, Event, Finding, Observer, Side, State, StreamView};
use crate::facts::{Facts, FactsSource};
use crate::flusher::cause_kind;

/// How often a group is packed a second time, to learn what a payload byte costs on disk.
const MEASURE_EVERY: Duration = Duration::from_secs(30);
const LARGEST_MEASURED_BYTES: usize = 8 << 20;
/// About what a frame's source and note take.
const FRAME_EXTRA_BYTES: usize = 80;
/// A flusher that flows and yet leaves a row this long is falling behind.
const BEHIND_AFTER_MS: i64 = 300_000;

pub struct Monitor {
    pub(super) name: String,
    dir: PathBuf,
    share_bytes: AtomicU64,
    started: Instant,
    facts: Mutex<Option<FactsSource>>,
    /// A cache. Its key is the number of dead letters, and how often some had been added, when it
    /// was filled.
    dead_causes: Mutex<([u64; 2], Vec<DeadCause>)>,
    /// The data path takes this lock, so nothing that waits is done under it.
    observed: Mutex<Observed>,
}

const OF_CONFIG: usize = 2;

struct Observed {
    sides: [SideWatch; 2],
    /// Of each side, and at [`OF_CONFIG`].
    findings: [Vec<Finding>; 3],
    stream: Option<StreamView>,
    untaken: Untaken,
    stream_clock_ahead_ms: i64,
    counters: Counters,
    /// How often something has happened that may change the verdict.
    changes: u64,
    subjects: Subjects,
    trend: Trend,
    /// Whether the facts may differ from the last sample.
    has_changed: bool,
    measured_at: Option<Instant>,
    /// Decaying sums over the groups that were measured.
    disk_and_payload_bytes: (f64, f64),
    dead_letter_events: u64,
    history: History,
    unsaved: Unsaved,
    logged_texts: RecentTexts,
    /// Apart, so that a run of remarks or dead letters cannot hide a loss.
    loss_lines: RateLimit,
    other_lines: RateLimit,
}

/// What the history holds that the store does not.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unsaved {
    #[default]
    Nothing,
    Routine,
    Trouble,
}

impl Monitor {
    pub(super) fn new(name: &str, dir: PathBuf) -> Self {
        let started = Instant::now();
        let mut history = History::default();
        history.record(
            now_ms(),
            Kind::Start,
            None,
            format!("spool {}", env!("CARGO_PKG_VERSION")),
        );
        let observed = Observed {
            sides: [Side::Intake, Side::Flusher].map(|side| SideWatch::new(side, started)),
            findings: Default::default(),
            untaken: Untaken::default(),
            stream: None,
            stream_clock_ahead_ms: 0,
            counters: Counters::default(),
            changes: 0,
            subjects: Subjects::default(),
            trend: Trend::default(),
            has_changed: true,
            measured_at: None,
            disk_and_payload_bytes: (0.0, 0.0),
            dead_letter_events: 0,
            history,
            unsaved: Unsaved::Routine,
            logged_texts: RecentTexts::default(),
            loss_lines: RateLimit::of_lines(started),
            other_lines: RateLimit::of_lines(started),
        };
        let (facts, observed) = (Mutex::default(), Mutex::new(observed));
        Self {
            name: name.to_owned(),
            dir,
            share_bytes: AtomicU64::new(0),
            started,
            facts,
            dead_causes: Mutex::default(),
            observed,
        }
    }

    pub fn attach(&self, facts: FactsSource) {
        *self.facts.lock() = Some(facts);
    }

    /// The pipeline holds its monitor, so neither is freed until this has been called.
    pub(super) fn detach(&self) {
        *self.facts.lock() = None;
    }

    pub(super) fn set_share(&self, bytes: u64) {
        self.share_bytes.store(bytes, Ordering::Relaxed);
    }

    pub(super) fn changes(&self) -> u64 {
        self.observed.lock().changes
    }

    fn facts(&self) -> anyhow::Result<Facts> {
        let source = self.facts.lock().clone();
        source.map_or(Ok(Facts::default()), |read| read())
    }

    pub(super) fn status(&self, filesystem_free_bytes: Option<u64>) -> PipelineStatus {
        let (facts, now) = (self.facts(), Instant::now());
        let unreadable = facts.as_ref().err().map(|error| format!("{error:#}"));
        let facts = facts.unwrap_or_default();
        let mut causes = self.dead_causes.lock();
        let version = [facts.dead_rows, self.observed.lock().dead_letter_events];
        if causes.0 != version {
            *causes = (
                version,
                if facts.dead_rows > 0 {
                    dead_causes(&self.dir)
                } else {
                    Vec::new()
                },
            );
        }
        let mut observed = self.observed.lock();
        let [intake, flusher] = observed.sides.each_ref().map(|watch| SideStatus {
            condition: Condition {
                reason: watch.condition.reason.as_deref().map(words::without_values),
                ..watch.condition.clone()
            },
            seconds: now.duration_since(watch.since).as_secs(),
        });
        let is_delivering = flusher.condition.state == State::Flowing;
        let listening = if intake.condition.state == State::Flowing {
            intake.seconds
        } else {
            0
        };
        PipelineStatus {
            name: self.name.clone(),
            state: Overall::from(intake.condition.state).max(flusher.condition.state.into()),
            time_to_full_seconds: observed.time_to_full_seconds(
                &facts,
                filesystem_free_bytes,
                now - self.started,
            ),
            time_to_empty_seconds: is_delivering
                .then(|| {
                    observed
                        .trend
                        .seconds_to_empty(facts.backlog_rows, now - self.started)
                })
                .flatten(),
            counters: observed.counters.clone(),
            stream_clock_ahead_ms: observed.stream_clock_ahead_ms,
            dead_causes: causes.1.clone(),
            facts,
            unreadable,
            intake: Some(intake),
            flusher: Some(flusher),
            findings: observed.findings.concat(),
            jetstream: observed.stream,
            untaken_seconds: observed.untaken.seconds(now),
            disk_limit_bytes: Some(self.share_bytes.load(Ordering::Relaxed)),
            subjects: observed.subjects.list(Duration::from_secs(listening), now),
            subjects_truncated: observed.subjects.truncated,
            samples: observed.trend.samples.iter().copied().collect(),
            history: observed.history(now),
            ..PipelineStatus::default()
        }
    }

    /// Called each second. It reads nothing while the pipeline is idle.
    pub(super) fn tick(&self) {
        for side in [Side::Intake, Side::Flusher] {
            self.log_change(side);
        }
        let uptime = self.started.elapsed();
        let unchanged = {
            let mut observed = self.observed.lock();
            if !observed.trend.is_due(uptime) {
                return;
            }
            let has_changed = std::mem::take(&mut observed.has_changed);
            observed
                .trend
                .samples
                .back()
                .copied()
                .filter(|last| !has_changed && last.backlog_rows == 0)
        };
        if let Some(sample) = unchanged.or_else(|| Some(Sample::of(&self.facts().ok()?))) {
            self.observed.lock().trend.push(sample, uptime);
        }
    }

    pub(super) fn unsaved(&self) -> Unsaved {
        self.observed.lock().unsaved
    }

    pub(super) fn history_to_save(&self) -> History {
        let mut observed = self.observed.lock();
        observed.unsaved = Unsaved::Nothing;
        observed.history(Instant::now())
    }

    pub(super) fn follow(&self, earlier: History) {
        self.observed.lock().history.follow(earlier);
    }

    fn log_change(&self, side: Side) {
        let (state, line) = {
            let watch = &mut self.observed.lock().sides[side as usize];
            (watch.condition.state, watch.line(Instant::now()))
        };
        let (Some(line), pipeline) = (line, self.name.as_str()) else {
            return;
        };
        let name = Overall::from(state).name();
        match state {
            State::Paused => error!(pipeline, state = name, "{line}"),
            State::CutOff | State::Full => warn!(pipeline, state = name, "{line}"),
            _ => info!(pipeline, state = name, "{line}"),
        }
    }

    pub fn show_config_findings(&self, findings: &[Finding]) {
        self.note_findings(OF_CONFIG, findings);
    }

    fn note_findings(&self, origin: usize, findings: &[Finding]) {
        let mut observed = self.observed.lock();
        if observed.findings[origin] == findings {
            return;
        }
        observed.findings[origin] = findings.to_vec();
        let to_log: Vec<_> = findings
            .iter()
            .filter(|finding| observed.should_log(&finding.message))
            .collect();
        drop(observed);
        for Finding {
            warning,
            message,
            fix,
        } in to_log
        {
            let line = fix.as_ref().map_or(message.clone(), |fix| {
                format!("{} {fix}", words::sentence(message))
            });
            if *warning {
                warn!(pipeline = self.name, "{line}")
            } else {
                info!(pipeline = self.name, "{line}")
            }
        }
    }

    fn note_sync(&self, group: &Group) {
        let now = Instant::now();
        let mut observed = self.observed.lock();
        observed.subjects.note(group, now);
        // JetStream is asked only every few seconds, and until then these would show twice.
        if let Some(view) = &mut observed.stream {
            view.pending_messages = view.pending_messages.saturating_sub(group.len() as u64);
        }
        observed.untaken.note_taken(group.len() as u64);
        observed.history.hour(now_ms()).received_rows += group.len() as u64;
        observed.mark_changed(Unsaved::Routine);
        if observed
            .measured_at
            .is_some_and(|at| now - at < MEASURE_EVERY)
            || group.raw_bytes() > LARGEST_MEASURED_BYTES
        {
            return;
        }
        observed.measured_at = Some(now);
        drop(observed);
        if let Ok(frame) = Frame::pack(group, &[], &Tail::default()) {
            let (disk, payload) = &mut self.observed.lock().disk_and_payload_bytes;
            *disk = *disk * 0.9 + (frame.stored_bytes() + FRAME_EXTRA_BYTES) as f64;
            *payload = *payload * 0.9 + frame.payload_bytes().end as f64;
        }
    }
}

impl Observer for Monitor {
    fn observe(&self, event: Event<'_>) {
        let pipeline = self.name.as_str();
        self.observed.lock().counters.count(&event);
        match event {
            Event::Condition(side, condition) => {
                if self.observed.lock().set_condition(side, condition) {
                    self.log_change(side);
                }
            }
            Event::Findings(side, findings) => self.note_findings(side as usize, findings),
            Event::Stream(mut view) => {
                // JSON has no word for NaN.
                view.expiry_ratio = if view.expiry_ratio.is_finite() {
                    view.expiry_ratio
                } else {
                    0.0
                };
                let mut observed = self.observed.lock();
                observed.stream = Some(view);
                observed
                    .untaken
                    .note_pending(view.pending_messages, Instant::now());
                observed.stream_clock_ahead_ms = view.now_ns / 1_000_000 - now_ms();
            }
            Event::Synced { group, .. } if group.is_empty() => {}
            Event::Synced { group, .. } => self.note_sync(group),
            Event::Inserted {
                rows,
                wire_bytes,
                took,
            } => {
                let (mut observed, at_ms) = (self.observed.lock(), now_ms());
                observed.history.hour(at_ms).inserted_rows += rows;
                observed.history.batch(Batch {
                    at_ms,
                    rows,
                    wire_bytes,
                    took_ms: took.as_millis() as u64,
                });
                observed.mark_changed(Unsaved::Routine);
            }
            Event::Failed(_) | Event::TableRows { .. } => {}
            Event::Empty { .. } => {
                let text = "decode finds no rows in some messages, so they count as filtered: see `spool preview`";
                if self.observed.lock().should_log(text) {
                    warn!(pipeline, "{text}");
                }
            }
            Event::DeadLettered { rows, cause } => {
                let (mut observed, cause) = (self.observed.lock(), words::clip(&cause_kind(cause)));
                observed.dead_letter_events += 1;
                observed.history.hour(now_ms()).dead_rows += rows;
                observed.record(Kind::DeadLetters, None, &cause);
                let should_log = observed.should_log(&cause);
                drop(observed);
                if should_log {
                    warn!(
                        pipeline,
                        rows,
                        "{} {}: {cause}",
                        words::rows(rows),
                        words::set_aside(rows)
                    );
                }
            }
            Event::Loss(loss) => {
                let (mut observed, text) = (self.observed.lock(), words::loss(loss));
                observed.record(Kind::Loss, None, &text);
                let is_allowed = observed.loss_lines.take(Instant::now());
                drop(observed);
                if is_allowed {
                    error!(pipeline, rows = loss.rows, "lost {text}");
                }
            }
            Event::PossiblyDoubled { rows, sequences } => {
                let rows = words::rows(rows);
                let sequences = words::sequences(sequences.start(), sequences.end());
                self.observe(Event::Remark(&format!(
                    "{rows} among {sequences} may be stored twice"
                )));
            }
            Event::Remark(text) | Event::Damage(text) => {
                let (mut observed, text) = (self.observed.lock(), words::clip(text));
                observed.record(Kind::Remark, None, &text);
                let is_allowed = observed.other_lines.take(Instant::now());
                drop(observed);
                match event {
                    _ if !is_allowed => {}
                    Event::Damage(_) => warn!(pipeline, "{text}"),
                    _ => info!(pipeline, "{text}"),
                }
            }
        }
    }
}

impl Observed {
    fn mark_changed(&mut self, unsaved: Unsaved) {
        self.has_changed = true;
        self.unsaved = self.unsaved.max(unsaved);
    }

    fn record(&mut self, kind: Kind, side: Option<Side>, text: &str) {
        self.history.record(now_ms(), kind, side, words::clip(text));
        self.mark_changed(Unsaved::Trouble);
        self.changes += 1;
    }

    fn should_log(&mut self, text: &str) -> bool {
        let should_log = !self.logged_texts.contains(text) && self.other_lines.take(Instant::now());
        if should_log {
            self.logged_texts.insert(text);
        }
        should_log
    }

    /// Whether anything changed.
    fn set_condition(&mut self, side: Side, condition: &Condition) -> bool {
        let (watch, now) = (&mut self.sides[side as usize], Instant::now());
        if watch.condition == *condition {
            return false;
        }
        let (before, lasted) = (watch.condition.state, now - watch.since);
        let reason = condition.reason.as_deref().map(words::clip);
        watch.set(
            Condition {
                reason: reason.clone(),
                ..condition.clone()
            },
            now,
        );

        let reason = words::without_values(&reason.unwrap_or_default());
        let event = self.history.ongoing(side);
        // The text of an outage changes from try to try, and it is still one event. A pause with a
        // new cause needs a new fix, so it is a new event.
        let is_new_pause = before == State::Paused
            && event
                .as_ref()
                .is_some_and(|event| !event.has_similar_text(&reason));
        if before == condition.state && !is_new_pause {
            event
                .into_iter()
                .for_each(|event| event.text.clone_from(&reason));
            return true;
        }
        self.changes += 1;
        if let Some(event) = event {
            event.ongoing = false;
            event.seconds = event.seconds.saturating_add(lasted.as_secs());
            watch.since = now;
            self.mark_changed(Unsaved::Trouble);
        }
        match condition.state {
            State::CutOff => self.record(Kind::Outage, Some(side), &reason),
            State::Full => self.record(Kind::Full, Some(side), &reason),
            State::Paused => self.record(Kind::Pause, Some(side), &reason),
            _ => {}
        }
        true
    }

    /// With what still lasts brought up to `now`.
    fn history(&self, now: Instant) -> History {
        let mut history = self.history.clone();
        for (side, watch) in [Side::Intake, Side::Flusher].into_iter().zip(&self.sides) {
            if let Some(event) = history.ongoing(side) {
                event.seconds = event
                    .seconds
                    .saturating_add(now.duration_since(watch.since).as_secs());
            }
        }
        history
    }

    fn time_to_full_seconds(
        &self,
        facts: &Facts,
        free_bytes: Option<u64>,
        uptime: Duration,
    ) -> Option<u64> {
        let [intake, flusher] = self.sides.each_ref().map(|watch| watch.condition.state);
        if intake == State::Full {
            return Some(0);
        }
        let is_behind = facts
            .oldest_waiting_at_ms
            .is_some_and(|at_ms| now_ms() - at_ms > BEHIND_AFTER_MS);
        let (disk, payload) = self.disk_and_payload_bytes;
        if (flusher == State::Flowing && !is_behind) || payload == 0.0 {
            return None;
        }
        let cost = disk / payload;
        // Segments are preallocated, so their size overstates what a small backlog takes.
        let used = facts
            .backlog_disk_bytes
            .min((facts.backlog_bytes as f64 * cost) as u64);
        let on_disk = free_bytes.map_or(u64::MAX, |free| free.saturating_add(facts.disk_bytes));
        let room = facts.backlog_limit_bytes?.min(on_disk).saturating_sub(used);
        Some((room as f64 / (self.trend.growth(facts.backlog_bytes, uptime)? * cost)) as u64)
    }
}
