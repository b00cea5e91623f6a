//! What the daemon serves on `metrics.listen`.

use std::net::SocketAddr;
use std::sync::Arc;

use hyper::StatusCode;
use tokio::net::TcpListener;
use tracing::{info, warn};

use super::board::Board;
use super::http::{self, RETRY_AFTER, Response, TEXT, ok};
use super::metrics::Scrape;
use super::model::{Overall, Status};
use super::terminal::printable;

pub async fn serve(board: Arc<Board>, address: SocketAddr) {
    let listener = bind(address).await;
    info!(
        "the status page and metrics are at http://{}/",
        listener.local_addr().unwrap_or(address)
    );
    http::serve(listener, move |uri| {
        answer(board.clone(), uri.path().to_owned())
    })
    .await;
}

async fn bind(address: SocketAddr) -> TcpListener {
    let mut has_warned = false;
    loop {
        match TcpListener::bind(address).await {
            Ok(listener) => return listener,
            Err(error) if !std::mem::replace(&mut has_warned, true) => warn!(
                "cannot listen on {address}: {error}. Rows still flow, and spool keeps trying. \
                 Free the port, or change metrics.listen."
            ),
            Err(_) => {}
        }
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

async fn answer(board: Arc<Board>, path: String) -> Response {
    let view: fn(&Status) -> Response = match path.as_str() {
        "/" => return ok(http::HTML, include_str!("page/index.html")),
        "/page.js" => return ok(http::SCRIPT, include_str!("page/page.js")),
        "/healthz" if board.is_healthy() => return ok(TEXT, "ok\n"),
        "/healthz" => return http::unavailable("One of the threads hangs.\n"),
        "/readyz" => readiness,
        "/status.json" => http::json,
        "/metrics" => metrics,
        _ => {
            let hint = "Try /, /status.json, /metrics, /healthz or /readyz.\n";
            return http::shared_file(&path).unwrap_or_else(|| http::not_found(hint));
        }
    };
    let failed = || {
        http::respond(
            StatusCode::INTERNAL_SERVER_ERROR,
            TEXT,
            "The status could not be read.\n",
        )
    };
    board.view(view).await.unwrap_or_else(failed)
}

fn metrics(status: &Status) -> Response {
    let mut scrape = Scrape::default();
    scrape.add_daemon(&[], status);
    ok(http::METRICS, scrape.render_with_process())
}

fn readiness(status: &Status) -> Response {
    let unready = status
        .pipelines
        .iter()
        .filter(|pipeline| pipeline.state.is_trouble() || pipeline.state == Overall::Starting);
    let reasons = unready.map(|pipeline| {
        let state = pipeline.state.words();
        printable(&format!(
            "{} is {state}. {}",
            pipeline.name, pipeline.verdict.detail
        )) + "\n"
    });
    match reasons.collect::<String>() {
        reasons if reasons.is_empty() => ok(TEXT, "ready\n"),
        reasons => http::unavailable(reasons),
    }
}
