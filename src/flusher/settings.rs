//! What a flusher is made from.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use spool_wal::{Disk, Limits};

use super::pace::Limit;
use crate::clickhouse::Server;
use crate::clock::Clock;
use crate::config::{CatchUp, Decode, DropRule, OnFull};
use crate::event::Observer;
use crate::handoff::Handoff;
use crate::jetstream::Connector;

/// No batch is larger. The looks take no more at once.
pub const MAX_BATCH_ROWS: u64 = 200_000;

#[derive(Debug, Clone)]
pub struct Settings {
    pub dir: PathBuf,
    /// What the log may take. A reload can make it differ from what the log was made with.
    pub log_bytes: u64,
    pub dead_limits: Limits,
    pub batch: Limit,
    pub batch_interval: Duration,
    pub catch_up: CatchUp,
    pub retain: Duration,
    pub on_full: OnFull,
    pub rules: Vec<DropRule>,
    pub decode: Decode,
    /// It drains a copy of a spool, whose rows another copy may have delivered, and someone waits
    /// for it to end.
    pub is_draining: bool,
}

/// Reads the spool's id, which intake keeps in the log.
pub type SpoolId = Box<dyn Fn() -> spool_wal::Result<u64> + Send>;

pub struct Parts {
    pub disk: Arc<dyn Disk>,
    pub handoff: Arc<Handoff>,
    /// None at all if ClickHouse is switched off.
    pub servers: Vec<Box<dyn Server + Send>>,
    pub connector: Option<Connector>,
    pub spool_id: SpoolId,
    pub observer: Arc<dyn Observer>,
    pub clock: Clock,
    pub random: fastrand::Rng,
}
