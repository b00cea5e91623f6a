use std::time::Duration;

use secrecy::ExposeSecret;

use super::units::MIB;
use super::*;

const CLEAN: &str = "\
nats:
  url: nats://box:4222
  stream: OPEX
spool:
  max_size: 2GB
  retain: 90s
clickhouse:
  enabled: true
  url: \"http://127.0.0.1:18123\"
  database: \"opex\"
  sink_table: \"telemetry\"
  sink_batch:
    sink_batch_rows: 500
    sink_batch_interval_ms: 1000
    max_backlog_rows: 2000
    on_full: block
";

fn try_load(text: impl AsRef<[u8]>) -> Result<Config, Error> {
    let env = |name: &str| (name == "TRICKY").then(|| "a: b\n#${X}".to_owned());
    parse(text.as_ref(), Path::new("/etc/spool"), &env)
}

#[track_caller]
fn refused(text: impl AsRef<[u8]>, expected: &str) {
    let message = try_load(text).unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

/// The least config, with more keys in its two sections and more lines after them.
fn with(nats: &str, clickhouse: &str, more: &str) -> String {
    format!("nats: {{stream: S, {nats}}}\nclickhouse: {{sink_table: t, {clickhouse}}}\n{more}")
}

#[track_caller]
fn first(nats: &str, clickhouse: &str, more: &str) -> Pipeline {
    try_load(with(nats, clickhouse, more))
        .unwrap()
        .pipelines
        .remove(0)
}

fn exposed(secret: &Secret) -> String {
    secret.read().unwrap().expose_secret().to_owned()
}

#[test]
fn a_plain_config_gives_one_pipeline() {
    let config = try_load(CLEAN).unwrap();
    let [pipeline] = config.pipelines.as_slice() else {
        panic!("{config:?}")
    };
    assert_eq!(
        (pipeline.dir.to_str(), pipeline.share_bytes),
        (Some("/var/lib/spool/default"), 2_000_000_000)
    );
    assert_eq!(
        (pipeline.nats.consumer.as_str(), pipeline.retain),
        ("spool", Duration::from_secs(90))
    );
    let clickhouse = &pipeline.clickhouse;
    assert_eq!(clickhouse.urls[0].as_str(), "http://127.0.0.1:18123/");
    assert_eq!(
        (
            &*clickhouse.database,
            &*clickhouse.table,
            clickhouse.batch_rows
        ),
        ("opex", "telemetry", 500)
    );
    assert_eq!(config.notices.len(), 1);
    assert!(
        config.notices[0]
            .starts_with("line 15: clickhouse.sink_batch.max_backlog_rows: has no effect")
    );
}

#[test]
fn every_way_of_saving_and_spelling_gives_the_same_config() {
    let utf16 = |order: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{CLEAN}")
            .encode_utf16()
            .flat_map(order)
            .collect()
    };
    let mut files: Vec<Vec<u8>> = vec![
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        format!("\u{feff}---\n{CLEAN}---\n").into(),
        [b"# Gr\xf6\xdfe\n", CLEAN.as_bytes()].concat(),
    ];
    let respelled = [
        ("\n", "\r\n"),
        ("\n", " \t# note\n"),
        ("500", "'500'"),
        ("true", "\"YES\""),
        ("block", "Block"),
        ("2GB", "2 gb"),
        ("90s", "1.5 MIN"),
        ("1000", "1s"),
        ("18123", "18123/"),
        ("http://", ""),
        ("nats://box:4222", "BOX"),
        ("nats://box:4222", "[NATS://box/]"),
        ("\"telemetry\"", "opex.telemetry"),
        (
            "database: \"opex\"\n  sink_table: \"",
            "sink_table: \"opex.",
        ),
        ("OPEX", "${UNSET:-OPEX}"),
        ("retain: 90s", "<<: {retain: 90s, max_size: 1GB}"),
    ];
    files.extend(respelled.map(|(from, to)| CLEAN.replace(from, to).into()));
    let resolved = |file: &[u8]| format!("{:?}", try_load(file).map(|config| config.pipelines));
    for file in files {
        assert_eq!(
            resolved(&file),
            resolved(CLEAN.as_bytes()),
            "{}",
            String::from_utf8_lossy(&file)
        );
    }
}

