//! The log as intake sees it: records, and notes that say where in the stream we are.
//!
//! Each segment opens with a whole copy of that state. So it outlives every deletion, and a start
//! reads only the newest segment.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use spool_wal::{
    Frame, Group, Identity, Log, Offset, Reader, Result, Sequence, Synced, Tail, Writer,
};

use super::missed::Missed;
use super::position::Position;
use crate::source::{Provenance, Source, Turn};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct State {
    /// Names this spool in its consumer's description. 0 until the first connection.
    pub id: u64,
    pub source: Source,
    pub position: Position,
}

/// Both parts are as they stood before the frame's records.
type Note = (Missed, Option<State>);

pub struct Journal {
    writer: Writer,
    state: State,
    missed: Missed,
    /// How many messages the position remembers exactly.
    capacity: usize,
    unsaved: Unsaved,
    /// These three go into each frame's [`Provenance`].
    turn: Turn,
    unseen_until: Offset,
    pub may_repeat: bool,
    /// What became of the log's end, while no connection has asked whether the stream still has
    /// that.
    pub end: LogEnd,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogEnd {
    Whole,
    /// Recovery threw away bytes that were no frame.
    Torn,
    /// Recovery could not read it, and has set it aside.
    Unread,
    /// An end that was set aside has since been read, and its rows are in the log.
    TakenBack,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Unsaved {
    Nothing,
    Missed,
    State,
}

impl Missed {
    /// From the files alone.
    pub fn read(reader: &mut Reader) -> Result<Self> {
        let mut missed = Self::default();
        replay(reader, |_, note| {
            missed = note.map_or_else(|| std::mem::take(&mut missed), |note| note.0)
        })?;
        Ok(missed)
    }
}

impl State {
    /// As it was last written whole. The position may have moved on since.
    pub fn read(reader: &mut Reader) -> Result<Self> {
        let mut last = None;
        replay(reader, |_, note| {
            last = note.and_then(|(_, state)| state).or(last.take())
        })?;
        Ok(last.unwrap_or_default())
    }
}

fn note(frame: &Frame) -> Option<Note> {
    spool_wal::decode(&frame.note()?)
}

/// Whether `frame` was appended by [`Journal::commit_out_of_turn`].
pub fn is_out_of_turn(frame: &Frame) -> bool {
    let state = note(frame).and_then(|(_, state)| state);
    state.is_some_and(|state| state.position.holds_out_of_turn(frame.first()))
}

/// Visits every frame from the newest segment that still opens with the whole state.
fn replay(reader: &mut Reader, mut visit: impl FnMut(&Frame, Option<Note>)) -> Result<()> {
    for segment in reader.segments()?.to_vec().into_iter().rev() {
        reader.seek_segment(segment);
        let first = reader.next_frame()?;
        reader.seek_segment(segment);
        if first
            .as_ref()
            .and_then(note)
            .is_some_and(|(_, state)| state.is_some())
        {
            break;
        }
    }
    while let Some(frame) = reader.next_frame()? {
        visit(&frame, note(&frame));
    }
    Ok(())
}

impl Journal {
    pub fn open(log: &Arc<Log>, named: &Tail, capacity: usize) -> Result<Self> {
        let writer = Writer::open(log.clone(), named)?;
        let tail = writer.tail().clone();
        let mut is_torn = writer.cut_tail();
        let (state, missed) = Default::default();
        let Provenance {
            turn,
            unseen_until,
            may_repeat,
            ..
        } = Provenance::decode(&tail.source);
        let (unsaved, end) = (Unsaved::Nothing, LogEnd::Whole);
        let mut journal = Self {
            writer,
            state,
            missed,
            capacity,
            unsaved,
            turn,
            unseen_until,
            may_repeat,
            end,
        };
        let mut end = Offset(0);
        let mut reader = log.reader();
        replay(&mut reader, |frame, note| {
            let (missed, state) = note.unzip();
            match state.flatten() {
                Some(state) => journal.state = state,
                None => {
                    let start = frame.offsets().start;
                    journal.follow(
                        frame.source(),
                        (start > end).then(|| (start, frame.first())),
                    );
                }
            }
            if let Some(missed) = missed {
                journal.missed = missed;
            }
            for record in frame
                .unpack_envelopes()
                .iter()
                .flat_map(|unpacked| unpacked.records())
            {
                journal.remember(record.identity);
            }
            end = frame.offsets().end;
        })?;
        if tail.end > end {
            journal.follow(&tail.source, Some((tail.end, tail.last)));
            journal.remember(tail.last);
            // What followed the checkpoint's tail has gone with it.
            (journal.unsaved, is_torn) = (Unsaved::State, true);
        }
        if reader.ends_in_cut() {
            // The next commit begins a segment, which is what shows that the stream has been asked.
            (journal.unsaved, journal.end) = (Unsaved::State, LogEnd::Unread);
        } else if is_torn {
            journal.end = LogEnd::Torn;
        }
        Ok(journal)
    }

    /// Makes up for notes and records that damage has taken.
    fn follow(&mut self, source: &[u8], after_gap: Option<(Offset, Identity)>) {
        let source = Source::decode(source);
        if source.stream != self.state.source.stream {
            let before = Identity {
                sequence: Sequence(source.start - Sequence(1)),
                timestamp_ns: 0,
            };
            self.state.position = Position::after(before, before);
        }
        self.state.source = source;
        if let Some((gap_end, next)) = after_gap {
            self.state.position.bridge(next);
            self.unseen_until = self.unseen_until.max(gap_end);
        }
    }

    fn remember(&mut self, message: Identity) {
        // It was taken back, out of its turn, and says nothing of where in the stream we are.
        if self.state.position.holds_out_of_turn(message) {
            return;
        }
        let went_back = message.sequence <= self.state.position.newest().sequence;
        let accounted = &mut self.missed.accounted;
        *accounted = if went_back {
            message.sequence
        } else {
            message.sequence.max(*accounted)
        };
        self.state.position.push(message, self.capacity);
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn missed(&self) -> &Missed {
        &self.missed
    }

    pub fn next_offset(&self) -> Offset {
        self.writer.tail().end
    }

    /// Whether the position remembers, one by one, every message that was appended from `offset`
    /// on.
    pub fn remembers_all_since(&self, offset: Offset) -> bool {
        self.unseen_until <= offset && self.next_offset() - offset < self.capacity as u64
    }

    /// Where this spool began to read `stream`, if the log has lost every frame and the checkpoint
    /// still knows.
    pub fn lost_start(&self, stream: &str) -> Option<Sequence> {
        let named = Source::decode(&self.writer.tail().source);
        (self.state.source.stream.is_empty() && named.stream == stream).then_some(named.start)
    }

    /// Where the log last went back in the stream.
    pub fn turn(&self) -> Turn {
        self.turn
    }

    /// Whether the log has gone back in the stream at or after `offset`. The position then forgets
    /// sooner.
    pub fn has_turned_since(&self, offset: Offset) -> bool {
        self.turn.offset >= offset.max(Offset(1))
    }

    /// The change is saved with the next commit.
    pub fn state_mut(&mut self) -> &mut State {
        self.unsaved = Unsaved::State;
        &mut self.state
    }

    /// The change is saved with the next commit.
    pub fn missed_mut(&mut self) -> &mut Missed {
        self.unsaved = self.unsaved.max(Unsaved::Missed);
        &mut self.missed
    }

    /// Commits `group` with the count that holds after it: both or neither. Unless it `is_news`,
    /// the count is worth no bytes, and a restart finds it from the records.
    pub fn commit_counted(
        &mut self,
        group: &Group,
        missed: &Missed,
        is_news: bool,
    ) -> Result<Synced> {
        let before = (
            std::mem::replace(&mut self.missed, missed.clone()),
            self.unsaved,
        );
        if is_news {
            self.missed_mut();
        }
        let synced = self.commit(group);
        match synced {
            Ok(_) => self.missed.accounted = missed.accounted,
            Err(_) => (self.missed, self.unsaved) = before,
        }
        synced
    }

    /// Commits messages that are older than the newest, without going back to them.
    pub fn commit_out_of_turn(&mut self, group: &Group) -> Result<Synced> {
        let before = self.state.position.clone();
        let (messages, capacity) = (
            group.envelopes().map(|record| record.identity),
            self.capacity,
        );
        self.state_mut()
            .position
            .add_out_of_turn(messages, capacity);
        self.commit(group)
            .inspect_err(|_| self.state.position = before)
    }

    /// Makes `group` durable, with every change since the last commit.
    pub fn commit(&mut self, group: &Group) -> Result<Synced> {
        if group.is_empty() && self.unsaved == Unsaved::Nothing {
            return self.writer.synced();
        }
        // A stream can go back behind our start, and damaged first frames are named from there on.
        let first = group
            .envelopes()
            .next()
            .map(|record| record.identity.sequence);
        if let Some(first) = first.filter(|first| *first < self.state.source.start) {
            self.state_mut().source.start = first;
        }
        let note = |opens_segment| match if opens_segment {
            Unsaved::State
        } else {
            self.unsaved
        } {
            Unsaved::Nothing => Vec::new(),
            unsaved => spool_wal::encode(&(
                &self.missed,
                (unsaved == Unsaved::State).then_some(&self.state),
            )),
        };
        let turn = self.turn_for(group);
        let provenance = Provenance {
            source: self.state.source.clone(),
            turn,
            unseen_until: self.unseen_until,
            may_repeat: self.may_repeat,
        };
        let synced = self.writer.append(group, &provenance.encode(), note)?;
        (self.unsaved, self.turn) = (Unsaved::Nothing, turn);
        group
            .envelopes()
            .for_each(|record| self.remember(record.identity));
        Ok(synced)
    }

    /// The turn that holds for `group`: a new one, unless it follows the log's last record in the
    /// stream.
    fn turn_for(&self, group: &Group) -> Turn {
        let tail = self.writer.tail();
        let Some(first) = group.envelopes().next().map(|record| record.identity) else {
            return self.turn;
        };
        let position = &self.state.position;
        let is_next = tail.last.sequence < first.sequence
            && !position.holds_out_of_turn(first)
            && tail.last == position.newest();
        if is_next || tail.end == Offset(0) {
            return self.turn;
        }
        let highest = self.turn.highest.max(tail.last.sequence);
        Turn {
            offset: tail.end,
            first,
            highest,
            previous: self.turn.offset,
        }
    }
}
