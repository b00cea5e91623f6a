//! The keys that look inside a payload: `clickhouse.columns` and `drop`.

use super::field::Field;
use super::section::Section;
use super::yaml::Value;
use super::{ColumnSource, Columns, DropRule, Error, nats, units};

const MAX_PATH_STEPS: usize = 32;

pub fn columns(field: &Field) -> Result<Columns, Error> {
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
        Ok((name.to_owned(), column_source(source)?))
    });
    let mapped = mapped.collect::<Result<Vec<_>, _>>()?;
    Ok(if mapped.is_empty() { Columns::Raw } else { Columns::Mapped(mapped) })
}

fn column_source(field: Field) -> Result<ColumnSource, Error> {
    if !matches!(field.node.value, Value::Map(_)) {
        return path(&field).map(ColumnSource::Path);
    }
    let source = Section::open(field, &["sql"])?;
    let sql = source.parse("sql", |sql| Ok(sql.to_owned()))?.filter(|sql| !sql.is_empty());
    sql.map(ColumnSource::Sql)
        .ok_or_else(|| source.missing("sql", "write an expression over payload and subject"))
}

/// Dotted, or a list of keys that are taken literally.
fn path(field: &Field) -> Result<Vec<String>, Error> {
    let steps = match field.node.value {
        Value::List(_) => field.items().iter().map(Field::text).collect::<Result<_, _>>()?,
        _ => field.parse(dotted)?,
    };
    if steps.is_empty() || steps.len() > MAX_PATH_STEPS {
        return Err(field.error(format!("write a path of 1 to {MAX_PATH_STEPS} keys, such as machine.id")));
    }
    Ok(steps)
}

fn dotted(text: &str) -> Result<Vec<String>, String> {
    // Controllers do name their tags `Axis[0]`, so neither reading of brackets is safe to assume.
    if text.contains('[') || text.starts_with("$.") || text.split('.').any(str::is_empty) {
        return Err("write a path such as machine.id, or axes.0 for an array's first item. For a key that \
                    holds a dot or a bracket, write a list of keys: [tags, 'Axis[0]']"
            .into());
    }
    Ok(text.split('.').map(str::to_owned).collect())
}

pub fn drop_rules(field: &Field) -> Result<Vec<DropRule>, Error> {
    field.items().iter().map(drop_rule).collect()
}

fn drop_rule(item: &Field) -> Result<DropRule, Error> {
    let rule = Section::open(item.clone(), &["field", "equals", "subject"])?;
    match (rule.get("field"), item.child("equals"), rule.get("subject")) {
        (None, None, Some(subject)) => subject.parse(nats::subject).map(DropRule::Subject),
        (Some(field), Some(equals), None) => {
            let equals = match equals.node.value {
                Value::Null => serde_json::Value::Null,
                _ => equals.text()?.into(),
            };
            Ok(DropRule::Field { path: path(&field)?, equals })
        }
        _ => {
            Err(item.error("write each rule as {field: status.state, equals: OFFLINE} or {subject: 'a.*.b'}"))
        }
    }
}
