//! Comparing the delivered rows with the table: the steps load and look, for all that the map
//! names.
//!
//! A row is looked for by identity if the table allows it. One that is not found, and that was sent
//! without identity, is then compared by payload.

mod payloads;
mod report;
mod tables;

use spool_wal::{Offset, Reader, Sequence};

pub(super) use payloads::scratch_dir;
pub use report::Report;
pub use tables::Tables;
pub(super) use tables::{in_pieces, patiently};

use super::batch::{Batch, Items};
use super::dead::{self, LeftOut};
use super::extent::Extent;
use super::keys::Keys;
use super::ledger::{Book, Ledger};
use super::load::Loader;
use super::look::{self, Presence};
use super::map::Run;
use super::pace::Limit;

use super::request::Request;
use super::selection::Selection;
use super::snapshot::Snapshot;
use super::state::State;
use super::survey::Survey;
use super::trouble::Trouble;
use crate::clickhouse::payload_hash;
use crate::jetstream::Connector;
use crate::source::Provenance;
use payloads::Pages;

const CHUNK: Limit = Limit {
    rows: 50_000,
    bytes: 4 << 20,
};

const FORGOTTEN: &str = "they were delivered before the oldest range that the checkpoint names";
const DAMAGED: &str = "they are damaged or unreadable in the log, and wait to be delivered";
const GONE: &str = "neither the log nor JetStream has them any more";
const NO_WAY: &str = "the table has no identity for them (which for a split includes nats_item), and it has no payload column that can be compared";
const HIDDEN: &str = "the table hides rows from spool's user";
const AMONG_DISCARDED: &str =
    "they may be dead letters that cannot be read, or are no longer listed one by one";

/// Hears of a verification as it goes.
pub trait Witness {
    fn progress(&mut self, done_rows: u64, of_rows: u64);

    /// `repair` would send some of the missing rows.
    fn missing(&mut self, repair: Request) -> anyhow::Result<()>;
}

/// One delivered row, and how often the table has it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Entry {
    key: u64,
    sequence: Sequence,
    hash: u64,
    copies: u32,
    basis: Basis,
    /// One outside the range that was asked for only keeps its claim on a payload.
    is_selected: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Basis {
    Identity,
    /// `copies` is known only once every row has been walked.
    Payload,
    /// A dead letter: it need not be in the table, but a try may have landed.
    Excused,
}

/// Where some entries came from.
#[derive(Clone)]
struct Place {
    extent: Extent,
    stream: String,
}

pub struct Verification<'a> {
    snapshot: &'a Snapshot,
    tables: &'a Tables,
    witness: &'a mut dyn Witness,
    loader: Loader,
    selection: Selection,
    report: Report,
}

impl<'a> Verification<'a> {
    pub fn new(
        snapshot: &'a Snapshot,
        tables: &'a Tables,
        connector: Connector,
        witness: &'a mut dyn Witness,
    ) -> Self {
        let log = Reader::new(snapshot.disk.clone(), &snapshot.dir);
        let loader = Loader::new(log, snapshot.dead_reader(), Some(connector));
        Self {
            snapshot,
            tables,
            witness,
            loader,
            selection: Selection::ALL,
            report: Report::default(),
        }
    }

    /// Its report then says nothing of the other rows, and must confirm none.
    pub fn within(self, selection: Selection) -> Self {
        Self { selection, ..self }
    }

    pub fn run(mut self) -> anyhow::Result<Report> {
        let ledger = &self.snapshot.ledger;
        let mut stretches = delivered(ledger).filter_map(|run| run.stretch.as_ref());
        let needs_payloads = stretches.any(|stretch| !self.is_by_identity(stretch.by_identity));
        // A payload may recur anywhere, so no row is judged until all have been seen.
        let mut pages = (needs_payloads && self.tables.by_payload()).then(Pages::new);
        self.walk(&mut pages)?;
        if let Some(mut pages) = pages {
            self.compare_payloads(&mut pages)?;
            for index in 0..pages.count() {
                let (place, mut entries) = pages.read(index)?;
                entries.retain(|entry| entry.is_selected);
                self.judge(&place, &entries, None)?;
            }
        }
        self.report.waiting_rows =
            ledger.backlog_rows(self.snapshot.tail.end) - ledger.damaged_rows();
        self.report.notes.extend(self.tables.notes());
        self.report.sort();
        Ok(self.report)
    }

    fn is_by_identity(&self, was_sent_so: bool) -> bool {
        was_sent_so && self.tables.by_identity()
    }

