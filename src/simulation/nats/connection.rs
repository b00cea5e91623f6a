//! One client's connection to the model, which any call may break.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use spool_wal::{Sequence, Synced};

use super::{CONSUMER, Consumer, Nats};
use crate::config::filter::subject_matches;
use crate::jetstream::{
    AckPolicy, Connector, ConsumerConfig, ConsumerInfo, Delivery, Error, JetStream, Pull, Result,
    Retention, ServerInfo, Stored, StreamInfo, delivery,
};
use crate::simulation::stage::Passage;

struct Connection {
    nats: Arc<Mutex<Nats>>,
    boots: u64,
    is_broken: bool,
}

pub fn connector(nats: &Arc<Mutex<Nats>>) -> Connector {
    let nats = nats.clone();
    Box::new(move || {
        let boots = nats.lock().unwrap().boots;
        let mut connection = Connection {
            nats: nats.clone(),
            boots,
            is_broken: false,
        };
        connection.call(|_| ())?;
        Ok(Box::new(connection))
    })
}

impl Connection {
    fn call<T>(&mut self, act: impl FnOnce(&mut Nats) -> T) -> Result<T> {
        let mut nats = self.nats.lock().unwrap();
        let passage = nats.stage.passage();
        if nats.stage.one_in(nats.trickle) {
            nats.publish();
        }
        nats.enforce_limit();
        self.is_broken |=
            !nats.is_up() || nats.boots != self.boots || passage == Passage::RequestLost;
        let answer = (!self.is_broken).then(|| act(&mut nats));
        self.is_broken |= passage == Passage::ReplyLost;
        answer
            .filter(|_| !self.is_broken)
            .ok_or_else(|| Error::passing("the connection is lost"))
    }
}

impl JetStream for Connection {
    fn server(&self) -> ServerInfo {
        let can_reset = self.nats.lock().unwrap().stream.can_reset;
        ServerInfo {
            can_reset,
            is_slow_to_filter: !can_reset,
            is_remote: false,
            max_payload_bytes: 512,
        }
    }

    fn stream(&mut self, _: &str) -> Result<Option<StreamInfo>> {
        self.call(|nats| Some(nats.info()))
    }

    fn holds_only(&mut self, _: &str, subjects: &[String]) -> Result<bool> {
        self.call(|nats| {
            nats.kept()
                .all(|slot| subjects.contains(&slot.message.subject))
        })
    }

    fn messages(&mut self, _: &str, sequences: &[Sequence]) -> Result<Vec<Option<Stored>>> {
        self.call(|nats| {
            sequences
                .iter()
                .map(|at| nats.slot(at.0).map(|slot| slot.message.clone()))
                .collect()
        })
    }

    fn next_messages(
        &mut self,
        _: &str,
        from: &[Sequence],
        subject: &str,
    ) -> Result<Vec<Option<Stored>>> {
        let next = |nats: &Nats, from: Sequence| {
            let is_next = |message: &&Stored| {
                message.identity.sequence >= from
                    && subject_matches(subject, message.subject.as_bytes())
            };
            nats.kept().map(|slot| &slot.message).find(is_next).cloned()
        };
        self.call(|nats| from.iter().map(|&from| next(nats, from)).collect())
    }

    fn delete_message(&mut self, _: &Synced, _: &str, _: Sequence) -> Result<()> {
        unreachable!("every simulated message can be delivered")
    }

    fn consumer(&mut self, _: &str, name: &str) -> Result<Option<ConsumerInfo>> {
        self.call(|nats| {
            let consumer = nats.consumers.get(name)?;
            let mut info = ConsumerInfo {
                config: consumer.config.clone(),
                ..ConsumerInfo::default()
            };
            info.delivered.stream_seq = Sequence(consumer.next - 1);
            info.ack_floor.stream_seq =
                Sequence(consumer.pending.keys().next().unwrap_or(&consumer.next) - 1);
            info.num_ack_pending = consumer.pending.len() as u64;
            info.delivered.consumer_seq = consumer.deliveries;
            info.num_pending = nats.undelivered(consumer);
            info.paused = nats.is_paused && name == CONSUMER;
            Some(info)
        })
    }

