//! Requests to one server: their settings, size limits and timeouts, and what is cached between
//! them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::TryStreamExt;
use parking_lot::Mutex;
use reqwest::Method;
use reqwest::header::{self, HeaderMap, HeaderValue};
use reqwest::multipart::{Form, Part};
use tokio::runtime::Handle;
use url::Url;

use super::answer::Asked;
use super::block::compress;
use super::error::{Class, Error, Landed};
use super::gateway::{Gateway, Parameters};
use super::http::{Failure, Http, Reply, Request};
use super::server::Table;
use super::settings::{OFF_WHILE_READING, Profile};
use super::statement::Statement;
use super::throttle::Throttle;
use crate::config;

/// Longer SQL goes in the body, since proxies limit the length of a URL. Counted as escaped.
const MAX_SQL_IN_URL_BYTES: usize = 4096;
const DEFAULT_MAX_QUERY_BYTES: usize = 256 << 10;
const MAX_REPLY_BYTES: usize = 8 << 20;
const MAX_BULKY_REPLY_BYTES: usize = 128 << 20;
/// How long cached answers are used, unless the server refuses a request first.
const CACHE_LIFETIME: Duration = Duration::from_mins(10);
/// A description of the table that took longer than this is not asked for again after a cut.
const SLOW_DESCRIPTION: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(15);
/// Where another replica could take the rows, one that is frozen must not hold them up for long.
const REPLICA_PATIENCE: Duration = Duration::from_secs(3);
const LONGEST_PATIENCE: Duration = Duration::from_secs(320);

/// Rows of text.
pub(super) type Rows = Vec<Vec<String>>;

/// Calls block, so they must come from outside the runtime.
pub(super) struct Connection {
    pub config: config::ClickHouse,
    url: Url,
    shown_url: String,
    runtime: Handle,
    throttle: Arc<Throttle>,
    cache: Mutex<Cache>,
    /// For light requests and for heavy ones. Each stall doubles our patience, in case it was only
    /// a slow link or server.
    stalls: [AtomicU32; 2],
    pub id: u64,
    /// Whether another replica could take the rows, which shortens the timeouts.
    is_replicated: AtomicBool,
}

/// What is read again after a refusal or a restart. It outlives a cut, since a slow link may not
/// stay up for long enough to ask it all again and then send rows.
#[derive(Default)]
struct Cache {
    http: Option<Http>,
    since: Option<Instant>,
    profile: Option<Arc<Profile>>,
    gateway: Gateway,
    answers: HashMap<String, Option<Rows>>,
    slow_table: Option<Table>,
    /// The last request got no answer.
    is_cut: bool,
    /// Some request has got no answer since the table was last described.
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
    /// The SQL reads it as the table [`EXTERNAL`].
    External {
        format: &'a str,
        structure: &'a str,
        rows: Vec<u8>,
    },
}

pub(super) const EXTERNAL: &str = "_spool";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effort {
    Light,
    Heavy,
    /// Heavy, and with a large answer.
    Bulky,
    Scan,
}

impl<'a> Query<'a> {
    pub fn new(sql: &'a str, parameters: Parameters, effort: Effort) -> Self {
        Self {
            sql,
            parameters,
            data: Data::None,
            effort,
            whole_reply: true,
        }
    }
}

impl Connection {
    pub fn new(
        config: &config::ClickHouse,
        url: &Url,
        runtime: Handle,
        throttle: Arc<Throttle>,
    ) -> Self {
        Self {
            config: config.clone(),
            url: url.clone(),
            shown_url: url[..url::Position::AfterPath]
                .trim_end_matches('/')
                .to_owned(),
            runtime,
            throttle,
            cache: Mutex::default(),
            stalls: Default::default(),
            id: fastrand::u64(..),
            is_replicated: AtomicBool::new(config.urls.len() > 1),
        }
    }

    /// Holds no credentials.
    pub fn url(&self) -> &str {
        &self.shown_url
    }

    pub fn set_replicated(&self, is_replicated: bool) {
        self.is_replicated.store(is_replicated, Relaxed);
    }

    /// Drops what is cached if a request got no answer and the server has restarted since.
    pub fn note_uptime(&self, uptime_seconds: u64) {
        let mut cache = self.cache.lock();
        let has_restarted = cache
            .since
            .is_some_and(|since| uptime_seconds <= since.elapsed().as_secs());
        if cache.was_cut && has_restarted {
            cache.profile = None;
        }
    }

