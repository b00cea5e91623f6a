//! What can be wrong with a box, worst first.

use serde::Serialize;

use super::report::Report;
use crate::event::State;
use crate::status::{Overall, PipelineStatus, Tone};

/// The alert `SpoolDiskFilling` uses the same figure.
const FILLING_SECONDS: u64 = 86_400;
/// A loss that is older than this is no longer news.
const LOSING_MS: i64 = 86_400_000;
/// However often a box reports, rows that are no later than this are on their way.
const LEAST_BEHIND_MS: u64 = 10_000;
/// A box is silent after so many of its intervals.
pub const INTERVALS: u64 = 3;
/// One fewer, since the report that says so may take an interval to come.
const BEHIND_INTERVALS: u64 = INTERVALS - 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Problem {
    Silent,
    /// Its report cannot be read, so nothing is known of it.
    Unknown,
    Losing,
    Paused,
    Stuck,
    AtRisk,
    Filling,
    Restarting,
    CutOff,
    Behind,
    Uncertain,
    DeadLetters,
    SharedName,
    ConfigOutdated,
    Orphaned,
    LostEarlier,
    OtherVersion,
    OtherConfig,
}

impl Problem {
    pub fn headline(self) -> &'static str {
        match self {
            Self::Silent => "Silent.",
            Self::Unknown => "Not known.",
            Self::Losing => "Losing rows.",
            Self::Paused => "Paused.",
            Self::Stuck => "Stuck.",
            Self::AtRisk => "At risk.",
            Self::Filling => "Filling.",
            Self::Restarting => "Restarting.",
            Self::CutOff => "Cut off.",
            Self::Behind => "Behind.",
            Self::Uncertain => "Rows may be missing.",
            Self::DeadLetters => "Dead letters.",
            Self::SharedName => "Shares its name.",
            Self::ConfigOutdated => "Config not applied.",
            Self::Orphaned => "Rows left behind.",
            Self::LostEarlier => "Lost rows earlier.",
            Self::OtherVersion => "Another version.",
            Self::OtherConfig => "Another config.",
        }
    }

    pub fn tone(self) -> Tone {
        // Among many boxes of one name, some are not shown.
        if self <= Self::Restarting || self == Self::SharedName {
            Tone::Bad
        } else {
            Tone::Warning
        }
    }
}

/// Worst first.
pub fn of_pipeline(report: &Report, pipeline: &PipelineStatus) -> Vec<Problem> {
    let age_ms = |at_ms: i64| report.status.at_ms.saturating_sub(at_ms);
    let has_lost = pipeline.unwanted_loss_rows() > 0;
    // A kill can cost the history a loss's time. It was then no later than the daemon's start.
    let uptime_ms = i64::try_from(report.status.uptime_seconds.unwrap_or(0))
        .unwrap_or(i64::MAX)
        .saturating_mul(1_000);
    let is_losing = has_lost && report.last_loss_at_ms.map_or(uptime_ms, age_ms) < LOSING_MS;
    let is_paused = matches!(pipeline.state, Overall::Paused | Overall::Unreadable)
        || pipeline.unreadable.is_some();
    let is_filling = pipeline
        .time_to_full_seconds
        .is_some_and(|seconds| seconds < FILLING_SECONDS);
    let mut sides = pipeline.intake.iter().chain(&pipeline.flusher);
    let allowed_ms = report
        .every_ms
        .saturating_mul(BEHIND_INTERVALS)
        .max(LEAST_BEHIND_MS)
        .saturating_add(report.batch_interval_ms);
    let is_late = |at_ms| u64::try_from(age_ms(at_ms)).is_ok_and(|age_ms| age_ms > allowed_ms);
    let is_behind = pipeline.facts.oldest_waiting_at_ms.is_some_and(is_late)
        || pipeline
            .untaken_seconds
            .is_some_and(|seconds| seconds.saturating_mul(1_000) > allowed_ms);
    let is_orphaned = pipeline.state == Overall::Orphaned;
    let problems = [
        (Problem::Losing, is_losing),
        (Problem::Paused, is_paused),
        (Problem::Stuck, pipeline.is_stuck() && !is_paused),
        (Problem::AtRisk, pipeline.is_expiring()),
        (
            Problem::Filling,
            is_filling || pipeline.state == Overall::Full,
        ),
        (
            Problem::CutOff,
            sides.any(|side| side.condition.state == State::CutOff),
        ),
        (Problem::Behind, is_behind && !is_orphaned),
        (Problem::Uncertain, pipeline.is_uncertain()),
        (Problem::DeadLetters, pipeline.facts.dead_rows > 0),
        (Problem::Orphaned, is_orphaned),
        (Problem::LostEarlier, has_lost && !is_losing),
    ];
    problems
        .into_iter()
        .filter(|(_, applies)| *applies)
        .map(|(problem, _)| problem)
        .collect()
}

/// A box's reports that come to the same text are no news.
pub fn summary(reports: &[Report]) -> String {
    let of_report = |report: &Report| {
        let config = report
            .status
            .config
            .as_ref()
            .and_then(|config| config.trouble());
        let pipelines = report.status.pipelines.iter();
        let pipelines = pipelines.map(|pipeline| {
            (
                &pipeline.name,
                pipeline.state,
                of_pipeline(report, pipeline),
            )
        });
        format!("{config:?} {:?}", Vec::from_iter(pipelines))
    };
    reports.iter().map(of_report).collect()
}
