//! Rows that were drained from a copy of the directory.

use std::path::Path;
use std::time::Duration;

use super::{SEEDS, exactly_once, roomy};
use crate::simulation::clickhouse::WRITEBACK;
use crate::simulation::faults::Mishap;
use crate::simulation::stage::DIR;
use crate::simulation::world::World;

#[test]
fn a_drain_under_a_row_policy_does_not_vouch_for_rows_from_before_a_crash() {
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| {
            exactly_once(setup);
            (setup.shape.replicas, setup.shape.max_rows) = (2, 7);
            setup.batch_rows = Some(1000);
        });
        world.stage.pass(WRITEBACK);
        world.strike(Mishap::RowPolicy);
        world.deliver(3);
        world.deliver(3);
        world.spool(60);
        world.step_until(|world| {
            world.ledger_shows(|ledger| ledger.plans().iter().any(|plan| !plan.stored.is_empty()))
        });
        world.crash_clickhouse(|_| true);
        world.clickhouse().restart(1);
        world.stage.pass(WRITEBACK);
        world.strike(Mishap::Release);
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn rows_that_were_sent_from_a_lost_end_of_the_log_are_looked_for_after_a_lost_checkpoint() {
    for seed in SEEDS {
        let mut world = World::plain(seed, exactly_once);
        world.deliver(3);
        let segment = world.segments_in(Path::new(DIR)).remove(0);
        let without_the_end = world.stage.disk.contents(&segment);
        world.deliver(8);
        world.strike(Mishap::CheckpointLost);
        world.harm_segment(&segment, without_the_end);
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn rows_that_a_damaged_copy_has_sent_are_doubted_though_the_box_loses_its_end_before_the_release() {
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| {
            roomy(setup);
            setup.segment_bytes = 4 * 4096;
        });
        world.deliver(3);
        world.stop_daemon();
        world.spool(8);
        world.stop_daemon();
        let segment = world.segments_in(Path::new(DIR)).remove(0);
        let mut bytes = world.stage.disk.contents(&segment).unwrap();
        let end = bytes.iter().rposition(|byte| *byte != 0).unwrap();
        world.take_in(20);
        world.daemon = None;
        world.happened.insert(Mishap::SegmentDamage);
        let mut longer = world.stage.disk.contents(&segment).unwrap();
        (bytes[end - 8], longer[end - 8]) = (!bytes[end - 8], !longer[end - 8]);
        world.harm_segment(&segment, Some(longer));
        world.strike(Mishap::Release);
        world.harm_segment(&segment, Some(bytes));
        world.tick(Duration::ZERO, 1, 0);
        world.tick(Duration::ZERO, 0, 4);
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn the_rest_of_a_batch_that_is_released_in_part_is_still_looked_for() {
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| {
            exactly_once(setup);
            (setup.shape.replicas, setup.shape.has_balancer) = (2, true);
            setup.batch_rows = Some(1000);
        });
        world.deliver(0);
        world.stage.pass(WRITEBACK * 5);
        world.take_in(3);
        world.strike(Mishap::Release);
        let release = world.requests.pop_front().unwrap();
        world.clickhouse().is_box_cut_off = false;
        world.take_in(4);
        world.step_until(|world| world.ledger_shows(|ledger| !ledger.plans().is_empty()));
        world.clickhouse().is_box_cut_off = true;
        world.requests.push_back(release);
        world.deliver(0);
        world.clickhouse().lose_rows(|id| id == 5);
        world.clickhouse().restart(seed as usize % 2);
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn rows_that_were_drained_from_a_copy_are_not_sent_again_when_the_link_returns_before_the_release()
{
    for seed in SEEDS {
        let mut world = World::plain(seed, exactly_once);
        world.deliver(3);
        world.spool(30);
        world.strike(Mishap::Release);
        world.requests.clear();
        world.tick(Duration::from_secs(6), 0, 2);
        world.clickhouse().is_box_cut_off = false;
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}
