//! The main job, counted in the table. Times are printed (see them with `--nocapture`), never
//! asserted.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use spool_rig::telemetry::{CONSUMER, STREAM, TABLE};
use spool_rig::{Fault, Message, NatsVersion, Plant, Telemetry, directory_bytes, wait_until};

use crate::{on_each_nats_version, plant, plant_on};

on_each_nats_version!(volume, outage, crash, fifty_kills_under_load);

fn volume(version: NatsVersion) {
    let mut plant = plant_on(version);
    plant.daemon.start();

    let started = Instant::now();
    plant.publish(10_000);
    plant.clickhouse.wait_for_rows(TABLE, 10_000);
    println!(
        "{version:?}: 10,000 rows published and stored in {:.2?}",
        started.elapsed()
    );

    plant.wait_for_exactly(10_000);
    plant.daemon.stop();
}

/// `SPOOL_OUTAGE_SECONDS=93` makes the outage as long as in the first user's experiment.
fn outage(version: NatsVersion) {
    let seconds =
        std::env::var("SPOOL_OUTAGE_SECONDS").map_or(1, |text| text.parse().expect("seconds"));
    let mut plant = plant_on(version);
    plant.daemon.start();

    plant.clickhouse.stop();
    let stopped = Instant::now();
    plant.publish(20_000);
    plant.wait_until_acknowledged();
    assert_eq!(plant.daemon.inspect()["backlog_rows"], 20_000);
    assert_eq!(
        plant
            .daemon
            .run(&["dump"])
            .expect_code(0)
            .stdout
            .lines()
            .count(),
        20_000
    );
    thread::sleep(Duration::from_secs(seconds).saturating_sub(stopped.elapsed()));

    plant.clickhouse.start();
    let (outage, back) = (stopped.elapsed(), Instant::now());
    plant.clickhouse.wait_for_rows(TABLE, 20_000);
    println!(
        "{version:?}: 20,000 rows drained in {:.2?} after an outage of {outage:.0?}",
        back.elapsed()
    );

    plant.wait_for_exactly(20_000);
}

fn crash(version: NatsVersion) {
    let mut plant = plant_on(version);
    plant.daemon.start();
    plant.clickhouse.stop();
    plant.publish(1_500);
    plant.wait_until_acknowledged();

    plant.daemon.kill();
    // With the stream emptied, the rows can come from nowhere but the spool.
    plant
        .nats
        .api(&format!("STREAM.PURGE.{STREAM}"), &spool_rig::Value::Null);
    plant.clickhouse.start();
    plant.daemon.start();

    plant.wait_for_exactly(1_500);
}

