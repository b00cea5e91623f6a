//! What is measured. `course` holds the runs that `throughput`, `stress` and `soak` share.

pub mod append;
pub mod backlog;
pub mod cost;
mod course;
pub mod desk;
pub mod fleet;
pub mod latency;
pub mod live;
pub mod memory;
pub mod replay;
pub mod soak;
pub mod stress;
pub mod throughput;
pub mod trickle;
pub mod typed;
