//! Options, flags and `shutdown` on an anchored socket. The kernel carries out nearly all of them.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libc::{IPPROTO_TCP, POLLIN, SOL_SOCKET};
use rustix::fs::OFlags;

use super::{Anchor, Phase, ends_of, fall_back, kernel_call};
use crate::lane::Lane;
use crate::proto::route::Route;
use crate::rdma::{self, RouteQuery};
use crate::runtime::wait::{self, Step};
use crate::runtime::{Outcome, Stop, guard, progress};
use crate::socket::options;
use crate::socket::table::{self, Entry};
use crate::status::{FallbackCause, Reason};
use crate::sys::{Result, by_number, kernel, sockaddr};

/// Options that act on the kernel's own copy of the bytes, and the greatest value of each that does not.
const KERNEL_ONLY: &[(i32, i32, i32)] = &[
    (SOL_SOCKET, libc::SO_RCVLOWAT, 1),
    (SOL_SOCKET, libc::SO_PEEK_OFF, -1),
    (SOL_SOCKET, libc::SO_TIMESTAMPING, 0),
    (SOL_SOCKET, SO_TIMESTAMPING_NEW, 0),
    (SOL_SOCKET, SO_ZEROCOPY, 0),
    (IPPROTO_TCP, libc::TCP_REPAIR, 0),
    (IPPROTO_TCP, libc::TCP_ULP, 0),
];
/// Options that act on the kernel's packets, whatever their value.
const ACT_ON_PACKETS: &[i32] = &[libc::SO_ATTACH_FILTER, SO_ATTACH_BPF, SO_MAX_PACING_RATE];
const SO_MAX_PACING_RATE: i32 = 47;
const SO_ATTACH_BPF: i32 = 50;
const SO_ZEROCOPY: i32 = 60;
const SO_TIMESTAMP_NEW: i32 = 63;
const SO_TIMESTAMPNS_NEW: i32 = 64;
const SO_TIMESTAMPING_NEW: i32 = 65;
/// A `getsockopt` that consumes bytes.
const TCP_ZEROCOPY_RECEIVE: i32 = 35;
/// A program that asks for a smaller SO_RCVBUF wants its peer held back, which a lane would not do.
const LEAST_RECEIVE_BUFFER: i32 = 16 << 10;
/// Options that matter only to a read with room for control data.
const ADD_CONTROL_DATA: &[(i32, i32)] = &[
    (SOL_SOCKET, libc::SO_TIMESTAMP),
    (SOL_SOCKET, libc::SO_TIMESTAMPNS),
    (SOL_SOCKET, SO_TIMESTAMP_NEW),
    (SOL_SOCKET, SO_TIMESTAMPNS_NEW),
    (IPPROTO_TCP, libc::TCP_INQ),
];

pub(super) fn adds_control_data(fd: RawFd) -> bool {
    ADD_CONTROL_DATA
        .iter()
        .any(|(level, name)| kernel::get_int(fd, *level, *name).is_ok_and(|value| value != 0))
}

/// Comes before a read with room for control data, which only the kernel can give.
pub fn before_control_data(fd: RawFd) {
    let adds_any = || {
        let anchor = anchor(fd)?;
        anchor.follow_flags(fd);
        Ok(anchor.blocking.adds_control_data.load(Relaxed))
    };
    if guard::run(adds_any) == Ok(true) {
        fall_back::socket(fd, Reason::Exposed(FallbackCause::Option));
    }
}

pub(super) fn needs_kernel(fd: RawFd) -> bool {
    let is_set = |(level, name, harmless): &(i32, i32, i32)| {
        kernel::get_int(fd, *level, *name).is_ok_and(|value| value > *harmless)
    };
    // The kernel doubles what it is asked for.
    let is_tight =
        kernel::get_int(fd, SOL_SOCKET, libc::SO_RCVBUF).is_ok_and(|size| size < 2 * LEAST_RECEIVE_BUFFER);
    is_tight
        || KERNEL_ONLY.iter().any(is_set)
        || by_number::flags(fd).is_ok_and(|flags| flags.contains(OFlags::ASYNC))
}

fn any_anchor(fd: RawFd) -> Option<Arc<Anchor>> {
    if let Some(Entry::Anchor(anchor)) = table::get(fd) { Some(anchor) } else { None }
}

