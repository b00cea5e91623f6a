//! A real nginx, with its default limits, to put in front of ClickHouse.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::{Certificate, Port, Process, scratch_dir, servers};

pub struct Nginx {
    process: Process,
    scheme: &'static str,
    port: Port,
    home: TempDir,
}

impl Nginx {
    /// `directives` go into its one `server` block.
    pub fn http(directives: &str) -> Nginx {
        Nginx::start("http", "", directives)
    }

    pub fn https(certificate: &Certificate, directives: &str) -> Nginx {
        let Certificate {
            cert_file,
            key_file,
        } = certificate;
        let files = format!("ssl_certificate {cert_file:?}; ssl_certificate_key {key_file:?};");
        Nginx::start("https", "ssl", &(files + directives))
    }

    fn start(scheme: &'static str, listen_flags: &str, directives: &str) -> Nginx {
        let (home, port) = (scratch_dir("nginx"), Port::claim());
        let buffers = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let buffers = buffers
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        let config = format!(
            "daemon off; master_process off; pid pid; error_log stderr; events {{}}
            http {{ {buffers} access_log requests; server {{ listen {port} {listen_flags}; {directives} }} }}"
        );
        fs::write(home.path().join("nginx.conf"), config).expect("write the config");
        let mut server = Nginx {
            process: Process::new("nginx"),
            scheme,
            port,
            home,
        };
        server.restart();
        server
    }

    /// It reads its certificate again.
    #[track_caller]
    pub fn restart(&mut self) {
        self.process.kill();
        let mut command = Command::new(servers::nginx());
        command
            .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
            .arg(self.home.path());
        self.process.start(command);
        self.process.wait_until_ready(|| self.port.is_listening());
    }

    pub fn url(&self) -> String {
        format!("{}://{}", self.scheme, self.port)
    }

    pub fn port(&self) -> &Port {
        &self.port
    }

    /// The access log, which has each request's URL.
    pub fn requests(&self) -> String {
        fs::read_to_string(self.home.path().join("requests")).expect("read the access log")
    }
}
