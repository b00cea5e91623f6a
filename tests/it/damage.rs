//! Damaged files. The log's own tests try every byte; these try a sample on the binary.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use spool_rig::telemetry::{STREAM, TABLE};
use spool_rig::{Answer, Fault, Plant, Telemetry, Value, copy_directory, json, rounds, wait_until};
use spool_wal::{Checkpoint, Durability, FileSystem};

const ROWS: u64 = 600;

/// A stopped daemon whose backlog spans several segments, and a copy to go back to.
struct Backlog {
    plant: Plant,
    random: fastrand::Rng,
}

#[derive(Debug, Clone, Copy)]
enum Harm {
    CutTail,
    ZeroTail,
    FlipByte,
    FlipByteInHeader,
    CutSegment(usize),
    DeleteSegment(usize),
    DeleteLastSegment,
    DeleteEverySegment,
}

impl Backlog {
    fn new(retention: &str) -> Self {
        let mut plant = crate::plant();
        plant.recreate_stream(&json!({"retention": retention}));
        plant.telemetry = Telemetry::run("a").with_noise(6 << 10);
        plant.shorten_intervals();
        plant
            .daemon
            .set("spool.max_size", "16MiB")
            .set("clickhouse.enabled", false)
            .start();
        for _ in 0..12 {
            plant.publish(ROWS / 12);
            plant.wait_until_acknowledged();
        }
        plant.daemon.stop();
        plant.daemon.set("clickhouse.enabled", true);
        assert!(plant.daemon.segments("default").len() >= 3);
        copy_directory(
            &plant.daemon.dir().join("default"),
            &plant.daemon.home().join("whole"),
        );
        let seed = fastrand::u64(..);
        println!("the places come from the seed {seed}");
        Self {
            plant,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    fn dir(&self) -> PathBuf {
        self.plant.daemon.dir().join("default")
    }

    fn reset(&mut self) {
        copy_directory(&self.plant.daemon.home().join("whole"), &self.dir());
        self.plant
            .clickhouse
            .query(&format!("TRUNCATE TABLE {TABLE}"));
    }

    fn harm(&mut self, harm: Harm) {
        let segments = self.plant.daemon.segments("default");
        let path = &segments[match harm {
            Harm::CutTail | Harm::ZeroTail | Harm::DeleteLastSegment => segments.len() - 1,
            Harm::CutSegment(index) | Harm::DeleteSegment(index) => index,
            _ => self.random.usize(..segments.len()),
        }];
        let mut bytes = fs::read(path).unwrap();
        let position = self
            .random
            .usize(16..bytes.iter().rposition(|&byte| byte != 0).unwrap());
        println!("{harm:?} in {}, at {position}", path.display());
        match harm {
            Harm::CutTail | Harm::CutSegment(_) => bytes.truncate(position),
            Harm::ZeroTail => bytes[position..].fill(0),
            Harm::FlipByte => bytes[position] ^= 0x40,
            Harm::FlipByteInHeader => bytes[16 + position % 100] ^= 0x40,
            Harm::DeleteSegment(_) | Harm::DeleteLastSegment => {
                return fs::remove_file(path).unwrap();
            }
            Harm::DeleteEverySegment => {
                return segments
                    .iter()
                    .for_each(|path| fs::remove_file(path).unwrap());
            }
        }
        fs::write(path, bytes).unwrap();
    }

    /// Runs the daemon until every row is stored or named, and returns what `inspect` then says.
    fn drain(&mut self) -> Value {
        self.plant.daemon.start();
        let facts = self.plant.wait_until_accounted_for(ROWS);
        self.plant.daemon.stop();
        facts
    }

    fn purge_stream(&self) {
        self.plant
            .nats
            .api(&format!("STREAM.PURGE.{STREAM}"), &Value::Null);
    }
}

/// Each harm once, and the ones that fall on a random byte for `SPOOL_TEST_ROUNDS` rounds.
fn harms() -> impl Iterator<Item = Harm> {
    use Harm::*;
    let anywhere =
        (0..rounds(1)).flat_map(|_| [CutTail, ZeroTail, FlipByte, FlipByteInHeader, CutSegment(1)]);
    anywhere.chain([
        CutSegment(0),
        DeleteSegment(0),
        DeleteSegment(1),
        DeleteLastSegment,
        DeleteEverySegment,
    ])
}

fn contents(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .filter(|path| path.is_file())
        .map(|path| (path.clone(), fs::read(path).unwrap()))
        .collect()
}

#[test]
fn inspect_finds_damage_without_touching_it_and_the_stream_heals_it() {
    let mut backlog = Backlog::new("limits");
    backlog
        .plant
        .daemon
        .run(&["inspect", "--deep"])
        .expect_code(0);
    for harm in harms() {
        backlog.reset();
        backlog.harm(harm);

        let before = contents(&backlog.dir());
        backlog
            .plant
            .daemon
            .run(&["inspect", "--deep"])
            .expect_code(1);
        assert!(
            contents(&backlog.dir()) == before,
            "inspect has changed a file"
        );

        let facts = backlog.drain();
        assert_eq!(
            (&facts["delivered_rows"], &facts["losses"]),
            (&json!(ROWS), &json!([]))
        );
    }
}

#[test]
fn damage_that_the_stream_cannot_heal_costs_its_own_frames_and_is_named() {
    let mut backlog = Backlog::new("limits");
    backlog.purge_stream();
    for harm in harms() {
        backlog.reset();
        backlog.harm(harm);
        let readable = backlog.plant.daemon.run(&["dump"]).stdout.lines().count() as u64;

        let facts = backlog.drain();

        assert_eq!(
            (&facts["delivered_rows"], &facts["lost_rows"]),
            (&json!(readable), &json!(ROWS - readable))
        );
        if let Harm::FlipByte | Harm::FlipByteInHeader = harm {
            assert!(
                ROWS - readable <= ROWS / 12,
                "no frame holds that many: {facts:#}"
            );
            let is_evidence =
                |path: &PathBuf| path.extension().is_some_and(|extension| extension == "bad");
            assert!(readable == ROWS || contents(&backlog.dir()).keys().any(is_evidence));
        }
    }
}

#[test]
fn a_skip_with_no_daemon_leaves_rows_that_only_the_stream_has_for_later() {
    let mut backlog = Backlog::new("limits");
    backlog.harm(Harm::DeleteEverySegment);
    let (proxy, plant) = (backlog.plant.proxy(), &mut backlog.plant);
    proxy.set(Fault::AnswerInserts(Answer::exception(
        500,
        54_321,
        "Something new",
    )));
    plant.daemon.start();
    wait_until("a batch is refused", || {
        plant.daemon.inspect()["state"] == "paused"
    });
    plant.daemon.stop();

    plant.daemon.run(&["skip"]).expect_code(0);

    proxy.set(Fault::Pass);
    assert_eq!(backlog.drain()["delivered_rows"], ROWS);
}

#[test]
fn a_torn_tail_that_no_checkpoint_knew_comes_again_or_is_named() {
    for retention in ["limits", "workqueue"] {
        let mut backlog = Backlog::new(retention);
        for harm in [Harm::CutTail, Harm::ZeroTail] {
            backlog.reset();
            fs::remove_file(backlog.dir().join("checkpoint")).unwrap();
            backlog.harm(harm);

            let facts = backlog.drain();

            let cause = if retention == "limits" {
                Value::Null
            } else {
                json!("cut_tail")
            };
            assert_eq!(facts["losses"][0]["cause"], cause, "{facts:#}");
        }
    }
}

#[test]
fn no_checkpoint_and_no_stray_file_costs_a_waiting_row() {
    let mut backlog = Backlog::new("limits");
    backlog.purge_stream();
    let (dir, checkpoint) = (backlog.dir(), backlog.dir().join("checkpoint"));
    let old = fs::read(&checkpoint).unwrap();
    let noise: Vec<u8> = std::iter::repeat_with(|| backlog.random.u8(..))
        .take(old.len())
        .collect();

    for (what, bytes) in [
        ("missing", None),
        ("zeroed", Some(vec![0; old.len()])),
        ("empty", Some(Vec::new())),
        ("noise", Some(noise)),
    ] {
        backlog.reset();
        println!("the checkpoint is {what}");
        match bytes {
            Some(bytes) => fs::write(&checkpoint, bytes).unwrap(),
            None => fs::remove_file(&checkpoint).unwrap(),
        }
        assert_eq!(backlog.drain()["delivered_rows"], ROWS);
    }

    println!("the checkpoint is missing, and every row has been delivered");
    fs::remove_file(&checkpoint).unwrap();
    assert_eq!(backlog.drain()["delivered_rows"], ROWS);

    println!("there are stray files");
    backlog.reset();
    let segment = backlog.plant.daemon.segments("default").remove(1);
    fs::copy(&segment, segment.with_extension("seg.bak")).unwrap();
    fs::copy(&segment, dir.join("000000000007-00000000000000000900.seg")).unwrap();
    File::create(dir.join("000000000009-00000000000000000000.seg")).unwrap();
    fs::create_dir(dir.join("folder.seg")).unwrap();
    let strays = [
        "notes.txt",
        "1-2.seg",
        ".checkpoint.swp",
        "dead/core",
        "../README",
    ]
    .map(|name| dir.join(name));
    strays
        .iter()
        .for_each(|path| fs::write(path, "not ours").unwrap());
    assert_eq!(backlog.drain()["delivered_rows"], ROWS);
    assert!(
        strays
            .iter()
            .all(|path| fs::read(path).unwrap() == b"not ours")
    );

    println!("the checkpoint is old");
    backlog.reset();
    backlog.plant.add_identity_columns();
    backlog.drain();
    fs::write(&checkpoint, old).unwrap();
    assert_eq!(backlog.drain()["delivered_rows"], ROWS);
}

#[test]
fn a_whole_checkpoint_that_is_not_understood_pauses_the_pipeline_and_is_left_alone() {
    let mut backlog = Backlog::new("limits");
    let (mut checkpoint, _) = Checkpoint::open(Arc::new(FileSystem), &backlog.dir()).unwrap();
    checkpoint
        .store(&[255, 99, 1, 2, 3], Durability::Synced)
        .unwrap();
    let before = contents(&backlog.dir());

    let plant = &mut backlog.plant;
    plant.daemon.start();
    plant
        .daemon
        .wait_for_log("Install the release that wrote it");
    plant.daemon.stop();
    assert_eq!(plant.clickhouse.count().rows, 0);
    assert!(contents(&backlog.dir()) == before, "a file has changed");
}

#[test]
fn kills_during_recovery_change_nothing() {
    let mut backlog = Backlog::new("limits");
    for harm in [Harm::FlipByte, Harm::ZeroTail, Harm::DeleteSegment(0)] {
        backlog.harm(harm);
    }
    for kill in 0..rounds(20) {
        backlog.plant.daemon.spawn(&[]);
        std::thread::sleep(Duration::from_millis(
            backlog.random.u64(..=10 * (kill % 20)),
        ));
        backlog.plant.daemon.kill();
    }
    assert_eq!(backlog.drain()["delivered_rows"], ROWS);
}

#[test]
fn while_nats_is_away_the_readable_rows_go_and_the_damaged_ones_wait() {
    let mut backlog = Backlog::new("limits");
    backlog.harm(Harm::DeleteSegment(1));
    let readable = backlog.plant.daemon.run(&["dump"]).stdout.lines().count() as u64;
    let plant = &mut backlog.plant;
    plant.nats.stop();

    plant.daemon.start();
    plant.clickhouse.wait_for_exactly(readable);
    wait_until("the rest is shown as damaged, and waiting", || {
        let facts = plant.daemon.inspect();
        facts["damaged_rows"] == ROWS - readable
            && facts["backlog_rows"] == ROWS - readable
            && facts["lost_rows"] == 0
    });
    plant.nats.start();

    plant.wait_for_exactly(ROWS);
}
