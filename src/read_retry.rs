//! Waiting out a read error, and going on past a page that stays unreadable.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use spool_wal::{Disk, Error, Result, Unreadable};

use crate::event::{Event, Observer};

/// Longer than a card or a USB bridge takes to reset. Being wrong costs little: the rows are taken
/// back.
pub const SEGMENT_PATIENCE: Duration = Duration::from_secs(30);
/// A checkpoint that has been replaced is no use when it reads again, so it gets longer.
pub const CHECKPOINT_PATIENCE: Duration = Duration::from_mins(2);

/// What one side of a pipeline knows of its last read error.
#[derive(Default)]
pub enum ReadRetry {
    #[default]
    None,
    /// The error named this file.
    File(PathBuf),
    /// This page of it has failed every try since then.
    Page(Unreadable, Instant),
}

impl ReadRetry {
    pub fn note(&mut self, error: &Error) {
        if let (Self::None, Some(file)) = (&self, error.unreadable_file()) {
            *self = Self::File(file.to_owned());
        }
    }

    /// Fails until the page reads, or has been set aside. Trying that one page spares the disk a
    /// whole recovery.
    pub fn check(&mut self, disk: &dyn Disk, now: Instant, observer: &dyn Observer) -> Result<()> {
        if let Self::File(file) = self {
            *self = Unreadable::find(disk, file)?.map_or(Self::None, |page| Self::Page(page, now));
        }
        let Self::Page(page, since) = self else {
            return Ok(());
        };
        if let Err(error) = page.retry(disk) {
            let patience = if page.is_in_checkpoint() {
                CHECKPOINT_PATIENCE
            } else {
                SEGMENT_PATIENCE
            };
            let Some(file) = error.unreadable_file().filter(|_| now >= *since + patience) else {
                return Err(error);
            };
            let Some(bytes) = page.set_aside(disk)? else {
                return Err(error);
            };
            observer.observe(Event::Damage(&format!(
                "bytes {} to {} of {} have been unreadable for {}: setting them aside, and going on",
                bytes.start,
                bytes.end - 1,
                file.display(),
                humantime::format_duration(patience)
            )));
        }
        *self = Self::None;
        Ok(())
    }
}

/// When to see whether bytes that were set aside read again. A bad sector can hold a read up for
/// seconds, so the looks grow rarer.
pub struct Rereads {
    first: Option<Instant>,
    next: Instant,
}

impl Rereads {
    pub fn new(now: Instant) -> Self {
        Self {
            first: None,
            next: now,
        }
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.next <= now
    }

    pub fn has_looked(&self) -> bool {
        self.first.is_some()
    }

    /// They still do not read.
    pub fn put_off(&mut self, now: Instant) {
        let waited = now.saturating_duration_since(*self.first.get_or_insert(now));
        self.next = now + (waited / 4).clamp(Duration::from_secs(10), Duration::from_mins(10));
    }
}
