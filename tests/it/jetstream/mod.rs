//! Whatever JetStream does, one run of the daemon takes each message once or names it as missed.

mod consumers;
mod streams;
mod topologies;

use rustix::process::Signal;
use spool_rig::telemetry::{CONSUMER, STREAM};
use spool_rig::{NatsVersion, Plant, Value, json, wait_until};

fn quick_plant(version: NatsVersion) -> Plant {
    let mut plant = crate::plant_on(version);
    plant.shorten_intervals();
    plant
}

fn consumer(plant: &Plant) -> Value {
    plant.nats.consumer_info(STREAM, CONSUMER).unwrap_or_default()
}

fn wait_until_pulling(plant: &Plant) {
    wait_until("a pull is open", || consumer(plant)["num_waiting"].as_u64() > Some(0));
}

/// Tells `story` while the daemon stands still, and has no pull open that could take a message.
fn behind_its_back(plant: &mut Plant, story: impl FnOnce(&mut Plant)) {
    plant.daemon.process().signal(Signal::STOP);
    wait_until("the last pull has expired", || consumer(plant)["num_waiting"] == 0);
    story(plant);
    plant.daemon.process().signal(Signal::CONT);
}

/// A daemon that has taken 25 of 100 messages through a filter, and was stopped before 100 more came.
fn stopped_behind_a_filter() -> Plant {
    let mut plant = quick_plant(NatsVersion::Default);
    plant.daemon.set("nats.subjects", json!(["opex.v1.telemetry.cnc-4"])).start();
    plant.publish(100);
    plant.wait_for_exactly(25);
    plant.daemon.stop();
    plant.publish(100);
    plant
}
