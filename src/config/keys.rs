//! The keys that each section knows.

pub const TOP: &[&str] = &[
    "nats",
    "spool",
    "clickhouse",
    "decode",
    "drop",
    "metrics",
    "fleet",
    "pipelines",
];
pub const SPOOL: &[&str] = &["dir", "max_size", "sync_interval", "retain"];
pub const METRICS: &[&str] = &["listen"];
pub const PIPELINE: &[&str] = &["nats", "clickhouse", "decode", "drop", "max_size"];
pub const NATS: &[&str] = &[
    "url",
    "stream",
    "subjects",
    "consumer",
    "start",
    "domain",
    "user",
    "password",
    "password_file",
    "token",
    "token_file",
    "nkey_file",
    "creds_file",
    "tls",
];
pub const NATS_TLS: &[&str] = &["ca_file", "cert_file", "key_file", "handshake_first"];
pub const CLICKHOUSE: &[&str] = &[
    "enabled",
    "url",
    "database",
    "sink_table",
    "user",
    "password",
    "password_file",
    "tls",
    "proxy",
    "settings",
    "max_bytes_per_second",
    "catch_up",
    "sink_batch",
    "columns",
];
pub const CLICKHOUSE_TLS: &[&str] = &["ca_file", "cert_file", "key_file"];
pub const BATCH: &[&str] = &[
    "sink_batch_rows",
    "sink_batch_interval_ms",
    "on_full",
    "max_backlog_rows",
];
pub const DECODE: &[&str] = &[
    "format",
    "compression",
    "split",
    "descriptor_file",
    "message",
    "precision",
];
pub const FLEET: &[&str] = &["table", "box", "every", "labels"];
