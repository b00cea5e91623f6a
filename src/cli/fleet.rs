//! `spool fleet`.

use std::net::SocketAddr;

use anyhow::{Context, bail};
use tokio::net::TcpListener;

use super::target::ConfigFile;
use super::{Outcome, Usage, say};
use crate::fleet::{self, Fleet, StatusTable};
use crate::{config, status};

const USUAL_TABLE: &str = "spool_status";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    file: ConfigFile,
    /// Print JSON
    #[arg(long, group = "action")]
    json: bool,
    /// Serve a page and /metrics, by default on 127.0.0.1:9465
    #[arg(long, value_name = "ADDRESS", group = "action", num_args = 0..=1, default_missing_value = "9465", value_parser = address)]
    listen: Option<SocketAddr>,
    /// Print the SQL that creates the table for reports
    #[arg(long, group = "action")]
    sql: bool,
    /// Stop showing a retired box. It is back if it reports again
    #[arg(long, value_name = "BOX", group = "action")]
    forget: Option<String>,
    /// Only the boxes with this label. It may be given more than once
    #[arg(long, value_name = "NAME=VALUE", value_parser = label, conflicts_with_all = ["listen", "sql", "forget"])]
    label: Vec<(String, String)>,
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let address = config::parse_listen(text).ok().flatten();
    address
        .ok_or_else(|| "write a port, or an IP address and a port, such as 127.0.0.1:9465".into())
}

fn label(text: &str) -> Result<(String, String), String> {
    let (name, value) = text
        .split_once('=')
        .ok_or("write NAME=VALUE, such as plant=leeds")?;
    Ok((name.trim().to_owned(), value.trim().to_owned()))
}

pub fn run(args: &Args) -> anyhow::Result<Outcome> {
    if args.sql {
        return print_sql(&args.file);
    }
    let path = args.file.path();
    let Some(server) = config::load_status_table(&path)? else {
        bail!(Usage(format!(
            "{} has no fleet.table. Name the table that the boxes report to.",
            path.display()
        )));
    };
    let runtime = super::runtime()?;
    let table = StatusTable::new(&server, runtime.handle().clone());
    if let Some(address) = args.listen {
        let listener = runtime.block_on(TcpListener::bind(address));
        let listener = listener
            .with_context(|| format!("cannot listen on {address}; give --listen another port"))?;
        say(&format!(
            "the fleet's page and metrics are at http://{}/",
            listener.local_addr()?
        ));
        runtime.block_on(fleet::serve(table, listener));
        return Ok(Outcome::Fine);
    }

    let mut fleet = Fleet::read(&table)?;
    if let Some(name) = &args.forget {
        return forget(&table, &fleet, name);
    }
    let has_reports = !fleet.boxes.is_empty();
    fleet.boxes.retain(|member| {
        args.label
            .iter()
            .all(|(name, value)| member.may_have_label(name, value))
    });
    if args.json {
        status::print_json(&fleet)?;
    } else if !fleet.boxes.is_empty() {
        status::print(fleet::text(&fleet, status::wants_colour()))?;
    } else if has_reports {
        status::print("No box has those labels.")?;
    } else {
        status::print(status::printable(&format!(
            "No box reports to {}. Set fleet.table on each box.",
            table.name()
        )))?;
    }
    // A mistyped label must not keep a scheduled check green.
    Ok(Outcome::wrong_if(
        fleet.boxes.is_empty() || fleet.needs_a_person(),
    ))
}

fn print_sql(file: &ConfigFile) -> anyhow::Result<Outcome> {
    let has_config = file.config.is_some() || file.path().exists();
    let server = if has_config {
        config::load_status_table(&file.path())?
    } else {
        None
    };
    let (database, table) = server
        .map(|server| (server.database, server.table))
        .unwrap_or_else(|| {
            say(&format!(
                "no fleet.table is set, so this is for default.{USUAL_TABLE}"
            ));
            ("default".into(), USUAL_TABLE.into())
        });
    status::print(fleet::create_sql(&database, &table))?;
    Ok(Outcome::Fine)
}

fn forget(table: &StatusTable, fleet: &Fleet, name: &str) -> anyhow::Result<Outcome> {
    let Some(member) = fleet.boxes.iter().find(|member| member.name == name) else {
        bail!("no box is called {name:?}, so nothing was forgotten. `spool fleet` lists them.");
    };
    table.forget(name)?;
    status::print(status::printable(&format!("{name} is forgotten")))?;
    if !member.silent {
        say("It still reports, so it will be back. Stop its daemon, or remove its fleet.table.");
    }
    Ok(Outcome::Fine)
}
