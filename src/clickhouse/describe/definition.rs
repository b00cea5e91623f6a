//! One table or view, as `system.tables` and `system.columns` show it.

use std::collections::BTreeMap;
use std::fmt;

use crate::clickhouse::ddl;
use crate::clickhouse::mapping::Column;
use crate::clickhouse::sql::{identifier, string};

pub const NIL_UUID: &str = "00000000-0000-0000-0000-000000000000";

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub database: String,
    pub table: String,
}

impl Name {
    pub fn new(database: &str, table: &str) -> Self {
        Self {
            database: database.to_owned(),
            table: table.to_owned(),
        }
    }

    pub fn quoted(&self) -> String {
        format!("{}.{}", identifier(&self.database), identifier(&self.table))
    }
}

/// As a person would type it in SQL.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", typed(&self.database), typed(&self.table))
    }
}

/// A name, in quotes only if it needs them.
pub fn typed(name: &str) -> String {
    let is_plain = name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if is_plain {
        name.to_owned()
    } else {
        identifier(name)
    }
}

#[derive(Debug, Clone, Default)]
pub struct Definition {
    pub name: Name,
    pub uuid: String,
    pub engine: String,
    /// The engine with its arguments, keys, TTL and settings.
    pub engine_full: String,
    pub create_query: String,
    pub partition_key: String,
    pub sorting_key: String,
    /// Tells this table from its namesakes on other servers.
    pub place: String,
    /// The materialized views that read from it.
    pub views: Vec<Name>,
    pub columns: Vec<Column>,
}

pub type Catalog = BTreeMap<Name, Definition>;

/// A rule under which rows are deleted or rolled up.
pub struct Expiry<'a> {
    pub time: &'a str,
    pub condition: Option<&'a str>,
}

/// Selects what [`parse`] takes, from this server or from the servers of `cluster`.
pub fn query(names: &[Name], cluster: Option<&str>) -> String {
    let system = |table| match cluster {
        Some(cluster) => format!("cluster({},system.{table})", string(cluster)),
        None => format!("system.{table}"),
    };
    let all = |part: fn(&Name) -> &str| {
        names
            .iter()
            .map(|name| string(part(name)))
            .collect::<Vec<_>>()
            .join(",")
    };
    let (databases, tables) = (all(|name| &name.database), all(|name| &name.table));
    // A table's UUID is not enough, since ON CLUSTER gives every server's table the same one.
    format!(
        "SELECT [database,name,toString(uuid),engine,engine_full,create_table_query,partition_key,sorting_key,\
         concat(toString(serverUUID()),' ',if(empty(uuid),concat(hostName(),data_paths[1]),toString(uuid))),\
         toJSONString(arrayMap((d,t)->[d,t],dependencies_database,dependencies_table))] AS r \
         FROM {} WHERE database IN ({databases}) AND name IN ({tables}) UNION ALL \
         SELECT [database,table,toString(position),name,type,default_kind,default_expression] \
         FROM {} WHERE database IN ({databases}) AND table IN ({tables})",
        system("tables"),
        system("columns"),
    )
}

pub fn parse(rows: Vec<Vec<String>>) -> Option<Catalog> {
    let (mut catalog, mut columns) = (Catalog::new(), BTreeMap::new());
    for row in rows {
        match <[String; 10]>::try_from(row) {
            Ok(
                [
                    database,
                    table,
                    uuid,
                    engine,
                    engine_full,
                    create_query,
                    partition_key,
                    sorting_key,
                    place,
                    views,
                ],
            ) => {
                let views: Vec<(String, String)> = serde_json::from_str(&views).ok()?;
                let mut views: Vec<_> = views
                    .into_iter()
                    .map(|(database, table)| Name { database, table })
                    .collect();
                views.sort();
                let (name, columns) = (Name { database, table }, Vec::new());
                catalog.insert(
                    name.clone(),
                    Definition {
                        name,
                        uuid,
                        engine,
                        engine_full,
                        create_query,
                        partition_key,
                        sorting_key,
                        place,
                        views,
                        columns,
                    },
                );
            }
            Err(row) => {
                let [
                    database,
                    table,
                    position,
                    name,
                    type_name,
                    default_kind,
                    default_expression,
                ] = row.try_into().ok()?;
                let column = Column {
                    name,
                    type_name,
                    default_kind,
                    default_expression,
                };
                columns.insert(
                    (Name { database, table }, position.parse::<u64>().ok()?),
                    column,
                );
            }
        }
    }
    for ((table, _), column) in columns {
        if let Some(definition) = catalog.get_mut(&table) {
            definition.columns.push(column);
        }
    }
    Some(catalog)
}

