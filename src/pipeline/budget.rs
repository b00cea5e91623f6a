//! How disk and memory are divided, so that no pipeline can take another's.

use spool_wal::{Checkpoint, Limits};

use crate::config::{self, Config};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

#[derive(Debug, Clone, Copy)]
pub struct Budget {
    pub log: Limits,
    pub dead: Limits,
    /// Uncompressed.
    pub group_bytes: usize,
    /// Compressed.
    pub batch_bytes: u64,
    pub remembered_messages: usize,
}

/// The history's part of `spool.max_size`, to which each pipeline gives in proportion.
pub fn history_bytes(config: &Config) -> u64 {
    (total_bytes(config) / 32).clamp(512 * KIB, 16 * MIB)
}

fn total_bytes(config: &Config) -> u64 {
    config
        .pipelines
        .iter()
        .map(|pipeline| pipeline.share_bytes)
        .sum()
}

impl Budget {
    /// This budget with the room on disk that `new` has. `None` if its segments are too large for
    /// that.
    pub fn resized(self, new: Self) -> Option<Self> {
        let resized = |old: Limits, new: Limits| {
            (old.segment_bytes <= 3 * new.segment_bytes).then_some(Limits {
                max_bytes: new.max_bytes,
                ..old
            })
        };
        Some(Self {
            log: resized(self.log, new.log)?,
            dead: resized(self.dead, new.dead)?,
            ..self
        })
    }

    pub fn of(config: &Config, pipeline: &config::Pipeline) -> Self {
        let share = pipeline.share_bytes;
        let history = u128::from(history_bytes(config)) * u128::from(share)
            / u128::from(total_bytes(config).max(1));
        let evidence_bytes = (share / 128).min(8 * MIB);
        let dead_bytes = (share / 8).min(64 * MIB);
        // Directories, the lock and requests.
        let small_files = 64 * KIB + share / 4096;
        let others =
            history as u64 + 2 * Checkpoint::BYTES + 2 * evidence_bytes + dead_bytes + small_files;
        let log_bytes = share.saturating_sub(others);

        let in_pages = |bytes: u64| bytes / (4 * KIB) * (4 * KIB);
        let segment_bytes = in_pages((log_bytes / 12).clamp(64 * KIB, 8 * MIB));
        let pipelines = config.pipelines.len().max(1) as u64;
        Self {
            log: Limits {
                max_bytes: log_bytes,
                segment_bytes,
                evidence_bytes,
            },
            dead: Limits {
                max_bytes: dead_bytes,
                segment_bytes: in_pages((dead_bytes / 8).min(MIB)),
                evidence_bytes,
            },
            group_bytes: (2 * MIB / pipelines).max(64 * KIB).min(segment_bytes / 2) as usize,
            batch_bytes: (6 * MIB / pipelines).max(128 * KIB),
            // Each segment opens with a copy of them, at a few bytes each.
            remembered_messages: (segment_bytes / 32)
                .min(128 * KIB / pipelines)
                .clamp(8192, 32768) as usize,
        }
    }
}
