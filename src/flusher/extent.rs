//! Some rows, and where to load them from.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use spool_wal::Identity;

use crate::config::{Decode, DropRule};
use crate::rows::Sieve;
use crate::source::Source;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    pub origin: Origin,
    /// Offsets in a log, or sequences in a stream.
    pub keys: Range<u64>,
    pub rules: Rules,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    Log,
    DeadLetters,
    /// For rows that the log no longer has. The two identities are messages of ours at or just
    /// beyond either end, by which we know that the stream is still the one that we read.
    Stream {
        source: Source,
        left: Identity,
        right: Identity,
    },
}

impl Extent {
    pub fn in_log(keys: Range<u64>, rules: &Rules) -> Self {
        Self {
            origin: Origin::Log,
            keys,
            rules: rules.clone(),
        }
    }

    /// They have passed the rules once, as messages. Only where they make many rows is there more
    /// to decide.
    pub fn in_dead_letters(keys: Range<u64>, rules: &Rules) -> Self {
        let rules = if rules.numbering() == ONE_ROW {
            Rules::default()
        } else {
            rules.clone()
        };
        Self {
            origin: Origin::DeadLetters,
            keys,
            rules,
        }
    }

    /// For rows that are about to be sent, which can only be as `today` takes messages apart.
    pub fn numbered_by(self, today: &Rules) -> Self {
        if self.rules.numbering() == today.numbering() {
            self
        } else {
            Self {
                rules: today.clone(),
                ..self
            }
        }
    }
}

/// What decides which rows exist, as JSON. Rows keep the rules under which they were planned.
///
/// It is empty, a list of `drop` rules, or an object that has those and `decode`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Rules(pub(super) String);

#[derive(Default, Serialize, Deserialize)]
struct Parsed {
    drop: Vec<DropRule>,
    decode: Decode,
}

/// Where two are equal, an item of a message is the same row under both.
pub type Numbering = u64;
pub const ONE_ROW: Numbering = 0;

impl Rules {
    pub fn new(drop: &[DropRule], decode: &Decode) -> Self {
        let json = match drop {
            _ if *decode != Decode::default() => serde_json::to_string(&Parsed {
                drop: drop.to_vec(),
                decode: decode.clone(),
            }),
            [] => Ok(String::new()),
            _ => serde_json::to_string(drop),
        };
        Self(json.unwrap_or_default())
    }

    fn parse(&self) -> Parsed {
        match self.0.as_bytes() {
            [] => Parsed::default(),
            [b'[', ..] => Parsed {
                drop: serde_json::from_str(&self.0).unwrap_or_default(),
                ..Parsed::default()
            },
            _ => serde_json::from_str(&self.0).unwrap_or_default(),
        }
    }

    pub fn sieve(&self) -> Sieve {
        let Parsed { drop, decode } = self.parse();
        Sieve::new(&decode, &drop)
    }

    pub fn numbering(&self) -> Numbering {
        let decode = self.parse().decode;
        let json = serde_json::to_vec(&decode)
            .ok()
            .filter(|_| decode.makes_many_rows());
        json.map_or(ONE_ROW, |json| xxhash_rust::xxh64::xxh64(&json, 0))
    }
}
