//! How large a message may become when it is decoded.

use super::Refusal;

/// It is checked after decompression, and again after any other format has been converted to JSON.
pub const MAX_DECODED_BYTES: usize = 16 << 20;

pub fn too_large() -> Refusal {
    format!(
        "payload: more than {} MiB once it is decoded",
        MAX_DECODED_BYTES >> 20
    )
}
