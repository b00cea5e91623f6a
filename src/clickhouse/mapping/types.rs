//! ClickHouse's type names, as `system.columns` spells them.

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Type {
    /// Without LowCardinality, Nullable or SimpleAggregateFunction around it.
    pub name: String,
    pub nullable: bool,
    pub shape: Shape,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Shape {
    Scalar(Scalar),
    Array(Box<Type>),
    Map(Scalar, Box<Type>, Box<Type>),
    /// Each element with its name, if it has one, quoted for SQL as a string.
    Tuple(Vec<(Option<String>, Type)>),
    /// Each typed path, quoted likewise.
    Json(Vec<(String, Type)>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Scalar {
    String,
    FixedString(u32),
    Bool,
    Integer,
    Float,
    Decimal {
        precision: u32,
        scale: u32,
    },
    /// Each name, still quoted, with its number.
    Enum(Vec<(String, i16)>),
    Uuid,
    Ip,
    Date,
    Date32,
    /// `DateTime` has no precision. The zone is still quoted.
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
        let shape = match (family, arguments.as_slice()) {
            ("LowCardinality", [inner]) | ("SimpleAggregateFunction", [_, inner]) => {
                return Self::parse(inner);
            }
            ("Nullable", [inner]) => return Some(Self { nullable: true, ..Self::parse(inner)? }),
            ("Array", [element]) => Shape::Array(Box::new(Self::parse(element)?)),
            ("Map", [key, value]) => {
                let key = Self::parse(key)?;
                let Shape::Scalar(scalar) = key.shape.clone() else { return None };
                Shape::Map(scalar, Box::new(key), Box::new(Self::parse(value)?))
            }
            ("Tuple", elements @ [_, ..]) => {
                Shape::Tuple(elements.iter().map(|element| tuple_element(element)).collect::<Option<_>>()?)
            }
            ("JSON", arguments) => {
                let paths = arguments.iter().filter(|argument| !argument.starts_with("SKIP "));
                let paths = paths.filter_map(|argument| tuple_element(argument));
                Shape::Json(paths.filter_map(|(path, kind)| Some((path?, kind))).collect())
            }
            (_, arguments) => Shape::Scalar(scalar(family, arguments)?),
        };
        Some(Self { name: name.to_owned(), nullable: false, shape })
    }

    pub fn is_string(&self) -> bool {
        self.shape == Shape::Scalar(Scalar::String)
    }
}

fn scalar(family: &str, arguments: &[&str]) -> Option<Scalar> {
    Some(match (family, arguments) {
        ("String", []) => Scalar::String,
        ("FixedString", [bytes]) => Scalar::FixedString(bytes.parse().ok()?),
        ("Bool", []) => Scalar::Bool,
        ("Int8" | "Int16" | "Int32" | "Int64" | "Int128" | "Int256", []) => Scalar::Integer,
        ("UInt8" | "UInt16" | "UInt32" | "UInt64" | "UInt128" | "UInt256", []) => Scalar::Integer,
        ("Float32" | "Float64", []) => Scalar::Float,
        ("Decimal", [precision, scale]) => {
            Scalar::Decimal { precision: precision.parse().ok()?, scale: scale.parse().ok()? }
        }
        ("Enum8" | "Enum16", members @ [_, ..]) => {
            let members = members.iter().map(|member| {
                let (name, number) = member.rsplit_once('=')?;
                Some((name.trim().to_owned(), number.trim().parse().ok()?))
            });
            Scalar::Enum(members.collect::<Option<_>>()?)
        }
        ("UUID", []) => Scalar::Uuid,
        ("IPv4" | "IPv6", []) => Scalar::Ip,
        ("Date", []) => Scalar::Date,
        ("Date32", []) => Scalar::Date32,
        ("DateTime", zone) => Scalar::Time { precision: None, zone: zone.first().map(|&zone| zone.into()) },
        ("DateTime64", [precision, zone @ ..]) => Scalar::Time {
            precision: Some(precision.parse().ok().filter(|&digits| digits <= 9)?),
            zone: zone.first().map(|&zone| zone.into()),
        },
        _ => return None,
    })
}

fn tuple_element(element: &str) -> Option<(Option<String>, Type)> {
    match split(element, ' ').as_slice() {
        [kind] => Some((None, Type::parse(kind)?)),
        // Backticks and quotes share their other escapes.
        [name, kind] => {
            let name = name.strip_prefix('`').and_then(|name| name.strip_suffix('`')).unwrap_or(name);
            Some((Some(format!("'{}'", name.replace('\'', "\\'"))), Type::parse(kind)?))
        }
        _ => None,
    }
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