#[test]
fn a_mistake_is_named_with_its_line_and_its_fix() {
    for (from, to, expected) in [
        (
            "stream",
            "strem",
            "line 3: nats.strem: unknown key; did you mean stream?",
        ),
        (
            "sink_table",
            "table",
            "line 11: clickhouse.table: unknown key; the nearest is sink_table",
        ),
        (
            "  stream",
            "stream",
            "line 3: stream: unknown key here; it belongs under nats",
        ),
        ("  stream: OPEX\n", "", "line 1: nats.stream: is missing"),
        ("  stream", "\tstream", "line 3: indented with a tab"),
        (
            "retain: 90s",
            "max_size: 1GB",
            "line 6: max_size: repeats the key on line 5",
        ),
        (
            "2GB",
            "1M",
            "line 5: spool.max_size: 1M is ambiguous; write 1MiB",
        ),
        ("2GB", "1,5GB", "with no comma"),
        ("2GB", "512", "at least 16MiB"),
        ("2GB", "99999999999999999999TB", "too large"),
        ("90s", "1M", "line 6: spool.retain: M is ambiguous"),
        ("90s", "90", "with its unit"),
        ("500", "0", "from 1 to"),
        (
            "OPEX",
            "&OPEX",
            "line 3: YAML reads a leading & as an anchor",
        ),
        ("OPEX", "A.B", "nats.stream: write a name"),
        ("OPEX", "“OPEX”", "curly quotes"),
        (
            "OPEX",
            "${NOPE}",
            "line 3: nats.stream: the environment variable NOPE is not set",
        ),
        (
            "\"telemetry\"",
            "other.telemetry",
            "another database than line 10",
        ),
        ("spool:", "---\nspool:", "a second YAML document"),
    ] {
        refused(CLEAN.replace(from, to), expected);
    }
    refused("# nothing\n", "the config is empty");
    refused(b"nats: {stream: \xe4}", "line 1: this line is not UTF-8");
}

#[test]
fn what_could_break_the_promise_is_refused() {
    refused(
        with("", "settings: {async_insert: 1}", ""),
        "settings.async_insert: spool pins",
    );
    refused(
        with("", "settings: {query_id: x}", ""),
        "a part of the request",
    );
    refused(
        with("", "url: 'box/?async_insert=1'", ""),
        "may not have a ?",
    );
    refused(
        with("", "url: 'http://box', tls: true", ""),
        "not encrypted",
    );
    refused(with("consumer: 'a b'", "", ""), "nats.consumer");
    refused(with("domain: '>'", "", ""), "nats.domain");
    refused(with("subjects: [a.>.b]", "", ""), "may only end");
    refused(with("subjects: [a.*, a.b]", "", ""), "items 1 and 2");
    refused(with("start: 2026-03-04 06:00", "", ""), "with its zone");
    for name in ["../x", ".x", "a/b", "History"] {
        refused(with("", "", &format!("pipelines: {{{name}: }}")), "folder");
    }
    refused(
        with("", "", "pipelines: {a: , b: {nats: {consumer: spool-a}}}"),
        "pipelines.b: uses the same stream",
    );
}

#[test]
fn absurd_files_are_refused() {
    refused("#".repeat(2 << 20), "larger than 1MiB");
    refused("- ".repeat(100_000), "nested more than");
    refused("[".repeat(100_000), "line 1");
    let pipelines: String = (0..200).map(|n| format!("p{n}: ,")).collect();
    let password = format!("password: {}", "x".repeat(100_000));
    refused(
        with("", &password, &format!("pipelines: {{{pipelines}}}")),
        "inherit too many",
    );
    refused("a: &a [*a]", "inside its own anchor");
    let doubling =
        (1..12).map(|n| format!("k{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9)));
    refused(
        format!("k0: &a0 x\n{}", doubling.collect::<String>()),
        "aliases",
    );
}

#[test]
fn a_mangled_file_loads_or_gets_one_clean_line() {
    const NOISE: &[u8] = b" \t\r\n:-,.[]{}#&*!|>'\"%@`$?~\\/0M\x1b\xc3";
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let mut file = CLEAN.as_bytes().to_vec();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..file.len());
            file.splice(
                at..at + random.usize(..2),
                [NOISE[random.usize(..NOISE.len())]],
            );
        }
        if let Err(error) = try_load(&file) {
            assert!(!error.to_string().contains(char::is_control), "{error:?}");
        }
    }
}

