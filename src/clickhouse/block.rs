//! A batch as one Native block, compressed as it is built.
//!
//! A block is the column count, the row count, and then each column's name, type and values.
//! ClickHouse refuses one that is cut short, where a row format would commit a prefix. It also
//! reads a run of zstd frames as one body, so each column is compressed by itself and the counts go
//! in front at the end.

use std::{io, mem};

use bytes::Bytes;
pub(super) use spool_wal::compress;
use spool_wal::{Frame, put_string, put_varint};

use super::mapping::Input;
use super::row::Row;
use super::values::Encoder;
use crate::rows::{Conversion, Converter, Lack, Refusal};

/// A column's values are compressed once they reach this size.
const STAGING_BYTES: usize = 256 << 10;
/// So that a wide table's columns together stage no more than this, they are compressed sooner.
const ALL_STAGING_BYTES: usize = 4 << 20;
/// A message's rows can take far more than the message. These bound our memory, and the server's.
const FULL_PACKED_BYTES: usize = 8 << 20;
const FULL_PLAIN_BYTES: usize = 48 << 20;

#[derive(Debug, Clone)]
pub struct Block {
    pub rows: usize,
    /// Together they are a run of zstd frames.
    pub chunks: Vec<Bytes>,
    /// For each column that the box has converted.
    pub lacks: Vec<(String, Lack)>,
}

impl Block {
    /// Its size on the wire, in bytes.
    pub fn len(&self) -> usize {
        self.chunks.iter().map(Bytes::len).sum()
    }
}

pub struct BlockBuilder {
    /// Each field's name, and its place in `columns`.
    fields: Vec<(String, usize)>,
    /// One for each input, however many fields hold it.
    columns: Vec<Column>,
    rows: usize,
    encoder: Encoder,
    converter: Converter,
    /// What has been compressed of each of the converter's streams.
    converted: Vec<Vec<Bytes>>,
    /// Those of the message in hand.
    items: Vec<u32>,
    /// What [`Self::push`] has added, before compression and after.
    plain_bytes: usize,
    packed_bytes: usize,
}

struct Column {
    input: Input,
    rows: usize,
    frames: Vec<Bytes>,
    staged: Vec<u8>,
}

impl BlockBuilder {
    pub fn new(fields: &[(String, Input)], conversion: &Conversion) -> io::Result<Self> {
        let mut columns: Vec<Column> = Vec::new();
        let mut place = |input| {
            columns
                .iter()
                .position(|column| column.input == input)
                .unwrap_or_else(|| {
                    columns.push(Column {
                        input,
                        rows: 0,
                        frames: Vec::new(),
                        staged: Vec::new(),
                    });
                    columns.len() - 1
                })
        };
        let fields = fields
            .iter()
            .map(|(name, input)| (name.clone(), place(*input)))
            .collect();
        let mut converter = Converter::new(conversion).map_err(io::Error::other)?;
        let converted = vec![Vec::new(); converter.streams().count()];
        Ok(Self {
            fields,
            columns,
            rows: 0,
            encoder: Encoder::default(),
            converter,
            converted,
            items: Vec::new(),
            plain_bytes: 0,
            packed_bytes: 0,
        })
    }

    pub fn sent_by(mut self, id: u64) -> Self {
        self.encoder.spool_id = id;
        self
    }

    /// Whether [`Self::push_packed_payloads`] is all that a row needs.
    pub fn payload_only(&self) -> bool {
        self.columns
            .iter()
            .all(|column| column.input == Input::Payload)
    }

    /// Whether each message is one row that is never refused, so that packed payloads can be
    /// pushed.
    pub fn takes_packed_payloads(&self) -> bool {
        self.converter.is_idle()
    }

