//! The server and the client of ibacm's protocol. The client has a timeout, so a stuck daemon cannot hang it.

use std::io::{self, ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

use super::{Answer, Failure, Query, Service};
use crate::proto::acm::{self, EndpointInfo, HEADER_LEN, Reply, Request};

/// Where `ib_acme` looks for the daemon.
pub const DEFAULT_SOCKET: &str = "/run/ibacm-unix.sock";

/// The kind of client that a socket serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Audience {
    /// `ib_acme`, rsock and the like.
    Tools,
    /// librdmacm, which gets InfiniBand paths only and resolves the rest itself. If its `rdma_getaddrinfo` were given
    /// a RoCE path, it would list first an address that RoCE cannot use, and the daemon cannot tell that call's
    /// requests from others.
    Librdmacm,
}

/// Sends a message without raising SIGPIPE. It goes in one piece if there is room, which stock's clients need.
fn send(stream: &UnixStream, mut message: &[u8]) -> io::Result<()> {
    while !message.is_empty() {
        message = &message[rustix::io::retry_on_intr(|| net::send(stream, message, SendFlags::NOSIGNAL))?..];
    }
    Ok(())
}

fn receive(mut read: impl FnMut(&mut [u8]) -> io::Result<()>) -> io::Result<([u8; HEADER_LEN], Vec<u8>)> {
    let mut header = [0; HEADER_LEN];
    read(&mut header)?;
    let mut message = header.to_vec();
    message.resize(acm::length(&header).ok_or(ErrorKind::InvalidData)?, 0);
    read(&mut message[HEADER_LEN..]).map(|()| (header, message))
}

fn answer(
    service: &Service,
    audience: Audience,
    request: Request,
    reply: &Reply<'_>,
) -> Result<Vec<u8>, Failure> {
    let nth = |index: u8| usize::from(index).wrapping_sub(1);
    match request {
        Request::Resolve(query) => {
            let is_for_roce = |(endpoint, _): &(std::sync::Arc<super::Endpoint>, _)| {
                endpoint.port.is_ethernet || query.source.as_ref().is_some_and(|source| !endpoint.has(source))
            };
            if audience == Audience::Librdmacm && service.endpoints().iter().all(is_for_roce) {
                return Err(Failure::NoData);
            }
            let answer = service.resolve(&query)?;
            let is_safe = answer.path.dlid != 0 && (query.source.is_some() || answer.source.is_some());
            (audience == Audience::Tools || is_safe).then(|| reply.answer(&answer)).ok_or(Failure::NoData)
        }
        Request::Counters(0, None) => Ok(reply.counters(service.counters())),
        Request::Counters(index, address) => {
            let endpoints = service.endpoints();
            let found = address.map_or(endpoints.get(nth(index)), |address| {
                endpoints.iter().find(|(endpoint, _)| endpoint.has(&address))
            });
            Ok(reply.counters(found.ok_or(Failure::SourceAddress)?.1))
        }
        Request::Endpoint { index, port } => {
            let mut endpoints = service
                .endpoints()
                .into_iter()
                .filter(|(endpoint, _)| [0, endpoint.port.number].contains(&port));
            let (endpoint, _) = endpoints.nth(nth(index)).ok_or(Failure::Invalid)?;
            let (guid, port_count) = (endpoint.device.guid, endpoint.device.ports.len() as u8);
            let (provider, addresses) = (&endpoint.provider, &endpoint.addresses);
            Ok(reply.endpoint(&EndpointInfo {
                guid,
                port: endpoint.port.number,
                port_count,
                pkey: endpoint.pkey,
                provider,
                addresses,
            }))
        }
    }
}

/// Answers one client until it leaves, or sends something with no length or a wrong version or opcode.
pub fn serve_client(service: &Service, mut client: &UnixStream, audience: Audience) -> io::Error {
    loop {
        let served = receive(|into| client.read_exact(into)).and_then(|(header, message)| {
            let reply = Reply(&header);
            let answer =
                Request::parse(&message).and_then(|request| answer(service, audience, request, &reply));
            send(client, &answer.unwrap_or_else(|failure| reply.failure(failure)))
        });
        if let Err(error) = served {
            return error;
        }
    }
}

/// Asks the daemon at `socket`, which may be ibacm or `rsock acmd`, and returns within `timeout` whatever that does.
/// The outer error means that the daemon did not answer, and the inner result is its answer.
pub fn ask_daemon(socket: &Path, query: &Query, timeout: Duration) -> io::Result<Result<Answer, Failure>> {
    let start = Instant::now();
    let request = match acm::ask(query) {
        Ok(request) => request,
        Err(failure) => return Ok(Err(failure)),
    };
    let left = || {
        Some(timeout.saturating_sub(start.elapsed()))
            .filter(|left| !left.is_zero())
            .ok_or(ErrorKind::TimedOut)
    };
    let mut stream = UnixStream::from(net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?);
    let mut exchange = || {
        // The send timeout also bounds a connect to a full backlog.
        stream.set_write_timeout(Some(left()?))?;
        net::connect(&stream, &SocketAddrUnix::new(socket)?)?;
        send(&stream, &request)?;
        receive(|mut into| {
            while !into.is_empty() {
                stream.set_read_timeout(Some(left()?))?;
                match stream.read(into) {
                    Ok(0) => return Err(ErrorKind::ConnectionReset.into()),
                    Ok(len) => into = &mut into[len..],
                    Err(error) if error.kind() == ErrorKind::Interrupted => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(())
        })
    };
    let (_, reply) = exchange().map_err(|error| {
        if error.kind() == ErrorKind::WouldBlock { ErrorKind::TimedOut.into() } else { error }
    })?;
    Ok(acm::parse_answer(&reply))
}
