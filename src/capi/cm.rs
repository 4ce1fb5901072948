//! The `rsock_cm_` functions of rsock.h. One kind of handle stands for each of the Rust types in turn, and a call
//! that its state does not have gives EINVAL.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::RwLock;

use libc::{size_t, sockaddr, socklen_t};

use super::calls::{from_millis, slice};
use super::outcome::{INVALID, address, attempt, storage};
use crate::cm::{
    self, Connection, Dialer, Event, Info, Listener, Options, Parameters, PortSpace, QueuePair, Rejection,
    Reply, Request, Response, Transition,
};
use crate::proto::route::{PATH_LEN, Route};
use crate::runtime::guard;
use crate::socket::sockopt::copy_out;
use crate::sys::verbs;

/// `RSOCK_CM_PS_IB`.
const PS_IB: c_int = 1;

enum State {
    Listener(Listener),
    Request(Request),
    Reply(Reply),
    Dialer(Dialer),
    Response(Response),
    Connection(Connection),
    /// The request or connect has been rejected, or has failed. Its facts can still be queried.
    Ended(Option<Box<Info>>),
}

pub struct Handle(RwLock<State>);

#[repr(C)]
pub struct RawParameters {
    data: *const u8,
    data_len: size_t,
    /// Responder resources, initiator depth, the two retry counts, and whether there is an SRQ.
    numbers: [u8; 5],
}

#[repr(C)]
pub struct RawInfo {
    local: libc::sockaddr_storage,
    peer: libc::sockaddr_storage,
    verbs: usize,
    device: [u8; 64],
    path: [u8; PATH_LEN],
    path_len: size_t,
    data: [u8; 256],
    data_len: size_t,
    queue_pair: u32,
    responder_resources: u8,
    initiator_depth: u8,
}

#[repr(C)]
pub struct RawEvent {
    kind: c_int,
    error: c_int,
    data: [u8; 256],
    data_len: size_t,
}

fn padded<const N: usize>(bytes: &[u8]) -> ([u8; N], usize) {
    let mut padded = [0; N];
    let len = copy_out(bytes, &mut padded);
    (padded, len)
}

impl From<Event> for RawEvent {
    fn from(event: Event) -> Self {
        let (kind, error, data) = match event {
            Event::Established => (1, 0, Vec::new()),
            Event::Rejected(data) => (2, libc::ECONNREFUSED, data),
            Event::Disconnected => (3, 0, Vec::new()),
            Event::Failed(errno) => (4, errno, Vec::new()),
        };
        let (data, data_len) = padded(&data);
        Self { kind, error, data, data_len }
    }
}

/// A `struct ibv_qp` of the program's.
struct ProgramQueuePair(*mut c_void);

impl ProgramQueuePair {
    /// # Safety
    /// The pointer must be null, or point at a queue pair that outlives the value.
    unsafe fn new(queue_pair: *mut c_void) -> io::Result<Self> {
        Ok((!queue_pair.is_null()).then_some(Self(queue_pair)).ok_or(INVALID)?)
    }
}

impl QueuePair for ProgramQueuePair {
    fn number(&self) -> u32 {
        // SAFETY: the caller of `new` has vouched for the pointer.
        unsafe { verbs::number_of(self.0) }
    }

    fn modify(&mut self, step: &Transition) -> io::Result<()> {
        // SAFETY: as above.
        Ok(guard::within(|| unsafe { step.apply(self.0) })?)
    }
}

impl State {
    fn info(&self) -> Option<&Info> {
        match self {
            Self::Listener(_) => None,
            Self::Request(request) => Some(request.info()),
            Self::Reply(reply) => Some(reply.request().info()),
            Self::Dialer(dialer) => Some(dialer.info()),
            Self::Response(response) => Some(response.info()),
            Self::Connection(connection) => Some(connection.info()),
            Self::Ended(info) => info.as_deref(),
        }
    }
}

fn new_handle(state: State) -> *mut Handle {
    Box::into_raw(Box::new(Handle(RwLock::new(state))))
}

unsafe fn look<T>(handle: *const Handle, work: impl FnOnce(&State) -> io::Result<T>) -> io::Result<T> {
    // SAFETY: the caller's contract.
    work(&*unsafe { handle.as_ref() }.ok_or(INVALID)?.0.read().map_err(|_| INVALID)?)
}

