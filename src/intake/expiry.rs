//! Which of the sequences that never came were ours. The stream does not say what it has removed.

use std::ops::Range;

use spool_wal::Sequence;

use crate::config::filter::subject_matches;
use crate::event::LossCause;
use crate::jetstream::{JetStream, Result, Retention, StreamInfo};

/// Each answer may carry a whole message.
const GAPS_AT_ONCE: usize = 16;

/// Whether every message that the stream would take now is ours. It may have taken others before.
pub fn takes_whole_stream(subjects: &[String], stream: &StreamInfo) -> bool {
    let is_ours = |theirs: &String| subjects.iter().any(|ours| covers(ours, theirs));
    subjects.is_empty() || stream.config.has_only_its_subjects() && stream.config.subjects.iter().all(is_ours)
}

fn covers(ours: &str, theirs: &str) -> bool {
    subject_matches(ours, theirs.as_bytes()) && (ours.ends_with('>') || !theirs.ends_with('>'))
}

/// What it means if the stream begins beyond our position. Behind a filter, on a stream where other
/// consumers remove their own messages, it means nothing.
pub fn cause(subjects: &[String], stream: &StreamInfo) -> Option<LossCause> {
    if takes_whole_stream(subjects, stream) {
        Some(LossCause::Expired)
    } else {
        (stream.config.retention == Retention::Limits).then_some(LossCause::PossiblyExpired)
    }
}

/// Leaves out of `gaps` those where the stream still keeps messages, which are of a subject that it once had.
/// The first such message speaks for the rest of its gap.
pub fn without_kept(
    link: &mut dyn JetStream,
    name: &str,
    stream: &StreamInfo,
    gaps: &[Range<Sequence>],
) -> Result<Vec<Range<Sequence>>> {
    let first_possible = |gap: &Range<Sequence>| stream.state.first_seq.max(gap.start).min(gap.end);
    let mut removed = Vec::new();
    for gaps in gaps.chunks(GAPS_AT_ONCE) {
        // A search may bring back a whole message from beyond its gap, so only the wider ones get one.
        let (mut single, mut wider) = (Vec::new(), Vec::new());
        for gap in gaps {
            match first_possible(gap) {
                start if start == gap.end => {}
                start if start + 1 == gap.end => single.push(start),
                start => wider.push(start),
            }
        }
        let answers = [link.messages(name, &single)?, link.next_messages(name, &wider, ">")?];
        let kept = answers.iter().flatten().flatten().map(|message| message.identity.sequence);
        for gap in gaps {
            let start = first_possible(gap);
            // What lies beyond its end has not expired: the stream has gone back since it delivered.
            let end = match start > stream.state.last_seq {
                true => start,
                false => kept.clone().filter(|&kept| kept >= start).fold(gap.end, Sequence::min),
            };
            removed.push(gap.start..end);
        }
    }
    removed.retain(|gap| !gap.is_empty());
    Ok(removed)
}

#[cfg(test)]
mod tests {
    use super::covers;

    #[test]
    fn a_pattern_covers_another_if_it_matches_all_of_its_subjects() {
        for (ours, theirs) in [("a.*", "a.b"), ("a.*", "a.*"), ("a.>", "a.*.c"), ("a.>", "a.>"), (">", "a.>")]
        {
            assert!(covers(ours, theirs), "{ours} covers {theirs}");
        }
        for (ours, theirs) in [("a.b", "a.*"), ("a.*", "a.>"), ("a.*.>", "a.>"), ("a.>", "a"), ("a.>", "*.b")]
        {
            assert!(!covers(ours, theirs), "{ours} does not cover {theirs}");
        }
    }
}
