//! Deliveries that came while intake was busy with the disk.
//!
//! They are copied out of the client's messages, which take several times the memory.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use spool_wal::{Identity, Record};

use super::{Amount, Delivery};

#[derive(Default)]
pub struct Queue {
    entries: VecDeque<Entry>,
    /// Each entry's subject, headers and payload. Those before `taken_bytes` have been handed on.
    bytes: Vec<u8>,
    taken_bytes: usize,
    replies: String,
    taken_reply_bytes: usize,
}

struct Entry {
    identity: Identity,
    number: u64,
    is_redelivery: bool,
    waiting: u64,
    subject_bytes: usize,
    header_bytes: usize,
    payload_bytes: usize,
    reply_bytes: usize,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn has_reached(&self, most: Amount) -> bool {
        self.entries.len() >= most.messages || self.bytes.len() - self.taken_bytes >= most.bytes
    }

    pub fn push(&mut self, delivery: &Delivery<'_>) {
        if self.taken_reply_bytes > 0 {
            self.bytes.drain(..std::mem::take(&mut self.taken_bytes));
            self.replies
                .drain(..std::mem::take(&mut self.taken_reply_bytes));
        }
        let Record {
            identity,
            subject,
            headers,
            payload,
        } = delivery.record;
        for part in [subject, headers, payload] {
            self.bytes.extend_from_slice(part);
        }
        self.replies.push_str(delivery.reply);
        self.entries.push_back(Entry {
            identity,
            number: delivery.number,
            is_redelivery: delivery.is_redelivery,
            waiting: delivery.waiting,
            subject_bytes: subject.len(),
            header_bytes: headers.len(),
            payload_bytes: payload.len(),
            reply_bytes: delivery.reply.len(),
        });
    }

    /// Hands `take` the oldest, until it breaks or none is left.
    pub fn hand_on(&mut self, take: &mut dyn FnMut(Delivery<'_>) -> ControlFlow<()>) {
        while let Some(entry) = self.entries.pop_front() {
            let (subject, rest) = self.bytes[self.taken_bytes..].split_at(entry.subject_bytes);
            let (headers, rest) = rest.split_at(entry.header_bytes);
            let payload = &rest[..entry.payload_bytes];
            let reply = &self.replies[self.taken_reply_bytes..][..entry.reply_bytes];
            self.taken_bytes += subject.len() + headers.len() + payload.len();
            self.taken_reply_bytes += reply.len();
            let delivery = Delivery {
                record: Record {
                    identity: entry.identity,
                    subject,
                    headers,
                    payload,
                },
                number: entry.number,
                is_redelivery: entry.is_redelivery,
                waiting: entry.waiting,
                reply,
            };
            if take(delivery).is_break() {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deliveries_come_out_as_they_went_in_however_pushes_and_takes_alternate() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut queue = Queue::default();
        let mut expected = VecDeque::new();
        for number in 0..2000 {
            let [subject, headers, payload] =
                [(); 3].map(|()| vec![random.u8(..); random.usize(..4)]);
            let record = Record {
                subject: &subject,
                headers: &headers,
                payload: &payload,
                ..Record::default()
            };
            let reply = format!("$JS.ACK.{number}");
            let delivery = Delivery {
                record,
                number,
                is_redelivery: random.bool(),
                waiting: random.u64(..),
                reply: &reply,
            };
            queue.push(&delivery);
            expected.push_back(format!("{delivery:?}"));
            if random.u8(..4) == 0 {
                queue.hand_on(&mut |delivery| {
                    assert_eq!(Some(format!("{delivery:?}")), expected.pop_front());
                    if random.u8(..5) == 0 {
                        ControlFlow::Break(())
                    } else {
                        ControlFlow::Continue(())
                    }
                });
            }
            assert_eq!(queue.is_empty(), expected.is_empty());
        }
    }
}
