//! A frame: one commit group under two checksums.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::group::{Group, Unpacked};
use crate::record::{Identity, Offset, Sequence};
use crate::section::{MAX_SECTION_BYTES, Section};
use crate::segment::Place;

pub(crate) const MAGIC: &[u8; 4] = b"SPFR";
pub(crate) const HEADER_BYTES: usize = 100;

const SOURCE: usize = 0;
const NOTE: usize = 1;
const ENVELOPES: usize = 2;
const PAYLOADS: usize = 3;

/// Where a log ends.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tail {
    /// The offset that the next record will get.
    pub end: Offset,
    /// The payload bytes of all records so far.
    pub payload_bytes: u64,
    /// The newest record, if there ever was one.
    pub last: Identity,
    /// The source of that record.
    pub source: Vec<u8>,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Header {
    body_crc: u32,
    count: u32,
    first_offset: Offset,
    payload_bytes_before: u64,
    first: Identity,
    last: Identity,
    payload_bytes: u32,
    /// The stored and the raw length of each section.
    lengths: [(u32, u32); 4],
}

/// Binds a header to its place, so that bytes left over from another file or position never verify.
pub(crate) fn header_crc(place: Place, fields: &[u8]) -> u32 {
    let mut crc = crc32fast::Hasher::new();
    crc.update(MAGIC);
    crc.update(&place.segment.to_le_bytes());
    crc.update(&place.position.to_le_bytes());
    crc.update(fields);
    crc.finalize()
}

impl Header {
    pub fn parse(bytes: &[u8], place: Place) -> Option<Self> {
        let mut input = bytes.get(..HEADER_BYTES)?.strip_prefix(MAGIC)?;
        if input.get_u32_le() != header_crc(place, input) {
            return None;
        }
        let identity = |input: &mut &[u8]| Identity {
            sequence: Sequence(input.get_u64_le()),
            timestamp_ns: input.get_i64_le(),
        };
        let header = Self {
            body_crc: input.get_u32_le(),
            count: input.get_u32_le(),
            first_offset: Offset(input.get_u64_le()),
            payload_bytes_before: input.get_u64_le(),
            first: identity(&mut input),
            last: identity(&mut input),
            payload_bytes: input.get_u32_le(),
            lengths: std::array::from_fn(|_| (input.get_u32_le(), input.get_u32_le())),
        };
        let is_sane =
            |&(stored, raw): &(u32, u32)| stored <= raw && raw as usize <= MAX_SECTION_BYTES;
        header.lengths.iter().all(is_sane).then_some(header)
    }

    fn write(&self, place: Place, out: &mut Vec<u8>) {
        let mut fields = Vec::with_capacity(HEADER_BYTES);
        fields.put_u32_le(self.body_crc);
        fields.put_u32_le(self.count);
        fields.put_u64_le(self.first_offset.0);
        fields.put_u64_le(self.payload_bytes_before);
        for identity in [self.first, self.last] {
            fields.put_u64_le(identity.sequence.0);
            fields.put_i64_le(identity.timestamp_ns);
        }
        fields.put_u32_le(self.payload_bytes);
        for (stored, raw) in self.lengths {
            fields.put_u32_le(stored);
            fields.put_u32_le(raw);
        }
        out.put_slice(MAGIC);
        out.put_u32_le(header_crc(place, &fields));
        out.put_slice(&fields);
    }

    pub fn body_bytes(&self) -> usize {
        self.lengths
            .iter()
            .map(|&(stored, _)| stored as usize)
            .sum()
    }

    pub fn offsets(&self) -> Range<Offset> {
        self.first_offset..self.first_offset + u64::from(self.count)
    }
}

/// Records that were synced together, still compressed. Cloning it copies no data.
///
/// Beside them it carries two values that the log does not interpret: a *source*, which says where
/// the records came from, and a *note*, which is state that must be durable exactly when they are.
#[derive(Debug, Clone)]
pub struct Frame {
    header: Header,
    sections: [Section; 4],
}

impl Frame {
    /// Compresses `group` into a frame that follows `tail`.
    pub fn pack(group: &Group, source: &[u8], tail: &Tail) -> Result<Self> {
        if group.raw_bytes() > MAX_SECTION_BYTES {
            return Err(Error::TooLarge {
                what: "a group",
                bytes: group.raw_bytes(),
            });
        }
        let header = Header {
            count: group.len() as u32,
            first_offset: tail.end,
            payload_bytes_before: tail.payload_bytes,
            first: if group.is_empty() {
                tail.last
            } else {
                group.first
            },
            last: if group.is_empty() {
                tail.last
            } else {
                group.last
            },
            payload_bytes: group.payload_bytes as u32,
            ..Header::default()
        };
        let source = Section {
            stored: Bytes::copy_from_slice(source),
            raw_length: source.len(),
        };
        let sections = [
            source,
            Section::default(),
            Section::pack(&group.envelopes),
            Section::pack(&group.payloads),
        ];
        Ok(Self { header, sections })
    }

