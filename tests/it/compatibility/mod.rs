//! What a release has promised, every later build keeps: its files, and its names.
//!
//! `SPOOL_RECORD=1 scripts/test compatibility` records both for the present version, in
//! `tests/fixtures`. It replaces no archive.

mod files;
mod format_1;
mod names;

use std::path::{Path, PathBuf};

fn fixtures_dir() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

fn is_recording() -> bool {
    std::env::var_os("SPOOL_RECORD").is_some()
}
