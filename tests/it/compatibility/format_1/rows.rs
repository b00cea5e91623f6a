//! Numbered rows. The archives hold these bytes, so they never change.

use std::ops::Range;

use spool_rig::Message;
use xxhash_rust::xxh64::xxh64;

pub const SUBJECT: &str = "opex.v1.telemetry.cnc-1";

/// Rows from this number on are large, for the stories that fill a spool.
pub const LARGE: u64 = 10_000;

pub fn payload(row: u64) -> Vec<u8> {
    let mut payload =
        format!(r#"{{"row":{row},"machine":{{"id":"cnc-1"}},"load":{row}.5}}"#).into_bytes();
    if row >= LARGE {
        payload.extend(padding());
    }
    payload
}

/// 8 KiB that do not compress in a frame of one row. Every row has the same, so an archive of them
/// is small.
fn padding() -> impl Iterator<Item = u8> {
    (0..1024).flat_map(|seed| xxh64(b"", seed).to_le_bytes())
}

pub fn message(row: u64) -> Message {
    Message::new(SUBJECT, payload(row)).header("Row", &row.to_string())
}

pub fn messages(rows: Range<u64>) -> impl Iterator<Item = Message> {
    rows.map(message)
}
