//! [`Server`] over HTTP.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use reqwest::header::{self, HeaderMap, HeaderValue};
use tokio::runtime::Handle;
use url::Url;

use super::answer::Asked;
use super::block::{Block, compress};
use super::dry_run::Screening;
use super::http::{Failure, Http, Reply, Request};
use super::server::{Class, Error, Landed, Pulse, Row, Server, Sought, Statement, Table, Token};
use super::settings::{OFF_WHILE_READING, Parameters, Profile};
use super::throttle::Throttle;
use super::{describe, dry_run, look};
use crate::config;

/// Longer SQL goes in the body, since proxies limit the length of a URL. Counted as escaped.
const MAX_SQL_IN_URL_BYTES: usize = 4096;
const DEFAULT_MAX_QUERY_BYTES: usize = 256 << 10;
/// How long to go by what seldom changes, unless the server refuses a request.
const MEMORY: Duration = Duration::from_secs(60);
/// A description of the table that took longer than this is not asked for again after a cut.
const SLOW_DESCRIPTION: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(15);
const MAX_PATIENCE_DOUBLINGS: u32 = 4;

/// Rows of text.
pub(super) type Rows = Vec<Vec<String>>;

/// One ClickHouse server. Calls block, so they must come from outside the runtime.
pub struct Client {
    pub(super) config: config::ClickHouse,
    url: Url,
    shown_url: String,
    runtime: Handle,
    throttle: Arc<Throttle>,
    session: Mutex<Session>,
    /// Each stall doubles our patience with heavy requests, in case it was only a slow link or server.
    stalls: AtomicU32,
    pub(super) screening: Mutex<Screening>,
}

/// What is read again after a refusal or a restart. It outlives a cut, since a slow link may not stay up
/// for long enough to ask it all again and then send rows.
#[derive(Default)]
struct Session {
    http: Option<Http>,
    since: Option<Instant>,
    profile: Option<Arc<Profile>>,
    answers: HashMap<String, Option<Rows>>,
    slow_table: Option<Table>,
    /// The last request got no answer.
    is_cut: bool,
    /// One has got none since the table was last asked for.
    was_cut: bool,
}

pub(super) struct Query<'a> {
    pub sql: &'a str,
    pub parameters: Parameters,
    pub data: Data<'a>,
    pub effort: Effort,
    /// Held back until the query has ended, and compressed. Otherwise it comes as it is computed.
    pub whole_reply: bool,
}

pub(super) enum Data<'a> {
    None,
    Insert(&'a Statement, &'a [Bytes]),
    /// RowBinary, which the SQL reads as the table [`EXTERNAL`].
    External {
        structure: &'a str,
        rows: Vec<u8>,
    },
}

pub(super) const EXTERNAL: &str = "_spool";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effort {
    Light,
    Heavy,
    Scan,
}

impl<'a> Query<'a> {
    pub fn new(sql: &'a str, parameters: Parameters, effort: Effort) -> Self {
        Self { sql, parameters, data: Data::None, effort, whole_reply: true }
    }
}

impl Client {
    /// One for each URL. They share `max_bytes_per_second`. The runtime must have threads of its own.
    pub fn new(config: &config::ClickHouse, runtime: Handle) -> Vec<Self> {
        let throttle = Arc::new(Throttle::new(config.max_bytes_per_second));
        let client = |url: &Url| Self {
            config: config.clone(),
            url: url.clone(),
            shown_url: url[..url::Position::AfterPath].trim_end_matches('/').to_owned(),
            runtime: runtime.clone(),
            throttle: throttle.clone(),
            session: Mutex::default(),
            stalls: AtomicU32::new(0),
            screening: Mutex::default(),
        };
        config.urls.iter().map(client).collect()
    }

    pub(super) fn asked<'a>(&'a self, insert: Option<&'a Statement>) -> Asked<'a> {
        Asked { url: &self.shown_url, user: self.config.user.as_deref().unwrap_or("default"), insert }
    }

