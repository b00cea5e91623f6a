//! The whole box loses its power under load, again and again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use spool_rig::telemetry::{STREAM, TABLE};
use spool_rig::{Fault, NatsClient, Telemetry, rounds, wait_until};

use crate::publisher::Publisher;
use crate::site::{PACKAGE, Site};

#[test]
#[ignore = "needs scripts/test-box"]
fn every_message_that_nats_confirmed_is_in_the_table_once() {
    let site = Site::running(PACKAGE);

    assert_eq!(cut_until_harmed(site), Harm::NONE);
}

#[test]
#[ignore = "needs scripts/test-box"]
fn without_spools_syncs_the_same_cuts_lose_messages() {
    let mut site = Site::new();
    site.install(PACKAGE);
    // Only this unit gets the library, so NATS still syncs.
    site.guest.run(
        r"mkdir /etc/systemd/system/spool.service.d
        printf '[Service]\nEnvironment=LD_PRELOAD=libeatmydata.so\n' >/etc/systemd/system/spool.service.d/no-syncs.conf
        systemctl enable --now spool",
    );
    let pid = site.unit("MainPID");
    site.guest
        .run(&format!("grep -q libeatmydata /proc/{pid}/maps"));

    let harm = cut_until_harmed(site);

    assert!(
        harm.missing > 0,
        "the cuts would not notice a missing sync: {harm:?}"
    );
}

/// How the table differs from what NATS confirmed, in messages.
#[derive(Debug, PartialEq, Eq)]
struct Harm {
    missing: usize,
    doubled: usize,
    /// Rows whose payload was never published.
    altered: usize,
}

impl Harm {
    const NONE: Harm = Harm {
        missing: 0,
        doubled: 0,
        altered: 0,
    };
}

/// What spool is doing when the power goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Moment {
    /// ClickHouse is out of reach, and the log has the only copy of what was acknowledged.
    Outage,
    Delivering,
    /// The table has a batch whose reply was lost.
    InDoubt,
    /// NATS has only just begun to confirm, and spool is starting or reconnecting.
    Starting,
}

const CYCLE: [Moment; 5] = [
    Moment::Outage,
    Moment::Delivering,
    Moment::InDoubt,
    Moment::Starting,
    Moment::Delivering,
];

/// In an outage, at least this many messages depend on spool's syncs alone.
const ACKNOWLEDGED_BEFORE_CUT: u64 = 50;

/// Makes all the cuts, unless it finds harm before. It counts once a cycle, so that the other cuts
/// meet a backlog that has been through several.
fn cut_until_harmed(mut site: Site) -> Harm {
    // The first cut is to find a box that was set up long ago.
    site.wait_until_drained();
    site.guest.run("sync");

    let (cuts, seed) = (rounds(50), fastrand::u64(..));
    println!("the moments come from the seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let mut confirmed = BTreeMap::new();
    for (cut, moment) in (1..=cuts).zip(CYCLE.into_iter().cycle()) {
        let (run, started) = (format!("cut-{cut}"), Instant::now());
        let publisher = work_until(moment, &mut site, &run);
        publisher.wait_for_more(random.usize(1..if moment == Moment::Starting { 10 } else { 200 }));
        let discarded_bytes = site.guest.cut_power();
        let numbers = publisher.stop();

        // Until the next round has chosen its moment, the backlog stays in the log.
        site.link.set(Fault::Refuse);
        site.guest.power_on();
        println!(
            "cut {cut}, {moment:?}: {} confirmed, {discarded_bytes} bytes discarded by the disk, {:.0?}",
            numbers.len(),
            started.elapsed(),
        );
        confirmed.insert(run, numbers);

        if moment == Moment::Outage || cut == cuts {
            site.link.set(Fault::Pass);
            site.wait_until_drained();
            let harm = compare(&site, &confirmed);
            println!(
                "of {} confirmed: {harm:?}",
                confirmed.values().map(BTreeSet::len).sum::<usize>()
            );
            if harm != Harm::NONE {
                return harm;
            }
        }
    }
    Harm::NONE
}

/// Puts the box under load, and returns once `moment` has come.
fn work_until(moment: Moment, site: &mut Site, run: &str) -> Publisher {
    let nats = site.nats();
    let first_of_run = stream_state(&nats, "last_seq") + 1;
    let faults = site.link.traffic().faults;
    site.link.set(match moment {
        Moment::Outage => Fault::Refuse,
        Moment::InDoubt => Fault::LoseReplyThenRefuse,
        Moment::Delivering | Moment::Starting => Fault::Pass,
    });
    let publisher = Publisher::start(&nats, run);
    if moment == Moment::Starting {
        return publisher;
    }

    wait_until("NATS has deleted enough of this run", || {
        stream_state(&nats, "first_seq") >= first_of_run + ACKNOWLEDGED_BEFORE_CUT
    });
    match moment {
        Moment::InDoubt => site.link.wait_for_faults(faults + 1),
        Moment::Delivering => {
            wait_until("the table has a row of this run", || {
                site.clickhouse.count_by_run(TABLE).contains_key(run)
            });
        }
        Moment::Outage | Moment::Starting => {}
    }
    publisher
}

fn stream_state(nats: &NatsClient, field: &str) -> u64 {
    nats.stream_info(STREAM)["state"][field]
        .as_u64()
        .expect("a sequence")
}

/// Compares the table's payloads with the records that were confirmed in each run.
fn compare(site: &Site, confirmed: &BTreeMap<String, BTreeSet<u64>>) -> Harm {
    let rows = site.clickhouse.rows(&format!(
        "SELECT raw, count() AS copies, JSONExtractString(raw, 'metadata', 'run') AS run, \
         JSONExtractUInt(raw, 'metadata', 'sequence') AS number FROM {TABLE} GROUP BY raw"
    ));
    let (mut harm, mut missing) = (Harm::NONE, confirmed.clone());
    for row in rows {
        let (run, number) = (
            row["run"].as_str().unwrap(),
            row["number"].as_u64().unwrap(),
        );
        let is_intact = Telemetry::run(run).message(number).payload == row["raw"].as_str().unwrap();
        match missing.get_mut(run) {
            Some(numbers) if is_intact => _ = numbers.remove(&number),
            _ => harm.altered += 1,
        }
        harm.doubled += usize::from(row["copies"] != 1);
    }
    for (run, numbers) in missing {
        if let (Some(first), Some(last)) = (numbers.first(), numbers.last()) {
            println!(
                "{run} lacks {} records, from number {first} to {last}",
                numbers.len()
            );
        }
        harm.missing += numbers.len();
    }
    harm
}