    /// Adds a message's rows and says how many they are, or else adds none and says why.
    pub fn push(&mut self, row: &Row<'_>) -> io::Result<Result<usize, Refusal>> {
        let envelope_bytes: usize = self.columns.iter().map(|column| column.bytes_of(row)).sum();
        if let Err(refusal) =
            self.converter
                .push(&row.record, row.items, envelope_bytes, &mut self.items)
        {
            return Ok(Err(refusal));
        }
        self.rows += self.items.len();
        self.plain_bytes += self.items.len() * envelope_bytes;
        for column in &mut self.columns {
            let frames = column.frames.len();
            self.items
                .iter()
                .try_for_each(|item| column.push(&mut self.encoder, row, *item))?;
            self.packed_bytes += column.frames[frames..]
                .iter()
                .map(Bytes::len)
                .sum::<usize>();
        }
        self.compress_converted(
            STAGING_BYTES.min(ALL_STAGING_BYTES / self.converted.len().max(1)),
        )?;
        Ok(Ok(self.items.len()))
    }

    /// Whether it should take no further message.
    pub fn is_full(&self) -> bool {
        let has_reached_limit =
            self.packed_bytes >= FULL_PACKED_BYTES || self.plain_bytes >= FULL_PLAIN_BYTES;
        has_reached_limit && !self.takes_packed_payloads()
    }

    fn compress_converted(&mut self, least_bytes: usize) -> io::Result<()> {
        for (staged, frames) in self.converter.streams().zip(&mut self.converted) {
            if staged.len() >= least_bytes {
                for piece in staged.chunks(2 * STAGING_BYTES) {
                    let frame = compress(piece)?;
                    self.plain_bytes += piece.len();
                    self.packed_bytes += frame.len();
                    frames.push(frame);
                }
                staged.clear();
                staged.shrink_to(2 * least_bytes);
            }
        }
        Ok(())
    }

    /// Adds a frame's rows with their payloads as they lie on disk, where they are Native strings
    /// already. Unless [`Self::payload_only`], each must also be given to
    /// [`Self::push_without_payload`].
    pub fn push_packed_payloads(&mut self, frame: &Frame) -> io::Result<()> {
        let rows = frame.count() as usize;
        self.rows += rows;
        if let Some(column) = self
            .columns
            .iter_mut()
            .find(|column| column.input == Input::Payload)
            && rows > 0
        {
            column.flush()?;
            column.frames.extend(frame.packed_payloads());
            column
                .frames
                .extend(frame.plain_payloads().iter().flat_map(uncompressed_frame));
            column.rows += rows;
        }
        Ok(())
    }

    pub fn push_without_payload(&mut self, row: &Row<'_>) -> io::Result<()> {
        let mut others = self
            .columns
            .iter_mut()
            .filter(|column| column.input != Input::Payload);
        others.try_for_each(|column| column.push(&mut self.encoder, row, 0))
    }

    /// Adds the rows of a builder for the same statement.
    pub fn append(&mut self, mut later: Self) -> io::Result<()> {
        self.rows += later.rows;
        for (ours, theirs) in self.columns.iter_mut().zip(&mut later.columns) {
            ours.flush()?;
            theirs.flush()?;
            ours.rows += theirs.rows;
            ours.frames.append(&mut theirs.frames);
        }
        self.compress_converted(1)?;
        later.compress_converted(1)?;
        let streams = self.converted.iter_mut().zip(later.converted);
        for ((ours, theirs), elements) in streams.zip(self.converter.elements()) {
            for frame in theirs {
                ours.push(if elements == 0 {
                    frame
                } else {
                    move_array_ends(&frame, elements)?
                });
            }
        }
        self.converter.count_in(&later.converter);
        Ok(())
    }

    /// It is then ready for another block.
    pub fn finish(&mut self) -> io::Result<Block> {
        self.compress_converted(1)?;
        for column in &mut self.columns {
            // The server would read on into the next column, and might store what it found there.
            if column.rows != self.rows {
                let (name, values, rows) = (column.input.name(), column.rows, self.rows);
                return Err(io::Error::other(format!(
                    "a block of {rows} rows has {values} of {name}"
                )));
            }
            column.flush()?;
        }
        let (mut chunks, mut header) = (Vec::new(), Vec::new());
        put_varint(
            &mut header,
            (self.fields.len() + self.converter.layout().count()) as u64,
        );
        put_varint(&mut header, self.rows as u64);
        for (name, place) in &self.fields {
            let column = &self.columns[*place];
            put_string(&mut header, name.as_bytes());
            put_string(&mut header, column.input.type_name().as_bytes());
            chunks.push(compress(&mem::take(&mut header))?);
            chunks.extend_from_slice(&column.frames);
        }
        for column in self.converter.layout() {
            put_string(&mut header, column.name.as_bytes());
            put_string(&mut header, column.type_name.as_bytes());
            header.extend(column.prefix);
            chunks.push(compress(&mem::take(&mut header))?);
            chunks.extend(
                self.converted[column.streams]
                    .iter_mut()
                    .flat_map(mem::take),
            );
        }
        for column in &mut self.columns {
            (column.rows, column.frames) = (0, Vec::new());
        }
        (self.plain_bytes, self.packed_bytes) = (0, 0);
        Ok(Block {
            rows: mem::take(&mut self.rows),
            chunks,
            lacks: self.converter.restart(),
        })
    }
}

