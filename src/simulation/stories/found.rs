//! Stories of seeds that once failed. A seed means another run after any change, and these do not.

use std::path::Path;
use std::time::Duration;

use spool_wal::simulation::Fault;

use super::{SEEDS, exactly_once, roomy};
use crate::flusher::{Book, Ledger};
use crate::jetstream::Retention;
use crate::read_retry::SEGMENT_PATIENCE;
use crate::simulation::daemon::RETAIN;
use crate::simulation::faults::Mishap;
use crate::simulation::nats::{CONSUMER, connector};
use crate::simulation::setup::{Limit, TIGHT};
use crate::simulation::stage::DIR;
use crate::simulation::world::World;

#[test]
fn a_restore_whose_messages_leave_the_stream_still_waits_for_its_insert() {
    for seed in SEEDS {
        let mut world = World::plain(seed, roomy);
        world.spool(80);
        let oldest = world.segments_in(Path::new(DIR)).remove(0);
        world.spoil_file(&oldest);
        world.clickhouse().stalls_next_insert = true;
        while world.clickhouse().is_quiet() {
            world.tick(Duration::from_millis(200), 1, 1);
        }
        world.happened.insert(Mishap::Purge);
        world.nats().purge_until(80);
        world.cut_power();
        world.mend_reads();
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn a_letter_with_no_room_is_reported_before_it_is_listed_as_discarded() {
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| {
            roomy(setup);
            setup.mix.bad = 1;
        });
        world.deliver(0);
        world.spool(200);
        world.strike(Mishap::DiskFull);
        world.step_until(|world| !world.witness.heard().losses.is_empty());
        world.stage.disk.fail(seed + 1, Fault::Lasting);
        world.step_until(|world| world.stage.disk.struck().is_some());
        world.strike(Mishap::CheckpointLost);
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

/// After a power cut, NATS can give a damaged consumer's position to a new one of the same name.
#[test]
fn the_only_consumer_of_an_interest_stream_does_not_keep_an_inherited_position() {
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| {
            roomy(setup);
            setup.stream.retention = Retention::Interest;
            setup.stream.has_one_consumer_slot = true;
            setup.stream.limit = Some(Limit::Messages(20));
        });
        world.deliver(0);
        (0..20).for_each(|_| world.deliver(10));
        world.nats().sync();
        world.strike(Mishap::NatsPowerCut);
        world.happened.insert(Mishap::NatsRestore);
        world.nats().restore_to(0);
        let outcome = world.calm().and_then(|()| world.steady());
        assert_eq!(outcome, Ok(()), "seed {seed}");
    }
}

#[test]
fn repaired_rows_that_are_lost_again_and_leave_the_stream_are_not_made_up_for_by_others() {
    let is_unsettled = |world: &World, book| {
        world.ledger_shows(|ledger| ledger.map(book).receipts().next().is_some())
    };
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| {
            exactly_once(setup);
            setup.batch_rows = Some(1000);
        });
        world.spool(25);
        world.deliver(0);
        world.kill_and_delete_segments();
        world.deliver(0);
        world.stage.pass(RETAIN / 2);
        world.crash_clickhouse(|id| id % 2 == 0);
        world.step_until(|world| is_unsettled(world, Book::Repairs));
        world.step_until(|world| !is_unsettled(world, Book::Log));
        assert!(is_unsettled(&world, Book::Repairs), "seed {seed}");
        world.crash_clickhouse(|id| id == 0);
        world.happened.insert(Mishap::Purge);
        world.nats().purge_until(3);
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn a_consumer_that_never_delivered_does_not_pass_its_position_on_either() {
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| {
            roomy(setup);
            setup.stream.retention = Retention::Interest;
            setup.stream.has_one_consumer_slot = true;
        });
        world.deliver(0);
        world.deliver(30);
        world.stop_daemon();
        world.nats().delete_our_consumer();
        world.tick(Duration::ZERO, 4, 0);
        world.nats().sync();
        world.strike(Mishap::NatsPowerCut);
        world.nats().restore_to(0);
        world.drain().unwrap();

        let mut link = connector(&world.nats)().unwrap();
        let consumer = link.consumer("", CONSUMER).unwrap().unwrap();
        assert_eq!(consumer.delivered.stream_seq.0, 0, "seed {seed}");
    }
}

