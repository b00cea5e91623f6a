use Level::{AtLeastOnce, Deduplicated, ExactlyOnce};

use super::*;

#[test]
fn each_kind_of_target_gets_the_level_that_it_can_keep() {
    let server = server(&[]);
    let create = |sql: String| drop(server.query(&format!("CREATE {sql}")));
    let table =
        |name: &str, rest: &str| create(format!("TABLE d.{name} (raw String, {IDENTITY}{rest}"));
    table("plain", &format!(") {PLAIN}"));
    table(
        "replacing",
        &format!(") ENGINE = ReplacingMergeTree ORDER BY raw {WINDOW}"),
    );
    table("memory", ") ENGINE = Memory");
    table("nothing", ") ENGINE = Null");
    table(
        "buffer",
        ") ENGINE = Buffer(d, plain, 1, 100, 100, 1000, 1000, 100000, 100000)",
    );
    table(
        "dated",
        &format!(
            ", t Date DEFAULT today()) ENGINE = MergeTree PARTITION BY t ORDER BY raw {WINDOW}"
        ),
    );
    table("shard", &format!(") {PLAIN}"));
    table(
        "spread",
        ") ENGINE = Distributed(c, d, shard, cityHash64(raw))",
    );
    table("random", ") ENGINE = Distributed(c, d, shard, rand())");
    table("funnel", ") ENGINE = Null");
    table("end", &format!(") {PLAIN}"));
    create("MATERIALIZED VIEW d.to_end TO d.end AS SELECT * FROM d.funnel".to_owned());

    for (token, (name, level, words, stored_in)) in (1..).zip([
        (
            "buffer",
            ExactlyOnce,
            "writes to its destination, d.plain",
            Some("plain"),
        ),
        (
            "spread",
            Deduplicated,
            "whose restarts spool cannot see",
            Some("shard"),
        ),
        (
            "funnel",
            Deduplicated,
            "feeds materialized views",
            Some("end"),
        ),
        (
            "replacing",
            Deduplicated,
            "does not keep rows as inserted",
            Some("replacing"),
        ),
        ("dated", AtLeastOnce, "depends on today()", None),
        ("memory", AtLeastOnce, "ignores deduplication tokens", None),
        ("nothing", AtLeastOnce, "discards every row", None),
    ]) {
        let client = client(&server.url(), name, "");
        let table = client.describe().unwrap();
        assert_eq!(table.statement.level, level, "{name}: {:?}", table.findings);
        assert!(
            table
                .findings
                .iter()
                .any(|finding| finding.message.contains(words)),
            "{:?}",
            table.findings
        );
        assert_eq!(client.first_refused(&table, &rows(&["a"])).unwrap(), None);
        for _ in 0..2 {
            send(&client, &table, token, &rows(&["a", "b"])).unwrap();
        }
        if let Some(store) = stored_in {
            assert_eq!(
                server.number(&format!("SELECT count() FROM d.{store}")),
                2,
                "{name}"
            );
        }
        if table.statement.by_identity && stored_in.is_some() {
            let counts =
                client.count_identities(&table.statement, &sought(&rows(&["a", "b", "c"])), None);
            assert_eq!(counts.unwrap(), [1, 1, 0]);
        }
    }
    let random = client(&server.url(), "random", "").describe();
    assert_error(
        random,
        Class::Operator,
        Landed::Nothing,
        "cityHash64(nats_sequence)",
    );
    let missing = client(&server.url(), "missing", "").describe();
    assert_error(
        missing,
        Class::Operator,
        Landed::Nothing,
        "Create the table",
    );
}

#[test]
fn the_fixes_raise_the_level_and_the_home_stays() {
    let mut server = server(&[user("writer", "", &["INSERT ON d.t"])]);
    server.query("CREATE TABLE d.t (raw String) ENGINE = MergeTree ORDER BY tuple()");
    let (admin, writer) = (
        client(&server.url(), "t", ""),
        client(&server.url(), "t", "user: writer"),
    );
    let apply_fixes = |server: &ClickHouse| {
        for fix in admin
            .describe()
            .unwrap()
            .findings
            .into_iter()
            .filter_map(|finding| finding.fix)
        {
            server.query(&fix);
        }
        admin.describe().unwrap()
    };
    let first = admin.describe().unwrap();
    assert_eq!(first.statement.level, AtLeastOnce);
    assert_eq!(apply_fixes(&server).statement.level, ExactlyOnce);
    let last = apply_fixes(&server);
    assert_eq!(last.findings, []);
    assert_ne!(last.fingerprint, first.fingerprint);

    let blind = writer.describe().unwrap();
    assert_eq!(
        (blind.statement.level, blind.statement.by_identity),
        (Deduplicated, false)
    );
    assert_eq!(
        blind.findings[0].fix.as_deref(),
        Some("GRANT SELECT ON d.t TO writer")
    );
    assert_eq!(writer.first_refused(&blind, &rows(&["a"])).unwrap(), None);
    for token in 0..5 {
        send(&writer, &blind, token, &rows(&["a"])).unwrap();
    }

    server.query(
        "CREATE MATERIALIZED VIEW d.v ENGINE = MergeTree ORDER BY raw AS SELECT raw FROM d.t",
    );
    assert_eq!(admin.describe().unwrap().statement.level, AtLeastOnce);
    assert_eq!(apply_fixes(&server).statement.level, Deduplicated);
    assert_eq!(writer.describe().unwrap().statement.level, AtLeastOnce);

    server.restart();
    assert_eq!(
        spool_rig::wait_until_ok("it answers", || admin.describe())
            .statement
            .home,
        first.statement.home
    );
    server.query("CREATE OR REPLACE TABLE d.t (raw String) ENGINE = MergeTree ORDER BY tuple()");
    assert_ne!(
        admin.describe().unwrap().statement.home,
        first.statement.home
    );
}

