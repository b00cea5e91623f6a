//! Requests about a table that is no pipeline's.

use bytes::Bytes;
use reqwest::Method;
use reqwest::header::{self, HeaderMap, HeaderValue};

use super::block::compress;
use super::client::{Client, Effort};
use super::server::{Class, Error, Landed};

impl Client {
    /// One request, with no token and no setting. It works where a pipeline pauses because those do not arrive.
    pub fn insert_plainly(&self, sql: &str, rows: &[u8]) -> Result<(), Error> {
        let unsent = |error| Error::new(Class::Transient, Landed::Nothing, format!("zstd: {error}"));
        let body: Bytes = compress(&[sql.as_bytes(), b"\n", rows].concat()).map_err(unsent)?;
        let headers = HeaderMap::from_iter([(header::CONTENT_ENCODING, HeaderValue::from_static("zstd"))]);
        let reply = self.send_plainly(Method::POST, "", headers, vec![body])?;
        self.asked(None).success(reply).map(drop)
    }

    /// Runs a SELECT whose one column, `r`, is an array of `N` strings, and has `parse` read each row.
    pub fn select<const N: usize, T>(
        &self,
        select: &str,
        parse: impl Fn([String; N]) -> Option<T>,
    ) -> Result<Vec<T>, Error> {
        let rows = self.call(|profile| self.rows(select, profile.for_catalog(), Effort::Bulky))?;
        let parsed = rows.into_iter().map(|row| parse(row.try_into().ok()?));
        parsed.collect::<Option<_>>().ok_or_else(|| self.asked(None).garbled())
    }
}
