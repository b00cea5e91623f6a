//! ClickHouse's type names, as `system.columns` spells them.

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Type {
    /// Without LowCardinality, Nullable or SimpleAggregateFunction around it.
    pub name: String,
    /// The plainest type that holds the same values, which is what a block carries. JSON travels as
    /// a String.
    pub wire_name: String,
    pub nullable: bool,
    pub shape: Shape,
    /// How many runs of bytes a Native column of it has.
    pub streams: usize,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Shape {
    Scalar(Scalar),
    Array(Box<Type>),
    Map(Box<Type>, Box<Type>),
    /// Each element with its name, if it has one.
    Tuple(Vec<(Option<String>, Type)>),
    /// Its typed paths.
    Json(Vec<(String, Type)>),
    Variant(Vec<Type>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Scalar {
    String,
    FixedString(u32),
    Bool,
    Integer {
        is_signed: bool,
        bytes: usize,
    },
    Float {
        bytes: usize,
    },
    Decimal {
        precision: u32,
        scale: u32,
    },
    /// It has at least one member.
    Enum {
        members: Vec<(String, i16)>,
        bytes: usize,
    },
    Uuid,
    Ipv4,
    Ipv6,
    Date,
    Date32,
    /// `DateTime` has no precision.
    Time {
        precision: Option<u32>,
        zone: Option<String>,
    },
}

impl Type {
    /// `None` for a type that JSON cannot be read into.
    pub fn parse(name: &str) -> Option<Self> {
        let name = name.trim();
        let (family, arguments) = match name.split_once('(') {
            Some((family, rest)) => (family, split(rest.strip_suffix(')')?, ',')),
            None => (name, Vec::new()),
        };
        let alias_of = |other: &str| {
            Some(Self {
                name: name.to_owned(),
                ..Self::parse(other)?
            })
        };
        let (shape, wire_name) = match (family, arguments.as_slice()) {
            ("LowCardinality", [inner]) | ("SimpleAggregateFunction", [_, inner]) => {
                return Self::parse(inner);
            }
            ("Nullable", [inner]) => {
                let inner = Self::parse(inner).filter(|inner| !inner.nullable)?;
                let wire_name = format!("Nullable({})", inner.wire_name);
                return Some(Self {
                    nullable: true,
                    wire_name,
                    streams: inner.streams + 1,
                    ..inner
                });
            }
            ("Point", []) => return alias_of("Tuple(Float64, Float64)"),
            ("Ring" | "LineString", []) => return alias_of("Array(Point)"),
            ("Polygon" | "MultiLineString", []) => return alias_of("Array(Ring)"),
            ("MultiPolygon", []) => return alias_of("Array(Polygon)"),
            ("Nested", elements) => {
                return alias_of(&format!("Array(Tuple({}))", elements.join(", ")));
            }
            ("Array", [element]) => {
                let element = Self::parse(element)?;
                let wire_name = format!("Array({})", element.wire_name);
                (Shape::Array(Box::new(element)), wire_name)
            }
            ("Map", [key, value]) => {
                let key = Self::parse(key).filter(|key| matches!(key.shape, Shape::Scalar(_)))?;
                let value = Self::parse(value)?;
                let wire_name = format!("Map({}, {})", key.wire_name, value.wire_name);
                (Shape::Map(Box::new(key), Box::new(value)), wire_name)
            }
            ("Tuple", elements @ [_, ..]) => tuple(elements)?,
            ("JSON", arguments) => {
                let paths = arguments
                    .iter()
                    .filter(|argument| !argument.starts_with("SKIP "));
                let paths = paths.filter_map(|argument| named_type(argument));
                let paths = paths.filter_map(|(path, kind)| Some((unquote(path?), kind)));
                (Shape::Json(paths.collect()), "String".to_owned())
            }
            // The server tells its members apart by their very names, so none can travel as a
            // plainer type.
            ("Variant", members @ [_, ..]) => {
                let member = |name: &&str| Self::parse(name).filter(|kind| kind.wire_name == *name);
                (
                    Shape::Variant(members.iter().map(member).collect::<Option<_>>()?),
                    name.to_owned(),
                )
            }
            (_, arguments) => (Shape::Scalar(scalar(family, arguments)?), name.to_owned()),
        };
        let own_streams = usize::from(!matches!(shape, Shape::Tuple(_)));
        let streams = own_streams + shape.parts().iter().map(|part| part.streams).sum::<usize>();
        Some(Self {
            name: name.to_owned(),
            wire_name,
            nullable: false,
            shape,
            streams,
        })
    }

    pub fn is_string(&self) -> bool {
        self.shape == Shape::Scalar(Scalar::String)
    }

    /// Whether it takes a CAST to make it from [`Self::wire_name`].
    pub fn holds_json(&self) -> bool {
        matches!(self.shape, Shape::Json(_)) || self.shape.parts().into_iter().any(Self::holds_json)
    }

    /// What stands before a Native column's streams. Each Variant says there that it gives a byte
    /// to each row.
    pub fn prefix(&self) -> Vec<u8> {
        let own = if matches!(self.shape, Shape::Variant(_)) {
            vec![0; 8]
        } else {
            Vec::new()
        };
        own.into_iter()
            .chain(self.shape.parts().into_iter().flat_map(Self::prefix))
            .collect()
    }
}

impl Shape {
    /// Those that have streams of their own.
    fn parts(&self) -> Vec<&Type> {
        match self {
            Self::Scalar(_) | Self::Json(_) => Vec::new(),
            Self::Array(element) => vec![element],
            Self::Map(key, value) => vec![key, value],
            Self::Tuple(elements) => elements.iter().map(|(_, kind)| kind).collect(),
            Self::Variant(members) => members.iter().collect(),
        }
    }
}

impl Scalar {
    /// Of one value, or of an empty String.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Integer { bytes, .. } | Self::Float { bytes } | Self::Enum { bytes, .. } => {
                *bytes
            }
            Self::FixedString(bytes) => *bytes as usize,
            Self::String | Self::Bool => 1,
            Self::Date => 2,
            Self::Ipv4
            | Self::Date32
            | Self::Time {
                precision: None, ..
            }
            | Self::Decimal {
                precision: ..=9, ..
            } => 4,
            Self::Time { .. }
            | Self::Decimal {
                precision: ..=18, ..
            } => 8,
            Self::Uuid
            | Self::Ipv6
            | Self::Decimal {
                precision: ..=38, ..
            } => 16,
            Self::Decimal { .. } => 32,
        }
    }
}

