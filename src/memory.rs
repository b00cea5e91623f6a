//! Giving freed memory back to the system, and telling whether a box has enough.
//!
//! Left to itself, glibc's allocator keeps all that the largest burst once needed, in each of many
//! arenas.

use bytesize::ByteSize;

use crate::event::Finding;

/// What the daemon takes at most while its messages are small.
const USUAL_BYTES: u64 = 24 << 20;
/// How often a message can be in memory at once: twice as it arrives, in its group and its frame,
/// and twice as it leaves.
const COPIES_OF_A_MESSAGE: u64 = 6;

/// Call it before any thread is started.
pub fn set_up_allocator() {
    #[cfg(target_env = "gnu")]
    for (setting, value) in [
        // A buffer of this size goes back as soon as it is freed. Smaller ones are reused too often
        // for that.
        (libc::M_MMAP_THRESHOLD, 2 << 20),
        // Until `give_back`, so much may lie free, which spares a busy daemon its page faults.
        (libc::M_TRIM_THRESHOLD, 8 << 20),
        // `give_back` can shrink only the first arena. Each thread has a cache in front of it.
        (libc::M_ARENA_MAX, 1),
    ] {
        #[expect(
            unsafe_code,
            reason = "it takes two integers, and refuses those that it does not know"
        )]
        unsafe {
            libc::mallopt(setting, value)
        };
    }
}

pub fn give_back() {
    #[cfg(target_env = "gnu")]
    #[expect(
        unsafe_code,
        reason = "it touches only memory that is free, under the allocator's own locks"
    )]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// The box's memory, or its container's limit if that is lower.
pub fn box_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    let installed = system.totalram as u64 * u64::from(system.mem_unit);
    let limit = std::fs::read_to_string("/sys/fs/cgroup/memory.max").unwrap_or_default();
    installed.min(limit.trim().parse().unwrap_or(u64::MAX))
}

/// Warns if the largest message would take more than half of the box, since NATS needs as much
/// again.
pub fn finding(message_bytes: u64, box_bytes: u64) -> Option<Finding> {
    let needed_bytes =
        USUAL_BYTES.saturating_add(message_bytes.saturating_mul(COPIES_OF_A_MESSAGE));
    (needed_bytes > box_bytes / 2).then(|| Finding {
        warning: true,
        message: format!(
            "the stream takes messages of {}, for which spool needs up to {} of this box's {} of memory",
            ByteSize(message_bytes),
            ByteSize(needed_bytes),
            ByteSize(box_bytes)
        ),
        fix: Some("Lower max_payload in the NATS server's config, or the stream's max_msg_size.".into()),
    })
}

#[test]
fn a_small_box_affords_8_mib_messages_and_not_64() {
    assert!(finding(8 << 20, 256 << 20).is_none());
    assert_eq!(
        finding(64 << 20, 256 << 20).unwrap().message,
        "the stream takes messages of 64.0 MiB, for which spool needs up to 408.0 MiB of this box's 256.0 MiB of memory"
    );
}