impl Column {
    /// As far as a message can make them many.
    fn bytes_of(&self, row: &Row<'_>) -> usize {
        match self.input {
            Input::Payload => row.record.payload.len(),
            Input::Headers => row.record.headers.len(),
            _ => 0,
        }
    }

    fn push(&mut self, encoder: &mut Encoder, row: &Row<'_>, item: u32) -> io::Result<()> {
        self.rows += 1;
        let payload = row.record.payload;
        if self.input == Input::Payload && payload.len() >= STAGING_BYTES {
            put_varint(&mut self.staged, payload.len() as u64);
            self.flush()?;
            for piece in payload.chunks(STAGING_BYTES) {
                self.frames.push(compress(piece)?);
            }
            return Ok(());
        }
        encoder.put(&mut self.staged, self.input, row, item);
        if self.staged.len() >= STAGING_BYTES {
            self.flush()
        } else {
            Ok(())
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        if !self.staged.is_empty() {
            self.frames.push(compress(&self.staged)?);
            self.staged.clear();
        }
        Ok(())
    }
}

/// An array's end counts the elements from the start of its block, which now has `elements` more
/// before it.
fn move_array_ends(frame: &[u8], elements: u64) -> io::Result<Bytes> {
    let mut ends = zstd::decode_all(frame)?;
    for end in ends.as_chunks_mut().0 {
        *end = (u64::from_le_bytes(*end) + elements).to_le_bytes();
    }
    compress(&ends)
}

/// The pieces of a zstd frame that holds `bytes` as they are, with no copy made. See RFC 8878,
/// 3.1.1.
fn uncompressed_frame(bytes: &Bytes) -> Vec<Bytes> {
    const BLOCK_BYTES: usize = 128 << 10;
    /// The magic number, no optional fields, and a window of one block.
    const HEADER: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd, 0, 7 << 3];
    /// An empty block that is marked as the last.
    const END: &[u8] = &[1, 0, 0];
    let mut pieces = vec![Bytes::from_static(HEADER)];
    for block in bytes.chunks(BLOCK_BYTES) {
        // Three bits of zeros say "not the last" and "raw".
        let block_header = (block.len() << 3).to_le_bytes();
        pieces.push(Bytes::copy_from_slice(&block_header[..3]));
        pieces.push(bytes.slice_ref(block));
    }
    pieces.push(Bytes::from_static(END));
    pieces
}

/// Each column's name and values, as a server would read them. A number is its bytes, low first.
#[cfg(test)]
pub fn decode(block: &Block) -> Vec<(String, Vec<Vec<u8>>)> {
    fn take(rest: &mut &[u8], bytes: usize) -> Vec<u8> {
        rest.split_off(..bytes)
            .expect("the block is whole")
            .to_vec()
    }
    fn count(rest: &mut &[u8]) -> usize {
        let byte = usize::from(*rest.split_off_first().expect("the block is whole"));
        if byte < 0x80 {
            byte
        } else {
            byte & 0x7f | count(rest) << 7
        }
    }
    fn string(rest: &mut &[u8]) -> Vec<u8> {
        let bytes = count(rest);
        take(rest, bytes)
    }

    let bytes = zstd::decode_all(block.chunks.concat().as_slice()).expect("whole zstd frames");
    let rest = &mut bytes.as_slice();
    let (columns, rows) = (count(rest), count(rest));
    let column = |_| {
        let name = String::from_utf8(string(rest)).expect("a name");
        let kind = string(rest);
        let value = |_| match &kind[..] {
            b"String" => string(rest),
            b"UInt32" => take(rest, 4),
            _ => take(rest, 8),
        };
        (name, (0..rows).map(value).collect())
    };
    let columns = (0..columns).map(column).collect();
    assert_eq!((rows, rest.len()), (block.rows, 0));
    columns
}