fn scalar(family: &str, arguments: &[&str]) -> Option<Scalar> {
    let bytes = || {
        family
            .trim_start_matches(char::is_alphabetic)
            .parse::<usize>()
            .ok()
            .map(|bits| bits / 8)
    };
    Some(match (family, arguments) {
        ("String", []) => Scalar::String,
        ("FixedString", [bytes]) => Scalar::FixedString(bytes.parse().ok()?),
        ("Bool", []) => Scalar::Bool,
        ("Int8" | "Int16" | "Int32" | "Int64" | "Int128" | "Int256", []) => Scalar::Integer {
            is_signed: true,
            bytes: bytes()?,
        },
        ("UInt8" | "UInt16" | "UInt32" | "UInt64" | "UInt128" | "UInt256", []) => Scalar::Integer {
            is_signed: false,
            bytes: bytes()?,
        },
        ("Float32" | "Float64", []) => Scalar::Float { bytes: bytes()? },
        ("Decimal", [precision, scale]) => Scalar::Decimal {
            precision: precision.parse().ok()?,
            scale: scale.parse().ok()?,
        },
        ("Enum8" | "Enum16", members @ [_, ..]) => {
            let members = members.iter().map(|member| {
                let (name, number) = member.rsplit_once('=')?;
                Some((unquote(name.trim()), number.trim().parse().ok()?))
            });
            Scalar::Enum {
                members: members.collect::<Option<_>>()?,
                bytes: bytes()?,
            }
        }
        ("UUID", []) => Scalar::Uuid,
        ("IPv4", []) => Scalar::Ipv4,
        ("IPv6", []) => Scalar::Ipv6,
        ("Date", []) => Scalar::Date,
        ("Date32", []) => Scalar::Date32,
        ("DateTime", zone) => Scalar::Time {
            precision: None,
            zone: zone.first().map(|zone| unquote(zone)),
        },
        ("DateTime64", [precision, zone @ ..]) => Scalar::Time {
            precision: Some(precision.parse().ok().filter(|&digits| digits <= 9)?),
            zone: zone.first().map(|zone| unquote(zone)),
        },
        _ => return None,
    })
}

fn tuple(elements: &[&str]) -> Option<(Shape, String)> {
    let elements: Vec<_> = elements
        .iter()
        .map(|element| named_type(element))
        .collect::<Option<_>>()?;
    let on_wire = elements.iter().map(|(name, kind)| match name {
        Some(name) => format!("{name} {}", kind.wire_name),
        None => kind.wire_name.clone(),
    });
    let wire_name = format!("Tuple({})", on_wire.collect::<Vec<_>>().join(", "));
    Some((
        Shape::Tuple(
            elements
                .into_iter()
                .map(|(name, kind)| (name.map(unquote), kind))
                .collect(),
        ),
        wire_name,
    ))
}

/// A type, after a name that may be left out.
fn named_type(text: &str) -> Option<(Option<&str>, Type)> {
    match split(text, ' ').as_slice() {
        [kind] => Some((None, Type::parse(kind)?)),
        [name, kind] => Some((Some(name), Type::parse(kind)?)),
        _ => None,
    }
}

/// The text of a name or of a string literal.
pub fn unquote(token: &str) -> String {
    let inner = ['\'', '`', '"']
        .iter()
        .find_map(|&mark| token.strip_prefix(mark)?.strip_suffix(mark));
    let Some(inner) = inner else {
        return token.to_owned();
    };
    let (mut text, mut chars) = (String::new(), inner.chars());
    while let Some(c) = chars.next() {
        text.push(match if c == '\\' { chars.next() } else { None } {
            None => c,
            Some('n') => '\n',
            Some('t') => '\t',
            Some('r') => '\r',
            Some('0') => '\0',
            Some('b') => '\x08',
            Some('f') => '\x0c',
            Some(escaped) => escaped,
        });
    }
    text
}

/// Splits at each `separator` that is outside quotes and brackets.
fn split(text: &str, separator: char) -> Vec<&str> {
    let (mut parts, mut start, mut depth, mut quote) = (Vec::new(), 0, 0, None);
    let mut chars = text.char_indices();
    while let Some((at, c)) = chars.next() {
        match (quote, c) {
            (Some(_), '\\') => _ = chars.next(),
            (Some(mark), _) if c == mark => quote = None,
            (None, '\'' | '`') => quote = Some(c),
            (None, '(') => depth += 1,
            (None, ')') => depth -= 1,
            (None, _) if c == separator && depth == 0 => {
                parts.push(text[start..at].trim());
                start = at + 1;
            }
            _ => {}
        }
    }
    parts.push(text[start..].trim());
    parts
}
