//! Protobuf by descriptor, as its canonical JSON with the names of the `.proto` file.

use std::io;

use prost_reflect::{DynamicMessage, Kind, MessageDescriptor, SerializeOptions};

use super::wire::{self, Wire};
use crate::rows::Refusal;
use crate::rows::document::Parser;
use crate::rows::limits::{MAX_DECODED_BYTES, too_large};

/// Decoded, each takes some dozens of bytes, where the wire may have spent one.
const MAX_VALUES: usize = 500_000;
const MAX_DEPTH: usize = 64;

pub fn to_json(descriptor: MessageDescriptor, bytes: &[u8]) -> Result<String, Refusal> {
    let name = descriptor.full_name().to_owned();
    let refuse = |cause: &dyn std::fmt::Display| format!("payload: not a {name}: {cause}");
    measure(&descriptor, bytes, 0, &mut 0).map_err(|cause| refuse(&cause))?;
    let message = DynamicMessage::decode(descriptor, bytes).map_err(|error| refuse(&error))?;
    // The wire leaves a zero out. It is a reading all the same, and must not take a column's
    // default.
    let options = SerializeOptions::new()
        .use_proto_field_name(true)
        .stringify_64_bit_integers(false)
        .skip_default_fields(false);
    let mut json = Capped(Vec::new());
    match message.serialize_with_options(&mut serde_json::Serializer::new(&mut json), &options) {
        Err(_) if json.0.len() > MAX_DECODED_BYTES => return Err(too_large()),
        written => written.map_err(|error| refuse(&error))?,
    }
    drop(message);
    // A map's entries come in another order each time, and a row is known by its place in its
    // message.
    let json = String::from_utf8(json.0).map_err(|error| refuse(&error))?;
    let mut parser = Parser::default();
    Ok(parser
        .parse(&json)
        .map_err(|flaw| flaw.explain(&json))?
        .root()
        .sorted_json())
}

/// Fails once it holds more than a decoded message may.
struct Capped(Vec<u8>);

impl io::Write for Capped {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.extend_from_slice(bytes);
        if self.0.len() > MAX_DECODED_BYTES {
            Err(io::ErrorKind::FileTooLarge.into())
        } else {
            Ok(bytes.len())
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Counts the values that decoding would make.
fn measure(
    descriptor: &MessageDescriptor,
    bytes: &[u8],
    depth: usize,
    values: &mut usize,
) -> Result<(), String> {
    if depth > MAX_DEPTH {
        return Err(format!("nested more than {MAX_DEPTH} deep"));
    }
    *values += descriptor.fields().len();
    let (mut any_type, mut any_value) = (None, &[][..]);
    for field in wire::fields(bytes) {
        let (number, value) = field.map_err(|_| "the bytes are malformed or cut short")?;
        let field = u32::try_from(number)
            .ok()
            .and_then(|number| descriptor.get_field(number));
        *values += 1;
        if let (Some(field), Wire::Bytes(inner)) = (field, value) {
            match field.kind() {
                Kind::Message(message) => measure(&message, inner, depth + 1, values)?,
                Kind::String => any_type = Some(inner),
                Kind::Bytes => any_value = inner,
                Kind::Float | Kind::Fixed32 | Kind::Sfixed32 => *values += inner.len() / 4,
                Kind::Double | Kind::Fixed64 | Kind::Sfixed64 => *values += inner.len() / 8,
                _ => *values += inner.iter().filter(|byte| **byte < 0x80).count(),
            }
        }
        if *values > MAX_VALUES {
            return Err(format!("more than {MAX_VALUES} values"));
        }
    }
    // An Any holds another message, which is decoded when it becomes JSON.
    let url = any_type
        .filter(|_| descriptor.full_name() == "google.protobuf.Any")
        .map(String::from_utf8_lossy);
    let held = url.and_then(|url| {
        descriptor
            .parent_pool()
            .get_message_by_name(url.rsplit('/').next()?)
    });
    held.map_or(Ok(()), |held| measure(&held, any_value, depth + 1, values))
}
