//! Taking back the end of a log that recovery could not read, once it reads.
//!
//! Nobody knew how many records that end held, so their offsets have been used again. Those that
//! the stream did not bring a second time are appended anew.

use std::collections::BTreeSet;
use std::ops::Range;

use spool_wal::{Frame, Group, Identity, Log, Offset, Result, Sequence};

use super::journal::{Journal, LogEnd, is_out_of_turn};
use crate::event::{Event, Loss, LossCause, Observer};
use crate::source::Source;

/// Tells which records beyond one cut the log lacks.
struct MissingRecords {
    /// The stream no longer had these when the cut was made.
    owed: Vec<Range<Sequence>>,
    /// All that has been taken since the cut is remembered, so a record that is not was never taken
    /// again: the stream has gone back, or removed it since.
    is_recent: bool,
    /// How far the frames that were read go on from the cut with none missing.
    unbroken_until: Offset,
    is_unbroken: bool,
    /// The frame holds rows that were taken back before, which no stream brings again. It is set
    /// only in the last pass, or a later one that has forgotten them would take them twice.
    is_only_copy: bool,
}

impl MissingRecords {
    /// `previous` is that of the segment before, which this one may continue.
    fn new(journal: &Journal, log: &Log, cut: Offset, previous: Option<Self>) -> Result<Self> {
        Ok(Self {
            owed: log.owed()?,
            is_recent: journal.remembers_all_since(cut),
            unbroken_until: previous.map_or(cut, |previous| previous.unbroken_until.max(cut)),
            is_unbroken: true,
            is_only_copy: false,
        })
    }

    fn note_frame(&mut self, frame: &Frame) {
        self.is_unbroken = frame.offsets().start <= self.unbroken_until;
        if self.is_unbroken {
            self.unbroken_until = self.unbroken_until.max(frame.offsets().end);
        }
    }

    fn includes(&self, journal: &Journal, message: Identity) -> bool {
        let position = &journal.state().position;
        let is_owed = self
            .owed
            .iter()
            .any(|range| range.contains(&message.sequence));
        // Appending it would move our place in the stream past the frames that were not read.
        let would_jump = !self.is_unbroken && message.sequence > position.newest().sequence;
        let is_unknown = self.is_recent && !position.is_within_known_span(message) && !would_jump;
        (is_owed || is_unknown || self.is_only_copy) && !position.remembers(message)
    }

    fn clear_owed(&mut self, log: &Log, sequences: &Range<Sequence>) -> Result<()> {
        let around = |range: &Range<Sequence>| {
            [
                range.start..range.end.min(sequences.start),
                range.start.max(sequences.end)..range.end,
            ]
        };
        let rest: Vec<_> = self
            .owed
            .iter()
            .flat_map(around)
            .filter(|range| !range.is_empty())
            .collect();
        if rest != self.owed {
            log.set_owed(&rest)?;
            self.owed = rest;
        }
        Ok(())
    }
}

/// Whether [`run`] would change anything.
pub fn is_worthwhile(journal: &Journal, log: &Log) -> Result<bool> {
    let (mut has_rows, mut reads_whole, mut earlier) = (false, true, None);
    for (segment, cut) in log.cut_segments() {
        let lacking = MissingRecords::new(journal, log, cut, earlier.take())?;
        let lacking = earlier.insert(lacking);
        reads_whole &= log.read_beyond_cut((segment, cut), |frame| {
            lacking.note_frame(&frame);
            if let Some(unpacked) = frame
                .unpack_envelopes()
                .filter(|_| is_of_this_stream(journal, &frame))
            {
                has_rows |= unpacked
                    .records()
                    .any(|record| lacking.includes(journal, record.identity));
            }
            Ok(())
        })?;
    }
    Ok(has_rows || reads_whole)
}