pub(super) unsafe fn info_of(handle: *const Handle) -> io::Result<Info> {
    // SAFETY: the caller's contract.
    unsafe { look(handle, |state| Ok(state.info().ok_or(INVALID)?.clone())) }
}

/// Takes the handle's state and gives it to `step`, with the place for the next state. That place holds `Ended` unless
/// `step` puts something else there.
unsafe fn advance(
    handle: *const Handle,
    step: impl FnOnce(State, &mut State) -> io::Result<()>,
) -> io::Result<c_int> {
    // SAFETY: the caller's contract.
    let place = &mut *unsafe { handle.as_ref() }.ok_or(INVALID)?.0.write().map_err(|_| INVALID)?;
    let ended = State::Ended(place.info().cloned().map(Box::new));
    step(std::mem::replace(place, ended), place).map(|()| 0)
}

/// Leaves the handle as it was, after a call that has changed nothing.
fn put_back(place: &mut State, state: State, error: impl Into<io::Error>) -> io::Result<()> {
    *place = state;
    Err(error.into())
}

unsafe fn parameters<'a>(raw: *const RawParameters) -> io::Result<(Parameters, &'a [u8])> {
    // SAFETY: the caller's contract covers the structure and its data.
    unsafe {
        let Some(raw) = raw.as_ref() else { return Ok((Parameters::NO_READS, &[])) };
        let [responder_resources, initiator_depth, retry_count, rnr_retry_count, srq] = raw.numbers;
        let parameters = Parameters {
            responder_resources,
            initiator_depth,
            retry_count,
            rnr_retry_count,
            uses_srq: srq != 0,
        };
        Ok((parameters, slice(raw.data, raw.data_len).map_err(|_| INVALID)?))
    }
}

fn port_space(flags: c_int) -> io::Result<PortSpace> {
    Ok(*[PortSpace::Tcp, PortSpace::Ib].get(flags as usize).filter(|_| flags <= PS_IB).ok_or(INVALID)?)
}

unsafe fn format(handle: *const Handle, raw: *const RawParameters) -> io::Result<c_int> {
    // SAFETY: the caller's contract.
    unsafe {
        let (parameters, data) = parameters(raw)?;
        advance(handle, |state, place| match state {
            State::Request(request) => match request.format(parameters, data) {
                Ok(reply) => {
                    *place = State::Reply(reply);
                    Ok(())
                }
                Err(refused) => put_back(place, State::Request(refused.handle), refused.error),
            },
            other => put_back(place, other, INVALID),
        })
    }
}

unsafe fn send(
    handle: *const Handle,
    send: impl FnOnce(Reply) -> io::Result<Connection>,
) -> io::Result<c_int> {
    // SAFETY: the caller's contract.
    unsafe {
        advance(handle, |state, place| match state {
            State::Reply(reply) => send(reply).map(|connection| *place = State::Connection(connection)),
            other => put_back(place, other, INVALID),
        })
    }
}

fn describe(state: &State) -> io::Result<RawInfo> {
    // SAFETY: it holds integers only.
    let blank: RawInfo = unsafe { std::mem::zeroed() };
    if let State::Listener(listener) = state {
        return Ok(RawInfo { local: storage(listener.local_addr()), ..blank });
    }
    let info = state.info().ok_or(INVALID)?;
    let ((path, path_len), (data, data_len)) = (padded(info.route.as_bytes()), padded(&info.private_data));
    let (local, peer, device) = (storage(info.local), storage(info.peer), padded(info.device.as_bytes()).0);
    let Parameters { responder_resources, initiator_depth, .. } = info.parameters;
    Ok(RawInfo {
        local,
        peer,
        verbs: info.verbs,
        device,
        path,
        path_len,
        data,
        data_len,
        queue_pair: info.queue_pair,
        responder_resources,
        initiator_depth,
    })
}

