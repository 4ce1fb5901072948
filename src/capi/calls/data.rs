//! The read, write, send and receive families.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use libc::{iovec, mmsghdr, msghdr, off64_t, size_t, sockaddr, socklen_t, ssize_t, timespec};
use smallvec::SmallVec;

use super::connection::{address_in, address_out};
use super::convert::{on, slice, slice_mut, to_duration};
use crate::fd::table::{self, Kind};
use crate::lane;
use crate::proto::parts::One;
use crate::runtime::{Outcome, Stop};
use crate::socket::file_source::FileSource;
use crate::socket::{anchored, batch, datagram, io};
use crate::sys::Errno;

const MAX_VECTORS: usize = libc::UIO_MAXIOV as usize;

/// The kernel does not have the bytes of a connection of ours, so it must not be the one to complain of a
/// bad buffer.
#[cold]
fn bad_buffer(fd: c_int, errno: Errno) -> Stop {
    if crate::socket::is_connected(fd) { errno.into() } else { Stop::Pass }
}

unsafe fn vectors<'a>(fd: c_int, start: *const iovec, count: usize, too_many: Errno) -> Outcome<&'a [iovec]> {
    if count > MAX_VECTORS {
        return Err(bad_buffer(fd, too_many));
    }
    // SAFETY: the caller's contract.
    let vectors = unsafe { slice(start, count) }.map_err(|_| bad_buffer(fd, Errno::FAULT))?;
    if vectors.iter().any(|vector| vector.iov_len > isize::MAX as usize) {
        return Err(bad_buffer(fd, Errno::INVAL));
    }
    Ok(vectors)
}

#[inline]
unsafe fn gather(
    fd: c_int,
    vectors: &[iovec],
    flags: c_int,
    (to, to_len): (*const sockaddr, socklen_t),
) -> Outcome<ssize_t> {
    // SAFETY: the caller's contract covers each vector.
    let parts = vectors.iter().map(|vector| unsafe { slice(vector.iov_base.cast::<u8>(), vector.iov_len) });
    let parts: SmallVec<[&[u8]; 8]> =
        parts.collect::<Outcome<_>>().map_err(|_| bad_buffer(fd, Errno::FAULT))?;
    match table::kind(fd) {
        Kind::Datagram if !to.is_null() => {
            // SAFETY: the caller's contract.
            datagram::send(fd, &parts, flags, unsafe { address_in(to, to_len) }?)
        }
        _ => io::send(fd, &parts, flags),
    }
    .map(|sent| sent as ssize_t)
}

#[inline]
unsafe fn buffers<'a>(fd: c_int, vectors: &[iovec]) -> Outcome<SmallVec<[&'a mut [u8]; 8]>> {
    // SAFETY: the caller's contract covers each vector.
    let parts =
        vectors.iter().map(|vector| unsafe { slice_mut(vector.iov_base.cast::<u8>(), vector.iov_len) });
    parts.collect::<Outcome<_>>().map_err(|_| bad_buffer(fd, Errno::FAULT))
}

/// With MSG_TRUNC a stream copies nothing, so the program's buffers need not exist. Only their length counts.
#[cold]
fn discard(fd: c_int, vectors: &[iovec], flags: c_int) -> Outcome<usize> {
    let len = vectors.iter().fold(0_usize, |len, vector| len.saturating_add(vector.iov_len));
    io::discard(fd, len, flags)
}

#[inline]
unsafe fn scatter(fd: c_int, vectors: &[iovec], flags: c_int) -> Outcome<ssize_t> {
    if flags & libc::MSG_TRUNC != 0 && table::kind(fd) != Kind::Datagram {
        return discard(fd, vectors, flags).map(|got| got as ssize_t);
    }
    // SAFETY: the caller's contract.
    io::receive(fd, &mut unsafe { buffers(fd, vectors) }?, flags).map(|got| got as ssize_t)
}

