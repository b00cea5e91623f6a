//! Bytes to a tree of text with line numbers, within fixed bounds of size and depth.

use std::collections::HashMap;

use serde_saphyr::granit_parser::{ErrorKind, Event, Parser, ScalarStyle, ScanError, StrInput};

use super::{Error, MAX_FILE_BYTES};

const MAX_DEPTH: usize = 16;
/// Bounds the tree with its aliases expanded, which the size of the file does not.
const MAX_TREE_BYTES: usize = 4 << 20;
const QUOTE_IT: &str = "put the value in single quotes";

#[derive(Clone)]
pub struct Node {
    /// In a map, the line of the key.
    pub line: usize,
    pub value: Value,
}

#[derive(Clone)]
pub enum Value {
    /// Nothing after the colon, or `~`: the parser reports both alike.
    Blank,
    Null,
    Text(String),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
}

pub fn read(bytes: &[u8]) -> Result<Node, Error> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err(Error::new(
            "the file is larger than 1MiB; check that it is the config",
        ));
    }
    // Follows a byte-order mark. Bytes of another encoding become U+FFFD, which only comments may
    // hold.
    let (text, _, _) = encoding_rs::UTF_8.decode(bytes);
    if text.contains('\0') {
        return Err(Error::new(
            "the file holds zero bytes; save it as UTF-8 text",
        ));
    }
    let mut reader = Reader {
        parser: Parser::new_from_str(&text),
        text: &text,
        anchors: HashMap::new(),
        tree_bytes: 0,
    };
    let mut root = Node {
        line: 1,
        value: Value::Blank,
    };
    loop {
        match reader.next()? {
            (Event::StreamEnd { .. }, _) => return Ok(root),
            (event, line) if event.is_node() => match (reader.node(event, line, 0)?, &root.value) {
                (
                    Node {
                        value: Value::Blank,
                        ..
                    },
                    _,
                ) => {}
                (node, Value::Blank) => root = node,
                _ => {
                    return Err(fail(
                        line,
                        "a second YAML document begins; remove the `---` above it",
                    ));
                }
            },
            _ => {}
        }
    }
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    text: &'a str,
    anchors: HashMap<usize, Node>,
    tree_bytes: usize,
}

impl<'a> Reader<'a> {
    /// The next event that shapes the tree, and its line.
    fn next(&mut self) -> Result<(Event<'a>, usize), Error> {
        loop {
            let parsed = self
                .parser
                .next_event()
                .ok_or_else(|| Error::new("the file ends too early"))?;
            let (event, span) = parsed.map_err(|error| self.explain(&error))?;
            let ends = matches!(
                event,
                Event::SequenceEnd { .. } | Event::MappingEnd { .. } | Event::StreamEnd { .. }
            );
            if ends || event.is_node() {
                return Ok((event, span.start.line()));
            }
        }
    }

    fn node(&mut self, event: Event<'a>, line: usize, depth: usize) -> Result<Node, Error> {
        if event.tag().is_some_and(|tag| !tag.is_yaml_core_schema()) {
            return Err(fail(
                line,
                format!("YAML reads a leading ! as a tag; {QUOTE_IT}"),
            ));
        }
        let anchor = event.anchor_id();
        let value = match event {
            Event::Scalar {
                value, style, tag, ..
            } => {
                let bare = matches!(style, ScalarStyle::Plain { .. }) && tag.is_none();
                scalar(&value, bare).map_err(|message| fail(line, message))?
            }
            Event::Alias { anchor_id, .. } => {
                let target = self.anchors.get(&anchor_id).cloned();
                let target = target.ok_or_else(|| {
                    fail(line, "an alias stands inside its own anchor; remove it")
                })?;
                self.charge_tree(&target.value, line, depth)?;
                target.value
            }
            Event::SequenceStart { .. } => self.list(line, depth)?,
            _ => self.map(line, depth)?,
        };
        self.charge(&value, line, depth)?;
        let node = Node { line, value };
        if let Some(anchor) = anchor {
            if matches!(node.value, Value::Blank) {
                return Err(fail(
                    line,
                    format!("YAML reads a leading & as an anchor; {QUOTE_IT}"),
                ));
            }
            self.charge_tree(&node.value, line, depth)?;
            self.anchors.insert(anchor, node.clone());
        }
        Ok(node)
    }

