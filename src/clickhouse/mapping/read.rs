//! SQL that reads a value of one type, exactly or not at all.
//!
//! `label` is always SQL for the words that begin an error: `'column "x": '`.

use super::functions::{Functions, bind};
use super::types::{Scalar, Shape, Type};
use crate::clickhouse::sql::string;

const SECOND: i128 = 1_000_000_000;
const DAY: i128 = 86_400 * SECOND;
/// The days from 1900 to 2299, which Date32 and DateTime64 hold on every server that we support.
const WIDE_DAYS: std::ops::Range<i128> = -25_567..120_530;

/// Day and month in either order, or digits that could be a date as well as an epoch.
const AMBIGUOUS_TIME: &str =
    r"^(?:\d\d?[-/.]\d\d?[-/.]\d\d|(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d(?:\d{4}|\d{6})?$)";

/// Whether a result of `JSONExtractRaw` is no value.
pub fn is_missing(json: &str) -> String {
    format!("{json} IN ('','null')")
}

/// Reads a JSON value. A missing one gives NULL or the type's zero.
pub fn json(functions: &mut Functions, kind: &Type, json: &str, label: &str) -> String {
    let missing = is_missing("j");
    let value = match &kind.shape {
        Shape::Scalar(Scalar::String) => format!("if({missing},'',{})", functions.text("j")),
        Shape::Scalar(scalar) => {
            let text_or_zero = format!("if({missing},{},{})", zero(kind, scalar), functions.text("j"));
            bind("t", &text_or_zero, &text(functions, kind, scalar, "t", "c"))
        }
        Shape::Array(element) => {
            let elements = format!("JSONExtractArrayRaw({})", opening(functions, "[", "not an array"));
            format!("arrayMap(e->{},{elements})", member(functions, element, "e"))
        }
        Shape::Map(key_scalar, key, value) => {
            let pairs = format!("JSONExtractKeysAndValuesRaw({})", opening(functions, "{", "not an object"));
            let (key, value) =
                (text(functions, key, key_scalar, "e.1", "c"), member(functions, value, "e.2"));
            format!("CAST(arrayMap(e->({key},{value}),{pairs}),{})", string(&kind.name))
        }
        Shape::Tuple(elements) => tuple(functions, kind, elements),
        Shape::Json(typed_paths) => object(functions, kind, typed_paths),
    };
    let body = if kind.nullable { format!("if({missing},NULL,{value})") } else { value };
    functions.call("j,c", &body, &[json, label])
}

/// `j`, refused where `bad` holds.
fn unless(functions: &mut Functions, bad: &str, cause: &str) -> String {
    let value = functions.unmark("j");
    let bad = format!("NOT {} AND {bad}", is_missing("j"));
    format!("if({},'',j)", functions.refuse(&bad, &format!("concat(c,{})", string(cause)), &value))
}

fn opening(functions: &mut Functions, bracket: &str, cause: &str) -> String {
    unless(functions, &format!("NOT startsWith(j,'{bracket}')"), cause)
}

/// An element of an array or a map. It has no default, so a null needs a Nullable.
fn member(functions: &mut Functions, kind: &Type, element: &str) -> String {
    if kind.nullable {
        return json(functions, kind, element, "c");
    }
    let refuse =
        functions.refuse(&format!("{element}='null'"), "concat(c,'its elements are not Nullable')", "'null'");
    bind("n", &format!("if({refuse},'',{element})"), &json(functions, kind, "n", "c"))
}

/// ClickHouse reads a JSON column by its own lax rules, so each typed path must come out as we would read it.
fn object(functions: &mut Functions, kind: &Type, typed_paths: &[(String, Type)]) -> String {
    let checked = opening(functions, "{", "not an object");
    let object =
        format!("CAST(if({},'{{}}',{}),{})", is_missing("j"), functions.unmark(&checked), string(&kind.name));
    if typed_paths.is_empty() {
        return object;
    }
    let refusals = typed_paths.iter().map(|(path, kind)| {
        let field = format!("JSONExtractRaw(j,{})", path.replace('.', "','"));
        let field = format!("if({field}='',JSONExtractRaw(j,{path}),{field})");
        let (ours, theirs) = (json(functions, kind, "p", "c"), format!("getSubcolumn(o,{path})"));
        let differs =
            format!("NOT {} AND toString(tuple({ours}))!=toString(tuple({theirs}))", is_missing("p"));
        let (cause, value) =
            (format!("concat(c,'ClickHouse would misread the path ',{path})"), functions.unmark("p"));
        bind("p", &field, &functions.refuse(&differs, &cause, &value))
    });
    bind("o", &object, &format!("[o][1+{}]", refusals.collect::<Vec<_>>().join("+")))
}

