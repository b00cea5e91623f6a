//! Sends the blocks and the SQL to a real server. Each story has a table of its own.

mod engines;
mod spellings;
mod tables;
mod values;

use spool_rig::ClickHouse;
use spool_wal::{Identity, Record, Sequence};

use super::*;
use crate::clickhouse::{Class, Client, Row, Server, Token};

struct Table<'a> {
    server: &'a ClickHouse,
    client: Client,
    table: crate::clickhouse::Table,
    _runtime: tokio::runtime::Runtime,
}

impl<'a> Table<'a> {
    fn create(server: &'a ClickHouse, definition: &str, config: &Columns) -> Self {
        Self::decoding(server, definition, config, Decode::default())
    }

    fn decoding(
        server: &'a ClickHouse,
        definition: &str,
        columns: &Columns,
        decode: Decode,
    ) -> Self {
        server.query("DROP TABLE IF EXISTS default.t");
        server.query(&format!(
            "CREATE TABLE default.t ({definition}) ENGINE = Memory"
        ));
        let yaml = format!(
            "{{nats: {{stream: S}}, clickhouse: {{url: '{}', sink_table: t}}}}",
            server.url()
        );
        let config =
            crate::config::parse(yaml.as_bytes(), std::path::Path::new("/"), &|_| None).unwrap();
        let config = crate::config::ClickHouse {
            columns: columns.clone(),
            decode,
            ..config.pipelines[0].clickhouse.clone()
        };
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let client = Client::new(&config, runtime.handle().clone()).remove(0);
        Self {
            server,
            table: client.describe().unwrap(),
            client,
            _runtime: runtime,
        }
    }

    /// Inserts the payloads as one block, put together from pairs. Gives the rows that they became,
    /// or the reason for a refusal.
    fn insert(&self, payloads: &[&str]) -> Result<String, String> {
        let rows = Vec::from_iter(payloads.iter().map(|payload| row(payload)));
        let (mut builder, statement) = (
            self.table.statement.block_builder().unwrap(),
            &self.table.statement,
        );
        for pair in rows.chunks(2) {
            let mut piece = statement.block_builder().unwrap();
            pair.iter()
                .try_for_each(|row| piece.push(row).unwrap().map(drop))?;
            builder.append(piece).unwrap();
        }

        self.server.query("TRUNCATE TABLE default.t");
        let token = Token(fastrand::u128(..).to_le_bytes());
        let inserted = self
            .client
            .insert(statement, token, &builder.finish().unwrap(), &mut || {});
        let refused = self.client.first_refused(&self.table, &rows).unwrap();
        assert_eq!(
            inserted.is_err(),
            refused.is_some(),
            "a dry run must agree with {inserted:?}"
        );
        if let Some((_, words)) = refused {
            return Err(words);
        }
        Ok(self
            .server
            .query("SELECT * FROM default.t FORMAT TSVRaw")
            .replace('\t', " | "))
    }
}

impl Table<'_> {
    /// The one value that `payload` would become, or `None` if it is refused.
    fn show(&self, payload: &str) -> Option<String> {
        match self.client.show(&self.table, &[row(payload)]) {
            Err(error) if error.class == Class::Row => None,
            rows => rows.unwrap().pop()?.pop()?,
        }
    }
}

fn row(payload: &str) -> Row<'_> {
    let identity = Identity {
        sequence: Sequence(300),
        timestamp_ns: 1_772_600_767_123_456_789,
    };
    let headers = b"Via: a\r\nVia: b\r\n";
    Row::whole(
        "PLANT",
        Record {
            identity,
            subject: b"plant.7.press",
            headers,
            payload: payload.as_bytes(),
        },
    )
}

fn path(column: &str, steps: &[&str]) -> (String, ColumnSource) {
    (
        column.to_owned(),
        ColumnSource::Path(steps.iter().map(|&step| step.to_owned()).collect()),
    )
}

