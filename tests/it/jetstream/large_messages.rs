//! Messages that fit no usual pull, and the new client that frees the memory which they leave
//! behind.

use std::collections::BTreeSet;

use futures_util::{FutureExt, StreamExt};
use spool_rig::telemetry::{STREAM, TABLE, Telemetry};
use spool_rig::{ClickHouse, Message, Nats, NatsVersion, Plant, Watch, block_on, json, wait_until};

use super::wait_until_pulling;
use crate::{on_each_nats_version, spool};

on_each_nats_version!(
    large_messages_among_small_ones_are_stored_once_though_the_client_is_replaced
);

fn large_messages_among_small_ones_are_stored_once_though_the_client_is_replaced(
    version: NatsVersion,
) {
    let nats = Nats::builder()
        .version(version)
        .config("max_payload: 8MB")
        .start();
    let mut plant = Plant::with(spool(), nats, ClickHouse::started());
    // It keeps a message only while our consumer wants it, so a careless reconnection would lose
    // some.
    plant.recreate_stream(&json!({"retention": "interest"}));
    plant.clickhouse.query(&format!("DROP TABLE {TABLE}"));
    plant.clickhouse.query(&format!(
        "CREATE TABLE {TABLE} (raw String) ENGINE = MergeTree ORDER BY ()"
    ));
    plant.shorten_intervals();
    plant.daemon.set("spool.max_size", "256MiB").start();
    wait_until_pulling(&plant);
    let rewinds = ["CREATE", "RESET"].map(|call| format!("$JS.API.CONSUMER.{call}.{STREAM}.>"));
    let rewinds = Watch::start(&plant.nats, &rewinds);
    let client = plant.nats.connection().unwrap();
    let mut pulls = block_on(client.subscribe("$JS.API.CONSUMER.MSG.NEXT.>")).unwrap();

    let subject = Telemetry::run("a").message(0).subject;
    let mut random = fastrand::Rng::with_seed(1);
    let mut published = Vec::new();
    let mut publish = |bytes: usize| {
        let mut payload = vec![0; bytes];
        random.fill(&mut payload);
        plant
            .nats
            .publish([Message::new(subject.clone(), payload.clone())]);
        published.push(payload);
    };
    for bytes in [20, 5 << 20, 20, 20, 300 << 10, 5 << 20, 5 << 20] {
        publish(bytes);
    }
    let mut inboxes = BTreeSet::new();
    wait_until("pulls come from a second inbox", || {
        publish(20);
        while let Some(pull) = pulls.next().now_or_never().flatten() {
            inboxes.insert(pull.reply.unwrap().rsplit_once('.').unwrap().0.to_owned());
        }
        inboxes.len() > 1
    });
    publish(5 << 20);

    published.sort();
    plant
        .clickhouse
        .wait_for_rows(TABLE, published.len() as u64);
    assert!(
        plant.clickhouse.payloads(TABLE) == published,
        "the table is not what was published"
    );
    assert_eq!(rewinds.count(), 0, "the consumer was touched");
    plant.assert_no_loss_is_reported();
}
