//! The HTTP listener: read-only, bounded, and of no concern to the rows.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};

use spool_rig::{Daemon, Message, patience, wait_until};

use super::{Site, served_status, wait_for_status};

fn connect(daemon: &Daemon, request: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(daemon.port().address()).unwrap();
    stream.set_read_timeout(Some(patience())).unwrap();
    stream.write_all(request).ok();
    stream
}

/// All that the daemon says before it hangs up.
fn answer(mut stream: TcpStream) -> String {
    let mut answer = Vec::new();
    if let Err(error) = stream.read_to_end(&mut answer) {
        assert_eq!(
            error.kind(),
            ErrorKind::ConnectionReset,
            "the daemon did not hang up"
        );
    }
    String::from_utf8(answer).unwrap()
}

#[test]
fn it_is_read_only_and_bounded_against_slow_or_many_clients() {
    let mut site = Site::new();
    site.daemon.start();
    site.publish(10);
    let descriptors = format!("/proc/{}/fd", site.daemon.process().pid());
    let open_files = || fs::read_dir(&descriptors).unwrap().count();
    let before = open_files();

    let crowd: Vec<_> = (0..300)
        .map(|_| connect(&site.daemon, b"GET /metrics HTTP/1.1\r\nHost: "))
        .collect();
    assert_eq!(site.daemon.get("/healthz").status, 200);
    assert!(
        open_files() < before + 50,
        "{before} open files became {}",
        open_files()
    );
    site.publish(10);
    assert_eq!(site.daemon.metric("spool_backlog_rows"), 20.0);

    let ask = |request: &str| answer(connect(&site.daemon, request.as_bytes()));
    for (request, status) in [
        ("HEAD / HTTP/1.1", "200"),
        ("GET /metrics?name=x HTTP/1.1", "200"),
        ("GET /../spool.yaml HTTP/1.1", "404"),
        ("POST /status.json HTTP/1.1", "405"),
        ("DELETE / HTTP/1.1", "405"),
        ("not HTTP", "400"),
    ] {
        let answer = ask(&format!("{request}\r\n\r\n"));
        assert!(
            answer.starts_with(&format!("HTTP/1.1 {status}")),
            "{request}: {answer}"
        );
    }
    assert!(
        !ask(&format!(
            "GET / HTTP/1.1\r\nCookie: {}\r\n\r\n",
            "x".repeat(1 << 20)
        ))
        .contains("200 OK")
    );

    // The last of them were pushed out by nobody, and are ended by the clock.
    crowd
        .into_iter()
        .for_each(|client| assert_eq!(answer(client), ""));
}

#[test]
fn a_busy_port_stops_no_row_and_subjects_are_bounded() {
    let mut site = Site::new();
    let occupant = TcpListener::bind(site.daemon.port().address()).unwrap();
    site.daemon.spawn(&[]);
    site.daemon.wait_for_log("change metrics.listen");
    site.nats.publish(
        (0..1_000).map(|order| Message::new(format!("opex.v1.telemetry.order-{order}"), "{}")),
    );
    site.publish(0);
    assert_eq!(site.daemon.inspect()["backlog_rows"], 1_000);

    drop(occupant);
    wait_until("the daemon has the port", || {
        site.daemon.log().contains("status page and metrics are at")
    });

    wait_for_status(&site.daemon, "/subjects_truncated", true);
    let scrape = site.daemon.get("/metrics").body;
    assert_eq!(
        scrape
            .lines()
            .filter(|line| line.starts_with("spool_subject_last_seen"))
            .count(),
        128
    );
    let first = served_status(&site.daemon)["subjects"][0].take();
    let row = site
        .daemon
        .run(&["dump", "--subject", first["subject"].as_str().unwrap()])
        .json();
    let stored: jiff::Timestamp = row["timestamp"].as_str().unwrap().parse().unwrap();
    assert_eq!(first["last_seen_ms"], stored.as_millisecond());
}
