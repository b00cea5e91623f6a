//! One address before several servers. Each connection goes to one of them at random.
//!
//! A [`Proxy`](crate::Proxy) in front of it makes each request a connection of its own.

use std::net::SocketAddr;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use crate::{ClickHouse, Port, RUNTIME, block_on};

pub struct Balancer {
    servers: watch::Sender<Vec<SocketAddr>>,
    task: JoinHandle<()>,
    port: Port,
}

impl Balancer {
    pub fn before(servers: &[&ClickHouse]) -> Balancer {
        let (port, (sender, receiver)) = (Port::claim(), watch::channel(Vec::new()));
        let listener =
            block_on(TcpListener::bind(port.address())).expect("listen on a claimed port");
        let balancer = Balancer {
            servers: sender,
            task: RUNTIME.spawn(serve(listener, receiver)),
            port,
        };
        balancer.route_to(servers);
        balancer
    }

    /// As after a health check: connections to any other server are cut.
    pub fn route_to(&self, servers: &[&ClickHouse]) {
        self.servers.send_replace(
            servers
                .iter()
                .map(|server| server.http_port().address())
                .collect(),
        );
    }

    pub fn port(&self) -> &Port {
        &self.port
    }
}

impl Drop for Balancer {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn serve(listener: TcpListener, servers: watch::Receiver<Vec<SocketAddr>>) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        connections.spawn(relay(client, servers.clone()));
    }
}

/// To the first server that takes the connection.
async fn relay(mut client: TcpStream, mut servers: watch::Receiver<Vec<SocketAddr>>) {
    let mut addresses = servers.borrow().clone();
    fastrand::shuffle(&mut addresses);
    for address in addresses {
        if let Ok(mut server) = TcpStream::connect(address).await {
            tokio::select! {
                _ = tokio::io::copy_bidirectional(&mut client, &mut server) => {}
                _ = servers.wait_for(|servers| !servers.contains(&address)) => {}
            }
            return;
        }
    }
}
