//! InfluxDB line protocol: `name,tag=a field=1i,other="x" 1772600767000000000`.

use std::fmt::Write;

use crate::rows::document::write_string;
use crate::rows::limits::{MAX_DECODED_BYTES, too_large};
use crate::rows::{Refusal, refusal};

/// What ends a name, unless a backslash stands before it.
const NAME_ENDS: &[char] = &[',', ' '];
const KEY_ENDS: &[char] = &[',', ' ', '='];

type Cause = &'static str;

/// One line for each point. Its timestamp counts ticks of `tick_ns`, and is given in nanoseconds.
pub fn to_json(text: &str, tick_ns: i64) -> Result<String, Refusal> {
    let mut reader = Reader {
        rest: text,
        json: String::new(),
    };
    loop {
        reader.rest = reader.rest.trim_ascii_start();
        let line = reader.rest.lines().next().unwrap_or_default();
        match line.as_bytes() {
            [] => return Ok(reader.json),
            [b'#', ..] => reader.rest = &reader.rest[line.len()..],
            _ => reader
                .point(tick_ns)
                .map_err(|cause| refusal(&format!("payload: not line protocol ({cause})"), line))?,
        }
        if reader.json.len() > MAX_DECODED_BYTES {
            return Err(too_large());
        }
    }
}

struct Reader<'a> {
    rest: &'a str,
    json: String,
}

impl<'a> Reader<'a> {
    fn point(&mut self, tick_ns: i64) -> Result<(), Cause> {
        self.json.push_str(r#"{"name":"#);
        let name = self.word(NAME_ENDS).ok_or("it has no name")?;
        write_string(&mut self.json, &name);
        self.json.push_str(r#","tags":{"#);
        if self.skip(',') {
            self.pairs(Self::tag_value)?;
        }
        if !self.skip_spaces() {
            return Err("a space and the fields must follow the name and tags");
        }
        self.json.push_str(r#"},"fields":{"#);
        self.pairs(Self::field_value)?;
        self.json.push('}');
        if self.skip_spaces() && !self.is_at_line_end() {
            let ticks = self.bare().parse::<i64>().ok();
            let time = ticks.and_then(|ticks| ticks.checked_mul(tick_ns));
            let _ = write!(
                self.json,
                r#","timestamp":{}"#,
                time.ok_or("a bad timestamp, or another precision")?
            );
            self.skip_spaces();
        }
        self.json.push_str("}\n");
        if self.is_at_line_end() {
            Ok(())
        } else {
            Err("something follows its end")
        }
    }

    fn pairs(&mut self, value: fn(&mut Self) -> Result<(), Cause>) -> Result<(), Cause> {
        let mut keys = Vec::new();
        loop {
            let key = self
                .word(KEY_ENDS)
                .filter(|_| self.skip('='))
                .ok_or("expected key=value")?;
            write_string(&mut self.json, &key);
            self.json.push(':');
            value(self)?;
            keys.push(key);
            if keys.len() > MAX_PAIRS {
                return Err("too many tags or fields");
            }
            if !self.skip(',') {
                break;
            }
            self.json.push(',');
        }
        keys.sort_unstable();
        if keys.windows(2).any(|pair| pair[0] == pair[1]) {
            Err("a key is repeated")
        } else {
            Ok(())
        }
    }

    fn tag_value(&mut self) -> Result<(), Cause> {
        let value = self.word(KEY_ENDS).ok_or("a tag has no value")?;
        write_string(&mut self.json, &value);
        Ok(())
    }

    fn field_value(&mut self) -> Result<(), Cause> {
        if self.skip('"') {
            let text = self.until(&['"', '\\'], |c| c == '"');
            write_string(&mut self.json, &text);
            return if self.skip('"') {
                Ok(())
            } else {
                Err("a string does not end")
            };
        }
        let text = self.bare();
        let json = match (text, text.strip_suffix('i'), text.strip_suffix('u')) {
            ("t" | "T" | "true" | "True" | "TRUE", ..) => Some("true".to_owned()),
            ("f" | "F" | "false" | "False" | "FALSE", ..) => Some("false".to_owned()),
            (_, Some(digits), _) => digits.parse::<i64>().ok().map(|number| number.to_string()),
            (_, _, Some(digits)) => digits.parse::<u64>().ok().map(|number| number.to_string()),
            _ => text
                .parse::<f64>()
                .ok()
                .filter(|float| float.is_finite())
                .map(spell_float),
        };
        self.json.push_str(&json.ok_or("a field has a bad value")?);
        Ok(())
    }

    /// `None` if it is empty.
    fn word(&mut self, ends: &[char]) -> Option<String> {
        Some(self.until(ends, |c| ends.contains(&c) || c.is_ascii_control()))
            .filter(|word| !word.is_empty())
    }

    /// A backslash escapes only the characters of `escaped`, and stands for itself before any
    /// other.
    fn until(&mut self, escaped: &[char], is_end: impl Fn(char) -> bool) -> String {
        let mut text = String::new();
        loop {
            let mut chars = self.rest.chars();
            match chars.next() {
                Some('\\') if chars.as_str().starts_with(escaped) => text.extend(chars.next()),
                Some(c) if !is_end(c) => text.push(c),
                _ => return text,
            }
            self.rest = chars.as_str();
        }
    }

    fn bare(&mut self) -> &'a str {
        let (text, rest) = self.rest.split_at(
            self.rest
                .find([',', ' ', '\r', '\n'])
                .unwrap_or(self.rest.len()),
        );
        self.rest = rest;
        text
    }

    fn skip(&mut self, wanted: char) -> bool {
        self.rest
            .strip_prefix(wanted)
            .map(|rest| self.rest = rest)
            .is_some()
    }

    fn skip_spaces(&mut self) -> bool {
        let has_space = self.skip(' ');
        self.rest = self.rest.trim_start_matches(' ');
        has_space
    }

    fn is_at_line_end(&self) -> bool {
        self.rest.is_empty() || self.rest.starts_with('\n') || self.rest.starts_with("\r\n")
    }
}

const MAX_PAIRS: usize = 100_000;

/// `1` stays `1`, and `1e300` does not grow to 301 digits.
fn spell_float(float: f64) -> String {
    let text = format!("{float:?}");
    text.strip_suffix(".0").map_or(text.clone(), str::to_owned)
}
