//! Publishing and the JetStream API, as blocking calls.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use async_nats::{Client, ConnectOptions, HeaderMap};
use bytes::Bytes;
use futures_util::StreamExt;
use serde_json::{Value, json};

use crate::{Port, block_on, patience, wait_until_ok};

pub(super) type Login = Arc<dyn Fn() -> ConnectOptions + Send + Sync>;

/// The most that is published before its confirmations are read.
const WINDOW_MESSAGES: usize = 2_000;
const WINDOW_BYTES: usize = 4 << 20;

/// How long to wait for an answer to something that is safe to ask again.
const RETRY_AFTER: Duration = Duration::from_secs(3);

#[derive(Debug, Clone)]
pub struct Message {
    pub subject: String,
    pub headers: HeaderMap,
    pub payload: Bytes,
}

impl Message {
    pub fn new(subject: impl Into<String>, payload: impl Into<Vec<u8>>) -> Message {
        Message {
            subject: subject.into(),
            headers: HeaderMap::new(),
            payload: payload.into().into(),
        }
    }

    pub fn header(mut self, name: &str, value: &str) -> Message {
        self.headers.append(name, value);
        self
    }

    /// Sends it to another subject.
    pub fn to(self, subject: impl Into<String>) -> Message {
        Message {
            subject: subject.into(),
            ..self
        }
    }
}

/// Connects when it is first used, and again after a failure. Clones share the connection.
#[derive(Clone)]
pub struct NatsClient {
    url: String,
    login: Option<Login>,
    connection: Arc<Mutex<Option<Client>>>,
}

impl NatsClient {
    pub(super) fn new(url: String, login: Option<Login>) -> NatsClient {
        NatsClient {
            url,
            login,
            connection: Arc::default(),
        }
    }

    /// For a server that the rig did not start itself, such as the one in a guest.
    pub fn to(port: &Port) -> NatsClient {
        NatsClient::new(format!("nats://{port}"), None)
    }

    pub fn url(&self) -> String {
        self.url.clone()
    }

    /// The async client underneath, to use with [`block_on`].
    pub fn connection(&self) -> anyhow::Result<Client> {
        let mut connection = self.connection.lock().expect("no holder panics");
        if let Some(client) = &*connection {
            return Ok(client.clone());
        }
        let options = self
            .login
            .as_ref()
            .map_or_else(ConnectOptions::new, |login| login());
        let client = block_on(options.ignore_discovered_servers().connect(&self.url))?;
        Ok(connection.insert(client).clone())
    }

    pub(super) fn disconnect(&self) {
        self.connection.lock().expect("no holder panics").take();
    }

    /// One request to any subject, whose answer is JSON.
    pub fn request(&self, subject: &str, body: &str) -> anyhow::Result<Value> {
        let client = self.connection()?;
        let request = async_nats::Request::new()
            .payload(body.to_owned().into())
            .timeout(Some(RETRY_AFTER));
        let reply = block_on(client.send_request(subject.to_owned(), request));
        Ok(serde_json::from_slice(
            &reply.inspect_err(|_| self.disconnect())?.payload,
        )?)
    }

    /// One request to `$JS.API.<call>`; `Null` sends no body. An `error` in the answer is an error.
    pub fn try_api(&self, call: &str, body: &Value) -> anyhow::Result<Value> {
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        let answer = self.request(&format!("$JS.API.{call}"), &body)?;
        ensure!(answer["error"].is_null(), "{}", answer["error"]);
        Ok(answer)
    }

    /// As [`try_api`](Self::try_api), but waits out a server that is not ready, and fails on a
    /// refusal.
    #[track_caller]
    pub fn api(&self, call: &str, body: &Value) -> Value {
        const NO_PEERS_YET: u64 = 10_005;
        const NO_LEADER_YET: u64 = 10_008;
        /// The server removes a deleted stream's folder after it has answered, and may take its
        /// namesake's.
        const NO_STORE_YET: u64 = 10_049;
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        let answer = wait_until_ok(&format!("NATS answers {call}"), || {
            let answer = self.request(&format!("$JS.API.{call}"), &body)?;
            match answer["error"]["err_code"].as_u64() {
                Some(NO_PEERS_YET | NO_LEADER_YET | NO_STORE_YET) => bail!("{}", answer["error"]),
                _ => Ok(answer),
            }
        });
        assert!(
            answer["error"].is_null(),
            "NATS refused {call}: {}",
            answer["error"]
        );
        answer
    }

