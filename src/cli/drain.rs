//! `spool drain` and `spool release`: for a site with no link, whose rows travel as a copy of the
//! directory.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::bail;
use indicatif::{ProgressBar, ProgressStyle};
use spool_wal::{FileSystem, Offset, Reader, Segment, Sequence};

use super::holder::{self, Errand, OwnFlusher};
use super::target::Pipelines;
use super::{Outcome, Usage, say};
use crate::clickhouse::Level;
use crate::config;
use crate::flusher::{Book, Ledger, Request, Snapshot};
use crate::pipeline::{self, Reach};
use crate::status::{self, count};

#[derive(clap::Args)]
pub struct DrainArgs {
    /// The copy of the spool directory [default: the config's spool.dir]
    #[arg(value_name = "DIR")]
    dir: Option<PathBuf>,
    #[command(flatten)]
    pipelines: Pipelines,
}

#[derive(clap::Args)]
pub struct ReleaseArgs {
    /// The offset that `spool drain` printed
    #[arg(long, value_name = "OFFSET", required_unless_present = "sent_through")]
    through: Option<u64>,
    /// The stream sequence that `spool drain` printed with it, which shows that the copy had the
    /// same rows
    #[arg(long, value_name = "SEQUENCE", requires = "through")]
    sequence: Option<u64>,
    /// For a damaged copy: the last offset that `spool drain` sent after the damage. It frees
    /// nothing, but makes the box check the table for rows up to it before it sends them
    #[arg(long, value_name = "OFFSET")]
    sent_through: Option<u64>,
    #[command(flatten)]
    pipelines: Pipelines,
}

