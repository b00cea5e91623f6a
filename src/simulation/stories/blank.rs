//! A log that has lost every frame before any row was sent.

use std::path::Path;
use std::time::Duration;

use super::{SEEDS, roomy};
use crate::jetstream::Retention;
use crate::simulation::clickhouse::WRITEBACK;
use crate::simulation::faults::Mishap;
use crate::simulation::setup::{Limit, Share};
use crate::simulation::stage::DIR;
use crate::simulation::world::World;

impl World {
    /// Runs a new spool until the checkpoint knows where it began.
    fn name_first_frame(&mut self) {
        (0..4).for_each(|_| self.tick(Duration::from_millis(100), 2, 2));
    }
}

#[test]
fn a_blank_spool_with_an_old_consumer_counts_a_purge_before_its_first_message() {
    for seed in SEEDS {
        let mut world = World::plain(seed, roomy);
        world.tick(Duration::ZERO, 4, 0);
        world.kill_and_delete_segments();
        world.publish(5);
        world.tick(Duration::ZERO, 2, 0);
        world.happened.insert(Mishap::Purge);
        world.nats().purge_until(5);
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn a_blank_spool_counts_what_a_filtered_mirror_has_removed_in_front_of_its_old_consumer() {
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| {
            roomy(setup);
            (setup.stream.share, setup.mix.others) = (Share::Mirrored, 3);
            setup.stream.limit = Some(Limit::Messages(20));
        });
        world.tick(Duration::ZERO, 4, 0);
        world.kill_and_delete_segments();
        world.publish(60);
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn a_spool_whose_first_frames_are_torn_takes_their_sequences_again() {
    for seed in SEEDS {
        let mut world = World::plain(seed, roomy);
        world.name_first_frame();
        world.take_in(6);
        world.nats().sync();
        world.daemon = None;
        world
            .happened
            .extend([Mishap::SegmentDamage, Mishap::NatsPowerCut]);
        let segment = world.segments_in(Path::new(DIR)).remove(0);
        world.harm_segment(&segment, Some(vec![7; 80]));
        world.nats().go_back_to(3);
        world.nats().sync();
        world.publish(5);
        world.drain().unwrap();
        assert_eq!(world.witness.heard().losses, [], "seed {seed}");
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn the_checkpoint_knows_where_a_spool_began_that_has_lost_its_only_frame_and_its_consumer() {
    for (seed, retention) in SEEDS.zip([Retention::Limits, Retention::Interest].into_iter().cycle())
    {
        let mut world = World::plain(seed, |setup| {
            roomy(setup);
            setup.stream.retention = retention;
            setup.stream.limit = Some(Limit::Messages(20));
        });
        world.name_first_frame();
        world.kill_and_delete_segments();
        world.publish(50);
        world.happened.insert(Mishap::ConsumerMeddling);
        world.nats().delete_our_consumer();
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn a_blank_spool_takes_all_of_a_stream_that_has_gone_back_behind_its_start() {
    let retentions = [Retention::Limits, Retention::WorkQueue];
    for (seed, retention) in SEEDS.zip(retentions.into_iter().cycle()) {
        let mut world = World::plain(seed, |setup| {
            roomy(setup);
            setup.stream.retention = retention;
        });
        world.publish(10);
        world.happened.extend([Mishap::Purge, Mishap::NatsRestore]);
        world.nats().purge_until(10);
        world.name_first_frame();
        world.kill_and_delete_segments();
        world.nats().restore_to(0);
        world.stage.pass(WRITEBACK);
        // Nobody has acknowledged what a work queue holds, however far it has come since.
        world.publish(if retention == Retention::Limits {
            3
        } else {
            20
        });
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn released_rows_that_a_blank_spool_is_given_again_are_not_doubled_unreported() {
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| setup.mix.bad = 0);
        world.name_first_frame();
        world.stage.pass(WRITEBACK * 5);
        world.publish(4);
        world.nats().sync();
        world.take_in(0);
        world.strike(Mishap::Release);
        world.kill_and_delete_segments();
        world.deliver(8);
        // A crash of NATS can undo the acknowledgements.
        (0..4).for_each(|_| world.strike(Mishap::NatsKill));
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}
