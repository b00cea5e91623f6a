//! The durable consumer: who owns it, how it must be set, and how it is put back to a sequence.

use spool_wal::Sequence;

use super::Settings;
use crate::jetstream::{
    AckPolicy, ConsumerConfig, ConsumerInfo, DeliverPolicy, Error, JetStream, Result, Retention, StreamInfo,
};

fn description(id: u64, place: &str) -> String {
    format!("spool {id:016x} at {place}")
}

/// A consumer is ours unless it names a spool with another id in another place. Both count, because a
/// box may be renamed and a directory may be wiped.
pub fn check_owner(config: &ConsumerConfig, id: u64, place: &str) -> Result<()> {
    let owner = config.description.strip_prefix("spool ").and_then(|rest| rest.split_once(" at "));
    match owner.and_then(|(id, place)| Some((u64::from_str_radix(id, 16).ok()?, place))) {
        Some((other_id, other_place)) if other_id != id && other_place != place => Err(Error::lasting(
            format!("consumer {} belongs to the spool at {other_place:.200}", config.durable_name),
            "Give this spool a nats.consumer of its own or, if the other is gone for good, run `spool run --take-over`.",
        )),
        _ => Ok(()),
    }
}

pub fn wanted(settings: &Settings, id: u64, stream: &StreamInfo, start: Sequence) -> ConsumerConfig {
    let is_work_queue = stream.config.retention == Retention::WorkQueue;
    let subjects = &settings.nats.subjects;
    let from_beginning = start <= Sequence(1);
    ConsumerConfig {
        durable_name: settings.nats.consumer.clone(),
        description: description(id, &settings.place),
        deliver_policy: if from_beginning { DeliverPolicy::All } else { DeliverPolicy::ByStartSequence },
        opt_start_seq: if from_beginning { Sequence(0) } else { start },
        ack_policy: if is_work_queue { AckPolicy::Explicit } else { AckPolicy::All },
        ack_wait_ns: super::rewind::ack_wait(settings.sync_interval).as_nanos() as u64,
        max_deliver: -1,
        // All that is unacknowledged may come again, and must be recognised exactly.
        max_ack_pending: settings.remembered_messages as i64,
        // Servers before 2.10 know only the singular.
        filter_subject: if subjects.len() == 1 { subjects[0].clone() } else { String::new() },
        filter_subjects: if subjects.len() > 1 { subjects.clone() } else { Vec::new() },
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
    let as_wanted = ConsumerConfig {
        deliver_policy: existing.deliver_policy,
        opt_start_seq: existing.opt_start_seq,
        inactive_threshold_ns: stream.config.consumer_limits.inactive_threshold_ns,
        ..wanted.clone()
    };
    *existing == as_wanted
        && existing.deliver_policy != DeliverPolicy::Other
        && existing.opt_start_seq <= start
}

/// Leaves a consumer whose next delivery is number 1, from `start`. Returns its config.
pub fn put(
    link: &mut dyn JetStream,
    stream_name: &str,
    stream: &StreamInfo,
    existing: Option<ConsumerInfo>,
    wanted: &ConsumerConfig,
    start: Sequence,
) -> Result<ConsumerConfig> {
    let name = &wanted.durable_name;
    // On an interest stream, messages go with the last consumer that wants them.
    let guard = (stream.config.retention == Retention::Interest).then(|| ConsumerConfig {
        durable_name: format!("{name}-guard"),
        description: format!("keeps the messages of consumer {name} while it is replaced"),
        deliver_policy: DeliverPolicy::All,
        opt_start_seq: Sequence(0),
        ..wanted.clone()
    });
    let config = match existing.map(|info| info.config) {
        Some(config)
            if link.server().can_reset
                && is_reusable(&config, wanted, stream, start)
                && link.reset_consumer(stream_name, name, start)? =>
        {
            config
        }
        _ => {
            if let Some(guard) = &guard
                && link.consumer(stream_name, &guard.durable_name)?.is_none()
            {
                link.create_consumer(stream_name, guard)?;
            }
            replace(link, stream_name, wanted)?
        }
    };
    // A consumer in memory goes when the server restarts, so its guard stays.
    if let Some(guard) = guard.filter(|_| !config.mem_storage) {
        link.delete_consumer(stream_name, &guard.durable_name)?;
    }
    if config.filter_subjects != wanted.filter_subjects {
        return Err(Error::lasting(
            "this NATS server cannot filter a consumer by several subjects",
            "Use one pattern in nats.subjects, or a pipeline for each, or nats-server 2.10 or later.",
        ));
    }
    Ok(config)
}

fn replace(link: &mut dyn JetStream, stream: &str, wanted: &ConsumerConfig) -> Result<ConsumerConfig> {
    if !link.delete_consumer(stream, &wanted.durable_name)? {
        // A consumer that a power cut has torn is "not found", yet hands its state to its namesake.
        link.create_consumer(stream, wanted)?;
        link.delete_consumer(stream, &wanted.durable_name)?;
    }
    link.create_consumer(stream, wanted)
}
