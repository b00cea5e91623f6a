//! One replica has rows that the other lacks.

use std::time::Duration;

use spool_rig::telemetry::TABLE;
use spool_rig::{Count, Fault, wait_until, wait_until_ok};

use super::{Route, Site};

const RETAIN: Duration = Duration::from_secs(6);

#[test]
#[ignore = "needs ZooKeeper"]
fn rows_that_die_with_a_replica_behind_a_balancer_are_sent_again() {
    let mut site = Site::new(Route::Balancer, 3 * RETAIN);
    site.plant.daemon.start();
    site.deliver_to_first_alone(500);
    let name = site.plant.clickhouse.query("SELECT getMacro('replica')");

    site.plant.clickhouse.kill();
    site.balancer.route_to(&[&site.second]);
    site.second.query(&format!("SYSTEM START FETCHES {TABLE}"));
    site.plant.publish(200);
    site.second.wait_for_rows(TABLE, 200);
    wait_until("the status tells of them", || {
        site.plant.daemon.inspect()["unconfirmed_rows"].as_u64() >= Some(500)
    });
    // It counts as active until its session with ZooKeeper has timed out.
    wait_until_ok("it is dropped", || {
        site.second
            .try_query(&format!("SYSTEM DROP REPLICA '{name}' FROM TABLE {TABLE}"))
    });
    // Three waits follow each other, and together can outlast the patience for one. ClickHouse must
    // give up on the part; a restart ends its pause between fetches, which grows to a minute.
    site.second
        .query(&format!("SYSTEM RESTART REPLICA {TABLE}"));
    wait_until("the replica has given up on the part", || {
        site.second
            .number("SELECT count() FROM system.replication_queue WHERE type = 'GET_PART'")
            == 0
    });
    site.second.wait_for_rows(TABLE, 700);

    site.wait_until_settled();
    assert_eq!(site.second.count(), Count::exactly(700));
}

#[test]
#[ignore = "needs ZooKeeper"]
fn a_replica_that_lags_makes_no_row_look_lost_and_holds_up_no_new_one() {
    let mut site = Site::new(Route::Balancer, RETAIN);
    site.plant.daemon.start();
    site.deliver_to_first_alone(500);

    site.balancer.route_to(&[&site.second]);
    site.plant.daemon.restart();
    site.plant.publish(200);
    site.second.wait_for_rows(TABLE, 200);
    let timeouts = "SELECT sum(value) FROM system.errors WHERE name = 'TIMEOUT_EXCEEDED'";
    wait_until("two syncs have failed", || {
        site.second.number(timeouts) >= 2
    });
    assert_eq!(site.second.count(), Count::exactly(200));

    site.second.query(&format!("SYSTEM START FETCHES {TABLE}"));
    site.expect_once_on_both(700);
}

/// Here a sync succeeds whenever it reaches the first replica, and half of the looks reach the
/// second.
#[test]
#[ignore = "needs ZooKeeper"]
fn a_sync_on_one_replica_does_not_vouch_for_a_look_at_the_other() {
    let mut site = Site::new(Route::Balancer, 4 * RETAIN);
    site.plant.daemon.start();
    site.deliver_to_first_alone(500);

    site.balancer
        .route_to(&[&site.plant.clickhouse, &site.second]);
    for _ in 0..30 {
        site.plant.daemon.restart();
        // A start reads the table, and then looks for the unsettled rows.
        wait_until("it has read the table", || {
            site.plant.daemon.inspect()["state"] == "flowing"
        });
    }
    assert!(!site.plant.daemon.log().contains("has lost"));
    site.second.query(&format!("SYSTEM START FETCHES {TABLE}"));
    site.expect_once_on_both(500);
}

#[test]
#[ignore = "needs ZooKeeper"]
fn a_batch_in_doubt_on_a_dead_replica_waits_and_the_rest_flows() {
    let mut site = Site::new(Route::List, RETAIN);
    site.plant.daemon.start();
    site.deliver_to_first_alone(100);
    site.proxies[0].set(Fault::LoseReplyThenRefuse);
    site.plant.publish(100);
    site.proxies[0].wait_for_faults(1);
    site.plant.clickhouse.kill();
    site.second.query(&format!("SYSTEM START FETCHES {TABLE}"));

    for batch in 1..=5 {
        site.plant.publish(50);
        site.second.wait_for_rows(TABLE, 50 * batch);
    }
    wait_until("the status says so", || {
        site.plant.daemon.inspect()["verdict"]["headline"] == "Stuck."
    });

    site.plant.clickhouse.start();
    site.expect_once_on_both(450);
}

#[test]
#[ignore = "needs ZooKeeper"]
fn check_names_the_balancer_the_gateway_and_a_short_retain() {
    let site = Site::new(Route::Balancer, RETAIN);
    // Each run may happen to reach only one replica.
    wait_until("check has found the balancer", || {
        site.plant
            .daemon
            .run(&["check"])
            .expect_code(0)
            .stdout
            .contains("a balancer before 2 replicas")
    });
    let said = site.plant.daemon.run(&["check"]).stdout;
    assert!(
        said.contains("exactly-once") && said.contains("Set spool.retain to 6m or more"),
        "{said}"
    );

    site.proxies[2].set(Fault::Gateway);
    let said = site.plant.daemon.run(&["check"]).expect_code(0).stdout;
    assert!(
        said.contains("default: deduplicated") && said.contains("a gateway hides which replica"),
        "{said}"
    );
}
