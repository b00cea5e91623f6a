//! The log on standard error: one line an event, as text or as JSON.

use std::io::{self, Write};

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use super::terminal::{printable, printable_json};

/// Only our own crates are heard: what a dependency has to say reaches us as an error.
pub fn init_logging(json: bool, level: Level) {
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level).with_target("spool", level);
    let registry = tracing_subscriber::registry().with(ours);
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(move || Stderr { json });
    // It fails only if there is a logger already.
    let _ = match json {
        true => registry.with(lines.json().flatten_event(true).with_span_list(false)).try_init(),
        false => registry.with(lines).try_init(),
    };
}

/// Is given one whole event a write.
struct Stderr {
    json: bool,
}

impl Write for Stderr {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(event);
        let text = text.trim_end_matches('\n');
        let line = if self.json { printable_json(text).into_owned() } else { printable(text) };
        // A log that is closed or full must not stop the data.
        let _ = io::stderr().write_all((line + "\n").as_bytes());
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
