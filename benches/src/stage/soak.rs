//! A long run at a third of full speed, with `kill -9` for NATS, ClickHouse and the daemon at
//! random.
//!
//! The daemon is spared for the middle half, since a leak would not show in a process that keeps
//! dying.

use std::thread::sleep;
use std::time::{Duration, Instant};

use spool_rig::{Daemon, Load, json};

use super::course::Course;
use crate::Options;
use crate::report::{MIB, Report, Samples, Target, figure};
use crate::rows::{Published, Shape};
use crate::site::{Site, Table, start_until_ready};
use crate::usage::Usage;

const PERIODS: u32 = 12;
const SPARED: std::ops::Range<u32> = 3..9;
const SAMPLE_EVERY: Duration = Duration::from_millis(250);
const LONGEST_CALM: Duration = Duration::from_secs(40);
const LONGEST_ABSENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
enum Victim {
    Nats,
    ClickHouse,
    Daemon,
}

struct Soak {
    daemon: Daemon,
    site: Site,
    random: fastrand::Rng,
    /// Drawn without putting back, so that even a short run kills each.
    hat: Vec<Victim>,
    longest_calm: Duration,
    next_kill: Instant,
}

#[derive(Default)]
struct Period {
    kills: [u32; 3],
    memory_mib: Samples,
    peak_memory_mib: f64,
    open_files: Samples,
}

pub fn run(options: &Options) {
    let time = options.time.unwrap_or(Duration::from_mins(30));
    let rate = options.rate.unwrap_or_else(|| full_speed(options) / 3);
    let seed = options.seed.unwrap_or_else(|| fastrand::u64(..));
    println!(
        "\nA soak of {} at {rate} rows a second, with --seed {seed}.",
        humantime::format_duration(time)
    );

    // The stream keeps minutes of messages, not all of them, and ids only for as long as a retry
    // needs.
    let stream = json!({"max_bytes": 4_u64 << 30, "duplicate_window": Duration::from_secs(45).as_nanos() as u64});
    let site = Site::new(&options.binary, 1, &stream, Table::ExactlyOnce);
    let (mut daemon, published) = (site.daemon([0]), Published::default());
    // ClickHouse never lives for the default here, so no row would settle and no segment be
    // deleted.
    daemon.set("spool.retain", "10s");
    start_until_ready(&mut daemon);
    let load = Load::start(
        &site.nats,
        published.counting(Shape::Telemetry.messages(0, 1)),
        rate,
    );
    let (started, longest_calm) = (Instant::now(), LONGEST_CALM.min(time / PERIODS));
    let random = fastrand::Rng::with_seed(seed);
    let mut soak = Soak {
        daemon,
        site,
        random,
        hat: Vec::new(),
        longest_calm,
        next_kill: started + longest_calm,
    };

    let mut report = Report::new(&[
        "Until, s",
        "Kills: NATS, ClickHouse, spool",
        "Published",
        "Not yet stored",
        "Memory, MiB",
        "Open files",
        "Disk, MiB",
    ]);
    let mut periods = Vec::new();
    for index in 0..PERIODS {
        let period = soak.run_until(
            started + time * (index + 1) / PERIODS,
            SPARED.contains(&index),
        );
        report.row(&[
            &started.elapsed().as_secs(),
            &period.kills.map(|kills| kills.to_string()).join(", "),
            &load.published(),
            &load.published().saturating_sub(soak.site.stored_rows()),
            &period.memory_mib.show(""),
            &period.open_files.show(""),
            &figure(soak.daemon.disk_bytes() as f64 / MIB),
        ]);
        periods.push(period);
    }
    let (rows, seconds) = (load.stop(), started.elapsed().as_secs_f64());
    report.print();

    soak.site.check_table(published.tally());
    // Rows may still be in doubt. `drain` ends every doubt, so a late double would show now.
    soak.daemon.stop();
    soak.daemon.run(&["drain"]).expect_code(0);
    soak.site.check_table(published.tally());
    println!("\nExact: {rows} rows, each stored once.");
    judge(&periods, rows as f64 / seconds / rate as f64);
}

fn judge(periods: &[Period], share_of_rate: f64) {
    let mut report = Report::new(&["", "Early", "Late", "Result", "Target"]);
    let (early, late) = (
        &periods[SPARED.start as usize + 1],
        &periods[SPARED.end as usize - 1],
    );
    for (name, early, late) in [
        (
            "MiB of memory in one life of the daemon",
            early.memory_mib.median(),
            late.memory_mib.median(),
        ),
        (
            "Open files in that life",
            early.open_files.median(),
            late.open_files.median(),
        ),
    ] {
        let growth = Samples::one(late / early);
        report.derived(
            name,
            (&figure(early), &figure(late)),
            &growth,
            "",
            Target::AtMost(1.15),
        );
    }
    let peak = periods
        .iter()
        .map(|period| period.peak_memory_mib)
        .fold(0.0, f64::max);
    report.value(
        "Peak memory",
        &Samples::one(peak),
        "MiB",
        Target::AtMost(64.0),
    );
    report.value(
        "Published",
        &Samples::one(share_of_rate),
        "of the rate",
        Target::AtLeast(0.9),
    );
    report.print();
}

fn full_speed(options: &Options) -> u64 {
    let course = Course::new(
        &options.binary,
        Shape::Telemetry,
        options.rows.unwrap_or(600_000),
        1,
    );
    course.end_to_end(Table::ExactlyOnce).rows_per_second as u64
}

impl Soak {
    fn run_until(&mut self, end: Instant, spares_daemon: bool) -> Period {
        let mut period = Period::default();
        loop {
            assert!(
                self.daemon.process().is_running(),
                "spool has ended by itself"
            );
            let usage = Usage::of(self.daemon.process().pid());
            period.memory_mib.push(usage.memory_mib);
            period.peak_memory_mib = period.peak_memory_mib.max(usage.peak_memory_mib);
            period.open_files.push(usage.open_files as f64);
            if Instant::now() >= end {
                return period;
            }
            if Instant::now() >= self.next_kill {
                let victim = self.draw(spares_daemon);
                self.kill(victim);
                period.kills[victim as usize] += 1;
                self.next_kill = Instant::now() + self.longest_calm.mul_f64(self.random.f64());
            }
            sleep(SAMPLE_EVERY);
        }
    }

    fn draw(&mut self, spares_daemon: bool) -> Victim {
        loop {
            match self.hat.pop() {
                Some(Victim::Daemon) if spares_daemon => {}
                Some(victim) => return victim,
                None => {
                    self.hat = vec![Victim::Nats, Victim::ClickHouse, Victim::Daemon];
                    self.random.shuffle(&mut self.hat);
                }
            }
        }
    }

    fn kill(&mut self, victim: Victim) {
        match victim {
            Victim::Nats => self.site.nats.kill(),
            Victim::ClickHouse => self.site.clickhouse.kill(),
            Victim::Daemon => self.daemon.kill(),
        }
        sleep(
            LONGEST_ABSENCE
                .min(self.longest_calm / 4)
                .mul_f64(self.random.f64()),
        );
        match victim {
            Victim::Nats => self.site.nats.start(),
            Victim::ClickHouse => self.site.clickhouse.start(),
            Victim::Daemon => self.daemon.start(),
        }
    }
}
