//! Hashes of what a config file says. Comments, layout and the order of keys do not count, and
//! `${NAME}` is not filled in, so one file has one hash on every box.

use xxhash_rust::xxh64::xxh64;

use super::yaml::{Node, Value};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Digest {
    /// Of all of it. A weak password could be guessed from this, so it never leaves the process.
    whole: u64,
    /// Leaves out secrets, and the box's own name and labels.
    shared: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Scope {
    Whole,
    Shared,
}

impl Digest {
    pub(super) fn of(root: &Node) -> Self {
        Self {
            whole: hash(root, "", Scope::Whole),
            shared: hash(root, "", Scope::Shared),
        }
    }

    /// What boxes are compared by.
    pub fn shown(self) -> String {
        format!("{:08x}", self.shared as u32)
    }
}

/// `path` is the node's dotted key, with a leading dot.
fn hash(node: &Node, path: &str, scope: Scope) -> u64 {
    let ends_in =
        |keys: [&str; 2]| scope == Scope::Shared && keys.iter().any(|key| path.ends_with(key));
    match &node.value {
        Value::Blank | Value::Null => 0,
        Value::Text(_) if ends_in([".password", ".token"]) => 1,
        Value::Text(url) if ends_in([".url", ".proxy"]) => {
            let without_login = url.rsplit('@').next().unwrap_or_default();
            xxh64(without_login.as_bytes(), 0)
        }
        Value::Text(text) => xxh64(text.as_bytes(), 0),
        Value::List(items) => items.iter().fold(0, |before, item| {
            xxh64(&hash(item, path, scope).to_le_bytes(), before)
        }),
        Value::Map(entries) => {
            let of_entry = |(key, value): &(String, Node)| {
                let path = format!("{path}.{key}");
                let is_the_boxs_own = [".fleet.box", ".fleet.labels"].contains(&path.as_str());
                if is_the_boxs_own && scope == Scope::Shared {
                    return 0;
                }
                xxh64(key.as_bytes(), hash(value, &path, scope))
            };
            entries.iter().map(of_entry).fold(0, u64::wrapping_add)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn digest(text: &str) -> Digest {
        Digest::of(&crate::config::yaml::read(text.as_bytes()).unwrap())
    }

    #[test]
    fn layout_does_not_count_and_values_do() {
        let plain = digest("nats: {stream: A, subjects: [a, b]}");
        assert_eq!(
            plain,
            digest("# ours\r\nnats:\r\n  subjects: ['a', b]\r\n  stream: \"A\"\r\n")
        );
        assert_ne!(
            plain.shown(),
            digest("nats: {stream: B, subjects: [a, b]}").shown()
        );
    }

    #[test]
    fn what_is_shown_tells_nothing_of_secrets_or_of_the_box() {
        let [one, other] = ["one", "other"].map(|own| {
            digest(&format!(
                "{{nats: {{url: ['nats://u:{own}@hub'], token: {own}}}, fleet: {{box: {own}, labels: {{a: {own}}}}},
                  clickhouse: {{password: {own}, proxy: 'http://u:{own}@proxy'}}}}"
            ))
        });
        assert_eq!(one.shown(), other.shown());
        assert_ne!(one, other);
    }
}
