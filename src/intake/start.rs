//! Where a spool begins on a stream that it has not read before.

use spool_wal::Sequence;

use crate::config::{self, Start};
use crate::jetstream::{ConsumerInfo, JetStream, Result, Retention, StreamInfo};

/// It may lie outside what the stream holds. `existing` is the consumer that the spool takes over.
pub fn first_sequence(
    link: &mut dyn JetStream,
    nats: &config::Nats,
    stream: &StreamInfo,
    existing: Option<&ConsumerInfo>,
) -> Result<Sequence> {
    let state = &stream.state;
    Ok(match (existing, nats.start) {
        // Whatever a work queue still holds, nobody has acknowledged.
        _ if stream.config.retention == Retention::WorkQueue => state.first_seq,
        (Some(consumer), _) if consumer.num_ack_pending == 0 => consumer.delivered.stream_seq + 1,
        (Some(consumer), _) => {
            (consumer.ack_floor.stream_seq + 1).max(consumer.config.opt_start_seq)
        }
        (None, Start::All) => state.first_seq,
        (None, Start::New) => state.last_seq + 1,
        (None, Start::Sequence(sequence)) => Sequence(sequence),
        (None, Start::Time(time)) => first_at(link, &nats.stream, stream, time.as_nanosecond())?,
    })
}

/// The first sequence whose message is no older than `time_ns`.
pub fn first_at(
    link: &mut dyn JetStream,
    name: &str,
    stream: &StreamInfo,
    time_ns: i128,
) -> Result<Sequence> {
    let (mut low, mut high) = (stream.state.first_seq, stream.state.last_seq + 1);
    while low < high {
        let middle = low + (high - low) / 2;
        match link.next_message(name, middle.max(Sequence(1)), ">")? {
            Some(message) if i128::from(message.identity.timestamp_ns) < time_ns => {
                low = message.identity.sequence.max(middle) + 1;
            }
            _ => high = middle,
        }
    }
    Ok(low)
}