impl Definition {
    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn is_merge_tree(&self) -> bool {
        self.engine.ends_with("MergeTree")
    }

    pub fn is_replicated(&self) -> bool {
        self.is_merge_tree()
            && ["Replicated", "Shared"]
                .iter()
                .any(|kind| self.engine.starts_with(kind))
    }

    pub fn is_distributed(&self) -> bool {
        self.engine == "Distributed"
    }

    /// The rest of the MergeTree family merges rows that share a key.
    pub fn keeps_rows(&self) -> bool {
        let family = self
            .engine
            .trim_start_matches("Replicated")
            .trim_start_matches("Shared");
        matches!(
            family,
            "MergeTree" | "Log" | "TinyLog" | "StripeLog" | "Memory"
        )
    }

    /// One of the engine's arguments, as SQL.
    pub fn argument(&self, index: usize) -> Option<&str> {
        let rest = self
            .engine_full
            .strip_prefix(&self.engine)
            .filter(|rest| rest.starts_with('('))?;
        ddl::list(ddl::bracketed(rest)?).get(index).copied()
    }

    /// Where a Buffer table, a Distributed table or a materialized view puts its rows.
    pub fn destination(&self) -> Option<Name> {
        let own = |table: &str| Name::new(&self.name.database, table);
        let first = match self.engine.as_str() {
            "Buffer" => 0,
            "Distributed" => 1,
            "MaterializedView" => {
                let Some((_, target)) =
                    ddl::cut(ddl::before(&self.create_query, &["(", "AS"]), "TO")
                else {
                    return Some(match self.uuid.as_str() {
                        NIL_UUID => own(&format!(".inner.{}", self.name.table)),
                        uuid => own(&format!(".inner_id.{uuid}")),
                    });
                };
                let (database, table) = ddl::cut(target, ".")?;
                return Some(Name {
                    database: ddl::unquote(database),
                    table: ddl::name(table)?.0,
                });
            }
            _ => return None,
        };
        let (database, table) = (
            ddl::unquote(self.argument(first)?),
            ddl::unquote(self.argument(first + 1)?),
        );
        (!table.is_empty()).then(|| {
            if database.is_empty() {
                own(&table)
            } else {
                Name { database, table }
            }
        })
    }

    /// A number in the table's own SETTINGS.
    pub fn setting(&self, name: &str) -> Option<u64> {
        let settings = ddl::list(ddl::cut(&self.engine_full, "SETTINGS")?.1).into_iter();
        let (_, value) = settings
            .filter_map(|item| ddl::cut(item, "="))
            .find(|(key, _)| *key == name)?;
        ddl::unquote(value).parse().ok()
    }

    /// Its columns, indexes, constraints and projections.
    fn elements(&self) -> Vec<&str> {
        ddl::bracketed(&self.create_query)
            .map(ddl::list)
            .unwrap_or_default()
    }

    fn named_elements(&self, kind: &str) -> impl Iterator<Item = (String, &str)> {
        self.elements()
            .into_iter()
            .filter_map(move |element| ddl::name(element.strip_prefix(kind)?))
    }

