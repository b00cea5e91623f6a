//! Getting our settings through a gateway that forwards only some of a URL's parameters, as chproxy
//! does.
//!
//! The token always travels in the SQL too, so that a gateway which appears after the last probe
//! cannot strip it.

use super::ddl;

use super::sql::{identifier, string};

/// The parameters of a request's URL.
pub type Parameters = Vec<(String, String)>;

pub const TOKEN: &str = "insert_deduplication_token";
/// They are read by the HTTP server, and mean nothing in SQL.
const FOR_HTTP: [&str; 6] = [
    "query_id",
    "session_id",
    "session_check",
    "enable_http_compression",
    "send_progress_in_http_headers",
    "http_write_exception_in_output_format",
];

/// What a gateway in front of the server does to requests, as the last probe found. With no
/// gateway, both are false.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Gateway {
    pub strips_settings: bool,
    pub replaces_query_id: bool,
}

impl Gateway {
    /// `sql` with the settings that it must carry. Those that need not stay in the URL leave
    /// `parameters`.
    pub fn carry(self, sql: &str, parameters: &mut Parameters) -> String {
        let is_carried =
            |name: &str| name == TOKEN || (self.strips_settings && !FOR_HTTP.contains(&name));
        let carried = parameters.iter().filter(|(name, _)| is_carried(name));
        let settings = Vec::from_iter(
            carried.map(|(name, value)| format!("{}={}", spelled(name), string(value))),
        );
        if settings.is_empty() {
            return sql.to_owned();
        }
        let clause = format!("SETTINGS {}", settings.join(","));
        if sql.starts_with("SELECT") || sql.starts_with("WITH") {
            // The only SELECT with a token is the probe, and that must show what arrives through
            // the SQL alone.
            parameters.retain(|(name, _)| !is_carried(name));
            return format!("{sql} {clause}");
        }
        match ddl::cut(sql, ")").filter(|_| sql.starts_with("INSERT")) {
            Some((columns, rest)) => format!("{columns}) {clause} {rest}"),
            None => sql.to_owned(),
        }
    }
}

fn spelled(name: &str) -> String {
    let is_plain = name
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if is_plain {
        name.to_owned()
    } else {
        identifier(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_follow_the_columns_whatever_they_are_named_and_stay_text() {
        let pairs = [(TOKEN, "t"), ("query_id", "t"), ("odd name", "it's")];
        let mut parameters = pairs
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .to_vec();
        let gateway = Gateway {
            strips_settings: true,
            replaces_query_id: true,
        };
        assert_eq!(
            gateway.carry(
                r"INSERT INTO `d)`.`t` (`a\`) b`) FORMAT Native",
                &mut parameters
            ),
            format!(
                r"INSERT INTO `d)`.`t` (`a\`) b`) SETTINGS {TOKEN}='t',`odd name`='it\'s' FORMAT Native"
            )
        );
    }
}
