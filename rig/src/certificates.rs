//! A private certificate authority, made with the `openssl` program.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::scratch_dir;

const CONFIG: &str = "
[req]
distinguished_name = names
[names]
commonName = supplied
[ca]
default_ca = issuer
[issuer]
certificate = ca.pem
private_key = ca.key
database = issued
new_certs_dir = .
rand_serial = yes
unique_subject = no
default_md = sha256
policy = names
x509_extensions = leaf
[root]
basicConstraints = critical, CA:true
keyUsage = keyCertSign
[leaf]
basicConstraints = CA:false
extendedKeyUsage = serverAuth, clientAuth
subjectAltName = IP:127.0.0.1
";
const NEW_KEY: &str = "-config openssl.cnf -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";

pub struct Authority {
    home: TempDir,
}

/// For a client, or for a server at 127.0.0.1.
#[derive(Debug, Clone)]
pub struct Certificate {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

impl Authority {
    pub fn new(name: &str) -> Authority {
        let authority = Authority {
            home: scratch_dir("authority"),
        };
        fs::write(authority.path("openssl.cnf"), CONFIG).expect("write the config");
        fs::write(authority.path("issued"), "").expect("write the list of certificates");
        authority.openssl(&format!(
            "req -x509 {NEW_KEY} -extensions root -subj /CN={name} -days 2 -keyout ca.key -out ca.pem"
        ));
        authority
    }

    pub fn ca_file(&self) -> PathBuf {
        self.path("ca.pem")
    }

    /// Issuing a name again replaces its files, as a renewal does.
    pub fn issue(&self, name: &str) -> Certificate {
        self.issue_for(name, "-days 1")
    }

    pub fn issue_expired(&self, name: &str) -> Certificate {
        self.issue_for(name, "-startdate 20200101000000Z -enddate 20200102000000Z")
    }

    fn issue_for(&self, name: &str, validity: &str) -> Certificate {
        self.openssl(&format!(
            "req -new {NEW_KEY} -subj /CN={name} -keyout {name}.key -out request"
        ));
        self.openssl(&format!(
            "ca -batch -notext -config openssl.cnf {validity} -in request -out {name}.pem"
        ));
        Certificate {
            cert_file: self.path(format!("{name}.pem")),
            key_file: self.path(format!("{name}.key")),
        }
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.home.path().join(name)
    }

    fn openssl(&self, arguments: &str) {
        let output = Command::new("openssl")
            .args(arguments.split(' '))
            .current_dir(&self.home)
            .output();
        let output = output.expect("cannot run openssl: install it");
        assert!(
            output.status.success(),
            "openssl {arguments}:\n{}",
            String::from_utf8_lossy(&output.stderr)
        );
    }
}
