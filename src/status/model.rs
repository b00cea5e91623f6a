//! The status model. Its JSON is `/status.json` and `spool inspect --json`.
//!
//! Missing fields take their defaults, since `inspect` may be newer than the daemon that it asks.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::counters::Counters;
use super::history::{History, Kind};
use super::now_ms;
use super::running_config::RunningConfig;
use super::trend::Sample;

use crate::event::{Condition, Finding, Side, State, StreamView};
use crate::facts::Facts;

/// The alert `SpoolStreamExpiring` uses the same figure.
const EXPIRY_RATIO_AT_RISK: f64 = 0.8;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub version: String,
    pub host: String,
    pub spool_dir: String,
    pub at_ms: i64,
    /// Whether this comes from a daemon, as opposed to the files alone.
    pub running: bool,
    pub uptime_seconds: Option<u64>,
    pub filesystem_free_bytes: Option<u64>,
    /// Only a daemon knows it.
    pub config: Option<RunningConfig>,
    pub pipelines: Vec<PipelineStatus>,
}

impl Status {
    /// As yet without pipelines or a daemon.
    pub fn of(spool_dir: &Path) -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            host: rustix::system::uname()
                .nodename()
                .to_string_lossy()
                .into_owned(),
            spool_dir: spool_dir.display().to_string(),
            at_ms: now_ms(),
            filesystem_free_bytes: free_bytes(spool_dir),
            ..Self::default()
        }
    }
}

pub fn free_bytes(dir: &Path) -> Option<u64> {
    rustix::fs::statvfs(dir)
        .ok()
        .map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PipelineStatus {
    pub name: String,
    pub state: Overall,
    pub verdict: Verdict,
    #[serde(flatten)]
    pub facts: Facts,
    /// Why its files could not be read. Its counts then mean nothing.
    pub unreadable: Option<String>,
    pub dead_causes: Vec<DeadCause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deep: Option<DeepRead>,

    // Only a daemon knows these.
    pub intake: Option<SideStatus>,
    pub flusher: Option<SideStatus>,
    pub findings: Vec<Finding>,
    pub jetstream: Option<StreamView>,
    /// Some message has been waiting in the stream for at least so long.
    pub untaken_seconds: Option<u64>,
    pub disk_limit_bytes: Option<u64>,
    /// `None` unless the backlog is growing.
    pub time_to_full_seconds: Option<u64>,
    /// `None` unless it is shrinking.
    pub time_to_empty_seconds: Option<u64>,
    pub subjects: Vec<SubjectStatus>,
    /// There are more subjects than we follow.
    pub subjects_truncated: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub samples: Vec<Sample>,
    #[serde(skip)]
    pub counters: Counters,
    /// How far the stream's clock, which stamps the messages, is ahead of this box's.
    #[serde(skip)]
    pub stream_clock_ahead_ms: i64,

    pub history: History,
}

impl PipelineStatus {
    pub fn from_files(name: &str, state: Overall, facts: Facts) -> Self {
        Self {
            name: name.to_owned(),
            state,
            facts,
            ..Self::default()
        }
    }

    pub(super) fn sides(&self) -> impl Iterator<Item = (Side, &SideStatus)> {
        let sides = [(Side::Flusher, &self.flusher), (Side::Intake, &self.intake)];
        sides
            .into_iter()
            .filter_map(|(side, status)| Some((side, status.as_ref()?)))
    }

    /// What makes `inspect` exit 1. A backlog or an outage is what a spool is for.
    pub fn needs_a_person(&self) -> bool {
        matches!(self.state, Overall::Paused | Overall::Unreadable)
            || self.deep.as_ref().is_some_and(DeepRead::found_damage)
    }

    pub fn is_expiring(&self) -> bool {
        self.jetstream.is_some_and(|view| {
            view.pending_messages > 0 && view.expiry_ratio >= EXPIRY_RATIO_AT_RISK
        })
    }

    pub fn is_stuck(&self) -> bool {
        self.facts.batch.as_ref().is_some_and(|batch| batch.stuck)
    }

    pub fn is_delivering(&self) -> bool {
        self.flusher
            .as_ref()
            .is_some_and(|flusher| flusher.condition.state == State::Flowing)
    }

    /// Whether some rows can be called neither safe nor lost.
    pub fn is_uncertain(&self) -> bool {
        let facts = &self.facts;
        let doubts = [
            facts.unconfirmed_rows,
            facts.possibly_expired_rows,
            facts.damaged_rows,
            facts.unread_rows,
        ];
        doubts != [0; 4] || facts.has_unread_end
    }

    /// As far as the history tells.
    pub fn last_loss_at_ms(&self) -> Option<i64> {
        let losses = self
            .history
            .events
            .iter()
            .filter(|event| event.kind == Kind::Loss);
        losses
            .map(|event| {
                event
                    .at_ms
                    .saturating_add_unsigned(event.seconds.saturating_mul(1_000))
            })
            .max()
    }

    /// Rows that will never reach the table, less those that an operator chose to discard.
    pub fn unwanted_loss_rows(&self) -> u64 {
        self.facts
            .lost_rows
            .saturating_sub(self.facts.discarded_rows)
            .saturating_add(self.facts.expired_rows)
    }
}

/// A whole pipeline's state. Of two sides, the one that comes later here decides.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Overall {
    Flowing,
    Disabled,
    Starting,
    CutOff,
    Full,
    Paused,
    /// It has a folder and a backlog, but the config no longer names it.
    Orphaned,
    /// No daemon answers.
    #[default]
    Stopped,
    Unreadable,
}

