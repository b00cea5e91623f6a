//! What can stop a step, and what the operator is told of it.

use crate::clickhouse::{self, Class};
use crate::event::{Condition, Failure, State};
use crate::jetstream;

#[derive(Debug, thiserror::Error)]
pub enum Trouble {
    #[error(transparent)]
    ClickHouse(#[from] clickhouse::Error),
    #[error(transparent)]
    Nats(#[from] jetstream::Error),
    #[error(transparent)]
    Disk(#[from] spool_wal::Error),
    #[error(transparent)]
    Rows(#[from] std::io::Error),
}

impl Trouble {
    pub fn explain(&self) -> (Condition, Failure) {
        match self {
            Self::ClickHouse(error) => match error.class {
                Class::Transient | Class::Strained => {
                    (Condition::because(State::CutOff, error), Failure::Transient)
                }
                Class::Unsure => (
                    Condition {
                        fix: error.fix.clone(),
                        ..Condition::because(State::CutOff, error)
                    },
                    Failure::Transient,
                ),
                Class::TooLarge | Class::Operator | Class::Row => (
                    Condition {
                        fix: error.fix.clone(),
                        ..Condition::because(State::Paused, error)
                    },
                    Failure::Operator,
                ),
            },
            Self::Nats(error) => (error.condition(), Failure::Nats),
            Self::Disk(error) => (
                Condition {
                    state: State::Paused,
                    ..Condition::of_disk(error)
                },
                Failure::Disk,
            ),
            Self::Rows(error) => (
                Condition::paused(error, "Keep a copy of the spool, and report this."),
                Failure::Disk,
            ),
        }
    }
}
