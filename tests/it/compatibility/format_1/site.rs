//! A story's servers and daemon, and what its table must hold at the end.
//!
//! ```text
//! let mut site = Site::restore(&stories::OPEN_HOLES);
//! site.plant.daemon.spawn(&[]);
//! site.plant.daemon.kill();
//! site.assert_delivers_what_is_owed();
//! ```

use std::fs;
use std::ops::Range;

use spool_rig::telemetry::{STREAM, TABLE};
use spool_rig::{ClickHouse, Nats, NatsVersion, Plant, json, wait_for, wait_until};

use super::archive::Unpacked;
use super::stories::Story;
use super::{decoder, rows, tables};

/// Published after the upgrade. No story uses these numbers.
const NEW_ROWS: Range<u64> = 9_000..9_010;

/// The counts of rows that will not arrive. Going on from an archive adds to none of them.
const LOSS_COUNTS: [&str; 4] = [
    "lost_rows",
    "discarded_rows",
    "expired_rows",
    "possibly_expired_rows",
];

pub struct Site {
    pub plant: Plant,
    pub files: Unpacked,
    story: &'static Story,
}

/// Starts the servers, with the story's table, on the stream and the spool in `files`.
pub fn start_plant(story: &Story, files: &Unpacked, version: NatsVersion) -> Plant {
    let nats = Nats::builder()
        .version(version)
        .dir(files.nats_dir())
        .start();
    let clickhouse = ClickHouse::builder().users(tables::USERS).start();
    story.table.create(&clickhouse);
    // In its first second a server looks as if it had just restarted, and hidden rows are then sent
    // again.
    wait_until("ClickHouse has run for a second", || {
        clickhouse.number("SELECT uptime()") >= 1
    });
    let mut plant = Plant::with(crate::spool(), nats, clickhouse);
    plant.daemon.set("spool.dir", json!(files.spool_dir()));
    plant.daemon.set("spool.max_size", "16MiB");
    plant.daemon.set("spool.sync_interval", "100ms");
    plant.daemon.set(
        "clickhouse.sink_batch",
        json!({"sink_batch_rows": 10, "sink_batch_interval_ms": 50}),
    );
    (story.configure)(&mut plant.daemon);
    plant
}

impl Site {
    /// The spool, the stream and the table as the story left them, with every fault mended.
    /// The daemon waits to be started.
    pub fn restore(story: &'static Story) -> Site {
        let files = Unpacked::of(story);
        let plant = start_plant(story, &files, NatsVersion::Default);
        // Had the server not opened the recorded stream, the rig would have made an empty one.
        assert_ne!(
            plant.nats.stream_info(STREAM)["state"]["last_seq"],
            0,
            "the recorded stream is gone"
        );

        // The table must remember the token, or a batch in doubt would be stored again.
        let token = fs::read_to_string(files.token_file()).unwrap();
        let rows = fs::read_to_string(files.table_file()).unwrap();
        let settings = format!("SETTINGS insert_deduplication_token = '{token}'");
        plant.clickhouse.query(&format!(
            "INSERT INTO {TABLE} {settings} FORMAT TSV\n{rows}"
        ));
        Site {
            plant,
            files,
            story,
        }
    }

    /// Runs the daemon, which must not be running yet. Demands each row that is owed once, and no
    /// other.
    pub fn assert_delivers_what_is_owed(&mut self) {
        let Story { owed, dead, .. } = *self.story;
        self.plant.nats.publish(rows::messages(NEW_ROWS));
        self.plant.daemon.start();
        self.wait_until_idle();
        self.plant.daemon.stop();
        self.assert_table_holds(&[owed, &[NEW_ROWS]].concat());

        let (now, recorded) = (self.plant.daemon.inspect(), self.files.account());
        for count in LOSS_COUNTS {
            assert_eq!(now[count], recorded[count], "{count} in {now:#}");
        }
        assert_eq!(
            now["dead_rows"],
            dead.iter().cloned().flatten().count(),
            "{now:#}"
        );

        if !dead.is_empty() {
            self.plant.daemon.run(&["dead", "retry"]).expect_code(0);
            self.assert_table_holds(&[owed, &[NEW_ROWS], dead].concat());
        }
    }

    fn wait_until_idle(&self) {
        wait_until("no request waits", || {
            decoder::requests(&self.files.pipeline_dir()).is_empty()
        });
        self.plant.wait_until_acknowledged();
        let received =
            self.files.account()["received_rows"].as_u64().unwrap() + NEW_ROWS.count() as u64;
        wait_for(
            "the rows received and waiting, and the batch",
            json!([received, 0, null]),
            || {
                let now = self.plant.daemon.inspect();
                json!([now["received_rows"], now["backlog_rows"], now["batch"]])
            },
        );
    }

    #[track_caller]
    fn assert_table_holds(&self, expected: &[Range<u64>]) {
        // The daemon does not say when it has checked its unsettled rows, which could send some
        // again. `drain` ends only after that check.
        self.plant.daemon.run(&["drain"]).expect_code(0);

        let mut expected: Vec<u64> = expected.iter().cloned().flatten().collect();
        expected.sort_unstable();
        let numbers = self
            .plant
            .clickhouse
            .query(&format!("SELECT number FROM {TABLE} ORDER BY number"));
        let numbers: Vec<u64> = numbers
            .lines()
            .map(|number| number.parse().unwrap())
            .collect();
        assert_eq!(numbers, expected, "the rows in the table");

        let mut payloads: Vec<_> = expected.into_iter().map(rows::payload).collect();
        payloads.sort();
        assert!(
            self.plant.clickhouse.payloads(TABLE) == payloads,
            "a payload is not as it was published"
        );
    }
}
