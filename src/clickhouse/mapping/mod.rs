//! Which columns an INSERT fills, and the SELECT that fills them.
//!
//! The daemon sends messages as they were published and the server does the mapping, so a mended
//! mapping applies to the backlog too. Nothing here does I/O.

mod explain;
mod functions;
mod read;
mod select;
#[cfg(test)]
mod tests;
mod types;

use serde::{Deserialize, Serialize};

use super::server::Tiebreaker;
use crate::config::{ColumnSource, Columns};
use select::Select;
use types::Type;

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
const ENVELOPE: [(&str, Input); 7] = [
    (RAW, Input::Payload),
    ("nats_subject", Input::Subject),
    ("nats_sequence", Input::Sequence),
    ("nats_timestamp", Input::Timestamp),
    ("nats_stream", Input::Stream),
    ("nats_headers", Input::Headers),
    ("nats_spool", Input::Spool),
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
        input.type_name() == if is_dictionary { "String" } else { &self.type_name }
    }

    fn envelope(&self) -> Option<Input> {
        let input = ENVELOPE.iter().find(|(name, _)| *name == self.name).map(|&(_, input)| input);
        // A look compares it with a number.
        input.filter(|input| *input != Input::Spool || self.type_name == input.type_name())
    }
}

/// A column of the block that the daemon sends.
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
        }
    }

    pub fn type_name(self) -> &'static str {
        match self {
            Self::Payload | Self::Subject | Self::Stream | Self::Headers => "String",
            Self::Sequence | Self::Spool => "UInt64",
            Self::Timestamp => "DateTime64(9)",
        }
    }
}

/// Where a column's values come from.
#[derive(Debug, Clone)]
enum Source {
    Input(Input),
    Path(Vec<String>),
    Sql(String),
}

#[derive(Debug, Clone)]
pub struct Mapping {
    /// What the block must hold, in order.
    pub inputs: Vec<Input>,
    /// What the INSERT names, in the table's order.
    pub columns: Vec<String>,
    select: Select,
    direct: Option<Vec<(String, Input)>>,
    payload_column: Option<String>,
    tiebreakers: Vec<Tiebreaker>,
}

impl Mapping {
    pub fn new(table_name: &str, columns: &[Column], config: &Columns) -> Result<Self, String> {
        let filled = sources(table_name, columns, config)?;
        let select = Select::new(table_name, columns, &filled)?;

        let mut inputs = Vec::new();
        for (_, source) in &filled {
            match source {
                Source::Input(input) => inputs.push(*input),
                Source::Path(_) => inputs.push(Input::Payload),
                Source::Sql(_) => inputs.extend([Input::Payload, Input::Subject]),
            }
        }
        inputs.sort();
        inputs.dedup();

        let direct = filled.iter().map(|(column, source)| match source {
            Source::Input(input) if column.takes_as_it_is(*input) => Some((column.name.clone(), *input)),
            _ => None,
        });
        let payload_column = filled.iter().find(|(column, source)| {
            matches!(source, Source::Input(Input::Payload))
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
        let candidates = [(Tiebreaker::Stream, Input::Stream), (Tiebreaker::Payload, Input::Payload)];
        Ok(Self {
            tiebreakers: candidates.into_iter().filter(holds).map(|(tiebreaker, _)| tiebreaker).collect(),
            inputs,
            columns: filled.iter().map(|(column, _)| column.name.clone()).collect(),
            select,
            direct: direct.collect(),
            payload_column: payload_column.map(|(column, _)| column.name.clone()),
        })
    }

    /// A SELECT of [`Self::columns`] from a table expression that has [`Self::inputs`].
    pub fn select(&self, from: &str) -> String {
        self.select.over(from)
    }

    /// Each column's input, when the block can go into the table as it is.
    pub fn direct(&self) -> Option<Vec<(String, Input)>> {
        self.direct.clone()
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

/// The columns to fill, in the table's order. Never empty.
fn sources<'a>(
    table_name: &str,
    columns: &'a [Column],
    config: &Columns,
) -> Result<Vec<(&'a Column, Source)>, String> {
    let insertable: Vec<&Column> = columns.iter().filter(|column| column.is_insertable()).collect();
    let absent = |name: &str, advice: &str| match columns.iter().find(|column| column.name == name) {
        Some(Column { default_kind, .. }) => {
            format!(
                "column {name:?} of {table_name} is {default_kind}, so nothing can be inserted into it. {advice}"
            )
        }
        None => {
            let names: Vec<&str> = insertable.iter().map(|column| column.name.as_str()).collect();
            format!("{table_name} has no column {name:?}; it has: {}. {advice}", names.join(", "))
        }
    };

    let chosen: Vec<(&str, Source)> = match config {
        Columns::Raw => {
            let column = raw_column(&insertable).ok_or_else(|| absent(RAW, "Set clickhouse.columns."))?;
            vec![(&column.name, Source::Input(Input::Payload))]
        }
        Columns::ByName => insertable
            .iter()
            .filter(|column| column.envelope().is_none())
            .map(|column| (column.name.as_str(), Source::Path(vec![column.name.clone()])))
            .collect(),
        Columns::Mapped(entries) => {
            entries.iter().map(|(name, source)| (name.as_str(), Source::from(source))).collect()
        }
    };
    if let Some((name, _)) = chosen.iter().find(|(name, _)| insertable.iter().all(|c| c.name != *name)) {
        return Err(absent(name, "Correct clickhouse.columns, or the table."));
    }

    let makes_rows = |source: &Source| matches!(source, Source::Sql(sql) if sql.split_whitespace().collect::<String>().contains("arrayJoin("));
    if let Some((name, _)) = chosen.iter().find(|(_, source)| makes_rows(source)) {
        return Err(format!(
            "the SQL for column {name:?} uses arrayJoin, but a message must become one row of {table_name}. \
             Store the array, and unfold it in a materialized view."
        ));
    }

    let filled: Vec<_> = insertable
        .iter()
        .filter_map(|&column| {
            let chosen = chosen.iter().find(|(name, _)| *name == column.name).map(|(_, source)| source);
            Some((column, chosen.cloned().or_else(|| column.envelope().map(Source::Input))?))
        })
        .collect();
    if filled.is_empty() {
        return Err(absent(RAW, "Set clickhouse.columns."));
    }
    Ok(filled)
}

/// `raw`, or else the only String column. A plain String goes before a LowCardinality or Nullable one.
fn raw_column<'a>(insertable: &[&'a Column]) -> Option<&'a Column> {
    let only = |wanted: fn(&Column) -> bool| {
        let mut found = insertable.iter().filter(|column| column.envelope().is_none() && wanted(column));
        found.next().filter(|_| found.next().is_none()).copied()
    };
    (insertable.iter().find(|column| column.name == RAW).copied())
        .or_else(|| only(|column| column.type_name == "String"))
        .or_else(|| only(|column| Type::parse(&column.type_name).is_some_and(|kind| kind.is_string())))
}

impl From<&ColumnSource> for Source {
    fn from(source: &ColumnSource) -> Self {
        match source {
            ColumnSource::Path(path) => Self::Path(path.clone()),
            ColumnSource::Sql(sql) => match sql.trim() {
                "payload" => Self::Input(Input::Payload),
                "subject" => Self::Input(Input::Subject),
                sql => Self::Sql(sql.to_owned()),
            },
        }
    }
}
