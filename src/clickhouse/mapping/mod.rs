//! Which columns an INSERT fills, and from what.
//!
//! The box converts what it can, and as a rule its block goes into the table as it is. The log
//! keeps messages as they were published, so a mended mapping applies to the backlog too. Nothing
//! here does I/O.

mod explain;
mod functions;
mod read;
mod select;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::ddl;
use super::row::Tiebreaker;
use super::sql::identifier;
use crate::config::{ColumnSource, Columns, Decode};
use crate::rows::types::{Shape, Type};
use crate::rows::{Conversion, Converter, Field, Take};
use select::Select;

/// What [`Mapping::select`] relies on, whatever the user's profile says.
pub const SETTINGS: &[(&str, &str)] = &[
    // A column's DEFAULT must run only for the rows that need it.
    ("short_circuit_function_evaluation", "enable"),
    ("precise_float_parsing", "1"),
    ("cast_keep_nullable", "0"),
    ("date_time_output_format", "simple"),
    ("prefer_column_name_to_alias", "0"),
];

const RAW: &str = "raw";

/// Filled whenever the table has them.
const ENVELOPE: [(&str, Input); 8] = [
    (RAW, Input::Payload),
    ("nats_subject", Input::Subject),
    ("nats_sequence", Input::Sequence),
    ("nats_timestamp", Input::Timestamp),
    ("nats_stream", Input::Stream),
    ("nats_headers", Input::Headers),
    ("nats_spool", Input::Spool),
    ("nats_item", Input::Item),
];

/// A row of `system.columns`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Column {
    pub name: String,
    pub type_name: String,
    pub default_kind: String,
    pub default_expression: String,
}

impl Column {
    fn is_insertable(&self) -> bool {
        !matches!(self.default_kind.as_str(), "MATERIALIZED" | "ALIAS")
    }

    /// ClickHouse turns a block's Strings into LowCardinality ones as it reads them.
    fn takes_as_it_is(&self, input: Input) -> bool {
        let is_dictionary = self.type_name == "LowCardinality(String)";
        input.type_name()
            == if is_dictionary {
                "String"
            } else {
                &self.type_name
            }
    }

    fn envelope(&self) -> Option<Input> {
        let input = ENVELOPE
            .iter()
            .find(|(name, _)| *name == self.name)
            .map(|&(_, input)| input);
        // A look compares it with a number.
        input.filter(|input| {
            !matches!(input, Input::Spool | Input::Item) || self.type_name == input.type_name()
        })
    }

    /// The whole document is never missing.
    fn may_default(&self, take: &Take) -> bool {
        let is_always_there =
            matches!(take, Take::Constant(_) | Take::Key(_)) || *take == Take::Path(Vec::new());
        !self.default_expression.is_empty() && !is_always_there
    }

    fn field(&self, take: &Take) -> Field {
        Field {
            name: self.name.clone(),
            column: Some(self.name.clone()),
            type_name: self.type_name.clone(),
            take: take.clone(),
            typed_path: None,
            missing_flag: None,
        }
    }

    fn needs_select(&self, source: &Source) -> bool {
        match source {
            Source::Input(input) => !self.takes_as_it_is(*input),
            Source::Box(take) => {
                self.may_default(take)
                    || Type::parse(&self.type_name).is_some_and(|kind| kind.holds_json())
            }
            Source::Sql(_) => true,
        }
    }
}

/// A column of the block that comes from the message's envelope. Checkpoints store its index.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Input {
    Payload,
    Subject,
    Sequence,
    Timestamp,
    Stream,
    /// A JSON object of name to array of values; `{}` when there are none.
    Headers,
    /// The id of the spool that sends the row.
    Spool,
    /// The row's place among its message's rows.
    Item,
}

impl Input {
    pub fn name(self) -> &'static str {
        match self {
            Self::Payload => "payload",
            Self::Subject => "subject",
            Self::Sequence => "sequence",
            Self::Timestamp => "timestamp",
            Self::Stream => "stream",
            Self::Headers => "headers",
            Self::Spool => "spool",
            Self::Item => "item",
        }
    }

    pub fn type_name(self) -> &'static str {
        match self {
            Self::Payload | Self::Subject | Self::Stream | Self::Headers => "String",
            Self::Sequence | Self::Spool => "UInt64",
            Self::Item => "UInt32",
            Self::Timestamp => "DateTime64(9)",
        }
    }
}

/// Where a column's values come from.
#[derive(Debug, Clone)]
enum Source {
    Input(Input),
    /// The box converts it.
    Box(Take),
    Sql(String),
}

#[derive(Debug, Clone)]
pub struct Mapping {
    /// What the INSERT names, in the table's order.
    pub columns: Vec<String>,
    select: Select,
    /// The block that [`Self::select`] reads.
    pub selected: Contents,
    /// The block that goes into the table as it is, if there can be one.
    pub direct: Option<Contents>,
    payload_column: Option<String>,
    tiebreakers: Vec<Tiebreaker>,
}

/// What a block holds.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Contents {
    /// Each with the name that it is sent under.
    pub inputs: Vec<(String, Input)>,
    pub conversion: Conversion,
    /// Every column's name and type, as `input()` and an external table want them.
    pub structure: String,
}

