//! The values in the two checkpoints, in every format version. docs/format.md gives their bytes.

mod migrate;
mod v1;

use std::io;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use spool_wal::{Error, Result};

use super::dead::Gone;
use super::ledger::Ledger;

/// No value of version 1 begins with this byte.
const VERSION_2: &[u8] = &[255, 2];

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    [VERSION_2, &spool_wal::encode(value)].concat()
}

pub fn is_current(bytes: &[u8]) -> bool {
    bytes.starts_with(VERSION_2)
}

pub fn ledger(bytes: &[u8], dir: &Path) -> Result<Ledger> {
    decode(bytes, migrate::ledger)
        .filter(Ledger::is_sound)
        .ok_or_else(|| undecodable(dir))
}

pub fn gone(bytes: &[u8], dir: &Path) -> Result<Gone> {
    let from_version_1 = |discarded| {
        Some(Gone {
            discarded,
            evicted: Vec::new(),
        })
    };
    decode(bytes, from_version_1).ok_or_else(|| undecodable(dir))
}

fn decode<Old: DeserializeOwned, T: DeserializeOwned>(
    bytes: &[u8],
    migrate: fn(Old) -> Option<T>,
) -> Option<T> {
    match bytes.strip_prefix(VERSION_2) {
        Some(value) => spool_wal::decode(value),
        None => spool_wal::decode(bytes).and_then(migrate),
    }
}

/// Its checksum has passed, so this is not damage. Taking it for lost would send rows again.
fn undecodable(dir: &Path) -> Error {
    let cause =
        "it is whole, but this release does not understand it. Install the release that wrote it";
    Error::Io {
        action: "decode",
        path: dir.join("checkpoint"),
        cause: io::Error::new(io::ErrorKind::InvalidData, cause),
    }
}
