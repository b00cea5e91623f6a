//! A scalar's text as the bytes of a Native column: exactly, or not at all.

use std::net::{Ipv4Addr, Ipv6Addr};

use ethnum::U256;
use spool_wal::put_string;

use super::number::Number;
use super::time::{self, DAY, SECOND};
use super::types::{Scalar, Type};
use super::{Refusal, refusal};

/// The days from 1900 to 2299, which Date32 and DateTime64 hold on every server that we support.
const WIDE_DAYS: std::ops::Range<i128> = -25_567..120_530;

/// What a time's text may leave unsaid.
#[derive(Debug, Clone, Default)]
pub struct Clocks {
    /// For a column that has no zone of its own.
    pub server_zone: String,
    /// The unit of an epoch, if the format fixes it.
    pub tick_ns: Option<i128>,
}

pub fn put(
    out: &mut Vec<u8>,
    kind: &Type,
    scalar: &Scalar,
    text: &str,
    clocks: &Clocks,
) -> Result<(), Refusal> {
    let fits = match scalar {
        Scalar::String => {
            put_string(out, text.as_bytes());
            Some(())
        }
        Scalar::FixedString(bytes) => (*bytes as usize).checked_sub(text.len()).map(|padding| {
            out.extend(text.bytes().chain(std::iter::repeat_n(0, padding)));
        }),
        Scalar::Bool => flag(text).map(|flag| out.push(flag.into())),
        Scalar::Integer { is_signed, bytes } => {
            put_integer(out, as_number(text), *is_signed, *bytes)
        }
        Scalar::Float { bytes } => put_float(out, as_number(text), *bytes),
        Scalar::Decimal { precision, scale } => {
            put_decimal(out, text, *precision, *scale, scalar.bytes())
        }
        Scalar::Enum { members, bytes } => {
            let by_name = members.iter().find(|(name, _)| name == text);
            let member = by_name.or_else(|| {
                members
                    .iter()
                    .find(|(_, number)| number.to_string() == text)
            });
            let (_, number) = member.ok_or_else(|| refusal("not in the Enum", text))?;
            out.extend_from_slice(&number.to_le_bytes()[..*bytes]);
            Some(())
        }
        Scalar::Uuid => uuid(text).map(|uuid| out.extend(uuid.rotate_left(64).to_le_bytes())),
        Scalar::Ipv4 => ipv4(text).map(|address| out.extend(address.to_bits().to_le_bytes())),
        Scalar::Ipv6 => {
            let address = text
                .parse::<Ipv6Addr>()
                .ok()
                .or_else(|| Some(ipv4(text)?.to_ipv6_mapped()));
            address.map(|address| out.extend(address.octets()))
        }
        Scalar::Date | Scalar::Date32 | Scalar::Time { .. } => {
            return put_time(out, kind, scalar, text, clocks);
        }
    };
    fits.ok_or_else(|| {
        let article = if kind.name.starts_with('I') {
            "an"
        } else {
            "a"
        };
        refusal(&format!("not {article} {}", kind.name), text)
    })
}

pub fn put_zero(out: &mut Vec<u8>, scalar: &Scalar) {
    match scalar {
        Scalar::Enum { members, bytes } => {
            out.extend_from_slice(&members[0].1.to_le_bytes()[..*bytes])
        }
        _ => out.extend(std::iter::repeat_n(0, scalar.bytes())),
    }
}

fn flag(text: &str) -> Option<bool> {
    let is = |word: &str, digit: &str| text == digit || text.eq_ignore_ascii_case(word);
    if is("true", "1") {
        Some(true)
    } else {
        is("false", "0").then_some(false)
    }
}

fn as_number(text: &str) -> &str {
    match text {
        "true" => "1",
        "false" => "0",
        _ => text,
    }
}

fn put_integer(out: &mut Vec<u8>, text: &str, is_signed: bool, bytes: usize) -> Option<()> {
    let (is_negative, magnitude) = match text.parse::<i64>() {
        Ok(small) => (small < 0, U256::from(small.unsigned_abs())),
        Err(_) => exactly(text, 0)?,
    };
    let most = U256::MAX >> (256 - 8 * bytes as u32 + u32::from(is_signed));
    let fits = if is_negative {
        is_signed && magnitude - 1 <= most
    } else {
        magnitude <= most
    };
    fits.then(|| put_twos_complement(out, is_negative, magnitude, bytes))
}

