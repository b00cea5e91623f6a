//! What `spool init` gives a new user: a commented config, and the table to go with it.

use crate::clickhouse::sql::identifier;
use crate::config::{ColumnSource, Compression, DEFAULT_DIR, Decode, Format};
use crate::rows::Guess;
use crate::status::printable;

/// The names and addresses in a new config.
#[derive(Clone, Copy)]
pub struct Starter<'a> {
    pub stream: &'a str,
    pub subjects: &'a [String],
    pub nats_url: &'a str,
    pub clickhouse_url: &'a str,
    pub database: &'a str,
    pub table: &'a str,
    pub dir: &'a str,
}

impl Default for Starter<'_> {
    fn default() -> Self {
        Self {
            stream: "TELEMETRY",
            subjects: &[],
            nats_url: "nats://127.0.0.1:4222",
            clickhouse_url: "http://127.0.0.1:8123",
            database: "default",
            table: "telemetry",
            dir: DEFAULT_DIR,
        }
    }
}

/// Quotes the values without checking them: [`crate::config::parse`] the result for that.
pub fn config_text(starter: &Starter, guess: &Guess) -> String {
    let [stream, nats_url, clickhouse_url, dir] = [
        starter.stream,
        starter.nats_url,
        starter.clickhouse_url,
        starter.dir,
    ]
    .map(yaml_string);
    let [database, table] = [starter.database, starter.table].map(yaml_name);
    let subjects = match starter.subjects {
        [] => r#"# subjects: ["plant.*.telemetry"]   # default: the whole stream"#.to_owned(),
        subjects => format!("subjects: {}", yaml_list(subjects)),
    };
    let (decode, columns) = (decode_text(guess), columns_text(guess));
    format!(
        r#"# Try this file with `spool check`, then start with `spool run`.
# ${{NAME}} takes a value from the environment. Relative paths count from this file's folder.

nats:
  url: {nats_url}
  stream: {stream}
  {subjects}
  consumer: spool                     # no two spools may share one
  start: all                          # on the first run: all, new, a sequence or a time
  # user: spool
  # password_file: nats.password      # or token_file, nkey_file or creds_file
  # tls: {{ca_file: ca.pem}}

spool:
  dir: {dir}
  max_size: 1GiB                      # the most that dir ever holds
  sync_interval: 1s                   # the longest a message waits for its sync
  retain: 10m                         # keep delivered rows, in case ClickHouse loses power

{decode}clickhouse:
  url: {clickhouse_url}
  database: {database}
  sink_table: {table}
  # user: spool
  # password_file: clickhouse.password
  sink_batch:
    sink_batch_rows: 100000           # at most
    sink_batch_interval_ms: 1000      # the longest a row waits for its batch
    on_full: block                    # or drop_oldest, which loses rows and counts them
{columns}
# drop:                               # rows that are counted and not inserted
#   - {{field: status.state, equals: OFFLINE}}

metrics:
  listen: 127.0.0.1:9464              # metrics, health and the status page; or off

# fleet:                              # report to ClickHouse, for `spool fleet`
#   table: spool_status               # `spool fleet --sql` prints its SQL
"#
    )
}

fn decode_text(Guess { decode, notes, .. }: &Guess) -> String {
    let mut text: String = notes
        .iter()
        .map(|note| format!("# {}\n", printable(note).replace('\u{fffd}', "?")))
        .collect();
    if *decode == Decode::default() {
        return text;
    }
    text += &format!("decode:\n  format: {}\n", decode.format.name());
    if let Format::Influx { tick_ns } = decode.format {
        let precision = ["ns", "us", "ms", "s"][tick_ns.ilog10() as usize / 3];
        text += &format!("  precision: {precision}   # by the size of the timestamps\n");
    }
    if decode.compression != Compression::None {
        text += &format!("  compression: {}\n", decode.compression.name());
    }
    if !decode.split.is_empty() {
        let note = "one row for each of these; a message with none counts as filtered";
        text += &format!("  split: {}   # {note}\n", path_text(&decode.split));
    }
    text + "\n"
}

fn columns_text(guess: &Guess) -> String {
    if guess.columns.is_empty() {
        return "  # columns:                          # default: the payload goes into the column raw\n  \
                #   machine_id: machine.id\n"
            .to_owned();
    }
    let mut text = "  columns:                            # `spool preview` shows the rows, and fields that are left out\n".to_owned();
    for column in &guess.columns {
        let source = match &column.source {
            Some(ColumnSource::Path(path)) => path_text(path),
            Some(ColumnSource::Key(level)) => {
                format!("{{key: {}}}", path_text(&guess.decode.split[..*level]))
            }
            Some(ColumnSource::Subject(token)) => format!("{{subject: {token}}}"),
            _ => continue,
        };
        let note = if column.note.is_empty() {
            String::new()
        } else {
            format!("   # {}", column.note)
        };
        // Bare, it would be YAML's word for no value.
        let name = if column.name.eq_ignore_ascii_case("null") {
            yaml_string(&column.name)
        } else {
            column.name.clone()
        };
        text += &format!("    {name}: {source}{note}\n");
    }
    text
}

