//! Which rows the `drop` rules leave out. Runs on every row, so it builds no JSON tree.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use super::DropRule;

/// Whether any rule names this row. A field rule never names a payload that is not JSON.
pub fn drops(rules: &[DropRule], subject: &[u8], payload: &[u8]) -> bool {
    rules.iter().any(|rule| match rule {
        DropRule::Subject(pattern) => subject_matches(pattern, subject),
        DropRule::Field { path, equals } => find(payload, path).is_some_and(|found| is_equal(found, equals)),
    })
}

/// NATS wildcards: `*` is one part, and a final `>` is one or more.
pub fn subject_matches(pattern: &str, subject: &[u8]) -> bool {
    let mut parts = subject.split(|byte| *byte == b'.');
    for wanted in pattern.split('.') {
        match parts.next() {
            Some(_) if wanted == ">" => return true,
            Some(part) if wanted == "*" || wanted.as_bytes() == part => {}
            _ => return false,
        }
    }
    parts.next().is_none()
}

/// The JSON text of the value at `path`, provided that the whole payload is JSON.
fn find<'a>(payload: &'a [u8], path: &[String]) -> Option<&'a str> {
    let mut json = serde_json::Deserializer::from_str(str::from_utf8(payload).ok()?);
    let found = Descend(path).deserialize(&mut json).ok()?;
    json.end().ok()?;
    found.map(RawValue::get)
}

/// Machines and people both quote numbers at will, so the rule's text is read as whatever type the field has.
fn is_equal(found: &str, equals: &Value) -> bool {
    let wanted = match equals {
        Value::Null => return found == "null",
        Value::String(text) => Cow::from(text),
        other => Cow::from(other.to_string()),
    };
    match found.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(text) if !text.contains('\\') => text == wanted,
        Some(_) => serde_json::from_str::<String>(found).is_ok_and(|text| text == wanted),
        None if matches!(found, "true" | "false") => found.eq_ignore_ascii_case(&wanted),
        None => match (Decimal::parse(found), Decimal::parse(&wanted)) {
            (Some(found), Some(wanted)) => found.same_value(&wanted),
            _ => false,
        },
    }
}

/// A number kept as its digits, so that no two integers are rounded together.
struct Decimal<'a> {
    negative: bool,
    /// From the first digit that is not zero to the last, perhaps with the point among them.
    digits: &'a str,
    /// The power of ten that the first of `digits` stands for, plus one.
    magnitude: i64,
}

impl<'a> Decimal<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let unsigned = text.strip_prefix('-').unwrap_or(text);
        let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, "0"));
        let all_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
        // 007 is a code, not the number seven.
        if !all_digits(whole) || !all_digits(fraction) || (whole.len() > 1 && whole.starts_with('0')) {
            return None;
        }
        let leading_zeros =
            mantissa.bytes().filter(|byte| *byte != b'.').take_while(|byte| *byte == b'0').count();
        Some(Self {
            negative: text.starts_with('-'),
            digits: mantissa.trim_matches(['0', '.']),
            magnitude: i64::from(exponent.parse::<i32>().ok()?) + whole.len() as i64 - leading_zeros as i64,
        })
    }

    fn same_value(&self, other: &Self) -> bool {
        let digits = |number: &Self| number.digits.bytes().filter(|byte| *byte != b'.');
        digits(self).eq(digits(other))
            && (self.digits.is_empty()
                || (self.negative, self.magnitude) == (other.negative, other.magnitude))
    }
}

/// Follows a path and skips all else. A path that runs into a scalar is an error, and so no match.
struct Descend<'p>(&'p [String]);

impl<'de> DeserializeSeed<'de> for Descend<'_> {
    type Value = Option<&'de RawValue>;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Self::Value, D::Error> {
        match self.0.split_first() {
            Some((step, rest)) => json.deserialize_any(Step { step, rest }),
            None => <&RawValue>::deserialize(json).map(Some),
        }
    }
}

struct Step<'p> {
    step: &'p str,
    rest: &'p [String],
}

