//! Quoting, so that names and values stay text in SQL.

use std::fmt::Write;

/// A database, table or column name.
pub fn identifier(name: &str) -> String {
    quote(name, '`')
}

/// A string literal.
pub fn string(text: &str) -> String {
    quote(text, '\'')
}

fn quote(text: &str, mark: char) -> String {
    let mut quoted = String::with_capacity(text.len() + 2);
    quoted.push(mark);
    for c in text.chars() {
        if c == mark || c == '\\' {
            quoted.extend(['\\', c]);
        } else if c.is_ascii_control() {
            let _ = write!(quoted, "\\x{:02X}", u32::from(c));
        } else {
            quoted.push(c);
        }
    }
    quoted.push(mark);
    quoted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_ends_the_quotes_early() {
        assert_eq!(identifier("a`b'c\\"), r"`a\`b'c\\`");
        assert_eq!(string("a`b'c\\"), r"'a`b\'c\\'");
    }

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(string("é\n\0"), r"'é\x0A\x00'");
    }
}
