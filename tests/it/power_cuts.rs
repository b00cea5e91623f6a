//! A real file system that loses power or fills up. It needs root: run `scripts/test-power-cuts`.

use std::collections::{BTreeMap, BTreeSet};
use std::thread::sleep;
use std::time::{Duration, Instant};

use futures_util::{FutureExt, StreamExt};
use rustix::process::Signal;
use spool_rig::async_nats::Subscriber;
use spool_rig::telemetry::{STREAM, TABLE};
use spool_rig::{
    ClickHouse, Message, Nats, NatsVersion, Plant, ScratchDisk, Telemetry, Value, block_on, json,
    rounds, wait_until, wait_until_ok,
};

use crate::spool;

const SPOOL: Victims = Victims {
    spool: true,
    nats: false,
    clickhouse: false,
};
const SPOOL_AND_NATS: Victims = Victims {
    nats: true,
    ..SPOOL
};
const CLICKHOUSE: Victims = Victims {
    spool: false,
    nats: false,
    clickhouse: true,
};
const ALL: Victims = Victims {
    spool: true,
    nats: true,
    clickhouse: true,
};
/// ClickHouse gives its uptime in whole seconds, so starts that are closer than this can look like
/// one. No machine boots that fast, but a disk image does.
const BETWEEN_STARTS: Duration = Duration::from_secs(3);

macro_rules! cuts {
    ($($name:ident: $cuts:literal of $victims:ident, $version:ident, $retention:literal;)+) => {$(
        #[test]
        #[ignore = "needs root"]
        fn $name() {
            Site::new($victims, NatsVersion::$version, $retention).survives(rounds($cuts));
        }
    )+};
}

cuts! {
    spool_alone: 100 of SPOOL, Newest, "workqueue";
    with_nats_2_9_limits: 30 of SPOOL_AND_NATS, V2_9, "limits";
    with_nats_2_9_work_queue: 30 of SPOOL_AND_NATS, V2_9, "workqueue";
    with_nats_2_10_limits: 30 of SPOOL_AND_NATS, V2_10, "limits";
    with_nats_2_10_work_queue: 30 of SPOOL_AND_NATS, V2_10, "workqueue";
    with_nats_newest_limits: 30 of SPOOL_AND_NATS, Newest, "limits";
    with_nats_newest_work_queue: 30 of SPOOL_AND_NATS, Newest, "workqueue";
    clickhouse_alone: 30 of CLICKHOUSE, Newest, "workqueue";
    all_three: 30 of ALL, Newest, "limits";
}

/// Who keeps their files on the disk, and dies with it.
#[derive(Clone, Copy)]
struct Victims {
    spool: bool,
    nats: bool,
    clickhouse: bool,
}

struct Site {
    plant: Plant,
    disk: ScratchDisk,
    victims: Victims,
    retention: &'static str,
    random: fastrand::Rng,
    published: u64,
    clickhouse_started: Instant,
    /// The records that the daemon acknowledged, or that NATS still had after a cut.
    owed: BTreeSet<u64>,
    /// How hard the cuts bit: owed records that NATS lost, and rows that ClickHouse showed and then
    /// lost.
    lost_by_nats: u64,
    lost_by_clickhouse: u64,
}

/// What happened between two cuts.
struct Round {
    /// The record at each stream sequence that was given out.
    numbers: BTreeMap<u64, u64>,
    /// An ack is a message like any other, so we can listen to them.
    acks: Subscriber,
    acknowledged: BTreeSet<u64>,
}

impl Round {
    /// The stream sequences of this round that the daemon has been heard to acknowledge.
    fn acknowledged(&mut self, retention: &str) -> &BTreeSet<u64> {
        while let Some(Some(ack)) = self.acks.next().now_or_never() {
            let sequence: u64 = ack.subject.rsplit('.').nth(3).unwrap().parse().unwrap();
            // Except on a work queue, an ack speaks for all before it.
            let first = if retention == "workqueue" {
                sequence
            } else {
                0
            };
            self.acknowledged.extend(
                self.numbers
                    .range(first..=sequence)
                    .map(|(sequence, _)| sequence),
            );
        }
        &self.acknowledged
    }
}

