//! Delivered rows that the table has lost, or hides.

use rustix::process::Signal;
use spool_rig::{json, wait_until};

use super::{Story, Table, usual_config};

/// `verify --repair` has missed two runs of rows. Its first batch has landed in doubt.
pub const REPAIR_IN_DOUBT: Story = Story {
    name: "repair-in-doubt",
    table: Table::Deduplicated,
    configure: usual_config,
    tell: |recorder| {
        recorder.deliver(0..40);
        recorder.delete_from_table(12..15);
        recorder.delete_from_table(18..26);
        recorder.plant.daemon.start();
        recorder.lose_reply(|recorder| recorder.start_request(&["verify", "--repair"]));
        recorder.plant.daemon.stop();
    },
    owed: &[0..40],
    dead: &[],
};

/// ClickHouse has restarted and lost rows. A repair was asked for, and the daemon died before it
/// read that.
pub const WAITING_REPAIR: Story = Story {
    name: "waiting-repair",
    table: Table::Deduplicated,
    configure: usual_config,
    tell: |recorder| {
        recorder.plant.daemon.set("spool.retain", "0s");
        recorder.deliver(0..10);
        recorder.plant.daemon.unset("spool.retain");
        // The trail and the request keep this rule, though the config will have lost it.
        recorder
            .plant
            .daemon
            .set("drop", json!([{"field": "row", "equals": 25}]));
        recorder.deliver(10..30);
        recorder.delete_from_table(20..30);
        // Start times come in whole seconds, and two that are close count as the same.
        wait_until("ClickHouse has run for a while", || {
            recorder.plant.clickhouse.number("SELECT uptime()") > 3
        });
        recorder.plant.clickhouse.restart();
        recorder.run_until("unconfirmed_rows", 20);

        recorder.plant.daemon.start();
        recorder.plant.daemon.process().signal(Signal::STOP);
        recorder.start_request(&["verify", "--repair"]).kill();
        recorder.plant.daemon.kill();
    },
    owed: &[0..25, 26..30],
    dead: &[],
};

/// A row policy hides the delivered rows from spool, which must not take them for lost.
pub const BLIND: Story = Story {
    name: "blind",
    table: Table::ExactlyOnce,
    configure: |daemon| {
        daemon.set("clickhouse.user", "blind");
    },
    tell: |recorder| {
        recorder.deliver(0..20);
        recorder.take(20..30);
    },
    owed: &[0..30],
    dead: &[],
};
