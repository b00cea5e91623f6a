//! Runs the generated SQL on a real server. Each story has a table of its own.

mod tables;
mod values;

use serde_json::json;
use spool_rig::ClickHouse;

use super::*;
use crate::clickhouse::sql::{identifier, string};

struct Table<'a> {
    server: &'a ClickHouse,
    mapping: Mapping,
}

impl<'a> Table<'a> {
    fn create(server: &'a ClickHouse, definition: &str, config: &Columns) -> Self {
        server.query("DROP TABLE IF EXISTS default.t");
        server.query(&format!("CREATE TABLE default.t ({definition}) ENGINE = Memory"));
        let rows = server.rows("SELECT * FROM system.columns WHERE table = 't' ORDER BY position");
        let columns = rows.iter().map(|row| {
            let text = |key: &str| row[key].as_str().unwrap().to_owned();
            Column {
                name: text("name"),
                type_name: text("type"),
                default_kind: text("default_kind"),
                default_expression: text("default_expression"),
            }
        });
        Self { server, mapping: Mapping::new("t", &columns.collect::<Vec<_>>(), config).unwrap() }
    }

    /// Inserts the payloads as one block. Gives the rows that they became, or the reason for a refusal.
    fn insert(&self, payloads: &[&str]) -> Result<String, String> {
        let Mapping { inputs, columns, .. } = &self.mapping;
        let structure: Vec<_> = inputs.iter().map(|i| format!("{} {}", i.name(), i.type_name())).collect();
        let columns: Vec<_> = columns.iter().map(|name| identifier(name)).collect();
        let settings: Vec<_> = SETTINGS.iter().map(|(name, value)| format!("{name}='{value}'")).collect();
        let rows = payloads.iter().map(|payload| {
            let message = json!({
                "payload": payload,
                "subject": "plant.7.press",
                "sequence": 300,
                "timestamp": "1772600767.123456789",
                "stream": "PLANT",
                "headers": r#"{"Via":["a","b"]}"#,
            });
            message.to_string()
        });
        let insert = format!(
            "INSERT INTO default.t ({}) {} SETTINGS {} FORMAT JSONEachRow {}",
            columns.join(","),
            self.mapping.select(&format!("input({})", string(&structure.join(",")))),
            settings.join(","),
            rows.collect::<String>(),
        );

        self.server.query("TRUNCATE TABLE default.t");
        if let Err(error) = self.server.try_query(&insert) {
            let error = error.to_string();
            assert!(error.starts_with("Code: 6."), "not an error of the row's: {error}");
            return Err(Mapping::explain(&error));
        }
        Ok(self.server.query("SELECT * FROM default.t FORMAT TSVRaw").replace('\t', " | "))
    }
}

fn path(column: &str, steps: &[&str]) -> (String, ColumnSource) {
    (column.to_owned(), ColumnSource::Path(steps.iter().map(|&step| step.to_owned()).collect()))
}

fn sql(column: &str, expression: &str) -> (String, ColumnSource) {
    (column.to_owned(), ColumnSource::Sql(expression.to_owned()))
}

/// Columns written as `name Type` or `name Type KIND`, mapped without a server.
fn plan(columns: &[&str], config: &Columns) -> Result<Mapping, String> {
    let columns = columns.iter().map(|column| {
        let mut words = column.split(' ').map(str::to_owned);
        let mut word = || words.next().unwrap_or_default();
        Column { name: word(), type_name: word(), default_kind: word(), default_expression: word() }
    });
    Mapping::new("plant.events", &columns.collect::<Vec<_>>(), config)
}

#[test]
fn a_raw_payload_needs_no_select() {
    let mapping = plan(
        &["nats_sequence UInt64", "note String", "raw String", "ts DateTime MATERIALIZED"],
        &Columns::Raw,
    )
    .unwrap();
    assert_eq!(mapping.inputs, [Input::Payload, Input::Sequence]);
    let direct = vec![("nats_sequence".to_owned(), Input::Sequence), ("raw".to_owned(), Input::Payload)];
    assert_eq!(mapping.direct(), Some(direct));
    assert_eq!(mapping.payload_column(), Some("raw"));
}

#[test]
fn a_dictionary_of_strings_needs_no_select() {
    let mapping = |stream| plan(&["raw String", stream], &Columns::Raw).unwrap();
    assert!(mapping("nats_stream LowCardinality(String)").direct().is_some());
    assert!(mapping("nats_stream LowCardinality(FixedString(4))").direct().is_none());
}

#[test]
fn without_raw_the_only_string_column_takes_the_payload() {
    let columns = ["body String", "nats_subject String", "site LowCardinality(String)", "id String ALIAS"];
    assert_eq!(plan(&columns, &Columns::Raw).unwrap().payload_column(), Some("body"));
}

#[test]
fn an_ephemeral_column_is_filled_but_stores_no_payload() {
    let mapping = plan(&["raw String EPHEMERAL"], &Columns::Raw).unwrap();
    assert_eq!((mapping.columns.len(), mapping.payload_column()), (1, None));
}

#[test]
fn a_mapping_that_cannot_work_says_why() {
    let columns = ["a String", "b String", "day Date MATERIALIZED", "place Point"];
    let error = |config| plan(&columns, &config).unwrap_err();
    assert_eq!(
        error(Columns::Raw),
        r#"plant.events has no column "raw"; it has: a, b, place. Set clickhouse.columns."#
    );
    assert!(error(Columns::Mapped(vec![path("c", &["c"])])).contains(r#"has no column "c"; it has: a, b"#));
    assert!(error(Columns::Mapped(vec![path("day", &["d"])])).contains("is MATERIALIZED"));
    assert!(error(Columns::Mapped(vec![sql("a", "arrayJoin(['x', 'y'])")])).contains("one row"));
    assert!(error(Columns::ByName).starts_with(r#"column "place" of plant.events is of type Point"#));
}

#[test]
fn another_error_loses_only_its_tail() {
    let message =
        "Code: 41. DB::Exception: Cannot read DateTime: while executing 'FUNCTION f(x)'. (version 1)";
    assert_eq!(Mapping::explain(message), "Cannot read DateTime");
}
