//! The ClickHouse wire.

pub mod block;
pub mod mapping;
mod server;
pub mod sql;
mod values;

pub use block::{Block, BlockBuilder};
pub use mapping::Input;
pub use server::*;
