//! Fills a table's columns from messages. A message gives all of its rows, or a refusal and none.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use spool_wal::Record;

use super::decode::demand_container;
use super::document::Kind;
use super::limits::MAX_DECODED_BYTES;
use super::path::{Found, Key, Path, Place, Step};
use super::scalar::Clocks;
use super::types::{Shape, Type};
use super::write::{self, Mark, Stream};
use super::{Decoder, Refusal};
use crate::config::Decode;

/// All that decides what a message becomes. A plan stores it, so that a retry makes the same rows.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conversion {
    pub decode: Decode,
    pub fields: Vec<Field>,
    pub server_zone: String,
}

/// A column of the block.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Field {
    pub name: String,
    /// The table's column that it fills. `None` if only SQL reads it.
    pub column: Option<String>,
    pub type_name: String,
    pub take: Take,
    /// It holds this typed path of the JSON column's value.
    pub typed_path: Option<String>,
    /// The name of a second column, which is 1 where the value is missing.
    pub missing_flag: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Take {
    Path(Vec<String>),
    ByName(String),
    /// The index or key of the element after so many steps of `decode.split`.
    Key(usize),
    Constant(String),
    Header(String),
    /// From 1, or from -1 for the last.
    SubjectToken(i32),
}

/// In how many rows a column's field was missing or null.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Lack {
    pub rows: u64,
    /// In so many of them the path ran into a value of another shape.
    pub wrong_shape_rows: u64,
}

pub struct Converter {
    decoder: Decoder,
    reads_payload: bool,
    makes_many_rows: bool,
    /// Whether a document must be an object, and whether an array would do too.
    container: Option<bool>,
    columns: Vec<Column>,
    streams: Vec<Stream>,
    lacks: Vec<Lack>,
    /// Where the last two stood before the message in hand.
    before: (Mark, Vec<Lack>),
}

struct Column {
    field: Field,
    kind: Type,
    /// The first that finds something counts.
    paths: Vec<Path>,
    clocks: Clocks,
    /// Its flag has the stream after these.
    streams: Range<usize>,
}

/// A column as the block has it.
pub struct Layout<'a> {
    pub name: &'a str,
    pub type_name: &'a str,
    /// Stands before its streams.
    pub prefix: Vec<u8>,
    pub streams: Range<usize>,
}

impl Field {
    /// The paths that it tries, in full.
    pub fn paths(&self, decode: &Decode) -> Vec<Vec<String>> {
        self.compile(decode)
            .iter()
            .map(|path| path.keys(&decode.split))
            .collect()
    }

    fn compile(&self, decode: &Decode) -> Vec<Path> {
        match &self.take {
            Take::Path(keys) => vec![Path::new(keys, &decode.split)],
            Take::ByName(name) => Path::by_name(name, &decode.split),
            _ => Vec::new(),
        }
    }

    fn first_key(&self) -> Option<&String> {
        match &self.take {
            Take::Path(keys) => keys.first(),
            Take::ByName(name) => Some(name),
            _ => None,
        }
    }
}

impl Converter {
    /// Fails for a type that cannot be read, and for a constant that does not fit its column.
    pub fn new(conversion: &Conversion) -> Result<Self, String> {
        let Conversion {
            decode,
            fields,
            server_zone,
        } = conversion;
        let (mut columns, mut end) = (Vec::new(), 0);
        for field in fields {
            let column = Column::new(field, decode, server_zone, end)?;
            end = column.streams.end + usize::from(field.missing_flag.is_some());
            columns.push(column);
        }
        let mut first_keys = fields.iter().filter_map(Field::first_key).peekable();
        // A split makes its own demand.
        let container = (first_keys.peek().is_some() && decode.split.is_empty())
            .then(|| first_keys.any(|key| Step::new(key).index.is_some()));
        Ok(Self {
            decoder: Decoder::new(decode),
            reads_payload: decode.makes_many_rows()
                || columns.iter().any(|column| !column.paths.is_empty()),
            makes_many_rows: decode.makes_many_rows(),
            container,
            streams: std::iter::repeat_with(Stream::default).take(end).collect(),
            lacks: vec![Lack::default(); columns.len()],
            columns,
            before: Default::default(),
        })
    }

    /// Whether each message is one row, of which it fills nothing.
    pub fn is_idle(&self) -> bool {
        self.columns.is_empty() && !self.reads_payload
    }

