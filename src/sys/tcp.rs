//! Reads the state of the kernel's TCP sockets, and carries out the few operations that a lane needs on one.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;

use libc::{IPPROTO_TCP, SOL_SOCKET};
use rustix::net::{self, RecvFlags, SendFlags};
use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::netlink::{Netlink, attribute, route};
use super::{Errno, Result, by_number, check, kernel};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const ESTABLISHED: u8 = 1;
const FIN_WAIT1: u8 = 4;
const FIN_WAIT2: u8 = 5;
const CLOSE_WAIT: u8 = 8;

/// The start of `struct tcp_info`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Info {
    state: u8,
    _congestion_and_retransmits: [u8; 2],
    /// Probes that have had no answer.
    pub probes: u8,
    _backoff: u8,
    options: u8,
    _counters: [u8; 54],
    pub path_mtu: u32,
    _window_and_round_trip: [u32; 5],
    pub advertised_mss: u32,
    _more_counters: [u8; 32],
    bytes_acked: u64,
    pub bytes_received: u64,
}

impl Info {
    pub fn of(fd: RawFd) -> Result<Self> {
        let mut info = Self::new_zeroed();
        let len = kernel::get_option(fd, IPPROTO_TCP, libc::TCP_INFO, info.as_mut_bytes())?;
        if len == size_of::<Self>() { Ok(info) } else { Err(Errno::NOPROTOOPT) }
    }

    /// The bytes sent and received. The kernel also counts SYN and FIN, so this may be off by one or two.
    pub fn moved(&self) -> u64 {
        (self.bytes_acked + self.bytes_received).saturating_sub(2)
    }

    pub fn has_timestamps(&self) -> bool {
        const TCPI_OPT_TIMESTAMPS: u8 = 1;
        self.options & TCPI_OPT_TIMESTAMPS != 0
    }

    pub fn can_send(&self) -> bool {
        matches!(self.state, ESTABLISHED | CLOSE_WAIT)
    }

    pub fn can_receive(&self) -> bool {
        matches!(self.state, ESTABLISHED | FIN_WAIT1 | FIN_WAIT2)
    }
}

pub const SIOCATMARK: u32 = 0x8905;

fn queued(fd: RawFd, request: libc::Ioctl) -> Result<u64> {
    let mut count = 0_i32;
    // SAFETY: each request that is used here writes one int.
    check(unsafe { libc::ioctl(fd, request, &mut count) }).map(|_| count as u64)
}

pub fn unread(fd: RawFd) -> Result<u64> {
    queued(fd, libc::FIONREAD)
}

/// Whether the next byte of the stream is the urgent one.
pub fn is_at_mark(fd: RawFd) -> bool {
    queued(fd, SIOCATMARK as libc::Ioctl) == Ok(1)
}

/// The bytes that have been written, and that the peer's kernel has not acknowledged.
pub fn unacknowledged(fd: RawFd) -> Result<u64> {
    queued(fd, libc::TIOCOUTQ)
}

/// The bytes that have been written, and that have not left yet.
pub fn unsent(fd: RawFd) -> Result<u64> {
    queued(fd, libc::SIOCOUTQNSD as libc::Ioctl)
}

/// Reads a counter of `tcp_info` and a queue's length, retrying until the counter is the same before and after.
/// Returns `None` if `counter` does, or if it never settles.
fn consistent_pair(
    fd: RawFd,
    counter: impl Fn(Info) -> Option<u64>,
    request: libc::Ioctl,
) -> Option<(u64, u64)> {
    let mut before = counter(Info::of(fd).ok()?)?;
    for _ in 0..16 {
        let (length, after) = (queued(fd, request).ok()?, counter(Info::of(fd).ok()?)?);
        if std::mem::replace(&mut before, after) == after {
            return Some((after, length));
        }
    }
    None
}

/// The bytes that any process has written to the socket. The kernel counts a client's SYN, so that is subtracted.
pub fn written(fd: RawFd, is_client: bool) -> Option<u64> {
    let (acked, queued) =
        consistent_pair(fd, |info| info.can_send().then_some(info.bytes_acked), libc::TIOCOUTQ)?;
    Some((acked + queued).wrapping_sub(is_client.into()))
}

/// The bytes that any process has read from the socket.
pub fn consumed(fd: RawFd) -> Option<u64> {
    let counter = |info: Info| info.can_receive().then_some(info.bytes_received);
    consistent_pair(fd, counter, libc::FIONREAD).map(|(received, queued)| received.wrapping_sub(queued))
}

