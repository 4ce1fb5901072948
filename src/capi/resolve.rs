//! The `rsock_lookup` and `rsock_resolve` functions of rsock.h.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::io;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use libc::{size_t, sockaddr_storage};

use super::calls::{from_millis, slice_mut};
use super::cm::{Handle, info_of};
use super::outcome::{INVALID, attempt, errno_of, storage};
use crate::proto::route::Path;
use crate::resolve::{self, Effort, Failure, PendingLookup, Query, Service};
use crate::sys::Errno;

/// `RSOCK_RESOLVE_NODELAY`.
const NO_DELAY: c_int = 1;
const DAEMON_LIMIT: Duration = Duration::from_secs(10);

type Found = io::Result<Vec<SocketAddr>>;
type OnFound = Option<unsafe extern "C" fn(c_int, *const sockaddr_storage, size_t, *mut c_void)>;

fn limit(millis: c_int) -> Duration {
    from_millis(millis).unwrap_or(Duration::MAX)
}

/// Fills in as many as fit, and returns how many there are.
unsafe fn give(into: *mut sockaddr_storage, room: size_t, find: impl FnOnce() -> Found) -> io::Result<c_int> {
    // SAFETY: the caller's contract.
    let (into, found) = (unsafe { slice_mut(into, room) }.map_err(|_| INVALID)?, find()?);
    into.iter_mut().zip(&found).for_each(|(place, address)| *place = storage(*address));
    Ok(found.len() as c_int)
}

/// # Safety
/// `function` must be safe to call with `context`, once and from any thread.
unsafe fn start(
    function: OnFound,
    context: *mut c_void,
    begin: impl FnOnce(Box<dyn FnOnce(Found) + Send>) -> io::Result<PendingLookup>,
) -> io::Result<*mut PendingLookup> {
    let (function, context) = (function.ok_or(INVALID)?, context.expose_provenance());
    let done = move |found: Found| {
        let addresses: Vec<_> = found.iter().flatten().copied().map(storage).collect();
        // SAFETY: the program gave the function for just this call.
        unsafe {
            function(
                found.as_ref().map_or_else(errno_of, |_| 0),
                addresses.as_ptr(),
                addresses.len(),
                std::ptr::with_exposed_provenance_mut(context),
            )
        }
    };
    Ok(Box::into_raw(Box::new(begin(Box::new(done))?)))
}

unsafe fn text<'a>(start: *const c_char) -> Option<&'a [u8]> {
    // SAFETY: the caller passes a C string, or null.
    (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }.to_bytes())
}

fn find(source: Option<&[u8]>, destination: &[u8], daemon: Option<&[u8]>, flags: c_int) -> io::Result<Path> {
    let address = |text| resolve::Address::from(&*String::from_utf8_lossy(text));
    let effort =
        *[Effort::Wait, Effort::NoDelay].get(flags as usize).filter(|_| flags <= NO_DELAY).ok_or(INVALID)?;
    let query = Query { source: source.map(address), effort, ..Query::to(address(destination)) };
    let answer = match daemon {
        Some(socket) => resolve::ask_daemon(OsStr::from_bytes(socket).as_ref(), &query, DAEMON_LIMIT)?,
        None => Service::built_in()?.resolve(&query),
    };
    let errno = |failure| match failure {
        Failure::Busy => Errno::NOBUFS,
        Failure::NoData => Errno::NODATA,
        Failure::NotConnected => Errno::NOTCONN,
        Failure::TimedOut => Errno::TIMEDOUT,
        Failure::SourceAddress => Errno::ADDRNOTAVAIL,
        Failure::DestinationAddress => Errno::HOSTUNREACH,
        Failure::Invalid | Failure::SourceType | Failure::DestinationType => INVALID,
    };
    Ok(answer.map_err(errno)?.path)
}

api! {
    fn rsock_lookup(gid: *const [u8; 16], into: *mut sockaddr_storage, room: size_t, timeout: c_int) -> c_int =
        attempt(|| give(into, room, || resolve::lookup(*gid.as_ref().ok_or(INVALID)?, limit(timeout)))), else -1;
    fn rsock_lookup_peer(handle: *const Handle, into: *mut sockaddr_storage, room: size_t, timeout: c_int) -> c_int =
        attempt(|| give(into, room, || info_of(handle)?.lookup_peer(limit(timeout)))), else -1;
    fn rsock_lookup_async(gid: *const [u8; 16], timeout: c_int, function: OnFound, context: *mut c_void) -> *mut PendingLookup =
        attempt(|| start(function, context, |done| resolve::lookup_async(*gid.as_ref().ok_or(INVALID)?, limit(timeout), done))),
        else std::ptr::null_mut();
    fn rsock_lookup_peer_async(handle: *const Handle, timeout: c_int, function: OnFound, context: *mut c_void) -> *mut PendingLookup =
        attempt(|| start(function, context, |done| info_of(handle)?.lookup_peer_async(limit(timeout), done))), else std::ptr::null_mut();
    fn rsock_lookup_cancel(lookup: *mut PendingLookup) -> c_int =
        attempt(|| Ok((!lookup.is_null()).then(|| Box::from_raw(lookup)).ok_or(INVALID)?.cancel().into())), else -1;
    fn rsock_resolve(source: *const c_char, destination: *const c_char, daemon: *const c_char, flags: c_int, path: *mut Path) -> c_int = attempt(|| {
        let destination = text(destination).filter(|_| !path.is_null()).ok_or(INVALID)?;
        find(text(source), destination, text(daemon), flags).map(|found| path.write(found)).map(|()| 0)
    }), else -1;
}
