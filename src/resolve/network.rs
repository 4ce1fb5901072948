//! The kernel's tables of links, addresses, neighbours and routes.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use crate::proto::netlink::{self, Address, Link, Message, Neighbour, Route};
use crate::runtime::guard::{self, Guarded};
use crate::runtime::wait::{self, Turn};
use crate::sys::netlink::{NEIGHBOURS, Netlink};
use crate::sys::{Errno, Result, to_errno};

/// How often a dump is made again because the table changed under it.
const DUMP_TRIES: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    pub links: Vec<Link>,
    pub addresses: Vec<Address>,
    pub neighbours: Vec<Neighbour>,
}

impl Extend<Message> for Network {
    fn extend<T: IntoIterator<Item = Message>>(&mut self, messages: T) {
        for message in messages {
            match message {
                Message::Link(link) => self.links.push(link),
                Message::Address(address) => self.addresses.push(address),
                Message::Neighbour(neighbour) => self.neighbours.push(neighbour),
                _ => {}
            }
        }
    }
}

fn dump(socket: &Netlink, table: u16) -> Result<Vec<Message>> {
    let mut messages = Vec::new();
    for _ in 0..DUMP_TRIES {
        messages.clear();
        socket.send(&netlink::dump_request(table))?;
        while !matches!(messages.last(), Some(Message::Done(_))) {
            messages.extend(netlink::parse(&socket.receive()?));
        }
        match messages.last() {
            Some(Message::Done(code @ 1..)) => return Err(to_errno(*code)),
            _ if messages.contains(&Message::Interrupted) => {}
            _ => break,
        }
    }
    Ok(messages)
}

impl Network {
    pub fn read(with_neighbours: bool) -> Result<Self> {
        let (socket, mut network) = (Netlink::routing(0)?, Self::default());
        for table in [netlink::GET_LINKS, netlink::GET_ADDRESSES]
            .into_iter()
            .chain(with_neighbours.then_some(netlink::GET_NEIGHBOURS))
        {
            network.extend(dump(&socket, table)?);
        }
        Ok(network)
    }

    pub fn link(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    pub fn addresses_of(&self, link: u32) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().filter(move |address| address.link == link).map(|address| address.ip)
    }
}

/// An IPoIB hardware address holds a GID after its flags and queue pair number.
pub fn ipoib_gid(hardware: &[u8]) -> Option<&[u8; 16]> {
    hardware.get(4..)?.try_into().ok()
}

pub fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// A link-local address gets its link for a scope.
pub fn scoped(ip: IpAddr, port: u16, link: u32) -> SocketAddr {
    match ip {
        IpAddr::V6(v6) if is_link_local(ip) => SocketAddrV6::new(v6, port, 0, link).into(),
        _ => (ip, port).into(),
    }
}

pub fn route(destination: IpAddr, source: Option<IpAddr>, link: Option<u32>) -> Result<Route> {
    guard::within(|| {
        let socket = Netlink::routing(0)?;
        socket.send(&netlink::route_request(destination, source, link))?;
        match netlink::parse(&socket.receive()?).pop() {
            Some(Message::Route(route)) => Ok(route),
            _ => Err(Errno::NETUNREACH),
        }
    })
}

/// Shows `look` the tables, and again after each change in the neighbours, until it finds something.
pub fn wait_for<T>(
    timeout: Duration,
    mut look: impl FnMut(&Network, &mut Turn) -> Result<Option<T>>,
) -> Result<T> {
    // Subscribed before the dump, so that nothing falls between them.
    let (news, mut network) =
        guard::within(|| Ok((Guarded::new(Netlink::routing(NEIGHBOURS)?), Network::read(true)?)))?;
    wait::until(Some(timeout), |turn| {
        turn.watch_fd(news.fd(), libc::POLLIN);
        loop {
            match news.receive() {
                Ok(bytes) => network.extend(netlink::parse(&bytes)),
                Err(Errno::NOBUFS) => network = Network::read(true)?,
                Err(_) => return look(&network, turn),
            }
        }
    })
}
