//! A value of any type, written into a Native column.
//!
//! A column is one or more streams of bytes, which the block holds one after the other: whether
//! each value is null, where each array ends, and then the scalars themselves. [`Type::streams`]
//! says how many.

use spool_wal::put_string;

use super::document::{Kind, Value};
use super::path::{Found, Step, follow};
use super::scalar::{self, Clocks};
use super::types::{Scalar, Shape, Type};
use super::{Refusal, refusal};

const NULL_VARIANT: u8 = 255;

#[derive(Default)]
pub struct Stream {
    pub bytes: Vec<u8>,
    /// In a stream of arrays' ends, the last of those.
    pub elements: u64,
}

/// Where some streams stood, so that what was written since can be taken back.
#[derive(Default)]
pub struct Mark(Vec<(usize, u64)>);

impl Mark {
    pub fn set(&mut self, streams: &[Stream]) {
        self.0.clear();
        self.0.extend(
            streams
                .iter()
                .map(|stream| (stream.bytes.len(), stream.elements)),
        );
    }

    pub fn bytes_since(&self, streams: &[Stream]) -> usize {
        streams
            .iter()
            .zip(&self.0)
            .map(|(stream, (bytes, _))| stream.bytes.len() - bytes)
            .sum()
    }

    pub fn go_back(&self, streams: &mut [Stream]) {
        for (stream, (bytes, elements)) in streams.iter_mut().zip(&self.0) {
            stream.bytes.truncate(*bytes);
            stream.elements = *elements;
        }
    }
}

impl Stream {
    fn end_array(&mut self, elements: usize) {
        self.elements += elements as u64;
        self.bytes.extend(self.elements.to_le_bytes());
    }
}

/// Notes whether the value is null, if the type can be. Returns the streams that the value itself
/// goes into.
fn past_nulls<'s>(streams: &'s mut [Stream], kind: &Type, is_null: bool) -> &'s mut [Stream] {
    if kind.nullable {
        streams[0].bytes.push(is_null.into());
    }
    &mut streams[usize::from(kind.nullable)..]
}

/// NULL, or else the type's zero.
pub fn missing(streams: &mut [Stream], kind: &Type) {
    let mut streams = past_nulls(streams, kind, true);
    match &kind.shape {
        Shape::Scalar(scalar) => scalar::put_zero(&mut streams[0].bytes, scalar),
        Shape::Array(_) | Shape::Map(..) => streams[0].end_array(0),
        Shape::Tuple(elements) => elements
            .iter()
            .for_each(|(_, kind)| missing(next(&mut streams, kind), kind)),
        Shape::Json(_) => put_string(&mut streams[0].bytes, b"{}"),
        Shape::Variant(_) => streams[0].bytes.push(NULL_VARIANT),
    }
}

/// Takes the streams of `kind` from the front.
fn next<'s>(streams: &mut &'s mut [Stream], kind: &Type) -> &'s mut [Stream] {
    streams
        .split_off_mut(..kind.streams)
        .expect("a type has the streams of all its parts")
}

/// For text that is no part of a document.
pub fn text(
    streams: &mut [Stream],
    kind: &Type,
    text: &str,
    clocks: &Clocks,
) -> Result<(), Refusal> {
    let Shape::Scalar(scalar) = &kind.shape else {
        return Err(refusal(&format!("not a {}", kind.name), text));
    };
    scalar::put(
        &mut past_nulls(streams, kind, false)[0].bytes,
        kind,
        scalar,
        text,
        clocks,
    )
}

