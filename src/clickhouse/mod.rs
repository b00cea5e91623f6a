//! The ClickHouse wire.
//!
//! The flusher sees only [`Server`], which [`Client`] implements. Beside the INSERT itself, its
//! queries are in `describe`, `look`, `replica` and `dry_run`. They all go through `connection`.
//! There, `settings` overrides what a user's profile could otherwise change, `gateway` makes sure
//! that those settings arrive, `http` moves the bytes, and `answer` says what a reply means.

mod answer;
pub mod block;
mod client;
mod connection;
mod ddl;
mod describe;
mod dry_run;
mod error;
mod gateway;
mod http;
mod key;
mod look;
pub mod mapping;

mod replica;
mod row;
mod server;
mod settings;
pub mod sql;
mod statement;
mod tally;
#[cfg(test)]
mod tests;
mod throttle;
mod values;

pub use block::{Block, BlockBuilder};
pub use client::Client;
pub use error::{Class, Error, Landed};
pub use key::Key;
pub use mapping::Input;
pub use row::{Row, Sought, Tiebreaker, payload_hash};
pub use server::*;
pub use statement::{Level, Statement};
pub use tally::Tally;
pub use values::Encoder;
