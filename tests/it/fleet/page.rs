//! The fleet's page with 300 boxes. A few real daemons report, and SQL copies their reports under
//! other names.

use spool_rig::telemetry::table_sql;
use spool_rig::{Plant, json, wait_for};

use super::{STATUS_TABLE, reporting_plant};
use crate::monitoring::browser::Browser;
use crate::monitoring::page::{MARKUP, assert_stays_at_home, look};
use crate::status::{hide_table, refused_rows};

/// Copies the newest report of the box `a`, for each of `times` in minutes ago, to the boxes that
/// `names` selects.
fn copy_report(plant: &Plant, names: &str, times: &str) {
    plant.clickhouse.query(&format!(
        "INSERT INTO {STATUS_TABLE} SELECT last.* REPLACE (
            now64(3) - toIntervalMinute(ago) AS at, name AS box, cityHash64(name) AS run,
            replaceOne(last.report, 'leeds', splitByChar('-', name)[1]) AS report,
            toUInt64(900000 - ago * 240 + 900 * sin(ago / 90)) AS received_rows,
            toUInt64(900000 - ago * 240 + 900 * sin(ago / 90)) - least(last.backlog_rows, 1) * (200 - ago) * 240 AS delivered_rows,
            least(last.backlog_rows, 1) * (200 - ago) * 240 AS backlog_rows)
         FROM (SELECT * FROM {STATUS_TABLE} WHERE box = 'a' ORDER BY at DESC LIMIT 1) AS last,
              (SELECT {names} AS name) AS names, (SELECT arrayJoin({times}) AS ago) AS times"
    ));
}

#[test]
#[ignore = "needs chromium: run scripts/test-monitoring"]
fn it_shows_300_boxes_worst_first_filters_them_and_opens_one() {
    let (mut plant, mut desk) = reporting_plant("5m");
    plant.add_identity_columns();
    plant.daemon.set("clickhouse.enabled", false).start();
    plant.publish(2_400);
    plant.wait_until_acknowledged();
    plant.daemon.set("clickhouse.enabled", true).restart();
    plant.wait_for_exactly(2_400);
    let report = |plant: &mut Plant, problem| {
        plant.daemon.stop();
        plant.clickhouse.query(&format!(
            "ALTER TABLE {STATUS_TABLE} DELETE WHERE box = 'a' SETTINGS mutations_sync = 1"
        ));
        plant.daemon.start();
        desk.wait_for("a", problem);
    };
    report(&mut plant, "none");
    let sites = "['leeds', 'gdansk', 'pune']";
    let numbered = format!(
        "arrayJoin(arrayMap(n -> {sites}[n % 3 + 1] || '-' || leftPad(toString(intDiv(n, 3) + 1), 3, '0'), range(295)))"
    );
    copy_report(&plant, &numbered, "[0]");
    copy_report(&plant, "'pune-120'", "[190]");
    copy_report(
        &plant,
        "'leeds-140'",
        "arrayFilter(ago -> ago NOT BETWEEN 700 AND 790, range(200, 1440, 5))",
    );
    copy_report(&plant, "'gdansk-117'", "[0]");
    let older = r#"replaceRegexpOne(report, '"version":"[^"]*"', '"version":"0.0.9"')"#;
    plant.clickhouse.query(&format!("ALTER TABLE {STATUS_TABLE} UPDATE report = {older} WHERE box = 'gdansk-117' SETTINGS mutations_sync = 1"));

    hide_table(&plant, true);
    plant.publish(48_000);
    plant.wait_until_acknowledged();
    report(&mut plant, "paused");
    copy_report(&plant, "'leeds-140'", "range(0, 200, 5)");
    plant.clickhouse.query(&table_sql(
        "opex.telemetry",
        &spool_rig::telemetry::IDENTITY_COLUMNS,
    ));
    plant.nats.publish(refused_rows(3));
    plant.wait_for_exactly(48_000);
    plant.daemon.run(&["verify", "--accept"]);
    report(&mut plant, "dead_letters");
    copy_report(&plant, "'gdansk-131'", "[0]");
    copy_report(&plant, &format!("'pune-{MARKUP}'"), "[0]");
    plant.daemon.stop();
    desk.commands
        .run(&["fleet", "--forget", "a"])
        .expect_code(0);

    desk.listen();
    let origin = format!("http://{}/", desk.commands.port());
    let mut browser = Browser::open(&origin);
    browser.wait_for_text(".verdict.bad", "5 of 300 boxes need a look.");
    let headlines = browser
        .evaluate("[...document.querySelectorAll('.troubled strong')].map(e => e.innerText)");
    assert_eq!(
        headlines,
        json!([
            "Silent.",
            "Paused.",
            "Dead letters.",
            "Dead letters.",
            "Another version."
        ])
    );
    browser.wait_for_text(".troubled", MARKUP);
    look(&mut browser, "fleet");

    let choose = |label: &str| {
        format!("labelChoice.value = {label:?}; labelChoice.dispatchEvent(new Event('change'))")
    };
    browser.evaluate(&choose("plant: leeds"));
    browser.wait_for_text(".verdict", "1 of 100 boxes needs a look.");
    browser.evaluate("document.querySelector('.troubled a').click()");
    browser.wait_for_text(".verdict.bad", "leeds-140");
    let kinds =
        "[...new Set([...document.querySelectorAll('.strip i')].map(e => e.className))].sort()";
    wait_for(
        "what its last day shows",
        json!(["bad", "good", "none"]),
        || browser.evaluate(kinds),
    );
    look(&mut browser, "fleet-box");

    browser.evaluate(&format!(
        "location.hash = new URLSearchParams({{box: {}}})",
        json!(format!("pune-{MARKUP}"))
    ));
    browser.wait_for_text(".verdict.warning", MARKUP);
    look(&mut browser, "fleet-markup");
    browser.evaluate(&format!("location.hash = ''; {}", choose("plant: gdansk")));
    browser.wait_for_text(".verdict.warning", "2 of 100 boxes");

    desk.commands
        .run(&["fleet", "--forget", &format!("pune-{MARKUP}")])
        .expect_code(0);
    browser.evaluate(&choose(""));
    browser.wait_for_text(".verdict.bad", "4 of 299 boxes");
    look(&mut browser, "fleet-plain");
    plant.clickhouse.stop();
    browser.wait_for_text("#stale", "refuses connections");
    assert_stays_at_home(&browser, &origin);
}
