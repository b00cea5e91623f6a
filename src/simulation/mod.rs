//! The real log, intake and flusher on a simulated disk, between models of both servers.
//!
//! A run is a storm of faults and then a calm, after which the `oracle` holds the table against the
//! promise. Every choice follows from the seed: `SPOOL_SEED=N scripts/simulate` tells that run's story.

mod clickhouse;
mod daemon;
mod faults;
mod nats;
mod oracle;
mod stage;
mod stories;
mod world;

use std::panic::catch_unwind;

use spool_wal::simulation::Fault;

use world::World;

const RUNS_IN_CI: u64 = 500;

fn number_from(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|text| text.parse().expect("a number"))
}

fn run(seed: u64, is_told: bool) -> (World, Result<(), String>) {
    let mut world = World::new(seed, is_told);
    world.storm();
    let verdict = world.calm().and_then(|()| oracle::judge(&world));
    (world, verdict)
}

#[test]
fn every_seed_keeps_the_promise() {
    let replayed = number_from("SPOOL_SEED");
    let runs = number_from("SPOOL_RUNS").unwrap_or(RUNS_IN_CI);
    let first = replayed.or(number_from("SPOOL_FIRST_SEED")).unwrap_or(0);
    let seeds = first..first + if replayed.is_some() { 1 } else { runs };
    let failure = |seed| {
        let verdict = catch_unwind(|| run(seed, replayed.is_some()).1).unwrap_or(Err("a panic".into()));
        verdict.err().map(|breach| format!("seed {seed}: {breach}"))
    };
    let failures: Vec<_> = seeds.clone().filter_map(failure).take(40).collect();
    assert!(failures.is_empty(), "replay with SPOOL_SEED=N scripts/simulate\n{}", failures.join("\n"));
    println!("seeds {seeds:?} keep the promise");
}

#[test]
fn one_seed_replays_one_run() {
    let end = |seed| {
        let world = run(seed, false).0;
        let disk = &world.stage.disk;
        (world.stage.now(), Vec::from_iter(disk.paths().iter().map(|path| disk.contents(path))))
    };
    assert!((0..10).all(|seed| end(seed) == end(seed)));
    assert!(end(0) != end(1));
}

/// On a work queue and with no other fault, so that nothing can make up for a mistake.
#[test]
fn any_disk_call_may_fail() {
    for is_in_recovery in [false, true] {
        for fault in [Fault::Once, Fault::Lasting, Fault::Crash] {
            let mut nth = 1;
            while let Some(verdict) = fail_nth_call(nth, fault, is_in_recovery) {
                assert_eq!(verdict, Ok(()), "call {nth}, {fault:?}, in recovery: {is_in_recovery}");
                nth += 1;
            }
            assert!(nth > 30, "only {nth} calls were made");
        }
    }
}

/// `None` if there were fewer calls than that.
fn fail_nth_call(nth: u64, fault: Fault, is_in_recovery: bool) -> Option<Result<(), String>> {
    let mut world = World::plain(0, |_| {});
    if is_in_recovery {
        world.work(10);
        world.cut_power();
    }
    world.stage.disk.fail(nth, fault);
    world.work(if is_in_recovery { 6 } else { 16 });
    if world.stage.disk.struck().is_none() && world.crashes == 0 {
        return None;
    }
    // What the page cache showed, but the disk never had, goes now.
    world.stage.disk.mend();
    world.work(4);
    world.cut_power();
    Some(world.calm().and_then(|()| oracle::judge(&world)))
}
