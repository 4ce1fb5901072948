use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use libc::{POLLIN, POLLOUT};

use super::*;
use crate::config::Transport;
use crate::sys::{kernel, real, tcp};

/// The kernel's count must stand still for a round trip.
fn pair_on_lane() -> (Stream, Stream) {
    let listener = Listener::bind_with("127.0.0.1:0", Transport::Shm).unwrap();
    let mut client = Stream::connect_with(listener.local_addr().unwrap(), Transport::Shm).unwrap();
    let (mut server, peer) = listener.accept().unwrap();
    assert_eq!((peer, client.transport()), (client.local_addr().unwrap(), Transport::Tcp));
    let (start, fd) = (Instant::now(), client.0.fd);
    loop {
        let before = tcp::Info::of(fd).unwrap().moved();
        client.write_all(b"?").and_then(|()| server.read_exact(&mut [0])).unwrap();
        server.write_all(b"!").and_then(|()| client.read_exact(&mut [0])).unwrap();
        if tcp::Info::of(fd).unwrap().moved() == before {
            assert_eq!((client.transport(), client.route().unwrap().0.len()), (Transport::Shm, 0));
            return (client, server);
        }
        assert!(start.elapsed() < Duration::from_secs(20));
    }
}

#[test]
fn a_stream_on_a_lane_feels_like_stds() {
    let (mut client, server) = pair_on_lane();
    let mut reader = server.try_clone().unwrap();
    drop(server);
    reader.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
    assert_eq!(reader.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(reader.set_read_timeout(Some(Duration::ZERO)).unwrap_err().kind(), ErrorKind::InvalidInput);
    reader.set_read_timeout(None).unwrap();
    client.write_all(b"last words").and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
    let (mut first, mut all) = ([0; 4], String::new());
    assert_eq!((reader.peek(&mut first).unwrap(), reader.read_to_string(&mut all).unwrap()), (4, 10));
    assert_eq!(
        (&first, &*all, client.write(b"x").unwrap_err().kind()),
        (b"last", "last words", ErrorKind::BrokenPipe)
    );
    assert_eq!(Stream::connect("127.0.0.1:1").unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn the_poll_descriptor_follows_the_lane_both_ways() {
    let (mut client, mut server) = pair_on_lane();
    client.set_nonblocking(true).unwrap();
    let fd = client.poll_fd().unwrap().as_raw_fd();
    let comes = |events| {
        real::ppoll(&mut [kernel::interest(fd, events)], Some(Duration::from_secs(20)), None) == Ok(1)
    };
    assert_eq!(kernel::events_now(fd, POLLIN | POLLOUT), POLLOUT);
    server.write_all(b"ab").unwrap();
    assert!(comes(POLLIN) && client.read(&mut [0]).unwrap() == 1 && kernel::events_now(fd, POLLIN) == POLLIN);
    assert!(client.read(&mut [0]).unwrap() == 1 && kernel::events_now(fd, POLLIN) == 0);
    let mut total = 0;
    while kernel::events_now(fd, POLLOUT) != 0 {
        total += client.write(&[0; 65536]).unwrap_or(0);
    }
    server.read_exact(&mut vec![0; total]).unwrap();
    assert!(comes(POLLOUT));
    drop(server);
    assert!(comes(POLLIN) && client.read(&mut [0]).unwrap() == 0);
}
