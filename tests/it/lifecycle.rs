//! Starting and stopping.

use spool_rig::wait_until;

use crate::plant;

#[test]
fn it_starts_and_stops_with_both_servers_away_and_delivers_when_they_come() {
    let mut plant = plant();
    plant.publish(500);
    plant.nats.stop();
    plant.clickhouse.stop();
    plant.daemon.start();
    assert_eq!(plant.daemon.get("/healthz").status, 200);
    assert_eq!(plant.daemon.get("/readyz").status, 503);
    plant.daemon.stop();

    plant.daemon.start();
    plant.nats.start();
    plant.wait_until_acknowledged();
    plant.clickhouse.start();
    plant.wait_for_exactly(500);
    wait_until("it is ready", || plant.daemon.get("/readyz").status == 200);
}

#[test]
fn a_second_daemon_and_a_bad_config_are_refused_by_name() {
    let mut plant = plant();
    plant.daemon.start();
    let refusal = plant.daemon.run(&["run"]).expect_code(1).stderr;
    assert!(
        refusal.contains(&plant.daemon.process().pid().to_string()),
        "{refusal}"
    );
    plant.publish(100);
    plant.wait_for_exactly(100);

    plant
        .daemon
        .write_config("nats:\n  stream: A\nclickhouse:\n  sink_tabel: t\n");
    let refusal = plant.daemon.run(&["run"]).expect_code(2).stderr;
    assert!(
        ["sink_tabel", "line 4", "sink_table"]
            .iter()
            .all(|part| refusal.contains(part)),
        "{refusal}"
    );
}
