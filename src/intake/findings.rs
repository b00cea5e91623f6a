//! What about a stream endangers rows, and how near it is to removing ones that we have not taken.

use std::time::Duration;

use spool_wal::Sequence;

use super::consumer;
use crate::config;
use crate::event::Finding;
use crate::jetstream::{self, ConsumerInfo, JetStream, Retention, ServerInfo, StreamInfo};

const SHORT_RETENTION: Duration = Duration::from_hours(24);

/// `log_bytes` is the room that the pipeline has for segments.
pub fn findings(
    nats: &config::Nats,
    stream: &StreamInfo,
    server: ServerInfo,
    log_bytes: u64,
) -> Vec<Finding> {
    let (name, config) = (&nats.stream, &stream.config);
    let mut findings = Vec::new();
    let mut add = |warning, message: String, fix: &str| {
        findings.push(Finding {
            warning,
            message,
            fix: Some(fix.into()),
        })
    };
    if config.storage == "memory" {
        add(
            true,
            format!(
                "stream {name} is kept in memory, so a restart of NATS loses what spool has not yet taken"
            ),
            "Make the stream again with file storage.",
        );
    }
    if let Some(patterns) = config.stored_subjects() {
        for ours in nats
            .subjects
            .iter()
            .filter(|ours| !overlaps_any(ours, &patterns))
        {
            add(
                true,
                format!(
                    "stream {name} has no subject like {ours}; it has: {}",
                    patterns.join(", ")
                ),
                "Correct nats.subjects.",
            );
        }
    }
    let max_age = Duration::from_nanos(config.max_age_ns.max(0) as u64);
    let drops_oldest = config.discard != "new";
    let limits = [
        (!max_age.is_zero() && max_age < SHORT_RETENTION)
            .then(|| format!("after {}", humantime::format_duration(max_age))),
        (drops_oldest && config.max_msgs > 0)
            .then(|| format!("beyond {} messages", config.max_msgs)),
        (drops_oldest && config.max_bytes > 0)
            .then(|| format!("beyond {}", bytesize::ByteSize(config.max_bytes as u64))),
        (config.max_msgs_per_subject > 0)
            .then(|| format!("beyond {} on a subject", config.max_msgs_per_subject)),
    ];
    for limit in limits.into_iter().flatten() {
        add(
            true,
            format!("stream {name} removes messages {limit}, whether or not spool has taken them"),
            "Make the limit outlast the longest time for which spool may be stopped or full.",
        );
    }
    if config.retention == Retention::Interest && !server.can_reset {
        add(
            true,
            format!(
                "stream {name} has interest retention, and this server cannot reset a consumer: a power cut \
                 of NATS soon after spool connects can lose messages that spool has not yet taken"
            ),
            "Use nats-server 2.14 or later, `sync_interval: always` in its config, or limits retention.",
        );
    }
    if config.retention != Retention::Limits && server.is_remote && !config.allow_direct {
        let largest = server.largest_fetched_bytes();
        if config.may_hold(largest) {
            add(
                true,
                format!(
                    "stream {name} is behind a leaf node, whose link closes if spool has to look at a message \
                     of more than {}",
                    bytesize::ByteSize(largest as u64)
                ),
                "Set allow_direct on the stream, or a max_msg_size below that.",
            );
        }
    }
    if config.retention == Retention::Interest && config.consumer_limits.inactive_threshold_ns > 0 {
        add(
            true,
            format!(
                "stream {name} deletes idle consumers, and with interest retention their messages go too"
            ),
            "Remove inactive_threshold from the stream's consumer_limits.",
        );
    }
    if config.retention != Retention::Limits {
        add(
            false,
            format!(
                "stream {name} deletes what spool acknowledges, so a damaged spool cannot be restored from it"
            ),
            "Use limits retention to keep a second copy.",
        );
    }
    let largest = u64::try_from(config.max_msg_size)
        .unwrap_or(u64::MAX)
        .min(server.max_payload_bytes as u64);
    // The newest segment is never deleted, and may hold one such message already.
    if largest.saturating_mul(5) / 2 > log_bytes {
        add(
            true,
            format!(
                "NATS allows messages of {}, and the log has only {}: messages that large could block it",
                bytesize::ByteSize(largest),
                bytesize::ByteSize(log_bytes)
            ),
            &format!(
                "Give this pipeline a max_size of at least {}, or lower the stream's max_msg_size.",
                bytesize::ByteSize(largest.saturating_mul(4))
            ),
        );
    }
    findings
}

