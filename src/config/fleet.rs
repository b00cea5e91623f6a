//! The `fleet` section.

use std::collections::BTreeMap;
use std::time::Duration;

use super::field::is_word;
use super::section::Section;
use super::{ClickHouse, Error, Fleet, clickhouse, keys, pipelines, units};

const MAX_LABELS: usize = 16;
const MAX_TEXT_BYTES: usize = 128;

/// `None` unless it has a table.
pub fn read(top: &Section) -> Result<Option<Fleet>, Error> {
    let fleet = top.section("fleet", keys::FLEET)?;
    let Some(server) = status_table(top)? else {
        if let Some(field) = keys::FLEET.iter().find_map(|key| fleet.get(key)) {
            field.notice("has no effect: without fleet.table, this box does not report");
        }
        return Ok(None);
    };
    let host = || {
        rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned()
    };
    Ok(Some(Fleet {
        server,
        name: fleet.parse("box", short_text)?.unwrap_or_else(host),
        every: fleet
            .parse("every", interval)?
            .unwrap_or(Duration::from_mins(1)),
        labels: labels(&fleet)?,
    }))
}

/// Where the reports go. That is the top-level server, or the first pipeline's if only pipelines
/// name one.
pub fn status_table(top: &Section) -> Result<Option<ClickHouse>, Error> {
    let Some(table) = top.section("fleet", keys::FLEET)?.get("table") else {
        return Ok(None);
    };
    let mut section = top.section("clickhouse", keys::CLICKHOUSE)?;
    if section.get("url").is_none()
        && let Some((_, first)) = pipelines::named_sections(top)?.first()
    {
        section = first.section("clickhouse", keys::CLICKHOUSE)?;
    }
    let mut server = clickhouse::server(&section)?;
    match table.parse(clickhouse::names)?.as_slice() {
        [name] => server.table.clone_from(name),
        [database, name] => (server.database, server.table) = (database.clone(), name.clone()),
        _ => return Err(table.error(clickhouse::WRITE_A_TABLE)),
    }
    Ok(Some(server))
}

fn short_text(text: &str) -> Result<String, String> {
    if text.is_empty() || text.len() > MAX_TEXT_BYTES || text.contains(char::is_control) {
        return Err(format!(
            "write 1 to {MAX_TEXT_BYTES} bytes of text, on one line"
        ));
    }
    Ok(text.to_owned())
}

fn interval(text: &str) -> Result<Duration, String> {
    let every = units::duration(text, units::MAX_INTERVAL)?;
    if every < Duration::from_millis(100) {
        return Err("is too short; write at least 100ms".into());
    }
    Ok(every)
}

fn labels(fleet: &Section) -> Result<BTreeMap<String, String>, Error> {
    let Some(field) = fleet.get("labels") else {
        return Ok(BTreeMap::new());
    };
    let mut labels = BTreeMap::new();
    for (name, value) in field.entries()? {
        if !is_word(&name.replace(['-', '.'], "_")) || name.len() > MAX_TEXT_BYTES {
            let message = "a label's name has only a-z A-Z 0-9 _ - . and a space follows its colon";
            return Err(value.error(message).for_key(&field.key));
        }
        // One file serves many boxes, and some of them may leave a variable empty.
        if !value.is_empty() && !value.text()?.trim().is_empty() {
            labels.insert(name.to_owned(), value.parse(short_text)?);
        }
    }
    if labels.len() > MAX_LABELS {
        return Err(field.error(format!(
            "has more than {MAX_LABELS} labels; keep those that you filter by"
        )));
    }
    Ok(labels)
}
