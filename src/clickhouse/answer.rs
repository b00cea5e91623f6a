//! What an answer, or the lack of one, means: who can mend it, and what it may have left in the
//! table.

use std::io::{self, ErrorKind};

use super::error::{Class, Error, Landed, causes, root_cause};
use super::http::{Failure, Reply};
use super::mapping::Mapping;
use super::sql::identifier;
use super::statement::Statement;

const IN_A_VIEW: &str = "while pushing to view ";
const CHECK_URL: &str =
    "Point clickhouse.url at ClickHouse's HTTP port, or fix the proxy in front of it.";

/// Who was asked, and by whom.
pub struct Asked<'a> {
    pub url: &'a str,
    pub user: &'a str,
    /// If it was an INSERT.
    pub insert: Option<&'a Statement>,
}

impl Asked<'_> {
    /// The body of ClickHouse's own clean 200.
    pub fn success(&self, reply: Reply) -> Result<Vec<u8>, Error> {
        let expected = self.insert.is_none() || reply.body.is_empty();
        let clean = reply.status == 200 && reply.from_clickhouse && reply.exception_code.is_none();
        if clean && reply.whole && expected {
            Ok(reply.body)
        } else {
            Err(self.refusal(&reply))
        }
    }

    /// The meaning of a reply that is no success.
    pub fn refusal(&self, reply: &Reply) -> Error {
        let body = String::from_utf8_lossy(&reply.body);
        match (reply.exception_code, exception_in(&body)) {
            (Some(code), found) => self.exception(code, found.map_or(&body, |(_, text)| text)),
            // It had begun to answer, so it had begun to work.
            (None, Some((code, text))) => Error {
                landed: Landed::Unknown,
                ..self.exception(code, text)
            },
            (None, None) if reply.status == 200 && reply.from_clickhouse => self.garbled(),
            (None, None) => self.status(reply.status, &body),
        }
    }

    pub fn garbled(&self) -> Error {
        self.error(
            Class::Transient,
            Landed::Unknown,
            "sent an answer that is cut short or garbled",
        )
    }

    pub fn failure(&self, failure: &Failure) -> Error {
        let error = match failure {
            Failure::Http(error) => error,
            Failure::Stalled(patience) => {
                let what = format!("has not answered for {} s", patience.as_secs());
                // A replica also stalls while ZooKeeper is away, however small the batch.
                let is_replica = self.insert.is_some_and(|insert| insert.replicated);
                let class = if is_replica {
                    Class::Transient
                } else {
                    self.interrupted()
                };
                return self.error(class, Landed::Unknown, &what);
            }
        };
        let cause = root_cause(error);
        let landed = if error.is_connect() {
            Landed::Nothing
        } else {
            Landed::Unknown
        };
        if let Some((what, fix)) = handshake_trouble(&cause) {
            return self
                .error(Class::Operator, landed, &format!("{what} ({cause})"))
                .with_fix(fix);
        }
        if !error.is_connect() {
            return self.error(
                self.interrupted(),
                landed,
                &format!("lost the connection: {cause}"),
            );
        }
        let kind = causes(error)
            .filter_map(|cause| cause.downcast_ref::<io::Error>())
            .last();
        let what = match kind.map(io::Error::kind) {
            Some(ErrorKind::ConnectionRefused) => "refuses connections".to_owned(),
            _ if error.is_timeout() => "does not answer attempts to connect".to_owned(),
            _ => format!("cannot be reached: {cause}"),
        };
        self.error(Class::Transient, landed, &what)
    }

    fn interrupted(&self) -> Class {
        if self.insert.is_some() {
            Class::Strained
        } else {
            Class::Transient
        }
    }

    fn error(&self, class: Class, landed: Landed, what: &str) -> Error {
        Error::new(class, landed, format!("ClickHouse at {} {what}", self.url))
    }

    /// An answer with no exception in it, most likely a proxy's. Of its body only the title is
    /// repeated, since the rest may echo our login.
    fn status(&self, status: u16, body: &str) -> Error {
        if status == 400 && body.contains("is for clickhouse-client program") {
            let port = between(body, "You must use port ", " for HTTP")
                .and_then(|port| port.parse::<u16>().ok());
            let named = port
                .map(|port| format!(" The server says that it is {port}."))
                .unwrap_or_default();
            let what = "says that this is its native port, which is for clickhouse-client";
            let fix = format!("Put its HTTP port into clickhouse.url.{named}");
            return self
                .error(Class::Operator, Landed::Nothing, what)
                .with_fix(fix);
        }
        let (class, landed, fix) = match status {
            200..300 => (Class::Operator, Landed::Unknown, Some(CHECK_URL)),
            300..400 => (
                Class::Operator,
                Landed::Nothing,
                Some("Set clickhouse.url to the final address."),
            ),
            400 => (
                Class::Operator,
                Landed::Nothing,
                Some("Check clickhouse.url and clickhouse.tls."),
            ),
            401 | 403 => (
                Class::Operator,
                Landed::Nothing,
                Some("Check clickhouse.user and its password."),
            ),
            404 | 405 | 414 | 431 => (Class::Operator, Landed::Nothing, Some(CHECK_URL)),
            407 => (
                Class::Operator,
                Landed::Nothing,
                Some("Check the login in clickhouse.proxy."),
            ),
            413 => (
                Class::TooLarge,
                Landed::Nothing,
                Some("Raise the proxy's limit on request bodies."),
            ),
            408 | 504 => (self.interrupted(), Landed::Unknown, None),
            429 | 500.. => (Class::Transient, Landed::Unknown, None),
            _ => (Class::Operator, Landed::Unknown, Some(CHECK_URL)),
        };
        let reason = match status {
            200..300 => Some("without ClickHouse's headers"),
            300..400 => Some("a redirect"),
            _ => between(body, "<title>", "</title>")
                .map(|title| title.trim_start_matches(|c: char| c.is_ascii_digit() || c == ' '))
                .or_else(|| {
                    reqwest::StatusCode::from_u16(status)
                        .ok()?
                        .canonical_reason()
                }),
        };
        let reason = reason
            .map(|reason| format!(" ({reason})"))
            .unwrap_or_default();
        let what = format!("is not what answers: something else says HTTP {status}{reason}");
        Error {
            fix: fix.map(str::to_owned),
            ..self.error(class, landed, &what)
        }
    }

    fn exception(&self, code: u32, text: &str) -> Error {
        let explained = Mapping::explain(text.split("Stack trace").next().unwrap_or(text));
        let words = explained.as_str();
        let grant = missing_grant(text).filter(|_| code == 497);
        let grant_fix = grant.map(|grant| format!("GRANT {grant} TO {}", identifier(self.user)));

        if let Some(view) = self.failing_view(text) {
            let what = format!("cannot fill the view {view}: {words} (code {code})");
            let fix =
                grant_fix.unwrap_or_else(|| format!("Fix or drop the materialized view {view}."));
            return self
                .error(Class::Operator, Landed::Unknown, &what)
                .with_fix(fix);
        }
        let (class, mut landed) = classify(code, text);
        // One view or shard can refuse after another has committed.
        let spreads = self
            .insert
            .is_some_and(|insert| insert.feeds_views || insert.is_distributed());
        let is_our_grant = |insert: &Statement| {
            let on = format!(" ON {}.{}", insert.database, insert.table);
            grant.is_some_and(|grant| {
                grant.starts_with("INSERT") && grant.replace('`', "").ends_with(&on)
            })
        };
        let is_for_a_view = code == 497 && self.insert.is_some_and(|insert| !is_our_grant(insert));
        let is_login = matches!(code, 192..=195 | 516);
        let is_refused_at_login = is_login && is_local(text);
        let may_have_spread = spreads && !is_refused_at_login;
        if landed == Landed::Nothing && (is_for_a_view || may_have_spread) {
            landed = Landed::Unknown;
        }
        let error = match class {
            Class::Row => return Error::new(class, landed, words),
            _ if is_login => {
                let words = words.lines().next().unwrap_or_default();
                self.error(
                    class,
                    landed,
                    &format!("refuses the login: {words} (code {code})"),
                )
            }
            _ => Error {
                code: Some(code),
                ..self.error(class, landed, &format!("says: {words} (code {code})"))
            },
        };
        let advice = (class == Class::Operator).then(|| advice(code).to_owned());
        Error {
            fix: grant_fix.or(advice),
            ..error
        }
    }

    fn failing_view<'t>(&self, text: &'t str) -> Option<&'t str> {
        let (_, rest) = text.rsplit_once(IN_A_VIEW)?;
        // Before a closing quote, the words are more likely part of a refused payload.
        let is_servers = self.insert?.feeds_views || !rest.contains('\'');
        is_servers.then(|| {
            rest.split_whitespace()
                .next()
                .unwrap_or_default()
                .trim_end_matches(['.', ':'])
        })
    }
}

