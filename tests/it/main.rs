//! The `spool` binary against real servers. One test binary, with a module for each topic, links
//! once.

mod compatibility;
mod damage;
mod experiments;
mod fleet;
mod imports;
mod jetstream;
mod lifecycle;
mod manual;
mod monitoring;
mod plants;
mod power_cuts;
mod read_errors;
mod reload;
mod replay;
mod replicas;
mod room;
mod status;
mod systemd;
mod table;
mod thin_nats;

use std::path::PathBuf;

use spool_rig::{ClickHouse, Nats, NatsVersion, Plant};

/// The binary under test: the one just built, unless `SPOOL_BIN` names another.
fn spool() -> PathBuf {
    std::env::var_os("SPOOL_BIN").map_or_else(|| env!("CARGO_BIN_EXE_spool").into(), PathBuf::from)
}

fn plant() -> Plant {
    Plant::new(spool())
}

fn plant_on(version: NatsVersion) -> Plant {
    Plant::with(
        spool(),
        Nats::builder().version(version).start(),
        ClickHouse::started(),
    )
}

/// Makes three tests of each named `fn(NatsVersion)`, one for each version of nats-server.
macro_rules! on_each_nats_version {
    ($($story:ident),+ $(,)?) => {$(
        mod $story {
            use spool_rig::NatsVersion;

            #[test]
            fn nats_2_9() {
                super::$story(NatsVersion::V2_9);
            }

            #[test]
            fn nats_2_10() {
                super::$story(NatsVersion::V2_10);
            }

            #[test]
            fn nats_newest() {
                super::$story(NatsVersion::Newest);
            }
        }
    )+};
}
use on_each_nats_version;
