//! Ways in which a flusher that infers safety, instead of looking, loses or doubles rows.

use std::path::Path;
use std::time::Duration;

use spool_wal::simulation::Fault;

use super::{checkpoint, exactly_once, roomy};
use crate::config::OnFull;
use crate::flusher::{Book, Ledger};
use crate::jetstream::Retention;
use crate::simulation::clickhouse::WRITEBACK;
use crate::simulation::faults::Mishap;
use crate::simulation::setup::TIGHT;
use crate::simulation::stage::DIR;
use crate::simulation::world::World;

#[track_caller]
fn keeps_promise(world: World) {
    assert_eq!(world.verdict(), Ok(()));
}

#[track_caller]
fn keeps_promise_at_every_moment(story: impl Fn(u64) -> World) {
    (1..40).for_each(|moment| assert_eq!(story(moment).verdict(), Ok(()), "at moment {moment}"));
}

/// One batch that is wholly absent is no proof that none after it was sent.
#[test]
fn an_old_checkpoint_doubles_no_row_behind_a_batch_that_the_table_has_lost() {
    let mut world = World::plain(0, exactly_once);
    world.deliver(5);
    let old = world.stage.disk.contents(&checkpoint());
    world.deliver(10);
    world.cut_power();
    world.happened.insert(Mishap::CheckpointDamage);
    world.stage.disk.tamper(&checkpoint(), old);
    world.crash_clickhouse(|id| (5..10).contains(&id));
    keeps_promise(world);
}

/// The slot that is left may lack the last plan.
#[test]
fn a_damaged_slot_doubles_no_row_without_a_word_below_exactly_once() {
    for slot in [0, 128 << 10] {
        keeps_promise_at_every_moment(|steps| {
            let mut world = World::plain(0, roomy);
            world.spool(40);
            (0..steps).for_each(|_| world.tick(Duration::from_millis(100), 0, 1));
            world.cut_power();
            world.happened.insert(Mishap::CheckpointDamage);
            let mut bytes = world.stage.disk.contents(&checkpoint()).unwrap();
            bytes[slot + 30] ^= 1;
            world.stage.disk.tamper(&checkpoint(), Some(bytes));
            world
        });
    }
}

/// Only the checkpoint knew that they were unsettled.
#[test]
fn a_lost_checkpoint_leaves_rows_unconfirmed_whose_segments_have_gone() {
    let mut world = World::plain(0, |setup| {
        (setup.shape.has_identity, setup.mix.bad) = (true, 0)
    });
    world.deliver(300);
    world.crash_clickhouse(|id| id < 5);
    world.strike(Mishap::CheckpointLost);
    keeps_promise(world);
}

#[test]
fn rows_that_leave_the_stream_before_their_repair_is_sent_are_unconfirmed() {
    let mut world = World::plain(0, |setup| {
        exactly_once(setup);
        setup.segments = TIGHT;
    });
    world.deliver(300);
    world.crash_clickhouse(|id| id < 5);
    world.step_until(|world| world.ledger_shows(|ledger| ledger.is_repairing()));
    world.nats().purge_until(3);
    world.drain().unwrap();
    assert!(
        world.ledger_shows(|ledger| ledger.unconfirmed().any(|(book, ..)| book == Book::Repairs))
    );
    keeps_promise(world);
}

#[test]
fn a_row_policy_that_begins_doubles_no_unsettled_row() {
    let mut world = World::plain(0, exactly_once);
    world.deliver(20);
    world.strike(Mishap::RowPolicy);
    world.strike(Mishap::PowerCut);
    keeps_promise(world);
}

#[test]
fn a_row_policy_on_a_server_that_has_just_started_multiplies_no_batch() {
    let mut world = World::plain(0, exactly_once);
    world.strike(Mishap::RowPolicy);
    world.deliver(5);
    keeps_promise(world);
}

#[test]
fn a_batch_in_doubt_under_a_row_policy_is_unconfirmed_after_a_crash() {
    let mut world = World::plain(0, exactly_once);
    world.stage.pass(WRITEBACK);
    world.strike(Mishap::RowPolicy);
    world.deliver(5);
    world.drain().unwrap();
    world.clickhouse().dies_with_next_token = true;
    world.deliver(5);
    keeps_promise(world);
}

#[test]
fn identity_columns_that_are_dropped_and_added_again_double_no_row() {
    let mut world = World::plain(0, exactly_once);
    world.deliver(5);
    for mishap in [
        Mishap::PowerCut,
        Mishap::IdentityDropped,
        Mishap::IdentityAdded,
    ] {
        world.strike(mishap);
    }
    keeps_promise(world);
}

/// A table of readings has no payloads to go by.
#[test]
fn readings_that_lost_their_identities_are_not_doubled_in_silence() {
    for last in [Mishap::ClickHouseRestart, Mishap::VerifyRepair] {
        let mut world = World::plain(0, |setup| {
            exactly_once(setup);
            setup.mix.is_split = true;
        });
        world.deliver(5);
        for mishap in [Mishap::IdentityDropped, Mishap::IdentityAdded, last] {
            world.strike(mishap);
        }
        keeps_promise(world);
    }
}

