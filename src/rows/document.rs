//! JSON as a flat list of its values. Numbers stay the text that they were written as.

use std::fmt::Write;

use jiter::{Jiter, Peek};

use super::{QUOTED_CHARS, Refusal, refusal};

const MAX_DEPTH: usize = 1024;
/// Keys count too.
const MAX_VALUES: usize = 2_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Null,
    Bool,
    Number,
    String,
    Array,
    Object,
}

/// An object's keys and values follow it in turn, and an array's elements follow the array.
#[derive(Clone, Copy)]
struct Node {
    kind: Kind,
    /// Its text is in [`Parser::unescaped`], and not in the payload.
    had_escapes: bool,
    start: u32,
    end: u32,
    /// The node after all that it holds.
    next: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flaw {
    /// From this byte on.
    NotJson(usize),
    TooDeep,
    TooManyValues,
}

impl From<jiter::JiterError> for Flaw {
    fn from(error: jiter::JiterError) -> Self {
        Self::NotJson(error.index)
    }
}

impl Flaw {
    pub fn explain(self, text: &str) -> Refusal {
        match self {
            // A quote of its beginning would not show the fault.
            Self::NotJson(at) if at > QUOTED_CHARS => {
                let around = &text[text.floor_char_boundary(at - QUOTED_CHARS / 4)..];
                refusal(&format!("payload: not JSON: near byte {at}"), around)
            }
            Self::NotJson(_) => refusal("payload: not JSON", text),
            Self::TooDeep => format!("payload: nested more than {MAX_DEPTH} deep"),
            Self::TooManyValues => {
                format!("payload: more than {MAX_VALUES} keys and values in one document")
            }
        }
    }
}

/// Keeps its memory from one document to the next.
#[derive(Default)]
pub struct Parser {
    nodes: Vec<Node>,
    unescaped: String,
    /// How many documents it has begun.
    documents: u64,
}

pub struct Document<'a> {
    text: &'a str,
    parser: &'a Parser,
}

#[derive(Clone, Copy)]
pub struct Value<'a> {
    document: &'a Document<'a>,
    at: usize,
}

/// Names a value among all that one [`Parser`] has read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Address {
    document: u64,
    at: usize,
}

impl Parser {
    pub fn parse<'a>(&'a mut self, text: &'a str) -> Result<Document<'a>, Flaw> {
        self.nodes.clear();
        self.unescaped.clear();
        self.documents += 1;
        let mut json = Jiter::new(text.as_bytes());
        let first = json.peek()?;
        self.value(text, &mut json, first, 0)?;
        json.finish()?;
        Ok(Document { text, parser: self })
    }

    fn value(
        &mut self,
        text: &str,
        json: &mut Jiter<'_>,
        first: Peek,
        depth: usize,
    ) -> Result<(), Flaw> {
        let (at, start) = (self.nodes.len(), json.current_index());
        if at >= MAX_VALUES {
            return Err(Flaw::TooManyValues);
        }
        let kind = match first {
            Peek::String => {
                return json
                    .known_str()
                    .map(|content| self.string(text, content))
                    .map_err(Flaw::from);
            }
            Peek::Null => json.known_null().map(|()| Kind::Null)?,
            Peek::True | Peek::False => json.known_bool(first).map(|_| Kind::Bool)?,
            Peek::Array => Kind::Array,
            Peek::Object => Kind::Object,
            _ => json.known_number_bytes(first).map(|_| Kind::Number)?,
        };
        self.push(kind, false, start, json.current_index());
        match kind {
            Kind::Array | Kind::Object if depth >= MAX_DEPTH => return Err(Flaw::TooDeep),
            Kind::Array => {
                let mut element = json.known_array()?;
                while let Some(first) = element {
                    self.value(text, json, first, depth + 1)?;
                    element = json.array_step()?;
                }
            }
            Kind::Object => {
                let mut key = json.known_object()?;
                while let Some(content) = key {
                    self.string(text, content);
                    let first = json.peek()?;
                    self.value(text, json, first, depth + 1)?;
                    key = json.next_key()?;
                }
            }
            _ => return Ok(()),
        }
        self.nodes[at].next = self.nodes.len() as u32;
        Ok(())
    }

    /// `content` is a part of `text`, unless the string had escapes.
    #[inline]
    fn string(&mut self, text: &str, content: &str) {
        if text.as_bytes().as_ptr_range().contains(&content.as_ptr()) {
            let start = content.as_ptr().addr() - text.as_ptr().addr();
            self.push(Kind::String, false, start, start + content.len());
        } else {
            let start = self.unescaped.len();
            self.unescaped.push_str(content);
            self.push(Kind::String, true, start, self.unescaped.len());
        }
    }

    #[inline]
    fn push(&mut self, kind: Kind, had_escapes: bool, start: usize, end: usize) {
        let next = self.nodes.len() as u32 + 1;
        self.nodes.push(Node {
            kind,
            had_escapes,
            start: start as u32,
            end: end as u32,
            next,
        });
    }
}

impl Document<'_> {
    pub fn root(&self) -> Value<'_> {
        Value {
            document: self,
            at: 0,
        }
    }
}

