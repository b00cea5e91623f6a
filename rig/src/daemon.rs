//! The `spool` binary, its config, and what it shows an operator.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    Port, Process, Response, directory_bytes, http, process, scratch_dir, wait_until, wait_until_ok,
};

/// How a command ended.
#[derive(Debug, Clone)]
pub struct Output {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn expect_code(self, code: i32) -> Output {
        assert_eq!(
            self.code,
            Some(code),
            "wrong exit code; it said:\n{}{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_str(&self.stdout) {
            Ok(value) => value,
            Err(error) => panic!(
                "the output is not JSON ({error}):\n{}{}",
                self.stdout, self.stderr
            ),
        }
    }

    #[track_caller]
    pub fn json_lines(&self) -> Vec<Value> {
        let parse =
            |line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}"));
        self.stdout.lines().map(parse).collect()
    }
}

pub struct Daemon {
    process: Process,
    binary: PathBuf,
    config: Value,
    environment: Vec<(String, OsString)>,
    port: Port,
    home: TempDir,
}

impl Daemon {
    /// Not yet running. Its config holds only `spool.dir` and `metrics.listen`.
    pub fn new(binary: impl AsRef<Path>) -> Daemon {
        let mut daemon = Daemon {
            process: Process::new("spool"),
            binary: std::path::absolute(binary).expect("the binary's path is empty"),
            config: json!({}),
            environment: Vec::new(),
            port: Port::claim(),
            home: scratch_dir("daemon"),
        };
        let (dir, listen) = (daemon.home().join("spool"), daemon.port.to_string());
        daemon
            .set("spool.dir", json!(dir))
            .set("metrics.listen", listen);
        daemon
    }

    /// Sets a dotted key, such as `clickhouse.sink_batch.on_full`, for the next start or command.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) -> &mut Daemon {
        *key.split('.')
            .fold(&mut self.config, |node, name| &mut node[name]) = value.into();
        self.write_config(yaml(&self.config, 0))
    }

    pub fn unset(&mut self, key: &str) -> &mut Daemon {
        let mut names: Vec<_> = key.split('.').collect();
        let last = names.pop().unwrap_or(key);
        let parent = names
            .into_iter()
            .try_fold(&mut self.config, |node, name| node.get_mut(name));
        parent.and_then(|parent| parent.as_object_mut()?.remove(last));
        self.write_config(yaml(&self.config, 0))
    }

    /// Replaces the config file with these bytes, until the next `set` or `unset`.
    pub fn write_config(&mut self, bytes: impl AsRef<[u8]>) -> &mut Daemon {
        fs::write(self.config_path(), bytes).expect("write the config");
        self
    }

    pub fn env(&mut self, name: &str, value: impl Into<OsString>) -> &mut Daemon {
        self.environment.push((name.to_owned(), value.into()));
        self
    }

    /// Starts `spool run`, and waits until `/healthz` answers.
    #[track_caller]
    pub fn start(&mut self) {
        self.start_with(&[]);
    }

    #[track_caller]
    pub fn start_with(&mut self, flags: &[&str]) {
        self.spawn(flags);
        let health = format!("http://{}/healthz", self.port);
        self.process
            .wait_until_ready(|| http::send(http::CLIENT.get(&health)).is_ok());
    }

    /// Starts `spool run` without waiting, so that it can be killed while it starts.
    #[track_caller]
    pub fn spawn(&mut self, flags: &[&str]) {
        self.process
            .start(self.configured(&[&["run"], flags].concat()));
    }

    /// Sends SIGTERM, and demands a clean exit.
    #[track_caller]
    pub fn stop(&mut self) {
        let status = self.process.stop();
        assert!(status.success(), "after SIGTERM, spool ended with {status}");
    }

    /// `kill -9`. A daemon that had already ended by itself fails the test.
    #[track_caller]
    pub fn kill(&mut self) {
        assert!(
            self.process.is_running(),
            "spool was not running when it was to be killed"
        );
        self.process.kill();
    }

    #[track_caller]
    pub fn restart(&mut self) {
        self.stop();
        self.start();
    }

    /// Runs `spool ARGS --config FILE` to its end.
    #[track_caller]
    pub fn run(&self, args: &[&str]) -> Output {
        finish(self.configured(args))
    }

    /// Runs `spool ARGS`, with no config, to its end.
    #[track_caller]
    pub fn run_bare(&self, args: &[&str]) -> Output {
        finish(self.command(args))
    }

    /// `spool ARGS` with this daemon's environment, for a [`Process`] or pipe of the test's own.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        command
            .args(args)
            .envs(self.environment.iter().cloned())
            .current_dir(self.home());
        command
    }

    fn configured(&self, args: &[&str]) -> Command {
        let mut command = self.command(args);
        command.arg("--config").arg(self.config_path());
        command
    }

    /// The first pipeline in `spool inspect --json`.
    #[track_caller]
    pub fn inspect(&self) -> Value {
        self.inspect_all()["pipelines"][0].take()
    }

    /// All of `spool inspect --json`, whatever its verdict.
    #[track_caller]
    pub fn inspect_all(&self) -> Value {
        self.run(&["inspect", "--json"]).json()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Response {
        match http::send(http::CLIENT.get(format!("http://{}{path}", self.port))) {
            Ok(response) => response,
            Err(error) => panic!("GET {path} failed: {error:#}"),
        }
    }

    /// The sum of the series with this name, or of those that begin with `name{label="…"`.
    #[track_caller]
    pub fn metric(&self, name: &str) -> f64 {
        let page = self.get("/metrics").body;
        let value = |line: &str| {
            let rest = line
                .strip_prefix(name)
                .filter(|rest| rest.starts_with([' ', '{', ',', '}']))?;
            rest.rsplit(' ').next()?.parse::<f64>().ok()
        };
        page.lines()
            .filter_map(value)
            .reduce(|a, b| a + b)
            .unwrap_or_else(|| panic!("no {name} in:\n{page}"))
    }

    /// All that `spool run` has written, over all its runs.
    pub fn log(&self) -> String {
        self.process.log()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("spool logs {text:?}"), || {
            self.log().contains(text)
        });
    }

    /// `spool.dir`, which holds a folder for each pipeline.
    pub fn dir(&self) -> PathBuf {
        self.config["spool"]["dir"]
            .as_str()
            .expect("spool.dir is not set")
            .into()
    }

    /// The size of everything under `spool.dir`.
    pub fn disk_bytes(&self) -> u64 {
        directory_bytes(&self.dir())
    }

    /// The pipeline's segment files, oldest first.
    pub fn segments(&self, pipeline: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.dir().join(pipeline))
            .into_iter()
            .flatten()
            .flatten();
        let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "seg"));
        paths.sort();
        paths
    }

    /// The working directory of every command: a place for password files and certificates.
    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn config_path(&self) -> PathBuf {
        self.home().join("spool.yaml")
    }

    pub fn port(&self) -> &Port {
        &self.port
    }

    pub fn process(&mut self) -> &mut Process {
        &mut self.process
    }
}

