//! One pipeline's events, turned into its status, its history and its lines in the log.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use spool_wal::{Frame, Group, Tail};
use tracing::{error, info, warn};

use super::causes::dead_causes;
use super::changes::{Allowance, Said, Watch};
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
const WEIGH_EVERY: Duration = Duration::from_secs(30);
const LARGEST_WEIGHED_BYTES: usize = 8 << 20;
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
    /// With the dead letters that there were, and the burials that there had been, when they were read.
    dead_causes: Mutex<([u64; 2], Vec<DeadCause>)>,
    /// The data path takes this lock, so nothing that waits is done under it.
    heard: Mutex<Heard>,
}

const OF_CONFIG: usize = 2;

struct Heard {
    sides: [Watch; 2],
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
    stirred: bool,
    weighed: Option<Instant>,
    /// Decaying sums over the groups that were weighed.
    disk_and_payload_bytes: (f64, f64),
    burials: u64,
    history: History,
    unsaved: Unsaved,
    said: Said,
    /// Apart, so that a run of remarks or dead letters cannot hide a loss.
    loss_lines: Allowance,
    other_lines: Allowance,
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
        history.record(now_ms(), Kind::Start, None, format!("spool {}", env!("CARGO_PKG_VERSION")));
        let heard = Heard {
            sides: [Side::Intake, Side::Flusher].map(|side| Watch::new(side, started)),
            findings: Default::default(),
            untaken: Untaken::default(),
            stream: None,
            stream_clock_ahead_ms: 0,
            counters: Counters::default(),
            changes: 0,
            subjects: Subjects::default(),
            trend: Trend::default(),
            stirred: true,
            weighed: None,
            disk_and_payload_bytes: (0.0, 0.0),
            burials: 0,
            history,
            unsaved: Unsaved::Routine,
            said: Said::default(),
            loss_lines: Allowance::of_lines(started),
            other_lines: Allowance::of_lines(started),
        };
        let (facts, heard) = (Mutex::default(), Mutex::new(heard));
        Self {
            name: name.to_owned(),
            dir,
            share_bytes: AtomicU64::new(0),
            started,
            facts,
            dead_causes: Mutex::default(),
            heard,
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
        self.heard.lock().changes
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
        let version = [facts.dead_rows, self.heard.lock().burials];
        if causes.0 != version {
            *causes = (version, if facts.dead_rows > 0 { dead_causes(&self.dir) } else { Vec::new() });
        }
        let mut heard = self.heard.lock();
        let [intake, flusher] = heard.sides.each_ref().map(|watch| SideStatus {
            condition: Condition {
                reason: watch.condition.reason.as_deref().map(words::without_values),
                ..watch.condition.clone()
            },
            seconds: now.duration_since(watch.since).as_secs(),
        });
        let is_delivering = flusher.condition.state == State::Flowing;
        let listening = if intake.condition.state == State::Flowing { intake.seconds } else { 0 };
        PipelineStatus {
            name: self.name.clone(),
            state: Overall::from(intake.condition.state).max(flusher.condition.state.into()),
            time_to_full_seconds: heard.time_to_full_seconds(
                &facts,
                filesystem_free_bytes,
                now - self.started,
            ),
            time_to_empty_seconds: is_delivering
                .then(|| heard.trend.seconds_to_empty(facts.backlog_rows, now - self.started))
                .flatten(),
            counters: heard.counters.clone(),
            stream_clock_ahead_ms: heard.stream_clock_ahead_ms,
            dead_causes: causes.1.clone(),
            facts,
            unreadable,
            intake: Some(intake),
            flusher: Some(flusher),
            findings: heard.findings.concat(),
            jetstream: heard.stream,
            untaken_seconds: heard.untaken.seconds(now),
            disk_limit_bytes: Some(self.share_bytes.load(Ordering::Relaxed)),
            subjects: heard.subjects.list(Duration::from_secs(listening), now),
            subjects_truncated: heard.subjects.truncated,
            samples: heard.trend.samples.iter().copied().collect(),
            history: heard.history(now),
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
            let mut heard = self.heard.lock();
            if !heard.trend.is_due(uptime) {
                return;
            }
            let stirred = std::mem::take(&mut heard.stirred);
            heard.trend.samples.back().copied().filter(|last| !stirred && last.backlog_rows == 0)
        };
        if let Some(sample) = unchanged.or_else(|| Some(Sample::of(&self.facts().ok()?))) {
            self.heard.lock().trend.push(sample, uptime);
        }
    }

