//! Compiles `chdb-host` along with the library.
//!
//! Cargo does not build a dependency's binaries, so a test or benchmark that merely uses the rig
//! would otherwise have no program to run ClickHouse with.

use std::env;
use std::process::Command;

const SOURCE: &str = "src/bin/chdb-host.rs";

fn main() {
    println!("cargo::rerun-if-changed=src/bin");
    let from_cargo = |name| env::var(name).expect("cargo sets this for build scripts");
    let mut rustc = Command::new(from_cargo("RUSTC"));
    rustc.args([SOURCE, "--edition=2024", "-Cstrip=symbols"]);
    rustc.args([
        "--target",
        &from_cargo("TARGET"),
        "--out-dir",
        &from_cargo("OUT_DIR"),
    ]);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    assert!(
        rustc.status().expect("cannot run rustc").success(),
        "cannot compile {SOURCE}"
    );
}
