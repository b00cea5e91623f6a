//! One request through the proxy, and what the fault does to it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{Answer, Fault, Shared};

pub(super) async fn serve(client: TcpStream, shared: Arc<Shared>) -> io::Result<()> {
    let mut exchange = Exchange {
        client: BufReader::new(client),
        shared: shared.clone(),
    };
    let fault = shared.fault.borrow().clone();
    let Fault::ThinLink {
        cut_every: Some(period),
        ..
    } = fault
    else {
        return exchange.run().await;
    };
    let since_cut =
        Duration::from_nanos((shared.started.elapsed().as_nanos() % period.as_nanos()) as u64);
    timeout(period - since_cut, exchange.run())
        .await
        .unwrap_or_else(|_| {
            shared.traffic().faults += 1;
            Ok(())
        })
}

struct Request {
    /// The request line and the headers, rewritten to ask for one response and a close.
    head: String,
    /// With its chunk framing, if it had any.
    body: Vec<u8>,
    token: Option<String>,
}

struct Exchange {
    client: BufReader<TcpStream>,
    shared: Arc<Shared>,
}

impl Exchange {
    async fn run(&mut self) -> io::Result<()> {
        let request = self.read_request().await?;
        let is_insert = request.token.is_some();
        {
            let mut traffic = self.shared.traffic();
            traffic.requests += 1;
            if let Some(token) = &request.token {
                traffic.inserts += 1;
                traffic.insert_bytes += request.body.len() as u64;
                traffic.tokens.push(token.clone());
            }
        }
        let mut faults = self.shared.fault.subscribe();
        let fault = faults.borrow_and_update().clone();
        match (&fault, is_insert) {
            (Fault::Refuse, _) => Ok(()),
            (Fault::Stall, _) | (Fault::StallInserts, true) => {
                self.shared.traffic().faults += 1;
                faults.changed().await.map_err(io::Error::other)
            }
            (Fault::LoseReply | Fault::LoseReplyThenRefuse, true) => {
                self.forward(&request).await?;
                let next = if fault == Fault::LoseReply {
                    Fault::Pass
                } else {
                    Fault::Refuse
                };
                self.shared.fault.send_replace(next);
                self.shared.traffic().faults += 1;
                Ok(())
            }
            (Fault::CutBody, true) => {
                self.send(&request.head, &request.body[..request.body.len() / 2])
                    .await?;
                self.shared.traffic().faults += 1;
                Ok(())
            }
            (Fault::Answer(answer), _) | (Fault::AnswerInserts(answer), true) => {
                self.answer(answer).await
            }
            (Fault::BodyLimit(limit), _) if request.body.len() > *limit => {
                self.answer(&Answer::new(
                    413,
                    "<html><h1>413 Request Entity Too Large</h1></html>",
                ))
                .await
            }
            (Fault::HangUpOver(limit), _) if request.body.len() > *limit => {
                self.shared.traffic().faults += 1;
                Ok(())
            }
            (Fault::Gateway, _) => {
                let response = self
                    .forward(&Request {
                        head: stripped(&request.head),
                        ..request
                    })
                    .await?;
                self.client.write_all(&response).await
            }
            (Fault::ThinLink { delay, .. }, _) => {
                sleep(*delay / 2).await;
                let response = self.forward(&request).await?;
                self.cross_link(response.len()).await;
                sleep(*delay / 2).await;
                self.client.write_all(&response).await
            }
            _ => {
                let response = self.forward(&request).await?;
                self.client.write_all(&response).await
            }
        }
    }

    async fn answer(&mut self, answer: &Answer) -> io::Result<()> {
        self.shared.traffic().faults += 1;
        self.client.write_all(answer.to_http().as_bytes()).await
    }

    async fn send(&self, head: &str, body: &[u8]) -> io::Result<TcpStream> {
        let mut server = TcpStream::connect(self.shared.server).await?;
        // A server that refuses early stops reading, and its answer is still worth having.
        server
            .write_all(&[head.as_bytes(), body].concat())
            .await
            .ok();
        Ok(server)
    }