/// Also gives the flags of `recvmsg`. TCP reports no sender.
#[inline]
unsafe fn scatter_from(
    fd: c_int,
    vectors: &[iovec],
    flags: c_int,
    from: *mut sockaddr,
    from_len: *mut socklen_t,
) -> Outcome<(ssize_t, c_int)> {
    let wants_sender = !from.is_null() && !from_len.is_null();
    // SAFETY: the caller's contract.
    unsafe {
        if table::kind(fd) != Kind::Datagram {
            return scatter(fd, vectors, flags)
                .inspect(|_| _ = wants_sender.then(|| *from_len = 0))
                .map(|got| (got, 0));
        }
        let received = datagram::receive(fd, &mut buffers(fd, vectors)?, flags)?;
        wants_sender.then(|| address_out(received.from, from, from_len)).transpose()?;
        Ok((received.len as ssize_t, if received.is_cut { libc::MSG_TRUNC } else { 0 }))
    }
}

/// The program's buffer, unless it cannot be one.
#[inline(always)]
fn buffer_at(start: *mut c_void, len: size_t) -> Option<NonNull<[u8]>> {
    let start = NonNull::new(start.cast())?;
    isize::try_from(len).is_ok().then(|| NonNull::slice_from_raw_parts(start, len))
}

/// Makes a `send` on the data plane if it can, and otherwise by the `general_path`. A hook begins with this.
#[inline(always)]
pub unsafe fn send_or_else(
    (fd, buffer, len, flags): (c_int, *const c_void, size_t, c_int),
    general_path: impl FnOnce() -> ssize_t,
) -> ssize_t {
    let Some(data) = buffer_at(buffer.cast_mut(), len) else { return general_path() };
    // SAFETY: the caller's contract.
    let data = One(unsafe { data.as_ref() });
    lane::send_or_else((fd, data, flags), |sent| sent as ssize_t, general_path)
}

/// As [`send_or_else`], for `recv`.
#[inline(always)]
pub unsafe fn recv_or_else(
    (fd, buffer, len, flags): (c_int, *mut c_void, size_t, c_int),
    general_path: impl FnOnce() -> ssize_t,
) -> ssize_t {
    // With MSG_TRUNC the buffer need not exist.
    let Some(mut into) = buffer_at(buffer, len).filter(|_| flags & libc::MSG_TRUNC == 0) else {
        return general_path();
    };
    // SAFETY: the caller's contract.
    let into = One(unsafe { into.as_mut() });
    lane::receive_or_else((fd, into, flags), |got| got as ssize_t, general_path)
}

#[inline]
pub unsafe fn sendto(
    fd: c_int,
    buffer: *const c_void,
    len: size_t,
    flags: c_int,
    to: *const sockaddr,
    to_len: socklen_t,
) -> Option<ssize_t> {
    // SAFETY: the caller's contract.
    on(fd, || unsafe {
        gather(fd, &[iovec { iov_base: buffer.cast_mut(), iov_len: len }], flags, (to, to_len))
    })
}

#[inline]
pub unsafe fn send(fd: c_int, buffer: *const c_void, len: size_t, flags: c_int) -> Option<ssize_t> {
    // SAFETY: the caller's contract.
    on(fd, || match unsafe { slice(buffer.cast(), len) } {
        Ok(data) => io::send(fd, &[data], flags).map(|sent| sent as ssize_t),
        Err(_) => Err(bad_buffer(fd, Errno::FAULT)),
    })
}

#[inline]
pub unsafe fn writev(fd: c_int, start: *const iovec, count: c_int, flags: c_int) -> Option<ssize_t> {
    // SAFETY: the caller's contract.
    on(fd, || match unsafe { vectors(fd, start, count as usize, Errno::INVAL) }? {
        vectors if vectors.iter().all(|vector| vector.iov_len == 0) => Err(Stop::Pass),
        // SAFETY: the caller's contract.
        vectors => unsafe { gather(fd, vectors, flags, (std::ptr::null(), 0)) },
    })
}

