//! A replicated table on two real servers. It needs ZooKeeper: run `scripts/test-replicas`.

mod lag;
mod storm;

use std::time::Duration;

use spool_rig::telemetry::{IDENTITY_COLUMNS, TABLE, table_sql};
use spool_rig::{
    Balancer, ClickHouse, Count, Nats, Plant, Proxy, ZooKeeper, json, wait_for, wait_until_ok,
};

/// The plant's own server is the first replica.
struct Site {
    plant: Plant,
    second: ClickHouse,
    zookeeper: ZooKeeper,
    balancer: Balancer,
    /// Before each replica, and before the balancer.
    proxies: [Proxy; 3],
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Route {
    List,
    Balancer,
}

impl Site {
    /// The daemon waits to be started.
    fn new(route: Route, retain: Duration) -> Site {
        let zookeeper = ZooKeeper::started();
        let table = table_sql(TABLE, &IDENTITY_COLUMNS)
            .replace(
                "= MergeTree",
                "= ReplicatedMergeTree('/tables/telemetry', '{replica}')",
            )
            .replace("non_replicated", "replicated");
        let [first, second] = [(); 2].map(|()| {
            let replica = ClickHouse::builder().replica(&zookeeper).start();
            replica.query("CREATE DATABASE opex");
            replica.query(&table);
            replica
        });
        let balancer = Balancer::before(&[&first, &second]);
        let proxies = [
            Proxy::before(&first),
            Proxy::before(&second),
            Proxy::to(balancer.port()),
        ];
        let mut plant = Plant::with(crate::spool(), Nats::started(), first);
        let urls = match route {
            Route::List => json!([proxies[0].url(), proxies[1].url()]),
            Route::Balancer => json!(proxies[2].url()),
        };
        plant
            .daemon
            .set("clickhouse.url", urls)
            .set("spool.retain", format!("{}s", retain.as_secs()));
        plant
            .daemon
            .set("clickhouse.sink_batch.sink_batch_interval_ms", 250);
        Site {
            plant,
            second,
            zookeeper,
            balancer,
            proxies,
        }
    }

    fn replica(&mut self, index: usize) -> &mut ClickHouse {
        if index == 0 {
            &mut self.plant.clickhouse
        } else {
            &mut self.second
        }
    }

    /// Leaves the second replica without the next `rows`, which the first takes.
    fn deliver_to_first_alone(&mut self, rows: u64) {
        let before = self.plant.clickhouse.count().rows;
        self.second.wait_for_rows(TABLE, before);
        self.second.query(&format!("SYSTEM STOP FETCHES {TABLE}"));
        self.balancer.route_to(&[&self.plant.clickhouse]);
        self.plant.publish(rows);
        self.plant.wait_for_exactly(before + rows);
    }

    /// Waits until the audit has seen every row, and demands that it has raised no alarm.
    #[track_caller]
    fn wait_until_settled(&self) {
        self.plant.wait_until_acknowledged();
        wait_until_ok("every row has settled", || {
            let status = self.plant.daemon.inspect();
            let open = ["backlog_rows", "unsettled_rows"].map(|field| status[field].as_u64());
            if open == [Some(0); 2] {
                Ok(())
            } else {
                Err(format!("{status:#}"))
            }
        });
        let status = self.plant.daemon.inspect();
        for field in [
            "unconfirmed_rows",
            "lost_rows",
            "dead_rows",
            "possibly_doubled_rows",
        ] {
            assert_eq!(status[field], 0, "{field}\n{}", self.plant.daemon.log());
        }
        assert_eq!(status["guarantee"], "exactly-once");
    }

    #[track_caller]
    fn expect_once_on_both(&self, rows: u64) {
        self.wait_until_settled();
        for replica in [&self.plant.clickhouse, &self.second] {
            wait_for("the replica's rows", Count::exactly(rows), || {
                replica.count()
            });
        }
    }
}
