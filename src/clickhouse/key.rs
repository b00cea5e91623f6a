//! Telling rows apart by some of their columns, for rows that another writer has stored.
//!
//! The server computes a message's key, since the columns may be `MATERIALIZED` from its payload.

use super::server::Table;
use super::sql::identifier;

pub struct Key {
    /// An expression over the table's columns.
    pub(super) hash_sql: String,
    /// Gives it for each row that some messages would make.
    pub(super) dry_run_sql: String,
}

impl Key {
    /// Fails with the reason why these columns will not do.
    pub fn new(table: &Table, columns: &[String]) -> Result<Self, String> {
        let Some(dry_run) = &table.dry_run else {
            return Err("the table cannot be read".into());
        };
        for name in columns {
            match dry_run.columns.iter().find(|(known, _)| known == name) {
                Some((_, None)) => {}
                Some((_, Some(why_not))) => {
                    return Err(format!(
                        "the column {name} cannot be part of a key: {why_not}"
                    ));
                }
                None => {
                    let usable = dry_run
                        .columns
                        .iter()
                        .filter(|(_, why_not)| why_not.is_none());
                    let usable = Vec::from_iter(usable.map(|(name, _)| name.as_str())).join(", ");
                    return Err(format!(
                        "the table has no column {name:?}. A key can be made of: {usable}"
                    ));
                }
            }
        }
        // Of the values and not their text, which depends on settings such as the time zone.
        let hash = |name: &String| format!("ifNull(cityHash64({}),1)", identifier(name));
        let hash_sql = format!(
            "cityHash64({})",
            Vec::from_iter(columns.iter().map(hash)).join(",")
        );
        Ok(Self {
            dry_run_sql: dry_run.select(&hash_sql),
            hash_sql,
        })
    }
}
