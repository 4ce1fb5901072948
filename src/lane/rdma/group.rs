//! A link group between two hosts: its lanes' multiplexer behind a lock, with the I/O of its rail and control connection.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, MutexGuard, Weak};
use std::time::Instant;

use libc::{IPPROTO_TCP, SOL_SOCKET};
use smallvec::SmallVec;

use super::context::Context;
use super::waiting;
use super::will::Testament;
use crate::cm::event_loop::{self, Key};
use crate::lane::link::{Observer, tell_change};
use crate::proto::lane::Obstacle;
use crate::proto::lane::mux::frame::Message;
use crate::proto::lane::mux::{Event, Mux, News, Phase, Rail, Violation};
use crate::proto::lane::remote_handshake::Nonce;
use crate::rdma::{Connection, Take, Transport};
use crate::status::Reason;
use crate::status::connection_table::StatusRow;
use crate::sys::own_tcp::OwnTcp;
use crate::sys::{Errno, Lock, Result};

/// A peer that leaves this much unread on the control connection, or sends this many messages at once, loses its group.
const MAX_UNSENT: usize = 16 << 20;
const MAX_MESSAGES: usize = 1024;
/// The probes keep the control connection in a firewall's table. They end it only after an outage of an hour.
const CONTROL_OPTIONS: [(i32, i32, i32); 5] = [
    (IPPROTO_TCP, libc::TCP_NODELAY, 1),
    (IPPROTO_TCP, libc::TCP_KEEPIDLE, 10),
    (IPPROTO_TCP, libc::TCP_KEEPINTVL, 30),
    (IPPROTO_TCP, libc::TCP_KEEPCNT, 120),
    (SOL_SOCKET, libc::SO_KEEPALIVE, 1),
];

/// The three TCP connections of a group.
pub struct Sockets {
    pub control: OwnTcp,
    pub own_will: OwnTcp,
    pub peers_will: OwnTcp,
}

/// How a group tells one lane of its news.
pub struct Notifier {
    observer: Weak<dyn Observer>,
    pub has_news: AtomicBool,
}

impl Notifier {
    pub fn new(observer: Weak<dyn Observer>) -> Arc<Self> {
        Arc::new(Self { observer, has_news: true.into() })
    }

    #[inline]
    fn tell(&self, news: News) {
        if news == News::Change {
            self.has_news.store(true, SeqCst);
            tell_change(&self.observer);
        } else if let Some(observer) = self.observer.upgrade() {
            observer.handle_data();
        }
    }
}

impl Rail for Arc<Connection> {
    fn room(&self) -> usize {
        self.status().room
    }

    fn is_writable(&self) -> bool {
        Connection::is_writable(self)
    }

    #[inline]
    fn write(&self, data: &[&[u8]]) -> usize {
        Connection::write(self, data, 0)
    }

    fn write_now(&self, data: &[u8], confirms: bool) -> usize {
        Connection::write_now(self, data, confirms)
    }

    fn confirmed(&self) -> u64 {
        Connection::confirmed(self)
    }

    #[inline]
    fn read(&self, into: &mut [u8]) -> usize {
        Connection::read(self, &mut [into], 0, Take { copy: true, consume: true })
    }
}

pub struct State {
    pub mux: Mux<Arc<Connection>, Arc<Notifier>, Testament>,
    /// `None` once it has been lost or closed.
    control: Option<OwnTcp>,
    pub peers_will: Option<OwnTcp>,
    /// Why the group has no rail. It is [`Reason::Rendezvous`] until the first try has ended.
    pub obstacle: Option<Reason>,
    /// Since when the peer's host has acknowledged nothing, on the rail or on the control connection.
    pub silent_since: Option<Instant>,
    /// What the supervisor has yet to act on.
    pub messages: Vec<Message>,
    pub rail_fault: Option<Obstacle>,
    /// The supervisor's ticks are running.
    pub is_watched: bool,
    pub needs_supervisor: bool,
    /// The rail has more than one turn could read.
    has_more: bool,
}

pub struct Group {
    /// The supervisor's key.
    pub key: Key,
    pub context: Context,
    /// The name of the client's process.
    pub client: Nonce,
    pub is_within_process: bool,
    /// The client's port on which the group's connections were accepted.
    pub port: u16,
    /// The rail has news that nobody has read.
    pub is_due: AtomicBool,
    /// These copies let a connection choose a group without taking its lock.
    pub offer_count: AtomicUsize,
    pub has_rail: AtomicBool,
    /// The ports of the server's process that a client may offer connections to.
    pub served_ports: Lock<SmallVec<[u16; 2]>>,
    /// When a connection last joined, by the coarse clock.
    pub last_joined: AtomicU64,
    state: Lock<State>,
    /// These keep the three connections out of `rsock status`.
    _rows: [StatusRow; 3],
}

impl Group {
    pub fn new(
        key: Key,
        context: Context,
        (client, port): (Nonce, u16),
        is_within_process: bool,
        sockets: Sockets,
    ) -> Result<Self> {
        sockets.control.widen();
        for (level, name, value) in CONTROL_OPTIONS {
            sockets.control.set(level, name, value)?;
        }
        let rows = [&sockets.control, &sockets.own_will, &sockets.peers_will]
            .map(|socket| StatusRow::of_own_socket(socket.as_fd().as_raw_fd()));
        let state = State {
            mux: Mux::new(context.hosts.is_client, Testament::new(sockets.own_will)?),
            control: Some(sockets.control),
            peers_will: Some(sockets.peers_will),
            obstacle: Some(Reason::Rendezvous),
            silent_since: None,
            messages: Vec::new(),
            rail_fault: None,
            is_watched: false,
            needs_supervisor: false,
            has_more: false,
        };
        Ok(Self {
            key,
            context,
            client,
            is_within_process,
            port,
            is_due: false.into(),
            offer_count: 0.into(),
            has_rail: false.into(),
            served_ports: Lock::default(),
            last_joined: crate::sys::clock::coarse_millis().into(),
            state: Lock::new(state),
            _rows: rows,
        })
    }

