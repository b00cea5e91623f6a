//! SQL that checks the result of a user's `sql` as the box checks a field: it is read exactly or
//! not at all.
//!
//! `label` is always SQL for the words that begin an error: `'column "x": '`.

use super::functions::{Functions, bind};
use crate::clickhouse::sql::string;
use crate::rows::ticks_of;
use crate::rows::types::{Scalar, Type};

const SECOND: i128 = 1_000_000_000;

/// Day and month in either order, or digits that could be a date as well as an epoch.
const AMBIGUOUS_TIME: &str =
    r"^(?:\d\d?[-/.]\d\d?[-/.]\d\d|(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d(?:\d{4}|\d{6})?$)";

/// SQL for the text that reads as the type's zero.
pub fn zero(scalar: &Scalar) -> String {
    string(match scalar {
        Scalar::String | Scalar::FixedString(_) => "",
        Scalar::Enum { members, .. } => &members[0].0,
        Scalar::Uuid => "00000000-0000-0000-0000-000000000000",
        Scalar::Ipv4 => "0.0.0.0",
        Scalar::Ipv6 => "::",
        _ => "0",
    })
}

/// Reads a scalar from its text.
pub fn text(
    functions: &mut Functions,
    kind: &Type,
    scalar: &Scalar,
    text: &str,
    label: &str,
) -> String {
    let name = kind.name.as_str();
    let article = if name.starts_with('I') { "an" } else { "a" };
    let mut cause = string(&format!("not {article} {name}"));
    let flag_as_number = "multiIf(t='true','1',t='false','0',t)";

    // What `v` is, whether it is good, and the value that it makes.
    let (parsed, good, value) = match scalar {
        Scalar::String => return text.to_owned(),
        Scalar::FixedString(bytes) => (
            "length(t)".into(),
            format!("v<={bytes}"),
            format!("toFixedString(left(t,{bytes}),{bytes})"),
        ),
        Scalar::Bool => (
            "indexOf(['false','0','true','1'],lower(t))".into(),
            "v>0".into(),
            "toBool(v>2)".into(),
        ),
        Scalar::Integer { .. } => {
            let value = format!("to{name}OrZero(v)");
            (
                functions.plain_number(flag_as_number),
                format!("toString({value})=v"),
                value,
            )
        }
        Scalar::Float { .. } => {
            let (value, digits) = (
                format!("to{name}OrZero(v)"),
                string(r"^[-+]?\d+\.?\d*(?:[eE][-+]?\d+)?$"),
            );
            let good = format!(
                "match(v,{digits}) AND ifNull(isFinite(to{name}OrNull(v)),0) \
                 OR match(v,'^(?i:nan|-?inf|-?infinity)$')"
            );
            (flag_as_number.into(), good, value)
        }
        Scalar::Decimal { precision, scale } => {
            let fits = format!(
                r"^-?(?:0|\d{{0,{}}})(?:\.\d{{0,{scale}}})?$",
                precision.saturating_sub(*scale)
            );
            let good = format!("(v!='.' AND match(v,{}))", string(&fits));
            let value = format!("CAST(if({good},v,'0'),{})", string(name));
            (functions.plain_number("t"), good, value)
        }
        Scalar::Enum { members, .. } => {
            cause = string("not in the Enum");
            let list = |item: fn(&(String, i16)) -> String| {
                members.iter().map(item).collect::<Vec<_>>().join(",")
            };
            let (names, numbers) = (
                list(|(name, _)| string(name)),
                list(|(_, number)| format!("'{number}'")),
            );
            let position = format!("(toInt32(greatest(v,1))-1)%{}+1", members.len());
            let value = format!("CAST([{names}][{position}],{})", string(name));
            (
                format!("indexOf([{names},{numbers}],t)"),
                "v>0".into(),
                value,
            )
        }
        Scalar::Uuid => {
            let good = "match(t,'^[[:xdigit:]]{8}(?:(?:-[[:xdigit:]]{4}){3}-|[[:xdigit:]]{12})[[:xdigit:]]{12}$')";
            ("toUUIDOrZero(t)".into(), good.into(), "v".into())
        }
        Scalar::Ipv4 | Scalar::Ipv6 => (
            format!("to{name}OrNull(t)"),
            "isNotNull(v)".into(),
            "assumeNotNull(v)".into(),
        ),
        Scalar::Date | Scalar::Date32 | Scalar::Time { .. } => {
            let ambiguous = format!("match(t,{})", string(AMBIGUOUS_TIME));
            let repeated = is_repeated(scalar);
            cause = format!(
                "multiIf({ambiguous},'ambiguous date (write it as YYYY-MM-DD)',isNull(v),'not a valid time',\
                 {repeated},'ambiguous time (the clocks go back over it, so add its offset)',{})",
                string(&format!("out of range for {name}"))
            );
            let (nanoseconds, in_range, value) = time(functions, scalar, name);
            (
                nanoseconds,
                format!("{in_range} AND NOT {ambiguous} AND NOT {repeated}"),
                value,
            )
        }
    };
    let refuse = functions.refuse(&format!("NOT ({good})"), &format!("concat(c,{cause})"), "t");
    let checked = format!(
        "if({refuse},defaultValueOfTypeName({}),{value})",
        string(name)
    );
    functions.call("t,c", &bind("v", &parsed, &checked), &[text, label])
}

