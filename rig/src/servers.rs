//! Where the servers' programs are. `scripts/get-servers` follows the same rules.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use crate::NatsVersion;

pub fn nats_server(version: NatsVersion) -> PathBuf {
    match version {
        NatsVersion::Default => on_path("nats-server")
            .or_else(|| cached("nats-server-newest"))
            .unwrap_or_else(|| fetched("nats-server")),
        NatsVersion::V2_9 => fetched("nats-server-2.9"),
        NatsVersion::V2_10 => fetched("nats-server-2.10"),
        NatsVersion::Newest => fetched("nats-server-newest"),
    }
}

pub fn nginx() -> PathBuf {
    on_path("nginx").unwrap_or_else(|| fetched("nginx"))
}

pub fn promtool() -> PathBuf {
    on_path("promtool").unwrap_or_else(|| fetched("promtool"))
}

pub(crate) fn has_clickhouse_server() -> bool {
    on_path("clickhouse").is_some()
}

/// A command that serves ClickHouse, and lacks only its `--config-file`.
pub(crate) fn clickhouse() -> Command {
    if let Some(program) = on_path("clickhouse") {
        let mut command = Command::new(program);
        // Under its watchdog, the process that we kill would not be the server.
        command.arg("server").env("CLICKHOUSE_WATCHDOG_ENABLE", "0");
        return command;
    }
    // The library listens only while its query runs, so the query never ends.
    let serve = "--query=SYSTEM START LISTEN TCP; SYSTEM START LISTEN HTTP; \
                 SELECT sleep(3) FROM system.zeros SETTINGS max_block_size = 1 FORMAT Null";
    let mut command = Command::new(concat!(env!("OUT_DIR"), "/chdb-host"));
    command.arg(fetched("libchdb.so")).arg(serve);
    command
}

fn on_path(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|dir| dir.join(name))
        .find(|path| path.is_file())
}

fn cache() -> PathBuf {
    let set = |name| {
        env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    set("SPOOL_SERVERS_DIR")
        .or_else(|| Some(set("XDG_CACHE_HOME")?.join("spool-servers")))
        .or_else(|| Some(set("HOME")?.join(".cache/spool-servers")))
        .and_then(|dir| std::path::absolute(dir).ok())
        .expect("HOME is not set, so set SPOOL_SERVERS_DIR")
}

fn cached(name: &str) -> Option<PathBuf> {
    Some(cache().join(name)).filter(|path| path.is_file())
}

fn fetched(name: &str) -> PathBuf {
    cached(name).unwrap_or_else(|| {
        panic!(
            "{} has no {name}. Run scripts/get-servers.",
            cache().display()
        )
    })
}
