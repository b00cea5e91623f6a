//! The guest, the ClickHouse that it delivers to, and the link between them.

use std::path::Path;

use anyhow::ensure;
use spool_rig::telemetry::{self, CONSUMER, IDENTITY_COLUMNS, STREAM, TABLE};
use spool_rig::{
    ClickHouse, Count, NatsClient, NatsVersion, Proxy, Telemetry, Value, json, servers, wait_for,
    wait_until_ok,
};

use crate::guest::{Guest, UPLINK};
use crate::setting;

/// Where the packages lie in the guest.
pub const PACKAGE: &str = "/root/current.deb";
pub const FIRST_PACKAGE: &str = "/root/first.deb";

pub const CONFIG: &str = "/etc/spool/spool.yaml";

pub struct Site {
    pub guest: Guest,
    pub link: Proxy,
    pub clickhouse: ClickHouse,
    telemetry: Telemetry,
}

impl Site {
    /// The guest is running, and the stream and the table exist. spool is not installed.
    pub fn new() -> Site {
        let clickhouse = ClickHouse::started();
        clickhouse.query("CREATE DATABASE opex");
        clickhouse.query(&telemetry::table_sql(TABLE, &IDENTITY_COLUMNS));
        let link = Proxy::before(&clickhouse);

        let link_url: reqwest::Url = link.url().parse().expect("the proxy has a URL");
        let mut guest = Guest::new(link_url.port().expect("the URL has a port"));
        guest.add_file(
            &servers::nats_server(NatsVersion::Newest),
            "/usr/local/bin/nats-server",
        );
        guest.add_file(Path::new(&setting("SPOOL_DEB")), PACKAGE);
        guest.add_file(Path::new(&setting("SPOOL_FIRST_DEB")), FIRST_PACKAGE);
        guest.power_on();

        let site = Site {
            guest,
            link,
            clickhouse,
            telemetry: Telemetry::run("a"),
        };
        // A work queue deletes what is acknowledged, which leaves spool's log as the only copy.
        let mut stream = telemetry::stream_config();
        stream["retention"] = json!("workqueue");
        site.nats().create_stream(&stream);
        site
    }

    /// A site where `package` is installed and its service is running.
    pub fn running(package: &str) -> Site {
        let mut site = Site::new();
        site.install(package);
        site.guest.run("systemctl enable --now spool");
        site
    }

    /// Installs `package`, and edits the config that comes with it.
    pub fn install(&mut self, package: &str) {
        self.guest.run(&format!("dpkg --install {package}"));
        self.configure("stream", STREAM);
        self.configure("database", "opex");
        self.guest
            .run(&format!("sed -i s/127.0.0.1:8123/{UPLINK}/ {CONFIG}"));
    }

    /// Changes the value of a key that the config already has.
    pub fn configure(&mut self, key: &str, value: &str) {
        self.guest.run(&format!(
            "grep -q '^ *{key}:' {CONFIG}; sed -i '/^ *{key}:/s/:.*/: {value}/' {CONFIG}"
        ));
    }

    /// Waits until the guest's NATS listens, and connects to it.
    pub fn nats(&self) -> NatsClient {
        // qemu accepts a connection at once, and would pass it on only seconds later.
        self.guest.wait_for_journal("Server is ready");
        let nats = NatsClient::to(self.guest.nats_port());
        nats.api("INFO", &Value::Null);
        nats
    }

    /// Publishes the next `rows` records, and waits until NATS has confirmed them.
    pub fn publish(&mut self, rows: usize) {
        self.nats().publish(self.telemetry.by_ref().take(rows));
    }

    /// A property of the unit, as systemd shows it.
    pub fn unit(&mut self, property: &str) -> String {
        self.guest.run(&format!(
            "systemctl show spool --value --property {property}"
        ))
    }

    /// What `spool inspect` says of the pipeline, whatever its verdict.
    pub fn inspect(&mut self) -> Value {
        let text = self.guest.run("spool inspect --json || true");
        let mut all: Value =
            serde_json::from_str(&text).unwrap_or_else(|_| panic!("inspect said: {text}"));
        all["pipelines"][0].take()
    }

    /// Waits until spool has acknowledged every message, and NATS has deleted them.
    #[track_caller]
    pub fn wait_until_stream_is_empty(&mut self) {
        let nats = self.nats();
        nats.wait_until_acknowledged(STREAM, CONSUMER);
        wait_for("the stream's size", json!(0), || {
            nats.stream_info(STREAM)["state"]["messages"].take()
        });
    }

    /// Waits until nothing in the guest could still add a row to the table.
    #[track_caller]
    pub fn wait_until_drained(&mut self) {
        self.nats().wait_until_acknowledged(STREAM, CONSUMER);
        wait_until_ok("the backlog is empty", || {
            let pipeline = self.inspect();
            ensure!(pipeline["backlog_rows"] == 0, "inspect says {pipeline:#}");
            Ok(())
        });
    }

    #[track_caller]
    pub fn wait_for_exactly(&mut self, rows: u64) {
        self.clickhouse.wait_for_rows(TABLE, rows);
        self.wait_until_drained();
        assert_eq!(self.clickhouse.count(), Count::exactly(rows));
    }
}
