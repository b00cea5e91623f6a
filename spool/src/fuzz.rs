//! What the fuzzer and the property tests share, and their target for the log's own files.

use std::path::Path;
use std::sync::Arc;

use serde::de::DeserializeOwned;

use crate::frame::{self, Header};
use crate::section::BINCODE;
use crate::segment::{Place, Segment};
use crate::simulation::SimulatedDisk;
use crate::{
    Checkpoint, Durability, Error, Group, Limits, Log, Offset, Reader, Record, Tail, Writer,
};

/// A parser with its invariants.
pub struct Target {
    /// Valid inputs to start from.
    pub samples: fn() -> Vec<Vec<u8>>,
    /// Panics if an input breaks an invariant.
    pub run: fn(&[u8]),
}

impl Target {
    /// Runs it on `count` mutations of its samples, the same ones each time.
    pub fn try_mutations(&self, count: u64) {
        let samples = (self.samples)();
        for seed in 0..count {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut input = samples[seed as usize % samples.len()].clone();
            for _ in 0..random.u8(..5) {
                let start = random.usize(..=input.len());
                let place = start..input.len().min(start + (1 << random.u8(..4)));
                match random.u8(..6) {
                    0 => drop(input.drain(place)),
                    1 => input[place].fill(0),
                    2 => input[place].fill(0xff),
                    3 => drop(input.splice(start..start, input[place].to_vec())),
                    4 => input[place]
                        .iter_mut()
                        .take(1)
                        .for_each(|byte| *byte ^= 1 << random.u8(..8)),
                    _ => random.fill(&mut input[place]),
                }
            }
            if std::panic::catch_unwind(|| (self.run)(&input)).is_err() {
                panic!("seed {seed} gave the input b\"{}\"", input.escape_ascii());
            }
        }
    }
}

/// The value that `bytes` begin, with zeros for what they leave out. Far more inputs get through
/// this than through [`decode`](crate::decode), which demands an exact length.
pub fn complete<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    Some(
        bincode::serde::decode_from_slice(&[bytes, &[0; 256]].concat(), BINCODE)
            .ok()?
            .0,
    )
}

/// A log with small segments.
pub fn log(disk: &Arc<SimulatedDisk>, dir: &Path) -> Arc<Log> {
    Log::new(
        disk.clone(),
        dir,
        Limits {
            max_bytes: 1 << 20,
            segment_bytes: 1024,
            evidence_bytes: 1024,
        },
    )
}

/// Records whose envelopes and payloads compress if there are more than a few.
pub fn group(records: u64) -> Group {
    let mut group = Group::default();
    for sequence in 1..=records {
        let identity = crate::Identity {
            sequence: crate::Sequence(sequence),
            timestamp_ns: sequence as i64,
        };
        group.push(&Record {
            identity,
            subject: b"cnc.1",
            headers: b"A: b\r\n",
            payload: b"{\"state\":1}",
        });
    }
    group
}

/// Segments and a checkpoint, parted by a mark. Those that begin with `SEAL` get good checksums, so
/// that what lies behind these is reached too.
pub const LOG: Target = Target {
    samples: log_samples,
    run: recover,
};

const SEAL: u8 = b'!';
const FILE_MARK: u8 = 0xa5;

fn dir() -> &'static Path {
    Path::new("log")
}

fn log_samples() -> Vec<Vec<u8>> {
    let disk = SimulatedDisk::new(0);
    let mut writer = Writer::open(log(&disk, dir()), &Tail::default()).unwrap();
    for records in [0, 2, 30] {
        writer
            .append(&group(records), b"source", |_| {
                vec![7; 3 * records as usize]
            })
            .unwrap();
    }
    Checkpoint::open(disk.clone(), dir())
        .unwrap()
        .0
        .store(&[7; 100], Durability::Synced)
        .unwrap();
    let written = |path: &std::path::PathBuf| {
        let bytes = disk.contents(path).unwrap();
        bytes[..bytes.iter().rposition(|&byte| byte != 0).unwrap() + 8].to_vec()
    };
    let [segment, checkpoint] = [0, 1].map(|index| written(&disk.paths()[index]));
    let two_segments = [&segment[..], &segment].join(&[FILE_MARK; 4][..]);
    [segment, two_segments, checkpoint]
        .iter()
        .flat_map(|files| [0, SEAL].map(|first| [&[first], &files[..]].concat()))
        .collect()
}