#[track_caller]
fn finish(mut command: Command) -> Output {
    /// Ends a command that outlasts our patience.
    struct Running(std::process::Child);
    impl Drop for Running {
        fn drop(&mut self) {
            self.0.kill().and_then(|()| self.0.wait()).ok();
        }
    }

    let outputs = scratch_dir("output");
    let file = |name| File::create(outputs.path().join(name)).expect("make a file for the output");
    let text = |name| {
        String::from_utf8_lossy(&fs::read(outputs.path().join(name)).unwrap_or_default())
            .into_owned()
    };
    let what = format!("{command:?} ends");
    command
        .stdin(Stdio::null())
        .stdout(file("stdout"))
        .stderr(file("stderr"));
    let mut running = Running(process::spawn(command));
    let status: ExitStatus = wait_until_ok(&what, || {
        let status = running.0.try_wait().expect("wait for our own child");
        status.ok_or_else(|| format!("it still runs, and has said:\n{}", text("stderr")))
    });
    Output {
        code: status.code(),
        stdout: text("stdout"),
        stderr: text("stderr"),
    }
}

/// Maps are written as blocks, as people write them; all else as JSON, which is YAML too.
fn yaml(map: &Value, depth: usize) -> String {
    let indent = "  ".repeat(depth);
    let entry = |(key, value): (&String, &Value)| {
        let plain = key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let key = if plain {
            key.clone()
        } else {
            json!(key).to_string()
        };
        match value {
            Value::Object(inner) if !inner.is_empty() => {
                format!("{indent}{key}:\n{}", yaml(value, depth + 1))
            }
            _ => format!("{indent}{key}: {value}\n"),
        }
    };
    map.as_object().into_iter().flatten().map(entry).collect()
}
