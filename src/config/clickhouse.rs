//! The `clickhouse` section.

use std::collections::BTreeMap;
use std::time::Duration;

use super::address::{self, Servers};
use super::field::is_word;
use super::section::Section;
use super::{CatchUp, ClickHouse, Columns, Decode, Error, OnFull, Proxy, keys, rows, units};

pub const WRITE_A_TABLE: &str =
    "write table or database.table; if a name holds a dot, write it as '`a.b`'";

/// Settings that could make an insert lose, double or misread rows, or make a look-up miss them.
const PINNED: &[&str] = &[
    "additional_result_filter",
    "additional_table_filters",
    "async_insert",
    "cast_keep_nullable",
    "date_time_output_format",
    "deduplicate_blocks_in_dependent_materialized_views",
    "deduplicate_insert",
    "deduplicate_insert_select",
    "distributed_foreground_insert",
    "input_format_skip_unknown_fields",
    "insert_deduplicate",
    "insert_distributed_sync",
    "limit",
    "materialized_views_ignore_errors",
    "max_partitions_per_insert_block",
    "offset",
    "precise_float_parsing",
    "prefer_column_name_to_alias",
    "read_overflow_mode",
    "result_overflow_mode",
    "send_progress_in_http_headers",
    "short_circuit_function_evaluation",
    "skip_unavailable_shards",
    "timeout_overflow_mode",
    "use_query_cache",
    "use_strict_insert_block_limits",
    "wait_end_of_query",
    "wait_for_async_insert",
];
/// Settings travel in the query string, where these names mean something else.
const REQUEST_PARAMETERS: &[&str] = &[
    "buffer_size",
    "close_session",
    "compress",
    "database",
    "decompress",
    "default_format",
    "insert_deduplication_token",
    "password",
    "query",
    "query_id",
    "replace_running_query",
    "session_check",
    "session_id",
    "session_timeout",
    "user",
];

pub fn read(clickhouse: &Section, decode: Decode) -> Result<(ClickHouse, OnFull), Error> {
    let enabled = clickhouse.parse("enabled", units::boolean)?.unwrap_or(true);
    let server = server(clickhouse)?;
    let batch = clickhouse.section("sink_batch", keys::BATCH)?;
    if let Some(field) = batch.get("max_backlog_rows") {
        field.notice("has no effect: the backlog is on disk, and spool.max_size bounds it");
    }
    let batch_rows = batch.parse("sink_batch_rows", |text| units::count(text, 1..=10_000_000))?;
    let (database, table) = destination(clickhouse, &server.database, enabled)?;
    let resolved = ClickHouse {
        enabled,
        database,
        table,
        settings: settings(clickhouse)?,
        max_bytes_per_second: clickhouse.parse("max_bytes_per_second", rate)?,
        catch_up: clickhouse
            .parse("catch_up", catch_up)?
            .unwrap_or(server.catch_up),
        batch_rows: batch_rows.map_or(server.batch_rows, |rows| rows as usize),
        batch_interval: batch
            .parse("sink_batch_interval_ms", interval)?
            .unwrap_or(server.batch_interval),
        columns: clickhouse
            .get("columns")
            .map_or(Ok(Columns::Raw), |field| {
                rows::columns(&field, &decode.split)
            })?,
        decode,
        ..server
    };
    Ok((
        resolved,
        batch.parse("on_full", on_full)?.unwrap_or(OnFull::Block),
    ))
}

/// The keys that say how to reach the server. It has no table yet, and all else is as by default.
pub fn server(clickhouse: &Section) -> Result<ClickHouse, Error> {
    let tls = clickhouse.tls(keys::CLICKHOUSE_TLS)?;
    let servers = Servers::read(clickhouse.get("url"), |text| {
        address::clickhouse(text, tls.is_some())
    })?;
    if let Some(url) = clickhouse.get("url")
        && servers
            .urls
            .iter()
            .any(|url| matches!(url.port(), Some(9000 | 9440)))
    {
        url.notice(
            "9000 and 9440 are ClickHouse's native ports; spool needs HTTP, usually 8123 or 8443",
        );
    }

    let user = clickhouse.get("user");
    let password = clickhouse
        .credential(&["password", "password_file"])?
        .map(|(_, field)| field);
    let in_url = servers.login(user.as_ref(), password.as_ref())?;
    let password = match in_url.as_ref().and_then(|login| login.secret()) {
        Some(secret) => Some(secret),
        None => password.map(|field| field.secret()).transpose()?,
    };
    let user = match in_url {
        Some(login) => Some(login.user),
        None => user.map(|field| field.text()).transpose()?,
    };
    let database = clickhouse.parse("database", |text| match names(text)?.as_slice() {
        [name] => Ok(name.clone()),
        _ => Err("write one name; if it holds a dot, write it as '`a.b`'".into()),
    })?;
    Ok(ClickHouse {
        enabled: true,
        urls: servers.urls,
        database: database.unwrap_or_else(|| "default".into()),
        table: String::new(),
        user: user.filter(|user| !user.is_empty()),
        password,
        tls,
        proxy: clickhouse.parse("proxy", proxy)?.flatten(),
        settings: BTreeMap::new(),
        max_bytes_per_second: None,
        catch_up: CatchUp::OldestFirst,
        batch_rows: 100_000,
        batch_interval: Duration::from_secs(1),
        decode: Decode::default(),
        columns: Columns::Raw,
    })
}

