//! Replicated tables, which need a Keeper, as the server's documentation describes them.

use super::definition::{Catalog, Definition, Name};
use super::home;
use super::level::{Access, Rating, Survey, Windows, judge};
use crate::clickhouse::Level;
use crate::clickhouse::mapping::Column;

fn table(engine: &str, settings: &str) -> Definition {
    let column = |(name, kind): (&str, &str)| Column {
        name: name.to_owned(),
        type_name: kind.to_owned(),
        default_kind: String::new(),
        default_expression: String::new(),
    };
    Definition {
        name: Name::new("d", "t"),
        engine: engine.to_owned(),
        engine_full: format!(
            "{engine}('/tables/{{shard}}/t', '{{replica}}') ORDER BY x SETTINGS {settings}"
        ),
        sorting_key: "nats_timestamp".to_owned(),
        columns: [
            ("nats_sequence", "UInt64"),
            ("nats_timestamp", "DateTime64(9, 'UTC')"),
        ]
        .map(column)
        .into(),
        ..Definition::default()
    }
}

fn rating(target: &Definition, change: impl FnOnce(&mut Survey<'_>)) -> Rating {
    let catalog = Catalog::new();
    let mut survey = Survey {
        target,
        catalog: &catalog,
        filled: target
            .columns
            .iter()
            .map(|column| (column.name.clone(), String::new()))
            .collect(),
        payload_column: None,
        makes_many_rows: false,
        repeats_payload: false,
        windows: Windows::default(),
        access: Access {
            identity: true,
            sync_replica: true,
            ..Access::default()
        },
        locked_for_tokens: None,
        has_tokens: true,
        user: "u",
        version: "25.8.1.1",
    };
    change(&mut survey);
    judge(&survey).unwrap()
}

#[track_caller]
fn assert_rating(rating: Rating, level: Level, words: &str) {
    assert!(
        rating.level == level && format!("{:?}", rating.findings).contains(words),
        "{rating:?}"
    );
}

#[test]
fn a_replicated_table_deduplicates_unless_told_not_to() {
    for engine in ["ReplicatedMergeTree", "SharedMergeTree"] {
        let judged = |settings| rating(&table(engine, settings), |_| ());
        assert_rating(judged("a = 1"), Level::ExactlyOnce, "token after 3600 s");
        assert_rating(
            judged("replicated_deduplication_window = 0"),
            Level::AtLeastOnce,
            "no deduplication window",
        );
        assert_rating(
            judged("replicated_deduplication_window_seconds = 0"),
            Level::AtLeastOnce,
            "at once",
        );
    }
    let summing = table("ReplicatedSummingMergeTree", "a = 1");
    assert_rating(
        rating(&summing, |_| ()),
        Level::Deduplicated,
        "does not keep rows",
    );
}

#[test]
fn a_look_that_could_miss_rows_is_not_used() {
    let table = table("ReplicatedMergeTree", "a = 1");
    let lagging = rating(&table, |survey| survey.access.sync_replica = false);
    let hidden = rating(&table, |survey| survey.access.policy = Some("p".to_owned()));
    assert!(!lagging.by_identity && !hidden.by_identity);
    assert_rating(
        lagging,
        Level::Deduplicated,
        "GRANT SYSTEM SYNC REPLICA ON d.t TO u",
    );
    assert_rating(hidden, Level::Deduplicated, "row policy p");
}

#[test]
fn a_timestamp_that_drops_nanoseconds_is_no_identity() {
    let mut table = table("ReplicatedMergeTree", "a = 1");
    table.columns[1].type_name = "DateTime64(3)".to_owned();
    assert_rating(
        rating(&table, |_| ()),
        Level::Deduplicated,
        "MODIFY COLUMN nats_timestamp DateTime64(9)",
    );
}

#[test]
fn the_servers_age_and_defaults_count() {
    let table = table("MergeTree", "a = 1");
    assert_rating(
        rating(&table, |_| ()),
        Level::AtLeastOnce,
        "non_replicated_deduplication_window",
    );
    let old = rating(&table, |survey| {
        (survey.windows.plain, survey.version) = (10, "23.10.1.1")
    });
    assert_rating(old, Level::ExactlyOnce, "is old");
}

#[test]
fn replicas_share_a_home_and_shards_do_not() {
    let home = |place: &str, shard: Option<&str>| {
        let table = Definition {
            place: place.to_owned(),
            ..table("ReplicatedMergeTree", "a = 1")
        };
        home(&table, |name| {
            Ok(shard.filter(|_| name == "shard").map(str::to_owned))
        })
        .unwrap()
    };
    assert_eq!(home("a", Some("1")), home("b", Some("1")));
    assert_ne!(home("a", Some("1")), home("b", Some("2")));
    assert_ne!(home("a", None), home("b", None));
}
