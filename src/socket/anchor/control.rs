//! Options, flags and `shutdown` on an anchored socket. The kernel carries out nearly all of them.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libc::{IPPROTO_TCP, POLLIN, SOL_SOCKET};
use rustix::fs::{OFlags, fcntl_getfl};

use super::{Anchor, Phase, ends_of, expose, visit};
use crate::proto::route::Route;
use crate::runtime::wait::{self, Step};
use crate::runtime::{Outcome, Stop, guard, progress};
use crate::socket::table::{self, Entry};
use crate::status::{Exposure, Reason};
use crate::sys::{Result, kernel};
use crate::transport::rdma::{self, RouteQuery};

/// Options that act on the kernel's own copy of the bytes, and the greatest value of each that does not.
const KERNEL_ONLY: &[(i32, i32, i32)] = &[
    (SOL_SOCKET, libc::SO_RCVLOWAT, 1),
    (SOL_SOCKET, libc::SO_PEEK_OFF, -1),
    (SOL_SOCKET, libc::SO_TIMESTAMPING, 0),
    (SOL_SOCKET, SO_ZEROCOPY, 0),
    (IPPROTO_TCP, libc::TCP_REPAIR, 0),
    (IPPROTO_TCP, libc::TCP_ULP, 0),
];
const SO_ZEROCOPY: i32 = 60;
/// A program that asks for a smaller SO_RCVBUF wants its peer held back, which a lane would not do.
const LEAST_RECEIVE_BUFFER: i32 = 16 << 10;
/// Options that matter only to a read with room for control data.
const ADD_CONTROL_DATA: &[(i32, i32)] =
    &[(SOL_SOCKET, libc::SO_TIMESTAMP), (SOL_SOCKET, libc::SO_TIMESTAMPNS), (IPPROTO_TCP, libc::TCP_INQ)];

pub(super) fn adds_control_data(fd: RawFd) -> bool {
    ADD_CONTROL_DATA
        .iter()
        .any(|(level, name)| kernel::get_int(fd, *level, *name).is_ok_and(|value| value != 0))
}

