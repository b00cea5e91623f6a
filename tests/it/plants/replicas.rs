//! A list of servers. Replication needs a Keeper, so two addresses of one server stand for two
//! replicas.

use spool_rig::telemetry::{IDENTITY_COLUMNS, TABLE, table_sql};
use spool_rig::{ClickHouse, Count, Fault, Proxy, json};

use super::wait_for_condition;
use crate::plant;

#[test]
fn a_batch_in_doubt_moves_to_a_server_that_shares_the_table() {
    let mut plant = plant();
    let [first, second] = [(); 2].map(|()| Proxy::before(&plant.clickhouse));
    plant
        .daemon
        .set("clickhouse.url", json!([first.url(), second.url()]));
    let check = plant.daemon.run(&["check"]).expect_code(0).stdout;
    assert!(!check.contains("does not share"), "{check}");

    first.set(Fault::LoseReplyThenRefuse);
    plant.daemon.start();
    plant.publish(1_000);
    plant.wait_for_exactly(1_000);
    assert_eq!(second.traffic().tokens[0], first.traffic().tokens[0]);

    // And back again, where a look ends the doubt.
    plant.add_identity_columns();
    plant
        .daemon
        .set("clickhouse.url", json!([second.url(), first.url()]))
        .restart();
    first.set(Fault::Pass);
    second.set(Fault::LoseReplyThenRefuse);
    plant.publish(1_000);
    plant.wait_for_exactly(2_000);
    assert_eq!(second.traffic().faults, 1);
}

#[test]
fn a_batch_in_doubt_waits_for_its_own_server_if_the_other_has_another_table() {
    let (mut plant, other) = (plant(), ClickHouse::started());
    plant.add_identity_columns();
    other.query("CREATE DATABASE opex");
    other.query(&table_sql(TABLE, &IDENTITY_COLUMNS));
    let first = Proxy::before(&plant.clickhouse);
    plant
        .daemon
        .set("clickhouse.url", json!([first.url(), other.url()]));
    let check = plant.daemon.run(&["check"]).stdout;
    assert!(
        check.contains("does not share the first server's table"),
        "{check}"
    );

    first.set(Fault::LoseReplyThenRefuse);
    plant.publish(300);
    plant.daemon.start();
    first.wait_for_faults(1);
    wait_for_condition(
        &plant.daemon,
        "default",
        "flusher",
        "cut_off",
        "does not share",
    );
    plant.daemon.kill();
    plant.daemon.start();
    wait_for_condition(
        &plant.daemon,
        "default",
        "flusher",
        "cut_off",
        "does not share",
    );
    assert_eq!(other.count().rows, 0);
    first.set(Fault::Pass);
    plant.wait_for_exactly(300);

    // With nothing in doubt it moves on, and does not take the first server's rows for lost.
    first.set(Fault::Refuse);
    plant.publish(200);
    other.wait_for_rows(TABLE, 200);
    plant.wait_until_drained();
    assert_eq!(
        [plant.clickhouse.count(), other.count()],
        [300, 200].map(Count::exactly)
    );

    first.set(Fault::Pass);
    plant.daemon.restart();
    plant.publish(100);
    plant.wait_for_exactly(400);
    assert_eq!(other.count(), Count::exactly(200));

    // A server that is gone for good is taken off the list, and its batch goes to the next.
    first.set(Fault::StallInserts);
    plant.publish(50);
    first.wait_for_faults(2);
    plant.daemon.kill();
    plant.daemon.set("clickhouse.url", other.url()).start();
    plant.wait_until_drained();
    assert_eq!(
        [plant.clickhouse.count(), other.count()],
        [400, 250].map(Count::exactly)
    );
}
