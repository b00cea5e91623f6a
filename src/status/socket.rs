//! How `inspect` reaches the daemon without a config: a unix socket in the spool's directory.
//!
//! The daemon reads nothing from it. Whoever connects is sent the status as JSON.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use rustix::process::Pid;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixListener;
use tracing::warn;

use super::board::Board;
use super::http::{Clients, RETRY_AFTER};
use super::model::Status;

const NAME: &str = "status.sock";
/// The kernel's limit is 108 bytes on Linux and 104 on macOS.
const LONGEST_PATH_BYTES: usize = 100;
const PATIENCE: Duration = Duration::from_secs(3);
const LARGEST_STATUS_BYTES: u64 = 64 << 20;

/// A path that is too long is reached through a descriptor of its directory.
fn with_path<T>(dir: &Path, open: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let path = dir.join(NAME);
    if path.as_os_str().len() <= LONGEST_PATH_BYTES {
        return open(&path);
    }
    let dir = File::open(dir)?;
    open(Path::new(&format!(
        "/proc/self/fd/{}/{NAME}",
        dir.as_raw_fd()
    )))
}

pub fn remove(spool_dir: &Path) {
    let _ = fs::remove_file(spool_dir.join(NAME));
}

/// We hold the directory's lock, so a socket that is there already is stale.
fn bind(spool_dir: &Path) -> io::Result<UnixListener> {
    remove(spool_dir);
    let listener = with_path(spool_dir, |path| UnixListener::bind(path))?;
    // Whoever may enter the directory may ask.
    let _ = fs::set_permissions(spool_dir.join(NAME), Permissions::from_mode(0o666));
    Ok(listener)
}

/// Makes its first try before it returns, so that the socket is there once `/healthz` answers.
pub fn serve(board: Arc<Board>) {
    let mut bound = bind(&board.spool_dir).inspect_err(|error| {
        let path = board.spool_dir.join(NAME);
        warn!(
            "cannot listen on {}: {error}. Until that is fixed, inspect shows only the files.",
            path.display()
        );
    });
    tokio::spawn(async move {
        let listener = loop {
            match bound {
                Ok(listener) => break listener,
                Err(_) => tokio::time::sleep(RETRY_AFTER).await,
            }
            let dir = board.spool_dir.clone();
            bound = tokio::task::spawn_blocking(move || bind(&dir))
                .await
                .unwrap_or_else(|panic| Err(panic.into()));
        };
        let mut clients = Clients::default();
        loop {
            let Ok((mut stream, _)) = listener.accept().await else {
                tokio::time::sleep(RETRY_AFTER).await;
                continue;
            };
            let board = board.clone();
            clients.admit(async move {
                if let Some(Ok(json)) = board.view(serde_json::to_vec).await {
                    let _ = stream.write_all(&json).await;
                }
            });
        }
    });
}

/// The status of the daemon that runs `spool_dir`, if there is one and it answers.
pub fn ask_daemon(spool_dir: &Path) -> Option<Status> {
    let (dir, (sender, answer)) = (spool_dir.to_owned(), mpsc::channel());
    // On a thread, because connecting to a frozen daemon can block, and has no timeout.
    let ask = move || -> io::Result<()> {
        let stream = with_path(&dir, |path| UnixStream::connect(path))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let mut json = Vec::new();
        stream.take(LARGEST_STATUS_BYTES).read_to_end(&mut json)?;
        let _ = sender.send(serde_json::from_slice(&json)?);
        Ok(())
    };
    thread::Builder::new().spawn(ask).ok()?;
    answer.recv_timeout(PATIENCE).ok()
}

/// The process that listens in `spool_dir`, if the kernel can name it to us. It needs a runtime.
pub fn daemon_process(spool_dir: &Path) -> Option<Pid> {
    let stream = with_path(spool_dir, |path| UnixStream::connect(path)).ok()?;
    stream.set_nonblocking(true).ok()?;
    let peer = tokio::net::UnixStream::from_std(stream)
        .ok()?
        .peer_cred()
        .ok()?;
    Pid::from_raw(peer.pid()?)
}
