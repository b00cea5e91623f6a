//! Server URLs, with any credentials taken out of them, and the address to listen on.

use std::net::{Ipv4Addr, SocketAddr};

use percent_encoding::percent_decode_str;
use url::Url;

use super::field::Field;
use super::{Error, Secret, units};

const ENCODE_IT: &str = "a password in a URL must be percent-encoded";

/// What stood before the `@`.
#[derive(Clone, PartialEq)]
pub struct UrlLogin {
    pub user: String,
    pub password: Option<String>,
}

pub struct Servers<'a> {
    pub urls: Vec<Url>,
    login: Option<(UrlLogin, Field<'a>)>,
}

impl<'a> Servers<'a> {
    /// Reads one URL, a list, or several with commas between. `complete` checks one and fills in
    /// what it omits.
    pub fn read(
        field: Option<Field<'a>>,
        complete: impl Fn(&str) -> Result<Url, String>,
    ) -> Result<Self, Error> {
        let Some(field) = field else {
            return Ok(Self {
                urls: vec![complete("127.0.0.1").map_err(Error::new)?],
                login: None,
            });
        };
        let (mut urls, mut login) = (Vec::new(), None);
        for item in field.items() {
            let text = item.text()?;
            let several = !text.contains('@') || text.split(',').all(|part| part.contains("://"));
            for text in text.split(|c| several && c == ',') {
                let mut url = complete(text.trim()).map_err(|message| item.error(message))?;
                if let Some(found) = take_login(&mut url).map_err(|message| item.error(message))?
                    && *login.get_or_insert_with(|| found.clone()) != found
                {
                    return Err(item.error(
                        "the URLs hold different logins; use the same one on every server",
                    ));
                }
                urls.push(url);
            }
        }
        if urls.is_empty() {
            return Err(field.error("the list is empty; give at least one URL"));
        }
        Ok(Self {
            urls,
            login: login.map(|login| (login, field)),
        })
    }

    /// The login in the URLs, unless a pipeline replaces it with keys of its own.
    pub fn login(
        &self,
        user: Option<&Field>,
        credential: Option<&Field>,
    ) -> Result<Option<UrlLogin>, Error> {
        let Some((login, url)) = &self.login else {
            return Ok(None);
        };
        let credential = credential.filter(|_| login.password.is_some());
        let mut login = login.clone();
        for key in [user, credential].into_iter().flatten() {
            if key.is_own() == url.is_own() {
                return Err(key.error(format!(
                    "the URL on line {} holds a login too; keep one",
                    url.node.line
                )));
            }
        }
        if let Some(user) = user.filter(|user| user.overrides(url)) {
            login.user = user.text()?;
        }
        if credential.is_some_and(|credential| credential.overrides(url)) {
            login.password = None;
        }
        Ok(Some(login))
    }
}

impl UrlLogin {
    pub fn secret(&self) -> Option<Secret> {
        self.password
            .as_deref()
            .map(|password| Secret::Value(password.into()))
    }
}

fn take_login(url: &mut Url) -> Result<Option<UrlLogin>, String> {
    if url.username().is_empty() && url.password().is_none() {
        return Ok(None);
    }
    let decode =
        |text| String::from_utf8(percent_decode_str(text).collect()).map_err(|_| ENCODE_IT);
    let login = UrlLogin {
        user: decode(url.username())?,
        password: url.password().map(decode).transpose()?,
    };
    url.set_password(None)
        .and_then(|()| url.set_username(""))
        .map_err(|()| "the URL has no host")?;
    Ok(Some(login))
}

/// Parses a URL whose scheme, if it has one, must be among `schemes`. The first is the default.
fn parse(text: &str, schemes: &[&str]) -> Result<Url, String> {
    let (scheme, rest) = text.split_once("://").unwrap_or((schemes[0], text));
    if !schemes
        .iter()
        .any(|known| known.eq_ignore_ascii_case(scheme))
    {
        return Err(format!(
            "the URL must begin with {}://",
            schemes.join(":// or ")
        ));
    }
    let url = Url::parse(&format!("{scheme}://{rest}")).map_err(|error| {
        format!(
            "not a URL ({error}); write {}://host:port. Note that {ENCODE_IT}",
            schemes[0]
        )
    })?;
    // A raw / ? or # in a password ends the host early, and would leave the rest where it gets
    // printed.
    if url.path().contains('@') || url.query().is_some() || url.fragment().is_some() {
        return Err(format!(
            "the URL may not have a ? or # part; use the keys for options and logins. Note that {ENCODE_IT}"
        ));
    }
    if url.host_str().is_none_or(str::is_empty)
        || url.port() == Some(0)
        || (url.path().starts_with("//") && url.path().len() > 2)
    {
        return Err(format!(
            "not a server's URL; write {}://host:port",
            schemes[0]
        ));
    }
    Ok(url)
}

pub fn nats(text: &str, tls: bool) -> Result<Url, String> {
    let mut url = parse(text, &["nats", "tls", "ws", "wss"])?;
    match url.scheme() {
        "ws" if tls => {
            return Err("tls is set, but a ws:// URL is not encrypted; write wss://".into());
        }
        // A proxy may route by the path, and the ports are those of HTTP.
        "ws" | "wss" => return Ok(url),
        _ => {}
    }
    if !url.path().trim_matches('/').is_empty() {
        return Err("a NATS URL has no path; write nats://host:port".into());
    }
    url.set_path("");
    let host = url.host_str().map(str::to_ascii_lowercase);
    url.set_host(host.as_deref())
        .map_err(|error| error.to_string())?;
    url.set_port(url.port().or(Some(4222)))
        .map_err(|()| "the URL has no host")?;
    Ok(url)
}

pub fn clickhouse(text: &str, tls: bool) -> Result<Url, String> {
    let mut url = if text.contains("://") {
        parse(text, &["http", "https"])?
    } else {
        // Under http the parser would hide a port of 80, and it could not be told from none.
        let port = Url::parse(&format!("any://{text}"))
            .ok()
            .and_then(|url| url.port());
        let secure = tls || matches!(port, Some(443 | 8443));
        let mut url = parse(text, &[if secure { "https" } else { "http" }])?;
        url.set_port(port.or(Some(if secure { 8443 } else { 8123 })))
            .map_err(|()| "the URL has no host")?;
        url
    };
    if tls && url.scheme() == "http" {
        return Err(
            "tls is set, but an http:// URL is not encrypted; write https://, or tls: false".into(),
        );
    }
    url.set_path(&format!("{}/", url.path().trim_end_matches('/')));
    Ok(url)
}

pub fn proxy(text: &str) -> Result<Url, String> {
    parse(text, &["http", "https"])
}

pub fn listen(text: &str) -> Result<Option<SocketAddr>, String> {
    let text = text.to_ascii_lowercase();
    let text = text.trim_start_matches("http://").trim_end_matches('/');
    let on = |ip: Ipv4Addr, port: &str| {
        port.parse()
            .ok()
            .map(|port: u16| SocketAddr::from((ip, port)))
    };
    let address = match text.split_once(':') {
        None if units::boolean(text) == Ok(false) => return Ok(None),
        None => on(Ipv4Addr::LOCALHOST, text),
        Some(("localhost", port)) => on(Ipv4Addr::LOCALHOST, port),
        Some(("", port)) => on(Ipv4Addr::UNSPECIFIED, port),
        Some(_) => text.parse().ok(),
    };
    address
        .map(Some)
        .ok_or_else(|| "write an IP address and a port, such as 127.0.0.1:9464, or off".into())
}
