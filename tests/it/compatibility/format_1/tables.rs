//! The kinds of table that the stories deliver to. Each ends up with the payload in
//! `opex.telemetry.raw`.

use spool_rig::ClickHouse;
use spool_rig::telemetry::TABLE;

/// A checkpoint knows its table by UUID. With another, spool would leave its stored plan for a new
/// one.
const UUID: &str = "00000000-0000-4000-8000-000000000001";
const INLET_UUID: &str = "00000000-0000-4000-8000-000000000002";

const RAW: &str = "raw String, number UInt64 MATERIALIZED simpleJSONExtractUInt(raw, 'row')";
const IDENTITY: &str = "nats_sequence UInt64, nats_timestamp DateTime64(9, 'UTC')";

/// `raw` is put together from the typed columns, so it equals the payload only if they are all
/// right.
const TYPED: &str = r#"number UInt64, machine LowCardinality(String), load Float64,
    nats_subject String, nats_stream String, nats_headers Map(String, String),
    raw String MATERIALIZED concat(
        '{"row":', toString(number), ',"machine":{"id":"', machine, '"},"load":', toString(load), '}'
    ),
    CONSTRAINT has_subject CHECK nats_subject = 'opex.v1.telemetry.cnc-1',
    CONSTRAINT has_stream CHECK nats_stream = 'OPEX_TELEMETRY',
    CONSTRAINT has_header CHECK nats_headers['Row'] = toString(number)"#;

/// The user `blind` sees no row of the table, and may not read the policy that would tell it so.
pub const USERS: &str = "<users><blind>
    <password/><profile>default</profile>
    <grants><query>GRANT INSERT, SELECT ON opex.telemetry</query></grants>
    <databases><opex><telemetry><filter>raw = ''</filter></telemetry></opex></databases>
</blind></users>";

#[derive(Clone, Copy)]
pub enum Table {
    /// Rows pass through the Null table `opex.inlet` and a view, and nothing deduplicates them.
    BehindView,
    Deduplicated,
    ExactlyOnce,
    /// Exactly once, with a column for each field and for each part of the envelope.
    Typed,
}

impl Table {
    pub fn create(self, clickhouse: &ClickHouse) {
        let (columns, window) = match self {
            Table::BehindView => (RAW.to_owned(), 0),
            Table::Deduplicated => (RAW.to_owned(), 1000),
            Table::ExactlyOnce => (format!("{RAW}, {IDENTITY}"), 1000),
            Table::Typed => (format!("{IDENTITY}, {TYPED}"), 1000),
        };
        clickhouse.query("CREATE DATABASE opex");
        clickhouse.query(&format!(
            "CREATE TABLE {TABLE} UUID '{UUID}' ({columns}) ENGINE = MergeTree ORDER BY ()
             SETTINGS non_replicated_deduplication_window = {window}"
        ));
        if let Table::BehindView = self {
            clickhouse.query(&format!(
                "CREATE TABLE opex.inlet UUID '{INLET_UUID}' (raw String) ENGINE = Null"
            ));
            clickhouse.query(&format!(
                "CREATE MATERIALIZED VIEW opex.view TO {TABLE} AS SELECT raw FROM opex.inlet"
            ));
        }
    }
}