impl Site {
    fn new(victims: Victims, version: NatsVersion, retention: &'static str) -> Self {
        let disk = ScratchDisk::new(1024);
        let (mut nats, mut clickhouse) = (Nats::builder().version(version), ClickHouse::builder());
        if victims.nats {
            nats = nats.dir(disk.path().join("nats"));
        }
        if victims.clickhouse {
            clickhouse = clickhouse.dir(disk.path().join("clickhouse"));
        }
        let mut plant = Plant::with(spool(), nats.start(), clickhouse.start());
        plant.recreate_stream(&json!({"retention": retention}));
        plant.shorten_intervals();
        if victims.spool {
            plant
                .daemon
                .set("spool.dir", json!(disk.path().join("spool")));
        }
        if victims.clickhouse {
            plant.add_identity_columns();
        } else {
            // Segments then come and go among the cuts.
            plant.telemetry = Telemetry::run("a").with_noise(2 << 10);
            plant.daemon.set("spool.max_size", "16MiB");
        }
        disk.write_back();
        let seed = fastrand::u64(..);
        println!("the moments come from the seed {seed}");
        let (random, owed) = (fastrand::Rng::with_seed(seed), BTreeSet::new());
        Self {
            plant,
            disk,
            victims,
            retention,
            random,
            published: 0,
            clickhouse_started: Instant::now(),
            owed,
            lost_by_nats: 0,
            lost_by_clickhouse: 0,
        }
    }

    fn survives(mut self, cuts: u64) {
        for cut in 0..cuts {
            // Every fifth comes at once, while the daemon recovers its log and rewinds.
            let round = self.work(cut % 5 == 4);
            self.cut(round);
        }
        self.work(false);

        wait_until_ok("all that is owed is in the table", || {
            let stored = self.plant.stored_once();
            let missing: Vec<_> = self.owed.difference(&stored).collect();
            anyhow::ensure!(
                missing.is_empty(),
                "{} records are missing, from number {}",
                missing.len(),
                missing[0]
            );
            Ok(())
        });
        self.plant.wait_until_drained();
        let (stored, facts) = (self.plant.stored_once().len(), self.plant.daemon.inspect());
        assert_eq!(
            (&facts["lost_rows"], &facts["received_rows"]),
            (&json!(0), &json!(stored)),
            "{facts:#}"
        );
        println!(
            "{cuts} cuts: {} published, {} owed, {stored} stored once. NATS lost {} of those owed, and ClickHouse {}. \
             Named as possibly lost: {}.",
            self.published,
            self.owed.len(),
            self.lost_by_nats,
            self.lost_by_clickhouse,
            facts["losses"],
        );
        self.plant.daemon.stop();
    }

    fn work(&mut self, is_cut_short: bool) -> Round {
        let client = self.plant.nats.connection().unwrap();
        let acks = block_on(client.subscribe("$JS.ACK.>")).unwrap();
        let mut round = Round {
            numbers: BTreeMap::new(),
            acks,
            acknowledged: BTreeSet::new(),
        };
        self.publish(&mut round);
        if !self.plant.daemon.process().is_running() {
            self.plant.daemon.spawn(&[]);
        }
        if !is_cut_short {
            wait_until("intake has resumed", || {
                !round.acknowledged(self.retention).is_empty()
            });
        }
        if !is_cut_short && self.victims.clickhouse {
            wait_until("the flusher has resumed", || {
                self.plant.stored_once().contains(&(self.published - 1))
            });
        }
        let bursts = self.random.u64(1..if is_cut_short { 6 } else { 20 });
        // In half of the rounds the kernel writes back at some point, so that the servers keep a
        // part.
        let written_back_at = self.random.u64(..2 * bursts);
        for burst in 0..bursts {
            self.publish(&mut round);
            if burst == written_back_at && (self.victims.nats || self.victims.clickhouse) {
                self.disk.write_back();
            }
            sleep(Duration::from_micros(self.random.u64(..20_000)));
        }
        round
    }

