//! One fault after another, under load.

use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use spool_rig::telemetry::TABLE;
use spool_rig::{Fault, rounds, wait_until_ok};

use super::{Route, Site};

const RETAIN: Duration = Duration::from_secs(15);

#[derive(Debug, Clone, Copy)]
enum Mishap {
    KillReplica,
    FreezeReplica,
    KillZooKeeper,
    FreezeZooKeeper,
    StopFetches,
    LoseReply,
    KillSpool,
}

const MISHAPS: [Mishap; 7] = {
    use Mishap::*;
    [
        KillReplica,
        FreezeReplica,
        KillZooKeeper,
        FreezeZooKeeper,
        StopFetches,
        LoseReply,
        KillSpool,
    ]
};

impl Site {
    /// Waits until a replica has taken another insert, and returns how long that took.
    fn time_next_delivery(&mut self) -> Duration {
        let delivered = |site: &Site| {
            site.plant
                .daemon
                .metric("spool_insert_duration_seconds_count")
        };
        let (began, before) = (Instant::now(), delivered(self));
        // The first may have been answered before the fault.
        spool_rig::wait_until("new rows arrive", || delivered(self) >= before + 2.0);
        began.elapsed()
    }

    /// Causes it, and ends it again. Returns how long new rows were held up while a replica took
    /// writes.
    fn suffer(&mut self, mishap: Mishap, victim: usize) -> Duration {
        let mut held_up = Duration::ZERO;
        match mishap {
            Mishap::KillReplica => {
                self.replica(victim).kill();
                held_up = self.time_next_delivery();
                self.replica(victim).start();
            }
            Mishap::FreezeReplica => {
                self.replica(victim).process().signal(Signal::STOP);
                // A balancer's health check takes a while.
                sleep(Duration::from_secs(2));
                self.balancer
                    .route_to(&[[&self.second, &self.plant.clickhouse][victim]]);
                held_up = self.time_next_delivery() + Duration::from_secs(2);
                self.replica(victim).process().signal(Signal::CONT);
                self.balancer
                    .route_to(&[&self.plant.clickhouse, &self.second]);
            }
            Mishap::KillZooKeeper => {
                self.zookeeper.process().kill();
                self.zookeeper.start();
            }
            Mishap::FreezeZooKeeper => {
                self.zookeeper.process().signal(Signal::STOP);
                sleep(Duration::from_secs(5));
                self.zookeeper.process().signal(Signal::CONT);
            }
            Mishap::StopFetches => {
                self.replica(victim)
                    .query(&format!("SYSTEM STOP FETCHES {TABLE}"));
                self.proxies
                    .iter()
                    .for_each(|proxy| proxy.set(Fault::LoseReply));
                held_up = self.time_next_delivery().max(self.time_next_delivery());
                self.replica(victim)
                    .query(&format!("SYSTEM START FETCHES {TABLE}"));
            }
            Mishap::LoseReply => self
                .proxies
                .iter()
                .for_each(|proxy| proxy.set(Fault::LoseReply)),
            Mishap::KillSpool => {
                self.plant.daemon.kill();
                self.plant.daemon.start();
            }
        }
        for index in 0..2 {
            let sync = format!("SYSTEM SYNC REPLICA {TABLE} PULL");
            wait_until_ok("the replica takes writes", || {
                self.replica(index).try_query(&sync)
            });
        }
        held_up.max(self.time_next_delivery())
    }
}

fn storm(route: Route) {
    let seed = fastrand::u64(..);
    println!("the faults come from the seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let mut site = Site::new(route, RETAIN);
    site.plant.daemon.start();
    let load = site.plant.load(200);

    let mut longest = (Duration::ZERO, Mishap::LoseReply);
    let mut mishaps = Vec::from_iter(
        MISHAPS
            .into_iter()
            .cycle()
            .take(rounds(MISHAPS.len() as u64) as usize),
    );
    random.shuffle(&mut mishaps);
    for &mishap in &mishaps {
        sleep(Duration::from_millis(random.u64(..300)));
        let held_up = site.suffer(mishap, random.usize(..2));
        if held_up > longest.0 {
            longest = (held_up, mishap);
        }
    }

    let rows = load.stop();
    site.expect_once_on_both(rows);
    let (faults, (held_up, mishap)) = (mishaps.len(), longest);
    println!(
        "{route:?}: {faults} faults, {rows} rows; new rows were held up for {held_up:.1?} at most, by {mishap:?}"
    );
}

#[test]
#[ignore = "needs ZooKeeper"]
fn through_a_list() {
    storm(Route::List);
}

#[test]
#[ignore = "needs ZooKeeper"]
fn through_a_balancer() {
    storm(Route::Balancer);
}
