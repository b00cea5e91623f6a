//! The status page, loaded once and then left to refresh itself.

use std::fs;
use std::path::Path;

use spool_rig::{Load, Message, Telemetry, wait_until};

use super::browser::Browser;
use crate::plant;
use crate::status::{PRIVATE, refused_rows};

pub const MARKUP: &str = "<img/src=x/onerror=alert(1)><u>press-7</u>";
const PASSWORD: &str = "correct-horse";

/// What must hold in every state, at both widths. `SPOOL_SCREENSHOTS` names a folder for the
/// pictures.
#[track_caller]
pub fn look(browser: &mut Browser, state: &str) {
    for (screen, width, height) in [("phone", 360, 740), ("desktop", 1120, 700)] {
        browser.resize(width, height);
        let fits = "document.documentElement.scrollWidth <= document.documentElement.clientWidth";
        assert_eq!(
            browser.evaluate(fits),
            true,
            "{state} is too wide for a {screen}"
        );
        if let Some(folder) = std::env::var_os("SPOOL_SCREENSHOTS") {
            fs::write(
                Path::new(&folder).join(format!("{state}-{screen}.png")),
                browser.screenshot(),
            )
            .unwrap();
        }
    }
    assert_eq!(
        browser.evaluate("document.querySelectorAll('img, u').length"),
        0,
        "text became markup"
    );
    let page = browser
        .evaluate("document.documentElement.outerHTML")
        .to_string();
    for unwanted in [PRIVATE, PASSWORD, "undefined", "NaN"] {
        assert!(
            !page.contains(unwanted),
            "{unwanted} shows when {state}:\n{page}"
        );
    }
}

#[test]
#[ignore = "needs chromium: run scripts/test-monitoring"]
fn it_shows_health_an_outage_a_pause_and_silence_and_keeps_text_as_text() {
    let mut plant = plant();
    plant.add_identity_columns();
    plant.clickhouse.set_users(&format!(
        "<users><edge><password>{PASSWORD}</password><profile>default</profile></edge></users>"
    ));
    plant
        .daemon
        .set("clickhouse.user", "edge")
        .set("clickhouse.password", PASSWORD)
        .set("spool.retain", "2s");
    plant
        .daemon
        .set(
            "clickhouse.sink_batch",
            spool_rig::json!({"sink_batch_interval_ms": 500}),
        )
        .start();
    let _load = Load::start(&plant.nats, Telemetry::run("load"), 160);
    plant
        .nats
        .publish([plant.telemetry.message(0).to("opex.v1.telemetry.lathe-2")]);
    let origin = format!("http://{}/", plant.daemon.port());
    let mut browser = Browser::open(&origin);

    browser.wait_for_text(".verdict.good", "Safe.");
    browser.wait_for_text(".flow", "opex.telemetry");
    let points = "document.querySelector('polyline')?.points.length ?? 0";
    wait_until("the charts have grown", || {
        browser.evaluate(points).as_u64() > Some(12)
    });
    look(&mut browser, "healthy");

    plant.clickhouse.stop();
    browser.wait_for_text(".verdict.warning", "refuses connections");
    browser.wait_for_text(".verdict", "Disk full in ");
    browser.wait_for_text(".link.warning", "cut off");
    wait_until("the outage shows in the charts", || {
        browser.evaluate(points).as_u64() > Some(30)
    });
    look(&mut browser, "outage");

    let received = plant.daemon.inspect()["received_rows"].as_u64().unwrap();
    plant.clickhouse.start();
    // With the view below they could not be looked for, and the restart would leave them
    // unconfirmed.
    wait_until("the rows from before the restart have settled", || {
        let status = plant.daemon.inspect();
        status["delivered_rows"].as_u64().unwrap()
            >= status["unsettled_rows"].as_u64().unwrap() + received
    });
    let subject = format!("opex.v1.telemetry.{MARKUP}");
    plant.nats.publish(refused_rows(3).map(|row| Message {
        subject: subject.clone(),
        ..row
    }));
    browser.wait_for_text(".stack", "3 rows");
    browser.wait_for_text(".stack", MARKUP);
    let view = format!("opex.`{MARKUP}`");
    plant.clickhouse.query(&format!(
        "CREATE MATERIALIZED VIEW {view} ENGINE = Null AS SELECT toUInt8('{PRIVATE}' || raw) AS no FROM opex.telemetry"
    ));
    browser.wait_for_text(".verdict.bad", "Paused.");
    browser.wait_for_text(".verdict.bad > p", MARKUP);
    look(&mut browser, "paused");

    plant.clickhouse.query(&format!("DROP VIEW {view}"));
    browser.wait_for_text(".verdict", "Safe.");
    browser.wait_for_text(".rows", "ClickHouse outage");
    browser.wait_for_text(".stack", "lathe-2\nsilent for");
    look(&mut browser, "silent");

    plant.daemon.stop();
    browser.wait_for_text("#stale", "out of date");
    look(&mut browser, "gone");
    assert_stays_at_home(&browser, &origin);
}

/// The page has thrown nothing, and asked nobody but `origin`.
#[track_caller]
pub fn assert_stays_at_home(browser: &Browser, origin: &str) {
    let events = |method: &'static str| {
        browser
            .events
            .iter()
            .filter(move |event| event["method"] == method)
    };
    assert_eq!(events("Runtime.exceptionThrown").next(), None);
    let urls = events("Network.requestWillBeSent")
        .map(|event| event["params"]["request"]["url"].as_str().unwrap());
    let urls: Vec<_> = urls.filter(|url| !url.starts_with("data:")).collect();
    assert!(urls.iter().all(|url| url.starts_with(origin)), "{urls:?}");
    assert_eq!(
        urls.iter().filter(|url| **url == origin).count(),
        1,
        "it was loaded once"
    );
}
