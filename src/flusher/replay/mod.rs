//! Sending those of a stream's messages that the table lacks.
//!
//! It runs beside the daemon and shares nothing with it: `scope` keeps to the messages that the
//! daemon will never send. It keeps no list of its own either. What is missing is always worked out
//! from the table, so a run that is interrupted is simply run again, once `note` has made sure that
//! its last insert has ended.
//!
//! `read` gets the messages, `compare` and `claims` find the missing ones, and `send` inserts them.

mod claims;
mod compare;
mod note;
mod read;
mod scope;
mod send;
mod target;

use std::ops::Range;

use parking_lot::Mutex;
use serde::Serialize;
use spool_wal::Sequence;

pub use scope::Reach;
pub use target::Target;

use super::extent::Rules;
use super::keys::Keys;
use super::selection::Selection;
use super::snapshot::Snapshot;
use crate::config;
use crate::jetstream::StreamInfo;
use compare::Comparison;
use note::Note;
use scope::Scope;
use send::Sender;

/// A batch that the table refuses may land in part, and then all is compared again. That ends,
/// since each pass sets some messages aside for good.
const MAX_PASSES: usize = 16;

pub struct Replay<'a> {
    pub pipeline: &'a config::Pipeline,
    /// As it was after `snapshot` had been read.
    pub stream: StreamInfo,
    pub snapshot: Snapshot,
    pub reach: Reach,
    pub selection: Selection,
    /// No selected message lies before this.
    pub first_selected: Sequence,
    pub is_dry_run: bool,
    /// Held while an insert is in flight. Whoever else holds it may end the process.
    pub inserting: &'a Mutex<()>,
    pub progress: &'a dyn Progress,
}

pub trait Progress {
    /// So many of `all` are done of the work called `stage`.
    fn show(&self, stage: &'static str, done: u64, all: u64);
    fn remark(&self, sentence: &str);
}

/// It counts messages, however many rows each makes. Each selected message before
/// `daemon_from_sequence` is in one of the counts but `sent_rows`.
#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// They were in the table already.
    pub stored_rows: u64,
    pub missing_rows: u64,
    /// Those of the missing that this run has sent.
    pub sent_rows: u64,
    /// Missing, and the table does not take them.
    pub refused_rows: u64,
    /// Nothing can tell whether they are missing, so they are not sent.
    pub unchecked_rows: u64,
    /// The daemon is sending them, or has sent them and not yet settled them.
    pub daemon_rows: u64,
    pub dead_rows: u64,
    pub filtered_rows: u64,
    pub past_ttl_rows: u64,
    /// Rows of the table, and not messages: older than the stream, other streams', or changed by
    /// their writer.
    pub unmatched_rows: u64,
    /// From this sequence on, every message is the daemon's to send.
    pub daemon_from_sequence: u64,
    pub notes: Vec<String>,
}

/// The rows of such an insert look missing until it ends.
pub fn may_have_left_an_insert(pipeline: &config::Pipeline) -> anyhow::Result<bool> {
    Ok(Note::read(&pipeline.dir)?.has_insert())
}

impl Report {
    pub fn has_compared_nothing(&self) -> bool {
        let left_out = self.dead_rows + self.filtered_rows + self.past_ttl_rows + self.refused_rows;
        self.stored_rows + self.missing_rows + left_out == 0
    }

    fn note(&mut self, note: &str) {
        if !self.notes.iter().any(|known| known == note) {
            self.notes.push(note.to_owned());
        }
    }
}

impl Replay<'_> {
    /// The caller holds the lock on repairs, unless it is a dry run.
    pub fn run(&self, target: &Target) -> anyhow::Result<Report> {
        anyhow::ensure!(
            !target.expires_by_insert_time() || self.selection != Selection::ALL,
            "the TTL of {} counts from a row's insert, so rows that it has removed look missing. \
             Give --since with a time that is within the TTL.",
            target.name()
        );
        let scope = Scope::new(self)?;
        let mut note = Note::read(&self.pipeline.dir)?;
        if !self.is_dry_run {
            note.wait_for_last_insert(target, self.pipeline.retain, self.progress)?;
        }
        // Refused by the table; and sent by this run.
        let (mut refused, mut sent) = (Keys::default(), Keys::default());
        for _ in 0..MAX_PASSES {
            let comparison = Comparison {
                replay: self,
                scope: &scope,
                target,
                note: &note,
                refused: &refused,
                sent: &sent,
            };
            let (mut report, missing) = comparison.run()?;
            let sender = Sender::new(
                self,
                target,
                &mut note,
                &mut report,
                (&mut refused, &mut sent),
            );
            if sender.run(&missing)? {
                report.sent_rows = sent.count();
                report.missing_rows += sent.count();
                if report.missing_rows > 0 && target.statement().feeds_views {
                    report.note(
                        "the table's materialized views get these rows too, even if they had them before",
                    );
                }
                if report.has_compared_nothing() && report.unchecked_rows == 0 {
                    report.note(
                        "nothing was compared: the range is empty, or the daemon still looks after all of it",
                    );
                }
                if !self.is_dry_run {
                    note.remove()?;
                }
                return Ok(report);
            }
        }
        anyhow::bail!(
            "the table keeps refusing batches. {} messages were sent; run this again.",
            sent.count()
        )
    }

    fn rules(&self) -> Rules {
        Rules::new(&self.pipeline.drop, &self.pipeline.clickhouse.decode)
    }

    /// All that the stream holds.
    fn held(&self) -> Range<u64> {
        self.stream.state.first_seq.0.max(1)..self.stream.state.last_seq.0 + 1
    }
}
