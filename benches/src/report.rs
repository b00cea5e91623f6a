//! Medians with their spread, targets, and Markdown tables.

use std::fmt;

pub const MIB: f64 = (1 << 20) as f64;

/// One figure from each round.
#[derive(Clone, Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn one(value: f64) -> Self {
        Self(vec![value])
    }

    pub fn push(&mut self, value: f64) {
        self.0.push(value);
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let place = (sorted.len() - 1) as f64 * share;
        f64::midpoint(
            sorted[place.floor() as usize],
            sorted[place.ceil() as usize],
        )
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    pub fn max(&self) -> f64 {
        self.quantile(1.0)
    }

    /// Round by round, so that a slow spell of the machine falls on both sides.
    pub fn against(&self, other: &Self, compare: impl Fn(f64, f64) -> f64) -> Self {
        self.0
            .iter()
            .zip(&other.0)
            .map(|(&ours, &theirs)| compare(ours, theirs))
            .collect()
    }

    pub fn over(&self, other: &Self) -> Self {
        self.against(other, |ours, theirs| ours / theirs)
    }

    /// The median, and in brackets the least and the most.
    pub fn show(&self, unit: &str) -> String {
        let median = format!("{} {unit}", figure(self.median()))
            .trim_end()
            .to_owned();
        match self.0.len() {
            1 => median,
            _ => format!(
                "{median} ({}–{})",
                figure(self.quantile(0.0)),
                figure(self.max())
            ),
        }
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        Self(values.into_iter().collect())
    }
}

/// With about as many digits as can be trusted.
pub fn figure(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        10_000.0.. => format!("{:.0}k", value / 1000.0),
        100.0.. => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        0.1.. => format!("{value:.2}"),
        _ => format!("{value:.3}"),
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    /// The row only explains another.
    None,
}

impl Target {
    fn judge(self, value: f64) -> String {
        let (sign, bound, holds) = match self {
            Self::AtLeast(bound) => ('≥', bound, value >= bound),
            Self::AtMost(bound) => ('≤', bound, value <= bound),
            Self::None => return String::new(),
        };
        format!("{sign} {bound}: {}", if holds { "holds" } else { "MISSED" })
    }
}

pub struct Report {
    rows: Vec<Vec<String>>,
}

impl Report {
    pub fn new(heads: &[&str]) -> Self {
        Self {
            rows: vec![heads.iter().map(|&head| head.to_owned()).collect()],
        }
    }

    /// Also shows the row at once, on standard error.
    pub fn row(&mut self, cells: &[&dyn fmt::Display]) {
        let cells: Vec<_> = cells.iter().map(ToString::to_string).collect();
        eprintln!("  {}", cells.join(" | "));
        self.rows.push(cells);
    }

    /// Our rate beside a ceiling's, both in `unit`.
    pub fn ratio(
        &mut self,
        name: &str,
        ours: &Samples,
        beside: (&str, &Samples),
        unit: &str,
        target: Target,
    ) {
        let (ratio, ceiling) = (
            ours.over(beside.1),
            format!("{}: {}", beside.0, beside.1.show("")),
        );
        self.row(&[
            &name,
            &ours.show(unit),
            &ceiling,
            &ratio.show(""),
            &target.judge(ratio.median()),
        ]);
    }

    pub fn value(&mut self, name: &str, value: &Samples, unit: &str, target: Target) {
        self.derived(name, ("", ""), value, unit, target);
    }

    /// A result, with the two figures that it comes from.
    pub fn derived(
        &mut self,
        name: &str,
        from: (&str, &str),
        value: &Samples,
        unit: &str,
        target: Target,
    ) {
        self.row(&[
            &name,
            &from.0,
            &from.1,
            &value.show(unit),
            &target.judge(value.median()),
        ]);
    }

    pub fn print(&self) {
        let [heads, _, ..] = &self.rows[..] else {
            return;
        };
        let width = |column: usize| {
            self.rows
                .iter()
                .map(|row| row[column].chars().count())
                .max()
        };
        let widths: Vec<_> = (0..heads.len()).filter_map(width).collect();
        let rule: Vec<_> = widths.iter().map(|&width| "-".repeat(width)).collect();
        println!();
        for row in [heads, &rule].into_iter().chain(&self.rows[1..]) {
            let cells: Vec<_> = row
                .iter()
                .zip(&widths)
                .map(|(cell, &width)| format!("{cell:width$}"))
                .collect();
            println!("| {} |", cells.join(" | "));
        }
    }
}
