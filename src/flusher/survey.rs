//! A walk over delivered rows, from the log where it still has them and else from the stream.

use std::collections::VecDeque;
use std::ops::Range;

use spool_wal::{Identity, Offset};

use super::Trouble;
use super::batch::Batch;
use super::fetch::{Edge, locate};
use super::ledger::{Ledger, Mark, Sent, Stretch};
use super::load::{Limit, Loader};
use super::plan::{Extent, Origin, Rules};

#[derive(Default)]
pub struct Survey {
    legs: VecDeque<Leg>,
    /// They are waiting, not delivered.
    holes: Vec<Range<Offset>>,
    /// Rows that neither the log nor the stream has any more: where they lay, and how many they are.
    pub unreachable: Vec<(Range<Offset>, u64)>,
}

struct Leg {
    /// What is left to walk.
    extent: Extent,
    sent: Sent,
    bounds: Bounds,
}

enum Bounds {
    /// `after` is the last record passed.
    Log {
        stretch: Stretch,
        after: Option<Identity>,
    },
    Stream {
        offsets: Range<Offset>,
        rows_left: u64,
    },
    None,
}

/// The next rows of a survey.
pub struct Chunk {
    pub extent: Extent,
    pub sent: Sent,
    pub batch: Batch,
}

impl Survey {
    /// Walks the rows from `from` to the delivered mark, as far as `includes` wants their stretch.
    pub fn new(ledger: &Ledger, from: Mark, includes: impl Fn(&Stretch) -> bool) -> Self {
        let stretches = ledger
            .trail
            .iter()
            .filter(|stretch| stretch.offsets.end > from.offset && stretch.sent != Sent::Never);
        let legs = stretches.filter(|stretch| includes(stretch)).map(|stretch| {
            let keys = stretch.offsets.start.max(from.offset).0..stretch.offsets.end.0;
            Leg {
                extent: Extent { origin: Origin::Log, keys, rules: stretch.rules.clone() },
                sent: stretch.sent,
                bounds: Bounds::Log {
                    stretch: stretch.clone(),
                    after: (from.offset > stretch.offsets.start).then_some(from.after),
                },
            }
        });
        Self {
            legs: legs.collect(),
            holes: ledger.holes.iter().map(|hole| hole.offsets.clone()).collect(),
            unreachable: Vec::new(),
        }
    }

    /// Also walks dead letters that were sent again.
    pub fn add_retried(&mut self, offsets: Range<Offset>) {
        let extent = Extent {
            origin: Origin::DeadLetters,
            keys: offsets.start.0..offsets.end.0,
            rules: Rules::default(),
        };
        self.add(extent, Sent::WithIdentity);
    }

    /// Also walks what a log has of `extent`.
    pub fn add(&mut self, extent: Extent, sent: Sent) {
        self.legs.extend((!extent.keys.is_empty()).then_some(Leg { extent, sent, bounds: Bounds::None }));
    }

    pub fn is_done(&self) -> bool {
        self.legs.is_empty()
    }

    /// Whether the next rows can only come from the stream. Those are left for last.
    pub fn needs_stream(&self) -> bool {
        matches!(self.legs.front(), Some(Leg { bounds: Bounds::Stream { .. }, .. }))
    }

    /// Gives up on the next rows from the stream.
    pub fn skip_stream(&mut self) {
        if let Some(Leg { bounds: Bounds::Stream { offsets, rows_left }, .. }) = self.legs.pop_front() {
            self.unreachable.extend((rows_left > 0).then_some((offsets, rows_left)));
        }
    }

    /// Loads the next rows, which may be none. They come again until they are passed to [`Survey::advance`].
    pub fn load(&mut self, loader: &mut Loader, limit: Limit) -> Result<Option<Chunk>, Trouble> {
        let Some(leg) = self.legs.front() else { return Ok(None) };
        let batch = loader.load(&leg.extent, Some(limit))?;
        Ok(Some(Chunk {
            extent: Extent { keys: batch.range.clone(), ..leg.extent.clone() },
            sent: leg.sent,
            batch,
        }))
    }

    pub fn advance(&mut self, Chunk { batch, .. }: &Chunk) -> std::io::Result<()> {
        let Some(leg) = self.legs.front_mut() else { return Ok(()) };
        leg.extent.keys.start = batch.range.end;
        let mut detour = None;
        match &mut leg.bounds {
            Bounds::Log { stretch, after } => {
                if let Some(gap) = batch.gaps.first() {
                    let side = |identity, is_inside| Edge { identity, source: &stretch.source, is_inside };
                    let left = after.map_or(side(stretch.first, true), |after| side(after, false));
                    let next = gap.next.as_ref().filter(|_| gap.keys.end < stretch.offsets.end.0);
                    let right = next.map_or(side(stretch.last, true), |(next, _)| side(*next, false));
                    let (origin, keys) = locate(&batch.range, Some(left), right);
                    let offsets = Offset(batch.range.start)..Offset(batch.range.end);
                    let is_waiting =
                        self.holes.iter().any(|hole| hole.start < offsets.end && offsets.start < hole.end);
                    let bounds =
                        Bounds::Stream { rows_left: offsets.end - offsets.start, offsets: offsets.clone() };
                    match is_waiting {
                        true => self.unreachable.push((offsets.clone(), offsets.end - offsets.start)),
                        false => {
                            detour = Some(Leg {
                                extent: Extent { origin, keys, ..leg.extent.clone() },
                                sent: leg.sent,
                                bounds,
                            })
                        }
                    }
                }
                if let Some(part) = batch.parts.last() {
                    *after = Some(part.ends(&batch.range)?.2);
                }
            }
            Bounds::Stream { .. } if batch.is_forked => {}
            Bounds::Stream { rows_left, .. } => *rows_left = rows_left.saturating_sub(batch.loaded.count()),
            Bounds::None => {}
        }
        if leg.extent.keys.is_empty() {
            self.skip_stream();
        }
        self.legs.extend(detour);
        Ok(())
    }
}
