//! What the map records for rows that have just been delivered.

use super::context::Context;
use super::extent::{ONE_ROW, Rules};
use super::map::Change;
use super::state::{Receipt, Timer};
use super::stretch::Stretch;
use crate::facts::Doubt;

/// Rows that are sent within this part of `retain` are audited together.
const RECEIPTS_IN_RETAIN: u32 = 4;

/// With no `retain` there is no audit, and rows settle at once.
pub fn sent(context: &Context, stretch: Stretch, receipt: Receipt) -> Change {
    if context.settings.retain.is_zero() {
        return Change::Settle(Some(stretch));
    }
    Change::Send(Some(stretch), receipt)
}

/// For rows that were sent just now.
pub fn timer(context: &Context) -> Timer {
    let (now, retain) = (context.clock.now(), context.settings.retain);
    Timer {
        sent_at: now,
        next_look: now + retain,
        open_until: now + retain / RECEIPTS_IN_RETAIN,
    }
}

/// See [`Plan::unsure_rows`](super::plan::Plan::unsure_rows).
pub fn doubt_for(rules: &Rules) -> Doubt {
    if rules.numbering() == ONE_ROW {
        Doubt::PayloadOnly
    } else {
        Doubt::Forgotten
    }
}
