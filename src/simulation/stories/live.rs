//! `catch_up: live_first`, with what changes a backlog from outside.

use super::{SEEDS, exactly_once};
use crate::config::{CatchUp, OnFull};
use crate::flusher::Book;
use crate::simulation::faults::Mishap;
use crate::simulation::setup::Setup;
use crate::simulation::world::World;

/// Stops as soon as new rows have been delivered, and older ones still wait.
fn with_live_rows_ahead(seed: u64, adjust: impl FnOnce(&mut Setup)) -> World {
    let mut world = World::plain(seed, |setup| {
        exactly_once(setup);
        (setup.catch_up, setup.shape.has_identity) = (CatchUp::LiveFirst, seed.is_multiple_of(2));
        adjust(setup);
    });
    world.spool(100);
    world.stage.pass(std::time::Duration::from_secs(5));
    world.step_until(|world| {
        world.ledger_shows(|ledger| {
            let first_open = ledger.first_open(Book::Log).0;
            ledger.plans().is_empty()
                && ledger
                    .map(Book::Log)
                    .receipts()
                    .any(|(run, _)| run.keys.start > first_open)
        })
    });
    world
}

#[test]
fn a_copy_is_drained_and_released_while_live_rows_are_ahead() {
    for seed in SEEDS {
        let mut world = with_live_rows_ahead(seed, |_| {});
        world.strike(Mishap::Release);
        world.work(5);
        world.verdict().unwrap();
    }
}

#[test]
fn the_oldest_rows_are_dropped_while_live_rows_are_ahead() {
    for seed in SEEDS {
        let mut world = with_live_rows_ahead(seed, |setup| {
            (setup.on_full, setup.segments) = (OnFull::DropOldest, 12)
        });
        world.spool(1_500);
        assert!(world.ledger_shows(|ledger| ledger.totals.lost_rows > 0));
        world.verdict().unwrap();
    }
}

#[test]
fn a_plan_of_live_rows_outlasts_the_loss_of_either_slot() {
    for seed in SEEDS {
        let mut world = with_live_rows_ahead(seed, |_| {});
        world.strike(Mishap::CheckpointDamage);
        world.strike(Mishap::TokensForgotten);
        world.verdict().unwrap();
    }
}
