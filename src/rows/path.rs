//! Where a row stands in its document, and finding a value from there.

use std::cell::Cell;

use super::document::{Address, Kind, Value};
use crate::config::EACH;

/// One row of a message.
pub struct Place<'p, 'a> {
    /// Counts the message's rows from 0.
    pub item: u32,
    /// The document, and then the value after each step of `decode.split`.
    pub levels: &'p [Level<'a>],
}

#[derive(Clone, Copy)]
pub struct Level<'a> {
    /// Means something only after a `*`.
    pub key: Key<'a>,
    pub value: Value<'a>,
}

#[derive(Clone, Copy)]
pub enum Key<'a> {
    Index(usize),
    Name(&'a str),
}

#[derive(Debug, Clone)]
pub struct Step {
    pub key: String,
    /// If the key is a number as an index is written.
    pub index: Option<usize>,
}

impl Step {
    pub fn new(key: &str) -> Self {
        Self {
            key: key.to_owned(),
            index: key
                .parse()
                .ok()
                .filter(|index: &usize| index.to_string() == key),
        }
    }

    pub fn fits(&self, value: Value<'_>) -> bool {
        value.kind() == Kind::Object || (value.kind() == Kind::Array && self.index.is_some())
    }

    /// `value` must fit.
    pub fn take<'a>(&self, value: Value<'a>) -> Option<Value<'a>> {
        if value.kind() == Kind::Object {
            value.member(&self.key)
        } else {
            value.children().nth(self.index?)
        }
    }
}

pub enum Found<'p, 'a> {
    /// It may be null.
    Value(Value<'a>),
    Nothing,
    /// These steps are left, and the first does not fit this value.
    WrongShape(Value<'a>, &'p [Step]),
}

#[derive(Debug, Clone)]
pub struct Path {
    /// Which of a place's levels it starts from.
    level: usize,
    steps: Vec<Step>,
    /// Where it last started, and where that ended with how many steps left. Many rows share what
    /// stands around them, and to search a wide object for each would take for ever.
    last: Cell<Option<(Address, Option<End>)>>,
}

type End = (Address, usize);

impl Path {
    fn from_level(level: usize, steps: Vec<Step>) -> Self {
        Self {
            level,
            steps,
            last: Cell::new(None),
        }
    }

    /// As far as `keys` begin like `split`, they lead to the row's own element.
    pub fn new(keys: &[String], split: &[String]) -> Self {
        let level = keys
            .iter()
            .zip(split)
            .take_while(|(ours, theirs)| ours == theirs)
            .count();
        Self::from_level(
            level,
            keys[level..].iter().map(|key| Step::new(key)).collect(),
        )
    }

    /// The paths that `by_name` tries: in the element, and then outward. A name with dots may be
    /// one key or several.
    pub fn by_name(name: &str, split: &[String]) -> Vec<Self> {
        let mut spellings = vec![vec![Step::new(name)]];
        spellings.extend(
            name.contains('.')
                .then(|| name.split('.').map(Step::new).collect()),
        );
        // The members of what is being split are other rows.
        let levels = (0..=split.len())
            .rev()
            .filter(|level| split.get(*level).is_none_or(|key| key != EACH));
        levels
            .flat_map(|level| {
                spellings
                    .iter()
                    .map(move |steps| Self::from_level(level, steps.clone()))
            })
            .collect()
    }

    pub fn find<'a>(&self, place: &Place<'_, 'a>) -> Found<'_, 'a> {
        let start = place.levels[self.level].value;
        if self.level + 1 == place.levels.len() {
            return follow(start, &self.steps);
        }
        let end = match self.last.get() {
            Some((from, end)) if from == start.address() => end,
            _ => match follow(start, &self.steps) {
                Found::Value(value) => Some((value.address(), 0)),
                Found::WrongShape(value, left) => Some((value.address(), left.len())),
                Found::Nothing => None,
            },
        };
        self.last.set(Some((start.address(), end)));
        match end {
            Some((address, 0)) => Found::Value(start.neighbour(address)),
            Some((address, left)) => Found::WrongShape(
                start.neighbour(address),
                &self.steps[self.steps.len() - left..],
            ),
            None => Found::Nothing,
        }
    }

    /// The path in full, as the config would have it.
    pub fn keys(&self, split: &[String]) -> Vec<String> {
        split[..self.level]
            .iter()
            .chain(self.steps.iter().map(|step| &step.key))
            .cloned()
            .collect()
    }
}

pub fn follow<'p, 'a>(mut value: Value<'a>, steps: &'p [Step]) -> Found<'p, 'a> {
    for (taken, step) in steps.iter().enumerate() {
        if !step.fits(value) {
            let is_null = value.kind() == Kind::Null;
            return if is_null {
                Found::Nothing
            } else {
                Found::WrongShape(value, &steps[taken..])
            };
        }
        let Some(next) = step.take(value) else {
            return Found::Nothing;
        };
        value = next;
    }
    Found::Value(value)
}
