//! The daemon.

mod config;
