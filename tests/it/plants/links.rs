//! Links that are slow, cut or shared. `SPOOL_LINK_ROWS=100000` runs them at full scale.

use std::time::{Duration, Instant};

use spool_rig::telemetry::TABLE;
use spool_rig::{Fault, Plant, Proxy, wait_until};

use crate::plant;

/// A stopped daemon with a backlog, default batches and a proxy. Also gives the number of rows.
fn plant_with_backlog(rows: u64) -> (Plant, Proxy, u64) {
    let rows = std::env::var("SPOOL_LINK_ROWS")
        .map_or(rows, |text| text.parse().expect("a number of rows"));
    let mut plant = plant();
    plant.add_identity_columns();
    plant
        .daemon
        .unset("clickhouse.sink_batch")
        .set("clickhouse.enabled", false)
        .start();
    plant.publish(rows);
    plant.wait_until_acknowledged();
    plant.daemon.stop();
    plant.daemon.set("clickhouse.enabled", true);
    let proxy = plant.proxy();
    (plant, proxy, rows)
}

/// In steps, so that patience is asked for progress and not for the whole.
fn wait_for_rows(plant: &Plant, rows: u64) {
    (1..=20).for_each(|step| plant.clickhouse.wait_for_rows(TABLE, rows * step / 20));
}

#[test]
fn a_backlog_drains_over_a_thin_link_that_is_cut_again_and_again() {
    let (mut plant, proxy, rows) = plant_with_backlog(6_000);
    proxy.set(Fault::ThinLink {
        bytes_per_second: 256_000 / 8,
        delay: Duration::from_millis(600),
        cut_every: Some(Duration::from_secs(5)),
    });
    let started = Instant::now();
    plant.daemon.start();
    wait_for_rows(&plant, rows);
    let (took, traffic) = (started.elapsed(), proxy.traffic());
    plant.wait_for_exactly(rows);

    assert!(traffic.faults > 0);
    println!(
        "{rows} rows in {took:.0?}: {} bytes in {} requests, {} of them whole inserts and {} cut",
        traffic.bytes, traffic.requests, traffic.inserts, traffic.faults
    );
}

#[test]
fn live_rows_pass_a_backlog_and_all_arrive_once_through_kills_and_cuts() {
    let (mut plant, proxy, rows) = plant_with_backlog(60_000);
    let thin_link = |cut_every| Fault::ThinLink {
        bytes_per_second: 256_000 / 8,
        delay: Duration::from_millis(50),
        cut_every,
    };
    proxy.set(thin_link(None));
    plant
        .daemon
        .set("clickhouse.catch_up", "live_first")
        .start();
    let load = plant.load(20);
    let stored = |plant: &Plant, run: &str| {
        plant
            .clickhouse
            .count_by_run(TABLE)
            .get(run)
            .map_or(0, |count| count.rows)
    };
    for cut_every in [None, Some(Duration::from_secs(5)), None] {
        proxy.set(thin_link(cut_every));
        let (published, old) = (load.published() + 1, stored(&plant, "a"));
        wait_until("the new rows and more old ones are there", || {
            stored(&plant, "load-1") >= published && stored(&plant, "a") > old
        });
        assert!(stored(&plant, "a") < rows);
        plant.daemon.kill();
        plant.daemon.start();
    }
    wait_until("inspect says when the backlog will be gone", || {
        plant
            .daemon
            .run(&["inspect"])
            .stdout
            .contains("Backlog gone in about")
    });

    proxy.set(Fault::Pass);
    plant.wait_for_exactly(rows + load.stop());
}

#[test]
fn live_rows_go_first_also_when_an_interval_brings_more_than_a_batch() {
    let (mut plant, proxy, rows) = plant_with_backlog(60_000);
    plant
        .daemon
        .set("clickhouse.max_bytes_per_second", "32kB")
        .set("clickhouse.catch_up", "live_first");
    proxy.set(Fault::Refuse);
    plant
        .daemon
        .set("clickhouse.sink_batch.sink_batch_interval_ms", 20_000)
        .start();
    // The newest rows are all younger than the interval when the link returns.
    let load = plant.load(400);
    wait_until("some batches of new rows wait", || {
        plant.daemon.inspect()["backlog_rows"].as_u64() > Some(rows + 3_000)
    });
    proxy.set(Fault::Pass);
    wait_until("a new row is there", || {
        plant.clickhouse.count_by_run(TABLE).contains_key("load-1")
    });
    assert!(
        plant
            .clickhouse
            .count_by_run(TABLE)
            .get("a")
            .is_none_or(|old| old.rows < rows)
    );

    plant
        .daemon
        .unset("clickhouse.max_bytes_per_second")
        .unset("clickhouse.sink_batch")
        .restart();
    plant.wait_for_exactly(rows + load.stop());
}

#[test]
fn the_rate_limit_holds() {
    const BYTES_PER_SECOND: u64 = 64_000;
    let (mut plant, proxy, rows) = plant_with_backlog(10_000);
    plant
        .daemon
        .set("clickhouse.max_bytes_per_second", BYTES_PER_SECOND);
    let started = Instant::now();
    plant.daemon.start();
    wait_for_rows(&plant, rows);
    let rate = proxy.traffic().bytes as f64 / started.elapsed().as_secs_f64();
    plant.wait_for_exactly(rows);

    // A busy machine can only lower the rate, so only the upper bound is asserted.
    println!("{rate:.0} bytes a second, headers included, under a limit of {BYTES_PER_SECOND}");
    assert!(rate <= BYTES_PER_SECOND as f64 * 1.1);
}

#[test]
fn an_insert_that_stalls_is_given_up_and_sent_again() {
    let mut plant = plant();
    let proxy = plant.proxy();
    proxy.set(Fault::StallInserts);
    plant.daemon.start();
    plant.publish(100);
    wait_until("the insert is sent again", || proxy.traffic().inserts >= 2);
    plant.daemon.wait_for_log("has not answered");

    proxy.set(Fault::Pass);
    plant.wait_for_exactly(100);
}

#[test]
fn a_bad_row_is_found_over_a_link_that_is_cut_sooner_than_a_full_dry_run_ends() {
    let (mut plant, proxy, rows) = plant_with_backlog(1_500);
    plant.nats.publish(crate::status::refused_rows(1));
    plant.daemon.set("clickhouse.enabled", false).start();
    plant.wait_until_acknowledged();
    proxy.set(Fault::ThinLink {
        bytes_per_second: 100_000,
        delay: Duration::ZERO,
        cut_every: Some(Duration::from_secs(3)),
    });
    plant.daemon.set("clickhouse.enabled", true).restart();

    plant.wait_for_exactly(rows);
    assert_eq!(plant.daemon.inspect()["dead_rows"], 1);
}
