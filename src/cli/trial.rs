//! What a pipeline would make of some messages, and where its config does not fit them. Nothing is
//! stored.

use serde::Serialize;

use super::starter::path_text;
use crate::clickhouse::sql::identifier;
use crate::clickhouse::{Client, Row, Server, Table};
use crate::config::{self, ColumnSource, Columns};
use crate::event::Finding;
use crate::jetstream::Stored;
use crate::rows::{Field, GuessedColumn, Kept, Lack, Sieve, Survey, Take};
use crate::status::count;

const SHOWN_ROWS: usize = 1000;
const YEAR_NS: u128 = 365 * 86_400 * 1_000_000_000;

#[derive(Default, Serialize)]
pub struct Trial {
    pub messages: u64,
    pub filtered_messages: u64,
    pub columns: Vec<String>,
    pub table_rows: u64,
    /// The first of those. Each value as text, and null for NULL.
    pub rows: Vec<Vec<Option<String>>>,
    pub dead_letters: Vec<DeadLetter>,
    /// The columns that found no value in some rows.
    pub missing: Vec<Missing>,
    pub unused_fields: Vec<UnusedField>,
    /// If `decode.split` has found no element in some messages. Its `rows` counts those.
    pub unmatched_split: Option<Missing>,
    /// What fits its columns, and is most likely wrong all the same.
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct DeadLetter {
    pub sequence: u64,
    pub reason: String,
}

#[derive(Serialize)]
pub struct Missing {
    pub column: String,
    pub path: String,
    pub rows: u64,
    /// Of those, the rows in which the path ran into a value of another shape.
    pub wrong_shape_rows: u64,
    /// If no row has it, the most similar path that one has.
    pub nearest: Option<String>,
}

#[derive(Serialize)]
pub struct UnusedField {
    pub path: String,
    pub column: String,
    pub alter: String,
}

impl Trial {
    pub fn run(
        pipeline: &config::Pipeline,
        client: &Client,
        table: &Table,
        messages: &[Stored],
    ) -> anyhow::Result<Self> {
        let Some(mapping) = table.dry_run.as_ref().map(|dry_run| &dry_run.mapping) else {
            return Ok(Self::default());
        };
        let decode = &pipeline.clickhouse.decode;
        let mut trial = Self {
            messages: messages.len() as u64,
            columns: mapping.columns.clone(),
            ..Self::default()
        };
        let mut sieve = Sieve::new(decode, &pipeline.drop);
        let kept = Vec::from_iter(
            messages
                .iter()
                .map(|message| sieve.sift(message.subject.as_bytes(), &message.payload)),
        );

        let (mut builder, mut rows) = (table.statement.block_builder()?, Vec::new());
        for (message, kept) in messages.iter().zip(&kept) {
            let items = if let Kept::Items(items) = kept {
                Some(items.as_slice())
            } else {
                None
            };
            let row = Row {
                stream: &pipeline.nats.stream,
                record: message.record(),
                items,
            };
            if matches!(kept, Kept::Nothing | Kept::Empty) {
                trial.filtered_messages += 1;
            } else if let Err(reason) = builder.push(&row)? {
                trial.bury(&row, reason);
            } else {
                rows.push(row);
            }
        }
        let mut passed = 0;
        while let Some((index, reason)) = client.first_refused(table, &rows[passed..])? {
            passed += index;
            trial.bury(&rows.remove(passed), reason);
        }
        trial.dead_letters.sort_by_key(|letter| letter.sequence);
        trial.rows = client.show(table, &first_rows(&rows))?;
        // Again, without those that the server refuses.
        let mut builder = table.statement.block_builder()?;
        rows.iter()
            .try_for_each(|row| builder.push(row).map(drop))?;
        let block = builder.finish()?;
        trial.table_rows = block.rows as u64;

        let payloads = || messages.iter().map(|message| message.payload.as_slice());
        let (survey, fields) = (
            Survey::of(decode, payloads()),
            &mapping.selected.conversion.fields,
        );
        for (column, lack) in block.lacks.iter().filter(|(_, lack)| lack.rows > 0) {
            let field = fields
                .iter()
                .find(|field| field.column.as_ref() == Some(column));
            let is_everywhere = lack.rows == block.rows as u64;
            trial.missing.extend(
                field.map(|field| {
                    Missing::of(field, *lack, decode, is_everywhere.then_some(&survey))
                }),
            );
        }
        let empty_messages = kept.iter().filter(|kept| **kept == Kept::Empty).count() as u64;
        if empty_messages > 0 && !decode.split.is_empty() {
            let whole = Survey::of(
                &config::Decode {
                    split: Vec::new(),
                    ..decode.clone()
                },
                payloads(),
            );
            let nearest = nearest(&decode.split[..decode.split.len() - 1], &whole);
            let nearest = nearest
                .filter(|_| survey.rows == 0)
                .map(|path| format!("{path}.*"));
            let (column, path, rows) = (String::new(), path_text(&decode.split), empty_messages);
            trial.unmatched_split = Some(Missing {
                column,
                path,
                rows,
                wrong_shape_rows: 0,
                nearest,
            });
        }
        let is_influx = matches!(decode.format, config::Format::Influx { .. });
        if is_influx
            && survey
                .at(&["timestamp".to_owned()])
                .is_some_and(|time| time.largest_integer < YEAR_NS)
        {
            let warning =
                "every timestamp falls in 1970: set decode.precision to their unit (s, ms or us)";
            trial.warnings.push(warning.to_owned());
        }
        // A table that keeps the payload has every field.
        if pipeline.clickhouse.columns != Columns::Raw {
            trial.find_unused(&survey, fields, &pipeline.clickhouse, table);
        }
        Ok(trial)
    }

