//! A read-only HTTP listener, with a bound on its clients and their time.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use super::terminal::printable_json;

pub const RETRY_AFTER: Duration = Duration::from_secs(2);
const MAX_CLIENTS: usize = 32;
const CLIENT_LIFETIME: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: usize = 32 << 10;

pub const TEXT: &str = "text/plain; charset=utf-8";
pub const HTML: &str = "text/html; charset=utf-8";
pub const CSS: &str = "text/css; charset=utf-8";
pub const SCRIPT: &str = "text/javascript; charset=utf-8";
pub const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";
/// Even if a text did get into the page as markup, it could run nothing and reach nobody.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
                      img-src data:; base-uri 'none'; form-action 'none'";

pub type Response = hyper::Response<Full<Bytes>>;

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

/// Has `answer` answer each GET and HEAD, for ever.
pub async fn serve<Answer>(
    listener: TcpListener,
    answer: impl Fn(Uri) -> Answer + Clone + Send + 'static,
) where
    Answer: Future<Output = Response> + Send,
{
    let mut clients = Clients::default();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let answer = answer.clone();
        let service = service_fn(move |request: hyper::Request<_>| {
            let (answer, (head, _)) = (answer.clone(), request.into_parts());
            async move {
                let is_reading = matches!(head.method, Method::GET | Method::HEAD);
                Ok::<_, Infallible>(if is_reading {
                    answer(head.uri).await
                } else {
                    read_only()
                })
            }
        });
        let mut http = http1::Builder::new();
        http.keep_alive(false)
            .half_close(true)
            .max_buf_size(MAX_REQUEST_BYTES);
        clients.admit(http.serve_connection(TokioIo::new(stream), service));
        // A crowd must not push a client out before it has had a turn.
        tokio::task::yield_now().await;
    }
}

pub fn not_found(hint: &'static str) -> Response {
    respond(StatusCode::NOT_FOUND, TEXT, hint)
}

pub fn unavailable(reason: impl Into<Bytes>) -> Response {
    respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, reason)
}

pub fn json(value: &impl serde::Serialize) -> Response {
    let json = serde_json::to_string(value).unwrap_or_default();
    ok("application/json", printable_json(&json).into_owned())
}

/// The files that the daemon's page and the fleet's share.
pub fn shared_file(path: &str) -> Option<Response> {
    match path {
        "/page.css" => Some(ok(CSS, include_str!("page/page.css"))),
        "/parts.js" => Some(ok(SCRIPT, include_str!("page/parts.js"))),
        _ => None,
    }
}

fn read_only() -> Response {
    let mut response = respond(
        StatusCode::METHOD_NOT_ALLOWED,
        TEXT,
        "Everything here is read-only.\n",
    );
    response
        .headers_mut()
        .insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
    response
}

pub fn ok(content_type: &'static str, body: impl Into<Bytes>) -> Response {
    respond(StatusCode::OK, content_type, body)
}

pub fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_SECURITY_POLICY, POLICY),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
