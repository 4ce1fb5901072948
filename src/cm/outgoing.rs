//! A program's connects.

use std::net::SocketAddr;
use std::time::Duration;
use std::{fmt, io};

use super::connection::{self, Connection, Info, REJECT_DATA, REQUEST_DATA};
use super::connector::{Connector, Progress};
use super::event_loop::{CmEventLoop, Stage, Ticket};
use super::{Parameters, PortSpace, Refused, Transition};
use crate::proto::route::Route;
use crate::sys::rdmacm::EventKind;
use crate::sys::{Errno, Result};

fn connector(event_loop: &mut CmEventLoop, key: u64) -> Result<&mut Connector> {
    match &mut event_loop.slot(key)?.stage {
        Stage::Dialling(connector) => Ok(connector),
        Stage::Over(errno) => Err(*errno),
        _ => Err(Errno::INVAL),
    }
}

/// The peer's refusal. It is inside the error of [`Dialer::request`], whose kind is `ConnectionRefused`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rejection {
    /// On InfiniBand and RoCE, 28 from the peer's program and 8 if nobody listens.
    pub status: i32,
    /// Padded with zeros there.
    pub private_data: Vec<u8>,
}

impl Rejection {
    /// The one inside this error, if any.
    pub fn of(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the request was rejected with status {}", self.status)
    }
}

impl std::error::Error for Rejection {}

/// A connect that has found its device and path, and has sent nothing.
pub struct Dialer {
    ticket: Ticket,
    info: Box<Info>,
    first_step: Box<Transition>,
}

impl Dialer {
    /// Resolves the peer's address, and its path unless `route` has one.
    pub fn resolve(
        local: Option<SocketAddr>,
        peer: SocketAddr,
        space: PortSpace,
        route: Route,
        timeout: Option<Duration>,
    ) -> io::Result<Self> {
        let ticket = Ticket::new(space, |mut id| {
            local.map_or(Ok(()), |local| id.bind(local))?;
            Connector::start(id, peer, route).map(Stage::Dialling)
        })?;
        let (info, first_step) = ticket.wait(timeout, |event_loop| {
            while let Some(event) = event_loop.slot(ticket.key)?.events.pop_front() {
                let connector = connector(event_loop, ticket.key)?;
                if let Progress::Routed(endpoints) = connector.handle(event)? {
                    return Ok(Some((Info::new(&endpoints, &connector.id), connector.first_step()?)));
                }
            }
            Ok(None)
        })?;
        Ok(Self { ticket, info: info.into(), first_step: first_step.into() })
    }

    /// Its device, addresses and path.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// What takes a new queue pair to INIT, where receives are posted.
    pub fn first_step(&self) -> Transition {
        *self.first_step
    }

    pub(crate) fn check(&self, parameters: &Parameters, private_data: &[u8]) -> io::Result<()> {
        Ok(self.ticket.with(|event_loop| {
            connection::check(
                &connector(event_loop, self.ticket.key)?.id,
                parameters,
                private_data,
                REQUEST_DATA,
            )
        })?)
    }

    /// Sends the request, with up to 56 bytes of private data, and waits for the reply. See also [`Rejection`].
    pub fn request(
        self,
        queue_pair: u32,
        parameters: Parameters,
        private_data: &[u8],
        timeout: Option<Duration>,
    ) -> io::Result<Response> {
        self.check(&parameters, private_data)?;
        let Self { ticket, mut info, .. } = self;
        ticket.with(|event_loop| {
            connector(event_loop, ticket.key)?.request(queue_pair, &parameters, private_data)
        })?;
        let steps = ticket.wait(timeout, |event_loop| {
            while let Some(event) = event_loop.slot(ticket.key)?.events.pop_front() {
                if let EventKind::Rejected = event.kind {
                    return Ok(Some(Err(Rejection { status: event.status, private_data: event.data })));
                }
                (info.parameters, info.queue_pair) = (event.parameters, event.queue_pair);
                let connector = connector(event_loop, ticket.key)?;
                if let Progress::Replied(data) = connector.handle(event)? {
                    info.private_data = data;
                    return connector.last_steps().map(|steps| Some(Ok(steps)));
                }
            }
            Ok(None)
        })?;
        Ok(Response {
            steps: steps.map_err(|rejection| io::Error::new(io::ErrorKind::ConnectionRefused, rejection))?,
            ticket,
            info,
        })
    }
}

/// The peer's reply, not yet confirmed. Dropping it rejects it.
pub struct Response {
    ticket: Ticket,
    info: Box<Info>,
    steps: Vec<Transition>,
}

impl Response {
    /// With the reply's private data.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// What takes the queue pair to INIT again, which is what grants the peer access, and on to RTR and RTS.
    /// On iWARP there are none.
    pub fn steps(&self) -> &[Transition] {
        &self.steps
    }

    /// Confirms the connection, once the queue pair has been through its steps.
    pub fn establish(self) -> io::Result<Connection> {
        let Self { ticket, info, .. } = self;
        ticket.with(|event_loop| {
            let Stage::Dialling(mut connector) = event_loop.take_stage(ticket.key, Errno::INVAL)? else {
                return Err(Errno::INVAL);
            };
            connector.establish()?;
            event_loop.slot(ticket.key)?.stage = Stage::Open(connector.id);
            event_loop.tell(ticket.key, EventKind::Established, 0);
            Ok(())
        })?;
        Ok(Connection { ticket, info: *info })
    }

    /// With up to 148 bytes of private data.
    pub fn reject(self, private_data: &[u8]) -> std::result::Result<(), Refused<Self>> {
        let rejected = self.ticket.with(|event_loop| {
            let id = &mut connector(event_loop, self.ticket.key)?.id;
            connection::check(id, &Parameters::NO_READS, private_data, REJECT_DATA)
                .and_then(|()| id.reject(private_data))
        });
        rejected.map_err(|errno| Refused { error: errno.into(), handle: self })
    }
}
