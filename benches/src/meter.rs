//! A relay before ClickHouse that only counts. Unlike the rig's proxy, it leaves connections open.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use spool_rig::{ClickHouse, Port, block_on};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

#[derive(Default)]
struct Counts {
    bytes: AtomicU64,
    answers: AtomicU64,
}

pub struct Meter {
    counts: Arc<Counts>,
    port: Port,
}

impl Meter {
    pub fn before(clickhouse: &ClickHouse) -> Self {
        let meter = Self {
            counts: Arc::default(),
            port: Port::claim(),
        };
        let (server, counts) = (clickhouse.http_port().address(), meter.counts.clone());
        block_on(async {
            let listener = TcpListener::bind(meter.port.address())
                .await
                .expect("listen on our own port");
            tokio::spawn(async move {
                while let Ok((client, _)) = listener.accept().await {
                    tokio::spawn(relay(client, server, counts.clone()));
                }
            });
        });
        meter
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.port)
    }

    /// In both directions, with HTTP's headers and without TCP's.
    pub fn bytes(&self) -> u64 {
        self.counts.bytes.load(Ordering::Relaxed)
    }

    pub fn requests(&self) -> u64 {
        self.counts.answers.load(Ordering::Relaxed)
    }
}

async fn relay(mut client: TcpStream, server: SocketAddr, counts: Arc<Counts>) -> io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    tokio::select! {
        ended = copy(from_client, to_server, &counts) => ended,
        ended = copy(from_server, to_client, &counts) => ended,
    }
}

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    counts: &Counts,
) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        let length = from.read(&mut buffer).await?;
        if length == 0 {
            return Ok(());
        }
        let bytes = &buffer[..length];
        counts.bytes.fetch_add(length as u64, Ordering::Relaxed);
        // A client sends no request before it has the last answer, so each answer begins a read.
        counts
            .answers
            .fetch_add(bytes.starts_with(b"HTTP/1.1 ").into(), Ordering::Relaxed);
        to.write_all(bytes).await?;
    }
}