    pub(super) fn unsaved(&self) -> Unsaved {
        self.heard.lock().unsaved
    }

    pub(super) fn history_to_save(&self) -> History {
        let mut heard = self.heard.lock();
        heard.unsaved = Unsaved::Nothing;
        heard.history(Instant::now())
    }

    pub(super) fn follow(&self, earlier: History) {
        self.heard.lock().history.follow(earlier);
    }

    fn log_change(&self, side: Side) {
        let (state, line) = {
            let watch = &mut self.heard.lock().sides[side as usize];
            (watch.condition.state, watch.line(Instant::now()))
        };
        let (Some(line), pipeline) = (line, self.name.as_str()) else { return };
        let name = Overall::from(state).name();
        match state {
            State::Paused => error!(pipeline, state = name, "{line}"),
            State::CutOff | State::Full => warn!(pipeline, state = name, "{line}"),
            _ => info!(pipeline, state = name, "{line}"),
        }
    }

    pub fn show_config_findings(&self, findings: &[Finding]) {
        self.hear_findings(OF_CONFIG, findings);
    }

    fn hear_findings(&self, origin: usize, findings: &[Finding]) {
        let mut heard = self.heard.lock();
        if heard.findings[origin] == findings {
            return;
        }
        heard.findings[origin] = findings.to_vec();
        let news: Vec<_> = findings.iter().filter(|finding| heard.is_news(&finding.message)).collect();
        drop(heard);
        for Finding { warning, message, fix } in news {
            let line =
                fix.as_ref().map_or(message.clone(), |fix| format!("{} {fix}", words::sentence(message)));
            if *warning {
                warn!(pipeline = self.name, "{line}")
            } else {
                info!(pipeline = self.name, "{line}")
            }
        }
    }

    fn hear_sync(&self, group: &Group) {
        let now = Instant::now();
        let mut heard = self.heard.lock();
        heard.subjects.note(group, now);
        // JetStream is asked only every few seconds, and until then these would show twice.
        if let Some(view) = &mut heard.stream {
            view.pending_messages = view.pending_messages.saturating_sub(group.len() as u64);
        }
        heard.untaken.note_taken(group.len() as u64);
        heard.history.hour(now_ms()).received_rows += group.len() as u64;
        heard.stir(Unsaved::Routine);
        if heard.weighed.is_some_and(|at| now - at < WEIGH_EVERY) || group.raw_bytes() > LARGEST_WEIGHED_BYTES
        {
            return;
        }
        heard.weighed = Some(now);
        drop(heard);
        if let Ok(frame) = Frame::pack(group, &[], &Tail::default()) {
            let (disk, payload) = &mut self.heard.lock().disk_and_payload_bytes;
            *disk = *disk * 0.9 + (frame.stored_bytes() + FRAME_EXTRA_BYTES) as f64;
            *payload = *payload * 0.9 + frame.payload_bytes().end as f64;
        }
    }
}

impl Observer for Monitor {
    fn observe(&self, event: Event<'_>) {
        let pipeline = self.name.as_str();
        self.heard.lock().counters.count(&event);
        match event {
            Event::Condition(side, condition) => {
                if self.heard.lock().set_condition(side, condition) {
                    self.log_change(side);
                }
            }
            Event::Findings(side, findings) => self.hear_findings(side as usize, findings),
            Event::Stream(mut view) => {
                // JSON has no word for NaN.
                view.expiry_ratio = if view.expiry_ratio.is_finite() { view.expiry_ratio } else { 0.0 };
                let mut heard = self.heard.lock();
                heard.stream = Some(view);
                heard.untaken.note_pending(view.pending_messages, Instant::now());
                heard.stream_clock_ahead_ms = view.now_ns / 1_000_000 - now_ms();
            }
            Event::Synced { group, .. } if group.is_empty() => {}
            Event::Synced { group, .. } => self.hear_sync(group),
            Event::Inserted { rows, wire_bytes, took } => {
                let (mut heard, at_ms) = (self.heard.lock(), now_ms());
                heard.history.hour(at_ms).inserted_rows += rows;
                heard.history.batch(Batch { at_ms, rows, wire_bytes, took_ms: took.as_millis() as u64 });
                heard.stir(Unsaved::Routine);
            }
            Event::Failed(_) | Event::TableRows { .. } => {}
            Event::Empty { .. } => {
                let text =
                    "decode finds no rows in some messages, so they count as filtered: see `spool preview`";
                if self.heard.lock().is_news(text) {
                    warn!(pipeline, "{text}");
                }
            }
            Event::DeadLettered { rows, cause } => {
                let (mut heard, cause) = (self.heard.lock(), words::clip(&cause_kind(cause)));
                heard.burials += 1;
                heard.history.hour(now_ms()).dead_rows += rows;
                heard.record(Kind::DeadLetters, None, &cause);
                let is_news = heard.is_news(&cause);
                drop(heard);
                if is_news {
                    warn!(pipeline, rows, "{} set aside as dead letters: {cause}", words::rows(rows));
                }
            }
            Event::Loss(loss) => {
                let (mut heard, text) = (self.heard.lock(), words::loss(loss));
                heard.record(Kind::Loss, None, &text);
                let is_allowed = heard.loss_lines.take(Instant::now());
                drop(heard);
                if is_allowed {
                    error!(pipeline, rows = loss.rows, "lost {text}");
                }
            }
            Event::PossiblyDoubled { rows, sequences } => {
                let (rows, first, last) = (words::rows(rows), sequences.start(), sequences.end());
                self.observe(Event::Remark(&format!(
                    "{rows} among sequences {first} to {last} may be stored twice"
                )));
            }
            Event::Remark(text) | Event::Damage(text) => {
                let (mut heard, text) = (self.heard.lock(), words::clip(text));
                heard.record(Kind::Remark, None, &text);
                let is_allowed = heard.other_lines.take(Instant::now());
                drop(heard);
                match event {
                    _ if !is_allowed => {}
                    Event::Damage(_) => warn!(pipeline, "{text}"),
                    _ => info!(pipeline, "{text}"),
                }
            }
        }
    }
}

