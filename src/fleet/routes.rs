//! `spool fleet --listen`: the page, and `/metrics` for boxes that Prometheus cannot reach.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::Uri;
use tokio::net::TcpListener;
use tokio::sync::Mutex;

use super::table::StatusTable;
use super::view::Fleet;
use crate::clickhouse::Error;
use crate::status::http::{self, Response, ok};
use crate::status::{Scrape, printable};

/// However many people look, ClickHouse is asked for the fleet no more often than this.
const FRESH: Duration = Duration::from_secs(1);

/// Behind a lock, so that it runs one query at a time.
struct Source {
    table: StatusTable,
    last: Option<(Instant, Result<Fleet, Error>)>,
}

pub async fn serve(table: StatusTable, listener: TcpListener) {
    let source = Arc::new(Mutex::new(Source { table, last: None }));
    http::serve(listener, move |uri| answer(source.clone(), uri)).await;
}

async fn answer(source: Arc<Mutex<Source>>, uri: Uri) -> Response {
    match uri.path() {
        "/" => ok(http::HTML, include_str!("page/index.html")),
        "/fleet.css" => ok(http::CSS, include_str!("page/fleet.css")),
        "/fleet.js" => ok(http::SCRIPT, include_str!("page/fleet.js")),
        "/healthz" => ok(http::TEXT, "ok\n"),
        "/fleet.json" => ask(source, |source| Ok(http::json(source.fleet()?))).await,
        "/metrics" => {
            ask(source, |source| {
                Ok(ok(http::METRICS, metrics(source.fleet()?)))
            })
            .await
        }
        "/day.json" => {
            let mut query = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
            let Some(name) = query
                .find(|(key, _)| key == "box")
                .map(|(_, name)| name.into_owned())
            else {
                return http::not_found("Name a box: /day.json?box=NAME\n");
            };
            ask(source, move |source| {
                Ok(http::json(
                    &serde_json::json!({"steps": source.table.last_day(&name)?}),
                ))
            })
            .await
        }
        path => http::shared_file(path)
            .unwrap_or_else(|| http::not_found("Try /, /fleet.json, /metrics or /healthz.\n")),
    }
}

/// While ClickHouse does not answer, nothing is known of any box, and no old answer stands in.
async fn ask(
    source: Arc<Mutex<Source>>,
    draw: impl FnOnce(&mut Source) -> Result<Response, Error> + Send + 'static,
) -> Response {
    let mut source = source.lock_owned().await;
    match tokio::task::spawn_blocking(move || draw(&mut source)).await {
        Ok(Ok(response)) => response,
        Ok(Err(error)) => http::unavailable(
            printable(&format!(
                "{error}. {}",
                error.fix.as_deref().unwrap_or_default()
            )) + "\n",
        ),
        Err(_) => http::unavailable("The reports could not be read.\n"),
    }
}

impl Source {
    fn fleet(&mut self) -> Result<&Fleet, Error> {
        self.last.take_if(|(read, _)| read.elapsed() > FRESH);
        let (_, fleet) = self.last.get_or_insert_with(|| {
            let fleet = Fleet::read(&self.table);
            (Instant::now(), fleet)
        });
        fleet.as_ref().map_err(Clone::clone)
    }
}

fn metrics(fleet: &Fleet) -> String {
    let mut scrape = Scrape::default();
    for member in &fleet.boxes {
        let name = match member.place_in_name {
            1 => member.name.clone(),
            place => format!("{} ({place})", member.name),
        };
        let own = ("box", name.as_str());
        let is_silent = member.silent || member.status.pipelines.is_empty();
        scrape.add(
            "box_silent",
            "1 if nothing recent is known of the box.",
            &[own],
            u8::from(is_silent).into(),
        );
        let last_seen = member.last_seen.as_millisecond() as f64 / 1e3;
        scrape.add(
            "box_last_seen_timestamp_seconds",
            "When its last report came.",
            &[own],
            last_seen,
        );
        for (label, value) in &member.labels {
            scrape.add(
                "box_label",
                "1 for each of its labels.",
                &[own, ("label", label), ("value", value)],
                1.0,
            );
        }
        // As with a target that is down, its last figures must not pass for today's.
        if !is_silent {
            scrape.add_daemon(&[own], &member.status);
        }
    }
    scrape.render()
}
