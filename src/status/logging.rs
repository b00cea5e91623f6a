//! The log on standard error: one line an event, as text or as JSON.

use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use super::terminal::{printable, printable_json};

const QUEUED_LINES: usize = 256;
const LAST_LINES_WITHIN: Duration = Duration::from_millis(300);

/// Dropping it waits a moment for the last lines.
pub struct Logging {
    queue: SyncSender<Option<String>>,
    written: Receiver<()>,
}

impl Drop for Logging {
    fn drop(&mut self) {
        let _ = self.queue.try_send(None);
        let _ = self.written.recv_timeout(LAST_LINES_WITHIN);
    }
}

/// A thread of its own does the writing, since a log that is closed or full must not stop the data.
pub fn init_logging(json: bool, level: Level) -> io::Result<Logging> {
    let ((queue, lines), (done, written)) = (mpsc::sync_channel(QUEUED_LINES), mpsc::channel());
    std::thread::Builder::new()
        .name("log".into())
        .spawn(move || {
            while let Ok(Some(line)) = lines.recv() {
                let _ = io::stderr().write_all(String::as_bytes(&line));
            }
            drop(done);
        })?;

    // Only our own crates are heard: what a dependency has to say reaches us as an error.
    let ours = Targets::new()
        .with_target(env!("CARGO_CRATE_NAME"), level)
        .with_target("spool", level);
    let registry = tracing_subscriber::registry().with(ours);
    let stderr = Stderr {
        json,
        queue: queue.clone(),
    };
    let lines = tracing_subscriber::fmt::layer()
        .with_target(false)
        .with_writer(move || stderr.clone());
    // It fails only if there is a logger already.
    let _ = match json {
        true => registry
            .with(lines.json().flatten_event(true).with_span_list(false))
            .try_init(),
        false => registry.with(lines).try_init(),
    };
    Ok(Logging { queue, written })
}

/// Is given one whole event a write.
#[derive(Clone)]
struct Stderr {
    json: bool,
    queue: SyncSender<Option<String>>,
}

impl Write for Stderr {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(event);
        let text = text.trim_end_matches('\n');
        let line = if self.json {
            printable_json(text).into_owned()
        } else {
            printable(text)
        };
        let _ = self.queue.try_send(Some(line + "\n"));
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
