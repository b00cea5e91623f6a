//! A set of rows in a few numbers, which the server can compute too.

use serde::{Deserialize, Serialize};
use spool_wal::Identity;
use xxhash_rust::xxh64::xxh64;

/// Two sets with the same count and digest are taken to be the same. Both add up.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub rows: u64,
    /// The sum of each row's [`row_hash`].
    pub digest: u64,
    /// The lowest sequence and the earliest time. They need not be one message's: clocks jump.
    pub low: Identity,
    pub high: Identity,
}

/// The factor is odd, so no bit is lost, and 1 for a table that has no `nats_item`.
pub fn row_hash(identity: Identity, item: u32) -> u64 {
    let both =
        u128::from(identity.sequence.0) | u128::from(identity.timestamp_ns.cast_unsigned()) << 64;
    xxh64(&both.to_le_bytes(), 0).wrapping_mul(2 * u64::from(item) + 1)
}

impl Tally {
    pub fn of_row(message: Identity, item: u32) -> Self {
        Self {
            rows: 1,
            digest: row_hash(message, item),
            low: message,
            high: message,
        }
    }

    pub fn and(self, other: Self) -> Self {
        if self.rows == 0 || other.rows == 0 {
            return if self.rows == 0 { other } else { self };
        }
        Self {
            rows: self.rows.saturating_add(other.rows),
            digest: self.digest.wrapping_add(other.digest),
            low: Identity {
                sequence: self.low.sequence.min(other.low.sequence),
                timestamp_ns: self.low.timestamp_ns.min(other.low.timestamp_ns),
            },
            high: Identity {
                sequence: self.high.sequence.max(other.high.sequence),
                timestamp_ns: self.high.timestamp_ns.max(other.high.timestamp_ns),
            },
        }
    }

    pub fn has_same_rows(self, other: Self) -> bool {
        (self.rows, self.digest) == (other.rows, other.digest)
    }
}

impl FromIterator<Identity> for Tally {
    fn from_iter<I: IntoIterator<Item = Identity>>(messages: I) -> Self {
        messages
            .into_iter()
            .map(|message| Self::of_row(message, 0))
            .fold(Self::default(), Self::and)
    }
}
