//! Each call to the disk fails in turn. On a work queue and with no other fault, so that nothing
//! can make up for a mistake.

use std::path::Path;
use std::time::Duration;

use spool_wal::Reader;
use spool_wal::simulation::{Fault, ReadFault};

use crate::flusher::Snapshot;
use crate::intake::Missed;
use crate::read_retry::SEGMENT_PATIENCE;
use crate::simulation::faults::Mishap;
use crate::simulation::oracle;
use crate::simulation::setup::ROOMY;
use crate::simulation::stage::DIR;
use crate::simulation::world::World;

/// Calls `attempt` with 1, 2, 3 and so on, until there were fewer calls than that.
#[track_caller]
fn in_turn(what: &str, attempt: impl Fn(u64) -> Option<Result<(), String>>) {
    let mut nth = 1;
    while let Some(verdict) = attempt(nth) {
        assert_eq!(verdict, Ok(()), "call {nth}: {what}");
        nth += 1;
    }
    assert!(nth > 20, "only {nth} calls were made: {what}");
}

#[test]
fn any_disk_call_may_fail() {
    for is_in_recovery in [false, true] {
        for fault in [Fault::Once, Fault::Lasting, Fault::Crash] {
            let what = format!("{fault:?}, in recovery: {is_in_recovery}");
            in_turn(&what, |nth| fail_call(nth, fault, is_in_recovery));
        }
    }
}

fn fail_call(nth: u64, fault: Fault, is_in_recovery: bool) -> Option<Result<(), String>> {
    let mut world = World::plain(0, |_| {});
    if is_in_recovery {
        world.work(10);
        world.cut_power();
    }
    world.stage.disk.fail(nth, fault);
    world.work(if is_in_recovery { 6 } else { 16 });
    if world.stage.disk.struck().is_none() && world.crashes == 0 {
        return None;
    }
    // What the page cache showed, but the disk never had, goes now.
    world.stage.disk.mend();
    world.work(4);
    world.cut_power();
    Some(world.verdict())
}

#[test]
fn any_read_may_fail_once_or_for_a_few_seconds() {
    for fault in [
        ReadFault::Once,
        ReadFault::Page,
        ReadFault::File,
        ReadFault::Disk,
    ] {
        fail_each_read(fault, Duration::from_secs(3));
    }
}

/// Long enough for pages of segments to be set aside, and for the log to go on without them.
#[test]
fn any_read_may_fail_for_longer_than_spool_waits() {
    for fault in [ReadFault::Page, ReadFault::File, ReadFault::Disk] {
        fail_each_read(fault, 3 * SEGMENT_PATIENCE);
    }
}

fn fail_each_read(fault: ReadFault, time: Duration) {
    for is_in_recovery in [false, true] {
        let what = format!("{fault:?} for {time:?}, in recovery: {is_in_recovery}");
        in_turn(&what, |nth| fail_read(nth, fault, time, is_in_recovery));
    }
}

/// There are delivered rows, dead letters that are retried, and a backlog that the checkpoint does
/// not name.
fn fail_read(
    nth: u64,
    fault: ReadFault,
    time: Duration,
    is_in_recovery: bool,
) -> Option<Result<(), String>> {
    let mut world = World::plain(0, |setup| {
        (setup.segments, setup.segment_bytes) = (ROOMY, 3 * 4096);
        (setup.mix.bad, setup.batch_rows) = (10, Some(20));
    });
    world.deliver(40);
    world.spool(200);
    if is_in_recovery {
        world.cut_power();
    }
    world.stage.disk.fail_read(nth, fault);
    for round in 0..20 {
        world.work(1);
        if round == 10 {
            world.strike(Mishap::RetryDead);
        }
    }
    if world.stage.disk.is_read_fault_armed() {
        return None;
    }
    for _ in 0..12 {
        world.publish(2);
        world.tick(time / 12, 3, 6);
    }
    world.cut_power();
    Some(
        world
            .calm()
            .and_then(|()| oracle::judge(&world))
            .and_then(|()| is_account_whole(&world)),
    )
}

/// The oracle would accept a loss or a double that is reported. Here there must be none, and no
/// count forgotten.
fn is_account_whole(world: &World) -> Result<(), String> {
    let (disk, dir) = (world.stage.disk.flawless(), Path::new(DIR));
    let facts = Snapshot::read(disk.clone(), dir).unwrap().facts().unwrap();
    let missed = Missed::read(&mut Reader::new(disk, dir)).unwrap();
    let published = world.nats().messages.len() as u64;
    let stored = world.clickhouse().destinations()[0].tables[0].len() as u64;
    let is_whole = (facts.received_rows, facts.delivered_rows, facts.dead_rows)
        == (published, stored, published - stored)
        && facts.lost_rows + missed.expired_rows + missed.possibly_expired_rows == 0;
    if is_whole {
        Ok(())
    } else {
        Err(format!(
            "{published} published, {stored} stored: {facts:?}, {missed:?}"
        ))
    }
}
