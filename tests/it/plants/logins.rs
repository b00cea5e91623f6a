//! Each way to log in is a pipeline of one daemon. Most begin with a bad file, which is then
//! replaced.

use std::fs;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use spool_rig::async_nats::ConnectOptions;
use spool_rig::nkeys::KeyPair;
use spool_rig::telemetry::{stream_config, table_sql};
use spool_rig::{
    Authority, Certificate, ClickHouse, Nats, NatsBuilder, Nginx, Operator, Plant, Port, Telemetry,
    Tunnel, Value, json,
};

use super::wait_for_condition;
use crate::{plant, spool};

const ROWS: u64 = 20;
/// Every password and token holds the mark, which no escaping would change.
const MARK: &str = "xyzzy";
const RIGHT: &str = "xyzzy right:/@#%ü";
const RIGHT_IN_URL: &str = "xyzzy%20right%3A%2F%40%23%25%C3%BC";
const WRONG: &str = "xyzzy-wrong";

enum Outcome {
    Works,
    /// It pauses with these words.
    Refused(&'static str),
    RefusedUntilMended(&'static str),
}
use Outcome::{Refused, RefusedUntilMended, Works};

struct Trial {
    plant: Plant,
    /// `nats` or `clickhouse`.
    section: &'static str,
    pipelines: Vec<(&'static str, Outcome)>,
    mended_files: Vec<(PathBuf, String)>,
    secrets: Vec<String>,
    output: Vec<u8>,
}

impl Trial {
    fn new(mut plant: Plant, section: &'static str) -> Trial {
        plant
            .daemon
            .env("RIGHT", RIGHT)
            .env("WRONG", WRONG)
            .env("SPOOL_LOG_LEVEL", "trace");
        let in_header = |password| BASE64_STANDARD.encode(format!("spool:{password}"));
        let secrets = vec![MARK.to_owned(), in_header(RIGHT), in_header(WRONG)];
        Trial {
            plant,
            section,
            pipelines: Vec::new(),
            mended_files: Vec::new(),
            secrets,
            output: Vec::new(),
        }
    }

    fn add(&mut self, name: &'static str, keys: Value, outcome: Outcome) {
        self.plant
            .clickhouse
            .query(&table_sql(&format!("opex.{name}"), &[]));
        self.plant
            .daemon
            .set(&format!("pipelines.{name}.{}", self.section), keys);
        self.plant
            .daemon
            .set(&format!("pipelines.{name}.clickhouse.sink_table"), name);
        self.pipelines.push((name, outcome));
    }

    /// A file that holds `first` until it is mended.
    fn file(&mut self, first: &str, mended: &str) -> PathBuf {
        let path = self
            .plant
            .daemon
            .home()
            .join(format!("file-{}", self.mended_files.len()));
        fs::write(&path, first).unwrap();
        self.mended_files.push((path.clone(), mended.to_owned()));
        let keys = first
            .lines()
            .chain(mended.lines())
            .filter(|line| line.len() > 40);
        self.secrets.extend(keys.map(str::to_owned));
        path
    }

    fn copy(&mut self, first: &Path, mended: &Path) -> PathBuf {
        self.file(
            &fs::read_to_string(first).unwrap(),
            &fs::read_to_string(mended).unwrap(),
        )
    }

    /// The forms of TLS that both sections share. The servers are
    /// `[good, expired, demands a certificate]`.
    fn add_tls(&mut self, authority: &Authority, urls: [String; 3], bad_client: &'static str) {
        let ([good, expired, mutual], ca_file) = (urls, authority.ca_file());
        let (stranger, client) = (Authority::new("stranger"), authority.issue("client"));
        let wrong_ca = self.copy(&stranger.ca_file(), &ca_file);
        let trusting = |url: &str| json!({"url": url, "tls": {"ca_file": ca_file}});
        self.add(
            "wrong_ca",
            json!({"url": good, "tls": {"ca_file": wrong_ca}}),
            RefusedUntilMended("UnknownIssuer"),
        );
        self.add(
            "no_ca",
            json!({"url": good, "tls": true}),
            Refused("UnknownIssuer"),
        );
        self.add(
            "wrong_name",
            trusting(&good.replace("127.0.0.1", "localhost")),
            Refused("not valid for"),
        );
        self.add(
            "expired_server",
            trusting(&expired),
            RefusedUntilMended("expired"),
        );
        self.add("no_client", trusting(&mutual), Refused(bad_client));
        for (name, first) in [
            ("strange_client", stranger.issue("a")),
            ("expired_client", authority.issue_expired("b")),
        ] {
            let mut keys = trusting(&mutual);
            keys["tls"]["cert_file"] = json!(self.copy(&first.cert_file, &client.cert_file));
            keys["tls"]["key_file"] = json!(self.copy(&first.key_file, &client.key_file));
            self.add(name, keys, RefusedUntilMended(bad_client));
        }
    }

    /// Starts the daemon, sees what is refused, mends it with the daemon running, and counts.
    fn run(&mut self, mend_servers: impl FnOnce()) {
        let side = if self.section == "nats" {
            "intake"
        } else {
            "flusher"
        };
        self.plant.daemon.start();
        for (name, outcome) in &self.pipelines {
            if let Refused(words) | RefusedUntilMended(words) = outcome {
                wait_for_condition(&self.plant.daemon, name, side, "paused", words);
                assert_eq!(
                    self.plant.clickhouse.count_in(&format!("opex.{name}")).rows,
                    0,
                    "{name}"
                );
            }
        }
        self.collect_output();

        self.mended_files
            .iter()
            .for_each(|(path, text)| fs::write(path, text).unwrap());
        mend_servers();
        for (name, outcome) in &self.pipelines {
            let rows = if matches!(outcome, Refused(_)) {
                0
            } else {
                ROWS
            };
            self.plant
                .clickhouse
                .wait_for_exactly_in(&format!("opex.{name}"), rows);
        }
        self.collect_output();
        self.plant.daemon.stop();
        self.output.extend(self.plant.daemon.log().bytes());
        read_files(&self.plant.daemon.dir(), &mut self.output);
    }

    fn collect_output(&mut self) {
        let daemon = &self.plant.daemon;
        for path in ["/", "/metrics", "/readyz", "/status.json"] {
            self.output.extend(daemon.get(path).body.bytes());
        }
        for command in [&["check"][..], &["inspect"], &["inspect", "--json"]] {
            let output = daemon.run(command).expect_code(1);
            self.output.extend((output.stdout + &output.stderr).bytes());
        }
    }

    fn assert_no_secret_was_shown(&self) {
        let output = String::from_utf8_lossy(&self.output).replace('\0', "");
        for secret in &self.secrets {
            let line = output
                .contains(secret)
                .then(|| output.lines().find(|line| line.contains(secret)));
            assert_eq!(line, None, "it shows {secret}");
        }
    }
}

fn read_files(dir: &Path, bytes: &mut Vec<u8>) {
    for path in fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        if path.is_dir() {
            read_files(&path, bytes);
        } else if path.is_file() {
            bytes.extend(fs::read(path).unwrap().split(|&byte| byte == 0).flatten());
        }
    }
}

fn nats_with_rows(builder: NatsBuilder) -> Nats {
    let nats = builder.start();
    nats.create_stream(&stream_config());
    nats.publish(Telemetry::run("a").take(ROWS as usize));
    nats
}

fn nats_with_tls(authority: &Authority, name: &str, verify: bool) -> Nats {
    let (
        ca_file,
        Certificate {
            cert_file,
            key_file,
        },
    ) = (authority.ca_file(), authority.issue(name));
    let files = format!("ca_file: {ca_file:?}, cert_file: {cert_file:?}, key_file: {key_file:?}");
    let config = format!("tls {{ {files}, verify: {verify}, timeout: 30 }}");
    nats_with_rows(Nats::builder().config(&config).login(move || {
        let options = ConnectOptions::new().add_root_certificates(ca_file.clone());
        options.add_client_certificate(cert_file.clone(), key_file.clone())
    }))
}

#[test]
fn nats_takes_each_login_and_form_of_tls() {
    const LOGIN: &str = "refuses our login";
    let (key, operator, authority) = (
        KeyPair::new_user(),
        Operator::generate(),
        Authority::new("plant"),
    );
    let users = format!(
        "{{user: spool, password: {RIGHT:?}}}, {{nkey: {}}}",
        key.public_key()
    );
    let with_users = nats_with_rows(
        (Nats::builder().config(&format!(
            "authorization {{ users: [{users}], timeout: 30 }}"
        )))
        .login(|| ConnectOptions::with_user_and_password("spool".into(), RIGHT.into())),
    );
    let with_token = nats_with_rows(
        (Nats::builder().config(&format!(
            "authorization {{ token: {RIGHT:?}, timeout: 30 }}"
        )))
        .login(|| ConnectOptions::with_token(RIGHT.into())),
    );
    let creds = operator.creds();
    let with_operator = nats_with_rows(
        (Nats::builder().config(&operator.server_config()))
            .login(move || ConnectOptions::with_credentials(&creds).unwrap()),
    );
    let [with_tls, mut expired, mutual] = [("good", false), ("old", false), ("mutual", true)]
        .map(|(name, verify)| nats_with_tls(&authority, name, verify));
    authority.issue_expired("old");
    expired.restart();

    let mut trial = Trial::new(plant(), "nats");
    let (url, port) = (with_users.url(), with_users.port());
    trial.add("anonymous", json!({"url": url}), Refused(LOGIN));
    trial.add(
        "password",
        json!({"url": url, "user": "spool", "password": "${RIGHT}"}),
        Works,
    );
    trial.add(
        "wrong_password",
        json!({"url": url, "user": "spool", "password": "${WRONG}"}),
        Refused(LOGIN),
    );
    trial.add(
        "in_url",
        json!({"url": format!("nats://spool:{RIGHT_IN_URL}@{port}")}),
        Works,
    );
    trial.add(
        "wrong_in_url",
        json!({"url": format!("nats://spool:{WRONG}@{port}")}),
        Refused(LOGIN),
    );
    let file = trial.file(WRONG, &format!("{RIGHT}\r\n"));
    trial.add(
        "password_file",
        json!({"url": url, "user": "spool", "password_file": file}),
        RefusedUntilMended(LOGIN),
    );
    trial.add(
        "token",
        json!({"url": with_token.url(), "token": "${RIGHT}"}),
        Works,
    );
    trial.add(
        "token_file",
        json!({"url": with_token.url(), "token_file": file}),
        RefusedUntilMended(LOGIN),
    );
    let file = trial.file(
        &KeyPair::new_user().seed().unwrap(),
        &format!("# box 7\n{}\n", key.seed().unwrap()),
    );
    trial.add(
        "nkey",
        json!({"url": url, "nkey_file": file}),
        RefusedUntilMended(LOGIN),
    );
    let file = trial.file(
        &Operator::generate().creds(),
        &operator.creds().replace('\n', "\r\n"),
    );
    trial.add(
        "creds",
        json!({"url": with_operator.url(), "creds_file": file}),
        RefusedUntilMended(LOGIN),
    );
    let file = trial.file(WRONG, &operator.creds());
    let not_creds = RefusedUntilMended("not a NATS credentials file");
    trial.add(
        "not_creds",
        json!({"url": with_operator.url(), "creds_file": file}),
        not_creds,
    );
    trial.add_tls(
        &authority,
        [with_tls.url(), expired.url(), mutual.url()],
        "fatal alert",
    );

    trial.run(|| {
        authority.issue("old");
        expired.restart();
    });
    trial.assert_no_secret_was_shown();
}

#[test]
fn clickhouse_takes_each_login_form_of_tls_and_proxy() {
    const LOGIN: &str = "refuses the login";
    let user = format!(
        "<users><spool><password>{RIGHT}</password><profile>default</profile></spool></users>"
    );
    let mut plant = Plant::with(
        spool(),
        Nats::started(),
        ClickHouse::builder().users(&user).start(),
    );
    plant.publish(ROWS);
    plant
        .daemon
        .set("clickhouse.user", "spool")
        .set("clickhouse.password", "${RIGHT}");

    let (authority, port) = (
        Authority::new("plant"),
        plant.clickhouse.http_port().to_string(),
    );
    let pass = |path: &str| format!("location {path} {{ proxy_pass http://{port}/; }}");
    let https = Nginx::https(&authority.issue("good"), &pass("/"));
    let mut expired = Nginx::https(&authority.issue_expired("old"), &pass("/"));
    let verify = format!(
        "ssl_verify_client on; ssl_client_certificate {:?};",
        authority.ca_file()
    );
    let mutual = Nginx::https(&authority.issue("mutual"), &(verify + &pass("/")));
    let with_path = Nginx::http(&format!(
        "location / {{ return 404; }} {}",
        pass("/plant/db/")
    ));
    let login = format!("spool:{RIGHT}");
    let guard = format!(
        "if ($http_proxy_authorization != 'Basic {}') {{ return 407; }}",
        BASE64_STANDARD.encode(&login)
    );
    let (proxy, tunnel) = (
        Nginx::http(&(guard + &pass("/"))),
        Tunnel::to(https.port(), &login),
    );
    // Nothing listens here, so rows arrive through a proxy or not at all.
    let beyond = Port::claim();

    let mut trial = Trial::new(plant, "clickhouse");
    trial.add("password", json!({"url": port}), Works);
    trial.add(
        "wrong_password",
        json!({"password": "${WRONG}"}),
        Refused(LOGIN),
    );
    trial.add(
        "in_url",
        json!({"url": format!("http://spool:{RIGHT_IN_URL}@{port}")}),
        Works,
    );
    trial.add(
        "wrong_in_url",
        json!({"url": format!("http://spool:{WRONG}@{port}")}),
        Refused(LOGIN),
    );
    let file = trial.file(WRONG, &format!("{RIGHT}\r\n"));
    trial.add(
        "password_file",
        json!({"password_file": file}),
        RefusedUntilMended(LOGIN),
    );
    trial.add(
        "path",
        json!({"url": format!("{}/plant/db", with_path.url())}),
        Works,
    );
    trial.add(
        "wrong_path",
        json!({"url": with_path.url()}),
        Refused("404"),
    );
    let through = |scheme: &str, password: &str, proxy: &Port| {
        let tls = if scheme == "https" {
            json!({"ca_file": authority.ca_file()})
        } else {
            json!(false)
        };
        json!({"url": format!("{scheme}://{beyond}"), "proxy": format!("http://spool:{password}@{proxy}"), "tls": tls})
    };
    trial.add("proxy", through("http", RIGHT_IN_URL, proxy.port()), Works);
    trial.add(
        "wrong_proxy",
        through("http", WRONG, proxy.port()),
        Refused("407"),
    );
    trial.add(
        "tunnel",
        through("https", RIGHT_IN_URL, tunnel.port()),
        Works,
    );
    trial.add(
        "wrong_tunnel",
        through("https", WRONG, tunnel.port()),
        Refused("proxy that refuses our login"),
    );
    trial.add_tls(
        &authority,
        [https.url(), expired.url(), mutual.url()],
        "SSL certificate",
    );

    trial.run(|| {
        authority.issue("old");
        expired.restart();
    });
    for nginx in [https, expired, mutual, with_path, proxy] {
        assert!(nginx.requests().contains("INSERT"));
        trial.output.extend(nginx.requests().bytes());
    }
    trial.assert_no_secret_was_shown();
}
