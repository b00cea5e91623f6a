//! Sparkplug B. Its protobuf has only unsigned integers, and a metric's datatype says what they
//! mean.

use std::fmt::{Display, Write};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::wire::{self, Malformed, Wire};
use crate::rows::Refusal;
use crate::rows::document::write_string;
use crate::rows::limits::{MAX_DECODED_BYTES, too_large};

const MAX_DEPTH: usize = 32;

/// By number.
#[rustfmt::skip]
const DATATYPES: [&str; 35] = [
    "Unknown", "Int8", "Int16", "Int32", "Int64", "UInt8", "UInt16", "UInt32", "UInt64", "Float", "Double",
    "Boolean", "String", "DateTime", "Text", "UUID", "DataSet", "Bytes", "File", "Template", "PropertySet",
    "PropertySetList", "Int8Array", "Int16Array", "Int32Array", "Int64Array", "UInt8Array", "UInt16Array",
    "UInt32Array", "UInt64Array", "FloatArray", "DoubleArray", "BooleanArray", "StringArray", "DateTimeArray",
];

/// Every kind of value has six fields for its scalars, in this order: int, long, float, double,
/// boolean and string. These are the numbers of the first.
const METRIC_SCALARS: usize = 10;
const PARAMETER_SCALARS: usize = 3;
const CELL_SCALARS: usize = 1;

type Written = Result<(), Malformed>;

pub fn to_json(bytes: &[u8]) -> Result<String, Refusal> {
    let mut writer = Writer {
        json: String::new(),
        depth: 0,
    };
    match writer.payload(bytes) {
        _ if writer.json.len() > MAX_DECODED_BYTES => Err(too_large()),
        Ok(()) => Ok(writer.json),
        Err(Malformed) => Err("payload: not Sparkplug B".into()),
    }
}

/// A message's fields by number. Of a repeated one it shows the last.
struct Message<'a> {
    bytes: &'a [u8],
    last: [Option<Wire<'a>>; 20],
}

impl<'a> Message<'a> {
    fn read(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut last = [None; 20];
        for field in wire::fields(bytes) {
            let (number, value) = field?;
            if let Some(slot) = usize::try_from(number)
                .ok()
                .and_then(|number| last.get_mut(number))
            {
                *slot = Some(value);
            }
        }
        Ok(Self { bytes, last })
    }

    fn number(&self, field: usize) -> Result<Option<u64>, Malformed> {
        self.last[field]
            .map(|value| {
                if let Wire::Varint(number) = value {
                    Ok(number)
                } else {
                    Err(Malformed)
                }
            })
            .transpose()
    }

    fn bytes(&self, field: usize) -> Result<Option<&'a [u8]>, Malformed> {
        self.last[field].map(bytes_of).transpose()
    }

    fn each(&self, field: u64) -> impl Iterator<Item = Wire<'a>> + use<'a> {
        wire::fields(self.bytes)
            .map_while(Result::ok)
            .filter(move |(number, _)| *number == field)
            .map(|(_, value)| value)
    }
}

fn bytes_of(value: Wire<'_>) -> Result<&[u8], Malformed> {
    if let Wire::Bytes(bytes) = value {
        Ok(bytes)
    } else {
        Err(Malformed)
    }
}

fn name_of(datatype: Option<u64>) -> &'static str {
    datatype
        .and_then(|number| DATATYPES.get(usize::try_from(number).ok()?))
        .unwrap_or(&DATATYPES[0])
}

/// Writes a comma after each value, and takes the last one back at a closing bracket.
struct Writer {
    json: String,
    depth: usize,
}

impl Writer {
    fn payload(&mut self, bytes: &[u8]) -> Written {
        let payload = Message::read(bytes)?;
        let timestamp = payload.number(1)?;
        self.nest('{', |writer| {
            writer.number_as("timestamp", timestamp);
            writer.number_as("seq", payload.number(3)?);
            writer.text_as("uuid", payload.bytes(4)?)?;
            if let Some(body) = payload.bytes(5)? {
                writer
                    .key("body")
                    .text(BASE64_STANDARD.encode(body).as_bytes())?;
            }
            writer
                .key("metrics")
                .list(payload.each(2), |writer, metric| {
                    writer.metric(bytes_of(metric)?, timestamp)
                })
        })?;
        self.json.pop();
        Ok(())
    }

