//! Streams that went back, or removed messages. ClickHouse is never reached, so every row waits.

use spool_rig::telemetry::SUBJECTS;
use spool_rig::{copy_directory, json};

use super::super::rows::SUBJECT;
use super::{Story, Table, usual_config};

/// The spool began in the middle of a stream, which was then restored from a backup.
pub const ROLLED_BACK: Story = Story {
    name: "rolled-back",
    table: Table::ExactlyOnce,
    configure: usual_config,
    tell: |recorder| {
        let store = recorder.files.nats_dir();
        let backup = recorder.plant.daemon.home().join("backup");
        recorder
            .plant
            .daemon
            .set("nats.start", 11)
            .set("nats.subjects", json!([SUBJECT]));
        recorder.publish(0..10);
        recorder.take(10..20);
        recorder.plant.nats.stop();
        copy_directory(&store, &backup);
        recorder.plant.nats.start();
        recorder.take(20..30);

        recorder.plant.nats.stop();
        copy_directory(&backup, &store);
        recorder.plant.nats.start();
        // These get the sequences that the last ten had.
        recorder.take(30..40);

        // A change of subjects makes spool write its whole state, with the identities that were
        // superseded.
        recorder
            .plant
            .daemon
            .set("nats.subjects", json!([SUBJECTS]));
        recorder.take(40..50);
    },
    owed: &[10..50],
    dead: &[],
};

/// The stream has removed rows before spool took them: first with no filter, and then behind one.
pub const EXPIRED: Story = Story {
    name: "expired",
    table: Table::Deduplicated,
    configure: |daemon| {
        daemon.set("nats.subjects", json!([SUBJECT]));
    },
    tell: |recorder| {
        recorder
            .plant
            .daemon
            .set("nats.subjects", json!([SUBJECTS]));
        recorder.take(0..10);
        recorder.publish(10..20);
        recorder.purge_stream();
        recorder.take(20..30);

        recorder.plant.daemon.set("nats.subjects", json!([SUBJECT]));
        recorder.publish(30..35);
        recorder.purge_stream();
        recorder.take(35..50);
    },
    owed: &[0..10, 20..30, 35..50],
    dead: &[],
};
