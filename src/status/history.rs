//! What has happened to a pipeline, in memory. `store` keeps it across restarts.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::event::Side;

const MAX_EVENTS: usize = 100;
const MAX_BATCHES: usize = 10;
const MAX_HOURS: usize = 14 * 24;
const HOUR_MS: i64 = 3_600_000;
/// Trouble that returns within this is the same trouble.
const SAME_EVENT_MS: i64 = 60_000;

/// Each list has its oldest first.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    pub events: VecDeque<Happening>,
    pub batches: VecDeque<Batch>,
    /// Only hours in which rows moved.
    pub hours: VecDeque<Hour>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Happening {
    pub at_ms: i64,
    pub kind: Kind,
    /// Set for a state, which lasts, and not for what happens in a moment.
    pub side: Option<Side>,
    pub text: String,
    pub seconds: u64,
    pub ongoing: bool,
    /// How often it came back in quick succession.
    pub times: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Start,
    Outage,
    Full,
    Pause,
    DeadLetters,
    Loss,
    Remark,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    pub at_ms: i64,
    pub rows: u64,
    pub wire_bytes: u64,
    pub took_ms: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Hour {
    pub at_ms: i64,
    pub received_rows: u64,
    pub inserted_rows: u64,
    pub dead_rows: u64,
}

impl Happening {
    /// Whether its text is `text`, but for the numbers in it.
    pub fn has_similar_text(&self, text: &str) -> bool {
        let is_kept = |character: &char| !character.is_ascii_digit();
        self.text
            .chars()
            .filter(is_kept)
            .eq(text.chars().filter(is_kept))
    }
}

impl History {
    pub fn record(&mut self, at_ms: i64, kind: Kind, side: Option<Side>, text: String) {
        let is_same = |event: &&mut Happening| {
            let quiet_ms =
                at_ms.saturating_sub(event.at_ms) as i128 - i128::from(event.seconds) * 1_000;
            (event.kind, event.side) == (kind, side)
                && (0..SAME_EVENT_MS.into()).contains(&quiet_ms)
                && (!matches!(kind, Kind::Loss | Kind::Remark) || event.text == text)
                && (kind != Kind::Pause || event.has_similar_text(&text))
        };
        let ongoing = side.is_some();
        match self.events.iter_mut().rev().find(is_same) {
            Some(event) => {
                event.seconds = at_ms.abs_diff(event.at_ms) / 1_000;
                (event.text, event.ongoing, event.times) =
                    (text, ongoing, event.times.saturating_add(1));
            }
            None => self.events.push_back(Happening {
                at_ms,
                kind,
                side,
                text,
                seconds: 0,
                ongoing,
                times: 1,
            }),
        }
        self.trim();
    }

    pub fn ongoing(&mut self, side: Side) -> Option<&mut Happening> {
        self.events
            .iter_mut()
            .rev()
            .find(|event| event.ongoing && event.side == Some(side))
    }

    pub fn batch(&mut self, batch: Batch) {
        self.batches.push_back(batch);
        self.trim();
    }

    pub fn hour(&mut self, now_ms: i64) -> &mut Hour {
        let at_ms = now_ms - now_ms.rem_euclid(HOUR_MS);
        if self.hours.back().is_none_or(|hour| hour.at_ms != at_ms) {
            self.hours.push_back(Hour {
                at_ms,
                ..Hour::default()
            });
            self.trim();
        }
        let newest = self.hours.len() - 1;
        &mut self.hours[newest]
    }

    /// Puts what was stored before what has happened since the start.
    pub fn follow(&mut self, earlier: History) {
        let recent = std::mem::replace(self, earlier);
        self.events.extend(recent.events);
        self.batches.extend(recent.batches);
        for hour in recent.hours {
            let total = self.hour(hour.at_ms);
            total.received_rows = total.received_rows.saturating_add(hour.received_rows);
            total.inserted_rows = total.inserted_rows.saturating_add(hour.inserted_rows);
            total.dead_rows = total.dead_rows.saturating_add(hour.dead_rows);
        }
        self.trim();
    }

    /// Forgets the older half of everything.
    pub fn halve(&mut self) {
        keep_last(self.events.len() / 2, &mut self.events);
        keep_last(self.batches.len() / 2, &mut self.batches);
        keep_last(self.hours.len() / 2, &mut self.hours);
    }

    /// Age is counted in recorded hours, so a clock that jumps erases nothing.
    fn trim(&mut self) {
        if self.hours.len() > MAX_HOURS {
            let forgotten = self.hours[0].at_ms;
            self.events.retain(|event| {
                event.ongoing || event.at_ms.div_euclid(HOUR_MS) != forgotten / HOUR_MS
            });
        }
        keep_last(MAX_HOURS, &mut self.hours);
        keep_last(MAX_BATCHES, &mut self.batches);
        while self.events.len() > MAX_EVENTS {
            self.events.remove(
                self.events
                    .iter()
                    .position(|event| !event.ongoing)
                    .unwrap_or(0),
            );
        }
    }
}

fn keep_last<T>(count: usize, list: &mut VecDeque<T>) {
    list.drain(..list.len().saturating_sub(count));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flapping_link_is_one_outage() {
        let mut history = History::default();
        for second in (0..600).step_by(5).chain([1_000]) {
            history.record(
                second * 1_000,
                Kind::Outage,
                Some(Side::Flusher),
                "reset".into(),
            );
            history.ongoing(Side::Flusher).unwrap().ongoing = false;
        }
        let outages: Vec<_> = history
            .events
            .iter()
            .map(|event| (event.times, event.seconds))
            .collect();
        assert_eq!(outages, [(120, 595), (1, 0)]);
    }

    #[test]
    fn a_year_leaves_two_weeks_and_the_pause_that_still_lasts() {
        let mut history = History::default();
        history.record(0, Kind::Pause, Some(Side::Flusher), "no table".into());
        for at_ms in (0..365 * 24).map(|hour| hour * HOUR_MS) {
            history.hour(at_ms).received_rows += 1;
            history.record(at_ms, Kind::Remark, None, "remark".into());
        }
        assert_eq!(
            (history.hours.len(), history.events.len()),
            (MAX_HOURS, MAX_EVENTS)
        );
        assert_eq!(history.events[0].kind, Kind::Pause);
    }

    #[test]
    fn a_restart_within_the_hour_adds_to_its_total() {
        let [mut stored, mut recent] = [History::default(), History::default()];
        stored.hour(10).received_rows = 3;
        recent.hour(20).received_rows = 4;
        recent.follow(stored);
        assert_eq!(
            recent.hours,
            [Hour {
                received_rows: 7,
                ..Hour::default()
            }]
        );
    }
}
