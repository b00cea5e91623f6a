//! Changing a spool from a command: through the daemon if there is one, else by holding the lock
//! ourselves.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use parking_lot::Mutex;
use spool_wal::{FileSystem, Lock};

use super::say;
use super::target::require_table;
use crate::config::{self, Config};
use crate::event::{Condition, Event, Observer, Side, State};
use crate::flusher::{Flusher, Request, Snapshot};
use crate::pipeline::{Assembly, Mailbox, Reach};
use crate::read_retry::{CHECKPOINT_PATIENCE, ReadRetry};

/// How long a command waits while nothing moves.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long it waits for a read, which is long enough for any page to be set aside.
const READ_PATIENCE: Duration = CHECKPOINT_PATIENCE.saturating_add(PATIENCE);
const POLL: Duration = Duration::from_millis(20);

pub fn lock(config: &Config, command: &str) -> spool_wal::Result<Lock> {
    Lock::take(
        &config.dir,
        &format!("`spool {command}` (process {})", std::process::id()),
    )
}

/// A row that one command is about to send looks missing to another, so only one may send rows
/// again.
pub fn lock_repairs(pipeline: &config::Pipeline, command: &str) -> anyhow::Result<Lock> {
    let holder = format!("`spool {command}` (process {})", std::process::id());
    Lock::take(&pipeline.dir.join("requests"), &holder).map_err(|error| match error {
        spool_wal::Error::Locked { holder, .. } => {
            anyhow!("{holder} is at work already: wait for it")
        }
        error => anyhow!("{error}. Run this as the daemon's user, or set another spool.dir."),
    })
}

pub fn snapshot(pipeline: &config::Pipeline) -> spool_wal::Result<Snapshot> {
    Snapshot::read(Arc::new(FileSystem), &pipeline.dir)
}

/// Does `read` as the daemon would: it waits out a read error, and sets aside a page that stays
/// unreadable.
pub fn patiently<T>(_: &Lock, read: impl Fn() -> anyhow::Result<T>) -> anyhow::Result<T> {
    let (mut retry, mut troubled_since) = (ReadRetry::default(), None);
    loop {
        let checked = retry.check(&FileSystem, Instant::now(), &Watcher::default());
        let error = match checked.map_err(anyhow::Error::from).and_then(|()| read()) {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        match error.downcast_ref::<spool_wal::Error>() {
            Some(cause) if cause.unreadable_file().is_some() => retry.note(cause),
            _ => return Err(error),
        }
        let since = troubled_since.get_or_insert_with(|| {
            say(&format!("{error}; trying again"));
            Instant::now()
        });
        if since.elapsed() > READ_PATIENCE {
            return Err(error);
        }
        std::thread::sleep(Duration::from_secs(1));
    }
}

/// A flusher that a command drives itself.
pub struct OwnFlusher {
    pub flusher: Flusher,
    watcher: Arc<Watcher>,
    troubled_since: Option<Instant>,
}

#[derive(Default)]
struct Watcher {
    condition: Mutex<Condition>,
}

impl Observer for Watcher {
    fn observe(&self, event: Event<'_>) {
        match event {
            Event::Condition(Side::Flusher, now) => self.condition.lock().clone_from(now),
            Event::Remark(sentence) | Event::Damage(sentence) => say(sentence),
            _ => {}
        }
    }
}

impl OwnFlusher {
    pub fn new(
        lock: &Lock,
        config: &Config,
        pipeline: &config::Pipeline,
        reach: Reach<'_>,
    ) -> anyhow::Result<Self> {
        if !matches!(reach, Reach::Nothing) {
            require_table(pipeline, "send to")?;
        }
        let watcher = Arc::new(Watcher::default());
        let assembly = Assembly::new(config, pipeline, watcher.clone());
        patiently(lock, || Ok(assembly.recover_log()?))?;
        Ok(Self {
            flusher: assembly.flusher(reach),
            watcher,
            troubled_since: None,
        })
    }

    /// Fails if the pipeline pauses, or stays cut off.
    pub fn step(&mut self) -> anyhow::Result<()> {
        let wait = self.flusher.step();
        let Condition { state, reason, fix } = self.watcher.condition.lock().clone();
        let (reason, fix) = (reason.unwrap_or_default(), fix.unwrap_or_default());
        let (state, patience) = if self.flusher.is_waiting_to_read() {
            (State::CutOff, READ_PATIENCE)
        } else {
            (state, PATIENCE)
        };
        match (state, self.troubled_since) {
            (State::Paused, _) => bail!("{}. {fix}", reason.trim_end_matches('.')),
            (State::CutOff, Some(since)) if since.elapsed() > patience => {
                bail!("{reason}. Nothing is lost: run this again later.")
            }
            (State::CutOff, None) => {
                say(&format!("{reason}; trying again"));
                self.troubled_since = Some(Instant::now());
            }
            (State::CutOff, _) => {}
            _ => self.troubled_since = None,
        }
        std::thread::sleep(wait.min(POLL));
        Ok(())
    }
}

/// Has requests served, one after another.
pub struct Errand<'a> {
    command: &'a str,
    config: &'a Config,
    pipeline: &'a config::Pipeline,
    reach: Reach<'a>,
    mailbox: Mailbox,
    own: Option<(OwnFlusher, Lock)>,
}