    fn metric(&mut self, bytes: &[u8], payload_timestamp: Option<u64>) -> Written {
        let metric = Message::read(bytes)?;
        let datatype = metric.number(4)?;
        self.nest('{', |writer| {
            writer.text_as("name", metric.bytes(1)?)?;
            writer.number_as("alias", metric.number(2)?);
            writer.number_as("timestamp", metric.number(3)?.or(payload_timestamp));
            writer.datatype(datatype)?;
            writer.flag_as("is_historical", metric.number(5)?);
            writer.flag_as("is_transient", metric.number(6)?);
            if let Some(properties) = metric.bytes(9)? {
                writer.key("properties").properties(properties)?;
            }
            writer.key("value");
            match (
                metric.number(7)?,
                metric.bytes(16)?,
                metric.bytes(17)?,
                metric.bytes(18)?,
            ) {
                (Some(1..), ..) => writer.bare("null"),
                (_, Some(bytes), ..) => writer.packed(bytes, name_of(datatype)),
                (_, _, Some(data_set), _) => writer.data_set(data_set),
                (.., Some(template)) => writer.template(template),
                _ => writer.scalar(&metric, METRIC_SCALARS, name_of(datatype)),
            }
        })
    }

    fn datatype(&mut self, datatype: Option<u64>) -> Written {
        self.number_as("datatype", datatype);
        self.text_as("type", datatype.map(|_| name_of(datatype).as_bytes()))
    }

    fn scalar(&mut self, message: &Message<'_>, first_field: usize, datatype: &str) -> Written {
        let mut scalars = message.last[first_field..first_field + 6]
            .iter()
            .enumerate();
        match scalars.find_map(|(index, value)| Some((index, (*value)?))) {
            None => self.bare("null"),
            Some((0, Wire::Varint(int))) if datatype != "Int64" => {
                self.integer(u64::from(int as u32), datatype)
            }
            Some((0, Wire::Varint(int))) => self.bare(int as i32),
            Some((1, Wire::Varint(long))) => self.integer(long, datatype),
            Some((2, Wire::Fixed32(bits))) => self.float(f32::from_bits(bits)),
            Some((3, Wire::Fixed64(bits))) => self.float(f64::from_bits(bits)),
            Some((4, Wire::Varint(flag))) => self.bare(flag != 0),
            Some((5, Wire::Bytes(text))) => self.text(text),
            _ => Err(Malformed),
        }
    }

    /// Some writers extend a negative number's sign to 32 bits, and some do not.
    fn integer(&mut self, bits: u64, datatype: &str) -> Written {
        match datatype {
            "Int8" => self.bare(bits as i8),
            "Int16" => self.bare(bits as i16),
            "Int32" => self.bare(bits as i32),
            "Int64" | "DateTime" => self.bare(bits as i64),
            _ => self.bare(bits),
        }
    }

    /// An array's elements lie in bytes, low byte first.
    fn packed(&mut self, bytes: &[u8], datatype: &str) -> Written {
        let element = datatype.strip_suffix("Array").unwrap_or_default();
        let width = match element {
            "Int8" | "UInt8" => 1,
            "Int16" | "UInt16" => 2,
            "Int32" | "UInt32" | "Float" => 4,
            "Int64" | "UInt64" | "Double" | "DateTime" => 8,
            "String" => {
                let strings = bytes.split_inclusive(|byte| *byte == 0);
                return self.list(strings, |writer, text| {
                    writer.text(text.strip_suffix(b"\0").unwrap_or(text))
                });
            }
            "Boolean" => {
                let (count, bits) = bytes.split_first_chunk().ok_or(Malformed)?;
                return self.list(0..u32::from_le_bytes(*count) as usize, |writer, index| {
                    writer.bare(bits.get(index / 8).ok_or(Malformed)? << (index % 8) >= 0x80)
                });
            }
            _ => return self.text(BASE64_STANDARD.encode(bytes).as_bytes()),
        };
        self.list(bytes.chunks(width), |writer, chunk| {
            let bits = chunk
                .iter()
                .rev()
                .fold(0, |bits, byte| bits << 8 | u64::from(*byte));
            match element {
                _ if chunk.len() < width => Err(Malformed),
                "Float" => writer.float(f32::from_bits(bits as u32)),
                "Double" => writer.float(f64::from_bits(bits)),
                _ => writer.integer(bits, element),
            }
        })
    }

