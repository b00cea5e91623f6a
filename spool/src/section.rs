//! The encodings that frames and checkpoints share.

use bincode::config::{Configuration, Limit, LittleEndian, Varint};
use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::compression::{compress, decompress};

/// Twice the largest message that NATS can be configured to take.
pub(crate) const MAX_SECTION_BYTES: usize = 128 << 20;

/// Bytes as stored: one zstd frame if that is shorter than `raw_length`, else the bytes themselves.
#[derive(Debug, Clone, Default)]
pub(crate) struct Section {
    pub stored: Bytes,
    pub raw_length: usize,
}

impl Section {
    pub fn pack(raw: &[u8]) -> Self {
        const TOO_SHORT_TO_SHRINK: usize = 64;
        let compressed = (raw.len() > TOO_SHORT_TO_SHRINK)
            .then(|| compress(raw).ok())
            .flatten()
            .filter(|compressed| compressed.len() < raw.len());
        Self {
            stored: compressed.unwrap_or_else(|| Bytes::copy_from_slice(raw)),
            raw_length: raw.len(),
        }
    }

    pub fn is_compressed(&self) -> bool {
        self.stored.len() < self.raw_length
    }

    pub fn unpack(&self) -> Option<Bytes> {
        let raw = if self.is_compressed() {
            decompress(&self.stored, self.raw_length.min(MAX_SECTION_BYTES)).ok()?
        } else {
            self.stored.clone()
        };
        (raw.len() == self.raw_length).then_some(raw)
    }
}

/// Without the limit, one bad length would abort the process.
pub(crate) const BINCODE: Configuration<LittleEndian, Varint, Limit<{ 8 << 20 }>> =
    bincode::config::standard().with_limit();

/// Encodes a small value for a note, a source or a checkpoint.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    bincode::serde::encode_to_vec(value, BINCODE).expect("plain data encodes into memory")
}

/// The reverse of [`encode`].
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let (value, used) = bincode::serde::decode_from_slice(bytes, BINCODE).ok()?;
    (used == bytes.len()).then_some(value)
}

/// Appends `value` as LEB128, which is also how ClickHouse spells a count.
pub fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

pub(crate) fn take_varint(input: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *input.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// Appends `bytes` behind their length, which is also how ClickHouse spells a String.
pub fn put_string(out: &mut Vec<u8>, bytes: &[u8]) {
    put_varint(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}

pub(crate) fn take_string<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(take_varint(input)?).ok()?;
    input.split_off(..length)
}
