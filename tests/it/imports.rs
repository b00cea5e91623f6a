//! Imports point one way, as ARCHITECTURE.md draws them.

use std::collections::{BTreeMap, BTreeSet};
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
const OWNERS: &[(&str, &str)] = &[
    ("async_nats", "jetstream"),
    ("sled", "status"),
    ("prometheus", "status"),
    ("serde_saphyr", "config"),
];

/// Where sibling files may import each other. The simulation's files are all parts of one `World`.
const ALLOWED_CIRCLES: &[(&str, &[&str])] =
    &[("simulation", &["daemon", "faults", "harm", "world"])];

fn layer(module: &str) -> usize {
    let layer = LAYERS.iter().position(|layer| layer.contains(&module));
    layer.unwrap_or_else(|| panic!("give {module} a layer, here and in ARCHITECTURE.md"))
}

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .flat_map(|entry| sources(&entry.unwrap().path()))
            .collect(),
        Err(_) => {
            Vec::from_iter((path.extension() == Some("rs".as_ref())).then(|| path.to_owned()))
        }
    }
}

/// A file's text without its comments.
fn code(file: &Path) -> String {
    let text = fs::read_to_string(file).unwrap();
    Vec::from_iter(
        text.lines()
            .filter(|line| !line.trim_start().starts_with("//")),
    )
    .join("\n")
}

/// Such as `["flusher", "map"]`.
fn module_path(src: &Path, file: &Path) -> Vec<String> {
    let name = file.strip_prefix(src).unwrap().with_extension("");
    name.iter()
        .map(|part| part.to_str().unwrap().to_owned())
        .filter(|part| part != "mod")
        .collect()
}

fn is_in_name(c: char) -> bool {
    c.is_alphanumeric() || c == '_' || c == '*'
}

/// Every path in `code` that begins with `root`, with its braces multiplied out.
fn paths_from(root: &str, code: &str) -> Vec<Vec<String>> {
    let mut paths = Vec::new();
    for (start, _) in code.match_indices(&format!("{root}::")) {
        if !code[..start].ends_with(|c| is_in_name(c) || c == ':') {
            read_path(&code[start..], Vec::new(), &mut paths);
        }
    }
    paths
}

/// Adds the paths at the start of `text`, each behind `prefix`, and returns the text that follows.
fn read_path<'a>(text: &'a str, mut prefix: Vec<String>, paths: &mut Vec<Vec<String>>) -> &'a str {
    let text = text.trim_start();
    if let Some(mut rest) = text.strip_prefix('{') {
        while !rest.trim_start().starts_with('}') {
            rest = read_path(rest, prefix.clone(), paths);
            rest = rest[rest.find([',', '}']).unwrap()..].trim_start_matches(',');
        }
        return &rest.trim_start()[1..];
    }
    let (name, rest) = text.split_at(text.find(|c| !is_in_name(c)).unwrap_or(text.len()));
    prefix.push(name.to_owned());
    match rest.strip_prefix("::") {
        Some(rest) => read_path(rest, prefix, paths),
        None => {
            paths.push(prefix);
            rest
        }
    }
}

/// The modules that follow `crate::`.
fn used_modules(code: &str) -> BTreeSet<String> {
    paths_from("crate", code)
        .into_iter()
        .map(|path| path[1].clone())
        .collect()
}

/// For each file or folder, the siblings that it imports.
type Imports = BTreeMap<String, BTreeSet<String>>;

/// The imports between the files and folders beside `mod_file`. Their tests do not count.
fn sibling_imports(src: &Path, mod_file: &Path) -> Imports {
    let folder = module_path(src, mod_file);
    let mut siblings = BTreeMap::<String, Vec<(Vec<String>, String)>>::new();
    for file in sources(mod_file.parent().unwrap()) {
        let module = module_path(src, &file);
        if module != folder && !module.iter().any(|part| part.ends_with("tests")) {
            let code = code(&file)
                .split("\nmod tests {")
                .next()
                .unwrap()
                .to_owned();
            siblings
                .entry(module[folder.len()].clone())
                .or_default()
                .push((module, code));
        }
    }

    // An item that mod.rs exports again belongs to the sibling that defines it.
    let mut owners = BTreeMap::new();
    for (sibling, files) in &siblings {
        for path in paths_from(sibling, &code(mod_file)) {
            let items = match path.last().unwrap().as_str() {
                "*" => files
                    .iter()
                    .flat_map(|(_, code)| public_items(code))
                    .collect(),
                item => vec![item.to_owned()],
            };
            owners.extend(items.into_iter().map(|item| (item, sibling)));
        }
    }
    owners.extend(siblings.keys().map(|sibling| (sibling.clone(), sibling)));

    let mut imports = Imports::new();
    for (sibling, files) in &siblings {
        let used = imports.entry(sibling.clone()).or_default();
        for path in files
            .iter()
            .flat_map(|(module, code)| absolute_paths(module, code))
        {
            let item = path
                .strip_prefix(folder.as_slice())
                .and_then(|rest| rest.first());
            used.extend(
                item.and_then(|item| owners.get(item))
                    .map(|owner| (*owner).clone()),
            );
        }
        used.remove(sibling);
    }
    imports
}

