//! The unit under a running systemd: reload and the watchdog.

use spool_rig::telemetry::{self, IDENTITY_COLUMNS};
use spool_rig::{Count, Fault, wait_for, wait_until};

use crate::site::{CONFIG, PACKAGE, Site};

#[test]
#[ignore = "needs scripts/test-box"]
fn a_reload_applies_a_good_config_and_fails_on_a_bad_one_without_a_restart() {
    const SECOND_TABLE: &str = "opex.second";
    let mut site = Site::running(PACKAGE);
    site.clickhouse
        .query(&telemetry::table_sql(SECOND_TABLE, &IDENTITY_COLUMNS));
    site.publish(100);
    site.wait_for_exactly(100);
    let pid = site.unit("MainPID");

    site.configure("sink_table", "second");
    site.guest.run("systemctl reload spool");
    site.publish(200);
    site.clickhouse.wait_for_exactly_in(SECOND_TABLE, 200);

    site.guest.run(&format!("echo 'no_such_key: 1' >>{CONFIG}"));
    site.guest
        .try_run("systemctl reload spool")
        .expect_err("a config with a mistake was accepted");
    site.guest.wait_for_journal("no_such_key");
    site.publish(300);
    site.clickhouse.wait_for_exactly_in(SECOND_TABLE, 500);

    assert_eq!(site.clickhouse.count(), Count::exactly(100));
    assert_eq!(site.unit("MainPID"), pid);
}

#[test]
#[ignore = "needs scripts/test-box"]
fn the_watchdog_is_fed_through_an_outage_and_restarts_a_frozen_daemon() {
    let mut site = Site::running(PACKAGE);
    site.link.set(Fault::Stall);
    site.publish(200);
    site.wait_until_stream_is_empty();
    site.link.wait_for_faults(1);
    let last_fed = site.unit("WatchdogTimestampMonotonic");
    wait_until("the watchdog is fed", || {
        site.unit("WatchdogTimestampMonotonic") != last_fed
    });
    assert_eq!(site.unit("NRestarts"), "0");

    site.guest
        .run("systemctl kill --kill-whom=main --signal=STOP spool");
    site.link.set(Fault::Pass);
    site.publish(200);
    site.guest
        .wait_for_journal("spool.service: Watchdog timeout");

    wait_for("the count of restarts", "1".to_owned(), || {
        site.unit("NRestarts")
    });
    site.wait_for_exactly(400);
}
