//! The values of a message's envelope, as a Native block spells them.

use std::ops::Range;

use spool_wal::put_string;

use super::mapping::Input;
use super::row::Row;

/// Keeps its scratch space from row to row.
#[derive(Default)]
pub struct Encoder {
    pub spool_id: u64,
    json: Vec<u8>,
    /// Where each header's name and value are.
    headers: Vec<(Range<usize>, Range<usize>)>,
}

impl Encoder {
    pub fn put(&mut self, out: &mut Vec<u8>, input: Input, row: &Row<'_>, item: u32) {
        let record = &row.record;
        match input {
            Input::Payload => put_string(out, record.payload),
            Input::Subject => put_string(out, record.subject),
            Input::Stream => put_string(out, row.stream.as_bytes()),
            Input::Sequence => out.extend(record.identity.sequence.0.to_le_bytes()),
            Input::Timestamp => out.extend(record.identity.timestamp_ns.to_le_bytes()),
            Input::Spool => out.extend(self.spool_id.to_le_bytes()),
            Input::Item => out.extend(item.to_le_bytes()),
            Input::Headers => put_string(out, self.headers_as_json(record.headers)),
        }
    }

    /// Names are sorted, and the values of a repeated name keep their order.
    pub fn headers_as_json(&mut self, lines: &[u8]) -> &[u8] {
        self.headers.clear();
        let mut start = 0;
        for line in lines.split(|&byte| byte == b'\n') {
            let text = line.strip_suffix(b"\r").unwrap_or(line);
            if let Some(colon) = text.iter().position(|&byte| byte == b':') {
                let value = colon
                    + if text[colon..].starts_with(b": ") {
                        2
                    } else {
                        1
                    };
                self.headers
                    .push((start..start + colon, start + value..start + text.len()));
            }
            start += line.len() + 1;
        }
        let text = |range: &Range<usize>| &lines[range.clone()];
        self.headers
            .sort_unstable_by_key(|(name, _)| (text(name), name.start));

        let json = &mut self.json;
        json.clear();
        json.push(b'{');
        for (index, values) in self
            .headers
            .chunk_by(|a, b| text(&a.0) == text(&b.0))
            .enumerate()
        {
            if index > 0 {
                json.push(b',');
            }
            put_json_string(json, text(&values[0].0));
            json.push(b':');
            for (index, (_, value)) in values.iter().enumerate() {
                json.push(if index == 0 { b'[' } else { b',' });
                put_json_string(json, text(value));
            }
            json.push(b']');
        }
        json.push(b'}');
        json
    }
}

fn put_json_string(out: &mut Vec<u8>, text: &[u8]) {
    // Writing a string to memory cannot fail.
    let _ = serde_json::to_writer(out, &String::from_utf8_lossy(text));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn json(lines: &[u8]) -> String {
        String::from_utf8(Encoder::default().headers_as_json(lines).to_vec()).unwrap()
    }

    #[test]
    fn a_repeated_header_keeps_its_values_in_order() {
        assert_eq!(
            json(b"B: 2\r\nA: x: y\r\nB: 1\r\n"),
            r#"{"A":["x: y"],"B":["2","1"]}"#
        );
    }

    #[test]
    fn any_bytes_give_valid_json() {
        assert_eq!(json(b""), "{}");
        assert_eq!(
            json(b"no colon\r\nA:\r\n\"B: \\\xff"),
            "{\"\\\"B\":[\"\\\\\u{fffd}\"],\"A\":[\"\"]}"
        );
    }
}
