//! Serves Debian's `rdma_client` with the two-step accept, or calls its `rdma_server`.
//!
//!     split_accept serve ADDRESS:PORT
//!     split_accept call ADDRESS:PORT

#![allow(clippy::print_stdout)]

use std::error::Error;
use std::net::SocketAddr;
use std::sync::mpsc;
use std::time::Duration;

use rsock::Route;
use rsock::cm::{Dialer, Listener, Messages, Options, Parameters, PortSpace, QueuePair};

const PATIENCE: Duration = Duration::from_secs(60);
/// Each of those programs sends one message of this size, and waits for one.
const MESSAGE: [u8; 16] = *b"hello from rsock";

fn serve(address: SocketAddr) -> Result<(), Box<dyn Error>> {
    let request = Listener::bind(address, Options::default())?.next(None)?;
    println!("request from {:?}", request.info().lookup_peer(PATIENCE)?);
    let (sender, events) = mpsc::channel();
    request.on_event(move |event| _ = sender.send(event))?;
    let mut queue_pair = Messages::new(request.info(), 1, 16)?;

    let reply = request.format(Parameters::NO_READS, b"welcome").map_err(|refused| refused.error)?;
    reply.steps().iter().try_for_each(|step| queue_pair.modify(step))?;
    let _connection = reply.send(queue_pair.number())?;

    println!("{:?}; received {} bytes", events.recv()?, queue_pair.receive(Some(PATIENCE))?.len());
    queue_pair.send(&MESSAGE)?;
    println!("{:?}", events.recv()?);
    Ok(())
}

fn call(address: SocketAddr) -> Result<(), Box<dyn Error>> {
    let dialer = Dialer::resolve(None, address, PortSpace::Tcp, Route::default(), Some(PATIENCE))?;
    let mut queue_pair = Messages::new(dialer.info(), 1, 16)?;
    queue_pair.modify(&dialer.first_step())?;

    let response = dialer.request(queue_pair.number(), Parameters::NO_READS, b"", Some(PATIENCE))?;
    println!("reply from {:?}", response.info().lookup_peer(PATIENCE)?);
    response.steps().iter().try_for_each(|step| queue_pair.modify(step))?;
    let _connection = response.establish()?;

    queue_pair.send(&MESSAGE)?;
    println!("received {} bytes", queue_pair.receive(Some(PATIENCE))?.len());
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    match &std::env::args().collect::<Vec<_>>()[..] {
        [_, role, address] if role == "serve" => serve(address.parse()?),
        [_, role, address] if role == "call" => call(address.parse()?),
        _ => Err("usage: split_accept serve|call ADDRESS:PORT".into()),
    }
}
