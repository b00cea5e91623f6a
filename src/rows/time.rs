//! Times as machines write them. What could mean two instants is refused.

use std::cell::RefCell;

use jiff::civil::DateTime;
use jiff::tz::{AmbiguousOffset, Offset, TimeZone, TimeZoneDatabase};

use super::number::Number;

pub const SECOND: i128 = 1_000_000_000;
pub const DAY: i128 = 86_400 * SECOND;

const INVALID: &str = "not a valid time";
const AMBIGUOUS: &str = "ambiguous date (write it as YYYY-MM-DD)";
const REPEATED: &str = "ambiguous time (the clocks go back over it, so add its offset)";
const UNKNOWN_ZONE: &str = "the column's time zone is unknown to spool, so add an offset";

/// As an epoch, a smaller number would lie in the first days of 1970.
const MAX_DAY_COUNT: i128 = 1_000_000;

/// Nanoseconds since 1970. `zone` is for text that names none. An epoch that is known to count
/// ticks of `tick_ns` is read so, and any other by its size.
pub fn instant(text: &str, zone: &str, tick_ns: Option<i128>) -> Result<i128, &'static str> {
    let bytes = text.as_bytes();
    if matches!(bytes.get(4), Some(b'-' | b'/')) && bytes[..4].iter().all(u8::is_ascii_digit) {
        return Calendar::parse(bytes).ok_or(INVALID)?.instant(zone);
    }
    if let Some(tick_ns) = tick_ns {
        return text
            .parse::<i64>()
            .map(|ticks| i128::from(ticks) * tick_ns)
            .map_err(|_| INVALID);
    }
    if is_ambiguous(text) {
        Err(AMBIGUOUS)
    } else {
        epoch(text).ok_or(INVALID)
    }
}

/// The same for a column of days, where a small number counts days since 1970.
pub fn day(text: &str, tick_ns: Option<i128>) -> Result<i128, &'static str> {
    let nanoseconds = instant(text, "UTC", tick_ns)?;
    let is_count = tick_ns.is_none()
        && nanoseconds.abs() < MAX_DAY_COUNT * SECOND
        && Number::parse(text).is_some();
    match is_count {
        true if nanoseconds % SECOND != 0 => Err("not a whole count of days"),
        true => Ok(nanoseconds / SECOND * DAY),
        false => Ok(nanoseconds),
    }
}

/// Whether `text` is a date, perhaps with a time, that names no zone.
pub fn is_local(text: &str) -> bool {
    Calendar::parse(text.as_bytes()).is_some_and(|calendar| calendar.offset.is_none())
}

/// Day and month in either order, or digits that could be a date as well as an epoch.
fn is_ambiguous(text: &str) -> bool {
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    if is_digits(text) {
        return matches!(text.len(), 8 | 12 | 14)
            && matches!(&text[..2], "19" | "20")
            && ("01"..="12").contains(&&text[4..6])
            && &text[6..7] <= "3";
    }
    let mut parts = text.splitn(3, ['-', '/', '.']);
    let mut is_short_number = || {
        parts
            .next()
            .is_some_and(|part| part.len() <= 2 && is_digits(part))
    };
    is_short_number()
        && is_short_number()
        && parts
            .next()
            .and_then(|year| year.get(..2))
            .is_some_and(is_digits)
}

/// Up to 11 whole digits are seconds, 14 milliseconds, 17 microseconds, and more nanoseconds.
fn epoch(text: &str) -> Option<i128> {
    let places = |whole: u128| match whole.checked_ilog10().unwrap_or(0) + 1 {
        ..=11 => Some(9),
        12..=14 => Some(6),
        15..=17 => Some(3),
        18..=20 => Some(0),
        _ => None,
    };
    if let Ok(ticks) = text.parse::<i64>() {
        return Some(i128::from(ticks) * 10_i128.pow(places(ticks.unsigned_abs().into())?));
    }
    let number = Number::parse(text)?;
    let whole = u128::try_from(number.scaled(0)?.magnitude).ok()?;
    let nanoseconds = number.scaled(places(whole)?)?.magnitude.as_i128();
    Some(if number.is_negative {
        -nanoseconds
    } else {
        nanoseconds
    })
}

struct Calendar {
    wall_clock: DateTime,
    has_time: bool,
    offset: Option<Offset>,
}

