//! Reads a table, and all that its rows pass through, into a [`Table`].
//!
//! A plain table takes three small requests: its definition, an empty SELECT and an empty INSERT.
//! It needs no grant beyond INSERT. In between, a fingerprint tells whether it must be read again.

mod definition;
mod expressions;
mod level;
#[cfg(test)]
mod level_tests;
mod rate;

use parking_lot::Mutex;
use xxhash_rust::xxh64::xxh64;

use super::connection::{Connection, Effort, Query, Rows, unless_refused};
use super::error::Error;
use super::mapping::{Contents, Input, Mapping};
use super::row::Tiebreaker;
use super::server::{Finding, Session, Table};
use super::settings::Profile;
use super::sql::{identifier, string};
use super::statement::Statement;
use super::statement::{DISTRIBUTED_HOME, SHARED_HOME};
use super::{ddl, replica};
use crate::config::{self, ColumnSource, Columns, Decode};
use definition::{Catalog, Definition, Name};
use level::{Access, IDENTITY, ITEM, Survey, Windows};

/// How far rows are followed through Buffer tables, views and shards.
const MAX_HOPS: usize = 16;

/// What the last description leaves for the requests that follow it.
pub struct Described {
    /// The tables and views that rows pass through.
    names: Vec<Name>,
}

impl Described {
    pub fn nothing(config: &config::ClickHouse) -> Self {
        Self {
            names: vec![Name::new(&config.database, &config.table)],
        }
    }

    /// An expression that changes with every ALTER, and is the same on every replica.
    pub fn fingerprint_sql(&self) -> String {
        let all = |part: fn(&Name) -> &str| {
            Vec::from_iter(self.names.iter().map(|name| string(part(name))))
        };
        // Old servers have no metadata_version, and the pattern then matches nothing.
        format!(
            "(SELECT sum(cityHash64(create_table_query,dependencies_table,COLUMNS('^metadata_version$'),\
             if(match(engine,'^(Replicated|Shared)'),'',concat(toString(uuid),toString(metadata_modification_time))))) \
             FROM system.tables WHERE database IN ({}) AND name IN ({}))",
            all(|name| &name.database).join(","),
            all(|name| &name.table).join(",")
        )
    }
}

