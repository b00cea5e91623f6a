//! `spool init`: a first config, and a table for it.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

use super::starter::{self, Starter};
use super::{Outcome, Usage, preview, sample, say};
use crate::rows::{self, Guess};
use crate::{config, jetstream, status};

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
    /// Read the stream's last N messages, and write their decoding, a mapping and a typed table
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    sample: Option<u32>,
    /// Take only these subjects of the stream; may be given more than once
    #[arg(long, value_name = "PATTERN")]
    subject: Vec<String>,
}

pub fn run(args: &Args) -> anyhow::Result<Outcome> {
    let Args {
        config: path,
        stream,
        nats_url,
        clickhouse_url,
        database,
        table,
        dir,
        ..
    } = args;
    let starter = Starter {
        stream,
        subjects: &args.subject,
        nats_url,
        clickhouse_url,
        database,
        table,
        dir,
    };
    let parse = |text: &str| {
        let config = config::parse(text.as_bytes(), Path::new("."), &|_| None);
        config.map_err(|error| Usage(format!("these arguments make a bad config: {error}")))
    };
    let config = parse(&starter::config_text(&starter, &Guess::default()))?;
    let guess = match args.sample {
        Some(count) => guess_from_stream(&config.pipelines[0].nats, count as usize)?,
        None => Guess::default(),
    };
    let text = starter::config_text(&starter, &guess);
    parse(&text)?;
    let holds_login = nats_url.contains('@') || clickhouse_url.contains('@');
    match File::options()
        .write(true)
        .create_new(true)
        .mode(if holds_login { 0o600 } else { 0o666 })
        .open(path)
    {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!(
                "{} exists, and was left alone. Name another file with --config.",
                path.display()
            );
        }
        file => file
            .and_then(|mut file| file.write_all(text.as_bytes()))
            .with_context(|| format!("cannot write {}", path.display()))?,
    }
    for pipeline in &config.pipelines {
        status::print(starter::table_sql(
            &pipeline.clickhouse.database,
            &pipeline.clickhouse.table,
            &guess,
        ))?;
    }
    guess.notes.iter().for_each(|note| say(note));
    say(&format!(
        "Wrote {0}. Create the table with this SQL, then: spool check --config {0}",
        path.display()
    ));
    Ok(Outcome::Fine)
}

fn guess_from_stream(nats: &config::Nats, count: usize) -> anyhow::Result<Guess> {
    let messages =
        jetstream::connector(nats)().and_then(|mut link| sample::newest(&mut *link, nats, count));
    let messages =
        messages.map_err(|error| preview::with_fix(&error.message, error.fix.as_deref()))?;
    if messages.is_empty() {
        bail!(
            "stream {} has no message to go by. Publish some, or leave --sample out.",
            nats.stream
        );
    }
    Ok(rows::guess(&Vec::from_iter(
        messages
            .iter()
            .map(|message| (&*message.subject, &*message.payload)),
    )))
}
