//! Records on their way into a frame, and out of one.
//!
//! Payloads are kept apart from the rest of each record. They compress better that way, and their
//! section is a ClickHouse String column as it stands.

use bytes::Bytes;

use crate::record::{Identity, Record, Sequence};
use crate::section::{put_string, put_varint, take_string, take_varint};

/// Records that will be synced together. Its buffers are reused from one group to the next.
#[derive(Debug, Default)]
pub struct Group {
    pub(crate) envelopes: Vec<u8>,
    pub(crate) payloads: Vec<u8>,
    pub(crate) payload_bytes: usize,
    pub(crate) first: Identity,
    pub(crate) last: Identity,
    count: usize,
}

impl Group {
    /// Copies `record` in.
    pub fn push(&mut self, record: &Record<'_>) {
        let Identity {
            sequence,
            timestamp_ns,
        } = record.identity;
        if self.count == 0 {
            (self.first, self.last) = (record.identity, record.identity);
        }
        put_varint(
            &mut self.envelopes,
            sequence.0.wrapping_sub(self.last.sequence.0),
        );
        put_varint(
            &mut self.envelopes,
            timestamp_ns.wrapping_sub(self.last.timestamp_ns) as u64,
        );
        put_string(&mut self.envelopes, record.subject);
        put_string(&mut self.envelopes, record.headers);
        put_string(&mut self.payloads, record.payload);
        self.payload_bytes += record.payload.len();
        self.last = record.identity;
        self.count += 1;
    }

    /// How many records it holds.
    pub fn len(&self) -> usize {
        self.count
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Its size before compression.
    pub fn raw_bytes(&self) -> usize {
        self.envelopes.len() + self.payloads.len()
    }

    /// Its records, in order.
    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        records(self.first, &self.envelopes, Some(&self.payloads))
    }

    /// The same with empty payloads, which spares a walk through most of its memory.
    pub fn envelopes(&self) -> impl Iterator<Item = Record<'_>> {
        records(self.first, &self.envelopes, None)
    }

    /// Empties it for the next group.
    pub fn clear(&mut self) {
        self.envelopes.clear();
        self.payloads.clear();
        (self.first, self.last, self.payload_bytes, self.count) = Default::default();
    }
}

/// A frame's records, decompressed.
#[derive(Debug, Clone)]
pub struct Unpacked {
    pub(crate) first: Identity,
    pub(crate) envelopes: Bytes,
    pub(crate) payloads: Option<Bytes>,
}

impl Unpacked {
    /// The records, in order. Their payloads are empty unless those were unpacked too.
    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        records(self.first, &self.envelopes, self.payloads.as_deref())
    }
}

fn records<'a>(
    mut identity: Identity,
    mut envelopes: &'a [u8],
    mut payloads: Option<&'a [u8]>,
) -> impl Iterator<Item = Record<'a>> {
    std::iter::from_fn(move || {
        identity = Identity {
            sequence: Sequence(
                identity
                    .sequence
                    .0
                    .wrapping_add(take_varint(&mut envelopes)?),
            ),
            timestamp_ns: identity
                .timestamp_ns
                .wrapping_add(take_varint(&mut envelopes)? as i64),
        };
        Some(Record {
            identity,
            subject: take_string(&mut envelopes)?,
            headers: take_string(&mut envelopes)?,
            payload: match &mut payloads {
                Some(payloads) => take_string(payloads)?,
                None => &[],
            },
        })
    })
}
