//! The log through its public interface, on a disk that can fail.

mod unreadable;

use std::path::Path;
use std::sync::Arc;

use crate::simulation::{Fault, SimulatedDisk};
use crate::*;

const LIMITS: Limits = Limits {
    max_bytes: 64 << 10,
    segment_bytes: 1024,
    evidence_bytes: 8 << 10,
};

fn dir() -> &'static Path {
    Path::new("log")
}

fn group(sequences: std::ops::Range<u64>) -> Group {
    let mut group = Group::default();
    for sequence in sequences {
        group.push(&Record {
            identity: Identity {
                sequence: Sequence(sequence),
                timestamp_ns: 1000 - sequence as i64,
            },
            subject: b"cnc.1",
            headers: b"A: b\r\n",
            payload: format!("row {sequence}").as_bytes(),
        });
    }
    group
}

fn open(disk: &Arc<SimulatedDisk>) -> Result<(Arc<Log>, Writer)> {
    let log = Log::new(disk.clone(), dir(), LIMITS);
    Ok((log.clone(), Writer::open(log, &Tail::default())?))
}

/// Appends three records whose sequences are their offsets.
fn append(writer: &mut Writer) -> Result<Synced> {
    let next = writer.tail().end.0;
    writer.append(&group(next..next + 3), b"S", |opens_segment| {
        vec![1; opens_segment.into()]
    })
}

fn filled(frames: usize) -> (Arc<SimulatedDisk>, Arc<Log>, Writer) {
    let disk = SimulatedDisk::new(1);
    let (log, mut writer) = open(&disk).unwrap();
    for _ in 0..frames {
        append(&mut writer).unwrap();
    }
    (disk, log, writer)
}

fn read(reader: &mut Reader) -> Vec<u64> {
    let mut offsets = Vec::new();
    while let Some(frame) = reader.next_frame().unwrap() {
        for (offset, record) in (frame.offsets().start.0..).zip(frame.unpack().unwrap().records()) {
            assert_eq!(Some(record), group(offset..offset + 1).records().next());
            offsets.push(offset);
        }
    }
    offsets
}

fn read_all(disk: &Arc<SimulatedDisk>) -> Vec<u64> {
    read(&mut Reader::new(disk.clone(), dir()))
}

fn written_length(bytes: &[u8]) -> usize {
    bytes.iter().rposition(|&byte| byte != 0).unwrap() + 1
}

#[test]
fn records_come_back_across_segments() {
    let (disk, log, _) = filled(20);
    assert!(log.used_bytes() > 2 * LIMITS.segment_bytes);
    assert_eq!(read_all(&disk), Vec::from_iter(0..60));
}

#[test]
fn a_seek_starts_at_the_frame_that_holds_the_offset() {
    let (_, log, _) = filled(60);
    let mut reader = log.reader();
    reader.seek(Offset(100)).unwrap();
    assert_eq!(read(&mut reader), Vec::from_iter(99..180));
    assert_eq!(
        reader
            .last_before(Offset(100))
            .unwrap()
            .unwrap()
            .offsets()
            .end,
        Offset(99)
    );
}

#[test]
fn a_reader_follows_appends_and_deletions() {
    let (_, log, mut writer) = filled(1);
    let mut reader = log.reader();
    for round in 1..100 {
        assert_eq!(read(&mut reader), Vec::from_iter(round * 3 - 3..round * 3));
        append(&mut writer).unwrap();
        log.remove(Offset(0), Offset(round * 3)).unwrap();
    }
    assert_eq!(reader.take_damage(), []);
    assert_eq!(log.used_bytes(), 4096);
}

#[test]
fn a_tail_cut_or_zeroed_at_any_byte_keeps_the_frames_before_it() {
    let (whole, ..) = filled(4);
    let path = whole.paths().remove(0);
    let bytes = whole.contents(&path).unwrap();
    let mut kept_before = 0;
    for length in 0..=written_length(&bytes) {
        for padded_length in [length, bytes.len()] {
            let disk = whole.copy();
            let mut cut = bytes[..length].to_vec();
            cut.resize(padded_length, 0);
            disk.tamper(&path, Some(cut));
            let (_, mut writer) = open(&disk).unwrap();
            let kept = writer.tail().end.0;
            assert!(kept >= kept_before);
            kept_before = kept;
            append(&mut writer).unwrap();
            let mut reader = Reader::new(disk, dir());
            assert_eq!(
                read(&mut reader),
                Vec::from_iter(0..kept + 3),
                "cut at {length}"
            );
            assert_eq!(
                (reader.take_damage(), reader.unfinished()),
                (vec![], None),
                "cut at {length}"
            );
        }
    }
    assert_eq!(kept_before, 12);
}

