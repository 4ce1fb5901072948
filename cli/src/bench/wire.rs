//! What a worker's client and server share. Each connection starts with one byte that names its test.

use std::net::SocketAddr;

use anyhow::Result;
use socket2::{Domain, Socket, Type};

pub const SMALL: usize = 64;
pub const LARGE: usize = 64 << 10;
pub const ECHO: u8 = b'e';
pub const SINK: u8 = b's';
pub const HELLO: u8 = b'h';
/// The server echoes whatever comes, beside its other connections.
pub const MIRROR: u8 = b'm';
/// A mirror that has echoed just this is killed.
pub const LAST_WORDS: &[u8] = b"last words";

/// Makes a socket without SOCK_CLOEXEC, because stock's preload leaves a socket with that flag on TCP.
pub fn new_socket(address: SocketAddr) -> Result<Socket> {
    Ok(Socket::new_raw(Domain::for_address(address), Type::STREAM, None)?)
}
