//! A real ClickHouse, and counts taken from its tables.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::ensure;
use serde_json::Value;
use tempfile::TempDir;

use crate::telemetry::TABLE;
use crate::{Port, Process, ZooKeeper, http, scratch_dir, servers, wait_until_ok};

/// The rig has a user of its own, so that a test can restrict `default`.
const USERS: &str = "<clickhouse>
    <profiles><default/><rig/></profiles>
    <quotas><default/></quotas>
    <users>
        <default><password/><profile>default</profile></default>
        <rig><password/><profile>rig</profile><access_management>1</access_management></rig>
    </users>
</clickhouse>";

/// Few threads, since many servers run at once. Tables demand 25 or more merge slots.
const SMALL_POOLS: &str = "
    <background_pool_size>2</background_pool_size>
    <background_merges_mutations_concurrency_ratio>16</background_merges_mutations_concurrency_ratio>
    <background_schedule_pool_size>4</background_schedule_pool_size>
    <background_common_pool_size>2</background_common_pool_size>
    <background_move_pool_size>1</background_move_pool_size>
    <background_fetches_pool_size>1</background_fetches_pool_size>
    <background_buffer_flush_schedule_pool_size>1</background_buffer_flush_schedule_pool_size>
    <background_distributed_schedule_pool_size>1</background_distributed_schedule_pool_size>";

const RUN: &str = "JSONExtractString(raw, 'metadata', 'run')";
const SEQUENCE: &str = "JSONExtractUInt(raw, 'metadata', 'sequence')";

/// Rows of [`Telemetry`](crate::Telemetry), and how many of them differ in run or sequence.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Count {
    pub rows: u64,
    pub distinct: u64,
}

impl Count {
    pub fn exactly(rows: u64) -> Count {
        Count {
            rows,
            distinct: rows,
        }
    }
}

#[derive(Default)]
pub struct ClickHouseBuilder {
    config: String,
    users: String,
    dir: Option<PathBuf>,
    zookeeper_port: Option<u16>,
}

impl ClickHouseBuilder {
    /// Adds elements to the server's config. `{tcp_port}` stands for its own native port.
    pub fn config(mut self, xml: &str) -> Self {
        self.config += xml;
        self
    }

    /// Merges `<users>`, `<profiles>` or `<quotas>` elements into the defaults.
    pub fn users(mut self, xml: &str) -> Self {
        self.users += xml;
        self
    }

    /// Keeps the data here. The config and the log stay elsewhere, out of reach of a power cut.
    pub fn dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.dir = Some(dir.into());
        self
    }

    /// Makes it a replica. Its macro `{replica}` is a name of its own.
    pub fn replica(mut self, zookeeper: &ZooKeeper) -> Self {
        self.zookeeper_port = Some(zookeeper.port().number());
        self
    }

    pub fn start(mut self) -> ClickHouse {
        let (home, http, tcp) = (scratch_dir("clickhouse"), Port::claim(), Port::claim());
        let interserver = self.zookeeper_port.map(|zookeeper_port| {
            let interserver = Port::claim();
            self.config += &replica_config(zookeeper_port, &interserver);
            interserver
        });
        let data = self.dir.unwrap_or_else(|| home.path().join("data"));
        let users = home.path().join("users.xml");
        let config = format!(
            "<clickhouse>
                <path>{}/</path>
                <listen_host>127.0.0.1</listen_host>
                <http_port>{}</http_port>
                <tcp_port>{}</tcp_port>
                <user_directories><users_xml><path>{}</path></users_xml></user_directories>
                {}{SMALL_POOLS}
            </clickhouse>",
            data.display(),
            http.number(),
            tcp.number(),
            users.display(),
            self.config.replace("{tcp_port}", &tcp.number().to_string()),
        );
        fs::write(home.path().join("config.xml"), config).expect("write the config");
        fs::write(users, USERS).expect("write the users");
        fs::create_dir(home.path().join("users.d")).expect("make users.d");

        let mut server = ClickHouse {
            process: Process::new("ClickHouse"),
            data,
            http,
            tcp,
            interserver,
            home,
        };
        server.set_users(&self.users);
        server.start();
        server
    }
}

fn replica_config(zookeeper_port: u16, interserver: &Port) -> String {
    let port = interserver.number();
    let serving = match servers::has_clickhouse_server() {
        true => format!(
            "<interserver_http_host>127.0.0.1</interserver_http_host>
             <interserver_listen_host>127.0.0.1</interserver_listen_host>
             <interserver_http_port>{port}</interserver_http_port>"
        ),
        // The library serves parts on its one HTTP port, in the place of this handler. Only
        // replicas have that agent.
        false => "<http_handlers>
                <rule>
                    <headers><User-Agent>regex:ClickHouse/.*</User-Agent></headers>
                    <handler><type>replicas_status</type></handler>
                </rule>
                <defaults/>
            </http_handlers>"
            .to_owned(),
    };
    // Every copy of the library has the same UUID, so they would end each other's sessions under
    // one path.
    format!(
        "{serving}<macros><replica>r{port}</replica></macros>
        <zookeeper>
            <node><host>127.0.0.1</host><port>{zookeeper_port}</port></node>
            <sessions_path>/clickhouse/sessions-{port}</sessions_path>
        </zookeeper>"
    )
}

pub struct ClickHouse {
    process: Process,
    data: PathBuf,
    http: Port,
    tcp: Port,
    /// For a replica.
    interserver: Option<Port>,
    home: TempDir,
}

impl ClickHouse {
    pub fn builder() -> ClickHouseBuilder {
        ClickHouseBuilder::default()
    }

    /// A running server with no tables.
    pub fn started() -> ClickHouse {
        ClickHouse::builder().start()
    }

