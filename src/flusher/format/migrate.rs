//! From version 1's marks and lists to the maps. It reads and writes nothing, so a crash finds
//! either version whole.

use std::ops::Range;

use spool_wal::{Identity, Offset, Sequence};

use super::v1;
use crate::clickhouse::Statement;
use crate::event::LossCause;
use crate::facts::Doubt;
use crate::flusher::dead::Sent;
use crate::flusher::extent::Origin;
use crate::flusher::keys::Keys;
use crate::flusher::ledger::{Book, Ledger, SeenTable, Totals};
use crate::flusher::map::{Change, Save};
use crate::flusher::plan::{Plan, Purpose, TokenUse};
use crate::flusher::state::{Hole, Proof, Receipt, ServerRun};
use crate::flusher::stretch::{Edge, Stretch};

/// `None` if it contradicts itself.
pub fn ledger(mut old: v1::Ledger) -> Option<Ledger> {
    let mut ledger = Ledger::default();
    let plan = old.plan.take().map(|plan| migrate_plan(plan, &old));
    for hole in &old.holes {
        add_hole(&mut ledger, hole, &old);
    }
    if let Some(plan) = plan {
        add_plan(&mut ledger, plan?);
    }
    for stretch in old.trail.iter().chain(&old.dropped) {
        add_stretch(&mut ledger, stretch, &old);
    }
    fill(&mut ledger, Book::Log, 0..old.delivered.0, |keys| {
        delivered(keys, None, &old)
    });
    fill(
        &mut ledger,
        Book::Letters,
        0..old.dead.settled.min(old.dead.delivered).0,
        |_| Change::Settle(None),
    );
    let by_identity = old.table.as_ref().is_some_and(|table| table.by_identity);
    fill(&mut ledger, Book::Letters, 0..old.dead.delivered.0, |_| {
        Change::Send(None, receipt(by_identity, &old))
    });
    ledger.doubt_until(Book::Log, old.forgotten_until.0);

    let v1::Ledger {
        filtered_rows,
        lost_rows,
        discarded_rows,
        possibly_doubled_rows,
        losses,
        ..
    } = old;
    ledger.totals = Totals {
        filtered_rows,
        lost_rows,
        discarded_rows,
        possibly_doubled_rows,
        cleared_doubles: 0,
        losses,
    };
    ledger.table = old.table.map(
        |v1::Table {
             name, home, level, ..
         }| SeenTable { name, home, level },
    );
    (ledger.tail, ledger.letters_tail, ledger.retry_until) =
        (old.tail, old.dead.tail, old.dead.retry_until);
    (
        ledger.hides_rows,
        ledger.last_repair,
        ledger.log_limit_bytes,
    ) = (old.hides_rows, old.last_repair, old.log_limit_bytes);
    ledger.take_unsaved();
    Some(ledger)
}

/// Applies `change` to each part of `keys` that no run has yet.
fn fill(ledger: &mut Ledger, book: Book, keys: Range<u64>, change: impl Fn(&Range<u64>) -> Change) {
    let free = ledger
        .map(book)
        .waiting(keys.end)
        .map(|free| free.start.max(keys.start)..free.end);
    for free in Vec::from_iter(free.filter(|free| !free.is_empty())) {
        ledger.change(book, free.clone(), change(&free));
    }
}

fn server_run(old: &v1::Ledger) -> Option<ServerRun> {
    old.server_start
        .clone()
        .map(|(host, started_at)| ServerRun { host, started_at })
}

/// Version 1 kept no digests, so its unsettled rows are looked for one by one.
fn receipt(by_identity: bool, old: &v1::Ledger) -> Receipt {
    Receipt {
        home: old
            .table
            .as_ref()
            .map(|table| table.home.clone())
            .unwrap_or_default(),
        server_run: server_run(old),
        fingerprint: None,
        proof: if by_identity {
            Proof::Rows
        } else {
            Proof::ServerRun
        },
        is_unanswered: false,
        failing_ms: 0,
        elsewhere: None,
        timer: None,
    }
}

/// What becomes of `keys`, which lie on one side of the settled mark.
fn delivered(keys: &Range<u64>, stretch: Option<Stretch>, old: &v1::Ledger) -> Change {
    let unconfirmed = old.unconfirmed.clone().unwrap_or_default();
    match unconfirmed.end.min(Offset(keys.end)) - unconfirmed.start.max(Offset(keys.start)) {
        rows @ 1.. => Change::Unconfirm(stretch, Doubt::Restarted, rows),
        _ if keys.start < old.settled.offset.0 => Change::Settle(stretch),
        _ => {
            let by_identity = stretch.as_ref().is_some_and(|stretch| stretch.by_identity);
            Change::Send(stretch, receipt(by_identity, old))
        }
    }
}

fn migrate_stretch(old: &v1::Stretch) -> Stretch {
    Stretch {
        source: old.source.clone(),
        left: Edge::inside(old.first),
        right: Edge::inside(old.last),
        rules: old.rules.clone(),
        by_identity: old.sent == Sent::WithIdentity,
        ..Stretch::default()
    }
}

fn add_stretch(ledger: &mut Ledger, old_stretch: &v1::Stretch, old: &v1::Ledger) {
    let (mut stretch, mut keys) = (
        migrate_stretch(old_stretch),
        old_stretch.offsets.start.0..old_stretch.offsets.end.0,
    );
    if old_stretch.sent == Sent::Never {
        return fill(ledger, Book::Log, keys, |_| {
            Change::Lose(Some(stretch.clone()), LossCause::DropOldest)
        });
    }
    let v1::Mark {
        offset: Offset(mark),
        after,
    } = old.settled;
    if keys.start < mark && mark < keys.end {
        let settled = Stretch {
            right: Edge::inside(after),
            ..stretch.clone()
        };
        add_parts(ledger, keys.start..mark, settled, old);
        (keys.start, stretch.left) = (mark, Edge::outside(after));
    }
    add_parts(ledger, keys, stretch, old);
}

