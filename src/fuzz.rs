//! Everything that is parsed from the disk or from NATS, as four targets for `scripts/fuzz`.

pub use spool_wal::fuzz::{LOG, Target};

use crate::flusher::fuzz::{DEAD_LETTERS, LEDGER, REQUEST};
use crate::intake::fuzz::{CONSUMER, NOTE, STREAM};
use crate::jetstream::fuzz::{DELIVERY, MESSAGE};
use crate::rows::fuzz::{INFLUX, JSON, PROTOBUF, SPARKPLUG};

/// One target made of several. An input's first byte says which it is for.
macro_rules! any_of {
    ($($part:ident),+) => {
        Target {
            samples: || {
                let tagged = |(tag, part): (u8, Target)| {
                    (part.samples)().into_iter().map(move |rest| [vec![tag], rest].concat())
                };
                (0..).zip([$($part),+]).flat_map(tagged).collect()
            },
            run: |input| {
                let parts = [$($part),+];
                if let Some((&tag, rest)) = input.split_first() {
                    (parts[usize::from(tag) % parts.len()].run)(rest);
                }
            },
        }
    };
}

/// The values that lie behind good checksums, and request files.
pub const STATE: Target = any_of!(NOTE, LEDGER, DEAD_LETTERS, REQUEST);

/// Answers of the JetStream API, and the parts of a delivery.
pub const NATS: Target = any_of!(STREAM, CONSUMER, MESSAGE, DELIVERY);

/// Messages in each format, on their way into columns of every type.
pub const PAYLOADS: Target = any_of!(JSON, INFLUX, SPARKPLUG, PROTOBUF);

#[cfg(test)]
mod tests {
    #[test]
    fn no_stored_value_causes_a_panic() {
        super::STATE.try_mutations(2000);
    }

    #[test]
    fn nothing_from_nats_causes_a_panic() {
        super::NATS.try_mutations(20_000);
    }

    #[test]
    fn no_payload_causes_a_panic() {
        super::PAYLOADS.try_mutations(4000);
    }
}
