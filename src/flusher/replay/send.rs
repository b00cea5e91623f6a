//! Inserting the messages that were found missing. No insert that may have landed is ever repeated.

use std::time::{Duration, Instant};

use anyhow::anyhow;

use super::note::Note;
use super::target::Target;
use super::{Replay, Report, read};
use crate::clickhouse::{Block, Class, Error, Landed, Server, Token};
use crate::config::CatchUp;
use crate::flusher::batch::Batch;
use crate::flusher::causes::cause_kind;
use crate::flusher::keys::Keys;
use crate::flusher::look::{Absent, past_ttl};
use crate::flusher::make::{self, Made};
use crate::flusher::pace::{Limit, Pace};
use crate::flusher::settings::MAX_BATCH_ROWS;

/// For an insert that a busy server has turned away.
const RETRY_WAITS: [Duration; 3] = [
    Duration::from_secs(1),
    Duration::from_secs(4),
    Duration::from_secs(16),
];
/// Of the reasons why the table refuses messages, so many are told.
const MAX_REASONS: usize = 8;

pub struct Sender<'a> {
    replay: &'a Replay<'a>,
    target: &'a Target,
    note: &'a mut Note,
    report: &'a mut Report,
    /// These two outlast a pass.
    refused: &'a mut Keys,
    sent: &'a mut Keys,
    pace: Pace,
    /// The kinds of refusal that have been told.
    reasons: Vec<String>,
    /// A batch was refused after some of it may have landed.
    must_compare_again: bool,
}

impl<'a> Sender<'a> {
    pub fn new(
        replay: &'a Replay<'a>,
        target: &'a Target,
        note: &'a mut Note,
        report: &'a mut Report,
        (refused, sent): (&'a mut Keys, &'a mut Keys),
    ) -> Self {
        let rows = MAX_BATCH_ROWS.min(replay.pipeline.clickhouse.batch_rows as u64);
        let pace = Pace::new(
            Limit {
                rows,
                bytes: u64::MAX,
            },
            CatchUp::OldestFirst,
        );
        Self {
            replay,
            target,
            note,
            report,
            refused,
            sent,
            pace,
            reasons: Vec::new(),
            must_compare_again: false,
        }
    }

    /// Returns whether that was all, or the table must be compared again.
    pub fn run(mut self, missing: &Absent) -> anyhow::Result<bool> {
        let (replay, all_rows, mut done_rows) = (self.replay, missing.keys.count(), 0);
        read::each_batch(replay, &missing.keys, |batch| {
            let present = missing
                .present_items
                .range(batch.range.clone())
                .map(|(key, items)| (*key, items.clone()));
            self.send_batch(&batch.lacking(&present.collect()))?;
            done_rows += batch.loaded.count();
            replay.progress.show(
                if replay.is_dry_run {
                    "checking"
                } else {
                    "sending"
                },
                done_rows,
                all_rows,
            );
            Ok(())
        })?;
        if done_rows < all_rows {
            self.report.unchecked_rows += all_rows - done_rows;
            self.report
                .note("the stream removed some missing messages before they could be sent");
        }
        Ok(!self.must_compare_again)
    }

    fn send_batch(&mut self, batch: &Batch) -> anyhow::Result<()> {
        let expired = past_ttl(
            &self.target.client,
            &self.target.table,
            batch,
            &batch.wanted(),
        )?;
        self.report.past_ttl_rows += expired.count();
        let mut rest = batch.wanted().without(&expired);
        let (stored_bytes, _) = batch.stored_and_raw_bytes();
        let message_bytes = stored_bytes.div_ceil(batch.loaded.count().max(1)).max(1);
        let mut most_messages = u64::MAX;
        while !rest.is_empty() {
            let limit = self.pace.limit();
            let messages = most_messages
                .min(limit.rows)
                .min(limit.bytes / message_bytes)
                .max(1);
            let keys: Keys = rest.iter().take(messages as usize).collect();
            if self.send_some(batch, &keys)? {
                rest = rest.without(&keys);
            } else {
                most_messages = keys.count() / 2;
            }
        }
        Ok(())
    }