/// `target` is `IBV_QPS_INIT`, `IBV_QPS_RTR` or `IBV_QPS_RTS`, from 1 to 3.
fn step_to(state: &State, target: c_int) -> io::Result<Transition> {
    let steps = match state {
        State::Request(request) => vec![request.first_step()],
        State::Reply(reply) => reply.steps().into(),
        State::Dialer(dialer) => vec![dialer.first_step()],
        State::Response(response) => response.steps().into(),
        _ => Vec::new(),
    };
    Ok(*steps.get((target as usize).wrapping_sub(1)).ok_or(INVALID)?)
}

type OnEvent = Option<unsafe extern "C" fn(*mut Handle, *const RawEvent, *mut c_void)>;

unsafe fn on_event(handle: *mut Handle, function: OnEvent, context: *mut c_void) -> io::Result<c_int> {
    let (function, addresses) =
        (function.ok_or(INVALID)?, [handle.expose_provenance(), context.expose_provenance()]);
    let at = std::ptr::with_exposed_provenance_mut::<c_void>;
    // SAFETY: the program gave the function for just this call, and no call outlasts the handle.
    let callback =
        move |event: Event| unsafe { function(at(addresses[0]).cast(), &event.into(), at(addresses[1])) };
    // SAFETY: the caller's contract.
    unsafe {
        look(handle, |state| match state {
            State::Request(request) => request.on_event(callback),
            State::Reply(reply) => reply.request().on_event(callback),
            State::Connection(connection) => connection.on_event(callback),
            _ => Err(INVALID.into()),
        })
    }
    .map(|()| 0)
}

fn request(
    dialer: Dialer,
    place: &mut State,
    queue_pair: u32,
    (parameters, data): (Parameters, &[u8]),
    timeout: c_int,
) -> io::Result<()> {
    if let Err(error) = dialer.check(&parameters, data) {
        return put_back(place, State::Dialer(dialer), error);
    }
    let response = dialer.request(queue_pair, parameters, data, from_millis(timeout)).inspect_err(|error| {
        if let (State::Ended(Some(info)), Some(rejection)) = (&mut *place, Rejection::of(error)) {
            info.private_data.clone_from(&rejection.private_data);
        }
    });
    response.map(|response| *place = State::Response(response))
}

fn reject(state: State, place: &mut State, data: &[u8]) -> io::Result<()> {
    let refused =
        |place, refused: cm::Refused<Request>| put_back(place, State::Request(refused.handle), refused.error);
    match state {
        State::Request(request) => request.reject(data).or_else(|error| refused(place, error)),
        State::Reply(reply) => reply.into_request().reject(data).or_else(|error| refused(place, error)),
        State::Response(response) => {
            response.reject(data).or_else(|error| put_back(place, State::Response(error.handle), error.error))
        }
        other => put_back(place, other, INVALID),
    }
}

/// A callback that is still running may use the handle. Dropping the state waits for that, so it comes first.
unsafe fn close(handle: *mut Handle) -> io::Result<c_int> {
    // SAFETY: the caller gives up a handle that we made.
    unsafe {
        let lock = &handle.as_ref().ok_or(INVALID)?.0;
        let state = lock.write().map(|mut state| std::mem::replace(&mut *state, State::Ended(None))).ok();
        drop(state);
        drop(Box::from_raw(handle));
    }
    Ok(0)
}

