//! Tells a story to a release's binary, with real servers.
//!
//! Each step starts the daemon and stops it again, so that a story knows which rows share a frame.

use std::fs;
use std::ops::Range;

use spool_rig::telemetry::{CONSUMER, STREAM, TABLE};
use spool_rig::{
    Answer, Fault, NatsVersion, Plant, Process, Proxy, Value, json, wait_for, wait_until,
};

use super::account::account_of;
use super::archive::Unpacked;
use super::stories::Story;
use super::{decoder, rows, site};

/// An error that spool does not know, after which the batch may have landed.
pub const UNKNOWN_ERROR: u32 = 54_321;

pub struct Recorder {
    pub plant: Plant,
    pub proxy: Proxy,
    pub files: Unpacked,
    unanswered_token: String,
}

pub fn record(story: &Story) -> Unpacked {
    assert!(
        std::env::var_os("SPOOL_BIN").is_some(),
        "to record {}, set SPOOL_BIN to a release",
        story.name
    );
    let files = Unpacked::empty();
    let mut plant = site::start_plant(story, &files, NatsVersion::V2_9);
    // The archive must be as good in ten years.
    plant.recreate_stream(&json!({"max_age": 0}));
    let proxy = plant.proxy();
    let mut recorder = Recorder {
        plant,
        proxy,
        files,
        unanswered_token: String::new(),
    };
    (story.tell)(&mut recorder);
    recorder.finish()
}

/// Escapes each byte beyond ASCII, since a payload need not be text.
fn table_as_tsv(plant: &Plant) -> String {
    let lines = plant.clickhouse.query(&format!(
        "SELECT hex(formatRow('TSV', *)) FROM {TABLE} ORDER BY number"
    ));
    let hex = lines.replace('\n', "");
    let escaped = |at| match u8::from_str_radix(&hex[at..at + 2], 16).unwrap() {
        byte if byte.is_ascii() => char::from(byte).to_string(),
        byte => format!("\\x{byte:02x}"),
    };
    (0..hex.len()).step_by(2).map(escaped).collect()
}

impl Recorder {
    fn finish(self) -> Unpacked {
        let Recorder {
            mut plant,
            files,
            unanswered_token,
            ..
        } = self;
        // Its description names this host and directory. spool makes it again from the log.
        plant.nats.api(
            &format!("CONSUMER.DELETE.{STREAM}.{CONSUMER}"),
            &Value::Null,
        );
        plant.nats.stop();
        fs::write(files.table_file(), table_as_tsv(&plant)).unwrap();
        fs::write(files.token_file(), unanswered_token).unwrap();
        fs::write(
            files.account_file(),
            format!("{:#}\n", account_of(&files.spool_dir())),
        )
        .unwrap();
        assert!(
            !plant.daemon.process().is_running(),
            "the story has left the daemon running"
        );
        files
    }

    pub fn publish(&self, rows: Range<u64>) {
        self.plant.nats.publish(rows::messages(rows));
    }

    /// Puts `rows` into the log as one frame, and sends nothing.
    pub fn take(&mut self, rows: Range<u64>) {
        self.publish(rows);
        self.without_clickhouse(|recorder| recorder.plant.wait_until_acknowledged());
    }

    /// The same, with a frame for each row.
    pub fn take_singly(&mut self, rows: Range<u64>) {
        self.without_clickhouse(|recorder| {
            for row in rows {
                recorder.publish(row..row + 1);
                recorder.plant.wait_until_acknowledged();
            }
        });
    }

    /// Runs the daemon for the length of `step`, with ClickHouse switched off.
    pub fn without_clickhouse(&mut self, step: impl FnOnce(&mut Recorder)) {
        self.plant.daemon.set("clickhouse.enabled", false).start();
        step(self);
        self.plant.daemon.stop();
        self.plant.daemon.set("clickhouse.enabled", true);
    }

    /// Takes `rows` as one frame, and delivers the whole backlog.
    pub fn deliver(&mut self, rows: Range<u64>) {
        self.take(rows);
        self.run_until("backlog_rows", 0);
    }

