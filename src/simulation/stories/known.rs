//! Faults that the flusher is known to have. Each story is expected to break the promise, and
//! `triggers.rs` keeps it out of sweeps. docs/guarantees.md tells users of them.

use std::path::Path;
use std::time::Duration;

use spool_wal::simulation::Fault;

use super::{checkpoint, exactly_once, roomy};
use crate::config::OnFull;
use crate::flusher::Ledger;
use crate::jetstream::Retention;
use crate::simulation::clickhouse::WRITEBACK;
use crate::simulation::faults::Mishap;
use crate::simulation::setup::TIGHT;
use crate::simulation::stage::DIR;
use crate::simulation::world::World;

const DOUBLED: &str = "doubled";
const MISSING: &str = "missing";
const MENDED: &str = "this fault is mended: make its story an ordinary one, and delete its trigger";

#[track_caller]
fn expect_breach(world: World, kind: &str) {
    match world.verdict() {
        Ok(()) => panic!("{MENDED}"),
        Err(breach) => assert!(breach.starts_with(kind), "it fails in another way: {breach}"),
    }
}

#[track_caller]
fn expect_breach_at_some_moment(kind: &str, story: impl Fn(u64) -> World) {
    let breaches = Vec::from_iter((1..40).filter_map(|moment| story(moment).verdict().err()));
    assert!(!breaches.is_empty(), "{MENDED}");
    assert!(breaches.iter().all(|breach| breach.starts_with(kind)), "{breaches:?}");
}

impl World {
    /// Delivers ten more rows, and then damage leaves only a slot from before them.
    fn deliver_behind_old_checkpoint(&mut self) {
        let old = self.stage.disk.contents(&checkpoint());
        self.deliver(10);
        self.cut_power();
        self.happened.insert(Mishap::CheckpointDamage);
        self.stage.disk.tamper(&checkpoint(), old);
    }
}

/// One batch that is wholly absent is taken as proof that none after it was sent.
#[test]
fn an_old_checkpoint_doubles_rows_behind_a_batch_that_the_table_has_lost() {
    let mut world = World::plain(0, exactly_once);
    world.deliver(5);
    world.deliver_behind_old_checkpoint();
    world.crash_clickhouse(|id| (5..10).contains(&id));
    expect_breach(world, DOUBLED);
}

#[test]
fn an_old_checkpoint_doubles_rows_below_exactly_once_without_a_word() {
    let mut world = World::plain(0, roomy);
    world.deliver(5);
    world.deliver_behind_old_checkpoint();
    expect_breach(world, DOUBLED);
}

/// Their segments have given way to intake, and only the checkpoint knew that they were unsettled.
#[test]
fn a_lost_checkpoint_forgets_rows_that_the_table_has_lost() {
    let mut world = World::plain(0, |setup| (setup.shape.has_identity, setup.mix.bad) = (true, 0));
    world.deliver(300);
    world.crash_clickhouse(|id| id < 5);
    world.strike(Mishap::CheckpointLost);
    expect_breach(world, MISSING);
}

/// Only the first batch of the repair is reported.
#[test]
fn a_row_policy_that_begins_doubles_every_unsettled_row() {
    let mut world = World::plain(0, exactly_once);
    world.deliver(20);
    world.strike(Mishap::RowPolicy);
    world.strike(Mishap::PowerCut);
    expect_breach(world, DOUBLED);
}

/// A server under a second old may have restarted between any two questions, which would explain it too.
#[test]
fn a_row_policy_on_a_server_that_has_just_started_multiplies_a_batch() {
    let mut world = World::plain(0, exactly_once);
    world.strike(Mishap::RowPolicy);
    world.deliver(5);
    expect_breach(world, DOUBLED);
}

#[test]
fn a_batch_in_doubt_under_a_row_policy_passes_as_delivered_after_a_crash() {
    let mut world = World::plain(0, exactly_once);
    world.stage.pass(WRITEBACK);
    world.strike(Mishap::RowPolicy);
    world.deliver(5);
    world.drain().unwrap();
    world.clickhouse().dies_with_next_token = true;
    world.deliver(5);
    expect_breach(world, MISSING);
}

#[test]
fn identity_columns_that_are_dropped_and_added_again_double_unsettled_rows() {
    let mut world = World::plain(0, exactly_once);
    world.deliver(5);
    for mishap in [Mishap::PowerCut, Mishap::IdentityDropped, Mishap::IdentityAdded] {
        world.strike(mishap);
    }
    expect_breach(world, DOUBLED);
}

/// The restart is seen while the rows can still be looked for, so they are not marked as unconfirmed.
#[test]
fn identity_columns_that_are_dropped_after_a_crash_hide_what_it_took() {
    let mut world = World::plain(0, |setup| {
        exactly_once(setup);
        setup.shape.replicas = 2;
    });
    world.stage.pass(WRITEBACK);
    world.deliver(5);
    world.crash_clickhouse(|id| id < 2);
    let is_on_second =
        |ledger: &Ledger| ledger.server_start.as_ref().is_some_and(|(host, _)| host.contains("second"));
    world.step_until(|world| world.ledger_shows(is_on_second));
    world.strike(Mishap::IdentityDropped);
    expect_breach(world, MISSING);
}

#[test]
fn verify_confirms_rows_that_a_view_has_lost() {
    let mut world = World::plain(0, |setup| {
        exactly_once(setup);
        setup.shape.has_view = true;
    });
    world.deliver(5);
    world.clickhouse().lose_rows_of_view(|id| id < 2);
    world.clickhouse().restart(0);
    world.drain().unwrap();
    world.strike(Mishap::VerifyRepair);
    expect_breach(world, MISSING);
}