impl<'de> Visitor<'de> for Step<'_> {
    type Value = Option<&'de RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or an array")
    }

    /// Of repeated keys the first counts, as in ClickHouse's JSON functions.
    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let mut found = None;
        while let Some(Key(key)) = object.next_key()? {
            if found.is_none() && key == self.step {
                found = Some(object.next_value_seed(Descend(self.rest))?);
            } else {
                object.next_value::<IgnoredAny>()?;
            }
        }
        Ok(found.flatten())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Self::Value, A::Error> {
        let wanted = self.step.parse::<usize>().ok();
        let mut found = None;
        for index in 0.. {
            if wanted == Some(index) {
                let Some(item) = array.next_element_seed(Descend(self.rest))? else { break };
                found = item;
            } else if array.next_element::<IgnoredAny>()?.is_none() {
                break;
            }
        }
        Ok(found)
    }
}

/// Borrowed from the payload unless it holds an escape.
#[derive(serde::Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn rule(path: &str, equals: Value) -> DropRule {
        DropRule::Field { path: path.split('.').map(str::to_owned).collect(), equals }
    }

    fn dropped(path: &str, equals: Value, payload: impl AsRef<[u8]>) -> bool {
        drops(&[rule(path, equals)], b"a", payload.as_ref())
    }

    #[test]
    fn a_path_leads_through_objects_and_arrays() {
        let payload =
            r#"{"state":"OFF", "a": {"list": [{"x": 1}, {"x" : 2 }], "0": "zero"}, "b\u0061": "\u00e9"}"#;
        assert!(dropped("a.list.1.x", json!("2"), payload));
        assert!(dropped("a.0", json!("zero"), payload));
        assert!(dropped("ba", json!("é"), payload));
        for path in ["a.list.0.x", "a.list.2.x", "a.list.x", "state.x", "x", "a"] {
            assert!(!dropped(path, json!("2"), payload), "{path}");
        }
        assert!(!dropped("state", json!("off"), payload));
        assert!(!dropped("a", json!("2"), r#"{"a":1,"a":2}"#));
    }

    #[test]
    fn what_is_not_json_is_kept() {
        for payload in [&b""[..], br#"{"a":1"#, br#"{"a":1}x"#, br#"{"a":1,}"#, b"{\"a\":1,\"b\":\"\xff\"}"] {
            assert!(!dropped("a", json!(1), payload), "{payload:?}");
        }
        assert!(!dropped("0", json!(1), "[".repeat(1 << 20)));
    }

    #[test]
    fn the_rule_is_read_as_the_type_of_the_field() {
        for (equals, field, expected) in [
            ("1", "1", true),
            ("1", "\"1\"", true),
            ("1", "1.0", true),
            ("1", "\"1.0\"", false),
            ("1", "true", false),
            ("1", "10", false),
            ("1", "-1", false),
            ("1500", "1.5e3", true),
            ("0.05", "5E-2", true),
            ("0.05", "0.5", false),
            ("0", "-0.0", true),
            ("007", "7", false),
            ("007", "\"007\"", true),
            ("9007199254740993", "9007199254740993", true),
            ("9007199254740993", "9007199254740992", false),
            ("True", "true", true),
            ("null", "null", false),
            ("", "0", false),
        ] {
            assert_eq!(
                dropped("a", json!(equals), format!("{{\"a\":{field}}}")),
                expected,
                "{equals} {field}"
            );
        }
        assert!(dropped("a", Value::Null, r#"{"a":null}"#));
        assert!(!dropped("a", Value::Null, "{}"));
    }

    #[test]
    fn wildcards_stand_for_whole_parts() {
        for pattern in ["a.b.c", "a.*.c", "a.>", ">", "*.*.*"] {
            assert!(subject_matches(pattern, b"a.b.c"), "{pattern}");
        }
        for pattern in ["a.b", "a.*", "a.b.c.>", "a.b.c.d", "A.b.c"] {
            assert!(!subject_matches(pattern, b"a.b.c"), "{pattern}");
        }
    }

    #[test]
    fn rules_keep_the_form_that_plans_on_disk_hold() {
        let rules = vec![rule("a.b", json!("1")), DropRule::Subject("a.>".into())];
        let stored = r#"[{"field":{"path":["a","b"],"equals":"1"}},{"subject":"a.>"}]"#;
        assert_eq!(serde_json::to_string(&rules).unwrap(), stored);
        assert_eq!(serde_json::from_str::<Vec<DropRule>>(stored).unwrap(), rules);
    }
}
