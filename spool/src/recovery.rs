//! Finding where a log ends. Only one frame is ever unsynced, so only the end needs a decision.
//!
//! | Case | Found | Done |
//! |---|---|---|
//! | A | Zeros after the last good frame | Go on from there. |
//! | B | Other bytes after it | A torn write, or damage that looks the same: copy, zero, report the cut. |
//! | C | Later segments with no good frame | An unfinished roll: copy what they hold, delete them. |
//! | D | The log ends below the checkpoint's tail | Damage: go on from that tail, and leave a gap in offsets. |
//! | E | Bad bytes before the last good frame | Damage: left for readers, who step over it. |
//! | I | A page fails to read | Fail, and change nothing. |
//! | J | Such a page after the last good frame has been set aside | Leave those segments as they are, mark them as cut, and go on in a new one. |
//!
//! The letters are those of `docs/format.md`.

use std::sync::atomic::Ordering;

use crate::error::{Doing, Result};
use crate::frame::{Frame, Tail};
use crate::log::Log;
use crate::marker::{Kind, Marker, Markers};
use crate::reader::Damage;
use crate::record::Offset;
use crate::segment::Segment;

/// The last good frame, and where it ends.
pub(crate) struct Last {
    pub frame: Frame,
    pub segment: Segment,
    pub end: u64,
}

/// What recovery has read, before it changes anything.
pub(crate) struct End {
    pub last: Option<Last>,
    pub tail: Tail,
    /// How far the log is surely durable, before its last frame has been synced again.
    durable: Tail,
    pub next_number: u64,
    /// The segments that stay.
    segments: Vec<Segment>,
    /// With those that case J is about to make.
    markers: Markers,
    /// Cases B and C.
    torn: Vec<Damage>,
    unfinished: Vec<Segment>,
}

impl End {
    pub fn find(log: &Log, named: &Tail) -> Result<Self> {
        let files = log.disk.list(&log.dir).doing("list", &log.dir)?;
        let (mut segments, mut markers) = (Segment::among(&files), Markers::among(&files));
        let mut reader = log.reader();
        let (mut last, mut before_last) = (None::<Last>, None);
        for segment in reader.segments()?.to_vec().into_iter().rev() {
            reader.seek_segment(segment);
            while let Some(frame) = reader.next_frame()? {
                let Some((segment, end)) = reader.place() else {
                    continue;
                };
                before_last = last
                    .replace(Last {
                        frame,
                        segment,
                        end,
                    })
                    .map(|last| last.frame);
            }
            if last.is_some() {
                break;
            }
        }

        let named = log
            .tail()
            .filter(|known| known.end > named.end)
            .unwrap_or_else(|| named.clone());
        let at_least_named = |frame: Option<&Frame>| {
            frame
                .map(Frame::tail)
                .filter(|tail| tail.end >= named.end)
                .unwrap_or_else(|| named.clone())
        };
        let tail = at_least_named(last.as_ref().map(|last| &last.frame));
        let durable = at_least_named(before_last.as_ref());

        let end = last.as_ref().map(|last| (last.segment.number, last.end));
        let mut unread = reader.take_unread();
        unread.retain(|pages| Some((pages.segment.number, pages.bytes.end)) > end);
        // Every segment that is cut later than `tail` must be cut there too, or offsets would
        // overlap.
        let needs_cut = |segment: &&Segment| match markers.cut(&segment.name()) {
            Some(cut) => cut > tail.end,
            None => unread.iter().any(|pages| pages.segment == **segment),
        };
        let cut_at_tail = |segment: &Segment| Marker {
            file: segment.name(),
            kind: Kind::Cut(tail.end),
        };
        let new_cuts: Vec<Marker> = segments.iter().filter(needs_cut).map(cut_at_tail).collect();
        markers.0.extend(new_cuts);

        let is_cut = |segment: &Segment| markers.cut(&segment.name()).is_some();
        let is_later = |segment: &Segment| last.as_ref().is_none_or(|last| *segment > last.segment);
        let unfinished = segments
            .extract_if(.., |segment| is_later(segment) && !is_cut(segment))
            .collect();
        let mut torn = reader.take_damage();
        torn.extend(reader.unfinished().cloned());
        torn.retain(|bad| {
            Some((bad.segment.number, bad.bytes.start)) >= end && !is_cut(&bad.segment)
        });

        let next_number = segments.last().map_or(0, |newest| newest.number + 1);
        Ok(Self {
            last,
            tail,
            durable,
            next_number,
            segments,
            markers,
            torn,
            unfinished,
        })
    }

    /// Whether bytes that were read are thrown away.
    pub fn is_torn(&self) -> bool {
        !self.torn.is_empty() || !self.unfinished.is_empty()
    }

    /// How far the last frame's segment must be zeroed. `None` if nothing may be appended to it.
    pub fn zero_until(&self) -> Option<u64> {
        let Last { segment, end, .. } = self.last.as_ref()?;
        if self.segments.last() != Some(segment) || self.cut(segment).is_some() {
            return None;
        }
        let torn_ends = self
            .torn
            .iter()
            .filter(|bad| bad.segment == *segment)
            .map(|bad| bad.bytes.end);
        Some(torn_ends.max().unwrap_or(*end).min(segment.bytes).max(*end))
    }

    fn cut(&self, segment: &Segment) -> Option<Offset> {
        self.markers.cut(&segment.name())
    }

    /// Does all but the writing of the last frame.
    pub fn repair(&self, log: &Log) -> Result<()> {
        // Those from an earlier try may not be durable yet, so all are made again.
        let cuts = self
            .segments
            .iter()
            .filter_map(|segment| Some((*segment, self.cut(segment)?)));
        let cuts: Vec<(Segment, Offset)> = cuts.collect();
        for &(segment, offset) in &cuts {
            Marker {
                file: segment.name(),
                kind: Kind::Cut(offset),
            }
            .create(&*log.disk, &log.dir)?;
            log.cut_count.fetch_add(1, Ordering::SeqCst);
        }
        let mut state = log.state();
        state.segments = self
            .segments
            .iter()
            .copied()
            .filter(|segment| segment.is_in_log(&self.markers))
            .collect();
        state.tail = Some(self.durable.clone());
        state.found_end = self.tail.end;
        (state.cut, state.are_cuts_released) = (cuts, false);
        drop(state);

        self.torn.iter().for_each(|bad| log.keep_evidence(bad));
        for segment in &self.unfinished {
            log.remove_file(&segment.path(&log.dir))?;
        }
        // A new segment may get the name of one that is gone, and must not get its markers.
        if self.markers.0.is_empty() {
            return Ok(());
        }
        log.sync_dir()?;
        log.remove_stray_markers()
    }
}
