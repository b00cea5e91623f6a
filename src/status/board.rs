//! The daemon's pipelines, as operators see them.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, Mutex};

use crate::event::{Condition, Event, Observer};
use crate::facts::Facts;

pub struct Board;

impl Board {
    pub fn new(_spool_dir: &Path, _history_bytes: u64) -> Arc<Self> {
        Arc::new(Self)
    }
    pub fn monitor(&self, name: &str, _share_bytes: u64) -> Arc<Monitor> {
        Arc::new(Monitor { name: name.to_owned(), conditions: Mutex::default() })
    }
    pub fn orphans(&self, _orphans: Vec<(String, Facts)>) {}
    pub fn set_health(&self, _is_healthy: Box<dyn Fn() -> bool + Send + Sync>) {}
    pub fn serve(self: &Arc<Self>, _listen: Option<SocketAddr>, _runtime: &tokio::runtime::Handle) {}
    pub fn close(&self) {}
}

pub struct Monitor {
    name: String,
    conditions: Mutex<[Condition; 2]>,
}

impl Monitor {
    pub fn attach(&self, _facts: Box<dyn Fn() -> Facts + Send + Sync>) {}
}

impl Observer for Monitor {
    fn observe(&self, event: Event<'_>) {
        if let (Event::Condition(side, condition), Ok(mut conditions)) = (event, self.conditions.lock())
            && conditions[side as usize] != *condition
        {
            tracing::info!(pipeline = self.name, "{side:?}: {condition:?}");
            conditions[side as usize] = condition.clone();
        }
    }
}
