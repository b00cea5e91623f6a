//! `spool dump`: waiting rows or dead letters as JSON Lines, one frame in memory at a time.

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::value::RawValue;
use spool_wal::{FileSystem, Offset, Reader, Record};

use super::range::RangeFlags;
use super::target::Target;
use super::{Outcome, say};
use crate::clickhouse::Encoder;
use crate::config::filter::subject_matches;
use crate::flusher::{Book, Snapshot};
use crate::source::Source;
use crate::status;

const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// The dead letters, in place of the waiting rows
    #[arg(long)]
    dead: bool,
    /// Also the delivered rows that the log still holds
    #[arg(long, conflicts_with = "dead")]
    all: bool,
    /// Go on printing rows as they arrive
    #[arg(short, long)]
    follow: bool,
    /// Only subjects that match, such as `plant.*.alarms` or `plant.>`
    #[arg(long, value_name = "PATTERN", value_parser = crate::config::parse_subject)]
    subject: Option<String>,
    #[command(flatten)]
    range: RangeFlags,
}

impl Args {
    fn selects(&self, record: &Record<'_>) -> bool {
        self.range.selection().contains(record.identity)
            && self
                .subject
                .as_ref()
                .is_none_or(|pattern| subject_matches(pattern, record.subject))
    }
}

#[derive(Serialize)]
struct Line<'a> {
    pipeline: &'a str,
    offset: Offset,
    stream: &'a str,
    subject: &'a str,
    sequence: u64,
    timestamp: String,
    /// As in the column `nats_headers`.
    headers: &'a RawValue,
    #[serde(skip_serializing_if = "Option::is_none")]
    payload: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    payload_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a str>,
}

/// One pipeline, and how far it has been printed.
struct Cursor<'a> {
    args: &'a Args,
    name: &'a str,
    dir: &'a Path,
    /// `None` before the first pass.
    next: Option<Offset>,
    unreadable_rows: u64,
    /// Near the end of the log, where the rows that they hold cannot be counted.
    has_skipped_pages: bool,
    evicted_rows: u64,
}

pub fn run(args: &Args) -> anyhow::Result<Outcome> {
    let folders = args.target.folders()?;
    let cursors = folders.pipelines.iter().map(|(name, dir)| Cursor {
        args,
        name,
        dir,
        next: None,
        unreadable_rows: 0,
        has_skipped_pages: false,
        evicted_rows: 0,
    });
    let mut cursors: Vec<_> = cursors.collect();
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    loop {
        let printed = cursors
            .iter_mut()
            .try_for_each(|cursor| cursor.print_new(&mut out));
        match printed
            .and_then(|()| Ok(out.flush()?))
            .map_err(anyhow::Error::downcast::<io::Error>)
        {
            Ok(()) if args.follow => std::thread::sleep(FOLLOW_INTERVAL),
            Ok(()) => break,
            Err(Ok(error)) => {
                return Ok(status::ignore_closed_pipe(Err(error)).map(|()| Outcome::Fine)?);
            }
            Err(Err(error)) => return Err(error),
        }
    }
    let damaged: Vec<_> = cursors
        .iter()
        .filter(|cursor| cursor.unreadable_rows > 0)
        .collect();
    for Cursor {
        name,
        unreadable_rows,
        ..
    } in &damaged
    {
        say(&format!(
            "{name}: left out {}. See `spool inspect --deep`.",
            status::count(*unreadable_rows, "damaged row")
        ));
    }
    let unread: Vec<_> = cursors
        .iter()
        .filter(|cursor| cursor.has_skipped_pages)
        .collect();
    for Cursor { name, .. } in &unread {
        say(&format!(
            "{name}: the disk cannot read a part of the newest segment, whose rows are left out."
        ));
    }
    let evicted: Vec<_> = cursors
        .iter()
        .filter(|cursor| cursor.evicted_rows > 0)
        .collect();
    for Cursor {
        name, evicted_rows, ..
    } in &evicted
    {
        let letters = status::count(*evicted_rows, "dead letter");
        say(&format!(
            "{name}: left out {letters} that only JetStream has. `spool dead retry` fetches them."
        ));
    }
    Ok(Outcome::wrong_if(
        !damaged.is_empty() || !unread.is_empty() || !evicted.is_empty(),
    ))
}

