//! Dead letters by cause, without the values that the causes quote, which are parts of payloads.

use std::path::Path;
use std::sync::Arc;

use spool_wal::{FileSystem, Offset};

use super::model::DeadCause;
use crate::flusher::Snapshot;

/// So that a look costs the same however many there are.
const NEWEST_LETTERS: u64 = 2_000;

pub fn dead_causes(pipeline_dir: &Path) -> Vec<DeadCause> {
    let Ok(files) = Snapshot::read(Arc::new(FileSystem), pipeline_dir) else {
        return Vec::new();
    };
    let all_rows = files.ledger.dead_rows();
    let newest = Offset(
        files
            .ledger
            .letters_tail
            .end
            .0
            .saturating_sub(NEWEST_LETTERS),
    );
    let causes = files.dead_causes(newest).into_iter().flatten();
    let mut causes: Vec<_> = causes
        .map(|cause| DeadCause {
            cause: cause.cause,
            rows: cause.rows,
        })
        .collect();
    let rows = all_rows.saturating_sub(causes.iter().map(|cause| cause.rows).sum());
    if rows > 0 {
        causes.push(DeadCause {
            cause: "older ones, which `spool dead list` reads too".into(),
            rows,
        });
    }
    causes
}
