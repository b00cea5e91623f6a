//! What a sample of messages suggests: their format, their batches, and a column for each field.
//!
//! A wrong guess must not cost later messages, so each type is wider than the sample asks for, and
//! a message is split only where every one in the sample is a batch.

use super::Decoder;
use super::survey::{Seen, Survey};
use crate::config::{ColumnSource, Compression, Decode, EACH, Format};

const MAX_COLUMNS: usize = 200;
const MAX_SPLITS: usize = 4;
const TIME: &str = "DateTime64(9, 'UTC')";
const LABEL: &str = "LowCardinality(String)";
const SPARKPLUG_TYPES: [&str; 8] = [
    "NBIRTH", "NDATA", "NDEATH", "NCMD", "DBIRTH", "DDATA", "DDEATH", "DCMD",
];

#[derive(Debug, Default)]
pub struct Guess {
    pub decode: Decode,
    /// None if the messages cannot be read, and are best stored as they are.
    pub columns: Vec<GuessedColumn>,
    /// The columns to sort by, the coarsest first.
    pub sort_key: Vec<String>,
    /// What was guessed about the whole, in sentences.
    pub notes: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct GuessedColumn {
    pub name: String,
    /// `None` if the table computes it.
    pub source: Option<ColumnSource>,
    /// The type, with any default and codec.
    pub definition: String,
    /// Why, if that is not plain.
    pub note: &'static str,
}

impl GuessedColumn {
    fn new(name: &str, source: ColumnSource, definition: &str) -> Self {
        Self {
            name: name.to_owned(),
            source: Some(source),
            definition: definition.to_owned(),
            note: "",
        }
    }

