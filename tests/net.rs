//! The Rust API as a user sees it. RSOCK_TEST_ADDRESS and RSOCK_TEST_TRANSPORT choose a path other than shared memory.

use std::convert::Infallible;
use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use rsock::config::Transport;
use rsock::net::tokio::{Listener, Stream};
use rsock::net::{self, Builder};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::time::timeout;

const PATIENCE: Duration = Duration::from_secs(120);

fn host() -> String {
    format!("{}:0", std::env::var("RSOCK_TEST_ADDRESS").unwrap_or("127.0.0.1".into()))
}

fn transport() -> Transport {
    std::env::var("RSOCK_TEST_TRANSPORT").map_or(Transport::Shm, |name| name.parse().unwrap())
}

fn builder() -> Builder {
    Builder::new().transport(transport())
}

/// The tests count descriptors and threads, so they run one at a time. The next test's thread may start meanwhile.
fn alone() -> MutexGuard<'static, ()> {
    static ALONE: Mutex<()> = Mutex::new(());
    ALONE.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

fn run(workers: usize, test: impl Future<Output = ()>) {
    let _alone = alone();
    let mut runtime = match workers {
        0 => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    let runtime = runtime.worker_threads(workers.max(1)).enable_all().build().unwrap();
    runtime.block_on(async { timeout(PATIENCE, test).await }).unwrap();
}

fn count(folder: &str) -> usize {
    std::fs::read_dir(format!("/proc/self/{folder}")).unwrap().count()
}

/// The bytes that the kernel's TCP sockets of this process have received.
#[allow(unsafe_code)]
fn received_on_tcp() -> u64 {
    let of = |fd| {
        let (mut info, mut len) = ([0_u64; 17], 136);
        // SAFETY: the buffer has that length.
        unsafe {
            libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut len)
        };
        info[16]
    };
    (0..1024).map(of).sum()
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

/// Returns both ends of a connection, once a round trip has left the kernel's counts as they were.
async fn pair(listener: &Listener) -> (Stream, Stream) {
    let mut client = builder().connect_async(listener.local_addr().unwrap()).await.unwrap();
    let (mut server, _) = listener.accept().await.unwrap();
    loop {
        let before = received_on_tcp();
        client.write_u8(1).await.unwrap();
        server.write_u8(server.peek(&mut [0]).await.unwrap() as u8).await.unwrap();
        assert_eq!((server.read_u8().await.unwrap(), client.read_u8().await.unwrap()), (1, 1));
        if received_on_tcp() == before {
            assert_eq!((client.transport(), client.status().reason), (transport(), None));
            return (client, server);
        }
    }
}

fn listener() -> Listener {
    Listener::new(builder().iomap_size(1).listen(host()).unwrap()).unwrap()
}

#[test]
fn halves_echo_both_ways_at_once() {
    for workers in [0, 2] {
        run(workers, async {
            let ((client, mut server), data) = (pair(&listener()).await, pattern(4 << 20));
            let echo = tokio::spawn(async move {
                let (mut from, mut to) = server.split();
                tokio::io::copy(&mut from, &mut to).await.unwrap();
                server.status()
            });
            let ((mut reader, mut writer), sent, mut echoed) =
                (client.into_split(), data.clone(), Vec::new());
            tokio::spawn(async move { writer.write_all(&sent).await.unwrap() });
            reader.read_to_end(&mut echoed).await.unwrap();
            assert!(echoed == data);
            assert!(echo.await.unwrap().fast_received > 0);
        });
    }
}

#[test]
fn readiness_and_the_end_are_reported_as_in_tokio() {
    run(0, async {
        let (mut client, server) = pair(&listener()).await;
        assert_eq!(server.try_read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        assert!(timeout(Duration::from_millis(100), server.peek(&mut [0])).await.is_err());
        client.write_all(b"last").await.unwrap();
        drop(client);
        while !server.ready(Interest::READABLE).await.unwrap().is_read_closed() {
            tokio::task::yield_now().await;
        }
        let (mut got, (reader, writer)) = (Vec::new(), server.into_split());
        while reader.readable().await.is_ok() && !matches!(reader.try_read_buf(&mut got), Ok(0)) {}
        assert_eq!(got, b"last");
        assert!(writer.reunite(reader).is_ok());

        let (client, mut server) = pair(&listener()).await;
        drop(client);
        assert_eq!((server.read(&mut [0]).await.unwrap(), server.transport()), (0, transport()));

        let (client, mut server) = pair(&listener()).await;
        client.set_zero_linger().unwrap();
        assert_eq!(client.linger().unwrap(), Some(Duration::ZERO));
        drop(client);
        assert_eq!(server.read(&mut [0]).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    });
}

#[test]
fn many_tasks_wait_on_one_listener_and_each_stream_takes_one_descriptor() {
    run(2, async {
        let (listener, mut tasks) = (Arc::new(listener()), tokio::task::JoinSet::new());
        let _first = pair(&listener).await;
        let (descriptors, threads) = (count("fd"), count("task"));
        for listener in std::iter::repeat_n(listener.clone(), 20) {
            tasks.spawn(async move {
                let (mut stream, _) = listener.accept().await.unwrap();
                while let Ok(number) = stream.read_u32().await {
                    stream.write_u32(number + 1).await.unwrap();
                }
            });
        }
        let mut clients = Vec::new();
        for _ in 0..20 {
            clients.push(builder().connect_async(listener.local_addr().unwrap()).await.unwrap());
        }
        for (number, index) in (0..1000).zip((0..20).cycle()) {
            clients[index].write_u32(number).await.unwrap();
            assert_eq!(clients[index].read_u32().await.unwrap(), number + 1);
        }
        // The few more are the process's own, such as a worker's wake-up descriptor.
        assert!(count("fd") <= descriptors + 40 + 8, "{} after {descriptors}", count("fd"));
        assert!(count("task") <= threads + 3);
        drop(clients);
        tasks.join_all().await;
    });
}

/// A TCP listener whose queue is full, so that it drops the next client's SYN.
fn stuck_listener() -> (net::Listener, std::net::TcpStream, SocketAddr) {
    let listener = Builder::new().transport(Transport::Tcp).backlog(0).listen("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, std::net::TcpStream::connect(address).unwrap(), address)
}

#[test]
fn a_connect_that_is_given_up_leaves_nothing() {
    run(0, async {
        let (_listener, _first, address) = stuck_listener();
        let (text, before) = (address.to_string(), (count("fd"), count("task")));
        for _ in 0..100 {
            assert!(timeout(Duration::from_millis(1), Stream::connect(text.as_str())).await.is_err());
        }
        let error = net::Stream::connect_timeout(&address, Duration::from_millis(20)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert!(count("fd") <= before.0 + 3 && count("task") <= before.1 + 3);

        let closed = builder().listen(host()).unwrap().local_addr().unwrap();
        assert_eq!(builder().connect_async(closed).await.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        assert_eq!(
            builder().connect_timeout(&closed, PATIENCE).unwrap_err().kind(),
            ErrorKind::ConnectionRefused
        );
    });
}

#[test]
fn hyper_runs_on_it() {
    run(2, async {
        let (client, server) = pair(&listener()).await;
        let echo = hyper::service::service_fn(|request: Request<Incoming>| async {
            Ok::<_, Infallible>(Response::new(request.into_body()))
        });
        tokio::spawn(hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(server), echo));
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(client)).await.unwrap();
        tokio::spawn(connection);
        let (before, mut total) = (received_on_tcp(), 0);
        for len in (0..100).map(|round| round * round * 10) {
            let body = Bytes::from(pattern(len));
            sender.ready().await.unwrap();
            let response = sender.send_request(Request::new(Full::new(body.clone()))).await.unwrap();
            assert!(response.into_body().collect().await.unwrap().to_bytes() == body);
            total += 2 * len as u64;
        }
        assert!(received_on_tcp() - before < total / 2);
    });
}

#[test]
fn a_stream_says_why_it_is_on_tcp() {
    let _alone = alone();
    let plain = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let code = |stream: &net::Stream| stream.status().reason.unwrap().code();
    let address = plain.local_addr().unwrap();
    assert_eq!(code(&net::Stream::connect_with(address, Transport::Tcp).unwrap()), "settings");
    assert_eq!(code(&net::Stream::connect(address).unwrap()), "not_busy");
    assert_eq!(code(&std::net::TcpStream::connect(address).unwrap().into()), "unseen");
}

#[test]
#[allow(unsafe_code)]
fn a_poll_loop_sees_the_connect_and_the_hang_up() {
    let _alone = alone();
    let listener = builder().listen(host()).unwrap();
    let client = builder().tos(104).start_connect(listener.local_addr().unwrap()).unwrap();
    let comes = |events| {
        let mut fd = libc::pollfd { fd: client.poll_fd().unwrap().as_raw_fd(), events, revents: 0 };
        // SAFETY: there is one entry.
        unsafe { libc::poll(&mut fd, 1, PATIENCE.as_millis() as i32) == 1 && fd.revents & events != 0 }
    };
    let server = listener.accept().unwrap();
    assert!(comes(libc::POLLOUT) && client.take_error().unwrap().is_none());
    client.set_ttl(9).unwrap();
    assert_eq!((client.ttl().unwrap(), client.local_addr().unwrap()), (9, server.1));
    drop(server);
    assert!(comes(libc::POLLRDHUP));
}

#[test]
fn placement_and_routes_need_a_native_connection() {
    let _alone = alone();
    let listener = builder().listen(host()).unwrap();
    let (address, options) =
        (listener.local_addr().unwrap(), builder().iomap_size(2).recv_buffer_size(2 << 20));
    let (client, server) = (options.connect(address).unwrap(), listener.accept().unwrap().0);
    let route = client.route().unwrap();
    if transport() != Transport::Rsocket {
        assert_eq!(server.map(0, 1).err().unwrap().kind(), ErrorKind::Unsupported);
        assert_eq!(builder().route(&route).connect(address).unwrap_err().kind(), ErrorKind::InvalidInput);
        return;
    }
    assert_eq!(client.recv_buffer_size().unwrap(), 4 << 20);
    let (region, mut source) = (server.map(1000, 100_000).unwrap(), client.send_buffer(50_000).unwrap());
    (&server).write_all(b"?").and_then(|()| (&client).read_exact(&mut [0])).unwrap();
    source.copy_from_slice(&pattern(50_000));
    assert_eq!(client.write_at(&source, 2000).unwrap(), 50_000);
    assert_eq!(client.write_at(b"x", 999).unwrap_err().kind(), ErrorKind::InvalidInput);
    (&client).write_all(b"!").and_then(|()| (&server).read_exact(&mut [0])).unwrap();
    let mut placed = vec![0; 50_000];
    region.read_at(1000, &mut placed);
    assert!(placed == pattern(50_000));

    let mut changed = route.clone();
    changed.0[0].traffic_class = 104;
    assert_eq!(builder().route(&changed).connect(address).unwrap().route().unwrap().0[0].traffic_class, 104);
}

#[test]
fn datagrams_need_a_device() {
    run(0, async {
        let server = match net::tokio::Datagram::bind(host()).await {
            Err(error) if transport() == Transport::Shm => {
                return assert_eq!(error.raw_os_error(), Some(libc::ENODEV));
            }
            server => server.unwrap(),
        };
        let client = net::Datagram::bind(host()).unwrap();
        client.connect(server.local_addr().unwrap()).unwrap();
        assert_eq!(client.send(&[0; 3000]).unwrap_err().raw_os_error(), Some(libc::EMSGSIZE));
        let rounds = tokio::task::spawn_blocking(move || {
            for round in 0..50 {
                let mut got = [0; 200];
                assert_eq!((client.send(&[round; 100]).unwrap(), client.recv(&mut got).unwrap()), (100, 100));
                assert_eq!(got[..100], [round; 100]);
            }
        });
        for _ in 0..50 {
            let mut got = [0; 200];
            let (len, from) = server.recv_from(&mut got).await.unwrap();
            server.send_to(&got[..len], from).await.unwrap();
        }
        rounds.await.unwrap();
    });
}