    /// Runs `describe`, unless it was slow the last time and the link has been cut since.
    pub fn table(&self, describe: impl FnOnce() -> Result<Table, Error>) -> Result<Table, Error> {
        let was_cut = std::mem::take(&mut self.cache.lock().was_cut);
        if let Some(table) = self.cache.lock().slow_table.clone().filter(|_| was_cut) {
            return Ok(table);
        }
        let began = Instant::now();
        let table = describe()?;
        self.cache.lock().slow_table = (began.elapsed() > SLOW_DESCRIPTION).then(|| table.clone());
        Ok(table)
    }

    pub fn asked<'a>(&'a self, insert: Option<&'a Statement>) -> Asked<'a> {
        Asked {
            url: &self.shown_url,
            user: self.config.user.as_deref().unwrap_or("default"),
            insert,
        }
    }

    /// Runs one call of [`Server`](super::Server) with a profile that is neither old nor from
    /// before a refusal.
    pub fn call<T>(&self, work: impl FnOnce(&Profile) -> Result<T, Error>) -> Result<T, Error> {
        let unsent = |error: Error| {
            let class = if error.class == Class::Row {
                Class::Operator
            } else {
                error.class
            };
            Error {
                class,
                landed: Landed::Nothing,
                ..error
            }
        };
        let result = self
            .profile()
            .map_err(unsent)
            .and_then(|profile| work(&profile));
        let mut cache = self.cache.lock();
        let may_be_outdated = result
            .as_ref()
            .is_err_and(|error| !matches!(error.class, Class::Row | Class::Unsure));
        if may_be_outdated && !cache.is_cut {
            cache.profile = None;
        }
        result
    }

    fn profile(&self) -> Result<Arc<Profile>, Error> {
        {
            let mut cache = self.cache.lock();
            if let Some(profile) = cache.profile.clone()
                && cache
                    .since
                    .is_some_and(|since| since.elapsed() < CACHE_LIFETIME)
            {
                if cache.is_cut {
                    cache.http = Some(Http::open(&self.config, &self.url, cache.http.as_ref())?);
                }
                return Ok(profile);
            }
            let http = Http::open(&self.config, &self.url, cache.http.as_ref())?;
            *cache = Cache {
                http: Some(http),
                since: Some(Instant::now()),
                ..Cache::default()
            };
        }
        let rows = self.read_settings()?;
        let mut profile = Profile::parse(&rows).ok_or_else(|| self.asked(None).garbled())?;
        profile.gateway = self.probe_gateway(&profile)?;
        let profile = Arc::new(profile);
        self.cache.lock().profile = Some(profile.clone());
        Ok(profile)
    }

    /// Sends our settings in the URL, and then if need be in the SQL, and asks which of them have
    /// arrived.
    fn probe_gateway(&self, profile: &Profile) -> Result<Gateway, Error> {
        let mut lacking = String::new();
        for strips_settings in [false, true] {
            let sent = profile.for_gateway_probe();
            let mut gateway = Gateway {
                strips_settings,
                replaces_query_id: false,
            };
            self.cache.lock().gateway = gateway;
            let rows = self.rows(&Profile::query(), sent.clone(), Effort::Light)?;
            let arrived = Profile::parse(&rows).ok_or_else(|| self.asked(None).garbled())?;
            gateway.replaces_query_id = !arrived.has_query_id_of(&sent);
            match arrived.lacks(&sent) {
                Some(name) => name.clone_into(&mut lacking),
                None => return Ok(gateway),
            }
        }
        Err(Error::operator(
            format!(
                "the setting {lacking} reaches ClickHouse at {} neither in the URL nor in the SQL",
                self.shown_url
            ),
            "Let the gateway pass it on, or point clickhouse.url at ClickHouse itself.",
        ))
    }

