//! What the stream removed before we could take it, and how far that has been counted.

use serde::{Deserialize, Serialize};
use spool_wal::Sequence;

use crate::event::{Loss, LossCause};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct Missed {
    pub expired_rows: u64,
    pub possibly_expired_rows: u64,
    pub losses: Vec<Loss>,
    /// Every message up to here has been taken, counted, or seen not to be ours.
    pub accounted: Sequence,
    pub vacant: Option<Vacant>,
}

/// Sequences that held no message when this spool began. The stream says how many, but not which.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Vacant {
    /// Those that have not been passed yet.
    pub count: u64,
    /// The stream's last sequence at that time.
    pub until: Sequence,
}

impl Missed {
    pub fn add(&mut self, loss: Loss) {
        match loss.cause {
            LossCause::Expired => self.expired_rows = self.expired_rows.saturating_add(loss.rows),
            _ => self.possibly_expired_rows = self.possibly_expired_rows.saturating_add(loss.rows),
        }
        loss.add_to(&mut self.losses);
    }
}

/// As it lies on disk. The vacancies stand among the losses, as one of no rows.
#[derive(Serialize, Deserialize)]
struct Stored {
    expired_rows: u64,
    possibly_expired_rows: u64,
    losses: Vec<Loss>,
    accounted: Sequence,
}

impl From<Missed> for Stored {
    fn from(missed: Missed) -> Self {
        let Missed {
            expired_rows,
            possibly_expired_rows,
            mut losses,
            accounted,
            vacant,
        } = missed;
        if let Some(Vacant { count, until }) = vacant {
            let first = Sequence((until + 1) - Sequence(count));
            losses.push(Loss {
                rows: 0,
                ..Loss::of_sequences(LossCause::Expired, "", first..until + 1)
            });
        }
        Self {
            expired_rows,
            possibly_expired_rows,
            losses,
            accounted,
        }
    }
}

impl From<Stored> for Missed {
    fn from(
        Stored {
            expired_rows,
            possibly_expired_rows,
            losses,
            accounted,
        }: Stored,
    ) -> Self {
        let mut missed = Self {
            expired_rows,
            possibly_expired_rows,
            accounted,
            ..Self::default()
        };
        for loss in losses {
            if loss.rows > 0 {
                missed.losses.push(loss);
                continue;
            }
            let until = loss.last.sequence;
            missed.vacant = Some(Vacant {
                count: (until + 1) - loss.first.sequence,
                until,
            });
        }
        missed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vacancies_survive_being_stored_and_are_no_loss() {
        for count in [0, 7] {
            let mut missed = Missed {
                vacant: Some(Vacant {
                    count,
                    until: Sequence(90),
                }),
                ..Missed::default()
            };
            missed.add(Loss::of_sequences(
                LossCause::Expired,
                "S",
                Sequence(1)..Sequence(4),
            ));
            assert_eq!(
                spool_wal::decode(&spool_wal::encode(&missed)).as_ref(),
                Some(&missed)
            );
            assert_eq!((missed.expired_rows, missed.losses.len()), (3, 1));
        }
    }
}
