//! Dead letters that are kept, retried and discarded.

use spool_rig::{Fault, Message, json};

use super::super::rows::{self, LARGE};
use super::{Story, Table, UNKNOWN_ERROR, smallest_share, usual_config};

const OTHER_SUBJECT: &str = "opex.v1.telemetry.cnc-2";

/// One retry is done. A second has landed in doubt with more to send, and its request still waits.
pub const RETRY_IN_DOUBT: Story = Story {
    name: "retry-in-doubt",
    table: Table::Deduplicated,
    configure: usual_config,
    tell: |recorder| {
        recorder.refuse(3..6);
        recorder.deliver(0..10);
        recorder.refuse(12..27);
        recorder.plant.daemon.run(&["dead", "retry"]).expect_code(0);
        recorder.deliver(10..30);

        recorder.refuse(0..0);
        recorder.plant.daemon.start();
        recorder.lose_reply(|recorder| recorder.start_request(&["dead", "retry"]));
        recorder.plant.daemon.stop();
    },
    owed: &[0..30],
    dead: &[],
};

/// More letters were discarded than are listed one by one. The table would take them now, and must
/// not get them.
pub const DISCARDED: Story = Story {
    name: "discarded",
    table: Table::ExactlyOnce,
    configure: |daemon| {
        daemon.set("drop", json!([{"subject": OTHER_SUBJECT}]));
    },
    tell: |recorder| {
        // A filtered message follows each, so that these letters can be joined only over gaps.
        let filtered = Message::new(OTHER_SUBJECT, "{}");
        recorder
            .plant
            .nats
            .publish((100..2_200).flat_map(|row| [rows::message(row), filtered.clone()]));
        recorder.without_clickhouse(|recorder| recorder.plant.wait_until_acknowledged());
        recorder
            .plant
            .daemon
            .set("clickhouse.sink_batch.sink_batch_rows", 5_000);
        // The release sends unsettled letters again once they are joined over gaps, so these
        // settle.
        recorder.plant.daemon.set("spool.retain", "0s");
        recorder.start_and_pause(UNKNOWN_ERROR);
        recorder.plant.daemon.run(&["skip"]).expect_code(0);
        recorder
            .plant
            .daemon
            .run(&["dead", "drop", "--yes"])
            .expect_code(0);
        recorder.proxy.set(Fault::Pass);
        recorder.publish(0..10);
        recorder.wait_for("delivered_rows", 10);
        recorder.plant.daemon.stop();

        // These are neighbours, and stay unsettled.
        recorder.plant.daemon.unset("spool.retain");
        recorder.refuse(12..15);
        recorder.deliver(10..20);
        recorder
            .plant
            .daemon
            .run(&["dead", "drop", "--yes"])
            .expect_code(0);
    },
    owed: &[0..12, 15..20],
    dead: &[],
};

/// The oldest segment of dead letters, with seven of them, was deleted to make room.
pub const DEAD_LETTERS_FULL: Story = Story {
    name: "dead-letters-full",
    table: Table::ExactlyOnce,
    configure: smallest_share,
    tell: |recorder| {
        recorder.deliver(0..10);
        recorder.refuse(LARGE..LARGE + 50);
        recorder.take_singly(LARGE..LARGE + 50);
        // Letters that are buried together would compress.
        recorder
            .plant
            .daemon
            .set("clickhouse.sink_batch.sink_batch_rows", 1);
        recorder.run_until("backlog_rows", 0);
    },
    owed: &[0..10],
    dead: &[LARGE + 7..LARGE + 50],
};
