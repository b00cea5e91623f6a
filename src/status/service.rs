//! Starting and stopping all that serves a daemon's status.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::runtime::Handle;

use super::board::Board;
use super::{routes, socket};

/// For the holder of the directory's lock, once it has made its monitors. Never fails.
pub fn start(board: &Arc<Board>, listen: Option<SocketAddr>, runtime: &Handle) {
    let _inside = runtime.enter();
    socket::serve(board.clone());
    if let Some(address) = listen {
        runtime.spawn(routes::serve(board.clone(), address));
    }
    board.start_threads();
}

/// Saves the history, unless that takes more than a second, and removes the socket.
pub fn stop(board: &Board) {
    if board.stop_history() {
        socket::remove(&board.spool_dir);
    }
}
