//! The settings that we pin on our requests, and what a user's profile lets us do about each.

use std::collections::BTreeMap;

use super::error::Error;
use super::gateway::{Gateway, Parameters, TOKEN};
use super::mapping;
use super::sql::{identifier, string};
use super::statement::Statement;

type Pins = &'static [(&'static str, &'static str)];

/// Without these, a 200 may stand for rows that were not stored.
const STORING: Pins = &[("timeout_overflow_mode", "throw")];
/// The same, for a table with views, for one with shards, and for inserts that must be
/// asynchronous.
const VIEWS: Pins = &[("materialized_views_ignore_errors", "0")];
const SHARDS: Pins = &[
    ("distributed_foreground_insert", "1"),
    ("insert_distributed_sync", "1"),
    ("skip_unavailable_shards", "0"),
];
const ASYNCHRONOUS: Pins = &[("wait_for_async_insert", "1")];

/// Without these a SELECT may leave rows out, even one that feeds an INSERT.
const EVERY_ROW: Pins = &[
    ("limit", "0"),
    ("offset", "0"),
    ("read_overflow_mode", "throw"),
    ("result_overflow_mode", "throw"),
    ("additional_result_filter", ""),
    ("additional_table_filters", "{}"),
];

/// Without these a token may be ignored.
const DEDUPLICATING: Pins = &[
    ("async_insert", "0"),
    ("insert_deduplicate", "1"),
    ("deduplicate_insert", "enable"),
    ("use_strict_insert_block_limits", "0"),
];
/// On 26.1, `enable_when_possible` ignores the token.
const DEDUPLICATING_SELECT: Pins = &[("deduplicate_insert_select", "enable_even_for_bad_queries")];
const DEDUPLICATING_VIEWS: Pins = &[("deduplicate_blocks_in_dependent_materialized_views", "1")];

/// Without these a look may miss rows that are there, or see rows that are not.
const LOOKING: Pins = &[
    ("timeout_overflow_mode", "throw"),
    ("timeout_overflow_mode_leaf", "throw"),
    ("read_overflow_mode_leaf", "throw"),
    ("group_by_overflow_mode", "throw"),
    ("set_overflow_mode", "throw"),
    ("sort_overflow_mode", "throw"),
    ("transfer_overflow_mode", "throw"),
    ("skip_unavailable_shards", "0"),
    ("use_query_cache", "0"),
    ("apply_deleted_mask", "1"),
    ("final", "0"),
];

/// Without these a request may fail, but never unnoticed. They are sent only if the profile
/// differs.
const CONVENIENT: Pins = &[
    ("send_progress_in_http_headers", "0"),
    ("http_write_exception_in_output_format", "0"),
    ("max_partitions_per_insert_block", "0"),
    ("empty_result_for_aggregation_by_empty_set", "0"),
    ("force_primary_key", "0"),
    ("force_index_by_date", "0"),
    ("enable_http_compression", "1"),
];

/// With the first, a `query_id` would end the request that it asks about. With the second, a column
/// that was dropped since would be skipped in silence. Either is worth a try, but not a pause.
const CAUTIOUS: Pins = &[
    ("replace_running_query", "0"),
    ("input_format_skip_unknown_fields", "0"),
];

/// Switched off to read the profile, which hides what the profile says of them. So they are always
/// sent.
pub const OFF_WHILE_READING: [&str; 3] = ["limit", "offset", "use_query_cache"];

/// Only read, or set to a value that varies.
const OTHERS: &[&str] = &[
    TOKEN,
    "receive_timeout",
    "materialize_skip_indexes_on_insert",
    "exclude_materialize_skip_indexes_on_insert",
    "max_block_size",
    "max_threads",
    "max_query_size",
    "output_format_parallel_formatting",
];

#[derive(Debug, Default)]
struct Setting {
    value: String,
    locked: bool,
    min: Option<u64>,
    max: Option<u64>,
}

/// Our settings as one server has them for our user. Those that it does not list are never sent.
#[derive(Debug, Default)]
pub struct Profile {
    settings: BTreeMap<String, Setting>,
    pub user: String,
    pub version: String,
    /// For times that name none, in a column that has none.
    pub zone: String,
    /// As the server saw it, for the request that read this.
    query_id: String,
    pub gateway: Gateway,
}

/// A setting that the profile holds at a value that is not safe.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LockedSetting {
    pub message: String,
    pub fix: String,
}

