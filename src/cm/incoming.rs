//! A program's listener, and its requests.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use super::connection::{self, Connection, Event, Info, QueuePair, REJECT_DATA, REPLY_DATA};
use super::event_loop::{CmEventLoop, Stage, Ticket};
use super::request::{self, Offer};
use super::{Parameters, PortSpace, Transition};
use crate::runtime::guard::{self, Guarded};
use crate::sys::kernel::Bell;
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

/// Its descriptor is readable while a request waits. Dropping it rejects those that have not been taken.
pub struct Listener {
    ticket: Ticket,
    address: SocketAddr,
    bell: Guarded<Arc<Bell>>,
}

impl Listener {
    /// Listens on an RDMA interface's address, or a wildcard. ENODEV without a device.
    pub fn bind(mut address: SocketAddr, options: Options) -> io::Result<Self> {
        let bell = Guarded::new(guard::within(|| Bell::new().map(Arc::new))?);
        let ticket = Ticket::new(options.port_space, |mut id| {
            id.bind(address).and_then(|()| id.listen())?;
            address.set_port(id.local_address()?.port());
            Ok(Stage::Listening {
                id,
                options,
                waiting: VecDeque::new(),
                unanswered: 0,
                bell: Arc::clone(&bell),
            })
        })?;
        Ok(Self { ticket, address, bell })
    }

    /// With the port filled in.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The oldest request. ETIMEDOUT if none comes in time.
    pub fn next(&self, timeout: Option<Duration>) -> io::Result<Request> {
        let next = self.ticket.wait(timeout, |event_loop| {
            let (key, is_last) = match &mut event_loop.slot(self.ticket.key)?.stage {
                Stage::Listening { waiting, .. } => (waiting.pop_front(), waiting.is_empty()),
                Stage::Over(errno) => return Err(*errno),
                _ => return Err(Errno::INVAL),
            };
            is_last.then(|| self.bell.silence());
            key.map(|key| Request::take(event_loop, key).inspect_err(|_| event_loop.remove(key))).transpose()
        });
        Ok(next?)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.0.as_fd()
    }
}

/// A request that has no answer yet. Dropping it rejects it.
pub struct Request {
    ticket: Ticket,
    info: Box<Info>,
    offer: Box<Offer>,
}

/// A step that was refused, and the value with which to try again.
pub struct Refused<T> {
    /// EINVAL for a mistake in the arguments.
    pub error: io::Error,
    /// As it was before.
    pub handle: T,
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> From<Refused<T>> for io::Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

fn unanswered(event_loop: &mut CmEventLoop, key: u64) -> Result<&mut request::Request> {
    match &mut event_loop.slot(key)?.stage {
        Stage::Requested { request, .. } => Ok(request),
        Stage::Over(errno) => Err(*errno),
        _ => Err(Errno::INVAL),
    }
}

impl Request {
    fn take(event_loop: &mut CmEventLoop, key: u64) -> Result<Self> {
        let request = unanswered(event_loop, key)?;
        let (offer, parameters, queue_pair) = (Box::new(request.offer), request.asked, request.queue_pair);
        let info = Info::new(&offer.endpoints, request.id_mut().ok_or(Errno::INVAL)?);
        let info = Box::new(Info { private_data: offer.data().into(), parameters, queue_pair, ..info });
        Ok(Self { ticket: Ticket::of(key), info, offer })
    }

    /// Its private data, addresses and path.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// Has this connection's events passed to `callback`, one at a time, on a thread of the library's that all
    /// callbacks share. No call is made after the connection has been dropped. It can be set once.
    pub fn on_event(&self, callback: impl FnMut(Event) + Send + 'static) -> io::Result<()> {
        Ok(self.ticket.set_callback(callback)?)
    }

    /// What takes a new queue pair to INIT, so that receives can be posted before [`Self::accept`].
    pub fn first_step(&self) -> Transition {
        self.offer.steps(&Parameters::NO_READS)[0]
    }

    fn check(&self, parameters: &Parameters, data: &[u8], most: usize) -> Result<()> {
        self.ticket.with(|event_loop| {
            connection::check(
                unanswered(event_loop, self.ticket.key)?.id_mut().ok_or(Errno::INVAL)?,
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

    /// With up to 148 bytes of private data.
    pub fn reject(self, private_data: &[u8]) -> std::result::Result<(), Refused<Self>> {
        let rejected = self.check(&Parameters::NO_READS, private_data, REJECT_DATA).and_then(|()| {
            self.ticket.with(|event_loop| match event_loop.take_stage(self.ticket.key, Errno::INVAL)? {
                Stage::Requested { request, .. } => request.reject(private_data),
                _ => Err(Errno::INVAL),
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

    /// What takes the queue pair to INIT, where receives are posted, and on to RTR and RTS.
    pub fn steps(&self) -> [Transition; 3] {
        self.request.offer.steps(&self.parameters)
    }

    /// Gives the reply up, as for a reject with private data.
    pub fn into_request(self) -> Request {
        self.request
    }

    pub(crate) fn accept(self, queue_pair: &mut impl QueuePair) -> io::Result<Connection> {
        self.steps().iter().try_for_each(|step| queue_pair.modify(step))?;
        self.send(queue_pair.number())
    }

    /// Sends it, for the queue pair of this number. ECONNABORTED if the peer has given up meanwhile.
    pub fn send(self, queue_pair: u32) -> io::Result<Connection> {
        let Self { request: Request { ticket, info, .. }, parameters, data } = self;
        ticket.with(|event_loop| {
            let Stage::Requested { request, .. } = event_loop.take_stage(ticket.key, Errno::INVAL)? else {
                return Err(Errno::INVAL);
            };
            let id = request.accept(queue_pair, &parameters, &data);
            event_loop.slot(ticket.key)?.stage = Stage::Open(
                id.map_err(|errno| if errno == Errno::INVAL { Errno::CONNABORTED } else { errno })?,
            );
            Ok(())
        })?;
        Ok(Connection { ticket, info: *info })
    }
}
