//! The SELECT for what the box cannot do: a user's `sql`, a DEFAULT, a JSON column. It has two
//! layers:
//!
//! 1. the block's columns and the user's expressions, under names of our own;
//! 2. the table's columns, whose defaults may refer to each other.
//!
//! Only the first sees the block's names and only the last the table's, so neither can hide the
//! other.

use super::functions::Functions;
use super::{Column, Input, Source, read};
use crate::clickhouse::sql::{identifier, string};
use crate::rows::types::{Scalar, Shape, Type};
use crate::rows::{Field, Take};

/// The text on either side of the table expression.
#[derive(Debug, Clone)]
pub struct Select {
    head: String,
    /// What the box must fill for it.
    pub fields: Vec<Field>,
}

impl Select {
    /// Fails with the column whose type cannot take what the envelope has.
    pub fn new<'a>(table: &[Column], filled: &[(&'a Column, Source)]) -> Result<Self, &'a Column> {
        let mut prefix = "_".to_owned();
        while table.iter().any(|column| column.name.starts_with(&prefix)) {
            prefix.push('_');
        }
        let functions = Functions::new(&prefix);
        let mut builder = Builder {
            functions,
            prefix,
            inputs: Vec::new(),
            fields: Vec::new(),
        };
        let mut results = Vec::new();
        for (column, source) in filled {
            results.push(define(
                column,
                &builder.value(column, source).ok_or(*column)?,
            ));
        }
        let with = Vec::from_iter(
            builder
                .functions
                .definitions()
                .chain(needed_by_defaults(table, filled)),
        );
        let with = if with.is_empty() {
            String::new()
        } else {
            format!("WITH {} ", with.join(","))
        };
        let (results, inputs) = (results.join(","), builder.inputs.join(","));
        Ok(Self {
            head: format!("{with}SELECT {results} FROM (SELECT {inputs} FROM "),
            fields: builder.fields,
        })
    }

    pub fn over(&self, from: &str) -> String {
        format!("{}{from})", self.head)
    }
}

struct Builder {
    functions: Functions,
    prefix: String,
    /// The first layer.
    inputs: Vec<String>,
    fields: Vec<Field>,
}

