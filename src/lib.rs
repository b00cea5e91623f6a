//! The `spool` daemon and its commands. This library exists for the binary: it is no interface.
//!
//! Imports point one way: `cli` → `daemon` → `fleet` → `pipeline` and `status` → `intake` and
//! `flusher` → the log (`spool_wal`) and the two wires (`jetstream`, `clickhouse`).

mod cli;
mod clickhouse;
mod clock;
mod config;
mod daemon;
mod event;
mod facts;
mod fleet;
mod flusher;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod handoff;
mod intake;
mod jetstream;
mod memory;
mod pipeline;
mod read_retry;
mod rows;
#[cfg(test)]
mod simulation;
mod source;
mod status;

// Left out, it spares the fuzzer's build most of the daemon.
#[cfg(not(fuzzing))]
#[doc(hidden)]
pub use cli::main;