    pub(crate) fn set_note(&mut self, note: &[u8]) {
        self.sections[NOTE] = Section::pack(note);
    }

    pub(crate) fn parse(header: Header, mut body: Bytes) -> Option<Self> {
        (body.len() == header.body_bytes() && crc32fast::hash(&body) == header.body_crc).then(
            || Self {
                sections: header.lengths.map(|(stored, raw)| Section {
                    stored: body.split_to(stored as usize),
                    raw_length: raw as usize,
                }),
                header,
            },
        )
    }

    /// All but its [payloads](Self::stored_payloads), which follow.
    pub(crate) fn write_front(&self, place: Place, out: &mut Vec<u8>) {
        let mut crc = crc32fast::Hasher::new();
        self.sections
            .iter()
            .for_each(|section| crc.update(&section.stored));
        let lengths = self
            .sections
            .each_ref()
            .map(|section| (section.stored.len() as u32, section.raw_length as u32));
        Header {
            body_crc: crc.finalize(),
            lengths,
            ..self.header
        }
        .write(place, out);
        self.sections[..PAYLOADS]
            .iter()
            .for_each(|section| out.put_slice(&section.stored));
    }

    pub(crate) fn stored_payloads(&self) -> &[u8] {
        &self.sections[PAYLOADS].stored
    }

    /// The offsets of its records. A frame that only carries a note has none.
    pub fn offsets(&self) -> Range<Offset> {
        self.header.offsets()
    }

    /// How many records it holds.
    pub fn count(&self) -> u64 {
        self.header.count.into()
    }

    /// Its first record.
    pub fn first(&self) -> Identity {
        self.header.first
    }

    /// Its last record.
    pub fn last(&self) -> Identity {
        self.header.last
    }

    /// The log's total of payload bytes before and after this frame.
    pub fn payload_bytes(&self) -> Range<u64> {
        let before = self.header.payload_bytes_before;
        before..before.saturating_add(self.header.payload_bytes.into())
    }

    /// What it takes on disk.
    pub fn stored_bytes(&self) -> usize {
        HEADER_BYTES
            + self
                .sections
                .iter()
                .map(|section| section.stored.len())
                .sum::<usize>()
    }

    /// Where its records came from.
    pub fn source(&self) -> &[u8] {
        &self.sections[SOURCE].stored
    }

    /// Its note, if it has one.
    pub fn note(&self) -> Option<Bytes> {
        self.sections[NOTE].unpack().filter(|note| !note.is_empty())
    }

    /// The end of a log whose last frame this is.
    pub fn tail(&self) -> Tail {
        Tail {
            end: self.offsets().end,
            payload_bytes: self.payload_bytes().end,
            last: self.last(),
            source: self.source().to_vec(),
        }
    }

    /// One zstd frame that holds each payload behind its LEB128 length, if they are stored
    /// compressed.
    pub fn packed_payloads(&self) -> Option<Bytes> {
        let payloads = &self.sections[PAYLOADS];
        payloads.is_compressed().then(|| payloads.stored.clone())
    }

    /// Each payload behind its LEB128 length, if they did not compress and so are stored as they
    /// are.
    pub fn plain_payloads(&self) -> Option<Bytes> {
        let payloads = &self.sections[PAYLOADS];
        (!payloads.is_compressed()).then(|| payloads.stored.clone())
    }

    /// Decompresses its records. `None` if they are malformed in spite of the checksum.
    pub fn unpack(&self) -> Option<Unpacked> {
        self.unpack_with(Some(self.sections[PAYLOADS].unpack()?))
    }

    /// Like [`Frame::unpack`], but leaves the payloads out, which saves most of the work.
    pub fn unpack_envelopes(&self) -> Option<Unpacked> {
        self.unpack_with(None)
    }

    fn unpack_with(&self, payloads: Option<Bytes>) -> Option<Unpacked> {
        let unpacked = Unpacked {
            first: self.first(),
            envelopes: self.sections[ENVELOPES].unpack()?,
            payloads,
        };
        (unpacked.records().count() as u64 == self.count()).then_some(unpacked)
    }
}
