//! The ClickHouse wire.
//!
//! The flusher sees only [`Server`]. [`Client`] implements it: `http` moves the bytes, `settings` pins what
//! a user's profile could otherwise bend, `gateway` makes sure that those settings arrive, and `answer` says
//! what a reply means. `describe`, `look`, `replica` and `dry_run` are the questions that we ask beside the
//! INSERT itself.

mod answer;
pub mod block;
mod client;
mod describe;
mod dry_run;
mod gateway;
mod http;
mod key;
mod look;
pub mod mapping;
mod plain;
mod replica;
mod server;
mod settings;
pub mod sql;
mod tally;
#[cfg(test)]
mod tests;
mod throttle;
mod values;

pub use block::{Block, BlockBuilder};
pub use client::Client;
pub use key::Key;
pub use mapping::Input;
pub use server::*;
pub use tally::Tally;
pub use values::Encoder;
