//! A plan's life, as a pure function. `execute` does what each state asks for, and tells how that
//! went.
//!
//! ```text
//!                       ┌───────────── Screening ◀─┐ a row is refused
//!                       ▼                          │
//! Resolving ─▶ Renewing ─▶ Looking ─────────▶ Sending ─▶ Confirming ─▶ Finishing ─▶ Resolving ─▶ Closed
//!     ▲                     │   ▲─── it failed ───┘ │       │
//!     └────── Ending ◀──────┴───────────────────────┴───────┘ the token is given up
//! ```

use super::plan::TokenUse;
use crate::clickhouse::Landed;

/// Where a state has a [`Landed`], that is what earlier requests under the present token may have
/// stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Stage {
    /// There is no token. Look for the doubted rows, and account for them.
    Resolving,
    /// Draw a token for the next rows, and make that durable.
    Renewing,
    /// Ask the table which of the token's rows it has.
    Looking(Landed),
    /// Insert the others.
    Sending(Landed),
    /// Dry-run them, and move those that fail to the dead letters.
    Screening(Landed),
    /// After a 200 for a token that was in doubt, look again: ClickHouse may have kept the token
    /// and lost the rows.
    Confirming,
    /// The token's rows are stored. Check those that went twice, and account for them.
    Finishing,
    /// The token is given up. Wait until no request under it can be running.
    Ending(Landed),
    /// Every row is stored or accounted for.
    Closed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// The stage has done what it is for, and no row is left that it would pass on.
    AllDone,
    /// It has done what it is for, and some rows still have to be sent.
    RowsLeft,
    /// It has learnt nothing, or not yet all. Time passes before the next try.
    NotYet,
    /// An insert has failed, and may have stored this much.
    Failed(Landed, Remedy),
    /// The token cannot be used again: the table has changed, or an operator has stepped in.
    GiveUp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Remedy {
    TryAgain,
    Screen,
    SmallerBatch,
}

impl Stage {
    /// For a plan that has just been made durable.
    pub fn of_new(token_use: TokenUse) -> Self {
        if token_use == TokenUse::Open {
            Self::Looking(Landed::Nothing)
        } else {
            Self::Resolving
        }
    }

    /// For a plan that was read from the disk. Nothing is known of its requests.
    pub fn of_stored(token_use: TokenUse) -> Self {
        match token_use {
            TokenUse::None => Self::Resolving,
            TokenUse::Open => Self::Looking(Landed::Unknown),
            TokenUse::Spent => Self::Ending(Landed::Unknown),
        }
    }

    /// `None` if the stage holds no token, or is done with it.
    pub fn landed(self) -> Option<Landed> {
        match self {
            Self::Looking(landed)
            | Self::Sending(landed)
            | Self::Screening(landed)
            | Self::Ending(landed) => Some(landed),
            Self::Confirming => Some(Landed::Unknown),
            Self::Resolving | Self::Renewing | Self::Finishing | Self::Closed => None,
        }
    }

    pub fn after(self, outcome: Outcome) -> Self {
        use Outcome::{AllDone, Failed, GiveUp, NotYet, RowsLeft};
        match (self, outcome) {
            (_, GiveUp) => self.landed().map_or(self, Self::Ending),
            // What a look has not found is good only for the insert that follows it at once.
            (Self::Sending(landed), NotYet) => Self::Looking(landed),
            (_, NotYet) => self,

            (Self::Resolving, AllDone) => Self::Closed,
            (Self::Resolving, RowsLeft) => Self::Renewing,
            (Self::Renewing, RowsLeft) => Self::Looking(Landed::Nothing),
            (Self::Looking(_) | Self::Confirming, AllDone) => Self::Finishing,
            (Self::Looking(landed), RowsLeft) => Self::Sending(landed),
            (Self::Sending(Landed::Nothing), AllDone) => Self::Finishing,
            (Self::Sending(_), AllDone) => Self::Confirming,
            (Self::Sending(before), Failed(landed, remedy)) => match remedy {
                Remedy::TryAgain => Self::Looking(before.max(landed)),
                Remedy::Screen => Self::Screening(before.max(landed)),
                Remedy::SmallerBatch => Self::Ending(before.max(landed)),
            },
            (Self::Screening(landed), AllDone) => Self::Looking(landed),
            (Self::Confirming, RowsLeft) => Self::Ending(Landed::Unknown),
            (Self::Finishing | Self::Ending(_), AllDone) => Self::Resolving,
            _ => panic!("{self:?} cannot end with {outcome:?}"),
        }
    }
}

#[cfg(test)]
mod tests;