    /// Runs the daemon until `inspect` gives `value` for `field`, between two batches.
    pub fn run_until(&mut self, field: &str, value: u64) {
        self.proxy.set(Fault::Pass);
        self.plant.daemon.start();
        self.wait_for(field, value);
        self.wait_for("batch", Value::Null);
        self.plant.daemon.stop();
    }

    pub fn wait_for(&self, field: &str, value: impl Into<Value>) {
        wait_for(field, value.into(), || {
            self.plant.daemon.inspect()[field].take()
        });
    }

    /// Runs the daemon until an insert has reached the table, and its reply is lost.
    pub fn leave_next_batch_in_doubt(&mut self) {
        self.lose_reply(|recorder| recorder.plant.daemon.start());
        self.plant.daemon.stop();
    }

    /// Loses the reply to the insert that `cause` brings about. ClickHouse is then out of reach.
    pub fn lose_reply<T>(&mut self, cause: impl FnOnce(&mut Recorder) -> T) -> T {
        let faults = self.proxy.traffic().faults;
        self.proxy.set(Fault::LoseReplyThenRefuse);
        let outcome = cause(self);
        self.proxy.wait_for_faults(faults + 1);
        self.unanswered_token = self.proxy.traffic().tokens.pop().unwrap();
        outcome
    }

    /// Starts the daemon, and has the proxy refuse its inserts with the error `code` until it
    /// pauses.
    pub fn start_and_pause(&mut self, code: u32) {
        self.proxy.set(Fault::AnswerInserts(Answer::exception(
            500, code, "Refused",
        )));
        self.plant.daemon.start();
        self.wait_for("state", "paused");
    }

    /// Has the next batch's refused rows buried, and stops the daemon before the rest has landed.
    pub fn bury_and_pause(&mut self) {
        const VIOLATED_CONSTRAINT: u32 = 469;
        // After a start, any try may have landed, and the burial says so.
        self.start_and_pause(UNKNOWN_ERROR);
        self.plant.daemon.stop();
        // The dry run reaches the real table. When it finds no more rows at fault, the pipeline
        // pauses.
        self.start_and_pause(VIOLATED_CONSTRAINT);
        self.plant.daemon.stop();
    }

    /// From now on the table refuses `rows`, and no others.
    pub fn refuse(&self, rows: Range<u64>) {
        let check = format!("number < {} OR number >= {}", rows.start, rows.end);
        self.plant.clickhouse.query(&format!(
            "ALTER TABLE {TABLE} DROP CONSTRAINT IF EXISTS refusal"
        ));
        self.plant.clickhouse.query(&format!(
            "ALTER TABLE {TABLE} ADD CONSTRAINT refusal CHECK {check}"
        ));
    }

    pub fn delete_from_table(&self, rows: Range<u64>) {
        let Range { start, end } = rows;
        self.plant.clickhouse.query(&format!(
            "DELETE FROM {TABLE} WHERE number >= {start} AND number < {end}"
        ));
    }

    pub fn purge_stream(&self) {
        self.plant
            .nats
            .api(&format!("STREAM.PURGE.{STREAM}"), &Value::Null);
    }

    /// Flips a bit in the payloads of the frame that holds exactly `offsets`.
    pub fn damage(&self, offsets: Range<u64>) {
        let frames = decoder::frames(&self.files.pipeline_dir());
        let frame = frames
            .iter()
            .find(|frame| frame.offsets == offsets)
            .expect("no frame has those offsets");
        let mut bytes = fs::read(&frame.segment).unwrap();
        bytes[frame.bytes.end - 1] ^= 1;
        fs::write(&frame.segment, bytes).unwrap();
    }

    /// Starts `spool ARGS`, and returns once it has left a request for the daemon. Dropping it
    /// kills it.
    pub fn start_request(&self, args: &[&str]) -> Process {
        let mut command = self.plant.daemon.command(args);
        command.arg("--config").arg(self.plant.daemon.config_path());
        let mut process = Process::new("the command");
        process.start(command);
        wait_until("a request waits", || {
            !decoder::requests(&self.files.pipeline_dir()).is_empty()
        });
        process
    }
}