impl<'a> Errand<'a> {
    pub fn new(
        command: &'a str,
        config: &'a Config,
        pipeline: &'a config::Pipeline,
        reach: Reach<'a>,
    ) -> Self {
        Self {
            command,
            config,
            pipeline,
            reach,
            mailbox: Mailbox::new(&pipeline.dir),
            own: None,
        }
    }

    /// Returns once `request` is done.
    pub fn ask(&mut self, request: &Request) -> anyhow::Result<()> {
        let mut ledger = snapshot(self.pipeline)?.ledger;
        let id = self
            .mailbox
            .next_id(ledger.last_repair)
            .context("cannot list the requests")?;
        if !self.try_to_hold()? {
            self.mailbox
                .post(id, request)
                .context("cannot leave a request for the daemon")?;
            let (mut moved, mut looked) = (Instant::now(), Instant::now());
            while !self.try_to_hold()? {
                if !self
                    .mailbox
                    .waiting()
                    .context("cannot list the requests")?
                    .contains(&id)
                {
                    ensure!(
                        !self.mailbox.take_refusal(id),
                        "the daemon does not understand this request. Restart it, so that it is of the same release."
                    );
                    return Ok(());
                }
                std::thread::sleep(POLL);
                if looked.elapsed() > Duration::from_secs(1) {
                    looked = Instant::now();
                    if std::mem::replace(&mut ledger, snapshot(self.pipeline)?.ledger) != ledger {
                        moved = looked;
                    }
                }
                if moved.elapsed() > PATIENCE {
                    self.mailbox.withdraw(id);
                    bail!(
                        "the daemon is not getting on with this. `spool inspect` says why; what it has begun, it will finish."
                    );
                }
            }
            self.mailbox.withdraw(id);
        }
        let Some((own, _)) = &mut self.own else {
            return Ok(());
        };
        while !own.flusher.serve(id, request) {
            own.step()?;
        }
        Ok(())
    }

    fn try_to_hold(&mut self) -> anyhow::Result<bool> {
        if self.own.is_none() {
            self.own = match lock(self.config, self.command) {
                Ok(lock) => Some((
                    OwnFlusher::new(&lock, self.config, self.pipeline, self.reach)?,
                    lock,
                )),
                Err(spool_wal::Error::Locked { .. }) => None,
                Err(error) => return Err(error.into()),
            };
        }
        Ok(self.own.is_some())
    }
}

impl Drop for OwnFlusher {
    fn drop(&mut self) {
        self.flusher.stop();
    }
}
