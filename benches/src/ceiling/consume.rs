//! A consumer that never lets the server run out of pulls. On a bare socket, it allocates nothing
//! for a message.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::ops::Range;

use futures_util::StreamExt;
use spool_rig::{Nats, block_on, json, patience};

use crate::rows::Tally;

pub const CONSUMER: &str = "ceiling";
const GROUP_MESSAGES: u64 = 5000;
const GROUP_BYTES: u64 = 4 << 20;
const OPEN_PULLS: u64 = 3;
const BUFFER_BYTES: usize = 4 << 20;

/// What one stream holds, and how much of it one pull asks for.
pub struct Job {
    stream: String,
    messages: u64,
    group: u64,
}

#[derive(Clone, Copy)]
pub enum Client {
    BareSocket,
    /// The daemon's library.
    AsyncNats,
}

pub trait Sink {
    fn payload(&mut self, _: &[u8]) {}
    /// Comes before each acknowledgement.
    fn end_group(&mut self) {}
}

pub struct Discard;
impl Sink for Discard {}

impl Job {
    /// Creates the consumer, for one of `streams` that share `published` equally.
    pub fn new(nats: &Nats, stream: String, published: Tally, streams: u64) -> Self {
        let group = (GROUP_BYTES * published.rows / published.bytes).clamp(1, GROUP_MESSAGES);
        let config = json!({"durable_name": CONSUMER, "ack_policy": "all", "max_ack_pending": 8 * GROUP_MESSAGES});
        nats.create_consumer(&stream, &config);
        Self {
            stream,
            messages: published.rows / streams,
            group,
        }
    }

    fn pull_subject(&self) -> String {
        format!("$JS.API.CONSUMER.MSG.NEXT.{}.{CONSUMER}", self.stream)
    }

    fn ends_group(&self, taken: u64) -> bool {
        taken.is_multiple_of(self.group) || taken == self.messages
    }

    pub fn run(&self, nats: &Nats, client: Client, sink: &mut impl Sink) {
        match client {
            Client::BareSocket => self.on_socket(nats, sink),
            Client::AsyncNats => self.with_async_nats(nats, sink),
        }
    }

    fn on_socket(&self, nats: &Nats, sink: &mut impl Sink) {
        let mut socket = TcpStream::connect(nats.port().address()).expect("connect to NATS");
        socket
            .set_nodelay(true)
            .and_then(|()| socket.set_read_timeout(Some(patience())))
            .expect("set options");
        let (inbox, batch) = (format!("_INBOX.{}", self.stream), self.group.to_string());
        let pull = format!(
            "PUB {} {inbox} {}\r\n{batch}\r\n",
            self.pull_subject(),
            batch.len()
        );
        let hello = format!("CONNECT {{\"verbose\":false,\"headers\":true}}\r\nSUB {inbox} 1\r\n");
        let mut out = (hello + &pull.repeat(OPEN_PULLS as usize)).into_bytes();

        let (mut buffer, mut filled, mut taken) = (vec![0; BUFFER_BYTES], 0, 0);
        loop {
            socket.write_all(&out).expect("write to NATS");
            out.clear();
            if taken == self.messages {
                // Closing with unread bytes would reset the connection, and might lose the last
                // ack.
                socket
                    .shutdown(std::net::Shutdown::Write)
                    .expect("close the connection");
                std::io::copy(&mut socket, &mut std::io::sink()).ok();
                return;
            }
            let read = socket.read(&mut buffer[filled..]).expect("read from NATS");
            assert!(read > 0, "NATS closed the connection");
            filled += read;
            let mut rest = &buffer[..filled];
            while let Some((operation, bytes)) = parse(rest) {
                match operation {
                    Operation::Message { reply, payload } => {
                        sink.payload(&rest[payload]);
                        taken += 1;
                        if self.ends_group(taken) {
                            sink.end_group();
                            out.extend([pull.as_bytes(), b"PUB ", reply, b" 0\r\n\r\n"].concat());
                        }
                    }
                    Operation::Ping => out.extend(b"PONG\r\n"),
                    Operation::Other => {}
                }
                rest = &rest[bytes..];
            }
            let unparsed = filled - rest.len()..filled;
            filled = unparsed.len();
            buffer.copy_within(unparsed, 0);
        }
    }

    fn with_async_nats(&self, nats: &Nats, sink: &mut impl Sink) {
        let client = block_on(spool_rig::async_nats::connect(nats.url())).expect("connect to NATS");
        block_on(async {
            let inbox = client.new_inbox();
            let mut messages = client.subscribe(inbox.clone()).await.expect("subscribe");
            let pull = async || {
                let batch = self.group.to_string().into();
                client
                    .publish_with_reply(self.pull_subject(), inbox.clone(), batch)
                    .await
                    .expect("pull");
            };
            for _ in 0..OPEN_PULLS {
                pull().await;
            }
            for taken in 1..=self.messages {
                let message = messages.next().await.expect("a message");
                let reply = message.reply.expect("a delivery, not a status");
                sink.payload(&message.payload);
                if self.ends_group(taken) {
                    sink.end_group();
                    pull().await;
                    client.publish(reply, "".into()).await.expect("acknowledge");
                }
            }
            client.flush().await.expect("flush");
        });
    }
}

enum Operation<'a> {
    Message {
        reply: &'a [u8],
        payload: Range<usize>,
    },
    Ping,
    Other,
}

/// The first operation in `bytes` and its length, once all of it is there.
fn parse(bytes: &[u8]) -> Option<(Operation<'_>, usize)> {
    // This search is vectorised, where `position` would go byte by byte.
    let line_bytes = std::io::BufRead::skip_until(&mut &*bytes, b'\n').ok()?;
    let line = bytes[..line_bytes].strip_suffix(b"\r\n")?;
    assert!(
        !line.starts_with(b"-ERR"),
        "NATS says {}",
        String::from_utf8_lossy(line)
    );
    if !line.starts_with(b"HMSG ") {
        return Some((
            if line == b"PING" {
                Operation::Ping
            } else {
                Operation::Other
            },
            line_bytes,
        ));
    }
    let number = |digits: &[u8]| {
        digits
            .iter()
            .fold(0, |value, digit| value * 10 + usize::from(digit - b'0'))
    };
    let mut words = line.rsplitn(3, |&byte| byte == b' ');
    let (total, headers, head) = (number(words.next()?), number(words.next()?), words.next()?);
    let reply = head
        .splitn(4, |&byte| byte == b' ')
        .nth(3)
        .expect("a delivery, not a status");
    let payload = line_bytes + headers..line_bytes + total;
    let end = payload.end + 2;
    (end <= bytes.len()).then_some((Operation::Message { reply, payload }, end))
}
