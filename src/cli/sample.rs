//! A few messages to look at, from a stream or a file. Reading them consumes nothing.

use std::path::Path;

use anyhow::Context;
use spool_wal::{Identity, Sequence};

use crate::config;
use crate::config::filter::subject_matches;
use crate::jetstream::{self, JetStream, Stored};

/// Each answer may be as large as a message can be.
const AT_ONCE: u64 = 16;
const MAX_BYTES: usize = 32 << 20;
/// How far back it looks for each message that is wanted, where other subjects share the stream.
const SEQUENCES_FOR_EACH: u64 = 50;

/// Up to `count` of the stream's last messages on the pipeline's subjects, the oldest first.
pub fn newest(
    link: &mut dyn JetStream,
    nats: &config::Nats,
    count: usize,
) -> jetstream::Result<Vec<Stored>> {
    let state = link.existing_stream(&nats.stream)?.state;
    let is_ours = |message: &Stored| {
        nats.subjects.is_empty()
            || nats
                .subjects
                .iter()
                .any(|ours| subject_matches(ours, message.subject.as_bytes()))
    };
    let mut end = state.last_seq.0 + 1;
    let first = state
        .first_seq
        .0
        .max(1)
        .max(end.saturating_sub(SEQUENCES_FOR_EACH * count as u64));
    let (mut messages, mut bytes) = (Vec::new(), 0);
    while first < end && messages.len() < count && bytes < MAX_BYTES {
        let start = first.max(end.saturating_sub(AT_ONCE));
        let sequences = Vec::from_iter((start..end).rev().map(Sequence));
        for message in link
            .messages(&nats.stream, &sequences)?
            .into_iter()
            .flatten()
            .filter(is_ours)
        {
            bytes += message.payload.len();
            messages.push(message);
        }
        end = start;
    }
    messages.truncate(count);
    messages.reverse();
    // A rare subject's newest cannot be asked for, but its oldest can.
    for subject in nats.subjects.iter().filter(|_| bytes == 0) {
        messages.extend(link.next_message(&nats.stream, Sequence(1), subject)?);
    }
    Ok(messages)
}

/// One message a line, numbered by its line. A compressed or binary message is the whole file.
pub fn from_file(
    path: &Path,
    decode: &config::Decode,
    subject: &str,
) -> anyhow::Result<Vec<Stored>> {
    let bytes = match path.to_str() {
        Some("-") => {
            let mut bytes = Vec::new();
            std::io::Read::read_to_end(&mut std::io::stdin(), &mut bytes).map(|_| bytes)
        }
        _ => std::fs::read(path),
    };
    let bytes = bytes.with_context(|| format!("cannot read {}", path.display()))?;
    let timestamp_ns = jiff::Timestamp::now().as_nanosecond() as i64;
    let message = |(line, payload): (u64, &[u8])| Stored {
        identity: Identity {
            sequence: Sequence(line),
            timestamp_ns,
        },
        subject: subject.to_owned(),
        payload: payload.to_vec(),
        ..Stored::default()
    };
    if !decode.is_text() {
        return Ok(vec![message((1, &bytes))]);
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    anyhow::ensure!(
        !is_malformed,
        "{} is not UTF-8. Save it so, or set decode for its format",
        path.display()
    );
    // A document that was copied from an editor has many lines.
    if decode.format == config::Format::Json
        && serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok()
    {
        return Ok(vec![message((1, text.trim().as_bytes()))]);
    }
    let lines = (1..)
        .zip(text.lines())
        .filter(|(_, line)| !line.trim().is_empty());
    Ok(lines
        .map(|(number, line)| message((number, line.as_bytes())))
        .collect())
}
