//! The TCP server's side of setting up a group: it connects to its client's port three times, and proves itself on each.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::context::Context;
use super::group::Sockets;
use super::poller;
use crate::cm::event_loop::Key;
use crate::config::settings;
use crate::proto::lane::Obstacle;
use crate::proto::lane::handshake::Ends;
use crate::proto::lane::remote_handshake::{Greeting, Nonce, Purpose, Reply, Request};
use crate::status::Reason;
use crate::sys::own_tcp::OwnTcp;
use crate::sys::{self, Errno, own_fd};

/// A port that neither accepts nor refuses two SYNs is behind a firewall.
const CONNECT_LIMIT: Duration = Duration::from_millis(2900);
/// The client answers only once it has found the connection busy too.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(9);

/// A connection whose client is to be dialled.
#[derive(Clone, Copy)]
pub struct Wish {
    pub ends: Ends,
    pub context: Context,
    /// The dial is only to tell the client this.
    pub obstacle: Option<Obstacle>,
    pub not_before: Instant,
    pub tries: u32,
}

impl Wish {
    pub fn new(ends: Ends, context: Context, obstacle: Option<Obstacle>, delay: Duration) -> Self {
        Self { ends, context, obstacle, not_before: Instant::now() + delay, tries: 0 }
    }
}

pub enum Outcome {
    Formed(Sockets),
    /// The client is a process that has a group with this one, or is getting one.
    Known,
    /// No rsock listens on the client's port.
    Refused,
    Blocked,
    Failed(Reason),
}

/// One of the three connections.
struct Leg {
    socket: OwnTcp,
    purpose: Purpose,
    sent: Option<(Greeting, Request)>,
    is_proved: bool,
}

pub struct Dial {
    key: Key,
    pub wish: Wish,
    /// The port that is being tried, and those that are left.
    pub port: u16,
    later_ports: RangeInclusive<u16>,
    started_at: Instant,
    group: Nonce,
    /// The process that has greeted on the current port.
    pub client: Option<Nonce>,
    has_met_known: bool,
    legs: Vec<Leg>,
}

impl From<Errno> for Outcome {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE => Self::Refused,
            Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::TIMEDOUT | Errno::ACCESS | Errno::PERM => {
                Self::Blocked
            }
            errno => Self::Failed(errno.into()),
        }
    }
}

impl Dial {
    /// Its sockets are watched under `key`.
    pub fn new(key: Key, wish: Wish, now: Instant) -> sys::Result<Self> {
        let own_port = wish.ends.peer.port();
        let later_ports = settings().control_ports.clone().unwrap_or(own_port..=own_port);
        let (group, legs) = (sys::random()?, Vec::new());
        if own_fd::spare() < 3 {
            return Err(Errno::MFILE);
        }
        Ok(Self {
            key,
            wish,
            port: 0,
            later_ports,
            started_at: now,
            group,
            client: None,
            has_met_known: false,
            legs,
        })
    }

    pub fn deadline(&self) -> Instant {
        let is_connected = self.legs.first().is_some_and(|leg| leg.socket.peer().is_ok());
        self.started_at + if is_connected { HANDSHAKE_LIMIT } else { CONNECT_LIMIT }
    }

    /// Does what can be done without waiting. `is_known` says whether a client's process needs no new group.
    pub fn advance(&mut self, now: Instant, mut is_known: impl FnMut(&Nonce) -> bool) -> Option<Outcome> {
        loop {
            let outcome = match self.try_port(now, &mut is_known) {
                Ok(()) => return None,
                Err(outcome) => outcome,
            };
            // Each process of the client's host has one of `control_ports`, and only one has the connection.
            let is_elsewhere =
                settings().control_ports.is_some() && matches!(outcome, Outcome::Failed(Reason::Translated));
            if !is_elsewhere && !matches!(outcome, Outcome::Known | Outcome::Refused) {
                return Some(outcome);
            }
            self.has_met_known |= matches!(outcome, Outcome::Known);
            if self.later_ports.is_empty() {
                return Some(if self.has_met_known { Outcome::Known } else { Outcome::Refused });
            }
            self.legs.clear();
            self.client = None;
        }
    }

