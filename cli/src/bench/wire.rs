//! What a worker's client and server share. docs/protocol.md has the format.

use std::net::SocketAddr;

use anyhow::Result;
use socket2::{Domain, Socket, Type};

use super::options::SocketOptions;

// Each connection starts with one of these bytes.
/// The server answers with the same byte, and hangs up.
pub const HELLO: u8 = b'h';
/// The server echoes whatever comes.
pub const MIRROR: u8 = b'm';
// These four are followed by the size of their messages. The server then echoes single bytes until it has had START.
pub const ECHO: u8 = b'e';
pub const SINK: u8 = b's';
pub const SOURCE: u8 = b'r';
/// A sink that also maps a region of the message's size, at offset 0.
pub const REGION: u8 = b'p';

pub const START: u8 = b'!';
/// Every byte of a one-way message has this value.
pub const FILLER: u8 = 0x5A;
/// A sink answers this with the count of the bytes before it.
pub const FLUSH: u8 = 0xFF;
/// A mirror that has echoed just this is killed.
pub const LAST_WORDS: &[u8] = b"last words";
/// The most bytes that a server's connections may have in buffers together.
pub const MAX_BUFFERS: u64 = 1 << 30;

/// Makes a socket without SOCK_CLOEXEC, because stock's preload leaves a socket with that flag on TCP.
pub fn new_socket(address: SocketAddr, options: SocketOptions) -> Result<Socket> {
    configure(Socket::new_raw(Domain::for_address(address), Type::STREAM, None)?, address, options)
}

pub fn configure(socket: Socket, address: SocketAddr, options: SocketOptions) -> Result<Socket> {
    if let Some(size) = options.buffer {
        socket.set_send_buffer_size(size as usize)?;
        socket.set_recv_buffer_size(size as usize)?;
    }
    match options.tos.map(u32::from) {
        Some(class) if address.is_ipv6() => socket.set_tclass_v6(class)?,
        Some(class) => socket.set_tos_v4(class)?,
        None => {}
    }
    Ok(socket)
}
