//! Which fields some messages have, and what those hold.

use std::collections::{BTreeSet, HashMap};

use super::document::{Kind, Value};
use super::number::Number;
use super::path::Place;
use super::time::{self, DAY};
use super::{Decoder, Refusal};
use crate::config::{Decode, EACH};

const MAX_PATHS: usize = 2000;
const MAX_DEPTH: usize = 8;
const MAX_DISTINCT: usize = 256;
/// No time is written longer. A field beside a split is met again for each row, so a long text must
/// not be read each time.
const MAX_TIME_BYTES: usize = 64;
/// A Float64 holds every whole number up to here.
const EXACT_IN_A_FLOAT: u128 = 1 << 53;

pub struct Survey {
    pub rows: u64,
    /// The messages that made no row.
    pub empty_messages: u64,
    pub refusals: Vec<Refusal>,
    /// In the order in which they were first met. The objects that hold them are among them.
    pub fields: Vec<Seen>,
    places: HashMap<Vec<String>, usize>,
}

/// Each count is of rows. A null counts as nothing.
#[derive(Debug, Default)]
pub struct Seen {
    pub path: Vec<String>,
    pub rows: u64,
    pub flags: u64,
    pub numbers: u64,
    pub strings: u64,
    pub objects: u64,
    /// Numbers with no fraction, and of those the ones that a Float64 would round.
    pub integers: u64,
    pub long_integers: u64,
    pub has_negative: bool,
    pub largest_integer: u128,
    /// Dates as text, those of them that name no zone, and epochs of this century.
    pub dates: u64,
    pub local_dates: u64,
    pub epochs: u64,
    /// Arrays of objects, and objects whose members each have a value. None is empty.
    pub batches: u64,
    /// Objects that hold only strings.
    pub labels: u64,
    /// Of its JSON, in all rows together.
    pub bytes: usize,
    pub distinct: BTreeSet<String>,
}

impl Survey {
    pub fn of<'a>(decode: &Decode, payloads: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let (refusals, fields, places) = Default::default();
        let mut survey = Self {
            rows: 0,
            empty_messages: 0,
            refusals,
            fields,
            places,
        };
        let mut decoder = Decoder::new(decode);
        for payload in payloads {
            let rows_before = survey.rows;
            let read = decoder.each_row(payload, &mut |place| {
                survey.add_row(place, &decode.split);
                Ok(())
            });
            survey.empty_messages += u64::from(read.is_ok() && survey.rows == rows_before);
            survey.refusals.extend(read.err());
        }
        survey
    }

    pub fn at(&self, path: &[String]) -> Option<&Seen> {
        self.places.get(path).map(|place| &self.fields[*place])
    }

    /// The row's element comes first, and then what stands around it.
    fn add_row(&mut self, place: &Place<'_, '_>, split: &[String]) {
        self.rows += 1;
        self.add(&mut split.to_vec(), place.levels[split.len()].value, 0);
        for (level, next_key) in split
            .iter()
            .enumerate()
            .rev()
            .filter(|(_, key)| *key != EACH)
        {
            let around = place.levels[level].value;
            if around.kind() == Kind::Object {
                self.add_members(&mut split[..level].to_vec(), around, 0, Some(next_key));
            }
        }
    }

    fn add(&mut self, path: &mut Vec<String>, value: Value<'_>, depth: usize) {
        if !self.places.contains_key(path) && self.fields.len() < MAX_PATHS {
            self.places.insert(path.clone(), self.fields.len());
            self.fields.push(Seen {
                path: path.clone(),
                ..Seen::default()
            });
        }
        let Some(&place) = self.places.get(path) else {
            return;
        };
        let is_walked = value.kind() == Kind::Object && depth < MAX_DEPTH;
        self.fields[place].add(value);
        self.fields[place].objects += u64::from(is_walked);
        if is_walked {
            self.add_members(path, value, depth, None);
        }
    }

    fn add_members(
        &mut self,
        path: &mut Vec<String>,
        object: Value<'_>,
        depth: usize,
        except: Option<&str>,
    ) {
        for (key, member) in object.members().filter(|(key, _)| Some(*key) != except) {
            path.push(key.to_owned());
            self.add(path, member, depth + 1);
            path.pop();
        }
    }

    /// The fields that would each be a column: none is a mere object, and none lies inside another.
    pub fn leaves(&self) -> Vec<&Seen> {
        let is_inside_leaf = |seen: &Seen| {
            (0..seen.path.len()).any(|end| self.at(&seen.path[..end]).is_some_and(Seen::is_leaf))
        };
        self.fields
            .iter()
            .filter(|seen| seen.is_leaf() && !is_inside_leaf(seen))
            .collect()
    }
}

impl Seen {
    pub fn key(&self) -> &str {
        self.path.last().map_or("", String::as_str)
    }

    /// Tags differ from one measurement to the next, so they stay together.
    pub fn is_tags(&self) -> bool {
        matches!(self.key(), "tags" | "labels") && self.rows > 0 && self.labels == self.rows
    }

    fn is_leaf(&self) -> bool {
        !self.path.is_empty() && (self.objects < self.rows || self.rows == 0 || self.is_tags())
    }

    fn add(&mut self, value: Value<'_>) {
        let is_object = |value: Value<'_>| value.kind() == Kind::Object;
        let is_reading = |value: Value<'_>| {
            is_object(value) && value.member("Value").or(value.member("value")).is_some()
        };
        let is_filled = value.children().next().is_some();
        match value.kind() {
            Kind::Null => return,
            Kind::Bool => self.flags += 1,
            Kind::Number => self.add_number(value.text()),
            Kind::String => self.add_string(value.text()),
            Kind::Array => self.batches += u64::from(is_filled && value.children().all(is_object)),
            Kind::Object => {
                self.batches +=
                    u64::from(is_filled && value.members().all(|(_, member)| is_reading(member)));
                self.labels += u64::from(
                    value
                        .members()
                        .all(|(_, member)| member.kind() == Kind::String),
                );
            }
        }
        self.rows += 1;
        self.bytes += value.json_bytes();
    }

    fn add_number(&mut self, text: &str) {
        self.numbers += 1;
        self.has_negative |= text.starts_with('-');
        if let Ok(magnitude) = text.trim_start_matches('-').parse::<u128>() {
            self.integers += 1;
            self.long_integers += u64::from(magnitude > EXACT_IN_A_FLOAT);
            self.largest_integer = self.largest_integer.max(magnitude);
        }
        self.add_time(text);
    }

    fn add_string(&mut self, text: &str) {
        self.strings += 1;
        if self.distinct.len() < MAX_DISTINCT {
            self.distinct.insert(text.chars().take(100).collect());
        }
        if text.len() <= MAX_TIME_BYTES {
            self.add_time(text);
        }
    }

    fn add_time(&mut self, text: &str) {
        let Ok(year) = time::instant(text, "UTC", None).map(|instant| 1970 + instant / (365 * DAY))
        else {
            return;
        };
        if Number::parse(text).is_some() {
            self.epochs += u64::from((2000..2100).contains(&year));
        } else {
            self.dates += u64::from((1901..2262).contains(&year));
            self.local_dates += u64::from(time::is_local(text));
        }
    }
}
