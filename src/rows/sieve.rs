//! Which of a message's rows the `drop` rules let through.

use serde_json::Value as Wanted;

use super::Decoder;
use super::document::{Kind, Value};
use super::number::Number;
use super::path::{Found, Path, Place};
use crate::config::filter::subject_matches;
use crate::config::{Decode, DropRule};

pub struct Sieve {
    decoder: Decoder,
    makes_many_rows: bool,
    subjects: Vec<String>,
    fields: Vec<(Path, Wanted)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Kept {
    /// The rules name it, or each of its rows.
    Nothing,
    /// It has no rows to begin with.
    Empty,
    /// It makes one row, or cannot be read.
    Whole,
    /// These of its rows, in ascending order.
    Items(Vec<u32>),
}

impl Sieve {
    pub fn new(decode: &Decode, rules: &[DropRule]) -> Self {
        let (mut subjects, mut fields) = (Vec::new(), Vec::new());
        for rule in rules {
            match rule {
                DropRule::Subject(pattern) => subjects.push(pattern.clone()),
                DropRule::Field { path, equals } => {
                    fields.push((Path::new(path, &decode.split), equals.clone()))
                }
            }
        }
        Self {
            decoder: Decoder::new(decode),
            makes_many_rows: decode.makes_many_rows(),
            subjects,
            fields,
        }
    }

    pub fn keeps_all(&self) -> bool {
        self.subjects.is_empty() && self.fields.is_empty() && !self.makes_many_rows
    }

    pub fn sift(&mut self, subject: &[u8], payload: &[u8]) -> Kept {
        if self
            .subjects
            .iter()
            .any(|pattern| subject_matches(pattern, subject))
        {
            return Kept::Nothing;
        }
        if self.fields.is_empty() && !self.makes_many_rows {
            return Kept::Whole;
        }
        let (mut items, mut has_rows) = (Vec::new(), false);
        let read = self.decoder.each_row(payload, &mut |place| {
            has_rows = true;
            items.extend((!is_named(&self.fields, place)).then_some(place.item));
            Ok(())
        });
        match read {
            Ok(()) if !has_rows => Kept::Empty,
            Ok(()) if items.is_empty() => Kept::Nothing,
            Ok(()) if self.makes_many_rows => Kept::Items(items),
            _ => Kept::Whole,
        }
    }
}

fn is_named(fields: &[(Path, Wanted)], place: &Place<'_, '_>) -> bool {
    fields.iter().any(
        |(path, wanted)| matches!(path.find(place), Found::Value(found) if is_equal(found, wanted)),
    )
}

/// Machines and people both quote numbers at will, so the rule's text is read as whatever type the
/// field has.
fn is_equal(found: Value<'_>, wanted: &Wanted) -> bool {
    let Some(wanted) = wanted.as_str() else {
        return found.kind() == Kind::Null;
    };
    match found.kind() {
        Kind::String => found.text() == wanted,
        Kind::Bool => found.text().eq_ignore_ascii_case(wanted),
        Kind::Number => {
            let wanted = Number::parse(wanted).filter(|wanted| !wanted.has_idle_zero());
            Number::parse(found.text())
                .zip(wanted)
                .is_some_and(|(found, wanted)| found.is_same_as(wanted))
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn dropped(path: &str, equals: Value, payload: impl AsRef<[u8]>) -> bool {
        let rule = DropRule::Field {
            path: path.split('.').map(str::to_owned).collect(),
            equals,
        };
        Sieve::new(&Decode::default(), &[rule]).sift(b"a", payload.as_ref()) == Kept::Nothing
    }

    #[test]
    fn a_path_leads_through_objects_and_arrays() {
        let payload = r#"{"state":"OFF", "a": {"list": [{"x": 1}, {"x" : 2 }], "0": "zero"}, "b\u0061": "\u00e9"}"#;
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
        for payload in [
            &b""[..],
            br#"{"a":1"#,
            br#"{"a":1}x"#,
            br#"{"a":1,}"#,
            b"{\"a\":1,\"b\":\"\xff\"}",
        ] {
            assert!(!dropped("a", json!("1"), payload), "{payload:?}");
        }
        assert!(!dropped("0", json!("1"), "[".repeat(1 << 20)));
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
}