impl<'a> Value<'a> {
    fn node(self) -> Node {
        self.document.parser.nodes[self.at]
    }

    pub fn kind(self) -> Kind {
        self.node().kind
    }

    pub fn address(self) -> Address {
        Address {
            document: self.document.parser.documents,
            at: self.at,
        }
    }

    /// Another value of the same document.
    pub fn neighbour(self, address: Address) -> Self {
        Self {
            at: address.at,
            ..self
        }
    }

    /// The whole of its document, as it was written.
    pub fn document_text(self) -> &'a str {
        self.document.text
    }

    pub fn is_scalar(self) -> bool {
        !matches!(self.kind(), Kind::Array | Kind::Object)
    }

    /// A string's content, or another scalar as it was written. Empty for an array or an object.
    pub fn text(self) -> &'a str {
        let Node {
            had_escapes,
            start,
            end,
            ..
        } = self.node();
        let text = if had_escapes {
            &self.document.parser.unescaped
        } else {
            self.document.text
        };
        &text[start as usize..end as usize]
    }

    /// An array's elements, or an object's keys and values in turn.
    pub fn children(self) -> impl Iterator<Item = Self> + Clone {
        let (mut at, end) = (self.at + 1, self.node().next as usize);
        std::iter::from_fn(move || {
            let child = (at < end).then_some(Self { at, ..self })?;
            at = child.node().next as usize;
            Some(child)
        })
    }

    /// Of an object.
    pub fn members(self) -> impl Iterator<Item = (&'a str, Self)> + Clone {
        let mut children = self.children();
        std::iter::from_fn(move || Some((children.next()?.text(), children.next()?)))
    }

    /// Of an object. Where a key is repeated, the first counts.
    pub fn member(self, key: &str) -> Option<Self> {
        // Most of a conversion's time is spent here, so it reads the nodes directly.
        let Document { text, parser } = self.document;
        let (mut at, end) = (self.at + 1, self.node().next as usize);
        while let Some([name, value, ..]) = parser.nodes.get(at..end) {
            if (name.end - name.start) as usize == key.len() {
                let text = if name.had_escapes {
                    parser.unescaped.as_bytes()
                } else {
                    text.as_bytes()
                };
                if text[name.start as usize..]
                    .iter()
                    .zip(key.as_bytes())
                    .all(|(ours, theirs)| ours == theirs)
                {
                    return Some(Self { at: at + 1, ..self });
                }
            }
            at = value.next as usize;
        }
        None
    }

    /// A scalar's [`Self::text`], and anything else as JSON.
    #[inline]
    pub fn spelled(self) -> std::borrow::Cow<'a, str> {
        if self.is_scalar() {
            self.text().into()
        } else {
            self.json().into()
        }
    }

    /// About the length of [`Self::json`], found without reading any text.
    pub fn json_bytes(self) -> usize {
        match self.kind() {
            Kind::String => self.text().len() + 2,
            Kind::Array | Kind::Object => {
                1 + self
                    .children()
                    .map(|child| child.json_bytes() + 1)
                    .sum::<usize>()
            }
            _ => self.text().len(),
        }
    }

    /// With no space between its parts.
    pub fn json(self) -> String {
        let mut json = String::new();
        self.write_json(&mut json);
        json
    }

    /// The same, with each object's members in the order of their keys.
    pub fn sorted_json(self) -> String {
        match self.kind() {
            Kind::Array => format!(
                "[{}]",
                Vec::from_iter(self.children().map(Self::sorted_json)).join(",")
            ),
            Kind::Object => {
                let mut members = Vec::from_iter(self.members());
                members.sort_by_key(|(key, _)| *key);
                let mut json = String::from("{");
                for (index, (key, value)) in members.into_iter().enumerate() {
                    json.extend((index > 0).then_some(','));
                    write_string(&mut json, key);
                    json.extend([":", &value.sorted_json()]);
                }
                json + "}"
            }
            _ => self.json(),
        }
    }

    fn write_json(self, json: &mut String) {
        let (open, separators, close) = match self.kind() {
            Kind::String => return write_string(json, self.text()),
            Kind::Array => ('[', [',', ','], ']'),
            Kind::Object => ('{', [',', ':'], '}'),
            _ => return json.push_str(self.text()),
        };
        json.push(open);
        for (index, child) in self.children().enumerate() {
            json.extend((index > 0).then_some(separators[index % 2]));
            child.write_json(json);
        }
        json.push(close);
    }
}

/// With the escapes that ClickHouse's JSON functions write.
pub fn write_string(json: &mut String, text: &str) {
    json.push('"');
    for c in text.chars() {
        match c {
            '"' | '\\' => json.extend(['\\', c]),
            '\n' => json.push_str("\\n"),
            '\r' => json.push_str("\\r"),
            '\t' => json.push_str("\\t"),
            '\x08' => json.push_str("\\b"),
            '\x0c' => json.push_str("\\f"),
            '\0'..' ' | '\u{2028}' | '\u{2029}' => _ = write!(json, "\\u{:04X}", u32::from(c)),
            _ => json.push(c),
        }
    }
    json.push('"');
}
