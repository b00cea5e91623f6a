//! Which of the stream's messages are the daemon's, and which it has left out on purpose.
//!
//! One reading of its files decides. What was settled then, the daemon never sends again, so a
//! message that is ours at the start stays ours however long the replay takes.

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
use crate::flusher::state::State;
use crate::flusher::stretch::Stretch;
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
    /// Sequences that it has lost, and so has not sent.
    pub lost: Keys,
    /// How rows were sent, as far as that is remembered.
    stretches: Vec<&'a Stretch>,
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
            lost: Keys::default(),
            stretches: Vec::new(),
            gone: snapshot.gone()?,
        };
        let holes = ledger.holes().map(|(_, _, hole)| hole.sequences.clone());
        for sequences in log.owed().into_iter().chain(holes) {
            scope.owed.add_run(keys(sequences));
        }
        for plan in ledger.plans() {
            // Its bounds are those of whole frames, and a repair is of rows that were sent before.
            let set = if plan.purpose == Purpose::Repair {
                &mut scope.unsettled
            } else {
                &mut scope.owed
            };
            set.add_run(keys(plan.sequences.clone()));
        }
        for (run, _) in BOOKS
            .into_iter()
            .flat_map(|book| ledger.map(book).receipts())
        {
            scope.unsettled.add_run(
                run.stretch
                    .as_ref()
                    .map_or(0..u64::MAX, |stretch| keys(stretch.sequences())),
            );
        }
        let stream = &replay.pipeline.nats.stream;
        for run in ledger.map(Book::Log).runs() {
            if let Some(stretch) = run
                .stretch
                .as_ref()
                .filter(|stretch| stretch.source.stream == *stream)
            {
                scope.stretches.push(stretch);
                if matches!(run.state, State::Lost(_)) {
                    scope.lost.add_run(keys(stretch.sequences()));
                }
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
        Ok(dead::left_out(
            &rows,
            ledger,
            &self.gone,
            &mut self.snapshot.dead_reader(),
        )?)
    }

    /// Those of the batch's rows that the subjects or a rule left out when the daemon came to them.
    pub fn filtered_earlier(&self, batch: &Batch, today: &Rules) -> anyhow::Result<Keys> {
        let mut filtered = Keys::default();
        for stretch in &self.stretches {
            let loaded = batch.wanted().within(keys(stretch.sequences()));
            if !stretch.source.subjects.is_empty() {
                let untaken = batch.collect(&loaded, false, |key, row| {
                    (!stretch.source.takes(row.record.subject)).then_some(key)
                })?;
                filtered.add_all(&untaken.into_iter().flatten().collect());
            }
            if stretch.rules != *today && !loaded.is_empty() {
                let mut then = Batch {
                    loaded,
                    parts: batch.parts.clone(),
                    ..Batch::default()
                };
                then.apply(&stretch.rules, u64::MAX)?;
                filtered.add_all(&then.filtered);
            }
        }
        Ok(filtered)
    }

    pub fn was_sent_by_identity(&self, sequence: u64) -> bool {
        self.was_sent(sequence, |stretch| stretch.by_identity)
    }

    /// Whether its rows have the items that they would get `today`.
    pub fn was_numbered_as(&self, sequence: u64, today: &Rules) -> bool {
        self.was_sent(sequence, |stretch| {
            stretch.by_identity && stretch.rules == *today
        })
    }

    fn was_sent(&self, sequence: u64, how: impl Fn(&Stretch) -> bool) -> bool {
        let covers = |stretch: &&&Stretch| stretch.sequences().contains(&Sequence(sequence));
        let mut covering = self.stretches.iter().filter(covers).peekable();
        covering.peek().is_some() && covering.all(|stretch| how(stretch))
    }
}

fn keys(sequences: Range<Sequence>) -> Range<u64> {
    sequences.start.0..sequences.end.0
}

/// No waiting row has a lower sequence.
fn first_waiting(snapshot: &Snapshot) -> anyhow::Result<Sequence> {
    let Some(waiting) = snapshot
        .ledger
        .map(Book::Log)
        .waiting(snapshot.tail.end.0)
        .next()
    else {
        return Ok(Sequence(u64::MAX));
    };
    let turn = Provenance::decode(&snapshot.tail.source).turn;
    ensure!(
        turn.offset.0 <= waiting.start,
        "the waiting rows are not in the stream's order. {LET_IT_DRAIN}"
    );

    // The daemon may have delivered it and deleted its segment by now, but it has then named the
    // row before.
    let before = waiting
        .start
        .checked_sub(1)
        .filter(|_| turn.offset.0 < waiting.start);
    let stretch = before.and_then(|offset| {
        snapshot
            .ledger
            .map(Book::Log)
            .run_at(offset)?
            .stretch
            .as_ref()
    });
    if let Some(stretch) = stretch.filter(|stretch| stretch.right.is_inside && stretch.turn == turn)
    {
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