fn overlaps_any(ours: &str, patterns: &[String]) -> bool {
    patterns
        .iter()
        .any(|theirs| config::subjects_overlap(ours, theirs))
}

/// Patterns that the stream's settings allow, and that none of its messages matches.
pub fn unmatched_subjects(
    link: &mut dyn JetStream,
    nats: &config::Nats,
    stream: &StreamInfo,
) -> jetstream::Result<Vec<Finding>> {
    let mut findings = Vec::new();
    // The other kinds of stream forget what we have taken.
    if stream.config.retention != Retention::Limits || stream.state.messages == 0 {
        return Ok(findings);
    }
    let patterns = stream.config.stored_subjects();
    for ours in &nats.subjects {
        let is_allowed = patterns
            .as_ref()
            .is_none_or(|patterns| overlaps_any(ours, patterns));
        if is_allowed
            && link
                .next_message(&nats.stream, Sequence(1), ours)?
                .is_none()
        {
            findings.push(Finding {
                warning: true,
                message: format!(
                    "no message in stream {} has a subject like {ours}",
                    nats.stream
                ),
                fix: Some(format!(
                    "Compare nats.subjects with `nats stream subjects {}`.",
                    nats.stream
                )),
            });
        }
    }
    Ok(findings)
}

/// Fails if `run` could not use `existing`, or make a consumer. `id` and `place` are this spool's.
pub fn check_consumer(
    link: &mut dyn JetStream,
    nats: &config::Nats,
    stream: &StreamInfo,
    existing: Option<&ConsumerInfo>,
    (id, place): (u64, &str),
) -> jetstream::Result<Vec<Finding>> {
    let is_full = consumer::free_slots(stream) == 0;
    let is_interest = stream.config.retention == Retention::Interest;
    let has_guard = is_full
        && is_interest
        && link
            .consumer(&nats.stream, &consumer::guard_name(&nats.consumer))?
            .is_some();
    match existing {
        Some(existing) => {
            consumer::check_owner(&existing.config, id, place)?;
            consumer::check_unpaused(&nats.stream, existing)?;
        }
        None if is_full && !has_guard => {
            return Err(consumer::no_room(&nats.stream, &nats.consumer));
        }
        None => {}
    }
    let is_ours = existing.is_some_and(|existing| consumer::was_made_at(&existing.config, place));
    let must_swap_unguarded = is_full && is_interest && !is_ours;
    Ok(Vec::from_iter(must_swap_unguarded.then(|| Finding {
        warning: true,
        message: format!(
            "stream {} has interest retention and no room for another consumer, so messages published in the \
             moment when spool replaces the present one are lost",
            nats.stream
        ),
        fix: Some("Raise the stream's max_consumers, or stop the publishers for spool's first start.".into()),
    })))
}

/// For a consumer that had to be made in memory.
pub fn torn_consumer(nats: &config::Nats) -> Finding {
    let config::Nats {
        stream, consumer, ..
    } = nats;
    Finding {
        warning: true,
        message: format!(
            "NATS cannot use the files of consumer {consumer}, so it is kept in memory"
        ),
        fix: Some(format!(
            "Delete streams/{stream}/obs/{consumer} in the server's store, and restart spool."
        )),
    }
}

/// How near the oldest of the `pending` messages is to being removed: 1 means now.
pub fn expiry_ratio(stream: &StreamInfo, pending: u64, oldest_ns: Option<i64>) -> f64 {
    let (config, state) = (&stream.config, &stream.state);
    let part = |used: f64, limit: i64| if limit > 0 { used / limit as f64 } else { 0.0 };
    let now_ns = stream.now_ns as f64;
    let by_age = oldest_ns.map_or(0.0, |oldest| {
        part(now_ns - oldest as f64, config.max_age_ns)
    });
    let bytes = pending as f64 * state.bytes as f64 / state.messages.max(1) as f64;
    let by_size = part(pending as f64, config.max_msgs).max(part(bytes, config.max_bytes));
    by_age
        .max(if config.discard == "new" {
            0.0
        } else {
            by_size
        })
        .clamp(0.0, 1.0)
}
