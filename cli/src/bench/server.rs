//! The worker that answers.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, getpid, kill_process};
use socket2::Socket;

use super::c_api::{self, Mapped};
use super::case::{LARGE, MAX_DATAGRAM, MAX_SIZE};
use super::job::{Event, Job};
use super::wire::*;

const MAX_CONNECTIONS: usize = 512;

pub fn serve(job: &Job, has_datagrams: bool) -> Result<()> {
    let listener = new_socket(job.address, job.options)?;
    listener.set_reuse_address(true)?;
    let listening = listener.bind(&job.address.into()).and_then(|()| listener.listen(1024));
    listening.with_context(|| format!("cannot listen on {}", job.address))?;
    let address =
        SocketAddr::new(job.address.ip(), listener.local_addr()?.as_socket().map_or(0, |bound| bound.port()));
    if has_datagrams {
        let socket = configure(c_api::datagram_socket(job.transport, address)?, address, job.options)?;
        socket.bind(&address.into()).with_context(|| format!("cannot take datagrams on {address}"))?;
        thread::spawn(move || echo_datagrams(&socket.into()));
    }
    Event::Listening(address.port()).print();
    let mut threads = Vec::<thread::JoinHandle<()>>::new();
    // A client whose connection fails reports that itself.
    loop {
        let (mut socket, mut test) = (listener.accept_raw()?.0, [HELLO]);
        if socket.read_exact(&mut test).is_err() || test == [HELLO] {
            let _ = socket.write_all(&test);
            continue;
        }
        threads.retain(|thread| !thread.is_finished());
        if threads.len() < MAX_CONNECTIONS {
            threads.extend(thread::Builder::new().spawn(move || drop(answer(socket, test[0]))));
        }
    }
}

fn echo_datagrams(socket: &UdpSocket) {
    let mut buffer = [0; MAX_DATAGRAM as usize];
    loop {
        let _ = socket.recv_from(&mut buffer).and_then(|(len, from)| socket.send_to(&buffer[..len], from));
    }
}

/// A part of [`MAX_BUFFERS`], until it is dropped.
struct Allowance(u64);

static ALLOWED: AtomicU64 = AtomicU64::new(0);

impl Drop for Allowance {
    fn drop(&mut self) {
        ALLOWED.fetch_sub(self.0, Relaxed);
    }
}

fn answer(mut socket: Socket, test: u8) -> Result<()> {
    socket.set_tcp_nodelay(true)?;
    if test == MIRROR {
        return Ok(mirror(socket)?);
    }
    let (mut size, mut byte) = ([0; 4], [0]);
    socket.read_exact(&mut size)?;
    let size = u32::from_be_bytes(size);
    let allowance = Allowance(size.into());
    let total = ALLOWED.fetch_add(allowance.0, Relaxed) + allowance.0;
    ensure!((1..=MAX_SIZE).contains(&size) && total <= MAX_BUFFERS, "too large");
    while byte != [START] {
        socket.read_exact(&mut byte)?;
        socket.write_all(&byte)?;
    }
    let mut message = vec![FILLER; size as usize];
    match test {
        ECHO => loop {
            socket.read_exact(&mut message)?;
            socket.write_all(&message)?;
        },
        SOURCE => {
            socket.set_tcp_nodelay(false)?;
            loop {
                socket.write_all(&message)?;
            }
        }
        REGION => sink(Mapped::new(socket, message, true)?.socket(), Vec::new()),
        _ => sink(&socket, message),
    }
}

fn mirror(mut socket: Socket) -> io::Result<()> {
    let mut buffer = vec![0; LARGE as usize];
    while let len @ 1.. = socket.read(&mut buffer)? {
        socket.write_all(&buffer[..len])?;
        if buffer[..len] == *LAST_WORDS {
            kill_process(getpid(), Signal::KILL)?;
        }
    }
    Ok(())
}

/// The client waits for the answer to a flush, so that is always the last byte of a read.
fn sink(mut socket: &Socket, mut buffer: Vec<u8>) -> Result<()> {
    buffer.resize(buffer.len().max(LARGE as usize), 0);
    let mut total = 0_u64;
    while let len @ 1.. = socket.read(&mut buffer)? {
        total += len as u64;
        if buffer[len - 1] == FLUSH {
            total -= 1;
            socket.write_all(&total.to_be_bytes())?;
        }
    }
    Ok(())
}