impl Heard {
    fn stir(&mut self, unsaved: Unsaved) {
        (self.stirred, self.unsaved) = (true, self.unsaved.max(unsaved));
    }

    fn record(&mut self, kind: Kind, side: Option<Side>, text: &str) {
        self.history.record(now_ms(), kind, side, words::clip(text));
        self.stir(Unsaved::Trouble);
        self.changes += 1;
    }

    fn is_news(&mut self, text: &str) -> bool {
        let is_news = !self.said.contains(text) && self.other_lines.take(Instant::now());
        if is_news {
            self.said.insert(text);
        }
        is_news
    }

    /// Whether anything changed.
    fn set_condition(&mut self, side: Side, condition: &Condition) -> bool {
        let (watch, now) = (&mut self.sides[side as usize], Instant::now());
        if watch.condition == *condition {
            return false;
        }
        let (before, lasted) = (watch.condition.state, now - watch.since);
        let reason = condition.reason.as_deref().map(words::clip);
        watch.set(Condition { reason: reason.clone(), ..condition.clone() }, now);

        let reason = words::without_values(&reason.unwrap_or_default());
        let event = self.history.ongoing(side);
        // An outage words itself anew at each try, but each cause of a pause needs a repair of its own.
        let is_new_pause =
            before == State::Paused && event.as_ref().is_some_and(|event| !event.has_gist_of(&reason));
        if before == condition.state && !is_new_pause {
            event.into_iter().for_each(|event| event.text.clone_from(&reason));
            return true;
        }
        self.changes += 1;
        if let Some(event) = event {
            (event.ongoing, event.seconds) = (false, event.seconds.saturating_add(lasted.as_secs()));
            watch.since = now;
            self.stir(Unsaved::Trouble);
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
                event.seconds = event.seconds.saturating_add(now.duration_since(watch.since).as_secs());
            }
        }
        history
    }

    fn time_to_full_seconds(&self, facts: &Facts, free_bytes: Option<u64>, uptime: Duration) -> Option<u64> {
        let [intake, flusher] = self.sides.each_ref().map(|watch| watch.condition.state);
        if intake == State::Full {
            return Some(0);
        }
        let is_behind = facts.oldest_waiting_at_ms.is_some_and(|at_ms| now_ms() - at_ms > BEHIND_AFTER_MS);
        let (disk, payload) = self.disk_and_payload_bytes;
        if (flusher == State::Flowing && !is_behind) || payload == 0.0 {
            return None;
        }
        let cost = disk / payload;
        // Segments are preallocated, so their size overstates what a small backlog takes.
        let used = facts.backlog_disk_bytes.min((facts.backlog_bytes as f64 * cost) as u64);
        let on_disk = free_bytes.map_or(u64::MAX, |free| free.saturating_add(facts.disk_bytes));
        let room = facts.backlog_limit_bytes?.min(on_disk).saturating_sub(used);
        Some((room as f64 / (self.trend.growth(facts.backlog_bytes, uptime)? * cost)) as u64)
    }
}
