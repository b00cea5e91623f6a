//! Reading a stream in bulk, through a short-lived consumer of its own. The pipeline's consumer is
//! not touched.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::Duration;

use spool_wal::{Identity, Record, Sequence};

use super::connection::Connection;
use super::lookup::Lessons;
use super::{Delivery, Error, JetStream, Pull, Result};
use crate::config;

const PULL_MESSAGES: usize = 20_000;
const PULL_BYTES: usize = 2 << 20;
const WAIT: Duration = Duration::from_millis(500);
/// A consumer that gives nothing for so many waits, though the stream has more, is given up.
const SILENT_WAITS: u32 = 20;
/// Reading past fewer messages than this is quicker than making a new consumer.
const WORTH_A_NEW_CONSUMER: u64 = 5_000;
/// Requests in flight where no consumer can be used. Each answer may be as large as a message can
/// be.
const AT_ONCE: u64 = 16;
const TRIES: u32 = 4;

/// It may also give messages of other subjects than the config's.
pub struct Scan {
    nats: config::Nats,
    lessons: Arc<Lessons>,
    /// A message that the stream must still have, or have dropped, at each new connection.
    witness: Identity,
    rest: Range<Sequence>,
    link: Option<Connection>,
    reader: Option<Reader>,
    /// Messages before this are asked for one by one.
    singly_until: Sequence,
    /// Since the last message was read.
    failures: u32,
}

struct Reader {
    pull: Pull,
    deliveries: u64,
    silent_waits: u32,
}

impl Scan {
    /// `witness` is the stream's last message when the work began.
    pub fn new(nats: &config::Nats, sequences: Range<Sequence>, witness: Identity) -> Self {
        Self {
            nats: nats.clone(),
            lessons: Arc::default(),
            witness,
            rest: sequences,
            link: None,
            reader: None,
            singly_until: Sequence(0),
            failures: 0,
        }
    }

    /// All before this has been read or skipped.
    pub fn position(&self) -> Sequence {
        self.rest.start
    }

    /// Nothing before `sequence` is wanted, though some of it may still come.
    pub fn skip_to(&mut self, sequence: Sequence) {
        if sequence - self.rest.start > WORTH_A_NEW_CONSUMER {
            self.drop_reader();
        }
        if self.reader.is_none() {
            self.rest.start = self.rest.start.max(sequence);
        }
    }

