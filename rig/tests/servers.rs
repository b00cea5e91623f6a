//! The rig against the real servers, with no daemon.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use spool_rig::telemetry::{self, CONSUMER, IDENTITY_COLUMNS, STREAM, TABLE};
use spool_rig::{
    Answer, ClickHouse, Count, Fault, Load, Message, Nats, NatsVersion, Plant, Proxy, ScratchDisk,
    Telemetry, json, wait_until,
};

fn stored(nats: &Nats) -> u64 {
    nats.stream_info(STREAM)["state"]["messages"]
        .as_u64()
        .unwrap()
}

#[test]
fn each_nats_version_keeps_what_it_confirmed_across_a_restart() {
    for (version, prefix) in NatsVersion::ALL.into_iter().zip(["2.9.", "2.10.", "2."]) {
        let mut nats = Nats::builder().version(version).start();
        assert!(
            nats.connection()
                .unwrap()
                .server_info()
                .version
                .starts_with(prefix)
        );
        nats.create_stream(&telemetry::stream_config());
        assert_eq!(nats.publish(Telemetry::run("a").take(5_000)), 5_000);
        nats.restart();
        assert_eq!(
            nats.publish([Message::new("opex.v1.telemetry.x", b"\xff")]),
            5_001
        );
        assert_eq!(stored(&nats), 5_001);
    }
}

#[test]
fn a_load_counts_exactly_through_a_restart_of_nats() {
    let mut nats = Nats::started();
    nats.create_stream(&telemetry::stream_config());
    let load = Load::start(&nats, Telemetry::run("a"), 2_000);
    wait_until("the load has begun", || load.published() > 100);
    nats.restart();
    let before = load.published();
    wait_until("the load goes on", || load.published() > before + 100);
    assert_eq!(load.stop(), stored(&nats));
}

#[test]
fn a_cluster_holds_three_replicas() {
    let nodes = Nats::builder().start_cluster();
    let mut config = telemetry::stream_config();
    config["num_replicas"] = json!(3);
    nodes[0].create_stream(&config);
    nodes[1].publish(Telemetry::run("a").take(100));
    let info = nodes[2].stream_info(STREAM);
    assert_eq!(info["state"]["messages"], 100);
    assert!(
        nodes
            .iter()
            .any(|node| info["cluster"]["leader"] == node.name())
    );
}

#[test]
fn a_hub_sees_the_stream_of_its_leaf() {
    let (hub, leaf) = Nats::builder().start_hub_and_leaf("edge");
    leaf.create_stream(&telemetry::stream_config());
    leaf.publish(Telemetry::run("a").take(10));
    let info = hub
        .request(&format!("$JS.edge.API.STREAM.INFO.{STREAM}"), "")
        .unwrap();
    assert_eq!(info["state"]["messages"], 10);
}

#[test]
fn clickhouse_keeps_and_counts_telemetry_across_a_kill() {
    let mut clickhouse = ClickHouse::started();
    clickhouse.query("CREATE DATABASE opex");
    clickhouse.query(&telemetry::table_sql(TABLE, &IDENTITY_COLUMNS));
    let rows = [0, 1, 2, 2].map(|sequence| Telemetry::run("a").message(sequence).payload.to_vec());
    assert!(rows.iter().all(|row| (280..320).contains(&row.len())));
    let lines = String::from_utf8(rows.join(&b'\n')).unwrap();
    clickhouse.query(&format!(
        "INSERT INTO {TABLE} (raw) FORMAT LineAsString\n{lines}"
    ));

    clickhouse.kill();
    clickhouse.start();

    assert_eq!(
        clickhouse.count(),
        Count {
            rows: 4,
            distinct: 3
        }
    );
    assert_eq!(clickhouse.payloads(TABLE), rows);
}

#[test]
fn clickhouse_takes_extra_config_and_users() {
    let shard = "<shard><replica><host>127.0.0.1</host><port>{tcp_port}</port></replica></shard>";
    let mut clickhouse = ClickHouse::builder()
        .config(&format!(
            "<remote_servers><own>{shard}</own></remote_servers>"
        ))
        .start();
    assert_eq!(
        clickhouse.number(
            "SELECT count() FROM cluster(own, system.one) SETTINGS prefer_localhost_replica = 0"
        ),
        1
    );

    let writers = "SELECT count() FROM system.users WHERE name = 'writer'";
    assert_eq!(clickhouse.number(writers), 0);
    clickhouse.set_users("<users><writer><password>secret</password></writer></users>");
    assert_eq!(clickhouse.number(writers), 1);
}

