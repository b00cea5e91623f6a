//! A read error is neither damage nor absence. A work queue has no second copy to hide a mistake.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use spool_rig::{Message, Plant, ReadFault, Telemetry, json, wait_for, wait_until, wait_until_ok};

const PAGE_BYTES: u64 = 4096;
/// Published at once, so no frame holds more.
const BURST_ROWS: u64 = 50;
/// Enough for three segments.
const BACKLOG_ROWS: u64 = 12 * BURST_ROWS;

/// A plant whose daemon has a disk that can fail.
struct Site {
    plant: Plant,
    fault: ReadFault,
    published: u64,
    dead_letters: u64,
}

impl Site {
    fn new(retention: &str) -> Site {
        let mut plant = crate::plant();
        plant.recreate_stream(&json!({"retention": retention}));
        plant.telemetry = Telemetry::run("a").with_noise(6 << 10);
        plant.shorten_intervals();
        // Delivered segments go at once, so one that stays was kept on purpose.
        plant
            .daemon
            .set("spool.max_size", "16MiB")
            .set("spool.retain", "0s");
        let fault = ReadFault::under(&mut plant.daemon);
        Site {
            plant,
            fault,
            published: 0,
            dead_letters: 0,
        }
    }

    /// Returns once the daemon has acknowledged them.
    fn publish(&mut self, rows: u64) {
        self.plant.publish(rows);
        self.published += rows;
        self.plant.wait_until_acknowledged();
    }

    /// Leaves the daemon stopped, with `rows` more in its log and none of them sent.
    fn fill(&mut self, rows: u64) {
        self.plant.daemon.set("clickhouse.enabled", false).start();
        for _ in 0..rows / BURST_ROWS {
            self.publish(BURST_ROWS);
        }
        self.plant.daemon.stop();
        self.plant.daemon.set("clickhouse.enabled", true);
    }

    /// Leaves the daemon stopped, with totals and dead letters that it could forget.
    fn deliver_some_and_refuse_some(&mut self) {
        self.plant.daemon.start();
        self.dead_letters += 3;
        self.plant
            .nats
            .publish((0..3).map(|_| Message::new("opex.v1.telemetry.cnc-1", "not JSON")));
        self.publish(BURST_ROWS);
        self.expect_everything_once();
        self.plant.daemon.stop();
    }

    fn dir(&self) -> PathBuf {
        self.plant.daemon.dir().join("default")
    }

    fn segments(&self) -> Vec<PathBuf> {
        self.plant.daemon.segments("default")
    }

    /// Makes a page in the middle of the second segment unreadable, and returns that segment.
    fn fail_a_page_in_the_middle(&self) -> PathBuf {
        let segments = self.segments();
        assert!(segments.len() >= 3, "{segments:?}");
        let middle = written_bytes(&segments[1]).len() as u64 / 2;
        self.fault
            .fail_within(&suffix(&segments[1]), pages_of(middle..middle + 1));
        segments[1].clone()
    }

    #[track_caller]
    fn wait_until_paused_by(&self, name: &str) {
        wait_until_ok(&format!("the pipeline is paused, and names {name}"), || {
            let answer = self.plant.daemon.get("/readyz");
            let is_paused = answer.status == 503 && answer.body.contains("paused");
            ensure!(
                is_paused && answer.body.contains(name),
                "/readyz says: {}",
                answer.body
            );
            Ok(())
        });
    }

    /// The daemon takes 30 s to give up on a page.
    #[track_caller]
    fn wait_until_set_aside(&self) {
        let is_marker = |path: &PathBuf| {
            path.extension()
                .is_some_and(|extension| extension == "unread")
        };
        wait_until("the page is set aside", || {
            fs::read_dir(self.dir())
                .unwrap()
                .any(|entry| is_marker(&entry.unwrap().path()))
        });
    }

    /// Publishes more, and sees all arrive but the rows of the bad page, which are shown and not
    /// given up.
    #[track_caller]
    fn expect_all_but_the_unread_rows(&mut self) {
        self.publish(BURST_ROWS);
        let facts = wait_until_ok("every row is stored or shown as unread", || {
            let facts = self.plant.daemon.inspect();
            let missing = self.published - self.plant.stored_once().len() as u64;
            ensure!(
                facts["unread_rows"] == missing,
                "{missing} are missing, and inspect says {facts:#}"
            );
            ensure!(
                (1..=2 * BURST_ROWS).contains(&missing),
                "one page cannot account for {missing} rows"
            );
            Ok(facts)
        });
        assert!(self.plant.stored_once().contains(&(self.published - 1)));
        assert_ne!(facts["verdict"]["headline"], "Safe.");
        self.plant.assert_no_loss_is_reported();
    }