api! {
    fn rsock_cm_listen(at: *const sockaddr, len: socklen_t, max_unanswered: c_int, timeout: c_int, flags: c_int) -> *mut Handle = attempt(|| {
        let mut options = Options { port_space: port_space(flags)?, ..Options::default() };
        options.max_unanswered = if max_unanswered > 0 { max_unanswered as usize } else { options.max_unanswered };
        options.timeout = from_millis(timeout).filter(|time| !time.is_zero()).unwrap_or(options.timeout);
        Ok(new_handle(State::Listener(Listener::bind(address(at, len)?, options)?)))
    }), else std::ptr::null_mut();
    fn rsock_cm_fd(handle: *const Handle) -> c_int = attempt(|| look(handle, |state| match state {
        State::Listener(listener) => Ok(listener.as_fd().as_raw_fd()),
        _ => Err(INVALID.into()),
    })), else -1;
    fn rsock_cm_next(handle: *const Handle, timeout: c_int) -> *mut Handle = attempt(|| look(handle, |state| match state {
        State::Listener(listener) => Ok(new_handle(State::Request(listener.next(from_millis(timeout))?))),
        _ => Err(INVALID.into()),
    })), else std::ptr::null_mut();
    fn rsock_cm_query(handle: *const Handle, info: *mut RawInfo) -> c_int =
        attempt(|| (!info.is_null()).then_some(()).ok_or(INVALID.into()).and(look(handle, describe)).map(|raw| info.write(raw)).map(|()| 0)), else -1;
    fn rsock_cm_on_event(handle: *mut Handle, function: OnEvent, context: *mut c_void) -> c_int =
        attempt(|| on_event(handle, function, context)), else -1;
    fn rsock_cm_format(handle: *const Handle, reply: *const RawParameters) -> c_int = attempt(|| format(handle, reply)), else -1;
    fn rsock_cm_qp_attr(handle: *const Handle, target: c_int, attributes: *mut u8, mask: *mut c_int) -> c_int = attempt(|| {
        let step = look(handle, |state| step_to(state, target))?;
        *mask.as_mut().filter(|_| !attributes.is_null()).ok_or(INVALID)? = step.mask();
        attributes.copy_from_nonoverlapping(step.attributes().as_ptr(), step.attributes().len());
        Ok(0)
    }), else -1;
    fn rsock_cm_send(handle: *const Handle, queue_pair: u32) -> c_int = attempt(|| send(handle, |reply| reply.send(queue_pair))), else -1;
    fn rsock_cm_accept(handle: *const Handle, queue_pair: *mut c_void, reply: *const RawParameters) -> c_int = attempt(|| {
        let mut queue_pair = ProgramQueuePair::new(queue_pair)?;
        format(handle, reply).and_then(|_| send(handle, |reply| reply.accept(&mut queue_pair)))
    }), else -1;
    fn rsock_cm_reject(handle: *const Handle, data: *const u8, len: size_t) -> c_int = attempt(|| {
        let data = slice(data, len).map_err(|_| INVALID)?;
        advance(handle, |state, place| reject(state, place, data))
    }), else -1;
    fn rsock_cm_resolve(local: *const sockaddr, peer: *const sockaddr, len: socklen_t, timeout: c_int, flags: c_int) -> *mut Handle = attempt(|| {
        let (local, peer) = ((!local.is_null()).then(|| address(local, len)).transpose()?, address(peer, len)?);
        let any = crate::sys::sockaddr::wildcard(peer.is_ipv6(), 0);
        let route: Route = guard::within(|| Ok(crate::resolve::preferred(local.unwrap_or(any), peer)))?;
        Ok(new_handle(State::Dialer(Dialer::resolve(local, peer, port_space(flags)?, route, from_millis(timeout))?)))
    }), else std::ptr::null_mut();
    fn rsock_cm_connect(handle: *const Handle, queue_pair: u32, asked: *const RawParameters, timeout: c_int) -> c_int = attempt(|| {
        let asked = parameters(asked)?;
        advance(handle, |state, place| match state {
            State::Dialer(dialer) => request(dialer, place, queue_pair, asked, timeout),
            other => put_back(place, other, INVALID),
        })
    }), else -1;
    fn rsock_cm_establish(handle: *const Handle) -> c_int = attempt(|| advance(handle, |state, place| match state {
        State::Response(response) => response.establish().map(|connection| *place = State::Connection(connection)),
        other => put_back(place, other, INVALID),
    })), else -1;
    fn rsock_cm_wait(handle: *const Handle, event: *mut RawEvent, timeout: c_int) -> c_int = attempt(|| look(handle, |state| match state {
        State::Connection(connection) if !event.is_null() => connection.next_event(from_millis(timeout)).map(|next| event.write(next.into())).map(|()| 0),
        _ => Err(INVALID.into()),
    })), else -1;
    fn rsock_cm_disconnect(handle: *const Handle) -> c_int = attempt(|| look(handle, |state| match state {
        State::Connection(connection) => connection.disconnect().map(|()| 0),
        _ => Err(INVALID.into()),
    })), else -1;
    fn rsock_cm_close(handle: *mut Handle) -> c_int = attempt(|| close(handle)), else -1;
}
