//! One stream of a test: the operation that it repeats.

use std::io::{ErrorKind, Read, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use socket2::Socket;

use super::c_api::{self, Mapped};
use super::case::{Case, LARGE, Test};
use super::client::Client;
use super::wire::{ECHO, FILLER, FLUSH, REGION, SINK, SOURCE, configure};

/// A datagram whose echo takes this long counts as lost.
const DATAGRAM_LIMIT: Duration = Duration::from_millis(500);
/// After this many losses in a row, the path is taken to be blocked.
const MOST_LOST_IN_A_ROW: u32 = 10;

pub enum Load<'a> {
    Echo {
        socket: Socket,
        message: Vec<u8>,
        answer: Vec<u8>,
    },
    Send {
        socket: Socket,
        message: Vec<u8>,
        total: u64,
    },
    /// `partial` counts the bytes of a message that has not yet come whole.
    Receive {
        socket: Socket,
        buffer: Vec<u8>,
        size: usize,
        partial: usize,
    },
    Place(Mapped),
    Connect(&'a Client<'a>),
    Datagram {
        socket: Socket,
        message: Vec<u8>,
        answer: Vec<u8>,
        lost_in_a_row: u32,
    },
}

/// Waits until the server has had everything, and checks its count of the bytes in the stream.
fn flush(mut socket: &Socket, expected: u64) -> Result<()> {
    let mut total = [0; 8];
    socket.set_tcp_nodelay(true)?;
    socket.write_all(&[FLUSH])?;
    socket.read_exact(&mut total)?;
    ensure!(u64::from_be_bytes(total) == expected, "the server counted a different number of bytes");
    Ok(socket.set_tcp_nodelay(false)?)
}

/// Makes a message differ from the one before it, at both ends.
fn renumber(message: &mut [u8]) {
    let number = message[0].wrapping_add(1);
    message[0] = number;
    message[message.len() - 1] = number;
}

impl<'a> Load<'a> {
    pub fn open(client: &'a Client, case: &Case, is_reverse: bool) -> Result<Self> {
        let (size, job) = (case.size as usize, client.job);
        let (message, start) = (vec![FILLER; size], |test| client.start(test, case.size));
        let mut load = match case.test {
            Test::Latency => Self::Echo { socket: start(ECHO)?, answer: message.clone(), message },
            Test::Writes | Test::Throughput if is_reverse => Self::Receive {
                socket: start(SOURCE)?,
                buffer: vec![0; size.max(LARGE as usize)],
                size,
                partial: 0,
            },
            Test::Writes | Test::Throughput => Self::Send { socket: start(SINK)?, message, total: 0 },
            Test::Riowrite => Self::Place(Mapped::new(start(REGION)?, message, false)?),
            Test::Connect => Self::Connect(client),
            Test::Datagram => {
                let socket =
                    configure(c_api::datagram_socket(job.transport, job.address)?, job.address, job.options)?;
                socket.set_read_timeout(Some(DATAGRAM_LIMIT))?;
                Self::Datagram {
                    socket: client.connect(socket)?,
                    answer: message.clone(),
                    message,
                    lost_in_a_row: 0,
                }
            }
        };
        load.settle()?;
        Ok(load)
    }

    pub fn socket(&self) -> Option<&Socket> {
        match self {
            Self::Echo { socket, .. } | Self::Send { socket, .. } | Self::Receive { socket, .. } => {
                Some(socket)
            }
            Self::Place(mapped) => Some(mapped.socket()),
            Self::Connect(_) | Self::Datagram { .. } => None,
        }
    }

    /// Makes one call or round trip, and returns how many operations that has completed.
    #[inline]
    pub fn step(&mut self) -> Result<u64> {
        match self {
            Self::Echo { socket, message, answer } => {
                renumber(message);
                socket.write_all(message)?;
                socket.read_exact(answer)?;
                ensure!(answer == message, "the echo differs from what was sent");
            }
            Self::Send { socket, message, total } => {
                socket.write_all(message)?;
                *total += message.len() as u64;
            }
            Self::Receive { socket, buffer, size, partial } => {
                let len = socket.read(buffer)?;
                ensure!(len > 0, "the server has stopped sending");
                let bytes = *partial + len;
                *partial = bytes % *size;
                return Ok((bytes / *size) as u64);
            }
            Self::Place(mapped) => mapped.place()?,
            Self::Connect(client) => drop(client.say_hello()?),
            Self::Datagram { socket, message, answer, lost_in_a_row } => {
                renumber(message);
                socket.send(message)?;
                // The echo of one that was given up may still come.
                while match socket.read(answer) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {
                        *lost_in_a_row += 1;
                        let port = || {
                            socket
                                .peer_addr()
                                .ok()
                                .and_then(|peer| peer.as_socket())
                                .map_or(0, |peer| peer.port())
                        };
                        ensure!(
                            *lost_in_a_row < MOST_LOST_IN_A_ROW,
                            "no datagram comes back; is UDP port {} open?",
                            port()
                        );
                        return Ok(0);
                    }
                    len => answer[..len?] != message[..],
                } {}
                *lost_in_a_row = 0;
            }
        }
        Ok(1)
    }

    /// Waits until every operation so far has reached the server.
    pub fn settle(&mut self) -> Result<()> {
        match self {
            Self::Send { socket, total, .. } => flush(socket, *total),
            Self::Place(mapped) => flush(mapped.socket(), 0),
            _ => Ok(()),
        }
    }
}
