//! One field into one column, for every type.

use super::*;

/// A type; JSON values with what is stored for each; and JSON values with why each is refused.
type Case = (
    &'static str,
    &'static [(&'static str, &'static str)],
    &'static [(&'static str, &'static str)],
);

fn check(cases: &[Case]) {
    let server = ClickHouse::started();
    for (kind, stored, refused) in cases {
        let table = Table::create(&server, &format!("v {kind}"), &Columns::ByName);
        let payloads: Vec<_> = stored
            .iter()
            .map(|(json, _)| format!(r#"{{"v": {json}}}"#))
            .collect();
        let payloads: Vec<_> = payloads.iter().map(String::as_str).collect();
        let expected: Vec<_> = stored.iter().map(|&(_, text)| text).collect();
        assert_eq!(table.insert(&payloads), Ok(expected.join("\n")), "{kind}");

        for (json, reason) in *refused {
            let result = table.insert(&[payloads[0], &format!(r#"{{"v": {json}}}"#)]);
            let value = json.trim_matches('"');
            let reason = if reason.contains(": ") {
                (*reason).to_owned()
            } else {
                format!("{reason}: {value}")
            };
            assert_eq!(
                result,
                Err(format!(r#"column "v": {reason}"#)),
                "{json} into {kind}"
            );
        }
    }
}

#[test]
#[rustfmt::skip]
fn numbers_are_exact_or_refused() {
    const U8: &str = "not a UInt8";
    const MONEY: &str = "not a Decimal(5, 2)";
    check(&[
        ("UInt8",
         &[("9", "9"), (r#""9""#, "9"), (r#""+007""#, "7"), ("2.55e2", "255"), ("30E-1", "3"), ("4.0", "4"),
           ("-0", "0"), ("true", "1"), ("null", "0")],
         &[("300", U8), ("-1", U8), ("1.5", U8), ("1e999", U8), ("1.00000000000000000001", U8), (r#""""#, U8),
           (r#""9 V""#, U8), ("[1]", U8)]),
        ("Nullable(Int64)",
         &[("-9223372036854775808", "-9223372036854775808"), ("9007199254740993.0", "9007199254740993"),
           ("null", r"\N")],
         &[("9223372036854775808", "not an Int64"), ("18446744073709551617", "not an Int64")]),
        ("UInt256",
         &[("123456789012345678901234567890123456789012", "123456789012345678901234567890123456789012")],
         &[("2e77", "not a UInt256")]),
        ("Decimal(5, 2)",
         &[("999.99", "999.99"), (r#""-0.500""#, "-0.5"), ("1e-2", "0.01"), ("null", "0")],
         &[("1000", MONEY), ("0.001", MONEY), (r#""n/a""#, MONEY)]),
        ("Decimal(38, 18)", &[("12345678901234567890.123456789012345678", "12345678901234567890.123456789012345678")], &[]),
        ("Float64",
         &[("0.30000000000000004", "0.30000000000000004"), (r#""+1.5E3""#, "1500"), (r#""NaN""#, "nan"),
           (r#""-Infinity""#, "-inf"), ("1.7976931348623157e308", "1.7976931348623157e308")],
         &[("1e999", "not a Float64"), (r#""1,5""#, "not a Float64"), (r#""-""#, "not a Float64")]),
        ("Float32", &[("0.1", "0.1")], &[("1e39", "not a Float32")]),
        ("Bool", &[("true", "true"), (r#""False""#, "false"), ("1", "true"), ("null", "false")], &[("2", "not a Bool")]),
    ]);
}

#[test]
#[rustfmt::skip]
fn text_and_collections_are_exact_or_refused() {
    const ID: &str = "0b9e3c52-77aa-4d10-9f00-5a1c2e3d4f60";
    check(&[
        ("LowCardinality(Nullable(String))",
         &[(r#""caf\u00e9 \"1.0\",""#, r#"café "1.0","#), (r#""null""#, "null"), ("null", r"\N"), ("1.10", "1.10"),
           ("1E2", "1E2"), (r#"{"a": [2.50, "x\\", 99999999999999999999], "b": "7,"}"#,
                            r#"{"a":[2.50,"x\\",99999999999999999999],"b":"7,"}"#)],
         &[]),
        ("FixedString(2)", &[(r#""ok""#, "ok")], &[(r#""it's""#, "not a FixedString(2)")]),
        (r"Enum8('off' = -1, 'it\'s, (on)' = 2, '2' = 3)",
         &[(r#""it's, (on)""#, "it's, (on)"), ("-1", "off"), (r#""2""#, "2"), ("null", "off")],
         &[(r#""idle""#, "not in the Enum"), ("4", "not in the Enum")]),
        ("UUID",
         &[(r#""0B9E3C52-77AA-4D10-9F00-5A1C2E3D4F60""#, ID), (r#""0b9e3c5277aa4d109f005a1c2e3d4f60""#, ID)],
         &[(r#""0b9e3c52-77aa-4d10-9f00-5a1c2e3d4fzz""#, "not a UUID")]),
        ("IPv4", &[(r#""192.0.2.1""#, "192.0.2.1"), ("null", "0.0.0.0")], &[(r#""192.0.2.256""#, "not an IPv4")]),
        ("IPv6", &[(r#""2001:db8::1""#, "2001:db8::1"), ("null", "::")], &[(r#""2001:db8""#, "not an IPv6")]),
        ("Array(UInt8)",
         &[(r#"[1, "2"]"#, "[1,2]"), ("[]", "[]"), ("null", "[]")],
         &[("[1,300]", "not a UInt8: 300"), ("[null]", "its elements are not Nullable: null"), ("1.50", "not an array")]),
        ("Array(Array(Nullable(DateTime('UTC'))))", &[("[[60, null], []]", "[['1970-01-01 00:01:00',NULL],[]]")], &[]),
        ("Map(UInt8, Array(String))",
         &[(r#"{"1": ["a", 2.0]}"#, "{1:['a','2.0']}"), ("null", "{}")],
         &[(r#"{"x":[]}"#, "not a UInt8: x"), ("[]", "not an object")]),
        ("Tuple(x Int8, `y z` Nullable(String))",
         &[(r#"{"y z": "a", "x": 1}"#, "(1,'a')"), ("{}", "(0,NULL)")],
         &[("[1,2]", "not an object")]),
        ("Tuple(Int8, String)", &[("[1, 2]", "(1,'2')"), ("null", "(0,'')")], &[("[1]", "not an array of 2")]),
        ("JSON", &[(r#"{"a": {"b": 1.50}}"#, r#"{"a":{"b":1.5}}"#), ("null", "{}")], &[("[1]", "not an object")]),
        ("JSON(max_dynamic_paths = 8, a.b UInt8, t Nullable(DateTime64(3, 'UTC')), SKIP Date)",
         &[(r#"{"a": {"b": "9"}, "t": 1772600767250}"#, r#"{"a":{"b":9},"t":"2026-03-04 05:06:07.250"}"#),
           ("null", r#"{"a":{"b":0},"t":null}"#)],
         &[(r#"{"a": {"b": 1.5}}"#, "not a UInt8: 1.5"), (r#"{"a.b": 1.5}"#, "not a UInt8: 1.5"),
           (r#"{"t": 1772600767}"#, "ClickHouse would misread the path t: {\"t\":1772600767}")]),
        ("Point", &[("[1.5, -2]", "(1.5,-2)"), ("null", "(0,0)")], &[("[1]", "not an array of 2")]),
        ("MultiPolygon", &[("[[[[0, 0], [1, 0], [1, 1]]], []]", "[[[(0,0),(1,0),(1,1)]],[]]")], &[]),
        ("Array(Variant(Array(UInt8), Bool, Int8, String))",
         &[(r#"[1, 1.5, 300, "7", true, null, [2], [-2]]"#, "[1,'1.5','300','7',true,NULL,[2],'[-2]']")], &[]),
        ("Variant(Date, UInt8)", &[(r#""2026-03-04""#, "2026-03-04"), ("7", "7")], &[("1.5", "not a Variant(Date, UInt8)")]),
        ("Map(LowCardinality(String), Array(LowCardinality(Nullable(String))))", &[(r#"{"a": ["b", null]}"#, "{'a':['b',NULL]}")], &[]),
        ("SimpleAggregateFunction(max, Int16)", &[("-7", "-7")], &[]),
    ]);
}

#[test]
#[rustfmt::skip]
fn times_are_read_as_machines_write_them() {
    const INVALID: &str = "not a valid time";
    const AMBIGUOUS: &str = "ambiguous date (write it as YYYY-MM-DD)";
    const REPEATED: &str = "ambiguous time (the clocks go back over it, so add its offset)";
    check(&[
        ("DateTime64(9, 'UTC')",
         &[(r#""2026-03-04T05:06:07Z""#, "2026-03-04 05:06:07.000000000"),
           (r#""2026-03-04t05:06:07.1234567891z""#, "2026-03-04 05:06:07.123456789"),
           (r#""2026-03-04T05:06:07.5-07:00""#, "2026-03-04 12:06:07.500000000"),
           (r#""2026/03/04 05:06 +0530""#, "2026-03-03 23:36:00.000000000"),
           (r#""2024-02-29""#, "2024-02-29 00:00:00.000000000"),
           ("1772600767", "2026-03-04 05:06:07.000000000"),
           ("1772600767123", "2026-03-04 05:06:07.123000000"),
           (r#""1772600767123456""#, "2026-03-04 05:06:07.123456000"),
           ("1772600767123456789", "2026-03-04 05:06:07.123456789"),
           ("1772600767.123456789", "2026-03-04 05:06:07.123456789"),
           ("1.772600767123456789e+18", "2026-03-04 05:06:07.123456789"),
           ("-1.5", "1969-12-31 23:59:58.500000000"),
           ("null", "1970-01-01 00:00:00.000000000")],
         &[(r#""03/04/2026""#, AMBIGUOUS), (r#""3.4.26 10:00""#, AMBIGUOUS), ("20260304", AMBIGUOUS),
           (r#""2026-02-30""#, INVALID), (r#""2026-03-04T25:00:00Z""#, INVALID), (r#""2026-03-04 05:06 CST""#, INVALID),
           (r#""""#, INVALID), ("true", INVALID), ("1e40", INVALID),
           (r#""2280-01-01""#, "out of range for DateTime64(9, 'UTC')")]),
        ("DateTime('Europe/Berlin')",
         &[(r#""2026-07-01 12:00:00.9""#, "2026-07-01 12:00:00"), (r#""2026-07-01T12:00:00Z""#, "2026-07-01 14:00:00"),
           (r#""2026-10-25 01:59:59.9""#, "2026-10-25 01:59:59"), (r#""2026-10-25 03:00""#, "2026-10-25 03:00:00")],
         &[(r#""2026-10-25 02:00""#, REPEATED), (r#""2026-10-25T02:59:59.9""#, REPEATED),
           (r#""2026-03-29 02:30:00""#, INVALID), ("-1", "out of range for DateTime('Europe/Berlin')"),
           ("4294967296", "out of range for DateTime('Europe/Berlin')")]),
        ("DateTime64(1, 'UTC')", &[(r#""1969-12-31T23:59:59.99Z""#, "1969-12-31 23:59:59.9")], &[]),
        ("Date",
         &[(r#""2149-06-06""#, "2149-06-06"), (r#""2026-03-04T23:00:00-07:00""#, "2026-03-05"),
           ("20516", "2026-03-04"), ("1772600767", "2026-03-04")],
         &[("70000", "out of range for Date"), ("1.5", "not a whole count of days"), (r#""2149-06-07""#, "out of range for Date"), (r#""1969-12-31""#, "out of range for Date")]),
        ("Date32", &[(r#""1900-01-01""#, "1900-01-01"), (r#""2299-12-31""#, "2299-12-31"), ("-365", "1969-01-01")], &[]),
    ]);
}
