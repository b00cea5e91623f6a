//! The JSON of the JetStream API, as far as we read it.

use base64::Engine;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use spool_wal::{Identity, Record, Sequence};

use super::{Error, Result};

pub const CONSUMER_NOT_FOUND: u32 = 10014;
pub const MESSAGE_NOT_FOUND: u32 = 10037;
pub const STREAM_NOT_FOUND: u32 = 10059;
pub const TOO_MANY_UNACKNOWLEDGED: u32 = 10121;

#[derive(Debug, Clone, Default, Deserialize)]
pub struct StreamInfo {
    pub config: StreamConfig,
    pub state: StreamState,
    /// The server's clock, from 2.10 on.
    pub ts: Option<Timestamp>,
}

/// Limits are -1 or 0 where there is none.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct StreamConfig {
    pub subjects: Vec<String>,
    pub retention: Retention,
    pub storage: String,
    pub discard: String,
    pub max_msgs: i64,
    pub max_bytes: i64,
    pub max_msgs_per_subject: i64,
    #[serde(rename = "max_age")]
    pub max_age_ns: i64,
    pub max_msg_size: i64,
    pub num_replicas: u32,
    pub sources: Option<serde_json::Value>,
    pub subject_transform: Option<serde_json::Value>,
    pub consumer_limits: ConsumerLimits,
}

impl StreamConfig {
    /// Whether `subjects` tells what its messages are called.
    pub fn has_only_its_subjects(&self) -> bool {
        !self.subjects.is_empty() && self.sources.is_none() && self.subject_transform.is_none()
    }
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct ConsumerLimits {
    #[serde(rename = "inactive_threshold")]
    pub inactive_threshold_ns: i64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Retention {
    #[default]
    Limits,
    Interest,
    WorkQueue,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct StreamState {
    pub messages: u64,
    pub bytes: u64,
    pub first_seq: Sequence,
    pub first_ts: Timestamp,
    pub last_seq: Sequence,
    pub last_ts: Timestamp,
    pub num_deleted: u64,
}

impl StreamState {
    pub fn first(&self) -> Identity {
        Identity { sequence: self.first_seq, timestamp_ns: nanoseconds(self.first_ts) }
    }

    pub fn last(&self) -> Identity {
        Identity { sequence: self.last_seq, timestamp_ns: nanoseconds(self.last_ts) }
    }
}

/// An empty stream gives the year 1, which becomes 0.
fn nanoseconds(time: Timestamp) -> i64 {
    time.as_nanosecond().try_into().unwrap_or(0)
}

#[derive(Debug, Clone, Default, Deserialize)]
pub struct ConsumerInfo {
    pub config: ConsumerConfig,
    pub delivered: ConsumerPosition,
    pub ack_floor: ConsumerPosition,
    pub num_ack_pending: u64,
    pub num_pending: u64,
}

#[derive(Debug, Clone, Copy, Default, Deserialize)]
pub struct ConsumerPosition {
    pub stream_seq: Sequence,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Fields that we never set are read to find settings that lose data.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ConsumerConfig {
    pub durable_name: String,
    pub description: String,
    pub deliver_policy: DeliverPolicy,
    #[serde(skip_serializing_if = "is_default")]
    pub opt_start_seq: Sequence,
    pub ack_policy: AckPolicy,
    #[serde(rename = "ack_wait")]
    pub ack_wait_ns: u64,
    pub max_deliver: i64,
    #[serde(skip_serializing_if = "is_default")]
    pub max_ack_pending: i64,
    #[serde(skip_serializing_if = "is_default")]
    pub filter_subject: String,
    #[serde(skip_serializing_if = "is_default")]
    pub filter_subjects: Vec<String>,
    #[serde(skip_serializing)]
    pub max_batch: usize,
    #[serde(skip_serializing)]
    pub max_bytes: usize,
    #[serde(skip_serializing, rename = "max_expires")]
    pub max_expires_ns: u64,
    #[serde(skip_serializing, rename = "inactive_threshold")]
    pub inactive_threshold_ns: i64,
    #[serde(skip_serializing)]
    pub headers_only: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub mem_storage: bool,
    #[serde(skip_serializing)]
    pub deliver_subject: String,
    #[serde(skip_serializing)]
    pub backoff: Vec<u64>,
    #[serde(skip_serializing)]
    pub priority_groups: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeliverPolicy {
    #[default]
    All,
    ByStartSequence,
    #[serde(other)]
    Other,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AckPolicy {
    #[default]
    All,
    Explicit,
    #[serde(other)]
    Other,
}

/// A message read from the stream by its sequence.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Stored {
    pub identity: Identity,
    pub subject: String,
    pub headers: Vec<u8>,
    pub payload: Vec<u8>,
    /// Whether async-nats would drop the connection rather than deliver it.
    pub is_undeliverable: bool,
}

impl Stored {
    pub fn record(&self) -> Record<'_> {
        Record {
            identity: self.identity,
            subject: self.subject.as_bytes(),
            headers: &self.headers,
            payload: &self.payload,
        }
    }

    pub fn parse(reply: &[u8]) -> Result<Answer<Self>> {
        #[derive(Deserialize)]
        struct Reply {
            message: Message,
        }
        #[derive(Deserialize)]
        struct Message {
            subject: String,
            seq: Sequence,
            time: Timestamp,
            #[serde(default)]
            hdrs: String,
            #[serde(default)]
            data: String,
        }
        let message = match parse::<Reply>(reply)? {
            Ok(reply) => reply.message,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let decode = |text| base64::prelude::BASE64_STANDARD.decode(text).map_err(unreadable);
        let block = decode(&message.hdrs)?;
        Ok(Ok(Self {
            identity: Identity { sequence: message.seq, timestamp_ns: nanoseconds(message.time) },
            is_undeliverable: super::delivery::is_undeliverable(&message.subject, &block),
            subject: message.subject,
            headers: super::delivery::header_lines(&block).to_vec(),
            payload: decode(&message.data)?,
        }))
    }
}

pub type Answer<T> = std::result::Result<T, Refusal>;

#[derive(Debug, Deserialize)]
pub struct Refusal {
    #[serde(default)]
    code: u16,
    #[serde(default)]
    pub err_code: u32,
    #[serde(default)]
    description: String,
}

impl Refusal {
    /// Its code is the one for any consumer that cannot be created.
    pub fn is_about_consumer_files(&self) -> bool {
        self.description.contains("error creating store for consumer")
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let message = format!("JetStream says: {:.300}", refusal.description);
        if refusal.code >= 500 || refusal.err_code == CONSUMER_NOT_FOUND {
            Error::passing(message)
        } else {
            Error::lasting(message, "Check the stream and the consumer, and nats.subjects.")
        }
    }
}

pub fn parse<T: DeserializeOwned>(reply: &[u8]) -> Result<Answer<T>> {
    #[derive(Deserialize)]
    struct Envelope {
        error: Option<Refusal>,
    }
    match serde_json::from_slice::<Envelope>(reply).map_err(unreadable)?.error {
        Some(refusal) => Ok(Err(refusal)),
        None => serde_json::from_slice(reply).map(Ok).map_err(unreadable),
    }
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::passing(format!("JetStream's answer cannot be read: {:.200}", cause.to_string()))
}
