//! Holding a plant to the promise: each record is in the table once, or named as lost.

use std::collections::BTreeSet;

use anyhow::ensure;
use serde_json::{Value, json};

use crate::telemetry::TABLE;
use crate::{Plant, wait_until_ok};

impl Plant {
    /// Syncs and sends within milliseconds, which makes a story short and puts much in the way of a
    /// fault.
    pub fn shorten_intervals(&mut self) {
        self.daemon
            .set("spool.sync_interval", "20ms")
            .set("clickhouse.sink_batch.sink_batch_interval_ms", 50);
    }

    /// Demands that `inspect` reports no loss of any kind, not even a possible one.
    #[track_caller]
    pub fn assert_no_loss_is_reported(&self) {
        let facts = self.daemon.inspect();
        for name in ["lost_rows", "expired_rows", "possibly_expired_rows"] {
            assert_eq!(facts[name], 0, "{name} in {facts:#}");
        }
        assert_eq!(facts["losses"], json!([]));
    }

    /// The numbers of the records in the table, which must be of one run and have no doubles.
    #[track_caller]
    pub fn stored_once(&self) -> BTreeSet<u64> {
        let text = self.clickhouse.query(&format!(
            "SELECT JSONExtractUInt(raw, 'metadata', 'sequence') FROM {TABLE}"
        ));
        let mut stored = BTreeSet::new();
        let numbers = text.lines().map(|line| line.parse().expect("a number"));
        let doubled: Vec<u64> = numbers.filter(|number| !stored.insert(*number)).collect();
        assert!(
            doubled.is_empty(),
            "{} records are doubled, from number {:?}",
            doubled.len(),
            doubled.iter().min()
        );
        stored
    }

    /// Waits until nothing is waiting, and each of the `published` records is stored once or lies
    /// in a range that `inspect` names. Record `n` must have had the sequence `n + 1`. Returns what
    /// `inspect` says.
    #[track_caller]
    pub fn wait_until_accounted_for(&self, published: u64) -> Value {
        self.wait_until_acknowledged();
        let count = |facts: &Value, name: &str| {
            facts[name]
                .as_u64()
                .unwrap_or_else(|| panic!("no {name}: {facts:#}"))
        };
        let facts = wait_until_ok("every record is accounted for", || {
            let facts = self.daemon.inspect();
            let known = ["received_rows", "expired_rows", "possibly_expired_rows"]
                .map(|name| count(&facts, name));
            ensure!(
                facts["backlog_rows"] == 0 && known.iter().sum::<u64>() >= published,
                "inspect says {facts:#}"
            );
            Ok(facts)
        });
        let stored = self.stored_once();
        let (received, lost) = (count(&facts, "received_rows"), count(&facts, "lost_rows"));
        assert_eq!(
            count(&facts, "delivered_rows"),
            stored.len() as u64,
            "{facts:#}"
        );
        assert_eq!(received, stored.len() as u64 + lost, "{facts:#}");
        assert!(
            received + count(&facts, "expired_rows") <= published,
            "{facts:#}"
        );

        let range =
            |loss: &Value| count(&loss["first"], "sequence")..=count(&loss["last"], "sequence");
        let named: Vec<_> = facts["losses"]
            .as_array()
            .expect("a list of losses")
            .iter()
            .map(range)
            .collect();
        for number in (0..published).filter(|number| !stored.contains(number)) {
            let sequence = number + 1;
            assert!(
                named.iter().any(|range| range.contains(&sequence)),
                "no word of {sequence} in {facts:#}"
            );
        }
        facts
    }
}
