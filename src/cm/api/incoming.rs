//! A program's listener, and its requests.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::connection::Connection;
use super::registry::{Listening, Registration, Registry, State};
use super::types::{self, Event, Info, QueuePair, REJECT_DATA, REPLY_DATA, Refused};
use crate::cm::request::{self, RequestInfo};
use crate::runtime::guard::{self, Guarded};
use crate::sys::event_fd::EventFd;
use crate::sys::rdmacm::{Parameters, PortSpace};
use crate::sys::verbs::Transition;
use crate::sys::{Errno, Result};

/// How a listener treats requests.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Options {
    /// [`PortSpace::Tcp`] by default.
    pub port_space: PortSpace,
    /// Beyond this many requests without an answer, taken or not, new ones are rejected. 1,024 by default.
    pub max_unanswered: usize,
    /// A request without an answer is rejected after this long. 30 s by default; peers give up at about 60.
    pub timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self { port_space: PortSpace::Tcp, max_unanswered: 1024, timeout: Duration::from_secs(30) }
    }
}

/// Hands out connection requests. Its descriptor is readable while a request waits. Dropping it rejects the requests
/// that have not been taken.
pub struct Listener {
    registration: Registration,
    address: SocketAddr,
    readiness: Guarded<Arc<EventFd>>,
}

impl Listener {
    /// Listens on an RDMA interface's address, or a wildcard. ENODEV without a device.
    pub fn bind(mut address: SocketAddr, options: Options) -> io::Result<Self> {
        let readiness = Guarded::new(guard::within(|| EventFd::new().map(Arc::new))?);
        let registration = Registration::new(options.port_space, |mut id| {
            id.bind(address).and_then(|()| id.listen())?;
            address.set_port(id.local_address()?.port());
            Ok(State::Listening(Listening {
                id,
                max_unanswered: options.max_unanswered,
                request_timeout: options.timeout,
                waiting: VecDeque::new(),
                unanswered: 0,
                readiness: Arc::clone(&readiness),
            }))
        })?;
        Ok(Self { registration, address, readiness })
    }

    /// The listener's address, with the port filled in.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Takes the oldest request. ETIMEDOUT if none comes in time.
    pub fn next(&self, timeout: Option<Duration>) -> io::Result<Request> {
        let next = self.registration.wait(timeout, |registry| {
            let (key, is_last) = match &mut registry.entry(self.registration.key)?.state {
                State::Listening(Listening { waiting, .. }) => (waiting.pop_front(), waiting.is_empty()),
                State::Ended(errno) => return Err(*errno),
                _ => return Err(Errno::INVAL),
            };
            if is_last {
                self.readiness.drain();
            }
            key.map(|key| Request::take(registry, key).inspect_err(|_| registry.remove(key))).transpose()
        });
        Ok(next?)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.readiness.0.as_fd()
    }
}

/// A request that has no answer yet. Dropping it rejects it.
pub struct Request {
    registration: Registration,
    info: Box<Info>,
    request_info: Box<RequestInfo>,
}

fn unanswered(registry: &mut Registry, key: u64) -> Result<&mut request::Request> {
    match &mut registry.entry(key)?.state {
        State::Requested { request, .. } => Ok(request),
        State::Ended(errno) => Err(*errno),
        _ => Err(Errno::INVAL),
    }
}

impl Request {
    fn take(registry: &mut Registry, key: u64) -> Result<Self> {
        let request = unanswered(registry, key)?;
        let (request_info, parameters, queue_pair) =
            (Box::new(request.info), request.asked, request.queue_pair);
        let info = Info::new(&request_info.endpoints, request.id_mut().ok_or(Errno::INVAL)?);
        let info = Box::new(Info {
            private_data: request_info.private_data().into(),
            parameters,
            queue_pair,
            ..info
        });
        Ok(Self { registration: Registration::adopt(key), info, request_info })
    }

