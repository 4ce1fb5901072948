//! Whether the kernel protects a TCP connection in a way that an RDMA lane would go around.
//!
//! Only root may list IPsec policies or a socket's MD5 keys, so both are inferred from what any program may ask
//! about its own socket. In doubt, a connection counts as protected. Each end looks at its own outgoing direction,
//! and a lane needs both ends to agree.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET};

use crate::config::settings;
use crate::proto::lane::handshake::{Ends, Hosts};
use crate::runtime::guard;
use crate::sys::netlink::Netlink;
use crate::sys::netlink::route::{Flow, Link, Route};
use crate::sys::{Lock, Result, kernel, sockaddr, tcp};

const TCP_AO_ADD_KEY: i32 = 38;
const TCP_AO_INFO: i32 = 40;
/// The kernel's `struct tcp_md5sig_key` is at least this large.
const MD5_KEY_SIZE: u32 = 128;
/// The kernel caps every IPv4 route's MTU at this, and loopback's is one more.
const LARGEST_MTU: u32 = 65535;

const ROUTE_KEPT: Duration = Duration::from_secs(1);

/// The hosts, the server's port, the interface and the mark of a connection.
type FlowKind = (Hosts, u16, Option<u32>, u32);

/// The last answer of [`plain_mtu`], with its question and its time.
static LAST_ROUTE: Lock<Option<(FlowKind, Instant, Option<u32>)>> = Lock::new(None);
/// The program has set a signing key on one of its sockets.
static HAS_SET_KEY: AtomicBool = AtomicBool::new(false);
/// The program has given one of its TCP sockets an IPsec policy. The kernel cannot be asked which connections have
/// inherited it, so all of this process's connections count as protected.
static HAS_SET_POLICY: AtomicBool = AtomicBool::new(false);

/// Whether the connection must stay off RDMA: it is protected, and no rule allows a lane to bypass that.
///
/// It makes about a dozen system calls and never waits. A policy that is added later shows once the socket has sent
/// a segment, such as a keep-alive probe, because only then does the kernel route the connection again.
pub fn applies(fd: RawFd, ends: &Ends) -> bool {
    !settings().may_bypass_protection(ends.peer.ip(), ends.server().port())
        && is_protected(fd, ends).unwrap_or(true)
}

/// Notes a `setsockopt` that is about to be made. True if it protects an open connection, which must then leave
/// its lane before the program sends anything more.
pub fn note_option(fd: RawFd, level: i32, name: i32) -> bool {
    let flag = match (level, name) {
        (IPPROTO_TCP, libc::TCP_MD5SIG | libc::TCP_MD5SIG_EXT | TCP_AO_ADD_KEY) => &HAS_SET_KEY,
        (IPPROTO_IP, libc::IP_XFRM_POLICY | libc::IP_IPSEC_POLICY)
        | (IPPROTO_IPV6, libc::IPV6_XFRM_POLICY | libc::IPV6_IPSEC_POLICY) => &HAS_SET_POLICY,
        _ => return false,
    };
    let note = || {
        if kernel::get_int(fd, SOL_SOCKET, libc::SO_PROTOCOL)? != IPPROTO_TCP {
            return Ok(false);
        }
        flag.store(true, Relaxed);
        let (local, peer) = (sockaddr::name_of(fd)?, sockaddr::unmapped(sockaddr::peer_of(fd)?));
        let is_exempt = |port| settings().may_bypass_protection(peer.ip(), port);
        Ok(!peer.ip().is_loopback() && !is_exempt(local.port()) && !is_exempt(peer.port()))
    };
    guard::run(note) == Ok(true)
}

fn is_protected(fd: RawFd, ends: &Ends) -> Result<bool> {
    let info = tcp::Info::of(fd)?;
    Ok(HAS_SET_POLICY.load(Relaxed) || is_signed(fd, &info)? || is_encapsulated(fd, ends, &info))
}

/// Whether the connection has a TCP-MD5 or TCP-AO key, wherever and by whichever process that was set.
///
/// The kernel charges an MD5 key to the socket's option memory. Filters and BPF storage are charged there too, but
/// only an MD5 handshake also turns time stamps off (`tcp_syn_options`).
fn is_signed(fd: RawFd, info: &tcp::Info) -> Result<bool> {
    let may_hold_key = tcp::option_memory(fd)? >= MD5_KEY_SIZE;
    let has_ao = || kernel::get_int(fd, IPPROTO_TCP, TCP_AO_INFO).is_ok();
    Ok(may_hold_key && (!info.has_timestamps() || HAS_SET_KEY.load(Relaxed) || has_ao()))
}

/// Whether the connection's packets go through IPsec or a tunnel interface.
///
/// Under IPsec the socket's route is an xfrm bundle, whose MTU is lower than the plain route's by the size of the
/// ESP or AH headers (`xfrm_init_pmtu`). The MSS that the socket advertises still comes from the route beneath the
/// bundle (`xfrm_default_advmss`), which reveals a tunnel even if the inner route has been given a low MTU.
fn is_encapsulated(fd: RawFd, ends: &Ends, info: &tcp::Info) -> bool {
    // Options such as IP_TOS make the socket forget its route until it next sends.
    let socket_mtu = kernel::get_int(fd, IPPROTO_IP, libc::IP_MTU).map_or(info.path_mtu, |mtu| mtu as u32);
    let headers = if ends.peer.is_ipv4() { 40 } else { 60 } + if info.has_timestamps() { 12 } else { 0 };
    let (socket_mtu, advertised_mtu) =
        (socket_mtu.min(LARGEST_MTU), (info.advertised_mss + headers).min(LARGEST_MTU));
    match plain_mtu(fd, ends) {
        Ok(Some(plain_mtu)) => socket_mtu < plain_mtu.min(LARGEST_MTU).max(advertised_mtu),
        Ok(None) => true,
        // A sandbox may deny netlink. The advertised MSS is then the only evidence, so it must fit exactly.
        Err(_) => socket_mtu != advertised_mtu,
    }
}

/// The MTU that the connection would have without IPsec. `None` if its route leads into a tunnel interface, or
/// fixes both the MTU and the MSS, which could hide IPsec.
fn plain_mtu(fd: RawFd, ends: &Ends) -> Result<Option<u32>> {
    let option = |name| kernel::get_int(fd, SOL_SOCKET, name).map_or(0, |value| value as u32);
    let scope = if let SocketAddr::V6(peer) = ends.peer { peer.scope_id() } else { 0 };
    let link = [option(libc::SO_BINDTOIFINDEX), scope].into_iter().find(|index| *index != 0);
    let flow = Flow { source: ends.local, destination: ends.peer, link, mark: option(libc::SO_MARK) };
    // Short connections to one server come in runs, and the lookup would cost each of them as much as several requests.
    let (kind, mut last) = ((ends.hosts(), ends.server().port(), link, flow.mark), LAST_ROUTE.lock());
    if let Some((_, _, mtu)) = last.filter(|(known, at, _)| *known == kind && at.elapsed() < ROUTE_KEPT) {
        return Ok(mtu);
    }
    let socket = Netlink::routing(0)?;
    let route = Route::of_flow(&socket, &flow)?;
    let link = Link::get(&socket, route.link)?;
    let link_mtu = link.ipv6_mtu.filter(|_| ends.peer.is_ipv6()).unwrap_or(link.mtu);
    let is_opaque = link.is_tunnel || (route.mtu.is_some() && route.has_fixed_mss);
    Ok(last.insert((kind, Instant::now(), (!is_opaque).then_some(route.mtu.unwrap_or(link_mtu)))).2)
}
