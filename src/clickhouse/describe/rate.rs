//! Whether a table's deduplication window outlasts an outage, at the rate that all its writers use
//! it up.

use super::definition::{Catalog, Name};
use super::level::Windows;
use crate::clickhouse::connection::Rows;
use crate::clickhouse::error::Error;
use crate::clickhouse::server::Finding;
use crate::clickhouse::sql::string;
use crate::clickhouse::statement::Level;

/// The server lists a part for eight minutes after it has been merged away.
const SAMPLE_SECONDS: u64 = 300;
/// A shorter sample would take one burst for a rate.
const MIN_SAMPLE_SECONDS: u64 = 10;
const WANTED_SECONDS: u64 = 600;

/// Runs a SELECT. `None` if the server refuses it.
type Ask<'a> = &'a dyn Fn(&str) -> Result<Option<Rows>, Error>;

/// Finds nothing if we may not read `system.parts`.
pub fn findings(
    ask: Ask<'_>,
    catalog: &Catalog,
    windows: Windows,
    level: Level,
) -> Result<Vec<Finding>, Error> {
    let is_repaired = level == Level::ExactlyOnce;
    let mut findings = Vec::new();
    for store in catalog.values().filter(|store| store.is_merge_tree()) {
        let (name, (setting, window)) = (&store.name, windows.of(store));
        let Some((blocks, seconds)) = recent_blocks(ask, name)? else {
            continue;
        };
        let lasts = window.saturating_mul(seconds) / blocks;
        if window > 0 && lasts < WANTED_SECONDS {
            let then = if is_repaired {
                "spool must check the table before it repeats an unanswered insert"
            } else {
                "an insert that got no answer may be stored twice"
            };
            let hour = blocks.saturating_mul(3600).div_ceil(seconds);
            findings.push(Finding {
                warning: !is_repaired,
                message: format!(
                    "{name} took {blocks} blocks in {seconds} s, which uses up its deduplication window of \
                     {window} in {lasts} s; after a longer outage {then}"
                ),
                fix: Some(format!("ALTER TABLE {name} MODIFY SETTING {setting} = {hour}")),
            });
        }
    }
    Ok(findings)
}

/// How many blocks were inserted lately, if any, and in how many seconds.
fn recent_blocks(ask: Ask<'_>, table: &Name) -> Result<Option<(u64, u64)>, Error> {
    let select = format!(
        "SELECT [toString(count()),toString(now()-min(modification_time))] AS r FROM system.parts \
         WHERE database={} AND table={} AND level=0 AND data_version=min_block_number \
         AND modification_time>now()-{SAMPLE_SECONDS}",
        string(&table.database),
        string(&table.table)
    );
    let row = ask(&select)?.into_iter().flatten().flatten();
    Ok(
        match row
            .filter_map(|number| number.parse().ok())
            .collect::<Vec<u64>>()[..]
        {
            [blocks, seconds] if blocks > 0 => Some((blocks, seconds.max(MIN_SAMPLE_SECONDS))),
            _ => None,
        },
    )
}
