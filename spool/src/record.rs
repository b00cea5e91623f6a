//! What the log stores, and the numbers that name it.

use std::fmt;
use std::ops::{Add, Sub};

use serde::{Deserialize, Serialize};

macro_rules! counter {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u64);

        /// Saturates, because these numbers come from disks and sockets.
        impl Add<u64> for $name {
            type Output = Self;
            fn add(self, count: u64) -> Self {
                Self(self.0.saturating_add(count))
            }
        }

        /// How far the left side lies beyond the right: zero if it does not.
        impl Sub for $name {
            type Output = u64;
            fn sub(self, earlier: Self) -> u64 {
                self.0.saturating_sub(earlier.0)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

counter! {
    /// A record's place in a log. Offsets count from 0 with no gaps, so a loss can be counted.
    Offset
}

counter! {
    /// A message's place in its stream. A stream that loses power uses sequences again.
    Sequence
}

/// Tells one message from every other: neither half is enough alone.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Identity {
    /// The message's place in its stream.
    pub sequence: Sequence,
    /// When the stream stored it, in nanoseconds since 1970 by the stream's clock.
    pub timestamp_ns: i64,
}

/// One message, as published.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Record<'a> {
    /// Which message it is.
    pub identity: Identity,
    /// What it was published to.
    pub subject: &'a [u8],
    /// One `Name: value\r\n` line for each header.
    pub headers: &'a [u8],
    /// Its body.
    pub payload: &'a [u8],
}
