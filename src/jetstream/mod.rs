//! The NATS wire: what we ask of JetStream, and the client that asks it.

mod api;
mod connection;
pub mod delivery;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod handshake;
mod headers;
mod lookup;
mod pull;
mod pull_size;
mod queue;
mod requests;
mod scan;

use std::ops::ControlFlow;
use std::time::Duration;

use spool_wal::{Record, Sequence, Synced};

pub use api::{
    AckPolicy, ConsumerConfig, ConsumerInfo, ConsumerPosition, DeliverPolicy, Retention, Stored,
    StreamInfo,
};
pub use connection::connector;
pub use scan::Scan;

use crate::event::{Condition, State};

/// Each call makes a new client, so that no ack or delivery of an old connection can reach the new
/// one.
pub type Connector = Box<dyn Fn() -> Result<Box<dyn JetStream>> + Send>;

/// One connection, seen through blocking calls. It never reconnects. The simulation puts a model in
/// its place.
pub trait JetStream: Send {
    fn server(&self) -> ServerInfo;

    fn stream(&mut self, stream: &str) -> Result<Option<StreamInfo>>;
    fn existing_stream(&mut self, stream: &str) -> Result<StreamInfo> {
        self.stream(stream)?.ok_or_else(|| Error::no_stream(stream))
    }
    /// Whether the stream is seen to hold no message but of `subjects`, which do not overlap.
    fn holds_only(&mut self, stream: &str, subjects: &[String]) -> Result<bool>;
    /// The message at each sequence, where the stream has one.
    fn messages(&mut self, stream: &str, sequences: &[Sequence]) -> Result<Vec<Option<Stored>>>;
    /// The first message on `subject` at or after each sequence.
    fn next_messages(
        &mut self,
        stream: &str,
        from: &[Sequence],
        subject: &str,
    ) -> Result<Vec<Option<Stored>>>;
    fn next_message(
        &mut self,
        stream: &str,
        from: Sequence,
        subject: &str,
    ) -> Result<Option<Stored>> {
        Ok(self
            .next_messages(stream, &[from], subject)?
            .pop()
            .flatten())
    }
    fn delete_message(&mut self, proof: &Synced, stream: &str, sequence: Sequence) -> Result<()>;

    fn consumer(&mut self, stream: &str, name: &str) -> Result<Option<ConsumerInfo>>;
    /// Returns the config as the server applied it, or `None` if the stream allows no more
    /// consumers.
    fn create_consumer(
        &mut self,
        stream: &str,
        config: &ConsumerConfig,
    ) -> Result<Option<ConsumerConfig>>;
    /// Returns whether there was one.
    fn delete_consumer(&mut self, stream: &str, name: &str) -> Result<bool>;
    /// Returns whether the server agreed.
    fn reset_consumer(&mut self, stream: &str, name: &str, start: Sequence) -> Result<bool>;

    /// Waits up to `wait` for deliveries, and hands `take` those that are there until it breaks.
    /// Keeps at most one pull open, so to stop calling is to push back.
    fn receive(
        &mut self,
        pull: &Pull,
        wait: Duration,
        take: &mut dyn FnMut(Delivery<'_>) -> ControlFlow<()>,
    ) -> Result<()>;
    /// Does `work`, and meanwhile receives up to about `most` for the next calls of
    /// [`Self::receive`]. To the caller it is as if those deliveries had waited in the socket.
    fn receive_during(&mut self, _pull: &Pull, _most: Amount, work: &mut dyn FnMut()) {
        work();
    }
    fn acknowledge(
        &mut self,
        proof: &Synced,
        replies: &mut dyn Iterator<Item = &str>,
    ) -> Result<()>;
}

#[derive(Debug, Clone, Copy)]
pub struct ServerInfo {
    /// Older servers do not answer `CONSUMER.RESET` at all.
    pub can_reset: bool,
    /// Behind a filter, 2.9 may count a consumer's whole backlog again for each delivery.
    pub is_slow_to_filter: bool,
    /// JetStream runs elsewhere, which most often means across a leaf node's link.
    pub is_remote: bool,
    pub max_payload_bytes: usize,
}

impl ServerInfo {
    /// The largest message whose `STREAM.MSG.GET` answer, in base64 and with its subject, fits
    /// `max_payload`.
    pub fn largest_fetched_bytes(&self) -> usize {
        (self.max_payload_bytes / 4 * 3).saturating_sub(4096)
    }
}

#[derive(Debug, Clone)]
pub struct Pull {
    pub stream: String,
    pub consumer: String,
    pub messages: usize,
    /// Exceeded only for a single message that is larger.
    pub bytes: usize,
    pub expires: Duration,
}

/// So many messages or so many bytes, whichever is reached first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Amount {
    pub messages: usize,
    pub bytes: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct Delivery<'a> {
    pub record: Record<'a>,
    /// Counts this consumer's deliveries from 1.
    pub number: u64,
    pub is_redelivery: bool,
    /// How many more the stream had for us when it sent this one.
    pub waiting: u64,
    pub reply: &'a str,
}

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub message: String,
    /// What a person must do. `None` if waiting helps.
    pub fix: Option<String>,
}

impl Error {
    pub fn passing(message: impl ToString) -> Self {
        Self {
            message: message.to_string(),
            fix: None,
        }
    }

    pub fn lasting(message: impl ToString, fix: impl ToString) -> Self {
        Self {
            message: message.to_string(),
            fix: Some(fix.to_string()),
        }
    }

    fn no_stream(stream: &str) -> Self {
        Self::lasting(
            format!("NATS has no stream {stream}"),
            "Create the stream, or correct nats.stream.",
        )
    }

    pub fn condition(&self) -> Condition {
        match &self.fix {
            Some(fix) => Condition::paused(self, fix),
            None => Condition::because(State::CutOff, self),
        }
    }
}
