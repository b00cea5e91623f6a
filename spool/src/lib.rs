//! The log.

mod record;

pub use record::{Identity, Offset, Record, Sequence};
