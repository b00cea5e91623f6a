//! Streams that are filled once, and timed runs over them by the daemon and by its ceilings.
//!
//! The daemon's time counts from the start of its process. Every run is watched in the same way,
//! through the server that it works for.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use bytes::Bytes;
use spool_rig::{Daemon, Port, Proxy, Value, telemetry};
use tempfile::TempDir;

use crate::ceiling::consume::{self, Client, Discard, Job};
use crate::ceiling::post::{Batching, Packer, Piece, Poster, next_body};
use crate::report::Samples;
use crate::rows::{Published, Shape, Tally};
use crate::site::{self, Site, Table, log_dir, seconds_until, settle_disk};
use crate::usage::{self, Usage};

pub struct Course {
    pub site: Site,
    pipelines: u64,
    pub published: Tally,
    /// A library that the daemon loads first.
    pub preload: Option<PathBuf>,
    /// Holds the spool that the last intake left.
    kept: TempDir,
}

/// One run of the daemon.
#[derive(Clone, Copy)]
pub struct Run {
    pub rows_per_second: f64,
    pub cpu_us_per_row: f64,
    pub peak_memory_mib: f64,
    pub open_files: usize,
}

impl Run {
    pub fn each(runs: &[Self], figure: impl Fn(&Self) -> f64) -> Samples {
        runs.iter().map(figure).collect()
    }

    pub fn rates(runs: &[Self]) -> Samples {
        Self::each(runs, |run| run.rows_per_second)
    }
}

impl Course {
    pub fn new(binary: &Path, shape: Shape, rows: u64, pipelines: u64) -> Self {
        let (site, published) = (
            Site::new(binary, pipelines, &Value::Null, Table::Plain),
            Published::default(),
        );
        let rows = rows.next_multiple_of(pipelines) as usize;
        site.nats
            .publish(published.counting(shape.messages(0, pipelines).take(rows)));
        let kept = TempDir::new().expect("make a directory");
        Self {
            site,
            pipelines,
            published: published.tally(),
            preload: None,
            kept,
        }
    }

    /// The spool that the last [`intake`](Self::intake) left. Each drain gets a copy.
    pub fn backlog(&self) -> PathBuf {
        self.kept.path().join("spool")
    }

    fn daemon(&self) -> Daemon {
        let mut daemon = self.site.daemon(0..self.pipelines);
        if let Some(library) = &self.preload {
            daemon.env("LD_PRELOAD", library);
        }
        daemon
    }

    fn daemon_with_backlog(&self, table: Table) -> Daemon {
        let mut daemon = self.daemon();
        let copied = Command::new("cp")
            .arg("-a")
            .arg(self.backlog())
            .arg(daemon.dir())
            .status();
        assert!(
            copied.is_ok_and(|status| status.success()),
            "cannot copy the backlog"
        );
        self.site.new_table(table);
        table.configure(&mut daemon);
        daemon
    }

    fn delete_consumers(&self, consumer: &str) {
        (0..self.pipelines).for_each(|pipeline| self.site.delete_consumer(pipeline, consumer));
    }

    fn acknowledged_rows(&self, consumer: &str) -> u64 {
        (0..self.pipelines)
            .map(|pipeline| self.site.acknowledged_rows(pipeline, consumer))
            .sum()
    }

    fn time_daemon(&self, daemon: &mut Daemon, rows: u64, progress: impl Fn() -> u64) -> Run {
        settle_disk();
        let (started, mut open_files) = (Instant::now(), 0);
        daemon.spawn(&[]);
        let pid = daemon.process().pid();
        let seconds = seconds_until(started, rows, || {
            open_files = open_files.max(usage::open_files(pid));
            progress()
        });
        let Usage {
            cpu,
            peak_memory_mib,
            ..
        } = Usage::of(pid);
        daemon.stop();
        let (rows_per_second, cpu_us_per_row) =
            (rows as f64 / seconds, cpu.as_secs_f64() * 1e6 / rows as f64);
        Run {
            rows_per_second,
            cpu_us_per_row,
            peak_memory_mib,
            open_files,
        }
    }

    /// In rows a second.
    pub fn time_ceiling(&self, work: impl FnOnce() + Send, progress: impl Fn() -> u64) -> f64 {
        settle_disk();
        let (rows, started) = (self.published.rows, Instant::now());
        thread::scope(|scope| {
            scope.spawn(work);
            rows as f64 / seconds_until(started, rows, progress)
        })
    }