/// A path as the config takes it.
pub fn path_text(keys: &[String]) -> String {
    let is_word =
        |key: &String| !key.is_empty() && key.chars().all(|c| c.is_alphanumeric() || c == '_');
    let dotted = keys.join(".");
    match keys.iter().all(|key| is_word(key) || key == "*") {
        true if dotted.starts_with('*') || dotted.eq_ignore_ascii_case("null") => {
            yaml_string(&dotted)
        }
        true => dotted,
        false => yaml_list(keys),
    }
}

fn yaml_list(items: &[String]) -> String {
    format!(
        "[{}]",
        Vec::from_iter(items.iter().map(|item| yaml_string(item))).join(", ")
    )
}

/// One statement, with no final semicolon, for a table that reaches `exactly-once`.
///
/// Look-ups ask for a range of `nats_timestamp`, which the index serves whatever the sort key
/// becomes.
pub fn table_sql(database: &str, table: &str, guess: &Guess) -> String {
    let [database, table] = [database, table].map(identifier);
    let mut columns = Vec::from_iter(
        guess
            .columns
            .iter()
            .map(|column| format!("{} {}", identifier(&column.name), column.definition)),
    );
    let mut sort_key =
        Vec::from_iter(guess.sort_key.iter().map(|name| identifier(name))).join(", ");
    if columns.is_empty() {
        columns.push("raw String CODEC(ZSTD(1))".to_owned());
        sort_key = "nats_timestamp, nats_sequence".to_owned();
    } else {
        // Also where a message is one row today, so that a split can be added.
        columns.push("nats_item UInt32 CODEC(ZSTD(1))".to_owned());
    }
    let columns = columns.join(",\n    ");
    format!(
        "CREATE TABLE {database}.{table}
(
    {columns},
    nats_stream LowCardinality(String),
    nats_subject LowCardinality(String),
    nats_sequence UInt64 CODEC(Delta, ZSTD(1)),
    nats_timestamp DateTime64(9) CODEC(Delta, ZSTD(1)),
    nats_spool UInt64 CODEC(ZSTD(1)),
    INDEX spool_look nats_timestamp TYPE minmax GRANULARITY 1,
    INDEX spool_id nats_spool TYPE minmax GRANULARITY 1
)
ENGINE = MergeTree
PARTITION BY toYYYYMM(nats_timestamp, 'UTC')
ORDER BY ({sort_key})
SETTINGS non_replicated_deduplication_window = 100000"
    )
}

/// A JSON string is a YAML string too.
fn yaml_string(text: &str) -> String {
    crate::status::printable_json(&serde_json::Value::from(text.replace("${", "$${")).to_string())
        .into_owned()
}

fn yaml_name(name: &str) -> String {
    if name.contains(['.', '`', '"']) {
        return yaml_string(&format!("`{}`", name.replace('`', "``")));
    }
    yaml_string(name)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::config::{Config, parse};

    fn load(text: &str) -> Config {
        parse(text.as_bytes(), Path::new("/etc/spool"), &|_| None).unwrap()
    }

    #[test]
    fn the_starter_spells_out_the_defaults() {
        let minimal = load("nats: {stream: TELEMETRY}\nclickhouse: {sink_table: telemetry}");
        let starter = load(&config_text(&Starter::default(), &Guess::default()));
        assert_eq!(
            format!(
                "{:?}",
                Config {
                    digest: minimal.digest,
                    ..starter
                }
            ),
            format!("{minimal:?}")
        );
    }

    #[test]
    fn odd_names_come_back_as_given() {
        let starter = Starter {
            stream: "null",
            database: "a: #b",
            table: "x.`y\"",
            dir: "/${d}\\",
            ..Starter::default()
        };
        let config = load(&config_text(&starter, &Guess::default()));
        let pipeline = &config.pipelines[0];
        assert_eq!(pipeline.nats.stream, starter.stream);
        assert_eq!(pipeline.clickhouse.database, starter.database);
        assert_eq!(pipeline.clickhouse.table, starter.table);
        assert_eq!(config.dir, Path::new(starter.dir));
    }

    #[test]
    fn names_stay_names_in_sql() {
        assert!(
            table_sql("a`b", "c\\", &Guess::default())
                .starts_with("CREATE TABLE `a\\`b`.`c\\\\`\n")
        );
    }
}