#[cfg(test)]
mod tests {
    use spool_wal::{Group, Identity, Record, Sequence, Tail};

    use super::*;

    fn row(sequence: u64, payload: &[u8]) -> Row<'_> {
        let identity = Identity {
            sequence: Sequence(sequence),
            timestamp_ns: 0,
        };
        Row::whole(
            "S",
            Record {
                identity,
                payload,
                ..Record::default()
            },
        )
    }

    fn frame(payloads: &[&[u8]]) -> Frame {
        let mut group = Group::default();
        payloads
            .iter()
            .for_each(|payload| group.push(&row(1, payload).record));
        Frame::pack(&group, &[], &Tail::default()).unwrap()
    }

    fn builder(fields: &[(&str, Input)]) -> BlockBuilder {
        let fields = Vec::from_iter(fields.iter().map(|&(name, input)| (name.to_owned(), input)));
        BlockBuilder::new(&fields, &Conversion::default()).unwrap()
    }

    #[test]
    fn payloads_of_every_size_come_back_under_each_of_their_names() {
        let sizes = [
            0,
            127,
            128,
            STAGING_BYTES - 1,
            5,
            STAGING_BYTES,
            3 * STAGING_BYTES + 1,
            0,
        ];
        let payloads: Vec<Vec<u8>> = sizes.iter().map(|&size| vec![size as u8; size]).collect();
        let mut block = builder(&[("raw", Input::Payload), ("copy", Input::Payload)]);
        assert!(block.payload_only());
        for payload in &payloads {
            block.push(&row(1, payload)).unwrap().unwrap();
        }
        let expected = [
            ("raw".to_owned(), payloads.clone()),
            ("copy".to_owned(), payloads),
        ];
        assert!(decode(&block.finish().unwrap()) == expected);
    }

    #[test]
    fn packed_payloads_keep_their_place_among_the_others() {
        let mut block = builder(&[("n", Input::Sequence), ("raw", Input::Payload)]);
        block.push(&row(1, b"a")).unwrap().unwrap();
        block.push_packed_payloads(&frame(&[b"b", b"cc"])).unwrap();
        block.push_without_payload(&row(2, b"")).unwrap();
        block.push_without_payload(&row(3, b"")).unwrap();
        block.push(&row(4, b"d")).unwrap().unwrap();

        let columns = decode(&block.finish().unwrap());
        assert_eq!(columns[0].1, [1u64, 2, 3, 4].map(u64::to_le_bytes));
        assert_eq!(columns[1].1, ["a", "b", "cc", "d"].map(str::as_bytes));
    }

    #[test]
    fn payloads_go_as_they_lie_on_disk_whether_or_not_they_have_compressed() {
        let mut random = fastrand::Rng::with_seed(1);
        // With its length, the second fills one zstd block exactly.
        for size in [1000, (128 << 10) - 3, 300_000] {
            let mut noise = vec![0; size];
            random.fill(&mut noise);
            let text = vec![b'a'; size];
            let frames = [frame(&[&noise]), frame(&[&text])];
            let plain = frames[0].plain_payloads().unwrap();
            let mut block = builder(&[("raw", Input::Payload)]);
            frames
                .iter()
                .for_each(|frame| block.push_packed_payloads(frame).unwrap());

            let block = block.finish().unwrap();
            assert!(decode(&block)[0].1 == [noise, text]);
            assert!(
                block
                    .chunks
                    .iter()
                    .any(|chunk| chunk.as_ptr() == plain.as_ptr()),
                "they were copied"
            );
        }
    }

    #[test]
    fn a_block_with_a_short_column_is_never_made() {
        let mut block = builder(&[("raw", Input::Payload), ("n", Input::Sequence)]);
        block.push_packed_payloads(&frame(&[b"b"])).unwrap();
        assert_eq!(
            block.finish().unwrap_err().to_string(),
            "a block of 1 rows has 0 of sequence"
        );
    }
}
