//! The ClickHouse wire.
//!
//! The flusher sees only [`Server`]. [`Client`] implements it: `link` moves the bytes, `settings` pins what
//! a user's profile could otherwise bend, and `answer` says what a reply means. `describe`, `look` and
//! `dry_run` are the three kinds of question that we ask beside the INSERT itself.

mod answer;
pub mod block;
mod client;
mod describe;
mod dry_run;
mod http;
mod look;
pub mod mapping;
mod server;
mod settings;
pub mod sql;
#[cfg(test)]
mod tests;
mod throttle;
mod values;

pub use block::{Block, BlockBuilder};
pub use client::Client;
pub use mapping::Input;
pub use server::*;
pub use values::Encoder;