#[test]
fn a_password_is_kept_as_typed() {
    let as_typed = ["007", "no", "1e3", "0x1F", "a$b$$c"].map(|text| (text, text));
    for (typed, expected) in as_typed
        .into_iter()
        .chain([("${TRICKY}", "a: b\n#${X}"), ("$${X}", "${X}")])
    {
        let config = try_load(format!("{CLEAN}  password: {typed}\n")).unwrap();
        assert_eq!(
            exposed(config.pipelines[0].clickhouse.password.as_ref().unwrap()),
            expected
        );
    }
}

#[test]
fn no_outcome_shows_a_secret() {
    for line in [
        "password: hunter2",
        "password: hunter2\n  oops: [",
        "password:hunter2",
        "password: !hunter2",
        "password: *hunter2",
        "password: &hunter2",
        "password: {hunter2}",
        "password: \"hunter2",
        "pasword: hunter2",
        "tls: {password:hunter2}",
        "tls: {ca_file: a,hunter2}",
        "proxy: http://u:hunter2@box",
        "url: http://u:hunter2@box",
        "url: u:hunter2@box:port",
        "url: http://u:1/hunter2@box",
        "url: http://u:1#hunter2@box",
        "url: http://box/?password=hunter2",
    ] {
        let outcome = try_load(format!(
            "nats: {{stream: S}}\nclickhouse:\n  sink_table: t\n  {line}\n"
        ));
        assert!(!format!("{outcome:?}").contains("hunter2"), "{outcome:?}");
    }
}

#[test]
fn logins_move_out_of_urls() {
    let pipeline = first(
        "url: 'nats://s3cret@a, nats://s3cret@b:1'",
        "url: 'https://u:p%40ss@box/ch'",
        "",
    );
    let urls: Vec<_> = pipeline.nats.urls.iter().map(url::Url::as_str).collect();
    assert_eq!(urls, ["nats://a:4222", "nats://b:1"]);
    assert!(matches!(&pipeline.nats.login, NatsLogin::Token(token) if exposed(token) == "s3cret"));
    assert_eq!(pipeline.clickhouse.urls[0].as_str(), "https://box/ch/");
    assert_eq!(pipeline.clickhouse.user.as_deref(), Some("u"));
    assert_eq!(exposed(&pipeline.clickhouse.password.unwrap()), "p@ss");
    refused(with("url: 'u:p@a', token: t", "", ""), "holds a login too");
    refused(
        with("token: t, creds_file: c", "", ""),
        "together with token",
    );
}

#[test]
fn a_pipeline_overrides_key_by_key() {
    let pipeline = first(
        "user: u, password: p, subjects: a.>, tls: {ca_file: ca.pem}",
        "database: d, password: p, settings: {a: 1, b: 2}, sink_batch: {sink_batch_rows: 7}",
        "drop: {subject: a.b}
pipelines:
  alarms:
    drop: []
    nats: {subjects: , token_file: token, tls: {cert_file: /c, key_file: /k}}
    clickhouse: {sink_table: e.x, password_file: pw, settings: {b: True}, sink_batch: {on_full: drop-oldest}}",
    );
    let Pipeline {
        nats, clickhouse, ..
    } = &pipeline;
    assert_eq!(
        (&*nats.stream, &*nats.consumer, nats.subjects.len()),
        ("S", "spool-alarms", 0)
    );
    assert!(
        matches!(&nats.login, NatsLogin::Token(Secret::File(path)) if path == "/etc/spool/token")
    );
    let tls = nats.tls.clone().unwrap();
    assert_eq!(
        (tls.ca_file, tls.identity),
        (
            Some("/etc/spool/ca.pem".into()),
            Some(("/c".into(), "/k".into()))
        )
    );
    assert_eq!(
        (
            &*clickhouse.database,
            &*clickhouse.table,
            clickhouse.batch_rows
        ),
        ("e", "x", 7)
    );
    assert!(matches!(clickhouse.password, Some(Secret::File(_))));
    assert_eq!(
        format!("{:?}", clickhouse.settings),
        r#"{"a": "1", "b": "1"}"#
    );
    assert_eq!(
        (pipeline.on_full, pipeline.drop.len()),
        (OnFull::DropOldest, 0)
    );
    assert_eq!(
        first("consumer: box7", "", "pipelines: {a: }")
            .nats
            .consumer,
        "box7-a"
    );
}

