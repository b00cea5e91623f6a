//! `spool dead` and `spool skip`.

use std::fmt::Write;
use std::io::IsTerminal;
use std::sync::Arc;

use anyhow::bail;
use bytesize::ByteSize;
use spool_wal::{FileSystem, Offset};

use super::holder::{self, Errand};
use super::target::{Pipelines, Target};
use super::{Outcome, say};
use crate::flusher::{Ledger, Request, Snapshot};
use crate::pipeline::{Budget, Reach};
use crate::status;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the dead letters, grouped by cause
    List {
        #[command(flatten)]
        target: Target,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Send them again. Those that are still refused stay dead letters
    Retry(Pipelines),
    /// Discard them for good. They are counted as lost
    Drop {
        #[command(flatten)]
        pipelines: Pipelines,
        /// Do not ask first. It asks only on a terminal
        #[arg(short, long)]
        yes: bool,
    },
}

pub fn run(command: &Command) -> anyhow::Result<Outcome> {
    match command {
        Command::List { target, json } => list(target, *json),
        Command::Retry(pipelines) => retry(pipelines),
        Command::Drop { pipelines, yes } => drop_all(pipelines, *yes),
    }
}

fn letters(rows: u64) -> String {
    status::count(rows, "dead letter")
}

fn list(target: &Target, json: bool) -> anyhow::Result<Outcome> {
    let (mut text, mut values) = (String::new(), Vec::new());
    for (name, dir) in target.folders()?.pipelines {
        let snapshot = Snapshot::read(Arc::new(FileSystem), &dir)?;
        let (rows, causes) = (
            snapshot.ledger.dead_rows(),
            snapshot.dead_causes(Offset(0))?,
        );
        writeln!(text, "{}: {}", status::printable(&name), letters(rows))?;
        for cause in &causes {
            writeln!(
                text,
                "{:>9}  {}",
                cause.rows,
                status::printable(&cause.example)
            )?;
            let sequences = status::sequences(cause.first_sequence, cause.last_sequence);
            writeln!(text, "{:>9}  {sequences}", "")?;
        }
        if rows > 0 {
            writeln!(
                text,
                "See them with `spool dump --dead`. Fix the table or the mapping, then `spool dead retry`."
            )?;
        }
        values.push(serde_json::json!({"name": name, "dead_rows": rows, "causes": causes}));
    }
    if json {
        status::print_json(&serde_json::json!({"pipelines": values}))
    } else {
        status::print(text.trim_end())
    }?;
    Ok(Outcome::Fine)
}

fn retry(pipelines: &Pipelines) -> anyhow::Result<Outcome> {
    let ((config, chosen), runtime) = (pipelines.load()?, super::runtime()?);
    let mut has_dead = false;
    for pipeline in &chosen {
        let before = holder::snapshot(pipeline)?.ledger;
        let (name, rows) = (&pipeline.name, before.dead_rows());
        if rows == 0 {
            status::print(format_args!("{name}: no dead letters"))?;
            continue;
        }
        say(&format!("{name}: sending {} again", letters(rows)));
        let request = Request::RetryDead {
            until: before.letters_tail.end,
        };
        Errand::new(
            "dead retry",
            &config,
            pipeline,
            Reach::Both(runtime.handle()),
        )
        .ask(&request)?;
        let after = holder::snapshot(pipeline)?.ledger;
        let left = after.dead_rows();
        status::print(format_args!(
            "{name}: retried {}, which leaves {}",
            letters(rows),
            status::number(left)
        ))?;
        if after.unconfirmed_rows() > before.unconfirmed_rows() {
            say(&format!(
                "{name}: some were not sent, because the table has their payloads. Those may be other \
                 messages': `spool verify --repair` will tell"
            ));
        }
        has_dead |= tell_of_loss(name, &before, &after) || left > 0;
    }
    Ok(Outcome::wrong_if(has_dead))
}

/// Returns whether there was any.
fn tell_of_loss(name: &str, before: &Ledger, after: &Ledger) -> bool {
    let rows = after
        .totals
        .lost_rows
        .saturating_sub(before.totals.lost_rows);
    if rows > 0 {
        say(&format!(
            "{name}: {} lost meanwhile. `spool inspect` says which, and why",
            status::count(rows, "row")
        ));
    }
    rows > 0
}

fn drop_all(pipelines: &Pipelines, yes: bool) -> anyhow::Result<Outcome> {
    let (config, chosen) = pipelines.load()?;
    for pipeline in &chosen {
        let ledger = holder::snapshot(pipeline)?.ledger;
        let (name, rows) = (&pipeline.name, ledger.dead_rows());
        if ledger.is_retrying() {
            bail!(
                "{name}: some dead letters are being sent again. Finish that with `spool dead retry` or `spool skip`."
            );
        }
        if rows > 0 {
            say(&format!(
                "{name}: {} will be discarded for good, and counted as lost",
                letters(rows)
            ));
            if !yes && std::io::stdin().is_terminal() {
                say("Type yes to go on:");
                if !std::io::stdin()
                    .lines()
                    .next()
                    .transpose()?
                    .is_some_and(|line| line.trim().eq_ignore_ascii_case("yes"))
                {
                    bail!("nothing was discarded from {name}");
                }
            }
            Errand::new("dead drop", &config, pipeline, Reach::Nothing).ask(
                &Request::DropDead {
                    until: ledger.letters_tail.end,
                },
            )?;
        }
        status::print(format_args!("{name}: discarded {}", letters(rows)))?;
    }
    Ok(Outcome::Fine)
}

pub fn skip(pipelines: &Pipelines) -> anyhow::Result<Outcome> {
    let (config, chosen) = pipelines.load()?;
    let (mut has_skipped, mut has_lost) = (false, false);
    for pipeline in &chosen {
        let snapshot = holder::snapshot(pipeline)?;
        let (name, before) = (&pipeline.name, &snapshot.ledger);
        let Some(plan) = before.stuck_plan() else {
            continue;
        };
        // Segments are not filled completely, and two are kept in reserve for new letters.
        let (bytes, room) = (
            snapshot.planned_bytes(plan)?,
            Budget::of(&config, pipeline).dead.max_bytes / 2,
        );
        anyhow::ensure!(
            bytes <= room,
            "{name}: the batch takes {}, and the dead letters have room for {}, so nothing was skipped. \
             Raise spool.max_size and run `spool reload`, or fix the cause.",
            ByteSize(bytes),
            ByteSize(room)
        );
        Errand::new("skip", &config, pipeline, Reach::Nothing)
            .ask(&Request::Skip { token: plan.token })?;
        let after = holder::snapshot(pipeline)?.ledger;
        let rows = after.letters_tail.end - before.letters_tail.end;
        status::print(format_args!(
            "{name}: moved {} to the dead letters",
            status::count(rows, "row")
        ))?;
        has_lost |= tell_of_loss(name, before, &after);
        has_skipped = true;
    }
    anyhow::ensure!(
        has_skipped,
        "no pipeline has a batch that does not move, so nothing was skipped. `spool inspect` says what each is doing."
    );
    Ok(Outcome::wrong_if(has_lost))
}
