//! Something before the server that strips settings, or hangs up on large requests.

use spool_rig::telemetry::TABLE;
use spool_rig::{Fault, Telemetry};

use super::*;

/// Without a token, the table would take each later batch for a repeat of the first.
#[test]
fn equal_batches_are_all_stored_behind_a_gateway_that_strips_the_token() {
    let mut plant = plant();
    let proxy = plant.proxy();
    proxy.set(Fault::Gateway);
    assert_says(
        plant.daemon.run(&["check"]).expect_code(0).stdout,
        "gateway",
    );

    plant.daemon.start();
    let message = plant.telemetry.message(0);
    for sent in 1..=5 {
        plant
            .nats
            .publish([Message::new(&message.subject, message.payload.clone())]);
        plant.wait_for_delivery("default", sent);
    }
    assert_eq!(
        plant
            .clickhouse
            .number(&format!("SELECT count() FROM {TABLE}")),
        5
    );
}

#[test]
fn one_row_that_breaks_every_upload_becomes_a_dead_letter_and_the_rest_arrive() {
    let mut plant = plant();
    for (name, has_identity) in [("looking", true), ("trusting", false)] {
        plant.usual_case(name, has_identity);
    }
    let proxies = ["looking", "trusting"].map(|name| plant.proxy_for(name));
    proxies
        .iter()
        .for_each(|proxy| proxy.set(Fault::HangUpOver(200 << 10)));
    plant.publish(3);
    plant
        .nats
        .publish([Telemetry::run("heavy").with_noise(800 << 10).message(0)]);
    plant.publish(3);
    plant.daemon.start();

    for name in ["looking", "trusting"] {
        let status = plant.wait_for_delivery(name, 7);
        assert_has(&status, json!({"dead_rows": 1, "lost_rows": 0}));
        assert_eq!(plant.rows_in(name), Count::exactly(6));
    }
}
