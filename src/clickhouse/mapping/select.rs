//! Puts the SELECT together, in three layers:
//!
//! 1. the inputs and the user's expressions under names of our own, and the payload checked as JSON;
//! 2. the JSON value at each path, and what it reads as;
//! 3. the table's columns, whose defaults may refer to each other.
//!
//! Only the first sees the inputs' names and only the last the table's, so neither can hide the other.

use super::functions::{Functions, bind, mark_numbers};
use super::types::{Scalar, Shape, Type};
use super::{Column, Input, Source, read};
use crate::clickhouse::sql::{identifier, string};

/// The text on either side of the table expression.
#[derive(Debug, Clone)]
pub struct Select {
    head: String,
    tail: String,
}

impl Select {
    pub fn new(table_name: &str, table: &[Column], filled: &[(&Column, Source)]) -> Result<Self, String> {
        let mut prefix = "_".to_owned();
        while table.iter().any(|column| column.name.starts_with(&prefix)) {
            prefix.push('_');
        }
        let mut builder = Builder {
            functions: Functions::new(&prefix),
            prefix,
            inputs: Vec::new(),
            fields: Vec::new(),
            groups: Vec::new(),
        };

        let mut results = Vec::new();
        for (column, source) in filled {
            let value = builder.value(column, source).ok_or_else(|| {
                format!(
                    "column {:?} of {table_name} is of type {}, which spool cannot read from a message. \
                     Give it an {{sql: EXPRESSION}} in clickhouse.columns, or leave it out.",
                    column.name, column.type_name
                )
            })?;
            results.push(define(column, &value));
        }
        builder.document(filled);
        builder.read_groups();

        let with: Vec<String> =
            builder.functions.definitions().chain(needed_by_defaults(table, filled)).collect();
        let with = if with.is_empty() { String::new() } else { format!("WITH {} ", with.join(",")) };
        let mut select =
            Self { head: format!("{with}SELECT {} FROM ", results.join(",")), tail: String::new() };
        if !builder.fields.is_empty() {
            select.nest(&format!("*,{}", builder.fields.join(",")));
        }
        select.nest(&builder.inputs.join(","));
        Ok(select)
    }

    pub fn over(&self, from: &str) -> String {
        format!("{}{from}{}", self.head, self.tail)
    }

    fn nest(&mut self, results: &str) {
        self.head += &format!("(SELECT {results} FROM ");
        self.tail.push(')');
    }
}

struct Builder {
    functions: Functions,
    prefix: String,
    /// The first layer.
    inputs: Vec<String>,
    /// The second.
    fields: Vec<String>,
    groups: Vec<Group>,
}

/// The fields of one type. They are read as one array, since the server spends milliseconds on
/// analysing each call of a reader, at every INSERT.
struct Group {
    kind: Type,
    fields: Vec<String>,
    labels: Vec<String>,
}

impl Builder {
    /// The column's value in the last layer, or `None` if its type cannot be read.
    fn value(&mut self, column: &Column, source: &Source) -> Option<String> {
        let label = string(&format!("column {:?}: ", column.name));
        let kind = Type::parse(&column.type_name);
        match source {
            Source::Path(path) => {
                let field = self.field(path);
                let value = self.join_group(kind?, &field, label);
                Some(or_default(column, &read::is_missing(&field), value))
            }
            Source::Sql(sql) => {
                // The line break ends a comment that the expression may close with.
                let result = self.input(&format!("({sql}\n)"));
                let value = self.convert(column, kind.as_ref(), &result, &label);
                Some(or_default(column, &format!("isNull({result})"), value))
            }
            Source::Input(input) => {
                let (kind, name) = (kind?, self.input(input.name()));
                Some(match (input, &kind.shape) {
                    _ if kind.is_string() || kind.name == input.type_name() => name,
                    (Input::Timestamp, Shape::Scalar(Scalar::Time { .. })) => name,
                    (Input::Headers, Shape::Map(_, _, value)) => headers(&name, value)?,
                    (_, Shape::Scalar(_)) => self.convert(column, Some(&kind), &name, &label),
                    (Input::Payload, _) => {
                        let checked = self.checked_json(&name, &mark_numbers(&name), None);
                        let json = format!("JSONExtractRaw({checked})");
                        bind("j", &json, &read::json(&mut self.functions, &kind, "j", &label))
                    }
                    _ => return None,
                })
            }
        }
    }

    /// Adds an expression to the first layer, and names it.
    fn input(&mut self, expression: &str) -> String {
        let name = format!("{}i{}", self.prefix, self.inputs.len());
        self.inputs.push(format!("{expression} AS {name}"));
        name
    }

    /// Adds the JSON value at `path` to the second layer, and names it.
    fn field(&mut self, path: &[String]) -> String {
        let prefix = &self.prefix;
        let (mut json, rest) = match path {
            [key, rest @ ..] if index(key).is_none() => (format!("{prefix}top[{}]", string(key)), rest),
            _ => (format!("JSONExtractRaw({prefix}json)"), path),
        };
        for step in rest {
            json = match index(step) {
                Some(index) => {
                    let parent = self.name_field(&json);
                    self.functions.element(&parent, step, index)
                }
                None => format!("JSONExtractRaw({json},{})", string(step)),
            };
        }
        self.name_field(&json)
    }

    fn name_field(&mut self, json: &str) -> String {
        let name = format!("{}j{}", self.prefix, self.fields.len());
        self.fields.push(format!("{json} AS {name}"));
        name
    }

