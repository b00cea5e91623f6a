//! `spool inspect`: the daemon's status if it answers, and else what the files say.

use std::io::{IsTerminal, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use spool_wal::{Damage, FileSystem, Offset, Reader};

use super::Outcome;
use super::target::{Folders, Target};
use crate::flusher::Snapshot;
use crate::pipeline;
use crate::status::{self, DamagedBytes, DeepRead, Overall, PipelineStatus, Status};

const WATCH_INTERVAL: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Read every frame, and exit 1 on damage
    #[arg(long)]
    deep: bool,
    /// Show it again every two seconds
    #[arg(short, long, conflicts_with = "deep")]
    watch: bool,
}

pub fn run(args: &Args) -> anyhow::Result<Outcome> {
    let is_terminal = std::io::stdout().is_terminal();
    let colour = status::wants_colour();
    loop {
        let status = gather(&args.target.folders()?, args.deep);
        let text = match args.json {
            true if args.watch => {
                status::printable_json(&serde_json::to_string(&status)?).into_owned()
            }
            true => status::printable_json(&serde_json::to_string_pretty(&status)?).into_owned(),
            false => status::report(&status, colour),
        };
        let clear = if args.watch && is_terminal {
            CLEAR_SCREEN
        } else {
            ""
        };
        let written = writeln!(std::io::stdout(), "{clear}{text}");
        if written.is_err() || !args.watch {
            status::ignore_closed_pipe(written)?;
            return Ok(Outcome::wrong_if(
                status.pipelines.iter().any(PipelineStatus::needs_a_person),
            ));
        }
        std::thread::sleep(WATCH_INTERVAL);
    }
}

fn gather(folders: &Folders, is_deep: bool) -> Status {
    let mut status =
        status::ask_daemon(&folders.spool_dir).unwrap_or_else(|| Status::of(&folders.spool_dir));
    let mut live = std::mem::take(&mut status.pipelines);
    let mut histories = if status.running {
        Default::default()
    } else {
        status::read_history(&folders.spool_dir)
    };
    for (name, dir) in &folders.pipelines {
        let is_orphan = !folders
            .named
            .as_ref()
            .map_or(!status.running, |named| named.contains(name));
        let mut pipeline = match live.iter().position(|pipeline| pipeline.name == *name) {
            Some(index) => live.swap_remove(index),
            None => from_files(
                name,
                dir,
                if is_orphan {
                    Overall::Orphaned
                } else {
                    Overall::Stopped
                },
            ),
        };
        pipeline.history = histories.remove(name).unwrap_or(pipeline.history);
        pipeline.samples.clear();
        if pipeline.facts.dead_rows > 0 && pipeline.dead_causes.is_empty() {
            pipeline.dead_causes = status::dead_causes(dir);
        }
        if is_deep && pipeline.unreadable.is_none() {
            match read_deep(dir) {
                Ok(deep) => pipeline.deep = Some(deep),
                Err(error) => {
                    (pipeline.state, pipeline.unreadable) =
                        (Overall::Unreadable, Some(error.to_string()))
                }
            }
        }
        status.pipelines.push(pipeline);
    }
    status::add_verdicts(&mut status);
    status
}

fn from_files(name: &str, dir: &Path, state: Overall) -> PipelineStatus {
    match pipeline::read_facts(dir) {
        Ok(facts) => PipelineStatus::from_files(name, state, facts),
        Err(error) => PipelineStatus {
            unreadable: Some(format!("{error:#}")),
            ..PipelineStatus::from_files(name, Overall::Unreadable, Default::default())
        },
    }
}

/// Reads every frame of the log and of the dead letters.
fn read_deep(dir: &Path) -> spool_wal::Result<DeepRead> {
    let disk = Arc::new(FileSystem);
    let (before, _) = Snapshot::salvage(disk.clone(), dir)?;
    let mut deep = DeepRead::default();
    let mut gaps = Vec::new();
    let logs = [
        ("", Reader::new(disk.clone(), dir), &before.tail),
        ("dead/", before.dead_reader(), &before.ledger.letters_tail),
    ];
    for (folder, reader, tail) in logs {
        let (mut reader, mut end) = (reader.past_read_errors(), Offset(0));
        while let Some(frame) = reader.next_frame()? {
            if frame.unpack().is_some() {
                (deep.frames, deep.rows) = (deep.frames + 1, deep.rows + frame.count());
                gaps.extend(
                    (folder.is_empty() && end < frame.offsets().start)
                        .then(|| end..frame.offsets().start),
                );
                end = frame.offsets().end;
            }
        }
        gaps.extend((folder.is_empty() && end < tail.end).then_some(end..tail.end));
        let mut damage = reader.take_damage();
        match reader.unfinished() {
            // The checkpoint says that these bytes were once a whole frame.
            Some(last) if end < tail.end => damage.push(last.clone()),
            Some(last) => deep.unfinished_bytes += last.bytes.end - last.bytes.start,
            None => {}
        }
        for pages in reader.take_unread() {
            let is_told = |known: &Damage| {
                known.segment == pages.segment && known.bytes.end >= pages.bytes.end
            };
            damage.extend((!damage.iter().any(is_told)).then_some(pages));
        }
        deep.damage
            .extend(damage.into_iter().map(|damage| DamagedBytes {
                file: format!("{folder}{}", damage.segment.name()),
                position: damage.bytes.start,
                bytes: damage.bytes.end - damage.bytes.start,
            }));
    }
    // Read afresh: a daemon may have delivered and deleted segments meanwhile.
    let ledger = Snapshot::salvage(disk, dir)?.0.ledger;
    deep.unreadable_waiting_rows = ledger.damaged_rows() - ledger.unread_rows()
        + gaps
            .into_iter()
            .map(|gap| ledger.logged_rows(gap))
            .sum::<u64>();
    Ok(deep)
}
