//! `spool run`: the daemon.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use sd_notify::NotifyState;
use spool_wal::Lock;
use tokio::signal::unix::{SignalKind, signal};

use super::target::ConfigFile;
use super::{Outcome, check, holder};
use crate::config::Config;
use crate::pipeline::{self, Assembly, Pipeline};
use crate::status::{self, Board};

/// Whatever has not ended by then is as safe to abandon as it is to kill.
const STOP_PATIENCE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    file: ConfigFile,
    /// Take each consumer even if another spool owns it
    #[arg(long)]
    take_over: bool,
    /// How log lines are written
    #[arg(long, value_enum, default_value = "text", env = "SPOOL_LOG_FORMAT", ignore_case = true)]
    log_format: LogFormat,
    /// The least that is logged: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info", env = "SPOOL_LOG_LEVEL")]
    log_level: tracing::Level,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

pub fn run(args: &Args) -> anyhow::Result<Outcome> {
    let config = args.file.load()?;
    let _logging = status::init_logging(args.log_format == LogFormat::Json, args.log_level)?;
    let runtime = super::runtime()?;
    let _context = runtime.enter();
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let mut stop = std::pin::pin!(stop);
    let Some(lock) = runtime.block_on(async {
        tokio::select! {
            lock = lock(&config) => lock.map(Some),
            () = &mut stop => Ok(None),
        }
    })?
    else {
        return Ok(Outcome::Fine);
    };

    tracing::info!("spool {} runs in {}", env!("CARGO_PKG_VERSION"), config.dir.display());
    config.notices.iter().for_each(|notice| tracing::info!("{notice}"));
    for finding in check::disk_findings(&config) {
        tracing::warn!("{}. {}", finding.message, finding.fix.unwrap_or_default());
    }
    let board = Board::new(&config.dir, pipeline::history_bytes(&config));
    let mut pipelines = Vec::new();
    for pipeline in &config.pipelines {
        let monitor = board.monitor(&pipeline.name, pipeline.share_bytes);
        let assembly = Assembly::new(&config, pipeline, monitor.clone());
        let running =
            Pipeline::start(assembly, args.take_over, runtime.handle()).context("cannot start a thread")?;
        monitor.attach(running.facts());
        pipelines.push(running);
    }
    let orphans = check::orphans(&config);
    for (name, facts) in &orphans {
        let rows = status::count(facts.backlog_rows + facts.dead_rows, "row");
        tracing::warn!(
            "pipeline {name} is not in the config, and holds {rows}. Put it back until it has drained."
        );
    }
    board.orphans(orphans);
    let pipelines = Arc::new(pipelines);
    let watched = pipelines.clone();
    board.set_health(Box::new(move || watched.iter().all(Pipeline::is_working)));
    board.serve(config.listen, runtime.handle());
    let _ = sd_notify::notify(&[NotifyState::Ready]);

    // On the runtime's own thread, so that the notices also end if that hangs.
    let watchdog = runtime.spawn(watch(pipelines.clone()));
    let has_failed = runtime.block_on(async {
        tokio::select! {
            () = stop => false,
            _ = watchdog => true,
        }
    });

    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    pipelines.iter().for_each(Pipeline::ask_to_stop);
    let deadline = Instant::now() + STOP_PATIENCE;
    while !pipelines.iter().all(Pipeline::has_stopped) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
    board.close();
    // A thread may still be writing, so only the end of the process may give up the lock.
    std::mem::forget(lock);
    runtime.shutdown_background();
    anyhow::ensure!(
        !has_failed,
        "a thread has died or hangs; nothing is lost, and a restart will go on from here"
    );
    tracing::info!("stopped");
    Ok(Outcome::Fine)
}

/// A disk that is too full for a new directory is waited for, like any other full disk.
async fn lock(config: &Config) -> anyhow::Result<Lock> {
    let mut has_warned = false;
    loop {
        match holder::lock(config, "run") {
            Err(spool_wal::Error::Io { cause, .. }) if cause.kind() == std::io::ErrorKind::StorageFull => {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!(
                        "the disk is too full to create {}: waiting for room",
                        config.dir.display()
                    );
                    let _ = sd_notify::notify(&[NotifyState::Ready]);
                }
                let _ = sd_notify::notify(&[NotifyState::Watchdog]);
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            Err(error @ spool_wal::Error::Locked { .. }) => {
                anyhow::bail!("{error}. Stop that one, or set another spool.dir.")
            }
            Err(error) => anyhow::bail!("{error}. Give this user the directory, or set another spool.dir."),
            Ok(lock) => return Ok(lock),
        }
    }
}

/// Tells systemd that we work for as long as we do, and then returns.
async fn watch(pipelines: Arc<Vec<Pipeline>>) {
    const LONGEST_INTERVAL: Duration = Duration::from_secs(5);
    let interval =
        sd_notify::watchdog_enabled().map_or(LONGEST_INTERVAL, |limit| LONGEST_INTERVAL.min(limit / 3));
    while pipelines.iter().all(Pipeline::is_working) {
        let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(interval).await;
    }
}
