//! The `decode` section.

use super::format::{Compression, Decode, EACH, Format, Schema};
use super::section::Section;
use super::{Error, rows, units};

pub(super) fn read(decode: &Section) -> Result<Decode, Error> {
    let format = decode.parse("format", |text| match units::keyword(text).as_str() {
        "json" => Ok(Some(Format::Json)),
        "ndjson" | "jsonl" => Ok(Some(Format::Ndjson)),
        "influx" => Ok(Some(Format::Influx { tick_ns: 1 })),
        "sparkplugb" => Ok(Some(Format::SparkplugB)),
        "protobuf" => Ok(None),
        _ => Err("write json, ndjson, influx, sparkplug_b or protobuf".into()),
    })?;
    let format = match format.unwrap_or(Some(Format::Json)) {
        Some(Format::Influx { .. }) => Format::Influx {
            tick_ns: decode.parse("precision", tick_ns)?.unwrap_or(1),
        },
        Some(format) => format,
        None => Format::Protobuf(schema(decode)?),
    };
    for (key, owner) in [
        ("precision", "influx"),
        ("descriptor_file", "protobuf"),
        ("message", "protobuf"),
    ] {
        let is_inherited = |field: &_| {
            decode
                .get("format")
                .is_some_and(|format| format.overrides(field))
        };
        if let Some(field) = decode
            .get(key)
            .filter(|field| format.name() != owner && !is_inherited(field))
        {
            return Err(field.error(format!(
                "belongs to format: {owner}; set that, or remove this key"
            )));
        }
    }
    let compression = decode.parse("compression", |text| {
        let all = [Compression::None, Compression::Gzip, Compression::Zstd];
        all.into_iter()
            .find(|one| one.name() == units::keyword(text))
            .ok_or("write none, gzip or zstd".into())
    })?;
    let split = decode.get("split").map(|field| match rows::path(&field)? {
        path if path.last().is_some_and(|key| key == EACH) => Ok(path),
        path => Err(field.error(format!(
            "must end in * for each element, as in {}.*",
            path.join(".")
        ))),
    });
    Ok(Decode {
        format,
        compression: compression.unwrap_or_default(),
        split: split.transpose()?.unwrap_or_default(),
    })
}

fn tick_ns(text: &str) -> Result<i64, String> {
    match text.to_lowercase().as_str() {
        "ns" => Ok(1),
        "us" | "µs" => Ok(1_000),
        "ms" => Ok(1_000_000),
        "s" => Ok(1_000_000_000),
        _ => Err("write ns, us, ms or s".into()),
    }
}

fn schema(decode: &Section) -> Result<Schema, Error> {
    let file = decode.get("descriptor_file").ok_or_else(|| {
        decode.missing(
            "descriptor_file",
            "make one: protoc --include_imports --descriptor_set_out=FILE x.proto",
        )
    })?;
    let message = decode.parse("message", |name| {
        Ok(name.trim_start_matches('.').to_owned())
    })?;
    let message = message
        .ok_or_else(|| decode.missing("message", "write its full name, such as plant.Reading"))?;
    Ok(Schema::unloaded(message, file.path()?))
}