    /// Adds a message's rows, or only those of `wanted`, which is sorted. Leaves their items in
    /// `items`. Each row also takes `envelope_bytes` elsewhere in the block.
    pub fn push(
        &mut self,
        record: &Record<'_>,
        wanted: Option<&[u32]>,
        envelope_bytes: usize,
        items: &mut Vec<u32>,
    ) -> Result<(), Refusal> {
        let Self {
            decoder,
            columns,
            streams,
            lacks,
            before: (mark, lacks_before),
            ..
        } = self;
        mark.set(streams);
        lacks_before.clone_from(lacks);
        items.clear();
        let mut add_row = |place: &Place<'_, '_>| {
            if wanted.is_some_and(|wanted| wanted.binary_search(&place.item).is_err()) {
                return Ok(());
            }
            if let Some(may_be_array) = self.container {
                demand_container(place.levels[0].value, may_be_array)?;
            }
            for (column, lack) in columns.iter().zip(lacks.iter_mut()) {
                column
                    .put(streams, lack, record, place)
                    .map_err(|refusal| column.blame(&refusal))?;
            }
            items.push(place.item);
            // What is the same in each row is repeated, so a small message could fill any memory.
            if self.makes_many_rows
                && mark.bytes_since(streams) + items.len() * envelope_bytes > MAX_MADE_BYTES
            {
                let cause = "since each repeats `raw` and whatever else they share";
                return Err(format!(
                    "payload: its rows take more than {} MiB, {cause}",
                    MAX_MADE_BYTES >> 20
                ));
            }
            Ok(())
        };
        let added = match self.reads_payload {
            true => decoder.each_row(record.payload, &mut add_row),
            false => add_row(&Place {
                item: 0,
                levels: &[],
            }),
        };
        if added.is_err() {
            mark.go_back(streams);
            lacks.clone_from(lacks_before);
        }
        added
    }

    pub fn layout(&self) -> impl Iterator<Item = Layout<'_>> {
        self.columns.iter().flat_map(
            |Column {
                 field,
                 kind,
                 streams,
                 ..
             }| {
                let flag = field.missing_flag.as_ref().map(|name| Layout {
                    name,
                    type_name: "UInt8",
                    prefix: Vec::new(),
                    streams: streams.end..streams.end + 1,
                });
                let (name, type_name) = (&field.name, &kind.wire_name);
                [Layout {
                    name,
                    type_name,
                    prefix: kind.prefix(),
                    streams: streams.clone(),
                }]
                .into_iter()
                .chain(flag)
            },
        )
    }

    /// What has been written, and not yet taken away by the caller.
    pub fn streams(&mut self) -> impl Iterator<Item = &mut Vec<u8>> {
        self.streams.iter_mut().map(|stream| &mut stream.bytes)
    }

    /// For each stream that holds where arrays end, the last of those. For the others, 0.
    pub fn elements(&self) -> impl Iterator<Item = u64> {
        self.streams.iter().map(|stream| stream.elements)
    }

    /// Counts what `later` has written as its own. The caller moves the bytes.
    pub fn count_in(&mut self, later: &Self) {
        for (ours, theirs) in self.streams.iter_mut().zip(&later.streams) {
            ours.elements += theirs.elements;
        }
        for (ours, theirs) in self.lacks.iter_mut().zip(&later.lacks) {
            ours.rows += theirs.rows;
            ours.wrong_shape_rows += theirs.wrong_shape_rows;
        }
    }

    /// Begins another block. Returns what each of the table's columns lacked in the last.
    pub fn restart(&mut self) -> Vec<(String, Lack)> {
        self.streams.fill_with(Stream::default);
        let lacks = self
            .columns
            .iter()
            .zip(self.lacks.iter_mut().map(std::mem::take));
        let lacks = lacks.filter(|(column, _)| column.field.typed_path.is_none());
        lacks
            .filter_map(|(column, lack)| Some((column.field.column.clone()?, lack)))
            .collect()
    }
}

const MAX_MADE_BYTES: usize = 2 * MAX_DECODED_BYTES;