/// Version 1's trail runs on through its holes, whose edges tell where the parts between them end.
fn add_parts(ledger: &mut Ledger, keys: Range<u64>, whole: Stretch, old: &v1::Ledger) {
    let holes = Vec::from_iter(ledger.map(Book::Log).holes().map(|(run, _)| run.clone()));
    fill(ledger, Book::Log, keys.clone(), |part| {
        let mut stretch = whole.clone();
        for (hole, edges) in holes
            .iter()
            .filter_map(|hole| Some((&hole.keys, hole.stretch.as_ref()?)))
        {
            if hole.end == part.start && keys.start < part.start {
                stretch.left = edges.right.flipped();
            } else if hole.start == part.end && part.end < keys.end {
                stretch.right = edges.left.flipped();
            }
        }
        delivered(part, Some(stretch), old)
    });
}

fn add_hole(ledger: &mut Ledger, old_hole: &v1::Hole, old: &v1::Ledger) {
    let v1::Hole {
        offsets,
        rows,
        dead_rows,
        extent,
        tried,
    } = old_hole;
    let around = old
        .trail
        .iter()
        .find(|stretch| stretch.offsets.contains(&offsets.start));
    let mut stretch = around.map(migrate_stretch).unwrap_or_default();
    stretch.rules = extent.rules.clone();
    if let Origin::Stream {
        source,
        left,
        right,
    } = &extent.origin
    {
        let is_left_known = Sequence(0) < left.sequence && left.sequence < right.sequence;
        stretch.source = source.clone();
        stretch.left = if is_left_known {
            Edge::outside(*left)
        } else {
            Edge::bound(source.start)
        };
        stretch.right = Edge {
            identity: *right,
            is_inside: right.sequence.0 < extent.keys.end,
        };
    }
    let (book, keys) = match extent.origin {
        Origin::DeadLetters => (Book::Letters, extent.keys.clone()),
        _ => (Book::Log, offsets.start.0..offsets.end.0),
    };
    let has_given_rows = rows.saturating_add(*dead_rows) < keys.end.saturating_sub(keys.start);
    let hole = Hole {
        rows: *rows,
        dead_rows: *dead_rows,
        rest: matches!(extent.origin, Origin::Stream { .. }).then(|| extent.clone()),
        sequences: stretch.sequences(),
        is_doubted: tried.is_some(),
        filtered_rows: 0,
        unsure_rows: 0,
        receipt: has_given_rows.then(|| receipt(stretch.by_identity, old)),
    };
    fill(ledger, book, keys, |_| {
        Change::Damage(Some(stretch.clone()), hole.clone())
    });
}

/// It keeps its token, its statement and its rows, and so is finished as it was stored.
fn migrate_plan(plan: v1::Plan, old: &v1::Ledger) -> Option<Plan> {
    let purpose = match plan.purpose {
        v1::Purpose::Backlog => Purpose::Backlog,
        v1::Purpose::Restore => Purpose::Restore(old.holes.first()?.offsets.start),
        v1::Purpose::Retry => Purpose::Retry,
        v1::Purpose::Repair => Purpose::Repair,
    };
    let v1::Statement {
        database,
        table,
        home,
        sql,
        fields,
        level,
        by_identity,
        payload_column,
        feeds_views,
        replicated,
        tiebreaker,
    } = plan.statement;
    let highest = old
        .trail
        .iter()
        .map(|stretch| stretch.last)
        .fold(old.tail.last, Identity::max);
    Some(Plan {
        id: plan.token,
        purpose,
        extent: plan.extent,
        sequences: Sequence(1)..highest.sequence + 1,
        set_aside: plan.set_aside,
        stored: plan.found,
        doubted: Keys::default(),
        may_be_renumbered: false,
        resent: Keys::default(),
        reported: Keys::default(),
        further_copies: 0,
        unsure_rows: 0,
        token: plan.token,
        token_use: TokenUse::Open,
        cut: plan.cut,
        server: plan.server,
        steady_fingerprint: None,
        fingerprint: None,
        home: home.clone(),
        server_run: server_run(old),
        by_identity,
        is_unanswered: false,
        is_stuck: old.is_paused_on_plan,
        statement: Statement {
            database,
            table,
            home,
            sql,
            fields,
            conversion: String::new(),
            level,
            by_identity,
            payload_column,
            feeds_views,
            replicated,
            tiebreaker,
            spool_id: 0,
        },
    })
}

fn add_plan(ledger: &mut Ledger, plan: Plan) {
    let book = match plan.purpose {
        Purpose::Backlog => Book::Log,
        Purpose::Retry => Book::Letters,
        Purpose::Restore(_) | Purpose::Repair => return ledger.put_plan(plan, Save::Later),
    };
    let keys = plan.extent.keys.clone();
    let has_hole = ledger
        .map(book)
        .holes()
        .any(|(hole, _)| hole.keys.start < keys.end && keys.start < hole.keys.end);
    if has_hole {
        // A plan whose rows are damaged is given up, and what is left of them is looked for.
        return ledger.doubt_until(book, keys.end);
    }
    fill(ledger, book, keys, |_| Change::Plan(None));
    ledger.put_plan(plan, Save::Later);
}
