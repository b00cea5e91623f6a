//! Fuzz targets for payloads in each format, on their way into columns of every kind of type.

use prost_reflect::prost::Message;
use prost_reflect::prost_types::field_descriptor_proto::{Label, Type};
use prost_reflect::prost_types::{
    DescriptorProto, FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet, MessageOptions,
};
use spool_wal::Record;
use spool_wal::fuzz::Target;

use super::{Conversion, Converter, Field, Sieve, Take, guess};
use crate::config::{Decode, DropRule, Format, Schema};

const TYPES: [&str; 16] = [
    "Int8",
    "Nullable(UInt256)",
    "Decimal(20, 3)",
    "Float32",
    "String",
    "FixedString(2)",
    "Enum8('a' = 1)",
    "UUID",
    "IPv6",
    "Date",
    "DateTime64(9, 'Europe/Berlin')",
    "Array(Nullable(Int8))",
    "Map(String, Tuple(a Bool))",
    "Polygon",
    "JSON(a.b UInt8)",
    "Variant(Array(String), DateTime, Int64)",
];

fn convert(format: Format, split: &[&str], payload: &[u8]) {
    let decode = Decode {
        format,
        split: split.iter().map(|key| (*key).to_owned()).collect(),
        ..Decode::default()
    };
    let rule = DropRule::Field {
        path: decode.split.clone(),
        equals: "1.5".into(),
    };
    let mut sieve = Sieve::new(&decode, &[rule]);
    assert_eq!(
        sieve.sift(b"a", payload),
        sieve.sift(b"a", payload),
        "a retry would make other rows"
    );
    for type_name in TYPES {
        let (name, take) = ("a.b".to_owned(), Take::Path(decode.split.clone()));
        let column = Some(name.clone());
        let field = Field {
            name,
            column,
            type_name: type_name.into(),
            take,
            typed_path: None,
            missing_flag: None,
        };
        let conversion = Conversion {
            decode: decode.clone(),
            fields: vec![field],
            server_zone: "UTC".into(),
        };
        let mut converter = Converter::new(&conversion).expect("each type can be read");
        if converter
            .push(
                &Record {
                    payload,
                    ..Record::default()
                },
                None,
                0,
                &mut Vec::new(),
            )
            .is_err()
        {
            assert!(
                converter.streams().all(|stream| stream.is_empty()),
                "a refused message has left bytes"
            );
        }
    }
}

pub const JSON: Target = Target {
    samples: || {
        let times =
            r#"["2026-10-25T02:30:00.5+01:00", "2026/03/29 02:30", 1.7726e18, "3.4.26", -365]"#;
        let others = r#"["0b9e3c52-77aa-4d10-9f00-5a1c2e3d4f60", "192.0.2.1", "\u00e9\n", true, null, -1.50e-1]"#;
        [
            times,
            others,
            r#"{"m":{"k":{"a":1}},"p":[[[1,2]]],"j":{"a":{"b":3}}}"#,
        ]
        .map(Vec::from)
        .into()
    },
    run: |bytes| {
        convert(Format::Ndjson, &["*"], bytes);
        guess(&[("a.NDATA", bytes)]);
    },
};

pub const INFLUX: Target = Target {
    samples: || {
        vec![
            b"# c\ncpu\\ 1,a=b\\,c v=1i,w=2u,x=-1.5e3,y=\"q\\\"\n\",z=t 1772600767\r\nm v=1"
                .to_vec(),
        ]
    },
    run: |bytes| {
        convert(
            Format::Influx {
                tick_ns: 1_000_000_000,
            },
            &["fields", "*"],
            bytes,
        )
    },
};

pub const SPARKPLUG: Target = Target {
    samples: || {
        let scalar = b"\x08\x01\x12\x08\x0a\x01a\x20\x01\x50\xff\x01\x18\x02";
        let array = b"\x12\x0a\x20\x20\x82\x01\x05\x03\0\0\0\xa0";
        let data_set = b"\x12\x10\x20\x10\x8a\x01\x0b\x12\x01c\x18\x02\x22\x04\x0a\x02\x08\x07";
        let template =
            b"\x12\x12\x92\x01\x06\x12\x04\x20\x0b\x70\x01\x4a\x07\x0a\x01q\x12\x02\x18\x05";
        vec![
            scalar.to_vec(),
            array.to_vec(),
            data_set.to_vec(),
            template.to_vec(),
        ]
    },
    run: |bytes| convert(Format::SparkplugB, &["metrics", "*", "*"], bytes),
};

pub const PROTOBUF: Target = Target {
    samples: || vec![b"\x0a\x01a\x12\x02\x01\x03\x1a\x05\x0a\x03b\xc3\xa9".to_vec()],
    run: |bytes| {
        static FORMAT: std::sync::LazyLock<Format> = std::sync::LazyLock::new(reading_format);
        convert(FORMAT.clone(), &["*"], bytes);
    },
};

/// `message Reading { string tool_name = 1; repeated sint64 loads = 2; Reading inner = 3;
/// map<string, sint64> levels = 4; }`
pub fn reading_format() -> Format {
    let field = |name: &str, number, kind: Type, label: Label| FieldDescriptorProto {
        name: Some(name.to_owned()),
        number: Some(number),
        r#type: Some(kind.into()),
        label: Some(label.into()),
        type_name: (kind == Type::Message).then(|| ".Reading".to_owned()),
        ..Default::default()
    };
    let entry = DescriptorProto {
        name: Some("LevelsEntry".to_owned()),
        field: vec![
            field("key", 1, Type::String, Label::Optional),
            field("value", 2, Type::Sint64, Label::Optional),
        ],
        options: Some(MessageOptions {
            map_entry: Some(true),
            ..Default::default()
        }),
        ..Default::default()
    };
    let type_name = Some(".Reading.LevelsEntry".to_owned());
    let field = vec![
        field("tool_name", 1, Type::String, Label::Optional),
        field("loads", 2, Type::Sint64, Label::Repeated),
        field("inner", 3, Type::Message, Label::Optional),
        FieldDescriptorProto {
            type_name,
            ..field("levels", 4, Type::Message, Label::Repeated)
        },
    ];
    let reading = DescriptorProto {
        name: Some("Reading".to_owned()),
        field,
        nested_type: vec![entry],
        ..Default::default()
    };
    let file = FileDescriptorProto {
        name: Some("reading.proto".to_owned()),
        syntax: Some("proto3".to_owned()),
        message_type: vec![reading],
        ..Default::default()
    };
    Format::Protobuf(
        Schema::new(
            "Reading",
            &FileDescriptorSet { file: vec![file] }.encode_to_vec(),
        )
        .expect("it is whole"),
    )
}