/// If it is refused, the streams are left with a part of it.
pub fn value(
    streams: &mut [Stream],
    kind: &Type,
    json: Option<Value<'_>>,
    clocks: &Clocks,
) -> Result<(), Refusal> {
    let Some(json) = json.filter(|json| json.kind() != Kind::Null) else {
        missing(streams, kind);
        return Ok(());
    };
    let mut streams = past_nulls(streams, kind, false);
    let demand = |is_so: bool, cause: &str| {
        if is_so {
            Ok(())
        } else {
            Err(refusal(cause, &json.json()))
        }
    };
    match &kind.shape {
        Shape::Scalar(scalar) => {
            scalar::put(&mut streams[0].bytes, kind, scalar, &json.spelled(), clocks)
        }
        Shape::Array(kind) => {
            demand(json.kind() == Kind::Array, "not an array")?;
            streams[0].end_array(json.children().count());
            json.children()
                .try_for_each(|json| element(&mut streams[1..], kind, json, clocks))
        }
        Shape::Map(key_kind, kind) => {
            demand(json.kind() == Kind::Object, "not an object")?;
            streams[0].end_array(json.members().count());
            let (keys, values) = streams[1..].split_at_mut(key_kind.streams);
            json.members().try_for_each(|(key, json)| {
                text(keys, key_kind, key, clocks)?;
                element(values, kind, json, clocks)
            })
        }
        Shape::Tuple(elements) if elements.iter().all(|(name, _)| name.is_some()) => {
            demand(json.kind() == Kind::Object, "not an object")?;
            elements.iter().try_for_each(|(name, kind)| {
                value(
                    next(&mut streams, kind),
                    kind,
                    name.as_ref().and_then(|name| json.member(name)),
                    clocks,
                )
            })
        }
        Shape::Tuple(elements) => {
            let fits = json.kind() == Kind::Array && json.children().count() == elements.len();
            demand(fits, &format!("not an array of {}", elements.len()))?;
            let mut pairs = elements.iter().zip(json.children());
            pairs.try_for_each(|((_, kind), json)| {
                element(next(&mut streams, kind), kind, json, clocks)
            })
        }
        Shape::Json(typed_paths) => {
            demand(json.kind() == Kind::Object, "not an object")?;
            put_string(&mut streams[0].bytes, json.json().as_bytes());
            typed_paths.iter().try_for_each(|(path, kind)| {
                value(&mut scratch(kind), kind, typed(json, path), clocks)
            })
        }
        Shape::Variant(kinds) => demand(
            variant(streams, kinds, json, clocks),
            &format!("not a {}", kind.name),
        ),
    }
}

pub fn scratch(kind: &Type) -> Vec<Stream> {
    std::iter::repeat_with(Stream::default)
        .take(kind.streams)
        .collect()
}

/// To a JSON column, `{"a.b": 1}` and `{"a": {"b": 1}}` are the same.
pub fn typed<'a>(object: Value<'a>, path: &str) -> Option<Value<'a>> {
    let member =
        |parent: Value<'a>, key| parent.member(key).filter(|_| parent.kind() == Kind::Object);
    path.split('.')
        .try_fold(object, member)
        .or_else(|| member(object, path))
}

/// An element of an array or a map has no default, so a null needs a type that holds one.
fn element(
    streams: &mut [Stream],
    kind: &Type,
    json: Value<'_>,
    clocks: &Clocks,
) -> Result<(), Refusal> {
    if json.kind() == Kind::Null && !kind.nullable && !matches!(kind.shape, Shape::Variant(_)) {
        return Err(refusal("its elements are not Nullable", "null"));
    }
    value(streams, kind, Some(json), clocks)
}

/// One array of a Nested column, from the value at `steps` in each object of `array`. An object
/// that lacks it still gets an element, or the arrays would fall out of step.
pub fn gathered(
    streams: &mut [Stream],
    element: &Type,
    array: Value<'_>,
    steps: &[Step],
    clocks: &Clocks,
) -> Result<(), Refusal> {
    streams[0].end_array(array.children().count());
    array
        .children()
        .try_for_each(|object| match follow(object, steps) {
            Found::Value(json) => value(&mut streams[1..], element, Some(json), clocks),
            Found::Nothing => value(&mut streams[1..], element, None, clocks),
            Found::WrongShape(json, _) => Err(refusal("not an object", &json.json())),
        })
}

/// Returns whether one of `kinds` takes it.
fn variant(streams: &mut [Stream], kinds: &[Type], json: Value<'_>, clocks: &Clocks) -> bool {
    let mut order = Vec::from_iter(0..kinds.len());
    order.sort_by_key(|index| rank(&kinds[*index], json.kind()));
    let mut mark = Mark::default();
    mark.set(streams);
    order.into_iter().any(|index| {
        let start = 1 + kinds[..index]
            .iter()
            .map(|kind| kind.streams)
            .sum::<usize>();
        streams[0].bytes.push(index as u8);
        let is_taken = value(&mut streams[start..], &kinds[index], Some(json), clocks).is_ok();
        if !is_taken {
            mark.go_back(streams);
        }
        is_taken
    })
}

/// A value goes to a type of its own sort if one holds it, the exact ones first. A String takes
/// what is left.
fn rank(kind: &Type, json: Kind) -> u8 {
    let Shape::Scalar(scalar) = &kind.shape else {
        return 0;
    };
    match (scalar, json) {
        (Scalar::String, Kind::String)
        | (Scalar::Bool, Kind::Bool)
        | (Scalar::Integer { .. }, Kind::Number) => 0,
        (Scalar::Decimal { .. }, Kind::Number) => 1,
        (Scalar::Float { bytes: 8 }, Kind::Number) => 2,
        (Scalar::Float { .. }, Kind::Number) => 3,
        (Scalar::String | Scalar::FixedString(_), _) => 5,
        _ => 4,
    }
}