    /// Reads the user's settings. A `limit` or the query cache in their profile could falsify the
    /// answer, so those are switched off, as far as the profile allows that.
    fn read_settings(&self) -> Result<Rows, Error> {
        /// An unknown setting, a read-only profile, a constraint.
        const FORBIDDEN: [u32; 3] = [115, 164, 452];
        let sql = Profile::query();
        let (limits, cache) = OFF_WHILE_READING.split_at(2);
        for names in [&OFF_WHILE_READING, limits, cache] {
            let parameters = names
                .iter()
                .map(|&name| (name.to_owned(), "0".to_owned()))
                .collect();
            match self.rows(&sql, parameters, Effort::Light) {
                Err(error) if error.code.is_some_and(|code| FORBIDDEN.contains(&code)) => {}
                rows => return rows,
            }
        }
        self.rows(&sql, Parameters::new(), Effort::Light)
    }

    /// The rows of a SELECT whose one column, `r`, is an array of strings. They travel as a single
    /// JSON value, so an answer that is cut short cannot pass for one with fewer rows.
    pub fn rows(
        &self,
        select: &str,
        parameters: Parameters,
        effort: Effort,
    ) -> Result<Rows, Error> {
        let sql = format!("SELECT groupArray(r) FROM ({select}) FORMAT JSONCompactEachRow");
        let body = self.run(Query::new(&sql, parameters, effort))?;
        let parsed = serde_json::from_str::<(Rows,)>(&String::from_utf8_lossy(&body));
        parsed
            .map(|(rows,)| rows)
            .map_err(|_| self.asked(None).garbled())
    }

    /// An answer that seldom changes and that we can do without: `None` if the server refuses it.
    pub fn cached(
        &self,
        question: &str,
        ask: impl FnOnce() -> Result<Rows, Error>,
    ) -> Result<Option<Rows>, Error> {
        if let Some(answer) = self.cache.lock().answers.get(question) {
            return Ok(answer.clone());
        }
        let answer = unless_refused(ask())?;
        self.cache
            .lock()
            .answers
            .insert(question.to_owned(), answer.clone());
        Ok(answer)
    }

    /// The body of a successful reply.
    pub fn run(&self, query: Query<'_>) -> Result<Vec<u8>, Error> {
        self.asked(None).success(self.send(query, &mut || {})?)
    }

    /// Runs an INSERT. With no chunks it stores nothing, but tries the login, grants, columns and
    /// settings.
    pub fn send_insert(
        &self,
        statement: &Statement,
        parameters: Parameters,
        chunks: &[Bytes],
        meanwhile: &mut dyn FnMut(),
    ) -> Result<(), Error> {
        // Heavy even when empty: a busy server can take many seconds to analyse a wide mapping.
        let query = Query::new(&statement.sql, parameters, Effort::Heavy);
        let reply = self.send(
            Query {
                data: Data::Insert(statement, chunks),
                ..query
            },
            meanwhile,
        )?;
        self.asked(Some(statement)).success(reply).map(drop)
    }

    pub fn send(&self, query: Query<'_>, meanwhile: &mut dyn FnMut()) -> Result<Reply, Error> {
        let asked = self.asked(if let Data::Insert(statement, _) = query.data {
            Some(statement)
        } else {
            None
        });
        let effort = query.effort;
        let stalls = &self.stalls[usize::from(effort != Effort::Light)];
        let stores_rows = matches!(query.data, Data::Insert(_, [_, ..]));
        let stopping = |landed| Error::new(Class::Transient, landed, "spool is stopping");
        let http = self
            .cache
            .lock()
            .http
            .clone()
            .ok_or_else(|| stopping(Landed::Nothing))?;
        let sending = http.send(self.request(query)?, self.throttle.clone());
        let task = self.runtime.spawn(async {
            let started = Instant::now();
            (sending.await, started.elapsed())
        });
        meanwhile();
        let (result, took) = self
            .runtime
            .block_on(task)
            .map_err(|_| stopping(Landed::Unknown))?;
        match result {
            Err(Failure::Stalled(_)) => _ = stalls.fetch_add(1, Relaxed),
            Ok(_) if (stores_rows || effort == Effort::Light) && took < self.first_patience() => {
                stalls.store(0, Relaxed)
            }
            _ => {}
        }
        let mut cache = self.cache.lock();
        cache.is_cut = result.is_err();
        cache.was_cut |= result.is_err();
        result.map_err(|failure| asked.failure(&failure))
    }

    fn first_patience(&self) -> Duration {
        if self.is_replicated.load(Relaxed) {
            REPLICA_PATIENCE
        } else {
            PATIENCE
        }
    }