/// Reads SO_MEMINFO, whose entries are the `SK_MEMINFO_` counters of <linux/sock_diag.h>.
fn memory_info(fd: RawFd) -> Result<[u32; 7]> {
    const SO_MEMINFO: i32 = 55;
    let mut info = [0; 7];
    kernel::get_option(fd, SOL_SOCKET, SO_MEMINFO, info.as_mut_bytes()).map(|_| info)
}

/// The send buffer's size, and how much of it is in use.
pub fn send_buffer(fd: RawFd) -> Result<(usize, usize)> {
    memory_info(fd).map(|info| (info[3] as usize, info[5] as usize))
}

/// The bytes that the kernel has allocated for the socket's options, such as signing keys.
pub fn option_memory(fd: RawFd) -> Result<u32> {
    memory_info(fd).map(|info| info[6])
}

pub fn send(fd: RawFd, data: &[std::io::IoSlice<'_>], flags: i32) -> Result<usize> {
    let flags = SendFlags::from_bits_retain(flags as u32) | SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    net::sendmsg(borrowed!(fd), data, &mut Default::default(), flags)
}

pub fn receive(fd: RawFd, into: &mut [std::io::IoSliceMut<'_>], flags: i32) -> Result<usize> {
    let flags = RecvFlags::from_bits_retain(flags as u32) | RecvFlags::DONTWAIT;
    net::recvmsg(borrowed!(fd), into, &mut Default::default(), flags).map(|got| got.bytes)
}

pub fn shutdown(fd: RawFd, read: bool, write: bool) -> Result<()> {
    let how = match (read, write) {
        (true, true) => net::Shutdown::Both,
        (true, false) => net::Shutdown::Read,
        (false, true) => net::Shutdown::Write,
        (false, false) => return Ok(()),
    };
    net::shutdown(borrowed!(fd), how)
}

/// Whether SO_LINGER is set to end the connection with a reset.
pub fn resets_at_close(fd: RawFd) -> bool {
    by_number::linger(fd) == Ok(Some(std::time::Duration::ZERO))
}

/// Resets the connection, and leaves the socket as a reset from the peer would.
pub fn abort(fd: RawFd) {
    let _ = net::connect_unspec(borrowed!(fd));
    let _ = shutdown(fd, true, true);
}

/// Ends the socket's connection and starts one to `address`, without waiting, whatever the socket's own flag.
pub fn reconnect(fd: RawFd, address: SocketAddr) -> Result<()> {
    let was_nonblocking = kernel::is_nonblocking(fd)?;
    net::connect_unspec(borrowed!(fd))?;
    kernel::set_nonblocking(fd, true)?;
    let started = net::connect(borrowed!(fd), &address);
    kernel::set_nonblocking(fd, was_nonblocking)?;
    started.or_else(|errno| if errno == Errno::INPROGRESS { Ok(()) } else { Err(errno) })
}

/// `struct inet_diag_sockid`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SocketId {
    ports: [U16; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

/// `struct inet_diag_req_v2`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct DiagRequest {
    family: u8,
    protocol: u8,
    /// The attributes that the reply should have, with attribute `n` as bit `n - 1`.
    extensions: u8,
    _padding: u8,
    states: u32,
    id: SocketId,
}

impl DiagRequest {
    fn new(family: i32, extensions: u8, id: SocketId) -> Self {
        Self { family: family as u8, protocol: IPPROTO_TCP as u8, extensions, _padding: 0, states: !0, id }
    }
}

/// `struct inet_diag_msg`.
#[derive(FromBytes)]
#[repr(C)]
struct DiagReply {
    _family_and_state: [u8; 4],
    id: SocketId,
    _queues: [u32; 3],
    user: u32,
    inode: u32,
}

/// What tells one socket from the others that have had its addresses, and whose it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub user: u32,
    pub cookie: u64,
}

/// The kernel's number for a socket, which it gives to no other.
pub fn cookie(fd: RawFd) -> Result<u64> {
    net::sockopt::socket_cookie(borrowed!(fd))
}

/// The user who owns a socket. See [`identify`].
pub fn owner(local: SocketAddr, peer: SocketAddr) -> Result<u32> {
    identify(&Netlink::socket_diagnostics()?, local, peer).map(|identity| identity.user)
}

/// Describes this network namespace's socket at `local` that is connected to `peer`.
/// ENOENT if there is none, and EAGAIN if no program holds it, as before it is accepted.
pub fn identify(diagnostics: &Netlink, local: SocketAddr, peer: SocketAddr) -> Result<Identity> {
    let scope = if let SocketAddr::V6(address) = local { address.scope_id() } else { 0 };
    let found = identify_on(diagnostics, scope, local, peer);
    if found != Err(Errno::NOENT) {
        return found;
    }
    // The kernel finds a socket that is bound to an interface only if the query names that. A connection within one
    // namespace reaches such a socket only through the interface that has its address, or through that one's VRF.
    let interfaces = route::interfaces_with(local.ip()).unwrap_or_default();
    let mut answers =
        interfaces.into_iter().map(|interface| identify_on(diagnostics, interface, local, peer));
    let mut next = || answers.find(|answer| *answer != Err(Errno::NOENT));
    // Two VRFs can have the same addresses, and then nothing says which socket is meant.
    next().filter(|first| next().is_none_or(|second| second == *first)).unwrap_or(found)
}

fn identify_on(
    diagnostics: &Netlink,
    interface: u32,
    local: SocketAddr,
    peer: SocketAddr,
) -> Result<Identity> {
    let octets = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => zerocopy::transmute!([ip.octets(), [0; 4], [0; 4], [0; 4]]),
        IpAddr::V6(ip) => ip.octets(),
    };
    let family = if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let ports = [local.port().into(), peer.port().into()];
    let id = SocketId { ports, addresses: [octets(local), octets(peer)], interface, cookie: [!0; 2] };
    let request = DiagRequest::new(family, 0, id);
    let body = diagnostics.get(SOCK_DIAG_BY_FAMILY, request.as_bytes(), &[])?;
    let (reply, _) =
        DiagReply::read_from_prefix(&body.map_err(|_| Errno::NOENT)?).map_err(|_| Errno::NOENT)?;
    if reply.id.ports != ports {
        // Without an exact match, the kernel describes a listener on that port.
        Err(Errno::NOENT)
    } else if reply.inode == 0 {
        Err(Errno::AGAIN)
    } else {
        let [low, high] = reply.id.cookie.map(u64::from);
        Ok(Identity { user: reply.user, cookie: high << 32 | low })
    }
}

