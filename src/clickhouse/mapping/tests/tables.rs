//! Whole tables: paths, defaults, expressions and the envelope.

use super::*;

#[test]
fn whole_tables_are_filled() {
    let server = ClickHouse::started();
    paths_reach_keys_and_elements(&server);
    a_payload_must_be_json(&server);
    defaults_fill_only_what_is_missing(&server);
    no_column_name_hides_another(&server);
    expressions_are_checked_like_fields(&server);
    the_envelope_fits_its_columns(&server);
    a_hundred_columns_fit_the_default_limits(&server);
    nested_columns_come_from_arrays_and_objects(&server);
    each_element_is_a_row_that_sees_what_is_around_it(&server);
}

fn nested_columns_come_from_arrays_and_objects(server: &ClickHouse) {
    let table = Table::create(
        server,
        "tools Nested(name String, wear Nullable(UInt8)), `cell.id` UInt8",
        &Columns::ByName,
    );
    let rows = table.insert(&[
        r#"{"tools": [{"name": "drill", "wear": 12}, {"name": "tap"}], "cell": {"id": 1}}"#,
        r#"{"tools": {"name": ["saw"], "wear": [3]}, "cell.id": 2}"#,
    ]);
    assert_eq!(
        rows.unwrap(),
        "['drill','tap'] | [12,NULL] | 1\n['saw'] | [3] | 2"
    );
    assert_eq!(
        table.insert(&[r#"{"tools": [1]}"#]).unwrap_err(),
        r#"column "tools.name": not an object: 1"#
    );
}

fn each_element_is_a_row_that_sees_what_is_around_it(server: &ClickHouse) {
    let decode = Decode {
        split: ["m", "*", "f", "*"].map(str::to_owned).into(),
        ..Decode::default()
    };
    let other = |column: &str, source| (column.to_owned(), source);
    let config = Columns::Mapped(vec![
        path("v", &["m", "*", "f", "*", "v"]),
        path("unit", &["m", "*", "unit"]),
        other("place", ColumnSource::Key(2)),
        other("field", ColumnSource::Key(4)),
        other("box", ColumnSource::Value("it's 7".into())),
        other("via", ColumnSource::Header("via".into())),
        other("line", ColumnSource::Subject(-2)),
        sql("size", "length(element)"),
    ]);
    let definition = "v UInt8, unit String DEFAULT '?', place UInt8, field String, box String, via String, \
                      line UInt8, size UInt8, nats_item UInt32";
    let payload = r#"{"unit": "K", "m": [{"unit": "V", "f": {"a": {"v": 1}}}, {"f": {"b": {"v": 22}, "unit": {}}}]}"#;
    let rows = Table::decoding(server, definition, &config, decode.clone()).insert(&[payload]);
    assert_eq!(
        rows.unwrap(),
        "1 | V | 0 | a | it's 7 | a | 7 | 7 | 0\n22 | ? | 1 | b | it's 7 | a | 7 | 8 | 1\n0 | ? | 1 | unit | it's 7 | a | 7 | 2 | 2"
    );
    let by_name = Table::decoding(server, "v UInt8, unit String", &Columns::ByName, decode);
    assert_eq!(by_name.insert(&[payload]).unwrap(), "1 | V\n22 | K\n0 | K");
}

fn paths_reach_keys_and_elements(server: &ClickHouse) {
    let config = Columns::Mapped(vec![
        path("a", &["axes", "1", "load"]),
        path("b", &["@odata.id", "it's \"\\"]),
        path("c`'", &["0"]),
    ]);
    let table = Table::create(
        server,
        r"a UInt8, b String, `c\`'` Nullable(UInt8)",
        &config,
    );
    let rows = table.insert(&[
        r#"{"axes": [{"load": 1}, {"load": 2}], "@odata.id": {"it's \"\\": "x"}, "0": 3}"#,
        r#"{"axes": {"5": {"load": 4}, "6": {"load": 5}}}"#,
        r#"{"axes": {"1": {"load": 6}}}"#,
        " [7]",
    ]);
    assert_eq!(rows.unwrap(), "2 | x | 3\n0 |  | \\N\n6 |  | \\N\n0 |  | 7");
}

fn a_payload_must_be_json(server: &ClickHouse) {
    let table = Table::create(server, "v UInt8 DEFAULT 1", &Columns::ByName);
    for payload in [
        "",
        "v=1",
        r#"{"v":1"#,
        r#"{"v":1}{"v":2}"#,
        r#"{"v":01,"w":1.0}"#,
        r#"{"w":1.0,2:3}"#,
    ] {
        assert_eq!(
            table.insert(&["{}", payload]),
            Err(format!("payload: not JSON: {payload}"))
        );
    }
    for payload in [r#"[{"v":1}]"#, "1.0", "null"] {
        assert_eq!(
            table.insert(&[payload]),
            Err(format!("payload: not a JSON object: {payload}"))
        );
    }
    let long = table.insert(&[&"é\n".repeat(5000)]);
    assert_eq!(
        long,
        Err(format!("payload: not JSON: {}", r"é\n".repeat(100)))
    );
}

fn defaults_fill_only_what_is_missing(server: &ClickHouse) {
    let table = Table::create(
        server,
        "share UInt8 DEFAULT intDiv(total, parts), parts UInt8, total UInt8 MATERIALIZED base * 2, \
         base UInt8 DEFAULT 6, site Nullable(String) DEFAULT 'north'",
        &Columns::Mapped(vec![
            path("share", &["share"]),
            path("parts", &["parts"]),
            path("site", &["site"]),
        ]),
    );
    // The second row's default would divide by zero.
    let rows = table.insert(&[
        r#"{"parts": 3, "site": null}"#,
        r#"{"share": 0, "parts": 0, "site": ""}"#,
    ]);
    assert_eq!(rows.unwrap(), "4 | 3 | 6 | north\n0 | 0 | 6 | ");
}

fn no_column_name_hides_another(server: &ClickHouse) {
    let names = [
        "payload",
        "subject",
        "timestamp",
        "sequence",
        "_json",
        "_i0",
        "__f0",
        "t",
        "j",
        "c",
        "g",
        "v",
    ];
    let mut config: Vec<_> = names.iter().map(|name| path(name, &["n"])).collect();
    config.push(sql("both", "concat(subject, payload)"));
    let definition = names.map(|name| format!("{name} UInt8, ")).concat()
        + "`both` String, nats_sequence UInt64";
    let rows = Table::create(server, &definition, &Columns::Mapped(config)).insert(&[r#"{"n":1}"#]);
    assert_eq!(
        rows.unwrap(),
        "1 | ".repeat(names.len()) + r#"plant.7.press{"n":1} | 300"#
    );
}

fn expressions_are_checked_like_fields(server: &ClickHouse) {
    let config = Columns::Mapped(vec![
        sql("line", "splitByChar('.', subject)[2] -- a comment"),
        sql("n", "nullIf(payload, '')"),
        sql(
            "at",
            "toDateTime('2026-03-04 09:00:00', 'Asia/Tokyo') + length(payload)",
        ),
        sql("since", "length(payload)"),
        sql("words", "splitByChar('.', subject)"),
        sql("place", "(1, 2)"),
    ]);
    let definition = "line UInt8, n UInt8 DEFAULT 5, at DateTime('UTC'), since DateTime('UTC'), \
                      words Array(LowCardinality(String)), place Point";
    let table = Table::create(server, definition, &config);
    assert_eq!(
        table.insert(&["42", ""]).unwrap(),
        "7 | 42 | 2026-03-04 00:00:02 | 1970-01-01 00:00:02 | ['plant','7','press'] | (1,2)\n\
         7 | 5 | 2026-03-04 00:00:00 | 1970-01-01 00:00:00 | ['plant','7','press'] | (1,2)"
    );
    assert_eq!(
        table.insert(&["300"]).unwrap_err(),
        r#"column "n": not a UInt8: 300"#
    );
}

fn the_envelope_fits_its_columns(server: &ClickHouse) {
    let insert = |definition: &str| {
        Table::create(server, definition, &Columns::Raw).insert(&[r#"{"a": 1.0}"#])
    };
    for (column, stored) in [
        ("nats_subject LowCardinality(String)", "plant.7.press"),
        ("nats_stream Enum8('PLANT' = 1)", "PLANT"),
        ("nats_sequence Int64", "300"),
        (
            "nats_timestamp DateTime64(9, 'UTC')",
            "2026-03-04 05:06:07.123456789",
        ),
        (
            "nats_timestamp DateTime('Asia/Tokyo')",
            "2026-03-04 14:06:07",
        ),
        ("nats_headers String", r#"{"Via":["a","b"]}"#),
        (
            "nats_headers Map(LowCardinality(String), String)",
            "{'Via':'a, b'}",
        ),
        (
            "nats_headers Map(String, Array(String))",
            "{'Via':['a','b']}",
        ),
    ] {
        assert_eq!(
            insert(&format!("raw String, {column}")),
            Ok(format!(r#"{{"a": 1.0}} | {stored}"#))
        );
    }
    assert_eq!(insert("raw Map(String, UInt8)").unwrap(), "{'a':1}");
    let narrow = insert("raw String, nats_sequence UInt8");
    assert_eq!(
        narrow.unwrap_err(),
        r#"column "nats_sequence": not a UInt8: 300"#
    );
}

fn a_hundred_columns_fit_the_default_limits(server: &ClickHouse) {
    let kinds = [
        "UInt32",
        "Float64",
        "String",
        "DateTime64(3, 'UTC')",
        "Nullable(Decimal(9, 2))",
    ];
    let definition: Vec<_> = (0..100)
        .map(|n| format!("c{n} {}", kinds[n % kinds.len()]))
        .collect();
    let table = Table::create(server, &definition.join(","), &Columns::ByName);
    let fields: Vec<_> = (0..100).map(|n| format!(r#""c{n}":1"#)).collect();
    let rows = table.insert(&[&format!("{{{}}}", fields.join(","))]);
    assert_eq!(
        rows.unwrap(),
        ["1 | 1 | 1 | 1970-01-01 00:00:01.000 | 1"; 20].join(" | ")
    );
}
