//! Streams at a limit, where each new message removes an old one. A busy stream spends its life
//! there.

mod account;
mod cases;
mod full_scale;

use std::time::Duration;

use spool_rig::telemetry::{CONSUMER, STREAM, TABLE};
use spool_rig::{Load, NatsVersion, Plant, Telemetry, Watch, json, wait_until};

use super::{behind_its_back, quick_plant, wait_until_pulling};
use crate::on_each_nats_version;
use account::{Account, removed_messages, stream_state};
use cases::{Case, Size};

const ROWS_PER_SECOND: u64 = 1_000;
const SIZE: Size = Size {
    messages: 300,
    age: Duration::from_millis(300),
};

on_each_nats_version!(
    what_a_stream_removed_before_the_first_start_is_no_loss,
    an_outage_that_outlasts_the_limit_is_counted_and_intake_goes_on,
    a_stream_that_outruns_the_daemon_is_counted_and_intake_goes_on,
    expired_rows_are_shown_while_the_log_is_full,
);

/// Publishes every millisecond, so the stream's first sequence never stands still.
fn steady_load(plant: &Plant) -> Load {
    Load::with_tick(
        &plant.nats,
        Telemetry::run("a"),
        ROWS_PER_SECOND,
        Duration::from_millis(1),
    )
}

/// Waits for a row that is yet to be published, so the daemon has caught up with the running load.
#[track_caller]
fn wait_for_a_new_row(plant: &Plant, load: &Load) {
    let sql = format!(
        "SELECT count() FROM {TABLE} WHERE JSONExtractUInt(raw, 'metadata', 'sequence') > {}",
        load.published() + 50
    );
    wait_until("a new row arrives under load", || {
        plant.clickhouse.number(&sql) > 0
    });
}

/// Waits until the stream has removed all that it has now, and a hundred messages more.
#[track_caller]
fn wait_until_the_stream_has_moved_on(plant: &Plant) {
    let target = stream_state(plant, "last_seq") + 100;
    wait_until("the stream has moved on", || {
        match stream_state(plant, "first_seq") {
            // Under a limit for each subject, a quiet machine's message stays first.
            1 => removed_messages(plant) >= target,
            first_sequence => first_sequence > target,
        }
    });
}

/// Sees each call that makes or resets the daemon's consumer.
fn watch_rewinds(plant: &Plant) -> Watch {
    let subjects =
        ["CREATE", "RESET"].map(|call| format!("$JS.API.CONSUMER.{call}.{STREAM}.{CONSUMER}"));
    Watch::start(&plant.nats, &subjects)
}

/// A story connects once or twice, at up to two calls each. A busy machine may cost another
/// connection.
#[track_caller]
fn assert_few(rewinds: &Watch) {
    let calls = rewinds.count();
    assert!(
        (1..=6).contains(&calls),
        "the consumer was made or reset {calls} times"
    );
}

fn what_a_stream_removed_before_the_first_start_is_no_loss(version: NatsVersion) {
    let mut plant = quick_plant(version);
    // An interest stream keeps nothing until it has a consumer.
    for case in Case::each_limit().chain([Case::WORK_QUEUE]) {
        case.set_up(&mut plant, SIZE);
        let rewinds = watch_rewinds(&plant);
        let load = steady_load(&plant);
        wait_until_the_stream_has_moved_on(&plant);
        let removed_before = removed_messages(&plant);

        plant.daemon.start();
        wait_for_a_new_row(&plant, &load);
        let published = load.stop();

        // The stream moves while the daemon starts, so the start is known only to lie between two
        // points: after what was removed before, and no later than the first row.
        let first_row = *plant.stored_once().first().unwrap();
        let account = Account::wait_until_complete(&plant, case, first_row..published);
        assert!(
            account.stored + account.reported() <= published - removed_before,
            "{account:?}"
        );
        assert_few(&rewinds);
    }
}

fn an_outage_that_outlasts_the_limit_is_counted_and_intake_goes_on(version: NatsVersion) {
    let queues = [Case::WORK_QUEUE, Case::INTEREST];
    let cases = Case::each_limit()
        .chain(queues)
        .chain(queues.map(Case::filtered));
    fall_behind_on_each(version, cases, |plant| {
        plant.daemon.stop();
        wait_until_the_stream_has_moved_on(plant);
        plant.daemon.start();
    });
}

fn a_stream_that_outruns_the_daemon_is_counted_and_intake_goes_on(version: NatsVersion) {
    let cases = Case::each_limit().chain([Case::WORK_QUEUE, Case::INTEREST]);
    fall_behind_on_each(version, cases, |plant| {
        behind_its_back(plant, |plant| wait_until_the_stream_has_moved_on(plant));
    });
}

fn fall_behind_on_each(
    version: NatsVersion,
    cases: impl Iterator<Item = Case>,
    fall_behind: impl Fn(&mut Plant),
) {
    let mut plant = quick_plant(version);
    for case in cases {
        case.set_up(&mut plant, SIZE);
        let rewinds = watch_rewinds(&plant);
        plant.daemon.start();
        wait_until_pulling(&plant);
        let load = steady_load(&plant);
        wait_for_a_new_row(&plant, &load);

        fall_behind(&mut plant);

        wait_for_a_new_row(&plant, &load);
        let account = Account::wait_until_exact(&plant, case, load.stop());
        assert!(
            account.stored < account.ours,
            "nothing was missed: {account:?}"
        );
        assert_few(&rewinds);
    }
}

fn expired_rows_are_shown_while_the_log_is_full(version: NatsVersion) {
    let mut plant = quick_plant(version);
    plant.recreate_stream(&json!({"max_msgs": 1_500}));
    plant.clickhouse.stop();
    plant.daemon.set("spool.max_size", "16MiB").start();
    plant
        .nats
        .publish(Telemetry::run("a").with_noise(16 << 10).take(1_500));
    wait_until("the log is full", || {
        plant.daemon.inspect()["intake"]["state"] == "full"
    });

    plant
        .nats
        .publish(Telemetry::run("a").skip(1_500).take(2_000));

    wait_until("inspect shows the expired rows", || {
        let facts = plant.daemon.inspect();
        facts["intake"]["state"] == "full" && facts["expired_rows"].as_u64() >= Some(500)
    });
    plant.clickhouse.start();
    plant.wait_until_accounted_for(3_500);
}

#[test]
fn gaps_from_before_the_start_hide_no_loss() {
    let mut plant = super::quick_plant(NatsVersion::Default);
    plant.publish(100);
    for sequence in 2..=50 {
        plant.nats.api(
            &format!("STREAM.MSG.DELETE.{STREAM}"),
            &json!({"seq": sequence, "no_erase": true}),
        );
    }
    plant
        .daemon
        .set("nats.start", 60)
        .set("spool.max_size", "16MiB");
    // They are published before the start, and are more than the log holds while the table is away.
    plant.telemetry = plant.telemetry.clone().with_noise(16 << 10);
    plant.publish(1_900);
    plant.daemon.set("clickhouse.enabled", false).start();
    spool_rig::wait_until("the log is full", || {
        plant.daemon.inspect()["intake"]["state"] == "full"
    });
    plant.daemon.stop();
    plant
        .nats
        .api(&format!("STREAM.PURGE.{STREAM}"), &spool_rig::Value::Null);

    plant.daemon.set("clickhouse.enabled", true).start();

    spool_rig::wait_for("stored and expired rows", 2_000 - 59, || {
        plant.clickhouse.count().rows + plant.daemon.inspect()["expired_rows"].as_u64().unwrap()
    });
}