#[test]
fn a_flipped_byte_costs_at_most_its_own_frame_and_is_reported() {
    let (whole, ..) = filled(30);
    let path = whole.paths().remove(0);
    let bytes = whole.contents(&path).unwrap();
    for position in 0..written_length(&bytes) {
        let disk = whole.copy();
        let mut flipped = bytes.clone();
        flipped[position] ^= 0x10;
        disk.tamper(&path, Some(flipped));
        let mut reader = Reader::new(disk, dir());
        assert_eq!(
            read(&mut reader).len(),
            if position < 16 { 90 } else { 87 },
            "flip at {position}"
        );
        assert!(reader.take_damage()[0].bytes.contains(&(position as u64)));
    }
}

#[test]
fn a_torn_tail_is_kept_as_evidence() {
    let (disk, ..) = filled(2);
    let path = disk.paths().remove(0);
    let mut bytes = disk.contents(&path).unwrap();
    let end = written_length(&bytes);
    bytes[end..end + 4].copy_from_slice(b"torn");
    disk.tamper(&path, Some(bytes));
    assert!(open(&disk).unwrap().1.cut_tail());
    let evidence = disk
        .paths()
        .into_iter()
        .find(|path| path.extension().unwrap() == "bad")
        .unwrap();
    assert_eq!(disk.contents(&evidence).unwrap(), b"torn");
    assert!(!open(&disk).unwrap().1.cut_tail());
}

#[test]
fn a_frame_does_not_verify_in_another_segment() {
    let (disk, ..) = filled(2);
    let stale = disk.contents(&disk.paths()[0]);
    disk.tamper(&dir().join("000000000001-00000000000000000006.seg"), stale);
    disk.tamper(&dir().join("notes.seg"), Some(b"not ours".to_vec()));
    assert_eq!(open(&disk).unwrap().1.tail().end, Offset(6));
    assert!(disk.contents(&dir().join("notes.seg")).is_some());
}

#[test]
fn offsets_that_were_named_are_not_used_again() {
    let (disk, log, writer) = filled(30);
    disk.tamper(disk.paths().last().unwrap(), None);
    let mut reopened =
        Writer::open(Log::new(disk.clone(), dir(), log.limits()), writer.tail()).unwrap();
    append(&mut reopened).unwrap();
    let offsets = read_all(&disk);
    assert!(offsets.ends_with(&[90, 91, 92]) && !offsets.contains(&89));
}

#[test]
fn a_full_log_takes_more_once_segments_are_deleted() {
    let (disk, log, mut writer) = filled(0);
    while append(&mut writer).is_ok() {}
    assert!(matches!(append(&mut writer), Err(Error::Full)));
    assert_eq!(log.used_bytes(), LIMITS.max_bytes);
    log.remove(Offset(0), writer.tail().end).unwrap();
    disk.set_full(true);
    assert!(matches!(append(&mut writer), Err(Error::NoSpace(_))));
    let (_, mut writer) = open(&disk).unwrap();
    disk.set_full(false);
    append(&mut writer).unwrap();
}

#[test]
fn a_frame_that_can_never_fit_is_told_from_a_full_log() {
    let (_, _, mut writer) = filled(1);
    let mut random = fastrand::Rng::with_seed(1);
    let payload: Vec<u8> = (0..LIMITS.max_bytes - 4096)
        .map(|_| random.u8(..))
        .collect();
    let mut huge = Group::default();
    huge.push(&Record {
        payload: &payload,
        ..Record::default()
    });
    assert!(matches!(
        writer.append(&huge, b"S", |_| Vec::new()),
        Err(Error::NeverFits { .. })
    ));
    append(&mut writer).unwrap();
}