    /// Also demands that the lifetime totals have forgotten nothing.
    #[track_caller]
    fn expect_everything_once(&self) {
        self.plant.wait_for_exactly(self.published);
        let expected = [
            self.published + self.dead_letters,
            self.published,
            self.dead_letters,
        ];
        wait_for(
            "the count of received, delivered and dead rows",
            expected.map(Some),
            || {
                let facts = self.plant.daemon.inspect();
                ["received_rows", "delivered_rows", "dead_rows"].map(|name| facts[name].as_u64())
            },
        );
        self.plant.assert_no_loss_is_reported();
    }
}

/// A file's folder and name. The dead letters' files have the same names as the log's.
fn suffix(path: &Path) -> String {
    let above_its_folder = path.ancestors().nth(2).unwrap();
    path.strip_prefix(above_its_folder)
        .unwrap()
        .to_str()
        .unwrap()
        .to_owned()
}

fn pages_of(bytes: Range<u64>) -> Range<u64> {
    bytes.start / PAGE_BYTES * PAGE_BYTES..bytes.end.next_multiple_of(PAGE_BYTES)
}

/// A segment without the zeros that follow its frames.
#[track_caller]
fn written_bytes(segment: &Path) -> Vec<u8> {
    let mut bytes = fs::read(segment).expect("the segment is kept");
    bytes.truncate(
        bytes
            .iter()
            .rposition(|&byte| byte != 0)
            .map_or(0, |last| last + 1),
    );
    bytes
}

/// Where the last frame that has records begins. Their count is at byte 12 of its header.
fn last_frame_position(segment: &[u8]) -> u64 {
    let has_records = |header: &[u8]| header.starts_with(b"SPFR") && header[12..] != [0; 4];
    segment.windows(16).rposition(has_records).unwrap() as u64
}

fn files_under(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for path in fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        if path.is_dir() {
            files.extend(files_under(&path));
        } else {
            files.insert(path.clone(), fs::read(path).unwrap());
        }
    }
    files
}

/// Starts the daemon while nothing that ends in `unreadable` can be read, and then lets it read
/// again.
fn start_unable_to_read(site: &mut Site, unreadable: &str) {
    println!("{unreadable} cannot be read");
    let before = files_under(&site.dir());
    site.fault.fail(unreadable);

    site.plant.daemon.start();

    site.wait_until_paused_by(unreadable);
    site.fault.wait_for_failures(2);
    let after = files_under(&site.dir());
    let paths = before.keys().chain(after.keys());
    let changed: Vec<_> = paths
        .filter(|&path| before.get(path) != after.get(path))
        .collect();
    assert!(
        changed.is_empty(),
        "these were changed, made or deleted: {changed:?}"
    );

    site.fault.end();
    site.expect_everything_once();
    wait_for("the status of /readyz", 200, || {
        site.plant.daemon.get("/readyz").status
    });
    site.plant.daemon.stop();
}

#[test]
fn segments_that_cannot_be_read_at_the_start_are_waited_for() {
    let mut site = Site::new("workqueue");
    site.fill(BACKLOG_ROWS);
    start_unable_to_read(&mut site, ".seg");

    site.fill(BACKLOG_ROWS);
    let newest = suffix(site.segments().last().unwrap());
    start_unable_to_read(&mut site, &newest);
}

#[test]
fn a_checkpoint_that_cannot_be_read_is_waited_for() {
    let mut site = Site::new("workqueue");
    site.deliver_some_and_refuse_some();
    site.fill(BURST_ROWS);
    start_unable_to_read(&mut site, "default/checkpoint");
}

#[test]
fn dead_letters_that_cannot_be_read_are_waited_for() {
    let mut site = Site::new("workqueue");
    site.deliver_some_and_refuse_some();
    site.fill(BURST_ROWS);

    let segment = suffix(&site.plant.daemon.segments("default/dead")[0]);
    start_unable_to_read(&mut site, &segment);

    let dumped = site
        .plant
        .daemon
        .run(&["dump", "--dead"])
        .expect_code(0)
        .json_lines();
    assert_eq!(dumped.len() as u64, site.dead_letters);
}

