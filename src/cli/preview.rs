//! `spool preview`: the rows that the config would make of some messages.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::bail;

use super::target::Pipelines;
use super::trial::Trial;
use super::{Outcome, Usage, sample};
use crate::clickhouse::{self, Client, Server, Table};
use crate::status::{self, count, printable};
use crate::{config, jetstream};

const DEFAULT_MESSAGES: usize = 10;
const MAX_CELL_CHARS: usize = 40;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pipelines: Pipelines,
    /// How many of the last messages to take [default: 10 of a stream, all of a file]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    last: Option<u32>,
    /// The subject of the file's messages
    #[arg(
        long,
        value_name = "SUBJECT",
        default_value = "preview",
        requires = "file"
    )]
    subject: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// One message a line, in place of the stream; - for standard input. A binary message is the
    /// whole file
    file: Option<PathBuf>,
}

pub fn run(args: &Args) -> anyhow::Result<Outcome> {
    let ((_, chosen), runtime) = (args.pipelines.load()?, super::runtime()?);
    if args.file.is_some() && chosen.len() > 1 {
        bail!(Usage(
            "a file is for one pipeline: name it with --pipeline".into()
        ));
    }
    let mut trials = Vec::new();
    for pipeline in &chosen {
        let messages = messages(args, pipeline)?;
        let (client, table) = first_table(pipeline, runtime.handle())?;
        trials.push((
            &pipeline.name,
            Trial::run(pipeline, &client, &table, &messages)?,
        ));
    }
    if args.json {
        let mut pipelines = Vec::new();
        for (name, trial) in &trials {
            pipelines.push(serde_json::to_value(Named { name, trial })?);
        }
        status::print_json(&serde_json::json!({"pipelines": pipelines}))?;
    } else {
        let unit = if args.file.is_some() {
            "line"
        } else {
            "sequence"
        };
        status::print(
            Vec::from_iter(trials.iter().map(|(name, trial)| text(name, trial, unit)))
                .join("\n")
                .trim_end(),
        )?;
    }
    Ok(Outcome::wrong_if(
        trials
            .iter()
            .any(|(_, trial)| !trial.dead_letters.is_empty()),
    ))
}

#[derive(serde::Serialize)]
struct Named<'a> {
    name: &'a str,
    #[serde(flatten)]
    trial: &'a Trial,
}

fn messages(args: &Args, pipeline: &config::Pipeline) -> anyhow::Result<Vec<jetstream::Stored>> {
    let last = args.last.map(|last| last as usize);
    if let Some(file) = &args.file {
        let mut messages = sample::from_file(file, &pipeline.clickhouse.decode, &args.subject)?;
        return Ok(messages.split_off(messages.len().saturating_sub(last.unwrap_or(usize::MAX))));
    }
    let read = jetstream::connector(&pipeline.nats)().and_then(|mut link| {
        sample::newest(&mut *link, &pipeline.nats, last.unwrap_or(DEFAULT_MESSAGES))
    });
    read.map_err(|error| with_fix(&error.message, error.fix.as_deref()))
}

/// The table as the first server that answers has it.
fn first_table(
    pipeline: &config::Pipeline,
    runtime: &tokio::runtime::Handle,
) -> anyhow::Result<(Client, Table)> {
    let mut failure = None::<clickhouse::Error>;
    for client in Client::new(&pipeline.clickhouse, runtime.clone())
        .into_iter()
        .filter(|_| !pipeline.clickhouse.table.is_empty())
    {
        match client.describe() {
            Ok(table) => return Ok((client, table)),
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    Err(match failure {
        Some(error) => with_fix(&error.message, error.fix.as_deref()),
        None => {
            Usage("a preview needs the table's columns: set clickhouse.sink_table".into()).into()
        }
    })
}

pub fn with_fix(message: &str, fix: Option<&str>) -> anyhow::Error {
    anyhow::anyhow!(
        "{}{}",
        message.trim_end_matches('.'),
        fix.map(|fix| format!(". {fix}")).unwrap_or_default()
    )
}

fn text(name: &str, trial: &Trial, unit: &str) -> String {
    let rows = trial.table_rows;
    let mut text = format!(
        "{name}: {} would become {}, {} and {} filtered\n",
        count(trial.messages, "message"),
        count(rows, "row"),
        count(trial.dead_letters.len() as u64, "dead letter"),
        trial.filtered_messages
    );
    if rows > 0 {
        let _ = write!(text, "\n{}", table(trial));
    }
    if rows > trial.rows.len() as u64 {
        let _ = writeln!(text, "  and {} more", rows - trial.rows.len() as u64);
    }
    let mut section = |title: &str, lines: Vec<String>| {
        if !lines.is_empty() {
            let _ = writeln!(text, "\n{title}");
            lines
                .iter()
                .for_each(|line| _ = writeln!(text, "  {}", printable(line)));
        }
    };
    let letters = trial
        .dead_letters
        .iter()
        .map(|letter| format!("{unit} {}: {}", letter.sequence, letter.reason));
    section("Warnings", trial.warnings.clone());
    section("Dead letters", letters.collect());
    let split = trial.unmatched_split.iter().map(|split| {
        let messages = count(split.rows, "message");
        format!(
            "decode.split finds nothing at {} in {messages}{}",
            split.path,
            split.hint()
        )
    });
    section(
        "Missing values",
        split
            .chain(trial.missing.iter().map(|missing| missing.sentence(rows)))
            .collect(),
    );
    let unused = trial.unused_fields.iter().flat_map(|field| {
        [
            format!("{}: {}", field.column, field.path),
            format!("  {};", field.alter),
        ]
    });
    section(
        "Fields that no column takes, each with its line for clickhouse.columns",
        unused.collect(),
    );
    text
}

/// The envelope's columns are left out unless there are no others, since no config decides them.
fn table(trial: &Trial) -> String {
    let is_shown = |name: &String| !name.starts_with("nats_") || name == "nats_sequence";
    let cell = |value: &str| match printable(value) {
        text if text.chars().count() > MAX_CELL_CHARS => {
            text.chars().take(MAX_CELL_CHARS - 1).chain(['…']).collect()
        }
        text => text.to_string(),
    };
    let mut lines = vec![String::new(); trial.rows.len() + 1];
    for (index, name) in trial
        .columns
        .iter()
        .enumerate()
        .filter(|(_, name)| is_shown(name))
    {
        let values = trial
            .rows
            .iter()
            .map(|row| row.get(index).and_then(Option::as_deref).unwrap_or("NULL"));
        let cells: Vec<String> = [name.as_str()]
            .into_iter()
            .chain(values)
            .map(cell)
            .collect();
        let width = cells
            .iter()
            .map(|cell| cell.chars().count())
            .max()
            .unwrap_or(0);
        lines
            .iter_mut()
            .zip(cells)
            .for_each(|(line, cell)| _ = write!(line, "  {cell:width$}"));
    }
    lines
        .iter()
        .map(|line| format!("{}\n", line.trim_end()))
        .collect()
}
