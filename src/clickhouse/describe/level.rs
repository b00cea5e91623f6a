//! What a table lets us promise, and why no more. A plain function of what was read from the
//! server.

use super::definition::{Catalog, Definition, Name, typed};
use crate::clickhouse::ddl;
use crate::clickhouse::error::Error;
use crate::clickhouse::mapping::Mapping;
use crate::clickhouse::row::Tiebreaker;
use crate::clickhouse::server::Finding;
use crate::clickhouse::settings::LockedSetting;
use crate::clickhouse::statement::Level;

pub const IDENTITY: [&str; 2] = ["nats_sequence", "nats_timestamp"];
/// The last is needed only where a message can make several rows.
const IDENTITY_TYPES: [(&str, &str); 3] = [
    (IDENTITY[0], "UInt64"),
    (IDENTITY[1], "DateTime64(9)"),
    (ITEM, "UInt32"),
];
pub const ITEM: &str = "nats_item";
const ADVISED_WINDOW: u64 = 100_000;
const ADVISED_WINDOW_SECONDS: u64 = 7 * 24 * 3600;
/// The oldest release on which a token was measured to hold when rows are left out of the retry.
const OLDEST_RELEASE: (u32, u32) = (24, 8);

/// The server's settings for tables that have none of their own.
#[derive(Debug, Clone, Copy)]
pub struct Windows {
    pub plain: u64,
    pub replicated: u64,
    pub replicated_seconds: u64,
}

impl Default for Windows {
    /// The least that any release ships with.
    fn default() -> Self {
        Self {
            plain: 0,
            replicated: 100,
            replicated_seconds: 3600,
        }
    }
}

impl Windows {
    /// The setting that holds a table's window, and its value.
    pub fn of(&self, table: &Definition) -> (&'static str, u64) {
        let (name, default) = if table.is_replicated() {
            ("replicated_deduplication_window", self.replicated)
        } else {
            ("non_replicated_deduplication_window", self.plain)
        };
        (name, table.setting(name).unwrap_or(default))
    }
}

/// What we may see of the table's rows.
#[derive(Debug, Clone, Default)]
pub struct Access {
    pub identity: bool,
    pub payload: bool,
    pub sync_replica: bool,
    /// Something in front of the replicas keeps us from tying a look to the one that has caught up.
    pub drops_sessions: bool,
    /// A row policy that hides rows from us.
    pub policy: Option<String>,
    pub locked_setting: Option<LockedSetting>,
}

pub struct Survey<'a> {
    pub target: &'a Definition,
    /// Every table and view that rows reach from there, as far as we may see them.
    pub catalog: &'a Catalog,
    /// The columns that we fill, each with what besides the message goes into it.
    pub filled: Vec<(String, String)>,
    pub payload_column: Option<&'a str>,
    pub makes_many_rows: bool,
    /// Whether each of those rows holds its message's payload.
    pub repeats_payload: bool,
    pub windows: Windows,
    pub access: Access,
    pub locked_for_tokens: Option<LockedSetting>,
    pub has_tokens: bool,
    pub user: &'a str,
    pub version: &'a str,
}

#[derive(Debug)]
pub struct Rating {
    pub level: Level,
    pub by_identity: bool,
    pub by_payload: bool,
    pub findings: Vec<Finding>,
}

/// The table that holds the rows: for a Distributed table, that of its shards.
pub fn store<'a>(target: &'a Definition, catalog: &'a Catalog) -> Option<&'a Definition> {
    if target.is_distributed() {
        catalog.get(&target.destination()?)
    } else {
        Some(target)
    }
}

pub fn feeds_views(target: &Definition, catalog: &Catalog) -> bool {
    !target.views.is_empty() || store(target, catalog).is_some_and(|store| !store.views.is_empty())
}

/// Fails for a table that would lose rows.
pub fn judge(survey: &Survey<'_>) -> Result<Rating, Error> {
    let mut judge = Judge {
        survey,
        level: Level::ExactlyOnce,
        findings: Vec::new(),
        seen: Vec::new(),
    };
    judge.server();
    judge.many_rows();
    judge.deduplication(survey.target, &survey.filled)?;
    let (by_identity, by_payload) = judge.looks();
    Ok(Rating {
        level: judge.level,
        by_identity,
        by_payload,
        findings: judge.findings,
    })
}

/// With a default, rows from before the column was added would look like another stream's.
pub fn tiebreakers(
    mapping: &Mapping,
    store: &Definition,
) -> impl Iterator<Item = Tiebreaker> + Clone {
    mapping.tiebreakers().iter().copied().filter(|tiebreaker| {
        store
            .column(tiebreaker.column())
            .is_some_and(|column| column.default_kind.is_empty())
    })
}