    /// Runs one call of [`Server`] on a session that is neither old nor has seen a refusal.
    pub(super) fn call<T>(&self, work: impl FnOnce(&Profile) -> Result<T, Error>) -> Result<T, Error> {
        let unsent = |error: Error| {
            let class = if error.class == Class::Row { Class::Operator } else { error.class };
            Error { class, landed: Landed::Nothing, ..error }
        };
        let result = self.profile().map_err(unsent).and_then(|profile| work(&profile));
        let mut session = self.session.lock();
        if result.as_ref().is_err_and(|error| error.class != Class::Row) && !session.is_cut {
            session.profile = None;
        }
        result
    }

    fn profile(&self) -> Result<Arc<Profile>, Error> {
        {
            let mut session = self.session.lock();
            if let Some(profile) = session.profile.clone()
                && session.since.is_some_and(|since| since.elapsed() < MEMORY)
            {
                if session.is_cut {
                    session.http = Some(Http::open(&self.config, &self.url, session.http.as_ref())?);
                }
                return Ok(profile);
            }
            let http = Http::open(&self.config, &self.url, session.http.as_ref())?;
            *session = Session { http: Some(http), since: Some(Instant::now()), ..Session::default() };
        }
        let rows = self.read_settings()?;
        let profile = Arc::new(Profile::parse(&rows).ok_or_else(|| self.asked(None).garbled())?);
        self.session.lock().profile = Some(profile.clone());
        Ok(profile)
    }

    /// A profile can spoil this very question with a limit or a cache, and may also forbid switching them off.
    fn read_settings(&self) -> Result<Rows, Error> {
        /// An unknown setting, a read-only profile, a constraint.
        const FORBIDDEN: [u32; 3] = [115, 164, 452];
        let sql = Profile::query();
        let (limits, cache) = OFF_WHILE_READING.split_at(2);
        for names in [&OFF_WHILE_READING, limits, cache] {
            let parameters = names.iter().map(|&name| (name.to_owned(), "0".to_owned())).collect();
            match self.rows(&sql, parameters, Effort::Light) {
                Err(error) if error.code.is_some_and(|code| FORBIDDEN.contains(&code)) => {}
                rows => return rows,
            }
        }
        self.rows(&sql, Parameters::new(), Effort::Light)
    }

    /// The rows of a SELECT whose one column, `r`, is an array of strings. They travel as a single JSON
    /// value, so an answer that is cut short cannot pass for one with fewer rows.
    pub(super) fn rows(&self, select: &str, parameters: Parameters, effort: Effort) -> Result<Rows, Error> {
        let sql = format!("SELECT groupArray(r) FROM ({select}) FORMAT JSONCompactEachRow");
        let body = self.run(Query::new(&sql, parameters, effort))?;
        let parsed = serde_json::from_str::<(Rows,)>(&String::from_utf8_lossy(&body));
        parsed.map(|(rows,)| rows).map_err(|_| self.asked(None).garbled())
    }

    /// An answer that seldom changes and that we can do without: `None` if the server refuses it.
    pub(super) fn remembered(
        &self,
        question: &str,
        ask: impl FnOnce() -> Result<Rows, Error>,
    ) -> Result<Option<Rows>, Error> {
        if let Some(answer) = self.session.lock().answers.get(question) {
            return Ok(answer.clone());
        }
        let answer = unless_refused(ask())?;
        self.session.lock().answers.insert(question.to_owned(), answer.clone());
        Ok(answer)
    }

    /// The body of a successful reply.
    pub(super) fn run(&self, query: Query<'_>) -> Result<Vec<u8>, Error> {
        self.asked(None).success(self.send(query, &mut || {})?)
    }

    /// Runs an INSERT. With no chunks it stores nothing, but tries the login, grants, columns and settings.
    pub(super) fn send_insert(
        &self,
        statement: &Statement,
        parameters: Parameters,
        chunks: &[Bytes],
        meanwhile: &mut dyn FnMut(),
    ) -> Result<(), Error> {
        // Heavy even when empty: a busy server can take many seconds to analyse a wide mapping.
        let query = Query::new(&statement.sql, parameters, Effort::Heavy);
        let reply = self.send(Query { data: Data::Insert(statement, chunks), ..query }, meanwhile)?;
        self.asked(Some(statement)).success(reply).map(drop)
    }

