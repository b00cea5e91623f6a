//! The fleet as `spool fleet` prints it.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::view::Fleet;
use crate::status::{count, paint, printable};

/// Longer names push their own line to the right, and no other.
const NAME_CHARS: usize = 32;
const NEXT: &str = "Next:";

pub fn text(fleet: &Fleet, colour: bool) -> String {
    let longest = fleet
        .boxes
        .iter()
        .map(|member| printable(&member.name).chars().count())
        .max();
    let width = longest.unwrap_or(0).min(NAME_CHARS);
    let headline_width = fleet
        .boxes
        .iter()
        .map(|member| member.verdict.headline.chars().count())
        .fold(NEXT.len(), usize::max);
    let mut text = String::new();
    let mut troubled = BTreeMap::<_, u64>::new();
    for member in &fleet.boxes {
        let verdict = &member.verdict;
        let name = paint(colour, "1", &format!("{:width$}", printable(&member.name)));
        let headline = paint(
            colour,
            verdict.tone.style(),
            &format!("{:headline_width$}", verdict.headline),
        );
        let _ = writeln!(text, "{name}  {headline} {}", printable(&verdict.detail));
        if let Some(worst) = member.problems.first() {
            *troubled.entry(*worst).or_default() += 1;
            for step in &verdict.next {
                let _ = writeln!(
                    text,
                    "{:width$}  {} {}",
                    "",
                    paint(colour, "2", &format!("{NEXT:>headline_width$}")),
                    printable(step)
                );
            }
        }
    }
    let fine = fleet.boxes.len() as u64 - troubled.values().sum::<u64>();
    let kinds = troubled
        .iter()
        .map(|(problem, boxes)| format!("{}: {boxes}", problem.headline().trim_end_matches('.')));
    let summary = Vec::from_iter(kinds.chain([format!("Fine: {fine}")])).join(". ");
    let boxes = if fleet.boxes.len() == 1 {
        count(1, "box")
    } else {
        format!("{} boxes", fleet.boxes.len())
    };
    let place = if troubled.is_empty() {
        ""
    } else {
        " Take each next step on the box that it is for."
    };
    format!("{text}\n{boxes}. {summary}.{place}")
}
