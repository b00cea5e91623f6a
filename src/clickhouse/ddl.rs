//! Just enough of a reader for SQL as the server prints it. It knows quotes and brackets, and no
//! grammar.

pub use crate::rows::types::unquote;

#[derive(Debug, Clone, Copy)]
struct Token<'a> {
    text: &'a str,
    start: usize,
    /// How many brackets are open around it.
    depth: usize,
}

fn tokens(sql: &str) -> Vec<Token<'_>> {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let (mut tokens, mut depth) = (Vec::new(), 0usize);
    let mut chars = sql.char_indices().peekable();
    while let Some((start, first)) = chars.next() {
        match first {
            '\'' | '`' | '"' => {
                while let Some((_, c)) = chars.next().filter(|&(_, c)| c != first) {
                    if c == '\\' {
                        chars.next();
                    }
                }
            }
            ')' | ']' => depth = depth.saturating_sub(1),
            _ if first.is_whitespace() => continue,
            _ if is_word(first) => while chars.next_if(|&(_, c)| is_word(c)).is_some() {},
            _ => {}
        }
        let end = chars.peek().map_or(sql.len(), |&(end, _)| end);
        tokens.push(Token {
            text: &sql[start..end],
            start,
            depth,
        });
        depth += usize::from(matches!(first, '(' | '['));
    }
    tokens
}

/// What stands before and after the first `mark` outside quotes and brackets.
pub fn cut<'a>(sql: &'a str, mark: &str) -> Option<(&'a str, &'a str)> {
    let found = tokens(sql)
        .into_iter()
        .find(|token| token.depth == 0 && token.text == mark)?;
    Some((
        sql[..found.start].trim(),
        sql[found.start + mark.len()..].trim(),
    ))
}

/// All up to the first of `marks`.
pub fn before<'a>(sql: &'a str, marks: &[&str]) -> &'a str {
    marks.iter().fold(sql, |sql, mark| {
        cut(sql, mark).map_or(sql, |(head, _)| head)
    })
}

/// The items between commas.
pub fn list(sql: &str) -> Vec<&str> {
    let commas = tokens(sql)
        .into_iter()
        .filter(|token| token.depth == 0 && token.text == ",");
    let mut start = 0;
    let items = commas.map(|comma| comma.start).chain([sql.len()]);
    items
        .map(|end| sql[std::mem::replace(&mut start, end + 1)..end].trim())
        .filter(|item| !item.is_empty())
        .collect()
}

/// What the first pair of brackets holds.
pub fn bracketed(sql: &str) -> Option<&str> {
    Some(
        cut(sql, "(")
            .and_then(|(head, _)| cut(&sql[head.len()..], ")"))?
            .0
            .get(1..)?
            .trim(),
    )
}

/// The name that `sql` begins with, and the rest.
pub fn name(sql: &str) -> Option<(String, &str)> {
    let first = *tokens(sql).first()?;
    Some((
        unquote(first.text),
        sql[first.start + first.text.len()..].trim_start(),
    ))
}

/// The functions that an expression calls, and the other names in it.
pub fn mentions(sql: &str) -> (Vec<&str>, Vec<String>) {
    let (tokens, mut functions, mut names) = (tokens(sql), Vec::new(), Vec::new());
    for (index, token) in tokens.iter().enumerate() {
        if token
            .text
            .starts_with(|c: char| c.is_alphabetic() || matches!(c, '_' | '`' | '"'))
        {
            match tokens.get(index + 1) {
                Some(next) if next.text == "(" => functions.push(token.text),
                _ => names.push(unquote(token.text)),
            }
        }
    }
    (functions, names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_inside_quotes_and_brackets_do_not_count() {
        let sql = r"f(a, [1, 2]) TTL 'x, \' TTL', `é,\``";
        assert_eq!(list(sql), [r"f(a, [1, 2]) TTL 'x, \' TTL'", r"`é,\``"]);
        assert_eq!(before(sql, &["TTL"]), "f(a, [1, 2])");
        assert_eq!(bracketed(sql), Some("a, [1, 2]"));
        assert_eq!(
            mentions(sql),
            (
                vec!["f"],
                vec!["a".to_owned(), "TTL".to_owned(), "é,`".to_owned()]
            )
        );
    }

    #[test]
    fn text_that_ends_anywhere_is_read_without_a_panic() {
        let sql = r"é(`a\é`, 'b')) ((, [";
        for (end, _) in sql.char_indices() {
            let sql = &sql[..end];
            assert!(
                list(sql)
                    .iter()
                    .chain(&bracketed(sql))
                    .all(|part| sql.contains(part))
            );
            assert_eq!(name(sql).is_some(), end > 0);
        }
    }
}
