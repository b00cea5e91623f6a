//! A connection through async-nats.
//!
//! Each has a runtime of its own, which runs only while the caller waits in it. So messages are
//! parsed on the thread that uses them, and dropping the connection ends everything that it had
//! queued.

use std::future::poll_fn;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use async_nats::{Client, Event, ServerAddr};
use bytes::Bytes;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use spool_wal::{Sequence, Synced};
use tokio::sync::{oneshot, watch};

use super::api::{self, Answer, unless};
use super::handshake::{explain, failure_of, options};
use super::lookup::{Lessons, Lookup, Wanted, Ways};
use super::pull::Puller;
use super::queue::Queue;
use super::requests::{REQUEST_TIMEOUT, Requests};
use super::{
    Amount, Connector, ConsumerConfig, ConsumerInfo, Delivery, Error, JetStream, Pull, Result,
    ServerInfo, Stored, StreamInfo,
};
use crate::config;

/// A client that works is replaced to free its memory at most this often.
const REPLACEMENT_INTERVAL: Duration = Duration::from_mins(1);

pub fn connector(config: &config::Nats) -> Connector {
    let (config, lessons) = (config.clone(), Arc::new(Lessons::default()));
    Box::new(move || Ok(Box::new(Connection::open(&config, &lessons)?)))
}

pub struct Connection {
    config: config::Nats,
    lessons: Arc<Lessons>,
    next_replacement: Instant,
    client: Client,
    requests: Requests,
    is_remote: bool,
    lookup: Lookup,
    /// How to read single messages of the stream that was last described.
    ways: Option<(String, Ways)>,
    puller: Option<Puller>,
    /// What [`JetStream::receive_during`] has received, and the error that came after it.
    queue: Queue,
    error_after_queue: Option<Error>,
    driver: Driver,
}

/// Runs futures until they end or the connection does.
struct Driver {
    runtime: Option<tokio::runtime::Runtime>,
    failure: watch::Receiver<Option<Error>>,
}

impl Driver {
    fn run<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let closed = || Error::passing("the connection to NATS was closed");
        let mut failure = self.failure.clone();
        self.runtime.as_ref().ok_or_else(closed)?.block_on(async {
            tokio::select! {
                biased;
                result = work => result,
                failed = failure.wait_for(Option::is_some) => Err(failed.ok().and_then(|error| error.clone()).unwrap_or_else(closed)),
            }
        })
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        // A plain drop would wait for a name look-up that hangs.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl Connection {
    pub fn open(config: &config::Nats, lessons: &Arc<Lessons>) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(Error::passing)?;
        let (fail, failure) = watch::channel(None);
        let driver = Driver {
            runtime: Some(runtime),
            failure,
        };
        // The client cannot be told never to reconnect, but it can be told to wait first.
        let connected = Arc::new(AtomicBool::new(false));
        let has_connected = connected.clone();
        let lookup = Lookup::new(&config.consumer, lessons);
        let hear_denial = lookup.denial_listener();
        let options = options(config)?
            .reconnect_delay_callback(move |_| {
                Duration::from_hours(if has_connected.load(Ordering::Relaxed) {
                    24
                } else {
                    0
                })
            })
            .event_callback(move |event| {
                let is_borne =
                    matches!(&event, Event::ServerError(error) if hear_denial(&error.to_string()));
                if let Some(error) = failure_of(event).filter(|_| !is_borne) {
                    fail.send_if_modified(|first| {
                        first.is_none() && first.replace(error).is_none()
                    });
                }
                std::future::ready(())
            });
        let addresses = config
            .urls
            .iter()
            .cloned()
            .map(ServerAddr::from_url)
            .collect::<std::io::Result<Vec<_>>>();
        let addresses = addresses.map_err(|error| Error::lasting(error, "Correct nats.url."))?;
        let client = driver.run(async {
            options
                .connect(addresses)
                .await
                .map_err(|error| explain(&error, config))
        })?;
        connected.store(true, Ordering::Relaxed);
        let server = client.server_info();
        let is_remote =
            !server.jetstream || config.domain.is_some() && config.domain != server.domain;
        let requests = Requests::new(client.clone(), config.domain.as_deref());
        Ok(Self {
            config: config.clone(),
            lessons: lessons.clone(),
            next_replacement: Instant::now(),
            client,
            requests,
            is_remote,
            lookup,
            ways: None,
            puller: None,
            queue: Queue::default(),
            error_after_queue: None,
            driver,
        })
    }

    /// See [`Lookup::create_reader`]. From now on, [`JetStream::receive`] pulls from that consumer.
    pub fn create_reader(
        &mut self,
        config: &config::Nats,
        start: Sequence,
    ) -> Result<Option<String>> {
        self.puller = None;
        let subjects = if self.server().is_slow_to_filter {
            &[][..]
        } else {
            &config.subjects
        };
        self.driver.run(
            self.lookup
                .create_reader(&self.requests, &config.stream, start, subjects),
        )
    }

    /// Frees the read buffer that large messages have grown, which takes a new client. The consumer
    /// is not touched, and the caller sees no break. That is safe only on the same run of the same
    /// server: after a restart, an acknowledgement could be taken for another message's.
    fn replace_client(&mut self) {
        let next_replacement = Instant::now() + REPLACEMENT_INTERVAL;
        if let Ok(new) = Self::open(&self.config, &self.lessons)
            && new.client.server_info().server_id == self.client.server_info().server_id
            && self.driver.failure.borrow().is_none()
        {
            *self = new;
        }
        self.next_replacement = next_replacement;
    }

    fn ask<T: DeserializeOwned>(&self, subject: &str, body: Value) -> Result<Answer<T>> {
        self.driver.run(self.requests.ask(subject, body))
    }

    fn look_up(&mut self, stream: &str, wanted: Wanted<'_>) -> Result<Vec<Option<Stored>>> {
        if self.is_remote && self.ways.as_ref().is_none_or(|(known, _)| known != stream) {
            self.stream(stream)?;
        }
        let ways = self
            .ways
            .as_ref()
            .map(|(_, ways)| *ways)
            .unwrap_or_default();
        let found = self
            .driver
            .run(self.lookup.find(&self.requests, stream, ways, wanted));
        if found.is_err() && self.driver.failure.borrow().is_some() {
            self.lookup.note_disconnect();
        }
        found
    }
}