    /// For `seen`, under a name that is not `taken`.
    pub fn of(seen: &Seen, split: &[String], taken: &[String]) -> Self {
        let (definition, note) = definition(seen, split);
        let name = free_name(&seen.path, split, taken);
        Self {
            note,
            ..Self::new(&name, ColumnSource::Path(seen.path.clone()), &definition)
        }
    }
}

/// `messages` are each a subject and a payload.
pub fn guess(messages: &[(&str, &[u8])]) -> Guess {
    let payloads = Vec::from_iter(messages.iter().map(|(_, payload)| *payload));
    let Some(mut decode) = format_of(&payloads) else {
        let note =
            "The messages are in no format that spool can recognise, so each is stored as it is.";
        return Guess {
            notes: vec![note.to_owned()],
            ..Guess::default()
        };
    };
    let survey_by = |decode: &Decode| Survey::of(decode, payloads.iter().copied());
    for _ in 0..MAX_SPLITS {
        let Some(split) = batch_within(&survey_by(&decode), &decode) else {
            break;
        };
        decode.split = split;
    }
    let (survey, mut guess) = (
        survey_by(&decode),
        Guess {
            decode,
            ..Guess::default()
        },
    );
    match guess.decode.format {
        Format::SparkplugB => guess.add_sparkplug_columns(messages),
        _ => guess.add_columns(&survey, &payloads),
    }
    let (count, format) = (payloads.len(), guess.decode.format.name());
    guess.notes.insert(
        0,
        format!(
            "Guessed from {count} messages in {format}, which make {} rows.",
            survey.rows
        ),
    );
    if let Some(first) = survey.refusals.first() {
        guess.notes.push(format!(
            "{} of them would be dead letters, the first for: {first}",
            survey.refusals.len()
        ));
    }
    guess
}

/// The decoding that reads the most messages, if that is most of them.
fn format_of(payloads: &[&[u8]]) -> Option<Decode> {
    let are_most = |magic: &[u8]| {
        2 * payloads
            .iter()
            .filter(|payload| payload.starts_with(magic))
            .count()
            > payloads.len()
    };
    let compression = match (are_most(b"\x1f\x8b"), are_most(b"\x28\xb5\x2f\xfd")) {
        (true, _) => Compression::Gzip,
        (_, true) => Compression::Zstd,
        _ => Compression::None,
    };
    let each_of = |key: &str| vec![key.to_owned(), EACH.to_owned()];
    // Of those that read equally many, the last wins.
    let formats = [
        (Format::SparkplugB, each_of("metrics")),
        (Format::Influx { tick_ns: 1 }, each_of("fields")),
        (Format::Ndjson, Vec::new()),
        (Format::Json, Vec::new()),
    ];
    let read = formats.into_iter().map(|(format, split)| {
        let decode = Decode {
            format,
            compression,
            split,
        };
        let survey = Survey::of(&decode, payloads.iter().copied());
        (
            payloads.len() - survey.refusals.len() - survey.empty_messages as usize,
            decode,
            survey,
        )
    });
    let (count, mut decode, survey) = read.max_by_key(|(count, ..)| *count)?;
    if let (Format::Influx { tick_ns }, Some(time)) =
        (&mut decode.format, survey.at(&["timestamp".to_owned()]))
    {
        *tick_ns = match time.largest_integer.checked_ilog10().unwrap_or(0) + 1 {
            10 => 1_000_000_000,
            13 => 1_000_000,
            16 => 1_000,
            _ => 1,
        };
    }
    (2 * count > payloads.len()).then_some(decode)
}

/// A finer split than the present one, if each of its rows is a batch of readings.
fn batch_within(survey: &Survey, decode: &Decode) -> Option<Vec<String>> {
    let element = survey
        .at(&decode.split)
        .filter(|_| matches!(decode.format, Format::Json | Format::Ndjson))?;
    let has_sibling = |seen: &Seen, key: &str| {
        survey
            .at(&[&seen.path[..seen.path.len() - 1], &[key.to_owned()]].concat())
            .is_some()
    };
    let is_batch = |seen: &&Seen| {
        // A list that is only a small part of its message, as of alarms, may well be empty one day.
        let is_main_part = seen.batches == survey.rows && 2 * seen.bytes > element.bytes;
        let is_known = match seen.key() {
            "fields" => has_sibling(seen, "tags"),
            "Payload" => ["DataSetWriterId", "SequenceNumber"]
                .iter()
                .any(|key| has_sibling(seen, key)),
            _ => false,
        };
        seen.path.starts_with(&decode.split)
            && (is_main_part || (is_known && seen.objects == survey.rows))
    };
    let batch = survey
        .fields
        .iter()
        .filter(is_batch)
        .max_by_key(|seen| seen.bytes)?;
    Some([batch.path.as_slice(), &[EACH.to_owned()]].concat())
}

impl Guess {
    fn names(&self) -> Vec<String> {
        self.columns
            .iter()
            .map(|column| column.name.clone())
            .collect()
    }

    fn add_columns(&mut self, survey: &Survey, payloads: &[&[u8]]) {
        let (split, leaves) = (self.decode.split.clone(), survey.leaves());
        let mut labels = Vec::new();
        for level in levels_with_names(&self.decode, payloads) {
            let name = free_name(&["field".to_owned()], &[], &self.names());
            self.columns
                .push(GuessedColumn::new(&name, ColumnSource::Key(level), LABEL));
            labels.push(name);
        }
        let is_time =
            |seen: &Seen| is_time(seen) || self.decode.format.tick_ns_at(&seen.path).is_some();
        let times = leaves
            .iter()
            .copied()
            .take(MAX_COLUMNS)
            .filter(|seen| is_time(seen));
        // The first of the best, which is the innermost.
        let main_time = times.min_by_key(|seen| {
            (
                survey.rows - seen.rows.min(survey.rows),
                !has_word(seen, &["source"]),
            )
        });
        let (mut series, mut time) = (Vec::new(), "nats_timestamp".to_owned());
        for seen in leaves.iter().take(MAX_COLUMNS) {
            let mut column = GuessedColumn::of(seen, &split, &self.names());
            if main_time.is_some_and(|time| time.path == seen.path) {
                column.definition = main_time_definition();
                time.clone_from(&column.name);
            }
            let names_a_series = [
                "name", "id", "model", "device", "machine", "source", "host", "sensor", "type",
            ];
            if column.definition == LABEL
                && seen.rows >= survey.rows
                && has_word(seen, &names_a_series)
            {
                series.push(column.name.clone());
            }
            self.add(column);
        }
        series.truncate(2);
        self.sort_key = [series, labels, vec![time]].concat();
        if leaves.len() > MAX_COLUMNS {
            self.notes.push(format!(
                "Only the first {MAX_COLUMNS} of {} fields have a column.",
                leaves.len()
            ));
        }
        if survey
            .at(&split)
            .is_some_and(|element| element.objects < element.rows)
            && split.is_empty()
        {
            self.notes
                .push("Some messages are not objects. They would be dead letters.".to_owned());
        }
    }