/// The socket behind `fd`, unless its calls are the kernel's for good.
fn anchor(fd: RawFd) -> Outcome<Arc<Anchor>> {
    any_anchor(fd).filter(|anchor| anchor.phase() != Phase::Plain).ok_or(Stop::Pass)
}

/// It has become a listener.
pub fn stop_watching(fd: RawFd) {
    guard::enter(|| anchor(fd).into_iter().for_each(|anchor| anchor.set_phase(Phase::Plain)));
}

pub fn set_option(fd: RawFd, level: i32, name: i32, value: &[u8]) -> Outcome<()> {
    let number = value.first_chunk().map_or(i32::MAX, |bytes| i32::from_ne_bytes(*bytes));
    let is_needed = |(known_level, known, harmless): &(i32, i32, i32)| {
        (*known_level, *known) == (level, name)
            && (number > *harmless || (number < 0 && name == libc::SO_RCVLOWAT))
    };
    let is_tight =
        (level, name) == (SOL_SOCKET, libc::SO_RCVBUF) && (0..LEAST_RECEIVE_BUFFER).contains(&number);
    let is_timeout = options::timeout_name(level, name).is_some();
    // A negative time-out means that calls do not wait, but reads back as none.
    let is_hidden = (is_timeout && options::is_negative_time(value))
        || (level == SOL_SOCKET && ACT_ON_PACKETS.contains(&name));
    if is_hidden {
        guard::enter(|| {
            any_anchor(fd).iter().for_each(|anchor| anchor.has_hidden_option.store(true, Relaxed))
        });
    }
    if is_hidden || is_tight || KERNEL_ONLY.iter().any(is_needed) {
        fall_back::socket(fd, Reason::Exposed(FallbackCause::Option));
    }
    let set = || kernel::set_option(fd, level, name, value);
    if Lane::borrows_option(level, name) {
        with_own_options(fd, set)
    } else if is_timeout || ADD_CONTROL_DATA.contains(&(level, name)) {
        guard::run(|| Ok(anchor(fd)?.change_flags(fd, set)?))
    } else {
        Err(Stop::Pass)
    }
}

/// Makes a call that reads or sets an option that a lane borrows.
fn with_own_options<T>(fd: RawFd, call: impl FnOnce() -> Result<T>) -> Outcome<T> {
    // Only the process that has the lane knows the program's values.
    if guard::run(|| {
        Ok(anchor(fd)?.traffic.fork_owner.get().is_some_and(|fork_owner| fork_owner.is_linked_elsewhere()))
    })? {
        kernel_call::touch(fd);
    }
    guard::run(|| Ok(anchor(fd)?.lane().ok_or(Stop::Pass)?.with_own_options(call)?))
}

/// Returns the length of the value.
pub fn get_option(fd: RawFd, level: i32, name: i32, into: &mut [u8]) -> Outcome<usize> {
    match (level, name) {
        (SOL_SOCKET, libc::SO_ERROR) => guard::run(|| {
            let errno = anchor(fd)?.managing_lane().and_then(|lane| lane.take_error()).ok_or(Stop::Pass)?;
            Ok(options::give(&errno.raw_os_error().to_ne_bytes(), into))
        }),
        (IPPROTO_TCP, libc::TCP_INFO) => guard::run(|| {
            let anchor = any_anchor(fd).filter(|anchor| anchor.lane.get().is_some()).ok_or(Stop::Pass)?;
            progress::drive();
            Ok(anchor.tcp_info(fd, into)?)
        }),
        (IPPROTO_TCP, TCP_ZEROCOPY_RECEIVE) => {
            fall_back::socket(fd, Reason::Exposed(FallbackCause::Option));
            Err(Stop::Pass)
        }
        _ if Lane::borrows_option(level, name) => {
            with_own_options(fd, || kernel::get_option(fd, level, name, into))
        }
        _ => Err(Stop::Pass),
    }
}

/// The socket's own address or its peer's, where the kernel no longer has the one that the program knows.
pub fn name(fd: RawFd, of_peer: bool) -> Outcome<SocketAddr> {
    let anchor =
        any_anchor(fd).filter(|anchor| anchor.traffic.is_refilled.load(Relaxed)).ok_or(Stop::Pass)?;
    let ends = anchor.lane.get().ok_or(Stop::Pass)?.ends;
    let (now, before) =
        if of_peer { (sockaddr::peer_of(fd)?, ends.peer) } else { (sockaddr::name_of(fd)?, ends.local) };
    Ok(sockaddr::as_seen_by(now.is_ipv6(), before))
}

