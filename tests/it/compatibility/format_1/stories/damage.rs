//! Damaged frames, and a checkpoint that was lost.

use std::fs;

use spool_rig::json;
use spool_rig::telemetry::STREAM;

use super::{Recorder, Story, Table, usual_config};

/// Two holes wait for the stream. The first was a batch in doubt with a dead letter, and has
/// landed.
pub const OPEN_HOLES: Story = Story {
    name: "open-holes",
    table: Table::ExactlyOnce,
    configure: usual_config,
    tell: open_two_holes,
    owed: &[0..13, 14..50],
    dead: &[13..14],
};

/// The same, where the rows that have landed can be found only by their payloads.
pub const OPEN_HOLES_WITHOUT_IDENTITY: Story = Story {
    name: "open-holes-without-identity",
    table: Table::Deduplicated,
    ..OPEN_HOLES
};

fn open_two_holes(recorder: &mut Recorder) {
    recorder.deliver(0..10);
    for rows in [10..20, 20..30, 30..40, 40..50] {
        recorder.take(rows);
    }
    recorder.refuse(13..14);
    recorder.bury_and_pause();
    recorder.leave_next_batch_in_doubt();

    recorder.damage(10..20);
    recorder.damage(30..40);
    recorder.plant.nats.stop();
    recorder.run_until("delivered_rows", 30);
    recorder.plant.nats.start();
}

/// One hole is lost, since the stream no longer had its rows. The rows of another have landed, in
/// doubt.
pub const RESTORE_IN_DOUBT: Story = Story {
    name: "restore-in-doubt",
    table: Table::Deduplicated,
    configure: usual_config,
    tell: |recorder| {
        for rows in [0..10, 10..20, 20..35, 35..40] {
            recorder.take(rows);
        }
        recorder.damage(0..10);
        recorder.damage(20..35);
        recorder
            .plant
            .nats
            .api(&format!("STREAM.PURGE.{STREAM}"), &json!({"seq": 11}));
        recorder.plant.nats.stop();
        recorder.run_until("delivered_rows", 15);
        recorder.plant.nats.start();
        recorder.leave_next_batch_in_doubt();
    },
    owed: &[10..40],
    dead: &[],
};

/// The checkpoint is lost after two batches, and so is the last frame, which a work queue cannot
/// give again.
pub const LOST_CHECKPOINT: Story = Story {
    name: "lost-checkpoint",
    table: Table::Deduplicated,
    configure: usual_config,
    tell: |recorder| {
        recorder
            .plant
            .recreate_stream(&json!({"retention": "workqueue", "max_age": 0}));
        recorder.deliver(0..20);
        recorder.take(20..30);
        recorder.take(30..40);
        recorder.damage(30..40);
        fs::remove_file(recorder.files.pipeline_dir().join("checkpoint")).unwrap();
        recorder.without_clickhouse(|recorder| recorder.wait_for("possibly_expired_rows", 10));
    },
    owed: &[0..30],
    dead: &[],
};