/// Leaves the level as it is, since a table that one stream fills needs no tiebreaker.
pub fn no_tiebreaker(table: &Definition, unreadable: Option<Tiebreaker>, user: &str) -> Finding {
    let (name, user) = (&table.name, typed(user));
    let fix = match (
        unreadable.map(Tiebreaker::column),
        table.column("nats_stream"),
    ) {
        (Some(column), _) => Some(format!("GRANT SELECT({column}) ON {name} TO {user}")),
        (None, None) => Some(format!(
            "ALTER TABLE {name} ADD COLUMN nats_stream LowCardinality(String)"
        )),
        (None, Some(_)) => None,
    };
    let message = format!(
        "if several streams of one NATS server fill {name}, spool may take another's row for its own, \
         since it can compare neither nats_stream nor raw"
    );
    Finding {
        warning: false,
        message,
        fix,
    }
}

struct Judge<'a> {
    survey: &'a Survey<'a>,
    level: Level,
    findings: Vec<Finding>,
    seen: Vec<&'a Name>,
}

impl<'a> Judge<'a> {
    /// Notes why the level is at most `level`.
    fn cap(&mut self, level: Level, message: String, fix: impl Into<Option<String>>) {
        self.level = self.level.min(level);
        self.findings.push(Finding {
            warning: level == Level::AtLeastOnce,
            message,
            fix: fix.into(),
        });
    }

    fn doubles(&mut self, cause: String, fix: impl Into<Option<String>>) {
        self.cap(
            Level::AtLeastOnce,
            format!("{cause}, so an insert that gets no answer may be stored twice"),
            fix,
        );
    }

    fn blind(&mut self, cause: String, fix: impl Into<Option<String>>) {
        self.cap(
            Level::Deduplicated,
            format!("{cause}, so spool cannot check whether an unanswered insert was stored"),
            fix,
        );
    }

    fn server(&mut self) {
        let Survey {
            version,
            has_tokens,
            locked_for_tokens,
            ..
        } = self.survey;
        let mut numbers = version.split('.').map(|number| number.parse().unwrap_or(0));
        let release = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
        let fix = format!(
            "Upgrade ClickHouse to {}.{} or later.",
            OLDEST_RELEASE.0, OLDEST_RELEASE.1
        );
        if !has_tokens {
            self.doubles(
                format!("ClickHouse {version} has no deduplication tokens"),
                fix,
            );
        } else if release < OLDEST_RELEASE {
            let message = format!(
                "ClickHouse {version} is old, and may double rows of a batch that holds a bad one"
            );
            self.findings.push(Finding {
                warning: true,
                message,
                fix: Some(fix),
            });
        }
        if let Some(LockedSetting { message, fix }) = locked_for_tokens.clone() {
            self.doubles(message, fix);
        }
    }

    fn many_rows(&mut self) {
        let Survey {
            target,
            repeats_payload,
            makes_many_rows: true,
            ..
        } = self.survey
        else {
            return;
        };
        let Definition {
            name, sorting_key, ..
        } = target;
        let mut warn = |message, fix: &str| {
            self.findings.push(Finding {
                warning: true,
                message,
                fix: Some(fix.to_owned()),
            });
        };
        if *repeats_payload {
            let message = format!("each row of a message repeats its whole payload in {name}");
            warn(
                message,
                "Drop the column raw, or map it to the path of decode.split.",
            );
        }
        let is_keyed_by_message =
            sorting_key.contains("nats_sequence") && !sorting_key.contains("nats_item");
        if target.is_merge_tree() && !target.keeps_rows() && is_keyed_by_message {
            let message = format!("{name} may merge the rows of one message into one");
            warn(
                message,
                "Use a table whose ORDER BY has nats_item after nats_sequence.",
            );
        }
    }

    /// Follows the rows from `table` to wherever they end up. A retry must be dropped in every such
    /// place.
    fn deduplication(
        &mut self,
        table: &'a Definition,
        filled: &[(String, String)],
    ) -> Result<(), Error> {
        let Definition { name, engine, .. } = table;
        if self.seen.contains(&name) {
            return Ok(());
        }
        self.seen.push(name);
        match engine.as_str() {
            _ if table.is_merge_tree() => self.merge_tree(table, filled),
            "MaterializedView" => self.follow(table.destination(), name, &table.view_results())?,
            "Distributed" => {
                check_sharding_key(table, filled)?;
                let defaults = table
                    .columns
                    .iter()
                    .filter(|column| column.default_kind == "DEFAULT");
                let defaults =
                    defaults.map(|column| (column.name.clone(), column.default_expression.clone()));
                let filled: Vec<_> = filled.iter().cloned().chain(defaults).collect();
                self.follow(table.destination(), name, &filled)?;
            }
            "Null" if table.views.is_empty() && *name == self.survey.target.name => self.cap(
                Level::AtLeastOnce,
                format!("{name} is a Null table with no views, so it discards every row"),
                "Create a materialized view of it, or name another table.".to_owned(),
            ),
            "Null" => {}
            _ => self.doubles(
                format!("{name} is a {engine} table, which ignores deduplication tokens"),
                "Use a MergeTree table; `spool init` prints one.".to_owned(),
            ),
        }
        table
            .views
            .iter()
            .try_for_each(|view| self.follow(Some(view.clone()), name, &[]))
    }