impl Anchor {
    /// Makes a call that may change how reads and writes behave, here and in every process that holds the socket.
    fn change_flags<T>(&self, fd: RawFd, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let _control = self.control.lock();
        let result = call()?;
        if let Some(fork_owner) = self.traffic.fork_owner.get() {
            fork_owner.note_change();
        }
        if self.lane.get().is_some() {
            self.read_flags(fd);
        }
        Ok(result)
    }
}

/// Makes a call that may change O_NONBLOCK or O_ASYNC.
pub fn with_new_flags(fd: RawFd, call: impl FnOnce() -> Result<i32>) -> Outcome<i32> {
    let (result, is_async) = guard::run(|| {
        let anchor = anchor(fd)?;
        let result = anchor.change_flags(fd, call)?;
        let may_have_lane = anchor.lane.get().is_some() || anchor.traffic.fork_owner.get().is_some();
        Ok((result, may_have_lane && by_number::flags(fd)?.contains(OFlags::ASYNC)))
    })?;
    if is_async {
        fall_back::socket(fd, Reason::Exposed(FallbackCause::AsyncIo));
    }
    Ok(result)
}

/// FIONREAD.
pub fn unread(fd: RawFd) -> Outcome<usize> {
    kernel_call::touch(fd);
    let count = || {
        progress::drive();
        let anchor = anchor(fd)?;
        let lane = anchor.managing_lane().ok_or(Stop::Pass)?;
        Ok((lane.unread(), lane.reported_readable()))
    };
    match guard::run(count)? {
        (0, true) if super::io::await_promise(fd) => guard::run(count).map(|(unread, _)| unread),
        (unread, _) => Ok(unread),
    }
}

pub fn shutdown(fd: RawFd, read: bool, write: bool) -> Outcome<()> {
    kernel_call::touch(fd);
    let with_lane =
        |ask: fn(&Lane) -> bool| anchor(fd).is_ok_and(|anchor| anchor.lane().is_some_and(|lane| ask(lane)));
    // From the shutdown on, a read that finds nothing gives the end of the stream.
    if read && guard::run(|| Ok(with_lane(|lane| lane.stop_reading()))) == Ok(true) {
        fall_back::wait_until(|| !with_lane(|lane| !lane.is_settled(false)));
    }
    guard::run(|| {
        let anchor = anchor(fd)?;
        let mut control = anchor.control.lock();
        let result = match anchor.lane() {
            Some(lane) if lane.has_lost_socket() => return Err(Stop::Pass),
            Some(lane) => lane.shutdown(read, write),
            None => crate::sys::tcp::shutdown(fd, read, write),
        };
        control.is_read_shut |= read && result.is_ok();
        Ok(result?)
    })
}

/// Comes before `connect` with AF_UNSPEC, after which the kernel's counts start again.
pub fn dissolve(fd: RawFd) {
    guard::enter(|| {
        any_anchor(fd).iter().for_each(|anchor| anchor.traffic.is_refilled.store(false, Relaxed))
    });
    guard::enter(|| anchor(fd).iter().flat_map(|anchor| anchor.lane()).for_each(|lane| lane.abort()));
    fall_back::socket(fd, Reason::Closed);
}

/// The RDMA path to the peer: the lane's, or else the one that a lane would get. It may be empty.
pub fn route(fd: RawFd) -> Outcome<Route> {
    let mut query: Option<RouteQuery> = None;
    let found = wait::block(None, |turn| {
        if query.is_none() {
            let Some(Entry::Anchor(anchor)) = table::get(fd) else { return Err(Stop::Pass) };
            if let Some(description) = anchor.lane().and_then(|lane| lane.description()) {
                return Ok(Step::Done(description.route));
            }
            let ends = ends_of(fd, anchor.is_client)
                .ok()
                .filter(|ends| !ends.peer.ip().is_loopback() && rdma::is_available());
            query = ends.and_then(|ends| RouteQuery::start(ends.local, ends.peer).ok());
        }
        match query.as_mut().map(|query| (query.fd(), query.poll())) {
            Some((fd, Ok(None))) => turn.watch_fd(fd, POLLIN),
            Some((_, Ok(Some(route)))) => return Ok(Step::Done(route)),
            _ => return Ok(Step::Done(Route::default())),
        }
        Ok(Step::Wait { timeout: None, restarts: true })
    });
    guard::enter(|| drop(query));
    Ok(found?.unwrap_or_default())
}
