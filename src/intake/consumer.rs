//! The durable consumer: who owns it, how it must be set, and how it is put back to a sequence.

use std::time::Duration;

use spool_wal::Sequence;

use super::Settings;
use crate::jetstream::{
    AckPolicy, ConsumerConfig, ConsumerInfo, DeliverPolicy, Error, JetStream, Result, Retention,
    StreamInfo,
};

fn description(id: u64, place: &str) -> String {
    format!("spool {id:016x} at {place}")
}

/// Whether a spool in this place has made the consumer.
pub fn was_made_at(config: &ConsumerConfig, place: &str) -> bool {
    owner(config).is_some_and(|(_, owners_place)| owners_place == place)
}

fn owner(config: &ConsumerConfig) -> Option<(u64, &str)> {
    let (id, place) = config
        .description
        .strip_prefix("spool ")?
        .split_once(" at ")?;
    Some((u64::from_str_radix(id, 16).ok()?, place))
}

/// Replacing a consumer would end its pause, which is not ours to end.
pub fn check_unpaused(stream: &str, consumer: &ConsumerInfo) -> Result<()> {
    let name = &consumer.config.durable_name;
    match consumer.paused {
        true => Err(Error::lasting(
            format!("someone has paused consumer {name}, so new messages stay in stream {stream}"),
            format!("Resume it: `nats consumer resume {stream} {name}`."),
        )),
        false => Ok(()),
    }
}

pub fn guard_name(consumer: &str) -> String {
    format!("{consumer}-guard")
}

/// How many more consumers the stream's own limit allows.
pub fn free_slots(stream: &StreamInfo) -> u64 {
    let limit = u64::try_from(stream.config.max_consumers)
        .ok()
        .filter(|limit| *limit > 0);
    limit.map_or(u64::MAX, |limit| {
        limit.saturating_sub(stream.state.consumer_count)
    })
}

pub fn no_room(stream: &str, consumer: &str) -> Error {
    Error::lasting(
        format!("stream {stream} allows no more consumers, so {consumer} cannot be created"),
        "Raise the stream's max_consumers, or set nats.consumer to the consumer that spool is to take over.",
    )
}

/// A consumer is ours unless it names a spool with another id in another place. Both count, because
/// a box may be renamed and a directory may be wiped.
pub fn check_owner(config: &ConsumerConfig, id: u64, place: &str) -> Result<()> {
    match owner(config) {
        Some((other_id, other_place)) if other_id != id && other_place != place => {
            Err(Error::lasting(
                format!(
                    "consumer {} belongs to the spool at {other_place:.200}",
                    config.durable_name
                ),
                "Give this spool a nats.consumer of its own or, if the other is gone for good, run `spool run --take-over`.",
            ))
        }
        _ => Ok(()),
    }
}

/// Each connection repositions the consumer, so we never rely on a redelivery after this time. It
/// only has to be longer than gathering and syncing a group takes.
fn ack_wait(sync_interval: Duration) -> Duration {
    sync_interval * 2 + Duration::from_secs(60)
}

pub fn wanted(
    settings: &Settings,
    id: u64,
    stream: &StreamInfo,
    start: Sequence,
) -> ConsumerConfig {
    let is_work_queue = stream.config.retention == Retention::WorkQueue;
    let subjects = &settings.nats.subjects;
    let from_beginning = start <= Sequence(1);
    ConsumerConfig {
        durable_name: settings.nats.consumer.clone(),
        description: description(id, &settings.place),
        deliver_policy: if from_beginning {
            DeliverPolicy::All
        } else {
            DeliverPolicy::ByStartSequence
        },
        opt_start_seq: if from_beginning { Sequence(0) } else { start },
        ack_policy: if is_work_queue {
            AckPolicy::Explicit
        } else {
            AckPolicy::All
        },
        ack_wait_ns: ack_wait(settings.sync_interval).as_nanos() as u64,
        max_deliver: -1,
        // All that is unacknowledged may come again, and must be recognised exactly.
        max_ack_pending: settings.remembered_messages as i64,
        // Servers before 2.10 know only the singular.
        filter_subject: if subjects.len() == 1 {
            subjects[0].clone()
        } else {
            String::new()
        },
        filter_subjects: if subjects.len() > 1 {
            subjects.clone()
        } else {
            Vec::new()
        },
        ..ConsumerConfig::default()
    }
}

/// Whether a reset would make `existing` as good as a new consumer.
fn is_reusable(
    existing: &ConsumerConfig,
    wanted: &ConsumerConfig,
    stream: &StreamInfo,
    start: Sequence,
) -> bool {
    // The server lowers these two to its own limits, and each run keeps within what it finds.
    let is_lowered = (1..wanted.max_ack_pending).contains(&existing.max_ack_pending);
    let as_wanted = ConsumerConfig {
        max_ack_pending: if is_lowered {
            existing.max_ack_pending
        } else {
            wanted.max_ack_pending
        },
        max_batch: existing.max_batch,
        deliver_policy: existing.deliver_policy,
        opt_start_seq: existing.opt_start_seq,
        inactive_threshold_ns: stream.config.consumer_limits.inactive_threshold_ns,
        ..wanted.clone()
    };
    *existing == as_wanted
        && existing.deliver_policy != DeliverPolicy::Other
        && existing.opt_start_seq <= start
}

