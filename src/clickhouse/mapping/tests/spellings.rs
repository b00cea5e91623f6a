//! The box and the SQL that checks a user's expression are two readers of one set of rules.

use super::*;

const TYPES: [&str; 14] = [
    "UInt8",
    "Int64",
    "Int256",
    "Decimal(5, 2)",
    "Decimal(50, 20)",
    "Float32",
    "Float64",
    "Bool",
    "IPv4",
    "Date",
    "Date32",
    "DateTime('Europe/Berlin')",
    "DateTime64(3, 'America/New_York')",
    "DateTime64(9)",
];

fn digits(random: &mut fastrand::Rng, most: usize) -> String {
    (0..random.usize(1..=most))
        .map(|_| random.choice(*b"0012559").map_or('0', char::from))
        .collect()
}

fn spelling(random: &mut fastrand::Rng, kind: &str) -> String {
    let mut any = |choices: &[&'static str]| choices[random.usize(..choices.len())];
    if kind.starts_with("Date") && any(&["calendar", "calendar", "epoch"]) == "calendar" {
        let day = any(&[
            "2026-03-29",
            "2026/10/25",
            "2026-11-01",
            "2024-02-29",
            "2026-02-29",
            "1969-12-31",
            "2262-04-12",
        ]);
        let time = any(&[
            "T01:30",
            " 02:30:00",
            "t23:59:59.999999999",
            " 12:00:00,5",
            " 06:00:60",
        ]);
        return [
            day,
            time,
            any(&["", "", "Z", " UTC", "+05:30", "-0800", "+01", " CET"]),
        ]
        .concat();
    }
    let (sign, exponent) = (
        any(&["", "", "", "-", "+"]),
        any(&["", "", "", "e2", "E-1", "e+17"]),
    );
    let (is_long, has_fraction) = (
        kind.contains("64") || kind.starts_with("Date"),
        random.u8(..3) == 0,
    );
    match kind {
        "IPv4" => Vec::from_iter((0..4).map(|_| digits(random, 3))).join("."),
        "Bool" => digits(random, 1),
        _ => {
            let fraction = if has_fraction {
                format!(".{}", digits(random, 3))
            } else {
                String::new()
            };
            format!(
                "{sign}{}{fraction}{exponent}",
                digits(random, if is_long { 19 } else { 3 })
            )
        }
    }
}

#[test]
fn the_box_and_the_server_read_each_spelling_alike() {
    let (server, mut random) = (ClickHouse::started(), fastrand::Rng::with_seed(1));
    let (mut stored, mut refused) = (0, 0);
    for kind in TYPES {
        let texts = Vec::from_iter((0..12).map(|_| spelling(&mut random, kind)));
        let read = |source, payload: fn(&String) -> String| {
            let table = Table::create(
                &server,
                &format!("v {kind}"),
                &Columns::Mapped(vec![source]),
            );
            Vec::from_iter(texts.iter().map(|text| (text, table.show(&payload(text)))))
        };
        let on_the_box = read(path("v", &["v"]), |text| format!(r#"{{"v":"{text}"}}"#));
        assert_eq!(
            on_the_box,
            read(sql("v", "concat(payload, '')"), String::clone),
            "{kind}"
        );
        stored += on_the_box
            .iter()
            .filter(|(_, value)| value.is_some())
            .count();
        refused += on_the_box
            .iter()
            .filter(|(_, value)| value.is_none())
            .count();
    }
    assert!(
        stored > 40 && refused > 40,
        "{stored} were stored and {refused} refused"
    );
}
