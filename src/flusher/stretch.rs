//! Which of a stream's messages some offsets held. That outlives their segments, so that the rows
//! can be fetched again, or named when they are lost.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use spool_wal::{Identity, Offset, Sequence};

use super::extent::{Extent, Origin, Rules};
use crate::event::{Loss, LossCause};
use crate::source::{Source, Turn};

/// Rows of one stream, in ascending sequence, that were all treated alike.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Stretch {
    pub source: Source,
    pub turn: Turn,
    pub left: Edge,
    pub right: Edge,
    pub rules: Rules,
    /// Whether they went into the table with their identity.
    pub by_identity: bool,
}

/// A message at one end of some rows. With a timestamp of 0, it is only a bound on their sequences.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Edge {
    pub identity: Identity,
    /// Whether it is one of those rows, and not their neighbour.
    pub is_inside: bool,
}

impl Edge {
    pub fn inside(identity: Identity) -> Self {
        Self {
            identity,
            is_inside: true,
        }
    }

    pub fn outside(identity: Identity) -> Self {
        Self {
            identity,
            is_inside: false,
        }
    }

    pub fn bound(sequence: Sequence) -> Self {
        Self::inside(Identity {
            sequence,
            timestamp_ns: 0,
        })
    }

    /// The same edge, as the neighbouring rows have it.
    pub fn flipped(self) -> Self {
        Self {
            is_inside: !self.is_inside,
            ..self
        }
    }

    /// As a left edge: the lowest sequence that it allows.
    fn start(self) -> Sequence {
        self.identity.sequence + u64::from(!self.is_inside)
    }

    /// As a right edge: the lowest sequence that it rules out.
    fn end(self) -> Sequence {
        self.identity.sequence + u64::from(self.is_inside)
    }
}

impl Stretch {
    pub fn sequences(&self) -> Range<Sequence> {
        self.left.start()..self.right.end()
    }

    /// Where the stream has its rows.
    pub fn in_stream(&self) -> Extent {
        let (source, left, right) = (self.source.clone(), self.left.identity, self.right.identity);
        let Range { start, end } = self.sequences();
        Extent {
            origin: Origin::Stream {
                source,
                left,
                right,
            },
            keys: start.0..end.0,
            rules: self.rules.clone(),
        }
    }

    pub fn is_continued_by(&self, next: &Self) -> bool {
        (&self.source, self.turn, &self.rules, self.by_identity)
            == (&next.source, next.turn, &next.rules, next.by_identity)
            && !self.sequences().is_empty()
            && self.right.end() <= next.left.start()
    }

    /// The loss of `rows` of its rows, which lie among `sequences`.
    pub fn loss(&self, cause: LossCause, rows: u64, sequences: Range<Sequence>) -> Loss {
        let mut loss = Loss {
            rows,
            ..Loss::of_sequences(cause, &self.source.stream, sequences)
        };
        for (end, edge) in [(&mut loss.first, self.left), (&mut loss.last, self.right)] {
            if end.sequence == edge.identity.sequence {
                *end = edge.identity;
            }
        }
        loss
    }
}

/// What is known of the first row after a gap in the log, or of the gap's own last row.
#[derive(Debug, Clone)]
pub struct Beyond {
    pub edge: Edge,
    pub source: Source,
    pub turn: Turn,
}

/// Offsets that the log lacks, and what they must have held.
pub struct Located {
    pub offsets: Range<u64>,
    /// Its sequences are those that can be fetched. They may be none.
    pub stretch: Stretch,
    /// No row lies outside these.
    pub sequences: Range<Sequence>,
}

