//! A program's connects.

use std::net::SocketAddr;
use std::time::Duration;
use std::{fmt, io};

use super::connection::Connection;
use super::registry::{Registration, Registry, State};
use super::types::{self, Info, REJECT_DATA, REQUEST_DATA, Refused};
use crate::cm::connector::{Connector, Progress};
use crate::proto::route::Route;
use crate::sys::rdmacm::{EventKind, Parameters, PortSpace};
use crate::sys::verbs::Transition;
use crate::sys::{Errno, Result};

fn connector(registry: &mut Registry, key: u64) -> Result<&mut Connector> {
    match &mut registry.entry(key)?.state {
        State::Dialling(connector) => Ok(connector),
        State::Ended(errno) => Err(*errno),
        _ => Err(Errno::INVAL),
    }
}

/// The peer's refusal. It is inside the error of [`Dialer::request`], whose kind is `ConnectionRefused`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rejection {
    /// The reject reason. On InfiniBand and RoCE it is 28 if the peer's program refused, and 8 if nobody listens.
    pub status: i32,
    /// The private data of the reject, which InfiniBand and RoCE pad with zeros.
    pub private_data: Vec<u8>,
}

impl Rejection {
    /// The rejection inside this error, if any.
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
    registration: Registration,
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
        let registration = Registration::new(space, |mut id| {
            if let Some(local) = local {
                id.bind(local)?;
            }
            Connector::start(id, peer, route).map(State::Dialling)
        })?;
        let (info, first_step) = registration.wait(timeout, |registry| {
            while let Some(event) = registry.entry(registration.key)?.events.pop_front() {
                let connector = connector(registry, registration.key)?;
                if let Progress::Routed(endpoints) = connector.handle(event)? {
                    return Ok(Some((Info::new(&endpoints, &connector.id), connector.first_step()?)));
                }
            }
            Ok(None)
        })?;
        Ok(Self { registration, info: info.into(), first_step: first_step.into() })
    }

    /// The connection's device, addresses and path.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// The step that takes a new queue pair to INIT, where receives are posted.
    pub fn first_step(&self) -> Transition {
        *self.first_step
    }

    pub(crate) fn check(&self, parameters: &Parameters, private_data: &[u8]) -> io::Result<()> {
        Ok(self.registration.with(|registry| {
            types::check(
                &connector(registry, self.registration.key)?.id,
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
        let Self { registration, mut info, .. } = self;
        registration.with(|registry| {
            connector(registry, registration.key)?.request(queue_pair, &parameters, private_data)
        })?;
        let steps = registration.wait(timeout, |registry| {
            while let Some(event) = registry.entry(registration.key)?.events.pop_front() {
                if let EventKind::Rejected = event.kind {
                    return Ok(Some(Err(Rejection { status: event.status, private_data: event.data })));
                }
                info.parameters = event.parameters;
                info.queue_pair = event.queue_pair;
                let connector = connector(registry, registration.key)?;
                if let Progress::Replied(data) = connector.handle(event)? {
                    info.private_data = data;
                    return connector.last_steps().map(|steps| Some(Ok(steps)));
                }
            }
            Ok(None)
        })?;
        Ok(Response {
            steps: steps.map_err(|rejection| io::Error::new(io::ErrorKind::ConnectionRefused, rejection))?,
            registration,
            info,
        })
    }
}

/// The peer's reply, not yet confirmed. Dropping it rejects it.
pub struct Response {
    registration: Registration,
    info: Box<Info>,
    steps: Vec<Transition>,
}

impl Response {
    /// The connection's facts, which now include the reply's private data.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// The steps that take the queue pair to INIT again, which grants the peer access, and on to RTR and RTS.
    /// On iWARP there are none.
    pub fn steps(&self) -> &[Transition] {
        &self.steps
    }

    /// Confirms the connection, once the queue pair has been through its steps.
    pub fn establish(self) -> io::Result<Connection> {
        let Self { registration, info, .. } = self;
        registration.with(|registry| {
            let State::Dialling(mut connector) = registry.take_state(registration.key, Errno::INVAL)? else {
                return Err(Errno::INVAL);
            };
            connector.establish()?;
            registry.entry(registration.key)?.state = State::Open(connector.id);
            registry.add_event(registration.key, EventKind::Established, 0);
            Ok(())
        })?;
        Ok(Connection { registration, info: *info })
    }

    /// Rejects the reply, with up to 148 bytes of private data.
    pub fn reject(self, private_data: &[u8]) -> std::result::Result<(), Refused<Self>> {
        let rejected = self.registration.with(|registry| {
            let id = &mut connector(registry, self.registration.key)?.id;
            types::check(id, &Parameters::NO_READS, private_data, REJECT_DATA)
                .and_then(|()| id.reject(private_data))
        });
        rejected.map_err(|errno| Refused { error: errno.into(), handle: self })
    }
}
