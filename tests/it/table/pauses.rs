//! What only a person can mend.

use std::fs;

use spool_rig::telemetry::table_sql;
use spool_rig::{Answer, Fault};

use super::*;

/// Waits for the pause, and demands its words and that it has cost no row.
#[track_caller]
fn expect_pause(plant: &Plant, name: &str, reason: &str, fix: &str) {
    let status = plant.wait_for_status(name, &format!("is paused for {reason:?}"), |status| {
        status["state"] == "paused"
            && status["flusher"].to_string().contains(reason)
            && status["backlog_rows"] != 0
    });
    assert_says(&status["flusher"], fix);
    assert_has(&status, json!({"dead_rows": 0, "lost_rows": 0}));
}

#[test]
fn each_cause_pauses_its_own_pipeline_names_the_fix_and_ends_once_mended() {
    let all = "INSERT, SELECT ON opex.*";
    let logins = |is_mended: bool| {
        let until_mended = |text: String| if is_mended { String::new() } else { text };
        users(&[
            user("login", "", all).replace("<password/>", "<password>right</password>"),
            user(
                "ungranted",
                "",
                if is_mended { all } else { "SELECT ON opex.*" },
            ),
            user(
                "reader",
                &until_mended("<readonly>1</readonly>".into()),
                all,
            ),
            user(
                "hasty",
                &until_mended(locked("timeout_overflow_mode", "break")),
                all,
            ),
            user(
                "strict",
                &until_mended(locked("max_insert_threads", "1")),
                all,
            ),
        ])
    };
    let mut plant = plant_with_users(&logins(false));
    for name in ["login", "ungranted", "reader", "hasty", "strict"] {
        plant.usual_case(name, false);
        plant.configure(name, "user", name);
    }
    let password = plant.daemon.home().join("password");
    fs::write(&password, "mistaken").unwrap();
    plant.configure("login", "password_file", json!(password));
    plant.configure("strict", "settings.max_insert_threads", 2);
    plant.case("no_table");
    for name in ["healthy", "no_column", "viewed", "unknown"] {
        plant.usual_case(name, false);
    }
    plant.configure("no_column", "columns.program", "status.program");
    plant.sql(format!(
        "CREATE TABLE opex.target (raw String) ENGINE = MergeTree ORDER BY raw {WINDOW}"
    ));
    plant.sql(format!(
        "CREATE MATERIALIZED VIEW opex.view TO opex.target AS SELECT raw FROM opex.viewed WHERE NOT throwIf({NUMBER} = 9)"
    ));
    let proxy = plant.proxy_for("unknown");
    proxy.set(Fault::AnswerInserts(Answer::exception(
        500,
        54_321,
        "Something new",
    )));
    plant.daemon.start();
    plant.publish(600);

    let causes = [
        ("login", "refuses the login", "Check clickhouse.user"),
        ("ungranted", "code 497", "GRANT INSERT"),
        ("reader", "code 164", "readonly = 0"),
        (
            "hasty",
            "timeout_overflow_mode",
            "Lift the profile's constraint",
        ),
        ("strict", "code 452", "Take the setting out"),
        ("no_table", "code 60", "Create the table"),
        ("no_column", "program", "clickhouse.columns"),
        (
            "viewed",
            "cannot fill the view",
            "Fix or drop the materialized view opex.view",
        ),
        ("unknown", "Something new", "See the server's log"),
    ];
    for (name, reason, fix) in causes {
        expect_pause(&plant, name, reason, fix);
    }
    plant.expect_all_once("healthy", 600);
    assert_eq!(
        (
            plant.daemon.get("/readyz").status,
            plant.daemon.get("/healthz").status
        ),
        (503, 200)
    );
    assert!(!plant.daemon.log().contains("mistaken"));

    fs::write(&password, "right").unwrap();
    plant.sql(table_sql("opex.no_table", &[]));
    plant.sql("ALTER TABLE opex.no_column ADD COLUMN program String");
    plant.sql("ALTER TABLE opex.view MODIFY QUERY SELECT raw FROM opex.viewed");
    proxy.set(Fault::Pass);
    // Before the users are mended, since that restarts the server.
    for name in ["login", "no_table", "no_column", "viewed", "unknown"] {
        plant.expect_all_once(name, 600);
    }
    assert_eq!(plant.rows_in("target"), Count::exactly(600));
    plant.clickhouse.set_users(&logins(true));
    for (name, ..) in causes {
        plant.expect_all_once(name, 600);
        assert_has(&plant.status(name), json!({"dead_rows": 0}));
    }
    spool_rig::wait_for("/readyz", 200, || plant.daemon.get("/readyz").status);
}

#[test]
fn a_table_or_column_that_goes_away_under_the_daemon_makes_its_rows_wait() {
    let mut plant = plant();
    for name in ["healthy", "dropped", "altered"] {
        plant.usual_case(name, true);
    }
    plant.sql("ALTER TABLE opex.altered ADD COLUMN program String");
    plant.configure("altered", "columns.program", "status.program");
    plant.daemon.start();
    plant.publish(100);
    plant.expect_all_once("dropped", 100);
    plant.expect_all_once("altered", 100);

    plant.sql("DROP TABLE opex.dropped SYNC");
    plant.sql("ALTER TABLE opex.altered RENAME COLUMN program TO other");
    plant.publish(200);
    expect_pause(&plant, "dropped", "code 60", "Create the table");
    expect_pause(&plant, "altered", "program", "clickhouse.columns");
    plant.expect_all_once("healthy", 300);

    plant.sql(table_sql("opex.dropped", &IDENTITY_COLUMNS));
    plant.sql("ALTER TABLE opex.altered RENAME COLUMN other TO program");
    plant.expect_all_once("altered", 300);
    assert_eq!(
        plant
            .clickhouse
            .number("SELECT count() FROM opex.altered WHERE program = ''"),
        0
    );
    plant.wait_for_delivery("dropped", 300);
    assert_eq!(plant.rows_in("dropped"), Count::exactly(200));
    // The rows that went with the old table come back only on request.
    assert_has(
        &plant.report("dropped", &["verify", "--repair"], 0),
        json!({"repaired_rows": 100}),
    );
    plant.expect_all_once("dropped", 300);
}
