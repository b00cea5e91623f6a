//! The JSON of the JetStream API, as far as we read it.

use base64::Engine;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use spool_wal::{Identity, Record, Sequence};

use super::{Error, Result};

pub const CONSUMER_NOT_FOUND: u32 = 10014;
pub const TOO_MANY_CONSUMERS: u32 = 10026;
pub const MESSAGE_NOT_FOUND: u32 = 10037;
pub const STREAM_NOT_FOUND: u32 = 10059;
pub const TOO_MANY_UNACKNOWLEDGED: u32 = 10121;

#[derive(Debug, Clone, Default, Deserialize)]
pub struct StreamInfo {
    pub config: StreamConfig,
    pub state: StreamState,
    /// When it answered: by the server's clock from 2.10 on, and before that by ours.
    #[serde(
        rename = "ts",
        deserialize_with = "time_in_nanoseconds",
        default = "now_ns"
    )]
    pub now_ns: i64,
    /// How many subjects match the request's `subjects_filter`.
    #[serde(default, rename = "total")]
    pub matching_subjects: u64,
}

fn time_in_nanoseconds<'de, D: serde::Deserializer<'de>>(
    input: D,
) -> std::result::Result<i64, D::Error> {
    Timestamp::deserialize(input).map(nanoseconds)
}

fn now_ns() -> i64 {
    nanoseconds(Timestamp::now())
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
    pub max_consumers: i64,
    pub allow_direct: bool,
    pub mirror: Option<Upstream>,
    pub sources: Option<Vec<Upstream>>,
    pub subject_transform: Option<Transform>,
    pub consumer_limits: ConsumerLimits,
}

/// A stream that this one copies from.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Upstream {
    pub filter_subject: String,
    pub subject_transforms: Option<Vec<Transform>>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Transform {
    src: String,
    dest: String,
}

impl StreamConfig {
    /// Whether `subjects` tells what its messages are called.
    pub fn has_only_its_subjects(&self) -> bool {
        !self.subjects.is_empty() && self.sources.is_none() && self.subject_transform.is_none()
    }

    /// Patterns that between them match all that it stores. `None` if its config does not tell.
    pub fn stored_subjects(&self) -> Option<Vec<String>> {
        let mut patterns = self.subjects.clone();
        for upstream in self.mirror.iter().chain(self.sources.iter().flatten()) {
            patterns.extend(upstream.stored_subjects()?);
        }
        if let Some(transform) = &self.subject_transform {
            if transform.takes_all() {
                patterns.clear();
            }
            patterns.push(transform.stored_subject());
        }
        Some(patterns).filter(|patterns| !patterns.is_empty())
    }

    pub fn is_filtered_mirror(&self) -> bool {
        self.mirror.as_ref().is_some_and(|mirror| {
            let is_narrowed = mirror
                .subject_transforms
                .iter()
                .flatten()
                .any(|transform| !transform.takes_all());
            is_narrowed || !["", ">"].contains(&mirror.filter_subject.as_str())
        })
    }

    /// Whether it removes messages that nobody has acknowledged.
    pub fn has_limits(&self) -> bool {
        let drops_oldest = self.discard != "new" && (self.max_msgs > 0 || self.max_bytes > 0);
        drops_oldest || self.max_age_ns > 0 || self.max_msgs_per_subject > 0
    }

    /// Whether it takes messages of more than `bytes`.
    pub fn may_hold(&self, bytes: usize) -> bool {
        self.max_msg_size <= 0 || self.max_msg_size as u64 > bytes as u64
    }

    pub fn largest_message_bytes(&self, max_payload_bytes: usize) -> u64 {
        if self.may_hold(max_payload_bytes) {
            max_payload_bytes as u64
        } else {
            self.max_msg_size as u64
        }
    }
}

impl Upstream {
    fn stored_subjects(&self) -> Option<Vec<String>> {
        match self.subject_transforms.as_deref() {
            Some(transforms @ [_, ..]) => {
                Some(transforms.iter().map(Transform::stored_subject).collect())
            }
            _ => (!self.filter_subject.is_empty()).then(|| vec![self.filter_subject.clone()]),
        }
    }
}

