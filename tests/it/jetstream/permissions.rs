//! The NATS permissions in the manual are enough for each kind of stream.

use spool_rig::telemetry::STREAM;
use spool_rig::{ClickHouse, Daemon, Nats, NatsBuilder, NatsVersion, Plant, Watch, json};

use super::wait_until_pulling;
use crate::manual::blocks;
use crate::{on_each_nats_version, spool};

const PAGE: &str = include_str!("../../../docs/security.md");

on_each_nats_version!(the_documented_permissions_are_enough_for_each_retention);

/// What the daemon's user may do, with the stream named as in the manual.
pub struct Permissions {
    subscribe: Vec<String>,
    publish: Vec<String>,
}

/// The pieces of `text` that stand between two of `quote`.
fn quoted(text: &str, quote: char) -> Vec<String> {
    text.split(quote)
        .skip(1)
        .step_by(2)
        .map(str::to_owned)
        .collect()
}

impl Permissions {
    /// The block that the manual gives for every stream.
    pub fn documented() -> Permissions {
        let block = blocks(PAGE, "text").next().unwrap();
        let (subscribe, publish) = block.split_once("publish:").unwrap();
        Permissions {
            subscribe: quoted(subscribe, '"'),
            publish: quoted(publish, '"'),
        }
    }

    pub fn to_publish(subjects: &[&str]) -> Permissions {
        let publish = subjects.iter().map(|&subject| subject.to_owned()).collect();
        Permissions {
            subscribe: vec!["_INBOX.>".to_owned()],
            publish,
        }
    }

    /// Adds the subjects in the row of the manual's table that begins with `stream`.
    pub fn and_for(mut self, stream: &str) -> Permissions {
        let row = PAGE
            .lines()
            .find_map(|line| line.strip_prefix(&format!("| {stream} |")));
        let row = row.unwrap_or_else(|| panic!("the manual has no row for {stream:?}"));
        self.publish
            .extend(quoted(row.split_once('|').unwrap().0, '`'));
        self
    }

    pub fn with_domain(mut self, domain: &str) -> Permissions {
        let calls = self
            .publish
            .iter()
            .filter_map(|subject| subject.strip_prefix("$JS.API."));
        let in_domain: Vec<_> = calls
            .map(|call| format!("$JS.{domain}.API.{call}"))
            .collect();
        self.publish.extend(in_domain);
        self
    }

    /// The rig and leaf nodes connect with no login, and may do anything.
    pub fn server(&self, version: NatsVersion) -> NatsBuilder {
        let permissions = json!({"subscribe": self.subscribe, "publish": self.publish});
        let permissions = permissions.to_string().replace("TELEMETRY", STREAM);
        let users = format!(
            "{{user: rig, password: rig}}\n{{user: spool, password: spool, permissions: {permissions}}}"
        );
        let config =
            format!("authorization {{ timeout: 30, users: [{users}] }}\nno_auth_user: rig");
        Nats::builder().version(version).config(&config)
    }
}

pub fn log_in(daemon: &mut Daemon) {
    daemon
        .set("nats.user", "spool")
        .set("nats.password", "spool");
}

#[track_caller]
pub fn assert_nothing_was_denied(server: &mut Nats) {
    let log = server.process().log();
    assert!(!log.contains("Violation"), "{log}");
}

fn deliver_through_a_restart(plant: &mut Plant) {
    plant.shorten_intervals();
    log_in(&mut plant.daemon);
    plant.daemon.run(&["check"]).expect_code(0);
    plant.daemon.start();
    wait_until_pulling(plant);
    plant.publish(100);
    plant.wait_for_exactly(100);

    plant.daemon.stop();
    plant.publish(100);
    plant.daemon.start();

    plant.wait_for_exactly(200);
    assert_nothing_was_denied(&mut plant.nats);
}

fn the_documented_permissions_are_enough_for_each_retention(version: NatsVersion) {
    let mut clickhouse = ClickHouse::started();
    for (retention, permissions) in [
        ("limits", Permissions::documented()),
        (
            "workqueue",
            Permissions::documented().and_for("A work queue"),
        ),
        (
            "interest",
            Permissions::documented().and_for("An interest stream"),
        ),
    ] {
        println!("{retention}");
        let mut plant = Plant::with(spool(), permissions.server(version).start(), clickhouse);
        // The manual grants direct reads only behind a leaf node, so this offer must go unused.
        plant.start_over(&json!({"retention": retention, "allow_direct": true}));
        deliver_through_a_restart(&mut plant);
        plant.daemon.stop();
        clickhouse = plant.clickhouse;
    }
}

#[test]
fn the_documented_permissions_allow_the_long_form_of_the_ack_subject() {
    let server = Permissions::documented().server(NatsVersion::Newest);
    let nats = server
        .config("feature_flags { js_ack_fc_v2: true }")
        .start();
    let long_acks = Watch::start(&nats, &[format!("$JS.ACK.*.*.{STREAM}.>")]);
    let mut plant = Plant::with(spool(), nats, ClickHouse::started());

    deliver_through_a_restart(&mut plant);

    assert!(long_acks.count() > 0, "the server used the short form");
}
