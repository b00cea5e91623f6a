//! The reply subject of a delivery, which says what message it is.

use spool_wal::{Identity, Record, Sequence};

use super::{ConsumerPosition, Delivery};

/// `None` unless `reply` is an ack subject, whose numbers say which message this is.
pub fn parse<'a>(
    reply: &'a str,
    subject: &'a [u8],
    headers: &'a [u8],
    payload: &'a [u8],
) -> Option<Delivery<'a>> {
    let mut rest = reply.as_bytes().strip_prefix(b"$JS.ACK.")?;
    // Before the numbers stand the stream and the consumer. The long form puts a domain and an
    // account before those, and may add tokens at the end.
    let is_short = rest.iter().filter(|&&byte| byte == b'.').count() == 6;
    for _ in 0..if is_short { 2 } else { 4 } {
        rest = &rest[rest.iter().position(|&byte| byte == b'.')? + 1..];
    }
    let mut next = || take_number(&mut rest);
    let (deliveries, sequence, number, timestamp_ns, pending) =
        (next()?, next()?, next()?, next()?, next()?);
    let identity = Identity {
        sequence: Sequence(sequence),
        timestamp_ns: timestamp_ns as i64,
    };
    Some(Delivery {
        record: Record {
            identity,
            subject,
            headers,
            payload,
        },
        number,
        is_redelivery: deliveries > 1,
        waiting: pending,
        reply,
    })
}

/// The subject that acknowledges a consumer's last delivery, for one who did not receive it.
pub fn ack_subject(stream: &str, consumer: &str, delivered: ConsumerPosition) -> String {
    format!(
        "$JS.ACK.{stream}.{consumer}.1.{}.{}.0.0",
        delivered.stream_seq, delivered.consumer_seq
    )
}

/// Takes one token and its dot, in one pass. A clock before 1970 gives a negative timestamp, which
/// wraps.
fn take_number(rest: &mut &[u8]) -> Option<u64> {
    /// So many cannot overflow, and every `i64` has no more.
    const MAX_DIGITS: usize = 19;
    let unsigned = rest.strip_prefix(b"-");
    let token = unsigned.unwrap_or(rest);
    let (mut value, mut digits) = (0_u64, 0);
    for digit in token
        .iter()
        .take(MAX_DIGITS)
        .take_while(|byte| byte.is_ascii_digit())
    {
        (value, digits) = (value * 10 + u64::from(digit - b'0'), digits + 1);
    }
    *rest = match &token[digits..] {
        [b'.', after @ ..] | after @ [] if digits > 0 => after,
        _ => return None,
    };
    Some(if unsigned.is_some() {
        value.wrapping_neg()
    } else {
        value
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_of_an_ack_subject_give_the_same_numbers() {
        for reply in [
            "$JS.ACK.S.c.2.70.9.-5.3",
            "$JS.ACK.hub.ACC.S.c.2.70.9.-5.3",
            "$JS.ACK._.ACC.S.c.2.70.9.-5.3.x",
        ] {
            let delivery = parse(reply, b"", b"", b"").unwrap();
            assert_eq!(
                delivery.record.identity,
                Identity {
                    sequence: Sequence(70),
                    timestamp_ns: -5
                }
            );
            assert_eq!(
                (delivery.number, delivery.is_redelivery, delivery.waiting),
                (9, true, 3)
            );
        }
        for reply in [
            "_INBOX.1",
            "$JS.ACK.S.c.1.2.3.4",
            "$JS.ACK.S.c.1..3.4.5",
            "$JS.ACK.S.c.1.99999999999999999999.3.4.5",
        ] {
            assert!(parse(reply, b"", b"", b"").is_none(), "{reply}");
        }
    }
}
