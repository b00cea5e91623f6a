//! The history in sled is for people: no row depends on it.

use std::fs;
use std::path::Path;

use spool_rig::{Daemon, Fault, wait_until};

use super::{Site, wait_for_status};
use crate::plant;

fn overwrite(path: &Path, byte: &mut dyn FnMut() -> u8) {
    if path.is_dir() {
        fs::read_dir(path)
            .unwrap()
            .for_each(|child| overwrite(&child.unwrap().path(), byte));
    } else {
        let length = fs::metadata(path).unwrap().len().max(4_096);
        fs::write(path, (0..length).map(|_| byte()).collect::<Vec<_>>()).unwrap();
    }
}

fn remembers_an_outage(daemon: &Daemon) -> bool {
    daemon
        .run(&["inspect"])
        .expect_code(0)
        .stdout
        .contains("ClickHouse outage")
}

#[test]
fn a_store_that_is_deleted_zeroed_or_noise_costs_only_the_history() {
    let mut plant = plant();
    let proxy = plant.proxy();
    let history = plant.daemon.dir().join("history");
    let store = history.join("sled");
    let mut random = fastrand::Rng::with_seed(6);
    plant
        .daemon
        .set("clickhouse.sink_batch.sink_batch_interval_ms", 50)
        .start();

    for (harm, round) in ["none", "deleted", "zeroed", "noise", "a file", "none"]
        .into_iter()
        .zip(1..)
    {
        proxy.set(Fault::Refuse);
        plant.publish(600);
        plant.wait_until_acknowledged();
        wait_for_status(&plant.daemon, "/state", "cut_off");
        plant.daemon.stop();
        assert!(
            remembers_an_outage(&plant.daemon),
            "the store works, before harm {round}"
        );

        match harm {
            "deleted" => fs::remove_dir_all(&history).unwrap(),
            "zeroed" => overwrite(&history, &mut || 0),
            "noise" => overwrite(&history, &mut || random.u8(..)),
            "a file" => fs::remove_dir_all(&store)
                .and_then(|()| fs::write(&store, "x"))
                .unwrap(),
            _ => {}
        }
        assert_eq!(remembers_an_outage(&plant.daemon), harm == "none", "{harm}");
        assert_eq!(plant.daemon.inspect()["backlog_rows"], 600, "{harm}");
        proxy.set(Fault::Pass);
        plant.daemon.start();

        plant.wait_for_exactly(600 * round);
        match harm {
            "none" => wait_until("the daemon shows what was stored", || {
                remembers_an_outage(&plant.daemon)
            }),
            "noise" => wait_until("the store is set aside", || history.join("broken").exists()),
            _ => {}
        }
    }
}

#[test]
fn a_strangers_files_in_a_folder_named_history_are_left_alone() {
    let mut site = Site::new();
    let history = site.daemon.dir().join("history");
    fs::create_dir_all(&history).unwrap();
    fs::write(history.join("2025.csv"), vec![b'x'; 1 << 20]).unwrap();
    site.daemon.set("spool.max_size", "16MiB").start();
    site.publish(1);
    site.daemon.stop();
    assert_eq!(
        fs::metadata(history.join("2025.csv")).unwrap().len(),
        1 << 20
    );
}
