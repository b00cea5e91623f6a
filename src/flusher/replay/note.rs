//! What a replay leaves for the next, in case it is killed: the insert that it may have left
//! running.
//!
//! Without it the next run could look for those rows before they land, and send them again.

use std::io::{ErrorKind, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use spool_wal::FileSystem;

use super::Progress;
use super::target::Target;
use crate::clickhouse::{Class, Error, Server, Token};
use crate::flusher::extent::Rules;
use crate::flusher::verify::patiently;

/// What a process has written to a socket is still sent after its death. The server knows of it
/// only then.
const ON_ITS_WAY: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(200);

pub struct Note {
    path: PathBuf,
    stored: Stored,
    /// What the server's clock said, in seconds since 1970, and when.
    server_time: (i64, Instant),
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Stored {
    /// With the server's time just before it was sent.
    insert: Option<(Token, i64)>,
    /// The sequences that have been sent since a run last came to its end, and the rules that they
    /// went under.
    tried: Range<u64>,
    rules: Rules,
}

fn is_running(target: &Target, token: Token) -> Result<bool, Error> {
    match target.client.ensure_ended(token) {
        Err(error) if error.class == Class::Unsure => Ok(true),
        ended => ended.map(|()| false),
    }
}

impl Note {
    pub fn read(pipeline_dir: &Path) -> anyhow::Result<Self> {
        let path = pipeline_dir.join("requests/replay");
        let stored = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Stored::default(),
            bytes => {
                let stored = bytes.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
                let fix = "Delete it once no insert of an earlier replay can be running";
                stored.with_context(|| format!("cannot read {}. {fix}", path.display()))?
            }
        };
        Ok(Self {
            path,
            stored,
            server_time: (0, Instant::now()),
        })
    }

    pub fn has_insert(&self) -> bool {
        self.stored.insert.is_some()
    }

    pub fn has_tried(&self, sequence: u64, rules: &Rules) -> bool {
        self.stored.tried.contains(&sequence) && self.stored.rules == *rules
    }

    /// Where the server cannot be asked after it, an insert counts as running for `retain`.
    pub fn wait_for_last_insert(
        &mut self,
        target: &Target,
        retain: Duration,
        progress: &dyn Progress,
    ) -> anyhow::Result<()> {
        let pulse = patiently(|| target.client.pulse())?;
        self.server_time = (
            pulse
                .started_at
                .saturating_add_unsigned(pulse.uptime_seconds),
            Instant::now(),
        );
        let Some((token, sent_at)) = self.stored.insert else {
            return Ok(());
        };

        // Both times are in whole seconds.
        let age = Duration::from_secs(
            u64::try_from(self.server_time.0.saturating_sub(sent_at) - 1).unwrap_or(0),
        );
        let wait = if target.table.can_ask {
            ON_ITS_WAY
        } else {
            retain.max(ON_ITS_WAY)
        }
        .saturating_sub(age);
        if !wait.is_zero() {
            let wait = humantime::format_duration(wait);
            progress.remark(&format!(
                "an earlier replay may have left an insert running: waiting {wait} for it to end"
            ));
        }
        std::thread::sleep(wait);
        while target.table.can_ask && is_running(target, token)? {
            std::thread::sleep(POLL);
        }
        self.after_insert()
    }

    pub fn before_insert(
        &mut self,
        token: Token,
        sequences: Range<u64>,
        rules: Rules,
    ) -> anyhow::Result<()> {
        let Stored {
            tried,
            rules: earlier_rules,
            ..
        } = &self.stored;
        let tried = match tried.is_empty() || *earlier_rules != rules {
            true => sequences,
            false => tried.start.min(sequences.start)..tried.end.max(sequences.end),
        };
        let (seconds, then) = self.server_time;
        let insert = Some((
            token,
            seconds.saturating_add_unsigned(then.elapsed().as_secs()),
        ));
        self.stored = Stored {
            insert,
            tried,
            rules,
        };
        self.write()
    }

    /// The server has said that the insert has ended, one way or the other.
    pub fn after_insert(&mut self) -> anyhow::Result<()> {
        self.stored.insert = None;
        self.write()
    }

    pub fn remove(self) -> anyhow::Result<()> {
        match std::fs::remove_file(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.with_context(|| format!("cannot remove {}", self.path.display())),
        }
    }

    fn write(&self) -> anyhow::Result<()> {
        let draft = self.path.with_extension("draft");
        let write = || {
            let mut file = FileSystem::create_file(&draft)?;
            file.set_len(0)?;
            file.write_all(&serde_json::to_vec(&self.stored)?)?;
            file.sync_all()?;
            std::fs::rename(&draft, &self.path)?;
            std::fs::File::open(self.path.with_file_name("."))?.sync_all()
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }
}