    fn patience(&self, effort: Effort) -> Duration {
        let doubled =
            |first: Duration, stalls: &AtomicU32| first * (1 << stalls.load(Relaxed).min(8));
        match effort {
            Effort::Light => doubled(self.first_patience(), &self.stalls[0]).min(PATIENCE),
            Effort::Heavy | Effort::Bulky => {
                doubled(self.first_patience() * 4 / 3, &self.stalls[1]).min(LONGEST_PATIENCE)
            }
            Effort::Scan => PATIENCE * 60,
        }
    }

    fn request(&self, query: Query<'_>) -> Result<Request, Error> {
        let Query {
            sql,
            mut parameters,
            data,
            effort,
            whole_reply,
        } = query;
        let gateway = self.cache.lock().gateway;
        let sql = &*gateway.carry(sql, &mut parameters);
        let mut add =
            |name: &str, value: &str| parameters.push((name.to_owned(), value.to_owned()));
        let (mut headers, mut body) = (HeaderMap::new(), Vec::new());
        let escaped_bytes: usize = url::form_urlencoded::byte_serialize(sql.as_bytes())
            .map(str::len)
            .sum();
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
        if let Data::External {
            format,
            structure,
            rows,
        } = data
        {
            add(&format!("{EXTERNAL}_structure"), structure);
            add(&format!("{EXTERNAL}_format"), format);
            body = self.multipart(&mut headers, sql_in_body, rows)?;
        } else {
            if let Some(sql) = sql_in_body {
                let unsent =
                    |error| Error::new(Class::Transient, Landed::Nothing, format!("zstd: {error}"));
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
            && let Some(profile) = &self.cache.lock().profile
        {
            profile.set(
                &mut parameters,
                "max_query_size",
                &(2 * sql.len()).to_string(),
            );
        }
        let mut url = self.url.clone();
        url.query_pairs_mut().extend_pairs(parameters);
        let max_reply_bytes = if effort == Effort::Bulky {
            MAX_BULKY_REPLY_BYTES
        } else {
            MAX_REPLY_BYTES
        };
        Ok(Request {
            method: Method::POST,
            url,
            headers,
            body,
            patience: self.patience(effort),
            max_reply_bytes,
        })
    }

    /// ClickHouse takes a table beside a SELECT only as a form, and a form only uncompressed.
    fn multipart(
        &self,
        headers: &mut HeaderMap,
        sql: Option<&str>,
        rows: Vec<u8>,
    ) -> Result<Vec<Bytes>, Error> {
        let mut form = Form::new();
        if let Some(sql) = sql {
            form = form.text("query", sql.to_owned());
        }
        let form = form.part(EXTERNAL, Part::bytes(rows).file_name(EXTERNAL));
        let content_type =
            HeaderValue::try_from(format!("multipart/form-data; boundary={}", form.boundary()));
        headers.insert(
            header::CONTENT_TYPE,
            content_type.expect("a boundary is ASCII"),
        );
        // As chunks, like any other body, so that `http` counts, throttles and watches it.
        let chunks = self.runtime.block_on(form.into_stream().try_collect());
        chunks.map_err(|error| {
            Error::new(
                Class::Transient,
                Landed::Nothing,
                format!("cannot make a form: {error}"),
            )
        })
    }

    /// A request to `path` below our URL that needs nothing to be known of the server.
    pub fn send_plainly(
        &self,
        method: Method,
        path: &str,
        headers: HeaderMap,
        body: Vec<Bytes>,
    ) -> Result<Reply, Error> {
        let earlier = self.cache.lock().http.clone();
        let http = Http::open(&self.config, &self.url, earlier.as_ref())?;
        self.cache.lock().http = Some(http.clone());
        let mut url = self.url.clone();
        url.set_path(&format!("{}/{path}", self.url.path().trim_end_matches('/')));
        let request = Request {
            method,
            url,
            headers,
            body,
            patience: PATIENCE,
            max_reply_bytes: MAX_REPLY_BYTES,
        };
        // As a task, which a runtime that is shutting down cancels. Its timers would panic on this
        // thread.
        let sent = self.runtime.block_on(
            self.runtime
                .spawn(http.send(request, self.throttle.clone())),
        );
        let sent =
            sent.map_err(|_| Error::new(Class::Transient, Landed::Unknown, "spool is stopping"))?;
        sent.map_err(|failure| self.asked(None).failure(&failure))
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