    fn data_set(&mut self, bytes: &[u8]) -> Written {
        let (data_set, mut types) = (Message::read(bytes)?, Vec::<u8>::new());
        let mut add_type = |number: u64| types.push(number.try_into().unwrap_or(0));
        for value in data_set.each(3) {
            match value {
                Wire::Varint(number) => add_type(number),
                Wire::Bytes(mut packed) => {
                    std::iter::from_fn(|| wire::varint(&mut packed)).for_each(&mut add_type)
                }
                _ => return Err(Malformed),
            }
        }
        let type_at = |column: usize| name_of(types.get(column).map(|number| u64::from(*number)));
        self.nest('{', |writer| {
            writer
                .key("columns")
                .list(data_set.each(2), |writer, name| {
                    writer.text(bytes_of(name)?)
                })?;
            writer.key("types").list(0..types.len(), |writer, column| {
                writer.text(type_at(column).as_bytes())
            })?;
            writer.key("rows").list(data_set.each(4), |writer, row| {
                writer.list(
                    Message::read(bytes_of(row)?)?.each(1).enumerate(),
                    |writer, (column, cell)| {
                        writer.scalar(
                            &Message::read(bytes_of(cell)?)?,
                            CELL_SCALARS,
                            type_at(column),
                        )
                    },
                )
            })
        })
    }

    fn template(&mut self, bytes: &[u8]) -> Written {
        let template = Message::read(bytes)?;
        self.nest('{', |writer| {
            writer.text_as("version", template.bytes(1)?)?;
            writer.text_as("template_ref", template.bytes(4)?)?;
            writer.flag_as("is_definition", template.number(5)?);
            writer
                .key("metrics")
                .list(template.each(2), |writer, metric| {
                    writer.metric(bytes_of(metric)?, None)
                })?;
            writer
                .key("parameters")
                .list(template.each(3), |writer, parameter| {
                    let parameter = Message::read(bytes_of(parameter)?)?;
                    let datatype = parameter.number(2)?;
                    writer.nest('{', |writer| {
                        writer.text_as("name", parameter.bytes(1)?)?;
                        writer.datatype(datatype)?;
                        writer
                            .key("value")
                            .scalar(&parameter, PARAMETER_SCALARS, name_of(datatype))
                    })
                })
        })
    }

    fn properties(&mut self, bytes: &[u8]) -> Written {
        let set = Message::read(bytes)?;
        self.nest('{', |writer| {
            set.each(1).zip(set.each(2)).try_for_each(|(key, value)| {
                let value = Message::read(bytes_of(value)?)?;
                writer.key(str::from_utf8(bytes_of(key)?).map_err(|_| Malformed)?);
                match (value.bytes(9)?, value.bytes(10)?) {
                    (Some(set), _) => writer.properties(set),
                    (_, Some(sets)) => writer.list(Message::read(sets)?.each(1), |writer, set| {
                        writer.properties(bytes_of(set)?)
                    }),
                    _ => writer.scalar(&value, PARAMETER_SCALARS, name_of(value.number(1)?)),
                }
            })
        })
    }

    fn list<T>(
        &mut self,
        mut items: impl Iterator<Item = T>,
        write: impl Fn(&mut Self, T) -> Written,
    ) -> Written {
        self.nest('[', |writer| items.try_for_each(|item| write(writer, item)))
    }

    fn nest(&mut self, bracket: char, inside: impl FnOnce(&mut Self) -> Written) -> Written {
        if self.depth >= MAX_DEPTH {
            return Err(Malformed);
        }
        self.json.push(bracket);
        self.depth += 1;
        inside(self)?;
        self.depth -= 1;
        if self.json.ends_with(',') {
            self.json.pop();
        }
        self.bare(if bracket == '[' { ']' } else { '}' })
    }

    fn key(&mut self, key: &str) -> &mut Self {
        write_string(&mut self.json, key);
        self.json.push(':');
        self
    }

    /// Every value ends here, so this is where a message that grows too large is given up.
    fn bare(&mut self, value: impl Display) -> Written {
        let _ = write!(self.json, "{value},");
        if self.json.len() > MAX_DECODED_BYTES {
            Err(Malformed)
        } else {
            Ok(())
        }
    }

    fn text(&mut self, text: &[u8]) -> Written {
        write_string(&mut self.json, str::from_utf8(text).map_err(|_| Malformed)?);
        self.bare("")
    }

    /// JSON has no NaN or infinity, and a column of floats takes them as strings.
    fn float<F: Into<f64> + std::fmt::Debug + Copy>(&mut self, float: F) -> Written {
        let text = format!("{float:?}");
        if float.into().is_finite() {
            self.bare(text)
        } else {
            self.text(text.as_bytes())
        }
    }

    fn text_as(&mut self, key: &str, text: Option<&[u8]>) -> Written {
        text.map_or(Ok(()), |text| self.key(key).text(text))
    }

    fn number_as(&mut self, key: &str, number: Option<u64>) {
        let _ = number.map(|number| self.key(key).bare(number));
    }

    fn flag_as(&mut self, key: &str, flag: Option<u64>) {
        let _ = flag.map(|flag| self.key(key).bare(flag != 0));
    }
}