#[test]
fn newer_messages_that_a_restore_has_sent_are_not_doubled_unreported_by_intake() {
    for seed in SEEDS {
        let mut world = World::plain(seed, roomy);
        world.deliver(5);
        world.stage.pass(Duration::from_secs(20));
        world.spool(80);
        world.stop_daemon();
        world
            .happened
            .extend([Mishap::SegmentDamage, Mishap::NatsPowerCut]);
        world.harm_segment(&world.segments_in(Path::new(DIR))[0], None);
        world.nats().go_back_to(5);
        world.nats().sync();
        // The clock starts again, and so gives the new messages times among the old ones.
        world.nats().cut_power(false);
        world.stage.pass(Duration::from_secs(10));
        world.publish(20);
        world.tick(Duration::ZERO, 1, 0);
        (0..20).for_each(|_| world.tick(Duration::from_millis(200), 0, 4));
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn rows_that_were_delivered_before_others_were_taken_back_do_not_count_as_expired() {
    let cut_off_the_end = |world: &mut World| {
        world.take_in(8);
        world.spoil_file(&world.segments_in(Path::new(DIR)).pop().unwrap());
        world.publish(60);
        world.drain().unwrap();
    };
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| {
            roomy(setup);
            setup.stream.limit = Some(Limit::Messages(50));
        });
        world.deliver(5);
        cut_off_the_end(&mut world);
        world.mend_reads();
        world.stage.pass(SEGMENT_PATIENCE * 4);
        world.drain().unwrap();
        cut_off_the_end(&mut world);
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn an_evicted_letter_that_the_stream_has_lost_is_not_made_up_for_by_its_successor() {
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| {
            roomy(setup);
            (setup.segments, setup.dead_segments, setup.mix.bad) = (TIGHT, TIGHT, 2);
        });
        world.deliver(8);
        world.happened.insert(Mishap::NatsRestore);
        world.nats().restore_to(7);
        world.step_until(|world| world.nats().is_up());
        world.deliver(400);
        world.clickhouse().shape.is_strict = false;
        world.strike(Mishap::RetryDead);
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

/// The table has been replaced, and the view's target still has the rows.
fn asked_to_repair_under_a_view(seed: u64) -> World {
    let mut world = World::plain(seed, |setup| {
        exactly_once(setup);
        setup.shape.has_view = true;
    });
    world.deliver(5);
    world.strike(Mishap::TableReplaced);
    world.drain().unwrap();
    world.strike(Mishap::VerifyRepair);
    world
}

#[test]
fn a_repair_that_may_double_a_views_rows_says_so_before_it_sends_them() {
    for seed in SEEDS {
        let mut world = asked_to_repair_under_a_view(seed);
        world.clickhouse().stalls_next_insert = true;
        world.step_until(|world| !world.clickhouse().is_quiet());
        world.strike(Mishap::CheckpointLost);
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn letters_that_a_start_has_found_stay_out_of_their_batch_though_they_become_unreadable() {
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| {
            roomy(setup);
            (setup.mix.bad, setup.batch_rows) = (3, Some(1000));
        });
        world.deliver(0);
        world.take_in(12);
        world.step_until(|world| world.ledger_shows(|ledger| !ledger.plans().is_empty()));
        // It dies as it stores the letters, and so before it stores their plan.
        world.stage.disk.fail(1 + seed % 2, Fault::Crash);
        world.deliver(0);
        world.stage.revive();
        world.clickhouse().shape.is_strict = false;
        world.spoil_file(&world.segments_in(&Path::new(DIR).join("dead"))[0]);
        world.drain().unwrap();
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn a_repair_is_not_planned_for_rows_that_cannot_be_read() {
    for seed in SEEDS {
        let mut world = asked_to_repair_under_a_view(seed);
        let repair = world.requests.pop_front().unwrap();
        world.spoil_file(&world.segments_in(Path::new(DIR))[0]);
        world.drain().unwrap();
        world.requests.push_back(repair);
        world.step_until(|world| {
            world.requests.len() != 1 || world.ledger_shows(Ledger::is_repairing)
        });
        world.mend_reads();
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}
