//! Messages that are in one table more than once. Each copy after the first needs an excuse of its
//! own.

use std::collections::BTreeMap;

use super::{matching, require};
use crate::clickhouse::Level;
use crate::simulation::clickhouse::StoredRow;
use crate::simulation::world::World;

/// `rows` are in the order of their commits.
pub fn judge(world: &World, rows: &[StoredRow]) -> Result<(), String> {
    let (nats, heard) = (world.nats(), world.witness.heard());
    let strangers = Vec::from_iter(
        rows.iter()
            .map(|row| row.id)
            .filter(|id| !nats.messages[*id].is_ours),
    );
    require!(
        strangers.is_empty(),
        "rows from beyond the subject filter: {strangers:?}"
    );

    let mut earlier = BTreeMap::<usize, Vec<&StoredRow>>::new();
    let (mut ids, mut claims) = (Vec::new(), Vec::new());
    for row in rows {
        let copies = earlier.entry(row.id).or_default();
        // The level that was promised for this very insert says that a retry may land again once
        // the table has forgotten its token. The model stores a token twice only then.
        let is_forgotten_retry =
            row.level < Level::ExactlyOnce && copies.iter().any(|copy| copy.token == row.token);
        if !copies.is_empty() && !is_forgotten_retry {
            let could_have_looked = copies
                .iter()
                .any(|copy| copy.level.min(row.level) == Level::ExactlyOnce);
            let sequence = nats.messages[row.id].sequence;
            let reports = heard.possibly_doubled.iter().enumerate();
            let covering = reports
                .filter(|(_, (_, sequences))| sequences.contains(&sequence) && !could_have_looked);
            claims.push(Vec::from_iter(covering.map(|(index, _)| index)));
            ids.push(row.id);
        }
        copies.push(row);
    }
    let room = Vec::from_iter(heard.possibly_doubled.iter().map(|(rows, _)| *rows));
    let reports = matching::assign(&claims, &room);
    let unexcused = Vec::from_iter(
        ids.iter()
            .zip(reports)
            .filter(|(_, report)| report.is_none())
            .map(|(id, _)| id),
    );
    require!(
        unexcused.is_empty(),
        "doubled, and in no report that the level allows: {unexcused:?}"
    );
    Ok(())
}
