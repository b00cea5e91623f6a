//! NATS behind a slow link, where the answer to a request queues behind the deliveries of an open
//! pull.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use spool_rig::telemetry::STREAM;
use spool_rig::{Telemetry, json};

use crate::plant;

const BYTES_PER_SECOND: usize = 40_000;
/// The server closes a client that is further behind. Loopback's large buffers would hide that.
const WRITE_DEADLINE_SECONDS: usize = 10;

/// Relays connections to `server`, and slows and counts the bytes that it sends.
fn slow_link(server: SocketAddr) -> (SocketAddr, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let sent = Arc::<AtomicUsize>::default();
    let link = (address, sent.clone());
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect(server) else {
                return;
            };
            let (mut from, mut to) = (client.try_clone().unwrap(), server.try_clone().unwrap());
            thread::spawn(move || {
                io::copy(&mut from, &mut to).ok();
                to.shutdown(Shutdown::Both)
            });
            let sent = sent.clone();
            thread::spawn(move || trickle(server, client, &sent));
        }
    });
    link
}

fn trickle(mut from: TcpStream, to: TcpStream, sent: &AtomicUsize) -> io::Result<()> {
    let (queue, queued) = mpsc::sync_channel(BYTES_PER_SECOND * WRITE_DEADLINE_SECONDS);
    let mut link = to.try_clone()?;
    thread::spawn(move || {
        while let Ok(first) = queued.recv() {
            let piece: Vec<u8> = std::iter::once(first)
                .chain(queued.try_iter().take(2_000))
                .collect();
            link.write_all(&piece)?;
            thread::sleep(Duration::from_secs_f64(
                piece.len() as f64 / BYTES_PER_SECOND as f64,
            ));
        }
        io::Result::Ok(())
    });
    let mut piece = [0; 8192];
    while let Ok(length @ 1..) = from.read(&mut piece)
        && piece[..length]
            .iter()
            .all(|&byte| queue.try_send(byte).is_ok())
    {
        sent.fetch_add(length, Ordering::Relaxed);
    }
    to.shutdown(Shutdown::Both)
}

#[test]
fn a_backlog_is_taken_though_it_outlasts_the_timeouts_of_both_sides() {
    let mut plant = plant();
    plant.telemetry = Telemetry::run("a").with_noise(4_000);
    plant.publish(480);
    let (link, _) = slow_link(plant.nats.port().address());
    // Behind a filter the sequences have gaps, and intake asks about its consumer before each sync.
    plant
        .daemon
        .set("nats.subjects", json!(["opex.v1.telemetry.cnc-1"]));
    plant
        .daemon
        .set("nats.url", format!("nats://{link}"))
        .start();

    plant.wait_for_exactly(120);
}

#[test]
fn asking_after_deleted_messages_does_not_fetch_their_neighbours_again() {
    let mut plant = plant();
    plant.telemetry = Telemetry::run("a").with_noise(8_000);
    // Gaps from before the first start are not asked after.
    plant.publish(1);
    plant.daemon.start();
    plant.wait_for_exactly(1);
    plant.daemon.stop();
    plant.publish(40);
    for sequence in (2..41).step_by(2) {
        plant.nats.api(
            &format!("STREAM.MSG.DELETE.{STREAM}"),
            &json!({"seq": sequence}),
        );
    }
    let backlog = plant.nats.stream_info(STREAM)["state"]["bytes"]
        .as_u64()
        .unwrap() as usize;
    let (link, sent) = slow_link(plant.nats.port().address());
    plant
        .daemon
        .set("nats.url", format!("nats://{link}"))
        .start();

    plant.wait_for_exactly(21);
    assert_eq!(plant.daemon.inspect()["expired_rows"], 20);
    let sent = sent.load(Ordering::Relaxed);
    assert!(
        sent < backlog * 3 / 2,
        "{sent} bytes for a backlog of {backlog}"
    );
}
