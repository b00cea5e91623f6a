//! How each archive came about, and what a later build owes for it.
//!
//! Unless a story says otherwise, row `n` has the offset `n` and the sequence `n + 1`, and a batch
//! has at most ten rows.

#![expect(
    clippy::single_range_in_vec_init,
    reason = "these are lists of ranges, and some have only one"
)]

mod batches;
mod damage;
mod dead_letters;
mod repairs;
mod stream;

use std::ops::Range;

use spool_rig::Daemon;

pub use batches::*;
pub use damage::*;
pub use dead_letters::*;
pub use repairs::*;
pub use stream::*;

use super::recorder::{Recorder, UNKNOWN_ERROR};
use super::tables::Table;

pub struct Story {
    /// The archive's name.
    pub name: &'static str,
    pub table: Table,
    /// The config that holds both while recording and afterwards.
    pub configure: fn(&mut Daemon),
    pub tell: fn(&mut Recorder),
    /// The rows that the table must hold once the backlog is delivered, with those that it had
    /// before.
    pub owed: &'static [Range<u64>],
    /// The rows that are then still dead letters.
    pub dead: &'static [Range<u64>],
}

pub const ALL: [&Story; 15] = [
    &MAPPED_IN_DOUBT,
    &PAUSED,
    &DROPPED,
    &OPEN_HOLES,
    &OPEN_HOLES_WITHOUT_IDENTITY,
    &RESTORE_IN_DOUBT,
    &LOST_CHECKPOINT,
    &RETRY_IN_DOUBT,
    &DISCARDED,
    &DEAD_LETTERS_FULL,
    &REPAIR_IN_DOUBT,
    &WAITING_REPAIR,
    &BLIND,
    &ROLLED_BACK,
    &EXPIRED,
];

fn usual_config(_: &mut Daemon) {}

/// The least room that a pipeline can have.
fn smallest_share(daemon: &mut Daemon) {
    daemon.set("pipelines.default.max_size", "4MiB");
}
