//! Taking back the end of a log that recovery could not read, once it reads.
//!
//! Nobody knew how many records that end held, so their offsets have been used again. Those that the
//! stream did not bring a second time are appended anew.

use spool_wal::{Frame, Group, Log, Record, Result};

use super::journal::{Journal, LogEnd};
use crate::event::{Event, Observer};
use crate::source::Source;

/// Whether [`run`] would change anything.
pub fn is_worthwhile(journal: &Journal, log: &Log) -> Result<bool> {
    let (mut has_rows, mut reads_whole) = (false, true);
    for (segment, cut) in log.cut_segments() {
        let is_recent = journal.remembers_all_since(cut);
        reads_whole &= log.read_beyond_cut((segment, cut), |frame| {
            let envelopes = frame.unpack_envelopes().filter(|_| is_of_this_stream(journal, &frame));
            has_rows |= envelopes
                .is_some_and(|all| all.records().any(|record| is_lacking(journal, &record, is_recent)));
            Ok(())
        })?;
    }
    Ok(has_rows || reads_whole)
}

/// No connection may be open. It can be interrupted and repeated.
pub fn run(journal: &mut Journal, log: &Log, observer: &dyn Observer) -> Result<()> {
    let (first, mut reads_whole) = (journal.next_offset(), true);
    for (segment, cut) in log.cut_segments() {
        let is_recent = journal.remembers_all_since(cut);
        let mut previous: Option<Frame> = None;
        reads_whole &= log.read_beyond_cut((segment, cut), |frame| {
            if frame.count() > 0 && is_of_this_stream(journal, &frame) {
                take_frame(journal, &frame, previous.replace(frame.clone()), is_recent)?;
            }
            Ok(())
        })?;
    }
    let rows = journal.next_offset() - first;
    if rows > 0 {
        observer.observe(Event::Remark(&format!(
            "{rows} rows that were set aside read again, and are taken back"
        )));
    }
    if reads_whole {
        log.release_cuts()?;
        journal.end = LogEnd::TakenBack;
    }
    Ok(())
}

fn take_frame(journal: &mut Journal, frame: &Frame, previous: Option<Frame>, is_recent: bool) -> Result<()> {
    let Some(unpacked) = frame.unpack() else { return Ok(()) };
    let newest = journal.state().position.newest();
    let (mut older, mut newer) = (Group::default(), Group::default());
    for record in unpacked.records().filter(|record| is_lacking(journal, record, is_recent)) {
        let group = if record.identity.sequence <= newest.sequence { &mut older } else { &mut newer };
        group.push(&record);
    }
    // Between two frames that follow each other, the stream had nothing for us.
    let adjoining = previous.filter(|previous| previous.offsets().end == frame.offsets().start);
    let start = adjoining.map_or(frame.first().sequence, |previous| previous.last().sequence + 1);
    let end = frame.last().sequence + 1;

    let mut missed = journal.missed().clone();
    if !older.is_empty() {
        missed.take_back(&(start..end.min(newest.sequence + 1)));
        journal.commit_out_of_turn(&older, &missed)?;
    }
    if !newer.is_empty() {
        missed.take_back(&(start..end));
        missed.accounted = missed.accounted.max(frame.last().sequence);
        journal.commit_counted(&newer, &missed, true)?;
    }
    Ok(())
}

fn is_of_this_stream(journal: &Journal, frame: &Frame) -> bool {
    Source::decode(frame.source()).stream == journal.state().source.stream
}

/// If the cut `is_recent`, all that was taken again since is remembered. Otherwise a record counts as
/// taken again, unless the stream no longer had it at the time.
fn is_lacking(journal: &Journal, record: &Record<'_>, is_recent: bool) -> bool {
    let may_lack = is_recent || journal.missed().is_unread(record.identity.sequence);
    may_lack && !journal.state().position.remembers(record.identity)
}
