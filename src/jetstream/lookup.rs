//! Reading single messages of a stream, without moving our consumer.
//!
//! `STREAM.MSG.GET` always works, but answers in base64, and a leaf node closes its link when an
//! answer exceeds `max_payload`. So across such a link, a way that sends raw bytes is tried first.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use async_nats::{HeaderMap, Message, StatusCode};
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use spool_wal::{Identity, Sequence};
use tokio::sync::watch;

use super::api::{self, Retention, Stored, StreamInfo};
use super::requests::Requests;
use super::{Error, Result, ServerInfo, delivery, headers};

/// After a question has twice gone unanswered, the link is left in peace for so long.
const REST: Duration = Duration::from_mins(1);
/// The server removes a reader's consumer after so long without a pull.
const READER_PATIENCE: Duration = Duration::from_mins(1);

#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub sequences: &'a [Sequence],
    /// If set, the first message on this subject at or after each sequence. Else the one at it.
    pub next_on: Option<&'a str>,
}

/// How one stream may be read. By default, by `STREAM.MSG.GET`.
#[derive(Debug, Clone, Copy, Default)]
pub struct Ways {
    may_close_link: bool,
    by_consumer: bool,
    by_direct_get: bool,
}

impl Ways {
    pub fn of(stream: &StreamInfo, server: ServerInfo) -> Self {
        let may_close_link =
            server.is_remote && stream.config.may_hold(server.largest_fetched_bytes());
        Self {
            may_close_link,
            // On the other kinds of stream, a consumer decides what the stream keeps.
            by_consumer: may_close_link && stream.config.retention == Retention::Limits,
            // Second, because a replica or a mirror that lags may be the one to answer.
            by_direct_get: may_close_link && stream.config.allow_direct,
        }
    }
}

/// What one connection leaves to the next.
#[derive(Default)]
pub struct Lessons {
    is_consumer_denied: watch::Sender<bool>,
    is_direct_get_denied: watch::Sender<bool>,
    /// Raw bytes have broken a connection, as a message that our client cannot parse does.
    has_raw_broken: AtomicBool,
    unanswered: Mutex<Option<Unanswered>>,
}

struct Unanswered {
    sequences: Vec<Sequence>,
    /// When it was asked last, if that was not the first time.
    repeated_at: Option<Instant>,
}

pub struct Lookup {
    /// The beginning of the names of its short-lived consumers.
    name: String,
    lessons: Arc<Lessons>,
    avoids_raw: bool,
    is_reading_raw: AtomicBool,
}

impl Lookup {
    pub fn new(consumer: &str, lessons: &Arc<Lessons>) -> Self {
        Self {
            name: format!("{consumer}-read-"),
            lessons: lessons.clone(),
            avoids_raw: lessons.has_raw_broken.swap(false, Ordering::Relaxed),
            is_reading_raw: AtomicBool::new(false),
        }
    }

    /// Gives it the server's errors. It returns whether one only denies a way that we can do
    /// without.
    pub fn denial_listener(&self) -> impl Fn(&str) -> bool + Send + Sync + use<> {
        let (name, lessons) = (
            format!(".{}", self.name.to_lowercase()),
            self.lessons.clone(),
        );
        move |error| {
            let error = error.to_lowercase();
            let denied = match error.contains("permissions violation") {
                true if error.contains(&name) => &lessons.is_consumer_denied,
                true if error.contains(".direct.get.") => &lessons.is_direct_get_denied,
                _ => return false,
            };
            denied.send_replace(true);
            true
        }
    }

    /// The connection was lost during [`Self::find`].
    pub fn note_disconnect(&self) {
        self.lessons.has_raw_broken.fetch_or(
            self.is_reading_raw.load(Ordering::Relaxed),
            Ordering::Relaxed,
        );
    }

    pub async fn find(
        &self,
        requests: &Requests,
        stream: &str,
        ways: Ways,
        wanted: Wanted<'_>,
    ) -> Result<Vec<Option<Stored>>> {
        let lessons = &*self.lessons;
        self.is_reading_raw.store(true, Ordering::Relaxed);
        if ways.by_consumer && !self.avoids_raw {
            let read = self.by_consumers(requests, stream, wanted);
            if let Some(found) = unless_denied(&lessons.is_consumer_denied, read).await? {
                return Ok(found);
            }
        }
        if ways.by_direct_get && !self.avoids_raw {
            let read = by_direct_get(requests, stream, wanted);
            if let Some(found) = unless_denied(&lessons.is_direct_get_denied, read).await? {
                return Ok(found);
            }
        }
        self.is_reading_raw.store(false, Ordering::Relaxed);
        if !ways.may_close_link {
            return by_get(requests, stream, wanted).await;
        }
        self.check_rest(stream, wanted)?;
        let found = by_get(requests, stream, wanted).await;
        let mut unanswered = lessons.unanswered.lock();
        let is_repeat = unanswered
            .take_if(|last| last.sequences == wanted.sequences)
            .is_some();
        if found.is_err() {
            // By the next try, the operator may have allowed what the pause asks for.
            lessons.is_consumer_denied.send_replace(false);
            lessons.is_direct_get_denied.send_replace(false);
            let sequences = wanted.sequences.to_vec();
            *unanswered = Some(Unanswered {
                sequences,
                repeated_at: is_repeat.then(Instant::now),
            });
        }
        found
    }

