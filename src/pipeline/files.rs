//! What can be learnt from a spool directory without its lock.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use spool_wal::{Disk, FileSystem, Reader};

use crate::config::Config;
use crate::facts::Facts;
use crate::flusher::Snapshot;
use crate::intake::Missed;

/// Whether `dir` is a pipeline's folder.
pub fn is_pipeline(dir: &Path) -> io::Result<bool> {
    Ok(FileSystem
        .list(dir)?
        .iter()
        .any(|(name, _)| name == "checkpoint" || name.ends_with(".seg")))
}

/// The pipelines that have files in `spool_dir`, by name.
pub fn folders(spool_dir: &Path) -> io::Result<Vec<(String, PathBuf)>> {
    let mut folders = Vec::new();
    for entry in std::fs::read_dir(spool_dir)? {
        let entry = entry?;
        // A spool on a partition of its own has a lost+found that we may not read.
        if let Ok(name) = entry.file_name().into_string()
            && name != "lost+found"
            && is_dir(&entry.path())?
            && is_pipeline(&entry.path())?
        {
            folders.push((name, entry.path()));
        }
    }
    folders.sort();
    Ok(folders)
}

/// The pipelines that the config no longer names, and that still hold rows.
pub fn orphans(config: &Config) -> Vec<(String, Facts)> {
    let folders = folders(&config.dir).unwrap_or_default().into_iter();
    folders
        .filter(|(name, _)| config.pipeline(name).is_none())
        .filter_map(|(name, dir)| Some((name, read_facts(&dir).ok()?)))
        .filter(|(_, facts)| facts.backlog_rows + facts.dead_rows > 0)
        .collect()
}

/// Follows links. One that leads nowhere is no folder, but a failed read is an error.
fn is_dir(path: &Path) -> io::Result<bool> {
    match std::fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        metadata => Ok(metadata?.is_dir()),
    }
}

pub fn disk_bytes(dir: &Path) -> u64 {
    let folders = [dir.to_owned(), dir.join("dead"), dir.join("requests")];
    folders
        .iter()
        .filter_map(|dir| FileSystem.list(dir).ok())
        .flatten()
        .map(|(_, bytes)| bytes)
        .sum()
}

pub fn read_facts(dir: &Path) -> anyhow::Result<Facts> {
    let disk = Arc::new(FileSystem);
    let missed = Missed::read(&mut Reader::new(disk.clone(), dir))?;
    Ok(facts(&Snapshot::read(disk, dir)?, &missed, dir)?)
}

pub(super) fn facts(snapshot: &Snapshot, missed: &Missed, dir: &Path) -> spool_wal::Result<Facts> {
    let facts = snapshot.facts()?;
    Ok(Facts {
        expired_rows: missed.expired_rows,
        possibly_expired_rows: missed.possibly_expired_rows,
        losses: [&missed.losses[..], &facts.losses].concat(),
        disk_bytes: disk_bytes(dir),
        ..facts
    })
}
