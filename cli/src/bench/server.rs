//! The worker that answers.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::thread::JoinHandle;

use anyhow::Result;
use rustix::process::{Signal, getpid, kill_process};
use socket2::Socket;

use super::wire::{ECHO, HELLO, LARGE, LAST_WORDS, MIRROR, SINK, SMALL, new_socket};

const MAX_MIRRORS: usize = 512;

pub fn serve(address: SocketAddr) -> Result<()> {
    let listener = new_socket(address)?;
    listener.bind(&address.into())?;
    listener.listen(128)?;
    println!("{}", listener.local_addr()?.as_socket().map_or(0, |address| address.port()));
    std::thread::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        #[allow(clippy::exit)]
        std::process::exit(0);
    });
    let (mut buffer, mut mirrors) = (vec![0; LARGE], Vec::new());
    loop {
        // A client that fails reports that itself.
        let _ = answer(listener.accept_raw()?.0, &mut buffer, &mut mirrors);
    }
}

fn mirror(mut socket: Socket) -> std::io::Result<()> {
    let mut buffer = vec![0; LARGE];
    socket.set_tcp_nodelay(true)?;
    while let len @ 1.. = socket.read(&mut buffer)? {
        socket.write_all(&buffer[..len])?;
        if buffer[..len] == *LAST_WORDS {
            kill_process(getpid(), Signal::KILL)?;
        }
    }
    Ok(())
}

fn answer(mut socket: Socket, buffer: &mut [u8], mirrors: &mut Vec<JoinHandle<()>>) -> std::io::Result<()> {
    socket.read_exact(&mut buffer[..1])?;
    match buffer[0] {
        ECHO => {
            socket.set_tcp_nodelay(true)?;
            loop {
                socket.read_exact(&mut buffer[..SMALL])?;
                socket.write_all(&buffer[..SMALL])?;
            }
        }
        SINK => {
            let mut total = 0_u64;
            while let len @ 1.. = socket.read(buffer)? {
                total += len as u64;
            }
            socket.write_all(&total.to_be_bytes())
        }
        MIRROR => {
            mirrors.retain(|thread| !thread.is_finished());
            if mirrors.len() < MAX_MIRRORS {
                mirrors.push(std::thread::Builder::new().spawn(|| drop(mirror(socket)))?);
            }
            Ok(())
        }
        _ => socket.write_all(&[HELLO]),
    }
}
