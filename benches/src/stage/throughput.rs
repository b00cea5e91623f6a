//! Intake, drain and both together, at full speed, and what they cost.

use super::course::{Course, Run};
use crate::Options;
use crate::ceiling::consume::Client;
use crate::ceiling::post::Batching;
use crate::report::{MIB, Report, Samples, Target, figure};
use crate::rows::Shape;
use crate::site::Table;

const RATE: &str = "rows/s";

#[derive(Clone, Copy)]
pub struct Parts {
    pub intake: bool,
    pub drain: bool,
    pub end_to_end: bool,
}

pub fn run(options: &Options, parts: Parts, report: &mut Report) {
    let course = Course::new(
        &options.binary,
        Shape::Telemetry,
        options.rows.unwrap_or(3_000_000),
        1,
    );
    let rounds = options.rounds.unwrap_or(5);
    let mut runs = if parts.intake {
        intake(&course, rounds, report)
    } else {
        Vec::new()
    };
    if parts.drain {
        if !parts.intake {
            course.intake();
        }
        runs.extend(drain(&course, rounds, report));
    }
    if parts.end_to_end {
        runs.extend(end_to_end(&course, rounds, report));
    }
    let peak = Samples::one(Run::each(&runs, |run| run.peak_memory_mib).max());
    report.value(
        "Peak memory at full speed",
        &peak,
        "MiB",
        Target::AtMost(64.0),
    );
}

fn intake(course: &Course, rounds: u32, report: &mut Report) -> Vec<Run> {
    let (mut runs, mut bare, mut library) = (Vec::new(), Samples::default(), Samples::default());
    for _ in 0..rounds {
        bare.push(course.discard(Client::BareSocket));
        runs.push(course.intake());
        library.push(course.discard(Client::AsyncNats));
    }
    let ours = Run::rates(&runs);
    report.ratio(
        "Intake, ClickHouse away",
        &ours,
        ("discarding, through async-nats", &library),
        RATE,
        Target::AtLeast(0.95),
    );
    report.ratio(
        "",
        &ours,
        ("discarding, on a bare socket", &bare),
        RATE,
        Target::None,
    );
    bytes(
        course,
        "Bytes on disk",
        spool_rig::directory_bytes(&course.backlog()),
        0.25,
        report,
    );
    runs
}

fn drain(course: &Course, rounds: u32, report: &mut Report) -> Vec<Run> {
    let bodies = course.prepare_bodies();
    let (mut deduplicated, mut exactly_once) = (Vec::new(), Vec::new());
    let (mut one, mut two) = (Samples::default(), Samples::default());
    for _ in 0..rounds {
        one.push(course.post(&bodies, Table::Deduplicated, 1));
        deduplicated.push(course.drain(Table::Deduplicated));
        exactly_once.push(course.drain(Table::ExactlyOnce));
        two.push(course.post(&bodies, Table::Deduplicated, 2));
    }
    let (ours, exact) = (Run::rates(&deduplicated), Run::rates(&exactly_once));
    report.ratio(
        "Drain of a backlog",
        &ours,
        ("posting prepared bodies", &one),
        RATE,
        Target::AtLeast(0.9),
    );
    report.ratio("", &ours, ("posting two at once", &two), RATE, Target::None);
    report.ratio(
        "Drain at `exactly-once`",
        &exact,
        ("`deduplicated`", &ours),
        RATE,
        Target::AtLeast(0.9),
    );
    bytes(
        course,
        "Bytes on the wire",
        course.wire_bytes(Table::ExactlyOnce),
        0.2,
        report,
    );
    [deduplicated, exactly_once].concat()
}

fn end_to_end(course: &Course, rounds: u32, report: &mut Report) -> Vec<Run> {
    let in_memory = |client, samples: &mut [Samples; 2]| {
        for (samples, batching) in samples.iter_mut().zip([Batching::Eager, Batching::Full]) {
            samples.push(course.end_to_end_in_memory(Table::Deduplicated, client, batching));
        }
    };
    let faster = |[eager, full]: [Samples; 2]| {
        if eager.median() > full.median() {
            eager
        } else {
            full
        }
    };
    let mut runs = Vec::new();
    let (mut library, mut bare) = Default::default();
    for _ in 0..rounds {
        in_memory(Client::AsyncNats, &mut library);
        runs.push(course.end_to_end(Table::Deduplicated));
        in_memory(Client::BareSocket, &mut bare);
    }
    let ours = Run::rates(&runs);
    let beside = ("in memory, through async-nats", &faster(library));
    report.ratio("End to end", &ours, beside, RATE, Target::AtLeast(0.9));
    report.ratio(
        "",
        &ours,
        ("in memory, on a bare socket", &faster(bare)),
        RATE,
        Target::None,
    );
    report.value(
        "CPU, in and out",
        &Run::each(&runs, |run| run.cpu_us_per_row),
        "µs a row",
        Target::AtMost(3.0),
    );
    runs
}

fn bytes(course: &Course, name: &str, bytes: u64, most: f64, report: &mut Report) {
    let (ours, payload) = (bytes as f64 / MIB, course.published.bytes as f64 / MIB);
    let from = (
        format!("{} MiB", figure(ours)),
        format!("the payload: {} MiB", figure(payload)),
    );
    report.derived(
        name,
        (&from.0, &from.1),
        &Samples::one(ours / payload),
        "",
        Target::AtMost(most),
    );
}
