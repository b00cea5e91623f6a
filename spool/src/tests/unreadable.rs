//! Pages that the disk will not give up.

use std::path::PathBuf;

use super::*;
use crate::simulation::ReadFault;

const PAGE: u64 = 4096;
const LIMITS: Limits = Limits {
    max_bytes: 64 * PAGE,
    segment_bytes: 4 * PAGE,
    ..super::LIMITS
};

fn open(disk: &Arc<SimulatedDisk>) -> Result<(Arc<Log>, Writer)> {
    let log = Log::new(disk.clone(), dir(), LIMITS);
    Ok((log.clone(), Writer::open(log, &Tail::default())?))
}

/// A whole segment, and two and a half pages of a second. Returns the end.
fn two_segments() -> (Arc<SimulatedDisk>, Vec<PathBuf>, u64) {
    let disk = SimulatedDisk::new(1);
    let (_, mut writer) = open(&disk).unwrap();
    let written = |path: &Path| written_length(&disk.contents(path).unwrap()) as u64;
    while disk
        .paths()
        .get(1)
        .cloned()
        .is_none_or(|second| written(&second) < 5 * PAGE / 2)
    {
        append(&mut writer).unwrap();
    }
    (disk.clone(), disk.paths(), writer.tail().end.0)
}

fn files(disk: &SimulatedDisk) -> Vec<(Option<Vec<u8>>, PathBuf)> {
    disk.paths()
        .into_iter()
        .map(|path| (disk.contents(&path), path))
        .collect()
}

fn set_aside(disk: &Arc<SimulatedDisk>, path: &Path, page: u64) {
    disk.spoil(path, page * PAGE..(page + 1) * PAGE);
    let unreadable = Unreadable::find(&**disk, path).unwrap().unwrap();
    assert!(unreadable.retry(&**disk).is_err());
    assert_eq!(
        unreadable.set_aside(&**disk).unwrap(),
        Some(page * PAGE..(page + 1) * PAGE)
    );
}

#[test]
fn whichever_read_fails_recovery_fails_or_finds_everything_and_changes_no_byte() {
    let (whole, _, end) = two_segments();
    for fault in [
        ReadFault::Once,
        ReadFault::Page,
        ReadFault::File,
        ReadFault::Disk,
    ] {
        for nth in 1.. {
            let disk = whole.copy();
            disk.fail_read(nth, fault);
            if let Ok((_, writer)) = open(&disk) {
                assert_eq!(writer.tail().end, Offset(end), "{fault:?} at read {nth}");
            }
            assert!(files(&disk) == files(&whole), "{fault:?} at read {nth}");
            if disk.is_read_fault_armed() {
                break;
            }
        }
    }
}

#[test]
fn a_reader_gives_the_frames_before_a_bad_page_and_then_names_the_file() {
    let (disk, paths, _) = two_segments();
    disk.spoil(&paths[0], 2 * PAGE..3 * PAGE);
    let mut reader = Reader::new(disk, dir());
    let (frames, error): (Vec<_>, Vec<_>) = (0..200)
        .map(|_| reader.next_frame())
        .partition(|frame| frame.is_ok());
    assert!(frames.len() > 20);
    assert_eq!(
        error[0].as_ref().unwrap_err().unreadable_file(),
        Some(&*paths[0])
    );
}

#[test]
fn a_page_that_is_set_aside_costs_its_own_frames_for_as_long_as_it_fails() {
    let (disk, paths, end) = two_segments();
    set_aside(&disk, &paths[0], 1);
    let offsets = read_all(&disk);
    assert!(offsets.starts_with(&[0]) && offsets.ends_with(&[end - 1]));
    assert!((1..end / 5).contains(&(end - offsets.len() as u64)));

    disk.spoil(&paths[0], 3 * PAGE..4 * PAGE);
    let mut reader = Reader::new(disk.clone(), dir());
    assert!(
        (0..end).any(|_| reader.next_frame().is_err()),
        "another page is not set aside with it"
    );

    disk.mend_reads();
    assert_eq!(read_all(&disk), Vec::from_iter(0..end));
}

#[test]
fn an_unreadable_end_is_left_as_it_is_and_is_no_part_of_the_log_when_it_reads_again() {
    let (disk, paths, end) = two_segments();
    let bytes = disk.contents(&paths[1]);
    set_aside(&disk, &paths[1], 2);
    let (log, mut writer) = open(&disk).unwrap();
    let cut = writer.tail().end;
    let mut reader = log.reader();
    assert_eq!(read(&mut reader), Vec::from_iter(0..cut.0));
    assert!(cut.0 < end && reader.ends_in_cut());

    append(&mut writer).unwrap();
    log.remove(Offset(0), writer.tail().end).unwrap();
    disk.mend_reads();
    assert_eq!(disk.contents(&paths[1]), bytes);
    assert_eq!(read(&mut reader), Vec::from_iter(cut.0..cut.0 + 3));
    assert_eq!(open(&disk).unwrap().1.tail().end, cut + 3);

    let mut beyond = 0;
    let count = |frame: Frame| {
        beyond += frame.count();
        Ok(())
    };
    assert!(log.read_beyond_cut(log.cut_segments()[0], count).unwrap());
    assert_eq!(beyond, end - cut.0);

    log.release_cuts().unwrap();
    log.remove(Offset(0), writer.tail().end).unwrap();
    assert_eq!(disk.paths().len(), 1, "its markers go with it");
}

#[test]
fn a_segment_that_is_kept_counts_towards_the_limit() {
    let (disk, paths, _) = two_segments();
    let (log, mut writer) = open(&disk).unwrap();
    log.keep(vec![Offset(5)..Offset(6), Offset(7)..Offset(8)]);
    while append(&mut writer).is_ok() {}
    log.remove(Offset(0), writer.tail().end).unwrap();
    assert_eq!(
        (&disk.paths()[0], log.used_bytes()),
        (&paths[0], 2 * LIMITS.segment_bytes)
    );
    assert_eq!(log.first_end(Offset(0)), None);
}

#[test]
fn a_checkpoint_that_cannot_be_read_is_not_a_missing_one() {
    let disk = SimulatedDisk::new(1);
    let (mut checkpoint, _) = Checkpoint::open(disk.clone(), dir()).unwrap();
    for value in [b"older", b"newer"] {
        checkpoint.store(value, Durability::Synced).unwrap();
    }
    let (path, before) = (dir().join("checkpoint"), files(&disk));

    disk.spoil(&path, 5 * PAGE..6 * PAGE);
    assert_eq!(
        Checkpoint::read(&*disk, dir()).unwrap().unwrap(),
        b"newer"[..],
        "that page holds nothing"
    );
    disk.mend_reads();

    disk.spoil(&path, Checkpoint::BYTES / 2..Checkpoint::BYTES / 2 + PAGE);
    assert!(Checkpoint::open(disk.clone(), dir()).is_err() && files(&disk) == before);

    set_aside(&disk, &path, Checkpoint::BYTES / 2 / PAGE);
    assert_eq!(
        Checkpoint::open(disk.clone(), dir()).unwrap().1.unwrap(),
        b"older"[..]
    );
    assert_eq!(disk.contents(&path.with_extension("old")), before[0].0);
    assert_eq!(
        Checkpoint::read(&*disk, dir()).unwrap().unwrap(),
        b"older"[..]
    );
}