impl Cursor<'_> {
    fn print_new(&mut self, out: &mut impl Write) -> anyhow::Result<()> {
        let (snapshot, has_skipped) = Snapshot::salvage(Arc::new(FileSystem), self.dir)?;
        self.has_skipped_pages |= has_skipped;
        if self.args.dead {
            self.evicted_rows = snapshot.evicted_rows()?;
            let from = self
                .next
                .replace(snapshot.ledger.letters_tail.end)
                .unwrap_or_default();
            return snapshot.dead_letters(from, |letter| {
                self.print(
                    out,
                    letter.offset,
                    letter.source,
                    &letter.record,
                    Some(letter.cause),
                )
            });
        }
        // A follower prints each row that arrives, though the flusher may have been quicker.
        let takes_delivered = self.args.all || self.next.is_some();
        let mut end = self.next.unwrap_or(if self.args.all {
            Offset(0)
        } else {
            snapshot.ledger.first_open(Book::Log)
        });
        let (mut reader, mut gaps) = (
            Reader::new(Arc::new(FileSystem), self.dir).past_read_errors(),
            Vec::new(),
        );
        reader.seek(end)?;
        while end < snapshot.tail.end
            && let Some(frame) = reader.next_frame()?
        {
            let (source, Some(unpacked)) = (Source::decode(frame.source()), frame.unpack()) else {
                continue;
            };
            gaps.extend((end < frame.offsets().start).then(|| end..frame.offsets().start));
            for (offset, record) in (frame.offsets().start.0..)
                .map(Offset)
                .zip(unpacked.records())
            {
                if offset >= end && (takes_delivered || snapshot.ledger.is_waiting(offset)) {
                    self.print(out, offset, &source, &record, None)?;
                }
            }
            end = frame.offsets().end;
        }
        gaps.extend((end < snapshot.tail.end).then_some(end..snapshot.tail.end));
        let was_following = self.next.replace(end.max(snapshot.tail.end)).is_some();
        let missed_rows: u64 = gaps.iter().map(|gap| gap.end - gap.start).sum();
        if was_following && missed_rows > 0 {
            say(&format!(
                "{}: {} had left the log before being printed",
                self.name,
                status::count(missed_rows, "row")
            ));
        }

        // Read afresh: a daemon may have delivered and deleted segments meanwhile.
        let ledger = if gaps.is_empty() {
            snapshot.ledger
        } else {
            Snapshot::salvage(Arc::new(FileSystem), self.dir)?.0.ledger
        };
        self.unreadable_rows = ledger.damaged_rows()
            + gaps
                .into_iter()
                .map(|gap| ledger.logged_rows(gap))
                .sum::<u64>();
        Ok(())
    }

    fn print(
        &self,
        out: &mut impl Write,
        offset: Offset,
        source: &Source,
        record: &Record<'_>,
        error: Option<&str>,
    ) -> anyhow::Result<()> {
        if !self.args.selects(record) {
            return Ok(());
        }
        let (payload, mut encoder) = (str::from_utf8(record.payload).ok(), Encoder::default());
        let line = Line {
            pipeline: self.name,
            offset,
            stream: &source.stream,
            subject: &String::from_utf8_lossy(record.subject),
            sequence: record.identity.sequence.0,
            timestamp: format!(
                "{:.9}",
                Timestamp::from_nanosecond(record.identity.timestamp_ns.into())?
            ),
            headers: serde_json::from_slice(encoder.headers_as_json(record.headers))?,
            payload,
            payload_base64: payload
                .is_none()
                .then(|| base64::engine::general_purpose::STANDARD.encode(record.payload)),
            error,
        };
        Ok(writeln!(
            out,
            "{}",
            status::printable_json(&serde_json::to_string(&line)?)
        )?)
    }
}
