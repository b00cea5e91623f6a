//! The log as intake sees it: records, and notes that say where in the stream we are.
//!
//! Each segment opens with a whole copy of that state. So it outlives every deletion, and a start
//! reads only the newest segment.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use spool_wal::{Frame, Group, Log, Reader, Result, Sequence, Synced, Tail, Writer};

use super::position::Position;
use crate::event::{Loss, LossCause};
use crate::source::Source;

/// What the stream removed before we could take it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Missed {
    pub expired_rows: u64,
    pub possibly_expired_rows: u64,
    pub losses: Vec<Loss>,
    /// Every message up to here has been taken, counted, or seen not to be ours.
    pub accounted: Sequence,
}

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
    /// Recovery cut something off, and no connection has yet asked whether the stream still has it.
    pub has_cut_tail: bool,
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
        replay(reader, |_, note| missed = note.map_or_else(|| std::mem::take(&mut missed), |note| note.0))?;
        Ok(missed)
    }

    fn add(&mut self, loss: Loss) {
        match loss.cause {
            LossCause::Expired => self.expired_rows += loss.rows,
            _ => self.possibly_expired_rows += loss.rows,
        }
        self.accounted = self.accounted.max(loss.last.sequence);
        loss.add_to(&mut self.losses);
    }
}

impl State {
    /// As it was last written whole. The position may have moved on since.
    pub fn read(reader: &mut Reader) -> Result<Self> {
        let mut last = None;
        replay(reader, |_, note| last = note.and_then(|(_, state)| state).or(last.take()))?;
        Ok(last.unwrap_or_default())
    }
}

fn note(frame: &Frame) -> Option<Note> {
    spool_wal::decode(&frame.note()?)
}

/// Visits every frame from the newest segment that still opens with the whole state.
fn replay(reader: &mut Reader, mut visit: impl FnMut(&Frame, Option<Note>)) -> Result<()> {
    for segment in reader.segments()?.to_vec().into_iter().rev() {
        reader.seek_segment(segment);
        let first = reader.next_frame()?;
        reader.seek_segment(segment);
        if first.as_ref().and_then(note).is_some_and(|(_, state)| state.is_some()) {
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
        let (tail, has_cut_tail) = (writer.tail().clone(), writer.cut_tail());
        let (state, missed) = Default::default();
        let mut journal = Self { writer, state, missed, capacity, unsaved: Unsaved::Nothing, has_cut_tail };
        let mut end = spool_wal::Offset(0);
        replay(&mut log.reader(), |frame, note| {
            let (missed, state) = note.unzip();
            match state.flatten() {
                Some(state) => journal.state = state,
                None => journal.follow(frame.source(), (frame.offsets().start > end).then(|| frame.first())),
            }
            if let Some(missed) = missed {
                journal.missed = missed;
            }
            for record in frame.unpack_envelopes().iter().flat_map(|unpacked| unpacked.records()) {
                journal.remember(record.identity);
            }
            end = frame.offsets().end;
        })?;
        if tail.end > end {
            journal.follow(&tail.source, Some(tail.last));
            journal.remember(tail.last);
            // What followed the checkpoint's tail has gone with it.
            (journal.unsaved, journal.has_cut_tail) = (Unsaved::State, true);
        }
        Ok(journal)
    }

    /// Makes up for notes and records that damage has taken.
    fn follow(&mut self, source: &[u8], after_gap: Option<spool_wal::Identity>) {
        let source = Source::decode(source);
        if source.stream != self.state.source.stream {
            let before =
                spool_wal::Identity { sequence: Sequence(source.start - Sequence(1)), timestamp_ns: 0 };
            self.state.position = Position::after(before, before);
        }
        self.state.source = source;
        if let Some(next) = after_gap {
            self.state.position.bridge(next);
        }
    }

    fn remember(&mut self, message: spool_wal::Identity) {
        let went_back = message.sequence <= self.state.position.newest().sequence;
        let accounted = &mut self.missed.accounted;
        *accounted = if went_back { message.sequence } else { message.sequence.max(*accounted) };
        self.state.position.push(message, self.capacity);
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn missed(&self) -> &Missed {
        &self.missed
    }

    pub fn end(&self) -> spool_wal::Offset {
        self.writer.tail().end
    }

    /// The change is saved with the next commit.
    pub fn state_mut(&mut self) -> &mut State {
        self.unsaved = Unsaved::State;
        &mut self.state
    }

    /// The loss is saved with the next commit.
    pub fn miss(&mut self, loss: Loss) {
        self.missed.add(loss);
        self.unsaved = self.unsaved.max(Unsaved::Missed);
    }

    /// Worth no write of its own: it only tightens an upper bound.
    pub fn set_accounted(&mut self, sequence: Sequence) {
        self.missed.accounted = sequence;
    }

    /// Makes `group` durable, with every change since the last commit.
    pub fn commit(&mut self, group: &Group) -> Result<Synced> {
        if group.is_empty() && self.unsaved == Unsaved::Nothing {
            return self.writer.synced();
        }
        let note = |opens_segment| match if opens_segment { Unsaved::State } else { self.unsaved } {
            Unsaved::Nothing => Vec::new(),
            unsaved => spool_wal::encode(&(&self.missed, (unsaved == Unsaved::State).then_some(&self.state))),
        };
        let synced = self.writer.append(group, &spool_wal::encode(&self.state.source), note)?;
        self.unsaved = Unsaved::Nothing;
        group.envelopes().for_each(|record| self.remember(record.identity));
        Ok(synced)
    }
}
