//! What differs between two configs. It names keys and never values, which may be secrets.

use crate::config::{Config, Pipeline, Start, store_same_messages};

/// Gives `new` the running values of the keys that only a restart can change. Returns those that
/// differed.
pub fn keep_what_needs_a_restart(running: &Config, new: &mut Config) -> Vec<String> {
    let keys = [
        ("spool.dir", running.dir != new.dir),
        ("metrics.listen", running.listen != new.listen),
    ];
    new.listen = running.listen;
    new.dir.clone_from(&running.dir);
    for pipeline in &mut new.pipelines {
        pipeline.dir = running.dir.join(&pipeline.name);
    }
    keys.into_iter()
        .filter(|(_, differs)| *differs)
        .map(|(key, _)| key.to_owned())
        .collect()
}

/// A pipeline under a new name has a new folder and consumer, and would store all of its stream
/// again.
pub fn check_none_is_renamed(old: &Config, new: &Config) -> Result<(), String> {
    let is_removed = |known: &&Pipeline| new.pipeline(&known.name).is_none();
    let starts_afresh = |pipeline: &&Pipeline| {
        pipeline.nats.start == Start::All && !old.dir.join(&pipeline.name).exists()
    };
    for added in new.pipelines.iter().filter(starts_afresh) {
        if let Some(removed) = old
            .pipelines
            .iter()
            .filter(is_removed)
            .find(|known| store_same_messages(known, added))
        {
            let (added, removed) = (&added.name, &removed.name);
            return Err(format!(
                "pipeline {added} is new, and would store again all that pipeline {removed} has stored. \
                 Call it {removed}, or say in its nats.start where it is to begin"
            ));
        }
    }
    Ok(())
}

pub fn describe(old: &Config, new: &Config) -> Vec<String> {
    let mut changes = Vec::new();
    for pipeline in &new.pipelines {
        let name = &pipeline.name;
        match old.pipeline(name) {
            None => changes.push(format!("pipeline {name} is added")),
            Some(known) if known == pipeline => {}
            Some(known) => changes.push(format!(
                "pipeline {name} has changed: {}",
                keys(known, pipeline).join(", ")
            )),
        }
    }
    for known in &old.pipelines {
        if new.pipeline(&known.name).is_none() {
            changes.push(format!("pipeline {} is removed", known.name));
        }
    }
    if old.fleet != new.fleet {
        changes.push("the reports to the fleet have changed".to_owned());
    }
    changes
}

fn keys(old: &Pipeline, new: &Pipeline) -> Vec<&'static str> {
    let (before, after) = (&old.clickhouse, &new.clickhouse);
    let keys = [
        ("nats", old.nats != new.nats),
        (
            "its share of spool.max_size",
            old.share_bytes != new.share_bytes,
        ),
        (
            "spool.sync_interval",
            old.sync_interval != new.sync_interval,
        ),
        ("spool.retain", old.retain != new.retain),
        ("clickhouse.enabled", before.enabled != after.enabled),
        ("clickhouse.url", before.urls != after.urls),
        (
            "clickhouse.sink_table",
            (&before.database, &before.table) != (&after.database, &after.table),
        ),
        ("clickhouse.user", before.user != after.user),
        ("clickhouse.password", before.password != after.password),
        ("clickhouse.tls", before.tls != after.tls),
        ("clickhouse.proxy", before.proxy != after.proxy),
        ("clickhouse.settings", before.settings != after.settings),
        (
            "clickhouse.max_bytes_per_second",
            before.max_bytes_per_second != after.max_bytes_per_second,
        ),
        ("clickhouse.catch_up", before.catch_up != after.catch_up),
        ("clickhouse.columns", before.columns != after.columns),
        (
            "clickhouse.sink_batch",
            (before.batch_rows, before.batch_interval, old.on_full)
                != (after.batch_rows, after.batch_interval, new.on_full),
        ),
        ("decode", before.decode != after.decode),
        ("drop", old.drop != new.drop),
    ];
    keys.into_iter()
        .filter(|(_, differs)| *differs)
        .map(|(key, _)| key)
        .collect()
}
