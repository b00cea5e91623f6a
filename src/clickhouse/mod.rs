//! The ClickHouse wire.

pub mod sql;
