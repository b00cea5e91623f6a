//! Lets ClickHouse's library build replicate.
//!
//! The library has all of the replication code, but `clickhouse local` gives it no address and
//! serves no parts. So a few of its functions are redirected, in this process's memory only. None
//! of them touches data. The library is stripped, so the offsets hold for one build: the one that
//! `scripts/get-servers` fetches.

#![expect(unsafe_code, reason = "it patches a library that has been loaded")]

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

/// `chdb_query_cmdline`, which is exported, and so tells this build from others.
const KNOWN_FUNCTION: usize = 0x0F21_1700;
/// `Context::getInterserverIOAddress`, `getInterserverScheme` and `getInterserverCredentials`.
const ADDRESS: usize = 0x1417_C9C0;
const SCHEME: usize = 0x1417_CAC0;
const CREDENTIALS: usize = 0x1417_C940;
/// What makes a `replicas_status` handler, and what makes the handler that serves parts.
const MAKE_STATUS_HANDLER: usize = 0x1840_4380;
const MAKE_PARTS_HANDLER: usize = 0x183B_3200;
/// The relocation of `gethostname`.
const GETHOSTNAME: usize = 0x21C1_A458;
const PAGE_BYTES: usize = 4096;

static PORT: AtomicU16 = AtomicU16::new(0);
static PARTS_HANDLER: std::sync::OnceLock<MakeHandler> = std::sync::OnceLock::new();

type MakeHandler = unsafe extern "C" fn(*const *const c_void) -> *mut c_void;

/// A short `std::string`, as this build lays it out.
#[repr(C, align(8))]
#[derive(Clone, Copy)]
struct ShortString {
    text: [u8; 23],
    length: u8,
}

impl ShortString {
    fn of(text: &str) -> Self {
        let mut string = Self {
            text: [0; 23],
            length: text.len() as u8,
        };
        string.text[..text.len()].copy_from_slice(text.as_bytes());
        string
    }
}

#[repr(C)]
struct Address(ShortString, u16);

/// A login, and a `std::vector` of the logins that are accepted.
#[repr(C)]
struct Credentials {
    login: [ShortString; 2],
    accepted: [*const [ShortString; 2]; 3],
}

extern "C" fn address() -> Address {
    Address(ShortString::of("127.0.0.1"), PORT.load(Relaxed))
}

extern "C" fn scheme() -> ShortString {
    ShortString::of("http")
}

/// A `shared_ptr` that owns nothing comes back in two registers. The login is empty, as on a server
/// with none.
#[repr(C)]
struct Unowned(*const Credentials, usize);

extern "C" fn credentials() -> Unowned {
    let login = [ShortString::of(""); 2];
    let first: *const [ShortString; 2] = Box::leak(Box::new(login));
    let accepted = [first, first.wrapping_add(1), first.wrapping_add(1)];
    Unowned(Box::leak(Box::new(Credentials { login, accepted })), 0)
}

/// Both closures capture the server first, but this one's captures lie behind a pointer.
unsafe extern "C" fn make_handler(captures: *const *const *const c_void) -> *mut c_void {
    // SAFETY: the library calls this with a pointer to its closure.
    unsafe {
        PARTS_HANDLER
            .get()
            .map_or(std::ptr::null_mut(), |make| make(*captures))
    }
}

/// Replicas must differ in `hostName()`. A numeric name needs no DNS, and nothing connects to it.
unsafe extern "C" fn host_name(buffer: *mut c_char, bytes: usize) -> c_int {
    let [high, low] = PORT.load(Relaxed).to_be_bytes();
    let name = format!("127.1.{high}.{low}\0");
    // SAFETY: the caller gives a buffer of so many bytes.
    unsafe { buffer.copy_from(name.as_ptr().cast(), name.len().min(bytes)) };
    0
}

/// # Safety
/// `known_function` is `chdb_query_cmdline` in a library that no thread runs yet.
pub unsafe fn enable(known_function: *mut u8, port: u16) -> Result<(), String> {
    #[repr(C)]
    struct Found([*mut u8; 4]);
    unsafe extern "C" {
        fn dladdr(address: *const u8, found: *mut Found) -> c_int;
    }
    let mut found = Found([std::ptr::null_mut(); 4]);
    // SAFETY: `Found` has the layout of `Dl_info`, and the offsets are used only for the build that
    // they are of.
    unsafe {
        dladdr(known_function, &mut found);
        let base = found.0[1];
        if known_function != base.wrapping_add(KNOWN_FUNCTION) || !cfg!(target_arch = "x86_64") {
            return Err(
                "this build of the library cannot be a replica: put a `clickhouse` server on PATH"
                    .into(),
            );
        }
        PORT.store(port, Relaxed);
        PARTS_HANDLER.get_or_init(|| {
            std::mem::transmute::<*mut u8, MakeHandler>(base.add(MAKE_PARTS_HANDLER))
        });
        for (offset, ours) in [
            (ADDRESS, address as *const ()),
            (SCHEME, scheme as *const ()),
            (CREDENTIALS, credentials as *const ()),
            (MAKE_STATUS_HANDLER, make_handler as *const ()),
        ] {
            // movabs rax, OURS; jmp rax
            let jump = [&[0x48, 0xB8][..], &ours.addr().to_le_bytes(), &[0xFF, 0xE0]].concat();
            overwrite(base.add(offset), &jump)?;
        }
        overwrite(
            base.add(GETHOSTNAME),
            &(host_name as *const ()).addr().to_le_bytes(),
        )
    }
}

unsafe fn overwrite(place: *mut u8, bytes: &[u8]) -> Result<(), String> {
    const READ_WRITE_EXECUTE: c_int = 7;
    unsafe extern "C" {
        fn mprotect(page: *mut u8, bytes: usize, protection: c_int) -> c_int;
    }
    let into_page = place.addr() % PAGE_BYTES;
    // SAFETY: the caller names bytes of the library that nothing runs yet.
    unsafe {
        if mprotect(
            place.sub(into_page),
            into_page + bytes.len(),
            READ_WRITE_EXECUTE,
        ) != 0
        {
            return Err("the library cannot be made writable".into());
        }
        place.copy_from(bytes.as_ptr(), bytes.len());
    }
    Ok(())
}