    /// Runs `consume` for each stream, all at once.
    fn consume_each(&self, consume: impl Fn(&Job) + Sync) {
        thread::scope(|scope| {
            for pipeline in 0..self.pipelines {
                let job = Job::new(
                    &self.site.nats,
                    site::stream(pipeline),
                    self.published,
                    self.pipelines,
                );
                let consume = &consume;
                scope.spawn(move || consume(&job));
            }
        });
    }

    pub fn intake(&self) -> Run {
        let (mut daemon, nowhere) = (self.daemon(), Port::claim());
        daemon.set("clickhouse.url", format!("http://{nowhere}"));
        self.delete_consumers(telemetry::CONSUMER);
        let run = self.time_daemon(&mut daemon, self.published.rows, || {
            self.acknowledged_rows(telemetry::CONSUMER)
        });
        let mut logged = Tally::default();
        (0..self.pipelines).for_each(|pipeline| logged.add_log(&log_dir(&daemon.dir(), pipeline)));
        assert_eq!(logged, self.published, "the log is not what was published");
        std::fs::remove_dir_all(self.backlog()).ok();
        std::fs::rename(daemon.dir(), self.backlog()).expect("keep the spool");
        run
    }

    pub fn discard(&self, client: Client) -> f64 {
        let consume = |job: &Job| job.run(&self.site.nats, client, &mut Discard);
        self.delete_consumers(consume::CONSUMER);
        self.time_ceiling(
            || self.consume_each(consume),
            || self.acknowledged_rows(consume::CONSUMER),
        )
    }

    pub fn drain(&self, table: Table) -> Run {
        self.deliver(self.daemon_with_backlog(table))
    }

    /// Until the table has `rows`. The caller must check what they are.
    pub fn drain_unchecked(&self, table: Table, rows: u64) -> Run {
        self.time_daemon(&mut self.daemon_with_backlog(table), rows, || {
            self.site.stored_rows()
        })
    }

    fn deliver(&self, mut daemon: Daemon) -> Run {
        let run = self.time_daemon(&mut daemon, self.published.rows, || self.site.stored_rows());
        self.site.check_table(self.published);
        run
    }

    /// All that a drain sends to ClickHouse, HTTP headers included.
    pub fn wire_bytes(&self, table: Table) -> u64 {
        let (mut daemon, proxy) = (
            self.daemon_with_backlog(table),
            Proxy::before(&self.site.clickhouse),
        );
        daemon.set("clickhouse.url", proxy.url());
        self.deliver(daemon);
        proxy.traffic().bytes
    }

    pub fn start_up_seconds(&self, table: Table) -> f64 {
        let mut daemon = self.daemon_with_backlog(table);
        settle_disk();
        site::start_until_ready(&mut daemon).as_secs_f64()
    }

    pub fn prepare_bodies(&self) -> Vec<Bytes> {
        let (sender, pieces) = mpsc::channel();
        self.delete_consumers(consume::CONSUMER);
        self.pack(Client::BareSocket, sender);
        std::iter::from_fn(|| next_body(&pieces, Batching::Full)).collect()
    }

    fn pack(&self, client: Client, pieces: mpsc::Sender<Piece>) {
        self.consume_each(|job| job.run(&self.site.nats, client, &mut Packer::new(pieces.clone())));
    }

    pub fn post(&self, bodies: &[Bytes], table: Table, in_flight: u64) -> f64 {
        self.time_poster(table, |poster| poster.post_all(bodies, in_flight))
    }

    fn time_poster(&self, table: Table, work: impl FnOnce(&Poster) + Send) -> f64 {
        self.site.new_table(table);
        let poster = Poster::new(&self.site.clickhouse);
        let rate = self.time_ceiling(|| work(&poster), || self.site.stored_rows());
        self.site.check_table(self.published);
        rate
    }

    pub fn end_to_end(&self, table: Table) -> Run {
        self.delete_consumers(telemetry::CONSUMER);
        self.site.new_table(table);
        self.deliver(self.daemon())
    }

    /// Consumes on one thread and posts on another, with no bound on the memory between them.
    pub fn end_to_end_in_memory(&self, table: Table, client: Client, batching: Batching) -> f64 {
        self.delete_consumers(consume::CONSUMER);
        self.time_poster(table, |poster| {
            let (sender, pieces) = mpsc::channel();
            thread::scope(|scope| {
                scope.spawn(|| self.pack(client, sender));
                std::iter::from_fn(|| next_body(&pieces, batching))
                    .for_each(|body| poster.post(body));
            });
        })
    }
}