    /// Runs `work`, which must leave nothing to send and nobody to tell.
    #[inline]
    pub fn look<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        work(&mut self.state.lock())
    }

    /// Runs `work`, sends what that has left for the control connection, and passes its news on.
    #[inline]
    pub fn with<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = work(&mut state);
        let is_eventful = !state.mux.control_output().is_empty() || !state.mux.events.is_empty();
        if is_eventful || state.needs_supervisor || (!state.is_watched && state.mux.is_unsettled()) {
            self.handle_events(state);
        } else if !state.mux.news.is_empty() {
            Self::pass_news_on(state);
        }
        result
    }

    #[cold]
    fn handle_events(&self, mut state: MutexGuard<'_, State>) {
        state.write_control();
        let mut offered = Vec::new();
        for event in std::mem::take(&mut state.mux.events) {
            state.needs_supervisor |= !matches!(event, Event::Offered(_));
            match event {
                Event::Offered(ports) => offered.push(ports),
                Event::Message(message) if state.messages.len() < MAX_MESSAGES => {
                    state.messages.push(message)
                }
                Event::Message(_) => state.lose_control(),
                Event::RailUp => state.obstacle = None,
                Event::Ending => {}
            }
        }
        self.offer_count.store(state.mux.offer_count(), Relaxed);
        let starts_ticks = state.mux.is_unsettled() && !std::mem::replace(&mut state.is_watched, true);
        if std::mem::take(&mut state.needs_supervisor) || starts_ticks {
            event_loop::notify(self.key);
        }
        Self::pass_news_on(state);
        for [server, client] in offered {
            let mut ends = self.context.hosts;
            ends.local.set_port(server);
            ends.peer.set_port(client);
            waiting::wake(&ends);
        }
    }

    /// The lock is released first, since telling a lane may drop the last reference to it.
    #[inline]
    fn pass_news_on(mut state: MutexGuard<'_, State>) {
        let news: SmallVec<[_; 4]> = state.mux.news.drain(..).collect();
        drop(state);
        news.into_iter().for_each(|(notifier, news)| notifier.tell(news));
    }

    /// Takes in what the rail has brought. True if there is more.
    #[inline]
    pub fn pump(&self) -> bool {
        self.is_due.store(false, SeqCst);
        self.with(|state| {
            state.read_rail();
            state.mux.flush();
            state.has_more
        })
    }

    /// Ends the group, if it has no lanes. The supervisor then destroys its rail.
    pub fn close_if_idle(&self) {
        self.with(|state| {
            if state.mux.lane_count() == 0 {
                state.close();
            }
        });
    }
}

impl State {
    #[inline]
    pub fn read_rail(&mut self) {
        if self.rail_fault.is_some() {
            return;
        }
        let result = self.mux.read_rail();
        self.has_more = result == Ok(true);
        if let Err(violation) = result {
            self.rail_fault = Some(if violation == Violation::NoMemory {
                Obstacle::OUT_OF_MEMORY
            } else {
                Obstacle::FAILED
            });
        }
        self.needs_supervisor |= self.has_more || self.rail_fault.is_some();
    }

    /// Takes in all that has reached this host on the rail, and the delivery of what took the control connection.
    pub fn catch_up(&mut self) {
        if self.mux.control_progress().is_some()
            && let Some(Ok(in_flight)) = self.control.as_ref().map(OwnTcp::in_flight)
        {
            self.mux.handle_control_progress(in_flight);
            self.read_control();
        }
        if let Some(rail) = self.mux.rail() {
            rail.device.drain();
        }
        self.read_rail();
    }

    /// [`Self::catch_up`] for a rail that is about to be given up, and so gets nothing new.
    pub fn read_rail_to_end(&mut self) {
        self.catch_up();
        while self.has_more && self.rail_fault.is_none() {
            self.read_rail();
        }
    }

    pub fn read_control(&mut self) {
        let (Some(control), mut is_lost) = (&self.control, false) else { return };
        let has_more = self.mux.read_control(|into| match control.receive(into) {
            Ok(len @ 1..) => len,
            result => {
                is_lost |= result != Err(Errno::AGAIN);
                0
            }
        });
        self.needs_supervisor |= has_more == Ok(true);
        if is_lost || has_more.is_err() {
            self.lose_control();
        }
    }

    fn write_control(&mut self) {
        let output = self.mux.control_output();
        let Some(control) = self.control.as_ref().filter(|_| !output.is_empty()) else {
            return output.clear();
        };
        match control.send(output, 0) {
            Ok(sent) => {
                output.drain(..sent);
                // Nothing announces an acknowledgement, so the supervisor looks for it.
                self.needs_supervisor = true;
            }
            Err(Errno::AGAIN) if output.len() < MAX_UNSENT => {}
            Err(_) => {
                self.read_control();
                self.lose_control();
            }
        }
    }

    fn lose_control(&mut self) {
        self.control = None;
        self.mux.enter(Phase::Ending);
        self.needs_supervisor = true;
    }

    /// Closes the three connections. The peer needs our will only if it may still have a lane that we have left.
    pub fn close(&mut self) {
        let sockets = [self.control.take(), self.mux.will().take_socket(), self.peers_will.take()];
        if self.mux.is_empty() {
            sockets.iter().flatten().for_each(OwnTcp::reset_at_close);
        }
        self.mux.enter(Phase::Gone);
        self.needs_supervisor = true;
    }
}
