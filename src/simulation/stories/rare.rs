//! Meetings of faults that are too rare for the fixed set of seeds to find.

use std::path::Path;
use std::time::Duration;

use spool_wal::{Group, Limits, Log, Tail, Writer};

use super::{SEEDS, exactly_once, roomy};
use crate::jetstream::Retention;
use crate::simulation::clickhouse::{Obstacle, WRITEBACK};
use crate::simulation::faults::Mishap;
use crate::simulation::setup::{Limit, ROOMY, Share, TIGHT};
use crate::simulation::stage::DIR;
use crate::simulation::world::World;

impl World {
    fn step_without_nats_until(&mut self, is_reached: impl Fn(&Self) -> bool) {
        self.step_until(|world| {
            world.nats().kill();
            is_reached(world)
        });
    }

    /// Puts each dead letter among the dead letters a second time, as damage to the checkpoint can.
    fn bury_again(&mut self) {
        self.stop_daemon();
        let limits = Limits {
            max_bytes: 1 << 20,
            segment_bytes: 4096,
            evidence_bytes: 0,
        };
        let log = Log::new(
            self.stage.disk.clone(),
            &Path::new(DIR).join("dead"),
            limits,
        );
        let (mut writer, mut reader) = (
            Writer::open(log.clone(), &Tail::default()).unwrap(),
            log.reader(),
        );
        for frame in Vec::from_iter(std::iter::from_fn(|| reader.next_frame().unwrap())) {
            let mut group = Group::default();
            frame
                .unpack()
                .unwrap()
                .records()
                .for_each(|record| group.push(&record));
            writer
                .append(&group, frame.source(), |_| Vec::new())
                .unwrap();
        }
        self.deliver(0);
    }

    /// Rows flow until an insert stalls, and goes on running.
    fn abandon_an_insert(&mut self) {
        self.stage.set_flakiness(6);
        while self.clickhouse().is_quiet() {
            self.work(1);
        }
        self.stage.set_flakiness(0);
    }
}

#[test]
fn a_stream_that_goes_back_twice_into_old_messages_gives_none_of_them_again() {
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| {
            roomy(setup);
            setup.remembered_messages = 32;
        });
        world.deliver(96);
        for kept in [17, 2] {
            world.nats().restore_to(kept);
            world.step_until(|world| world.nats().is_up());
            world.deliver(10);
        }
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn a_stream_that_goes_back_before_it_is_asked_about_a_gap_has_lost_nothing_there() {
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| {
            roomy(setup);
            (setup.stream.share, setup.mix.others) = (Share::Narrowed, 2);
        });
        world.deliver(10);
        world.publish(6);
        world.tick(Duration::ZERO, 1, 0);
        world.happened.insert(Mishap::NatsRestore);
        world.nats().restore_to(10);
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn a_stream_at_its_limit_is_taken_from_its_very_edge() {
    for (seed, limit) in SEEDS.zip(
        [Limit::Messages(50), Limit::PerSubject(40)]
            .into_iter()
            .cycle(),
    ) {
        let mut world = World::plain(seed, |setup| {
            roomy(setup);
            setup.stream.limit = Some(limit);
        });
        world.publish(70);
        assert_eq!(
            world.steady().and_then(|()| world.verdict()),
            Ok(()),
            "seed {seed}"
        );
    }
}

#[test]
fn a_consumer_that_cannot_be_moved_and_falls_back_in_a_crash_gives_nothing_twice() {
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| {
            roomy(setup);
            (setup.stream.retention, setup.stream.has_one_consumer_slot) =
                (Retention::Interest, true);
            (setup.stream.can_reset, setup.remembered_messages) = (false, 32);
        });
        world.deliver(0);
        world.publish(64);
        world.deliver(0);
        world.strike(Mishap::NatsKill);
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

/// The stream had dropped them before spool came, and a crash of NATS may bring them back.
#[test]
fn messages_from_before_the_start_are_named_if_their_frame_is_lost() {
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| {
            roomy(setup);
            setup.stream.retention = Retention::Interest;
        });
        world.publish(4 + seed % 10);
        world.step_until(|world| world.nats().published_at_first_pull.is_some());
        world.strike(Mishap::NatsKill);
        world.clickhouse().is_box_cut_off = true;
        while world.witness.heard().logged.is_empty() {
            world.publish(1);
            world.tick(Duration::from_millis(500), 1, 1);
        }
        world.strike(Mishap::SegmentDamage);
        world.clickhouse().is_box_cut_off = false;
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn a_row_policy_that_was_always_there_costs_nothing_while_nothing_fails() {
    let mut world = World::plain(0, exactly_once);
    world.stage.pass(WRITEBACK);
    world.strike(Mishap::RowPolicy);
    world.deliver(40);
    assert!(world.ledger_shows(|ledger| ledger.hides_rows));
    assert_eq!(world.verdict(), Ok(()));
}

