//! How large a batch the link and the server will take.

use std::time::Duration;

use crate::config::CatchUp;

/// A thin link gets this through in about two seconds.
const FIRST_BYTES: u64 = 64 << 10;
const LEAST_BYTES: u64 = 4 << 10;
/// Batches grow while they take less than this, so that a cut costs little.
const AIM: Duration = Duration::from_secs(2);
/// So many good batches after a refusal, a size that was refused is tried again.
const FORGET_CEILING_AFTER: u32 = 1000;

#[derive(Debug, Clone, Copy)]
pub struct Limit {
    pub rows: u64,
    /// Compressed.
    pub bytes: u64,
}

pub struct Pace {
    most: Limit,
    /// Live rows wait for the batch before them, so batches also shrink to stay near [`AIM`].
    is_live_first: bool,
    bytes: u64,
    /// Below a batch that was refused for its size, and the good batches since.
    ceiling: Option<(Limit, u32)>,
}

impl Pace {
    pub fn new(most: Limit, catch_up: CatchUp) -> Self {
        Self {
            most,
            is_live_first: catch_up == CatchUp::LiveFirst,
            bytes: FIRST_BYTES.min(most.bytes),
            ceiling: None,
        }
    }

    pub fn limit(&self) -> Limit {
        let ceiling = self.ceiling.map_or(self.most, |(ceiling, _)| ceiling);
        Limit {
            rows: self.most.rows.min(ceiling.rows),
            bytes: self.bytes.min(ceiling.bytes),
        }
    }

    pub fn succeeded(&mut self, bytes: u64, took: Duration) {
        let growth = (AIM.as_secs_f64() / took.as_secs_f64().max(0.001)).min(32.0);
        let fitting = |bytes: u64| (bytes as f64 * growth) as u64;
        self.bytes = match self.is_live_first {
            // A server that is slow whatever the size must not bring batches down to nothing.
            true if growth < 0.8 => {
                fitting(bytes.min(self.bytes)).max(self.bytes.min(FIRST_BYTES / 2))
            }
            true => self.bytes.max(fitting(bytes.min(self.bytes))),
            false => self.bytes.max(fitting(bytes)),
        };
        self.bytes = self.bytes.min(self.most.bytes);
        self.ceiling = self
            .ceiling
            .map(|(ceiling, good)| (ceiling, good + 1))
            .filter(|(_, good)| *good < FORGET_CEILING_AFTER);
    }

    /// The link may come back thinner than it was.
    pub fn link_failed(&mut self) {
        if self.is_live_first {
            self.bytes = self.bytes.min(FIRST_BYTES);
        }
    }

    /// The upload was cut, stalled or ran out of memory.
    pub fn strained(&mut self, bytes: u64) {
        self.bytes = (self.bytes.min(bytes) / 2).max(LEAST_BYTES);
    }

    /// Whether a batch of this size would be made smaller today.
    pub fn would_shrink(&self, bytes: u64) -> bool {
        bytes > 2 * self.bytes
    }

    pub fn refused(&mut self, rows: u64, bytes: u64) {
        self.ceiling = Some((
            Limit {
                rows: (rows / 2).max(1),
                bytes: (bytes * 3 / 4).max(1),
            },
            0,
        ));
    }

    /// So many rows have filled a block.
    pub fn filled(&mut self, rows: u64) {
        let bytes = self
            .ceiling
            .map_or(self.most.bytes, |(ceiling, _)| ceiling.bytes);
        self.ceiling = Some((
            Limit {
                rows: (rows * 3 / 4).max(1),
                bytes,
            },
            0,
        ));
    }
}