fn destination(
    clickhouse: &Section,
    database: &str,
    enabled: bool,
) -> Result<(String, String), Error> {
    let Some(field) = clickhouse.get("sink_table") else {
        if enabled {
            return Err(clickhouse.missing(
                "sink_table",
                "name the table to fill, or set enabled: false to only spool",
            ));
        }
        return Ok((database.to_owned(), String::new()));
    };
    match field.parse(names)?.as_slice() {
        [table] => Ok((database.to_owned(), table.clone())),
        [named, table] => match clickhouse.get("database") {
            Some(other) if database != named && !field.overrides(&other) => Err(field.error(format!(
                "names another database than line {} does; keep one. If the dot is part of the table's name, \
                 write it as '`a.b`'",
                other.node.line
            ))),
            _ => Ok((named.clone(), table.clone())),
        },
        _ => Err(field.error(WRITE_A_TABLE)),
    }
}

/// Splits at dots, except inside backquotes or double quotes, where a doubled quote stands for
/// itself.
pub fn names(text: &str) -> Result<Vec<String>, String> {
    let (mut names, mut name, mut quote) = (Vec::new(), String::new(), None);
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        match (quote, c) {
            (None, '.') => names.push(std::mem::take(&mut name)),
            (None, '`' | '"') if name.is_empty() => quote = Some(c),
            (Some(open), _) if c == open && chars.next_if_eq(&open).is_none() => quote = None,
            _ => name.push(c),
        }
    }
    names.push(name);
    if quote.is_some()
        || names
            .iter()
            .any(|name| name.is_empty() || name.contains(char::is_control))
    {
        return Err("write a name on one line, with no stray dot or unclosed quote".into());
    }
    Ok(names)
}

fn settings(clickhouse: &Section) -> Result<BTreeMap<String, String>, Error> {
    let mut settings = BTreeMap::new();
    for layer in clickhouse.every("settings").rev() {
        for (name, field) in layer.entries()? {
            let lowercase = name.to_ascii_lowercase();
            if !is_word(name) {
                let message = "a setting's name has only letters, digits and _, and a space follows its colon";
                return Err(field.error(message).for_key(&layer.key));
            }
            if PINNED.contains(&lowercase.as_str()) {
                return Err(field.error(
                    "spool pins this setting, so that no row is lost, doubled or misread; remove it",
                ));
            }
            if REQUEST_PARAMETERS.contains(&lowercase.as_str()) || lowercase.starts_with("param_") {
                return Err(field.error(
                    "is a part of the request, which spool writes itself; remove it. The login and the \
                     database have keys of their own under clickhouse",
                ));
            }
            if field.is_empty() {
                settings.remove(name);
                continue;
            }
            let value = field.text()?;
            let value = match value.to_ascii_lowercase().as_str() {
                "true" => "1".into(),
                "false" => "0".into(),
                _ => value,
            };
            settings.insert(name.to_owned(), value);
        }
    }
    Ok(settings)
}

fn proxy(text: &str) -> Result<Option<Proxy>, String> {
    if text.is_empty() || units::boolean(text) == Ok(false) {
        return Ok(None);
    }
    Ok(Some(Proxy(address::proxy(text)?.as_str().into())))
}

fn rate(text: &str) -> Result<u64, String> {
    if text.ends_with("b/s") {
        return Err("b/s may mean bits; write bytes, such as 32kB for a link of 256 kbit/s".into());
    }
    match units::size(
        text.strip_suffix("/s")
            .or(text.strip_suffix("/S"))
            .unwrap_or(text),
    )? {
        ..1000 => Err("write at least 1kB, or remove the key for no limit".into()),
        bytes => Ok(bytes),
    }
}

fn interval(text: &str) -> Result<Duration, String> {
    let max = units::MAX_INTERVAL;
    if text.ends_with(char::is_alphabetic) {
        return units::duration(text, max);
    }
    units::count(text, 0..=max.as_secs() * 1000).map(Duration::from_millis)
}

fn catch_up(text: &str) -> Result<CatchUp, String> {
    match units::keyword(text).as_str() {
        "oldestfirst" => Ok(CatchUp::OldestFirst),
        "livefirst" => Ok(CatchUp::LiveFirst),
        _ => Err("write oldest_first or live_first".into()),
    }
}

fn on_full(text: &str) -> Result<OnFull, String> {
    match units::keyword(text).as_str() {
        "block" => Ok(OnFull::Block),
        "dropoldest" => Ok(OnFull::DropOldest),
        _ => Err("write block or drop_oldest".into()),
    }
}