impl JetStream for Connection {
    fn server(&self) -> ServerInfo {
        ServerInfo {
            can_reset: self.client.is_server_compatible(2, 14, 0),
            is_slow_to_filter: !self.client.is_server_compatible(2, 10, 0),
            is_remote: self.is_remote,
            max_payload_bytes: self.client.server_info().max_payload,
        }
    }

    fn stream(&mut self, stream: &str) -> Result<Option<StreamInfo>> {
        let info = unless(
            api::STREAM_NOT_FOUND,
            self.ask(&format!("STREAM.INFO.{stream}"), Value::Null)?,
        )?;
        self.ways = info
            .as_ref()
            .map(|info| (stream.to_owned(), Ways::of(info, self.server())));
        Ok(info)
    }

    fn holds_only(&mut self, stream: &str, subjects: &[String]) -> Result<bool> {
        let (mut ours, mut all) = (0_u64, 0);
        for subject in subjects {
            // From beyond the end of the list, so that only its length comes back.
            let request = json!({"subjects_filter": subject, "offset": i32::MAX});
            let info: StreamInfo = self.ask(&format!("STREAM.INFO.{stream}"), request)??;
            (ours, all) = (
                ours.saturating_add(info.matching_subjects),
                info.state.num_subjects.max(all),
            );
        }
        Ok(ours >= all)
    }

    fn messages(&mut self, stream: &str, sequences: &[Sequence]) -> Result<Vec<Option<Stored>>> {
        self.look_up(
            stream,
            Wanted {
                sequences,
                next_on: None,
            },
        )
    }

    fn next_messages(
        &mut self,
        stream: &str,
        from: &[Sequence],
        subject: &str,
    ) -> Result<Vec<Option<Stored>>> {
        self.look_up(
            stream,
            Wanted {
                sequences: from,
                next_on: Some(subject),
            },
        )
    }

    fn delete_message(&mut self, _: &Synced, stream: &str, sequence: Sequence) -> Result<()> {
        self.ask::<IgnoredAny>(
            &format!("STREAM.MSG.DELETE.{stream}"),
            json!({"seq": sequence, "no_erase": true}),
        )??;
        Ok(())
    }

    fn consumer(&mut self, stream: &str, name: &str) -> Result<Option<ConsumerInfo>> {
        unless(
            api::CONSUMER_NOT_FOUND,
            self.ask(&format!("CONSUMER.INFO.{stream}.{name}"), Value::Null)?,
        )
    }

    fn create_consumer(
        &mut self,
        stream: &str,
        config: &ConsumerConfig,
    ) -> Result<Option<ConsumerConfig>> {
        let subject = format!("CONSUMER.CREATE.{stream}.{}", config.durable_name);
        match self
            .ask::<ConsumerInfo>(&subject, json!({"stream_name": stream, "config": config}))?
        {
            // Left unset, it becomes the most that the server allows.
            Err(refusal)
                if refusal.err_code == api::TOO_MANY_UNACKNOWLEDGED
                    && config.max_ack_pending > 0 =>
            {
                self.create_consumer(
                    stream,
                    &ConsumerConfig {
                        max_ack_pending: 0,
                        ..config.clone()
                    },
                )
            }
            // A power cut can leave files that the server will neither load nor delete. The log
            // knows our position, so a consumer without files serves.
            Err(refusal) if refusal.is_about_consumer_files() && !config.mem_storage => self
                .create_consumer(
                    stream,
                    &ConsumerConfig {
                        mem_storage: true,
                        ..config.clone()
                    },
                ),
            answer => Ok(unless(api::TOO_MANY_CONSUMERS, answer)?.map(|info| info.config)),
        }
    }