    #[track_caller]
    pub fn create_stream(&self, config: &Value) {
        let name = config["name"]
            .as_str()
            .expect("a stream's config needs a name");
        self.api(&format!("STREAM.CREATE.{name}"), config);
    }

    #[track_caller]
    pub fn create_consumer(&self, stream: &str, config: &Value) {
        let name = config["durable_name"]
            .as_str()
            .expect("a consumer's config needs a durable_name");
        let request = json!({"stream_name": stream, "config": config});
        self.api(
            &format!("CONSUMER.DURABLE.CREATE.{stream}.{name}"),
            &request,
        );
    }

    #[track_caller]
    pub fn stream_info(&self, stream: &str) -> Value {
        self.api(&format!("STREAM.INFO.{stream}"), &Value::Null)
    }

    /// An error is normal now and then: the daemon deletes its consumer to rewind it.
    pub fn consumer_info(&self, stream: &str, consumer: &str) -> anyhow::Result<Value> {
        self.try_api(&format!("CONSUMER.INFO.{stream}.{consumer}"), &Value::Null)
    }

    /// Waits until the consumer exists, and has nothing undelivered or unacknowledged.
    #[track_caller]
    pub fn wait_until_acknowledged(&self, stream: &str, consumer: &str) {
        wait_until_ok(
            &format!("{consumer} has acknowledged all of {stream}"),
            || {
                let state =
                    self.try_api(&format!("STREAM.INFO.{stream}"), &Value::Null)?["state"].take();
                let info = self.consumer_info(stream, consumer)?;
                let (undelivered, unacknowledged) =
                    (&info["num_pending"], &info["num_ack_pending"]);
                ensure!(
                    undelivered == 0 && unacknowledged == 0,
                    "{undelivered} are undelivered and {unacknowledged} unacknowledged"
                );
                // The server counts a message as pending a moment after it has confirmed it.
                let unseen = info["delivered"]["stream_seq"].as_u64() < state["last_seq"].as_u64();
                if unseen && state["messages"] != 0 {
                    std::thread::sleep(Duration::from_millis(100));
                    let again = self.consumer_info(stream, consumer)?;
                    ensure!(
                        again["num_pending"] == 0 && again["num_ack_pending"] == 0,
                        "more have arrived"
                    );
                }
                Ok(())
            },
        );
    }

    /// Publishes in order, and returns the last stream sequence once every message is confirmed.
    ///
    /// Messages that carry a `Nats-Msg-Id` are sent again until the server is there to take them.
    #[track_caller]
    pub fn publish(&self, messages: impl IntoIterator<Item = Message>) -> u64 {
        let mut messages = messages.into_iter().peekable();
        let mut last_sequence = 0;
        while messages.peek().is_some() {
            let (mut window, mut bytes) = (Vec::new(), 0);
            while window.len() < WINDOW_MESSAGES
                && bytes < WINDOW_BYTES
                && let Some(message) = messages.next()
            {
                bytes += message.payload.len();
                window.push(message);
            }
            last_sequence = if window
                .iter()
                .all(|message| message.headers.get("Nats-Msg-Id").is_some())
            {
                wait_until_ok("NATS confirms what was published", || {
                    self.send(&window, RETRY_AFTER)
                })
            } else {
                self.send(&window, patience())
                    .expect("NATS did not confirm what was published")
            };
        }
        last_sequence
    }

    fn send(&self, window: &[Message], timeout: Duration) -> anyhow::Result<u64> {
        let client = self.connection()?;
        let exchange = async {
            let inbox = async_nats::Subject::from(client.new_inbox());
            let mut replies = client.subscribe(inbox.clone()).await?;
            for Message {
                subject,
                headers,
                payload,
            } in window.iter().cloned()
            {
                if headers.is_empty() {
                    client
                        .publish_with_reply(subject, inbox.clone(), payload)
                        .await?;
                } else {
                    client
                        .publish_with_reply_and_headers(subject, inbox.clone(), headers, payload)
                        .await?;
                }
            }
            let mut last_sequence = 0;
            for _ in window {
                let reply = tokio::time::timeout(timeout, replies.next())
                    .await?
                    .context("disconnected")?;
                ensure!(reply.status.is_none(), "no stream takes the subject");
                let ack: Value = serde_json::from_slice(&reply.payload)?;
                ensure!(ack["error"].is_null(), "{}", ack["error"]);
                last_sequence = last_sequence.max(ack["seq"].as_u64().context("no sequence")?);
            }
            Ok(last_sequence)
        };
        block_on(async { tokio::time::timeout(patience(), exchange).await? })
            .inspect_err(|_| self.disconnect())
    }
}