impl Calendar {
    fn parse(text: &[u8]) -> Option<Self> {
        let mut rest = Rest(text);
        let year = i16::from(rest.two_digits()?) * 100 + i16::from(rest.two_digits()?);
        let month = rest.skip(b"-/").then(|| rest.two_digits())??;
        let day = rest.skip(b"-/").then(|| rest.two_digits())??;
        let (mut hour, mut minute, mut second, mut nanosecond, mut offset) = (0, 0, 0, 0, None);
        let has_time = rest.skip(b"Tt ");
        if has_time {
            hour = rest.two_digits()?;
            minute = rest.skip(b":").then(|| rest.two_digits())??;
            if rest.skip(b":") {
                second = rest.two_digits()?;
                nanosecond = if rest.skip(b".,") {
                    rest.nanoseconds()?
                } else {
                    0
                };
            }
            rest.skip(b" ");
            offset = if rest.0.is_empty() {
                None
            } else {
                Some(rest.offset()?)
            };
        }
        let wall_clock = DateTime::new(year, month, day, hour, minute, second, nanosecond).ok()?;
        rest.0.is_empty().then_some(Self {
            wall_clock,
            has_time,
            offset,
        })
    }

    fn instant(self, zone: &str) -> Result<i128, &'static str> {
        let offset = match self.offset {
            Some(offset) => offset,
            None => match offset_in(zone, self.wall_clock).ok_or(UNKNOWN_ZONE)? {
                AmbiguousOffset::Unambiguous { offset } => offset,
                AmbiguousOffset::Gap { .. } => return Err(INVALID),
                AmbiguousOffset::Fold { .. } if self.has_time => return Err(REPEATED),
                AmbiguousOffset::Fold { before, .. } => before,
            },
        };
        offset
            .to_timestamp(self.wall_clock)
            .map(|instant| instant.as_nanosecond())
            .map_err(|_| INVALID)
    }
}

/// By the zones in the binary, so that a retry on another machine makes the same rows.
fn offset_in(name: &str, wall_clock: DateTime) -> Option<AmbiguousOffset> {
    thread_local! {
        static ZONES: RefCell<Vec<(String, TimeZone)>> = const { RefCell::new(Vec::new()) };
    }
    ZONES.with_borrow_mut(|zones| {
        if zones.iter().all(|(known, _)| known != name) {
            zones.push((name.to_owned(), TimeZoneDatabase::bundled().get(name).ok()?));
        }
        let (_, zone) = zones.iter().find(|(known, _)| known == name)?;
        Some(zone.to_ambiguous_timestamp(wall_clock).offset())
    })
}

struct Rest<'a>(&'a [u8]);

impl Rest<'_> {
    /// Whether the next byte is one of `choices`.
    fn skip(&mut self, choices: &[u8]) -> bool {
        let is_there = self
            .0
            .first()
            .is_some_and(|next| choices.iter().any(|choice| choice == next));
        self.0 = &self.0[usize::from(is_there)..];
        is_there
    }

    fn two_digits(&mut self) -> Option<i8> {
        let [tens @ b'0'..=b'9', ones @ b'0'..=b'9', rest @ ..] = self.0 else {
            return None;
        };
        self.0 = rest;
        Some(((tens - b'0') * 10 + (ones - b'0')).cast_signed())
    }

    /// From the digits of a second's fraction.
    fn nanoseconds(&mut self) -> Option<i32> {
        let digits = self.0.split_off(
            ..self
                .0
                .iter()
                .take_while(|byte| byte.is_ascii_digit())
                .count(),
        )?;
        let nine = digits.iter().chain(std::iter::repeat(&b'0')).take(9);
        (!digits.is_empty()).then(|| nine.fold(0, |sum, digit| sum * 10 + i32::from(digit - b'0')))
    }

    fn offset(&mut self) -> Option<Offset> {
        if matches!(self.0, b"Z" | b"z" | b"UTC" | b"GMT") {
            self.0 = &[];
            return Some(Offset::UTC);
        }
        let sign = if self.skip(b"-") {
            -1
        } else {
            self.skip(b"+").then_some(1)?
        };
        let hours = self.two_digits().filter(|hours| *hours < 24)?;
        let has_minutes = self.skip(b":") || !self.0.is_empty();
        let minutes = if has_minutes {
            self.two_digits().filter(|minutes| *minutes < 60)?
        } else {
            0
        };
        Offset::from_seconds(sign * (i32::from(hours) * 3600 + i32::from(minutes) * 60)).ok()
    }
}
