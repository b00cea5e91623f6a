//! From a message to a table's rows, or to the reason why it makes none. Nothing here does I/O, and
//! nothing is kept from one message to the next, so delivery, `preview` and `init` all get the same
//! rows.
//!
//! ```text
//! payload ─decode─▶ JSON documents ─split─▶ places ─path─▶ values ─write─▶ Native columns
//! ```

mod convert;
mod decode;
mod document;
mod formats;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod guess;
mod limits;
mod number;
mod path;
mod scalar;
mod sieve;
mod survey;
#[cfg(test)]
mod tests;
mod time;
pub mod types;
mod write;

pub use convert::{Conversion, Converter, Field, Lack, Take};
pub use decode::Decoder;
pub use guess::{Guess, GuessedColumn, guess};
pub use scalar::ticks_of;
pub use sieve::{Kept, Sieve};
pub use survey::Survey;

/// Why a message makes no rows, in one line.
pub type Refusal = String;

/// The longest part of a value that a refusal quotes.
const QUOTED_CHARS: usize = 200;

fn refusal(cause: &str, value: &str) -> Refusal {
    let mut text = format!("{cause}: ");
    for c in value.chars().take(QUOTED_CHARS) {
        if c.is_control() {
            text.extend(c.escape_default())
        } else {
            text.push(c)
        }
    }
    text
}
