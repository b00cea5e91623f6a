//! `spool verify`: compares what this spool has delivered with the table, and sends what is
//! missing.

use std::fmt::Write;

use anyhow::ensure;
use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::json;
use spool_wal::Lock;
use tokio::runtime::Handle;

use super::drain::progress_bar;
use super::holder::{self, Errand};
use super::range::RangeFlags;
use super::target::{Pipelines, require_table};
use super::{Outcome, say};
use crate::clickhouse::{Client, Server};
use crate::config::{self, Config};
use crate::flusher::verify::{Report, Tables, Verification, Witness};
use crate::flusher::{Ledger, Request, Selection, replay};
use crate::pipeline::{Mailbox, Reach};
use crate::{jetstream, status};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pipelines: Pipelines,
    #[command(flatten)]
    range: RangeFlags,
    /// Send the missing rows again, and then verify once more
    #[arg(long)]
    repair: bool,
    /// Stop showing rows as possibly missing or stored twice, even those that this cannot check
    #[arg(long, conflicts_with = "RangeFlags")]
    accept: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Verified {
    name: String,
    table: String,
    /// Sent again by this run. The other counts are from after that.
    repaired_rows: u64,
    /// A range was given, and this spool has had no row in it.
    #[serde(skip)]
    is_range_empty: bool,
    #[serde(flatten)]
    report: Report,
}

pub fn run(args: &Args) -> anyhow::Result<Outcome> {
    let selection = args.range.nonempty_selection()?;
    let ((config, chosen), runtime) = (args.pipelines.load()?, super::runtime()?);
    let (mut all, mut failures) = (Vec::new(), Vec::new());
    for pipeline in &chosen {
        let name = &pipeline.name;
        require_table(pipeline, "compare with")?;
        match verify(&config, pipeline, runtime.handle(), args, &selection) {
            Ok(verified) => all.push(verified),
            Err(error) => {
                say(&format!("error: {name}: {}", super::explain(&error)));
                failures.push(json!({"name": name, "error": format!("{error:#}")}));
            }
        }
    }
    if args.json {
        let entries = all
            .iter()
            .map(|verified| json!(verified))
            .chain(failures.iter().cloned());
        status::print_json(&json!({"pipelines": Vec::from_iter(entries)}))?;
    } else {
        all.iter()
            .try_for_each(|verified| status::print(verified.text()))?;
    }
    Ok(Outcome::wrong_if(
        !failures.is_empty() || all.iter().any(Verified::is_wrong),
    ))
}

fn verify(
    config: &Config,
    pipeline: &config::Pipeline,
    runtime: &Handle,
    args: &Args,
    selection: &Selection,
) -> anyhow::Result<Verified> {
    let clients = Client::new(&pipeline.clickhouse, runtime.clone());
    let tables = Tables::read(
        clients
            .into_iter()
            .map(|client| Box::new(client) as Box<dyn Server>)
            .collect(),
    )?;
    let (mut repairs, _only_repair) = match args.repair && pipeline.dir.exists() {
        true => begin_repairs(config, pipeline, runtime)
            .map(|(errand, lock)| (Some(errand), Some(lock)))?,
        false => (None, None),
    };
    let (mut report, mut ledger) = compare(pipeline, &tables, selection, repairs.as_mut())?;
    let repaired_rows = if repairs.take().is_some() {
        report.missing_rows
    } else {
        0
    };
    if repaired_rows > 0 {
        (report, ledger) = compare(pipeline, &tables, selection, None)?;
        if report.missing_rows > 0 && pipeline.clickhouse.decode.makes_many_rows() {
            let note = "a message that is there in part from an earlier `decode` is not sent again. \
                        Fix its rows by hand, and then run `spool verify --accept`";
            report.notes.push(note.to_owned());
        }
    }
    let confirmation = report.confirmation(&ledger, &tables, args.accept);
    if confirmation.is_some() && *selection != Selection::ALL {
        report.notes.push(
            "only a run without a range clears rows that are shown as possibly missing or stored twice"
                .into(),
        );
    } else if let Some(request) = confirmation {
        let name = &pipeline.name;
        match Errand::new("verify", config, pipeline, Reach::Nothing).ask(&request) {
            Ok(()) if args.accept => say(&format!(
                "{name}: accepted. No row is shown as possibly missing or stored twice now."
            )),
            Ok(()) => {}
            Err(error) => say(&format!(
                "{name}: the rows are still shown as possibly missing: {error:#}"
            )),
        }
    }
    let left_out = report.dead_rows + report.filtered_rows + report.past_ttl_rows;
    let rows = report.stored_rows + report.missing_rows + report.unchecked_rows + left_out;
    let is_range_empty = *selection != Selection::ALL && rows == 0;
    if is_range_empty {
        let note = "this spool has delivered no row in that range. `spool replay --dry-run` compares the stream itself";
        report.notes.push(note.to_owned());
    }
    Ok(Verified {
        name: pipeline.name.clone(),
        table: tables.name(),
        repaired_rows,
        is_range_empty,
        report,
    })
}