impl Overall {
    pub fn name(self) -> &'static str {
        match self {
            Self::Flowing => "flowing",
            Self::Disabled => "disabled",
            Self::Starting => "starting",
            Self::CutOff => "cut_off",
            Self::Full => "full",
            Self::Paused => "paused",
            Self::Orphaned => "orphaned",
            Self::Stopped => "stopped",
            Self::Unreadable => "unreadable",
        }
    }

    pub(super) fn words(self) -> String {
        self.name().replace('_', " ")
    }

    pub(super) fn is_trouble(self) -> bool {
        matches!(self, Self::CutOff | Self::Full | Self::Paused)
    }
}

impl From<State> for Overall {
    fn from(state: State) -> Self {
        match state {
            State::Starting => Self::Starting,
            State::Flowing => Self::Flowing,
            State::CutOff => Self::CutOff,
            State::Full => Self::Full,
            State::Paused => Self::Paused,
            State::Disabled => Self::Disabled,
        }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct SideStatus {
    #[serde(flatten)]
    pub condition: Condition,
    /// How long it has been in this state.
    pub seconds: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadCause {
    pub cause: String,
    pub rows: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SubjectStatus {
    pub subject: String,
    /// The stream timestamp of its newest message.
    pub last_seen_ms: i64,
    /// Since we last took one.
    pub quiet_seconds: u64,
    /// It has sent nothing for a minute in which we were listening.
    pub silent: bool,
}

/// What came of reading every frame.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct DeepRead {
    pub frames: u64,
    pub rows: u64,
    /// Rows that should be waiting, and are in no good frame.
    pub unreadable_waiting_rows: u64,
    pub damage: Vec<DamagedBytes>,
    /// What follows the last good frame: a write in progress, or one that a crash tore.
    pub unfinished_bytes: u64,
}

impl DeepRead {
    pub fn found_damage(&self) -> bool {
        self.unreadable_waiting_rows > 0 || !self.damage.is_empty()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DamagedBytes {
    pub file: String,
    pub position: u64,
    pub bytes: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    pub tone: Tone,
    pub headline: String,
    pub detail: String,
    /// What to do, most urgent first. Commands stand in backticks.
    pub next: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tone {
    #[default]
    Good,
    /// Worth a look.
    Warning,
    /// It will not mend itself, or rows are at risk.
    Bad,
}

impl Tone {
    /// For a terminal.
    pub fn style(self) -> &'static str {
        match self {
            Self::Good => "1;32",
            Self::Warning => "1;33",
            Self::Bad => "1;31",
        }
    }
}
