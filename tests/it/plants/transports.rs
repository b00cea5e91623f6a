//! NATS over WebSocket, and servers that begin with the TLS handshake.

use spool_rig::async_nats::ConnectOptions;
use spool_rig::telemetry::TABLE;
use spool_rig::{Authority, Certificate, ClickHouse, Nats, Plant, Port, json};

use super::wait_for_condition;
use crate::spool;

/// Takes rows through a restart of NATS, and then reads the stream in bulk over the same link.
fn assert_carries_rows(plant: &mut Plant) {
    plant.add_identity_columns();
    plant
        .daemon
        .set("spool.retain", "0s")
        .run(&["check"])
        .expect_code(0);
    plant.daemon.start();
    plant.publish(3_000);
    plant.wait_for_exactly(3_000);
    plant.nats.restart();
    plant.publish(10);
    plant.wait_for_exactly(3_010);

    plant.clickhouse.query(&format!("TRUNCATE TABLE {TABLE}"));
    plant.daemon.run(&["replay"]).expect_code(0);
    plant.wait_for_exactly(3_010);
}

fn tls_block(authority: &Authority, more: &str) -> String {
    let Certificate {
        cert_file,
        key_file,
    } = authority.issue("server");
    format!("tls {{ cert_file: {cert_file:?}, key_file: {key_file:?}, {more} }}")
}

fn plant_with_websocket(port: &Port, tls: &str) -> Plant {
    let nats = Nats::builder()
        .config(&format!("websocket {{ listen: \"{port}\", {tls} }}"))
        .start();
    Plant::with(spool(), nats, ClickHouse::started())
}

#[test]
fn rows_come_over_a_websocket() {
    let port = Port::claim();
    let mut plant = plant_with_websocket(&port, "no_tls: true");
    plant.daemon.set("nats.url", format!("ws://{port}"));
    assert_carries_rows(&mut plant);
    assert!(
        plant
            .daemon
            .set("nats.tls", true)
            .run(&["check"])
            .expect_code(2)
            .stderr
            .contains("write wss://")
    );
}

#[test]
fn rows_come_over_a_websocket_with_tls() {
    let (port, authority) = (Port::claim(), Authority::new("plant"));
    let mut plant = plant_with_websocket(&port, &tls_block(&authority, ""));
    plant.daemon.set("nats.url", format!("wss://{port}/nats"));
    assert!(
        plant
            .daemon
            .run(&["check"])
            .expect_code(1)
            .stdout
            .contains("UnknownIssuer")
    );
    plant
        .daemon
        .set("nats.tls.ca_file", json!(authority.ca_file()));
    assert_carries_rows(&mut plant);
}

#[test]
fn a_server_that_wants_the_handshake_first_is_named_and_then_served() {
    let authority = Authority::new("plant");
    let ca_file = authority.ca_file();
    let login = move || {
        ConnectOptions::new()
            .add_root_certificates(ca_file.clone())
            .tls_first()
    };
    let nats = Nats::builder()
        .config(&tls_block(&authority, "handshake_first: true"))
        .login(login)
        .start();
    let mut plant = Plant::with(spool(), nats, ClickHouse::started());
    plant
        .daemon
        .set("nats.tls.ca_file", json!(authority.ca_file()))
        .start();
    wait_for_condition(
        &plant.daemon,
        "default",
        "intake",
        "cut_off",
        "set nats.tls.handshake_first",
    );
    plant.daemon.stop();

    plant.daemon.set("nats.tls.handshake_first", true);
    assert_carries_rows(&mut plant);

    let plain = Nats::started();
    let said = plant
        .daemon
        .set("nats.url", plain.url())
        .run(&["check"])
        .expect_code(1)
        .stdout;
    assert!(said.contains("Remove nats.tls.handshake_first"), "{said}");
}
