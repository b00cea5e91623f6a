//! Counting what other clients publish, such as the daemon's calls to the JetStream API.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::StreamExt;
use tokio::task::JoinHandle;

use crate::{NatsClient, RUNTIME, block_on};

pub struct Watch {
    seen: Arc<AtomicU64>,
    listener: JoinHandle<()>,
}

impl Watch {
    /// Counts the messages on these subjects from now on, and answers none.
    #[track_caller]
    pub fn start(nats: &NatsClient, subjects: &[String]) -> Watch {
        let client = nats.connection().expect("connect to NATS");
        let subscribe =
            |subject: &String| block_on(client.subscribe(subject.clone())).expect("subscribe");
        let mut messages = futures_util::stream::select_all(subjects.iter().map(subscribe));
        // The answer proves that the server has the subscriptions.
        nats.api("INFO", &serde_json::Value::Null);

        let seen = Arc::new(AtomicU64::new(0));
        let counter = seen.clone();
        let listener = RUNTIME.spawn(async move {
            while messages.next().await.is_some() {
                counter.fetch_add(1, Ordering::Relaxed);
            }
        });
        Watch { seen, listener }
    }

    pub fn count(&self) -> u64 {
        self.seen.load(Ordering::Relaxed)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.listener.abort();
    }
}
