//! Raw pulls on our own inbox. The client's own message stream would hide reconnects and pull
//! unasked.

use std::ops::ControlFlow;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use async_nats::{Client, Message, StatusCode, Subscriber};
use futures_util::StreamExt;

use super::pull_size::PullSize;
use super::{Amount, Delivery, Error, Pull, Result, delivery, headers};

/// A pull that expires is answered, which serves as a heartbeat. This is how late that may be.
const GRACE: Duration = Duration::from_secs(3);

/// After so long a silence, no delivery of an expired pull is still on its way.
const LULL: Duration = Duration::from_millis(500);

/// The client's read buffer grows to fit a message, and never shrinks. This is NATS's default
/// `max_payload`, with room for a subject.
const LARGE_MESSAGE_BYTES: usize = (1 << 20) + (16 << 10);
/// After so long, no further large message is expected.
const LARGE_MESSAGE_GAP: Duration = Duration::from_secs(1);

pub struct Puller {
    client: Client,
    subject: String,
    inbox: String,
    subscriber: Subscriber,
    /// Each pull has its own reply subject, so that a late word on an old one is not mistaken.
    count: u64,
    open: Option<Open>,
    /// When the last pull was sent.
    pulled_at: Instant,
    /// The last sign of life.
    heard_at: Instant,
    /// How many bytes had come in at the last heartbeat check.
    heard_bytes: u64,
    size: PullSize,
    large_message_at: Option<Instant>,
    headers: Vec<u8>,
}

struct Open {
    messages: usize,
    bytes: usize,
    is_untouched: bool,
}

impl Puller {
    pub async fn new(client: Client, subject: String) -> Result<Self> {
        let inbox = client.new_inbox();
        let subscriber = client
            .subscribe(format!("{inbox}.*"))
            .await
            .map_err(Error::passing)?;
        Ok(Self {
            client,
            subject,
            inbox,
            subscriber,
            count: 0,
            open: None,
            pulled_at: Instant::now(),
            heard_at: Instant::now(),
            heard_bytes: 0,
            size: PullSize::new(),
            large_message_at: None,
            headers: Vec::new(),
        })
    }

