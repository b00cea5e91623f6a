//! The map: what became of every offset. One function changes it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::state::{Hole, Receipt, State};
use super::stretch::Stretch;
use crate::event::LossCause;
use crate::facts::Doubt;

/// Beyond so many runs that are done with, the oldest no longer say which messages they held.
const MAX_NAMED_RUNS: usize = 96;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Map {
    /// Ascending. Offsets that no run has are waiting.
    runs: Vec<Run>,
    /// Waiting rows before this may be in the table already.
    doubted_until: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub keys: Range<u64>,
    pub state: State,
    /// `None` if that has been forgotten.
    pub stretch: Option<Stretch>,
}

/// A transition. Where it has no stretch, the rows keep the one that they had.
#[derive(Debug, Clone)]
pub enum Change {
    Plan(Option<Stretch>),
    /// The plan was given up, or a damaged run reads again.
    WaitAgain,
    Damage(Option<Stretch>, Hole),
    Send(Option<Stretch>, Receipt),
    Settle(Option<Stretch>),
    Unconfirm(Option<Stretch>, Doubt, u64),
    Lose(Option<Stretch>, LossCause),
}

/// How durable a change must be before anything is done that rests on it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Save {
    /// It goes with the next write. If it is forgotten, it is found again.
    #[default]
    Later,
    /// Other processes should see it. After a power cut, the rows are merely in doubt again.
    Cached,
    /// Synced to one of the checkpoint's two slots. If that slot is damaged later, the next start
    /// assumes that such a change may have been made.
    Synced,
    /// Synced to both slots.
    Twice,
}

impl Map {
    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    pub fn run_at(&self, key: u64) -> Option<&Run> {
        self.runs
            .get(self.runs.partition_point(|run| run.keys.end <= key))
            .filter(|run| run.keys.start <= key)
    }

    /// Where the last run ends.
    pub fn end(&self) -> u64 {
        self.runs.last().map_or(0, |last| last.keys.end)
    }

    /// For a log that ends at `end`, oldest first.
    pub fn waiting(&self, end: u64) -> impl Iterator<Item = Range<u64>> {
        let starts = [0]
            .into_iter()
            .chain(self.runs.iter().map(|run| run.keys.end));
        let ends = self.runs.iter().map(|run| run.keys.start).chain([end]);
        starts
            .zip(ends)
            .map(move |(start, next)| start..next.min(end))
            .filter(|keys| !keys.is_empty())
    }

    pub fn holes(&self) -> impl Iterator<Item = (&Run, &Hole)> {
        self.runs.iter().filter_map(|run| match &run.state {
            State::Damaged(hole) => Some((run, hole)),
            _ => None,
        })
    }

    pub fn receipts(&self) -> impl Iterator<Item = (&Run, &Receipt)> {
        self.runs.iter().filter_map(|run| match &run.state {
            State::Sent(receipt) => Some((run, receipt)),
            _ => None,
        })
    }

    /// For their timers, which are no part of their state.
    pub fn receipts_mut(&mut self) -> impl Iterator<Item = (&Range<u64>, &mut Receipt)> {
        self.runs.iter_mut().filter_map(|run| match &mut run.state {
            State::Sent(receipt) => Some((&run.keys, receipt)),
            _ => None,
        })
    }

    pub fn doubted_until(&self) -> u64 {
        self.doubted_until
    }

    pub fn doubt_until(&mut self, key: u64) -> Save {
        let has_moved = key > self.doubted_until;
        self.doubted_until = self.doubted_until.max(key);
        if has_moved { Save::Twice } else { Save::Later }
    }

    /// Whether it could have come about by [`Self::apply`], as far as that relies on it.
    pub fn is_sound(&self) -> bool {
        self.runs.iter().all(|run| !run.keys.is_empty())
            && self
                .runs
                .windows(2)
                .all(|pair| pair[0].keys.end <= pair[1].keys.start)
    }

