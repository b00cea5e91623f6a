//! Runs that are told by hand, and so mean the same whatever becomes of the models.
//!
//! `SPOOL_TELL=1 scripts/test NAME -- --nocapture` tells one.

mod blank;
mod copies;
mod disk_calls;
mod evidence;
mod found;
mod live;
mod oracle;
mod rare;
mod unread;

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::faults::Mishap;
use super::setup::{ROOMY, Setup};
use super::stage::DIR;
use super::world::World;
use crate::flusher::Ledger;
use crate::jetstream::Retention;

const SEEDS: std::ops::Range<u64> = 0..30;

fn checkpoint() -> PathBuf {
    Path::new(DIR).join("checkpoint")
}

/// A limits stream, room for everything, small batches and no bad row.
fn roomy(setup: &mut Setup) {
    (setup.stream.retention, setup.segments) = (Retention::Limits, ROOMY);
    (setup.mix.bad, setup.batch_rows) = (0, Some(5));
}

fn exactly_once(setup: &mut Setup) {
    roomy(setup);
    setup.shape.has_identity = true;
}

impl World {
    fn ledger_shows(&self, holds: impl Fn(&Ledger) -> bool) -> bool {
        self.daemon
            .as_ref()
            .and_then(|daemon| daemon.flusher.ledger())
            .is_some_and(holds)
    }

    /// Publishes, and stops as soon as all is delivered. That is long before it has settled.
    fn deliver(&mut self, count: u64) {
        self.publish(count);
        self.step_until(|world| {
            let is_drained = world
                .daemon
                .as_ref()
                .is_some_and(|daemon| daemon.flusher.is_drained());
            is_drained && world.requests.is_empty() && world.nats().is_all_taken()
        });
    }

    /// Publishes, and stops as soon as all is in the log. None of it is delivered.
    fn spool(&mut self, count: u64) {
        self.clickhouse().is_box_cut_off = true;
        self.publish(count);
        self.step_until(|world| world.nats().is_all_taken());
        self.clickhouse().is_box_cut_off = false;
    }

    /// Publishes, and lets intake run alone, so that no checkpoint names what it appends.
    fn take_in(&mut self, count: u64) {
        self.publish(count);
        (0..10).for_each(|_| self.tick(Duration::from_millis(100), 2, 0));
    }

    fn kill_and_delete_segments(&mut self) {
        self.daemon = None;
        self.happened.insert(Mishap::SegmentDamage);
        for segment in self.segments_in(Path::new(DIR)) {
            self.harm_segment(&segment, None);
        }
    }

    /// ClickHouse dies, and comes back without these rows.
    fn crash_clickhouse(&mut self, is_lost: impl Fn(usize) -> bool) {
        self.clickhouse().lose_rows(is_lost);
        self.clickhouse().restart(0);
    }

    fn verdict(mut self) -> Result<(), String> {
        self.calm().and_then(|()| super::oracle::judge(&self))
    }
}