    async fn forward(&self, request: &Request) -> io::Result<Vec<u8>> {
        let mut response = Vec::new();
        match self
            .send(&request.head, &request.body)
            .await?
            .read_to_end(&mut response)
            .await
        {
            Err(error) if response.is_empty() => Err(error),
            _ => Ok(response),
        }
    }

    async fn read_request(&mut self) -> io::Result<Request> {
        let mut head = origin_form(&self.read_line().await?);
        let token = head
            .split(['?', '&', ' '])
            .find_map(|p| p.strip_prefix("insert_deduplication_token="));
        let token = token.map(str::to_owned);
        let (mut length, mut chunked) = (0, false);
        loop {
            let line = self.read_line().await?;
            let Some((name, value)) = line.split_once(':') else {
                break;
            };
            match name.to_ascii_lowercase().as_str() {
                "connection" => continue,
                "content-length" => length = value.trim().parse().map_err(io::Error::other)?,
                "transfer-encoding" => chunked = true,
                _ => {}
            }
            head += &line;
        }
        head += "Connection: close\r\n\r\n";

        let mut body = Vec::new();
        self.read_body(length, &mut body).await?;
        while chunked {
            let line = self.read_line().await?;
            let size = usize::from_str_radix(line.trim(), 16).map_err(io::Error::other)?;
            body.extend(line.as_bytes());
            self.read_body(size + "\r\n".len(), &mut body).await?;
            chunked = size > 0;
        }
        Ok(Request { head, body, token })
    }

    async fn read_line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        if self.client.read_line(&mut line).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.receive(line.len()).await;
        Ok(line)
    }

    async fn read_body(&mut self, length: usize, body: &mut Vec<u8>) -> io::Result<()> {
        let end = body.len() + length;
        while body.len() < end {
            let start = body.len();
            body.resize(end.min(start + 4096), 0);
            let bytes = self.client.read_exact(&mut body[start..]).await?;
            self.receive(bytes).await;
        }
        Ok(())
    }

    async fn receive(&self, bytes: usize) {
        self.shared.traffic().bytes += bytes as u64;
        self.cross_link(bytes).await;
    }

    /// Takes as long as a thin link would. All connections share the one link.
    async fn cross_link(&self, bytes: usize) {
        /// A timer wakes late, and the link must not be charged for that.
        const TIMER_SLACK: Duration = Duration::from_millis(5);
        let Fault::ThinLink {
            bytes_per_second, ..
        } = *self.shared.fault.borrow()
        else {
            return;
        };
        let arrival = {
            let mut free_at = self.shared.link_free_at.lock().expect("no holder panics");
            *free_at = (*free_at).max(Instant::now() - TIMER_SLACK)
                + Duration::from_secs_f64(bytes as f64 / bytes_per_second as f64);
            *free_at
        };
        sleep_until(arrival).await;
    }
}

/// Drops the scheme and host that a client sends when it takes us for a forward proxy.
fn origin_form(request_line: &str) -> String {
    let absolute = request_line
        .split_once(" http://")
        .and_then(|(method, url)| {
            let (_host, rest) = url.split_once('/')?;
            Some(format!("{method} /{rest}"))
        });
    absolute.unwrap_or_else(|| request_line.to_owned())
}

/// `head` with only the parameters that a gateway passes on.
fn stripped(head: &str) -> String {
    let Some((start, (parameters, rest))) = head
        .split_once('?')
        .and_then(|(start, rest)| Some((start, rest.split_once(' ')?)))
    else {
        return head.to_owned();
    };
    let is_passed = |pair: &&str| {
        ["query=", "session_id=", "_spool_"]
            .iter()
            .any(|name| pair.starts_with(name))
    };
    format!(
        "{start}?{} {rest}",
        Vec::from_iter(parameters.split('&').filter(is_passed)).join("&")
    )
}
