//! The ClickHouse wire.

pub mod mapping;
pub mod sql;
