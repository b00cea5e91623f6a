//! `spool replay`: sends those of the stream's messages that the table lacks.

use std::cell::Cell;
use std::fmt::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use indicatif::ProgressBar;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;
use spool_wal::{FileSystem, Reader, Sequence};
use tokio::runtime::Handle;
use tokio::signal::unix::{SignalKind, signal};

use super::drain::progress_bar;
use super::range::RangeFlags;
use super::target::{Pipelines, require_table};
use super::{Outcome, holder, say};
use crate::clickhouse::Client;
use crate::flusher::replay::{Progress, Reach, Replay, Report, Target};
use crate::flusher::{Selection, Snapshot};
use crate::intake::{self, JournalState};
use crate::jetstream::{self, JetStream, Retention, StreamInfo};
use crate::pipeline::{self, Mailbox};
use crate::{config, status};

/// Where there is no terminal for a bar.
const LINE_EVERY: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pipelines: Pipelines,
    #[command(flatten)]
    range: RangeFlags,
    /// Recognise another writer's rows by these columns, such as machine_id,ts
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',', value_parser = column)]
    key: Vec<String>,
    /// Count what is missing, and send nothing
    #[arg(long)]
    dry_run: bool,
    /// Send even though the table has rows that cannot be matched to messages
    #[arg(long)]
    force: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn column(text: &str) -> Result<String, String> {
    let name = text.trim().trim_matches(['`', '"']);
    if name.is_empty() {
        Err("write column names with commas between, such as machine_id,ts".into())
    } else {
        Ok(name.to_owned())
    }
}

#[derive(Serialize)]
struct Replayed {
    name: String,
    table: String,
    compared_by: &'static str,
    dry_run: bool,
    /// Whether `inspect` shows rows as possibly missing, which only `verify` clears.
    #[serde(skip)]
    has_unconfirmed_rows: bool,
    #[serde(flatten)]
    report: Report,
}

pub fn run(args: &Args) -> anyhow::Result<Outcome> {
    let selection = args.range.nonempty_selection()?;
    let ((_, chosen), runtime) = (args.pipelines.load()?, super::runtime()?);
    let inserting = end_between_inserts(runtime.handle())?;
    let (mut entries, mut is_wrong) = (Vec::new(), false);
    for pipeline in &chosen {
        let name = &pipeline.name;
        require_table(pipeline, "send to")?;
        match replay(pipeline, args, &selection, runtime.handle(), &inserting) {
            Ok(replayed) => {
                let report = &replayed.report;
                is_wrong |= report.unchecked_rows + report.refused_rows > 0
                    || report.has_compared_nothing();
                entries.push(json!(replayed));
                if !args.json {
                    status::print(replayed.text())?;
                }
            }
            Err(error) => {
                is_wrong = true;
                say(&format!("error: {name}: {}", super::explain(&error)));
                entries.push(json!({"name": name, "error": super::explain(&error)}));
            }
        }
    }
    if args.json {
        status::print_json(&json!({"pipelines": entries}))?;
    }
    Ok(Outcome::wrong_if(is_wrong))
}

/// Has SIGINT and SIGTERM wait for the lock that it returns, so that the next run need not wait for
/// an insert.
fn end_between_inserts(runtime: &Handle) -> std::io::Result<Arc<Mutex<()>>> {
    let (inserting, _context) = (Arc::new(Mutex::new(())), runtime.enter());
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let for_signal = inserting.clone();
    runtime.spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tokio::task::spawn_blocking(move || {
            let _between_inserts = for_signal.lock();
            say("interrupted. Run it again to go on: nothing is sent twice.");
            std::process::exit(1);
        });
        // The note that the insert has left makes this as safe as a kill.
        interrupt.recv().await;
        std::process::exit(1);
    });
    Ok(inserting)
}

fn replay(
    pipeline: &config::Pipeline,
    args: &Args,
    selection: &Selection,
    runtime: &Handle,
    inserting: &Mutex<()>,
) -> anyhow::Result<Replayed> {
    let nats = &pipeline.nats;
    let _only_repair = (!args.dry_run)
        .then(|| holder::lock_repairs(pipeline, "replay"))
        .transpose()?;
    ensure!(
        Mailbox::new(&pipeline.dir).waiting()?.is_empty(),
        "another command has left a request that the daemon has not finished. Start the daemon, or wait for it."
    );
    let journal = JournalState::read(&mut Reader::new(Arc::new(FileSystem), &pipeline.dir))?;
    let clients = Client::new(&pipeline.clickhouse, runtime.clone());
    let target = Target::open(clients, journal.id, &args.key, args.force)?;

    let snapshot = holder::snapshot(pipeline)?;
    ensure!(
        !snapshot.ledger.hides_rows || args.force,
        "the daemon cannot see the rows that it stores, so they would all look missing. Exempt its user from row policies."
    );
    let mut link = jetstream::connector(nats)()?;
    let stream = link.existing_stream(&nats.stream)?;
    ensure!(
        stream.config.retention == Retention::Limits,
        "stream {} drops each message once it is acknowledged, so it has nothing to replay. \
         `spool verify --repair` sends what the log still has.",
        nats.stream
    );
    let reach = reach(&mut *link, pipeline, &stream, &journal, &snapshot)?;
    let first_selected = match selection.times.start {
        i128::MIN => selection.sequences.start,
        since => intake::first_at(&mut *link, &nats.stream, &stream, since)?
            .max(selection.sequences.start),
    };
    drop(link);

    let has_unconfirmed_rows = snapshot.ledger.unconfirmed_rows() > 0;
    let terminal = Terminal {
        name: &pipeline.name,
        bar: progress_bar(&pipeline.name, 0),
        last_line: Cell::new(Instant::now()),
    };
    let replay = Replay {
        pipeline,
        stream,
        snapshot,
        reach,
        selection: selection.clone(),
        first_selected,
        is_dry_run: args.dry_run,
        inserting,
        progress: &terminal,
    };
    let report = replay.run(&target);
    terminal.bar.finish_and_clear();
    let (name, table, compared_by) = (pipeline.name.clone(), target.name(), target.compared_by());
    Ok(Replayed {
        name,
        table,
        compared_by,
        dry_run: args.dry_run,
        has_unconfirmed_rows,
        report: report?,
    })
}

