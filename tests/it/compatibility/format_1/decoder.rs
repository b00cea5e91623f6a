//! Finds the values in a pipeline's folder, by the layouts in `docs/format.md`.
//!
//! It checks no CRC: the stories damage only payloads, which it does not read.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use spool_rig::Value;

use super::values::{Burial, Discarded, Ledger, Note, Source};

const SEGMENT_HEADER_BYTES: usize = 16;
const FRAME_HEADER_BYTES: usize = 100;
const SLOT_HEADER_BYTES: usize = 28;
const SLOT_BYTES: usize = 128 << 10;

/// All that a pipeline's folder stores, but for its records.
#[derive(Serialize)]
pub struct Stored {
    pub ledger: Ledger,
    pub discarded: Discarded,
    pub sources: Vec<Source>,
    pub notes: Vec<Note>,
    pub burials: Vec<Burial>,
    pub requests: Vec<Value>,
}

pub struct Frame {
    pub segment: PathBuf,
    /// Where it lies in the segment.
    pub bytes: Range<usize>,
    pub offsets: Range<u64>,
    source: Vec<u8>,
    note: Vec<u8>,
}

impl Stored {
    /// Panics if a value does not decode, in the older slot of a checkpoint too.
    pub fn read(pipeline_dir: &Path) -> Stored {
        let dead_dir = pipeline_dir.join("dead");
        let log = frames(pipeline_dir);
        let dead = frames(&dead_dir);
        let request = |path| serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
        Stored {
            ledger: checkpoint(pipeline_dir).expect("the checkpoint holds no ledger"),
            discarded: checkpoint(&dead_dir).unwrap_or_default(),
            sources: decode_all(log.iter().chain(&dead).map(|frame| &frame.source)),
            notes: decode_all(log.iter().map(|frame| &frame.note)),
            burials: decode_all(dead.iter().map(|frame| &frame.note)),
            requests: requests(pipeline_dir).iter().map(request).collect(),
        }
    }
}

/// The files of the requests that wait.
pub fn requests(pipeline_dir: &Path) -> Vec<PathBuf> {
    files(&pipeline_dir.join("requests"), "json")
}

/// The frames of every segment in `dir`, oldest first.
pub fn frames(dir: &Path) -> Vec<Frame> {
    let mut frames = Vec::new();
    for segment in files(dir, "seg") {
        let file = fs::read(&segment).unwrap();
        assert!(
            file.starts_with(b"SPOOLSEG\x01\0\0\0"),
            "{} is not of format 1",
            segment.display()
        );
        let mut position = SEGMENT_HEADER_BYTES;
        while file[position..].starts_with(b"SPFR") {
            let frame = frame_at(&segment, &file, position);
            position = frame.bytes.end;
            frames.push(frame);
        }
        let is_all_read = file[position..].iter().all(|&byte| byte == 0);
        assert!(
            is_all_read,
            "{} has no frame at {position}",
            segment.display()
        );
    }
    frames
}

fn frame_at(segment: &Path, file: &[u8], position: usize) -> Frame {
    let (header, body) = file[position..].split_at(FRAME_HEADER_BYTES);
    let [source_bytes, note_bytes, envelope_bytes, payload_bytes] =
        [68, 76, 84, 92].map(|at| u32_at(header, at));
    let body_bytes = source_bytes + note_bytes + envelope_bytes + payload_bytes;
    let first_offset = u64_at(header, 16);
    Frame {
        segment: segment.to_owned(),
        bytes: position..position + FRAME_HEADER_BYTES + body_bytes,
        offsets: first_offset..first_offset + u32_at(header, 12) as u64,
        source: body[..source_bytes].to_vec(),
        note: unpack(&body[source_bytes..][..note_bytes], u32_at(header, 80)),
    }
}

/// The value of the newer slot.
fn checkpoint<T: Serialize + DeserializeOwned>(dir: &Path) -> Option<T> {
    let file = fs::read(dir.join("checkpoint")).unwrap();
    let slots = file
        .chunks(SLOT_BYTES)
        .filter(|slot| slot.starts_with(b"SPCK"));
    let values = slots.map(|slot| {
        assert_eq!(
            u32_at(slot, 8),
            1,
            "the format of the checkpoint in {}",
            dir.display()
        );
        let stored = &slot[SLOT_HEADER_BYTES..][..u32_at(slot, 12)];
        let generation = u64_at(slot, 20);
        (generation, decode(&unpack(stored, u32_at(slot, 16))))
    });
    values
        .max_by_key(|(generation, _)| *generation)
        .map(|(_, value)| value)
}

/// An empty section holds no value.
fn decode_all<'a, T: Serialize + DeserializeOwned>(
    sections: impl Iterator<Item = &'a Vec<u8>>,
) -> Vec<T> {
    sections
        .filter(|bytes| !bytes.is_empty())
        .map(|bytes| decode(bytes))
        .collect()
}

fn decode<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> T {
    let name = std::any::type_name::<T>();
    let value = spool_wal::decode(bytes).unwrap_or_else(|| panic!("not a {name}: {bytes:02x?}"));
    assert_eq!(
        spool_wal::encode(&value),
        bytes,
        "a {name} encodes to other bytes"
    );
    value
}

fn unpack(stored: &[u8], raw_bytes: usize) -> Vec<u8> {
    if stored.len() < raw_bytes {
        zstd::decode_all(stored).unwrap()
    } else {
        stored.to_vec()
    }
}

fn files(dir: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir)
        .into_iter()
        .flatten()
        .map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> = paths
        .filter(|path| path.extension() == Some(extension.as_ref()))
        .collect();
    paths.sort();
    paths
}

fn u32_at(bytes: &[u8], at: usize) -> usize {
    u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap()) as usize
}

fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap())
}
