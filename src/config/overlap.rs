//! Two pipelines that would store one message twice.

use url::Url;

use super::{ClickHouse, Nats, Pipeline, subjects_overlap};

/// Whether two pipelines put some of the same messages into the same table.
pub fn store_same_messages(one: &Pipeline, other: &Pipeline) -> bool {
    one.name != other.name
        && take_same_messages(&one.nats, &other.nats)
        && fill_same_table(&one.clickhouse, &other.clickhouse)
}

fn take_same_messages(one: &Nats, other: &Nats) -> bool {
    let overlaps = |subject: &String| {
        other
            .subjects
            .iter()
            .any(|theirs| subjects_overlap(subject, theirs))
    };
    let share_a_subject =
        one.subjects.is_empty() || other.subjects.is_empty() || one.subjects.iter().any(overlaps);
    (&one.stream, &one.domain) == (&other.stream, &other.domain)
        && share_a_server(&one.urls, &other.urls)
        && share_a_subject
}

fn fill_same_table(one: &ClickHouse, other: &ClickHouse) -> bool {
    (&one.database, &one.table) == (&other.database, &other.table)
        && !one.table.is_empty()
        && share_a_server(&one.urls, &other.urls)
}

fn share_a_server(one: &[Url], other: &[Url]) -> bool {
    let address = |url: &Url| url.as_str().replacen("//localhost", "//127.0.0.1", 1);
    one.iter()
        .any(|url| other.iter().any(|theirs| address(theirs) == address(url)))
}
