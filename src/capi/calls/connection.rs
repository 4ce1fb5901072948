//! Making, naming, configuring and ending connections.

use std::ffi::{c_int, c_ulong, c_void};
use std::net::SocketAddr;

use libc::{sockaddr, socklen_t};

use super::convert::{checked, finish, on, sized_buffer, slice};
use super::descriptors::{dup, making, returned, with_room};
use crate::fd::table;
use crate::runtime::{Outcome, Stop};
use crate::socket::plan::{Plan, Policy, is_tcp};
use crate::socket::sockopt::{SOL_RDMA, copy_out};
use crate::socket::{anchored, connect as connection, descriptor, open, options};
use crate::sys::Errno;
use crate::sys::sockaddr::RawAddress;

/// Makes a `socket` call. `real` is the C library's.
pub fn socket(domain: c_int, kind: c_int, protocol: c_int, real: impl Fn() -> c_int) -> c_int {
    let plan = Plan::get();
    if let Some(policy) = plan.policy()
        && let Some(result) = finish(open::native(domain, kind, protocol, policy))
    {
        return result;
    }
    if plan.has_datagrams
        && let Some(result) = finish(open::datagram(domain, kind, protocol, Policy::Fallback))
    {
        return result;
    }
    let fd = making(real, returned);
    if fd >= 0 && is_tcp(domain, kind, protocol) && plan.has_lanes {
        open::anchor(fd, None, None);
    }
    fd
}

/// Makes an `accept` of the C library's.
pub fn accepting(listener: c_int, real: impl Fn() -> c_int) -> c_int {
    let call = || {
        // The call may block, so it only waits until the library is not holding a low number, and does not keep it out.
        super::descriptors::opening_program_fd(|| {});
        let fd = real();
        descriptor::forget_earlier_file(fd);
        fd
    };
    let fd = with_room(call, returned);
    if fd >= 0 {
        open::accepted(fd, listener);
    }
    fd
}

pub(in crate::capi) unsafe fn address_in<'a>(address: *const sockaddr, len: socklen_t) -> Outcome<&'a [u8]> {
    if len as usize > size_of::<libc::sockaddr_storage>() {
        return Err(Stop::Pass);
    }
    // SAFETY: the caller's contract.
    unsafe { slice(address.cast(), len as usize) }
}

/// Writes as much of the address as fits, and reports its full length.
pub(in crate::capi) unsafe fn address_out(
    address: SocketAddr,
    into: *mut sockaddr,
    len: *mut socklen_t,
) -> Outcome<c_int> {
    // SAFETY: the caller's contract.
    let (into, len) = unsafe { sized_buffer(into.cast(), len) }?;
    let raw = RawAddress::from(address).encode();
    copy_out(&raw, into);
    *len = raw.len() as socklen_t;
    Ok(0)
}

pub unsafe fn bind(fd: c_int, address: *const sockaddr, len: socklen_t) -> Option<c_int> {
    // SAFETY: the caller's contract.
    on(fd, || connection::bind(fd, unsafe { address_in(address, len) }?).map(|()| 0))
}

pub unsafe fn connect(fd: c_int, address: *const sockaddr, len: socklen_t) -> Option<c_int> {
    // SAFETY: the caller's contract.
    on(fd, || connection::connect(fd, unsafe { address_in(address, len) }?).map(|()| 0))
}

pub fn listen(fd: c_int, backlog: c_int) -> Option<c_int> {
    on(fd, || connection::listen(fd, backlog).map(|()| 0))
}

pub unsafe fn accept4(fd: c_int, address: *mut sockaddr, len: *mut socklen_t, flags: c_int) -> Option<c_int> {
    on(fd, || {
        // SAFETY: the caller's contract. The buffer is checked first, so that no connection is lost.
        unsafe {
            let wants_address = !address.is_null();
            if wants_address {
                sized_buffer(address.cast(), len)?;
            }
            let (new, peer) = connection::accept(fd, flags)?;
            if wants_address {
                address_out(peer, address, len)?;
            }
            Ok(new)
        }
    })
}

pub fn shutdown(fd: c_int, how: c_int) -> Option<c_int> {
    on(fd, || connection::shutdown(fd, how).map(|()| 0))
}

pub unsafe fn getsockname(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> Option<c_int> {
    // SAFETY: the caller's contract.
    on(fd, || unsafe { address_out(connection::local_name(fd)?, address, len) })
}

pub unsafe fn getpeername(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> Option<c_int> {
    // SAFETY: the caller's contract.
    on(fd, || unsafe { address_out(connection::peer_name(fd)?, address, len) })
}

pub unsafe fn setsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: socklen_t,
) -> Option<c_int> {
    if crate::lane::protection::note_option(fd, level, name) {
        anchored::fall_back::socket(fd, crate::status::Reason::Protected);
    }
    on(fd, || {
        let len = usize::try_from(len as c_int).map_err(|_| Errno::INVAL)?;
        let bad_pointer = if level == SOL_RDMA { Errno::FAULT.into() } else { Stop::Pass };
        // SAFETY: the caller's contract.
        options::set(fd, level, name, unsafe { slice(value.cast(), len) }.map_err(|_| bad_pointer)?)
            .map(|()| 0)
    })
}

pub unsafe fn getsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: *mut socklen_t,
) -> Option<c_int> {
    if level != SOL_RDMA && !table::is_tracked(fd) {
        return None;
    }
    // SAFETY: the caller's contract.
    let (value, len) = unsafe { sized_buffer(value, len) }.ok()?;
    finish(options::get(fd, level, name, value).map(|written| {
        *len = written as socklen_t;
        0
    }))
}

/// Carries out the commands of `fcntl` that concern us. `real` is the C library's call.
pub fn fcntl(fd: c_int, command: c_int, real: impl Fn() -> c_int) -> Option<c_int> {
    match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => dup(fd, None, real),
        libc::F_SETFL => on(fd, || options::change_flags(fd, || checked(real()))),
        _ => None,
    }
}

pub unsafe fn ioctl(
    fd: c_int,
    request: c_ulong,
    argument: *mut c_void,
    real: impl FnOnce() -> c_int,
) -> Option<c_int> {
    const SIOCOUTQNSD: u32 = 0x894B;
    // The kernel looks at the low half only, and programs pass it as an int.
    let is = |known: libc::Ioctl| request as u32 == known as u32;
    on(fd, || {
        if is(libc::FIONBIO) || is(libc::FIOASYNC) {
            return options::change_flags(fd, || checked(real()));
        }
        let count = match request as u32 {
            crate::sys::tcp::SIOCATMARK => options::is_at_mark(fd)?.into(),
            _ if is(libc::FIONREAD) || is(libc::TIOCOUTQ) || is(SIOCOUTQNSD as _) => {
                options::queued(fd, is(libc::FIONREAD))?
            }
            _ => return Err(Stop::Pass),
        };
        // SAFETY: these requests take a pointer to an int.
        *unsafe { argument.cast::<c_int>().as_mut() }.ok_or(Errno::FAULT)? = count as c_int;
        Ok(0)
    })
}

pub fn sockatmark(fd: c_int) -> Option<c_int> {
    on(fd, || options::is_at_mark(fd).map(c_int::from))
}
