//! How large a message may become when it is decoded.

use super::Refusal;

/// After decompression, and again once a binary format has become JSON.
pub const MAX_DECODED_BYTES: usize = 16 << 20;

pub fn too_large() -> Refusal {
    format!(
        "payload: more than {} MiB once it is decoded",
        MAX_DECODED_BYTES >> 20
    )
}
