//! The flags that choose a range of the stream.

use anyhow::ensure;
use jiff::Timestamp;
use spool_wal::Sequence;

use super::Usage;
use crate::flusher::Selection;

#[derive(clap::Args)]
pub struct RangeFlags {
    /// Only this stream sequence and later ones
    #[arg(long, value_name = "SEQUENCE")]
    from_sequence: Option<u64>,
    /// Only this stream sequence and earlier ones
    #[arg(long, value_name = "SEQUENCE")]
    to_sequence: Option<u64>,
    /// Only messages from this time on: 2026-03-01T08:00:00Z, or 10m for ten minutes ago
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<i128>,
    /// Only messages before this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<i128>,
}

impl RangeFlags {
    pub fn selection(&self) -> Selection {
        let Selection { sequences, times } = Selection::ALL;
        let first = self.from_sequence.map_or(sequences.start, Sequence);
        let end = self
            .to_sequence
            .map_or(sequences.end, |last| Sequence(last.saturating_add(1)));
        Selection {
            sequences: first..end,
            times: self.since.unwrap_or(times.start)..self.until.unwrap_or(times.end),
        }
    }

    /// For a command whose "nothing is missing" would mislead if the flags were merely swapped.
    pub fn nonempty_selection(&self) -> anyhow::Result<Selection> {
        let selection = self.selection();
        ensure!(
            !selection.sequences.is_empty(),
            Usage("--from-sequence is above --to-sequence: swap them".into())
        );
        ensure!(
            !selection.times.is_empty(),
            Usage("--since is not before --until: swap them".into())
        );
        Ok(selection)
    }
}

/// In nanoseconds since 1970. A time without an offset is this box's local time.
fn parse_time(text: &str) -> Result<i128, String> {
    let local = || jiff::tz::TimeZone::system().to_timestamp(text.parse()?);
    let ago = || {
        Some(
            Timestamp::now().as_nanosecond()
                - crate::config::parse_duration(text, std::time::Duration::MAX)
                    .ok()?
                    .as_nanos() as i128,
        )
    };
    let time = text.parse::<Timestamp>().or_else(|_| local());
    time.ok()
        .map(Timestamp::as_nanosecond)
        .or_else(ago)
        .ok_or_else(|| "write a time such as 2026-03-01T08:00:00Z, or an age such as 10m".into())
}
