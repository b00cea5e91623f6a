//! The blocks and the SQL that rows pass through, on older engines. `scripts/test-engines` fetches
//! those.
//!
//! They are libraries that cannot listen, so a file stands in for a request's body.

use std::process::Command;

use super::*;
use crate::clickhouse::connection::EXTERNAL;
use crate::clickhouse::sql::string;

const RUN_EACH_ARGUMENT: &str = "import sys, chdb.session
session = chdb.session.Session()
for sql in sys.argv[1:]:
    print(session.query(sql, 'TSVRaw'), end='')";

const SCALARS: &str = "n UInt8 DEFAULT m + 1, m Int64, price Decimal(9, 2), at DateTime64(3, 'Asia/Tokyo'), day Date, \
    state Enum8('on' = 1), word LowCardinality(Nullable(String)), address IPv4, id UUID, ok Bool, x Float32";
const OTHERS: &str = "list Array(UInt8), pairs Map(LowCardinality(String), String), tools Nested(name String), \
    place Point, nats_sequence UInt64, nats_item UInt32, nats_stream LowCardinality(String)";
const PAYLOAD: &str = r#"{"m": 4, "price": "1.50", "at": "2026-03-04 05:06:07.25", "day": 20516, "state": "on",
    "word": "é", "address": "192.0.2.1", "id": "0b9e3c52-77aa-4d10-9f00-5a1c2e3d4f60", "ok": true, "x": 0.1,
    "list": [1], "pairs": {"a": "b"}, "tools": [{"name": "tap"}], "place": [1, 2]}"#;

#[test]
#[ignore = "needs the engines that scripts/test-engines fetches"]
fn older_engines_make_the_same_rows() {
    let (server, dir) = (ClickHouse::started(), tempfile::tempdir().unwrap());
    let names = [
        "n", "m", "price", "at", "day", "state", "word", "address", "id", "ok", "x",
    ];
    let by_sql = names.map(|name| {
        sql(
            name,
            &format!("nullIf(JSON_VALUE(payload, '$.{name}'), '')"),
        )
    });
    let cases = [
        (OTHERS.to_owned(), Columns::ByName),
        (
            format!("{SCALARS}, {OTHERS}, nats_headers Map(String, String)"),
            Columns::ByName,
        ),
        (
            format!("{SCALARS}, CONSTRAINT sane CHECK m > 0"),
            Columns::Mapped(by_sql.into()),
        ),
    ];
    for (definition, columns) in cases {
        let table = Table::create(&server, &definition, &columns);
        let expected = table.insert(&[PAYLOAD]).unwrap();
        let (statement, dry_run) = (
            &table.table.statement,
            table.table.dry_run.as_ref().unwrap(),
        );
        let mut builder = statement.block_builder().unwrap();
        builder.push(&row(PAYLOAD)).unwrap().unwrap();
        let (block, body) = (builder.finish().unwrap(), dir.path().join("block"));
        std::fs::write(
            &body,
            zstd::decode_all(block.chunks.concat().as_slice()).unwrap(),
        )
        .unwrap();

        let (body, structure) = (
            string(body.to_str().unwrap()),
            string(&dry_run.mapping.selected.structure),
        );
        let file = format!("file({body}, Native, {structure})");
        let insert = statement.sql.trim_end_matches(" FORMAT Native");
        let mut statements = vec![format!(
            "CREATE TABLE default.t ({definition}) ENGINE = Memory"
        )];
        statements.extend(
            SETTINGS
                .iter()
                .map(|(name, value)| format!("SET {name} = '{value}'")),
        );
        let mut cleared = "";
        if dry_run.mapping.direct.is_some() {
            statements.push(format!("{insert} FROM INFILE {body} FORMAT Native"));
        } else {
            statements.push(insert.replace(&format!("input({structure})"), &file));
            statements.push(
                dry_run
                    .refused
                    .replace(&format!("FROM {EXTERNAL})"), &format!("FROM {file})")),
            );
            cleared = "0\n";
        }
        statements.push("SELECT * FROM default.t".to_owned());

        for engine in std::env::split_paths(
            &std::env::var_os("SPOOL_ENGINES").expect("run scripts/test-engines"),
        ) {
            let mut python = Command::new("python3");
            let output = python
                .env("PYTHONPATH", &engine)
                .args(["-c", RUN_EACH_ARGUMENT])
                .args(&statements)
                .output()
                .unwrap();
            let (rows, errors) = (
                String::from_utf8_lossy(&output.stdout),
                String::from_utf8_lossy(&output.stderr),
            );
            assert_eq!(
                rows.replace('\t', " | "),
                format!("{cleared}{expected}\n"),
                "{}: {errors}",
                engine.display()
            );
        }
    }
}
