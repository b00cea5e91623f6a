//! Finding the rows that the table refuses, by dry runs. Inserts would not do: a failed one may
//! commit rows.

use std::time::Duration;

use super::batch::{Batch, HEAVY_BYTES, Window};
use super::causes::cause_kind;
use super::context::Context;
use super::keys::Keys;
use super::look::{WINDOW_BYTES, WINDOW_ROWS};
use super::trouble::Trouble;
use crate::clickhouse::{Class, Error, Landed};

/// So that a screening stays short between chances to stop, and between other batches.
const BAD_ROWS_PER_STEP: usize = 64;
const STEP: Duration = Duration::from_secs(1);
/// A large row whose own dry run is cut off this many times counts as bad too.
const BREAKS: u32 = 3;

#[derive(Default)]
pub struct Screening {
    /// The rows before this key have passed.
    from: u64,
    /// How many rows the next dry run gets. 0 at first.
    rows: usize,
    has_found: bool,
    breaks: u32,
    /// How many screenings in a row have found no row at fault.
    pub found_nothing: u32,
}

pub struct Step {
    pub window: Window,
    /// By index in the window, with the server's words.
    pub bad_rows: Vec<(usize, String)>,
    /// Whether every row has been tried. `bad_rows` is valid even if this is an error.
    pub is_done: Result<bool, Error>,
}

impl Screening {
    pub fn begin(&mut self) {
        (self.from, self.has_found) = (0, false);
    }
}

/// Dry-runs the next of `keys`.
pub fn step(
    context: &Context,
    screening: &mut Screening,
    batch: &Batch,
    keys: &Keys,
) -> Result<Step, Trouble> {
    let max_bytes = context.settings.dead_limits.segment_bytes as usize;
    let window = batch.window(
        &keys.within(screening.from..u64::MAX),
        WINDOW_ROWS,
        WINDOW_BYTES.min(max_bytes),
    )?;
    let (server, table, rows) = (context.link.server(), context.table()?, window.rows());
    let (mut bad_rows, mut at, mut outcome) = (Vec::new(), 0, Ok(()));
    let deadline = context.clock.now() + STEP;
    while at < rows.len()
        && outcome.is_ok()
        && bad_rows.len() < BAD_ROWS_PER_STEP
        && context.clock.now() <= deadline
    {
        let count = if screening.rows == 0 {
            WINDOW_ROWS
        } else {
            screening.rows
        };
        let slice = &rows[at..rows.len().min(at + count)];
        let mut refused = server.first_refused(table, slice);
        if let (Err(error), [row]) = (&refused, slice) {
            let is_cut = error.landed != Landed::Nothing && error.class != Class::Operator;
            screening.breaks += u32::from(is_cut && row.record.payload.len() >= HEAVY_BYTES);
            if screening.breaks >= BREAKS || error.class == Class::TooLarge {
                refused = Ok(Some((0, error.message.clone())));
            }
        }
        match refused {
            Ok(Some((index, words))) if index < slice.len() => {
                bad_rows.push((at + index, words));
                // Where bad rows are dense, small dry runs find them as soon and upload less.
                (screening.rows, screening.breaks) = ((4 * (index + 1)).clamp(16, WINDOW_ROWS), 0);
                at += index + 1;
            }
            Ok(_) => {
                (screening.rows, screening.breaks) = ((2 * count).min(WINDOW_ROWS), 0);
                at += slice.len();
            }
            Err(error) => {
                // A thin link may be cut before a dry run of this size ever ends.
                screening.rows = slice.len().div_ceil(4);
                outcome = Err(error);
            }
        }
    }
    screening.from = window.keys.get(at).copied().unwrap_or(window.end());
    screening.has_found |= !bad_rows.is_empty();
    let is_done = outcome.map(|()| keys.within(screening.from..u64::MAX).is_empty());
    if matches!(is_done, Ok(true)) {
        screening.found_nothing = if screening.has_found {
            0
        } else {
            screening.found_nothing + 1
        };
    }
    Ok(Step {
        window,
        bad_rows,
        is_done,
    })
}

/// For a batch that was refused as if for a row, though each of its rows passes.
pub fn batch_refusal(refusal: Error) -> Error {
    Error {
        class: Class::Operator,
        message: format!(
            "ClickHouse refuses a batch in which no row is at fault: {}",
            cause_kind(&refusal.message)
        ),
        fix: Some("Fix the table, or move the batch to the dead letters with `spool skip`.".into()),
        ..refusal
    }
}