/// `Landed` is for a table with no views or shards.
fn classify(code: u32, text: &str) -> (Class, Landed) {
    match code {
        252 if text.contains("Too many partitions") => (Class::TooLarge, Landed::Nothing),
        202 | 252 => (Class::Transient, Landed::Nothing),
        // The whole server is short of memory, whatever the batch.
        241 if text.contains("(total)") => (Class::Transient, Landed::Unknown),
        // A short body, a timeout, a memory limit.
        3 | 32 | 33 | 159 | 209 | 241 => (Class::Strained, Landed::Unknown),
        201
        | 203
        | 210
        | 216
        | 225
        | 236
        | 242..=244
        | 279
        | 285
        | 286
        | 319
        | 394
        | 425
        | 439
        | 473 => (Class::Transient, Landed::Unknown),
        499 | 574 | 667 | 745 | 999..=1001 => (Class::Transient, Landed::Unknown),
        6
        | 25..=27
        | 38
        | 41
        | 53
        | 69
        | 70
        | 72
        | 117
        | 128
        | 131
        | 153
        | 321
        | 349
        | 376
        | 395
        | 407 => (Class::Row, Landed::Others),
        190 | 469 | 563 | 675 | 676 | 691 => (Class::Row, Landed::Others),
        16 | 44 | 47 | 60 | 62 | 81 | 115 | 164 | 192..=195 | 291 | 452 | 497 | 516 => {
            (Class::Operator, Landed::Nothing)
        }
        _ => (Class::Operator, Landed::Unknown),
    }
}

