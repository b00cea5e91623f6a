//! The HTTP connection to one server: TLS, login, pacing and timeouts. It knows no SQL.

use std::convert::Infallible;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use reqwest::header::{self, HeaderMap, HeaderValue};
use reqwest::{Body, Certificate, Identity, Method, Proxy, redirect, retry};
use secrecy::ExposeSecret;
use tokio::time::{Instant, sleep_until};
use url::Url;

use super::error::Error;
use super::throttle::Throttle;
use crate::config;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Below the shortest keep-alive that ClickHouse has shipped with (3 s), so that we close first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
/// Bytes that we have handed over may still be in a buffer, leaving as slowly as this.
const SLOWEST_BYTES_PER_SECOND: f64 = 16_000.0;
/// A batch that needs longer was planned for a faster link, and must be made smaller.
const LONGEST_REQUEST: Duration = Duration::from_mins(10);
const MAX_PEM_BYTES: u64 = 4 << 20;
/// About what the headers of a request add to its URL.
const HEADER_BYTES: usize = 200;

pub struct Request {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Vec<Bytes>,
    /// How long nothing may move. A large upload gets up to as much again, for what is in buffers.
    pub patience: Duration,
    pub max_reply_bytes: usize,
}

#[derive(Debug, Default)]
pub struct Reply {
    pub status: u16,
    pub exception_code: Option<u32>,
    /// It has headers that only ClickHouse sets.
    pub from_clickhouse: bool,
    pub body: Vec<u8>,
    /// The body was neither cut short nor too long.
    pub whole: bool,
}

pub enum Failure {
    Stalled(Duration),
    Http(reqwest::Error),
}

#[derive(Clone)]
pub struct Http {
    client: reqwest::Client,
    login: HeaderMap,
    pems: Arc<Pems>,
}

#[derive(Default, PartialEq, Eq)]
struct Pems {
    authorities: Option<Vec<u8>>,
    identity: Option<Vec<u8>>,
}

impl Http {
    /// Reads the password and the TLS files. Loading the system's CA store is slow, so the
    /// `earlier` one's client is kept if those files are as they were.
    pub fn open(
        config: &config::ClickHouse,
        url: &Url,
        earlier: Option<&Http>,
    ) -> Result<Self, Error> {
        let mut pems = Pems::default();
        if let Some(tls) = &config.tls {
            pems.authorities = tls
                .ca_file
                .as_deref()
                .map(|file| read_pem("ca_file", file))
                .transpose()?;
            if let Some((certificate, key)) = &tls.identity {
                let both = [
                    read_pem("cert_file", certificate)?,
                    read_pem("key_file", key)?,
                ];
                pems.identity = Some(both.join(&b'\n'));
            }
        }
        let client = match earlier {
            Some(earlier) if *earlier.pems == pems => earlier.client.clone(),
            _ => http_client(config, url, &pems)?,
        };
        Ok(Self {
            client,
            login: login(config)?,
            pems: Arc::new(pems),
        })
    }

    /// Gives up when nothing has moved for a while, or the whole has taken far too long.
    pub async fn send(self, request: Request, throttle: Arc<Throttle>) -> Result<Reply, Failure> {
        let Request {
            method,
            url,
            headers,
            body,
            patience,
            max_reply_bytes,
        } = request;
        if let Some(turn) = throttle.book(url.as_str().len() + HEADER_BYTES) {
            sleep_until(turn).await;
        }
        let watchdog = Arc::new(Watchdog::new(patience));
        let length: usize = body.iter().map(Bytes::len).sum();
        let sending = (self
            .client
            .request(method, url)
            .headers(self.login)
            .headers(headers))
        .header(header::CONTENT_LENGTH, length)
        .body(paced(body, throttle, watchdog.clone()))
        .send();
        let response = watchdog
            .watch(sending)
            .await
            .ok_or(Failure::Stalled(patience))?;
        Ok(receive(
            response.map_err(|error| Failure::Http(error.without_url()))?,
            &watchdog,
            max_reply_bytes,
        )
        .await)
    }
}

struct Watchdog {
    patience: Duration,
    deadline: Mutex<Instant>,
    last_deadline: Instant,
}

impl Watchdog {
    fn new(patience: Duration) -> Self {
        let now = Instant::now();
        Self {
            patience,
            deadline: Mutex::new(now + patience),
            last_deadline: now + patience.max(LONGEST_REQUEST),
        }
    }

    fn feed(&self, moved_at: Instant, bytes_sent: usize) {
        let buffered = Duration::from_secs_f64(bytes_sent as f64 / SLOWEST_BYTES_PER_SECOND);
        *self.deadline.lock() = self
            .last_deadline
            .min(moved_at + self.patience + buffered.min(self.patience));
    }

    async fn watch<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let starved = async {
            loop {
                let deadline = *self.deadline.lock();
                if deadline <= Instant::now() {
                    break;
                }
                sleep_until(deadline).await;
            }
        };
        tokio::select! {
            result = work => Some(result),
            () = starved => None,
        }
    }
}

fn paced(chunks: Vec<Bytes>, throttle: Arc<Throttle>, watchdog: Arc<Watchdog>) -> Body {
    let size = throttle.piece_bytes();
    let pieces = chunks.into_iter().flat_map(move |chunk| {
        (0..chunk.len())
            .step_by(size)
            .map(move |start| chunk.slice(start..chunk.len().min(start + size)))
    });
    let mut bytes_sent = 0;
    Body::wrap_stream(stream::iter(pieces).then(move |piece| {
        let turn = throttle.book(piece.len());
        bytes_sent += piece.len();
        watchdog.feed(turn.unwrap_or_else(Instant::now), bytes_sent);
        async move {
            if let Some(turn) = turn {
                sleep_until(turn).await;
            }
            Ok::<_, Infallible>(piece)
        }
    }))
}

