//! The `nats` section.

use super::address::{self, Servers};
use super::section::Section;
use super::{Error, Nats, NatsLogin, Secret, Start, keys, units};

const CREDENTIALS: &[&str] = &[
    "password",
    "password_file",
    "token",
    "token_file",
    "nkey_file",
    "creds_file",
];
const MAX_SUBJECTS: usize = 256;

pub fn read(nats: &Section, pipeline: &str) -> Result<Nats, Error> {
    let tls = nats.tls(keys::NATS_TLS)?;
    let servers = Servers::read(nats.get("url"), |text| address::nats(text, tls.is_some()))?;
    let stream = nats.parse("stream", name)?;
    Ok(Nats {
        stream: stream
            .ok_or_else(|| nats.missing("stream", "name the JetStream stream to read"))?,
        subjects: subjects(nats)?,
        consumer: consumer(nats, pipeline)?,
        start: nats.parse("start", start)?.unwrap_or(Start::All),
        domain: nats.parse("domain", name)?,
        login: login(nats, &servers)?,
        tls,
        urls: servers.urls,
    })
}

/// The name depends on no other pipeline, so adding one never moves an existing one to a new
/// consumer.
fn consumer(nats: &Section, pipeline: &str) -> Result<String, Error> {
    let consumer = nats
        .parse("consumer", name)?
        .unwrap_or_else(|| "spool".into());
    if pipeline == super::pipelines::DEFAULT_PIPELINE
        || nats.get("consumer").is_some_and(|field| field.is_own())
    {
        return Ok(consumer);
    }
    Ok(format!("{consumer}-{}", pipeline.replace('.', "_")))
}

/// Streams, consumers and domains each become one token of a JetStream API subject.
fn name(text: &str) -> Result<String, String> {
    let forbidden = |c: char| c.is_whitespace() || c.is_control() || ".*>/\\".contains(c);
    if text.is_empty() || text.len() > 255 || text.contains(forbidden) {
        return Err("write a name of 1 to 255 bytes, with no space and none of . * > / \\".into());
    }
    Ok(text.to_owned())
}

pub fn subject(text: &str) -> Result<String, String> {
    if text.len() > 1024 || text.contains(|c: char| c.is_whitespace() || c.is_control()) {
        return Err(
            "a subject has no spaces and at most 1024 bytes; write several as a list".into(),
        );
    }
    let mut tokens = text.split('.').peekable();
    while let Some(token) = tokens.next() {
        match token {
            "" => return Err("a subject has no empty part; remove the extra dot".into()),
            ">" if tokens.peek().is_some() => {
                return Err("> may only end a subject; * stands for one part".into());
            }
            "*" | ">" => {}
            _ if token.contains(['*', '>']) => {
                return Err(
                    "* and > stand only for whole parts of a subject, as in plant.*.alarms.>"
                        .into(),
                );
            }
            _ => {}
        }
    }
    Ok(text.to_owned())
}

fn subjects(nats: &Section) -> Result<Vec<String>, Error> {
    let mut subjects: Vec<String> = Vec::new();
    for item in nats
        .get("subjects")
        .map(|field| field.items())
        .unwrap_or_default()
    {
        let subject = item.parse(subject)?;
        if subject.contains(',') {
            return Err(item.error("has a comma; write several subjects as a list: [a.b, a.c]"));
        }
        if let Some(index) = subjects
            .iter()
            .position(|earlier| overlap(earlier, &subject))
        {
            return Err(item.error(format!(
                "items {} and {} can match the same message, which JetStream refuses; remove or narrow one",
                index + 1,
                subjects.len() + 1
            )));
        }
        if subjects.len() == MAX_SUBJECTS {
            return Err(item.error(format!("has more than {MAX_SUBJECTS} items; use wildcards")));
        }
        subjects.push(subject);
    }
    Ok(subjects)
}

pub fn overlap(a: &str, b: &str) -> bool {
    let (mut a, mut b) = (a.split('.'), b.split('.'));
    loop {
        match (a.next(), b.next()) {
            (None, None) | (Some(">"), Some(_)) | (Some(_), Some(">")) => return true,
            (Some(a), Some(b)) if a == b || a == "*" || b == "*" => {}
            _ => return false,
        }
    }
}

fn start(text: &str) -> Result<Start, String> {
    match text.to_ascii_lowercase().as_str() {
        "all" => Ok(Start::All),
        "new" => Ok(Start::New),
        _ => units::count(text, 1..=u64::MAX).map(Start::Sequence).or_else(|_| {
            text.parse().map(Start::Time).map_err(|_| {
                "write all, new, a sequence from 1, or a time with its zone, such as 2026-03-04T06:00:00Z"
                    .into()
            })
        }),
    }
}

fn login(nats: &Section, servers: &Servers) -> Result<NatsLogin, Error> {
    let user_key = nats.get("user");
    let credential = nats.credential(CREDENTIALS)?;
    let credential_key = credential.as_ref().map(|(_, field)| field);
    let in_url = servers.login(user_key.as_ref(), credential_key)?;
    let user = match &in_url {
        Some(login) => Some(login.user.clone()),
        None => user_key
            .as_ref()
            .map(|field| field.text())
            .transpose()?
            .filter(|user| !user.is_empty()),
    };
    if let Some(login) = in_url {
        match (login.secret(), credential_key) {
            (Some(password), _) => {
                return Ok(NatsLogin::Password {
                    user: login.user,
                    password,
                });
            }
            (None, None) => return Ok(NatsLogin::Token(Secret::Value(login.user.into()))),
            (None, Some(_)) => {}
        }
    }
    let Some((kind, field)) = credential else {
        return match user {
            Some(_) => Err(nats.missing("password", "user needs password or password_file")),
            None => Ok(NatsLogin::None),
        };
    };
    match (kind, user) {
        ("password" | "password_file", Some(user)) => Ok(NatsLogin::Password {
            user,
            password: field.secret()?,
        }),
        ("password", None) if field.text()?.is_empty() => Ok(NatsLogin::None),
        ("password" | "password_file", None) => {
            Err(nats.missing("user", "a password needs its user"))
        }
        (_, Some(_)) if user_key.is_some_and(|user| !field.overrides(&user)) => {
            Err(field.error("cannot be used together with user; keep one way to log in"))
        }
        ("nkey_file", _) => field.path().map(NatsLogin::NkeyFile),
        ("creds_file", _) => field.path().map(NatsLogin::CredsFile),
        _ => field.secret().map(NatsLogin::Token),
    }
}
