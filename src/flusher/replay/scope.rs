//! Which of the stream's messages are the daemon's, and which it has left out on purpose.
//!
//! One reading of its files decides. What was settled then, the daemon never sends again, so a message that
//! is ours at the start stays ours however long the replay takes.

use std::ops::Range;

use anyhow::{bail, ensure};
use spool_wal::{Offset, Reader, Sequence};

use super::Replay;
use crate::flusher::batch::Batch;
use crate::flusher::dead::{self, Gone, LeftOut};
use crate::flusher::extent::{Extent, Rules};
use crate::flusher::keys::Keys;
use crate::flusher::ledger::{BOOKS, Book};
use crate::flusher::load::Loader;
use crate::flusher::plan::Purpose;
use crate::flusher::snapshot::Snapshot;
use crate::source::Provenance;

const LET_IT_DRAIN: &str = "Let the daemon deliver its backlog, and run this again.";

/// How far intake has come.
#[derive(Debug, Clone, Copy)]
pub struct Reach {
    /// Where this spool began, or will. What lies before was another writer's.
    pub start: Sequence,
    /// It has yet to take what the stream has from here on.
    pub untaken: Sequence,
}

pub struct Scope<'a> {
    snapshot: &'a Snapshot,
    /// Every message from this sequence on is the daemon's.
    pub horizon: u64,
    /// Below it: sequences that the daemon has yet to send, or may be sending.
    pub owed: Keys,
    /// Sequences that it has sent, and would send again if it found them missing.
    pub unsettled: Keys,
    /// The rules that rows were sent under, as far as that is remembered.
    sent_under: Vec<(Range<u64>, Rules)>,
    gone: Gone,
}

impl<'a> Scope<'a> {
    pub fn new(replay: &'a Replay<'_>) -> anyhow::Result<Self> {
        let snapshot = &replay.snapshot;
        let ledger = &snapshot.ledger;
        let mut log = Reader::new(snapshot.disk.clone(), &snapshot.dir);
        log.segments()?;
        ensure!(
            !log.ends_in_cut(),
            "the end of the log cannot be read, so nothing tells what it holds. Start the daemon."
        );

        let mut scope = Self {
            snapshot,
            horizon: replay.reach.untaken.min(first_waiting(snapshot)?).0,
            owed: Keys::default(),
            unsettled: Keys::default(),
            sent_under: Vec::new(),
            gone: snapshot.gone()?,
        };
        let holes = ledger.holes().map(|(_, _, hole)| hole.sequences.clone());
        for sequences in log.owed().into_iter().chain(holes) {
            scope.owed.add_run(keys(sequences));
        }
        for plan in ledger.plans() {
            // Its bounds are those of whole frames, and a repair is of rows that were sent before.
            let set = if plan.purpose == Purpose::Repair { &mut scope.unsettled } else { &mut scope.owed };
            set.add_run(keys(plan.sequences.clone()));
        }
        for (run, _) in BOOKS.into_iter().flat_map(|book| ledger.map(book).receipts()) {
            scope
                .unsettled
                .add_run(run.stretch.as_ref().map_or(0..u64::MAX, |stretch| keys(stretch.sequences())));
        }
        for stretch in ledger.map(Book::Log).runs().iter().filter_map(|run| run.stretch.as_ref()) {
            if stretch.source.stream == replay.pipeline.nats.stream {
                scope.sent_under.push((keys(stretch.sequences()), stretch.rules.clone()));
            }
        }
        scope.owed.add_run(scope.horizon..u64::MAX);
        Ok(scope)
    }

    /// Those of `rows` that are dead letters, or were.
    pub fn dead_among(&self, batch: &Batch, rows: &Keys) -> anyhow::Result<LeftOut> {
        let ledger = &self.snapshot.ledger;
        if ledger.letters_tail.end == Offset(0) && self.gone.discarded.is_empty() {
            return Ok(LeftOut::default());
        }
        let rows = batch.collect(rows, false, |key, row| (key, row.record.identity))?;
        Ok(dead::left_out(&rows, ledger, &self.gone, &mut self.snapshot.dead_reader())?)
    }

    /// Those of the batch's rows that a rule dropped when the daemon came to them, and `today` would not.
    pub fn filtered_earlier(&self, batch: &Batch, today: &Rules) -> anyhow::Result<Keys> {
        let mut filtered = Keys::default();
        for (sequences, rules) in self.sent_under.iter().filter(|(_, rules)| rules != today) {
            let loaded = batch.wanted().within(sequences.clone());
            if !loaded.is_empty() {
                let mut then = Batch { loaded, parts: batch.parts.clone(), ..Batch::default() };
                then.apply(rules, u64::MAX)?;
                filtered.add_all(&then.filtered);
            }
        }
        Ok(filtered)
    }

    pub fn was_sent_under(&self, sequence: u64, today: &Rules) -> bool {
        let mut covering =
            self.sent_under.iter().filter(|(sequences, _)| sequences.contains(&sequence)).peekable();
        covering.peek().is_some() && covering.all(|(_, rules)| rules == today)
    }
}

fn keys(sequences: Range<Sequence>) -> Range<u64> {
    sequences.start.0..sequences.end.0
}

/// No waiting row has a lower sequence.
fn first_waiting(snapshot: &Snapshot) -> anyhow::Result<Sequence> {
    let Some(waiting) = snapshot.ledger.map(Book::Log).waiting(snapshot.tail.end.0).next() else {
        return Ok(Sequence(u64::MAX));
    };
    let turn = Provenance::decode(&snapshot.tail.source).turn;
    ensure!(turn.offset.0 <= waiting.start, "the waiting rows are not in the stream's order. {LET_IT_DRAIN}");

    // The daemon may have delivered it and deleted its segment by now, but it has then named the row before.
    let before = waiting.start.checked_sub(1).filter(|_| turn.offset.0 < waiting.start);
    let stretch = before.and_then(|offset| snapshot.ledger.map(Book::Log).run_at(offset)?.stretch.as_ref());
    if let Some(stretch) = stretch.filter(|stretch| stretch.right.is_inside && stretch.turn == turn) {
        return Ok(stretch.sequences().end);
    }
    let log = Reader::new(snapshot.disk.clone(), &snapshot.dir);
    let first = Extent::in_log(waiting.start..waiting.start + 1, &Rules::default());
    let batch = Loader::new(log, snapshot.dead_reader(), None).load(&first, None, &[])?;
    match batch.parts.first() {
        Some(part) => Ok(part.first_from(waiting.start)?.sequence),
        None => bail!("the first waiting row cannot be read from the log. {LET_IT_DRAIN}"),
    }
}
