//! What every command needs in order to write to a terminal or a pipe.

use std::io::{self, ErrorKind, IsTerminal, Write};

/// Spells out whatever could move the cursor, retitle the window or reverse the reading order.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if steers_terminal(character) {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// The same for JSON text, which keeps its meaning. An encoder leaves DEL and all above it as they
/// are.
pub fn printable_json(json: &str) -> std::borrow::Cow<'_, str> {
    let needs_escape = |character: char| character >= '\x7f' && steers_terminal(character);
    if json.bytes().all(|byte| byte < 0x7f) {
        return json.into();
    }
    let mut safe = String::with_capacity(json.len());
    for character in json.chars() {
        if needs_escape(character) {
            safe.push_str(&format!("\\u{:04x}", u32::from(character)));
        } else {
            safe.push(character);
        }
    }
    safe.into()
}

fn steers_terminal(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn wants_colour() -> bool {
    io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// `text`, made printable, and in an ANSI `style` if there is `colour`.
pub fn paint(colour: bool, style: &str, text: &str) -> String {
    if colour {
        format!("\x1b[{style}m{}\x1b[0m", printable(text))
    } else {
        printable(text)
    }
}

/// Writes a result and a newline to standard output. A reader that has left, as `head` does, is no
/// error.
pub fn print(text: impl std::fmt::Display) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    ignore_closed_pipe(writeln!(stdout, "{text}").and_then(|()| stdout.flush()))
}

pub fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    print(printable_json(&serde_json::to_string_pretty(value)?))
}

/// For a command that streams: its first failed write ends it, and this says whether that was a
/// failure.
pub fn ignore_closed_pipe(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\x1b[2J\n\x7f\u{9b}\u{202e}é";

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(printable(HOSTILE), r"a\u{1b}[2J\n\u{7f}\u{9b}\u{202e}é");
    }

    #[test]
    fn json_keeps_its_meaning() {
        let json = printable_json(&serde_json::to_string(HOSTILE).unwrap()).into_owned();
        assert!(!json.chars().any(steers_terminal), "{json}");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), HOSTILE);
    }
}
