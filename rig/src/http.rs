//! Blocking HTTP requests to the servers that the rig started.

use std::sync::LazyLock;

use crate::{block_on, patience};

/// Keeps no idle connections, because its servers get killed.
pub(crate) static CLIENT: LazyLock<reqwest::Client> = LazyLock::new(|| {
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .pool_max_idle_per_host(0);
    client
        .timeout(patience())
        .build()
        .expect("cannot build an HTTP client")
});

#[derive(Debug, Clone)]
pub struct Response {
    pub status: u16,
    pub headers: reqwest::header::HeaderMap,
    pub body: String,
}

pub(crate) fn send(request: reqwest::RequestBuilder) -> anyhow::Result<Response> {
    block_on(async {
        let response = request.send().await?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let body = String::from_utf8_lossy(&response.bytes().await?).into_owned();
        Ok(Response {
            status,
            headers,
            body,
        })
    })
}
