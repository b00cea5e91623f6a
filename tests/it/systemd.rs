//! The notices that the unit relies on, heard on a socket of the test's own.

use std::net::TcpListener;
use std::os::unix::net::UnixDatagram;

use spool_rig::{Daemon, patience};

use crate::spool;

fn listen(daemon: &mut Daemon) -> UnixDatagram {
    let path = daemon.home().join("notify");
    let socket = UnixDatagram::bind(&path).unwrap();
    socket.set_read_timeout(Some(patience())).unwrap();
    daemon
        .env("NOTIFY_SOCKET", path)
        .env("WATCHDOG_USEC", "300000");
    socket
}

fn next_notice(socket: &UnixDatagram) -> Option<String> {
    let mut bytes = [0; 256];
    let length = socket.recv(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes[..length]).trim().to_owned())
}

#[test]
fn it_is_ready_and_feeds_the_watchdog_while_both_servers_hang() {
    // Connections are made, and never answered.
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap();
    let mut daemon = Daemon::new(spool());
    daemon
        .set("nats.url", format!("nats://{address}"))
        .set("nats.stream", "S");
    daemon
        .set("clickhouse.url", format!("http://{address}"))
        .set("clickhouse.sink_table", "t");
    let systemd = listen(&mut daemon);

    daemon.spawn(&[]);
    assert_eq!(next_notice(&systemd).as_deref(), Some("READY=1"));
    for _ in 0..20 {
        assert_eq!(next_notice(&systemd).as_deref(), Some("WATCHDOG=1"));
    }

    daemon.process().signal(rustix::process::Signal::TERM);
    let last = std::iter::from_fn(|| next_notice(&systemd)).find(|notice| notice != "WATCHDOG=1");
    assert_eq!(last.as_deref(), Some("STOPPING=1"));
    // A socket that nobody reads holds few notices, and would then block their sender.
    drop(systemd);
    assert!(daemon.process().wait().success());
}

#[test]
fn with_a_bad_config_it_never_says_that_it_is_ready() {
    let mut daemon = Daemon::new(spool());
    let systemd = listen(&mut daemon);

    daemon.run(&["run"]).expect_code(2);

    systemd.set_nonblocking(true).unwrap();
    assert_eq!(next_notice(&systemd), None);
}