impl Transform {
    fn takes_all(&self) -> bool {
        ["", ">"].contains(&self.src.as_str())
    }

    /// A function in the destination, such as `{{wildcard(1)}}`, may make any number of tokens.
    fn stored_subject(&self) -> String {
        let subject = [self.dest.as_str(), self.src.as_str(), ">"]
            .into_iter()
            .find(|text| !text.is_empty());
        let tokens: Vec<&str> = subject.unwrap_or_default().split('.').collect();
        match tokens
            .iter()
            .position(|token| token.contains("{{") || token.starts_with('$'))
        {
            Some(index) => [&tokens[..index], &[">"]].concat().join("."),
            None => tokens.join("."),
        }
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
    pub num_subjects: u64,
    pub consumer_count: u64,
}

impl StreamState {
    pub fn first(&self) -> Identity {
        Identity {
            sequence: self.first_seq,
            timestamp_ns: nanoseconds(self.first_ts),
        }
    }

    pub fn last(&self) -> Identity {
        Identity {
            sequence: self.last_seq,
            timestamp_ns: nanoseconds(self.last_ts),
        }
    }
}

/// An empty stream gives the year 1, which becomes 0.
pub fn nanoseconds(time: Timestamp) -> i64 {
    time.as_nanosecond().try_into().unwrap_or(0)
}

#[derive(Debug, Clone, Default, Deserialize)]
pub struct ConsumerInfo {
    pub config: ConsumerConfig,
    pub delivered: ConsumerPosition,
    pub ack_floor: ConsumerPosition,
    pub num_ack_pending: u64,
    pub num_pending: u64,
    /// Open pulls.
    #[serde(default)]
    pub num_waiting: u64,
    /// Whether somebody listens to a push consumer.
    #[serde(default)]
    pub push_bound: bool,
    /// From 2.11 on. A paused consumer otherwise looks merely idle.
    #[serde(default)]
    pub paused: bool,
}

#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub struct ConsumerPosition {
    /// Counts deliveries.
    pub consumer_seq: u64,
    pub stream_seq: Sequence,
}

impl ConsumerPosition {
    /// That of a new consumer that begins at `start`.
    pub fn before(start: Sequence) -> Self {
        Self {
            consumer_seq: 0,
            stream_seq: Sequence(start - Sequence(1)),
        }
    }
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
        let decode = |text| {
            base64::prelude::BASE64_STANDARD
                .decode(text)
                .map_err(unreadable)
        };
        let block = decode(&message.hdrs)?;
        Ok(Ok(Self {
            identity: Identity {
                sequence: message.seq,
                timestamp_ns: nanoseconds(message.time),
            },
            is_undeliverable: super::headers::is_undeliverable(&message.subject, &block),
            subject: message.subject,
            headers: super::headers::header_lines(&block).to_vec(),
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
        self.description
            .contains("error creating store for consumer")
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let message = format!("JetStream says: {:.300}", refusal.description);
        if refusal.code >= 500 || refusal.err_code == CONSUMER_NOT_FOUND {
            Error::passing(message)
        } else {
            Error::lasting(
                message,
                "Check the stream and the consumer, and nats.subjects.",
            )
        }
    }
}

pub fn parse<T: DeserializeOwned>(reply: &[u8]) -> Result<Answer<T>> {
    #[derive(Deserialize)]
    struct Envelope {
        error: Option<Refusal>,
    }
    match serde_json::from_slice::<Envelope>(reply)
        .map_err(unreadable)?
        .error
    {
        Some(refusal) => Ok(Err(refusal)),
        None => serde_json::from_slice(reply).map(Ok).map_err(unreadable),
    }
}

/// Turns one refusal into `None`.
pub fn unless<T>(code: u32, answer: Answer<T>) -> Result<Option<T>> {
    match answer {
        Err(refusal) if refusal.err_code == code => Ok(None),
        answer => Ok(Some(answer?)),
    }
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::passing(format!(
        "JetStream's answer cannot be read: {:.200}",
        cause.to_string()
    ))
}
