//! What operators see. Nothing on the data path depends on it.
//!
//! A `Monitor` observes one pipeline's events, and a [`Board`] gathers the monitors into a
//! [`Status`]. `inspect`, `/status.json`, `/metrics`, `/readyz` and the page are all drawn from
//! that one model, so they cannot disagree.

mod board;
mod causes;
mod changes;
mod counters;
mod history;
pub mod http;
mod logging;
mod metrics;
mod model;
mod monitor;
mod report;
mod routes;
mod running_config;
mod service;
mod socket;
mod store;
mod subjects;
mod terminal;
mod trend;
mod untaken;
mod verdict;
mod words;

pub use board::Board;
pub use causes::dead_causes;
pub use changes::RateLimit;
pub use counters::Counters;
pub use logging::init_logging;
pub use metrics::Scrape;
pub use model::{
    DamagedBytes, DeepRead, Overall, PipelineStatus, Status, Tone, Verdict, free_bytes,
};
pub use report::report;
pub use running_config::RunningConfig;
pub use service::{start, stop};
pub use socket::{ask_daemon, daemon_process};
pub use store::{STORE_COMMAND, StoreArgs, read_history, run_store};
pub use terminal::{
    ignore_closed_pipe, paint, print, print_json, printable, printable_json, wants_colour,
};
pub use verdict::{add_verdicts, verdict};
pub use words::{count, duration, number, sentence, sequences, time, without_values};

/// Only ever shown: no decision rests on the wall clock.
fn now_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}
