//! Which server we talk to, whether it is there, and whether it has restarted.

use std::time::{Duration, Instant};

use crate::clickhouse::{Error, Pulse, Server, Table, Token};
use crate::clock::Clock;

pub struct Link {
    servers: Vec<Box<dyn Server + Send>>,
    current: usize,
    beat: Option<Beat>,
    /// A call has failed since the last pulse.
    is_shaken: bool,
    table: Option<(Table, Instant)>,
    news: News,
}

struct Beat {
    server: usize,
    pulse: Pulse,
    asked: Instant,
    answered: Instant,
}

/// What pulses have shown since they were last asked.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum News {
    #[default]
    None,
    /// Uptime comes in whole seconds, and the server is too young to tell.
    MayHaveRestarted,
    /// Or it is another replica now.
    Restarted,
}

impl Link {
    pub fn new(servers: Vec<Box<dyn Server + Send>>) -> Self {
        Self { servers, current: 0, beat: None, is_shaken: true, table: None, news: News::None }
    }

    pub fn is_disabled(&self) -> bool {
        self.servers.is_empty()
    }

    pub fn server(&self) -> &dyn Server {
        &*self.servers[self.current]
    }

    /// Call it before a token in doubt is forgotten, or a later look may overtake its insert.
    /// A command that runs with no server cannot ask.
    pub fn ensure_ended(&self, token: Token) -> Result<(), Error> {
        self.servers.get(self.current).map_or(Ok(()), |server| server.ensure_ended(token))
    }

    pub fn lists(&self, url: &str) -> bool {
        self.servers.iter().any(|server| server.url() == url)
    }

    /// After a failure nothing is believed: the next call is a cheap probe, on the next replica if `move_on`.
    pub fn shake(&mut self, move_on: bool) {
        (self.is_shaken, self.table) = (true, None);
        self.current = (self.current + usize::from(move_on)) % self.servers.len().max(1);
    }

    /// The last pulse, and when it was asked for.
    pub fn last_pulse(&self) -> Option<(&Pulse, Instant)> {
        self.beat.as_ref().map(|beat| (&beat.pulse, beat.asked))
    }

    /// Takes the server's pulse, unless the last one is younger than `interval`.
    pub fn pulse(&mut self, clock: &Clock, interval: Duration) -> Result<(), Error> {
        if !self.is_shaken && self.beat.as_ref().is_some_and(|beat| clock.since(beat.answered) < interval) {
            return Ok(());
        }
        let asked = clock.now();
        let beat = Beat { server: self.current, pulse: self.server().pulse()?, asked, answered: clock.now() };
        if let Some(before) = &self.beat {
            self.news = self.news.max(compare(before, &beat));
        }
        (self.beat, self.is_shaken) = (Some(beat), false);
        Ok(())
    }

    pub fn news(&self) -> News {
        self.news
    }

    pub fn take_news(&mut self) -> News {
        std::mem::take(&mut self.news)
    }

    /// Reads the table again, unless that was done within `interval`. Returns whether it did.
    pub fn describe(&mut self, clock: &Clock, interval: Duration) -> Result<bool, Error> {
        let is_stale = self.table.as_ref().is_none_or(|(_, read)| clock.since(*read) >= interval);
        if is_stale {
            self.table = Some((self.server().describe()?, clock.now()));
        }
        Ok(is_stale)
    }

    /// The next step reads it again.
    pub fn forget_table(&mut self) {
        self.table = None;
    }

    pub fn table(&self) -> Option<&Table> {
        self.table.as_ref().map(|(table, _)| table)
    }
}

fn compare(before: &Beat, now: &Beat) -> News {
    let at_least = now.asked.saturating_duration_since(before.answered).as_secs_f64();
    let at_most = now.answered.saturating_duration_since(before.asked).as_secs_f64();
    // Behind a load balancer, another host's uptime says nothing of this one's.
    let earlier_uptime =
        if before.pulse.host == now.pulse.host { before.pulse.uptime_seconds as f64 } else { 0.0 };
    let uptime = now.pulse.uptime_seconds as f64;
    if before.server != now.server || uptime + 1.0 < earlier_uptime + at_least * 0.99 {
        News::Restarted
    } else if uptime < at_most {
        News::MayHaveRestarted
    } else {
        News::None
    }
}
