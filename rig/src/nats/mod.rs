//! A real nats-server with JetStream: alone, in a cluster, or as a leaf node.

mod client;
mod watch;

use std::fs;
use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use async_nats::ConnectOptions;
use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;

use crate::{Port, Process, scratch_dir, servers, wait_until_ok};
use client::Login;
pub use client::{Message, NatsClient};
pub use watch::Watch;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum NatsVersion {
    /// The one on PATH, or else the newest.
    #[default]
    Default,
    V2_9,
    V2_10,
    Newest,
}

impl NatsVersion {
    pub const ALL: [NatsVersion; 3] = [NatsVersion::V2_9, NatsVersion::V2_10, NatsVersion::Newest];
}

#[derive(Clone, Default)]
pub struct NatsBuilder {
    version: NatsVersion,
    config: String,
    jetstream: String,
    dir: Option<PathBuf>,
    login: Option<Login>,
}

impl NatsBuilder {
    pub fn version(mut self, version: NatsVersion) -> Self {
        self.version = version;
        self
    }

    /// Adds lines to the server's config.
    pub fn config(mut self, text: &str) -> Self {
        self.config += &format!("{text}\n");
        self
    }

    /// Adds lines inside its `jetstream` block, such as `sync_interval: always`.
    pub fn jetstream(mut self, text: &str) -> Self {
        self.jetstream += &format!("{text}\n");
        self
    }

    /// Keeps the streams here. The config and the log stay elsewhere, out of reach of a power cut.
    pub fn dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.dir = Some(dir.into());
        self
    }

    /// How the rig itself connects, when the config demands a login or TLS.
    pub fn login(mut self, options: impl Fn() -> ConnectOptions + Send + Sync + 'static) -> Self {
        self.login = Some(Arc::new(options));
        self
    }

    pub fn start(self) -> Nats {
        self.start_with(None)
    }

    /// Starts three servers, and waits until they have a leader.
    pub fn start_cluster(self) -> [Nats; 3] {
        let ports = [(); 3].map(|()| Port::claim());
        let routes = json!(ports.each_ref().map(|port| format!("nats://{port}")));
        let nodes = ports.map(|port| {
            let mut node = self.clone();
            node.dir = node.dir.map(|dir| dir.join(port.number().to_string()));
            node.config(&format!(
                "cluster {{ name: rig, listen: \"{port}\", routes: {routes} }}"
            ))
            .start_with(Some(port))
        });
        wait_until_ok("the cluster has a leader", || {
            nodes[0].try_api("STREAM.NAMES", &json!({}))
        });
        nodes
    }

    /// Starts a hub, and a leaf node whose JetStream has `domain`. Returns `(hub, leaf)`.
    pub fn start_hub_and_leaf(self, domain: &str) -> (Nats, Nats) {
        let port = Port::claim();
        let remote = format!("leafnodes {{ remotes: [{{ url: \"nats://{port}\" }}] }}");
        let hub = NatsBuilder {
            dir: None,
            ..self.clone()
        }
        .jetstream("domain: hub")
        .config(&format!("leafnodes {{ listen: \"{port}\" }}"))
        .start_with(Some(port));
        let leaf = self
            .jetstream(&format!("domain: {domain}"))
            .config(&remote)
            .start();
        wait_until_ok("the hub reaches the leaf", || {
            hub.request(&format!("$JS.{domain}.API.INFO"), "")
        });
        (hub, leaf)
    }

    fn start_with(self, peer_port: Option<Port>) -> Nats {
        let (home, port) = (scratch_dir("nats"), Port::claim());
        let name = format!("nats-{}", port.number());
        let store = self.dir.unwrap_or_else(|| home.path().join("store"));
        let config = format!(
            "server_name: {name}\nlisten: \"{port}\"\njetstream {{\nstore_dir: {}\n{}}}\n{}",
            json!(store),
            self.jetstream,
            self.config,
        );
        fs::write(home.path().join("nats.conf"), config).expect("write the config");
        let mut server = Nats {
            process: Process::new(&name),
            client: NatsClient::new(format!("nats://{port}"), self.login),
            program: servers::nats_server(self.version),
            name,
            port,
            _peer_port: peer_port,
            store,
            home,
        };
        server.start();
        server
    }
}

/// A server. It dereferences to a [`NatsClient`] that is connected to it.
pub struct Nats {
    process: Process,
    client: NatsClient,
    program: PathBuf,
    name: String,
    port: Port,
    _peer_port: Option<Port>,
    store: PathBuf,
    home: TempDir,
}

impl Nats {
    pub fn builder() -> NatsBuilder {
        NatsBuilder::default()
    }

    /// A running server with no streams.
    pub fn started() -> Nats {
        Nats::builder().start()
    }

    /// Starts it again with the same port and store, and waits until it listens.
    #[track_caller]
    pub fn start(&mut self) {
        let mut command = Command::new(&self.program);
        command.arg("--config").arg(self.config_path());
        self.process.start(command);
        self.process.wait_until_ready(|| self.port.is_listening());
        self.client.disconnect();
    }

    #[track_caller]
    pub fn stop(&mut self) {
        self.process.stop();
        self.client.disconnect();
    }

    pub fn kill(&mut self) {
        self.process.kill();
        self.client.disconnect();
    }

    #[track_caller]
    pub fn restart(&mut self) {
        self.stop();
        self.start();
    }

    /// Tells the server to shed its clients and end. `process().wait()` waits for that.
    #[track_caller]
    pub fn enter_lame_duck_mode(&mut self) {
        self.process.signal(Signal::USR2);
    }

    /// What a cluster calls this server, as in a stream's `cluster.leader`.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn port(&self) -> &Port {
        &self.port
    }

    /// Read at each start, so a test can edit it in between.
    pub fn config_path(&self) -> PathBuf {
        self.home.path().join("nats.conf")
    }

    /// The files of a stream's messages. Those of its consumers lie elsewhere.
    pub fn messages_dir(&self, stream: &str) -> PathBuf {
        self.store
            .join("jetstream/$G/streams")
            .join(stream)
            .join("msgs")
    }

    pub fn process(&mut self) -> &mut Process {
        &mut self.process
    }
}

impl Deref for Nats {
    type Target = NatsClient;

    fn deref(&self) -> &NatsClient {
        &self.client
    }
}