    /// The request's private data, addresses and path.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// Has this connection's events passed to `callback`, one at a time, on a thread of the library's that all
    /// callbacks share. No call is made after the connection has been dropped. It can be set once.
    pub fn on_event(&self, callback: impl FnMut(Event) + Send + 'static) -> io::Result<()> {
        Ok(self.registration.set_callback(callback)?)
    }

    /// The step that takes a new queue pair to INIT, so that receives can be posted before [`Self::accept`].
    pub fn first_step(&self) -> Transition {
        self.request_info.steps(&Parameters::NO_READS)[0]
    }

    fn check(&self, parameters: &Parameters, data: &[u8], most: usize) -> Result<()> {
        self.registration.with(|registry| {
            types::check(
                unanswered(registry, self.registration.key)?.id_mut().ok_or(Errno::INVAL)?,
                parameters,
                data,
                most,
            )
        })
    }

    /// Checks a reply, with up to 196 bytes of private data. Nothing is sent yet. It grants no more reads than
    /// the peer asked for.
    pub fn format(
        self,
        parameters: Parameters,
        private_data: &[u8],
    ) -> std::result::Result<Reply, Refused<Self>> {
        match self.check(&parameters, private_data, REPLY_DATA) {
            Ok(()) => Ok(Reply { request: self, parameters, data: private_data.into() }),
            Err(errno) => Err(Refused { error: errno.into(), handle: self }),
        }
    }

    /// Formats the reply, takes the queue pair through its steps and sends the reply.
    pub fn accept(
        self,
        queue_pair: &mut impl QueuePair,
        parameters: Parameters,
        private_data: &[u8],
    ) -> io::Result<Connection> {
        self.format(parameters, private_data)?.accept(queue_pair)
    }

    /// Rejects the request, with up to 148 bytes of private data.
    pub fn reject(self, private_data: &[u8]) -> std::result::Result<(), Refused<Self>> {
        let rejected = self.check(&Parameters::NO_READS, private_data, REJECT_DATA).and_then(|()| {
            self.registration.with(|registry| {
                match registry.take_state(self.registration.key, Errno::INVAL)? {
                    State::Requested { request, .. } => request.reject(private_data),
                    _ => Err(Errno::INVAL),
                }
            })
        });
        rejected.map_err(|errno| Refused { error: errno.into(), handle: self })
    }
}

/// A reply that has been checked and not sent. Dropping it rejects the request.
pub struct Reply {
    request: Request,
    parameters: Parameters,
    data: Vec<u8>,
}

impl Reply {
    /// The request that it answers.
    pub fn request(&self) -> &Request {
        &self.request
    }

    /// The steps that take the queue pair to INIT, where receives are posted, and on to RTR and RTS.
    pub fn steps(&self) -> [Transition; 3] {
        self.request.request_info.steps(&self.parameters)
    }

    /// Gives the reply up and returns the request, for example to reject it with private data.
    pub fn into_request(self) -> Request {
        self.request
    }

    pub(crate) fn accept(self, queue_pair: &mut impl QueuePair) -> io::Result<Connection> {
        self.steps().iter().try_for_each(|step| queue_pair.modify(step))?;
        self.send(queue_pair.number())
    }

    /// Sends the reply, for the queue pair of this number. ECONNABORTED if the peer has given up meanwhile.
    pub fn send(self, queue_pair: u32) -> io::Result<Connection> {
        let Self { request: Request { registration, info, .. }, parameters, data } = self;
        registration.with(|registry| {
            let State::Requested { request, .. } = registry.take_state(registration.key, Errno::INVAL)?
            else {
                return Err(Errno::INVAL);
            };
            let id = request.accept(queue_pair, &parameters, &data);
            registry.entry(registration.key)?.state = State::Open(
                id.map_err(|errno| if errno == Errno::INVAL { Errno::CONNABORTED } else { errno })?,
            );
            Ok(())
        })?;
        Ok(Connection { registration, info: *info })
    }
}
