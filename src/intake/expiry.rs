//! What a stream's settings say of the sequences that never came, and asking it about the rest.

use std::ops::Range;

use spool_wal::Sequence;

use crate::config;
use crate::config::filter::subject_matches;
use crate::jetstream::{JetStream, Result, Retention, StreamInfo};

/// Each answer may carry a whole message.
const GAPS_AT_ONCE: usize = 16;
/// The default `max_payload`.
const LARGE_MESSAGE_BYTES: u64 = 1 << 20;

/// Whether every sequence that the stream would use now is a message of ours. It may have taken
/// others before.
pub fn takes_whole_stream(subjects: &[String], stream: &StreamInfo) -> bool {
    let is_ours = |theirs: &String| subjects.iter().any(|ours| covers(ours, theirs));
    if subjects.is_empty() {
        // Such a mirror keeps its origin's sequences, also for the messages that it leaves out.
        return !stream.config.is_filtered_mirror();
    }
    stream.config.has_only_its_subjects() && stream.config.subjects.iter().all(is_ours)
}

/// Whether a message leaves the stream only by a limit or by hand.
pub fn has_no_gaps_of_its_own(stream: &StreamInfo) -> bool {
    stream.config.retention == Retention::Limits && !stream.config.is_filtered_mirror()
}

fn covers(ours: &str, theirs: &str) -> bool {
    subject_matches(ours, theirs.as_bytes()) && (ours.ends_with('>') || !theirs.ends_with('>'))
}

/// Whether a limit on age, count or bytes can have removed a message at `sequence`, stored after
/// `since_ns`.
pub fn limits_reach(stream: &StreamInfo, sequence: Sequence, since_ns: i64) -> bool {
    let (config, state) = (&stream.config, &stream.state);
    // A clock that has been set back says nothing of the time that has passed.
    let is_young = (0..config.max_age_ns).contains(&stream.now_ns.saturating_sub(since_ns));
    if config.max_age_ns > 0 && !is_young {
        return true;
    }
    if config.discard == "new" {
        return false;
    }
    let later = state.last_seq - sequence;
    let by_count = config.max_msgs > 0 && later >= config.max_msgs as u64;
    // Sizes vary, hence the margin. An empty stream says nothing of them.
    let later_bytes = state
        .bytes
        .checked_div(state.messages)
        .map(|bytes| bytes.saturating_mul(later));
    let by_bytes = config.max_bytes > 0
        && later_bytes.map_or(
            later >= config.max_bytes as u64 / LARGE_MESSAGE_BYTES,
            |bytes| bytes >= config.max_bytes as u64 / 2,
        );
    by_count || by_bytes
}

/// The first sequence of each gap at which the stream still keeps a message, in ascending order.
/// Such a message is of a subject that the stream once had.
pub fn kept_in(
    link: &mut dyn JetStream,
    nats: &config::Nats,
    stream: &StreamInfo,
    gaps: &[Range<Sequence>],
) -> Result<Vec<Sequence>> {
    // What lies beyond its end has not expired: the stream has gone back since it delivered.
    let beyond_end = stream.state.last_seq + 1;
    let mut kept = Vec::from_iter(
        gaps.iter()
            .map(|gap| gap.start)
            .filter(|start| *start >= beyond_end),
    );
    // A limit for each subject leaves gaps by the thousand, and one question spares asking about
    // each.
    let holds_only_ours = gaps.len() > 1 && link.holds_only(&nats.stream, &nats.subjects)?;
    if gaps.is_empty() || holds_only_ours {
        return Ok(kept);
    }
    for gaps in gaps.chunks(GAPS_AT_ONCE) {
        // A search may bring back a whole message from beyond its gap, so only the wider ones get
        // one.
        let (mut single, mut wider) = (Vec::new(), Vec::new());
        for gap in gaps {
            let start = gap.start.max(stream.state.first_seq);
            if start + 1 == gap.end {
                single.push(start)
            } else {
                wider.push(start)
            }
        }
        let answers = [
            link.messages(&nats.stream, &single)?,
            link.next_messages(&nats.stream, &wider, ">")?,
        ];
        kept.extend(
            answers
                .iter()
                .flatten()
                .flatten()
                .map(|message| message.identity.sequence),
        );
    }
    kept.sort_unstable();
    Ok(kept)
}

#[cfg(test)]
mod tests {
    use super::covers;

    #[test]
    fn a_pattern_covers_another_if_it_matches_all_of_its_subjects() {
        for (ours, theirs) in [
            ("a.*", "a.b"),
            ("a.*", "a.*"),
            ("a.>", "a.*.c"),
            ("a.>", "a.>"),
            (">", "a.>"),
        ] {
            assert!(covers(ours, theirs), "{ours} covers {theirs}");
        }
        for (ours, theirs) in [
            ("a.b", "a.*"),
            ("a.*", "a.>"),
            ("a.*.>", "a.>"),
            ("a.>", "a"),
            ("a.>", "*.b"),
        ] {
            assert!(!covers(ours, theirs), "{ours} does not cover {theirs}");
        }
    }
}
