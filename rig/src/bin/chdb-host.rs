//! `chdb-host LIBRARY [ARG...]` runs `clickhouse local ARG...` from ClickHouse's library build.
//!
//! With `REPLICA_PORT` set, it can be a replica of a replicated table, and serves its parts on that
//! HTTP port.
//!
//! The rig's build script compiles this file by itself, so it can use nothing but `std`.

#[path = "chdb-host/replica.rs"]
mod replica;

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStringExt;
use std::process::ExitCode;

fn main() -> ExitCode {
    let args: Vec<CString> = std::env::args_os()
        .skip(1)
        .filter_map(|arg| CString::new(arg.into_vec()).ok())
        .collect();
    let Some((library, args)) = args.split_first() else {
        eprintln!("usage: chdb-host LIBRARY [ARG...]");
        return ExitCode::from(2);
    };
    match run(library, args) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("chdb-host: {error}");
            ExitCode::FAILURE
        }
    }
}

#[expect(unsafe_code, reason = "ClickHouse is called through its C interface")]
fn run(library: &CStr, args: &[CString]) -> Result<(), String> {
    const RTLD_NOW: c_int = 2;
    unsafe extern "C" {
        fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
        fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
        fn dlerror() -> *const c_char;
    }
    type Query = unsafe extern "C" fn(c_int, *const *const c_char) -> *mut c_void;
    type ErrorOf = unsafe extern "C" fn(*mut c_void) -> *const c_char;

    let argv: Vec<_> = [c"clickhouse".as_ptr()]
        .into_iter()
        .chain(args.iter().map(|a| a.as_ptr()))
        .collect();
    // SAFETY: the two signatures are those of chdb.h, every pointer is checked before it is used,
    // the arguments outlive the call, and the library is never unloaded.
    unsafe {
        let text = |message| CStr::from_ptr(message).to_string_lossy().into_owned();
        let found = |address: *mut c_void| {
            if address.is_null() {
                Err(text(dlerror()))
            } else {
                Ok(address)
            }
        };
        let library = found(dlopen(library.as_ptr(), RTLD_NOW))?;
        let query: Query =
            std::mem::transmute(found(dlsym(library, c"chdb_query_cmdline".as_ptr()))?);
        let error_of: ErrorOf =
            std::mem::transmute(found(dlsym(library, c"chdb_result_error".as_ptr()))?);
        if let Ok(port) = std::env::var("REPLICA_PORT") {
            replica::enable(
                query as *mut u8,
                port.parse().map_err(|_| "REPLICA_PORT is no port")?,
            )?;
        }
        let error = error_of(query(argv.len() as c_int, argv.as_ptr()));
        if error.is_null() {
            Ok(())
        } else {
            Err(text(error))
        }
    }
}