pub fn describe(
    connection: &Connection,
    profile: &Profile,
    described: &Mutex<Described>,
) -> Result<Table, Error> {
    let reader = Reader {
        connection,
        profile,
    };
    let mut findings = Vec::new();
    let target = &reader.target(&mut findings)?;
    let catalog = &reader.downstream(target)?;
    let store = level::store(target, catalog).unwrap_or(target);
    let config::ClickHouse {
        columns,
        decode,
        settings,
        ..
    } = &connection.config;
    let zone = settings
        .get("session_timezone")
        .filter(|zone| !zone.is_empty())
        .unwrap_or(&profile.zone);
    let mapping = Mapping::new(
        &target.name.to_string(),
        &target.columns,
        columns,
        decode,
        zone,
    )
    .or_else(|message| {
        // Columns are hidden from a user who has no grant on them, and the server's refusal says
        // so.
        reader.run(&format!(
            "INSERT INTO {} FORMAT Native",
            target.name.quoted()
        ))?;
        Err(Error::operator(
            message,
            "Correct clickhouse.columns, or the table.",
        ))
    })?;

    let (
        sql,
        Contents {
            inputs: fields,
            conversion,
            ..
        },
    ) = insert_sql(&target.name, &mapping);
    let is_converted = !conversion.fields.is_empty() || decode.makes_many_rows();
    let feeds_views = level::feeds_views(target, catalog);
    let windows = reader.windows(catalog)?;
    let (access, tiebreaker) = if store.keeps_rows() {
        reader.access(target, store, &mapping)?
    } else {
        Default::default()
    };
    let filled = filled(target, &mapping, &connection.config.columns);
    let verdict = level::judge(&Survey {
        target,
        catalog,
        filled: filled.clone(),
        payload_column: mapping.payload_column(),
        makes_many_rows: decode.makes_many_rows(),
        repeats_payload: mapping.columns.iter().any(|name| name == "raw")
            && fields.iter().any(|(_, input)| *input == Input::Payload),
        windows,
        access,
        locked_for_tokens: profile.locked_for_tokens(mapping.direct.is_none(), feeds_views),
        has_tokens: profile.value("insert_deduplication_token").is_some(),
        user: &profile.user,
        version: &profile.version,
    })?;
    findings.extend(verdict.findings);
    if verdict.by_identity && tiebreaker.is_none() {
        findings.push(level::no_tiebreaker(
            target,
            level::tiebreakers(&mapping, store).next(),
            &profile.user,
        ));
    }
    findings.extend(rate::findings(
        &|select| reader.cached(select),
        catalog,
        windows,
        verdict.level,
    )?);
    let statement = Statement {
        database: target.name.database.clone(),
        table: target.name.table.clone(),
        home: reader.home(target)?,
        sql,
        fields,
        conversion: serde_json::to_string(&conversion)
            .ok()
            .filter(|_| is_converted)
            .unwrap_or_default(),
        level: verdict.level,
        by_identity: verdict.by_identity,
        payload_column: mapping
            .payload_column()
            .filter(|_| verdict.by_payload)
            .map(str::to_owned),
        feeds_views,
        replicated: target.is_replicated(),
        tiebreaker,
        spool_id: 0,
    };
    let mut names = Described::nothing(&connection.config).names;
    names.extend(
        catalog
            .keys()
            .filter(|name| !names.contains(name))
            .cloned()
            .collect::<Vec<_>>(),
    );
    *described.lock() = Described { names };
    connection.set_replicated(statement.replicated);
    if profile.gateway.strips_settings {
        let message =
            "a gateway strips settings from the URL, so spool carries them in the SQL".to_owned();
        findings.push(Finding {
            warning: false,
            message,
            fix: None,
        });
    }
    let parameters = profile.for_insert(&statement, &connection.config.settings)?;
    connection
        .send_insert(&statement, parameters, &[], &mut || {})
        .map_err(|error| {
            reader
                .find_failing_sql(&error)
                .unwrap_or_else(|| as_table_error(error))
        })?;

    let setting = |name| {
        connection
            .config
            .settings
            .get(name)
            .map(String::as_str)
            .or(profile.value(name))
    };
    let with_indexes = setting("materialize_skip_indexes_on_insert") != Some("0")
        && setting("exclude_materialize_skip_indexes_on_insert").is_none_or(str::is_empty);
    let definitions = catalog
        .values()
        .flat_map(|table| [&table.uuid, &table.create_query]);
    let dry_run = expressions::dry_run(mapping, (target, store), &filled, with_indexes);
    Ok(Table {
        can_ask: !statement.replicated && !profile.gateway.replaces_query_id,
        has_ttl: dry_run.expired.is_some(),
        fingerprint: definitions
            .chain([&statement.sql])
            .fold(0, |hash, text| xxh64(text.as_bytes(), hash)),
        statement,
        findings,
        dry_run: Some(dry_run),
    })
}

fn as_table_error(error: Error) -> Error {
    if error.class != super::Class::Row {
        return error;
    }
    Error::operator(
        format!("the table refuses even an INSERT of no rows: {error}"),
        "Correct clickhouse.columns, or the table.",
    )
}

fn insert_sql(table: &Name, mapping: &Mapping) -> (String, Contents) {
    let columns: Vec<String> = mapping
        .columns
        .iter()
        .map(|column| identifier(column))
        .collect();
    let insert = format!("INSERT INTO {} ({})", table.quoted(), columns.join(","));
    if let Some(contents) = &mapping.direct {
        return (format!("{insert} FORMAT Native"), contents.clone());
    }
    let select = mapping.select(&format!("input({})", string(&mapping.selected.structure)));
    (
        format!("{insert} {select} FORMAT Native"),
        mapping.selected.clone(),
    )
}

/// See [`Survey::filled`]. A column that is mapped falls back on its default; one that is sent
/// never does.
fn filled(table: &Definition, mapping: &Mapping, config: &Columns) -> Vec<(String, String)> {
    let source = |name: &String| {
        let default = table
            .column(name)
            .map_or("", |column| &column.default_expression);
        let is_envelope = name == "raw" || name.starts_with("nats_");
        let configured = match config {
            Columns::Mapped(entries) => entries.iter().find(|(column, _)| column == name),
            _ => None,
        };
        match configured {
            Some((_, ColumnSource::Sql(sql))) => format!("({sql}),({default})"),
            None if is_envelope || *config == Columns::Raw => String::new(),
            _ => format!("({default})"),
        }
    };
    mapping
        .columns
        .iter()
        .map(|name| (name.clone(), source(name)))
        .collect()
}