/// A connected TCP socket ignores the address, and control data other than time stamps.
unsafe fn send_message(fd: c_int, message: *const msghdr, flags: c_int) -> Outcome<ssize_t> {
    // SAFETY: the caller's contract.
    unsafe {
        let message = message.as_ref().ok_or(Stop::Pass)?;
        gather(
            fd,
            vectors(fd, message.msg_iov, message.msg_iovlen, Errno::MSGSIZE)?,
            flags,
            (message.msg_name.cast(), message.msg_namelen),
        )
    }
}

pub unsafe fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> Option<ssize_t> {
    // SAFETY: the caller's contract.
    on(fd, || unsafe { send_message(fd, message, flags) })
}

pub unsafe fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> Option<c_int> {
    on(fd, || {
        // SAFETY: the caller's contract covers each message and its vectors.
        unsafe {
            each(slice_mut(messages, count as usize)?, |message| {
                let sent = send_message(fd, message, flags)?;
                let total: usize =
                    slice(message.msg_iov, message.msg_iovlen)?.iter().map(|v| v.iov_len).sum();
                Ok((sent, sent as usize == total))
            })
        }
    })
}

/// Runs `call` on each message until it fails or says to stop. Only the first one's failure is reported.
fn each(
    messages: &mut [mmsghdr],
    mut call: impl FnMut(&mut msghdr) -> Outcome<(ssize_t, bool)>,
) -> Outcome<c_int> {
    let mut done = 0;
    for message in messages.iter_mut().take(MAX_VECTORS) {
        let (len, goes_on) = match call(&mut message.msg_hdr) {
            Err(_) if done > 0 => break,
            result => result?,
        };
        message.msg_len = len as c_uint;
        done += 1;
        if !goes_on {
            break;
        }
    }
    Ok(done)
}

pub unsafe fn sendfile(fd: c_int, file: c_int, offset: *mut off64_t, count: size_t) -> Option<ssize_t> {
    on(fd, || {
        // SAFETY: the caller's contract.
        let offset = unsafe { offset.as_mut() };
        let start =
            offset.as_deref().map(|start| u64::try_from(*start).map_err(|_| Stop::Pass)).transpose()?;
        let sent = io::send_file(fd, FileSource::new(file, start, count))?;
        offset.into_iter().for_each(|offset| *offset += sent as off64_t);
        Ok(sent as ssize_t)
    })
}

#[inline]
pub unsafe fn recv(fd: c_int, buffer: *mut c_void, len: size_t, flags: c_int) -> Option<ssize_t> {
    // SAFETY: the caller's contract, which covers the buffer unless the bytes are to be discarded.
    on(fd, || match (flags & libc::MSG_TRUNC == 0).then(|| unsafe { slice_mut(buffer.cast(), len) }) {
        Some(Ok(into)) => io::receive(fd, &mut [into], flags).map(|got| got as ssize_t),
        // SAFETY: the caller's contract.
        _ => unsafe { scatter(fd, &[iovec { iov_base: buffer, iov_len: len }], flags) },
    })
}

/// Unlike `recv`, it returns at once when asked for nothing.
#[inline]
pub unsafe fn read(fd: c_int, buffer: *mut c_void, len: size_t) -> Option<ssize_t> {
    // SAFETY: the caller's contract.
    if len == 0 { None } else { unsafe { recv(fd, buffer, len, 0) } }
}

#[inline]
pub unsafe fn readv(fd: c_int, start: *const iovec, count: c_int, flags: c_int) -> Option<ssize_t> {
    // SAFETY: the caller's contract.
    on(fd, || match unsafe { vectors(fd, start, count as usize, Errno::INVAL) }? {
        vectors if vectors.iter().all(|vector| vector.iov_len == 0) => Err(Stop::Pass),
        // SAFETY: the caller's contract.
        vectors => unsafe { scatter(fd, vectors, flags) },
    })
}

