//! The stream's messages as batches. A thread of its own reads the next while the table is asked
//! about the last.

use std::ops::ControlFlow;
use std::sync::{Arc, mpsc};
use std::thread;

use spool_wal::{Frame, Group, Sequence, Tail};

use super::Replay;
use crate::config;
use crate::flusher::batch::{Batch, Part};
use crate::flusher::keys::Keys;
use crate::jetstream::Scan;
use crate::source::{Source, Turn};

const BATCH_BYTES: usize = 3 << 20;
const BATCH_MESSAGES: usize = 20_000;
/// Where a message makes many rows.
const BATCH_ROWS: u64 = 100_000;

/// Has `visit` see those of `wanted` that the stream holds on our subjects, in order, with today's
/// rules applied.
pub fn each_batch(
    replay: &Replay<'_>,
    wanted: &Keys,
    mut visit: impl FnMut(&Batch) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (Some(first), Some(last)) = (wanted.first(), wanted.last()) else {
        return Ok(());
    };
    let (nats, rules) = (&replay.pipeline.nats, replay.rules());
    let scan = Scan::new(
        nats,
        Sequence(first)..Sequence(last + 1),
        replay.stream.state.last(),
    );
    thread::scope(|scope| {
        let (sender, batches) = mpsc::sync_channel(0);
        thread::Builder::new()
            .name("read".into())
            .spawn_scoped(scope, move || {
                if let Err(error) = read(scan, nats, wanted, |batch| sender.send(Ok(batch)).is_ok())
                {
                    let _ = sender.send(Err(error));
                }
            })?;
        for read in batches {
            let mut rest: Batch = read?;
            while !rest.loaded.is_empty() {
                let mut batch = rest.clone();
                batch.apply(&rules, BATCH_ROWS)?;
                visit(&batch)?;
                rest.range.start = batch.range.end;
                rest.loaded = rest.loaded.within(rest.range.clone());
            }
        }
        Ok(())
    })
}

/// Ends early if `hand_over` returns false.
fn read(
    mut scan: Scan,
    nats: &config::Nats,
    wanted: &Keys,
    hand_over: impl Fn(Batch) -> bool,
) -> anyhow::Result<()> {
    let source = Arc::new(Source {
        stream: nats.stream.clone(),
        subjects: nats.subjects.clone(),
        ..Source::default()
    });
    let (mut group, mut loaded) = (Group::default(), Keys::default());
    let is_full = |group: &Group| group.raw_bytes() >= BATCH_BYTES || group.len() >= BATCH_MESSAGES;
    loop {
        let next = wanted.first_from(scan.position().0);
        if let Some(next) = next {
            scan.skip_to(Sequence(next));
            scan.read(&mut |record| {
                let sequence = record.identity.sequence.0;
                if wanted.contains(sequence) && source.takes(record.subject) {
                    group.push(&record);
                    loaded.add(sequence);
                }
                if is_full(&group) {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                }
            })?;
        }
        let is_last_group = next.is_none() && !group.is_empty();
        if is_full(&group) || is_last_group {
            let frame = Frame::pack(&group, &[], &Tail::default())?;
            let unpacked = frame.unpack();
            let part = Part {
                frame,
                source: source.clone(),
                turn: Turn::default(),
                is_by_sequence: true,
                unpacked,
            };
            let loaded = std::mem::take(&mut loaded);
            group.clear();
            if !hand_over(Batch {
                range: part.keys(),
                parts: vec![part],
                loaded,
                ..Batch::default()
            }) {
                return Ok(());
            }
        }
        if next.is_none() {
            return Ok(());
        }
    }
}