fn public_items(code: &str) -> impl Iterator<Item = String> {
    let names = code
        .lines()
        .filter_map(|line| line.strip_prefix("pub ")?.split(' ').nth(1));
    names.map(|name| name.chars().take_while(|&c| is_in_name(c)).collect())
}

/// What the `code` of `module` names with `crate::` or `super::`, as paths from the crate's root.
fn absolute_paths(module: &[String], code: &str) -> Vec<Vec<String>> {
    let from_crate = paths_from("crate", code)
        .into_iter()
        .map(|path| path[1..].to_vec());
    let from_super = paths_from("super", code).into_iter().map(|path| {
        let levels = path.iter().take_while(|part| *part == "super").count();
        [
            &module[..module.len().saturating_sub(levels)],
            &path[levels..],
        ]
        .concat()
    });
    from_crate.chain(from_super).collect()
}

/// Takes away the files that import nothing or that nothing imports, until only circles are left.
fn in_circles(mut imports: Imports) -> Imports {
    loop {
        let before = imports.clone();
        imports.retain(|file, used| {
            used.retain(|other| before.contains_key(other));
            !used.is_empty() && before.values().any(|used| used.contains(file))
        });
        if imports == before {
            return imports;
        }
    }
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
        let code = code(&file);
        for used in used_modules(&code) {
            if used != module && layer(&used) <= layer(module) {
                offences.push(format!("{name} uses {used}"));
            }
        }
        for (dependency, owner) in OWNERS {
            if module != *owner && code.contains(&format!("{dependency}::")) {
                offences.push(format!(
                    "{name} uses {dependency}, which is for {owner} alone"
                ));
            }
        }
    }
    assert!(offences.is_empty(), "{offences:#?}");
}

#[test]
fn no_sibling_files_import_each_other_in_a_circle() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut circles = Vec::new();
    for file in sources(&src).iter().filter(|file| file.ends_with("mod.rs")) {
        let folder = module_path(&src, file);
        let circle = in_circles(sibling_imports(&src, file));
        let is_allowed = |(name, files): &(&str, &[&str])| {
            folder == [*name] && circle.keys().all(|file| files.contains(&file.as_str()))
        };
        if !circle.is_empty() && !ALLOWED_CIRCLES.iter().any(is_allowed) {
            circles.push(format!("in {}: {circle:?}", folder.join("/")));
        }
    }
    assert!(
        circles.is_empty(),
        "move what these files share into a file of its own: {circles:#?}"
    );
}

#[test]
fn a_circle_is_found_without_the_files_around_it() {
    let imports = [("a", "b"), ("b", "c"), ("c", "b d"), ("d", "")];
    let imports = imports.map(|(file, used)| {
        (
            file.into(),
            used.split_whitespace().map(String::from).collect(),
        )
    });
    assert_eq!(
        Vec::from_iter(in_circles(imports.into()).into_keys()),
        ["b", "c"]
    );
}

#[test]
fn the_log_knows_no_runtime_and_no_server() {
    let manifest = include_str!("../../spool/Cargo.toml");
    for dependency in ["tokio", "async-nats", "reqwest", "sled"] {
        assert!(
            !manifest.contains(dependency),
            "spool-wal depends on {dependency}"
        );
    }
}

#[test]
fn imports_are_found_in_every_spelling() {
    let code = "use crate::a::{B, c};\nuse crate::{d, e::{f, g},\n h};\nlet _ = crate::i::j(k, l);";
    assert_eq!(
        Vec::from_iter(used_modules(code)),
        ["a", "d", "e", "h", "i"]
    );
    let paths = Vec::from_iter(
        paths_from("crate", code)
            .iter()
            .map(|path| path[1..].join(" ")),
    );
    assert_eq!(paths, ["a B", "a c", "d", "e f", "e g", "h", "i j"]);
}
