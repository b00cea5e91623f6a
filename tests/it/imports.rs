//! Imports point one way, as ARCHITECTURE.md draws them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// A module may use those of later layers, and so none of its own.
const LAYERS: &[&[&str]] = &[
    &["simulation", "fuzz"],
    &["cli"],
    &["daemon"],
    &["fleet"],
    &["pipeline", "status"],
    &["intake", "flusher"],
    &["facts", "handoff", "memory", "read_retry", "source"],
    &["jetstream", "clickhouse"],
    &["rows"],
    &["config", "event", "clock"],
];

/// Crates that one module hides from the rest.
const OWNERS: &[(&str, &str)] =
    &[("async_nats", "jetstream"), ("sled", "status"), ("prometheus", "status"), ("serde_saphyr", "config")];

fn layer(module: &str) -> usize {
    let layer = LAYERS.iter().position(|layer| layer.contains(&module));
    layer.unwrap_or_else(|| panic!("give {module} a layer, here and in ARCHITECTURE.md"))
}

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter((path.extension() == Some("rs".as_ref())).then(|| path.to_owned())),
    }
}

/// The modules that follow `crate::`, alone or in braces.
fn used_modules(code: &str) -> BTreeSet<String> {
    let first_word = |text: &str| -> String {
        text.trim_start().chars().take_while(|&c| c.is_alphanumeric() || c == '_').collect()
    };
    let mut modules = BTreeSet::new();
    for path in code.split("crate::").skip(1) {
        modules.insert(first_word(path));
        let mut depth = 0;
        for (index, c) in path.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match (c, depth) {
                (_, ..=0) => break,
                ('{' | ',', 1) => modules.insert(first_word(&path[index + 1..])),
                _ => continue,
            };
        }
    }
    modules.retain(|module| !module.is_empty());
    modules
}

#[test]
fn no_import_points_against_the_rule() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut offences = Vec::new();
    for file in sources(&src) {
        let name = file.strip_prefix(&src).unwrap().to_str().unwrap();
        let module = name.split(['/', '.']).next().unwrap();
        if ["lib", "main"].contains(&module) {
            continue;
        }
        let text = fs::read_to_string(&file).unwrap();
        let code =
            Vec::from_iter(text.lines().filter(|line| !line.trim_start().starts_with("//"))).join("\n");
        for used in used_modules(&code) {
            if used != module && layer(&used) <= layer(module) {
                offences.push(format!("{name} uses {used}"));
            }
        }
        for (dependency, owner) in OWNERS {
            if module != *owner && code.contains(&format!("{dependency}::")) {
                offences.push(format!("{name} uses {dependency}, which is for {owner} alone"));
            }
        }
    }
    assert!(offences.is_empty(), "{offences:#?}");
}

#[test]
fn the_log_knows_no_runtime_and_no_server() {
    let manifest = include_str!("../../spool/Cargo.toml");
    for dependency in ["tokio", "async-nats", "reqwest", "sled"] {
        assert!(!manifest.contains(dependency), "spool-wal depends on {dependency}");
    }
}

#[test]
fn imports_are_found_in_every_spelling() {
    let code = "use crate::a::{B, c};\nuse crate::{d, e::{f, g},\n h};\nlet _ = crate::i::j(k, l);";
    assert_eq!(Vec::from_iter(used_modules(code)), ["a", "d", "e", "h", "i"]);
}
