//! Each stage of the daemon beside its ceiling, on real servers. `scripts/bench` builds and runs
//! it.
//!
//! A stage and its ceiling alternate, so that both meet the same machine, and each run ends by
//! comparing what arrived with what was published. A missed target is reported; a wrong row panics.

mod ceiling;
mod meter;
mod report;
mod rows;
mod site;
mod stage;
mod usage;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};

use report::Report;
use stage::{
    append, backlog, cost, desk, fleet, latency, live, memory, replay, soak, stress, throughput,
    trickle, typed,
};

/// Measures spool beside the most that this machine and its servers can do
#[derive(Parser)]
#[command(bin_name = "scripts/bench")]
pub struct Options {
    #[arg(value_enum, default_value = "table")]
    stages: Vec<Stage>,
    /// The binary to measure
    #[arg(long, env = "SPOOL_BIN")]
    binary: PathBuf,
    /// How often each stage and its ceiling run [default: 5; stress and replay: 3]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// Rows in each run [default: 3000000; typed: 2000000; replay and live: about 1000000; append
    /// and stress: 600000; in the table before cost: 20000000]
    #[arg(long, value_parser = clap::value_parser!(u64).range(10_000..))]
    rows: Option<u64>,
    /// How long to watch [default: trickle 15m, latency 20s, live 1m, fleet 30s for each interval,
    /// cost and soak 30m]
    #[arg(long, value_parser = humantime::parse_duration)]
    time: Option<Duration>,
    /// The size of the backlog on disk
    #[arg(long, default_value_t = 5120)]
    backlog_mib: u64,
    /// Only the stress and memory cases whose names hold one of these words
    #[arg(long, value_delimiter = ',')]
    case: Vec<String>,
    /// The size of the fleet
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u64).range(1..))]
    daemons: u64,
    /// Rows a second in the soak [default: a third of what is measured end to end]
    #[arg(long)]
    rate: Option<u64>,
    /// Decides what the soak kills, and when [default: random]
    #[arg(long)]
    seed: Option<u64>,
}

impl Options {
    fn names_case(&self, name: &str) -> bool {
        let is_in_name = |word: &String| name.to_lowercase().contains(&word.to_lowercase());
        self.case.is_empty() || self.case.iter().any(is_in_name)
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Stage {
    /// Every stage from intake to latency
    Table,
    /// From NATS into the log, with ClickHouse away; bytes on disk
    Intake,
    /// From the log into ClickHouse, at both levels; bytes on the wire
    Drain,
    /// From NATS into ClickHouse; CPU for each row
    EndToEnd,
    /// From the log into typed columns, also with bad messages
    Typed,
    /// The log by itself
    Append,
    /// Memory and flash wear at 4 rows a second, and at none. Needs root
    Trickle,
    /// Start-up, `spool inspect` and memory with a large backlog
    Backlog,
    /// From publishing to the table, at 1,000 rows a second
    Latency,
    /// Other payloads, tables, disks and machines
    Stress,
    /// Large messages, many headers and many pipelines: the peak, and what is given back
    Memory,
    /// Many daemons and one ClickHouse
    Fleet,
    /// What quiet boxes cost their link and their ClickHouse, over three times `spool.retain`
    Cost,
    /// `spool fleet` over a week of reports from 1,000 boxes
    Desk,
    /// `spool replay` by identity, payload and key
    Replay,
    /// New readings behind three days of backlog on a thin link
    Live,
    /// A long run in which everything is killed at random
    Soak,
}

fn main() {
    let options = Options::parse();
    let is_named = |stage| options.stages.contains(&stage);
    let in_table = |stage| is_named(stage) || is_named(Stage::Table);
    println!("{}", usage::machine());

    let mut table = Report::new(&["", "spool", "Beside", "Result", "Target"]);
    let parts = throughput::Parts {
        intake: in_table(Stage::Intake),
        drain: in_table(Stage::Drain),
        end_to_end: in_table(Stage::EndToEnd),
    };
    if parts.intake || parts.drain || parts.end_to_end {
        throughput::run(&options, parts, &mut table);
    }
    if in_table(Stage::Typed) {
        typed::run(&options, &mut table);
    }
    if in_table(Stage::Append) {
        append::run(&options, &mut table);
    }
    if in_table(Stage::Trickle) {
        trickle::run(&options, &mut table);
    }
    if in_table(Stage::Backlog) {
        backlog::run(&options, &mut table);
    }
    if in_table(Stage::Latency) {
        latency::run(&options, &mut table);
    }
    if is_named(Stage::Cost) {
        cost::run(&options, &mut table);
    }
    if is_named(Stage::Desk) {
        desk::run(&options, &mut table);
    }
    if is_named(Stage::Replay) {
        replay::run(&options, &mut table);
    }
    if is_named(Stage::Live) {
        live::run(&options, &mut table);
    }
    table.print();

    if is_named(Stage::Stress) {
        stress::run(&options);
    }
    if is_named(Stage::Memory) {
        memory::run(&options);
    }
    if is_named(Stage::Fleet) {
        fleet::run(&options);
    }
    if is_named(Stage::Soak) {
        soak::run(&options);
    }
}