    /// Gives `take` the next messages in order, until it breaks or there is a pause.
    pub fn read(&mut self, take: &mut dyn FnMut(Record<'_>) -> ControlFlow<()>) -> Result<()> {
        let before = self.rest.start;
        let result = self.try_read(take);
        if self.rest.start > before {
            self.failures = 0;
        }
        let Err(error) = result else { return Ok(()) };
        (self.link, self.reader) = (None, None);
        self.failures += 1;
        if error.fix.is_some() || self.failures >= TRIES {
            return Err(error);
        }
        if self.failures > 1 {
            // Our client drops its connection at a message whose subject or headers it cannot
            // parse.
            self.singly_until = self.singly_until.max(self.rest.start + 16 * AT_ONCE);
            std::thread::sleep(WAIT);
        }
        Ok(())
    }

    fn try_read(&mut self, take: &mut dyn FnMut(Record<'_>) -> ControlFlow<()>) -> Result<()> {
        let link = match &mut self.link {
            Some(link) => link,
            none => none.insert(connect(&self.nats, &self.lessons, self.witness)?),
        };
        if self.reader.is_none() && self.rest.start >= self.singly_until {
            let name = link.create_reader(&self.nats, self.rest.start)?;
            self.reader = name.map(|consumer| Reader::new(&self.nats.stream, consumer));
            if self.reader.is_none() {
                self.singly_until = Sequence(u64::MAX);
            }
        }
        match &mut self.reader {
            Some(reader) => reader.read(link, &self.nats, &mut self.rest, take),
            None => read_singly(link, &self.nats.stream, &mut self.rest, take),
        }
    }

    fn drop_reader(&mut self) {
        if let (Some(Reader { pull, .. }), Some(link)) = (self.reader.take(), &mut self.link) {
            // The server removes it by itself too.
            let _ = link.delete_consumer(&pull.stream, &pull.consumer);
        }
    }
}

impl Drop for Scan {
    fn drop(&mut self) {
        self.drop_reader();
    }
}

fn connect(nats: &config::Nats, lessons: &Arc<Lessons>, witness: Identity) -> Result<Connection> {
    let mut link = Connection::open(nats, lessons)?;
    let state = link.existing_stream(&nats.stream)?.state;
    let found = link
        .messages(&nats.stream, &[witness.sequence.max(Sequence(1))])?
        .pop()
        .flatten();
    if state.last_seq < witness.sequence || found.is_some_and(|found| found.identity != witness) {
        let message = format!(
            "stream {} has gone back, or was made again, while it was being read",
            nats.stream
        );
        return Err(Error::lasting(message, "Run this again."));
    }
    Ok(link)
}

fn read_singly(
    link: &mut Connection,
    stream: &str,
    rest: &mut Range<Sequence>,
    take: &mut dyn FnMut(Record<'_>) -> ControlFlow<()>,
) -> Result<()> {
    let sequences = Vec::from_iter(
        (rest.start.0..rest.end.0)
            .take(AT_ONCE as usize)
            .map(Sequence),
    );
    for (message, sequence) in link.messages(stream, &sequences)?.iter().zip(sequences) {
        rest.start = sequence + 1;
        if message
            .as_ref()
            .is_some_and(|message| take(message.record()).is_break())
        {
            break;
        }
    }
    Ok(())
}

impl Reader {
    fn new(stream: &str, consumer: String) -> Self {
        let pull = Pull {
            stream: stream.to_owned(),
            consumer,
            messages: PULL_MESSAGES,
            bytes: PULL_BYTES,
            expires: 2 * WAIT,
        };
        Self {
            pull,
            deliveries: 0,
            silent_waits: 0,
        }
    }

    fn read(
        &mut self,
        link: &mut Connection,
        nats: &config::Nats,
        rest: &mut Range<Sequence>,
        take: &mut dyn FnMut(Record<'_>) -> ControlFlow<()>,
    ) -> Result<()> {
        let (before, mut has_more, mut is_broken) = (self.deliveries, false, false);
        link.receive(&self.pull, WAIT, &mut |delivery: Delivery<'_>| {
            self.deliveries += 1;
            is_broken = delivery.number != self.deliveries;
            has_more = delivery.waiting > 0;
            let sequence = delivery.record.identity.sequence;
            match sequence {
                _ if is_broken => ControlFlow::Break(()),
                _ if sequence < rest.start => ControlFlow::Continue(()),
                _ if sequence >= rest.end => {
                    rest.start = rest.end;
                    ControlFlow::Break(())
                }
                _ => {
                    rest.start = sequence + 1;
                    take(delivery.record)
                }
            }
        })?;
        self.silent_waits = if self.deliveries == before {
            self.silent_waits + 1
        } else {
            0
        };
        if is_broken || self.silent_waits > SILENT_WAITS {
            return Err(Error::passing(format!(
                "deliveries from stream {} go missing",
                nats.stream
            )));
        }
        // The consumer may sit on a replica that lags, so the end is the leader's to declare.
        if !has_more && !rest.is_empty() && !has_any(link, nats, rest)? {
            rest.start = rest.end;
        }
        Ok(())
    }
}

fn has_any(
    link: &mut Connection,
    nats: &config::Nats,
    sequences: &Range<Sequence>,
) -> Result<bool> {
    let all = [">".to_owned()];
    for subject in if nats.subjects.is_empty() {
        &all[..]
    } else {
        &nats.subjects
    } {
        let next = link.next_message(&nats.stream, sequences.start, subject)?;
        if next.is_some_and(|next| next.identity.sequence < sequences.end) {
            return Ok(true);
        }
    }
    Ok(false)
}