#[test]
fn pipelines_divide_what_is_not_claimed() {
    let sized = |pipelines: &str| {
        with(
            "",
            "",
            &format!("spool: {{max_size: 64MiB}}\npipelines: {{{pipelines}}}"),
        )
    };
    let config = try_load(sized("a: , b: {max_size: 40MiB}, c: ")).unwrap();
    let shares: Vec<_> = config
        .select(None)
        .unwrap()
        .iter()
        .map(|pipeline| pipeline.share_bytes / MIB)
        .collect();
    assert_eq!(shares, [12, 40, 12]);
    assert_eq!(config.select(Some("b")).unwrap()[0].name, "b");
    assert!(
        config
            .select(Some("d"))
            .unwrap_err()
            .to_string()
            .ends_with("it has: a, b, c")
    );
    refused(
        sized(&(0..20).map(|n| format!("p{n}: ,")).collect::<String>()),
        "raise it to at least 80MiB",
    );
    refused(sized("a: {max_size: 65MiB}"), "at least 65MiB");
    refused(sized("a: {max_size: 3MiB}"), "at least 4MiB");
}

#[test]
fn columns_and_drop_rules_take_paths() {
    let steps = |steps: &[&str]| {
        steps
            .iter()
            .map(|step| step.to_string())
            .collect::<Vec<_>>()
    };
    let rules = "drop: [{field: a.0, equals: 007}, {subject: '*.b'}]";
    let pipeline = first(
        "",
        "columns: {z: m.id, y: [a.b, 0], x: {sql: length(payload)}}",
        rules,
    );
    let mapped = vec![
        ("z".into(), ColumnSource::Path(steps(&["m", "id"]))),
        ("y".into(), ColumnSource::Path(steps(&["a.b", "0"]))),
        ("x".into(), ColumnSource::Sql("length(payload)".into())),
    ];
    assert_eq!(pipeline.clickhouse.columns, Columns::Mapped(mapped));
    let field = DropRule::Field {
        path: steps(&["a", "0"]),
        equals: "007".into(),
    };
    assert_eq!(pipeline.drop, [field, DropRule::Subject("*.b".into())]);
    assert_eq!(
        first("", "columns: By_Name", "").clickhouse.columns,
        Columns::ByName
    );
    refused(with("", "columns: {x: 'a[0]'}", ""), "axes.0");
    refused(with("", "", "drop: [{field: a}]"), "write each rule as");
}

#[test]
fn a_site_with_no_link_needs_no_table_and_no_listener() {
    let config =
        try_load("nats: {stream: S, start: 42}\nclickhouse: {enabled: no}\nmetrics: {listen: OFF}")
            .unwrap();
    let pipeline = &config.pipelines[0];
    assert_eq!((config.listen, pipeline.clickhouse.enabled), (None, false));
    assert_eq!(pipeline.nats.start, Start::Sequence(42));
}

#[test]
fn files_count_from_the_configs_folder_and_secrets_are_read_afresh() {
    let dir = tempfile::tempdir().unwrap();
    let (file, secret_file) = (dir.path().join("spool.yaml"), dir.path().join("pw"));
    assert!(
        load(&file)
            .unwrap_err()
            .to_string()
            .starts_with(file.to_str().unwrap())
    );
    std::fs::write(&file, with("", "password_file: pw", "spool: {dir: ./data}")).unwrap();
    let config = load(&file).unwrap();
    assert_eq!(config.dir, dir.path().join("data"));

    let secret = config.pipelines[0].clickhouse.password.as_ref().unwrap();
    assert!(
        secret
            .read()
            .unwrap_err()
            .to_string()
            .starts_with(secret_file.to_str().unwrap())
    );
    for (saved, expected) in [("one\n", "one"), ("\u{feff}two \r\n", "two ")] {
        std::fs::write(&secret_file, saved).unwrap();
        assert_eq!(exposed(secret), expected);
    }
}

#[test]
fn an_unset_variable_is_not_named_if_it_may_be_part_of_a_password() {
    let error = |password: &str| {
        let yaml =
            format!("nats: {{stream: S}}\nclickhouse: {{sink_table: t, password: '{password}'}}");
        parse(yaml.as_bytes(), Path::new("/"), &|_| None)
            .unwrap_err()
            .to_string()
    };
    assert!(error("${DB_PASSWORD}").contains("DB_PASSWORD is not set"));
    let within = error("x7${hunter2}!");
    assert!(
        within.contains("not set") && !within.contains("hunter2"),
        "{within}"
    );
}
