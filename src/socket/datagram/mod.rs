//! Datagram sockets. The descriptor is the kernel's UDP socket, which binds, connects and keeps the options.

mod control;
mod io;
mod socket;

pub use control::{bind, connect, create, get_option, keep_error, next_len, with_sizes};
pub use io::{receive, refuse_file, send};
