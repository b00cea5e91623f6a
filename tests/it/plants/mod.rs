//! What real sites ask for: several pipelines, typed columns, filters, logins, and poor links or
//! none.

mod columns;
mod filters;
mod grants;
mod links;
mod logins;
mod offline;
mod pipelines;
mod previews;
mod replicas;
mod setup;
mod split;
mod transports;
mod warnings;

use anyhow::{Context, ensure};
use spool_rig::{Daemon, Value, wait_until_ok};

/// One pipeline of `/status.json`.
fn status_of(daemon: &Daemon, pipeline: &str) -> anyhow::Result<Value> {
    let status: Value = serde_json::from_str(&daemon.get("/status.json").body)?;
    let mut pipelines = status["pipelines"].as_array().into_iter().flatten();
    pipelines
        .find(|status| status["name"] == pipeline)
        .cloned()
        .context("there is no such pipeline")
}

/// Waits until the pipeline's `intake` or `flusher` is in `state`, for a reason that includes
/// `words`.
#[track_caller]
fn wait_for_condition(daemon: &Daemon, pipeline: &str, side: &str, state: &str, words: &str) {
    wait_until_ok(
        &format!("the {side} of {pipeline} is {state} and says {words:?}"),
        || {
            let condition = &status_of(daemon, pipeline)?[side];
            let reason = condition["reason"].as_str().unwrap_or_default();
            ensure!(
                condition["state"] == state && reason.contains(words),
                "it is {condition}"
            );
            Ok(())
        },
    );
}