/// A named tuple reads an object; any other, an array of its length.
fn tuple(functions: &mut Functions, kind: &Type, elements: &[(Option<String>, Type)]) -> String {
    let count = elements.len();
    let checked = if elements.iter().all(|(name, _)| name.is_some()) {
        opening(functions, "{", "not an object")
    } else {
        let bad = format!("NOT (startsWith(j,'[') AND JSONLength(j)={count})");
        unless(functions, &bad, &format!("not an array of {count}"))
    };
    let values = elements.iter().zip(1..).map(|((name, element), position)| match name {
        Some(name) => json(functions, element, &format!("JSONExtractRaw(o,{name})"), "c"),
        None => member(functions, element, &format!("JSONExtractRaw(o,{position})")),
    });
    let values = values.collect::<Vec<_>>().join(",");
    bind("o", &checked, &format!("CAST(tuple({values}),{})", string(&kind.name)))
}

/// SQL for the text that reads as the type's zero.
pub fn zero<'a>(kind: &Type, scalar: &'a Scalar) -> &'a str {
    match scalar {
        Scalar::String | Scalar::FixedString(_) => "''",
        Scalar::Enum(members) => members.first().map_or("''", |(name, _)| name),
        Scalar::Uuid => "'00000000-0000-0000-0000-000000000000'",
        Scalar::Ip if kind.name == "IPv4" => "'0.0.0.0'",
        Scalar::Ip => "'::'",
        _ => "'0'",
    }
}

/// Reads a scalar from its text.
pub fn text(functions: &mut Functions, kind: &Type, scalar: &Scalar, text: &str, label: &str) -> String {
    let name = kind.name.as_str();
    let article = if name.starts_with('I') { "an" } else { "a" };
    let mut cause = string(&format!("not {article} {name}"));
    let flag_as_number = "multiIf(t='true','1',t='false','0',t)";

    // What `v` is, whether it is good, and the value that it makes.
    let (parsed, good, value) = match scalar {
        Scalar::String => return text.to_owned(),
        Scalar::FixedString(bytes) => {
            ("length(t)".into(), format!("v<={bytes}"), format!("toFixedString(left(t,{bytes}),{bytes})"))
        }
        Scalar::Bool => {
            ("indexOf(['false','0','true','1'],lower(t))".into(), "v>0".into(), "toBool(v>2)".into())
        }
        Scalar::Integer => {
            let value = format!("to{name}OrZero(v)");
            (functions.plain_number(flag_as_number), format!("toString({value})=v"), value)
        }
        Scalar::Float => {
            let (value, digits) =
                (format!("to{name}OrZero(v)"), string(r"^[-+]?\d+\.?\d*(?:[eE][-+]?\d+)?$"));
            let good = format!(
                "match(v,{digits}) AND ifNull(isFinite(to{name}OrNull(v)),0) \
                 OR match(v,'^(?i:nan|-?inf|-?infinity)$')"
            );
            (flag_as_number.into(), good, value)
        }
        Scalar::Decimal { precision, scale } => {
            let fits =
                format!(r"^-?(?:0|\d{{0,{}}})(?:\.\d{{0,{scale}}})?$", precision.saturating_sub(*scale));
            let good = format!("(v!='.' AND match(v,{}))", string(&fits));
            let value = format!("CAST(if({good},v,'0'),{})", string(name));
            (functions.plain_number("t"), good, value)
        }
        Scalar::Enum(members) => {
            cause = string("not in the Enum");
            let list =
                |item: fn(&(String, i16)) -> String| members.iter().map(item).collect::<Vec<_>>().join(",");
            let (names, numbers) =
                (list(|(name, _)| name.clone()), list(|(_, number)| format!("'{number}'")));
            let position = format!("(toInt32(greatest(v,1))-1)%{}+1", members.len());
            let value = format!("CAST([{names}][{position}],{})", string(name));
            (format!("indexOf([{names},{numbers}],t)"), "v>0".into(), value)
        }
        Scalar::Uuid => {
            let good =
                "match(t,'^[[:xdigit:]]{8}(?:(?:-[[:xdigit:]]{4}){3}-|[[:xdigit:]]{12})[[:xdigit:]]{12}$')";
            ("toUUIDOrZero(t)".into(), good.into(), "v".into())
        }
        Scalar::Ip => (format!("to{name}OrNull(t)"), "isNotNull(v)".into(), "assumeNotNull(v)".into()),
        Scalar::Date | Scalar::Date32 | Scalar::Time { .. } => {
            let ambiguous = format!("match(t,{})", string(AMBIGUOUS_TIME));
            let repeated = is_repeated(scalar);
            cause = format!(
                "multiIf({ambiguous},'ambiguous date (write it as YYYY-MM-DD)',isNull(v),'not a valid time',\
                 {repeated},'ambiguous time (the clocks go back over it, so add its offset)',{})",
                string(&format!("out of range for {name}"))
            );
            let (nanoseconds, in_range, value) = time(functions, scalar, name);
            (nanoseconds, format!("{in_range} AND NOT {ambiguous} AND NOT {repeated}"), value)
        }
    };
    let refuse = functions.refuse(&format!("NOT ({good})"), &format!("concat(c,{cause})"), "t");
    let checked = format!("if({refuse},defaultValueOfTypeName({}),{value})", string(name));
    functions.call("t,c", &bind("v", &parsed, &checked), &[text, label])
}

