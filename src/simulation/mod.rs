//! The real log, intake and flusher on a simulated disk, between models of both servers.
//!
//! A run is a storm of faults, a calm and a steady flow, after which the `oracle` holds the table
//! against the promise. Every choice follows from the seed: `SPOOL_SEED=N scripts/simulate` tells
//! that run's story.

mod clickhouse;
mod daemon;
mod faults;
mod harm;
mod message;
mod nats;
mod operator;
mod oracle;
mod setup;
mod stage;
mod stories;
mod witness;
mod world;

use std::panic::catch_unwind;

use world::World;

const RUNS_IN_CI: u64 = 500;

fn number_from(variable: &str) -> Option<u64> {
    std::env::var(variable)
        .ok()
        .map(|text| text.parse().expect("a number"))
}

fn run(seed: u64, is_told: bool) -> (World, Result<(), String>) {
    let mut world = World::new(seed, is_told);
    world.storm();
    let verdict = world
        .calm()
        .and_then(|()| world.steady())
        .and_then(|()| oracle::judge(&world));
    (world, verdict)
}

#[test]
fn every_seed_keeps_the_promise() {
    let replayed = number_from("SPOOL_SEED");
    let runs = number_from("SPOOL_RUNS").unwrap_or(RUNS_IN_CI);
    let first = replayed.or(number_from("SPOOL_FIRST_SEED")).unwrap_or(0);
    let seeds = first..first + if replayed.is_some() { 1 } else { runs };
    let failure = |seed| {
        let outcome = catch_unwind(|| {
            let (world, verdict) = run(seed, replayed.is_some());
            verdict.map_err(|breach| format!("{breach:.200}\n    after {:?}", world.happened))
        });
        outcome
            .unwrap_or(Err("a panic".into()))
            .err()
            .map(|breach| format!("seed {seed}: {breach}"))
    };
    let failures: Vec<_> = seeds.clone().filter_map(failure).take(40).collect();
    assert!(
        failures.is_empty(),
        "replay with SPOOL_SEED=N scripts/simulate\n{}",
        failures.join("\n")
    );
    println!("seeds {seeds:?} keep the promise");
}

#[test]
fn one_seed_replays_one_run() {
    let end = |seed| {
        let world = run(seed, false).0;
        let disk = &world.stage.disk;
        (
            world.stage.now(),
            Vec::from_iter(
                disk.paths()
                    .into_iter()
                    .map(|path| (disk.contents(&path), path)),
            ),
        )
    };
    for seed in 0..number_from("SPOOL_RUNS").unwrap_or(10) {
        let (first, second) = (end(seed), end(seed));
        assert_eq!(first.0, second.0, "seed {seed} ends at two times");
        for (one, other) in first.1.iter().zip(&second.1) {
            assert_eq!(one, other, "seed {seed} leaves a file in two ways");
        }
        assert_eq!(
            first.1.len(),
            second.1.len(),
            "seed {seed} leaves two sets of files"
        );
    }
    assert!(end(0) != end(1));
}