    /// Starts it again with the same ports and data, and waits until it answers.
    #[track_caller]
    pub fn start(&mut self) {
        fs::create_dir_all(&self.data).expect("make the data directory");
        let mut command = servers::clickhouse();
        command.arg(format!(
            "--config-file={}",
            self.home.path().join("config.xml").display()
        ));
        command.current_dir(self.home.path());
        command.envs(
            self.interserver
                .as_ref()
                .map(|_| ("REPLICA_PORT", self.http.number().to_string())),
        );
        self.process.start(command);
        self.process.wait_until_ready(|| self.http.is_listening());
        wait_until_ok("ClickHouse answers", || self.try_query("SELECT 1"));
    }

    /// SIGTERM. The library build does not catch it, so an insert in flight is cut short.
    #[track_caller]
    pub fn stop(&mut self) {
        self.process.stop();
    }

    pub fn kill(&mut self) {
        self.process.kill();
    }

    #[track_caller]
    pub fn restart(&mut self) {
        self.stop();
        self.start();
    }

    /// Replaces what [`ClickHouseBuilder::users`] gave. A running server is restarted, because the
    /// library build reads its users only once and has no `GRANT` or `CREATE USER`.
    #[track_caller]
    pub fn set_users(&mut self, xml: &str) {
        let file = self.home.path().join("users.d/test.xml");
        fs::write(file, format!("<clickhouse>{xml}</clickhouse>")).expect("write the users");
        if self.process.is_running() {
            self.restart();
        }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.http)
    }

    pub fn http_port(&self) -> &Port {
        &self.http
    }

    pub fn tcp_port(&self) -> &Port {
        &self.tcp
    }

    pub fn process(&mut self) -> &mut Process {
        &mut self.process
    }

    /// Runs one statement with every right. Returns tab-separated text, less the last newline.
    pub fn try_query(&self, sql: &str) -> anyhow::Result<String> {
        let url = format!("{}/?user=rig&wait_end_of_query=1", self.url());
        let response = http::send(http::CLIENT.post(url).body(sql.to_owned()))?;
        ensure!(response.status == 200, "{}", response.body);
        Ok(response
            .body
            .strip_suffix('\n')
            .unwrap_or(&response.body)
            .to_owned())
    }

    #[track_caller]
    pub fn query(&self, sql: &str) -> String {
        match self.try_query(sql) {
            Ok(text) => text,
            Err(error) => panic!("{sql}\nfailed: {error:#}"),
        }
    }

    #[track_caller]
    pub fn number(&self, sql: &str) -> u64 {
        let text = self.query(sql);
        text.parse()
            .unwrap_or_else(|_| panic!("{sql}\ngave {text:?}, not a number"))
    }

    /// Each row as a JSON object.
    #[track_caller]
    pub fn rows(&self, sql: &str) -> Vec<Value> {
        let format = "FORMAT JSONEachRow SETTINGS output_format_json_quote_64bit_integers = 0";
        let text = self.query(&format!("{sql} {format}"));
        text.lines()
            .map(|line| serde_json::from_str(line).expect("ClickHouse writes JSON"))
            .collect()
    }

    /// The exact bytes in the column `raw` of `table`, sorted.
    #[track_caller]
    pub fn payloads(&self, table: &str) -> Vec<Vec<u8>> {
        let byte =
            |hex: &[u8]| u8::from_str_radix(&String::from_utf8_lossy(hex), 16).expect("hex digits");
        // The prefix keeps an empty payload from looking like no row.
        let text = self.query(&format!(
            "SELECT concat('0x', hex(raw)) FROM {table} ORDER BY raw"
        ));
        text.lines()
            .map(|line| line.as_bytes()[2..].chunks(2).map(byte).collect())
            .collect()
    }

    /// Counts the telemetry in `opex.telemetry`.
    #[track_caller]
    pub fn count(&self) -> Count {
        self.count_in(TABLE)
    }

    #[track_caller]
    pub fn count_in(&self, table: &str) -> Count {
        self.count_by_run(table)
            .values()
            .fold(Count::default(), |sum, run| Count {
                rows: sum.rows + run.rows,
                distinct: sum.distinct + run.distinct,
            })
    }

    #[track_caller]
    pub fn count_by_run(&self, table: &str) -> BTreeMap<String, Count> {
        let sql = format!(
            "SELECT {RUN} AS run, count() n, uniqExact({SEQUENCE}) d FROM {table} GROUP BY run"
        );
        let entry = |row: &Value| {
            let count = Count {
                rows: row["n"].as_u64()?,
                distinct: row["d"].as_u64()?,
            };
            Some((row["run"].as_str()?.to_owned(), count))
        };
        self.rows(&sql)
            .iter()
            .map(|row| entry(row).expect("a label and two counts"))
            .collect()
    }

    /// Waits until `opex.telemetry` has `rows` rows, and demands that they are all distinct.
    #[track_caller]
    pub fn wait_for_exactly(&self, rows: u64) {
        self.wait_for_exactly_in(TABLE, rows);
    }

    #[track_caller]
    pub fn wait_for_exactly_in(&self, table: &str, rows: u64) {
        self.wait_for_rows(table, rows);
        let count = self.count_in(table);
        assert_eq!(
            count,
            Count::exactly(rows),
            "in {table}, by run: {:?}",
            self.count_by_run(table)
        );
    }

    /// Waits until `table` has at least `rows` rows, of any kind.
    #[track_caller]
    pub fn wait_for_rows(&self, table: &str, rows: u64) {
        wait_until_ok(&format!("{table} has {rows} rows"), || {
            let stored: u64 = self
                .try_query(&format!("SELECT count() FROM {table}"))?
                .parse()?;
            ensure!(stored >= rows, "it has {stored}");
            Ok(())
        });
    }
}