/// The restart is seen while the rows can still be looked for.
#[test]
fn identity_columns_that_are_dropped_after_a_crash_hide_nothing_that_it_took() {
    let mut world = World::plain(0, |setup| {
        exactly_once(setup);
        setup.shape.replicas = 2;
    });
    world.stage.pass(WRITEBACK);
    world.deliver(5);
    world.crash_clickhouse(|id| id < 2);
    world.tick(Duration::from_secs(12), 0, 1);
    world.tick(Duration::from_secs(1), 0, 1);
    world.strike(Mishap::IdentityDropped);
    keeps_promise(world);
}

#[test]
fn verify_confirms_no_row_that_a_view_has_lost() {
    let mut world = World::plain(0, |setup| {
        exactly_once(setup);
        setup.shape.has_view = true;
    });
    world.deliver(5);
    world.clickhouse().lose_rows_of_view(|id| id < 2);
    world.clickhouse().restart(0);
    world.drain().unwrap();
    world.strike(Mishap::VerifyRepair);
    keeps_promise(world);
}

/// Their offsets had settled before they were repaired.
#[test]
fn repaired_rows_are_looked_for_after_a_crash() {
    let mut world = World::plain(0, exactly_once);
    world.deliver(5);
    world.drain().unwrap();
    world.clickhouse().lose_rows(|id| id < 2);
    world.strike(Mishap::VerifyRepair);
    world.deliver(0);
    world.crash_clickhouse(|id| id < 2);
    keeps_promise(world);
}

#[test]
fn a_hole_across_a_fork_is_named_by_the_sequences_of_both_histories() {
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
    keeps_promise(world);
}

#[test]
fn drop_oldest_names_damaged_rows_too() {
    let mut world = World::plain(0, |setup| {
        (setup.on_full, setup.mix.bad) = (OnFull::DropOldest, 0)
    });
    world.spool(60);
    world.stop_daemon();
    world.happened.insert(Mishap::SegmentDamage);
    world.harm_segment(&world.segments_in(Path::new(DIR))[0], None);
    world.spool(200);
    keeps_promise(world);
}

#[test]
fn drop_oldest_names_the_rows_on_both_sides_of_a_fork() {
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
    keeps_promise(world);
}

/// A batch in doubt covers a part of the hole.
#[test]
fn a_repair_doubles_no_damaged_row_that_was_fetched_again() {
    keeps_promise_at_every_moment(|steps| {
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

#[test]
fn rows_that_are_buried_again_while_their_dead_letters_cannot_be_read_are_retried_once() {
    keeps_promise_at_every_moment(|steps| {
        let mut world = World::plain(0, |setup| {
            roomy(setup);
            (
                setup.stream.retention,
                setup.shape.has_window,
                setup.mix.bad,
            ) = (Retention::WorkQueue, false, 2);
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

#[test]
fn release_gives_up_the_token_of_a_repair_that_the_copy_has_made() {
    let mut world = World::plain(0, exactly_once);
    world.deliver(5);
    world.crash_clickhouse(|_| true);
    world.step_until(|world| world.ledger_shows(Ledger::is_repairing));
    world.tick(Duration::ZERO, 0, 1);
    world.strike(Mishap::Release);
    world.strike(Mishap::TokensForgotten);
    keeps_promise(world);
}

#[test]
fn rows_that_a_copy_has_delivered_beyond_a_hole_are_looked_for_after_release() {
    let mut world = World::plain(0, roomy);
    world.spool(100);
    world.stop_daemon();
    world.happened.insert(Mishap::SegmentDamage);
    world.harm_segment(&world.segments_in(Path::new(DIR))[1], None);
    world.strike(Mishap::Release);
    keeps_promise(world);
}

#[test]
fn released_rows_are_not_taken_to_have_identities() {
    let mut world = World::plain(0, roomy);
    world.spool(5);
    world.strike(Mishap::Release);
    world.deliver(0);
    world.strike(Mishap::IdentityAdded);
    world.strike(Mishap::VerifyRepair);
    keeps_promise(world);
}

/// Until its last frame has been synced again, the log seems to end before that frame.
#[test]
fn release_waits_until_the_log_has_been_recovered() {
    keeps_promise_at_every_moment(|nth| {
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

/// An earlier process has sent the last frame, which recovery does not yet call durable.
#[test]
fn a_lost_checkpoint_doubts_the_last_frame_though_the_flusher_starts_before_recovery_has_ended() {
    keeps_promise_at_every_moment(|nth| {
        let mut world = World::plain(0, exactly_once);
        world.deliver(5);
        world.deliver(5);
        world.cut_power();
        world.happened.insert(Mishap::CheckpointDamage);
        world.stage.disk.tamper(&checkpoint(), None);
        world.stage.disk.fail(nth, Fault::Once);
        world.tick(Duration::ZERO, 1, 0);
        world.tick(Duration::ZERO, 0, 2);
        world
    });
}
