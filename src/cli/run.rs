//! `spool run`: the daemon.

use std::pin::Pin;
use std::time::Duration;

use sd_notify::NotifyState;
use spool_wal::Lock;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::target::ConfigFile;
use super::{Outcome, check, holder};
use crate::config::Config;
use crate::daemon::Daemon;
use crate::{memory, status};

/// While a reload is being carried out.
const RELOAD_POLL: Duration = Duration::from_millis(10);
const GIVE_BACK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    file: ConfigFile,
    /// Take each consumer even if another spool owns it
    #[arg(long)]
    take_over: bool,
    /// How log lines are written
    #[arg(
        long,
        value_enum,
        default_value = "text",
        env = "SPOOL_LOG_FORMAT",
        ignore_case = true
    )]
    log_format: LogFormat,
    /// The least that is logged: error, warn, info or debug
    #[arg(
        long,
        value_name = "LEVEL",
        default_value = "info",
        env = "SPOOL_LOG_LEVEL"
    )]
    log_level: tracing::Level,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

pub fn run(args: &Args) -> anyhow::Result<Outcome> {
    memory::set_up_allocator();
    let config = args.file.load()?;
    let _logging = status::init_logging(args.log_format == LogFormat::Json, args.log_level)?;
    let runtime = super::runtime()?;
    let _context = runtime.enter();
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let hangup = signal(SignalKind::hangup())?;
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

    tracing::info!(
        "spool {} runs in {}",
        env!("CARGO_PKG_VERSION"),
        config.dir.display()
    );
    config
        .notices
        .iter()
        .for_each(|notice| tracing::info!("{notice}"));
    for finding in check::disk_findings(&config) {
        tracing::warn!("{}. {}", finding.message, finding.fix.unwrap_or_default());
    }
    let file = std::path::absolute(args.file.path())?;
    let mut daemon = Daemon::start(file, config, args.take_over, runtime.handle())?;
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    runtime.spawn(give_back_memory());
    let ended = runtime.block_on(serve(&mut daemon, stop, hangup));

    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    daemon.stop();
    // A thread may still be writing, so only the end of the process may give up the lock.
    std::mem::forget(lock);
    runtime.shutdown_background();
    ended?;
    tracing::info!("stopped");
    Ok(Outcome::Fine)
}

/// Reloads at each `hangup`, until `stop` or until a thread fails.
async fn serve(
    daemon: &mut Daemon,
    mut stop: Pin<&mut impl Future>,
    mut hangup: Signal,
) -> anyhow::Result<()> {
    // On the runtime's own thread, so that the notices also end if that hangs.
    let mut watchdog = tokio::spawn(watch(daemon.health()));
    loop {
        let is_in_line = daemon.follow_config()?;
        tokio::select! {
            _ = &mut stop => return Ok(()),
            _ = &mut watchdog => {
                anyhow::bail!("a thread has died or hangs; nothing is lost, and a restart will go on from here")
            }
            _ = hangup.recv() => daemon.reload(),
            () = tokio::time::sleep(RELOAD_POLL), if !is_in_line => {}
        }
    }
}

async fn give_back_memory() {
    loop {
        tokio::time::sleep(GIVE_BACK_INTERVAL).await;
        memory::give_back();
    }
}

/// A disk that is too full for a new directory is waited for, like any other full disk.
async fn lock(config: &Config) -> anyhow::Result<Lock> {
    let mut has_warned = false;
    loop {
        match holder::lock(config, "run") {
            Err(spool_wal::Error::Io { cause, .. })
                if cause.kind() == std::io::ErrorKind::StorageFull =>
            {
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
            Err(error) => {
                anyhow::bail!("{error}. Give this user the directory, or set another spool.dir.")
            }
            Ok(lock) => return Ok(lock),
        }
    }
}

/// Tells systemd that we work for as long as we do, and then returns.
async fn watch(is_healthy: impl Fn() -> bool) {
    const LONGEST_INTERVAL: Duration = Duration::from_secs(5);
    let interval = sd_notify::watchdog_enabled()
        .map_or(LONGEST_INTERVAL, |limit| LONGEST_INTERVAL.min(limit / 3));
    while is_healthy() {
        let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(interval).await;
    }
}
