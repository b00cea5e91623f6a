//! Stories of seeds that once failed. A seed means another run after any change, and these do not.

use std::path::Path;
use std::time::Duration;

use spool_wal::simulation::Fault;

use super::{SEEDS, exactly_once, roomy};
use crate::flusher::Book;
use crate::jetstream::Retention;
use crate::simulation::clickhouse::WRITEBACK;
use crate::simulation::daemon::RETAIN;
use crate::simulation::faults::Mishap;
use crate::simulation::setup::Limit;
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
