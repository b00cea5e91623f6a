//! Takes a message apart: decompresses it, reads its format, and splits its documents into rows.

use std::borrow::Cow;
use std::io::{self, Read};

use prost_reflect::MessageDescriptor;
use zstd::zstd_safe::{DCtx, ResetDirective};

use super::document::{Kind, Parser, Value};
use super::formats::{influx, protobuf, sparkplug};
use super::limits::{MAX_DECODED_BYTES, too_large};
use super::path::{Key, Level, Place, Step};
use super::{Refusal, refusal};
use crate::config::{Compression, Decode, EACH, Format};

const MAX_ROWS: u32 = 100_000;

pub struct Decoder {
    decode: Decode,
    split: Vec<Step>,
    descriptor: Option<Result<MessageDescriptor, String>>,
    zstd: Option<DCtx<'static>>,
    parser: Parser,
}

impl Decoder {
    pub fn new(decode: &Decode) -> Self {
        let descriptor = match &decode.format {
            Format::Protobuf(schema) => Some(schema.descriptor()),
            _ => None,
        };
        let split = decode.split.iter().map(|key| Step::new(key)).collect();
        Self {
            decode: decode.clone(),
            split,
            descriptor,
            zstd: None,
            parser: Parser::default(),
        }
    }

    /// Visits each row of a message, in the order of their items, until one is refused.
    pub fn each_row(
        &mut self,
        payload: &[u8],
        visit: &mut dyn FnMut(&Place<'_, '_>) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let plain = self.decompress(payload)?;
        let json = self.as_json(&plain)?;
        let mut walk = Walk {
            split: &self.split,
            next_item: 0,
            visit,
        };
        if !self.decode.format.has_lines() {
            return walk.document(&mut self.parser, &json);
        }
        let lines = json.lines().map(|line| line.trim_start_matches('\u{feff}'));
        lines
            .filter(|line| !line.trim_ascii().is_empty())
            .try_for_each(|line| walk.document(&mut self.parser, line))
    }

    fn decompress<'a>(&mut self, payload: &'a [u8]) -> Result<Cow<'a, [u8]>, Refusal> {
        let (compression, mut rest, mut plain) = (self.decode.compression, payload, Vec::new());
        loop {
            let room = (MAX_DECODED_BYTES + 1 - plain.len()) as u64;
            let read = match compression {
                Compression::None => return Ok(payload.into()),
                Compression::Gzip => flate2::bufread::GzDecoder::new(&mut rest)
                    .take(room)
                    .read_to_end(&mut plain),
                Compression::Zstd => self.read_zstd_frame(&mut rest, room, &mut plain),
            };
            read.map_err(|error| format!("payload: not {}: {error}", compression.name()))?;
            if plain.len() > MAX_DECODED_BYTES {
                return Err(too_large());
            }
            if rest
                .iter()
                .all(|byte| *byte == 0 || byte.is_ascii_whitespace())
            {
                return Ok(plain.into());
            }
        }
    }

    fn read_zstd_frame(
        &mut self,
        rest: &mut &[u8],
        room: u64,
        plain: &mut Vec<u8>,
    ) -> io::Result<usize> {
        let context = self.zstd.get_or_insert_with(DCtx::create);
        // The last message may have left it in the middle of a frame.
        let _ = context.reset(ResetDirective::SessionOnly);
        zstd::Decoder::with_context(rest, context)
            .single_frame()
            .take(room)
            .read_to_end(plain)
    }

    /// One document, or one on each line.
    fn as_json<'a>(&self, plain: &'a [u8]) -> Result<Cow<'a, str>, Refusal> {
        Ok(match (&self.decode.format, &self.descriptor) {
            (_, Some(descriptor)) => protobuf::to_json(descriptor.clone()?, plain)?.into(),
            (Format::SparkplugB, _) => sparkplug::to_json(plain)?.into(),
            (Format::Influx { tick_ns }, _) => {
                influx::to_json(&text(plain, "line protocol")?, *tick_ns)?.into()
            }
            _ => text(plain, "JSON")?,
        })
    }
}

/// Without a byte-order mark, and without the zero byte that ends a string in C.
fn text<'a>(bytes: &'a [u8], format: &str) -> Result<Cow<'a, str>, Refusal> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        return Err(refusal(&format!("payload: not {format} in UTF-8"), &text));
    }
    let end = ['\0', ' ', '\r', '\n', '\t'];
    Ok(match text {
        Cow::Borrowed(text) => text.trim_end_matches(end).into(),
        Cow::Owned(text) => text.trim_end_matches(end).to_owned().into(),
    })
}

struct Walk<'w> {
    split: &'w [Step],
    next_item: u32,
    visit: &'w mut dyn FnMut(&Place<'_, '_>) -> Result<(), Refusal>,
}

impl Walk<'_> {
    fn document(&mut self, parser: &mut Parser, text: &str) -> Result<(), Refusal> {
        let document = parser.parse(text).map_err(|flaw| flaw.explain(text))?;
        let root = Level {
            key: Key::Index(0),
            value: document.root(),
        };
        let Some(first) = self.split.first() else {
            return self.row(&[root]);
        };
        demand_container(root.value, first.key == EACH || first.index.is_some())?;
        self.descend(&mut vec![root])
    }

    fn descend<'a>(&mut self, levels: &mut Vec<Level<'a>>) -> Result<(), Refusal> {
        let (split, value) = (self.split, levels[levels.len() - 1].value);
        let Some(step) = split.get(levels.len() - 1) else {
            return self.row(levels);
        };
        let mut enter = |key, value| {
            levels.push(Level { key, value });
            let walked = self.descend(levels);
            levels.pop();
            walked
        };
        match value.kind() {
            Kind::Null => Ok(()),
            Kind::Array if step.key == EACH => value
                .children()
                .enumerate()
                .try_for_each(|(index, element)| enter(Key::Index(index), element)),
            Kind::Object if step.key == EACH => value
                .members()
                .try_for_each(|(name, member)| enter(Key::Name(name), member)),
            _ if step.fits(value) => step
                .take(value)
                .map_or(Ok(()), |next| enter(Key::Index(0), next)),
            // It may hold readings, and to count it as empty would drop them in silence.
            _ => Err(refusal(
                &format!("payload: decode.split cannot take {:?} from this", step.key),
                &value.json(),
            )),
        }
    }

    fn row(&mut self, levels: &[Level<'_>]) -> Result<(), Refusal> {
        if self.next_item >= MAX_ROWS {
            return Err(format!("payload: makes more than {MAX_ROWS} rows"));
        }
        self.next_item += 1;
        (self.visit)(&Place {
            item: self.next_item - 1,
            levels,
        })
    }
}

/// Otherwise an array of readings, or a bare number, would be stored as one row of defaults.
pub fn demand_container(root: Value<'_>, may_be_array: bool) -> Result<(), Refusal> {
    match root.kind() {
        Kind::Object => Ok(()),
        Kind::Array if may_be_array => Ok(()),
        _ if may_be_array => Err(refusal(
            "payload: not a JSON object or array",
            root.document_text(),
        )),
        _ => Err(refusal("payload: not a JSON object", root.document_text())),
    }
}
