//! The path to a peer with which there is no RDMA connection.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;

use crate::cm::steps::{Channel, Connector, Id, PortSpace, Progress};
use crate::proto::route::Route;
use crate::resolve;
use crate::sys::{Errno, Result};

/// It sends nothing to the peer but neighbour probes, and needs no thread.
pub struct RouteQuery {
    connector: Connector,
    channel: Arc<Channel>,
}

impl RouteQuery {
    pub fn start(local: SocketAddr, peer: SocketAddr) -> Result<Self> {
        let channel = Channel::new()?;
        let connector = Connector::from_address(
            Id::new(&channel, 0, PortSpace::Ib)?,
            local,
            peer,
            resolve::preferred(local, peer),
        )?;
        Ok(Self { connector, channel })
    }

    /// Readable when it is time to poll again.
    pub fn fd(&self) -> RawFd {
        self.channel.fd()
    }

    pub fn poll(&mut self) -> Result<Option<Route>> {
        loop {
            match self.channel.next_event().and_then(|event| self.connector.handle(event)) {
                Ok(Progress::Routed(endpoints)) => return Ok(Some(endpoints.route())),
                Ok(_) => {}
                Err(Errno::AGAIN) => return Ok(None),
                Err(errno) => return Err(errno),
            }
        }
    }
}