    fn walk(&mut self, pages: &mut Option<Pages<Place>>) -> anyhow::Result<()> {
        let ledger = &self.snapshot.ledger;
        let (mut survey, mut all_rows, mut done_rows) = (Survey::default(), 0, 0);
        let is_selected = |run: &Run| {
            // Rows that are no longer named are older than those that follow them.
            let later = ledger
                .map(Book::Log)
                .runs()
                .iter()
                .filter(|later| later.keys.start >= run.keys.start);
            let Some(named) = later.filter_map(|later| later.stretch.as_ref()).next() else {
                return true;
            };
            let sequences = if run.stretch.is_some() {
                named.sequences()
            } else {
                Sequence(0)..named.sequences().start
            };
            self.selection == Selection::ALL || self.selection.may_overlap(&sequences)
        };
        let holes = Vec::from_iter(
            ledger
                .map(Book::Log)
                .holes()
                .map(|(run, _)| run)
                .filter(|run| is_selected(run)),
        );
        let runs = Vec::from_iter(
            delivered(ledger)
                .filter(|run| is_selected(run) || (pages.is_some() && run.stretch.is_some())),
        );
        for run in runs {
            let Some(stretch) = &run.stretch else {
                self.report
                    .leave_unchecked(run.rows(), Offset(run.keys.end), FORGOTTEN);
                continue;
            };
            survey.add(
                Extent::in_log(run.keys.clone(), &stretch.rules),
                run.rows(),
                stretch.by_identity,
                Some(stretch),
            );
            all_rows += run.rows();
        }
        for run in holes {
            self.report
                .leave_unchecked(run.rows(), Offset(run.keys.end), DAMAGED);
        }
        let (mut no_stream, turn) = (None, Provenance::decode(&self.snapshot.tail.source).turn);
        while let Some((extent, by_identity)) = survey.next_extent() {
            if survey.needs_stream() && no_stream.is_some() {
                survey.skip();
            } else {
                match self.loader.load(extent, Some(CHUNK), &[]) {
                    Ok(batch) if batch.may_be_newer(turn) => survey.skip(),
                    Ok(batch) => {
                        self.look(
                            &Extent {
                                keys: batch.range.clone(),
                                ..extent.clone()
                            },
                            by_identity,
                            &batch,
                            pages,
                        )?;
                        survey.advance(&batch)?;
                        done_rows += batch.loaded.count();
                        self.witness.progress(done_rows, all_rows);
                    }
                    Err(Trouble::Nats(error)) => {
                        no_stream = Some(format!("only JetStream may still have them: {error}"))
                    }
                    Err(trouble) => return Err(trouble.into()),
                }
            }
            for (offsets, rows) in std::mem::take(&mut survey.unreachable) {
                self.report.leave_unchecked(
                    rows,
                    Offset(offsets.end),
                    no_stream.as_deref().unwrap_or(GONE),
                );
            }
        }
        Ok(())
    }

    fn look(
        &mut self,
        extent: &Extent,
        by_identity: bool,
        batch: &Batch,
        pages: &mut Option<Pages<Place>>,
    ) -> anyhow::Result<()> {
        let Some(part) = batch.parts.first() else {
            return Ok(());
        };
        let place = Place {
            extent: extent.clone(),
            stream: part.source.stream.clone(),
        };
        let filtered = batch.collect(&batch.filtered, false, |_, row| {
            self.selection.contains(row.record.identity)
        })?;
        self.report.filtered_rows += filtered
            .into_iter()
            .filter(|is_selected| *is_selected)
            .count() as u64;

        let mut entries = batch.collect(&batch.wanted(), true, |key, row| {
            let (sequence, hash) = (
                row.record.identity.sequence,
                payload_hash(row.record.payload),
            );
            let is_selected = self.selection.contains(row.record.identity);
            Entry {
                key,
                sequence,
                hash,
                copies: 0,
                basis: Basis::Identity,
                is_selected,
            }
        })?;
        let mut present_items = Items::new();
        if self.tables.by_identity() {
            let count = |sought: &_| self.tables.count_identities(sought);
            let Presence { copies, items } = Presence::of(batch, &batch.wanted(), true, count)?;
            entries
                .iter_mut()
                .zip(copies)
                .for_each(|(entry, (_, copies))| entry.copies = copies);
            present_items = items;
        }
        if !self.is_by_identity(by_identity) {
            let dead = self.left_out(batch, &absent(&entries))?.surely;
            for entry in entries.iter_mut().filter(|entry| entry.copies == 0) {
                entry.basis = if dead.contains(entry.key) {
                    Basis::Excused
                } else {
                    Basis::Payload
                };
            }
        }
        if let Some(pages) = pages {
            return Ok(pages.push(place, &entries)?);
        }
        entries.retain(|entry| entry.is_selected);
        let unseen = entries
            .extract_if(.., |entry| entry.basis == Basis::Payload)
            .count();
        self.leave_unchecked(unseen as u64, NO_WAY);
        self.judge(&place, &entries, Some(&batch.lacking(&present_items)))
    }

    fn compare_payloads(&mut self, pages: &mut Pages<Place>) -> anyhow::Result<()> {
        let (classes, rows) = (pages.classes(), pages.payload_rows());
        for class in 0..classes {
            self.witness.progress(rows * class / classes, rows);
            let mut tally = pages.tally(class, classes)?;
            tally.find(|hashes| self.tables.count_payloads(hashes))?;
            if tally.has_surplus() {
                self.later_payloads(|hash| tally.excuse(hash))?;
                if self.report.unchecked_rows > 0 {
                    tally.excuse_recurring();
                }
            }
            pages.deal(tally)?;
        }
        if classes > 0 {
            self.report.notes.push(format!(
                "{rows} rows were compared by payload, so any row with the same payload counts as a copy"
            ));
        }
        Ok(())
    }