    pub(super) fn send(&self, query: Query<'_>, meanwhile: &mut dyn FnMut()) -> Result<Reply, Error> {
        let asked =
            self.asked(if let Data::Insert(statement, _) = query.data { Some(statement) } else { None });
        let is_heavy = query.effort == Effort::Heavy;
        let stores_rows = matches!(query.data, Data::Insert(_, [_, ..]));
        let stopping = |landed| Error::new(Class::Transient, landed, "spool is stopping");
        let http = self.session.lock().http.clone().ok_or_else(|| stopping(Landed::Nothing))?;
        let sending = http.send(self.request(query)?, self.throttle.clone());
        let task = self.runtime.spawn(async {
            let started = Instant::now();
            (sending.await, started.elapsed())
        });
        meanwhile();
        let (result, took) = self.runtime.block_on(task).map_err(|_| stopping(Landed::Unknown))?;
        match result {
            Err(Failure::Stalled(_)) if is_heavy => {
                self.stalls.store(MAX_PATIENCE_DOUBLINGS.min(self.stalls.load(Relaxed) + 1), Relaxed);
            }
            Ok(_) if stores_rows && took < PATIENCE => self.stalls.store(0, Relaxed),
            _ => {}
        }
        let mut session = self.session.lock();
        session.is_cut = result.is_err();
        session.was_cut |= result.is_err();
        result.map_err(|failure| asked.failure(&failure))
    }

    fn request(&self, query: Query<'_>) -> Result<Request, Error> {
        let Query { sql, mut parameters, data, effort, whole_reply } = query;
        let mut add = |name: &str, value: &str| parameters.push((name.to_owned(), value.to_owned()));
        let (mut headers, mut body) = (HeaderMap::new(), Vec::new());
        let escaped_bytes: usize = url::form_urlencoded::byte_serialize(sql.as_bytes()).map(str::len).sum();
        let sql_in_body = (escaped_bytes > MAX_SQL_IN_URL_BYTES).then_some(sql);
        if sql_in_body.is_none() {
            add("query", sql);
        }
        if whole_reply {
            add("wait_end_of_query", "1");
            if !matches!(data, Data::Insert(..)) {
                headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("zstd"));
            }
        }
        if let Data::External { structure, rows } = data {
            add(&format!("{EXTERNAL}_structure"), structure);
            add(&format!("{EXTERNAL}_format"), "RowBinary");
            body = multipart(&mut headers, sql_in_body, rows);
        } else {
            if let Some(sql) = sql_in_body {
                let unsent = |error| Error::new(Class::Transient, Landed::Nothing, format!("zstd: {error}"));
                body.push(compress(format!("{sql}\n").as_bytes()).map_err(unsent)?);
            }
            if let Data::Insert(_, chunks) = data {
                body.extend_from_slice(chunks);
            }
            if !body.is_empty() {
                headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static("zstd"));
            }
        }
        if sql.len() > DEFAULT_MAX_QUERY_BYTES / 2
            && let Some(profile) = &self.session.lock().profile
        {
            profile.set(&mut parameters, "max_query_size", &(2 * sql.len()).to_string());
        }
        let mut url = self.url.clone();
        url.query_pairs_mut().extend_pairs(parameters);
        let patience = match effort {
            Effort::Light => PATIENCE,
            Effort::Heavy => PATIENCE * 4 / 3 * (1 << self.stalls.load(Relaxed)),
            Effort::Scan => PATIENCE * 60,
        };
        Ok(Request { url, headers, body, patience })
    }
}

/// `None` if the server answered, and its answer was no.
pub(super) fn unless_refused<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.class == Class::Operator && error.code.is_some() => Ok(None),
        Err(error) => Err(error),
    }
}

