//! What a run is made of.

use std::time::Duration;

use super::clickhouse::Shape;
use super::message::Mix;
use super::stage::Stage;
use crate::config::{CatchUp, OnFull};
use crate::jetstream::Retention;

/// So many segments never fill up.
pub const ROOMY: u64 = 1000;
pub const TIGHT: u64 = 4;

#[derive(Debug, Clone)]
pub struct Setup {
    pub stream: Stream,
    pub mix: Mix,
    pub remembered_messages: usize,
    pub segment_bytes: u64,
    pub segments: u64,
    pub dead_segments: u64,
    pub on_full: OnFull,
    /// As it is in most lives of the daemon.
    pub catch_up: CatchUp,
    /// Drawn anew for each life of the daemon, unless a story needs it.
    pub batch_rows: Option<u64>,
    /// As it is at first.
    pub shape: Shape,
}

#[derive(Debug, Clone, Copy)]
pub struct Stream {
    pub retention: Retention,
    pub share: Share,
    pub limit: Option<Limit>,
    pub has_one_consumer_slot: bool,
    pub can_reset: bool,
}

/// Which of the stream's sequences are ours.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Share {
    All,
    Filtered,
    /// Filtered, and the stream claims to take no subject but ours, as if it had once taken others
    /// too.
    Narrowed,
    /// The stream is a mirror that copies only our subject.
    Mirrored,
}

/// The stream removes a message with each new one, once it is there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Limit {
    Messages(usize),
    PerSubject(usize),
    Age(Duration),
}

impl Setup {
    pub fn draw(stage: &Stage, seed: u64) -> Self {
        use Retention::{Interest, Limits, WorkQueue};
        let retention = stage.pick(&[Limits, Limits, WorkQueue, Interest]);
        let share = match (stage.one_in(3), retention) {
            (false, _) => Share::All,
            (true, Limits) => stage.pick(&[
                Share::Filtered,
                Share::Filtered,
                Share::Narrowed,
                Share::Mirrored,
            ]),
            (true, _) => Share::Filtered,
        };
        let limits = [
            Limit::Messages(50),
            Limit::PerSubject(40),
            Limit::Age(Duration::from_secs(12)),
        ];
        let stream = Stream {
            retention,
            share,
            limit: stage.one_in(3).then(|| stage.pick(&limits)),
            has_one_consumer_slot: retention == Interest && stage.one_in(3),
            can_reset: stage.one_in(2),
        };
        let has_window = !stage.one_in(10);
        let (has_identity, has_view) = (has_window && !stage.one_in(3), stage.one_in(8));
        let (replicas, stale) = (stage.pick(&[1, 1, 2]), stage.pick(&[0, 0, 0, 10]));
        Self {
            stream,
            mix: Mix {
                others: if share == Share::All { 0 } else { 3 },
                bad: stage.pick(&[0, 0, 40, 4]),
                offline: stage.pick(&[0, 0, 0, 10]),
                stale,
                is_split: seed % 7 < 2,
            },
            remembered_messages: stage.pick(&[32, 128]),
            segment_bytes: stage.pick(&[4096, 4096, 3 * 4096]),
            segments: stage.pick(&[TIGHT, ROOMY, ROOMY]),
            dead_segments: stage.pick(&[TIGHT, ROOMY, ROOMY, ROOMY]),
            on_full: if stage.one_in(8) {
                OnFull::DropOldest
            } else {
                OnFull::Block
            },
            catch_up: if seed.is_multiple_of(3) {
                CatchUp::LiveFirst
            } else {
                CatchUp::OldestFirst
            },
            batch_rows: None,
            shape: Shape {
                has_window,
                has_identity,
                has_view,
                replicas,
                // Where rows cannot be looked for, nobody can tell which replica behind a balancer
                // took them.
                has_balancer: replicas == 2 && has_identity && !has_view && stage.one_in(2),
                has_gateway: replicas == 1 && stage.one_in(8),
                has_ttl: stale > 0,
                is_strict: true,
                throws_late: stage.one_in(2),
                max_rows: stage.pick(&[7, usize::MAX, usize::MAX, usize::MAX]),
            },
        }
    }

    /// A work queue and a table that only deduplicates: neither forgives anything.
    pub fn plain(stage: &Stage) -> Self {
        Self {
            stream: Stream {
                retention: Retention::WorkQueue,
                share: Share::All,
                limit: None,
                has_one_consumer_slot: false,
                can_reset: stage.one_in(2),
            },
            mix: Mix {
                bad: 40,
                ..Mix::default()
            },
            remembered_messages: 128,
            segment_bytes: 4096,
            segments: TIGHT,
            dead_segments: ROOMY,
            on_full: OnFull::Block,
            catch_up: CatchUp::OldestFirst,
            batch_rows: None,
            shape: Shape {
                has_window: true,
                has_identity: false,
                has_view: false,
                replicas: 1,
                has_balancer: false,
                has_gateway: false,
                has_ttl: false,
                is_strict: true,
                throws_late: stage.one_in(2),
                max_rows: usize::MAX,
            },
        }
    }
}