fn put_decimal(
    out: &mut Vec<u8>,
    text: &str,
    precision: u32,
    scale: u32,
    bytes: usize,
) -> Option<()> {
    let (is_negative, magnitude) = exactly(text, scale)?;
    let fits = magnitude < U256::new(10).checked_pow(precision)?;
    fits.then(|| put_twos_complement(out, is_negative, magnitude, bytes))
}

/// Whether it is below zero, and its magnitude in units of its `scale`th decimal.
fn exactly(text: &str, scale: u32) -> Option<(bool, U256)> {
    let number = Number::parse(text)?;
    let scaled = number.scaled(scale).filter(|scaled| scaled.is_exact)?;
    Some((
        number.is_negative && scaled.magnitude != 0,
        scaled.magnitude,
    ))
}

fn put_twos_complement(out: &mut Vec<u8>, is_negative: bool, magnitude: U256, bytes: usize) {
    let value = if is_negative {
        magnitude.wrapping_neg()
    } else {
        magnitude
    };
    out.extend_from_slice(&value.to_le_bytes()[..bytes]);
}

fn put_float(out: &mut Vec<u8>, text: &str, bytes: usize) -> Option<()> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let is_digits = unsigned.starts_with(|c: char| c.is_ascii_digit());
    let words = ["nan", "inf", "-inf", "infinity", "-infinity"];
    if !is_digits && !words.iter().any(|word| text.eq_ignore_ascii_case(word)) {
        return None;
    }
    if bytes == 4 {
        out.extend(
            text.parse::<f32>()
                .ok()
                .filter(|float| float.is_finite() == is_digits)?
                .to_le_bytes(),
        );
    } else {
        out.extend(
            text.parse::<f64>()
                .ok()
                .filter(|float| float.is_finite() == is_digits)?
                .to_le_bytes(),
        );
    }
    Some(())
}

/// With its four dashes, or with none.
fn uuid(text: &str) -> Option<u128> {
    let has_dashes = text.len() == 36
        && [8, 13, 18, 23]
            .iter()
            .all(|at| text.as_bytes()[*at] == b'-');
    let digits = if has_dashes {
        text.replace('-', "")
    } else {
        text.to_owned()
    };
    let is_hex = digits.len() == 32 && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    u128::from_str_radix(&digits, 16).ok().filter(|_| is_hex)
}

/// Controllers pad the numbers, as in `192.168.001.010`. ClickHouse reads those as decimal, and
/// Rust refuses them.
fn ipv4(text: &str) -> Option<Ipv4Addr> {
    let octet = |part: &str| {
        part.parse::<u8>()
            .ok()
            .filter(|_| part.len() <= 3 && !part.starts_with('+'))
    };
    let octets: Vec<u8> = text.splitn(4, '.').map(octet).collect::<Option<_>>()?;
    <[u8; 4]>::try_from(octets).ok().map(Ipv4Addr::from)
}

/// What a type of times counts, in nanoseconds, and which counts it can hold.
pub fn ticks_of(scalar: &Scalar) -> (i128, std::ops::Range<i128>) {
    match scalar {
        Scalar::Time {
            precision: Some(precision),
            ..
        } => {
            let per_day = 86_400 * 10_i128.pow(*precision);
            let end = (WIDE_DAYS.end * per_day).min(i128::from(i64::MAX) + 1);
            (10_i128.pow(9 - precision), WIDE_DAYS.start * per_day..end)
        }
        Scalar::Time {
            precision: None, ..
        } => (SECOND, 0..1 << 32),
        Scalar::Date32 => (DAY, WIDE_DAYS),
        _ => (DAY, 0..1 << 16),
    }
}

fn put_time(
    out: &mut Vec<u8>,
    kind: &Type,
    scalar: &Scalar,
    text: &str,
    clocks: &Clocks,
) -> Result<(), Refusal> {
    let nanoseconds = match scalar {
        Scalar::Time { zone, .. } => time::instant(
            text,
            zone.as_ref().unwrap_or(&clocks.server_zone),
            clocks.tick_ns,
        ),
        _ => time::day(text, clocks.tick_ns),
    };
    let (tick_ns, range) = ticks_of(scalar);
    // Rounds down, before 1970 too, as dropping digits from the text would.
    let ticks = nanoseconds
        .map_err(|cause| refusal(cause, text))?
        .div_euclid(tick_ns);
    if !range.contains(&ticks) {
        return Err(refusal(&format!("out of range for {}", kind.name), text));
    }
    out.extend_from_slice(&ticks.to_le_bytes()[..scalar.bytes()]);
    Ok(())
}
