//! The daemon.

mod clickhouse;
mod config;
mod event;
mod facts;
mod status;