    fn create_consumer(
        &mut self,
        _: &str,
        config: &ConsumerConfig,
    ) -> Result<Option<ConsumerConfig>> {
        self.call(|nats| {
            let is_plain =
                config.opt_start_seq == Sequence(0) && config.ack_policy == AckPolicy::Explicit;
            assert!(
                is_plain || nats.stream.retention != Retention::WorkQueue,
                "a work queue refuses {config:?}"
            );
            let is_new = !nats.consumers.contains_key(&config.durable_name);
            if is_new && nats.stream.has_one_consumer_slot && !nats.consumers.is_empty() {
                return None;
            }
            let next = config.opt_start_seq.0.max(1);
            nats.stage.tell(format_args!(
                "nats: consumer {} from {next}",
                config.durable_name
            ));
            let new = Consumer {
                config: config.clone(),
                next,
                deliveries: 0,
                pending: BTreeMap::new(),
            };
            let torn = nats.torn.take_if(|_| config.durable_name == CONSUMER);
            let consumer = Consumer {
                config: config.clone(),
                ..torn.unwrap_or(new)
            };
            Some(
                nats.consumers
                    .entry(config.durable_name.clone())
                    .or_insert(consumer)
                    .config
                    .clone(),
            )
        })
    }

    fn delete_consumer(&mut self, _: &str, name: &str) -> Result<bool> {
        self.call(|nats| {
            let was_there = nats.consumers.remove(name).is_some();
            nats.drop_unwanted();
            was_there
        })
    }

    fn reset_consumer(&mut self, _: &str, name: &str, start: Sequence) -> Result<bool> {
        self.call(|nats| {
            nats.stage.tell(format_args!("nats: reset to {start}"));
            let was_there = nats
                .consumers
                .get_mut(name)
                .map(|consumer| consumer.reset(start.0))
                .is_some();
            nats.drop_unwanted();
            was_there
        })
    }

    fn receive(
        &mut self,
        pull: &Pull,
        _: Duration,
        take: &mut dyn FnMut(Delivery<'_>) -> ControlFlow<()>,
    ) -> Result<()> {
        let has_consumer = self.call(|nats| {
            nats.published_at_first_pull
                .get_or_insert(nats.messages.len());
            for _ in 0..nats.stage.roll(1..=pull.messages as u64) {
                let Some((sequence, number, is_redelivery)) = nats.deliver() else {
                    break;
                };
                if nats.stage.is_unlucky() && nats.stage.one_in(8) {
                    nats.stage.tell(format_args!(
                        "nats: the delivery of {sequence} goes missing"
                    ));
                    continue;
                }
                let (record, reply) = (
                    nats.slots[sequence as usize - 1].message.record(),
                    sequence.to_string(),
                );
                let waiting = nats.undelivered(&nats.consumers[CONSUMER]);
                if take(Delivery {
                    record,
                    number,
                    is_redelivery,
                    waiting,
                    reply: &reply,
                })
                .is_break()
                {
                    break;
                }
            }
            nats.consumers.contains_key(CONSUMER)
        })?;
        if has_consumer {
            Ok(())
        } else {
            Err(Error::passing("409 Consumer Deleted"))
        }
    }

    fn acknowledge(&mut self, _: &Synced, replies: &mut dyn Iterator<Item = &str>) -> Result<()> {
        // Acks are only queued, so their loss shows at the next call.
        let _ = self.call(|nats| {
            for reply in replies {
                let made_up =
                    delivery::parse(reply, b"", b"", b"").map(|ack| ack.record.identity.sequence.0);
                nats.acknowledge(made_up.unwrap_or_else(|| reply.parse().unwrap()));
            }
            nats.drop_unwanted();
        });
        Ok(())
    }
}