#[test]
fn a_segment_larger_than_a_lowered_limit_gets_one_successor_and_can_then_be_deleted() {
    let disk = SimulatedDisk::new(1);
    let roomy = Limits {
        max_bytes: 1 << 20,
        segment_bytes: 2 * LIMITS.max_bytes,
        ..LIMITS
    };
    append(&mut Writer::open(Log::new(disk.clone(), dir(), roomy), &Tail::default()).unwrap())
        .unwrap();

    let (log, mut writer) = open(&disk).unwrap();
    while append(&mut writer).is_ok() {}
    assert!(matches!(append(&mut writer), Err(Error::Full)));
    assert_eq!(log.used_bytes(), roomy.segment_bytes + 4096);

    log.remove(Offset(0), writer.tail().end).unwrap();
    while append(&mut writer).is_ok() {}
    assert_eq!(log.used_bytes(), LIMITS.max_bytes);
}

#[test]
fn opening_costs_the_same_whatever_the_backlog() {
    let calls_to_open = |segments: u64| {
        let (disk, log, mut writer) = filled(0);
        while log.used_bytes() < segments * 4096 {
            append(&mut writer).unwrap();
        }
        let before = disk.calls();
        open(&disk).unwrap();
        disk.calls() - before
    };
    assert_eq!(calls_to_open(2), calls_to_open(16));
}

#[test]
fn any_bytes_can_be_recovered_and_appended_to() {
    fuzz::LOG.try_mutations(3000);
}

#[test]
fn a_failed_sync_is_final() {
    let (disk, _, mut writer) = filled(1);
    disk.fail(1, Fault::Once);
    assert!(matches!(append(&mut writer), Err(Error::Io { .. })));
    assert!(matches!(append(&mut writer), Err(Error::Poisoned)));
    assert!(writer.synced().is_err());
}

#[test]
fn a_frame_that_is_written_in_pieces_is_whole_or_absent_after_a_power_cut() {
    let limits = Limits {
        max_bytes: 4 << 20,
        ..LIMITS
    };
    let open = |disk: &Arc<SimulatedDisk>| {
        Writer::open(Log::new(disk.clone(), dir(), limits), &Tail::default())
    };
    let mut random = fastrand::Rng::with_seed(1);
    let payload = Vec::from_iter((0..300_000).map(|_| random.u8(..)));
    let mut large = Group::default();
    large.push(&Record {
        payload: &payload,
        ..Record::default()
    });

    for fault in [Fault::Once, Fault::Crash] {
        for nth in 1.. {
            let disk = SimulatedDisk::new(nth);
            let mut writer = open(&disk).unwrap();
            disk.fail(nth, fault);
            let is_durable = writer.append(&large, b"S", |_| Vec::new()).is_ok();
            disk.mend();
            disk.cut_power();
            let end = open(&disk).unwrap().tail().end.0;
            let frame = Reader::new(disk.clone(), dir()).next_frame().unwrap();
            assert_eq!(end, frame.iter().count() as u64, "call {nth}");
            assert!(
                frame.is_none_or(|frame| frame.unpack().unwrap().records().eq(large.records()))
            );
            if is_durable {
                assert_eq!(end, 1, "call {nth}");
                break;
            }
        }
    }
}

#[test]
fn whichever_call_fails_all_that_was_called_durable_survives_a_power_cut() {
    for (seed, fault) in (0..30).zip(
        [Fault::Once, Fault::Lasting, Fault::Crash]
            .into_iter()
            .cycle(),
    ) {
        for nth in 1.. {
            let disk = SimulatedDisk::new(seed * 1000 + nth);
            disk.fail(nth, fault);
            let mut durable = 0;
            for _ in 0..3 {
                if let Ok((log, mut writer)) = open(&disk) {
                    let _ = (0..14).try_for_each(|_| append(&mut writer).map(drop));
                    durable = log.tail().unwrap().end.0;
                }
            }
            let struck = disk.struck();
            disk.mend();
            if seed % 2 == 0 {
                durable = open(&disk).unwrap().1.tail().end.0;
            }
            disk.cut_power();
            let end = open(&disk).unwrap().1.tail().end.0;
            assert!(end >= durable, "seed {seed}, call {nth}");
            assert_eq!(
                read_all(&disk),
                Vec::from_iter(0..end),
                "seed {seed}, call {nth}"
            );
            if struck.is_none() {
                break;
            }
        }
    }
}