    fn delete_consumer(&mut self, stream: &str, name: &str) -> Result<bool> {
        let answer =
            self.ask::<IgnoredAny>(&format!("CONSUMER.DELETE.{stream}.{name}"), Value::Null)?;
        Ok(unless(api::CONSUMER_NOT_FOUND, answer)?.is_some())
    }

    fn reset_consumer(&mut self, stream: &str, name: &str, start: Sequence) -> Result<bool> {
        Ok(self
            .ask::<IgnoredAny>(
                &format!("CONSUMER.RESET.{stream}.{name}"),
                json!({"seq": start}),
            )?
            .is_ok())
    }

    fn receive(
        &mut self,
        pull: &Pull,
        wait: Duration,
        take: &mut dyn FnMut(Delivery<'_>) -> ControlFlow<()>,
    ) -> Result<()> {
        if !self.queue.is_empty() {
            self.queue.hand_on(take);
            return Ok(());
        }
        if let Some(error) = self.error_after_queue.take() {
            return Err(error);
        }
        let puller = match &mut self.puller {
            Some(puller) => puller,
            none => {
                let subject = self.requests.subject(&format!(
                    "CONSUMER.MSG.NEXT.{}.{}",
                    pull.stream, pull.consumer
                ));
                none.insert(self.driver.run(Puller::new(self.client.clone(), subject))?)
            }
        };
        let may_replace = self.next_replacement <= Instant::now();
        let should_replace = self.driver.run(async {
            puller.keep_open(pull).await?;
            let deliveries = tokio::task::coop::unconstrained(poll_fn(|context| {
                puller.poll_take(context, take)
            }));
            match tokio::time::timeout(wait, deliveries).await {
                Ok(taken) => taken?,
                Err(_) => {
                    // The burst is over, so the queue's memory goes back.
                    self.queue = Queue::default();
                    puller.check_heartbeat(pull)?;
                }
            }
            if may_replace && puller.is_worth_replacing() {
                return Ok(true);
            }
            puller.keep_open(pull).await?;
            Ok(false)
        })?;
        if should_replace {
            self.replace_client();
        }
        Ok(())
    }

    fn receive_during(&mut self, pull: &Pull, most: Amount, work: &mut dyn FnMut()) {
        let Self {
            puller: Some(puller),
            queue,
            error_after_queue: error @ None,
            driver,
            ..
        } = self
        else {
            return work();
        };
        let (working, work_has_ended) = oneshot::channel::<()>();
        let receive = move || {
            let received = driver.run(async {
                tokio::select! {
                    filled = fill(queue, puller, pull, most) => filled,
                    _ = work_has_ended => Ok(()),
                }
            });
            *error = received.err();
        };
        thread::scope(|scope| {
            // Without a thread the deliveries wait in the socket, which is only slower.
            let _ = thread::Builder::new()
                .name("receive".into())
                .spawn_scoped(scope, receive);
            let _working = working;
            work();
        });
    }

    fn acknowledge(&mut self, _: &Synced, replies: &mut dyn Iterator<Item = &str>) -> Result<()> {
        self.driver.run(async {
            for reply in replies {
                self.client
                    .publish(reply.to_owned(), Bytes::new())
                    .await
                    .map_err(Error::passing)?;
            }
            let flushed = tokio::time::timeout(REQUEST_TIMEOUT, self.client.flush()).await;
            flushed
                .map_err(|_| Error::passing("NATS has stopped reading"))?
                .map_err(Error::passing)
        })
    }
}

/// Stops before a large message, which is not worth another copy in memory. Loses nothing if it is
/// cancelled.
async fn fill(queue: &mut Queue, puller: &mut Puller, pull: &Pull, most: Amount) -> Result<()> {
    while !puller.is_next_large() {
        puller.keep_open(pull).await?;
        if queue.has_reached(most) {
            break;
        }
        let mut take = |delivery: Delivery<'_>| {
            queue.push(&delivery);
            if queue.has_reached(most) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        };
        tokio::task::coop::unconstrained(poll_fn(|context| puller.poll_take(context, &mut take)))
            .await?;
    }
    Ok(())
}