    fn add_leg(&mut self, purpose: Purpose) -> sys::Result<()> {
        let Context { hosts: Ends { local, mut peer, .. }, binding, .. } = self.wish.context;
        peer.set_port(self.port);
        let socket = OwnTcp::dial(local, peer, binding)?;
        poller::watch(&socket, self.key)?;
        self.legs.push(Leg { socket, purpose, sent: None, is_proved: false });
        Ok(())
    }

    /// The error is the outcome on this port, good or bad.
    fn try_port(&mut self, now: Instant, is_known: &mut impl FnMut(&Nonce) -> bool) -> Result<(), Outcome> {
        if self.legs.is_empty() {
            self.port = self.later_ports.next().ok_or(Outcome::Refused)?;
            self.started_at = now;
            self.add_leg(Purpose::Control)?;
        }
        let advanced = (0..self.legs.len()).try_for_each(|index| self.advance_leg(index, is_known));
        match advanced {
            // The client has rsock, so its host must not be remembered as one without.
            Err(Outcome::Refused | Outcome::Blocked) if self.client.is_some() => {
                return Err(Outcome::Failed(Reason::PeerLeft));
            }
            advanced => advanced?,
        }
        if !self.legs.iter().all(|leg| leg.is_proved) {
            let is_connected = || self.legs[0].socket.peer().is_ok();
            return match now < self.deadline() {
                true => Ok(()),
                false if is_connected() => Err(Outcome::Failed(Reason::PeerHasNoRsock)),
                false => Err(Outcome::Blocked),
            };
        }
        match <[Leg; 3]>::try_from(std::mem::take(&mut self.legs)) {
            Ok(legs) => {
                let [control, own_will, peers_will] = legs.map(|leg| leg.socket);
                Err(Outcome::Formed(Sockets { control, own_will, peers_will }))
            }
            Err(legs) => {
                self.legs = legs;
                Ok([Purpose::DiallersWill, Purpose::ListenersWill]
                    .into_iter()
                    .try_for_each(|purpose| self.add_leg(purpose))?)
            }
        }
    }

    fn advance_leg(
        &mut self,
        index: usize,
        is_known: &mut impl FnMut(&Nonce) -> bool,
    ) -> Result<(), Outcome> {
        let (leg, credentials) = (&mut self.legs[index], self.wish.context.credentials());
        if leg.sent.is_none() {
            let Some(greeting) = leg.socket.receive_record::<Greeting>()? else { return Ok(()) };
            if !greeting.is_from_rsock() {
                return Err(Outcome::Refused);
            } else if leg.purpose == Purpose::Control
                && self.wish.obstacle.is_none()
                && is_known(&greeting.process)
            {
                return Err(Outcome::Known);
            }
            self.client = Some(greeting.process);
            let obstacle = self.wish.obstacle.or((!greeting.has_our_version()).then_some(Obstacle::VERSION));
            let request = Request::new(
                &greeting,
                (leg.purpose, self.wish.ends.pair(), self.group),
                obstacle,
                credentials,
            );
            leg.socket.send_record(&request)?;
            leg.sent = Some((greeting, request));
            if !greeting.has_our_version() {
                return Err(Outcome::Failed(Reason::of_peer(Obstacle::VERSION)));
            }
        }
        let (Some((greeting, request)), false) = (&leg.sent, leg.is_proved) else { return Ok(()) };
        let Some(reply) = leg.socket.receive_record::<Reply>()? else { return Ok(()) };
        if let Some(obstacle) = reply.obstacle() {
            return Err(Outcome::Failed(Reason::of_peer(obstacle)));
        } else if let Err(obstacle) = reply.check(greeting, request, credentials) {
            let _ = leg.socket.send_record(&obstacle.0);
            return Err(Outcome::Failed(Reason::of_own(obstacle)));
        }
        leg.is_proved = true;
        Ok(())
    }
}