#[test]
fn a_checkpoint_never_falls_behind_its_last_sync() {
    for seed in 0..300 {
        let (disk, mut random) = (SimulatedDisk::new(seed), fastrand::Rng::with_seed(seed));
        let value = |version: u8| {
            (0..600)
                .map(|index| fastrand::Rng::with_seed(index).u8(..) ^ version)
                .collect::<Vec<_>>()
        };
        let (mut synced, mut written) = (None, 0);
        for _ in 0..5 {
            let (mut checkpoint, found) = Checkpoint::open(disk.clone(), dir()).unwrap();
            let found = found.map(|bytes| {
                (1..=written)
                    .find(|&version| value(version) == bytes)
                    .unwrap()
            });
            assert!(found >= synced, "seed {seed}");
            synced = found;
            disk.fail(
                random.u64(1..6),
                if random.bool() {
                    Fault::Crash
                } else {
                    Fault::Once
                },
            );
            loop {
                written += 1;
                let durability = if random.bool() {
                    Durability::Synced
                } else {
                    Durability::Cached
                };
                match checkpoint.store(&value(written), durability) {
                    Ok(()) if durability == Durability::Synced => synced = Some(written),
                    Ok(()) => {}
                    Err(_) => break,
                }
            }
            if random.bool() {
                disk.cut_power()
            } else {
                disk.mend()
            }
        }
    }
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let (disk, ..) = filled(1);
    let path = disk.paths().remove(0);
    let mut bytes = disk.contents(&path).unwrap();
    bytes[8] = 3;
    let crc = crc32fast::hash(&bytes[..12]);
    bytes[12..16].copy_from_slice(&crc.to_le_bytes());
    disk.tamper(&path, Some(bytes.clone()));
    assert!(matches!(
        open(&disk),
        Err(Error::NewerFormat { version: 3, .. })
    ));
    assert_eq!((disk.contents(&path), disk.paths().len()), (Some(bytes), 1));
}

#[test]
fn a_second_lock_names_the_first() {
    let dir = tempfile::tempdir().unwrap();
    let first = Lock::take(dir.path(), "the first").unwrap();
    assert!(
        Lock::take(dir.path(), "the second")
            .unwrap_err()
            .to_string()
            .ends_with("in use by the first")
    );
    drop(first);
    Lock::take(dir.path(), "the second").unwrap();
}

/// The sections are too short to be compressed, so these bytes do not depend on zstd's version.
#[test]
fn files_match_the_golden_bytes() {
    let (disk, ..) = filled(2);
    Checkpoint::open(disk.clone(), dir())
        .unwrap()
        .0
        .store(b"marks", Durability::Synced)
        .unwrap();
    for path in disk.paths() {
        let bytes = disk.contents(&path).unwrap();
        let golden = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("golden/2")
            .join(path.file_name().unwrap());
        assert_eq!(
            bytes[..written_length(&bytes)],
            std::fs::read(golden).unwrap()
        );
    }
}

#[test]
fn the_golden_files_of_version_1_are_read() {
    let (disk, golden) = (
        SimulatedDisk::new(1),
        Path::new(env!("CARGO_MANIFEST_DIR")).join("golden"),
    );
    for name in ["000000000000-00000000000000000000.seg", "checkpoint"] {
        let mut bytes = std::fs::read(golden.join(name)).unwrap();
        bytes.resize(LIMITS.segment_bytes as usize, 0);
        disk.tamper(&dir().join(name), Some(bytes));
    }
    assert_eq!(read_all(&disk), Vec::from_iter(0..6));
    assert_eq!(
        Checkpoint::read(&*disk, dir()).unwrap().unwrap(),
        &b"marks"[..]
    );
}

#[test]
fn large_frames_leave_little_of_a_segment_unused() {
    let limits = Limits {
        max_bytes: 64 << 20,
        segment_bytes: 1 << 20,
        ..LIMITS
    };
    let log = Log::new(SimulatedDisk::new(1), dir(), limits);
    let mut writer = Writer::open(log.clone(), &Tail::default()).unwrap();
    let (mut group, mut payload) = (Group::default(), vec![0; 256 << 10]);
    fastrand::Rng::with_seed(1).fill(&mut payload);
    group.push(&Record {
        payload: &payload,
        ..Record::default()
    });
    for _ in 0..12 {
        writer.append(&group, &[], |_| Vec::new()).unwrap();
    }
    assert!(
        log.used_bytes() < 13 * payload.len() as u64,
        "{} bytes",
        log.used_bytes()
    );
}