impl Profile {
    /// Gives the rows that [`Self::parse`] takes.
    pub fn query() -> String {
        let groups = [
            STORING,
            VIEWS,
            SHARDS,
            ASYNCHRONOUS,
            EVERY_ROW,
            LOOKING,
            CONVENIENT,
            CAUTIOUS,
        ];
        let groups =
            groups
                .into_iter()
                .chain([DEDUPLICATING, DEDUPLICATING_SELECT, DEDUPLICATING_VIEWS]);
        let names = groups
            .chain([mapping::SETTINGS])
            .flatten()
            .map(|(name, _)| name)
            .chain(OTHERS);
        format!(
            "SELECT [name,value,toString(readonly),ifNull(min,''),ifNull(max,'')] AS r FROM system.settings \
             WHERE name IN ({}) UNION ALL SELECT [currentUser(),version(),queryID(),timezone()]",
            names.map(|name| string(name)).collect::<Vec<_>>().join(",")
        )
    }

    pub fn parse(rows: &[Vec<String>]) -> Option<Self> {
        let mut profile = Self::default();
        for row in rows {
            match row.as_slice() {
                [user, version, query_id, zone] => {
                    (profile.user, profile.version) = (user.clone(), version.clone());
                    (profile.query_id, profile.zone) = (query_id.clone(), zone.clone());
                }
                [name, value, readonly, min, max] => {
                    let (locked, min, max) = (readonly != "0", min.parse().ok(), max.parse().ok());
                    profile.settings.insert(
                        name.clone(),
                        Setting {
                            value: value.clone(),
                            locked,
                            min,
                            max,
                        },
                    );
                }
                _ => return None,
            }
        }
        (!profile.settings.is_empty() && !profile.version.is_empty()).then_some(profile)
    }

    pub fn value(&self, name: &str) -> Option<&str> {
        self.settings
            .get(name)
            .map(|setting| setting.value.as_str())
    }

    /// Adds a setting, if the server has it and the profile allows the value.
    pub fn set(&self, parameters: &mut Parameters, name: &str, value: &str) {
        if self
            .settings
            .get(name)
            .is_some_and(|setting| setting.allows(value))
        {
            parameters.retain(|(earlier, _)| earlier != name);
            parameters.push((name.to_owned(), value.to_owned()));
        }
    }

    /// Every setting that we may pin, a token, a query id, and a value that no profile has by
    /// chance.
    pub fn for_gateway_probe(&self) -> Parameters {
        let groups = [
            STORING,
            VIEWS,
            SHARDS,
            EVERY_ROW,
            LOOKING,
            CAUTIOUS,
            mapping::SETTINGS,
        ];
        let deduplicating = [DEDUPLICATING, DEDUPLICATING_SELECT, DEDUPLICATING_VIEWS];
        let mut parameters = self.pin(self.pin(Parameters::new(), &groups), &deduplicating);
        let proof = format!("spool-proof-{:016x}", fastrand::u64(..));
        self.set(&mut parameters, "max_block_size", "4243");
        self.set(&mut parameters, TOKEN, &proof);
        parameters.push(("query_id".to_owned(), proof));
        parameters
    }