#[test]
fn a_directory_that_cannot_be_listed_is_not_taken_for_empty() {
    let mut site = Site::new("workqueue");
    site.deliver_some_and_refuse_some();
    for dir in ["spool/default", "default/dead"] {
        site.fill(BURST_ROWS);
        start_unable_to_read(&mut site, dir);
    }
}

#[test]
fn a_segment_that_fails_under_a_running_daemon_is_waited_for() {
    let mut site = Site::new("workqueue");
    site.fill(BACKLOG_ROWS);
    // With no server and small batches, the daemon cannot have read far when the fault begins.
    site.plant.clickhouse.stop();
    site.plant
        .daemon
        .set("clickhouse.sink_batch.sink_batch_rows", BURST_ROWS)
        .start();
    site.publish(BURST_ROWS);
    let segment = site.segments().remove(1);
    let before = written_bytes(&segment);

    site.fault.fail(&suffix(&segment));
    site.plant.clickhouse.start();

    site.wait_until_paused_by(&suffix(&segment));
    site.fault.wait_for_failures(2);
    assert!(written_bytes(&segment) == before, "the segment has changed");
    site.plant.assert_no_loss_is_reported();

    site.fault.end();
    site.expect_everything_once();
}

/// The rest of a story in which a page of `segment` has been made unreadable, with the daemon
/// stopped.
fn set_aside_and_take_back(site: &mut Site, segment: &Path) {
    let before = written_bytes(segment);
    site.plant.daemon.start();
    site.wait_until_paused_by(&suffix(segment));

    site.wait_until_set_aside();
    site.expect_all_but_the_unread_rows();

    println!("after a restart");
    site.plant.daemon.restart();
    site.expect_all_but_the_unread_rows();
    assert!(
        written_bytes(segment).starts_with(&before),
        "the segment was overwritten"
    );

    println!("the page reads again");
    site.fault.end();
    site.expect_everything_once();
    wait_for("the count of unread rows", json!(0), || {
        site.plant.daemon.inspect()["unread_rows"].take()
    });
}

#[test]
fn a_page_that_stays_unreadable_is_set_aside_until_it_reads_again() {
    let mut site = Site::new("workqueue");
    site.fill(BACKLOG_ROWS);
    let segment = site.fail_a_page_in_the_middle();

    set_aside_and_take_back(&mut site, &segment);
}

#[test]
fn an_unreadable_end_of_the_log_is_not_taken_for_a_torn_write() {
    let mut site = Site::new("workqueue");
    site.deliver_some_and_refuse_some();
    // The checkpoint from before the last rows cannot tell that they exist.
    let checkpoint = site.dir().join("checkpoint");
    let older = fs::read(&checkpoint).unwrap();
    site.fill(BURST_ROWS);
    fs::write(checkpoint, older).unwrap();

    let segment = site.segments().pop().unwrap();
    let bytes = written_bytes(&segment);
    site.fault.fail_within(
        &suffix(&segment),
        pages_of(last_frame_position(&bytes)..bytes.len() as u64),
    );

    set_aside_and_take_back(&mut site, &segment);
}

#[test]
fn the_rows_of_an_unreadable_page_come_from_a_stream_that_still_has_them() {
    let mut site = Site::new("limits");
    site.fill(BACKLOG_ROWS);
    site.fail_a_page_in_the_middle();

    site.plant.daemon.start();
    site.expect_everything_once();

    println!("the page reads again, and its rows are not sent twice");
    site.fault.end();
    site.plant.daemon.restart();
    site.publish(BURST_ROWS);
    site.expect_everything_once();
}

#[test]
fn drain_delivers_all_but_an_unreadable_page_and_fails() {
    let mut site = Site::new("workqueue");
    site.fill(BACKLOG_ROWS);
    site.fail_a_page_in_the_middle();

    let drained = site.plant.daemon.run(&["drain"]).expect_code(1);

    let stored = site.plant.stored_once();
    let missing: Vec<_> = (0..BACKLOG_ROWS)
        .filter(|number| !stored.contains(number))
        .collect();
    assert!(
        (1..=2 * BURST_ROWS).contains(&(missing.len() as u64)),
        "{missing:?}"
    );
    // The box releases its rows through the offset that is printed.
    let offset: u64 = drained.stdout.trim().parse().unwrap();
    assert!(offset < missing[0], "{drained:?}");
    site.plant.assert_no_loss_is_reported();

    println!("the page reads again");
    site.fault.end();
    site.plant.daemon.run(&["drain"]).expect_code(0);
    site.plant.clickhouse.wait_for_exactly(BACKLOG_ROWS);
}
