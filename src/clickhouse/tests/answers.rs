use std::fs;

use spool_rig::{Answer, Fault, Proxy};

use super::*;

#[test]
fn only_clickhouses_own_clean_200_is_success() {
    use Class::{Operator, Strained, TooLarge, Transient};
    use Landed::{Nothing, Unknown};

    let server = server(&[]);
    server.query(&format!("CREATE TABLE d.t (raw String) {PLAIN}"));
    let proxy = Proxy::before(&server);
    let client = client(&proxy.url(), "t", "");
    let table = client.describe().unwrap();
    let answer = |status, body| Fault::AnswerInserts(Answer::new(status, body));
    let exception =
        |status, code, text| Fault::AnswerInserts(Answer::exception(status, code, text));
    let late =
        Answer::new(200, "Code: 60. DB::Exception: Gone").header("X-ClickHouse-Summary", "{}");
    for (fault, class, landed, words) in [
        (answer(200, ""), Operator, Unknown, "HTTP 200"),
        (answer(200, "Ok."), Operator, Unknown, "HTTP 200"),
        (answer(307, ""), Operator, Nothing, "a redirect"),
        (
            answer(403, "<title>403 Not on the list</title>"),
            Operator,
            Nothing,
            "403 (Not on the list)",
        ),
        (answer(502, ""), Transient, Unknown, "Bad Gateway"),
        (Fault::BodyLimit(10), TooLarge, Nothing, "413"),
        (
            exception(200, 241, "Memory limit"),
            Strained,
            Unknown,
            "Memory limit",
        ),
        (
            exception(500, 252, "Too many parts (9)"),
            Transient,
            Nothing,
            "Too many parts",
        ),
        (
            exception(500, 252, "Too many partitions for single INSERT"),
            TooLarge,
            Nothing,
            "partitions",
        ),
        (exception(500, 54321, "News"), Operator, Unknown, "News"),
        (Fault::AnswerInserts(late), Operator, Unknown, "Gone"),
        (Fault::CutBody, Strained, Unknown, "lost the connection"),
    ] {
        proxy.set(fault);
        assert_error(
            send(&client, &table, 1, &rows(&["a"])),
            class,
            landed,
            words,
        );
    }
    assert_eq!(server.number("SELECT count() FROM d.t"), 0);

    proxy.set(Fault::LoseReplyThenRefuse);
    assert_error(
        send(&client, &table, 1, &rows(&["a"])),
        Strained,
        Unknown,
        "lost the connection",
    );
    proxy.set(Fault::Refuse);
    assert_error(
        send(&client, &table, 1, &rows(&["a"])),
        Transient,
        Nothing,
        "refuses connections",
    );
    proxy.set(Fault::Pass);
    send(&client, &table, 1, &rows(&["a"])).unwrap();
    assert_eq!(server.number("SELECT count() FROM d.t"), 1);

    server
        .query("CREATE MATERIALIZED VIEW d.v ENGINE = Memory AS SELECT toUInt8(raw) AS n FROM d.t");
    assert_error(
        send(&client, &table, 2, &rows(&["b"])),
        Operator,
        Unknown,
        "the view d.v",
    );
}

#[test]
fn a_login_is_mended_without_a_restart() {
    let login = |grants: &[&str]| {
        let user = user("u", "", grants);
        [User {
            login: user
                .login
                .replace("<password/>", "<password>é: x</password>"),
            ..user
        }]
    };
    let mut server = server(&login(&["SELECT ON d.t"]));
    server.query(&format!("CREATE TABLE d.t (raw String) {PLAIN}"));
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("password");
    let client = client(
        &server.url(),
        "t",
        &format!("user: u, password_file: {}", file.display()),
    );

    assert_error(
        client.pulse(),
        Class::Operator,
        Landed::Nothing,
        "password_file",
    );
    fs::write(&file, "wrong").unwrap();
    assert_error(
        client.pulse(),
        Class::Operator,
        Landed::Nothing,
        "refuses the login",
    );
    fs::write(&file, "é: x\n").unwrap();
    assert!(client.pulse().unwrap().started_at > 0);
    assert_error(
        client.describe(),
        Class::Operator,
        Landed::Nothing,
        "GRANT INSERT(raw) ON d.t TO `u`",
    );
    server.set_users(&users_xml(&login(&["INSERT ON d.t"])));
    send(&client, &client.describe().unwrap(), 1, &rows(&["a"])).unwrap();
    assert_eq!(server.number("SELECT count() FROM d.t"), 1);
}
