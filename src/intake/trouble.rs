//! What can end a step of intake.

use crate::jetstream;

pub enum Trouble {
    Nats(jetstream::Error),
    Disk(spool_wal::Error),
}

impl From<jetstream::Error> for Trouble {
    fn from(error: jetstream::Error) -> Self {
        Self::Nats(error)
    }
}

impl From<spool_wal::Error> for Trouble {
    fn from(error: spool_wal::Error) -> Self {
        Self::Disk(error)
    }
}