struct Reader<'a> {
    connection: &'a Connection,
    profile: &'a Profile,
}

impl Reader<'_> {
    fn rows(&self, select: &str) -> Result<Rows, Error> {
        self.connection
            .rows(select, self.profile.for_catalog(), Effort::Light)
    }

    fn cached(&self, select: &str) -> Result<Option<Rows>, Error> {
        self.connection.cached(select, || self.rows(select))
    }

    fn run(&self, sql: &str) -> Result<Vec<u8>, Error> {
        self.connection
            .run(Query::new(sql, self.profile.for_catalog(), Effort::Light))
    }

    /// The server's error for the INSERT speaks of SQL that the user has never seen. So each of
    /// their own expressions is tried alone.
    fn find_failing_sql(&self, refusal: &Error) -> Option<Error> {
        let config = &self.connection.config;
        let (Columns::Mapped(columns), Some(_)) = (&config.columns, refusal.code) else {
            return None;
        };
        let names = ["payload", "subject", "document", "element"];
        let names = &names[..if config.decode == Decode::default() {
            2
        } else {
            4
        }];
        let scope = Vec::from_iter(
            names
                .iter()
                .map(|name| format!("materialize('') AS {name}")),
        )
        .join(",");
        columns.iter().find_map(|(column, source)| {
            let ColumnSource::Sql(sql) = source else {
                return None;
            };
            let error = self
                .run(&format!("SELECT ({sql}\n) FROM (SELECT {scope} LIMIT 0)"))
                .err()?;
            // The server goes on to quote the query.
            let quotes = [
                ";",
                "\n",
                " FROM (SELECT ",
                " in scope SELECT",
                " In scope SELECT",
            ];
            let words = quotes
                .iter()
                .try_fold(&*error.message, |words, quote| words.split(quote).next())?;
            let fix = format!(
                "Correct it in clickhouse.columns. The names in scope are {}.",
                names.join(", ")
            );
            let blamed = Error::operator(
                format!("the sql of column {column:?} does not work: {words}"),
                fix,
            );
            (error.code == refusal.code).then_some(blamed)
        })
    }

    fn definitions(&self, names: &[Name], cluster: Option<&str>) -> Result<Catalog, Error> {
        let select = definition::query(names, cluster);
        let rows = if cluster.is_some() {
            self.cached(&select)?.unwrap_or_default()
        } else {
            self.rows(&select)?
        };
        let mut catalog =
            definition::parse(rows).ok_or_else(|| self.connection.asked(None).garbled())?;
        catalog.retain(|name, _| names.contains(name));
        Ok(catalog)
    }

    fn definition(&self, name: &Name) -> Result<Definition, Error> {
        if let Some(table) = self
            .definitions(std::slice::from_ref(name), None)?
            .remove(name)
        {
            return Ok(table);
        }
        // It is missing or hidden from us. The server's refusal says which.
        self.run(&format!("INSERT INTO {} FORMAT Native", name.quoted()))?;
        let retry = self
            .definitions(std::slice::from_ref(name), None)?
            .remove(name);
        retry.ok_or_else(|| {
            let user = definition::typed(&self.profile.user);
            Error::operator(
                format!("{user} cannot see {name}"),
                format!("GRANT INSERT ON {name} TO {user}"),
            )
        })
    }

    /// The configured table, or the one behind it if that is a Buffer.
    fn target(&self, findings: &mut Vec<Finding>) -> Result<Definition, Error> {
        let mut table = self.definition(&Name::new(
            &self.connection.config.database,
            &self.connection.config.table,
        ))?;
        for _ in 0..MAX_HOPS {
            let Some(destination) = table.destination().filter(|_| table.engine == "Buffer") else {
                break;
            };
            let skipped = if table.views.is_empty() {
                ""
            } else {
                "; the Buffer table's own views get no rows"
            };
            findings.push(Finding {
                warning: !table.views.is_empty(),
                message: format!(
                    "{} is a Buffer table, which confirms rows that are only in memory, so spool writes to \
                     its destination, {destination}{skipped}",
                    table.name
                ),
                fix: None,
            });
            table = self.definition(&destination)?;
        }
        if table.engine == "Buffer" {
            let message = format!(
                "{} is a Buffer table with no destination that stores rows",
                table.name
            );
            return Err(Error::operator(
                message,
                "Set clickhouse.sink_table to a MergeTree table.",
            ));
        }
        Ok(table)
    }

    /// `target`, and what we may see of the views, their targets and the shards that its rows
    /// reach.
    fn downstream(&self, target: &Definition) -> Result<Catalog, Error> {
        let cluster = target
            .argument(0)
            .filter(|_| target.is_distributed())
            .map(ddl::unquote);
        let mut catalog = Catalog::new();
        let mut found = Catalog::from([(target.name.clone(), target.clone())]);
        for _ in 0..MAX_HOPS {
            let next = found
                .values()
                .flat_map(|table| table.views.iter().cloned().chain(table.destination()));
            let mut names: Vec<Name> = next.collect();
            catalog.append(&mut found);
            names.retain(|name| !catalog.contains_key(name));
            if names.is_empty() {
                break;
            }
            found = self.definitions(&names, None)?;
            names.retain(|name| !found.contains_key(name));
            if cluster.is_some() && !names.is_empty() {
                found.append(&mut self.definitions(&names, cluster.as_deref())?);
            }
        }
        Ok(catalog)
    }

    fn windows(&self, catalog: &Catalog) -> Result<Windows, Error> {
        let mut windows = Windows::default();
        let mut tables = catalog.values().filter(|table| table.is_merge_tree());
        if tables
            .all(|table| !table.is_replicated() && table.setting(windows.of(table).0).is_some())
        {
            return Ok(windows);
        }
        let mut read = |table: &str, prefix: &str| {
            let select = format!(
                "SELECT [name,value] AS r FROM system.{table} WHERE name LIKE '{prefix}_deduplication_window%'"
            );
            for row in self.cached(&select)?.unwrap_or_default() {
                let [name, value] = row.as_slice() else {
                    continue;
                };
                let window = match name.as_str() {
                    "non_replicated_deduplication_window" => &mut windows.plain,
                    "replicated_deduplication_window" => &mut windows.replicated,
                    "replicated_deduplication_window_seconds" => &mut windows.replicated_seconds,
                    _ => continue,
                };
                *window = value.parse().unwrap_or(*window);
            }
            Ok::<_, Error>(())
        };
        read("merge_tree_settings", "non_replicated")?;
        if catalog.values().any(Definition::is_replicated) {
            read("replicated_merge_tree_settings", "replicated")?;
        }
        Ok(windows)
    }

    fn access(
        &self,
        table: &Definition,
        store: &Definition,
        mapping: &Mapping,
    ) -> Result<(Access, Option<Tiebreaker>), Error> {
        let (name, payload_column) = (table.name.quoted(), mapping.payload_column());
        let identity: Vec<&str> = IDENTITY
            .into_iter()
            .chain([ITEM])
            .filter(|column| table.column(column).is_some())
            .collect();
        let probe = |columns: &[&str]| {
            let columns: Vec<String> = columns.iter().map(|column| identifier(column)).collect();
            format!(
                "SELECT [toString(ignore({}))] AS r FROM {name} LIMIT 0",
                columns.join(",")
            )
        };
        let tiebreakers = level::tiebreakers(mapping, store);
        let others = tiebreakers
            .clone()
            .map(|tiebreaker| tiebreaker.column())
            .chain(payload_column);
        let all: Vec<&str> = identity.iter().copied().chain(others).collect();
        let reads_all = !all.is_empty() && unless_refused(self.rows(&probe(&all)))?.is_some();
        // Grants may be by column.
        let reads = |other: Option<&str>| {
            let columns: Vec<&str> = identity.iter().copied().chain(other).collect();
            let is_part = !columns.is_empty() && all.iter().any(|column| !columns.contains(column));
            Ok::<_, Error>(reads_all || (is_part && self.cached(&probe(&columns))?.is_some()))
        };
        let (reads_identity, mut tiebreaker) = (reads(None)?, None);
        for candidate in tiebreakers.filter(|_| reads_identity) {
            if tiebreaker.is_none() && reads(Some(candidate.column()))? {
                tiebreaker = Some(candidate);
            }
        }
        let must_sync = table.is_replicated() && !table.engine.starts_with("Shared");
        let access = Access {
            identity: reads_identity,
            payload: payload_column.is_some() && reads(payload_column)?,
            sync_replica: !must_sync || self.may_sync(&name)?,
            drops_sessions: must_sync && !replica::checks_sessions(self.connection, self.profile)?,
            policy: if reads_identity {
                self.hiding_policy(&table.name)?
            } else {
                None
            },
            locked_setting: self.profile.locked_for_look(),
        };
        Ok((access, tiebreaker))
    }

    fn may_sync(&self, table: &str) -> Result<bool, Error> {
        let check = format!("CHECK GRANT SYSTEM SYNC REPLICA ON {table}");
        if let Some(answer) = unless_refused(self.run(&check))? {
            return Ok(answer.starts_with(b"1"));
        }
        // A server too old for that question can only be tried.
        let sync = || match replica::sync(
            self.connection,
            self.profile,
            table,
            Session(self.connection.id),
        ) {
            // It has begun to wait for another replica, so it may.
            Err(error) if error.code.is_some() && error.class != super::Class::Operator => {
                Ok(Rows::new())
            }
            synced => synced.map(|()| Rows::new()),
        };
        Ok(self.connection.cached(&check, sync)?.is_some())
    }

    /// Permissive policies add to each other, and a restrictive one takes away from them all.
    fn hiding_policy(&self, table: &Name) -> Result<Option<String>, Error> {
        let select = format!(
            "WITH arrayPushBack(enabledRoles(),currentUser()) AS us \
             SELECT [short_name,ifNull(select_filter,'1'),toString(is_restrictive)] AS r FROM system.row_policies \
             WHERE database={} AND table IN ('',{}) \
             AND if(apply_to_all,NOT hasAny(apply_to_except,us),hasAny(apply_to_list,us))",
            string(&table.database),
            string(&table.table)
        );
        let rows = self.cached(&select)?.unwrap_or_default();
        let policies = rows.iter().filter_map(|row| match row.as_slice() {
            [name, filter, restrictive] => Some((
                name,
                matches!(filter.as_str(), "1" | "true"),
                restrictive == "1",
            )),
            _ => None,
        });
        let is_open = policies
            .clone()
            .any(|(_, shows_all, restrictive)| shows_all && !restrictive);
        let mut hiding =
            policies.filter(|&(_, shows_all, restrictive)| !shows_all && (restrictive || !is_open));
        Ok(hiding.next().map(|(name, ..)| name.clone()))
    }

    fn home(&self, table: &Definition) -> Result<String, Error> {
        let lookup = |name: &str| {
            let rows = self.cached(&format!("SELECT [getMacro({})] AS r", string(name)))?;
            Ok(rows.into_iter().flatten().flatten().next())
        };
        home(table, lookup)
    }
}

