//! Making sure that a replica has caught up, and that the look which follows reaches that same
//! replica.

use super::connection::{Connection, Effort, Query};
use super::error::{Class, Error, Landed};
use super::gateway::Parameters;
use super::server::Session;
use super::settings::Profile;
use super::sql::identifier;
use super::statement::Statement;

const SESSION_NOT_FOUND: u32 = 372;
/// A timeout, an earlier sync that still waits, and a replica that has lost ZooKeeper.
const CANNOT_CATCH_UP: [u32; 4] = [159, 216, 242, 999];
/// How long the server waits for the other replicas. A dead one may hold a part for days.
const SYNC_SECONDS: &str = "1";
/// Behind a balancer, each try may reach another replica.
const TRIES_IN_SESSION: usize = 12;

pub fn catch_up(
    connection: &Connection,
    profile: &Profile,
    statement: &Statement,
) -> Result<Session, Error> {
    let session = Session(fastrand::u64(..));
    if statement.is_shared() {
        return Ok(session);
    }
    if !checks_sessions(connection, profile)? {
        return Err(unsure(
            connection,
            "is behind something that drops session_check",
        ));
    }
    let table = format!(
        "{}.{}",
        identifier(&statement.database),
        identifier(&statement.table)
    );
    match sync(connection, profile, &table, session) {
        Err(error)
            if error
                .code
                .is_some_and(|code| CANNOT_CATCH_UP.contains(&code)) =>
        {
            Err(unsure(
                connection,
                "has not caught up with the other replicas",
            ))
        }
        synced => synced.map(|()| session),
    }
}

/// Waits for the parts that other replicas have, but not for merges.
pub fn sync(
    connection: &Connection,
    profile: &Profile,
    table: &str,
    session: Session,
) -> Result<(), Error> {
    let mut parameters = profile.for_query_id();
    profile.set(&mut parameters, "receive_timeout", SYNC_SECONDS);
    parameters.push(("session_id".to_owned(), name(session)));
    // A sync that we give up on goes on waiting. Under one id, they cannot pile up.
    parameters.push((
        "query_id".to_owned(),
        format!("spool-sync-{:016x}", connection.id),
    ));
    let sql = format!("SYSTEM SYNC REPLICA {table} LIGHTWEIGHT");
    connection
        .run(Query::new(&sql, parameters, Effort::Light))
        .map(drop)
}

/// Whether a session that was made up is refused. If not, a look in a session may reach any
/// replica.
pub fn checks_sessions(connection: &Connection, profile: &Profile) -> Result<bool, Error> {
    let ask = || {
        let parameters = demand(profile.for_catalog(), Session(fastrand::u64(..)));
        match connection.run(Query::new("SELECT 1", parameters, Effort::Light)) {
            Err(error) if error.code == Some(SESSION_NOT_FOUND) => Ok(vec![Vec::new()]),
            answer => answer.map(|_| Vec::new()),
        }
    };
    Ok(connection
        .cached("session_check", ask)?
        .is_some_and(|refusals| !refusals.is_empty()))
}

/// Runs `ask` with `parameters`, on the server that knows `session`.
pub fn within<T>(
    connection: &Connection,
    (statement, session): (&Statement, Option<Session>),
    mut parameters: Parameters,
    ask: impl Fn(Parameters) -> Result<T, Error>,
) -> Result<T, Error> {
    let Some(session) = session else {
        return ask(parameters);
    };
    if statement.is_shared() {
        // In ClickHouse Cloud, this makes any replica's answer current.
        parameters.push(("select_sequential_consistency".to_owned(), "1".to_owned()));
        return ask(parameters);
    }
    for _ in 0..TRIES_IN_SESSION {
        match ask(demand(parameters.clone(), session)) {
            Err(error) if error.code == Some(SESSION_NOT_FOUND) => {}
            answer => return answer,
        }
    }
    Err(unsure(
        connection,
        "sends each look to another replica than the one that has caught up",
    ))
}

fn demand(mut parameters: Parameters, session: Session) -> Parameters {
    parameters.push(("session_id".to_owned(), name(session)));
    parameters.push(("session_check".to_owned(), "1".to_owned()));
    parameters
}

fn name(Session(number): Session) -> String {
    format!("spool-{number:016x}")
}

fn unsure(connection: &Connection, what: &str) -> Error {
    let message = format!("ClickHouse at {} {what}", connection.asked(None).url);
    let fix =
        "Bring every replica back, or drop one that is gone for good with SYSTEM DROP REPLICA.";
    Error {
        fix: Some(fix.to_owned()),
        ..Error::new(Class::Unsure, Landed::Nothing, message)
    }
}
