//! The read-only HTTP listener.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tracing::{info, warn};

use super::board::Board;
use super::model::{Overall, Status};
use super::terminal::{printable, printable_json};

pub const RETRY_AFTER: Duration = Duration::from_secs(2);
const MAX_CLIENTS: usize = 32;
const CLIENT_LIFETIME: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: usize = 32 << 10;

const TEXT: &str = "text/plain; charset=utf-8";
/// Even if a text did get into the page as markup, it could run nothing and reach nobody.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
                      img-src data:; base-uri 'none'; form-action 'none'";

type Response = hyper::Response<Full<Bytes>>;

/// The newest connections. The oldest gives way, so idle clients cannot keep a health check out.
#[derive(Default)]
pub struct Clients(VecDeque<JoinHandle<()>>);

impl Clients {
    pub fn admit(&mut self, client: impl Future + Send + 'static) {
        self.0.retain(|task| !task.is_finished());
        if self.0.len() == MAX_CLIENTS
            && let Some(oldest) = self.0.pop_front()
        {
            oldest.abort();
        }
        self.0.push_back(tokio::spawn(async move {
            let _ = tokio::time::timeout(CLIENT_LIFETIME, client).await;
        }));
    }
}

pub async fn serve(board: Arc<Board>, address: SocketAddr) {
    let listener = bind(address).await;
    info!("the status page and metrics are at http://{}/", listener.local_addr().unwrap_or(address));
    let mut clients = Clients::default();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let board = board.clone();
        let service = service_fn(move |request: hyper::Request<_>| {
            let (board, (head, _)) = (board.clone(), request.into_parts());
            async move { Ok::<_, Infallible>(answer(board, &head.method, head.uri.path()).await) }
        });
        let mut http = http1::Builder::new();
        http.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_BYTES);
        clients.admit(http.serve_connection(TokioIo::new(stream), service));
        // A crowd must not push a client out before it has had a turn.
        tokio::task::yield_now().await;
    }
}

async fn bind(address: SocketAddr) -> TcpListener {
    let mut has_warned = false;
    loop {
        match TcpListener::bind(address).await {
            Ok(listener) => return listener,
            Err(error) if !std::mem::replace(&mut has_warned, true) => warn!(
                "cannot listen on {address}: {error}. Rows still flow, and we keep trying. \
                 Free the port, or change metrics.listen."
            ),
            Err(_) => {}
        }
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

async fn answer(board: Arc<Board>, method: &Method, path: &str) -> Response {
    if !matches!(*method, Method::GET | Method::HEAD) {
        let mut response = respond(StatusCode::METHOD_NOT_ALLOWED, TEXT, "Everything here is read-only.\n");
        response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
        return response;
    }
    let view: fn(&Board, &Status) -> Response = match path {
        "/" => return ok("text/html; charset=utf-8", include_str!("page/index.html")),
        "/page.css" => return ok("text/css; charset=utf-8", include_str!("page/page.css")),
        "/page.js" => return ok("text/javascript; charset=utf-8", include_str!("page/page.js")),
        "/healthz" if board.is_healthy() => return ok(TEXT, "ok\n"),
        "/healthz" => return respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, "One of the threads hangs.\n"),
        "/readyz" => |_, status| readiness(status),
        "/status.json" => |_, status| {
            let json = serde_json::to_string(status).unwrap_or_default();
            ok("application/json", printable_json(&json).into_owned())
        },
        "/metrics" => {
            |board, status| ok("text/plain; version=0.0.4; charset=utf-8", board.metrics.render(status))
        }
        _ => {
            return respond(
                StatusCode::NOT_FOUND,
                TEXT,
                "Try /, /status.json, /metrics, /healthz or /readyz.\n",
            );
        }
    };
    let failed = || respond(StatusCode::INTERNAL_SERVER_ERROR, TEXT, "The status could not be read.\n");
    board.view(view).await.unwrap_or_else(failed)
}

fn readiness(status: &Status) -> Response {
    let unready = status
        .pipelines
        .iter()
        .filter(|pipeline| pipeline.state.is_trouble() || pipeline.state == Overall::Starting);
    let reasons = unready.map(|pipeline| {
        let state = pipeline.state.words();
        printable(&format!("{} is {state}. {}", pipeline.name, pipeline.verdict.detail)) + "\n"
    });
    match reasons.collect::<String>() {
        reasons if reasons.is_empty() => ok(TEXT, "ready\n"),
        reasons => respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, reasons),
    }
}

fn ok(content_type: &'static str, body: impl Into<Bytes>) -> Response {
    respond(StatusCode::OK, content_type, body)
}

fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_SECURITY_POLICY, POLICY),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
