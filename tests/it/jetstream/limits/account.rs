//! What was published, set against the table and against what spool reports as expired.

use std::ops::Range;

use anyhow::ensure;
use spool_rig::telemetry::STREAM;
use spool_rig::{Plant, wait_until_ok};

use super::cases::Case;

#[derive(Debug)]
pub struct Account {
    /// The records that the daemon was to take.
    pub ours: u64,
    pub stored: u64,
    pub expired: u64,
    pub possibly_expired: u64,
}

impl Account {
    /// Waits until as many of the records `numbers` are stored or reported as the daemon was to
    /// take. Only a filter allows "possibly", and behind one nothing can be certain.
    #[track_caller]
    pub fn wait_until_complete(plant: &Plant, case: Case, numbers: Range<u64>) -> Account {
        let ours = numbers.filter(|&number| case.takes(number)).count() as u64;
        let account = wait_until_ok("every record is stored or reported", || {
            let facts = plant.daemon.inspect();
            let figure = |name: &str| {
                facts[name]
                    .as_u64()
                    .unwrap_or_else(|| panic!("no {name}: {facts:#}"))
            };
            let count = plant.clickhouse.count();
            assert_eq!(count.rows, count.distinct, "rows are doubled");
            assert_eq!(figure("lost_rows"), 0, "{facts:#}");
            let account = Account {
                ours,
                stored: count.rows,
                expired: figure("expired_rows"),
                possibly_expired: figure("possibly_expired_rows"),
            };
            ensure!(figure("backlog_rows") == 0, "rows are waiting: {account:?}");
            ensure!(account.stored + account.reported() >= ours, "{account:?}");
            Ok(account)
        });
        let of_the_wrong_kind = if case.is_filtered {
            account.expired
        } else {
            account.possibly_expired
        };
        assert_eq!(of_the_wrong_kind, 0, "{account:?}");
        account
    }

    /// For a daemon that was there before the first record. With no filter, the two bounds meet.
    #[track_caller]
    pub fn wait_until_exact(plant: &Plant, case: Case, published: u64) -> Account {
        let account = Account::wait_until_complete(plant, case, 0..published);
        assert!(
            account.stored + account.reported() <= published,
            "{published} published: {account:?}"
        );
        account
    }

    pub fn reported(&self) -> u64 {
        self.expired + self.possibly_expired
    }
}

pub fn stream_state(plant: &Plant, name: &str) -> u64 {
    plant.nats.stream_info(STREAM)["state"][name]
        .as_u64()
        .unwrap()
}

pub fn removed_messages(plant: &Plant) -> u64 {
    let state = plant.nats.stream_info(STREAM)["state"].take();
    state["last_seq"].as_u64().unwrap() - state["messages"].as_u64().unwrap()
}
