//! Whatever JetStream does, one run of the daemon takes each message once or names it as missed.

mod consumers;
mod large_messages;
mod leaf_nodes;
mod limits;
mod mirrors;
mod one_slot;
mod patterns;
mod paused;
mod permissions;
mod server_limits;
mod streams;
mod subjects;
mod topologies;

use std::io::Write;
use std::net::TcpStream;

use rustix::process::Signal;
use spool_rig::telemetry::{CONSUMER, STREAM};
use spool_rig::{Message, NatsVersion, Plant, Value, json, wait_for, wait_until};

fn quick_plant(version: NatsVersion) -> Plant {
    let mut plant = crate::plant_on(version);
    plant.shorten_intervals();
    plant
}

fn consumer(plant: &Plant) -> Value {
    plant
        .nats
        .consumer_info(STREAM, CONSUMER)
        .unwrap_or_default()
}

fn wait_until_pulling(plant: &Plant) {
    wait_until("a pull is open", || {
        consumer(plant)["num_waiting"].as_u64() > Some(0)
    });
}

/// Tells `story` while the daemon stands still, and has no pull open that could take a message.
fn behind_its_back(plant: &mut Plant, story: impl FnOnce(&mut Plant)) {
    plant.daemon.process().signal(Signal::STOP);
    // A pull that was sent just before the signal may reach the server after the first look.
    wait_until("the last pull has expired", || {
        let before = consumer(plant);
        std::thread::sleep(std::time::Duration::from_millis(300));
        let after = consumer(plant);
        let deliveries = |info: &Value| info["delivered"]["consumer_seq"].as_u64();
        before["num_waiting"] == 0
            && after["num_waiting"] == 0
            && deliveries(&before) == deliveries(&after)
    });
    story(plant);
    plant.daemon.process().signal(Signal::CONT);
}

/// A daemon that has taken 25 of 100 messages through a filter, and was stopped before 100 more
/// came.
fn stopped_behind_a_filter() -> Plant {
    let mut plant = quick_plant(NatsVersion::Default);
    plant
        .daemon
        .set("nats.subjects", json!(["opex.v1.telemetry.cnc-4"]))
        .start();
    plant.publish(100);
    plant.wait_for_exactly(25);
    plant.daemon.stop();
    plant.publish(100);
    plant
}

/// Client libraries refuse to send what the server is glad to store.
fn publish_raw(
    plant: &Plant,
    headers: &[u8],
    Message {
        subject, payload, ..
    }: &Message,
) {
    let last_sequence = || {
        plant.nats.stream_info(STREAM)["state"]["last_seq"]
            .as_u64()
            .unwrap()
    };
    let before = last_sequence();
    let (header_bytes, all_bytes) = (headers.len(), headers.len() + payload.len());
    let head =
        format!("CONNECT {{\"headers\":true}}\r\nHPUB {subject} {header_bytes} {all_bytes}\r\n");
    let mut socket = TcpStream::connect(plant.nats.port().address()).unwrap();
    socket
        .write_all(&[head.as_bytes(), headers, payload, b"\r\n"].concat())
        .unwrap();
    wait_for("the stream's last sequence", before + 1, last_sequence);
}