fn u32_at(bytes: &[u8], position: usize) -> usize {
    bytes[position..]
        .first_chunk()
        .map_or(0, |field| u32::from_le_bytes(*field) as usize)
}

fn seal_segment(number: u64, bytes: &mut [u8]) {
    for position in 0..bytes.len().saturating_sub(frame::HEADER_BYTES - 1) {
        let (header, rest) = bytes[position..].split_at_mut(frame::HEADER_BYTES);
        if header.starts_with(frame::MAGIC) {
            let place = Place {
                segment: number,
                position: position as u64,
            };
            let seal = |header: &mut [u8]| {
                let crc = frame::header_crc(place, &header[8..]);
                header[4..8].copy_from_slice(&crc.to_le_bytes());
            };
            seal(header);
            if let Some(body) =
                Header::parse(header, place).and_then(|header| rest.get(..header.body_bytes()))
            {
                header[8..12].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
                seal(header);
            }
        }
    }
}

fn seal_checkpoint(bytes: &mut [u8]) {
    if let Some(covered) = (bytes.len() >= 28)
        .then(|| bytes.get(8..28 + u32_at(bytes, 12)))
        .flatten()
    {
        let crc = crc32fast::hash(covered);
        bytes[4..8].copy_from_slice(&crc.to_le_bytes());
    }
}

fn recover(input: &[u8]) {
    let Some((&first, files)) = input.split_first() else {
        return;
    };
    let disk = SimulatedDisk::new(0);
    if files.starts_with(b"SPCK") {
        let mut bytes = files.to_vec();
        if first == SEAL {
            seal_checkpoint(&mut bytes);
        }
        disk.tamper(&dir().join("checkpoint"), Some(bytes));
        return assert!(matches!(
            Checkpoint::read(&*disk, dir()),
            Ok(_) | Err(Error::NewerFormat { .. })
        ));
    }
    let mark = files.windows(4).position(|window| window == [FILE_MARK; 4]);
    let segments = mark.map_or(vec![files], |mark| vec![&files[..mark], &files[mark + 4..]]);
    for (number, bytes) in (0..).zip(segments) {
        let mut bytes = bytes.to_vec();
        if first == SEAL {
            seal_segment(number, &mut bytes);
        }
        let segment = Segment {
            number,
            first_offset: Offset(number * 32),
            bytes: 0,
        };
        disk.tamper(&segment.path(dir()), Some(bytes));
    }

    let read = || {
        let mut reader = Reader::new(disk.clone(), dir());
        let frames: Result<Vec<_>, _> =
            std::iter::from_fn(|| reader.next_frame().transpose()).collect();
        frames.map(|frames| (frames, reader.unfinished().is_some()))
    };
    let before = match read() {
        Err(Error::NewerFormat { .. }) => return,
        read => read.unwrap().0,
    };
    for frame in &before {
        let _ = (frame.note(), frame.unpack_envelopes(), frame.unpack());
    }
    Reader::new(disk.clone(), dir())
        .seek(Offset(first.into()))
        .unwrap();
    Reader::new(disk.clone(), dir())
        .last_before(Offset(first.into()))
        .unwrap();

    // Recovery keeps every good frame, and leaves a log that takes more and ends cleanly.
    let mut writer = Writer::open(log(&disk, dir()), &Tail::default()).unwrap();
    writer.append(&group(1), b"new", |_| Vec::new()).unwrap();
    let (after, is_unfinished) = read().unwrap();
    let (appended, kept) = after.split_last().unwrap();
    assert!(appended.source() == b"new" && !is_unfinished);
    assert!(
        kept.iter()
            .map(crate::Frame::tail)
            .eq(before.iter().map(crate::Frame::tail))
    );
}