/// No connection may be open. It can be interrupted and repeated.
pub fn run(journal: &mut Journal, log: &Log, observer: &dyn Observer) -> Result<()> {
    let mut is_last_pass = true;
    for cut in log.cut_segments() {
        is_last_pass &= log.read_beyond_cut(cut, |_| Ok(()))?;
    }
    let (first, mut reads_whole, mut earlier) = (journal.next_offset(), is_last_pass, None);
    for (segment, cut) in log.cut_segments() {
        let lacking = MissingRecords::new(journal, log, cut, earlier.take())?;
        let lacking = earlier.insert(lacking);
        journal.may_repeat |= journal.has_turned_since(cut);
        let mut previous: Option<Frame> = None;
        reads_whole &= log.read_beyond_cut((segment, cut), |frame| {
            lacking.note_frame(&frame);
            if frame.count() == 0 || !is_of_this_stream(journal, &frame) {
                return Ok(());
            }
            lacking.is_only_copy = is_last_pass && is_out_of_turn(&frame);
            append_lacking(journal, &frame, lacking)?;
            // Between two frames that follow each other, the stream had nothing for us.
            let before = previous.replace(frame.clone());
            let adjoining = before.filter(|before| before.offsets().end == frame.offsets().start);
            let start =
                adjoining.map_or(frame.first().sequence, |before| before.last().sequence + 1);
            lacking.clear_owed(log, &(start..frame.last().sequence + 1))
        })?;
    }
    let rows = journal.next_offset() - first;
    if rows > 0 {
        let sentence = format!(
            "{rows} rows that could not be read are readable again, and are back in the log"
        );
        observer.observe(Event::Remark(&sentence));
    }
    if reads_whole {
        log.release_cuts()?;
        journal.end = LogEnd::TakenBack;
    }
    Ok(())
}

/// Lets the segments that were cut go unread, for room. The next connection counts what is still
/// owed.
///
/// A row that was taken back is no longer owed, but a later cut may have taken it out of the log
/// again. Those that may have fared so are counted here, from whichever of their two copies reads.
pub fn give_up(journal: &mut Journal, log: &Log, observer: &dyn Observer) -> Result<()> {
    let cuts = log.cut_segments();
    let mut doubtful = BTreeSet::new();
    for (index, cut) in cuts.iter().enumerate() {
        let has_later_cut = index + 1 < cuts.len();
        log.read_beyond_cut(*cut, |frame| {
            if is_of_this_stream(journal, &frame) && (has_later_cut || is_out_of_turn(&frame)) {
                let unpacked = frame.unpack_envelopes();
                let messages = unpacked.iter().flat_map(|unpacked| unpacked.records());
                let lacking =
                    messages.filter(|record| !journal.state().position.remembers(record.identity));
                doubtful.extend(lacking.map(|record| record.identity));
            }
            Ok(())
        })?;
    }
    if let (Some(&first), Some(&last)) = (doubtful.first(), doubtful.last()) {
        let stream = journal.state().source.stream.clone();
        let loss = Loss {
            cause: LossCause::CutTail,
            rows: doubtful.len() as u64,
            stream,
            first,
            last,
        };
        observer.observe(Event::Loss(&loss));
        journal.missed_mut().add(loss);
    }
    log.release_cuts()
}

fn append_lacking(journal: &mut Journal, frame: &Frame, lacking: &MissingRecords) -> Result<()> {
    let Some(unpacked) = frame.unpack() else {
        return Ok(());
    };
    let newest = journal.state().position.newest();
    let (mut older, mut newer) = (Group::default(), Group::default());
    for record in unpacked
        .records()
        .filter(|record| lacking.includes(journal, record.identity))
    {
        let group = if record.identity.sequence <= newest.sequence {
            &mut older
        } else {
            &mut newer
        };
        group.push(&record);
    }
    // The flusher must then look before it sends them.
    let position = &journal.state().position;
    journal.may_repeat |= older
        .envelopes()
        .any(|record| position.may_have_forgotten(record.identity));
    if !older.is_empty() {
        journal.commit_out_of_turn(&older)?;
    }
    if !newer.is_empty() {
        journal.commit(&newer)?;
    }
    Ok(())
}

fn is_of_this_stream(journal: &Journal, frame: &Frame) -> bool {
    Source::decode(frame.source()).stream == journal.state().source.stream
}