    fn list(&mut self, line: usize, depth: usize) -> Result<Value, Error> {
        self.charge(&Value::Blank, line, depth)?;
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd { .. }, _) => return Ok(Value::List(items)),
                (event, line) => items.push(self.node(event, line, depth + 1)?),
            }
        }
    }

    fn map(&mut self, line: usize, depth: usize) -> Result<Value, Error> {
        self.charge(&Value::Blank, line, depth)?;
        let (mut entries, mut merged) = (Vec::new(), Vec::new());
        let mut lines = HashMap::new();
        loop {
            let (event, line) = self.next()?;
            if matches!(event, Event::MappingEnd { .. }) {
                break;
            }
            let Value::Text(key) = self.node(event, line, depth + 1)?.value else {
                return Err(fail(
                    line,
                    format!("a key must be a name; if this is a value, {QUOTE_IT}"),
                ));
            };
            if let Some(first) = lines.insert(key.clone(), line) {
                return Err(
                    fail(line, format!("repeats the key on line {first}; keep one")).for_key(&key),
                );
            }
            let (event, value_line) = self.next()?;
            let value = self.node(event, value_line, depth + 1)?.value;
            match (key.as_str(), value) {
                ("<<", Value::List(maps)) => merged.extend(maps),
                ("<<", value) => merged.push(Node { line, value }),
                (_, value) => entries.push((key, Node { line, value })),
            }
        }
        for Node { line, value } in merged {
            let Value::Map(more) = value else {
                return Err(fail(
                    line,
                    "<< takes the alias of a group of keys, such as <<: *shared",
                ));
            };
            entries.extend(
                more.into_iter()
                    .filter(|(key, _)| lines.insert(key.clone(), line).is_none()),
            );
        }
        Ok(Value::Map(entries))
    }

    fn charge(&mut self, value: &Value, line: usize, depth: usize) -> Result<(), Error> {
        self.tree_bytes += size_of::<Node>()
            + if let Value::Text(text) = value {
                text.len()
            } else {
                0
            };
        if depth > MAX_DEPTH {
            return Err(fail(line, too_deep()));
        }
        if self.tree_bytes > MAX_TREE_BYTES {
            return Err(fail(
                line,
                "too many values once aliases are expanded; use fewer",
            ));
        }
        Ok(())
    }

    fn charge_tree(&mut self, value: &Value, line: usize, depth: usize) -> Result<(), Error> {
        self.charge(value, line, depth)?;
        match value {
            Value::List(items) => items
                .iter()
                .try_for_each(|item| self.charge_tree(&item.value, line, depth + 1)),
            Value::Map(entries) => entries.iter().try_for_each(|(key, node)| {
                self.tree_bytes += key.len();
                self.charge_tree(&node.value, line, depth + 1)
            }),
            _ => Ok(()),
        }
    }

    fn explain(&self, error: &ScanError) -> Error {
        let mut line = error.marker().line();
        if matches!(error.kind(), ErrorKind::TabInPlainScalar) {
            // The parser points at the value above the tab.
            let mut below = self.text.lines().skip(line);
            let tabbed = below.position(|text| text.trim_start_matches(' ').starts_with('\t'));
            line += tabbed.map_or(0, |index| index + 1);
        }
        let source = self
            .text
            .lines()
            .nth(line.saturating_sub(1))
            .unwrap_or_default();
        let indent = &source[..source.len() - source.trim_start().len()];
        let message = match error.kind() {
            _ if indent.contains('\t') => {
                "indented with a tab, which YAML forbids; use spaces".into()
            }
            _ if !indent.is_ascii() => {
                "indented with a non-breaking space; use ordinary spaces".into()
            }
            _ if source.starts_with("```") => {
                "this ``` is Markdown, not YAML; remove the line".into()
            }
            ErrorKind::RecursionLimitExceeded => too_deep(),
            ErrorKind::UnknownAnchor | ErrorKind::MissingAnchorOrAliasName => {
                format!("YAML reads a leading * as an alias and & as an anchor; {QUOTE_IT}")
            }
            // The parser's own words would show a character of the value.
            ErrorKind::UnexpectedCharacter { .. } => {
                format!("YAML reserves a character here; {QUOTE_IT}")
            }
            _ if source.contains('\\') => {
                format!(
                    "not valid YAML ({}); for a backslash, {QUOTE_IT}",
                    error.info()
                )
            }
            _ => format!(
                "not valid YAML ({}). Check the indentation and the space after each colon, here and on the \
                 line above, and quote a value that holds any of : # {{ }} [ ]",
                error.info()
            ),
        };
        fail(line, message)
    }
}

fn scalar(text: &str, bare: bool) -> Result<Value, &'static str> {
    if text.contains(char::REPLACEMENT_CHARACTER) {
        return Err("this line is not UTF-8; save the file as UTF-8");
    }
    match text {
        _ if !bare => Ok(Value::Text(text.to_owned())),
        "" | "~" => Ok(Value::Blank),
        _ if text.eq_ignore_ascii_case("null") => Ok(Value::Null),
        _ if text.starts_with(['“', '”', '„', '‘', '’']) => {
            Err("YAML does not know curly quotes; use ' or \"")
        }
        _ if text.trim() != text || text.contains(":\u{a0}") => {
            Err("this line has a non-breaking space; use an ordinary one")
        }
        _ => Ok(Value::Text(text.to_owned())),
    }
}

fn too_deep() -> String {
    format!("nested more than {MAX_DEPTH} deep; check the brackets and indentation")
}

fn fail(line: usize, message: impl Into<String>) -> Error {
    Error::new(message).on_line(line)
}