/// Names the rows of `gap` by their neighbours, as far as the first turn in it.
pub fn locate(gap: Range<u64>, before: Option<&Stretch>, beyond: Beyond) -> Located {
    let Beyond {
        edge: right,
        source,
        turn,
    } = beyond;
    let is_same_stream = before.is_none_or(|before| before.source.stream == source.stream);
    let left = match before {
        Some(before) => Some(before.right.flipped()),
        None => (gap.start == 0).then_some(Edge::bound(source.start)),
    };
    if gap.start < turn.offset.0 {
        let source = before.map_or(source, |before| before.source.clone());
        return before_turn(
            gap,
            left,
            Stretch {
                source,
                turn,
                ..Stretch::default()
            },
            is_same_stream,
        );
    }
    let left = match left {
        _ if gap.start == turn.offset.0 && gap.start > 0 => Some(Edge::inside(turn.first)),
        _ if !is_same_stream => Some(Edge::bound(source.start)),
        left => left.filter(|left| left.start() < right.end()),
    };
    // With no left edge, as many sequences are fetched as there are rows, and a loss is named
    // widely.
    let counted_back = Edge::bound(Sequence(right.end() - Sequence(gap.end - gap.start)));
    let lowest = left.map_or(turn.first.sequence.max(Sequence(1)), Edge::start);
    let stretch = Stretch {
        source,
        turn,
        left: left.unwrap_or(counted_back),
        right,
        ..Stretch::default()
    };
    Located {
        offsets: gap,
        sequences: lowest.min(stretch.left.start())..right.end(),
        stretch,
    }
}

/// For the rows of `gap` that lie before `stretch.turn`.
fn before_turn(
    gap: Range<u64>,
    left: Option<Edge>,
    mut stretch: Stretch,
    is_same_stream: bool,
) -> Located {
    let (turn, start) = (stretch.turn, Offset(gap.start));
    let is_only_turn = turn.previous == Offset(0) || turn.previous < start;
    let left = left.filter(|_| is_only_turn);
    // Where the stream went back, it may still have what came before the place that it went back
    // to.
    let went_back = is_same_stream && turn.first.sequence <= turn.highest;
    if let Some(left) = left.filter(|_| went_back) {
        (stretch.left, stretch.right) = (left, Edge::outside(turn.first));
    }
    stretch.turn = Turn {
        offset: start,
        previous: start,
        highest: turn.highest,
        first: Identity::default(),
    };
    Located {
        offsets: gap.start..gap.end.min(turn.offset.0),
        sequences: left.map_or(Sequence(1), Edge::start)..turn.highest + 1,
        stretch,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(sequence: u64) -> Identity {
        Identity {
            sequence: Sequence(sequence),
            timestamp_ns: 1,
        }
    }

    /// For offsets 10 to 30, between messages 10 and `next`: the offsets, what is fetched and what
    /// is named.
    fn located(next: u64, turn: Turn) -> [Range<u64>; 3] {
        let before = Stretch {
            left: Edge::inside(at(1)),
            right: Edge::inside(at(10)),
            ..Stretch::default()
        };
        let beyond = Beyond {
            edge: Edge::outside(at(next)),
            source: Source::default(),
            turn,
        };
        let Located {
            offsets,
            stretch,
            sequences,
        } = locate(10..30, Some(&before), beyond);
        [
            offsets,
            stretch.in_stream().keys,
            sequences.start.0..sequences.end.0,
        ]
    }

    #[test]
    fn a_gap_lies_between_its_neighbours() {
        assert_eq!(located(41, Turn::default()), [10..30, 11..41, 11..41]);
    }

    #[test]
    fn rows_before_a_turn_are_named_up_to_the_highest_and_fetched_up_to_the_fork() {
        let turn = Turn {
            offset: Offset(25),
            first: at(14),
            highest: Sequence(25),
            previous: Offset(0),
        };
        assert_eq!(located(19, turn), [10..25, 11..14, 11..26]);
    }

    #[test]
    fn nothing_is_fetched_from_between_two_turns() {
        let turn = Turn {
            offset: Offset(25),
            first: at(14),
            highest: Sequence(25),
            previous: Offset(12),
        };
        let [offsets, fetched, named] = located(19, turn);
        assert_eq!((offsets, fetched.count(), named), (10..25, 0, 1..26));
    }
}
