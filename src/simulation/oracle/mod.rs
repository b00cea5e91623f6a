//! The promise, message by message: each that we acknowledged or that NATS had for us is in the
//! table once. One that is missing or doubled is excused only if a report of spool's own covers
//! that message, and something happened to that message that allows it.

mod absences;
mod doubles;
mod matching;

use std::collections::BTreeSet;
use std::path::Path;

use spool_wal::{Reader, Sequence};

use super::operator::dead_letters;
use super::stage::DIR;
use super::world::World;
use crate::facts::Facts;
use crate::flusher::Snapshot;
use crate::intake::Missed;

macro_rules! require {
    ($holds:expr, $($breach:tt)*) => {
        let holds: bool = $holds;
        if !holds {
            return Err(format!($($breach)*));
        }
    };
}
use require;

/// What the files tell an operator at the end.
struct Account {
    facts: Facts,
    missed: Missed,
    /// By id.
    dead: BTreeSet<usize>,
    unconfirmed: BTreeSet<usize>,
    /// Dead letters that are listed without their payloads.
    evicted: Vec<Sequence>,
}

impl Account {
    fn read(world: &World) -> spool_wal::Result<Self> {
        let (disk, dir) = (world.stage.disk.flawless(), Path::new(DIR));
        let snapshot = Snapshot::read(disk.clone(), dir)?;
        Ok(Self {
            facts: snapshot.facts()?,
            missed: Missed::read(&mut Reader::new(disk, dir))?,
            dead: dead_letters(&snapshot)?.into_iter().collect(),
            evicted: snapshot.evicted_letters()?,
            unconfirmed: world
                .witness
                .heard()
                .unconfirmed(&snapshot.ledger)
                .collect(),
        })
    }
}

pub fn judge(world: &World) -> Result<(), String> {
    let account = Account::read(world).map_err(|error| error.to_string())?;
    world.stage.tell(format_args!(
        "{:?}\n{:?}\ndead: {:?}",
        account.facts, account.missed, account.dead
    ));
    require!(
        account.facts.backlog_rows == 0,
        "{} rows still wait",
        account.facts.backlog_rows
    );
    require!(
        account.facts.unread_rows == 0,
        "{} rows are still unread",
        account.facts.unread_rows
    );
    if let Some(token) = world.clickhouse().needless_resend {
        return Err(format!(
            "{token} was sent again after its 200, with nothing to cast doubt on it"
        ));
    }
    absences::judge_reports(world, &account)?;
    let destinations = world.clickhouse().destinations();
    for destination in &destinations {
        absences::judge(world, &account, destination)?;
        destination
            .tables
            .iter()
            .try_for_each(|rows| doubles::judge(world, rows))?;
    }
    Ok(())
}
