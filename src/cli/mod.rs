//! The command line. Exit 0: fine. 1: it failed, or found something wrong. 2: bad usage or config.

mod check;
mod dead;
mod drain;
mod dump;
mod fleet;
mod holder;
mod init;
mod inspect;
mod manuals;
mod preview;
mod range;
mod reload;
mod replay;
mod run;
mod sample;
mod starter;
mod target;
mod trial;
mod verify;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::{clickhouse, config, jetstream, status};

/// Moves messages from NATS JetStream to ClickHouse through a write-ahead log, and loses none.
#[derive(Parser)]
#[command(
    name = "spool",
    version,
    after_help = "Exit codes: 0 fine, 1 failed or found something wrong, 2 bad usage or config."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon
    Run(run::Args),
    /// Have the daemon read its config again, and say what has changed
    Reload(reload::Args),
    /// Write a commented config, and print the SQL of a table for it
    Init(init::Args),
    /// Try the config, the disk and both servers, without consuming or storing anything
    Check(check::Args),
    /// Show the rows that the config would make of the stream's last messages, or of a file
    Preview(preview::Args),
    /// Show whether the rows are safe, what the spool holds, and why
    Inspect(inspect::Args),
    /// Show every box that reports to ClickHouse, worst first
    Fleet(fleet::Args),
    /// Print the waiting rows, or the dead letters, as JSON Lines
    Dump(dump::Args),
    /// List, send again or discard the rows that the table refused
    #[command(subcommand)]
    Dead(dead::Command),
    /// Move the batch that a pipeline is paused on to the dead letters
    Skip(target::Pipelines),
    /// Compare what this spool has delivered with the table, and send what is missing if asked
    Verify(verify::Args),
    /// Send those of the stream's messages that the table lacks
    Replay(replay::Args),
    /// Deliver what a spool directory holds, without NATS, and print the last offset
    Drain(drain::DrainArgs),
    /// Free rows that were drained from a copy of the directory
    Release(drain::ReleaseArgs),
    #[command(hide = true)]
    WriteManuals(manuals::Args),
    #[command(name = status::STORE_COMMAND, hide = true)]
    Store(status::StoreArgs),
}

/// How a command that ran to its end came out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Fine,
    FoundWrong,
}

impl Outcome {
    fn wrong_if(is_wrong: bool) -> Self {
        if is_wrong {
            Self::FoundWrong
        } else {
            Self::Fine
        }
    }
}

/// A mistake in the arguments that the parser cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);

pub fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Run(args) => run::run(&args),
        Command::Reload(args) => reload::run(&args),
        Command::Fleet(args) => fleet::run(&args),
        Command::Replay(args) => replay::run(&args),
        Command::Init(args) => init::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Preview(args) => preview::run(&args),
        Command::Inspect(args) => inspect::run(&args),
        Command::Dump(args) => dump::run(&args),
        Command::Dead(command) => dead::run(&command),
        Command::Skip(args) => dead::skip(&args),
        Command::Verify(args) => verify::run(&args),
        Command::Drain(args) => drain::drain(&args),
        Command::Release(args) => drain::release(&args),
        Command::WriteManuals(args) => manuals::run(&args),
        Command::Store(args) => status::run_store(&args),
    };
    match result {
        Ok(Outcome::Fine) => ExitCode::SUCCESS,
        Ok(Outcome::FoundWrong) => ExitCode::FAILURE,
        Err(error) => {
            say(&format!("error: {}", explain(&error)));
            ExitCode::from(if error.is::<config::Error>() || error.is::<Usage>() {
                2
            } else {
                1
            })
        }
    }
}

/// Its causes, and the next step if a server's error names one.
fn explain(error: &anyhow::Error) -> String {
    let of_clickhouse = error
        .downcast_ref::<clickhouse::Error>()
        .and_then(|error| error.fix.as_deref());
    let of_nats = error
        .downcast_ref::<jetstream::Error>()
        .and_then(|error| error.fix.as_deref());
    match of_clickhouse.or(of_nats) {
        Some(fix) => format!("{error:#}. {fix}"),
        None => format!("{error:#}"),
    }
}

/// One line to standard error, which may be closed.
fn say(line: &str) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "{}", status::printable(line));
}

/// For HTTP, signals and the status listener. The data path has threads of its own.
fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .max_blocking_threads(8)
        .enable_all()
        .build()
}
