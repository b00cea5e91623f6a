//! `spool reload`: sends the daemon SIGHUP, and says what came of it.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use rustix::process::{Signal, kill_process};

use super::target::ConfigFile;
use super::{Outcome, say};
use crate::config;
use crate::status::{self, RunningConfig};

/// Less than systemd allows a reload.
const PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Args {
    /// The daemon's spool directory, in place of a config
    #[arg(value_name = "DIR")]
    dir: Option<PathBuf>,
    #[command(flatten)]
    file: ConfigFile,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> anyhow::Result<Outcome> {
    let dir = args
        .dir
        .clone()
        .map_or_else(|| config::spool_dir(&args.file.path()), Ok)?;
    let Some(status) = status::ask_daemon(&dir) else {
        if args.dir.is_none() {
            // A file that is broken may not say where its daemon is, and its own fault is the
            // better hint.
            args.file.load().map(drop).or_else(|error| {
                if error.is_unset_variable() {
                    Ok(())
                } else {
                    Err(error)
                }
            })?;
        }
        bail!(
            "no daemon answers in {}. Run this as its user, or start it. A change to spool.dir needs a restart.",
            dir.display()
        );
    };
    let Some(before) = status.config else {
        bail!(
            "the daemon is of release {}, which SIGHUP would end. Restart it.",
            status.version
        );
    };
    let process = super::runtime()?.block_on(async { status::daemon_process(&dir) });
    let process = process
        .context("the daemon's process cannot be seen from here. Run this in its container.")?;
    kill_process(process, Signal::HUP)
        .context("cannot signal the daemon. Run this as its user, or as root")?;

    let after = wait_for_outcome(&dir, before.reloads)?;
    if args.json {
        status::print_json(&after)?;
    } else if after.error.is_none() {
        tell(&after)?;
    }
    if let Some(error) = &after.error {
        bail!(super::Usage(format!(
            "{} The previous config is still in use.",
            status::sentence(error)
        )));
    }
    Ok(Outcome::wrong_if(!after.needs_restart.is_empty()))
}

fn wait_for_outcome(dir: &Path, earlier_reloads: u64) -> anyhow::Result<RunningConfig> {
    let began = Instant::now();
    loop {
        let config = status::ask_daemon(dir).and_then(|status| status.config);
        let is_late = began.elapsed() > PATIENCE;
        match config.filter(|config| config.reloads > earlier_reloads) {
            Some(config) if config.pending.is_empty() || config.error.is_some() || is_late => {
                return Ok(config);
            }
            None if is_late => {
                bail!("the daemon has not said what came of the reload. See its log.")
            }
            _ => std::thread::sleep(POLL + began.elapsed() / 10),
        }
    }
}

fn tell(config: &RunningConfig) -> std::io::Result<()> {
    if config.changes.is_empty() && config.needs_restart.is_empty() {
        status::print(status::printable(&format!(
            "nothing has changed: {} is read again",
            config.file
        )))?;
    }
    config
        .changes
        .iter()
        .try_for_each(|change| status::print(status::printable(change)))?;
    for key in &config.needs_restart {
        status::print(status::printable(&format!(
            "{key} keeps its old value until the daemon is restarted"
        )))?;
    }
    for name in &config.pending {
        say(&format!(
            "pipeline {name} is still waiting for a server, and follows once that request has ended"
        ));
    }
    Ok(())
}
