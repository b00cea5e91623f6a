//! The log's writer beside plain writes of the very frames that it wrote.

use std::cell::Cell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::{FallocateFlags, fallocate};
use spool_wal::{FileSystem, Group, Identity, Limits, Log, Record, Sequence, Tail, Writer};
use tempfile::TempDir;

use crate::Options;
use crate::report::{Report, Samples, Target};
use crate::rows::{self, Published, Shape, Tally};
use crate::site::settle_disk;

/// As the daemon sets them on the default config.
const LIMITS: Limits = Limits {
    max_bytes: 1 << 30,
    segment_bytes: 8 << 20,
    evidence_bytes: 0,
};

pub fn run(options: &Options, report: &mut Report) {
    const RATE: &str = "syncs/s";
    let rows = options.rows.unwrap_or(600_000);
    for (group_rows, count) in [(5000, rows / 5000), (4, rows / 500)] {
        let (groups, published) = groups(group_rows, count);
        let [mut writing, mut whole, mut plain, mut paced] = <[Samples; 4]>::default();
        for _ in 0..options.rounds.unwrap_or(5) {
            let dir = TempDir::new().expect("make a directory");
            let rate = |took: Duration| count as f64 / took.as_secs_f64();
            let (packing, all) = append(dir.path(), &groups);
            writing.push(rate(all - packing));
            whole.push(rate(all));
            plain.push(rate(write_plainly(
                dir.path(),
                group_rows < 100,
                Duration::ZERO,
            )));
            paced.push(rate(write_plainly(
                dir.path(),
                group_rows < 100,
                packing / count as u32,
            )));
            let mut logged = Tally::default();
            logged.add_log(dir.path());
            assert_eq!(logged, published, "the log is not what was appended");
        }
        let (name, beside) = (
            format!("Log append, synced, {group_rows} rows a frame"),
            ("write and fdatasync", &plain),
        );
        report.ratio(&name, &writing, beside, RATE, Target::AtLeast(0.8));
        report.ratio(
            "",
            &writing,
            ("the same, pausing as if to compress", &paced),
            RATE,
            Target::None,
        );
        report.ratio(
            "with the time to compress them",
            &whole,
            beside,
            RATE,
            Target::None,
        );
    }
}

fn groups(group_rows: usize, count: u64) -> (Vec<Group>, Tally) {
    let published = Published::default();
    let mut messages = (1..).zip(published.counting(Shape::Telemetry.messages(0, 1)));
    let group = |_| {
        let mut group = Group::default();
        for (number, message) in messages.by_ref().take(group_rows) {
            let identity = Identity {
                sequence: Sequence(number),
                timestamp_ns: number as i64 * 25_000_000,
            };
            let headers = format!("Nats-Msg-Id: a-{number}\r\n");
            let (subject, headers) = (message.subject.as_bytes(), headers.as_bytes());
            group.push(&Record {
                identity,
                subject,
                headers,
                payload: &message.payload,
            });
        }
        group
    };
    ((0..count).map(group).collect(), published.tally())
}

/// The time that went into making the frames, and all of it.
fn append(dir: &Path, groups: &[Group]) -> (Duration, Duration) {
    let mut writer = Writer::open(
        Log::new(Arc::new(FileSystem), dir, LIMITS),
        &Tail::default(),
    )
    .expect("open");
    settle_disk();
    let (started, mut packing) = (Instant::now(), Duration::ZERO);
    for group in groups {
        // The writer first asks for a note when it has compressed the group, and has done nothing
        // else.
        let (began, packed) = (Instant::now(), Cell::new(None));
        let note = |_| {
            packed.set(packed.get().or_else(|| Some(began.elapsed())));
            Vec::new()
        };
        writer.append(group, &[], note).expect("append");
        packing += packed.get().expect("the writer asks for a note");
    }
    (packing, started.elapsed())
}

/// Into one file that is open and allocated beforehand, and zeroed too where the log zeroes ahead.
/// A disk may sync more slowly after a `pause`, which is not counted itself.
fn write_plainly(dir: &Path, is_zeroed: bool, pause: Duration) -> Duration {
    let segments = spool_wal::Segment::list(&FileSystem, dir).expect("list the segments");
    let lengths: Vec<_> = rows::frames(dir)
        .map(|frame| frame.stored_bytes())
        .collect();
    let read = |segment: &spool_wal::Segment| {
        std::fs::read(dir.join(segment.name())).expect("read a segment")
    };
    let bytes = segments.iter().flat_map(read).collect::<Vec<u8>>();
    let file = File::create(dir.join("plain")).expect("create a file");
    fallocate(&file, FallocateFlags::empty(), 0, bytes.len() as u64).expect("allocate");
    if is_zeroed {
        // Page by page, or the page cache would take one large write as folios that are synced
        // whole.
        for position in (0..bytes.len() as u64).step_by(4096) {
            file.write_all_at(&[0; 4096], position).expect("write");
        }
    }
    settle_disk();
    let (mut took, mut position) = (Duration::ZERO, 0);
    for length in lengths {
        let resume = Instant::now() + pause;
        while Instant::now() < resume {}
        let started = Instant::now();
        file.write_all_at(&bytes[position..position + length], position as u64)
            .expect("write");
        file.sync_data().expect("sync");
        took += started.elapsed();
        position += length;
    }
    took
}