    /// Returns false if they are too many at once, and none has landed.
    fn send_some(&mut self, batch: &Batch, keys: &Keys) -> anyhow::Result<bool> {
        let Made::Block(block, refused) = make::block(batch, keys, self.target.statement())? else {
            return Ok(false);
        };
        let keys = keys.without(&refused.iter().map(|(key, _)| *key).collect());
        if self.replay.is_dry_run || keys.is_empty() {
            self.report.missing_rows += keys.count();
        } else {
            match self.insert(&block, &keys)? {
                Ok(()) => self.sent.add_all(&keys),
                Err(error) if error.class == Class::TooLarge && error.landed == Landed::Nothing => {
                    self.pace.refused(block.rows as u64, block.len() as u64);
                    let Some(only) = keys.first().filter(|_| keys.count() == 1) else {
                        return Ok(false);
                    };
                    self.refuse(only, &error.message);
                }
                Err(error) if error.class == Class::Row => self.screen(batch, &keys, error)?,
                Err(error) => return Err(self.give_up(&error)),
            }
        }
        refused
            .iter()
            .for_each(|(key, reason)| self.refuse(*key, reason));
        Ok(true)
    }

    /// The outer error is our own disk's.
    fn insert(&mut self, block: &Block, keys: &Keys) -> anyhow::Result<Result<(), Error>> {
        let sequences = keys.first().unwrap_or(0)..keys.last().map_or(0, |last| last + 1);
        // Without their items, the next run could not tell which rows of a message have landed.
        let sequences = if self.target.statement().by_identity {
            sequences
        } else {
            0..0
        };
        let mut waits = RETRY_WAITS.into_iter();
        loop {
            let inserting = self.replay.inserting.lock();
            let (token, began) = (Token(fastrand::u128(..).to_be_bytes()), Instant::now());
            self.note
                .before_insert(token, sequences.clone(), self.replay.rules())?;
            let answer =
                self.target
                    .client
                    .insert(self.target.statement(), token, block, &mut || {});
            if answer
                .as_ref()
                .err()
                .is_none_or(|error| error.landed != Landed::Unknown)
            {
                self.note.after_insert()?;
            }
            parking_lot::MutexGuard::unlock_fair(inserting);
            match (&answer, waits.next()) {
                (Ok(()), _) => self.pace.succeeded(block.len() as u64, began.elapsed()),
                (Err(error), Some(wait))
                    if (error.class, error.landed) == (Class::Transient, Landed::Nothing) =>
                {
                    std::thread::sleep(wait);
                    continue;
                }
                (Err(_), _) => {}
            }
            return Ok(answer);
        }
    }

    /// Sets the guilty aside. The others are left to the next pass, which sees whether they have
    /// landed.
    fn screen(&mut self, batch: &Batch, keys: &Keys, refusal: Error) -> anyhow::Result<()> {
        let window = batch.window(keys, usize::MAX, usize::MAX)?;
        let bad_rows = self.target.refused_among(&window.rows())?;
        if bad_rows.is_empty() || refusal.landed == Landed::Unknown {
            return Err(self.give_up(&refusal));
        }
        bad_rows
            .iter()
            .for_each(|(index, reason)| self.refuse(window.keys[*index], reason));
        self.must_compare_again = true;
        Ok(())
    }

    fn refuse(&mut self, sequence: u64, reason: &str) {
        self.refused.add(sequence);
        self.report.refused_rows += 1;
        let kind = cause_kind(reason);
        if !self.reasons.contains(&kind) && self.reasons.len() < MAX_REASONS {
            self.replay
                .progress
                .remark(&format!("the table refuses message {sequence}: {reason}"));
            self.reasons.push(kind);
        }
    }

    fn give_up(&self, error: &Error) -> anyhow::Error {
        let fix = error.fix.as_deref().unwrap_or_default();
        anyhow!(
            "{error}. {} messages were sent before that. {fix} Run this again to go on.",
            self.sent.count()
        )
    }
}
