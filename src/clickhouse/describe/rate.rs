//! Whether a table's deduplication window outlasts an outage, at the rate that all its writers use it up.

use super::Reader;
use super::definition::Name;
use crate::clickhouse::client::{Client, unless_refused};
use crate::clickhouse::server::{Error, Finding, Level, Table};
use crate::clickhouse::sql::string;

/// The server lists a part for eight minutes after it has been merged away.
const SAMPLE_SECONDS: u64 = 300;
/// A shorter sample would take one burst for a rate.
const MIN_SAMPLE_SECONDS: u64 = 10;
const WANTED_SECONDS: u64 = 600;

impl Client {
    /// For `spool check`. Finds nothing if we may not read `system.parts`.
    pub fn insert_rate_findings(&self, table: &Table) -> Vec<Finding> {
        let findings = self.call(|profile| Reader { client: self, profile }.rate_findings(table));
        findings.unwrap_or_else(|error| {
            let message = format!("the table's insert rate could not be measured: {error}");
            vec![Finding { warning: false, message, fix: None }]
        })
    }
}

impl Reader<'_> {
    fn rate_findings(&self, table: &Table) -> Result<Vec<Finding>, Error> {
        let target = self.definition(&Name::new(&table.statement.database, &table.statement.table))?;
        let catalog = self.downstream(&target)?;
        let windows = self.windows(&catalog)?;
        let is_repaired = table.statement.level == Level::ExactlyOnce;
        let mut findings = Vec::new();
        for store in catalog.values().filter(|store| store.is_merge_tree()) {
            let (name, (setting, window)) = (&store.name, windows.of(store));
            let Some((blocks, seconds)) = self.recent_blocks(name)? else { continue };
            let lasts = window.saturating_mul(seconds) / blocks;
            if window > 0 && lasts < WANTED_SECONDS {
                let then = if is_repaired {
                    "spool must look for a batch in doubt"
                } else {
                    "a batch in doubt may be stored twice"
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
    fn recent_blocks(&self, table: &Name) -> Result<Option<(u64, u64)>, Error> {
        let select = format!(
            "SELECT [toString(count()),toString(now()-min(modification_time))] AS r FROM system.parts \
             WHERE database={} AND table={} AND level=0 AND data_version=min_block_number \
             AND modification_time>now()-{SAMPLE_SECONDS}",
            string(&table.database),
            string(&table.table)
        );
        let row = unless_refused(self.rows(&select))?.into_iter().flatten().flatten();
        Ok(match row.filter_map(|number| number.parse().ok()).collect::<Vec<u64>>()[..] {
            [blocks, seconds] if blocks > 0 => Some((blocks, seconds.max(MIN_SAMPLE_SECONDS))),
            _ => None,
        })
    }
}