/// Whether `t` names no zone, and the column's shows that time at another instant than `v` too.
fn is_repeated(scalar: &Scalar) -> String {
    let zone = match scalar {
        Scalar::Time { zone: None, .. } => String::new(),
        Scalar::Time {
            zone: Some(zone), ..
        } if zone != "UTC" => format!(",{}", string(zone)),
        _ => return "false".to_owned(),
    };
    let offset = |shift| {
        format!(
            "timeZoneOffset(toDateTime64(toInt64(intDiv(ifNull(v,0),{SECOND})){shift},0{zone}))"
        )
    };
    format!(
        "(match(t,'^[-/0-9]{{10}}[Tt ][0-9:.,]+$') AND arrayExists(d->{}-{}=d,[-3600,-1800,1800,3600]))",
        offset(""),
        offset("+d")
    )
}

/// The nanoseconds `v` that `t` names, whether the type can hold them, and the value that they
/// make.
fn time(functions: &mut Functions, scalar: &Scalar, name: &str) -> (String, String, String) {
    let (unit, ticks) = ticks_of(scalar);
    let (zone, storage) = match scalar {
        Scalar::Time {
            precision: Some(_),
            zone,
        } => (zone.as_deref(), "Int64"),
        Scalar::Time {
            precision: None,
            zone,
        } => (zone.as_deref(), "UInt32"),
        Scalar::Date32 => (Some("UTC"), "Int32"),
        _ => (Some("UTC"), "UInt16"),
    };
    let (first, last) = (ticks.start * unit, ticks.end * unit - 1);
    let in_range = format!("ifNull(v BETWEEN toInt128('{first}') AND toInt128('{last}'),0)");
    // Rounds down, before 1970 too, as dropping digits from the text would.
    let ticks = format!("assumeNotNull(intDiv(v-(v<0)*{},{unit}))", unit - 1);
    let value = match scalar {
        Scalar::Time { .. } => format!("reinterpret(to{storage}({ticks}),{})", string(name)),
        _ => format!("to{name}('1970-01-01')+to{storage}({ticks})"),
    };
    let mut nanoseconds = functions.nanoseconds("t", zone.map(string).as_deref());
    if !matches!(scalar, Scalar::Time { .. }) {
        let is_count = r"match(t,'^-?[0-9]{1,6}$')";
        nanoseconds = format!("{nanoseconds}*if({is_count},86400,1)");
    }
    (nanoseconds, in_range, value)
}
