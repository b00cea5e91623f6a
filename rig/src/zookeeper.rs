//! Debian's ZooKeeper, for replicated tables.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use tempfile::TempDir;

use crate::{Port, Process, scratch_dir};

const JAR: &str = "/usr/share/java/zookeeper.jar";

pub struct ZooKeeper {
    process: Process,
    port: Port,
    home: TempDir,
}

impl ZooKeeper {
    #[track_caller]
    pub fn started() -> ZooKeeper {
        assert!(
            Path::new(JAR).exists(),
            "there is no {JAR}: install libzookeeper-java and default-jre-headless"
        );
        let (home, port) = (scratch_dir("zookeeper"), Port::claim());
        let settings = [
            &format!("dataDir={}", home.path().display()),
            &format!("clientPort={}", port.number()),
            "clientPortAddress=127.0.0.1",
            "admin.enableServer=false",
            "tickTime=500",
            "maxSessionTimeout=60000",
        ];
        fs::write(home.path().join("zoo.cfg"), settings.join("\n")).expect("write the config");
        let mut server = ZooKeeper {
            process: Process::new("ZooKeeper"),
            port,
            home,
        };
        server.start();
        server
    }

    /// Starts it again with the same port and data.
    #[track_caller]
    pub fn start(&mut self) {
        let mut command = Command::new("java");
        command.args([
            "-Xmx256m",
            "-XX:+UseSerialGC",
            "-XX:TieredStopAtLevel=1",
            "-Djava.net.preferIPv4Stack=true",
        ]);
        // ClickHouse's requests can be larger than the usual limit.
        command.args([
            "-Djute.maxbuffer=16777216",
            "-cp",
            JAR,
            "org.apache.zookeeper.server.ZooKeeperServerMain",
        ]);
        command.arg(self.home.path().join("zoo.cfg"));
        self.process.start(command);
        self.process
            .wait_until_ready(|| serves(&self.port).unwrap_or(false));
    }

    pub fn port(&self) -> &Port {
        &self.port
    }

    pub fn process(&mut self) -> &mut Process {
        &mut self.process
    }
}

/// It listens some time before it serves.
fn serves(port: &Port) -> std::io::Result<bool> {
    let (mut socket, mut answer) = (TcpStream::connect(port.address())?, String::new());
    socket.set_read_timeout(Some(Duration::from_secs(2)))?;
    socket.write_all(b"srvr")?;
    socket.read_to_string(&mut answer)?;
    Ok(answer.contains("Mode:"))
}
