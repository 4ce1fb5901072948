//! Options, flags, names and `shutdown` on an anchored socket. The kernel carries out nearly all of them.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use libc::{IPPROTO_TCP, POLLIN, SOL_SOCKET};
use rustix::fs::OFlags;

use super::anchor::{Anchor, Phase, ends_of};
use super::io::await_reported_bytes;
use super::kernel_options::{self, TCP_ZEROCOPY_RECEIVE};
use super::{fall_back, info, kernel_call};
use crate::fd::fork_owner::ForkOwner;
use crate::fd::readiness::Hint;
use crate::fd::table::{self, Ref};
use crate::lane::history::Key;
use crate::lane::{self, Lane};
use crate::proto::route::Route;
use crate::rdma::{self, RouteQuery};
use crate::runtime::wait::{self, Step};
use crate::runtime::{Outcome, Stop, guard, progress};
use crate::socket::sockopt;
use crate::status::{FallbackCause, Reason};
use crate::sys::{self, Errno, Result, by_number, clock, kernel, sockaddr, tcp};

/// Finds the socket behind `fd`, unless its calls are the kernel's for good.
fn find_active(fd: RawFd) -> Outcome<Ref<Anchor>> {
    table::find::<Anchor>(fd).ok().filter(|anchor| anchor.phase() != Phase::Plain).ok_or(Stop::Pass)
}

/// Runs `work` inside the guard, if `find` finds a socket behind `fd`.
fn with(fd: RawFd, find: fn(RawFd) -> Outcome<Ref<Anchor>>, work: impl FnOnce(&Anchor)) {
    let _ = guard::run(|| find(fd).map(|anchor| work(&anchor)));
}

/// Runs before a read that has room for control data. Only the kernel can supply time stamps.
pub fn before_control_data(fd: RawFd) {
    let has_timestamps = || {
        let anchor = find_active(fd)?;
        anchor.refresh_flags(fd);
        Ok(anchor.has_timestamps())
    };
    if guard::run(has_timestamps) == Ok(true) {
        fall_back::socket(fd, Reason::Exposed(FallbackCause::Timestamp));
    }
}

/// The value that TCP_INQ gives a read which has just ended, if the socket has that option.
pub fn left_after_read(fd: RawFd) -> Option<i32> {
    let count = || {
        let anchor = table::find::<Anchor>(fd)?;
        Ok(anchor.lane().filter(|_| anchor.reports_unread()).ok_or(Stop::Pass)?.left_after_read())
    };
    guard::run(count).ok().map(|left| left as i32)
}

/// Takes the socket's pending error, as `recvmmsg` does before its first message.
pub fn take_error(fd: RawFd) -> Option<Errno> {
    let take = || {
        let anchor = find_active(fd)?;
        let from_kernel = || kernel::get_int(fd, SOL_SOCKET, libc::SO_ERROR).ok().filter(|code| *code != 0);
        Ok(anchor
            .managing_lane()
            .ok_or(Stop::Pass)?
            .take_error()
            .or_else(|| from_kernel().map(sys::to_errno)))
    };
    guard::run(take).ok().flatten()
}

/// Leaves a socket that is about to listen to the kernel.
pub fn stop_watching(fd: RawFd) {
    with(fd, find_active, |anchor| {
        anchor.set_phase(Phase::Plain);
        anchor.history_key.store(Key::of_listener(clock::nanos()).0, Relaxed);
    });
}

pub fn before_connect(fd: RawFd, server: SocketAddr) {
    with(fd, find_active, |anchor| {
        anchor.consult_history(Key::of_server(server));
        if lane::has_rdma() && !server.ip().is_loopback() {
            anchor.look_by(anchor.calls_before_listening());
            anchor.take_unshared_port(fd, server);
        }
    });
}

/// Frees a port that the program is about to bind, if the library has it for a connection that has ended.
pub fn before_bind(address: SocketAddr) {
    if lane::has_rdma() && address.port() != 0 {
        guard::enter(|| lane::release_port(address.port()));
    }
}

