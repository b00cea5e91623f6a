//! Which subjects a pattern names.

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

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::config::DropRule;

    fn rule(path: &str, equals: Value) -> DropRule {
        DropRule::Field {
            path: path.split('.').map(str::to_owned).collect(),
            equals,
        }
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
        assert_eq!(
            serde_json::from_str::<Vec<DropRule>>(stored).unwrap(),
            rules
        );
    }
}
