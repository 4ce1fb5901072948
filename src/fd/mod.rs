//! The descriptor table, `poll` and `epoll`.

pub mod readiness;