/// They lie before the settled mark, and no restart makes spool look there.
#[test]
fn repaired_rows_are_not_looked_for_after_a_crash() {
    let mut world = World::plain(0, exactly_once);
    world.deliver(5);
    world.drain().unwrap();
    world.clickhouse().lose_rows(|id| id < 2);
    world.strike(Mishap::VerifyRepair);
    world.deliver(0);
    world.crash_clickhouse(|id| id < 2);
    expect_breach(world, MISSING);
}

/// The count of the loss is right, but its range is counted back from the new history's first message.
#[test]
fn a_hole_across_a_fork_is_named_by_the_wrong_sequences() {
    let mut world = World::plain(0, |setup| {
        roomy(setup);
        (setup.stream.retention, setup.segments) = (Retention::WorkQueue, TIGHT);
    });
    world.spool(20);
    world.nats().restore_to(0);
    world.clickhouse().is_box_cut_off = true;
    world.step_until(|world| world.nats().is_up());
    world.spool(5);
    world.stop_daemon();
    world.kill_and_delete_segments();
    expect_breach(world, MISSING);
}

/// The count is right, but the range begins at the first frame that can be read.
#[test]
fn drop_oldest_names_damaged_rows_by_the_wrong_sequences() {
    let mut world = World::plain(0, |setup| (setup.on_full, setup.mix.bad) = (OnFull::DropOldest, 0));
    world.spool(60);
    world.stop_daemon();
    world.happened.insert(Mishap::SegmentDamage);
    world.harm_segment(&world.segments_in(Path::new(DIR))[0], None);
    world.spool(200);
    expect_breach(world, MISSING);
}

#[test]
fn drop_oldest_names_rows_across_a_fork_by_a_range_that_runs_backwards() {
    let mut world = World::plain(0, |setup| {
        roomy(setup);
        (setup.on_full, setup.segments) = (OnFull::DropOldest, TIGHT);
    });
    world.deliver(200);
    world.spool(60);
    world.nats().restore_to(0);
    world.clickhouse().is_box_cut_off = true;
    world.step_until(|world| world.nats().is_up());
    world.spool(200);
    expect_breach(world, MISSING);
}

/// A batch in doubt cuts the hole in two. `verify` fetches all of it for each part, and expects two copies.
#[test]
fn a_repair_doubles_damaged_rows_that_were_fetched_again() {
    expect_breach_at_some_moment(DOUBLED, |steps| {
        let mut world = World::plain(0, |setup| {
            roomy(setup);
            setup.shape.has_window = false;
        });
        world.spool(7);
        (0..steps).for_each(|_| world.tick(Duration::from_millis(100), 0, 1));
        world.cut_power();
        world.kill_and_delete_segments();
        world.deliver(8);
        world.strike(Mishap::VerifyRepair);
        world
    });
}

/// A retry then sends both dead letters of each row.
#[test]
fn rows_are_buried_again_while_their_dead_letters_cannot_be_read() {
    expect_breach_at_some_moment(DOUBLED, |steps| {
        let mut world = World::plain(0, |setup| {
            roomy(setup);
            (setup.stream.retention, setup.shape.has_window, setup.mix.bad) =
                (Retention::WorkQueue, false, 2);
        });
        world.spool(60);
        (0..steps).for_each(|_| world.tick(Duration::from_millis(100), 0, 1));
        world.spoil_file(&world.segments_in(Path::new(DIR))[0]);
        world.drain().unwrap();
        if let Some(letters) = world.segments_in(&Path::new(DIR).join("dead")).first() {
            world.stage.disk.mend_reads();
            world.spoil_file(letters);
            world.drain().unwrap();
        }
        world
    });
}

/// The box has looked already, and sends what it then found missing.
#[test]
fn release_leaves_a_repair_open_that_the_copy_has_made() {
    let mut world = World::plain(0, exactly_once);
    world.deliver(5);
    world.crash_clickhouse(|_| true);
    world.step_until(|world| world.ledger_shows(Ledger::is_repairing));
    world.tick(Duration::ZERO, 0, 1);
    world.strike(Mishap::Release);
    world.strike(Mishap::TokensForgotten);
    expect_breach(world, DOUBLED);
}

#[test]
fn release_stops_at_a_hole_though_the_copy_has_delivered_the_rows_after_it() {
    let mut world = World::plain(0, roomy);
    world.spool(100);
    world.stop_daemon();
    world.happened.insert(Mishap::SegmentDamage);
    world.harm_segment(&world.segments_in(Path::new(DIR))[1], None);
    world.strike(Mishap::Release);
    expect_breach(world, DOUBLED);
}

#[test]
fn release_takes_rows_to_have_identities_that_the_copy_sent_without() {
    let mut world = World::plain(0, roomy);
    world.spool(5);
    world.strike(Mishap::Release);
    world.deliver(0);
    world.strike(Mishap::IdentityAdded);
    world.strike(Mishap::VerifyRepair);
    expect_breach(world, DOUBLED);
}

/// Until its last frame has been synced again, the log seems to end before that frame.
#[test]
fn release_falls_short_while_the_log_cannot_be_recovered() {
    expect_breach_at_some_moment(DOUBLED, |nth| {
        let mut world = World::plain(0, roomy);
        world.deliver(5);
        // The checkpoint names neither frame.
        world.spool(16);
        world.cut_power();
        world.strike(Mishap::Release);
        world.stage.disk.fail(nth, Fault::Once);
        world.tick(Duration::ZERO, 1, 0);
        world.tick(Duration::ZERO, 0, 2);
        world
    });
}