    /// `keys` must all be waiting, or all lie in one run.
    pub fn apply(&mut self, keys: Range<u64>, change: Change) -> Save {
        assert!(!keys.is_empty(), "{change:?} of no rows");
        let (index, before) = self.take(&keys);
        let (from, old_stretch) = before.map(|run| (run.state, run.stretch)).unzip();
        let save = match (&from, &change) {
            (None, Change::Plan(_)) => Save::Synced,
            (Some(State::Planned | State::Damaged(_)), Change::WaitAgain) => Save::Twice,
            (None | Some(State::Damaged(_)), Change::Damage(..) | Change::Lose(..)) => Save::Twice,
            (
                Some(State::Planned),
                Change::Send(..) | Change::Settle(_) | Change::Unconfirm(..),
            ) => Save::Cached,
            (Some(State::Sent(_)), Change::Settle(_)) => Save::Later,
            (Some(State::Sent(_)), Change::Unconfirm(..)) => Save::Cached,
            (Some(State::Settled), Change::Unconfirm(..)) => Save::Twice,
            // A repair, a release, a hole that closes, or the word of `verify`.
            (
                None | Some(State::Damaged(_) | State::Unconfirmed { .. }),
                Change::Send(..) | Change::Settle(_),
            ) => Save::Twice,
            (None | Some(State::Damaged(_)), Change::Unconfirm(..)) => Save::Twice,
            _ => panic!("offsets {keys:?} cannot go from {from:?} by {change:?}"),
        };
        let (stretch, state) = match change {
            Change::WaitAgain => return save,
            Change::Plan(stretch) => (stretch, State::Planned),
            Change::Damage(stretch, hole) => (stretch, State::Damaged(hole)),
            Change::Send(stretch, receipt) => (stretch, State::Sent(receipt)),
            Change::Settle(stretch) => (stretch, State::Settled),
            Change::Unconfirm(stretch, doubt, rows) => {
                (stretch, State::Unconfirmed { doubt, rows })
            }
            Change::Lose(stretch, cause) => (stretch, State::Lost(cause)),
        };
        self.runs.insert(
            index,
            Run {
                keys,
                state,
                stretch: stretch.or(old_stretch.flatten()),
            },
        );
        self.forget_oldest();
        self.runs.dedup_by(|later, run| run.absorb(later));
        save
    }

    /// Takes `keys` out of the map. Returns their place in `runs`, and the run that they were in.
    fn take(&mut self, keys: &Range<u64>) -> (usize, Option<Run>) {
        let index = self.runs.partition_point(|run| run.keys.end <= keys.start);
        if self
            .runs
            .get(index)
            .is_none_or(|run| keys.end <= run.keys.start)
        {
            return (index, None);
        }
        let run = self.runs.remove(index);
        assert!(
            run.keys.start <= keys.start && keys.end <= run.keys.end,
            "{keys:?} reach beyond {run:?}"
        );
        let can_be_split = matches!(run.state, State::Planned | State::Damaged(_));
        assert!(
            can_be_split || run.keys == *keys,
            "{keys:?} are only a part of {run:?}"
        );
        let rest = [run.keys.start..keys.start, keys.end..run.keys.end]
            .into_iter()
            .filter(|rest| !rest.is_empty());
        self.runs.splice(
            index..index,
            rest.map(|keys| Run {
                keys,
                ..run.clone()
            }),
        );
        (index + usize::from(run.keys.start < keys.start), Some(run))
    }

    /// Settled and lost rows are forgotten first. Sent ones go last, and are then unconfirmed.
    fn forget_oldest(&mut self) {
        let rank = |run: &Run| match run.state {
            _ if run.stretch.is_none() => None,
            State::Settled | State::Lost(_) => Some(0),
            State::Unconfirmed { .. } => Some(1),
            State::Sent(_) => Some(2),
            State::Planned | State::Damaged(_) => None,
        };
        if self.runs.iter().filter_map(rank).count() <= MAX_NAMED_RUNS {
            return;
        }
        let named = (0..self.runs.len()).filter(|index| rank(&self.runs[*index]).is_some());
        let oldest =
            named.min_by_key(|index| (self.borders_on_gap(*index), rank(&self.runs[*index])));
        let Some(run) = oldest.map(|index| &mut self.runs[index]) else {
            return;
        };
        run.stretch = None;
        match run.state {
            State::Lost(_) => run.state = State::Settled,
            State::Sent(_) => {
                run.state = State::Unconfirmed {
                    doubt: Doubt::Forgotten,
                    rows: run.rows(),
                }
            }
            _ => {}
        }
    }

    /// Whether rows wait between this run and a neighbour. If those get damaged, the two runs tell
    /// which messages they were.
    fn borders_on_gap(&self, index: usize) -> bool {
        let with_neighbours = &self.runs[index.saturating_sub(1)..self.runs.len().min(index + 2)];
        with_neighbours
            .windows(2)
            .any(|pair| pair[0].keys.end < pair[1].keys.start)
    }
}

