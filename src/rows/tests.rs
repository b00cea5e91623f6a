//! Formats, splits and limits. `clickhouse::mapping` tests each type against a real server.

use std::io::Write;

use super::fuzz::{PROTOBUF, SPARKPLUG, reading_format};
use super::*;
use crate::config::{Compression, Decode, DropRule, Format};

fn keys(path: &str) -> Vec<String> {
    path.split('.')
        .filter(|key| !key.is_empty())
        .map(str::to_owned)
        .collect()
}

fn decode(format: Format, split: &str) -> Decode {
    Decode {
        format,
        split: keys(split),
        ..Decode::default()
    }
}

/// Each row's element, as JSON.
fn rows(decode: &Decode, payload: impl AsRef<[u8]>) -> Result<Vec<String>, Refusal> {
    let mut rows = Vec::new();
    Decoder::new(decode).each_row(payload.as_ref(), &mut |place| {
        assert_eq!(place.item as usize, rows.len());
        rows.push(place.levels.last().unwrap().value.json());
        Ok(())
    })?;
    Ok(rows)
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn what_editors_and_c_programs_add_is_harmless() {
    let utf16 = Vec::from_iter(
        "\u{feff}{\"a\":1}"
            .encode_utf16()
            .flat_map(u16::to_le_bytes),
    );
    for payload in [
        &b"\xef\xbb\xbf{\"a\":1}"[..],
        b"{\"a\":1}\r\n",
        b" {\"a\" : 1}\n\0",
        &utf16,
    ] {
        for format in [Format::Json, Format::Ndjson] {
            assert_eq!(rows(&decode(format, ""), payload).unwrap(), [r#"{"a":1}"#]);
        }
    }
}

#[test]
fn a_split_takes_each_element_and_member_across_all_lines() {
    let split = decode(Format::Ndjson, "m.*.f.*");
    let payload = "{\"m\":[{\"f\":{\"a\":1,\"b\":2}},{},{\"f\":[3]}]}\n\n{\"m\":null}\n{\"m\":{\"x\":{\"f\":[4]}}}";
    assert_eq!(rows(&split, payload).unwrap(), ["1", "2", "3", "4"]);
    assert_eq!(
        rows(&split, r#"{"m":5}"#).unwrap_err(),
        r#"payload: decode.split cannot take "*" from this: 5"#
    );
    assert_eq!(
        rows(&split, "[1]").unwrap_err(),
        "payload: not a JSON object: [1]"
    );
}

#[test]
fn rows_are_numbered_before_the_rules_drop_any() {
    let rule = DropRule::Field {
        path: keys("m.*.ok"),
        equals: "false".into(),
    };
    let mut sieve = Sieve::new(&decode(Format::Json, "m.*"), &[rule]);
    assert_eq!(
        sieve.sift(b"s", br#"{"m":[{"ok":false},{},{"ok":true}]}"#),
        Kept::Items(vec![1, 2])
    );
    assert_eq!(sieve.sift(b"s", br#"{"m":[{"ok":false}]}"#), Kept::Nothing);
    assert_eq!(sieve.sift(b"s", br#"{"m":[]}"#), Kept::Empty);
    assert_eq!(sieve.sift(b"s", b"{"), Kept::Whole);
}

#[test]
fn compressed_messages_may_have_several_frames_and_a_newline() {
    let zstd: fn(&[u8]) -> Vec<u8> = |bytes| zstd::encode_all(bytes, 1).unwrap();
    for (compression, compress) in [
        (Compression::Gzip, gzip as fn(&[u8]) -> _),
        (Compression::Zstd, zstd),
    ] {
        let decode = Decode {
            compression,
            ..decode(Format::Ndjson, "")
        };
        let whole = [compress(b"1\n"), compress(b"2"), b"\n\0".to_vec()].concat();
        assert_eq!(rows(&decode, &whole).unwrap(), ["1", "2"]);
        for bad in [&whole[..whole.len() - 6], b"{}", b""] {
            assert!(
                rows(&decode, bad)
                    .unwrap_err()
                    .starts_with(&format!("payload: not {}", compression.name()))
            );
        }
        let bomb = compress(&vec![b' '; 17 << 20]);
        assert_eq!(
            rows(&decode, bomb).unwrap_err(),
            "payload: more than 16 MiB once it is decoded"
        );
    }
}

#[test]
fn a_message_past_a_limit_is_refused() {
    let zeros = |count| format!("[{}0]", "0,".repeat(count));
    assert_eq!(
        rows(&Decode::default(), "[".repeat(5000)).unwrap_err(),
        "payload: nested more than 1024 deep"
    );
    assert_eq!(
        rows(&Decode::default(), "[".repeat(1024) + &"]".repeat(1024)).unwrap()[0].len(),
        2048
    );
    assert_eq!(
        rows(&decode(Format::Json, "*"), zeros(100_000)).unwrap_err(),
        "payload: makes more than 100000 rows"
    );
    assert!(
        rows(&Decode::default(), zeros(2_000_000))
            .unwrap_err()
            .contains("more than 2000000 keys and values")
    );

    let conversion = Conversion {
        decode: decode(Format::Json, "*"),
        ..Conversion::default()
    };
    let payload = zeros(99);
    let record = spool_wal::Record {
        payload: payload.as_bytes(),
        ..Default::default()
    };
    let pushed = Converter::new(&conversion)
        .unwrap()
        .push(&record, None, 1 << 20, &mut Vec::new());
    assert!(
        pushed
            .unwrap_err()
            .starts_with("payload: its rows take more than 32 MiB, since each repeats")
    );
}

#[test]
fn line_protocol_gives_a_document_for_each_point() {
    let influx = decode(Format::Influx { tick_ns: 1_000_000 }, "");
    let text = "# oven\r\nkiln\\ 2,cell=a\\,b\\c hot=T,n=007i,u=18446744073709551615u,c=861.50,s=\"a\\\"\n\\n\" -5\r\n\nm v=1";
    assert_eq!(
        rows(&influx, text).unwrap(),
        [
            r#"{"name":"kiln 2","tags":{"cell":"a,b\\c"},"fields":{"hot":true,"n":7,"u":18446744073709551615,"c":861.5,"s":"a\"\n\\n"},"timestamp":-5000000}"#,
            r#"{"name":"m","tags":{},"fields":{"v":1}}"#,
        ]
    );
    let bad = [
        "m",
        "m,a v=1",
        "m,a= v=1",
        "m,a=1,a=2 v=1",
        "m v=",
        "m v=NaN",
        "m v=1.0i",
        "m v=-1u",
        "m v=\"a",
    ];
    for line in bad.into_iter().chain([
        "m v=1 1.5",
        "m v=1 1 1",
        "m v=1 1772600767000000000",
        "m v=\"a\"b",
    ]) {
        assert!(
            rows(&influx, line)
                .unwrap_err()
                .starts_with("payload: not line protocol"),
            "{line}"
        );
    }
}

#[test]
fn sparkplug_values_take_their_sign_and_shape_from_their_datatype() {
    let metrics = (SPARKPLUG.samples)()
        .into_iter()
        .map(|bytes| rows(&decode(Format::SparkplugB, "metrics.*"), bytes));
    assert_eq!(
        metrics.flat_map(Result::unwrap).collect::<Vec<_>>(),
        [
            r#"{"name":"a","timestamp":1,"datatype":1,"type":"Int8","value":-1}"#,
            r#"{"datatype":32,"type":"BooleanArray","value":[true,false,true]}"#,
            r#"{"datatype":16,"type":"DataSet","value":{"columns":["c"],"types":["Int16"],"rows":[[7]]}}"#,
            r#"{"properties":{"q":5},"value":{"metrics":[{"datatype":11,"type":"Boolean","value":true}],"parameters":[]}}"#,
        ]
    );
    assert_eq!(
        rows(&decode(Format::SparkplugB, ""), r#"{"online":true}"#).unwrap_err(),
        "payload: not Sparkplug B"
    );
}

#[test]
fn protobuf_has_the_names_of_its_file_and_the_zeros_that_the_wire_leaves_out() {
    let protobuf = decode(reading_format(), "");
    let stored: Decode = serde_json::from_str(&serde_json::to_string(&protobuf).unwrap()).unwrap();
    assert_eq!(
        rows(&stored, &(PROTOBUF.samples)()[0]).unwrap(),
        [
            r#"{"inner":{"levels":{},"loads":[],"tool_name":"bé"},"levels":{},"loads":[-1,-2],"tool_name":"a"}"#
        ]
    );
    let many = [&b"\x12\x80\x80\x40"[..], &vec![0; 1 << 20]].concat();
    assert_eq!(
        rows(&protobuf, many).unwrap_err(),
        "payload: not a Reading: more than 500000 values"
    );
    let escaped = [&b"\x0a\x80\x80\x80\x02"[..], &vec![1; 4 << 20]].concat();
    assert_eq!(
        rows(&protobuf, escaped).unwrap_err(),
        "payload: more than 16 MiB once it is decoded"
    );
}

#[test]
fn the_entries_of_a_protobuf_map_have_the_same_places_each_time() {
    let entries = (0..20)
        .rev()
        .flat_map(|level| [0x22, 5, 0x0a, 1, b'a' + level, 0x10, 2 * level]);
    let levels = rows(
        &decode(reading_format(), "levels.*"),
        Vec::from_iter(entries),
    )
    .unwrap();
    assert_eq!(
        levels,
        Vec::from_iter((0..20).map(|level| level.to_string()))
    );
}

#[test]
fn what_rows_share_is_found_anew_in_each_element_and_document() {
    let rules = ["m.*.off", "off"].map(|path| DropRule::Field {
        path: keys(path),
        equals: "1".into(),
    });
    let mut sieve = Sieve::new(&decode(Format::Ndjson, "m.*.f.*"), &rules);
    let lines = [
        r#"{"off":0,"m":[{"off":1,"f":[0,1]},{"f":[2,3]}]}"#,
        r#"{"m":[{"f":[4]}],"off":1}"#,
    ];
    assert_eq!(
        sieve.sift(b"s", lines.join("\n").as_bytes()),
        Kept::Items(vec![2, 3])
    );
}

#[test]
fn a_fault_far_into_a_message_is_quoted() {
    let words = rows(&Decode::default(), format!("[{}NaN]", "1,".repeat(500))).unwrap_err();
    assert!(
        words.starts_with("payload: not JSON: near byte 1001: ") && words.ends_with(",NaN]"),
        "{words}"
    );
}

#[test]
fn only_a_batch_that_every_message_has_is_split() {
    let split = |payloads: &[&str]| {
        guess(&Vec::from_iter(
            payloads.iter().map(|payload| ("s", payload.as_bytes())),
        ))
        .decode
        .split
        .join(".")
    };
    let metric = r#"{"name":"oven","tags":{"cell":"a"},"fields":{"c":1},"timestamp":1772600767}"#;
    let batch = format!(r#"{{"metrics":[{metric},{metric}]}}"#);
    assert_eq!(split(&[metric]), "fields.*");
    assert_eq!(split(&[&batch]), "metrics.*.fields.*");
    assert_eq!(split(&[&batch, metric]), "");
    assert_eq!(split(&[r#"[{"a":1},{"a":2}]"#]), "*");
    assert_eq!(
        split(&[r#"{"machine":"a long name, and much else beside","alarms":[{"code":1}]}"#]),
        ""
    );
}