    /// Each try may close a link that others use too.
    fn check_rest(&self, stream: &str, wanted: Wanted<'_>) -> Result<()> {
        let unanswered = self.lessons.unanswered.lock();
        let same = unanswered
            .as_ref()
            .filter(|last| last.sequences == wanted.sequences);
        match (
            same.and_then(|last| last.repeated_at),
            wanted.sequences.first(),
        ) {
            (Some(asked), Some(sequence)) if asked.elapsed() < REST => Err(Error::lasting(
                format!(
                    "asking for message {sequence} of stream {stream} gets no answer: it may be too large \
                     for the leaf node's link"
                ),
                "Set allow_direct on the stream, and allow what docs/security.md lists for leaf nodes.",
            )),
            _ => Ok(()),
        }
    }

    /// Makes a consumer that delivers from `start` on and wants no acknowledgement, and returns its
    /// name. `None` if we may not, or the stream will not have another.
    pub async fn create_reader(
        &self,
        requests: &Requests,
        stream: &str,
        start: Sequence,
        subjects: &[String],
    ) -> Result<Option<String>> {
        let (name, mut config) = self.short_lived_consumer(start);
        config["ack_policy"] = "none".into();
        config["inactive_threshold"] = (READER_PATIENCE.as_nanos() as u64).into();
        match subjects {
            [] => {}
            [only] => config["filter_subject"] = only.as_str().into(),
            several => config["filter_subjects"] = several.into(),
        }
        let create = async {
            Ok(create_consumer(requests, stream, &name, config)
                .await?
                .then_some(()))
        };
        Ok(unless_denied(&self.lessons.is_consumer_denied, create)
            .await?
            .map(|()| name))
    }

    /// Its name and config. It has no durable name, so the server removes it if we do not.
    fn short_lived_consumer(&self, start: Sequence) -> (String, Value) {
        let name = format!("{}{:08x}", self.name, fastrand::u32(..));
        let config = json!({
            "name": name, "deliver_policy": "by_start_sequence", "opt_start_seq": start.max(Sequence(1)),
            "mem_storage": true, "num_replicas": 1,
        });
        (name, config)
    }

    /// `None` if the stream will not have another consumer.
    async fn by_consumers(
        &self,
        requests: &Requests,
        stream: &str,
        Wanted { sequences, next_on }: Wanted<'_>,
    ) -> Result<Option<Vec<Option<Stored>>>> {
        let mut found = Vec::new();
        for run in sequences.chunk_by(|one, next| next_on.is_none() && *one + 1 == *next) {
            let read =
                self.by_consumer(requests, stream, run[0], run.len(), next_on.unwrap_or(">"));
            let Some(mut messages) = read.await? else {
                return Ok(None);
            };
            for sequence in run {
                let index = messages
                    .iter()
                    .position(|at| next_on.is_some() || at.identity.sequence == *sequence);
                found.push(index.map(|index| messages.remove(index)));
            }
        }
        Ok(Some(found))
    }

    /// The first `count` messages on `subject` from `start` on, or as many as there are.
    async fn by_consumer(
        &self,
        requests: &Requests,
        stream: &str,
        start: Sequence,
        count: usize,
        subject: &str,
    ) -> Result<Option<Vec<Stored>>> {
        let (name, mut config) = self.short_lived_consumer(start);
        config["ack_policy"] = "explicit".into();
        config["ack_wait"] = 3_600_000_000_000_u64.into();
        if subject != ">" {
            config["filter_subject"] = subject.into();
        }
        if !create_consumer(requests, stream, &name, config).await? {
            return Ok(None);
        }
        let messages = pull(
            requests,
            &format!("CONSUMER.MSG.NEXT.{stream}.{name}"),
            count,
        )
        .await?;
        requests
            .send(&format!("CONSUMER.DELETE.{stream}.{name}"), Value::Null)
            .await?;
        // Some servers move a start that lies beyond the stream's end.
        Ok(messages.filter(|messages| {
            messages
                .iter()
                .all(|message| message.identity.sequence >= start)
        }))
    }
}

/// Returns whether the server agreed.
async fn create_consumer(
    requests: &Requests,
    stream: &str,
    name: &str,
    config: Value,
) -> Result<bool> {
    let request = json!({"stream_name": stream, "config": config});
    Ok(requests
        .ask::<IgnoredAny>(&format!("CONSUMER.CREATE.{stream}.{name}"), request)
        .await?
        .is_ok())
}