    fn bury(&mut self, row: &Row<'_>, reason: String) {
        self.dead_letters.push(DeadLetter {
            sequence: row.record.identity.sequence.0,
            reason,
        });
    }

    fn find_unused(
        &mut self,
        survey: &Survey,
        fields: &[Field],
        config: &config::ClickHouse,
        table: &Table,
    ) {
        let mapped = fields.iter().filter(|field| field.column.is_some());
        let taken = Vec::from_iter(mapped.flat_map(|field| field.paths(&config.decode)));
        let is_named_in_sql = |key: &str| {
            match &config.columns {
            Columns::Mapped(columns) => columns.iter().any(
                |(_, source)| matches!(source, ColumnSource::Sql(sql) if sql.contains(&format!("'{key}'"))),
            ),
            _ => false,
        }
        };
        let table = format!(
            "{}.{}",
            identifier(&table.statement.database),
            identifier(&table.statement.table)
        );
        let mut names = self.columns.clone();
        for seen in survey.leaves() {
            let is_taken = taken
                .iter()
                .any(|path| seen.path.starts_with(path) || path.starts_with(&seen.path));
            if is_taken || is_named_in_sql(seen.key()) {
                continue;
            }
            let mut column = GuessedColumn::of(seen, &config.decode.split, &names);
            if config.columns == Columns::ByName {
                let shared = seen
                    .path
                    .iter()
                    .zip(&config.decode.split)
                    .take_while(|(ours, theirs)| ours == theirs);
                let by_name = seen.path[shared.count()..].join(".");
                column.name = if by_name.is_empty() {
                    column.name
                } else {
                    by_name
                };
            }
            let alter = format!(
                "ALTER TABLE {table} ADD COLUMN {} {}",
                identifier(&column.name),
                column.definition
            );
            names.push(column.name.clone());
            self.unused_fields.push(UnusedField {
                path: path_text(&seen.path),
                column: column.name,
                alter,
            });
        }
    }

    /// What `check` warns of.
    pub fn findings(&self) -> Vec<Finding> {
        let sample = format!("the last {}", count(self.messages, "message"));
        let mut warnings = self.warnings.clone();
        if let Some(first) = self.dead_letters.first() {
            let letters = self.dead_letters.len();
            warnings.push(format!(
                "{letters} of {sample} would be dead letters, the first for: {}",
                first.reason
            ));
        }
        if let Some(split) = &self.unmatched_split {
            warnings.push(format!(
                "decode.split finds nothing in {} of {sample}, so those count as filtered and are not stored{}",
                split.rows,
                split.hint()
            ));
        }
        for missing in self
            .missing
            .iter()
            .filter(|missing| missing.rows >= self.table_rows || missing.wrong_shape_rows > 0)
        {
            warnings.push(format!(
                "in {sample}, {}",
                missing.sentence(self.table_rows)
            ));
        }
        let fix = Some("See `spool preview`.".to_owned());
        warnings
            .into_iter()
            .map(|message| Finding {
                warning: true,
                message,
                fix: fix.clone(),
            })
            .collect()
    }
}

fn first_rows<'a>(messages: &[Row<'a>]) -> Vec<Row<'a>> {
    let (mut first, mut room) = (Vec::new(), SHOWN_ROWS);
    for message in messages {
        let rows = message.sought_items().len().min(room);
        first.extend((rows > 0).then(|| Row {
            items: message.items.map(|items| &items[..rows]),
            ..*message
        }));
        room -= rows;
    }
    first
}

impl Missing {
    /// `survey` is given if it is missing from every row.
    fn of(field: &Field, lack: Lack, decode: &config::Decode, survey: Option<&Survey>) -> Self {
        let paths = field.paths(decode);
        let path = match &field.take {
            Take::Header(name) => format!("the header {name}"),
            Take::SubjectToken(place) => format!("token {place} of the subject"),
            Take::ByName(name) => name.clone(),
            _ => paths
                .first()
                .map(|path| path_text(path))
                .unwrap_or_default(),
        };
        let nearest = survey
            .zip(paths.first())
            .and_then(|(survey, path)| nearest(path, survey));
        let column = field.column.clone().unwrap_or_default();
        Self {
            column,
            path,
            rows: lack.rows,
            wrong_shape_rows: lack.wrong_shape_rows,
            nearest,
        }
    }

    pub fn hint(&self) -> String {
        self.nearest
            .as_ref()
            .map(|nearest| format!("; the nearest path is {nearest}"))
            .unwrap_or_default()
    }

    pub fn sentence(&self, all_rows: u64) -> String {
        let Self {
            column,
            path,
            rows,
            wrong_shape_rows,
            ..
        } = self;
        let extent = if *rows >= all_rows {
            "any row".to_owned()
        } else {
            format!("{rows} of {all_rows} rows")
        };
        let shape = match wrong_shape_rows {
            0 => String::new(),
            rows => format!(" (in {rows} it runs into a value of another shape)"),
        };
        format!(
            "column {column:?} finds nothing at {path} in {extent}{shape}{}",
            self.hint()
        )
    }
}

/// A field of the same name elsewhere is as likely a mistake as a typo.
fn nearest(path: &[String], survey: &Survey) -> Option<String> {
    let likeness = |other: &[String]| {
        let of = |spell: fn(&[String]) -> String| {
            strsim::normalized_damerau_levenshtein(&spell(path), &spell(other))
        };
        of(|keys| keys.join(".").to_lowercase())
            + of(|keys| keys.last().cloned().unwrap_or_default().to_lowercase())
    };
    let others = survey
        .fields
        .iter()
        .filter(|seen| !seen.path.is_empty() && seen.path != path);
    others
        .max_by(|a, b| likeness(&a.path).total_cmp(&likeness(&b.path)))
        .map(|seen| path_text(&seen.path))
}
