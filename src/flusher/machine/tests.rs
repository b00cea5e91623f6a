//! Walks every order of outcomes, with a crash after each, beside a model of one row in one table.
//!
//! The model does whatever a server may: it stores a row whose insert seems to fail, goes on
//! running a request that got no answer, and keeps a token whose row it has lost.

use std::collections::{HashMap, HashSet};

use super::*;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct World {
    stage: Stage,
    /// What the checkpoint says. The stage is lost in a crash.
    is_token_open: bool,
    is_doubted: bool,
    is_accounted: bool,
    /// What the server has.
    copies: u8,
    knows_token: bool,
    runs_request: bool,
    /// An insert that was abandoned under an earlier token still runs.
    runs_old_request: bool,
}

const LANDINGS: [Landed; 3] = [Landed::Nothing, Landed::Others, Landed::Unknown];
const REMEDIES: [Remedy; 3] = [Remedy::TryAgain, Remedy::Screen, Remedy::SmallerBatch];

impl World {
    fn after(self, outcome: Outcome) -> Self {
        Self {
            stage: self.stage.after(outcome),
            ..self
        }
    }

    fn commit(self) -> Self {
        Self {
            copies: self.copies + u8::from(!self.knows_token),
            knows_token: true,
            ..self
        }
    }

    fn seen(self) -> Outcome {
        if self.copies > 0 || self.is_accounted {
            Outcome::AllDone
        } else {
            Outcome::RowsLeft
        }
    }

    /// Each way in which the stage's effect can go.
    fn effects(self) -> Vec<Self> {
        let mut next = vec![self.after(Outcome::NotYet), self.after(Outcome::GiveUp)];
        match self.stage {
            Stage::Resolving => {
                let is_accounted = self.is_accounted || self.is_doubted && self.copies > 0;
                let outcome = if is_accounted {
                    Outcome::AllDone
                } else {
                    Outcome::RowsLeft
                };
                next.push(
                    Self {
                        is_accounted,
                        ..self
                    }
                    .after(outcome),
                );
            }
            Stage::Renewing => {
                let (is_token_open, is_doubted, knows_token) = (true, false, false);
                let runs_old_request = self.runs_old_request || self.runs_request;
                let renewed = Self {
                    is_token_open,
                    is_doubted,
                    knows_token,
                    runs_old_request,
                    ..self
                };
                next.push(
                    Self {
                        runs_request: false,
                        ..renewed
                    }
                    .after(Outcome::RowsLeft),
                );
            }
            // A first try is sent with no look.
            Stage::Looking(Landed::Nothing) if !self.is_accounted => {
                next.push(self.after(Outcome::RowsLeft))
            }
            Stage::Looking(_) | Stage::Confirming => next.push(self.after(self.seen())),
            Stage::Sending(_) => next.extend(self.inserts()),
            Stage::Screening(_) => next.push(self.after(Outcome::AllDone)),
            Stage::Finishing => next.push(
                Self {
                    is_accounted: true,
                    is_token_open: false,
                    ..self
                }
                .after(Outcome::AllDone),
            ),
            // Only a request that got no answer is waited for.
            Stage::Ending(Landed::Unknown) if self.runs_request => {}
            Stage::Ending(landed) => {
                let is_doubted = landed != Landed::Nothing;
                next.push(
                    Self {
                        is_doubted,
                        is_token_open: false,
                        ..self
                    }
                    .after(Outcome::AllDone),
                );
            }
            Stage::Closed => {}
        }
        next
    }

    fn inserts(self) -> Vec<Self> {
        let mut next = vec![self.commit().after(Outcome::AllDone)];
        for (landed, remedy) in LANDINGS
            .into_iter()
            .flat_map(|landed| REMEDIES.map(|remedy| (landed, remedy)))
        {
            let mut ends = vec![self];
            if landed != Landed::Nothing {
                ends.push(self.commit());
            }
            if landed == Landed::Unknown {
                ends.extend([
                    Self {
                        runs_request: true,
                        ..self
                    },
                    Self {
                        knows_token: true,
                        ..self
                    },
                ]);
            }
            next.extend(
                ends.into_iter()
                    .map(|end| end.after(Outcome::Failed(landed, remedy))),
            );
        }
        next
    }

    /// What happens by itself: a crash of ours, and the end of a request that was abandoned.
    fn accidents(self) -> Vec<Self> {
        let token_use = if self.is_token_open {
            TokenUse::Open
        } else {
            TokenUse::None
        };
        let mut next = vec![Self {
            stage: Stage::of_stored(token_use),
            ..self
        }];
        if self.runs_request {
            next.extend([self, self.commit()].map(|end| Self {
                runs_request: false,
                ..end
            }));
        }
        if self.runs_old_request {
            next.push(Self {
                runs_old_request: false,
                copies: self.copies + 1,
                ..self
            });
        }
        next
    }
}

#[test]
fn every_order_of_outcomes_and_crashes_stores_the_row_once_and_can_still_end() {
    let start = World {
        stage: Stage::of_new(TokenUse::Open),
        is_token_open: true,
        is_doubted: false,
        is_accounted: false,
        copies: 0,
        knows_token: false,
        runs_request: false,
        runs_old_request: false,
    };
    let (mut successors, mut open) = (HashMap::new(), vec![start]);
    while let Some(world) = open.pop() {
        assert!(world.copies <= 1, "doubled: {world:?}");
        assert!(
            world.stage != Stage::Closed || world.copies == 1,
            "lost: {world:?}"
        );
        successors.entry(world).or_insert_with(|| {
            let next = [world.effects(), world.accidents()].concat();
            open.extend(&next);
            next
        });
    }

    let stages: HashSet<_> = successors.keys().map(|world| world.stage).collect();
    assert_eq!(
        stages.len(),
        5 + 4 * LANDINGS.len(),
        "a stage was never reached: {stages:?}"
    );

    let mut can_end: HashSet<_> = successors
        .keys()
        .filter(|world| world.stage == Stage::Closed)
        .collect();
    while let Some((world, _)) = successors.iter().find(|(world, next)| {
        !can_end.contains(world) && next.iter().any(|next| can_end.contains(next))
    }) {
        can_end.insert(world);
    }
    assert_eq!(can_end.len(), successors.len());
}