impl Builder {
    /// The column's value in the last layer, or `None` if its type cannot be read.
    fn value(&mut self, column: &Column, source: &Source) -> Option<String> {
        let label = string(&format!("column {:?}: ", column.name));
        let kind = Type::parse(&column.type_name);
        match source {
            Source::Box(take) => {
                let has_default = column.may_default(take);
                let (mut value, missing) = self.field(column.field(take), has_default);
                if let Some(Shape::Json(typed_paths)) = kind.as_ref().map(|kind| &kind.shape) {
                    value = self.check_typed_paths(column, take, &value, typed_paths, &label);
                }
                Some(if has_default {
                    or_default(column, &missing, value)
                } else {
                    value
                })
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
                    (Input::Headers, Shape::Map(_, value)) => headers(&name, value)?,
                    (_, Shape::Scalar(_)) => self.convert(column, Some(&kind), &name, &label),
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

    /// Has the box fill `field`. Returns its name, and that of the flag for a missing value.
    fn field(&mut self, field: Field, has_flag: bool) -> (String, String) {
        let [name, flag] =
            ["v", "m"].map(|kind| format!("{}{kind}{}", self.prefix, self.fields.len()));
        let missing_flag = has_flag.then(|| flag.clone());
        self.inputs
            .extend([name.clone()].into_iter().chain(missing_flag.clone()));
        self.fields.push(Field {
            name: name.clone(),
            missing_flag,
            ..field
        });
        (name, flag)
    }

    /// ClickHouse reads a JSON column by its own lax rules, so each typed path must come out as the
    /// box reads it.
    fn check_typed_paths(
        &mut self,
        column: &Column,
        take: &Take,
        text: &str,
        typed_paths: &[(String, Type)],
        label: &str,
    ) -> String {
        let object = format!("CAST({text},{})", string(&column.type_name));
        let mut checks = Vec::new();
        for (path, kind) in typed_paths {
            let (type_name, typed_path) = (kind.wire_name.clone(), Some(path.clone()));
            let (ours, missing) = self.field(
                Field {
                    type_name,
                    typed_path,
                    ..column.field(take)
                },
                true,
            );
            let theirs = format!("getSubcolumn({object},{})", string(path));
            let differs =
                format!("NOT {missing} AND toString(tuple({ours}))!=toString(tuple({theirs}))");
            let cause = format!(
                "concat({label},{})",
                string(&format!("ClickHouse would misread the path {path}"))
            );
            checks.push(
                self.functions
                    .refuse(&differs, &cause, &format!("ifNull({text},'')")),
            );
        }
        if checks.is_empty() {
            object
        } else {
            format!("[{object}][1+{}]", checks.join("+"))
        }
    }

    /// Converts a result of any type. A scalar goes by way of its text, to get the checks that a
    /// field gets.
    fn convert(
        &mut self,
        column: &Column,
        kind: Option<&Type>,
        result: &str,
        label: &str,
    ) -> String {
        let Some((kind, Shape::Scalar(scalar))) = kind.map(|kind| (kind, &kind.shape)) else {
            return format!("accurateCast({result},{})", string(&column.type_name));
        };
        let mut text = "CAST(r,'Nullable(String)')".to_owned();
        if matches!(scalar, Scalar::Time { .. }) {
            // Its text alone would not say which zone it is in.
            let in_utc = "concat(toString(toTimeZone(r,'UTC')),'Z')";
            text = format!(
                "CAST(if(toTypeName(r) LIKE '%DateTime%',{in_utc},{text}),'Nullable(String)')"
            );
        }
        let text = format!("ifNull({text},{})", read::zero(scalar));
        let value = read::text(&mut self.functions, kind, scalar, &text, "c");
        let body = if kind.nullable {
            format!("if(isNull(r),NULL,{value})")
        } else {
            value
        };
        self.functions.call("r,c", &body, &[result, label])
    }
}

/// A header may be repeated. Where there is room for one value, they are joined as in HTTP.
fn headers(json: &str, value: &Type) -> Option<String> {
    let pairs = format!("JSONExtractKeysAndValues({json},'Array(String)')");
    match &value.shape {
        Shape::Array(element) if element.is_string() => Some(pairs),
        _ if value.is_string() => Some(format!(
            "arrayMap(h->(h.1,arrayStringConcat(h.2,', ')),{pairs})"
        )),
        _ => None,
    }
}

fn define(column: &Column, value: &str) -> String {
    format!(
        "CAST({value},{}) AS {}",
        string(&column.type_name),
        identifier(&column.name)
    )
}

fn or_default(column: &Column, missing: &str, value: String) -> String {
    match column.default_expression.as_str() {
        "" => value,
        default => format!(
            "if({missing},CAST({default},{}),{value})",
            string(&column.type_name)
        ),
    }
}

/// Defines the columns that we do not fill but that a default of ours may name. One too many does
/// no harm.
fn needed_by_defaults(table: &[Column], filled: &[(&Column, Source)]) -> Vec<String> {
    let mut others: Vec<&Column> = table
        .iter()
        .filter(|column| filled.iter().all(|(known, _)| known.name != column.name))
        .collect();
    let may_default = filled
        .iter()
        .filter(|(_, source)| !matches!(source, Source::Input(_)));
    let mut unread: Vec<&Column> = may_default.map(|&(column, _)| column).collect();
    let mut definitions = Vec::new();
    while let Some(Column {
        default_expression: expression,
        ..
    }) = unread.pop()
    {
        let named = |other: &mut &Column| {
            expression.contains(&other.name) || expression.contains(&identifier(&other.name))
        };
        for other in others.extract_if(.., named) {
            definitions.push(match other.default_expression.as_str() {
                "" => define(
                    other,
                    &format!("defaultValueOfTypeName({})", string(&other.type_name)),
                ),
                default => define(other, default),
            });
            unread.push(other);
        }
    }
    definitions
}
