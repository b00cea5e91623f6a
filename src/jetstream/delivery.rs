//! Reading one delivery: its reply subject and its headers.

use std::str::FromStr;

use async_nats::{HeaderMap, HeaderName, StatusCode};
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
    // Before the numbers stand the stream and the consumer. The long form puts a domain and an account
    // before those, and may add tokens at the end.
    let is_short = rest.iter().filter(|&&byte| byte == b'.').count() == 6;
    for _ in 0..if is_short { 2 } else { 4 } {
        rest = &rest[rest.iter().position(|&byte| byte == b'.')? + 1..];
    }
    let mut next = || take_number(&mut rest);
    let (deliveries, sequence, number, timestamp_ns, pending) = (next()?, next()?, next()?, next()?, next()?);
    let identity = Identity { sequence: Sequence(sequence), timestamp_ns: timestamp_ns as i64 };
    Some(Delivery {
        record: Record { identity, subject, headers, payload },
        number,
        is_redelivery: deliveries > 1,
        waiting: pending,
        reply,
    })
}

/// The subject that acknowledges a consumer's last delivery, for one who did not receive it.
pub fn ack_subject(stream: &str, consumer: &str, delivered: ConsumerPosition) -> String {
    format!("$JS.ACK.{stream}.{consumer}.1.{}.{}.0.0", delivered.stream_seq, delivered.consumer_seq)
}

/// Takes one token and its dot, in one pass. A clock before 1970 gives a negative timestamp, which wraps.
fn take_number(rest: &mut &[u8]) -> Option<u64> {
    /// So many cannot overflow, and every `i64` has no more.
    const MAX_DIGITS: usize = 19;
    let unsigned = rest.strip_prefix(b"-");
    let token = unsigned.unwrap_or(rest);
    let (mut value, mut digits) = (0_u64, 0);
    for digit in token.iter().take(MAX_DIGITS).take_while(|byte| byte.is_ascii_digit()) {
        (value, digits) = (value * 10 + u64::from(digit - b'0'), digits + 1);
    }
    *rest = match &token[digits..] {
        [b'.', after @ ..] | after @ [] if digits > 0 => after,
        _ => return None,
    };
    Some(if unsigned.is_some() { value.wrapping_neg() } else { value })
}

/// The client does not keep the order of names, so they are sorted to be the same on every delivery.
pub fn write_headers(headers: &HeaderMap, out: &mut Vec<u8>) {
    let mut write = |(name, values): (&HeaderName, &Vec<async_nats::HeaderValue>)| {
        for value in values {
            for part in [AsRef::<[u8]>::as_ref(name), b": ", value.as_ref(), b"\r\n"] {
                out.extend_from_slice(part);
            }
        }
    };
    if headers.iter().len() == 1 {
        headers.iter().for_each(write);
    } else {
        let mut sorted: Vec<_> = headers.iter().collect();
        sorted.sort_by(|(left, _), (right, _)| AsRef::<str>::as_ref(left).cmp(right.as_ref()));
        sorted.into_iter().for_each(&mut write);
    }
}

/// A header block without its version line and its closing empty line.
pub fn header_lines(block: &[u8]) -> &[u8] {
    let version_end = block.iter().position(|&byte| byte == b'\n').filter(|_| block.starts_with(b"NATS/"));
    let lines = version_end.map_or(block, |end| &block[end + 1..]);
    lines.strip_suffix(b"\r\n").filter(|lines| lines.is_empty() || lines.ends_with(b"\n")).unwrap_or(lines)
}

/// The server stores any bytes as a subject or as headers, but async-nats takes those that it cannot
/// parse for a broken connection.
pub fn is_undeliverable(subject: &str, block: &[u8]) -> bool {
    let is_parsable = || {
        let mut lines = str::from_utf8(block).ok()?.lines();
        if let Some(status) =
            lines.next()?.strip_prefix("NATS/1.0")?.trim().split(' ').next().filter(|s| !s.is_empty())
        {
            StatusCode::from_str(status.trim()).ok()?;
        }
        let mut after_header = false;
        for line in lines {
            if !(line.is_empty() || after_header && line.starts_with(char::is_whitespace)) {
                HeaderName::from_str(line.split_once(':')?.0).ok()?;
            }
            after_header = !line.is_empty();
        }
        Some(())
    };
    subject.contains(|c: char| c == char::REPLACEMENT_CHARACTER || c.is_whitespace())
        || !block.is_empty() && is_parsable().is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_of_an_ack_subject_give_the_same_numbers() {
        for reply in
            ["$JS.ACK.S.c.2.70.9.-5.3", "$JS.ACK.hub.ACC.S.c.2.70.9.-5.3", "$JS.ACK._.ACC.S.c.2.70.9.-5.3.x"]
        {
            let delivery = parse(reply, b"", b"", b"").unwrap();
            assert_eq!(delivery.record.identity, Identity { sequence: Sequence(70), timestamp_ns: -5 });
            assert_eq!((delivery.number, delivery.is_redelivery, delivery.waiting), (9, true, 3));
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

    #[test]
    fn headers_that_break_the_client_are_known() {
        assert!(!is_undeliverable("a", b""));
        assert!(!is_undeliverable("a", b"NATS/1.0\r\nA: b\r\n c\r\n\r\n"));
        for block in
            [&b"NATS/1.0\r\nA: \xff\r\n\r\n"[..], b"NATS/1.0\r\nno colon\r\n\r\n", b"HTTP/1.1\r\n\r\n"]
        {
            assert!(is_undeliverable("a", block));
        }
        assert_eq!(header_lines(b"NATS/1.0\r\nA: b\r\n\r\n"), b"A: b\r\n");
    }
}
