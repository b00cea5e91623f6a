//! Batches of backlog that were planned and not finished.

use spool_rig::{json, wait_until};

use super::super::rows::LARGE;
use super::{Story, Table, UNKNOWN_ERROR, smallest_share};

/// A batch for typed columns has landed, less a filtered row and a dead letter.
pub const MAPPED_IN_DOUBT: Story = Story {
    name: "mapped-in-doubt",
    table: Table::Typed,
    configure: |daemon| {
        daemon.set(
            "clickhouse.columns",
            json!({"number": "row", "machine": "machine.id", "load": "load"}),
        );
        daemon.set("drop", json!([{"field": "row", "equals": 5}]));
    },
    tell: |recorder| {
        recorder.deliver(0..10);
        // The plan keeps this rule, though the config will have lost it.
        recorder
            .plant
            .daemon
            .set("drop", json!([{"field": "row", "equals": 15}]));
        recorder.take(10..30);
        recorder.refuse(17..18);
        recorder.bury_and_pause();
        recorder.leave_next_batch_in_doubt();
    },
    owed: &[0..5, 6..15, 16..17, 18..30],
    dead: &[17..18],
};

/// The pipeline is paused on a batch that it has sent twice, at `at-least-once`. Neither try has
/// landed.
pub const PAUSED: Story = Story {
    name: "paused",
    table: Table::BehindView,
    configure: |daemon| {
        daemon.set("clickhouse.sink_table", "inlet");
    },
    tell: |recorder| {
        recorder.deliver(0..10);
        recorder.take(10..30);
        recorder.start_and_pause(UNKNOWN_ERROR);
        wait_until("the batch has been sent again", || {
            recorder.proxy.traffic().faults >= 2
        });
        recorder.plant.daemon.stop();
    },
    owed: &[0..30],
    dead: &[],
};

/// `drop_oldest` has dropped rows twice: before any batch was planned, and behind a batch in doubt.
pub const DROPPED: Story = Story {
    name: "dropped",
    table: Table::Deduplicated,
    configure: smallest_share,
    tell: |recorder| {
        recorder
            .plant
            .daemon
            .set("clickhouse.sink_batch.on_full", "drop_oldest");
        recorder.take_singly(LARGE..LARGE + 300);
        recorder.leave_next_batch_in_doubt();
        recorder.take_singly(LARGE + 300..LARGE + 330);
    },
    // A segment holds 24 of these rows, and the batch in doubt has 7.
    owed: &[LARGE + 24..LARGE + 31, LARGE + 72..LARGE + 330],
    dead: &[],
};