    /// For a profile that was read with `sent`: the first setting of those that has not arrived.
    pub fn lacks<'a>(&self, sent: &'a Parameters) -> Option<&'a str> {
        let is_lacking =
            |(name, value): &&(String, String)| self.value(name).is_some_and(|got| got != value);
        sent.iter().find(is_lacking).map(|(name, _)| name.as_str())
    }

    pub fn has_query_id_of(&self, sent: &Parameters) -> bool {
        sent.iter()
            .any(|(name, value)| name == "query_id" && *value == self.query_id)
    }

    /// For questions about the server and its tables, whose answers show it if they are cut short.
    pub fn for_catalog(&self) -> Parameters {
        let mut parameters = Parameters::new();
        for (name, value) in [CONVENIENT, EVERY_ROW, LOOKING].into_iter().flatten() {
            if self.value(name) != Some(value) || OFF_WHILE_READING.contains(name) {
                self.set(&mut parameters, name, value);
            }
        }
        parameters
    }

    /// For asking whether a `query_id` is in use, which must work where a look cannot.
    pub fn for_query_id(&self) -> Parameters {
        self.pin(self.for_catalog(), &[CAUTIOUS])
    }

    pub fn for_look(&self) -> Result<Parameters, Error> {
        match self.locked_for_look() {
            Some(locked_setting) => {
                Err(Error::operator(locked_setting.message, locked_setting.fix))
            }
            None => Ok(self.pin(self.for_catalog(), &[EVERY_ROW, LOOKING, CAUTIOUS])),
        }
    }

    /// For an INSERT and for its dry run, which must read the rows alike.
    pub fn for_insert(
        &self,
        insert: &Statement,
        own: &BTreeMap<String, String>,
    ) -> Result<Parameters, Error> {
        let asynchronous = self.locked_setting(&[&[("async_insert", "0")]]).is_some();
        let essential = [
            STORING,
            only_if(insert.feeds_views, VIEWS),
            only_if(insert.is_distributed(), SHARDS),
            only_if(asynchronous, ASYNCHRONOUS),
            only_if(insert.selects(), EVERY_ROW),
            only_if(insert.selects(), mapping::SETTINGS),
        ];
        if let Some(locked_setting) = self.locked_setting(&essential) {
            return Err(Error::operator(locked_setting.message, locked_setting.fix));
        }
        let mut parameters = self.for_catalog();
        parameters.retain(|(name, _)| !own.contains_key(name));
        parameters.extend(own.clone());
        // A view may have been created since the table was read.
        let wanted = [VIEWS, CAUTIOUS, DEDUPLICATING, DEDUPLICATING_VIEWS];
        let parameters = self.pin(self.pin(parameters, &wanted), &essential);
        Ok(self.pin(
            parameters,
            &[only_if(insert.selects(), DEDUPLICATING_SELECT)],
        ))
    }

    pub fn locked_for_look(&self) -> Option<LockedSetting> {
        self.locked_setting(&[EVERY_ROW, LOOKING, &CAUTIOUS[..1]])
    }

    pub fn locked_for_tokens(&self, selects: bool, feeds_views: bool) -> Option<LockedSetting> {
        self.locked_setting(&[
            DEDUPLICATING,
            only_if(selects, DEDUPLICATING_SELECT),
            only_if(feeds_views, DEDUPLICATING_VIEWS),
        ])
    }

    fn pin(&self, mut parameters: Parameters, groups: &[Pins]) -> Parameters {
        for (name, value) in groups.iter().copied().flatten() {
            self.set(&mut parameters, name, value);
        }
        parameters
    }

    fn locked_setting(&self, groups: &[Pins]) -> Option<LockedSetting> {
        groups.iter().copied().flatten().find_map(|&(name, wanted)| {
            let setting = self.settings.get(name)?;
            (!setting.allows(wanted) && !is_as_good(name, &setting.value)).then(|| LockedSetting {
                message: format!(
                    "the profile of the ClickHouse user {} holds {name} at {}, and spool needs {}",
                    self.user,
                    string(&setting.value),
                    string(wanted)
                ),
                fix: format!(
                    "Lift the profile's constraint on {name}, or: ALTER USER {} SETTINGS {name} = {}",
                    identifier(&self.user),
                    string(wanted)
                ),
            })
        })
    }
}

impl Setting {
    fn allows(&self, value: &str) -> bool {
        let in_range =
            |number| (self.min.unwrap_or(0)..=self.max.unwrap_or(u64::MAX)).contains(&number);
        let may_change_to = !self.locked && value.parse().ok().is_none_or(in_range);
        self.value == value || may_change_to
    }
}

fn is_as_good(name: &str, value: &str) -> bool {
    match name {
        // The other values defer to `insert_deduplicate`, or insist.
        "deduplicate_insert" => value != "disable",
        "short_circuit_function_evaluation" => value == "force_enable",
        _ => false,
    }
}

fn only_if(condition: bool, pins: Pins) -> Pins {
    if condition { pins } else { &[] }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_config_refuses_each_setting_that_an_insert_would_override() {
        let groups = [
            STORING,
            VIEWS,
            SHARDS,
            ASYNCHRONOUS,
            EVERY_ROW,
            CAUTIOUS,
            mapping::SETTINGS,
        ];
        let is_accepted = |name: &&str| {
            let text = format!(
                "nats: {{stream: S}}\nclickhouse: {{sink_table: t, settings: {{{name}: 1}}}}"
            );
            crate::config::parse(text.as_bytes(), std::path::Path::new("."), &|_| None).is_ok()
        };
        let groups =
            groups
                .into_iter()
                .chain([DEDUPLICATING, DEDUPLICATING_SELECT, DEDUPLICATING_VIEWS]);
        let names = groups
            .flatten()
            .map(|(name, _)| *name)
            .chain(["max_threads"]);
        assert_eq!(Vec::from_iter(names.filter(is_accepted)), ["max_threads"]);
    }
}