pub unsafe fn recvfrom(
    fd: c_int,
    buffer: *mut c_void,
    len: size_t,
    flags: c_int,
    address: *mut sockaddr,
    address_len: *mut socklen_t,
) -> Option<ssize_t> {
    // SAFETY: the caller's contract.
    on(fd, || unsafe {
        Ok(scatter_from(fd, &[iovec { iov_base: buffer, iov_len: len }], flags, address, address_len)?.0)
    })
}

unsafe fn receive_message(fd: c_int, message: *mut msghdr, flags: c_int) -> Outcome<ssize_t> {
    // SAFETY: the caller's contract.
    unsafe {
        let message = message.as_mut().ok_or(Stop::Pass)?;
        if message.msg_controllen > 0 {
            anchored::before_control_data(fd);
        }
        let vectors = vectors(fd, message.msg_iov, message.msg_iovlen, Errno::MSGSIZE)?;
        let (got, cut) = scatter_from(fd, vectors, flags, message.msg_name.cast(), &mut message.msg_namelen)?;
        let room = std::mem::take(&mut message.msg_controllen);
        message.msg_flags = flags & (libc::MSG_CMSG_CLOEXEC | libc::MSG_OOB) | cut;
        if let Some(left) = anchored::left_after_read(fd) {
            put_control_data(message, room, libc::TCP_CM_INQ, left);
        }
        Ok(got)
    }
}

/// Gives a message one int of TCP's control data, cut to fit as the kernel's `put_cmsg` would cut it.
///
/// # Safety
/// The message's control buffer must be null, or have this much room.
unsafe fn put_control_data(message: &mut msghdr, room: usize, kind: c_int, value: c_int) {
    #[repr(C)]
    struct Item(libc::cmsghdr, c_int);
    let whole = size_of::<libc::cmsghdr>() + size_of::<c_int>();
    let len = if message.msg_control.is_null() { 0 } else { whole.min(room) };
    if len < whole {
        message.msg_flags |= libc::MSG_CTRUNC;
    }
    if len >= size_of::<libc::cmsghdr>() {
        let item =
            Item(libc::cmsghdr { cmsg_len: len, cmsg_level: libc::IPPROTO_TCP, cmsg_type: kind }, value);
        // SAFETY: both have `len` bytes, and those of the item are not padding.
        unsafe { message.msg_control.cast::<u8>().copy_from((&raw const item).cast(), len) };
        message.msg_controllen = size_of::<Item>().min(room);
    }
}

pub unsafe fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> Option<ssize_t> {
    // SAFETY: the caller's contract.
    on(fd, || unsafe { receive_message(fd, message, flags) })
}

/// As in Linux, the timeout is looked at only after each message.
pub unsafe fn recvmmsg(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    mut flags: c_int,
    timeout: *mut timespec,
) -> Option<c_int> {
    on(fd, || {
        // SAFETY: the caller's contract covers the timeout, each message and its vectors.
        unsafe {
            let (start, limit) = (Instant::now(), to_duration(timeout)?);
            if flags & libc::MSG_ERRQUEUE == 0 {
                batch::begin(fd)?;
            }
            let mut is_first = true;
            each(slice_mut(messages, count as usize)?, |message| {
                let got = receive_message(fd, message, flags & !libc::MSG_WAITFORONE);
                if let (false, Err(Stop::Fail(errno))) = (std::mem::take(&mut is_first), got) {
                    batch::keep_error(fd, errno);
                }
                let got = got?;
                flags = batch::later_flags(fd, flags);
                if flags & libc::MSG_WAITFORONE != 0 {
                    flags |= libc::MSG_DONTWAIT;
                }
                let left = limit.map(|limit| limit.saturating_sub(start.elapsed()));
                if let Some(left) = left {
                    *timeout = timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos().into() };
                }
                Ok((got, left != Some(Duration::ZERO)))
            })
        }
    })
}