/// ClickHouse takes a table beside a SELECT only as a form, and a form only uncompressed.
fn multipart(headers: &mut HeaderMap, sql: Option<&str>, rows: Vec<u8>) -> Vec<Bytes> {
    // Random, so that no payload holds it.
    let boundary = format!("{:032x}", fastrand::u128(..));
    let content_type = HeaderValue::try_from(format!("multipart/form-data; boundary={boundary}"));
    headers.extend(content_type.ok().map(|value| (header::CONTENT_TYPE, value)));
    let part = format!("--{boundary}\r\nContent-Disposition: form-data; name=");
    let query = sql.map(|sql| format!("{part}\"query\"\r\n\r\n{sql}\r\n")).unwrap_or_default();
    let head = format!("{query}{part}\"{EXTERNAL}\"; filename=\"{EXTERNAL}\"\r\n\r\n");
    vec![head.into(), rows.into(), format!("\r\n--{boundary}--\r\n").into()]
}

impl Server for Client {
    fn url(&self) -> &str {
        &self.shown_url
    }

    fn pulse(&self) -> Result<Pulse, Error> {
        const SQL: &str = "SELECT [toString(uptime()),toString(toUnixTimestamp(now())),hostName()] AS r";
        let parse = |rows: Rows| {
            let [uptime, now, host] = <[String; 3]>::try_from(rows.into_iter().next()?).ok()?;
            let (uptime, now) = (uptime.parse::<u32>().ok()?, now.parse::<u32>().ok()?);
            Some(Pulse {
                uptime_seconds: uptime.into(),
                started_at: i64::from(now) - i64::from(uptime),
                host,
            })
        };
        let pulse = self.call(|profile| {
            parse(self.rows(SQL, profile.for_catalog(), Effort::Light)?)
                .ok_or_else(|| self.asked(None).garbled())
        })?;
        let mut session = self.session.lock();
        if session.was_cut
            && session.since.is_some_and(|since| pulse.uptime_seconds <= since.elapsed().as_secs())
        {
            session.profile = None;
        }
        Ok(pulse)
    }

    fn describe(&self) -> Result<Table, Error> {
        self.call(|profile| {
            let was_cut = std::mem::take(&mut self.session.lock().was_cut);
            if let Some(table) = self.session.lock().slow_table.clone().filter(|_| was_cut) {
                return Ok(table);
            }
            let began = Instant::now();
            let table = describe::describe(self, profile)?;
            self.session.lock().slow_table = (began.elapsed() > SLOW_DESCRIPTION).then(|| table.clone());
            Ok(table)
        })
    }

    fn insert(
        &self,
        statement: &Statement,
        token: Token,
        block: &Block,
        meanwhile: &mut dyn FnMut(),
    ) -> Result<(), Error> {
        let mut pending = Some(meanwhile);
        let mut once = || pending.take().into_iter().for_each(|meanwhile| meanwhile());
        let result = self.call(|profile| {
            let mut parameters = profile.for_insert(statement, &self.config.settings)?;
            profile.set(&mut parameters, "insert_deduplication_token", &token.to_string());
            parameters.push(("query_id".to_owned(), token.to_string()));
            self.send_insert(statement, parameters, &block.chunks, &mut once)
        });
        once();
        result
    }

    fn ensure_ended(&self, token: Token) -> Result<(), Error> {
        self.call(|profile| look::ensure_ended(self, profile, token))
    }

    fn count_identities(
        &self,
        statement: &Statement,
        sought: &[Sought],
        after: Option<Token>,
    ) -> Result<Vec<u32>, Error> {
        self.call(|profile| look::Look::begin(self, profile, statement, after)?.identities(sought))
    }

    fn count_payloads(
        &self,
        statement: &Statement,
        hashes: &[u64],
        after: Option<Token>,
    ) -> Result<Vec<u32>, Error> {
        self.call(|profile| look::Look::begin(self, profile, statement, after)?.payloads(hashes))
    }

    fn first_refused(&self, table: &Table, rows: &[Row<'_>]) -> Result<Option<(usize, String)>, Error> {
        self.call(|profile| dry_run::first_refused(self, profile, table, rows))
    }

    fn past_ttl(&self, table: &Table, rows: &[Row<'_>]) -> Result<Vec<bool>, Error> {
        match table.dry_run.as_ref().and_then(|dry_run| dry_run.expired.as_ref()) {
            Some(sql) => self.call(|profile| dry_run::past_ttl(self, profile, table, sql, rows)),
            None => Ok(vec![false; rows.len()]),
        }
    }
}