    /// Gives the place in its group where the field's value will be.
    fn join_group(&mut self, kind: Type, field: &str, label: String) -> String {
        let number = self.groups.iter().position(|group| group.kind == kind).unwrap_or_else(|| {
            self.groups.push(Group { kind, fields: Vec::new(), labels: Vec::new() });
            self.groups.len() - 1
        });
        let group = &mut self.groups[number];
        group.fields.push(field.to_owned());
        group.labels.push(label);
        format!("{}g{number}[{}]", self.prefix, group.fields.len())
    }

    fn read_groups(&mut self) {
        for (number, Group { kind, fields, labels }) in self.groups.iter().enumerate() {
            let value = read::json(&mut self.functions, kind, "j", "c");
            let (fields, labels, prefix) = (fields.join(","), labels.join(","), &self.prefix);
            self.fields.push(format!("arrayMap((j,c)->{value},[{fields}],[{labels}]) AS {prefix}g{number}"));
        }
    }

    /// Adds the payload as JSON to the first layer, if a path needs it.
    fn document(&mut self, filled: &[(&Column, Source)]) {
        let mut first_steps = filled.iter().filter_map(|(_, source)| match source {
            Source::Path(path) => Some(path.first()),
            _ => None,
        });
        // Otherwise an array of readings, or a bare number, would be stored as one row of defaults.
        let openings = match first_steps.clone().count() {
            0 => return,
            _ if first_steps.clone().any(|step| step.is_none()) => None,
            _ if first_steps.any(|step| step.is_some_and(|step| index(step).is_some())) => {
                Some(("'Object','Array'", "object or array"))
            }
            _ => Some(("'Object'", "object")),
        };
        let (payload, marked) = (Input::Payload.name(), format!("{}marked", self.prefix));
        self.inputs.push(format!("{} AS {marked}", mark_numbers(payload)));
        let checked = self.checked_json(payload, &marked, openings);
        let prefix = &self.prefix;
        self.inputs.push(format!("{checked} AS {prefix}json"));
        // One parse serves every column.
        self.inputs.push(format!(
            "CAST(JSONExtractKeysAndValuesRaw({prefix}json),'Map(String,String)') AS {prefix}top"
        ));
    }

    /// `marked`, refused unless it is JSON, and of one of the `wanted` JSON types.
    fn checked_json(&mut self, payload: &str, marked: &str, wanted: Option<(&str, &str)>) -> String {
        let invalid = format!("NOT isValidJSON({marked})");
        let (bad, cause) = match wanted {
            Some((types, words)) => (
                format!("JSONType({marked}) NOT IN ({types})"),
                format!("if({invalid},'payload: not JSON','payload: not a JSON {words}')"),
            ),
            None => (invalid, string("payload: not JSON")),
        };
        format!("if({},'',{marked})", self.functions.refuse(&bad, &cause, payload))
    }

    /// Converts a result of any type. A scalar goes by way of its text, to get the checks that a field gets.
    fn convert(&mut self, column: &Column, kind: Option<&Type>, result: &str, label: &str) -> String {
        let Some((kind, Shape::Scalar(scalar))) = kind.map(|kind| (kind, &kind.shape)) else {
            return format!("accurateCast({result},{})", string(&column.type_name));
        };
        let mut text = "CAST(r,'Nullable(String)')".to_owned();
        if matches!(scalar, Scalar::Time { .. }) {
            // Its text alone would not say which zone it is in.
            let in_utc = "concat(toString(toTimeZone(r,'UTC')),'Z')";
            text = format!("CAST(if(toTypeName(r) LIKE '%DateTime%',{in_utc},{text}),'Nullable(String)')");
        }
        let text = format!("ifNull({text},{})", read::zero(kind, scalar));
        let value = read::text(&mut self.functions, kind, scalar, &text, "c");
        let body = if kind.nullable { format!("if(isNull(r),NULL,{value})") } else { value };
        self.functions.call("r,c", &body, &[result, label])
    }
}

fn index(step: &str) -> Option<u32> {
    step.parse().ok().filter(|index: &u32| index.to_string() == step)
}

/// A header may be repeated. Where there is room for one value, they are joined as in HTTP.
fn headers(json: &str, value: &Type) -> Option<String> {
    let pairs = format!("JSONExtractKeysAndValues({json},'Array(String)')");
    match &value.shape {
        Shape::Array(element) if element.is_string() => Some(pairs),
        _ if value.is_string() => Some(format!("arrayMap(h->(h.1,arrayStringConcat(h.2,', ')),{pairs})")),
        _ => None,
    }
}

fn define(column: &Column, value: &str) -> String {
    format!("CAST({value},{}) AS {}", string(&column.type_name), identifier(&column.name))
}

fn or_default(column: &Column, missing: &str, value: String) -> String {
    match column.default_expression.as_str() {
        "" => value,
        default => format!("if({missing},CAST({default},{}),{value})", string(&column.type_name)),
    }
}

/// Defines the columns that we do not fill but that a default of ours may name. One too many does no harm.
fn needed_by_defaults(table: &[Column], filled: &[(&Column, Source)]) -> Vec<String> {
    let mut others: Vec<&Column> =
        table.iter().filter(|column| filled.iter().all(|(known, _)| known.name != column.name)).collect();
    let may_default = filled.iter().filter(|(_, source)| !matches!(source, Source::Input(_)));
    let mut unread: Vec<&Column> = may_default.map(|&(column, _)| column).collect();
    let mut definitions = Vec::new();
    while let Some(Column { default_expression: expression, .. }) = unread.pop() {
        let named = |other: &mut &Column| {
            expression.contains(&other.name) || expression.contains(&identifier(&other.name))
        };
        for other in others.extract_if(.., named) {
            definitions.push(match other.default_expression.as_str() {
                "" => define(other, &format!("defaultValueOfTypeName({})", string(&other.type_name))),
                default => define(other, default),
            });
            unread.push(other);
        }
    }
    definitions
}
