//! A failed request: what would help, and what it may have left in the table.

use std::error::Error as _;
use std::iter;

const MAX_MESSAGE_CHARS: usize = 600;

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub class: Class,
    pub landed: Landed,
    /// One line, bounded, without secrets: the server's words if it had any.
    pub message: String,
    /// What the operator can do about it.
    pub fix: Option<String>,
    /// ClickHouse's, if it took our login and then refused the query itself.
    pub code: Option<u32>,
}

impl Error {
    pub(super) fn new(class: Class, landed: Landed, message: impl AsRef<str>) -> Self {
        let mut chars = message
            .as_ref()
            .chars()
            .map(|c| if c.is_control() { ' ' } else { c });
        let mut message: String = chars.by_ref().take(MAX_MESSAGE_CHARS).collect();
        message.extend(chars.next().map(|_| '…'));
        Self {
            class,
            landed,
            message,
            fix: None,
            code: None,
        }
    }

    /// For what is found wrong before any row is sent.
    pub(super) fn operator(message: impl AsRef<str>, fix: impl Into<String>) -> Self {
        Self::new(Class::Operator, Landed::Nothing, message).with_fix(fix)
    }

    pub(super) fn with_fix(self, fix: impl Into<String>) -> Self {
        Self {
            fix: Some(fix.into()),
            ..self
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// Waiting helps.
    Transient,
    /// The server works, but cannot answer this yet: its replica lags, or an insert still runs.
    Unsure,
    /// Waiting may help, or a smaller batch: a cut or stalled upload, a memory limit.
    Strained,
    /// Only a smaller batch helps: 413, too many partitions.
    TooLarge,
    /// A person must mend something. Never makes a dead letter.
    Operator,
    /// Some row of the batch is at fault.
    Row,
}

/// What a failed insert may have left in the table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Landed {
    /// It never reached ClickHouse, or was turned away before any row was written.
    Nothing,
    /// ClickHouse refused a row, after it may have committed other rows.
    Others,
    /// Any row may be there.
    Unknown,
}

pub(super) fn causes(
    error: &reqwest::Error,
) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    iter::successors(error.source(), |cause| (*cause).source())
}

pub(super) fn root_cause(error: &reqwest::Error) -> String {
    causes(error)
        .last()
        .map_or_else(|| error.to_string(), ToString::to_string)
}
