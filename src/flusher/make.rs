//! Making a batch's rows into one Native block.

use std::ops::ControlFlow;
use std::{io, panic, thread};

use super::batch::{Batch, Part};
use super::keys::Keys;
use crate::clickhouse::{Block, BlockBuilder, Row, Statement};
use crate::rows::Refusal;

/// Frames with less payload compress better together than they did alone.
const SPLICE_BYTES: u64 = 32 << 10;
/// So much payload is worth a second thread: one core converts rows more slowly than a server
/// stores them.
const SHARED_BYTES: u64 = 1 << 20;

pub enum Made {
    /// With the messages that do not fit the table, in order. The block leaves them out.
    Block(Block, Vec<(u64, Refusal)>),
    /// The rows take too much for one block. About so many would do.
    TooLarge(Amount),
}

#[derive(Clone, Copy, Default)]
pub struct Amount {
    pub messages: u64,
    pub rows: u64,
}

/// What some frames have become.
struct Piece {
    builder: BlockBuilder,
    refused: Vec<(u64, Refusal)>,
    taken: Amount,
    is_cut_short: bool,
}

pub fn block(batch: &Batch, keys: &Keys, statement: &Statement) -> io::Result<Made> {
    let builder = statement.block_builder()?;
    let is_large = batch.parts.len() > 1 && batch.stored_and_raw_bytes().1 >= SHARED_BYTES;
    if builder.takes_packed_payloads() || !is_large {
        return Piece::of(builder, batch, &batch.parts, keys)?.finish();
    }
    let (earlier, later) = batch.parts.split_at(batch.parts.len() / 2);
    thread::scope(|scope| {
        let make_rest = || Piece::of(statement.block_builder()?, batch, later, keys);
        let helper = thread::Builder::new()
            .name("convert".into())
            .spawn_scoped(scope, make_rest)?;
        let mut first = Piece::of(builder, batch, earlier, keys)?;
        let rest = helper
            .join()
            .unwrap_or_else(|cause| panic::resume_unwind(cause))?;
        if let Some(short) = [&first, &rest].into_iter().find(|piece| piece.is_cut_short) {
            return Ok(Made::TooLarge(short.taken));
        }
        first.builder.append(rest.builder)?;
        first.refused.extend(rest.refused);
        first.finish()
    })
}

impl Piece {
    fn of(builder: BlockBuilder, batch: &Batch, parts: &[Part], keys: &Keys) -> io::Result<Self> {
        let mut piece = Self {
            builder,
            refused: Vec::new(),
            taken: Amount::default(),
            is_cut_short: false,
        };
        for part in parts {
            piece.add_part(batch, part, keys)?;
            if piece.is_cut_short {
                break;
            }
        }
        Ok(piece)
    }

    /// A whole frame's payloads go in as they lie on disk, if nothing is made of them.
    fn add_part(&mut self, batch: &Batch, part: &Part, keys: &Keys) -> io::Result<()> {
        let is_whole = part.payload_bytes() >= SPLICE_BYTES
            && !part.is_by_sequence
            && keys.covers(part.keys());
        let is_spliced = is_whole && self.builder.takes_packed_payloads();
        if is_spliced {
            self.builder.push_packed_payloads(&part.frame)?;
            if self.builder.payload_only() {
                return Ok(());
            }
        }
        let mut pushed = Ok(());
        let _ = part.visit(keys, !is_spliced, &mut |key, row| {
            let row = Row {
                items: batch.items.get(&key).map(Vec::as_slice),
                ..row
            };
            pushed = if is_spliced {
                self.builder.push_without_payload(&row)
            } else {
                self.add(key, &row)
            };
            if pushed.is_err() || self.is_cut_short {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        })?;
        pushed
    }

    fn add(&mut self, key: u64, row: &Row<'_>) -> io::Result<()> {
        if self.builder.is_full() {
            self.is_cut_short = true;
            return Ok(());
        }
        self.taken.messages += 1;
        match self.builder.push(row)? {
            Ok(rows) => self.taken.rows += rows as u64,
            Err(refusal) => self.refused.push((key, refusal)),
        }
        Ok(())
    }

    fn finish(mut self) -> io::Result<Made> {
        Ok(if self.is_cut_short {
            Made::TooLarge(self.taken)
        } else {
            Made::Block(self.builder.finish()?, self.refused)
        })
    }
}
