//! The oracle itself: breaches that it must not excuse.

use super::{exactly_once, roomy};
use crate::simulation::faults::Mishap;
use crate::simulation::oracle;
use crate::simulation::setup::Share;
use crate::simulation::world::World;

#[track_caller]
fn assert_breach(world: &World, breach: &str) {
    let verdict = oracle::judge(world);
    assert!(
        verdict.as_ref().is_err_and(|words| words.contains(breach)),
        "{verdict:?}"
    );
}

#[test]
fn an_overstated_loss_excuses_no_row_outside_it() {
    let mut world = World::plain(0, |setup| {
        exactly_once(setup);
        (setup.stream.share, setup.mix.others) = (Share::Filtered, 2);
    });
    world.deliver(20);
    world.stop_daemon();
    world.publish(40);
    world.nats().purge_until(60);
    world.drain().unwrap();
    assert_eq!(oracle::judge(&world), Ok(()));

    let first = world.witness.heard().logged.first().copied().unwrap();
    world.clickhouse().lose_rows(|id| id == first);
    assert_breach(&world, &format!("in no report: [{first}]"));
}

#[test]
fn a_lost_checkpoint_excuses_no_row() {
    let mut world = World::plain(0, exactly_once);
    world.deliver(20);
    world.strike(Mishap::CheckpointLost);
    world.drain().unwrap();
    assert_eq!(oracle::judge(&world), Ok(()));

    world.clickhouse().lose_rows(|id| id == 7);
    assert_breach(&world, "in no report: [7]");
}

#[test]
fn forgotten_tokens_excuse_no_copy_under_another_token() {
    let mut world = World::plain(0, roomy);
    world.deliver(5);
    world.strike(Mishap::TokensForgotten);
    world.drain().unwrap();
    assert_eq!(oracle::judge(&world), Ok(()));

    world.clickhouse().store_again(3, false);
    assert_breach(&world, "doubled");
}

#[test]
fn a_retry_is_judged_by_the_level_of_its_own_time() {
    let mut world = World::plain(0, roomy);
    world.deliver(5);
    world.strike(Mishap::IdentityAdded);
    world.drain().unwrap();
    world.deliver(5);

    world.clickhouse().store_again(3, true);
    assert_eq!(oracle::judge(&world), Ok(()));
    world.clickhouse().store_again(8, true);
    assert_breach(&world, "doubled");
}