    fn follow(
        &mut self,
        next: Option<Name>,
        from: &Name,
        filled: &[(String, String)],
    ) -> Result<(), Error> {
        let Survey { catalog, user, .. } = self.survey;
        match next.map(|name| catalog.get(&name).ok_or(name)) {
            Some(Ok(table)) => return self.deduplication(table, filled),
            Some(Err(name)) => self.doubles(
                format!("{from} passes rows to {name}, which spool cannot see and which may not deduplicate"),
                format!("GRANT SHOW TABLES, SHOW COLUMNS ON {name} TO {}", typed(user)),
            ),
            None => self.doubles(format!("spool cannot tell where {from} puts its rows"), None),
        }
        Ok(())
    }

    fn merge_tree(&mut self, table: &Definition, filled: &[(String, String)]) {
        let (name, windows) = (&table.name, self.survey.windows);
        let (setting, window) = windows.of(table);
        if window == 0 {
            self.doubles(
                format!("{name} has no deduplication window"),
                format!("ALTER TABLE {name} MODIFY SETTING {setting} = {ADVISED_WINDOW}"),
            );
        } else if table.is_replicated() {
            let setting = "replicated_deduplication_window_seconds";
            let seconds = table.setting(setting).unwrap_or(windows.replicated_seconds);
            let fix =
                format!("ALTER TABLE {name} MODIFY SETTING {setting} = {ADVISED_WINDOW_SECONDS}");
            if seconds == 0 {
                self.doubles(format!("{name} forgets a deduplication token at once"), fix);
            } else if seconds < ADVISED_WINDOW_SECONDS {
                let message = format!(
                    "{name} forgets a deduplication token after {seconds} s; an outage may last longer"
                );
                self.findings.push(Finding {
                    warning: false,
                    message,
                    fix: Some(fix),
                });
            }
        }
        if let Some(function) = table.unrepeatable(&table.partition_key, filled) {
            self.doubles(
                format!("the partition key of {name} depends on {function}"),
                "Partition by a time that comes with the message, such as toYYYYMM(nats_timestamp)."
                    .to_owned(),
            );
        }
    }

    /// Whether rows can be found by identity, and whether by payload.
    fn looks(&mut self) -> (bool, bool) {
        let Survey {
            target,
            catalog,
            access,
            payload_column,
            ..
        } = self.survey;
        let (name, user) = (&target.name, typed(self.survey.user));
        if feeds_views(target, catalog) {
            let message = format!(
                "{name} feeds materialized views, and finding a row in it says nothing of them"
            );
            self.cap(Level::Deduplicated, message, None);
        }
        let Some(store) = store(target, catalog).filter(|store| store.engine != "Null") else {
            self.level = self.level.min(Level::Deduplicated);
            return (false, false);
        };
        if !store.keeps_rows() {
            self.blind(
                format!(
                    "{} is a {} table, which does not keep rows as inserted",
                    store.name, store.engine
                ),
                None,
            );
            return (false, false);
        }
        if target.is_distributed() && store.is_replicated() {
            let fix = format!(
                "Name {} itself, with the replicas of one shard in clickhouse.url.",
                store.name
            );
            self.blind(format!("{name} may read from a replica that lags"), fix);
            return (false, false);
        }
        if target.is_distributed() {
            let message = format!("{name} passes rows to shards, whose restarts spool cannot see");
            self.cap(
                Level::Deduplicated,
                message,
                "Run `spool verify` after a shard has crashed.".to_owned(),
            );
        }

        let has_identity = self.identity_columns(store);
        let lacks_select = match has_identity {
            true => !access.identity,
            false => payload_column.is_some() && !access.payload,
        };
        if lacks_select {
            self.blind(
                format!("{user} may not read {name}"),
                format!("GRANT SELECT ON {name} TO {user}"),
            );
        }
        let findings = self.findings.len();
        if store.is_replicated() && !access.sync_replica {
            let fix = format!("GRANT SYSTEM SYNC REPLICA ON {name} TO {user}");
            self.blind(
                format!("{user} may not wait for a replica of {name} to catch up"),
                fix,
            );
        }
        if access.drops_sessions {
            let fix = "Let the gateway pass session_id and session_check, or list the replicas in clickhouse.url.";
            self.blind(
                format!("a gateway hides which replica of {name} answers"),
                fix.to_owned(),
            );
        }
        if let Some(policy) = &access.policy {
            let fix = format!("CREATE ROW POLICY spool ON {name} USING 1 TO {user}");
            self.blind(
                format!(
                    "the row policy {} hides rows of {name} from {user}",
                    typed(policy)
                ),
                fix,
            );
        }
        if let Some(LockedSetting { message, fix }) = access.locked_setting.clone() {
            self.blind(message, fix);
        }
        let sees_all = self.findings.len() == findings;
        if has_identity && store.is_merge_tree() && !is_indexed(store) {
            let name = &store.name;
            self.findings.push(Finding {
                warning: false,
                message: format!("{name} has no index on nats_timestamp, so each look scans the table"),
                fix: Some(format!(
                    "ALTER TABLE {name} ADD INDEX spool_look nats_timestamp TYPE minmax GRANULARITY 1"
                )),
            });
        }
        let keeps_payload = payload_column.is_some_and(|column| !store.column_expires(column));
        (
            sees_all && has_identity && access.identity,
            sees_all && keeps_payload && access.payload,
        )
    }