impl Run {
    pub fn rows(&self) -> u64 {
        self.keys.end - self.keys.start
    }

    pub fn unconfirmed_rows(&self) -> u64 {
        if let State::Unconfirmed { rows, .. } = self.state {
            rows
        } else {
            0
        }
    }

    /// Grows by `later`, if that is its neighbour and alike.
    fn absorb(&mut self, later: &Self) -> bool {
        let is_forgotten = self.stretch.is_none() && later.stretch.is_none();
        let stretches = self.stretch.as_ref().zip(later.stretch.as_ref());
        let continues =
            is_forgotten || stretches.is_some_and(|(ours, theirs)| ours.is_continued_by(theirs));
        if self.keys.end != later.keys.start || !continues {
            return false;
        }
        let rows = self
            .unconfirmed_rows()
            .saturating_add(later.unconfirmed_rows());
        self.state = match (&self.state, &later.state) {
            (State::Settled, State::Settled) => State::Settled,
            (State::Lost(ours), State::Lost(theirs)) if ours == theirs => State::Lost(*ours),
            (State::Sent(ours), State::Sent(theirs)) if ours.can_share_with(theirs) => {
                State::Sent(ours.clone().and(theirs.clone()))
            }
            (State::Unconfirmed { doubt, .. }, State::Unconfirmed { doubt: theirs, .. })
                if doubt == theirs || is_forgotten =>
            {
                State::Unconfirmed {
                    doubt: *doubt,
                    rows,
                }
            }
            // Merged, or runs in these two states could alternate and grow the map without bound.
            (State::Unconfirmed { doubt, .. }, State::Settled)
            | (State::Settled, State::Unconfirmed { doubt, .. })
                if is_forgotten =>
            {
                State::Unconfirmed {
                    doubt: *doubt,
                    rows,
                }
            }
            _ => return false,
        };
        self.keys.end = later.keys.end;
        if let (Some(ours), Some(theirs)) = (&mut self.stretch, &later.stretch) {
            ours.right = theirs.right;
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use spool_wal::Sequence;

    use super::*;
    use crate::flusher::stretch::Edge;

    fn stretch(first: u64, last: u64) -> Option<Stretch> {
        let [left, right] = [first, last].map(|sequence| Edge::bound(Sequence(sequence)));
        Some(Stretch {
            left,
            right,
            ..Stretch::default()
        })
    }

    #[test]
    fn rows_wait_until_they_are_planned_and_again_when_the_plan_is_given_up() {
        let mut map = Map::default();
        assert_eq!(map.apply(0..10, Change::Plan(None)), Save::Synced);
        map.apply(10..20, Change::Plan(None));
        assert_eq!(
            Vec::from_iter(map.waiting(25)),
            Vec::from_iter(std::iter::once(20..25))
        );
        map.apply(0..10, Change::WaitAgain);
        assert_eq!(Vec::from_iter(map.waiting(25)), [0..10, 20..25]);
    }

    #[test]
    fn only_neighbours_that_continue_each_other_merge() {
        let mut map = Map::default();
        for (keys, first, last) in [(0..5, 1, 5), (5..9, 8, 11), (9..12, 3, 5)] {
            map.apply(keys, Change::Settle(stretch(first, last)));
        }
        assert_eq!(
            Vec::from_iter(map.runs().iter().map(|run| run.keys.clone())),
            [0..9, 9..12]
        );
        assert_eq!(map.runs()[0].stretch, stretch(1, 11));
    }

    #[test]
    #[should_panic(expected = "cannot go from Some(Settled)")]
    fn settled_rows_cannot_be_planned_again() {
        let mut map = Map::default();
        map.apply(0..5, Change::Settle(None));
        map.apply(0..5, Change::Plan(None));
    }

    #[test]
    fn it_stays_small_and_forgets_no_unconfirmed_row() {
        let mut map = Map::default();
        for key in 0..2000 {
            let named = stretch(key, key);
            let change = if key % 2 == 0 {
                Change::Settle(named)
            } else {
                Change::Unconfirm(named, Doubt::Restarted, 1)
            };
            map.apply(key..key + 1, change);
        }
        assert!(map.is_sound() && map.runs().len() <= 2 * MAX_NAMED_RUNS + 1);
        assert_eq!(
            map.runs().iter().map(Run::unconfirmed_rows).sum::<u64>(),
            1000
        );
    }
}
