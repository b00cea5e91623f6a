use spool_rig::{Proxy, wait_until};

use super::*;

#[test]
fn a_look_counts_our_rows_and_no_others() {
    let server = server(&[]);
    server.query(&format!(
        "CREATE TABLE d.t (raw LowCardinality(String), {IDENTITY}) {PLAIN}"
    ));
    let proxy = Proxy::before(&server);
    let client = client(&proxy.url(), "t", "");
    let table = client.describe().unwrap();
    let store = |token, identities: &[Identity]| {
        let rows: Vec<_> = identities
            .iter()
            .map(|&identity| row(identity, b"x"))
            .collect();
        send(&client, &table, token, &rows).unwrap();
    };
    let look = |identities: &[Identity]| {
        let sought: Vec<_> = identities
            .iter()
            .map(|&identity| row(identity, b"x").into())
            .collect();
        let look = || {
            let before = proxy.traffic().bytes;
            let counts = client.count_identities(&table.statement, &sought, None)?;
            Ok((counts, proxy.traffic().bytes - before))
        };
        once_the_id_is_free(look).unwrap()
    };

    let ours: Vec<Identity> = (1..=200_000).map(identity).collect();
    let (none, none_bytes) = look(&ours);
    store(1, &ours);
    let (all, all_bytes) = look(&ours);
    assert!(none == [0; 200_000] && all == [1; 200_000]);
    assert!(
        none_bytes.max(all_bytes) < 12_000,
        "{none_bytes} and {all_bytes} bytes"
    );

    // Another box has the same sequences at nearly the same times, and one of our rows is gone.
    let theirs: Vec<_> = ours
        .iter()
        .map(|id| Identity {
            timestamp_ns: id.timestamp_ns + 1,
            ..*id
        })
        .collect();
    store(2, &theirs);
    store(3, &ours[6..7]);
    server.query("DELETE FROM d.t WHERE nats_sequence = 100000");
    let mut expected = vec![1; 200_000];
    (expected[6], expected[99_999]) = (2, 0);
    assert!(look(&ours).0 == expected);

    assert!(
        !client
            .has_rows_without_identity(&table.statement, None)
            .unwrap()
    );
    server.query("INSERT INTO d.t (raw) VALUES ('older than its columns')");
    assert!(
        client
            .has_rows_without_identity(&table.statement, None)
            .unwrap()
    );

    // A stream that lost power uses its sequences again, with a clock that says 1970.
    let odd =
        [(5, 0), (5, 7), (u64::MAX, -1), (0, 1), (5, 0), (6, 1)].map(|(sequence, timestamp_ns)| {
            Identity {
                sequence: Sequence(sequence),
                timestamp_ns,
            }
        });
    store(4, &odd[..4]);
    assert_eq!(look(&odd).0, [1, 1, 1, 1, 1, 0]);
    assert_eq!(look(&[]).0, [0; 0]);

    send(&client, &table, 5, &rows(&[&b""[..], b"\xff\n", b"\xff\n"])).unwrap();
    let hashes = [&b"\xff\n"[..], b"absent", b""].map(payload_hash);
    assert_eq!(
        client
            .count_payloads(&table.statement, &hashes, Among::AllRows, None)
            .unwrap(),
        [2, 0, 1]
    );
}

#[test]
fn a_row_of_another_stream_is_not_ours_and_one_from_before_the_tiebreaker_is() {
    let grants = [
        "INSERT ON d.*",
        "SELECT(nats_sequence, nats_timestamp, nats_stream) ON d.t",
    ];
    let server = server(&[
        user("narrow", "", &grants),
        user(
            "narrower",
            "",
            &[
                "INSERT ON d.*",
                "SELECT(nats_sequence, nats_timestamp) ON d.t",
            ],
        ),
    ]);
    let ours = rows(&["a", "b", "c", ""]);
    let twins = [1, 2].map(|sequence| Row {
        stream: "T",
        ..row(identity(sequence), b"theirs")
    });
    for (added, user, tiebreaker) in [
        ("raw String", "default", Some(Tiebreaker::Payload)),
        ("raw Nullable(String)", "default", Some(Tiebreaker::Payload)),
        (
            "raw String, ADD COLUMN nats_stream LowCardinality(String)",
            "default",
            Some(Tiebreaker::Stream),
        ),
        (
            "raw String, ADD COLUMN nats_stream String",
            "narrow",
            Some(Tiebreaker::Stream),
        ),
        (
            "raw String, ADD COLUMN nats_stream String DEFAULT '?'",
            "default",
            Some(Tiebreaker::Payload),
        ),
        (
            "raw String, ADD COLUMN nats_stream String",
            "narrower",
            None,
        ),
    ] {
        server.query("DROP TABLE IF EXISTS d.t SYNC");
        server.query(&format!(
            "CREATE TABLE d.t (body String, {IDENTITY}) {PLAIN}"
        ));
        let client = client(
            &server.url(),
            "t",
            &format!("user: {user}, columns: {{body: {{sql: payload}}}}"),
        );
        send(&client, &client.describe().unwrap(), 1, &ours[2..3]).unwrap();
        server.query(&format!("ALTER TABLE d.t ADD COLUMN {added}"));
        let table = client.describe().unwrap();
        send(&client, &table, 2, &[twins[0], twins[1], ours[1], ours[3]]).unwrap();

        assert_eq!(
            (table.statement.tiebreaker, table.statement.level),
            (tiebreaker, Level::ExactlyOnce),
            "{added}"
        );
        let finding = table
            .findings
            .iter()
            .find(|finding| finding.message.contains("several streams"));
        let grant = tiebreaker
            .is_none()
            .then_some("GRANT SELECT(nats_stream) ON d.t TO narrower");
        assert_eq!(finding.and_then(|finding| finding.fix.as_deref()), grant);
        let look = |rows| {
            client
                .count_identities(&table.statement, &sought(rows), None)
                .unwrap()
        };
        if tiebreaker.is_some() {
            assert_eq!(
                (look(&ours), look(&ours[..1])),
                (vec![0, 1, 1, 1], vec![0]),
                "{added}"
            );
        }
    }
}

#[test]
fn an_insert_that_is_still_running_can_be_asked_after() {
    let server = server(&[]);
    server.query(&format!(
        "CREATE TABLE d.t (raw String, slow UInt8 DEFAULT sleepEachRow(0.1), {IDENTITY}) {PLAIN}"
    ));
    let client = client(
        &server.url(),
        "t",
        "settings: {function_sleep_max_microseconds_per_block: 0}",
    );
    let (table, token) = (client.describe().unwrap(), Token([1; 16]));
    let mut block = table.statement.block_builder().unwrap();
    rows(&["a"; 600])
        .iter()
        .for_each(|row| _ = block.push(row).unwrap().unwrap());

    let result = client.insert(
        &table.statement,
        token,
        &block.finish().unwrap(),
        &mut || {
            let running =
                format!("SELECT count() FROM system.processes WHERE query_id = '{token}'");
            wait_until("the insert runs", || server.number(&running) == 1);
            assert_error(
                client.ensure_ended(token),
                Class::Unsure,
                Landed::Unknown,
                "code 216",
            );
            server.query(&format!("KILL QUERY WHERE query_id = '{token}'"));
        },
    );
    assert_error(result, Class::Transient, Landed::Unknown, "code 394");
}