#[test]
fn a_plant_has_its_stream_table_and_config() {
    let mut plant = Plant::new("spool");
    plant.recreate_stream(&json!({"retention": "workqueue"}));
    plant.nats.create_consumer(
        STREAM,
        &json!({"durable_name": CONSUMER, "ack_policy": "explicit"}),
    );
    plant.wait_until_acknowledged();
    plant.publish(10);
    plant
        .nats
        .publish([Message::new("opex.v1.telemetry.large", vec![0; 1 << 20])]);
    assert_eq!(stored(&plant.nats), 11);

    plant.add_identity_columns();
    assert_eq!(
        plant
            .clickhouse
            .number(&format!("SELECT count(nats_sequence) FROM {TABLE}")),
        0
    );

    plant
        .daemon
        .set("clickhouse.sink_batch.sink_batch_rows", 70)
        .unset("nats.subjects");
    let config = std::fs::read_to_string(plant.daemon.config_path()).unwrap();
    assert!(
        config.contains("\n    sink_batch_rows: 70\n") && !config.contains("subjects"),
        "{config}"
    );
}

/// Inserts one row in a chunked body. Returns the HTTP status, if an answer came.
fn insert(proxy: &Proxy, token: &str) -> Option<u16> {
    let mut socket = TcpStream::connect(proxy.url().trim_start_matches("http://")).ok()?;
    let target =
        format!("/?query=INSERT+INTO+t+FORMAT+RowBinary&insert_deduplication_token={token}");
    let body = "8\r\n12345678\r\n0\r\n\r\n";
    write!(
        socket,
        "POST {target} HTTP/1.1\r\nHost: rig\r\nTransfer-Encoding: chunked\r\n\r\n{body}"
    )
    .ok()?;
    let mut response = String::new();
    socket.read_to_string(&mut response).ok()?;
    response.split(' ').nth(1)?.parse().ok()
}

#[test]
fn the_proxy_shows_each_fault() {
    let clickhouse = ClickHouse::started();
    clickhouse.query("CREATE TABLE t (n UInt64) ENGINE = MergeTree ORDER BY n");
    let proxy = Proxy::before(&clickhouse);
    let thin = |delay, cut_every| Fault::ThinLink {
        bytes_per_second: 32_000,
        delay,
        cut_every,
    };
    let moment = Duration::from_millis(20);

    for (fault, status, rows) in [
        (Fault::Pass, Some(200), 1),
        (Fault::LoseReply, None, 2),
        (Fault::Refuse, None, 2),
        (Fault::CutBody, None, 2),
        (
            Fault::AnswerInserts(Answer::exception(500, 252, "Too many parts")),
            Some(500),
            2,
        ),
        (Fault::BodyLimit(4), Some(413), 2),
        (thin(moment, None), Some(200), 3),
        (thin(moment * 1_000, Some(moment)), None, 3),
        (Fault::LoseReplyThenRefuse, None, 4),
    ] {
        proxy.set(fault.clone());
        assert_eq!(insert(&proxy, "first"), status, "{fault:?}");
        assert_eq!(
            clickhouse.number("SELECT count() FROM t"),
            rows,
            "{fault:?}"
        );
    }
    assert_eq!(insert(&proxy, "refused"), None);

    proxy.set(Fault::Stall);
    let faults = proxy.traffic().faults;
    std::thread::scope(|scope| {
        let stalled = scope.spawn(|| insert(&proxy, "stalled"));
        proxy.wait_for_faults(faults + 1);
        proxy.set(Fault::Pass);
        assert_eq!(stalled.join().unwrap(), None);
    });
    assert_eq!(proxy.traffic().tokens.last().unwrap(), "stalled");
    assert_eq!(clickhouse.number("SELECT count() FROM t"), 4);
}

#[test]
#[ignore = "mounts a disk image, which needs root"]
fn a_power_cut_keeps_only_what_was_synced() {
    let disk = ScratchDisk::new(32);
    let (synced, unsynced) = (disk.path().join("synced"), disk.path().join("unsynced"));
    std::fs::write(&synced, "kept").unwrap();
    std::fs::File::open(&synced).unwrap().sync_all().unwrap();
    std::fs::write(&unsynced, "lost").unwrap();
    assert!(disk.written_bytes() > 0);

    disk.cut_power();
    assert!(std::fs::write(&unsynced, "late").is_err());
    disk.power_on();

    assert_eq!(std::fs::read(synced).unwrap(), b"kept");
    assert_eq!(std::fs::read(unsynced).unwrap_or_default(), b"");
}
