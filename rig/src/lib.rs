//! Real servers and faults for the tests, the demo and the benchmarks.
//!
//! Every call blocks, and panics with an explanation when it cannot do its job, so that a test
//! reads as a story:
//!
//! ```text
//! let mut plant = Plant::new(spool_binary);
//! plant.daemon.set("spool.max_size", "16MiB").start();
//! plant.clickhouse.stop();
//! plant.publish(1_500);
//! plant.wait_until_acknowledged();
//! plant.daemon.kill();
//! plant.clickhouse.start();
//! plant.daemon.start();
//! plant.wait_for_exactly(1_500);
//! ```
//!
//! `scripts/get-servers` fetches the servers. They listen on loopback only, and end when their
//! value is dropped or this process dies. A panic prints the tail of each one's log.

mod accounts;
mod balancer;
mod certificates;
mod clickhouse;
mod daemon;
mod disk;
mod http;
mod nats;
mod nginx;
mod operator;
mod plant;
mod port;
mod process;
mod proxy;
mod read_fault;
pub mod servers;
pub mod telemetry;
mod tunnel;
mod wait;
mod zookeeper;

use std::sync::LazyLock;

pub use async_nats;
pub use nkeys;
pub use serde_json::{Value, json};

pub use balancer::Balancer;
pub use certificates::{Authority, Certificate};
pub use clickhouse::{ClickHouse, ClickHouseBuilder, Count};
pub use daemon::{Daemon, Output};
pub use disk::{ScratchDisk, copy_directory, directory_bytes};
pub use http::Response;
pub use nats::{Message, Nats, NatsBuilder, NatsClient, NatsVersion, Watch};
pub use nginx::Nginx;
pub use operator::Operator;
pub use plant::Plant;
pub use port::Port;
pub use process::Process;
pub use proxy::{Answer, Fault, Proxy, Traffic};
pub use read_fault::ReadFault;
pub use telemetry::{Load, Telemetry};
pub use tunnel::Tunnel;
pub use wait::{patience, wait_for, wait_until, wait_until_ok};
pub use zookeeper::ZooKeeper;

static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime
        .worker_threads(2)
        .enable_all()
        .build()
        .expect("cannot start a tokio runtime")
});

/// Runs `future` on the rig's runtime, for a test that needs an async client of its own.
pub fn block_on<F: Future>(future: F) -> F::Output {
    RUNTIME.block_on(future)
}

/// How many kills or cuts a test makes: `usual`, unless `SPOOL_TEST_ROUNDS` says otherwise.
pub fn rounds(usual: u64) -> u64 {
    std::env::var("SPOOL_TEST_ROUNDS").map_or(usual, |text| {
        text.parse().expect("SPOOL_TEST_ROUNDS must be a number")
    })
}

fn scratch_dir(name: &str) -> tempfile::TempDir {
    tempfile::TempDir::with_prefix(format!("spool-rig-{name}-"))
        .expect("cannot make a temporary directory")
}