/// How far intake has come in the stream as it is now, or where it will begin.
fn reach(
    link: &mut dyn JetStream,
    pipeline: &config::Pipeline,
    stream: &StreamInfo,
    journal: &JournalState,
    snapshot: &Snapshot,
) -> anyhow::Result<Reach> {
    let nats = &pipeline.nats;
    let consumer = link.consumer(&nats.stream, &nats.consumer)?;
    if let Some(consumer) = &consumer
        && let Err(error) =
            intake::check_owner(&consumer.config, journal.id, &pipeline::place(pipeline))
    {
        bail!("{error}, and only its files tell what it has yet to send. Run this on that box.");
    }
    if journal.source.stream != nats.stream {
        ensure!(
            snapshot.ledger.backlog_rows(snapshot.tail.end) == 0,
            "the spool holds waiting rows of another stream. Start the daemon, and run this again."
        );
        ensure!(
            !consumer
                .as_ref()
                .is_some_and(|consumer| consumer.num_waiting > 0 || consumer.push_bound),
            "another program is reading consumer {}, and the rows in its buffer would look missing. Stop it first.",
            nats.consumer
        );
        let start = intake::first_sequence(link, nats, stream, consumer.as_ref())?;
        return Ok(Reach {
            start,
            untaken: start,
        });
    }
    // A sequence may have been used again. But all before a message that intake has passed, it has
    // passed too.
    let start = journal.source.start;
    let passed = [snapshot.tail.last, journal.position.newest()];
    for message in passed
        .into_iter()
        .filter(|message| message.sequence > Sequence(0))
    {
        let found = link
            .messages(&nats.stream, &[message.sequence])?
            .pop()
            .flatten();
        if found.is_some_and(|found| found.identity == message) {
            return Ok(Reach {
                start,
                untaken: message.sequence + 1,
            });
        }
    }
    ensure!(
        passed
            .iter()
            .all(|message| message.sequence < stream.state.first_seq.max(Sequence(1))),
        "stream {} no longer has the last message that the daemon took, so nothing tells which are still to come. \
         Start the daemon, let it take a message, and run this again.",
        nats.stream
    );
    Ok(Reach {
        start,
        untaken: stream.state.first_seq,
    })
}

struct Terminal<'a> {
    name: &'a str,
    bar: ProgressBar,
    last_line: Cell<Instant>,
}

impl Progress for Terminal<'_> {
    fn show(&self, stage: &'static str, done: u64, all: u64) {
        self.bar.set_prefix(format!("{}: {stage}", self.name));
        self.bar.set_length(all);
        self.bar.set_position(done);
        if self.bar.is_hidden() && self.last_line.get().elapsed() >= LINE_EVERY {
            self.last_line.set(Instant::now());
            self.remark(&format!(
                "{stage}, {} of {}",
                status::number(done),
                status::number(all)
            ));
        }
    }

    fn remark(&self, sentence: &str) {
        self.bar
            .suspend(|| say(&format!("{}: {sentence}", self.name)));
    }
}

impl Replayed {
    fn text(&self) -> String {
        let Self {
            name,
            table,
            compared_by,
            report,
            ..
        } = self;
        let mut text = status::printable(&format!(
            "{name}: {} already in {table}, {} missing, {} sent (compared by {compared_by})",
            status::count(report.stored_rows, "message"),
            status::number(report.missing_rows),
            status::number(report.sent_rows)
        ));
        let others = [
            (report.refused_rows, "refused by the table"),
            (
                report.unchecked_rows,
                "not sent, since nothing tells whether they are missing",
            ),
            (
                report.daemon_rows,
                "not compared: the daemon has yet to send them, or to check them",
            ),
            (report.dead_rows, "dead letters, kept or discarded"),
            (report.filtered_rows, "filtered"),
            (report.past_ttl_rows, "past the table's TTL"),
            (
                report.unmatched_rows,
                "rows of the table match no message: they are older, others', or changed",
            ),
        ];
        for (rows, what) in others.into_iter().filter(|(rows, _)| *rows > 0) {
            let _ = write!(text, "\n{:>9}  {what}", status::number(rows));
        }
        let _ = write!(
            text,
            "\nThe daemon looks after sequence {} and later, so replay leaves those out.",
            report.daemon_from_sequence.max(1)
        );
        for note in &report.notes {
            let _ = write!(text, "\nNote: {}.", status::printable(note));
        }
        for step in self.next_steps() {
            let _ = write!(text, "\n{step}");
        }
        text
    }

    fn next_steps(&self) -> Vec<&'static str> {
        let mut steps = Vec::new();
        if self.report.daemon_rows > 0 {
            steps
                .push("For the messages that the daemon sent lately, run `spool verify --repair`.");
        }
        if self.report.missing_rows > 0 {
            steps.push(if self.dry_run {
                "Run `spool replay` without --dry-run to send the missing messages."
            } else {
                "If ClickHouse restarts within the next minutes, run `spool replay` again."
            });
        }
        if self.has_unconfirmed_rows && !self.dry_run {
            steps.push("\"Rows may be missing\" stays until `spool verify` has found them, or you give it --accept.");
        }
        steps
    }
}
