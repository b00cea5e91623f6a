//! An HTTP proxy that serves `CONNECT`, which nginx does not.

use std::io;
use std::net::SocketAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

use crate::{Port, RUNTIME, block_on};

pub struct Tunnel {
    server: JoinHandle<()>,
    port: Port,
}

impl Tunnel {
    /// Leads to `destination`, whatever is asked for. `login` is `user:password`.
    pub fn to(destination: &Port, login: &str) -> Tunnel {
        let (port, destination) = (Port::claim(), destination.address());
        let listener = block_on(TcpListener::bind(port.address())).expect("listen on our own port");
        let login = BASE64_STANDARD.encode(login);
        let server = RUNTIME.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(serve(client, destination, login.clone()));
            }
        });
        Tunnel { server, port }
    }

    pub fn port(&self) -> &Port {
        &self.port
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.server.abort();
    }
}

async fn serve(client: TcpStream, destination: SocketAddr, login: String) -> io::Result<()> {
    let (mut client, mut head) = (BufReader::new(client), String::new());
    while client.read_line(&mut head).await? > "\r\n".len() {}
    if !head.starts_with("CONNECT ") || !head.contains(&format!(": Basic {login}\r\n")) {
        return client
            .write_all(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
            .await;
    }
    let mut server = TcpStream::connect(destination).await?;
    client
        .write_all(b"HTTP/1.1 200 Connection established\r\n\r\n")
        .await?;
    tokio::io::copy_bidirectional(&mut client, &mut server)
        .await
        .map(drop)
}
