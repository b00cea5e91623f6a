//! NATS behind a slow link, where the answer to a request queues behind the deliveries of an open pull.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use spool_rig::{Telemetry, json};

use crate::plant;

const BYTES_PER_SECOND: f64 = 150_000.0;

/// Relays connections to `server`, and slows what it sends.
fn slow_link(server: SocketAddr) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect(server) else { return };
            let (mut from, mut to) = (client.try_clone().unwrap(), server.try_clone().unwrap());
            thread::spawn(move || {
                io::copy(&mut from, &mut to).ok();
                to.shutdown(Shutdown::Both)
            });
            thread::spawn(move || trickle(server, client));
        }
    });
    address
}

fn trickle(mut from: TcpStream, mut to: TcpStream) -> io::Result<()> {
    let mut piece = [0; 8192];
    while let length @ 1.. = from.read(&mut piece)? {
        to.write_all(&piece[..length])?;
        thread::sleep(Duration::from_secs_f64(length as f64 / BYTES_PER_SECOND));
    }
    to.shutdown(Shutdown::Both)
}

#[test]
fn a_backlog_that_takes_longer_than_a_request_may_is_taken() {
    let mut plant = plant();
    plant.telemetry = Telemetry::run("a").with_noise(4_000);
    plant.publish(1_200);
    let link = slow_link(plant.nats.port().address());
    // Behind a filter the sequences have gaps, and intake asks about its consumer before each sync.
    plant.daemon.set("nats.subjects", json!(["opex.v1.telemetry.cnc-1"]));
    plant.daemon.set("nats.url", format!("nats://{link}")).start();

    plant.wait_for_exactly(300);
}
