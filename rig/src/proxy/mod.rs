//! A proxy before ClickHouse, for the faults of a network that a real server cannot show.
//!
//! An *insert* is a request with an `insert_deduplication_token`: those alone carry rows.
//! Each connection serves one request.

mod exchange;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::Instant;

use crate::{ClickHouse, Port, RUNTIME, wait_until};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fault {
    Pass,
    /// The next insert is carried out, but its reply is lost. Then the fault becomes `Pass`.
    LoseReply,
    /// The same, and then it becomes `Refuse`.
    LoseReplyThenRefuse,
    /// Nothing listens.
    Refuse,
    /// Requests are neither forwarded nor answered, and are cut when the fault changes.
    Stall,
    /// The same, for inserts only.
    StallInserts,
    /// The server gets the first half of each insert's body, and both connections are cut.
    CutBody,
    /// The proxy answers every request itself.
    Answer(Answer),
    /// The same, for inserts only.
    AnswerInserts(Answer),
    /// A body of more bytes than this gets 413.
    BodyLimit(usize),
    /// A body of more bytes than this gets no answer, and its connection is cut.
    HangUpOver(usize),
    /// Of a URL's parameters only the query and its data arrive, as behind chproxy.
    Gateway,
    /// A slow link. `delay` is for the round trip; a cut ends every request in flight.
    ThinLink {
        bytes_per_second: u64,
        delay: Duration,
        cut_every: Option<Duration>,
    },
}

/// A canned HTTP response.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Answer {
    status: u16,
    headers: String,
    body: String,
}

impl Answer {
    pub fn new(status: u16, body: &str) -> Answer {
        Answer {
            status,
            headers: String::new(),
            body: body.to_owned(),
        }
    }

    /// What ClickHouse says when it throws the error `code`.
    pub fn exception(status: u16, code: u32, text: &str) -> Answer {
        Answer::new(status, &format!("Code: {code}. DB::Exception: {text}\n"))
            .header("X-ClickHouse-Exception-Code", &code.to_string())
    }

    pub fn header(mut self, name: &str, value: &str) -> Answer {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }

    fn to_http(&self) -> String {
        let Answer {
            status,
            headers,
            body,
        } = self;
        let length = body.len();
        format!(
            "HTTP/1.1 {status} Canned\r\nConnection: close\r\nContent-Length: {length}\r\n{headers}\r\n{body}"
        )
    }
}

/// What has reached the proxy, whether or not it went on.
#[derive(Debug, Clone, Default)]
pub struct Traffic {
    pub requests: u64,
    pub inserts: u64,
    /// The bodies of inserts, as sent.
    pub insert_bytes: u64,
    /// Everything from the client, headers too.
    pub bytes: u64,
    /// Requests that were lost, cut, stalled or answered by the proxy.
    pub faults: u64,
    /// Each insert's token, in order.
    pub tokens: Vec<String>,
}

struct Shared {
    server: SocketAddr,
    fault: watch::Sender<Fault>,
    listening: AtomicBool,
    traffic: Mutex<Traffic>,
    started: Instant,
    /// When the thin link will have carried all that it was given.
    link_free_at: Mutex<Instant>,
}

impl Shared {
    fn traffic(&self) -> MutexGuard<'_, Traffic> {
        self.traffic.lock().expect("no holder panics")
    }
}

pub struct Proxy {
    shared: Arc<Shared>,
    server: JoinHandle<()>,
    port: Port,
}

impl Proxy {
    /// Passes everything until it is told otherwise.
    pub fn before(clickhouse: &ClickHouse) -> Proxy {
        Proxy::to(clickhouse.http_port())
    }

    pub fn to(server: &Port) -> Proxy {
        let shared = Arc::new(Shared {
            server: server.address(),
            fault: watch::Sender::new(Fault::Pass),
            listening: AtomicBool::new(false),
            traffic: Mutex::default(),
            started: Instant::now(),
            link_free_at: Mutex::new(Instant::now()),
        });
        let port = Port::claim();
        let proxy = Proxy {
            server: RUNTIME.spawn(serve(port.address(), shared.clone())),
            shared,
            port,
        };
        proxy.set(Fault::Pass);
        proxy
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.port)
    }

    /// Applies to every request that arrives after this returns.
    #[track_caller]
    pub fn set(&self, fault: Fault) {
        self.shared.fault.send_replace(fault);
        wait_until("the proxy has opened or closed its port", || {
            self.shared.listening.load(Ordering::SeqCst)
                != (*self.shared.fault.borrow() == Fault::Refuse)
        });
    }

    pub fn traffic(&self) -> Traffic {
        self.shared.traffic().clone()
    }

    /// Waits until `count` requests in all have met a fault.
    #[track_caller]
    pub fn wait_for_faults(&self, count: u64) {
        wait_until(&format!("{count} requests have met a fault"), || {
            self.shared.traffic().faults >= count
        });
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.server.abort();
    }
}

async fn serve(address: SocketAddr, shared: Arc<Shared>) {
    let mut fault = shared.fault.subscribe();
    let mut exchanges = JoinSet::new();
    loop {
        fault.wait_for(|fault| *fault != Fault::Refuse).await.ok();
        // A child that is being forked can hold the last listener for a moment.
        let Ok(listener) = TcpListener::bind(address).await else {
            tokio::time::sleep(Duration::from_millis(5)).await;
            continue;
        };
        shared.listening.store(true, Ordering::SeqCst);
        loop {
            tokio::select! {
                Ok((client, _)) = listener.accept() => {
                    exchanges.spawn(exchange::serve(client, shared.clone()));
                }
                Some(_) = exchanges.join_next() => {}
                _ = fault.wait_for(|fault| *fault == Fault::Refuse) => break,
            }
        }
        drop(listener);
        shared.listening.store(false, Ordering::SeqCst);
    }
}
