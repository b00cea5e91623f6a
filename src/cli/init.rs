//! `spool init`: a first config, and a table for it.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

use super::starter::{self, Starter};
use super::{Outcome, Usage, say};
use crate::{config, status};

#[derive(clap::Args)]
pub struct Args {
    /// The file to write. One that exists is never replaced
    #[arg(short, long, value_name = "FILE", default_value = "spool.yaml")]
    config: PathBuf,
    /// The JetStream stream to read
    #[arg(long, value_name = "NAME", default_value = Starter::default().stream)]
    stream: String,
    /// Where NATS listens
    #[arg(long, value_name = "URL", default_value = Starter::default().nats_url)]
    nats_url: String,
    /// Where ClickHouse listens for HTTP
    #[arg(long, value_name = "URL", default_value = Starter::default().clickhouse_url)]
    clickhouse_url: String,
    /// The table's database
    #[arg(long, value_name = "NAME", default_value = Starter::default().database)]
    database: String,
    /// The table to fill
    #[arg(long, value_name = "NAME", default_value = Starter::default().table)]
    table: String,
    /// Where the spool is kept
    #[arg(long, value_name = "DIR", default_value = Starter::default().dir)]
    dir: String,
}

pub fn run(args: &Args) -> anyhow::Result<Outcome> {
    let Args { config: path, stream, nats_url, clickhouse_url, database, table, dir } = args;
    let text = starter::config_text(&Starter { stream, nats_url, clickhouse_url, database, table, dir });
    let config = config::parse(text.as_bytes(), Path::new("."), &|_| None)
        .map_err(|error| Usage(format!("these arguments make a bad config: {error}")))?;
    let holds_login = nats_url.contains('@') || clickhouse_url.contains('@');
    match File::options()
        .write(true)
        .create_new(true)
        .mode(if holds_login { 0o600 } else { 0o666 })
        .open(path)
    {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{} exists, and was left alone. Name another file with --config.", path.display());
        }
        file => file
            .and_then(|mut file| file.write_all(text.as_bytes()))
            .with_context(|| format!("cannot write {}", path.display()))?,
    }
    for pipeline in &config.pipelines {
        status::print(starter::table_sql(&pipeline.clickhouse.database, &pipeline.clickhouse.table))?;
    }
    say(&format!(
        "Wrote {0}. Create the table with this SQL, then: spool check --config {0}",
        path.display()
    ));
    Ok(Outcome::Fine)
}
