//! Payloads as compressed Native blocks, posted with no plan, no look and no retry.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;

use bytes::Bytes;
use spool_rig::{ClickHouse, block_on};
use spool_wal::{put_string, put_varint};

use super::consume::Sink;
use crate::site::TABLE;

const BLOCK_ROWS: usize = 100_000;
const BLOCK_BYTES: usize = 32 << 20;

/// A piece of a String column, as one zstd frame.
pub struct Piece {
    rows: usize,
    raw_bytes: usize,
    frame: Vec<u8>,
}

/// Makes a piece of each group.
pub struct Packer {
    column: Vec<u8>,
    rows: usize,
    zstd: zstd::bulk::Compressor<'static>,
    pieces: mpsc::Sender<Piece>,
}

impl Packer {
    pub fn new(pieces: mpsc::Sender<Piece>) -> Self {
        Self {
            column: Vec::new(),
            rows: 0,
            zstd: zstd::bulk::Compressor::new(1).expect("zstd"),
            pieces,
        }
    }
}

impl Sink for Packer {
    fn payload(&mut self, payload: &[u8]) {
        put_string(&mut self.column, payload);
        self.rows += 1;
    }

    fn end_group(&mut self) {
        let frame = self.zstd.compress(&self.column).expect("compress");
        let piece = Piece {
            rows: std::mem::take(&mut self.rows),
            raw_bytes: self.column.len(),
            frame,
        };
        self.pieces.send(piece).expect("the poster outlives us");
        self.column.clear();
    }
}

/// Whether a body takes only the pieces that are there, or waits until it is full.
#[derive(Clone, Copy)]
pub enum Batching {
    Eager,
    Full,
}

/// `None` at the end.
pub fn next_body(pieces: &mpsc::Receiver<Piece>, batching: Batching) -> Option<Bytes> {
    let more = std::iter::from_fn(|| match batching {
        Batching::Eager => pieces.try_recv().ok(),
        Batching::Full => pieces.recv().ok(),
    });
    let (mut rows, mut raw_bytes, mut frames) = (0, 0, Vec::new());
    for piece in std::iter::once(pieces.recv().ok()?).chain(more) {
        (rows, raw_bytes) = (rows + piece.rows, raw_bytes + piece.raw_bytes);
        frames.push(piece.frame);
        if rows >= BLOCK_ROWS || raw_bytes >= BLOCK_BYTES {
            break;
        }
    }
    let mut header = vec![1];
    put_varint(&mut header, rows as u64);
    header.extend(b"\x03raw\x06String");
    frames.insert(0, zstd::bulk::compress(&header, 1).expect("compress"));
    Some(frames.concat().into())
}

pub struct Poster {
    client: reqwest::Client,
    url: String,
}

impl Poster {
    pub fn new(clickhouse: &ClickHouse) -> Self {
        Self::of_columns(clickhouse, "raw")
    }

    pub fn of_columns(clickhouse: &ClickHouse, columns: &str) -> Self {
        let client = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .build()
            .expect("an HTTP client");
        let url = format!(
            "{}/?query=INSERT+INTO+{TABLE}+({columns})+FORMAT+Native&async_insert=0",
            clickhouse.url()
        );
        Self { client, url }
    }

    /// With a token, since without one the server would hash the block.
    pub fn post(&self, body: Bytes) {
        let url = format!(
            "{}&insert_deduplication_token={}",
            self.url,
            fastrand::u64(..)
        );
        block_on(async {
            let request = self
                .client
                .post(url)
                .header("Content-Encoding", "zstd")
                .body(body);
            let response = request.send().await.expect("ClickHouse answers");
            assert!(
                response.status() == 200,
                "ClickHouse says {:?}",
                response.text().await
            );
        });
    }

    pub fn post_all(&self, bodies: &[Bytes], in_flight: u64) {
        let next = AtomicUsize::new(0);
        std::thread::scope(|scope| {
            for _ in 0..in_flight {
                scope.spawn(|| {
                    while let Some(body) = bodies.get(next.fetch_add(1, Ordering::Relaxed)) {
                        self.post(body.clone());
                    }
                });
            }
        });
    }
}
