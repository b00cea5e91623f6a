//! Where it bends: intake and drain again, with one thing changed at a time.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use spool_wal::{FileSystem, Frame, Group, Limits, Log, Segment, Tail, Writer};
use tempfile::TempDir;

use super::course::{Course, Run};
use crate::ceiling::consume::Client;
use crate::report::{MIB, Report, Samples, figure};
use crate::rows::{self, Shape};
use crate::site::{Table, log_dir};
use crate::{Options, usage};

const SEGMENTS: u64 = 5000;

#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    shape: Shape,
    table: Table,
    pipelines: u64,
    /// Times the usual number of rows.
    size: f64,
    twist: Twist,
}

#[derive(Clone, Copy, PartialEq)]
enum Twist {
    None,
    ManySegments,
    SlowSync,
    OneCore,
}

const USUAL: Case = Case {
    name: "As usual",
    shape: Shape::Telemetry,
    table: Table::Deduplicated,
    pipelines: 1,
    size: 1.0,
    twist: Twist::None,
};

const CASES: [Case; 10] = [
    USUAL,
    Case {
        name: "100-byte payloads",
        shape: Shape::Short,
        ..USUAL
    },
    Case {
        name: "1 MiB payloads",
        shape: Shape::Bundle,
        size: 0.001,
        ..USUAL
    },
    Case {
        name: "300 random bytes",
        shape: Shape::Random(300),
        table: Table::Plain,
        ..USUAL
    },
    Case {
        name: "Typed columns",
        table: Table::Typed,
        ..USUAL
    },
    Case {
        name: "20 pipelines",
        pipelines: 20,
        ..USUAL
    },
    Case {
        name: "5,000 segments",
        twist: Twist::ManySegments,
        size: 2.0,
        ..USUAL
    },
    Case {
        name: "Syncs of 50 ms",
        twist: Twist::SlowSync,
        ..USUAL
    },
    Case {
        name: "One core for all",
        twist: Twist::OneCore,
        ..USUAL
    },
    Case {
        name: "Ten times the backlog",
        size: 10.0,
        ..USUAL
    },
];

pub fn run(options: &Options) {
    let mut report = Report::new(&[
        "",
        "Intake, rows/s",
        "of async-nats",
        "of a bare socket",
        "Drain, rows/s",
        "of its ceiling",
        "CPU, µs a row",
        "Disk, of the payload",
        "Memory, MiB",
        "Open files",
        "Start-up, s",
    ]);
    for case in CASES.iter().filter(|case| options.names_case(case.name)) {
        measure(options, case, &mut report);
    }
    report.print();
}

fn measure(options: &Options, case: &Case, report: &mut Report) {
    let _pinned = (case.twist == Twist::OneCore).then(OneCore::pin);
    let scratch = TempDir::new().expect("make a directory");
    let rows = (options.rows.unwrap_or(600_000) as f64 * case.size) as u64;
    let rounds = options
        .rounds
        .unwrap_or(if case.size > 2.0 { 1 } else { 3 });
    let mut course = Course::new(&options.binary, case.shape, rows, case.pipelines);
    course.preload = (case.twist == Twist::SlowSync).then(|| slow_sync_library(scratch.path()));

    let (mut intakes, mut drains) = (Vec::new(), Vec::new());
    let [mut library, mut bare, mut posting, mut start_up] = <[Samples; 4]>::default();
    for _ in 0..rounds {
        bare.push(course.discard(Client::BareSocket));
        intakes.push(course.intake());
        library.push(course.discard(Client::AsyncNats));
    }
    let backlog = course.backlog();
    let disk_share = spool_rig::directory_bytes(&backlog) as f64 / course.published.bytes as f64;
    if case.twist == Twist::ManySegments {
        split_segments(&log_dir(&backlog, 0));
    }
    // Prepared bodies cannot fill typed columns, so the plant's table parses them instead.
    let posted_to = if case.table == Table::Typed {
        Table::Deduplicated
    } else {
        case.table
    };
    let bodies = course.prepare_bodies();
    for _ in 0..rounds {
        posting.push(course.post(&bodies, posted_to, case.pipelines));
        drains.push(course.drain(case.table));
        start_up.push(course.start_up_seconds(case.table));
    }

    let (taking, draining, all) = (
        Run::rates(&intakes),
        Run::rates(&drains),
        [&intakes[..], &drains].concat(),
    );
    let cpu = |runs| Run::each(runs, |run| run.cpu_us_per_row);
    report.row(&[
        &case.name,
        &figure(taking.median()),
        &taking.over(&library).show(""),
        &taking.over(&bare).show(""),
        &figure(draining.median()),
        &draining.over(&posting).show(""),
        &figure(cpu(&intakes).median() + cpu(&drains).median()),
        &figure(disk_share),
        &figure(Run::each(&all, |run| run.peak_memory_mib).max()),
        &Run::each(&all, |run| run.open_files as f64).max(),
        &figure(start_up.median()),
    ]);
}