    fn publish(&mut self, round: &mut Round) {
        const BURST: u64 = 20;
        let last = self
            .plant
            .nats
            .publish(self.plant.telemetry.by_ref().take(BURST as usize));
        round
            .numbers
            .extend((last + 1 - BURST..=last).zip(self.published..));
        self.published += BURST;
    }

    fn cut(&mut self, mut round: Round) {
        let Self {
            plant,
            disk,
            victims,
            ..
        } = self;
        let rows = |plant: &Plant| {
            plant
                .clickhouse
                .number(&format!("SELECT count() FROM {TABLE}"))
        };
        let rows_before = if victims.clickhouse { rows(plant) } else { 0 };
        // The signal goes first, because ext4 can report success for a sync that its shutdown
        // overtakes. After a real cut nobody is left to hear that.
        if victims.spool {
            plant.daemon.process().signal(Signal::KILL);
        }
        disk.cut_power();
        if victims.spool {
            plant.daemon.process().kill();
        }
        if victims.nats {
            plant.nats.kill();
        }
        if victims.clickhouse {
            plant.clickhouse.kill();
        }
        disk.power_on();
        if victims.nats {
            plant.nats.start();
            plant.nats.stream_info(STREAM);
        }
        if victims.clickhouse {
            sleep(BETWEEN_STARTS.saturating_sub(self.clickhouse_started.elapsed()));
            plant.clickhouse.start();
            self.clickhouse_started = Instant::now();
            self.lost_by_clickhouse += rows_before.saturating_sub(rows(plant));
        }

        let acknowledged = round.acknowledged(self.retention).clone();
        for (sequence, number) in round.numbers {
            let is_kept = !victims.nats || has_message(&plant.nats, sequence);
            if is_kept || acknowledged.contains(&sequence) {
                self.owed.insert(number);
                self.lost_by_nats += u64::from(!is_kept);
            }
        }
    }
}

fn has_message(nats: &Nats, sequence: u64) -> bool {
    let request = json!({"seq": sequence}).to_string();
    let answer: Value = wait_until_ok("NATS answers", || {
        nats.request(&format!("$JS.API.STREAM.MSG.GET.{STREAM}"), &request)
    });
    answer["message"].is_object()
}

#[test]
#[ignore = "needs root"]
fn with_no_byte_free_it_starts_and_drains_and_takes_rows_again_when_there_is_room() {
    let disk = ScratchDisk::new(64);
    let mut plant = crate::plant();
    plant.telemetry = Telemetry::run("a").with_noise(8 << 10);
    plant.shorten_intervals();
    plant
        .daemon
        .set("spool.dir", json!(disk.path().join("spool")))
        .set("spool.max_size", "32MiB");
    plant.clickhouse.stop();

    println!("a new spool on a full disk");
    disk.fill();
    plant.daemon.spawn(&[]);
    plant.daemon.wait_for_log("waiting for room");
    disk.make_room();
    plant.publish(500);
    plant
        .nats
        .publish([Message::new("opex.v1.telemetry.odd", "has no timestamp")]);
    plant.publish(500);
    plant.wait_until_acknowledged();

    println!("a backlog on a full disk");
    plant.daemon.kill();
    plant
        .nats
        .api(&format!("STREAM.PURGE.{STREAM}"), &Value::Null);
    disk.fill();
    plant.clickhouse.start();
    plant.daemon.start();
    plant.wait_for_exactly(1_000);
    assert_eq!(plant.daemon.inspect()["dead_rows"], 1);

    println!("a disk that fills while it runs");
    plant.clickhouse.stop();
    disk.fill();
    plant.publish(2_000);
    wait_until("the spool names the full disk", || {
        plant.daemon.inspect()["intake"]["fix"] == "Free some space on it."
    });
    disk.make_room();
    plant.wait_until_acknowledged();
    plant.clickhouse.start();
    plant.wait_for_exactly(3_000);
    plant.daemon.stop();
}
