//! Headless Chromium, driven by the DevTools protocol over a pipe.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use base64::Engine;
use spool_rig::{Value, json, wait_until_ok};
use tempfile::TempDir;

const FLAGS: [&str; 11] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--hide-scrollbars",
    "--remote-debugging-pipe",
];

/// One tab. The browser ends when its pipe closes, so it cannot outlive the test.
pub struct Browser {
    child: Child,
    answers: BufReader<ChildStdout>,
    session: Value,
    calls: u64,
    /// What the browser has said unasked.
    pub events: Vec<Value>,
    _profile: TempDir,
}

impl Browser {
    pub fn open(url: &str) -> Self {
        let profile = TempDir::new().unwrap();
        let mut command = Command::new("sh");
        // The protocol is spoken on descriptors 3 and 4.
        command.args([
            "-c",
            r#"exec "${CHROMIUM:-chromium}" "$@" 3<&0 4>&1 </dev/null >/dev/null"#,
            "sh",
        ]);
        command
            .args(FLAGS)
            .arg(format!("--user-data-dir={}", profile.path().display()));
        command
            .args(
                rustix::process::geteuid()
                    .is_root()
                    .then_some("--no-sandbox"),
            )
            .arg("about:blank");
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap());
        let mut browser = Self {
            child,
            answers,
            session: Value::Null,
            calls: 0,
            events: Vec::new(),
            _profile: profile,
        };

        let tab = browser.call("Target.createTarget", json!({"url": "about:blank"}));
        let attach = json!({"targetId": tab["targetId"], "flatten": true});
        browser.session = browser.call("Target.attachToTarget", attach)["sessionId"].take();
        browser.call("Network.enable", json!({}));
        browser.call("Runtime.enable", json!({}));
        browser.call("Page.navigate", json!({"url": url}));
        browser
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        self.calls += 1;
        let mut request = json!({"id": self.calls, "method": method, "params": params});
        if !self.session.is_null() {
            request["sessionId"] = self.session.clone();
        }
        write!(self.child.stdin.as_ref().unwrap(), "{request}\0").expect("chromium runs");
        loop {
            let mut message = Vec::new();
            self.answers.read_until(0, &mut message).unwrap();
            message.pop().expect("chromium runs");
            let mut message: Value = serde_json::from_slice(&message).unwrap();
            if message["id"] == self.calls {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].take();
            }
            self.events.push(message);
        }
    }

    pub fn evaluate(&mut self, expression: &str) -> Value {
        let params = json!({"expression": expression, "returnByValue": true});
        self.call("Runtime.evaluate", params)["result"]["value"].take()
    }

    /// Waits until what is visible in the elements that `selector` names includes `text`.
    #[track_caller]
    pub fn wait_for_text(&mut self, selector: &str, text: &str) {
        let shown = format!(
            "[...document.querySelectorAll({})].filter(e => e.checkVisibility()).map(e => e.innerText).join()",
            json!(selector)
        );
        wait_until_ok(&format!("{selector} shows {text:?}"), || {
            match self.evaluate(&shown) {
                Value::String(shown) if shown.contains(text) => Ok(()),
                shown => Err(format!("it shows {shown}")),
            }
        });
    }

    pub fn resize(&mut self, width: u64, height: u64) {
        let screen =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", screen);
    }

    /// The whole page, as a PNG.
    pub fn screenshot(&mut self) -> Vec<u8> {
        let picture = self.call(
            "Page.captureScreenshot",
            json!({"captureBeyondViewport": true}),
        );
        base64::engine::general_purpose::STANDARD
            .decode(picture["data"].as_str().unwrap())
            .unwrap()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        self.child.wait().ok();
    }
}
