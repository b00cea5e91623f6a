//! A message's headers, between the client's form and the lines that the log stores.

use std::str::FromStr;

use async_nats::{HeaderMap, HeaderName, StatusCode};

/// The client does not keep the order of names, so they are sorted to be the same on every
/// delivery.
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
    let version_end = block
        .iter()
        .position(|&byte| byte == b'\n')
        .filter(|_| block.starts_with(b"NATS/"));
    let lines = version_end.map_or(block, |end| &block[end + 1..]);
    lines
        .strip_suffix(b"\r\n")
        .filter(|lines| lines.is_empty() || lines.ends_with(b"\n"))
        .unwrap_or(lines)
}

/// The server stores any bytes as a subject or as headers, but async-nats takes those that it
/// cannot parse for a broken connection.
pub fn is_undeliverable(subject: &str, block: &[u8]) -> bool {
    let is_parsable = || {
        let mut lines = str::from_utf8(block).ok()?.lines();
        if let Some(status) = lines
            .next()?
            .strip_prefix("NATS/1.0")?
            .trim()
            .split(' ')
            .next()
            .filter(|s| !s.is_empty())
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
    fn headers_that_break_the_client_are_known() {
        assert!(!is_undeliverable("a", b""));
        assert!(!is_undeliverable("a", b"NATS/1.0\r\nA: b\r\n c\r\n\r\n"));
        for block in [
            &b"NATS/1.0\r\nA: \xff\r\n\r\n"[..],
            b"NATS/1.0\r\nno colon\r\n\r\n",
            b"HTTP/1.1\r\n\r\n",
        ] {
            assert!(is_undeliverable("a", block));
        }
        assert_eq!(header_lines(b"NATS/1.0\r\nA: b\r\n\r\n"), b"A: b\r\n");
    }
}
