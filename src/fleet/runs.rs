//! Which runs are one box. Each start of a daemon is a new run, and two boxes may have one name.

use std::collections::{BTreeMap, HashSet};

use super::table::{FORGOTTEN, Run};

/// The last report of a daemon that was killed may land a moment after its successor's first.
const OVERLAP_MS: i64 = 1_000;
/// So many restarts within so long are more than someone at work.
const MANY_RESTARTS: u32 = 4;
const LATELY_MS: i64 = 600_000;

/// Runs of one name that follow each other.
pub struct Daemon {
    /// The newest.
    pub run: Run,
    /// Of the oldest.
    pub first_ms: i64,
    recent_restarts: u32,
    /// Its run has gone on under another name.
    is_renamed: bool,
}

impl Daemon {
    pub fn keeps_restarting(&self) -> bool {
        self.recent_restarts >= MANY_RESTARTS
    }
}

/// By name. A forgotten box has none.
pub fn daemons(newest_first: Vec<Run>, now_ms: i64) -> Vec<Daemon> {
    let mut by_name = BTreeMap::<String, Vec<Daemon>>::new();
    let (mut forgotten, mut seen) = (HashSet::new(), HashSet::new());
    for run in newest_first {
        if run.id == FORGOTTEN {
            forgotten.insert(run.name.clone());
        }
        if forgotten.contains(&run.name) {
            continue;
        }
        let is_renamed = !seen.insert(run.id);
        let namesakes = by_name.entry(run.name.clone()).or_default();
        let later = namesakes
            .iter_mut()
            .filter(|later| run.last_ms <= later.first_ms.saturating_add(OVERLAP_MS));
        match later.min_by_key(|later| later.first_ms) {
            Some(successor) => {
                successor.first_ms = run.first_ms;
                successor.recent_restarts +=
                    u32::from(now_ms.saturating_sub(run.last_ms) < LATELY_MS);
            }
            None => namesakes.push(Daemon {
                first_ms: run.first_ms,
                run,
                recent_restarts: 0,
                is_renamed,
            }),
        }
    }
    by_name
        .into_values()
        .flatten()
        .filter(|daemon| !daemon.is_renamed)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW_MS: i64 = 1_800_000_000_000;

    fn run(name: &str, id: u64, minutes_ago: [i64; 2]) -> Run {
        let [first_ms, last_ms] = minutes_ago.map(|minutes| NOW_MS - minutes * 60_000);
        Run {
            name: name.into(),
            id,
            first_ms,
            last_ms,
        }
    }

    fn shown(runs: Vec<Run>) -> Vec<u64> {
        daemons(runs, NOW_MS)
            .iter()
            .map(|daemon| daemon.run.id)
            .collect()
    }

    #[test]
    fn a_restart_is_one_box_and_two_that_report_side_by_side_are_two() {
        assert_eq!(shown(vec![run("a", 2, [5, 0]), run("a", 1, [60, 6])]), [2]);
        assert_eq!(
            shown(vec![
                run("a", 3, [5, 0]),
                run("a", 2, [60, 1]),
                run("a", 1, [60, 6])
            ]),
            [3, 2]
        );
    }

    #[test]
    fn a_namesake_that_has_died_stays_though_the_other_restarts() {
        assert_eq!(
            shown(vec![
                run("a", 3, [5, 0]),
                run("a", 2, [60, 6]),
                run("a", 1, [60, 30])
            ]),
            [3, 1]
        );
    }

    #[test]
    fn a_box_that_is_renamed_by_a_reload_leaves_nothing_behind() {
        assert_eq!(
            shown(vec![
                run("b", 2, [5, 0]),
                run("a", 2, [20, 6]),
                run("a", 1, [60, 21])
            ]),
            [2]
        );
    }

    #[test]
    fn a_forgotten_box_is_back_when_it_reports() {
        assert!(shown(vec![run("a", FORGOTTEN, [1, 1]), run("a", 1, [60, 6])]).is_empty());
        assert_eq!(
            shown(vec![run("a", 1, [60, 0]), run("a", FORGOTTEN, [1, 1])]),
            [1]
        );
    }

    #[test]
    fn only_restarts_of_late_count() {
        let every = |minutes: i64| {
            let runs =
                (1..=5).map(|id| run("a", id as u64, [id * minutes - 1, (id - 1) * minutes]));
            daemons(runs.collect(), NOW_MS)[0].keeps_restarting()
        };
        assert_eq!([every(2), every(60)], [true, false]);
    }
}