#[test]
fn each_resend_under_a_row_policy_is_reported_though_the_checkpoint_is_lost_again() {
    let mut world = World::plain(0, exactly_once);
    world.strike(Mishap::RowPolicy);
    world.deliver(5);
    for fuse in 1..20 {
        world.strike(Mishap::CheckpointLost);
        world.stage.light_fuse(fuse);
        world.step_until(|world| world.daemon.is_some());
        world.step_until(|world| {
            world
                .daemon
                .as_ref()
                .is_none_or(|daemon| daemon.flusher.is_drained())
        });
    }
    assert_eq!(world.verdict(), Ok(()));
}

#[test]
fn a_retried_letter_that_was_buried_twice_is_repaired_once() {
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| {
            exactly_once(setup);
            setup.mix.bad = 2;
        });
        world.deliver(8);
        world.bury_again();
        world.clickhouse().shape.is_strict = false;
        world.strike(Mishap::RetryDead);
        world.deliver(0);
        world.crash_clickhouse(|_| true);
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn restored_rows_are_not_sent_again_while_nats_is_away_and_their_insert_still_runs() {
    for seed in SEEDS {
        let mut world = World::plain(seed, exactly_once);
        world.spool(10);
        world.stop_daemon();
        world.kill_and_delete_segments();
        world.clickhouse().stalls_next_insert = true;
        world.step_until(|world| !world.clickhouse().is_quiet());
        world.cut_power();
        world.nats().kill();
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn a_power_cut_does_not_hide_that_a_batch_in_doubt_went_to_the_other_replica() {
    let has_no_plan = |world: &World| world.ledger_shows(|ledger| ledger.plans().is_empty());
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| (setup.shape.replicas, setup.mix.bad) = (2, 0));
        world.stage.pass(WRITEBACK);
        world.clickhouse().obstacle = Some(Obstacle::Impostor);
        world.publish(6);
        world.step_until(|world| {
            world.ledger_shows(|ledger| !ledger.plans().is_empty())
                && world
                    .daemon
                    .as_ref()
                    .is_some_and(|daemon| daemon.flusher.progress().is_in_doubt)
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
            (setup.stream.retention, setup.segments, setup.mix.bad) = (Retention::Limits, ROOMY, 0);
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
            (
                setup.stream.retention,
                setup.mix.bad,
                setup.shape.throws_late,
            ) = (Retention::Limits, 2, false);
        });
        while !world.nats().messages.iter().any(|message| message.is_bad) {
            world.publish(4);
        }
        world.step_until(|world| world.ledger_shows(|ledger| ledger.dead_rows() > 0));
        world.kill_and_delete_segments();
        if is_retried {
            world.step_without_nats_until(|world| {
                world.ledger_shows(|ledger| ledger.holes().next().is_some())
            });
            world.clickhouse().shape.is_strict = false;
            world.strike(Mishap::RetryDead);
            world.step_without_nats_until(|world| world.requests.is_empty());
        }
        world.strike(Mishap::Purge);
        assert_eq!(
            world.verdict(),
            Ok(()),
            "seed {seed}, retried: {is_retried}"
        );
    }
}

#[test]
fn what_a_filtered_interest_stream_drops_with_our_consumer_is_counted() {
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| {
            roomy(setup);
            (setup.stream.retention, setup.stream.share) = (Retention::Interest, Share::Filtered);
        });
        world.deliver(0);
        world.deliver(5);
        world.stop_daemon();
        world.publish(20);
        world.nats().delete_our_consumer();
        world.deliver(0);
        let counted: u64 = world
            .witness
            .heard()
            .losses
            .iter()
            .map(|loss| loss.rows)
            .sum();
        assert_eq!(counted, 20, "seed {seed}");
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn what_a_limit_for_each_subject_removes_is_counted_though_the_stream_goes_back_behind_the_cause() {
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| {
            roomy(setup);
            (setup.stream.share, setup.stream.limit) =
                (Share::Filtered, Some(Limit::PerSubject(40)));
            setup.mix.others = 4;
        });
        world.deliver(0);
        world.deliver(10);
        world.stop_daemon();
        world.publish(90);
        world.nats().restore_to(50);
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn a_blank_spool_counts_what_has_expired_in_front_of_its_old_consumer() {
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| {
            roomy(setup);
            setup.stream.limit = Some(Limit::Messages(20));
        });
        world.deliver(0);
        world.kill_and_delete_segments();
        world.publish(50);
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn a_skipped_batch_that_has_landed_is_looked_for_though_its_letters_were_evicted() {
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| {
            roomy(setup);
            (setup.segments, setup.dead_segments, setup.mix.bad) = (TIGHT, TIGHT, 2);
        });
        world.deliver(5);
        world.clickhouse().stalls_next_insert = true;
        while world.clickhouse().is_quiet() {
            world.work(1);
        }
        world.strike(Mishap::Skip);
        world.deliver(600);
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}