    pub async fn keep_open(&mut self, pull: &Pull) -> Result<()> {
        if self.open.is_none() {
            let most = Amount {
                messages: pull.messages,
                bytes: pull.bytes,
            };
            let last_took = (self.count > 0).then(|| self.pulled_at.elapsed());
            let Amount { messages, bytes } = self.size.next(most, last_took);
            self.pulled_at = Instant::now();
            self.count += 1;
            let request = serde_json::json!({
                "batch": messages, "max_bytes": bytes, "expires": pull.expires.as_nanos() as u64,
            });
            let reply = format!("{}.{}", self.inbox, self.count);
            let sent = self.client.publish_with_reply(
                self.subject.clone(),
                reply,
                request.to_string().into(),
            );
            sent.await.map_err(Error::passing)?;
            self.open = Some(Open {
                messages,
                bytes,
                is_untouched: true,
            });
            self.heard_at = Instant::now();
            // Lets the connection's task write it, so that the server sends while we sync.
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    pub fn is_next_large(&self) -> bool {
        self.size.is_next_large()
    }

    /// Whether large messages have come and stopped, and no pull is open that could bring another
    /// delivery.
    pub fn is_worth_replacing(&self) -> bool {
        self.open.is_none()
            && self
                .large_message_at
                .is_some_and(|at| at.elapsed() > LARGE_MESSAGE_GAP)
    }

    /// Ready once anything has come.
    pub fn poll_take(
        &mut self,
        context: &mut Context<'_>,
        take: &mut dyn FnMut(Delivery<'_>) -> ControlFlow<()>,
    ) -> Poll<Result<()>> {
        let mut outcome = Poll::Pending;
        while let Poll::Ready(message) = self.subscriber.poll_next_unpin(context) {
            let message =
                message.ok_or_else(|| Error::passing("the connection to NATS was closed"))?;
            if outcome.is_pending() {
                (outcome, self.heard_at) = (Poll::Ready(Ok(())), Instant::now());
            }
            if self.handle(&message, take)?.is_break() {
                break;
            }
        }
        outcome
    }

    /// Call it after a wait in which nothing came.
    pub fn check_heartbeat(&mut self, pull: &Pull) -> Result<()> {
        // A large message on a slow link is still a sign of life.
        let bytes = self
            .client
            .statistics()
            .in_bytes
            .load(std::sync::atomic::Ordering::Relaxed);
        if bytes > self.heard_bytes + 16 * 1024 {
            self.heard_at = Instant::now();
        }
        let is_lull = bytes == self.heard_bytes && self.heard_at.elapsed() > LULL;
        self.heard_bytes = bytes;
        // 2.9 drops a pull without a word if it expires between two deliveries.
        if is_lull && self.pulled_at.elapsed() > pull.expires {
            self.open.take_if(|open| !open.is_untouched);
        }
        if self.open.is_some() && self.heard_at.elapsed() > pull.expires + GRACE {
            return Err(Error::passing(format!(
                "consumer {} has stopped answering",
                pull.consumer
            )));
        }
        Ok(())
    }

    fn handle(
        &mut self,
        message: &Message,
        take: &mut dyn FnMut(Delivery<'_>) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>> {
        let Some(reply) = &message.reply else {
            return self.handle_status(message).map(ControlFlow::Continue);
        };
        // The server ends a pull without a word when either count reaches exactly zero.
        self.open = self.open.take().and_then(
            |Open {
                 messages, bytes, ..
             }| {
                (messages > 1 && bytes > message.length).then(|| Open {
                    messages: messages - 1,
                    bytes: bytes - message.length,
                    is_untouched: false,
                })
            },
        );
        self.headers.clear();
        let mut header_count = 0;
        if let Some(headers) = &message.headers {
            headers::write_headers(headers, &mut self.headers);
            header_count = headers.iter().map(|(_, values)| values.len()).sum();
        }
        self.size.note_message(message.length, header_count);
        if message.length > LARGE_MESSAGE_BYTES {
            self.large_message_at = Some(Instant::now());
        }
        let delivery = delivery::parse(
            reply,
            message.subject.as_bytes(),
            &self.headers,
            &message.payload,
        );
        delivery
            .map(take)
            .ok_or_else(|| Error::passing("NATS sent a delivery without its sequence"))
    }

    fn handle_status(&mut self, message: &Message) -> Result<()> {
        let words = message.description.as_deref().unwrap_or_default();
        let is_current = message
            .subject
            .rsplit('.')
            .next()
            .and_then(|count| count.parse().ok())
            == Some(self.count);
        match message.status {
            Some(StatusCode::IDLE_HEARTBEAT) => return Ok(()),
            Some(StatusCode::TIMEOUT) => {}
            Some(StatusCode::REQUEST_TERMINATED) if words.contains("Batch Completed") => {}
            Some(StatusCode::REQUEST_TERMINATED) if words.contains("Exceeds MaxBytes") => {
                if let Some(open) = self
                    .open
                    .as_ref()
                    .filter(|open| is_current && open.is_untouched)
                {
                    self.size.note_too_small(open.bytes);
                }
            }
            Some(StatusCode::NO_RESPONDERS) => {
                return Err(Error::passing("the consumer is gone or has no leader"));
            }
            _ => {
                return Err(Error::passing(format!(
                    "JetStream ended the pull: {words:.200}"
                )));
            }
        }
        if is_current {
            self.open = None;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use spool_rig::{Message, Nats, NatsVersion, json, wait_until};

    use super::*;
    use crate::config;
    use crate::jetstream::JetStream;

    fn connect(nats: &Nats) -> Box<dyn JetStream> {
        let yaml = format!(
            "nats: {{url: '{}', stream: S}}\nclickhouse: {{sink_table: t}}",
            nats.url()
        );
        let config = config::parse(yaml.as_bytes(), Path::new("/"), &|_| None).unwrap();
        crate::jetstream::connector(&config.pipelines[0].nats)().unwrap()
    }

    /// The numbers of the next `count` deliveries.
    fn receive(link: &mut dyn JetStream, pull: &Pull, count: usize) -> Vec<u64> {
        let mut numbers = Vec::new();
        while numbers.len() < count {
            let mut take = |delivery: Delivery<'_>| {
                numbers.push(delivery.number);
                if numbers.len() < count {
                    ControlFlow::Continue(())
                } else {
                    ControlFlow::Break(())
                }
            };
            link.receive(pull, pull.expires, &mut take).unwrap();
        }
        numbers
    }

    #[test]
    fn a_pull_that_expires_between_two_deliveries_is_followed_by_another() {
        let expires = Duration::from_millis(100);
        let nats = Nats::builder().version(NatsVersion::V2_9).start();
        nats.create_stream(&json!({"name": "S", "subjects": ["s"]}));
        for _ in 0..3 {
            nats.publish([Message::new("s", "row")]);
            std::thread::sleep(expires * 3);
        }
        // Replayed at that pace, the messages outlast the pull, as they do on a busy server.
        let consumer =
            json!({"durable_name": "c", "ack_policy": "all", "replay_policy": "original"});
        nats.create_consumer("S", &consumer);

        let mut link = connect(&nats);
        let pull = Pull {
            stream: "S".into(),
            consumer: "c".into(),
            messages: 9,
            bytes: 9_000,
            expires,
        };
        assert_eq!(receive(&mut *link, &pull, 3), [1, 2, 3]);
    }

    #[test]
    fn pulls_go_on_during_other_work_as_far_as_they_may_and_keep_their_order() {
        let nats = Nats::started();
        nats.create_stream(&json!({"name": "S", "subjects": ["s"]}));
        nats.publish(vec![Message::new("s", "row"); 200]);
        nats.create_consumer("S", &json!({"durable_name": "c", "ack_policy": "all"}));
        let delivered = || {
            nats.consumer_info("S", "c").unwrap()["delivered"]["consumer_seq"]
                .as_u64()
                .unwrap()
        };
        let expires = Duration::from_secs(30);
        let pull = Pull {
            stream: "S".into(),
            consumer: "c".into(),
            messages: 10,
            bytes: 9_000,
            expires,
        };
        let mut link = connect(&nats);
        assert_eq!(receive(&mut *link, &pull, 5), [1, 2, 3, 4, 5]);

        let most = Amount {
            messages: 50,
            bytes: 1 << 20,
        };
        link.receive_during(&pull, most, &mut || {
            wait_until("more has been pulled", || delivered() >= 60)
        });

        assert_eq!(delivered(), 60);
        assert_eq!(receive(&mut *link, &pull, 195), Vec::from_iter(6..=200));
    }
}
