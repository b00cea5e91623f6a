//! A walk over rows that were sent, from a log where it still has them and else from the stream.

use std::collections::VecDeque;
use std::ops::Range;

use super::batch::Batch;
use super::extent::{Extent, Origin};
use super::stretch::{Edge, Stretch};

#[derive(Default)]
pub struct Survey {
    legs: VecDeque<Leg>,
    /// Rows that neither the log nor the stream has any more: where they lay, and how many they
    /// are.
    pub unreachable: Vec<(Range<u64>, u64)>,
}

struct Leg {
    /// What is left to walk.
    extent: Extent,
    by_identity: bool,
    fallback: Fallback,
}

enum Fallback {
    /// Gaps are fetched from the stream. The left edge follows the walk.
    Stream(Stretch),
    /// Gaps are unreachable.
    None,
    /// This is the stream. It stands in for these offsets, and has yet to give so many rows.
    IsStream { offsets: Range<u64>, rows_left: u64 },
}

impl Survey {
    /// Also walks `extent`, of which there are `rows`. With a stretch, the stream makes up for what
    /// the log lacks.
    pub fn add(&mut self, extent: Extent, rows: u64, by_identity: bool, stretch: Option<&Stretch>) {
        let fallback = match (&extent.origin, stretch) {
            (Origin::Stream { .. }, _) => Fallback::IsStream {
                offsets: Range::default(),
                rows_left: rows,
            },
            (Origin::Log, Some(stretch)) => Fallback::Stream(stretch.clone()),
            _ => Fallback::None,
        };
        self.legs.push_back(Leg {
            extent,
            by_identity,
            fallback,
        });
    }

    /// What is to be loaded next, and whether those rows were sent with their identity.
    pub fn next_extent(&self) -> Option<(&Extent, bool)> {
        self.legs.front().map(|leg| (&leg.extent, leg.by_identity))
    }

    /// Whether the next rows can only come from the stream. Those are left for last.
    pub fn needs_stream(&self) -> bool {
        matches!(
            self.legs.front(),
            Some(Leg {
                fallback: Fallback::IsStream { .. },
                ..
            })
        )
    }

    /// Gives up on the rest of the next extent.
    pub fn skip(&mut self) {
        let lacking = self.legs.pop_front().map(|leg| match leg.fallback {
            Fallback::IsStream { offsets, rows_left } => (offsets, rows_left),
            _ => (
                leg.extent.keys.clone(),
                leg.extent.keys.end.saturating_sub(leg.extent.keys.start),
            ),
        });
        self.unreachable
            .extend(lacking.filter(|(_, rows)| *rows > 0));
    }

    /// Moves on past `batch`, which was loaded from the beginning of the next extent.
    pub fn advance(&mut self, batch: &Batch) -> std::io::Result<()> {
        let Some(leg) = self.legs.front_mut() else {
            return Ok(());
        };
        leg.extent.keys.start = batch.range.end;
        let (offsets, gap) = (batch.range.clone(), batch.gaps.first());
        let rows = offsets.end.saturating_sub(offsets.start);
        let mut detour = None;
        match &mut leg.fallback {
            Fallback::Stream(stretch) => {
                if let Some(gap) = gap {
                    let next = gap
                        .next
                        .as_ref()
                        .filter(|_| gap.keys.end < leg.extent.keys.end);
                    let right = next.map_or(stretch.right, |next| next.edge);
                    let extent = Stretch {
                        right,
                        ..stretch.clone()
                    }
                    .in_stream();
                    let fallback = Fallback::IsStream {
                        offsets,
                        rows_left: rows,
                    };
                    detour = Some(Leg {
                        extent,
                        by_identity: leg.by_identity,
                        fallback,
                    });
                    stretch.left = right.flipped();
                }
                if let Some(part) = batch.parts.last() {
                    stretch.left = Edge::outside(part.ends(&batch.range)?.2);
                }
            }
            Fallback::None => self.unreachable.extend(gap.map(|_| (offsets, rows))),
            Fallback::IsStream { rows_left, .. } => {
                *rows_left = rows_left.saturating_sub(batch.loaded.count())
            }
        }
        if leg.extent.keys.is_empty() {
            self.skip();
        }
        self.legs.extend(detour);
        Ok(())
    }
}
