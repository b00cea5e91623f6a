//! Which changes are worth a line in the log. An outage is two lines, and nothing can flood it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::words::{duration, sentence};
use crate::event::{Condition, Side, State};

const REMEMBERED_TEXTS: usize = 64;

/// Allows a burst, and then one at each interval.
pub struct RateLimit {
    burst: u32,
    interval: Duration,
    /// When the whole burst will be available again.
    restored: Instant,
}

impl RateLimit {
    pub fn new(burst: u32, interval: Duration, now: Instant) -> Self {
        Self {
            burst,
            interval,
            restored: now,
        }
    }

    pub fn of_lines(now: Instant) -> Self {
        Self::new(10, Duration::from_secs(60), now)
    }

    pub fn take(&mut self, now: Instant) -> bool {
        let restored = self.restored.max(now) + self.interval;
        let allowed = restored <= now + self.interval * self.burst;
        if allowed {
            self.restored = restored;
        }
        allowed
    }
}

/// Texts that were logged lately. Two that differ only in their digits count as one.
#[derive(Default)]
pub struct RecentTexts(VecDeque<u64>);

impl RecentTexts {
    pub fn contains(&self, text: &str) -> bool {
        self.0.contains(&Self::hash_without_digits(text))
    }

    pub fn insert(&mut self, text: &str) {
        self.0.truncate(REMEMBERED_TEXTS - 1);
        self.0.push_front(Self::hash_without_digits(text));
    }

    fn hash_without_digits(text: &str) -> u64 {
        xxhash_rust::xxh64::xxh64(
            text.replace(|character: char| character.is_ascii_digit(), "")
                .as_bytes(),
            0,
        )
    }
}

/// One side's condition, and how much of it the log has been told.
pub struct SideWatch {
    side: Side,
    pub condition: Condition,
    pub since: Instant,
    /// The state before this one, and how long it lasted.
    previous: (State, Duration),
    logged: State,
    unlogged_changes: u64,
    reasons: RecentTexts,
    rate_limit: RateLimit,
}

impl SideWatch {
    pub fn new(side: Side, now: Instant) -> Self {
        Self {
            side,
            condition: Condition::default(),
            since: now,
            previous: Default::default(),
            logged: State::Starting,
            unlogged_changes: 0,
            reasons: RecentTexts::default(),
            rate_limit: RateLimit::of_lines(now),
        }
    }

    pub fn set(&mut self, condition: Condition, now: Instant) {
        if condition.state != self.condition.state {
            self.previous = (self.condition.state, now.duration_since(self.since));
            self.since = now;
            self.unlogged_changes += 1;
        }
        self.condition = condition;
    }

    /// The line that is due, if any. One that was held back comes from a later call.
    pub fn line(&mut self, now: Instant) -> Option<String> {
        let Condition { state, reason, fix } = &self.condition;
        // The text of an outage changes from try to try, and is not logged again. A pause with a
        // new reason needs a new fix, so it is.
        let has_new_reason = *state == State::Paused
            && reason
                .as_ref()
                .is_some_and(|reason| !self.reasons.contains(reason));
        let is_due = self.unlogged_changes > 0 || has_new_reason;
        if !is_due || !self.rate_limit.take(now) {
            return None;
        }
        let (side, server) = match self.side {
            Side::Intake => ("intake", "NATS"),
            Side::Flusher => ("delivery", "ClickHouse"),
        };
        let mut line = match (state, self.previous) {
            (State::Starting, _) => format!("{side} is starting"),
            (State::Flowing, (State::Starting, _)) => format!("{side} is flowing"),
            (State::Flowing, (_, lasted)) => {
                format!(
                    "{side} is flowing again after {}",
                    duration(lasted.as_secs())
                )
            }
            (State::CutOff, _) => format!("{side} is cut off from {server}"),
            (State::Full, _) => format!("{side} has no room"),
            (State::Paused, _) => format!("{side} is paused"),
            (State::Disabled, _) => format!("{side} is switched off"),
        };
        if self.unlogged_changes > 1 {
            line += &format!(" ({} changes since the last line)", self.unlogged_changes);
        }
        if self.logged != *state {
            self.reasons = RecentTexts::default();
        }
        if let Some(reason) = reason {
            self.reasons.insert(reason);
            line = format!("{line}: {reason}");
        }
        if let Some(fix) = fix {
            line = format!("{} {fix}", sentence(&line));
        }
        (self.logged, self.unlogged_changes) = (*state, 0);
        Some(line)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One condition a second.
    fn lines(conditions: impl IntoIterator<Item = Condition>) -> Vec<String> {
        let mut now = Instant::now();
        let mut watch = SideWatch::new(Side::Flusher, now);
        let step = |condition| {
            now += Duration::from_secs(1);
            watch.set(condition, now);
            watch.line(now)
        };
        conditions.into_iter().filter_map(step).collect()
    }

    #[test]
    fn an_outage_is_two_lines_however_it_is_worded() {
        let outage = ["reset", "refused", "timed out"].repeat(31).into_iter();
        let outage = outage.map(|reason| Condition::because(State::CutOff, reason));
        assert_eq!(
            lines(outage.chain([Condition::of(State::Flowing)])),
            [
                "delivery is cut off from ClickHouse: reset",
                "delivery is flowing again after 93 s"
            ]
        );
    }

    #[test]
    fn a_pause_is_logged_again_only_for_a_new_reason() {
        let reasons = [
            "no table (try 1)",
            "no table (try 2)",
            "no grant",
            "no table (try 3)",
        ];
        assert_eq!(
            lines(reasons.map(|reason| Condition::paused(reason, "Mend it."))).len(),
            2
        );
    }

    #[test]
    fn flapping_is_bounded_and_the_last_line_tells_how_it_ended() {
        let flapping = [State::Flowing, State::CutOff].repeat(1_800).into_iter();
        let lines = lines(flapping.chain([State::Flowing; 61]).map(Condition::of));
        assert!(lines.len() <= 10 + 61, "{} lines", lines.len());
        assert!(
            lines
                .last()
                .unwrap()
                .starts_with("delivery is flowing again")
        );
    }
}
