//! What a fork does to native sockets that are listening or connecting.

use std::sync::Arc;

use super::socket::{PENDING, Socket};
use crate::runtime::notify::READABLE;
use crate::sys::Errno;

fn pending() -> Vec<Arc<Socket>> {
    PENDING.lock().values().cloned().collect()
}

pub fn before_fork() {
    for listener in pending().iter().filter_map(|socket| socket.listener()) {
        listener.port.before_fork();
    }
}

pub fn after_fork_in_parent() {
    for listener in pending().iter().filter_map(|socket| socket.listener()) {
        listener.port.after_fork_in_parent();
    }
}

pub fn after_fork_in_child() {
    for socket in pending() {
        // A connect goes on only in the parent.
        if socket.end_attempt(&mut socket.control.lock()).is_some() {
            socket.fail_in_child(Errno::NOTCONN);
        }
        // An inherited epoll set must look at a listener once, since that is what makes this process a worker.
        socket.file.source.notify(READABLE);
    }
}
