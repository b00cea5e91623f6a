//! Each kind of limit at a production rate. The rates are printed, and only the account is
//! asserted.

use std::time::{Duration, Instant};

use spool_rig::{Load, Telemetry, rounds};

use super::account::Account;
use super::cases::{Case, Size};
use crate::jetstream::wait_until_pulling;

const ROWS_PER_SECOND: u64 = 10_000;
const HELD_SECONDS: u64 = 3;
const SIZE: Size = Size {
    messages: HELD_SECONDS * ROWS_PER_SECOND,
    age: Duration::from_secs(HELD_SECONDS),
};

/// `SPOOL_TEST_ROUNDS` sets the seconds of load on each stream.
#[test]
#[ignore = "takes minutes, and wants a release binary in SPOOL_BIN and an idle machine"]
fn the_account_adds_up_at_ten_thousand_messages_a_second() {
    let mut plant = crate::plant();
    plant.daemon.unset("clickhouse.sink_batch");
    for case in Case::each_limit() {
        case.set_up(&mut plant, SIZE);
        plant.daemon.start();
        wait_until_pulling(&plant);

        let started = Instant::now();
        let tick = Duration::from_millis(1);
        let load = Load::with_tick(&plant.nats, Telemetry::run("a"), ROWS_PER_SECOND, tick);
        std::thread::sleep(Duration::from_secs(rounds(20)));
        let published = load.stop();
        let rate = published as f64 / started.elapsed().as_secs_f64();

        plant.wait_until_drained();
        let account = Account::wait_until_exact(&plant, case, published);
        println!("    {published} published at {rate:.0} a second: {account:?}");
    }
}
