//! Cuts a server's error down to its cause.

/// How the server begins to report the failed parse that carries a refusal of ours.
const CARRIER: &str = "Cannot parse string '";
const REFUSALS: [&str; 2] = ["column \"", "payload: "];
/// What follows these repeats the query.
const TAILS: [&str; 5] = [
    ": while executing",
    ": While executing",
    ": In scope",
    ": While processing",
    " (version ",
];

pub fn explain(message: &str) -> String {
    let message = message
        .split_once("DB::Exception: ")
        .map_or(message, |(_, rest)| rest);
    if let Some(quoted) = message.strip_prefix(CARRIER)
        && let Some(text) = unquote(quoted)
        && REFUSALS.iter().any(|start| text.starts_with(start))
    {
        return text;
    }
    let end = TAILS
        .iter()
        .filter_map(|tail| message.find(tail))
        .min()
        .unwrap_or(message.len());
    message[..end].trim().to_owned()
}

/// The text up to the closing quote. Control characters stay spelled out, so that it is one line.
fn unquote(quoted: &str) -> Option<String> {
    let (mut text, mut chars) = (String::new(), quoted.chars());
    loop {
        match chars.next()? {
            '\'' => return Some(text),
            '\\' => match chars.next()? {
                c @ ('\'' | '\\') => text.push(c),
                c => text.extend(['\\', c]),
            },
            c if c.is_control() => text.extend(c.escape_default()),
            c => text.push(c),
        }
    }
}