#[test]
fn a_row_policy_shows_to_a_user_who_cannot_list_policies() {
    let under = |name, filter: &str| {
        let mut user = user(name, "", &["INSERT, SELECT ON d.t"]);
        let policy =
            format!("<password/><databases><d><t><filter>{filter}</filter></t></d></databases>");
        user.login = user.login.replace("<password/>", &policy);
        user
    };
    let server = server(&[
        under("tenant", "n = 0"),
        under("blind", "0"),
        under("exempt", "1"),
    ]);
    server.query(&format!("CREATE TABLE d.t (n UInt8, {IDENTITY}) {PLAIN}"));
    server.query("INSERT INTO d.t (n) VALUES (0), (1)");
    for (user, is_filtered) in [
        ("tenant", true),
        ("blind", true),
        ("exempt", false),
        ("default", false),
    ] {
        let client = client(
            &server.url(),
            "t",
            &format!("user: {user}, columns: by_name"),
        );
        let statement = client.describe().unwrap().statement;
        assert_eq!(
            client.may_hide_rows(&statement, None).unwrap(),
            is_filtered,
            "{user}"
        );
    }
}

#[test]
fn a_profile_is_overridden_or_else_lowers_the_level_or_pauses() {
    let locked = |name: &str, value: &str| {
        format!("<{name}>{value}</{name}><constraints><{name}><readonly/></{name}></constraints>")
    };
    let bent = "<limit>1</limit><offset>1</offset><insert_deduplicate>0</insert_deduplicate>
        <deduplicate_insert>disable</deduplicate_insert><use_query_cache>1</use_query_cache>
        <send_progress_in_http_headers>1</send_progress_in_http_headers><final>1</final>";
    let grants = ["INSERT, SELECT ON d.t"];
    let mut blinkered = user(
        "blinkered",
        "",
        &[grants[0], "SELECT ON system.row_policies"],
    );
    let policy = "<databases><d><t><filter>n = 0</filter></t></d></databases>";
    blinkered.login = blinkered
        .login
        .replace("<password/>", &format!("<password/>{policy}"));
    let server = server(&[
        blinkered,
        user("bent", bent, &grants),
        user("safe", &locked("async_insert", "0"), &grants),
        user(
            "tokenless",
            &locked("deduplicate_insert", "disable"),
            &grants,
        ),
        user("merging", &locked("final", "1"), &grants),
        user("hasty", &locked("timeout_overflow_mode", "break"), &grants),
        user("reader", "<readonly>1</readonly>", &grants),
    ]);
    server.query(&format!("CREATE TABLE d.t (n UInt8, {IDENTITY}) {PLAIN}"));
    let client = |user| {
        client(
            &server.url(),
            "t",
            &format!("user: {user}, columns: by_name"),
        )
    };
    for (user, level) in [
        ("safe", ExactlyOnce),
        ("tokenless", AtLeastOnce),
        ("merging", Deduplicated),
    ] {
        assert_eq!(
            client(user).describe().unwrap().statement.level,
            level,
            "{user}"
        );
    }
    assert_error(
        client("hasty").describe(),
        Class::Operator,
        Landed::Nothing,
        "timeout_overflow_mode",
    );
    assert_error(
        client("reader").describe(),
        Class::Operator,
        Landed::Nothing,
        "readonly = 0",
    );

    let blinkered = client("blinkered").describe().unwrap();
    assert!(
        !blinkered.statement.by_identity && blinkered.findings[0].message.contains("row policy")
    );

    let table = client("bent").describe().unwrap();
    for _ in 0..2 {
        send(&client("bent"), &table, 1, &rows(&[r#"{"n":1}"#; 3])).unwrap();
    }
    let counts =
        client("bent").count_identities(&table.statement, &sought(&rows(&[r#"{"n":1}"#; 4])), None);
    assert_eq!(counts.unwrap(), [1, 1, 1, 0]);
}
