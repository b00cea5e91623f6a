//! How the client logs in, and what to tell the operator when a connection is refused or ends.

use std::time::Duration;

use async_nats::{ConnectError, ConnectErrorKind, ConnectOptions, Event};
use secrecy::{ExposeSecret, SecretString};

use super::{Error, Result};
use crate::config::{self, NatsLogin};

/// For the whole handshake, which is four round trips with TLS.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Secrets are read here, so each connection gets what the files hold now.
pub fn options(config: &config::Nats) -> Result<ConnectOptions> {
    let unusable = |error: &dyn std::fmt::Display| {
        Error::lasting(error, "Check the file, and that spool's user may read it.")
    };
    let expose = |secret: std::result::Result<SecretString, config::Error>| {
        secret
            .map(|text| text.expose_secret().to_owned())
            .map_err(|error| unusable(&error))
    };
    let mut options = match &config.login {
        NatsLogin::None => ConnectOptions::new(),
        NatsLogin::Password { user, password } => {
            ConnectOptions::with_user_and_password(user.clone(), expose(password.read())?)
        }
        NatsLogin::Token(token) => ConnectOptions::with_token(expose(token.read())?),
        NatsLogin::NkeyFile(path) => {
            let text = expose(config::read_secret_file(path))?;
            let seed = text
                .lines()
                .map(str::trim)
                .find(|line| line.starts_with("SU"));
            ConnectOptions::with_nkey(
                seed.ok_or_else(|| {
                    unusable(&format!("{} holds no user's nkey seed", path.display()))
                })?
                .into(),
            )
        }
        NatsLogin::CredsFile(path) => {
            ConnectOptions::with_credentials(&(expose(config::read_secret_file(path))? + "\n"))
                .map_err(|_| {
                    unusable(&format!(
                        "{} is not a NATS credentials file",
                        path.display()
                    ))
                })?
        }
    };
    if let Some(tls) = &config.tls {
        options = options.require_tls(true);
        if tls.handshake_first {
            options = options.tls_first();
        }
        if let Some(ca_file) = &tls.ca_file {
            options = options.add_root_certificates(ca_file.clone());
        }
        if let Some((certificate, key)) = &tls.identity {
            options = options.add_client_certificate(certificate.clone(), key.clone());
        }
    }
    Ok(options.name("spool").connection_timeout(CONNECT_TIMEOUT))
}

pub fn failure_of(event: Event) -> Option<Error> {
    match event {
        Event::Connected | Event::ClientError(_) => None,
        // The server serves us to the end, and a new connection might find no other.
        Event::LameDuckMode => None,
        Event::ServerError(error)
            if error
                .to_string()
                .to_lowercase()
                .contains("permissions violation") =>
        {
            Some(Error::lasting(
                format!("NATS says: {error}"),
                "Allow that subject for spool's user; see docs/security.md.",
            ))
        }
        Event::ServerError(error) => Some(Error::passing(format!("NATS says: {error}"))),
        Event::Disconnected | Event::Draining | Event::Closed | Event::SlowConsumer(_) => {
            Some(Error::passing("the connection to NATS was lost"))
        }
    }
}

pub fn explain(error: &ConnectError, config: &config::Nats) -> Error {
    let urls = config
        .urls
        .iter()
        .map(|url| url.as_str())
        .collect::<Vec<_>>()
        .join(", ");
    let words = error.to_string();
    let is_tls = ["certificate", "fatal alert"]
        .iter()
        .any(|word| words.to_lowercase().contains(word));
    let is_plain_first = config
        .urls
        .iter()
        .any(|url| !url.scheme().starts_with("ws"))
        && config.tls.as_ref().is_none_or(|tls| !tls.handshake_first);
    let is_mute =
        error.kind() == ConnectErrorKind::TimedOut || words.contains("expected INFO, got nothing");
    match error.kind() {
        // Such a server waits for us, and we for it. A dead link looks the same, so this is no
        // pause.
        _ if is_mute && is_plain_first => Error::passing(format!(
            "NATS at {urls} does not answer. If it has handshake_first, set nats.tls.handshake_first; \
             if that is its WebSocket port, write ws:// or wss://"
        )),
        _ if words.contains("corrupt message") => Error::lasting(
            format!("NATS at {urls} does not begin with TLS"),
            "Remove nats.tls.handshake_first, or write ws:// for a WebSocket port without TLS.",
        ),
        ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
            Error::lasting(
                format!("NATS at {urls} refuses our login"),
                "Check the user, password, token, nkey or creds under nats.",
            )
        }
        kind if kind == ConnectErrorKind::Tls || is_tls => Error::lasting(
            format!("TLS with NATS at {urls} fails: {words}"),
            "Check the files under nats.tls, the server's certificate, and this box's clock.",
        ),
        _ if words.contains("refused") => {
            Error::passing(format!("NATS at {urls} refuses connections"))
        }
        _ if words.contains("HTTP version") || words.contains("status code") => {
            Error::passing(format!(
                "NATS at {urls} cannot be reached: {words}. Check that this is its WebSocket port, and ws:// or wss://"
            ))
        }
        _ => Error::passing(format!("NATS at {urls} cannot be reached: {words}")),
    }
}
