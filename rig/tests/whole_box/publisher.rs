//! Load that lasts until the power goes, and an exact account of what NATS confirmed.
//!
//! The rig's `Load` sends a message again if it was not confirmed. After a cut, a work queue has
//! forgotten the IDs of the messages that were consumed, and would store such a message twice.
//! So here each is sent once, and one that was not confirmed may or may not be in the stream.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use futures_util::StreamExt;
use spool_rig::async_nats::Client;
use spool_rig::{NatsClient, Telemetry, Value, block_on, wait_until};
use tokio::sync::oneshot;

/// Enough that NATS always has a message to store.
const IN_FLIGHT: usize = 4;
/// Bounds the load, so that a fast guest does not bury the test in rows.
const BETWEEN_MESSAGES: Duration = Duration::from_millis(2);

pub struct Publisher {
    confirmed: Arc<Mutex<BTreeSet<u64>>>,
    stop: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

impl Publisher {
    /// Publishes the records of a new run, from number 0.
    pub fn start(nats: &NatsClient, run: &str) -> Publisher {
        let (client, telemetry) = (
            nats.connection().expect("connect to NATS"),
            Telemetry::run(run),
        );
        let confirmed = Arc::new(Mutex::new(BTreeSet::new()));
        let (stop, stopped) = oneshot::channel();
        let account = confirmed.clone();
        let thread = thread::spawn(move || {
            let numbers = futures_util::stream::iter(0..).then(|number| async move {
                tokio::time::sleep(BETWEEN_MESSAGES).await;
                number
            });
            let load = numbers.for_each_concurrent(IN_FLIGHT, async |number| {
                if is_confirmed(&client, &telemetry, number).await {
                    account.lock().unwrap().insert(number);
                }
            });
            block_on(async {
                tokio::select! {
                    () = load => {}
                    _ = stopped => {}
                }
            });
        });
        Publisher {
            confirmed,
            stop,
            thread,
        }
    }

    #[track_caller]
    pub fn wait_for_more(&self, messages: usize) {
        let count = || self.confirmed.lock().unwrap().len();
        let goal = count() + messages;
        wait_until(&format!("NATS has confirmed {goal} messages"), || {
            count() >= goal
        });
    }

    /// Returns the numbers of the records that NATS confirmed. NATS need not be running.
    pub fn stop(self) -> BTreeSet<u64> {
        drop(self.stop);
        self.thread.join().expect("the publisher failed");
        self.confirmed.lock().unwrap().clone()
    }
}

async fn is_confirmed(client: &Client, telemetry: &Telemetry, number: u64) -> bool {
    let message = telemetry.message(number);
    let Ok(reply) = client.request(message.subject, message.payload).await else {
        return false;
    };
    let ack: Value = serde_json::from_slice(&reply.payload).expect("NATS answers in JSON");
    assert!(ack["error"].is_null(), "NATS refused a message: {ack}");
    true
}
