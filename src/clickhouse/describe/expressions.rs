//! The SELECTs of a dry run. They hold what an INSERT computes and no more, so that they refuse no
//! row that it would take.

use std::collections::HashMap;

use super::definition::{Definition, Expiry};
use crate::clickhouse::connection::EXTERNAL;
use crate::clickhouse::ddl;
use crate::clickhouse::mapping::{Column, Mapping};
use crate::clickhouse::server::DryRun;
use crate::clickhouse::sql::{identifier, string};

/// A preview's values are cut there, so that its rows fit one answer.
const SHOWN_CHARS: usize = 256;

/// `store` is `target` itself, or the table of its shards.
/// For `filled`, see [`Definition::unrepeatable`].
pub fn dry_run(
    mapping: Mapping,
    (target, store): (&Definition, &Definition),
    filled: &[(String, String)],
    with_indexes: bool,
) -> DryRun {
    // A Distributed table fills in its own defaults, and leaves the other columns to the shard.
    let is_sent = |column: &&Column| matches!(column.default_kind.as_str(), "" | "DEFAULT");
    let mut columns: Vec<&Column> = Vec::new();
    for column in target
        .columns
        .iter()
        .filter(is_sent)
        .chain(&store.columns)
        .chain(&target.columns)
    {
        if !mapping.columns.contains(&column.name)
            && columns.iter().all(|known| known.name != column.name)
        {
            columns.push(column);
        }
    }
    // The server computes only the aliases that the result needs, in whatever order they need each
    // other.
    let aliases: Vec<String> = columns.iter().map(|column| alias(column)).collect();
    let with = if aliases.is_empty() {
        String::new()
    } else {
        format!("WITH {} ", aliases.join(","))
    };
    let (before, after) = (
        format!("{with}SELECT "),
        format!(" FROM ({}) FORMAT TSV", mapping.select(EXTERNAL)),
    );
    let select = |result: &str| format!("{before}{result}{after}");

    let stored = columns
        .iter()
        .filter(|column| matches!(column.default_kind.as_str(), "DEFAULT" | "MATERIALIZED"));
    let names = mapping
        .columns
        .iter()
        .chain(stored.map(|column| &column.name));
    let mut computed: Vec<String> = names.map(|name| identifier(name)).collect();
    let mut checks = store.checks();
    if target.name != store.name {
        checks.extend(target.checks());
        computed.extend(target.argument(3).map(str::to_owned));
    }
    computed.extend(checks.into_iter().map(|(name, condition)| {
        let words = string(&format!(
            "Constraint {} is violated: {condition}",
            identifier(&name)
        ));
        format!("throwIf(NOT ifNull({condition},0),{words})")
    }));
    computed.extend(nested_checks(target, &mapping));
    let keys = ddl::list(&store.sorting_key)
        .into_iter()
        .map(|key| ddl::before(key, &["DESC"]));
    let indexes = store
        .indexes()
        .into_iter()
        .filter(|_| with_indexes)
        .map(|(expression, _)| expression);
    let others = keys
        .chain(ddl::list(&store.partition_key))
        .chain(indexes)
        .chain(store.ttl_times());
    computed.extend(others.map(str::to_owned));

    let expired: Vec<String> = store.expiries().iter().map(has_expired).collect();
    let texts = Vec::from_iter(mapping.columns.iter().map(|name| {
        format!(
            "substringUTF8(toString({}),1,{SHOWN_CHARS})",
            identifier(name)
        )
    }));
    DryRun {
        shown: format!(
            "SELECT {} FROM ({}) FORMAT JSONCompactEachRow",
            texts.join(","),
            mapping.select(EXTERNAL)
        ),
        refused: select(&format!("ignore({})", computed.join(","))),
        expired: (!expired.is_empty())
            .then(|| select(&format!("if({},1,0)", expired.join(" OR ")))),
        around_result: (before, after),
        columns: target
            .columns
            .iter()
            .map(|column| (column.name.clone(), why_no_key(target, column, filled)))
            .collect(),
        keeps_rows: store.keeps_rows(),
        expires_by_insert_time: store
            .expiries()
            .iter()
            .any(|rule| store.unrepeatable(rule.time, filled).is_some()),
        mapping,
    }
}

/// Why `column` cannot help to recognise a message's row.
fn why_no_key(table: &Definition, column: &Column, filled: &[(String, String)]) -> Option<String> {
    let is_filled = filled.iter().any(|(name, _)| *name == column.name);
    if column.default_kind == "EPHEMERAL" || table.column_expires(&column.name) {
        return Some("the table does not keep its values".into());
    }
    let has_no_source = !is_filled && column.default_expression.is_empty();
    if column.name == "nats_spool" || has_no_source {
        return Some("nothing fills it from the message".into());
    }
    let function = table.unrepeatable(&identifier(&column.name), filled)?;
    Some(format!("it depends on {function}"))
}

/// The arrays `n.a` and `n.b` are one Nested column to the server, and must be equally long.
fn nested_checks(table: &Definition, mapping: &Mapping) -> Vec<String> {
    let is_array = |name: &&String| {
        table
            .column(name)
            .is_some_and(|column| column.type_name.starts_with("Array("))
    };
    let (mut firsts, mut checks) = (HashMap::new(), Vec::new());
    for name in mapping.columns.iter().filter(is_array) {
        let Some((nest, _)) = name.split_once('.') else {
            continue;
        };
        let first = *firsts.entry(nest).or_insert(name);
        if first != name {
            let (first, name) = (identifier(first), identifier(name));
            let words = string(&format!("The arrays {first} and {name} differ in length"));
            checks.push(format!("throwIf(length({first})!=length({name}),{words})"));
        }
    }
    checks
}

fn alias(column: &Column) -> String {
    let (kind, name) = (string(&column.type_name), identifier(&column.name));
    match column.default_expression.as_str() {
        "" => format!("defaultValueOfTypeName({kind}) AS {name}"),
        default => format!("CAST({default},{kind}) AS {name}"),
    }
}

/// To the server, a time of zero means never.
fn has_expired(Expiry { time, condition }: &Expiry<'_>) -> String {
    format!(
        "(toDateTime64({time},0)<=now() AND toInt64({time})!=0 AND ({}))",
        condition.unwrap_or("1")
    )
}