/// `None` as well if the user lacks the permission. The server says so apart from the request.
async fn unless_denied<T>(
    is_denied: &watch::Sender<bool>,
    read: impl Future<Output = Result<Option<T>>>,
) -> Result<Option<T>> {
    let mut is_denied = is_denied.subscribe();
    tokio::select! {
        biased;
        _ = is_denied.wait_for(|is_denied| *is_denied) => Ok(None),
        found = read => found,
    }
}

/// `None` if the server ends the pull for another reason than that it has no more.
async fn pull(requests: &Requests, call: &str, count: usize) -> Result<Option<Vec<Stored>>> {
    let (client, inbox) = (&requests.client, requests.client.new_inbox());
    let mut deliveries = client
        .subscribe(inbox.clone())
        .await
        .map_err(Error::passing)?;
    let request = json!({"batch": count, "no_wait": true}).to_string();
    client
        .publish_with_reply(requests.subject(call), inbox, request.into())
        .await
        .map_err(Error::passing)?;
    let mut messages = Vec::new();
    while messages.len() < count {
        let message = tokio::select! {
            Some(message) = deliveries.next() => message,
            () = requests.silence() => return Err(Error::passing(format!("JetStream gave no answer to {call}"))),
        };
        let Some(delivery) = message
            .reply
            .as_ref()
            .and_then(|reply| delivery::parse(reply, b"", b"", b""))
        else {
            let has_no_more = matches!(
                message.status,
                Some(StatusCode::NOT_FOUND | StatusCode::TIMEOUT)
            );
            return Ok(has_no_more.then_some(messages));
        };
        messages.push(stored(
            delivery.record.identity,
            &message.subject,
            message.headers.as_ref(),
            &message,
        ));
    }
    Ok(Some(messages))
}

fn stored(
    identity: Identity,
    subject: &str,
    headers: Option<&HeaderMap>,
    message: &Message,
) -> Stored {
    let mut stored = Stored {
        identity,
        subject: subject.to_owned(),
        ..Stored::default()
    };
    headers
        .into_iter()
        .for_each(|headers| headers::write_headers(headers, &mut stored.headers));
    stored.payload = message.payload.to_vec();
    stored
}

fn query(sequence: Sequence, next_on: Option<&str>) -> Value {
    match next_on {
        Some(subject) => json!({"seq": sequence, "next_by_subj": subject}),
        None => json!({"seq": sequence}),
    }
}

async fn by_get(
    requests: &Requests,
    stream: &str,
    wanted: Wanted<'_>,
) -> Result<Vec<Option<Stored>>> {
    let call = format!("STREAM.MSG.GET.{stream}");
    let get = async |sequence: &Sequence| {
        let reply = requests
            .send(&call, query(*sequence, wanted.next_on))
            .await?;
        api::unless(api::MESSAGE_NOT_FOUND, Stored::parse(&reply.payload)?)
    };
    try_join_all(wanted.sequences.iter().map(get)).await
}

/// `None` if an answer is neither a message nor "not found".
async fn by_direct_get(
    requests: &Requests,
    stream: &str,
    wanted: Wanted<'_>,
) -> Result<Option<Vec<Option<Stored>>>> {
    let call = format!("DIRECT.GET.{stream}");
    let get = async |sequence: &Sequence| {
        let reply = requests
            .send(&call, query(*sequence, wanted.next_on))
            .await?;
        Ok::<_, Error>(match reply.status {
            // A replica that lags says so too. The leader's "not found" is small.
            Some(StatusCode::NOT_FOUND) => {
                let one = Wanted {
                    sequences: std::slice::from_ref(sequence),
                    ..wanted
                };
                by_get(requests, stream, one).await?.pop()
            }
            _ => from_direct_get(&reply).map(Some),
        })
    };
    Ok(try_join_all(wanted.sequences.iter().map(get))
        .await?
        .into_iter()
        .collect())
}

/// The server appends four headers to the message's own.
fn from_direct_get(reply: &Message) -> Option<Stored> {
    const ADDED: [&str; 4] = [
        "Nats-Stream",
        "Nats-Subject",
        "Nats-Sequence",
        "Nats-Time-Stamp",
    ];
    let (mut own, mut added) = (HeaderMap::new(), [""; 4]);
    for (name, values) in reply.headers.as_ref()?.iter() {
        let mut values = &values[..];
        if let Some(index) = ADDED
            .iter()
            .position(|added| AsRef::<str>::as_ref(name) == *added)
        {
            added[index] = values.split_off_last()?.as_str();
        }
        values
            .iter()
            .for_each(|value| own.append(name.clone(), value.clone()));
    }
    let [_, subject, sequence, time] = added;
    // Early 2.9 writes "2026-01-02 03:04:05.6 +0000 UTC".
    let time = time.replace(" +0000 UTC", "Z").parse().ok()?;
    let identity = Identity {
        sequence: Sequence(sequence.parse().ok()?),
        timestamp_ns: api::nanoseconds(time),
    };
    Some(stored(identity, subject, Some(&own), reply))
}
