//! The last hour of a pipeline, for the charts and for when the disk will be full or the backlog
//! gone.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::facts::Facts;

const MAX_SAMPLES: usize = 240;
const LONGEST_STEP_SECONDS: u64 = 16;
/// Over less than this, one group would decide the rate.
const SHORTEST_RISE: Duration = Duration::from_secs(3);
/// A link's speed changes, so what it did before this is not counted.
const LONGEST_FALL: Duration = Duration::from_mins(10);

/// Totals rather than rates, so that any sample can be left out.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Sample {
    /// Since the daemon started.
    pub uptime_ms: u64,
    pub received_rows: u64,
    pub delivered_rows: u64,
    pub backlog_rows: u64,
    #[serde(skip)]
    backlog_bytes: u64,
}

impl Sample {
    pub fn of(facts: &Facts) -> Self {
        let Facts {
            received_rows,
            delivered_rows,
            backlog_rows,
            backlog_bytes,
            ..
        } = *facts;
        Self {
            uptime_ms: 0,
            received_rows,
            delivered_rows,
            backlog_rows,
            backlog_bytes,
        }
    }
}

/// Begins with a sample a second, and grows coarser until it spans an hour.
#[derive(Default)]
pub struct Trend {
    pub samples: VecDeque<Sample>,
    halvings: u32,
}

impl Trend {
    pub fn is_due(&self, uptime: Duration) -> bool {
        let step = Duration::from_secs(1 << self.halvings);
        self.samples
            .back()
            .is_none_or(|last| uptime >= Duration::from_millis(last.uptime_ms) + step)
    }

    pub fn push(&mut self, sample: Sample, uptime: Duration) {
        if self.samples.len() == MAX_SAMPLES {
            if 1 << self.halvings < LONGEST_STEP_SECONDS {
                self.samples = self.samples.iter().copied().step_by(2).collect();
                self.halvings += 1;
            } else {
                self.samples.pop_front();
            }
        }
        self.samples.push_back(Sample {
            uptime_ms: uptime.as_millis() as u64,
            ..sample
        });
    }

    /// Payload bytes a second since the backlog was last at its lowest, if it has grown since.
    pub fn growth(&self, backlog_bytes: u64, uptime: Duration) -> Option<f64> {
        let lowest = self
            .samples
            .iter()
            .rev()
            .min_by_key(|sample| sample.backlog_bytes)?;
        let rise = uptime.saturating_sub(Duration::from_millis(lowest.uptime_ms));
        let grown = backlog_bytes.saturating_sub(lowest.backlog_bytes);
        (grown > 0 && rise >= SHORTEST_RISE).then(|| grown as f64 / rise.as_secs_f64())
    }

    /// How long `backlog_rows` will last, at the pace since the backlog was last at its highest.
    pub fn seconds_to_empty(&self, backlog_rows: u64, uptime: Duration) -> Option<u64> {
        let age = |sample: &Sample| uptime.saturating_sub(Duration::from_millis(sample.uptime_ms));
        let recent = self
            .samples
            .iter()
            .filter(|sample| age(sample) <= LONGEST_FALL);
        let highest = recent.max_by_key(|sample| sample.backlog_rows)?;
        let fallen_rows = highest.backlog_rows.saturating_sub(backlog_rows);
        if fallen_rows == 0 || backlog_rows == 0 || age(highest) < SHORTEST_RISE {
            return None;
        }
        Some((age(highest).as_secs_f64() * backlog_rows as f64 / fallen_rows as f64).ceil() as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(seconds: u64, backlog_bytes: impl Fn(u64) -> u64) -> Trend {
        let mut trend = Trend::default();
        for uptime in (0..seconds).map(Duration::from_secs) {
            if trend.is_due(uptime) {
                trend.push(
                    Sample {
                        backlog_bytes: backlog_bytes(uptime.as_secs()),
                        ..Sample::default()
                    },
                    uptime,
                );
            }
        }
        trend
    }

    #[test]
    fn a_day_leaves_about_an_hour_of_samples() {
        let samples = run(86_400, |_| 0).samples;
        let minutes = (samples[samples.len() - 1].uptime_ms - samples[0].uptime_ms) / 60_000;
        assert_eq!((samples.len(), minutes), (MAX_SAMPLES, 63));
    }

    #[test]
    fn the_time_to_empty_counts_from_the_end_of_the_outage() {
        let mut trend = Trend::default();
        for (second, backlog_rows) in [(0, 0), (50, 1_000), (100, 1_000), (110, 900)] {
            trend.push(
                Sample {
                    backlog_rows,
                    ..Sample::default()
                },
                Duration::from_secs(second),
            );
        }
        assert_eq!(
            trend.seconds_to_empty(800, Duration::from_secs(120)),
            Some(80)
        );
        assert_eq!(
            trend.seconds_to_empty(1_100, Duration::from_secs(120)),
            None
        );
    }

    #[test]
    fn growth_counts_from_the_start_of_the_outage() {
        let outage = run(200, |second| second.saturating_sub(150) * 1_000);
        assert_eq!(
            outage.growth(50_000, Duration::from_secs(200)),
            Some(1_000.0)
        );
        let draining = run(200, |second| 1_000 - second);
        assert_eq!(draining.growth(800, Duration::from_secs(200)), None);
    }
}