    /// Visits the rows that may have reached the table since the snapshot, or were in flight then.
    fn later_payloads(&mut self, mut visit: impl FnMut(u64)) -> anyhow::Result<()> {
        let Snapshot {
            ledger, disk, dir, ..
        } = self.snapshot;
        let now = Snapshot::read_ledger(&**disk, dir)?.unwrap_or_else(|| ledger.clone());
        let mut later = Keys::default();
        now.map(Book::Log)
            .runs()
            .iter()
            .for_each(|run| later.add_run(run.keys.clone()));
        let later = delivered(ledger).fold(later, |later, run| {
            later.without(&Keys::of(run.keys.clone()))
        });
        let mut survey = Survey::default();
        for run in now
            .map(Book::Log)
            .runs()
            .iter()
            .filter(|run| !matches!(run.state, State::Lost(_)))
        {
            for keys in later.within(run.keys.clone()).runs() {
                // The stream can stand in only for a whole run.
                let stretch = run.stretch.as_ref().filter(|_| *keys == run.keys);
                survey.add(
                    Extent::in_log(keys.clone(), &Default::default()),
                    keys.end - keys.start,
                    false,
                    stretch,
                );
            }
        }
        while let Some((extent, _)) = survey.next_extent() {
            match self.loader.load(extent, Some(CHUNK), &[]) {
                Ok(batch) => {
                    batch.collect(&batch.wanted(), true, |_, row| {
                        visit(payload_hash(row.record.payload))
                    })?;
                    survey.advance(&batch)?;
                }
                Err(Trouble::Nats(_)) => survey.skip(),
                Err(trouble) => return Err(trouble.into()),
            }
        }
        Ok(())
    }

    /// Counts entries whose copies are known. Their rows are loaded again if they are needed and
    /// not at hand.
    fn judge(
        &mut self,
        place: &Place,
        entries: &[Entry],
        batch: Option<&Batch>,
    ) -> anyhow::Result<()> {
        let mut missing = absent(entries);
        if !missing.is_empty() {
            missing = match batch {
                Some(batch) => self.without_excused(batch, &missing)?,
                None => {
                    let batch = self.loader.load(&place.extent, None, &[])?;
                    self.without_excused(&batch, &missing)?
                }
            };
        }
        for entry in entries
            .iter()
            .filter(|entry| entry.copies > 0 || missing.contains(entry.key))
        {
            self.report.count(&place.stream, entry);
        }
        if !missing.is_empty() {
            self.witness.missing(Request::Repair {
                extent: place.extent.clone(),
                missing,
            })?;
            // That may have taken longer than NATS keeps a silent client.
            self.loader.disconnect();
        }
        Ok(())
    }

    /// Those of the `absent` rows that are missing. The others are counted here.
    fn without_excused(&mut self, batch: &Batch, absent: &Keys) -> anyhow::Result<Keys> {
        let gone = absent.without(&batch.loaded);
        self.leave_unchecked(gone.count(), GONE);
        let absent = absent.without(&gone);

        let LeftOut {
            surely, perhaps, ..
        } = self.left_out(batch, &absent)?;
        self.report.dead_rows += surely.count();
        self.leave_unchecked(perhaps.count(), AMONG_DISCARDED);
        let absent = absent.without(&surely).without(&perhaps);

        let (server, table) = self.tables.first();
        let expired = look::past_ttl(server, table, batch, &absent)?;
        self.report.past_ttl_rows += expired.count();
        let missing = absent.without(&expired);
        if self.snapshot.ledger.hides_rows {
            self.leave_unchecked(missing.count(), HIDDEN);
            return Ok(Keys::default());
        }
        Ok(missing)
    }

    fn left_out(&self, batch: &Batch, keys: &Keys) -> anyhow::Result<LeftOut> {
        let rows = batch.collect(keys, false, |key, row| (key, row.record.identity))?;
        let snapshot = self.snapshot;
        Ok(dead::left_out(
            &rows,
            &snapshot.ledger,
            &snapshot.gone()?,
            &mut snapshot.dead_reader(),
        )?)
    }

    /// For rows that may lie anywhere.
    fn leave_unchecked(&mut self, rows: u64, reason: &str) {
        self.report.leave_unchecked(rows, Offset(u64::MAX), reason);
    }
}

fn absent(entries: &[Entry]) -> Keys {
    entries
        .iter()
        .filter(|entry| entry.copies == 0)
        .map(|entry| entry.key)
        .collect()
}

/// The runs of the log whose rows should be in the table.
fn delivered(ledger: &Ledger) -> impl Iterator<Item = &Run> {
    let runs = ledger.map(Book::Log).runs().iter();
    runs.filter(|run| {
        matches!(
            run.state,
            State::Sent(_) | State::Settled | State::Unconfirmed { .. }
        )
    })
}