/// See [`Statement::home`]. `lookup` gives the value of one of the server's macros.
fn home(
    table: &Definition,
    lookup: impl Fn(&str) -> Result<Option<String>, Error>,
) -> Result<String, Error> {
    let first_argument = table.argument(0).map(ddl::unquote).unwrap_or_default();
    let expand = |text: &str| {
        let mut pieces = text.split('{');
        let mut expanded = pieces.next().unwrap_or_default().to_owned();
        for (name, rest) in pieces.map(|piece| piece.split_once('}').unwrap_or((piece, ""))) {
            let value = match name {
                "uuid" => Some(table.uuid.clone()),
                "database" => Some(table.name.database.clone()),
                "table" => Some(table.name.table.clone()),
                _ => lookup(name)?,
            };
            // With a macro that we cannot read, no other server can be shown to share the table.
            expanded += &value.unwrap_or_else(|| format!("{{{name} of {}}}", table.place));
            expanded += rest;
        }
        Ok::<_, Error>(expanded)
    };
    Ok(if table.is_distributed() {
        format!(
            "{DISTRIBUTED_HOME}{} {}",
            expand(&first_argument)?,
            table.destination().unwrap_or_default()
        )
    } else if table.is_replicated() && table.engine.starts_with("Shared") {
        format!("{SHARED_HOME}{}", table.uuid)
    } else if table.is_replicated() && !first_argument.is_empty() {
        format!(
            "keeper {} {}",
            expand(&first_argument)?,
            lookup("cluster")?.unwrap_or_default()
        )
    } else {
        format!("server {}", table.place)
    })
}
