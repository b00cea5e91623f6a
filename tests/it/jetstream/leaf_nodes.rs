//! A hub's stream, read through a leaf node. An answer above `max_payload` would close the leaf's
//! link.

use std::fs;

use spool_rig::telemetry::TABLE;
use spool_rig::{ClickHouse, Nats, NatsVersion, Plant, json};

use super::permissions::{self, Permissions};
use crate::{on_each_nats_version, spool};

/// Fits the default `max_payload` as it is, and not in base64.
const LARGE_BYTES: usize = 900_000;

/// What the first release's manual asked for. Users who upgrade have granted no more.
const FIRST_RELEASE_SUBJECTS: [&str; 8] = [
    "$JS.API.STREAM.INFO.TELEMETRY",
    "$JS.API.STREAM.MSG.GET.TELEMETRY",
    "$JS.API.CONSUMER.INFO.TELEMETRY.spool",
    "$JS.API.CONSUMER.CREATE.TELEMETRY.spool",
    "$JS.API.CONSUMER.DELETE.TELEMETRY.spool",
    "$JS.API.CONSUMER.RESET.TELEMETRY.spool",
    "$JS.API.CONSUMER.MSG.NEXT.TELEMETRY.spool",
    "$JS.ACK.TELEMETRY.spool.>",
];

on_each_nats_version!(
    large_messages_of_a_limits_stream_arrive_and_the_link_stays_up,
    a_work_queue_may_begin_with_a_large_message,
    the_permissions_of_the_first_release_still_deliver_small_messages,
);

/// The plant's server is the hub, and its daemon connects to the leaf.
struct Site {
    plant: Plant,
    leaf: Nats,
}

impl Site {
    fn new(version: NatsVersion, permissions: Permissions) -> Site {
        let (hub, leaf) = permissions
            .with_domain("hub")
            .server(version)
            .start_hub_and_leaf("cell");
        let mut plant = Plant::with(spool(), hub, ClickHouse::started());
        plant.shorten_intervals();
        plant
            .daemon
            .set("nats.url", leaf.url())
            .set("nats.domain", "hub");
        permissions::log_in(&mut plant.daemon);
        Site { plant, leaf }
    }

    fn publish_large(&mut self) {
        let large = self.plant.telemetry.clone().with_noise(LARGE_BYTES).next();
        self.plant.telemetry.next();
        self.plant.nats.publish(large);
    }

    /// Checks the link first, since a closed one is the likely reason for missing rows.
    #[track_caller]
    fn wait_for_exactly(&mut self, rows: u64) {
        spool_rig::wait_until(&format!("the table has {rows} rows"), || {
            self.assert_the_link_was_never_closed();
            self.plant.clickhouse.count().rows >= rows
        });
        self.plant.wait_for_exactly(rows);
        self.assert_the_link_was_never_closed();
    }

    #[track_caller]
    fn assert_the_link_was_never_closed(&mut self) {
        for server in [&mut self.plant.nats, &mut self.leaf] {
            let log = server.process().log();
            assert!(
                !log.to_lowercase().contains("leafnode connection closed"),
                "{log}"
            );
        }
    }

    fn large_rows(&self) -> u64 {
        self.plant.clickhouse.number(&format!(
            "SELECT countIf(length(raw) > {LARGE_BYTES}) FROM {TABLE}"
        ))
    }
}

fn large_messages_of_a_limits_stream_arrive_and_the_link_stays_up(version: NatsVersion) {
    let mut site = Site::new(
        version,
        Permissions::documented().and_for("Behind a leaf node"),
    );
    for allow_direct in [false, true] {
        println!("allow_direct is {allow_direct}: the first in the stream");
        site.plant
            .start_over(&json!({"allow_direct": allow_direct}));
        site.publish_large();
        site.plant.publish(10);
        site.plant.daemon.start();
        site.wait_for_exactly(11);

        println!("the newest at a restart");
        site.publish_large();
        site.wait_for_exactly(12);
        site.plant.daemon.restart();
        site.plant.publish(10);
        site.wait_for_exactly(22);

        println!("fetched again after its segment was deleted");
        site.plant.daemon.set("clickhouse.enabled", false).restart();
        site.plant.publish(4);
        site.publish_large();
        site.plant.publish(3);
        site.plant.wait_until_acknowledged();
        site.plant.daemon.stop();
        for segment in site.plant.daemon.segments("default") {
            fs::remove_file(segment).unwrap();
        }
        site.plant.daemon.set("clickhouse.enabled", true).start();
        site.wait_for_exactly(30);

        assert_eq!(site.large_rows(), 3);
        site.plant.assert_no_loss_is_reported();
    }
    permissions::assert_nothing_was_denied(&mut site.leaf);
}

fn a_work_queue_may_begin_with_a_large_message(version: NatsVersion) {
    let permissions = Permissions::documented()
        .and_for("A work queue")
        .and_for("Behind a leaf node");
    let mut site = Site::new(version, permissions);
    site.plant
        .recreate_stream(&json!({"retention": "workqueue"}));

    for round in 1..=2 {
        site.publish_large();
        site.plant.publish(9);
        site.plant.daemon.start();
        site.wait_for_exactly(10 * round);
        site.plant.daemon.stop();
    }

    assert_eq!(site.large_rows(), 2);
    site.plant.assert_no_loss_is_reported();
    permissions::assert_nothing_was_denied(&mut site.leaf);
}

fn the_permissions_of_the_first_release_still_deliver_small_messages(version: NatsVersion) {
    let mut site = Site::new(version, Permissions::to_publish(&FIRST_RELEASE_SUBJECTS));
    for allow_direct in [false, true] {
        println!("allow_direct is {allow_direct}");
        site.plant
            .start_over(&json!({"allow_direct": allow_direct}));
        site.plant.publish(100);
        site.plant.daemon.start();
        site.wait_for_exactly(100);

        site.plant.daemon.stop();
        site.plant.publish(100);
        site.plant.daemon.start();

        site.wait_for_exactly(200);
        site.plant.assert_no_loss_is_reported();
    }
}
