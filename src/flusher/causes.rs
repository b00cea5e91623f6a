//! Dead letters, grouped by what is wrong with them.

use serde::Serialize;
use spool_wal::Sequence;

const MAX_CAUSES: usize = 50;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Cause {
    /// See [`cause_kind`].
    pub cause: String,
    /// The server's words for the oldest, which may quote its payload.
    pub example: String,
    pub rows: u64,
    pub first_sequence: Sequence,
    pub last_sequence: Sequence,
}

/// The server's words without what differs from row to row: quoted values, and what follows the
/// reason.
pub fn cause_kind(words: &str) -> String {
    let reason_end = match words {
        _ if words.starts_with("column \"") || words.starts_with("payload: ") => {
            words.match_indices(": ").nth(1)
        }
        _ => [". Expression", " at row ", "Column values"]
            .iter()
            .filter_map(|end| words.match_indices(end).next())
            .min(),
    };
    let reason = reason_end.map_or(words, |(end, _)| &words[..end]);
    let reason = reason.replace(r"\\", "").replace(r"\'", "");
    let mut unquoted = reason.split('\'').step_by(2).collect::<Vec<_>>().join("…");
    // Some parsers name their type, and then the value with no quotes.
    if let Some((before, after)) = unquoted.split_once("Cannot parse ")
        && let Some((kind, _)) = after
            .split_once(' ')
            .filter(|(_, rest)| !rest.starts_with('…'))
    {
        unquoted = format!("{before}Cannot parse {kind} …");
    }
    let is_value =
        |word: &str| word.starts_with(|c: char| c.is_ascii_digit() || c == '{' || c == '[');
    unquoted
        .split(' ')
        .map(|word| if is_value(word) { "…" } else { word })
        .collect::<Vec<_>>()
        .join(" ")
}

/// Adds one dead letter, which the server refused with these `words`.
pub fn count(causes: &mut Vec<Cause>, words: &str, sequence: Sequence) {
    let mut cause = cause_kind(words);
    if causes.len() >= MAX_CAUSES && causes.iter().all(|known| known.cause != cause) {
        cause = "other causes".into();
    }
    match causes.iter_mut().find(|known| known.cause == cause) {
        Some(known) => {
            known.rows += 1;
            known.first_sequence = known.first_sequence.min(sequence);
            known.last_sequence = known.last_sequence.max(sequence);
        }
        None => causes.push(Cause {
            cause,
            example: words.into(),
            rows: 1,
            first_sequence: sequence,
            last_sequence: sequence,
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::cause_kind;

    #[test]
    fn values_are_no_part_of_a_cause() {
        assert_eq!(
            cause_kind("column \"load\": not a UInt8: 300"),
            "column \"load\": not a UInt8"
        );
        assert_eq!(
            cause_kind("Cannot parse string 'x 1' as UInt8 at position 12"),
            "Cannot parse string … as UInt8 at position …"
        );
        assert_eq!(
            cause_kind(r"Cannot parse string 'O\'Brien' as UInt8"),
            "Cannot parse string … as UInt8"
        );
        assert_eq!(
            cause_kind("Cannot parse IPv4 secret: bad"),
            "Cannot parse IPv4 …"
        );
        assert_eq!(
            cause_kind("Constraint `c` is violated at row 7. Column values: x = 1"),
            "Constraint `c` is violated"
        );
    }
}
