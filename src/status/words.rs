//! Numbers and times as people say them.

use std::fmt::Display;

use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::event::{Loss, LossCause};
use crate::flusher::cause_kind;

/// For a server's words, which can quote a whole query.
const MAX_TEXT_BYTES: usize = 600;

pub fn number(count: u64) -> String {
    let digits = count.to_string();
    let groups: Vec<_> = digits
        .as_bytes()
        .rchunks(3)
        .rev()
        .map(String::from_utf8_lossy)
        .collect();
    groups.join(",")
}

pub fn count(count: u64, noun: &str) -> String {
    format!(
        "{} {noun}{}",
        number(count),
        if count == 1 { "" } else { "s" }
    )
}

pub fn rows(rows: u64) -> String {
    if rows < 1_000_000 {
        count(rows, "row")
    } else {
        format!("{:.1} M rows", rows as f64 / 1e6)
    }
}

pub fn set_aside(rows: u64) -> &'static str {
    if rows == 1 {
        "set aside as a dead letter"
    } else {
        "set aside as dead letters"
    }
}

pub fn sequences<T: Display + PartialEq>(first: T, last: T) -> String {
    if first == last {
        format!("sequence {first}")
    } else {
        format!("sequences {first} to {last}")
    }
}

pub fn bytes(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

pub fn duration(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds} s"),
        120..7_200 => format!("{} min", seconds / 60),
        7_200..172_800 => format!("{} hours", seconds / 3_600),
        _ => count(seconds / 86_400, "day"),
    }
}

/// In the local zone, with the date unless it is today's.
pub fn time(at_ms: i64, now_ms: i64) -> String {
    let local =
        |ms| Timestamp::from_millisecond(ms).map(|at| at.to_zoned_datetime(TimeZone::system()));
    match (local(at_ms), local(now_ms)) {
        (Ok(at), Ok(now)) if at.date() == now.date() => at.strftime("%H:%M %Z").to_string(),
        (Ok(at), _) => at.strftime("%Y-%m-%d %H:%M %Z").to_string(),
        _ => "an impossible time".into(),
    }
}

pub fn clip(text: &str) -> String {
    match text.floor_char_boundary(MAX_TEXT_BYTES) {
        end if end < text.len() => format!("{}…", &text[..end]),
        _ => text.to_owned(),
    }
}

/// A view that fails on a row can quote it, and payloads are not for everyone who can see the
/// status.
pub fn without_values(reason: &str) -> String {
    let markers = [
        "Cannot parse",
        "Cannot read",
        "Cannot convert",
        "Unknown element",
        "Column values",
    ];
    let Some(start) = markers
        .iter()
        .filter_map(|marker| reason.find(marker))
        .min()
    else {
        return reason.into();
    };
    format!("{}{}", &reason[..start], cause_kind(&reason[start..]))
}

pub fn sentence(text: &str) -> String {
    let text = text.trim_end();
    if text.ends_with(['.', '…', '?']) {
        text.to_owned()
    } else {
        format!("{text}.")
    }
}

pub fn loss(loss: &Loss) -> String {
    let (bound, cause) = match loss.cause {
        LossCause::Damage => ("", "damaged on disk, and no longer in the stream"),
        LossCause::DropOldest => ("", "dropped to make room (on_full: drop_oldest)"),
        LossCause::DeadLettersFull => ("", "the oldest dead letters, deleted to make room"),
        LossCause::DeadLettersDropped => ("", "dead letters discarded with `spool dead drop`"),
        LossCause::Expired => ("", "removed from the stream before spool could read them"),
        LossCause::PossiblyExpired => (
            "up to ",
            "removed from the stream before spool could read them",
        ),
        LossCause::CutTail => (
            "up to ",
            "cut from the end of the log, and no longer in the stream",
        ),
    };
    let Loss {
        stream,
        first,
        last,
        ..
    } = loss;
    format!(
        "{bound}{}, {stream} {} to {}: {cause}",
        count(loss.rows, "row"),
        first.sequence,
        last.sequence
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_read_well() {
        assert_eq!(
            [0, 999, 1_000, 12_345_678].map(number),
            ["0", "999", "1,000", "12,345,678"]
        );
        assert_eq!(
            [1, 20_000, 1_234_567].map(rows),
            ["1 row", "20,000 rows", "1.2 M rows"]
        );
        assert_eq!(
            [93, 600, 90_000, 270_000].map(duration),
            ["93 s", "10 min", "25 hours", "3 days"]
        );
    }

    #[test]
    fn a_value_is_left_out_and_a_quoted_name_is_not() {
        assert_eq!(
            without_values(r"Cannot parse string 'it\'s' as UInt8"),
            "Cannot parse string … as UInt8"
        );
        assert_eq!(
            without_values(r"Cannot parse string 'it\'s lo…"),
            "Cannot parse string …"
        );
        assert_eq!(
            without_values("view v: Cannot parse IPv4 secret: bad"),
            "view v: Cannot parse IPv4 …"
        );
        assert_eq!(
            without_values("Missing column 'raw'"),
            "Missing column 'raw'"
        );
    }

    #[test]
    fn hostile_values_do_not_panic() {
        assert_eq!(time(i64::MAX, 0), "an impossible time");
        assert!(clip(&format!("a{}", "é".repeat(1_000))).ends_with("é…"));
    }
}
