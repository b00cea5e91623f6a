//! Request files: how a command reaches the holder of the lock. The holder deletes each when it is
//! done.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use spool_wal::{Disk, FileSystem};

use crate::flusher::{Flusher, Request};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const MAX_REQUEST_BYTES: u64 = 4 << 20;
const MAX_OPEN_REQUESTS: usize = 16;

pub struct Mailbox {
    dir: PathBuf,
    open: Vec<(u64, Request)>,
    next_poll: Instant,
}

impl Mailbox {
    pub fn new(pipeline_dir: &Path) -> Self {
        Self {
            dir: pipeline_dir.join("requests"),
            open: Vec::new(),
            next_poll: Instant::now(),
        }
    }

    fn path(&self, id: u64) -> PathBuf {
        self.dir.join(format!("{id:020}.json"))
    }

    fn refusal_path(&self, id: u64) -> PathBuf {
        self.path(id).with_extension("refused")
    }

    /// Whether the holder did not understand a request that no longer waits. It says so once.
    pub fn take_refusal(&self, id: u64) -> bool {
        std::fs::remove_file(self.refusal_path(id)).is_ok()
    }

    /// The requests that wait, oldest first.
    pub fn waiting(&self) -> io::Result<Vec<u64>> {
        let files = FileSystem.list(&self.dir)?;
        let mut ids: Vec<u64> = files
            .iter()
            .filter(|(_, bytes)| *bytes <= MAX_REQUEST_BYTES)
            .filter_map(|(name, _)| {
                name.strip_suffix(".json")
                    .filter(|id| id.len() == 20)?
                    .parse()
                    .ok()
            })
            .collect();
        ids.sort_unstable();
        Ok(ids)
    }

    /// An id above every one that waits and above `last_served`, even if the clock has been set
    /// back.
    pub fn next_id(&self, last_served: u64) -> io::Result<u64> {
        let now = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_nanos() as u64;
        let highest = self
            .waiting()?
            .pop()
            .map_or(last_served, |last| last_served.max(last));
        Ok(now.max(highest.saturating_add(1)))
    }

    pub fn post(&self, id: u64, request: &Request) -> io::Result<()> {
        let draft = self.path(id).with_extension("draft");
        let written = FileSystem::create_file(&draft)
            .and_then(|mut file| file.write_all(&serde_json::to_vec(request)?));
        written
            .and_then(|()| std::fs::rename(&draft, self.path(id)))
            .inspect_err(|_| drop(std::fs::remove_file(&draft)))
    }

    pub fn withdraw(&self, id: u64) {
        let _ = std::fs::remove_file(self.path(id));
    }

    /// Lets `flusher` act on what waits. Returns whether a request was finished, which
    /// `on_done` learns before the command does.
    pub fn serve(&mut self, flusher: &mut Flusher, on_done: impl FnOnce(&Flusher)) -> bool {
        if self.next_poll <= Instant::now() {
            self.next_poll = Instant::now() + POLL_INTERVAL;
            self.read();
        }
        let mut is_repairing = false;
        let done = self.open.iter().position(|(id, request)| {
            // Repairs are told apart by their ids, and so must be served in order.
            let must_wait = matches!(request, Request::Repair { .. })
                && std::mem::replace(&mut is_repairing, true);
            !must_wait && flusher.serve(*id, request)
        });
        let Some((id, _)) = done.map(|index| self.open.remove(index)) else {
            return false;
        };
        on_done(flusher);
        self.withdraw(id);
        true
    }

    fn read(&mut self) {
        // A listing that fails withdraws nothing.
        let Ok(waiting) = self.waiting() else { return };
        let mut known = std::mem::take(&mut self.open);
        for id in waiting.into_iter().take(MAX_OPEN_REQUESTS) {
            if let Some(index) = known.iter().position(|(known, _)| *known == id) {
                self.open.push(known.swap_remove(index));
            } else if let Ok(bytes) = std::fs::read(self.path(id)) {
                match serde_json::from_slice(&bytes) {
                    Ok(request) => self.open.push((id, request)),
                    Err(error) => {
                        tracing::warn!("refusing the request {}: {error}", self.path(id).display());
                        let _ = std::fs::rename(self.path(id), self.refusal_path(id));
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_of_a_later_release_is_refused_and_not_taken_for_done() {
        let dir = tempfile::tempdir().unwrap();
        let mut mailbox = Mailbox::new(dir.path());
        mailbox.post(1, &Request::EndRepairs).unwrap();
        std::fs::write(mailbox.path(2), r#"{"unheard_of":{}}"#).unwrap();
        mailbox.read();
        assert_eq!(mailbox.waiting().unwrap(), [1]);
        assert_eq!([1, 2].map(|id| mailbox.take_refusal(id)), [false, true]);
    }
}