    fn add(&mut self, column: GuessedColumn) {
        let number = (column.note == ANY_VALUE).then(|| GuessedColumn {
            name: free_name(&[format!("{}_number", column.name)], &[], &self.names()),
            source: None,
            definition: format!(
                "Nullable(Float64) MATERIALIZED toFloat64OrNull(multiIf(`{0}` = 'true', '1', `{0}` = 'false', '0', `{0}`)) CODEC(ZSTD(1))",
                column.name
            ),
            note: "",
        });
        self.columns.extend([column].into_iter().chain(number));
    }

    /// The format says what a metric can have, which is more than a sample shows.
    fn add_sparkplug_columns(&mut self, messages: &[(&str, &[u8])]) {
        let type_at = |(subject, _): &(&str, _)| {
            subject
                .split('.')
                .position(|token| SPARKPLUG_TYPES.contains(&token))
        };
        if let Some(group) = messages.iter().find_map(type_at).filter(|place| *place > 0) {
            for (name, token) in ["group_id", "message_type", "node", "device"]
                .into_iter()
                .zip(group as i32..)
            {
                self.add(GuessedColumn::new(
                    name,
                    ColumnSource::Subject(token),
                    LABEL,
                ));
            }
            self.sort_key = ["group_id", "node", "device"].map(str::to_owned).into();
        }
        let of_metric =
            |key: &str| ColumnSource::Path(["metrics", EACH, key].map(str::to_owned).into());
        self.add(GuessedColumn::new(
            "timestamp",
            of_metric("timestamp"),
            &main_time_definition(),
        ));
        let note = "empty where a node sends only the alias";
        self.add(GuessedColumn {
            note,
            ..GuessedColumn::new("name", of_metric("name"), LABEL)
        });
        self.add(GuessedColumn::new(
            "alias",
            of_metric("alias"),
            "Nullable(UInt64) CODEC(ZSTD(1))",
        ));
        self.add(GuessedColumn::new(
            "datatype",
            of_metric("datatype"),
            "Nullable(UInt32) CODEC(ZSTD(1))",
        ));
        self.add(GuessedColumn {
            note: ANY_VALUE,
            ..GuessedColumn::new("value", of_metric("value"), ANY_VALUE_TYPE)
        });
        self.add(GuessedColumn::new(
            "seq",
            ColumnSource::Path(vec!["seq".to_owned()]),
            "Nullable(UInt64) CODEC(ZSTD(1))",
        ));
        self.sort_key
            .extend(["name", "timestamp"].map(str::to_owned));
    }
}

/// The levels of the split at which elements have names, and not only places.
fn levels_with_names(decode: &Decode, payloads: &[&[u8]]) -> Vec<usize> {
    let (mut decoder, mut levels) = (Decoder::new(decode), std::collections::BTreeSet::new());
    for payload in payloads {
        let _ = decoder.each_row(payload, &mut |place| {
            let named = place
                .levels
                .iter()
                .enumerate()
                .filter(|(_, level)| matches!(level.key, super::path::Key::Name(_)));
            levels.extend(named.map(|(level, _)| level));
            Ok(())
        });
    }
    levels.into_iter().collect()
}

const ANY_VALUE: &str = "a number, a word or a flag, so it is kept as text";
const ANY_VALUE_TYPE: &str = "Nullable(String) CODEC(ZSTD(1))";

fn main_time_definition() -> String {
    format!("{TIME} DEFAULT nats_timestamp CODEC(Delta, ZSTD(1))")
}

fn has_word(seen: &Seen, words: &[&str]) -> bool {
    let key = seen.key().to_lowercase();
    words
        .iter()
        .any(|word| key.starts_with(word) || key.ends_with(word))
}

fn is_time(seen: &Seen) -> bool {
    let is_named_so =
        has_word(seen, &["time", "timestamp", "date", "_at"]) || matches!(seen.key(), "t" | "ts");
    seen.rows > 0 && seen.dates + if is_named_so { seen.epochs } else { 0 } == seen.rows
}

/// A column's type and codec, and why.
fn definition(seen: &Seen, split: &[String]) -> (String, &'static str) {
    let is_all = |count: u64| count == seen.rows && count > 0;
    let is_reading =
        !split.is_empty() && (seen.path == split || seen.key().eq_ignore_ascii_case("value"));
    let is_counter = has_word(seen, &["_id", "seq", "sequence", "sequencenumber", "count"])
        || seen.key() == "id";
    let (kind, note) = match () {
        () if is_reading || (seen.numbers > 0 && seen.numbers < seen.rows && !is_time(seen)) => {
            return (ANY_VALUE_TYPE.to_owned(), ANY_VALUE);
        }
        () if is_time(seen) && seen.local_dates > 0 => {
            (TIME, "it names no zone; change UTC if that is not meant")
        }
        () if is_time(seen) => (TIME, ""),
        () if seen.is_tags() => {
            return (
                "Map(LowCardinality(String), String) CODEC(ZSTD(1))".to_owned(),
                "",
            );
        }
        () if is_all(seen.flags) => ("Bool", ""),
        () if is_all(seen.integers) && (seen.long_integers > 0 || is_counter) => {
            match seen.largest_integer {
                ..0x8000_0000_0000_0000 => ("Int64", ""),
                ..=0xffff_ffff_ffff_ffff if !seen.has_negative => ("UInt64", ""),
                _ => ("Int256", ""),
            }
        }
        () if is_all(seen.integers) => (
            "Float64",
            "whole so far, but it may have a fraction one day",
        ),
        () if is_all(seen.numbers) && seen.long_integers == 0 => ("Float64", ""),
        () if is_all(seen.strings) && 2 * seen.distinct.len() as u64 <= seen.rows.min(256) => {
            return (LABEL.to_owned(), "");
        }
        () if is_all(seen.strings) => return ("String CODEC(ZSTD(1))".to_owned(), ""),
        () => ("String", "kept as JSON"),
    };
    (format!("Nullable({kind}) CODEC(ZSTD(1))"), note)
}

/// From the keys that follow the split, or else from all of them.
fn free_name(path: &[String], split: &[String], taken: &[String]) -> String {
    let spell = |keys: &[String]| {
        let joined = Vec::from_iter(keys.iter().filter(|key| *key != EACH).cloned()).join("_");
        let words = joined
            .split(|c: char| !c.is_alphanumeric())
            .filter(|word| !word.is_empty());
        Some(Vec::from_iter(words).join("_"))
            .filter(|name| !name.is_empty())
            .unwrap_or_else(|| "value".to_owned())
    };
    let shared = path
        .iter()
        .zip(split)
        .take_while(|(ours, theirs)| ours == theirs)
        .count();
    let (short, long) = (spell(&path[shared..]), spell(path));
    let is_free =
        |name: &String| !taken.contains(name) && name != "raw" && !name.starts_with("nats_");
    let numbered = (2..).map(|number| format!("field_{number}_{short}"));
    [short.clone(), long, format!("message_{short}")]
        .into_iter()
        .chain(numbered)
        .find(is_free)
        .unwrap_or_default()
}
