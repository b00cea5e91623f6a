//! One value in the file, with its key and line, read as the type that its key asks for.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};

use super::yaml::{Node, Value};
use super::{Error, Secret};

/// Bounds the resolved config, in which every pipeline has its own copy of what it inherits.
const MAX_RESOLVED_BYTES: usize = 16 << 20;

pub struct Context<'a> {
    pub base_dir: &'a Path,
    pub env: &'a dyn Fn(&str) -> Option<String>,
    pub notices: RefCell<Vec<String>>,
    pub resolved_bytes: Cell<usize>,
}

impl<'a> Context<'a> {
    pub fn new(base_dir: &'a Path, env: &'a dyn Fn(&str) -> Option<String>) -> Self {
        Self {
            base_dir,
            env,
            notices: RefCell::default(),
            resolved_bytes: Cell::default(),
        }
    }
}

#[derive(Clone)]
pub struct Field<'a> {
    /// In full, such as `pipelines.alarms.nats.stream`.
    pub key: String,
    pub node: &'a Node,
    pub context: &'a Context<'a>,
}

impl<'a> Field<'a> {
    pub fn root(node: &'a Node, context: &'a Context<'a>) -> Self {
        Self {
            key: String::new(),
            node,
            context,
        }
    }

    pub fn error(&self, message: impl Into<String>) -> Error {
        Error::new(message)
            .on_line(self.node.line)
            .for_key(&self.key)
    }

    /// Said once, however many pipelines inherit the key.
    pub fn notice(&self, message: &str) {
        let notice = self.error(message).to_string();
        let mut notices = self.context.notices.borrow_mut();
        if !notices.contains(&notice) {
            notices.push(notice);
        }
    }

    pub fn is_empty(&self) -> bool {
        matches!(self.node.value, Value::Blank | Value::Null)
    }

    pub fn is_text(&self) -> bool {
        matches!(self.node.value, Value::Text(_))
    }

    /// Whether a pipeline sets this key for itself.
    pub fn is_own(&self) -> bool {
        self.key.starts_with("pipelines.")
    }

    /// Whether this is a pipeline's own key, and the other a shared one.
    pub fn overrides(&self, other: &Field) -> bool {
        self.is_own() && !other.is_own()
    }

    pub fn child(&self, name: &str) -> Option<Self> {
        let Value::Map(entries) = &self.node.value else {
            return None;
        };
        entries
            .iter()
            .find(|(key, _)| key == name)
            .map(|(_, node)| self.descend(name, node))
    }

    pub fn entries(&self) -> Result<Vec<(&'a str, Self)>, Error> {
        match &self.node.value {
            Value::Blank | Value::Null => Ok(Vec::new()),
            Value::Map(entries) => Ok(entries
                .iter()
                .map(|(key, node)| (&**key, self.descend(key, node)))
                .collect()),
            _ => Err(self.error(
                "expected lines of `key: value`, with a space after the colon and no leading dash",
            )),
        }
    }

    fn descend(&self, name: &str, node: &'a Node) -> Self {
        let key = if self.key.is_empty() {
            name.to_owned()
        } else {
            format!("{}.{name}", self.key)
        };
        Self {
            key,
            node,
            context: self.context,
        }
    }

    /// The items of a list. A single value counts as a list of one.
    pub fn items(&self) -> Vec<Self> {
        match &self.node.value {
            Value::List(items) => items
                .iter()
                .map(|node| Self {
                    node,
                    ..self.clone()
                })
                .collect(),
            _ => vec![self.clone()],
        }
    }

    /// The value as typed, with `${NAME}` filled in.
    pub fn text(&self) -> Result<String, Error> {
        match &self.node.value {
            Value::Text(text) => {
                let text = expand(text, self.context.env)
                    .map_err(|error| error.on_line(self.node.line).for_key(&self.key))?;
                let resolved = &self.context.resolved_bytes;
                resolved.set(resolved.get() + size_of::<String>() + self.key.len() + text.len());
                if resolved.get() > MAX_RESOLVED_BYTES {
                    return Err(self.error("the pipelines inherit too many values; share fewer"));
                }
                Ok(text)
            }
            Value::Blank | Value::Null => {
                Err(self.error("has no value; give it one, or remove it"))
            }
            _ => Err(self.error(
                "expected a single value; if it holds brackets or a colon, put it in quotes",
            )),
        }
    }

    /// Reads the trimmed text with a function whose error says what to write instead.
    pub fn parse<T>(&self, read: impl FnOnce(&str) -> Result<T, String>) -> Result<T, Error> {
        read(self.text()?.trim()).map_err(|message| self.error(message))
    }

    pub fn path(&self) -> Result<PathBuf, Error> {
        self.parse(|text| match text.as_bytes() {
            [] => Err("is empty; give a path".into()),
            [b'~'] | [b'~', b'/', ..] => {
                Err("~ is not expanded; write ${HOME} or the full path".into())
            }
            [_, b':', b'\\' | b'/', ..] => {
                Err("is a Windows path; give the path on the box that runs spool".into())
            }
            _ if text.contains(char::is_control) => Err(
                "holds a control character; put a path with backslashes in single quotes".into(),
            ),
            _ => Ok(self.context.base_dir.join(text).components().collect()),
        })
    }

    /// The value itself, or the file that it names if the key ends in `_file`.
    pub fn secret(&self) -> Result<Secret, Error> {
        if self.key.ends_with("_file") {
            return self.path().map(Secret::File);
        }
        let text = self.text().map_err(|error| {
            if self.is_one_variable() {
                error
            } else {
                error.without_variable_name()
            }
        })?;
        Ok(Secret::Value(text.trim_end_matches(['\r', '\n']).into()))
    }

    fn is_one_variable(&self) -> bool {
        let Value::Text(text) = &self.node.value else {
            return false;
        };
        text.trim()
            .strip_prefix("${")
            .and_then(|rest| rest.strip_suffix('}'))
            .is_some_and(is_word)
    }
}

/// Fills in `${NAME}` and `${NAME:-default}`; `$${` is a literal `${`. What is filled in is not
/// read again.
fn expand(text: &str, env: &dyn Fn(&str) -> Option<String>) -> Result<String, Error> {
    const MALFORMED: &str =
        "write ${NAME} or ${NAME:-default} for an environment variable, or $${ for a literal ${";
    let mut expanded = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${") {
        expanded.push_str(before);
        if before.ends_with('$') {
            expanded.push('{');
            rest = after;
            continue;
        }
        let (reference, after) = after.split_once('}').ok_or_else(|| Error::new(MALFORMED))?;
        let (name, default) = reference
            .split_once(":-")
            .map_or((reference, None), |(name, or)| (name, Some(or)));
        if !is_word(name) || default.is_some_and(|default| default.contains("${")) {
            return Err(Error::new(MALFORMED));
        }
        match (env(name), default) {
            (Some(value), _) if !value.is_empty() || default.is_none() => expanded.push_str(&value),
            (_, Some(default)) => expanded.push_str(default),
            (_, None) => return Err(Error::unset_variable(name)),
        }
        rest = after;
    }
    Ok(expanded + rest)
}

pub fn is_word(text: &str) -> bool {
    !text.is_empty()
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}