fn advice(code: u32) -> &'static str {
    match code {
        192..=195 | 516 => {
            "Check clickhouse.user and its password, and the hosts that it may connect from."
        }
        60 | 81 => "Create the table, or correct clickhouse.database and clickhouse.sink_table.",
        16 | 44 | 46 | 47 | 62 => "Correct clickhouse.columns, or the table.",
        115 => "Correct clickhouse.settings.",
        164 => "Give the user a profile with readonly = 0.",
        452 => "Take the setting out of clickhouse.settings, or allow it in the user's profile.",
        291 | 497 => "Grant the user INSERT on the table.",
        158 | 191 | 307 | 396 => "Raise that limit in the user's profile.",
        _ => "See the server's log. Rows wait in the spool until this is fixed.",
    }
}

/// Whether the server that we asked threw it, as opposed to one of its shards.
fn is_local(text: &str) -> bool {
    !text.contains("Received from")
}

/// The code and the text of the first exception in a body.
fn exception_in(body: &str) -> Option<(u32, &str)> {
    body.match_indices("Code: ").find_map(|(start, prefix)| {
        let (code, rest) = body[start + prefix.len()..].split_once(['.', ','])?;
        let is_exception = rest.starts_with(" DB::") || rest.starts_with(" e.displayText()");
        Some((code.parse().ok().filter(|_| is_exception)?, &body[start..]))
    })
}

/// Such as `INSERT(raw) ON opex.telemetry`.
fn missing_grant(text: &str) -> Option<&str> {
    let (_, rest) = text
        .split_once("have the grant ")
        .or_else(|| text.split_once("have grant "))?;
    let end = [". (", ": ", ". ", "\n"]
        .iter()
        .filter_map(|tail| rest.find(tail))
        .min();
    Some(rest[..end.unwrap_or(rest.len())].trim_end_matches('.'))
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> Option<&'a str> {
    Some(text.split_once(start)?.1.split_once(end)?.0)
}

/// rustls's errors arrive wrapped in several layers, which leave only their words to go by.
fn handshake_trouble(cause: &str) -> Option<(&'static str, &'static str)> {
    let has = |words: &[&str]| words.iter().any(|word| cause.contains(word));
    Some(if has(&["invalid peer certificate"]) {
        if has(&["expired", "Expired", "not valid yet", "NotValidYet"]) {
            (
                "has a certificate that is expired or not yet valid",
                "Renew it, or set this box's clock.",
            )
        } else if has(&["not valid for name", "NotValidForName"]) {
            (
                "has a certificate for another name",
                "Use a name from the certificate in clickhouse.url.",
            )
        } else {
            (
                "has a certificate that is not trusted",
                "Set clickhouse.tls.ca_file to its authority.",
            )
        }
    } else if has(&["received fatal alert"]) && !has(&["InternalError"]) {
        (
            "refuses our TLS handshake",
            "Check clickhouse.tls.cert_file and key_file.",
        )
    } else if has(&["received corrupt message"]) {
        (
            "does not speak TLS",
            "Use http:// in clickhouse.url, or the server's HTTPS port.",
        )
    } else if has(&["proxy authorization required"]) {
        (
            "is behind a proxy that refuses our login",
            "Check the login in clickhouse.proxy.",
        )
    } else {
        return None;
    })
}
