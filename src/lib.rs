//! The daemon.

mod clickhouse;
mod config;