impl Contents {
    fn new(inputs: Vec<(String, Input)>, conversion: Conversion) -> Result<Self, String> {
        let converter = Converter::new(&conversion)?;
        let envelope = inputs
            .iter()
            .map(|(name, input)| (name.as_str(), input.type_name()));
        let columns = envelope.chain(
            converter
                .layout()
                .map(|column| (column.name, column.type_name)),
        );
        let structure =
            Vec::from_iter(columns.map(|(name, kind)| format!("{} {kind}", identifier(name))))
                .join(",");
        Ok(Self {
            inputs,
            conversion,
            structure,
        })
    }
}

/// What a user's `sql` can name beside `payload` and `subject`, as JSON. It is sent only if it is
/// named.
fn documents_for_sql(filled: &[(&Column, Source)], decode: &Decode) -> Vec<Field> {
    let is_named = |name: &str| {
        let names = |sql: &str| ddl::mentions(sql).1.iter().any(|mention| mention == name);
        filled
            .iter()
            .any(|(_, source)| matches!(source, Source::Sql(sql) if names(sql)))
    };
    // Without a `decode`, these words may be a lambda's own, over a payload that is no JSON.
    let all = [("document", Vec::new()), ("element", decode.split.clone())];
    let named = all
        .into_iter()
        .filter(|(name, _)| *decode != Decode::default() && is_named(name));
    let field = |(name, path): (&str, _)| Field {
        name: name.to_owned(),
        column: None,
        type_name: "String".to_owned(),
        take: Take::Path(path),
        typed_path: None,
        missing_flag: None,
    };
    named.map(field).collect()
}

impl Mapping {
    pub fn new(
        table_name: &str,
        columns: &[Column],
        config: &Columns,
        decode: &Decode,
        server_zone: &str,
    ) -> Result<Self, String> {
        let filled = sources(table_name, columns, config)?;
        let select = Select::new(columns, &filled).map_err(|Column { name, type_name, .. }| {
            format!(
                "column {name:?} of {table_name} is of type {type_name}, which spool cannot read from a message. \
                 Give it an {{sql: EXPRESSION}} in clickhouse.columns, or leave it out."
            )
        })?;
        let contents = |inputs, fields| {
            Contents::new(
                inputs,
                Conversion {
                    decode: decode.clone(),
                    fields,
                    server_zone: server_zone.to_owned(),
                },
            )
        };

        let (mut inputs, mut direct_inputs, mut direct_fields) =
            (BTreeSet::new(), Vec::new(), Vec::new());
        for (column, source) in &filled {
            match source {
                Source::Input(input) => {
                    inputs.insert(*input);
                    direct_inputs.push((column.name.clone(), *input));
                }
                Source::Box(take) => direct_fields.push(column.field(take)),
                Source::Sql(sql) => inputs.extend(inputs_of(sql)),
            }
        }
        let inputs = inputs
            .into_iter()
            .map(|input| (input.name().to_owned(), input))
            .collect();
        let selected = contents(
            inputs,
            [select.fields.clone(), documents_for_sql(&filled, decode)].concat(),
        )?;
        let is_direct = !filled
            .iter()
            .any(|(column, source)| column.needs_select(source));
        let direct = is_direct
            .then(|| contents(direct_inputs, direct_fields))
            .transpose()?;

        let payload_column = filled.iter().find(|(column, source)| {
            matches!(source, Source::Input(Input::Payload))
                // One payload in many rows cannot be counted.
                && !decode.makes_many_rows()
                && column.default_kind != "EPHEMERAL"
                && Type::parse(&column.type_name).is_some_and(|kind| kind.is_string())
        });
        let holds = |(tiebreaker, input): &(Tiebreaker, Input)| {
            filled.iter().any(|(column, source)| {
                column.name == tiebreaker.column()
                    && matches!(source, Source::Input(held) if held == input)
                    && Type::parse(&column.type_name).is_some_and(|kind| kind.is_string())
            })
        };
        let candidates = [
            (Tiebreaker::Stream, Input::Stream),
            (Tiebreaker::Payload, Input::Payload),
        ];
        Ok(Self {
            tiebreakers: candidates
                .into_iter()
                .filter(holds)
                .map(|(tiebreaker, _)| tiebreaker)
                .collect(),
            columns: filled
                .iter()
                .map(|(column, _)| column.name.clone())
                .collect(),
            select,
            selected,
            direct,
            payload_column: payload_column.map(|(column, _)| column.name.clone()),
        })
    }

    /// A SELECT of [`Self::columns`] from a table expression that has [`Self::selected`].
    pub fn select(&self, from: &str) -> String {
        self.select.over(from)
    }

    /// The column that stores the bytes as published.
    pub fn payload_column(&self) -> Option<&str> {
        self.payload_column.as_deref()
    }

    /// Those that it fills, the cheaper to read first.
    pub fn tiebreakers(&self) -> &[Tiebreaker] {
        &self.tiebreakers
    }

    /// The part of a server's error that a person needs.
    pub fn explain(server_message: &str) -> String {
        explain::explain(server_message)
    }
}