    fn identity_columns(&mut self, store: &Definition) -> bool {
        let target = self.survey.target;
        let findings = self.findings.len();
        let needed = &IDENTITY_TYPES[..2 + usize::from(self.survey.makes_many_rows)];
        for table in if target.is_distributed() {
            vec![store, target]
        } else {
            vec![store]
        } {
            let (mut causes, mut changes) = (Vec::new(), Vec::new());
            for &(name, kind) in needed {
                let Some(column) = table.column(name) else {
                    causes.push(format!("no column {name}"));
                    let codec = if table.is_merge_tree() {
                        " CODEC(Delta, ZSTD)"
                    } else {
                        ""
                    };
                    changes.push(format!("ADD COLUMN {name} {kind}{codec}"));
                    continue;
                };
                let zoned = kind.replace(')', ", '");
                if column.type_name != kind
                    && !(zoned != kind && column.type_name.starts_with(&zoned))
                {
                    causes.push(format!("{name} as {} instead of {kind}", column.type_name));
                    changes.push(format!("MODIFY COLUMN {name} {kind}"));
                } else if !matches!(column.default_kind.as_str(), "" | "DEFAULT") {
                    causes.push(format!("{name} as {}", column.default_kind));
                    changes.push(format!(
                        "MODIFY COLUMN {name} REMOVE {}",
                        column.default_kind
                    ));
                } else if table.column_expires(name) {
                    causes.push(format!("a TTL on {name}"));
                    changes.push(format!("MODIFY COLUMN {name} REMOVE TTL"));
                }
            }
            if !causes.is_empty() {
                let fix = format!("ALTER TABLE {} {}", table.name, changes.join(", "));
                self.blind(format!("{} has {}", table.name, causes.join(" and ")), fix);
            }
        }
        let is_ours = |name: &str| {
            self.survey
                .filled
                .iter()
                .any(|(column, sql)| column == name && sql.is_empty())
        };
        if self.findings.len() == findings && !needed.iter().all(|(name, _)| is_ours(name)) {
            self.blind(
                "clickhouse.columns puts something else in nats_sequence, nats_timestamp or nats_item"
                    .to_owned(),
                "Take them out of clickhouse.columns.".to_owned(),
            );
        }
        self.findings.len() == findings
    }
}

/// With such a key a retry deals the rows out anew, and each shard drops or keeps its new share
/// whole.
fn check_sharding_key(table: &Definition, filled: &[(String, String)]) -> Result<(), Error> {
    let Some(function) = table
        .argument(3)
        .and_then(|key| table.unrepeatable(key, filled))
    else {
        return Ok(());
    };
    let column = ["nats_sequence", "raw"]
        .into_iter()
        .find(|name| table.column(name).is_some());
    Err(Error::operator(
        format!(
            "the sharding key of {} depends on {function}, so a retry would lose rows and double others",
            table.name
        ),
        format!(
            "Create it again with a key that depends on the row alone, such as cityHash64({}).",
            column.unwrap_or("a column")
        ),
    ))
}

fn is_indexed(table: &Definition) -> bool {
    let minmax = table
        .indexes()
        .into_iter()
        .filter(|(_, kind)| kind.starts_with("minmax"));
    let leading_key = ddl::list(&table.sorting_key).into_iter().take(1);
    let mut keys = minmax.map(|(expression, _)| expression).chain(leading_key);
    keys.any(|key| {
        ddl::mentions(key)
            .1
            .iter()
            .any(|name| IDENTITY.contains(&name.as_str()))
    })
}