impl Column {
    fn new(
        field: &Field,
        decode: &Decode,
        server_zone: &str,
        first_stream: usize,
    ) -> Result<Self, String> {
        let (name, type_name) = (
            field.column.as_ref().unwrap_or(&field.name),
            &field.type_name,
        );
        let paths = field.compile(decode);
        let is_readable = |kind: &Type| !paths.is_empty() || matches!(kind.shape, Shape::Scalar(_));
        let kind = Type::parse(type_name).filter(is_readable).ok_or_else(|| {
            format!(
                "column {name:?} is of type {type_name}, which spool cannot fill from there. \
                 Give it an {{sql: EXPRESSION}} in clickhouse.columns, or leave it out."
            )
        })?;
        let tick_ns = field
            .paths(decode)
            .iter()
            .find_map(|keys| decode.format.tick_ns_at(keys));
        let clocks = Clocks {
            server_zone: server_zone.to_owned(),
            tick_ns,
        };
        let streams = first_stream..first_stream + kind.streams;
        let column = Self {
            field: field.clone(),
            kind,
            paths,
            clocks,
            streams,
        };
        if let Take::Constant(text) = &field.take {
            write::text(
                &mut write::scratch(&column.kind),
                &column.kind,
                text,
                &column.clocks,
            )
            .map_err(|refusal| format!("the value does not fit {}", column.blame(&refusal)))?;
        }
        Ok(column)
    }

    fn blame(&self, refusal: &str) -> Refusal {
        format!(
            "column {:?}: {refusal}",
            self.field.column.as_ref().unwrap_or(&self.field.name)
        )
    }

    fn put(
        &self,
        streams: &mut [Stream],
        lack: &mut Lack,
        record: &Record<'_>,
        place: &Place<'_, '_>,
    ) -> Result<(), Refusal> {
        let own = &mut streams[self.streams.clone()];
        let mut put_text = |text: Option<&[u8]>| match text {
            Some(text) => write::text(
                own,
                &self.kind,
                &String::from_utf8_lossy(text),
                &self.clocks,
            )
            .map(|()| true),
            None => Ok(false),
        };
        let is_written = match &self.field.take {
            Take::Path(_) | Take::ByName(_) => self.put_found(own, lack, place)?,
            Take::Key(level) => match place.levels[*level].key {
                Key::Index(index) => put_text(Some(index.to_string().as_bytes()))?,
                Key::Name(name) => put_text(Some(name.as_bytes()))?,
            },
            Take::Constant(text) => put_text(Some(text.as_bytes()))?,
            Take::Header(name) => put_text(header(record.headers, name))?,
            Take::SubjectToken(position) => put_text(token(record.subject, *position))?,
        };
        if !is_written {
            write::missing(own, &self.kind);
            lack.rows += 1;
        }
        if self.field.missing_flag.is_some() {
            streams[self.streams.end].bytes.push((!is_written).into());
        }
        Ok(())
    }

    /// Returns whether it has found a value.
    fn put_found(
        &self,
        streams: &mut [Stream],
        lack: &mut Lack,
        place: &Place<'_, '_>,
    ) -> Result<bool, Refusal> {
        let mut is_wrong_shape = false;
        for path in &self.paths {
            match (path.find(place), self.nested_element()) {
                (Found::Value(json), _) => {
                    let json = self
                        .field
                        .typed_path
                        .as_ref()
                        .map_or(Some(json), |path| write::typed(json, path));
                    let Some(json) = json.filter(|json| json.kind() != Kind::Null) else {
                        return Ok(false);
                    };
                    return write::value(streams, &self.kind, Some(json), &self.clocks)
                        .map(|()| true);
                }
                (Found::WrongShape(array, steps), Some(element)) if array.kind() == Kind::Array => {
                    return write::gathered(streams, element, array, steps, &self.clocks)
                        .map(|()| true);
                }
                (Found::WrongShape(..), _) => is_wrong_shape = true,
                (Found::Nothing, _) => {}
            }
        }
        lack.wrong_shape_rows += u64::from(is_wrong_shape);
        Ok(false)
    }

    /// The server shows `tools Nested(wear UInt8)` as `tools.wear Array(UInt8)`.
    fn nested_element(&self) -> Option<&Type> {
        let Shape::Array(element) = &self.kind.shape else {
            return None;
        };
        self.field
            .column
            .as_ref()
            .is_some_and(|name| name.contains('.'))
            .then_some(element)
    }
}

/// The first value under `name`, in any case.
fn header<'a>(lines: &'a [u8], name: &str) -> Option<&'a [u8]> {
    lines.split(|byte| *byte == b'\n').find_map(|line| {
        let (ours, rest) = line.split_at_checked(name.len())?;
        rest.strip_prefix(b":")
            .filter(|_| ours.eq_ignore_ascii_case(name.as_bytes()))
            .map(<[u8]>::trim_ascii)
    })
}

fn token(subject: &[u8], position: i32) -> Option<&[u8]> {
    let (mut tokens, skipped) = (
        subject.split(|byte| *byte == b'.'),
        position.unsigned_abs().checked_sub(1)?,
    );
    if position > 0 {
        tokens.nth(skipped as usize)
    } else {
        tokens.nth_back(skipped as usize)
    }
}
