//! How much the next pull asks for.

use std::time::Duration;

use super::Amount;

/// Twice the largest message that NATS can be configured to take.
const MAX_PULL_BYTES: usize = 128 << 20;

/// The server closes a client whose socket does not take a write within `write_deadline`, 10 s by
/// default. So pulls begin small, and double only while the link carries them quickly.
const FIRST_PULL_BYTES: usize = 256 << 10;
const QUICK_PULL: Duration = Duration::from_secs(1);

/// A header can be six bytes on the wire, and takes about this much once the client has parsed it.
const PARSED_HEADER_BYTES: usize = 128;

pub struct PullSize {
    /// The most that the link has earned.
    window_bytes: usize,
    /// What a message needs that fits no usual pull. It only grows, so that each need not be sized
    /// anew.
    large_bytes: usize,
    is_next_large: bool,
    /// What the last pull has brought.
    received_bytes: usize,
    received_headers: usize,
}

impl PullSize {
    pub fn new() -> Self {
        Self {
            window_bytes: FIRST_PULL_BYTES,
            large_bytes: 0,
            is_next_large: false,
            received_bytes: 0,
            received_headers: 0,
        }
    }

    /// `last_took` is the time since the last pull, if there was one.
    pub fn next(&mut self, most: Amount, last_took: Option<Duration>) -> Amount {
        if last_took.is_some_and(|took| took < QUICK_PULL) {
            self.window_bytes *= 2;
        }
        self.window_bytes = self.window_bytes.min(most.bytes);
        let wire_bytes = std::mem::take(&mut self.received_bytes);
        let parsed_bytes = std::mem::take(&mut self.received_headers) * PARSED_HEADER_BYTES;
        if parsed_bytes > wire_bytes {
            let affordable_bytes = most.bytes.saturating_mul(wire_bytes) / parsed_bytes;
            // To the server, 0 would mean no limit.
            self.window_bytes = self.window_bytes.min(affordable_bytes.max(1));
        }
        if self.is_next_large {
            // Alone, or the room that it needs would let in several.
            return Amount {
                messages: 1,
                bytes: self.large_bytes,
            };
        }
        Amount {
            messages: most.messages,
            bytes: self.window_bytes,
        }
    }

    pub fn note_message(&mut self, bytes: usize, headers: usize) {
        // Large messages tend to come in runs, and each refused pull costs a round trip.
        self.is_next_large &= bytes > self.window_bytes;
        self.received_bytes += bytes;
        self.received_headers += headers;
    }

    /// The next message did not fit a pull of `bytes`.
    pub fn note_too_small(&mut self, bytes: usize) {
        self.is_next_large = true;
        self.large_bytes = self
            .large_bytes
            .max(bytes.saturating_mul(2))
            .min(MAX_PULL_BYTES);
    }

    pub fn is_next_large(&self) -> bool {
        self.is_next_large
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOST: Amount = Amount {
        messages: 5000,
        bytes: 4 << 20,
    };
    const QUICKLY: Option<Duration> = Some(Duration::ZERO);

    fn grown() -> PullSize {
        let mut size = PullSize::new();
        let bytes = [
            None,
            QUICKLY,
            Some(QUICK_PULL),
            QUICKLY,
            QUICKLY,
            QUICKLY,
            QUICKLY,
        ]
        .map(|last_took| size.next(MOST, last_took).bytes >> 10);
        assert_eq!(bytes, [256, 512, 512, 1024, 2048, 4096, 4096]);
        size
    }

    #[test]
    fn a_large_message_comes_alone_and_leaves_later_pulls_as_they_were() {
        let mut size = grown();
        size.note_too_small(MOST.bytes);
        assert_eq!(
            size.next(MOST, QUICKLY),
            Amount {
                messages: 1,
                bytes: 8 << 20
            }
        );
        size.note_too_small(8 << 20);
        assert_eq!(
            size.next(MOST, QUICKLY),
            Amount {
                messages: 1,
                bytes: 16 << 20
            }
        );
        size.note_message(9 << 20, 0);
        assert_eq!(
            size.next(MOST, QUICKLY),
            Amount {
                messages: 1,
                bytes: 16 << 20
            }
        );
        size.note_message(300, 0);
        assert_eq!(size.next(MOST, QUICKLY), MOST);
        size.note_too_small(MOST.bytes);
        assert_eq!(
            size.next(MOST, QUICKLY),
            Amount {
                messages: 1,
                bytes: 16 << 20
            }
        );
    }

    #[test]
    fn thousands_of_headers_make_pulls_smaller_and_a_few_do_not() {
        let mut size = grown();
        size.note_message(400, 3);
        assert_eq!(size.next(MOST, QUICKLY), MOST);
        size.note_message(32_000, 4000);
        assert_eq!(size.next(MOST, QUICKLY).bytes, 256 << 10);
    }
}
