use super::*;

/// Calls `first_refused` as the flusher does.
fn screen(client: &Client, table: &Table, rows: &[Row<'_>]) -> Vec<(usize, String)> {
    let (mut refused, mut start) = (Vec::new(), 0);
    while start < rows.len() {
        let window = &rows[start..rows.len().min(start + 2000)];
        match client.first_refused(table, window).unwrap() {
            Some((index, words)) => {
                refused.push((start + index, words));
                start += index + 1;
            }
            None => start += window.len(),
        }
    }
    refused
}

#[test]
fn a_dry_run_refuses_just_the_rows_that_an_insert_refuses() {
    let server = server(&[user("writer", "", &["INSERT ON d.*"])]);
    server.query(
        "CREATE TABLE d.t (
            raw String,
            twice UInt16 MATERIALIZED n * 2,
            n UInt8 DEFAULT text,
            text String ALIAS raw,
            never Int8 ALIAS intDiv(1, n - 1),
            blank Nullable(String),
            INDEX i intDiv(1, n - 2) TYPE minmax GRANULARITY 1,
            CONSTRAINT `not three` CHECK twice != 6,
            CONSTRAINT unchecked ASSUME n != 7
        ) ENGINE = MergeTree PARTITION BY intDiv(1, n - 4) ORDER BY (n, intDiv(1, n - 5))
        TTL toDate('2100-01-01') + intDiv(1, n - 6)",
    );
    let writer = client(&server.url(), "t", "user: writer");
    let table = writer.describe().unwrap();
    let payloads = [
        "1",
        "2",
        "3",
        "4",
        "5",
        "6",
        "7",
        "x",
        "9",
        "while pushing to view v",
    ];
    let rows = rows(&payloads);
    let refused = screen(&writer, &table, &rows);
    assert_eq!(
        refused.iter().map(|(index, _)| *index).collect::<Vec<_>>(),
        [1, 2, 3, 4, 5, 7, 9]
    );
    assert_eq!(refused[0].1, "Division by zero");
    assert!(
        refused[1].1.contains("`not three` is violated"),
        "{refused:?}"
    );
    for (index, row) in rows.iter().enumerate() {
        let class = send(&writer, &table, index as u8, &[*row])
            .err()
            .map(|error| error.class);
        assert_eq!(
            class,
            refused
                .iter()
                .any(|(bad, _)| *bad == index)
                .then_some(Class::Row),
            "row {index}"
        );
    }

    // So many columns that the SQL travels in the body.
    let columns: String = (0..150).map(|n| format!("column_{n} UInt8, ")).collect();
    server.query(&format!(
        "CREATE TABLE d.wide ({columns} nats_headers Map(String, String)) {PLAIN}"
    ));
    let writer = client(&server.url(), "wide", "user: writer, columns: by_name");
    let table = writer.describe().unwrap();
    let rows = super::rows(&[r#"{"column_9":9}"#, r#"{"column_9":300}"#]);
    assert!(
        matches!(&screen(&writer, &table, &rows)[..], [(1, words)] if words.contains("column_9"))
    );
    for _ in 0..2 {
        send(&writer, &table, 1, &rows[..1]).unwrap();
    }
    assert_eq!(
        server.query("SELECT column_9, nats_headers['K'] FROM d.wide"),
        "9\tv"
    );
}

#[test]
fn bad_rows_are_found_however_they_are_spread() {
    let server = server(&[]);
    server.query(&format!(
        "CREATE TABLE d.t (raw String, n UInt8 MATERIALIZED toUInt8(raw)) {PLAIN}"
    ));
    let client = client(&server.url(), "t", "");
    let table = client.describe().unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for (count, one_in) in [(20, 1), (100, 4), (1000, 70), (10_000, 1500)] {
        let payloads: Vec<_> = (0..count)
            .map(|_| {
                if random.usize(..one_in) == 0 {
                    "x"
                } else {
                    "1"
                }
            })
            .collect();
        let found: Vec<_> = screen(&client, &table, &rows(&payloads))
            .into_iter()
            .map(|(index, _)| index)
            .collect();
        assert_eq!(
            found,
            (0..count)
                .filter(|&index| payloads[index] == "x")
                .collect::<Vec<_>>()
        );
    }
}

#[test]
fn only_a_rule_that_removes_rows_makes_them_past_their_time() {
    let server = server(&[]);
    server.query(
        "CREATE TABLE d.t (raw String, day Date MATERIALIZED toDate(raw)) ENGINE = MergeTree ORDER BY day
         TTL day + INTERVAL 1 DAY RECOMPRESS CODEC(ZSTD), day + INTERVAL 2 DAY DELETE WHERE toYear(day) != 2001",
    );
    let client = client(&server.url(), "t", "");
    let rows = rows(&["2000-01-01", "2100-01-01", "x", "2001-01-01", "2002-01-01"]);
    assert_eq!(
        client.past_ttl(&client.describe().unwrap(), &rows).unwrap(),
        [true, false, false, false, true]
    );
}
