//! Which server we talk to, whether it is there, and what it has last said of itself and of the
//! table.

use std::time::{Duration, Instant};

use super::state::ServerRun;
use crate::clickhouse::{Class, Error, Server, Session, Statement, Table};
use crate::clock::Clock;

/// How long a busy box goes by its last pulse, and how often an idle one pings.
const PULSE_INTERVAL: Duration = Duration::from_mins(1);
/// After so long with no request, a restart may have gone unnoticed.
const LONGEST_SILENCE: Duration = Duration::from_secs(12);
/// Grants and row policies are no part of the fingerprint.
const DESCRIBE_INTERVAL: Duration = Duration::from_mins(10);
/// A sync that fails has held everything up for a second, so it is not tried again at once.
const SYNC_RETRY: Duration = Duration::from_secs(6);
/// Behind a balancer, the next pulse may reach the server that is wanted.
const PULSES_FOR_A_HOST: usize = 8;
const MAX_KNOWN_RUNS: usize = 16;

pub struct Link {
    servers: Vec<Box<dyn Server + Send>>,
    current: usize,
    clock: Clock,
    beat: Option<Beat>,
    /// A request has failed since the last pulse.
    needs_pulse: bool,
    last_request: Instant,
    table: Option<(Table, Instant)>,
    known_runs: Vec<ServerRun>,
    /// Since it was last asked, something has happened after which rows are worth looking for.
    has_hint: bool,
    failed_sync: Option<(Instant, Error)>,
}

struct Beat {
    server: usize,
    run: ServerRun,
    fingerprint: u64,
    asked: Instant,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    /// Rows are about to be sent, or are not yet settled.
    Busy,
    Idle,
}

impl Link {
    pub fn new(servers: Vec<Box<dyn Server + Send>>, clock: &Clock) -> Self {
        Self {
            servers,
            current: 0,
            clock: clock.clone(),
            beat: None,
            needs_pulse: true,
            last_request: clock.now(),
            table: None,
            known_runs: Vec::new(),
            has_hint: false,
            failed_sync: None,
        }
    }

    pub fn is_disabled(&self) -> bool {
        self.servers.is_empty()
    }

    pub fn server(&self) -> &dyn Server {
        &*self.servers[self.current]
    }

    pub fn lists(&self, url: &str) -> bool {
        self.servers.iter().any(|server| server.url() == url)
    }

    pub fn has_other_servers(&self) -> bool {
        self.servers.len() > 1
    }

    /// Whether the last pulse was answered.
    pub fn is_answering(&self) -> bool {
        self.beat.is_some()
    }

    /// The next request is a pulse, to the next server of the list.
    pub fn note_failure(&mut self, error: &Error) {
        (self.needs_pulse, self.has_hint) = (true, true);
        if error.class == Class::Operator || self.has_other_servers() {
            self.table = None;
        }
        self.current = (self.current + 1) % self.servers.len().max(1);
    }

    /// Goes on with the server at `url`.
    pub fn turn_to(&mut self, url: &str) -> Result<(), Error> {
        self.current = self
            .servers
            .iter()
            .position(|server| server.url() == url)
            .unwrap_or(self.current);
        self.refresh()
    }

    pub fn note_insert(&mut self) {
        self.last_request = self.clock.now();
    }

    /// The next [`Self::watch`] reads it again.
    pub fn forget_table(&mut self) {
        self.table = None;
    }

    pub fn take_hint(&mut self) -> bool {
        std::mem::take(&mut self.has_hint)
    }

    /// Keeps what is known fresh enough, with as few requests as that takes.
    pub fn watch(&mut self, activity: Activity) -> Result<(), Error> {
        let silence = self.clock.since(self.last_request);
        let is_old = self
            .beat
            .as_ref()
            .is_none_or(|beat| self.clock.since(beat.asked) >= PULSE_INTERVAL);
        let is_due = activity == Activity::Busy && (is_old || silence >= LONGEST_SILENCE);
        if is_due || self.needs_pulse || self.table.is_none() {
            return self.refresh();
        }
        if silence >= PULSE_INTERVAL {
            self.server().ping()?;
            self.last_request = self.clock.now();
        }
        Ok(())
    }

    /// Takes the pulse now, and reads the table again if that has changed.
    pub fn refresh(&mut self) -> Result<(), Error> {
        self.pulse()?;
        if self
            .table
            .as_ref()
            .is_none_or(|(_, read)| self.clock.since(*read) >= DESCRIBE_INTERVAL)
        {
            self.table = None;
            self.table = Some((self.server().describe()?, self.clock.now()));
        }
        Ok(())
    }

    fn pulse(&mut self) -> Result<(), Error> {
        let (before, asked) = (self.beat.take(), self.clock.now());
        self.needs_pulse = true;
        let pulse = self.server().pulse()?;
        let mut run = ServerRun {
            host: pulse.host,
            started_at: pulse.started_at,
        };
        let before = before.filter(|before| before.server == self.current);
        if let Some(before) = before.as_ref().filter(|before| before.run.host == run.host) {
            // It was up at the last pulse already, whatever has happened to its clock since.
            if pulse.uptime_seconds > self.clock.since(before.asked).as_secs() + 1 {
                run.started_at = before.run.started_at;
            }
        }
        let known = self.known_runs.iter().find(|known| known.is(&run)).cloned();
        if known.is_none() || before.is_none_or(|before| before.fingerprint != pulse.fingerprint) {
            self.table = None;
        }
        if known.is_none() {
            self.has_hint = true;
            self.known_runs.truncate(MAX_KNOWN_RUNS - 1);
            self.known_runs.insert(0, run.clone());
        }
        let run = known.unwrap_or(run);
        self.beat = Some(Beat {
            server: self.current,
            run,
            fingerprint: pulse.fingerprint,
            asked,
        });
        (self.needs_pulse, self.last_request) = (false, self.clock.now());
        Ok(())
    }

    /// As of the last pulse.
    pub fn run(&self) -> Option<&ServerRun> {
        self.beat.as_ref().map(|beat| &beat.run)
    }

    pub fn fingerprint(&self) -> Option<u64> {
        self.beat.as_ref().map(|beat| beat.fingerprint)
    }

    /// Whether `run` has not ended. Call it just after [`Self::refresh`].
    pub fn is_still_running(&self, run: Option<&ServerRun>) -> Result<bool, Error> {
        let Some((run, now)) = run.zip(self.run()) else {
            return Ok(false);
        };
        let mut now = now.clone();
        for _ in 0..PULSES_FOR_A_HOST {
            if now.host == run.host || self.has_other_servers() {
                break;
            }
            let pulse = self.server().pulse()?;
            now = ServerRun {
                host: pulse.host,
                started_at: pulse.started_at,
            };
        }
        Ok(now.is(run))
    }

    /// See [`Server::catch_up`].
    pub fn catch_up(&mut self, statement: &Statement) -> Result<Session, Error> {
        if let Some((_, error)) = self
            .failed_sync
            .as_ref()
            .filter(|(at, _)| self.clock.since(*at) < SYNC_RETRY)
        {
            return Err(error.clone());
        }
        let session = self.server().catch_up(statement);
        let lag = session
            .as_ref()
            .err()
            .filter(|error| error.class == Class::Unsure);
        self.failed_sync = lag.map(|error| (self.clock.now(), error.clone()));
        session
    }

    /// The table as it was last read.
    pub fn table(&self) -> Option<&Table> {
        self.table.as_ref().map(|(table, _)| table)
    }
}