/// A payload is sent only for an expression that may read it, since a split repeats it in every
/// row.
fn inputs_of(sql: &str) -> impl Iterator<Item = Input> {
    [Input::Subject].into_iter().chain(
        sql.contains(Input::Payload.name())
            .then_some(Input::Payload),
    )
}

/// The columns to fill, in the table's order. Never empty.
fn sources<'a>(
    table_name: &str,
    columns: &'a [Column],
    config: &Columns,
) -> Result<Vec<(&'a Column, Source)>, String> {
    let insertable: Vec<&Column> = columns
        .iter()
        .filter(|column| column.is_insertable())
        .collect();
    let absent = |name: &str, advice: &str| match columns.iter().find(|column| column.name == name)
    {
        Some(Column { default_kind, .. }) => {
            format!(
                "column {name:?} of {table_name} is {default_kind}, so nothing can be inserted into it. {advice}"
            )
        }
        None => {
            let names: Vec<&str> = insertable
                .iter()
                .map(|column| column.name.as_str())
                .collect();
            format!(
                "{table_name} has no column {name:?}; it has: {}. {advice}",
                names.join(", ")
            )
        }
    };

    let chosen: Vec<(&str, Source)> = match config {
        Columns::Raw => {
            let column =
                raw_column(&insertable).ok_or_else(|| absent(RAW, "Set clickhouse.columns."))?;
            vec![(&column.name, Source::Input(Input::Payload))]
        }
        Columns::ByName => insertable
            .iter()
            .filter(|column| column.envelope().is_none())
            .map(|column| {
                (
                    column.name.as_str(),
                    Source::Box(Take::ByName(column.name.clone())),
                )
            })
            .collect(),
        Columns::Mapped(entries) => entries
            .iter()
            .map(|(name, source)| (name.as_str(), Source::from(source)))
            .collect(),
    };
    if let Some((name, _)) = chosen
        .iter()
        .find(|(name, _)| insertable.iter().all(|c| c.name != *name))
    {
        return Err(absent(name, "Correct clickhouse.columns, or the table."));
    }

    let makes_rows = |source: &Source| matches!(source, Source::Sql(sql) if calls_array_join(sql));
    if let Some((name, _)) = chosen.iter().find(|(_, source)| makes_rows(source)) {
        return Err(format!(
            "the SQL for column {name:?} uses arrayJoin, but each row that spool sends must become one row of \
             {table_name}. Use decode.split."
        ));
    }

    let filled: Vec<_> = insertable
        .iter()
        .filter_map(|&column| {
            let chosen = chosen
                .iter()
                .find(|(name, _)| *name == column.name)
                .map(|(_, source)| source);
            let is_structured = Type::parse(&column.type_name)
                .is_some_and(|kind| !matches!(kind.shape, Shape::Scalar(_)));
            Some(
                match chosen
                    .cloned()
                    .or_else(|| column.envelope().map(Source::Input))?
                {
                    Source::Input(Input::Payload) if is_structured => {
                        (column, Source::Box(Take::Path(Vec::new())))
                    }
                    source => (column, source),
                },
            )
        })
        .collect();
    if filled.is_empty() {
        return Err(absent(RAW, "Set clickhouse.columns."));
    }
    Ok(filled)
}

/// `raw`, or else the only String column. A plain String goes before a LowCardinality or Nullable
/// one.
fn raw_column<'a>(insertable: &[&'a Column]) -> Option<&'a Column> {
    let only = |wanted: fn(&Column) -> bool| {
        let mut found = insertable
            .iter()
            .filter(|column| column.envelope().is_none() && wanted(column));
        found.next().filter(|_| found.next().is_none()).copied()
    };
    (insertable.iter().find(|column| column.name == RAW).copied())
        .or_else(|| only(|column| column.type_name == "String"))
        .or_else(|| {
            only(|column| Type::parse(&column.type_name).is_some_and(|kind| kind.is_string()))
        })
}

impl From<&ColumnSource> for Source {
    fn from(source: &ColumnSource) -> Self {
        match source {
            ColumnSource::Path(path) => Self::Box(Take::Path(path.clone())),
            ColumnSource::Key(level) => Self::Box(Take::Key(*level)),
            ColumnSource::Value(text) => Self::Box(Take::Constant(text.clone())),
            ColumnSource::Header(name) => Self::Box(Take::Header(name.clone())),
            ColumnSource::Subject(position) => Self::Box(Take::SubjectToken(*position)),
            ColumnSource::Sql(sql) => match sql.trim() {
                "payload" => Self::Input(Input::Payload),
                "subject" => Self::Input(Input::Subject),
                sql => Self::Sql(sql.to_owned()),
            },
        }
    }
}

/// Under either of its names, which may be quoted or have a comment after it.
fn calls_array_join(sql: &str) -> bool {
    let sql = sql.split_whitespace().collect::<String>().to_lowercase();
    let is_called = |name| {
        sql.split(name)
            .skip(1)
            .any(|rest| rest.starts_with(['(', '/', '-', '#', '`', '"']))
    };
    is_called("arrayjoin") || is_called("unnest")
}