/// Whether `existing` can go on from where it is, though it may have been made under other
/// settings.
pub fn can_go_on(existing: &ConsumerInfo, wanted: &ConsumerConfig, stream: &StreamInfo) -> bool {
    let config = &existing.config;
    let harmless = ConsumerConfig {
        description: config.description.clone(),
        ack_wait_ns: config.ack_wait_ns,
        max_ack_pending: config.max_ack_pending,
        ..wanted.clone()
    };
    // After a power cut it can be ahead of the stream, and would skip what is published next.
    is_reusable(config, &harmless, stream, Sequence(u64::MAX))
        && existing.delivered.stream_seq <= stream.state.last_seq
}

/// Leaves a consumer whose next delivery is number 1, from `start`, and returns its config.
///
/// Returns `None` if that needs a guard, and the stream has no room for both. Nothing has been
/// dropped then.
pub fn put(
    link: &mut dyn JetStream,
    stream_name: &str,
    stream: &StreamInfo,
    existing: Option<&ConsumerInfo>,
    wanted: &ConsumerConfig,
    start: Sequence,
) -> Result<Option<ConsumerConfig>> {
    let name = &wanted.durable_name;
    let is_interest = stream.config.retention == Retention::Interest;
    let config = match existing.map(|info| &info.config) {
        Some(config)
            if link.server().can_reset
                && is_reusable(config, wanted, stream, start)
                && link.reset_consumer(stream_name, name, start)? =>
        {
            config.clone()
        }
        _ if is_interest => {
            match replace_guarded(link, stream_name, stream, existing.is_some(), wanted)? {
                Some(config) => config,
                None => return Ok(None),
            }
        }
        _ => replace(link, stream_name, wanted)?.ok_or_else(|| no_room(stream_name, name))?,
    };
    // A consumer in memory goes when the server restarts, so its guard stays.
    if is_interest && !config.mem_storage {
        link.delete_consumer(stream_name, &guard_name(name))?;
    }
    check_filter(config, wanted).map(Some)
}

/// For an interest stream with no room for a guard. It drops what it holds, and what comes in this
/// moment.
pub fn put_unguarded(
    link: &mut dyn JetStream,
    stream: &str,
    wanted: &ConsumerConfig,
) -> Result<ConsumerConfig> {
    let name = &wanted.durable_name;
    link.delete_consumer(stream, &guard_name(name))?;
    link.delete_consumer(stream, name)?;
    check_filter(
        link.create_consumer(stream, wanted)?
            .ok_or_else(|| no_room(stream, name))?,
        wanted,
    )
}

fn check_filter(config: ConsumerConfig, wanted: &ConsumerConfig) -> Result<ConsumerConfig> {
    if config.filter_subjects != wanted.filter_subjects {
        return Err(Error::lasting(
            "this NATS server cannot filter a consumer by several subjects",
            "Use one pattern in nats.subjects, or a pipeline for each, or nats-server 2.10 or later.",
        ));
    }
    Ok(config)
}

/// An interest stream deletes messages when the last consumer that wants them is deleted. So a
/// second consumer, the guard, exists while ours is replaced.
fn replace_guarded(
    link: &mut dyn JetStream,
    stream_name: &str,
    stream: &StreamInfo,
    exists: bool,
    wanted: &ConsumerConfig,
) -> Result<Option<ConsumerConfig>> {
    let name = &wanted.durable_name;
    let guard = ConsumerConfig {
        durable_name: guard_name(name),
        description: format!("keeps the messages of consumer {name} while it is replaced"),
        deliver_policy: DeliverPolicy::All,
        opt_start_seq: Sequence(0),
        ..wanted.clone()
    };
    if link.consumer(stream_name, &guard.durable_name)?.is_none() {
        // The guard would take the only place, and there is nothing to replace.
        if !exists && free_slots(stream) == 1 {
            return create_first(link, stream_name, wanted);
        }
        if link.create_consumer(stream_name, &guard)?.is_none() {
            return Ok(None);
        }
    }
    replace(link, stream_name, wanted)
}

/// Unlike [`replace`], it deletes nothing, so the consumer may inherit a damaged one's position.
/// The next connection then finds it, and moves it like any other.
fn create_first(
    link: &mut dyn JetStream,
    stream: &str,
    wanted: &ConsumerConfig,
) -> Result<Option<ConsumerConfig>> {
    let created = link.create_consumer(stream, wanted)?;
    let info = link.consumer(stream, &wanted.durable_name)?;
    // Read last, since a new consumer begins after all that the stream has dropped by then.
    let stream_end = link.existing_stream(stream)?.state.last_seq;
    let has_inherited = |ConsumerInfo { delivered, .. }| {
        delivered.consumer_seq > 0 || delivered.stream_seq > stream_end
    };
    if info.is_some_and(has_inherited) {
        return Err(Error::passing(format!(
            "the server has given consumer {} the position of an earlier one",
            wanted.durable_name
        )));
    }
    Ok(created)
}

/// `None` if the stream allows no more consumers.
fn replace(
    link: &mut dyn JetStream,
    stream: &str,
    wanted: &ConsumerConfig,
) -> Result<Option<ConsumerConfig>> {
    if !link.delete_consumer(stream, &wanted.durable_name)? {
        // After a power cut, the server can report a damaged consumer as "not found" and still give
        // its state to a new one of the same name. Creating and deleting one clears that state.
        link.create_consumer(stream, wanted)?;
        link.delete_consumer(stream, &wanted.durable_name)?;
    }
    link.create_consumer(stream, wanted)
}