/// The bytes that each TCP socket of this network namespace has received and sent, by inode.
pub fn byte_counts() -> Result<BTreeMap<u64, [u64; 2]>> {
    const INET_DIAG_INFO: u16 = 2;
    let parse = |body: &[u8]| {
        let (reply, attributes) = DiagReply::read_from_prefix(body).ok()?;
        let info = attribute(attributes, INET_DIAG_INFO)?;
        let count = |offset: usize| Some(u64::from_ne_bytes(*info.get(offset..)?.first_chunk()?));
        // These are the offsets of `tcpi_bytes_received`, `tcpi_bytes_sent` and `tcpi_bytes_retrans`.
        let (received, sent, resent) = (count(128)?, count(200)?, count(208)?);
        Some((u64::from(reply.inode), [received, sent.saturating_sub(resent)]))
    };
    let socket = Netlink::socket_diagnostics()?;
    let dump = |family| {
        let request = DiagRequest::new(family, 1 << (INET_DIAG_INFO - 1), SocketId::new_zeroed());
        // A kernel without IPv6 refuses that family.
        socket.dump(SOCK_DIAG_BY_FAMILY, request.as_bytes(), parse).unwrap_or_default()
    };
    Ok([libc::AF_INET, libc::AF_INET6].into_iter().flat_map(dump).collect())
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn offsets_and_owners_come_from_the_kernel() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (near, far) = (client.local_addr().unwrap(), client.peer_addr().unwrap());
        assert_eq!(owner(far, near), Err(Errno::AGAIN));
        let (mut server, _) = listener.accept().unwrap();
        let (user, cookie) = (rustix::process::geteuid().as_raw(), cookie(server.as_raw_fd()).unwrap());
        assert_eq!(
            identify(&Netlink::socket_diagnostics().unwrap(), far, near),
            Ok(Identity { user, cookie })
        );
        assert_eq!(owner(far, "127.0.0.1:1".parse().unwrap()), Err(Errno::NOENT));
        client.write_all(b"hello").unwrap();
        server.read_exact(&mut [0; 3]).unwrap();
        server.write_all(b"x").unwrap();
        let [client, server] = [client.as_raw_fd(), server.as_raw_fd()];
        assert_eq!((written(client, true), consumed(server)), (Some(5), Some(3)));
        let inode = rustix::fs::fstat(borrowed!(client)).unwrap().st_ino;
        assert_eq!(byte_counts().unwrap()[&inode], [1, 5]);
        assert_eq!((written(server, false), consumed(client)), (Some(1), Some(0)));
    }
}
