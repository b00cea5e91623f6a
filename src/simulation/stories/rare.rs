//! Meetings of faults that are too rare for the fixed set of seeds to find.

use std::path::Path;

use super::clickhouse::{Obstacle, WRITEBACK};
use super::daemon::DIR;
use super::faults::Mishap;
use super::world::World;
use super::{oracle, run};
use crate::flusher::Ledger;
use crate::jetstream::Retention;

const SEEDS: std::ops::Range<u64> = 0..30;

impl World {
    fn ledger_shows(&self, holds: impl Fn(&Ledger) -> bool) -> bool {
        self.daemon.as_ref().and_then(|daemon| daemon.flusher.ledger()).is_some_and(holds)
    }

    fn kill_and_delete_segments(&mut self) {
        self.daemon = None;
        self.happened.insert(Mishap::SegmentDamage);
        for path in self.stage.disk.paths() {
            if path.parent() == Some(Path::new(DIR)) && path.extension().is_some_and(|end| end == "seg") {
                self.stage.disk.tamper(&path, None);
            }
        }
    }

    fn step_without_nats_until(&mut self, is_reached: impl Fn(&Self) -> bool) {
        self.step_until(|world| {
            world.nats().kill();
            is_reached(world)
        });
    }

    /// Rows flow until an insert stalls, and goes on running.
    fn abandon_an_insert(&mut self) {
        self.stage.set_flakiness(6);
        while self.clickhouse().is_quiet() {
            self.work(1);
        }
        self.stage.set_flakiness(0);
    }

    fn verdict(mut self) -> Result<(), String> {
        self.calm().and_then(|()| oracle::judge(&self))
    }
}

/// A change to the models gives a seed another story.
#[test]
fn stories_that_a_sweep_found_keep_the_promise() {
    let stories = [
        (2124, "the stream goes back before it is asked about another subject's messages"),
        (18196, "ClickHouse loses a retried dead letter that had been buried twice"),
        (207_356, "NATS is away at a start, while an insert of restored rows is still running"),
    ];
    for (seed, story) in stories {
        assert_eq!(run(seed, false).1, Ok(()), "seed {seed}: {story}");
    }
}

#[test]
fn a_power_cut_does_not_hide_that_a_batch_in_doubt_went_to_the_other_replica() {
    let has_no_plan = |world: &World| world.ledger_shows(|ledger| ledger.plan.is_none());
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| (setup.shape.replicas, setup.bad_rows) = (2, 0));
        world.stage.pass(WRITEBACK);
        world.clickhouse().obstacle = Some(Obstacle::Impostor);
        world.publish(6);
        world.step_until(|world| {
            world.ledger_shows(|ledger| ledger.plan.is_some())
                && world.daemon.as_ref().is_some_and(|daemon| daemon.flusher.is_in_doubt())
        });
        world.clickhouse().obstacle = None;
        world.step_until(has_no_plan);
        world.cut_power();
        world.step_until(has_no_plan);
        world.clickhouse().cut_power(1);
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn damaged_rows_are_not_restored_while_their_insert_still_runs() {
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| {
            (setup.retention, setup.segments, setup.bad_rows) = (Retention::Limits, 1000, 0);
            setup.shape.has_identity = true;
        });
        world.abandon_an_insert();
        world.kill_and_delete_segments();
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn a_dead_letter_hides_no_row_that_both_the_log_and_the_stream_have_lost() {
    for (seed, is_retried) in SEEDS.flat_map(|seed| [(seed, false), (seed, true)]) {
        let mut world = World::plain(seed, |setup| {
            (setup.retention, setup.bad_rows, setup.shape.throws_late) = (Retention::Limits, 2, false);
        });
        while !world.messages.iter().any(|message| message.is_bad) {
            world.publish(4);
        }
        world.step_until(|world| world.ledger_shows(|ledger| ledger.dead_rows() > 0));
        world.kill_and_delete_segments();
        if is_retried {
            world.step_without_nats_until(|world| world.ledger_shows(|ledger| !ledger.holes.is_empty()));
            world.clickhouse().shape.is_strict = false;
            world.strike(Mishap::RetryDead);
            world.step_without_nats_until(|world| world.request.is_none());
        }
        world.strike(Mishap::Expiry);
        assert_eq!(world.verdict(), Ok(()), "seed {seed}, retried: {is_retried}");
    }
}