/// Whether `t` names no zone, and the column's shows that time at another instant than `v` too.
fn is_repeated(scalar: &Scalar) -> String {
    let zone = match scalar {
        Scalar::Time { zone: None, .. } => String::new(),
        Scalar::Time { zone: Some(zone), .. } if zone != "'UTC'" => format!(",{zone}"),
        _ => return "false".to_owned(),
    };
    let offset =
        |shift| format!("timeZoneOffset(toDateTime64(toInt64(intDiv(ifNull(v,0),{SECOND})){shift},0{zone}))");
    format!(
        "(match(t,'^[-/0-9]{{10}}[Tt ][0-9:.,]+$') AND arrayExists(d->{}-{}=d,[-3600,-1800,1800,3600]))",
        offset(""),
        offset("+d")
    )
}

/// The nanoseconds `v` that `t` names, whether the type can hold them, and the value that they make.
fn time(functions: &mut Functions, scalar: &Scalar, name: &str) -> (String, String, String) {
    let (unit, ticks, zone, storage) = match scalar {
        Scalar::Time { precision: Some(precision), zone } => {
            let unit = SECOND / 10_i128.pow(*precision);
            let end = (WIDE_DAYS.end * DAY / unit).min(i128::from(i64::MAX) + 1);
            (unit, WIDE_DAYS.start * DAY / unit..end, zone.as_deref(), "Int64")
        }
        Scalar::Time { precision: None, zone } => (SECOND, 0..1 << 32, zone.as_deref(), "UInt32"),
        Scalar::Date32 => (DAY, WIDE_DAYS, Some("'UTC'"), "Int32"),
        _ => (DAY, 0..1 << 16, Some("'UTC'"), "UInt16"),
    };
    let (first, last) = (ticks.start * unit, ticks.end * unit - 1);
    let in_range = format!("ifNull(v BETWEEN toInt128('{first}') AND toInt128('{last}'),0)");
    // Rounds down, before 1970 too, as dropping digits from the text would.
    let ticks = format!("assumeNotNull(intDiv(v-(v<0)*{},{unit}))", unit - 1);
    let value = match scalar {
        Scalar::Time { .. } => format!("reinterpret(to{storage}({ticks}),{})", string(name)),
        _ => format!("to{name}('1970-01-01')+to{storage}({ticks})"),
    };
    (functions.nanoseconds("t", zone), in_range, value)
}