/// A row that another repair is about to send looks missing, and without identity would be sent
/// twice. So this keeps other repairs out, and sees to the end what an interrupted one has left.
fn begin_repairs<'a>(
    config: &'a Config,
    pipeline: &'a config::Pipeline,
    runtime: &'a Handle,
) -> anyhow::Result<(Errand<'a>, Lock)> {
    let lock = holder::lock_repairs(pipeline, "verify --repair")?;
    ensure!(
        !replay::may_have_left_an_insert(pipeline)?,
        "a `spool replay` that was killed may have left an insert running. Run it again first: it waits for that."
    );
    let mut errand = Errand::new("verify --repair", config, pipeline, Reach::Both(runtime));
    // In this order: a request leaves the mailbox only after it has become a plan.
    if !Mailbox::new(&pipeline.dir).waiting()?.is_empty()
        || holder::snapshot(pipeline)?.ledger.is_repairing()
    {
        errand.ask(&Request::EndRepairs)?;
    }
    Ok((errand, lock))
}

fn compare(
    pipeline: &config::Pipeline,
    tables: &Tables,
    selection: &Selection,
    repairs: Option<&mut Errand<'_>>,
) -> anyhow::Result<(Report, Ledger)> {
    let snapshot = holder::snapshot(pipeline)?;
    let mut terminal = Terminal {
        bar: progress_bar(&pipeline.name, snapshot.ledger.delivered_until().0),
        repairs,
    };
    let report = Verification::new(
        &snapshot,
        tables,
        jetstream::connector(&pipeline.nats),
        &mut terminal,
    )
    .within(selection.clone())
    .run();
    terminal.bar.finish_and_clear();
    Ok((report?, snapshot.ledger))
}

struct Terminal<'a, 'b> {
    bar: ProgressBar,
    repairs: Option<&'a mut Errand<'b>>,
}

impl Witness for Terminal<'_, '_> {
    fn progress(&mut self, done_rows: u64, of_rows: u64) {
        self.bar.set_length(of_rows);
        self.bar.set_position(done_rows);
    }

    fn missing(&mut self, repair: Request) -> anyhow::Result<()> {
        self.repairs
            .as_mut()
            .map_or(Ok(()), |errand| errand.ask(&repair))
    }
}

impl Verified {
    /// Having compared nothing at all is no success.
    fn is_wrong(&self) -> bool {
        let report = &self.report;
        report.missing_rows + report.duplicate_rows > 0
            || (report.stored_rows == 0 && report.unchecked_rows > 0)
            || self.is_range_empty
    }

    fn text(&self) -> String {
        let Self {
            name,
            table,
            repaired_rows,
            report,
            ..
        } = self;
        let mut text = status::printable(&format!(
            "{name}: {} stored in {table}, {} missing, {} doubled",
            status::count(report.stored_rows, "row"),
            status::number(report.missing_rows),
            status::number(report.duplicate_rows)
        ));
        let mut line = |rows: u64, what: &str| {
            if rows > 0 {
                let _ = write!(
                    text,
                    "\n{:>9}  {}",
                    status::number(rows),
                    status::printable(what)
                );
            }
        };
        line(*repaired_rows, "were missing, and have been sent again");
        for (what, spans) in [
            ("missing", &report.missing),
            ("doubled", &report.duplicates),
        ] {
            for span in spans {
                let sequences = status::sequences(span.first_sequence, span.last_sequence);
                line(
                    span.rows,
                    &format!("{what} in {sequences} of {}", span.stream),
                );
            }
        }
        for unchecked in &report.unchecked {
            line(
                unchecked.rows,
                &format!("not checked: {}", unchecked.reason),
            );
        }
        line(report.dead_rows, "dead letters, kept or discarded");
        line(report.filtered_rows, "filtered");
        line(report.past_ttl_rows, "past the table's TTL");
        line(report.waiting_rows, "waiting in the spool");
        for note in &report.notes {
            let _ = write!(text, "\nNote: {}.", status::printable(note));
        }
        text + match (report.missing_rows, repaired_rows) {
            (0, _) => "",
            (_, 0) => "\n`spool verify --repair` sends the missing rows.",
            _ => {
                "\nBefore repairing again, make sure that no row policy hides rows from spool's user."
            }
        }
    }
}
