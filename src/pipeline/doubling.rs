//! Warnings of a config that would store messages twice, for `check` and for the daemon.

use std::path::Path;
use std::sync::Arc;

use spool_wal::{FileSystem, Reader};

use super::folders;
use crate::config::{Config, Pipeline, Start};
use crate::event::Finding;
use crate::intake::JournalState;

/// One for each other pipeline that puts some of this one's messages into its table.
pub fn doubling_pipelines(config: &Config, ours: &Pipeline) -> Vec<Finding> {
    let finding = |other: &Pipeline| Finding {
        warning: true,
        message: format!(
            "pipeline {} takes the same messages of stream {} to the same table, so they are stored twice",
            other.name, ours.nats.stream
        ),
        fix: Some("Give the two nats.subjects that do not overlap, or different tables.".into()),
    };
    config
        .pipelines
        .iter()
        .filter(|other| crate::config::store_same_messages(other, ours))
        .map(finding)
        .collect()
}

/// A pipeline that is renamed is a new one, and reads its stream from the start again.
pub fn former_name(config: &Config, ours: &Pipeline) -> Option<Finding> {
    let stream = &ours.nats.stream;
    if ours.nats.start != Start::All || has_read(&ours.dir, stream) {
        return None;
    }
    let mut folders = folders(&config.dir).ok()?.into_iter();
    let (name, _) =
        folders.find(|(name, dir)| config.pipeline(name).is_none() && has_read(dir, stream))?;
    Some(Finding {
        warning: true,
        message: format!(
            "this pipeline is new, and will read stream {stream} from its start. Pipeline {name} has read it before"
        ),
        fix: Some(format!(
            "If it fills the same table, call it {name} again, or the rows are stored twice."
        )),
    })
}

fn has_read(pipeline_dir: &Path, stream: &str) -> bool {
    let journal = JournalState::read(&mut Reader::new(Arc::new(FileSystem), pipeline_dir));
    journal.is_ok_and(|journal| journal.source.stream == stream)
}
