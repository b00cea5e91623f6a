//! Numbers, sizes, durations and switches as people write them. Each error says what to write
//! instead.

use std::ops::RangeInclusive;
use std::time::Duration;

use bytesize::ByteSize;

pub const MIB: u64 = 1 << 20;
pub const MAX_INTERVAL: Duration = Duration::from_hours(24);
/// Leaves room to add and scale sizes without overflow.
const MAX_SIZE_BYTES: u64 = 1 << 50;

pub fn boolean(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err("write true or false".into()),
    }
}

/// An enumerated value, whatever its letter case and whichever way its words are joined.
pub fn keyword(text: &str) -> String {
    text.to_ascii_lowercase().replace(['_', '-', ' '], "")
}

pub fn count(text: &str, range: RangeInclusive<u64>) -> Result<u64, String> {
    let number = text
        .replace('_', "")
        .parse()
        .ok()
        .filter(|number| range.contains(number));
    number.ok_or_else(|| {
        format!(
            "write a whole number from {} to {}, in digits only",
            range.start(),
            range.end()
        )
    })
}

pub fn size(text: &str) -> Result<u64, String> {
    let text = text.replace('_', "");
    let Ok(ByteSize(bytes)) = text.parse() else {
        return Err("write a size such as 512MiB or 1.5GB, with no comma".into());
    };
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = text[number.len()..].to_ascii_uppercase();
    if unit.len() == 1 && unit != "B" {
        let number = number.trim();
        return Err(format!(
            "{text} is ambiguous; write {number}{unit}iB (powers of 1024) or {number}{unit}B (of 1000)"
        ));
    }
    if bytes > MAX_SIZE_BYTES {
        return Err("is too large; write at most 1PiB".into());
    }
    Ok(bytes)
}

/// Rounds up, so that a size that a message asks for is enough.
pub fn in_mib(bytes: u64) -> String {
    format!("{}MiB", bytes.div_ceil(MIB))
}

pub fn duration(text: &str, max: Duration) -> Result<Duration, String> {
    if text
        .split(|c: char| !c.is_alphabetic())
        .any(|unit| unit == "M")
    {
        return Err("M is ambiguous, as it can mean months; write m or min for minutes".into());
    }
    match humantime::parse_duration(&text.to_lowercase()) {
        Ok(duration) if duration <= max => Ok(duration),
        Ok(_) => Err(format!(
            "is too long; write at most {}",
            humantime::format_duration(max)
        )),
        Err(_) => Err("write a duration with its unit, such as 200ms, 1s, 10m or 2h".into()),
    }
}