pub fn set_option(fd: RawFd, level: i32, name: i32, value: &[u8]) -> Outcome<()> {
    let hidden = kernel_options::hidden_cause(level, name, value);
    if hidden.is_some() {
        with(fd, table::find, |anchor| anchor.control.lock().hidden_option = hidden);
    }
    if let Some(cause) = hidden.or_else(|| kernel_options::visible_cause(level, name, value)) {
        fall_back::socket(fd, Reason::Exposed(cause));
    }
    let set = || kernel::set_option(fd, level, name, value);
    if Lane::borrows_option(level, name) {
        with_programs_options(fd, set)
    } else if (level, name) == (SOL_SOCKET, libc::SO_RCVLOWAT) {
        // The kernel wakes readers at any new low-water mark, if they have that much to read.
        guard::run(|| {
            let anchor = find_active(fd)?;
            let lane = anchor.managing_lane().ok_or(Stop::Pass)?;
            Ok(set().inspect(|()| lane.repeat_read_edge())?)
        })
    } else if sockopt::timeout_name(level, name).is_some() || kernel_options::adds_control_data(level, name) {
        guard::run(|| Ok(change_cached_flags(&*find_active(fd)?, fd, set)?))
    } else {
        Err(Stop::Pass)
    }
}

/// Makes a call that reads or sets an option that the lane may have given a value of its own.
fn with_programs_options<T>(fd: RawFd, call: impl FnOnce() -> Result<T>) -> Outcome<T> {
    // Only the process that has the lane knows the program's values, so it must put them back first.
    if guard::run(|| Ok(find_active(fd)?.fork_owner().is_some_and(ForkOwner::is_linked_elsewhere)))? {
        kernel_call::note_use(fd);
    }
    guard::run(|| Ok(find_active(fd)?.lane().ok_or(Stop::Pass)?.with_own_options(call)?))
}

/// Returns the length of the value.
pub fn get_option(fd: RawFd, level: i32, name: i32, into: &mut [u8]) -> Outcome<usize> {
    match (level, name) {
        (SOL_SOCKET, libc::SO_ERROR) => guard::run(|| {
            let errno =
                find_active(fd)?.managing_lane().and_then(|lane| lane.take_error()).ok_or(Stop::Pass)?;
            Ok(sockopt::copy_out(&errno.raw_os_error().to_ne_bytes(), into))
        }),
        (IPPROTO_TCP, libc::TCP_INFO) => guard::run(|| {
            let anchor = table::find::<Anchor>(fd)?;
            anchor.lane.get().ok_or(Stop::Pass)?;
            progress::drive();
            Ok(info::tcp_info(&anchor, fd, into)?)
        }),
        (IPPROTO_TCP, TCP_ZEROCOPY_RECEIVE) => {
            fall_back::socket(fd, Reason::Exposed(FallbackCause::ZeroCopyReceive));
            Err(Stop::Pass)
        }
        _ if Lane::borrows_option(level, name) => {
            with_programs_options(fd, || kernel::get_option(fd, level, name, into))
        }
        _ => Err(Stop::Pass),
    }
}

/// Gives the socket's own address or its peer's, if the kernel no longer has the one that the program knows.
pub fn name(fd: RawFd, of_peer: bool) -> Outcome<SocketAddr> {
    let anchor = table::find::<Anchor>(fd)?;
    if let Some(lane) = anchor.managing_lane().filter(|_| of_peer) {
        // A FIN that leaves the lane's bytes unread must first become the reset that Linux would have sent.
        lane.events(0, Hint::Ready, false);
    }
    let ends = anchor.lane.get().filter(|_| anchor.traffic.is_refilled.load(Relaxed)).ok_or(Stop::Pass)?.ends;
    let (now, before) =
        if of_peer { (sockaddr::peer_of(fd)?, ends.peer) } else { (sockaddr::name_of(fd)?, ends.local) };
    Ok(sockaddr::as_seen_by(now.is_ipv6(), before))
}

