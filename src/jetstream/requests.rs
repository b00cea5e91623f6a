//! Asking the JetStream API, over a link that may be thin.

use std::sync::atomic::Ordering;
use std::time::Duration;

use async_nats::{Client, Message, RequestErrorKind};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::api::{self, Answer};
use super::{Error, Result};

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// More than pings and heartbeats add up to within one timeout.
const BUSY_LINK_BYTES: u64 = 4096;

pub struct Requests {
    pub client: Client,
    prefix: String,
}

impl Requests {
    pub fn new(client: Client, domain: Option<&str>) -> Self {
        Self {
            client,
            prefix: domain.map_or("$JS.API".into(), |domain| format!("$JS.{domain}.API")),
        }
    }

    pub fn subject(&self, call: &str) -> String {
        format!("{}.{call}", self.prefix)
    }

    /// `Null` sends no body.
    pub async fn send(&self, call: &str, body: Value) -> Result<Message> {
        let subject = self.subject(call);
        let body = if body.is_null() {
            Bytes::new()
        } else {
            body.to_string().into()
        };
        let request = async_nats::Request::new().payload(body).timeout(None);
        let answer = tokio::select! {
            answer = self.client.send_request(subject.clone(), request) => answer,
            () = self.silence() => Err(RequestErrorKind::TimedOut.into()),
        };
        answer.map_err(|error| match error.kind() {
            RequestErrorKind::NoResponders => Error::passing(
                "JetStream does not answer: it is starting, switched off, or in another nats.domain",
            ),
            _ => Error::passing(format!("JetStream gave no answer to {subject}: {error}")),
        })
    }

    pub async fn ask<T: DeserializeOwned>(&self, call: &str, body: Value) -> Result<Answer<T>> {
        api::parse(&self.send(call, body).await?.payload)
    }

    /// An answer queues behind the deliveries of an open pull, so only a quiet link is a timeout.
    pub async fn silence(&self) {
        let heard_bytes = || self.client.statistics().in_bytes.load(Ordering::Relaxed);
        loop {
            let before = heard_bytes();
            tokio::time::sleep(REQUEST_TIMEOUT).await;
            if heard_bytes() < before + BUSY_LINK_BYTES {
                return;
            }
        }
    }
}