fn sql(column: &str, expression: &str) -> (String, ColumnSource) {
    (column.to_owned(), ColumnSource::Sql(expression.to_owned()))
}

/// Columns written as `name Type` or `name Type KIND`, mapped without a server.
fn plan(columns: &[&str], config: &Columns) -> Result<Mapping, String> {
    let columns = columns.iter().map(|column| {
        let mut words = column.split(' ').map(str::to_owned);
        let mut word = || words.next().unwrap_or_default();
        Column {
            name: word(),
            type_name: word(),
            default_kind: word(),
            default_expression: word(),
        }
    });
    Mapping::new(
        "plant.events",
        &columns.collect::<Vec<_>>(),
        config,
        &Decode::default(),
        "UTC",
    )
}

#[test]
fn a_raw_payload_needs_no_select() {
    let mapping = plan(
        &[
            "nats_sequence UInt64",
            "note String",
            "raw String",
            "ts DateTime MATERIALIZED",
        ],
        &Columns::Raw,
    )
    .unwrap();
    let direct = vec![
        ("nats_sequence".to_owned(), Input::Sequence),
        ("raw".to_owned(), Input::Payload),
    ];
    assert_eq!(mapping.direct.as_ref().unwrap().inputs, direct);
    assert_eq!(mapping.payload_column(), Some("raw"));
}

#[test]
fn typed_columns_need_no_select_unless_one_has_a_default() {
    assert!(
        plan(
            &["a Nullable(UInt8)", "b Map(String,Point)"],
            &Columns::ByName
        )
        .unwrap()
        .direct
        .is_some()
    );
    assert!(
        plan(&["a UInt8 DEFAULT 1"], &Columns::ByName)
            .unwrap()
            .direct
            .is_none()
    );
}

#[test]
fn a_dictionary_of_strings_needs_no_select() {
    let mapping = |stream| plan(&["raw String", stream], &Columns::Raw).unwrap();
    assert!(
        mapping("nats_stream LowCardinality(String)")
            .direct
            .is_some()
    );
    assert!(
        mapping("nats_stream LowCardinality(FixedString(4))")
            .direct
            .is_none()
    );
}

#[test]
fn without_raw_the_only_string_column_takes_the_payload() {
    let columns = [
        "body String",
        "nats_subject String",
        "site LowCardinality(String)",
        "id String ALIAS",
    ];
    assert_eq!(
        plan(&columns, &Columns::Raw).unwrap().payload_column(),
        Some("body")
    );
}

#[test]
fn an_ephemeral_column_is_filled_but_stores_no_payload() {
    let mapping = plan(&["raw String EPHEMERAL"], &Columns::Raw).unwrap();
    assert_eq!((mapping.columns.len(), mapping.payload_column()), (1, None));
}

#[test]
fn a_mapping_that_cannot_work_says_why() {
    let columns = [
        "a String",
        "b String",
        "day Date MATERIALIZED",
        "place Dynamic",
    ];
    let error = |config| plan(&columns, &config).unwrap_err();
    assert_eq!(
        error(Columns::Raw),
        r#"plant.events has no column "raw"; it has: a, b, place. Set clickhouse.columns."#
    );
    assert!(
        error(Columns::Mapped(vec![path("c", &["c"])]))
            .contains(r#"has no column "c"; it has: a, b"#)
    );
    assert!(error(Columns::Mapped(vec![path("day", &["d"])])).contains("is MATERIALIZED"));
    for call in ["arrayJoin(['x', 'y'])", "UNNEST ([])", "arrayJoin/**/([])"] {
        assert!(error(Columns::Mapped(vec![sql("a", call)])).contains("one row"));
    }
    assert!(error(Columns::ByName).starts_with(r#"column "place" is of type Dynamic"#));
}

#[test]
fn another_error_loses_only_its_tail() {
    let message = "Code: 41. DB::Exception: Cannot read DateTime: while executing 'FUNCTION f(x)'. (version 1)";
    assert_eq!(Mapping::explain(message), "Cannot read DateTime");
}
