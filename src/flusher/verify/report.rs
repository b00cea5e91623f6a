//! What a verification found.

use serde::Serialize;
use spool_wal::{Offset, Sequence};

use super::{Entry, Tables};
use crate::flusher::ledger::{Book, Ledger};
use crate::flusher::map::Run;
use crate::flusher::request::{Request, Verified};
use crate::flusher::stretch::Stretch;

/// Beyond this the last range grows, and then also covers rows that are fine.
const MAX_RANGES: usize = 100;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// In the table at least once.
    pub stored_rows: u64,
    pub missing_rows: u64,
    /// The copies beyond the first.
    pub duplicate_rows: u64,
    pub unchecked_rows: u64,
    /// Dead letters, discarded ones included.
    pub dead_rows: u64,
    pub filtered_rows: u64,
    pub past_ttl_rows: u64,
    /// Not yet delivered.
    pub waiting_rows: u64,
    pub missing: Vec<Span>,
    pub duplicates: Vec<Span>,
    pub unchecked: Vec<Unchecked>,
    pub notes: Vec<String>,
    /// No unchecked row lies at or beyond this.
    #[serde(skip)]
    pub(super) unchecked_end: Offset,
}

/// So many rows between two sequences, inclusive.
#[derive(Debug, Serialize)]
pub struct Span {
    pub stream: String,
    pub first_sequence: Sequence,
    pub last_sequence: Sequence,
    pub rows: u64,
    #[serde(skip)]
    last_key: u64,
}

#[derive(Debug, Serialize)]
pub struct Unchecked {
    pub rows: u64,
    pub reason: String,
}

impl Report {
    /// What this report of `ledger` clears of its unconfirmed and its possibly doubled rows, if
    /// anything. An operator who `accepts` it clears them all.
    pub fn confirmation(&self, ledger: &Ledger, tables: &Tables, accepts: bool) -> Option<Request> {
        // A row in the table says nothing of its views' targets.
        let is_conclusive = !tables.feeds_views();
        let is_found = |(book, run, _): &(Book, &Run, _)| {
            let start = if *book == Book::Log {
                run.keys.start
            } else {
                first_offset_among(ledger, run.stretch.as_ref())
            };
            let are_all_found = self.missing_rows == 0 && self.unchecked_end <= Offset(start);
            accepts || (is_conclusive && are_all_found)
        };
        let runs = Vec::from_iter(
            ledger
                .unconfirmed()
                .filter(is_found)
                .map(|(book, run, _)| (book, run.keys.clone())),
        );
        let totals = &ledger.totals;
        let cleared_doubles = match is_conclusive {
            _ if accepts => totals.possibly_doubled_rows,
            true => totals
                .possibly_doubled_rows
                .saturating_sub(self.duplicate_rows + self.unchecked_rows),
            false => 0,
        };
        let home = tables.first().1.statement.home.clone();
        let seen_in = tables
            .server_run
            .clone()
            .filter(|_| !accepts)
            .map(|run| (home, run));
        (!runs.is_empty() || cleared_doubles > totals.cleared_doubles).then_some(Request::Verified(
            Verified {
                runs,
                seen_in,
                cleared_doubles,
            },
        ))
    }

    /// An entry with no copies is missing.
    pub(super) fn count(&mut self, stream: &str, entry: &Entry) {
        let Some(extra) = entry.copies.checked_sub(1).map(u64::from) else {
            self.missing_rows += 1;
            return name(&mut self.missing, stream, entry, 1);
        };
        self.stored_rows += 1;
        if extra > 0 {
            self.duplicate_rows += extra;
            name(&mut self.duplicates, stream, entry, extra);
        }
    }

    pub(super) fn leave_unchecked(&mut self, rows: u64, end: Offset, reason: &str) {
        if rows == 0 {
            return;
        }
        self.unchecked_rows += rows;
        self.unchecked_end = self.unchecked_end.max(end);
        match self
            .unchecked
            .iter_mut()
            .find(|known| known.reason == reason)
        {
            Some(known) => known.rows += rows,
            None => self.unchecked.push(Unchecked {
                rows,
                reason: reason.to_owned(),
            }),
        }
    }

    /// Rows from the stream are walked last, though they are the oldest.
    pub(super) fn sort(&mut self) {
        for spans in [&mut self.missing, &mut self.duplicates] {
            spans.sort_by(|a, b| (&a.stream, a.first_sequence).cmp(&(&b.stream, b.first_sequence)));
            spans.dedup_by(|next, span| {
                let continues =
                    span.stream == next.stream && span.last_sequence + 1 == next.first_sequence;
                if continues {
                    (span.last_sequence, span.rows) = (next.last_sequence, span.rows + next.rows);
                }
                continues
            });
        }
    }
}

fn name(spans: &mut Vec<Span>, stream: &str, &Entry { key, sequence, .. }: &Entry, rows: u64) {
    let is_full = spans.len() >= MAX_RANGES;
    let takes = |last: &&mut Span| {
        last.stream == stream
            && (is_full
                || (key.checked_sub(1) == Some(last.last_key) && last.last_sequence < sequence))
    };
    match spans.last_mut().filter(takes) {
        Some(last) => {
            last.first_sequence = last.first_sequence.min(sequence);
            last.last_sequence = last.last_sequence.max(sequence);
            (last.rows, last.last_key) = (last.rows + rows, key);
        }
        None => spans.push(Span {
            stream: stream.to_owned(),
            first_sequence: sequence,
            last_sequence: sequence,
            rows,
            last_key: key,
        }),
    }
}

/// Where the first delivered rows lie that may have any sequence of `stretch`.
fn first_offset_among(ledger: &Ledger, stretch: Option<&Stretch>) -> u64 {
    let Some(lowest) = stretch.map(|stretch| stretch.sequences().start) else {
        return 0;
    };
    let may_have = |run: &&Run| {
        run.stretch
            .as_ref()
            .is_none_or(|near| lowest < near.sequences().end)
    };
    ledger
        .map(Book::Log)
        .runs()
        .iter()
        .find(may_have)
        .map_or(0, |run| run.keys.start)
}