async fn receive(mut response: reqwest::Response, watchdog: &Watchdog, max_bytes: usize) -> Reply {
    let headers = response.headers();
    let compressed = headers
        .get(header::CONTENT_ENCODING)
        .is_some_and(|encoding| encoding == "zstd");
    let code = |value: &HeaderValue| {
        value
            .to_str()
            .ok()
            .and_then(|code| code.parse().ok())
            .unwrap_or(0)
    };
    let mut reply = Reply {
        status: response.status().as_u16(),
        exception_code: headers.get("x-clickhouse-exception-code").map(code),
        from_clickhouse: headers.contains_key("x-clickhouse-summary")
            || headers.contains_key("x-clickhouse-query-id"),
        ..Reply::default()
    };
    while reply.body.len() <= max_bytes && !reply.whole {
        watchdog.feed(Instant::now(), 0);
        match watchdog.watch(response.chunk()).await {
            Some(Ok(Some(chunk))) => reply.body.extend_from_slice(&chunk),
            Some(Ok(None)) => reply.whole = true,
            Some(Err(_)) | None => break,
        }
    }
    if compressed && !reply.body.is_empty() {
        let mut plain = Vec::new();
        let read = zstd::Decoder::with_buffer(reply.body.as_slice())
            .and_then(|decoder| decoder.take(max_bytes as u64).read_to_end(&mut plain));
        reply.whole &= read.is_ok_and(|bytes| bytes < max_bytes);
        reply.body = plain;
    }
    reply
}

fn http_client(
    config: &config::ClickHouse,
    url: &Url,
    pems: &Pems,
) -> Result<reqwest::Client, Error> {
    let mut builder = reqwest::Client::builder()
        .user_agent(concat!("spool/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        .retry(retry::never())
        .no_proxy()
        .connect_timeout(CONNECT_TIMEOUT)
        .pool_idle_timeout(IDLE_TIMEOUT)
        .pool_max_idle_per_host(1);
    let mut uses_tls = url.scheme() == "https";
    if let Some(config::Proxy(proxy)) = &config.proxy {
        uses_tls |= proxy.expose_secret().starts_with("https:");
        // The parser's own words could quote the password.
        let unusable = |_| {
            Error::operator(
                "clickhouse.proxy is not a URL",
                "Write it as http://HOST:PORT.",
            )
        };
        builder = builder.proxy(Proxy::all(proxy.expose_secret()).map_err(unusable)?);
    }
    if let Some(pem) = &pems.authorities {
        let authorities = Certificate::from_pem_bundle(pem).unwrap_or_default();
        if authorities.is_empty() {
            return Err(Error::operator(
                "clickhouse.tls.ca_file holds no certificate",
                "Give it the certificate authority's certificate, in PEM form.",
            ));
        }
        builder = builder.tls_certs_only(authorities);
    } else if !uses_tls {
        // Otherwise the system's CA store is loaded, and a box without one could not even speak
        // HTTP.
        builder = builder.tls_certs_only([]);
    }
    if let Some(pem) = &pems.identity {
        builder = builder.identity(Identity::from_pem(pem).map_err(|_| {
            Error::operator(
                "clickhouse.tls.cert_file and key_file do not hold a certificate and its key",
                "Give both in PEM form, the key without a passphrase.",
            )
        })?);
    }
    builder.build().map_err(|error| {
        Error::operator(
            format!("TLS for ClickHouse cannot be set up: {}", super::error::root_cause(&error)),
            "Check the files under clickhouse.tls. A box with no CA store needs clickhouse.tls.ca_file.",
        )
    })
}

fn read_pem(key: &str, file: &Path) -> Result<Vec<u8>, Error> {
    let mut pem = Vec::new();
    match std::fs::File::open(file).and_then(|file| file.take(MAX_PEM_BYTES).read_to_end(&mut pem))
    {
        Ok(_) => Ok(pem),
        Err(error) => Err(Error::operator(
            format!(
                "clickhouse.tls.{key} {} cannot be read: {error}",
                file.display()
            ),
            "Check the path, and that spool's user may read it.",
        )),
    }
}

fn login(config: &config::ClickHouse) -> Result<HeaderMap, Error> {
    if config.user.is_none() && config.password.is_none() {
        return Ok(HeaderMap::new());
    }
    let password = config
        .password
        .as_ref()
        .map(config::Secret::read)
        .transpose()
        .map_err(|error| {
            Error::operator(
                format!("the password for ClickHouse is not at hand: {error}"),
                "Check clickhouse.password_file.",
            )
        })?;
    let password = password.as_ref().map_or("", ExposeSecret::expose_secret);
    let user = config.user.as_deref().unwrap_or("default");
    // Basic carries any password, but no colon in a name.
    let fields = if user.contains(':') {
        vec![
            ("x-clickhouse-user", user.to_owned()),
            ("x-clickhouse-key", password.to_owned()),
        ]
    } else {
        vec![(
            "authorization",
            format!(
                "Basic {}",
                BASE64_STANDARD.encode(format!("{user}:{password}"))
            ),
        )]
    };
    let mut headers = HeaderMap::new();
    for (name, text) in fields {
        let mut value = HeaderValue::from_bytes(text.as_bytes()).map_err(|_| {
            Error::operator(
                "HTTP cannot carry a login with both a colon in its name and a control character",
                "Change clickhouse.user or its password.",
            )
        })?;
        value.set_sensitive(true);
        headers.insert(name, value);
    }
    Ok(headers)
}
