//! The client against a real server. Each test starts one, and runs many cases on it.

mod answers;
mod looks;
mod screening;
mod targets;

use std::path::Path;
use std::sync::LazyLock;

use spool_rig::ClickHouse;
use spool_wal::{Identity, Record, Sequence};
use tokio::runtime::Runtime;

use super::*;
use crate::config;

const IDENTITY: &str = "nats_sequence UInt64, nats_timestamp DateTime64(9)";
const WINDOW: &str = "SETTINGS non_replicated_deduplication_window = 100";
const PLAIN: &str =
    "ENGINE = MergeTree ORDER BY tuple() SETTINGS non_replicated_deduplication_window = 100";

/// `more` holds further keys of the config's `clickhouse` section.
fn client(url: &str, table: &str, more: &str) -> Client {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
    let yaml = format!(
        "nats: {{stream: S}}\nclickhouse: {{url: '{url}', database: d, sink_table: {table}, {more}}}"
    );
    let config = config::parse(yaml.as_bytes(), Path::new("/"), &|_| None).unwrap();
    Client::new(&config.pipelines[0].clickhouse, RUNTIME.handle().clone()).remove(0)
}

fn server(users: &[User]) -> ClickHouse {
    let cluster = "<remote_servers><c><shard><replica>
        <host>127.0.0.1</host><port>{tcp_port}</port>
    </replica></shard></c></remote_servers>";
    let server = ClickHouse::builder()
        .config(cluster)
        .users(&users_xml(users))
        .start();
    server.query("CREATE DATABASE d");
    server
}

struct User {
    profile: String,
    login: String,
}

fn user(name: &str, profile: &str, grants: &[&str]) -> User {
    let grants: String = grants
        .iter()
        .map(|grant| format!("<query>GRANT {grant}</query>"))
        .collect();
    User {
        profile: format!("<{name}>{profile}</{name}>"),
        login: format!(
            "<{name}><password/><profile>{name}</profile><grants>{grants}</grants></{name}>"
        ),
    }
}

fn users_xml(users: &[User]) -> String {
    let (profiles, logins): (String, String) = users
        .iter()
        .map(|user| (&*user.profile, &*user.login))
        .unzip();
    format!("<profiles>{profiles}</profiles><users>{logins}</users>")
}

/// The server may hold on to a query's id for a moment after it has answered.
fn once_the_id_is_free<T>(mut call: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    spool_rig::wait_until_ok("the query id is free", || match call() {
        Err(error) if error.message.ends_with("(code 216)") => Err(error),
        result => Ok(result),
    })
}

fn identity(sequence: u64) -> Identity {
    Identity {
        sequence: Sequence(sequence),
        timestamp_ns: 1_790_000_000_000_000_000 + 1000 * sequence as i64,
    }
}

fn row(identity: Identity, payload: &[u8]) -> Row<'_> {
    Row::whole(
        "S",
        Record {
            identity,
            subject: b"a.b",
            headers: b"K: v\r\n",
            payload,
        },
    )
}

fn sought(rows: &[Row<'_>]) -> Vec<Sought> {
    rows.iter().copied().map(Sought::from).collect()
}

fn rows<T: AsRef<[u8]>>(payloads: &[T]) -> Vec<Row<'_>> {
    payloads
        .iter()
        .zip(1..)
        .map(|(payload, sequence)| row(identity(sequence), payload.as_ref()))
        .collect()
}

fn send(client: &Client, table: &Table, token: u8, rows: &[Row<'_>]) -> Result<(), Error> {
    let mut block = table.statement.block_builder().unwrap();
    rows.iter()
        .for_each(|row| _ = block.push(row).unwrap().unwrap());
    let block = block.finish().unwrap();
    once_the_id_is_free(|| {
        let mut calls = 0;
        let result = client.insert(&table.statement, Token([token; 16]), &block, &mut || {
            calls += 1
        });
        assert_eq!(calls, 1);
        result
    })
}

#[track_caller]
fn assert_error<T: std::fmt::Debug>(
    result: Result<T, Error>,
    class: Class,
    landed: Landed,
    words: &str,
) {
    let error = result.unwrap_err();
    let text = format!("{error} {}", error.fix.as_deref().unwrap_or_default());
    assert!(
        (error.class, error.landed) == (class, landed) && text.contains(words),
        "{error:?}"
    );
}
