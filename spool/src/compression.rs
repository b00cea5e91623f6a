//! zstd, through a few contexts that the whole process shares.
//!
//! A context takes half a megabyte, and a daemon may have hundreds of threads. It is lent only for
//! work that waits for nothing, so no thread can keep it from another for long.

use std::io::{self, Read};
use std::sync::{Mutex, PoisonError};

use bytes::Bytes;
use zstd::bulk::{Compressor, Decompressor};

/// Beat both level 3 and lz4 on telemetry.
const LEVEL: i32 = 1;
/// A stated size above this is believed only as far as the data bears it out.
const TRUSTED_BYTES: usize = 4 << 20;
const CONTEXTS: usize = 4;

static COMPRESSORS: Pool<Compressor<'static>> = Pool::new();
static DECOMPRESSORS: Pool<Decompressor<'static>> = Pool::new();

/// Each context is made when it is first needed.
struct Pool<T>([Mutex<Option<T>>; CONTEXTS]);

impl<T> Pool<T> {
    const fn new() -> Self {
        Self([const { Mutex::new(None) }; CONTEXTS])
    }

    fn lend<R>(
        &self,
        make: impl FnOnce() -> io::Result<T>,
        work: impl FnOnce(&mut T) -> io::Result<R>,
    ) -> io::Result<R> {
        let free = self.0.iter().find_map(|slot| slot.try_lock().ok());
        let mut slot =
            free.unwrap_or_else(|| self.0[0].lock().unwrap_or_else(PoisonError::into_inner));
        let context = match &mut *slot {
            Some(context) => context,
            empty => empty.insert(make()?),
        };
        work(context)
    }
}

/// One zstd frame, in an allocation of its own size.
pub fn compress(raw: &[u8]) -> io::Result<Bytes> {
    let mut frame = COMPRESSORS.lend(|| Compressor::new(LEVEL), |zstd| zstd.compress(raw))?;
    frame.shrink_to_fit();
    Ok(frame.into())
}

/// At most `raw_length` bytes.
pub(crate) fn decompress(frame: &[u8], raw_length: usize) -> io::Result<Bytes> {
    if raw_length <= TRUSTED_BYTES {
        let raw =
            DECOMPRESSORS.lend(Decompressor::new, |zstd| zstd.decompress(frame, raw_length))?;
        return Ok(raw.into());
    }
    let mut raw = Vec::new();
    zstd::Decoder::with_buffer(frame)?
        .take(raw_length as u64)
        .read_to_end(&mut raw)?;
    Ok(raw.into())
}
