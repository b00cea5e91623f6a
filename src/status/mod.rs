//! What operators see.

mod board;
mod logging;
mod terminal;

pub use board::{Board, Monitor};
pub use logging::init_logging;
pub use terminal::{ignore_closed_pipe, print, print_json, printable, printable_json};
