//! An echo server for tokio, and a client that times round trips to it.
//!
//!     tokio_echo serve ADDRESS:PORT
//!     tokio_echo call ADDRESS:PORT ROUND_TRIPS [CONNECTIONS [PAUSE_MS]]
//!
//! With PLAIN=1 in the environment, the same code runs on `tokio::net`.

#![allow(clippy::print_stdout)]

use std::error::Error;
use std::io;
use std::time::{Duration, Instant};

use rsock::net::tokio::{Listener, Stream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

async fn echo(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
    let mut buffer = vec![0; 16 << 10];
    while let len @ 1.. = stream.read(&mut buffer).await? {
        stream.write_all(&buffer[..len]).await?;
    }
    Ok(())
}

async fn call(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    trips: u32,
    pause: Duration,
) -> io::Result<()> {
    let mut answer = [0; 64];
    for trip in 0..trips {
        stream.write_all(&[trip as u8; 64]).await?;
        stream.read_exact(&mut answer).await?;
        if answer != [trip as u8; 64] {
            return Err(io::Error::other("the echo differs"));
        } else if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let (words, is_plain) = (std::env::args().collect::<Vec<_>>(), std::env::var_os("PLAIN").is_some());
    let number = |index: usize, default| words.get(index).map_or(Ok(default), |word| word.parse::<u32>());
    let address = words.get(2).ok_or("usage: tokio_echo serve|call ADDRESS:PORT [ROUND_TRIPS ...]")?;
    if words[1] == "serve" && is_plain {
        let listener = TcpListener::bind(address).await?;
        loop {
            tokio::spawn(echo(listener.accept().await?.0));
        }
    } else if words[1] == "serve" {
        let listener = Listener::bind(address)?;
        loop {
            tokio::spawn(echo(listener.accept().await?.0));
        }
    }

    let (trips, connections, pause) =
        (number(3, 1000)?, number(4, 1)?, Duration::from_millis(number(5, 0)?.into()));
    let (start, mut clients) = (Instant::now(), JoinSet::new());
    for _ in 0..connections {
        if is_plain {
            let mut stream = TcpStream::connect(address).await?;
            clients.spawn(async move { call(&mut stream, trips, pause).await.map(|()| 0) });
        } else {
            let mut stream = Stream::connect(address).await?;
            clients.spawn(async move {
                call(&mut stream, trips, pause).await.map(|()| stream.status().fast_sent)
            });
        }
    }
    let fast: u64 = clients.join_all().await.into_iter().sum::<io::Result<_>>()?;
    let total = f64::from(trips) * f64::from(connections);
    println!(
        "rate {:.0} fast_share {:.3}",
        total / start.elapsed().as_secs_f64(),
        fast as f64 / (64.0 * total)
    );
    Ok(())
}
