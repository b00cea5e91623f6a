//! The keys that look inside a payload: `clickhouse.columns` and `drop`.

use super::field::Field;
use super::section::Section;
use super::yaml::Value;
use super::{ColumnSource, Columns, DropRule, EACH, Error, nats, units};

const MAX_PATH_STEPS: usize = 32;

pub fn columns(field: &Field, split: &[String]) -> Result<Columns, Error> {
    if field.is_text() {
        return field.parse(|text| match units::keyword(text).as_str() {
            "byname" => Ok(Columns::ByName),
            "raw" => Ok(Columns::Raw),
            _ => Err("write by_name, raw, or lines of `column: path`".into()),
        });
    }
    let mapped = field.entries()?.into_iter().map(|(name, source)| {
        if name.is_empty() || name.contains(char::is_control) {
            return Err(source.error("write a column's name that is not empty, on one line"));
        }
        Ok((name.to_owned(), column_source(source, split)?))
    });
    let mapped = mapped.collect::<Result<Vec<_>, _>>()?;
    Ok(if mapped.is_empty() {
        Columns::Raw
    } else {
        Columns::Mapped(mapped)
    })
}

const SOURCES: &[&str] = &["sql", "key", "value", "header", "subject"];

fn column_source(field: Field, split: &[String]) -> Result<ColumnSource, Error> {
    if !matches!(field.node.value, Value::Map(_)) {
        return path_within(&field, split).map(ColumnSource::Path);
    }
    let source = Section::open(field.clone(), SOURCES)?;
    let entries = field.entries()?;
    let [(name, value)] = entries.as_slice() else {
        return Err(field.error(format!(
            "write a path, or exactly one of: {}",
            SOURCES.join(", ")
        )));
    };
    match *name {
        "key" => match path(value)? {
            keys if split.starts_with(&keys) && keys[keys.len() - 1] == EACH => {
                Ok(ColumnSource::Key(keys.len()))
            }
            _ if split.is_empty() => {
                Err(value.error("needs decode.split, whose elements have the keys"))
            }
            _ => Err(value.error(format!(
                "write decode.split, {}, as far as one of its *",
                split.join(".")
            ))),
        },
        "value" => value.text().map(ColumnSource::Value),
        "header" => value.parse(|name| match name.is_empty() || name.contains([':', ' ']) {
            true => Err("write a header's name, with no colon".into()),
            false => Ok(ColumnSource::Header(name.to_owned())),
        }),
        "subject" => value.parse(|text| match text.parse() {
            Ok(0) | Err(_) => Err("write a token's place, from 1; -1 is the last".into()),
            Ok(position) => Ok(ColumnSource::Subject(position)),
        }),
        _ => {
            let sql = source
                .parse("sql", |sql| Ok(sql.to_owned()))?
                .filter(|sql| !sql.is_empty());
            sql.map(ColumnSource::Sql).ok_or_else(|| {
                source.missing("sql", "write an expression over payload and subject")
            })
        }
    }
}

/// With a split, `*` stands for the row's own element. Anywhere else it would never find anything.
fn path_within(field: &Field, split: &[String]) -> Result<Vec<String>, Error> {
    let keys = path(field)?;
    let last_each = keys
        .iter()
        .rposition(|key| key == EACH)
        .filter(|_| !split.is_empty());
    if last_each.is_some_and(|last| !split.starts_with(&keys[..=last])) {
        let split = split.join(".");
        return Err(field.error(format!(
            "a path with * must begin as decode.split does, which is {split}"
        )));
    }
    Ok(keys)
}

/// Dotted, or a list of keys that are taken literally.
pub fn path(field: &Field) -> Result<Vec<String>, Error> {
    let steps = match field.node.value {
        Value::List(_) => field
            .items()
            .iter()
            .map(Field::text)
            .collect::<Result<_, _>>()?,
        _ => field.parse(dotted)?,
    };
    if steps.is_empty() || steps.len() > MAX_PATH_STEPS {
        return Err(field.error(format!(
            "write a path of 1 to {MAX_PATH_STEPS} keys, such as machine.id"
        )));
    }
    Ok(steps)
}

fn dotted(text: &str) -> Result<Vec<String>, String> {
    // Controllers do name their tags `Axis[0]`, so neither reading of brackets is safe to assume.
    if text.contains('[') || text.starts_with("$.") || text.split('.').any(str::is_empty) {
        return Err(
            "write a path such as machine.id, or axes.0 for an array's first item. For a key that \
                    holds a dot or a bracket, write a list of keys: [tags, 'Axis[0]']"
                .into(),
        );
    }
    Ok(text.split('.').map(str::to_owned).collect())
}

pub fn drop_rules(field: &Field, split: &[String]) -> Result<Vec<DropRule>, Error> {
    field
        .items()
        .iter()
        .map(|item| drop_rule(item, split))
        .collect()
}

fn drop_rule(item: &Field, split: &[String]) -> Result<DropRule, Error> {
    let rule = Section::open(item.clone(), &["field", "equals", "subject"])?;
    match (rule.get("field"), item.child("equals"), rule.get("subject")) {
        (None, None, Some(subject)) => subject.parse(nats::subject).map(DropRule::Subject),
        (Some(field), Some(equals), None) => {
            let equals = match equals.node.value {
                Value::Null => serde_json::Value::Null,
                _ => equals.text()?.into(),
            };
            Ok(DropRule::Field {
                path: path_within(&field, split)?,
                equals,
            })
        }
        _ => Err(item.error(
            "write each rule as {field: status.state, equals: OFFLINE} or {subject: 'a.*.b'}",
        )),
    }
}