fn fifty_kills_under_load(version: NatsVersion) {
    let seed = fastrand::u64(..);
    println!("the moments come from the seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let mut plant = plant_on(version);
    // Short intervals put many syncs and inserts in the way of the kills.
    plant
        .daemon
        .set("spool.sync_interval", "20ms")
        .set("clickhouse.sink_batch.sink_batch_interval_ms", 50);
    let load = plant.load(2_000);

    let mut resumed_after = Vec::new();
    for kill in 0..50 {
        let (published, started) = (load.published(), Instant::now());
        plant.daemon.spawn(&[]);
        // Every fifth kill comes at once, while the daemon recovers its log and rewinds.
        let lifetime_ms = if kill % 5 == 4 {
            30
        } else {
            wait_until("intake has resumed", || {
                acknowledged_through(&plant) > published
            });
            resumed_after.push(started.elapsed());
            150
        };
        thread::sleep(Duration::from_micros(random.u64(..lifetime_ms * 1_000)));
        plant.daemon.kill();
    }
    plant.daemon.start();

    let published = load.stop();
    plant.wait_for_exactly(published);
    resumed_after.sort();
    println!(
        "{version:?}: {published} rows; a new message was acknowledged {:.0?} after a start, {:.0?} at worst",
        resumed_after[resumed_after.len() / 2],
        resumed_after[resumed_after.len() - 1],
    );
}

/// The consumer's ack floor, as a stream sequence.
fn acknowledged_through(plant: &Plant) -> u64 {
    let Ok(info) = plant.nats.consumer_info(STREAM, CONSUMER) else {
        return 0;
    };
    // A consumer that was just rewound has a floor, though it has acknowledged nothing.
    if info["ack_floor"]["consumer_seq"] == 0 {
        return 0;
    }
    // While it deletes a consumer, 2.9 may answer with neither an error nor a state.
    info["ack_floor"]["stream_seq"].as_u64().unwrap_or(0)
}

#[test]
fn a_batch_whose_reply_was_lost_is_stored_once_though_the_batch_size_changes() {
    let mut plant = plant();
    let proxy = plant.proxy();
    proxy.set(Fault::LoseReplyThenRefuse);
    plant.publish(300);
    plant.daemon.start();
    proxy.wait_for_faults(1);
    assert!(
        plant.clickhouse.count().rows > 0,
        "the batch was stored, though the daemon cannot know"
    );

    plant.publish(1_000);
    plant.wait_until_acknowledged();
    plant.daemon.kill();
    proxy.set(Fault::Pass);
    plant
        .daemon
        .set("clickhouse.sink_batch.sink_batch_rows", 70)
        .start();

    plant.wait_for_exactly(1_300);
}

#[test]
fn any_payload_arrives_byte_for_byte_as_one_row() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut payloads: Vec<Vec<u8>> = vec![
        b"".into(),
        b" ".into(),
        b"\xff\xfe not UTF-8 \xc3\x28".into(),
        b"one\ntwo\r\nthree\n".into(),
        b"{\"a\":1}\n{\"a\":2}".into(),
        b"[{\"a\":1},{\"a\":2}]".into(),
        b"{\"unfinished\":".into(),
        b"\\N\t'quoted'\\\0".into(),
        "\u{feff}{\"Größe\":\"主軸 ⚙\"}".into(),
        (0..=u8::MAX).collect(),
        std::iter::repeat_with(|| random.u8(..))
            .take(1 << 20)
            .collect(),
    ];
    payloads.extend(std::iter::repeat_n(b"{\"state\":\"IDLE\"}".to_vec(), 50));
    let mut plant = plant();
    // The plant's own table refuses a payload that has no timestamp.
    plant.clickhouse.query(
        "CREATE TABLE opex.anything (raw String) ENGINE = MergeTree ORDER BY tuple()
         SETTINGS non_replicated_deduplication_window = 1000",
    );
    plant
        .daemon
        .set("clickhouse.sink_table", "anything")
        .start();

    plant.nats.publish(
        payloads
            .iter()
            .map(|payload| Message::new("opex.v1.telemetry.odd", &payload[..])),
    );
    plant.wait_until_drained();

    payloads.sort();
    let stored = plant.clickhouse.payloads("opex.anything");
    assert_eq!(stored.len(), payloads.len());
    for (stored, published) in stored.iter().zip(&payloads) {
        assert!(
            stored == published,
            "{:.80} was changed",
            published.escape_ascii().to_string()
        );
    }
}

#[test]
fn twenty_times_the_cap_passes_through_without_exceeding_it() {
    const CAP_BYTES: u64 = 16 << 20;
    const NOISE_BYTES: u64 = 8 << 10;
    const ROWS: u64 = 20 * CAP_BYTES / NOISE_BYTES;
    let mut plant = plant();
    plant.telemetry = Telemetry::run("a").with_noise(NOISE_BYTES as usize);
    plant.clickhouse.stop();
    plant.daemon.set("spool.max_size", "16MiB").start();

    let dir = plant.daemon.dir();
    let peak_bytes = peak_during(
        || directory_bytes(&dir),
        || {
            plant.publish(ROWS);
            wait_until("the spool says that it is full", || {
                plant.daemon.get("/readyz").status == 503
                    && plant.daemon.disk_bytes() > CAP_BYTES / 2
            });
            let waiting =
                plant.nats.consumer_info(STREAM, CONSUMER).unwrap()["num_pending"].as_u64();
            assert!(
                waiting > Some(ROWS / 2),
                "JetStream keeps what does not fit"
            );

            plant.clickhouse.start();
            // In steps, so that patience is asked for progress and not for the whole.
            for step in 1..=20 {
                plant.clickhouse.wait_for_rows(TABLE, ROWS * step / 20);
            }
            plant.wait_for_exactly(ROWS);
        },
    );

    println!("the directory peaked at {peak_bytes} of {CAP_BYTES} bytes");
    assert!(
        peak_bytes <= CAP_BYTES,
        "the directory reached {peak_bytes} bytes"
    );
}

/// The highest value that `measure` gives while `story` runs.
fn peak_during(measure: impl Fn() -> u64 + Sync, story: impl FnOnce()) -> u64 {
    /// Ends the watch, also when the story panics.
    struct Finish<'a>(&'a AtomicBool);
    impl Drop for Finish<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let finished = AtomicBool::new(false);
    thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let mut peak = 0;
            while !finished.load(Ordering::Relaxed) {
                peak = peak.max(measure());
                thread::sleep(Duration::from_millis(2));
            }
            peak
        });
        let finish = Finish(&finished);
        story();
        drop(finish);
        watcher.join().unwrap()
    })
}