/// Comes before a read with room for control data, which only the kernel can give.
pub fn before_control_data(fd: RawFd) {
    if guard::run(|| Ok(anchor(fd)?.blocking.adds_control_data.load(Relaxed))) == Ok(true) {
        expose::socket(fd, Reason::Exposed(Exposure::Option));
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
        || fcntl_getfl(kernel::borrow(fd)).is_ok_and(|flags| flags.contains(OFlags::ASYNC))
}

fn anchor(fd: RawFd) -> Outcome<Arc<Anchor>> {
    match table::get(fd) {
        Some(Entry::Anchor(anchor)) if anchor.phase() != Phase::Plain => Ok(anchor),
        _ => Err(Stop::Pass),
    }
}

/// It has become a listener.
pub fn stop_watching(fd: RawFd) {
    guard::visit(|| anchor(fd).into_iter().for_each(|anchor| anchor.set_phase(Phase::Plain)));
}

pub fn set_option(fd: RawFd, level: i32, name: i32, value: &[u8]) -> Outcome<()> {
    let number = value.first_chunk().map_or(i32::MAX, |bytes| i32::from_ne_bytes(*bytes));
    let is_needed = |(known_level, known, harmless): &(i32, i32, i32)| {
        (*known_level, *known) == (level, name)
            && (number > *harmless || (number < 0 && name == libc::SO_RCVLOWAT))
    };
    let is_tight =
        (level, name) == (SOL_SOCKET, libc::SO_RCVBUF) && (0..LEAST_RECEIVE_BUFFER).contains(&number);
    if is_tight || KERNEL_ONLY.iter().any(is_needed) {
        expose::socket(fd, Reason::Exposed(Exposure::Option));
    }
    let is_noted =
        level == SOL_SOCKET && matches!(name, libc::SO_RCVTIMEO | libc::SO_SNDTIMEO | libc::SO_LINGER);
    if !is_noted && !ADD_CONTROL_DATA.contains(&(level, name)) {
        return Err(Stop::Pass);
    }
    guard::run(|| {
        let anchor = anchor(fd)?;
        let _control = anchor.control.lock();
        let set = || kernel::set_option(fd, level, name, value);
        let Some(lane) = anchor.lane() else { return Ok(set()?) };
        if name == libc::SO_LINGER { lane.with_own_linger(set) } else { set() }?;
        anchor.blocking.read(fd);
        Ok(())
    })
}

/// Returns the length of the value.
pub fn get_option(fd: RawFd, level: i32, name: i32, into: &mut [u8]) -> Outcome<usize> {
    if level != SOL_SOCKET || !matches!(name, libc::SO_ERROR | libc::SO_LINGER) {
        return Err(Stop::Pass);
    }
    guard::run(|| {
        let anchor = anchor(fd)?;
        let lane = anchor.managing_lane().ok_or(Stop::Pass)?;
        if name == libc::SO_LINGER {
            return Ok(lane.with_own_linger(|| kernel::get_option(fd, level, name, into))?);
        }
        let errno = lane.take_error().ok_or(Stop::Pass)?;
        Ok(crate::socket::options::give(&errno.raw_os_error().to_ne_bytes(), into))
    })
}

/// Makes a call that may change O_NONBLOCK or O_ASYNC.
pub fn with_new_flags(fd: RawFd, call: impl FnOnce() -> Result<i32>) -> Outcome<i32> {
    let (result, is_async) = guard::run(|| {
        let anchor = anchor(fd)?;
        let _control = anchor.control.lock();
        let result = call()?;
        if anchor.lane.get().is_none() {
            return Ok((result, false));
        }
        anchor.blocking.read(fd);
        Ok((result, fcntl_getfl(kernel::borrow(fd))?.contains(OFlags::ASYNC)))
    })?;
    if is_async {
        expose::socket(fd, Reason::Exposed(Exposure::AsyncIo));
    }
    Ok(result)
}

/// FIONREAD.
pub fn unread(fd: RawFd) -> Outcome<usize> {
    visit::touch(fd);
    let count = || {
        progress::drive();
        let anchor = anchor(fd)?;
        let lane = anchor.managing_lane().ok_or(Stop::Pass)?;
        Ok((lane.unread(), lane.has_promised()))
    };
    match guard::run(count)? {
        (0, true) if super::io::await_promise(fd) => guard::run(count).map(|(unread, _)| unread),
        (unread, _) => Ok(unread),
    }
}

pub fn shutdown(fd: RawFd, read: bool, write: bool) -> Outcome<()> {
    visit::touch(fd);
    let with_lane = |ask: fn(&crate::transport::lane::Lane) -> bool| {
        anchor(fd).is_ok_and(|anchor| anchor.lane().is_some_and(|lane| ask(lane)))
    };
    // From the shutdown on, a read that finds nothing gives the end of the stream.
    if read && guard::run(|| Ok(with_lane(|lane| lane.stop_reading()))) == Ok(true) {
        expose::wait_until(|| !with_lane(|lane| !lane.is_settled(false)));
    }
    guard::run(|| {
        let anchor = anchor(fd)?;
        let mut control = anchor.control.lock();
        let result = match anchor.lane() {
            Some(lane) => lane.shutdown(read, write),
            None => crate::sys::tcp::shutdown(fd, read, write),
        };
        control.is_read_shut |= read && result.is_ok();
        Ok(result?)
    })
}

/// Comes before `connect` with AF_UNSPEC, after which the kernel's counts start again.
pub fn dissolve(fd: RawFd) {
    guard::visit(|| anchor(fd).iter().flat_map(|anchor| anchor.lane()).for_each(|lane| lane.abort()));
    expose::socket(fd, Reason::Closed);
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
    guard::visit(|| drop(query));
    Ok(found?.unwrap_or_default())
}
