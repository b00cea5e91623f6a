//! `spool inspect` only reads, and reads little.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use spool_rig::{Daemon, Telemetry, Value, json};

use super::{Site, proc_figure};
use crate::{plant, spool};

/// Every file's size and time of last change, which no write can leave as it was.
fn stamps(path: &Path) -> BTreeMap<PathBuf, (u64, i64, i64)> {
    let file = fs::symlink_metadata(path).unwrap();
    let children = fs::read_dir(path)
        .into_iter()
        .flatten()
        .flat_map(|child| stamps(&child.unwrap().path()));
    children
        .chain([(
            path.to_owned(),
            (file.len(), file.ctime(), file.ctime_nsec()),
        )])
        .collect()
}

#[track_caller]
fn shell(script: &str, dir: &Path) {
    assert!(
        Command::new("sh")
            .args(["-ec", script])
            .arg(spool())
            .current_dir(dir)
            .status()
            .unwrap()
            .success()
    );
}

#[test]
fn it_needs_no_config_no_daemon_and_no_right_to_write() {
    let mut site = Site::new();
    let never_run = site.daemon.run(&["inspect"]).expect_code(0).stdout;
    assert!(
        never_run.starts_with("default: Safe. Nothing is waiting."),
        "{never_run}"
    );
    site.daemon.run(&["inspect", "--deep"]).expect_code(0);
    assert_eq!(site.daemon.run(&["dump"]).expect_code(0).stdout, "");
    assert!(!site.daemon.dir().exists());

    site.daemon.start();
    site.publish(700);
    fs::remove_file(site.daemon.config_path()).unwrap();
    let dir = site.daemon.dir();
    let look = |daemon: &Daemon, dir: &Path| {
        let status = daemon
            .run_bare(&["inspect", "--json", dir.to_str().unwrap()])
            .expect_code(0)
            .json();
        json!([status["running"], status["pipelines"][0]["backlog_rows"]])
    };
    assert_eq!(look(&site.daemon, &dir), json!([true, 700]));
    assert_eq!(look(&site.daemon, &dir.join("default")), json!([true, 700]));

    site.daemon.stop();
    let before = stamps(&dir);
    assert_eq!(look(&site.daemon, &dir), json!([false, 700]));
    for command in [
        &["inspect", "spool"][..],
        &["inspect", "--deep", "spool"],
        &["dump", "spool"],
    ] {
        site.daemon.run_bare(command).expect_code(0);
    }
    assert_eq!(stamps(&dir), before);

    // Root may write anywhere, so it runs the commands as nobody, from a place that nobody can
    // reach.
    let home = site.daemon.home();
    shell(
        r#"cp -a spool copy; ln "$0" reader 2>/dev/null || cp "$0" reader; chmod a+rx ."#,
        home,
    );
    shell("chmod -R a+rX,a-w copy", home);
    let read = |args: &[&str]| {
        let mut command = Command::new(home.join("reader"));
        if rustix::process::geteuid().is_root() {
            command.uid(65534).gid(65534);
        }
        let output = command.args(args).arg(home.join("copy")).output().unwrap();
        (
            output.status.code(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };
    let (code, report) = read(&["inspect", "--deep"]);
    assert!(
        code == Some(0) && report.contains("700 rows waiting") && report.contains("started"),
        "{report}"
    );
    assert_eq!(read(&["dump"]).1.lines().count(), 700);
    shell("chmod a-r copy/default/*", home);
    let (code, report) = read(&["inspect"]);
    assert!(
        code == Some(1) && report.contains("Unreadable.") && report.contains("denied"),
        "{report}"
    );
    shell("chmod -R u+rw copy", home);

    let segment = fs::File::options()
        .write(true)
        .open(&site.daemon.segments("default")[0])
        .unwrap();
    segment.write_all_at(b"rot", 4_000).unwrap();
    let report = site
        .daemon
        .run_bare(&["inspect", "--deep", "spool"])
        .expect_code(1)
        .stdout;
    assert!(
        report.starts_with("default: Damaged.") && report.contains(".seg"),
        "{report}"
    );
    assert!(
        site.daemon
            .run_bare(&["dump", "spool"])
            .expect_code(1)
            .stderr
            .contains("damaged")
    );

    assert!(
        site.daemon
            .run_bare(&["inspect", "nowhere"])
            .expect_code(2)
            .stderr
            .contains("nowhere")
    );
}

#[test]
fn what_it_reads_does_not_grow_with_the_backlog() {
    const ROW_BYTES: usize = 8 << 10;
    const MORE_ROWS: usize = 5_000;
    let mut site = Site::new();
    site.telemetry = Telemetry::run("a").with_noise(ROW_BYTES);
    site.daemon.set("spool.max_size", "64MiB");
    let mut bytes_read_after = |rows| {
        site.daemon.start();
        site.publish(rows);
        site.daemon.stop();
        // A shell is credited with all that its children have read.
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", r#""$0" inspect "$1"; cat /proc/$$/io"#])
            .arg(spool())
            .arg(site.daemon.dir());
        proc_figure(
            &String::from_utf8(shell.output().unwrap().stdout).unwrap(),
            "rchar:",
        )
    };

    let (small, large) = (bytes_read_after(1_000), bytes_read_after(MORE_ROWS));

    println!("it read {small} bytes, and {large} of a backlog six times the size");
    assert!(
        large < small + (MORE_ROWS * ROW_BYTES / 4) as u64,
        "{small} bytes, then {large}"
    );
}

#[test]
fn it_never_fails_while_segments_are_rolled_and_deleted() {
    let mut plant = plant();
    plant
        .daemon
        .set("spool.max_size", "16MiB")
        .set("spool.retain", "0s")
        .set("spool.sync_interval", "10ms");
    plant
        .daemon
        .set("clickhouse.sink_batch.sink_batch_interval_ms", 20)
        .start();
    let load = spool_rig::Load::start(&plant.nats, Telemetry::run("a").with_noise(16 << 10), 400);
    // Seen through this link, the spool has no daemon to ask, and its files must be read as they
    // change.
    let aside = plant.daemon.home().join("aside");
    fs::create_dir(&aside).unwrap();
    std::os::unix::fs::symlink(plant.daemon.dir().join("default"), aside.join("default")).unwrap();

    let (mut segments, mut looks, mut received) = (BTreeSet::new(), 0, 0);
    while segments.len() < 25 || looks < 25 {
        for args in [&["spool"][..], &["aside"], &["aside", "--deep"]] {
            let status = plant
                .daemon
                .run_bare(&[&["inspect", "--json"], args].concat())
                .expect_code(0)
                .json();
            let pipeline = &status["pipelines"][0];
            assert_eq!(status["running"], args[0] == "spool");
            assert_eq!(pipeline["verdict"]["headline"], "Safe.", "{pipeline:#}");
            if args == ["aside"] {
                let before =
                    std::mem::replace(&mut received, pipeline["received_rows"].as_u64().unwrap());
                assert!(
                    before <= received,
                    "{before} rows received, then {received}"
                );
            }
        }
        let rows = plant
            .daemon
            .run_bare(&["dump", "aside", "--all"])
            .expect_code(0)
            .json_lines();
        assert!(
            rows.iter()
                .map(|row: &Value| row["sequence"].as_u64())
                .is_sorted_by(|a, b| a < b)
        );
        segments.extend(plant.daemon.segments("default"));
        looks += 1;
    }

    plant.wait_for_exactly(load.stop());
    assert!(
        plant.daemon.segments("default").len() < segments.len() / 2,
        "segments were deleted"
    );
}

#[test]
fn a_daemon_that_cannot_read_its_files_does_not_call_them_empty() {
    let mut site = super::Site::new();
    std::fs::create_dir_all(site.daemon.dir().join("default/checkpoint")).unwrap();
    site.daemon.start();
    let status = super::wait_for_status(&site.daemon, "/state", "paused");
    assert!(
        status["unreadable"]
            .as_str()
            .unwrap()
            .contains("checkpoint"),
        "{status:#}"
    );
    assert_eq!(status["verdict"]["headline"], "Unreadable.");
}