/// Makes a call that may change how reads and writes behave, and tells every process that holds the socket.
fn change_cached_flags<T>(anchor: &Anchor, fd: RawFd, call: impl FnOnce() -> Result<T>) -> Result<T> {
    let _control = anchor.control.lock();
    let result = call()?;
    if let Some(owner) = anchor.fork_owner() {
        owner.note_change();
    }
    if anchor.lane.get().is_some() {
        anchor.read_flags(fd);
    }
    Ok(result)
}

/// Makes a call that may change O_NONBLOCK or O_ASYNC.
pub fn change_flags(fd: RawFd, call: impl FnOnce() -> Result<i32>) -> Outcome<i32> {
    let (result, is_async) = guard::run(|| {
        let anchor = find_active(fd)?;
        let result = change_cached_flags(&anchor, fd, call)?;
        let may_have_lane = anchor.lane.get().is_some() || anchor.fork_owner().is_some();
        Ok((result, may_have_lane && by_number::flags(fd)?.contains(OFlags::ASYNC)))
    })?;
    if is_async {
        fall_back::socket(fd, Reason::Exposed(FallbackCause::SignalDriven));
    }
    Ok(result)
}

/// Carries out FIONREAD.
pub fn unread(fd: RawFd) -> Outcome<usize> {
    kernel_call::note_use(fd);
    let count = || {
        progress::drive();
        let anchor = find_active(fd)?;
        let lane = anchor.managing_lane().ok_or(Stop::Pass)?;
        Ok((lane.unread(), lane.owes_bytes()))
    };
    match guard::run(count)? {
        (0, true) if await_reported_bytes(fd) => guard::run(count).map(|(unread, _)| unread),
        (unread, _) => Ok(unread),
    }
}

pub fn shutdown(fd: RawFd, read: bool, write: bool) -> Outcome<()> {
    kernel_call::note_use(fd);
    let ask_lane = |ask: fn(&Lane) -> bool| {
        find_active(fd).is_ok_and(|anchor| anchor.lane().is_some_and(|lane| ask(lane)))
    };
    // After the shutdown, a read that finds nothing gives the end of the stream. So unread bytes must reach TCP first.
    if read && guard::run(|| Ok(ask_lane(|lane| lane.stop_reading()))) == Ok(true) {
        fall_back::wait_until(|| !ask_lane(|lane| !lane.is_settled(false)));
    }
    guard::run(|| {
        let anchor = find_active(fd)?;
        let mut control = anchor.control.lock();
        let result = match anchor.lane() {
            Some(lane) if lane.has_lost_socket() => return Err(Stop::Pass),
            Some(lane) => lane.shutdown(read, write),
            None => tcp::shutdown(fd, read, write),
        };
        control.is_read_shut |= read && result.is_ok();
        Ok(result?)
    })
}

/// Runs before a `connect` with AF_UNSPEC, which resets the connection and restarts the kernel's counts.
pub fn before_disconnect(fd: RawFd) {
    with(fd, table::find, |anchor| {
        anchor.traffic.is_refilled.store(false, Relaxed);
        if let Some(lane) = anchor.lane().filter(|_| anchor.phase() != Phase::Plain) {
            lane.abort();
        }
    });
    fall_back::socket(fd, Reason::Closed);
}

/// Finds the RDMA path to the peer, which is the lane's or else the one that a lane would get. It may be empty.
pub fn route(fd: RawFd) -> Outcome<Route> {
    let mut query: Option<RouteQuery> = None;
    let found = wait::block(None, |turn| {
        if query.is_none() {
            let anchor = table::find::<Anchor>(fd)?;
            if let Some(description) = anchor.lane().and_then(|lane| lane.description()) {
                return Ok(Step::Done(description.route));
            }
            let ends = ends_of(fd, anchor.is_client).ok();
            let ends = ends.filter(|ends| !ends.peer.ip().is_loopback() && rdma::is_available());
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