/// Shown only on a terminal.
pub fn progress_bar(name: &str, rows: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(
        "{prefix} {wide_bar} {human_pos}/{human_len} rows, {eta} left",
    );
    ProgressBar::new(rows)
        .with_prefix(name.to_owned())
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

pub fn drain(args: &DrainArgs) -> anyhow::Result<Outcome> {
    let (mut config, mut chosen) = args.pipelines.load()?;
    if let Some(dir) = &args.dir {
        config.dir.clone_from(dir);
        chosen
            .iter_mut()
            .for_each(|pipeline| pipeline.dir = dir.join(&pipeline.name));
    }
    let found = pipeline::folders(&config.dir)
        .map_err(|error| Usage(format!("cannot read {}: {error}", config.dir.display())))?;
    let is_single = chosen.len() == 1;
    chosen.retain(|pipeline| found.iter().any(|(name, _)| *name == pipeline.name));
    if chosen.is_empty() {
        bail!(Usage(format!(
            "{} holds no folder of the config's pipelines: give the whole spool directory",
            config.dir.display()
        )));
    }
    let (lock, runtime) = (holder::lock(&config, "drain")?, super::runtime()?);
    let mut is_incomplete = false;
    for (name, _) in found.iter().filter(|(name, _)| {
        config
            .pipelines
            .iter()
            .all(|pipeline| pipeline.name != *name)
    }) {
        say(&format!(
            "{name}: not drained, because the config has no such pipeline"
        ));
    }
    for pipeline in &chosen {
        let name = &pipeline.name;
        holder::patiently(&lock, || check_beginning(pipeline))?;
        let before = holder::patiently(&lock, || pipeline::read_facts(&pipeline.dir))?;
        let mut own = OwnFlusher::new(
            &lock,
            &config,
            pipeline,
            Reach::ClickHouse(runtime.handle()),
        )?;
        let bar = progress_bar(name, before.backlog_rows);
        while !own.flusher.is_drained() {
            own.step()?;
            let waiting = own.flusher.ledger().map_or(u64::MAX, |ledger| {
                ledger.backlog_rows(Offset(before.received_rows))
            });
            bar.set_position(before.backlog_rows.saturating_sub(waiting));
        }
        bar.finish_and_clear();
        drop(own);

        let (ledger, after) = (
            holder::snapshot(pipeline)?.ledger,
            pipeline::read_facts(&pipeline.dir)?,
        );
        let (table, rows) = (
            after.table.unwrap_or_default(),
            after.delivered_rows.saturating_sub(before.delivered_rows),
        );
        say(&format!(
            "{name}: {} delivered to {table}",
            count(rows, "row")
        ));
        if after.dead_rows > 0 {
            say(&format!(
                "{name}: this copy has {}: keep it, and see `spool dead list {}`",
                count(after.dead_rows, "dead letter"),
                config.dir.display()
            ));
        }
        if after.guarantee != Some(Level::ExactlyOnce) {
            say(&format!(
                "{name}: {table} is not at exactly-once. A second run on this same copy sends nothing, but a \
                 fresh copy would store these rows again unless they are released first"
            ));
        }
        if after.lost_rows > before.lost_rows {
            bail!(
                "{name}: {} could be neither delivered nor kept in this copy. Release nothing: \
                 fix what `spool inspect {}` names, and copy again",
                count(after.lost_rows - before.lost_rows, "row"),
                config.dir.display()
            );
        }
        if after.unconfirmed_rows > before.unconfirmed_rows {
            say(&format!(
                "{name}: {} may be missing from {table}. Keep this copy until \
                 `spool verify` has found them. `spool inspect {}` says why",
                count(after.unconfirmed_rows - before.unconfirmed_rows, "row"),
                config.dir.display()
            ));
        }
        // The box may still have what this copy lacks, and must not release it.
        let end = ledger.delivered_until();
        if after.has_unread_end {
            is_incomplete = true;
            say(&format!(
                "{name}: the end of this copy cannot be read, and may hold more rows. \
                 Only a daemon that reaches NATS takes them back: start it on the box, and copy again"
            ));
        }
        let damaged_rows = after.damaged_rows + after.unread_rows;
        if damaged_rows > 0 {
            is_incomplete = true;
            say(&format!(
                "{name}: this copy has {} that cannot be read, and the offset stops before the damage: release, then copy again. \
                 If `spool inspect --deep` finds the damage on the box too, releasing through {} gives them up",
                count(damaged_rows, "damaged row"),
                ledger.first_open(Book::Log).0.saturating_sub(1)
            ));
        }
        let flags = release_flags(&ledger);
        if !flags.is_empty() {
            say(&format!(
                "{name}: on the box, run: spool release --pipeline {name} {}",
                flags.join(" ")
            ));
        }
        if let Some(last) = end.0.checked_sub(1) {
            status::print(if is_single {
                last.to_string()
            } else {
                format!("{name} {last}")
            })?;
        }
    }
    Ok(Outcome::wrong_if(is_incomplete))
}

/// What `spool release` must be told of a copy that has been drained.
fn release_flags(ledger: &Ledger) -> Vec<String> {
    let (end, mut flags) = (ledger.delivered_until(), Vec::new());
    if let Some(last) = end.0.checked_sub(1) {
        flags.push(format!("--through {last}"));
    }
    if let Some(sequence) = ledger.sequence_before(end) {
        flags.push(format!("--sequence {sequence}"));
    }
    if ledger.sent_until() > end {
        flags.push(format!("--sent-through {}", ledger.sent_until().0 - 1));
    }
    flags
}

/// Without the checkpoint, segments that were not copied look as if they had been delivered.
fn check_beginning(pipeline: &config::Pipeline) -> anyhow::Result<()> {
    let first = Segment::list(&FileSystem, &pipeline.dir)?
        .first()
        .map(|segment| segment.first_offset);
    if first > Some(Offset(0)) && Snapshot::read_ledger(&FileSystem, &pipeline.dir)?.is_none() {
        bail!(
            "{}: this copy has no checkpoint, and may lack its first rows: copy again",
            pipeline.name
        );
    }
    Ok(())
}

/// A log whose end could not be read uses those offsets again, for rows that an older copy never
/// had.
fn check_same_rows(
    through: Offset,
    sequence: Option<u64>,
    pipeline: &config::Pipeline,
) -> anyhow::Result<()> {
    let name = &pipeline.name;
    let mut reader = Reader::new(Arc::new(FileSystem), &pipeline.dir).past_read_errors();
    reader.seek(through)?;
    let here = reader
        .next_frame()?
        .filter(|frame| frame.offsets().contains(&through))
        .and_then(|frame| {
            let index = (through - frame.offsets().start) as usize;
            Some(
                frame
                    .unpack_envelopes()?
                    .records()
                    .nth(index)?
                    .identity
                    .sequence
                    .0,
            )
        });
    match sequence.zip(here) {
        Some((copied, here)) if copied != here => bail!(
            "{name}: offset {through} holds message {here} here, and held {copied} in the copy. \
             Nothing was released: copy again"
        ),
        None if reader.first_cut()?.is_some_and(|cut| cut <= through) => bail!(
            "{name}: the end of this log could not be read once, so offset {through} may be another row than \
             in the copy. Nothing was released: give the --sequence that `spool drain` printed, or copy again"
        ),
        _ => Ok(()),
    }
}

pub fn release(args: &ReleaseArgs) -> anyhow::Result<Outcome> {
    let (config, chosen) = args.pipelines.load()?;
    let [pipeline] = &chosen[..] else {
        bail!(Usage(
            "each pipeline has its own offsets: choose one with --pipeline".into()
        ))
    };
    let before = pipeline::read_facts(&pipeline.dir)?;
    let last = args.through.max(args.sent_through);
    if let Some(last) = last.filter(|last| *last >= before.received_rows) {
        bail!(
            "pipeline {} has received only {}, so offset {last} is not from a copy of it. Nothing was released.",
            pipeline.name,
            count(before.received_rows, "row")
        );
    }
    if let Some(through) = args.through {
        check_same_rows(Offset(through), args.sequence, pipeline)?;
    }
    let offset_after = |last: Option<u64>| Offset(last.map_or(0, |last| last + 1));
    Errand::new("release", &config, pipeline, Reach::Nothing).ask(&Request::Release {
        until: offset_after(args.through),
        sequence: args.sequence.map(Sequence),
        sent_until: offset_after(args.sent_through),
    })?;
    let after = pipeline::read_facts(&pipeline.dir)?;
    let rows = after.delivered_rows.saturating_sub(before.delivered_rows);
    status::print(format_args!(
        "{}: released {}, which leaves {} waiting",
        pipeline.name,
        count(rows, "row"),
        status::number(after.backlog_rows)
    ))?;
    if after.lost_rows > before.lost_rows {
        say(&format!(
            "{}: {} counted as lost",
            pipeline.name,
            count(after.lost_rows - before.lost_rows, "damaged row")
        ));
    }
    Ok(Outcome::Fine)
}
