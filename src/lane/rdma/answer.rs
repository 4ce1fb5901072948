//! The TCP client's side of setting up a group: it greets whoever dials its port, and checks the proof and the connection
//! that they name.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::context::{self, credentials_for};
use super::group::Sockets;
use super::listeners::{self, Client, Listening};
use super::{poller, waiting};
use crate::cm::event_loop::{self, Key, Owner};
use crate::proto::lane::Obstacle;
use crate::proto::lane::handshake::parse_address;
use crate::proto::lane::remote_handshake::{Greeting, Nonce, Purpose, Reply, Request};
use crate::status::Reason;
use crate::sys::own_tcp::OwnTcp;
use crate::sys::{self, Errno, Result, own_fd, sockaddr};

/// The oldest handshake gives way to a new one past this many, so that idle strangers cannot keep a server out.
const MAX_HANDSHAKES: usize = 64;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);

/// A dialler that has been greeted.
struct Greeted {
    socket: OwnTcp,
    from: IpAddr,
    listener: Key,
    greeting: Greeting,
}

/// A group whose control connection is proved, and that waits for its two others.
struct Forming {
    client: Client,
    name: Nonce,
    control: OwnTcp,
    /// The dialler's, and then ours.
    wills: [Option<OwnTcp>; 2],
    _listening: Listening,
}

/// A group that has its three connections, which are watched under `key`.
pub struct Formed {
    pub key: Key,
    pub client: Client,
    pub sockets: Sockets,
}

#[derive(Default)]
pub struct Answers {
    greeted: BTreeMap<Key, Greeted>,
    forming: BTreeMap<Key, Forming>,
}

impl Answers {
    pub fn is_empty(&self) -> bool {
        self.greeted.is_empty() && self.forming.is_empty()
    }

    /// Gives up a handshake whose time has run out. False if the key is not one's.
    pub fn expire(&mut self, key: Key) -> bool {
        self.greeted.remove(&key).is_some() || self.forming.remove(&key).is_some()
    }

    /// Acts on a change in a listener or a handshake, if the key is one's.
    pub fn advance(&mut self, key: Key, now: Instant) -> Option<Formed> {
        if let Some(forming) = self.forming.get(&key) {
            // Until the group is whole, all that the dialler can say here is why it gives up.
            if let Some(code) = forming.control.receive_record::<u8>().transpose() {
                let obstacle = code.ok().and_then(Obstacle::parse);
                waiting::fail(&forming.client.ends, obstacle.map_or(Reason::PeerLeft, Reason::of_peer));
                self.forming.remove(&key);
            }
        } else if let Some(greeted) = self.greeted.get(&key) {
            let request = greeted.socket.receive_record::<Request>().transpose()?;
            let greeted = self.greeted.remove(&key)?;
            event_loop::set_timer(key, None);
            return self.answer(key, greeted, &request.ok()?, now);
        } else {
            self.greet_diallers(key, now);
        }
        None
    }

    fn greet_diallers(&mut self, listener: Key, now: Instant) {
        for _ in 0..MAX_HANDSHAKES {
            match listeners::accept(listener) {
                Some(Ok((socket, name))) => _ = self.greet(listener, socket, name, now),
                Some(Err(Errno::CONNABORTED)) => {}
                _ => return,
            }
        }
        event_loop::notify(listener);
    }

    fn greet(&mut self, listener: Key, socket: OwnTcp, name: Nonce, now: Instant) -> Result<()> {
        let from = sockaddr::unmapped(socket.peer()?).ip();
        if !context::may_reach(from) {
            return Ok(());
        }
        if self.greeted.len() >= MAX_HANDSHAKES.min(own_fd::spare() + 3) {
            self.greeted.pop_first();
        }
        let (key, greeting) = (Owner::Lane.new_key(), Greeting::new(name, sys::random()?));
        socket.send_record(&greeting)?;
        poller::watch(&socket, key)?;
        event_loop::set_timer(key, Some(now + HANDSHAKE_LIMIT));
        self.greeted.insert(key, Greeted { socket, from, listener, greeting });
        Ok(())
    }

    fn answer(&mut self, key: Key, greeted: Greeted, request: &Request, now: Instant) -> Option<Formed> {
        let Greeted { socket, from, listener, greeting } = greeted;
        let credentials = credentials_for(from);
        let checked = request.check(&greeting, credentials);
        let found =
            listeners::find(listener, &request.pair).filter(|_| parse_address(request.pair[0]).ip() == from);
        let Some((client, listening)) = found else {
            let _ =
                socket.send_record(&Reply::declining(checked.err().unwrap_or(Obstacle::UNKNOWN_CONNECTION)));
            if let (Some(ends), Ok(_)) = (listeners::sole_client(listener), checked) {
                listeners::fail(listener, &ends, Reason::Translated);
            }
            return None;
        };
        let is_short = || checked == Ok(Purpose::Control) && own_fd::spare() < 2;
        let own_obstacle =
            client.obstacle.or(checked.err()).or_else(|| is_short().then_some(Obstacle::OUT_OF_DESCRIPTORS));
        if let Some(obstacle) = request.obstacle().or(own_obstacle) {
            let _ = socket.send_record(&Reply::declining(own_obstacle.unwrap_or(Obstacle::OTHER)));
            let reason = if request.obstacle().is_some() {
                Reason::of_peer(obstacle)
            } else {
                Reason::of_own(obstacle)
            };
            listeners::fail(listener, &client.ends, reason);
            return None;
        }
        socket.send_record(&Reply::granting(&greeting, request, credentials)).ok()?;
        if checked == Ok(Purpose::Control) {
            let forming = Forming {
                client,
                name: request.group,
                control: socket,
                wills: [None, None],
                _listening: listening,
            };
            event_loop::set_timer(key, Some(now + HANDSHAKE_LIMIT));
            self.forming.insert(key, forming);
            return None;
        }
        let is_named =
            |forming: &Forming| forming.name == request.group && forming.client.ends == client.ends;
        let (&key, forming) = self.forming.iter_mut().find(|(_, forming)| is_named(forming))?;
        poller::watch(&socket, key).ok()?;
        forming.wills[usize::from(checked == Ok(Purpose::ListenersWill))] = Some(socket);
        forming.wills.iter().all(Option::is_some).then_some(())?;
        let Forming { client, control, wills: [peers_will, own_will], .. } = self.forming.remove(&key)?;
        Some(Formed {
            key,
            client,
            sockets: Sockets { control, own_will: own_will?, peers_will: peers_will? },
        })
    }
}