fn execute(command: &mut Command) {
    let status = command.stdout(Stdio::null()).status();
    assert!(
        status.as_ref().is_ok_and(|status| status.success()),
        "{command:?} failed: {status:?}"
    );
}

fn slow_sync_library(dir: &Path) -> PathBuf {
    let (source, library) = (dir.join("slow_sync.c"), dir.join("slow_sync.so"));
    std::fs::write(&source, include_str!("slow_sync.c")).expect("write the source");
    execute(
        Command::new("cc")
            .args(["-shared", "-fPIC", "-o"])
            .args([&library, &source]),
    );
    library
}

/// While it lives, this process and all that it starts share one core.
struct OneCore {
    allowed: String,
}

impl OneCore {
    fn pin() -> Self {
        let status = std::fs::read_to_string("/proc/self/status").expect("read our status");
        let allowed = usage::field(&status, "Cpus_allowed_list")
            .expect("a list of cores")
            .to_owned();
        Self::allow(allowed.split(['-', ',']).next().unwrap_or("0"));
        Self { allowed }
    }

    fn allow(cores: &str) {
        execute(Command::new("taskset").args([
            "-a",
            "-c",
            "-p",
            cores,
            &std::process::id().to_string(),
        ]));
    }
}

impl Drop for OneCore {
    fn drop(&mut self) {
        Self::allow(&self.allowed);
    }
}

/// Writes the log again, with all but its newest segment cut into [`SEGMENTS`] small ones. The
/// daemon itself would need 40 GiB to make that many.
fn split_segments(dir: &Path) {
    let frames: Vec<Frame> = rows::frames(dir).collect();
    let segments = Segment::list(&FileSystem, dir).expect("list the segments");
    let newest = segments.last().expect("a segment").first_offset;
    assert!(
        newest.0 >= SEGMENTS,
        "this case needs more than one segment of rows: raise --rows"
    );
    segments
        .iter()
        .for_each(|segment| std::fs::remove_file(dir.join(segment.name())).expect("delete"));

    let writer = |segment_bytes| {
        let limits = Limits {
            max_bytes: u64::MAX,
            segment_bytes,
            evidence_bytes: 0,
        };
        Writer::open(
            Log::new(Arc::new(FileSystem), dir, limits),
            &Tail::default(),
        )
        .expect("open the log")
    };
    let copy = |writer: &mut Writer, frame: &Frame, rows_each: usize, note: &[u8]| {
        let unpacked = frame.unpack().expect("a good frame");
        for records in unpacked.records().collect::<Vec<_>>().chunks(rows_each) {
            let mut group = Group::default();
            records.iter().for_each(|record| group.push(record));
            writer
                .append(&group, frame.source(), |_| note.to_vec())
                .expect("append");
        }
    };
    let (older, newer) =
        frames.split_at(frames.partition_point(|frame| frame.offsets().start < newest));
    // No two frames share a page, since each has a note that fills half of one and that nobody can
    // read.
    let (mut small, mut filler) = (writer(0), [0; 2048]);
    fastrand::fill(&mut filler);
    older
        .iter()
        .for_each(|frame| copy(&mut small, frame, (newest.0 / SEGMENTS) as usize, &filler));
    let mut usual = writer(8 * MIB as u64);
    newer.iter().for_each(|frame| {
        copy(
            &mut usual,
            frame,
            usize::MAX,
            &frame.note().unwrap_or_default(),
        )
    });
    let count = Segment::list(&FileSystem, dir)
        .expect("list the segments")
        .len() as u64;
    assert!(count >= SEGMENTS, "only {count} segments");
}
