//! Loopback ports that stay ours while a server is down.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};

/// Below the ephemeral range, so the kernel never lends one of these to an outgoing connection.
const PORTS: Range<u16> = 20_000..32_000;

/// A port that no other rig, in any process, will use until this is dropped.
#[derive(Debug)]
pub struct Port {
    number: u16,
    /// An abstract socket is a lock that all users share and that leaves no file behind.
    _claim: UnixDatagram,
}

impl Port {
    pub fn claim() -> Port {
        std::iter::repeat_with(|| fastrand::u16(PORTS))
            .take(PORTS.len())
            .find_map(Port::try_claim)
            .expect("no loopback port is free")
    }

    fn try_claim(number: u16) -> Option<Port> {
        let name = net::SocketAddr::from_abstract_name(format!("spool-rig-port-{number}")).ok()?;
        let port = Port {
            number,
            _claim: UnixDatagram::bind_addr(&name).ok()?,
        };
        // Bound but not listening: a copy inherited by a forking thread cannot block the server.
        let probe = tokio::net::TcpSocket::new_v4().ok()?;
        probe.set_reuseaddr(true).ok()?;
        probe.bind(port.address()).ok()?;
        Some(port)
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.number).into()
    }

    pub fn is_listening(&self) -> bool {
        TcpStream::connect(self.address()).is_ok()
    }
}

/// Shows the port as `127.0.0.1:number`.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address().fmt(f)
    }
}
