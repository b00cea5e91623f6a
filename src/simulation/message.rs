//! What is published, and what is known to have happened to it.

use std::sync::Arc;

use spool_wal::Sequence;

use super::stage::Stage;
use crate::config::Decode;

#[derive(Debug, Clone, Copy, Default)]
pub struct Message {
    pub sequence: Sequence,
    pub is_ours: bool,
    /// A strict table refuses it.
    pub is_bad: bool,
    /// The drop rule matches it.
    pub is_offline: bool,

    /// An ack has spoken for it, whether or not it was delivered.
    pub is_acknowledged: bool,
    /// An interest stream has dropped it for want of a consumer. A crash of the server can bring it
    /// back.
    pub was_unwanted: bool,
    pub removal: Option<Removal>,
    /// The stream has gone back to before it.
    pub is_rolled_back: bool,
    /// An earlier message had its sequence, before the stream went back.
    pub is_successor: bool,
    /// The newer messages that pushed it out have gone: the stream went back, or someone moved the
    /// consumer.
    pub has_outlived_its_evidence: bool,
    /// The clock was set back in its lifetime, or before that with no message acknowledged in
    /// between.
    pub has_seen_clock_set_back: bool,
}

/// Why the stream dropped a message that a consumer may still have wanted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Removal {
    Limit,
    Purge,
}

/// What a payload says of itself.
pub struct Payload {
    pub id: usize,
    pub is_bad: bool,
    /// It is past the table's TTL.
    pub is_stale: bool,
}

impl Payload {
    pub fn read(payload: &[u8]) -> Self {
        let mut fields = str::from_utf8(&payload[6..]).unwrap().split(',');
        let id = fields.next().unwrap().parse().unwrap();
        let mut flag = || fields.next().unwrap().ends_with("true");
        Self {
            id,
            is_bad: flag(),
            is_stale: flag(),
        }
    }
}

/// Each is one in so many messages. None are at 0.
#[derive(Debug, Clone, Copy, Default)]
pub struct Mix {
    pub others: u64,
    pub bad: u64,
    pub offline: u64,
    pub stale: u64,
    /// Whether each message holds [`READINGS`], which become a row each.
    pub is_split: bool,
}

pub const READINGS: u32 = 2;

impl Mix {
    pub fn decode(&self) -> Decode {
        let split = if self.is_split {
            vec!["readings".into(), "*".into()]
        } else {
            Vec::new()
        };
        Decode {
            split,
            ..Decode::default()
        }
    }

    pub fn draw(&self, stage: &Arc<Stage>, id: usize) -> (Message, Vec<u8>) {
        let (is_bad, is_offline, is_stale) = (
            stage.one_in(self.bad),
            stage.one_in(self.offline),
            stage.one_in(self.stale),
        );
        let message = Message {
            is_ours: !stage.one_in(self.others),
            is_bad,
            is_offline,
            ..Message::default()
        };
        // The noise keeps frames from shrinking to nothing, so that segments roll.
        let noise: String = (0..stage.roll(..10))
            .map(|_| format!("{:016x}", stage.roll(..)))
            .collect();
        let readings = if self.is_split {
            r#","readings":[1,2]"#
        } else {
            ""
        };
        let payload = format!(
            r#"{{"id":{id},"bad":{is_bad},"stale":{is_stale},"offline":{is_offline},"noise":"{noise}"{readings}}}"#
        );
        (message, payload.into_bytes())
    }
}