    /// Each CHECK constraint's name and condition.
    pub fn checks(&self) -> Vec<(String, &str)> {
        let constraints = self.named_elements("CONSTRAINT ");
        constraints
            .filter_map(|(name, rest)| Some((name, rest.strip_prefix("CHECK ")?)))
            .collect()
    }

    /// Each skip index's expression, and its type with what follows.
    pub fn indexes(&self) -> Vec<(&str, &str)> {
        self.named_elements("INDEX ")
            .filter_map(|(_, rest)| ddl::cut(rest, "TYPE"))
            .collect()
    }

    /// Whether a column's values are erased after a time.
    pub fn column_expires(&self, name: &str) -> bool {
        let mut columns = self.elements().into_iter().filter_map(ddl::name);
        columns.any(|(column, rest)| column == name && ddl::cut(rest, "TTL").is_some())
    }

    /// The rules of the table's TTL. Those after a GROUP BY cannot be told from its keys, and are
    /// left out.
    fn ttl_rules(&self) -> Vec<&str> {
        let Some((_, clause)) = ddl::cut(&self.engine_full, "TTL") else {
            return Vec::new();
        };
        ddl::list(ddl::before(clause, &["SETTINGS", "GROUP"]))
    }

    /// The times that an INSERT computes for the table's TTL.
    pub fn ttl_times(&self) -> Vec<&str> {
        let time = |rule| ddl::before(rule, &["DELETE", "WHERE", "TO", "RECOMPRESS"]);
        self.ttl_rules().into_iter().map(time).collect()
    }

    pub fn expiries(&self) -> Vec<Expiry<'_>> {
        let rules = self.ttl_rules().into_iter().zip(self.ttl_times());
        rules
            .filter(|(rule, _)| ddl::before(rule, &["TO", "RECOMPRESS"]) == *rule)
            .map(|(rule, time)| Expiry {
                time,
                condition: ddl::cut(rule, "WHERE").map(|(_, rest)| rest),
            })
            .collect()
    }

    /// The columns that a materialized view computes, each with its expression.
    pub fn view_results(&self) -> Vec<(String, String)> {
        let Some((_, select)) = ddl::cut(&self.create_query, "SELECT") else {
            return Vec::new();
        };
        let results = ddl::list(ddl::before(select, &["FROM"])).into_iter();
        let result = |sql| match ddl::cut(sql, "AS") {
            Some((expression, alias)) => (ddl::unquote(alias), expression.to_owned()),
            None => (ddl::unquote(sql), String::new()),
        };
        results.map(result).collect()
    }

    /// The function, if any, that lets `expression` give another value for the same row on a retry.
    /// `filled` has the columns that the INSERT computes in place of their defaults.
    pub fn unrepeatable(&self, expression: &str, filled: &[(String, String)]) -> Option<String> {
        let (mut pending, mut seen) = (vec![expression], Vec::new());
        while let Some(expression) = pending.pop() {
            let (functions, names) = ddl::mentions(expression);
            if let Some(function) = functions
                .into_iter()
                .find(|function| is_unrepeatable(function))
            {
                return Some(format!("{function}()"));
            }
            for name in names {
                if !seen.contains(&name) {
                    let own = filled
                        .iter()
                        .find(|(column, _)| *column == name)
                        .map(|(_, sql)| sql);
                    let default = self.column(&name).map(|column| &column.default_expression);
                    pending.extend(own.or(default).map(String::as_str));
                    seen.push(name);
                }
            }
        }
        None
    }
}

fn is_unrepeatable(function: &str) -> bool {
    const PREFIXES: &[&str] = &[
        "rand",
        "now",
        "generate",
        "rownumberin",
        "current_",
        "utc_timestamp",
    ];
    const NAMES: &[&str] = &[
        "today",
        "yesterday",
        "curdate",
        "utctimestamp",
        "blocknumber",
        "uptime",
    ];
    let function = function.to_ascii_lowercase();
    PREFIXES.iter().any(|prefix| function.starts_with(prefix)) || NAMES.contains(&function.as_str())
}
