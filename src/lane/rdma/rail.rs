//! Gets a group its rail, and another when that fails.
//!
//! The server leads each attempt. It lists its RDMA addresses, the client listens on those of its own that can reach them,
//! and the server connects between the best pair that it has not tried. Secrets from the control connection tie that
//! connect to the group. Either end may give a rail up, and tells the other why.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::devices::{self, Devices};
use super::group::Group;
use super::groups::RailWatcher;
use super::waiting;
use crate::cm::connector::{Connector, Progress};
use crate::cm::endpoints::Endpoints;
use crate::cm::event_loop::{Key, Owner};
use crate::cm::request::Request;
use crate::config::{PathPolicy, Sizes};
use crate::proto::lane::Obstacle;
use crate::proto::lane::mux::frame::{Candidate, MAX_ADDRESSES, Message, Token};
use crate::proto::lane::mux::retry_pause;
use crate::proto::rsocket::HELLO_LEN;
use crate::rdma::setup::{self, Outgoing};
use crate::rdma::{self, Connection, Hello, Protocol, Transport, Tuning};
use crate::resolve;
use crate::status::{self, Reason};
use crate::sys::netlink::Netlink;
use crate::sys::rdmacm::{Event, EventKind, Id, Parameters};
use crate::sys::{self, Errno};

/// The retry count is one short of the most, which Soft-RoCE takes to mean for ever. With a time-out of 268 ms, the
/// device gives up a little after the watchdog does.
const PARAMETERS: Parameters = Parameters { retry_count: 6, ..Parameters::NO_READS };
const ACK_TIMEOUT: u8 = 16;
/// How long a connect may take. It grows with each round of tries, for a slow subnet administrator.
const CONNECT_LIMIT: Duration = Duration::from_secs(4);
const LONGEST_CONNECT_LIMIT: Duration = Duration::from_secs(16);
/// A rail that lasts this long ends the group's trouble.
const STABLE_AFTER: Duration = Duration::from_secs(30);
/// A disconnect may overtake the last packets of a peer that was killed, so it is acted on only after this long.
const LAST_PACKETS: Duration = Duration::from_millis(20);

/// The server's address and the client's.
type Path = (IpAddr, IpAddr);

enum Stage {
    /// A server waits to try again. A client waits to be invited.
    Resting,
    /// The server waits for the client's candidates.
    Invited,
    Dialling {
        outgoing: Box<Outgoing>,
        tokens: [Token; 2],
        policy: PathPolicy,
    },
    Listening {
        ids: Vec<Id>,
        tokens: [Token; 2],
    },
    /// The client has answered, and waits for the connection to be established.
    Answered {
        id: Id,
        connection: Arc<Connection>,
    },
    /// The group has the connection. `up_since` is set once the probes have passed.
    Attached {
        id: Id,
        connection: Arc<Connection>,
        up_since: Option<Instant>,
    },
}

/// Why an attempt has ended.
#[derive(Clone, Copy)]
pub enum Failure {
    Own(Reason),
    Peers(Obstacle),
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self::Own(match errno {
            Errno::CONNREFUSED | Errno::CONNRESET | Errno::HOSTUNREACH => Reason::NoAnswer,
            Errno::NETUNREACH => Reason::NoRoute,
            errno => errno.into(),
        })
    }
}

pub struct Rails {
    group: Arc<Group>,
    /// The key of the current attempt's ids and connection.
    pub key: Key,
    attempt: u32,
    stage: Stage,
    /// When to try again, or to give the attempt up.
    pub deadline: Option<Instant>,
    /// The paths of this round of tries. The last is the current one, and `is_last_path` says that no other is left.
    tried: Vec<Path>,
    is_last_path: bool,
    rounds: u32,
    in_trouble_since: Option<Instant>,
}

/// The buffers grow as they are needed, and on a fast link far enough to keep it full.
fn tuning(endpoints: &Endpoints, path: PathPolicy) -> Tuning {
    let is_fast = endpoints.route().0.first().is_some_and(|path| path.is_100_gbps_or_more());
    let (send_buffer, receive_buffer) = if is_fast { (2 << 20, 8 << 20) } else { (256 << 10, 1 << 20) };
    Tuning {
        sizes: Sizes { inline: 128, send_buffer, receive_buffer, ..Sizes::DEFAULT },
        path,
        ..Tuning::DEFAULT
    }
}

/// Splits private data into the stream's hello, and what follows the token that it must carry.
fn parse<'a>(data: &'a [u8], token: &Token) -> Option<(Hello, &'a [u8])> {
    let rest = data.get(HELLO_LEN..)?.strip_prefix(token)?;
    Some((Hello::of_reply(Protocol::Rsocket, data).ok()?, rest))
}

fn lower(first: Option<u32>, second: Option<u32>) -> Option<u32> {
    first.into_iter().chain(second).min()
}

impl Rails {
    pub fn new(group: Arc<Group>, now: Instant) -> Self {
        Self {
            deadline: (!group.context.hosts.is_client).then_some(now),
            group,
            key: Owner::Lane.new_key(),
            attempt: 0,
            stage: Stage::Resting,
            tried: Vec::new(),
            is_last_path: false,
            rounds: 0,
            in_trouble_since: None,
        }
    }

    pub fn ids(&mut self) -> &mut [Id] {
        match &mut self.stage {
            Stage::Resting | Stage::Invited => &mut [],
            Stage::Dialling { outgoing, .. } => std::slice::from_mut(&mut outgoing.connector.id),
            Stage::Listening { ids, .. } => ids,
            Stage::Answered { id, .. } | Stage::Attached { id, .. } => std::slice::from_mut(id),
        }
    }

    fn send(&self, message: Message) {
        self.group.with(|state| state.mux.send_message(message));
    }

    /// Acts on the time, and on any change in the connection.
    pub fn advance(&mut self, devices: &mut Devices, may_start: bool, now: Instant) {
        match &mut self.stage {
            Stage::Answered { connection, .. } | Stage::Attached { connection, .. }
                if !connection.run_timers(now) =>
            {
                return self.fail_rail(now);
            }
            Stage::Answered { connection, .. } if connection.is_established() => self.attach(),
            Stage::Attached { up_since: up_since @ None, .. }
                if self.group.look(|state| state.mux.is_rail_up()) =>
            {
                *up_since = Some(now);
                self.deadline = None;
                self.group.has_rail.store(true, Relaxed);
                waiting::wake_all(&self.group.context.hosts);
            }
            _ => {}
        }
        if self.deadline.take_if(|deadline| *deadline <= now).is_some() {
            match self.stage {
                Stage::Resting if may_start => {
                    self.invite(devices).unwrap_or_else(|failure| self.fail(failure, now))
                }
                Stage::Resting => {}
                _ => self.fail_rail(now),
            }
        }
    }

    fn invite(&mut self, devices: &mut Devices) -> Result<(), Failure> {
        self.attempt += 1;
        self.is_last_path = true;
        let addresses: Vec<_> =
            devices.addresses(&self.group.context)?.iter().map(|address| address.ip).collect();
        if addresses.is_empty() {
            return Err(Errno::NODEV.into());
        }
        self.send(Message::Invite { attempt: self.attempt, addresses });
        self.stage = Stage::Invited;
        Ok(())
    }

    pub fn handle_message(&mut self, message: Message, devices: &mut Devices, now: Instant) {
        let is_client = self.group.context.hosts.is_client;
        let handled = match message {
            Message::Invite { attempt, addresses } if is_client => {
                self.tear_down(None);
                self.attempt = attempt;
                self.listen(&addresses, devices)
            }
            Message::Listening { attempt, tokens, candidates }
                if attempt == self.attempt && matches!(self.stage, Stage::Invited) =>
            {
                self.dial(&candidates, tokens, devices, now)
            }
            // A server that fails by itself has not told the client of that attempt.
            Message::RailDown { attempt, obstacle }
                if is_client || (attempt == self.attempt && !matches!(self.stage, Stage::Resting)) =>
            {
                Err(Failure::Peers(obstacle))
            }
            _ => Ok(()),
        };
        handled.unwrap_or_else(|failure| self.fail(failure, now));
    }

    fn listen(&mut self, servers: &[IpAddr], devices: &mut Devices) -> Result<(), Failure> {
        let (context, routing) = (&self.group.context, Netlink::routing(0)?);
        let (addresses, mut ids, mut candidates) = (devices.addresses(context)?, Vec::new(), Vec::new());
        for own in &addresses {
            let reachable = servers
                .iter()
                .filter_map(|server| Some((devices::rank(&routing, own, *server, context)?, *server)));
            let reachable: Vec<_> = reachable.collect();
            let listen =
                || devices::bind(self.key, own.ip, context).and_then(|mut id| id.listen().map(|()| id));
            // On iWARP the port is a TCP port too, and may be in use as one.
            let Some(id) = (0..if reachable.is_empty() { 0 } else { 3 }).find_map(|_| listen().ok()) else {
                continue;
            };
            let client = (own.ip, id.local_address()?.port()).into();
            candidates.extend(reachable.into_iter().map(|(rank, server)| {
                let PathPolicy { traffic_class, mtu } = context.rules(server);
                (
                    rank,
                    Candidate {
                        server,
                        client,
                        traffic_class: traffic_class.or(context.programs_class()),
                        mtu,
                    },
                )
            }));
            ids.push(id);
        }
        if candidates.is_empty() {
            return Err(if addresses.is_empty() { Errno::NODEV } else { Errno::NETUNREACH }.into());
        }
        candidates.sort_by_key(|(rank, _)| *rank);
        let candidates = candidates.into_iter().take(MAX_ADDRESSES).map(|(_, candidate)| candidate).collect();
        let tokens = [sys::random()?, sys::random()?];
        self.send(Message::Listening { attempt: self.attempt, tokens, candidates });
        self.stage = Stage::Listening { ids, tokens };
        Ok(())
    }

    /// Picks the best path that this round has not tried. One that shares an interface with a failed path comes last.
    fn choose(&mut self, candidates: &[Candidate], devices: &mut Devices) -> Result<Candidate, Failure> {
        let (context, routing) = (&self.group.context, Netlink::routing(0)?);
        let addresses = devices.addresses(context)?;
        let own = |ip| addresses.iter().find(|address| address.ip == ip);
        let rate = |candidate: &Candidate| {
            let (server, client) = (own(candidate.server)?, candidate.client.ip());
            let shares_link = self
                .tried
                .iter()
                .any(|path| path.1 == client || own(path.0).is_some_and(|own| own.link == server.link));
            let is_tried = self.tried.contains(&(server.ip, client));
            Some(((is_tried, shares_link, devices::rank(&routing, server, client, context)?), *candidate))
        };
        let rated: Vec<_> = candidates.iter().filter_map(rate).collect();
        let (_, best) = *rated.iter().min_by_key(|(rating, _)| *rating).ok_or(Errno::NETUNREACH)?;
        self.is_last_path = rated.iter().filter(|((is_tried, ..), _)| !is_tried).count() <= 1;
        self.tried.push((best.server, best.client.ip()));
        Ok(best)
    }

    fn dial(
        &mut self,
        candidates: &[Candidate],
        tokens: [Token; 2],
        devices: &mut Devices,
        now: Instant,
    ) -> Result<(), Failure> {
        let Candidate { server, mut client, traffic_class, mtu } = self.choose(candidates, devices)?;
        let context = &self.group.context;
        if client.ip() == context.hosts.peer.ip() {
            // This gives a link-local address its scope.
            let port = std::mem::replace(&mut client, context.hosts.peer).port();
            client.set_port(port);
        }
        let rules = context.rules(client.ip());
        let mut id = devices::bind(self.key, server, context)?;
        // The kernel derives the service level from the class, and the client's packets get both unless it has a rule.
        if let Some(class) = rules.traffic_class.or(traffic_class).or(context.programs_class()) {
            id.set_type_of_service(class)?;
        }
        let _ = id.set_ack_timeout(ACK_TIMEOUT);
        let route = resolve::cached(id.local_address()?, client);
        let outgoing = Box::new(Outgoing::new(Connector::start(id, client, route)?));
        let policy =
            PathPolicy { traffic_class: rules.traffic_class.or(traffic_class), mtu: lower(rules.mtu, mtu) };
        self.stage = Stage::Dialling { outgoing, tokens, policy };
        self.deadline = Some(now + (CONNECT_LIMIT * (self.rounds + 1)).min(LONGEST_CONNECT_LIMIT));
        Ok(())
    }

    pub fn handle_event(&mut self, event: Event, now: Instant) {
        let handled = match (&mut self.stage, &event.kind) {
            (_, EventKind::DeviceRemoved) => Err(Errno::NODEV.into()),
            (Stage::Dialling { .. }, _) => self.advance_dial(event),
            (Stage::Listening { .. }, EventKind::Request(_)) => self.answer(event),
            (Stage::Answered { connection, .. }, EventKind::Established) => {
                connection.handle_established();
                Ok(())
            }
            (Stage::Attached { .. }, EventKind::Disconnected) => {
                self.deadline = Some(now + LAST_PACKETS);
                Ok(())
            }
            (
                Stage::Answered { .. } | Stage::Attached { .. },
                EventKind::Disconnected | EventKind::Rejected | EventKind::Failed,
            ) => {
                return self.fail_rail(now);
            }
            _ => Ok(()),
        };
        handled.unwrap_or_else(|failure| self.fail(failure, now));
    }

    fn advance_dial(&mut self, event: Event) -> Result<(), Failure> {
        let Stage::Dialling { outgoing, tokens, policy } = &mut self.stage else { return Ok(()) };
        match outgoing.connector.handle(event)? {
            Progress::Wait => {}
            Progress::Routed(endpoints) => {
                resolve::remember(&endpoints);
                outgoing.create_connection(
                    self.key,
                    &endpoints,
                    false,
                    tuning(&endpoints, *policy),
                    Arc::default(),
                )?;
                let mtu = policy.mtu.unwrap_or(0) as u16;
                outgoing.send_request(&PARAMETERS, &[&tokens[0][..], &mtu.to_be_bytes()].concat())?;
            }
            Progress::Replied(data) => {
                let (hello, _) = parse(&data, &tokens[1]).ok_or(Errno::CONNREFUSED)?;
                let connection = outgoing.establish(hello)?;
                if let Stage::Dialling { outgoing, .. } = std::mem::replace(&mut self.stage, Stage::Resting) {
                    self.stage = Stage::Answered { id: outgoing.connector.id, connection };
                    self.attach();
                }
            }
        }
        Ok(())
    }

    /// A request without the token is rejected, and changes nothing.
    fn answer(&mut self, event: Event) -> Result<(), Failure> {
        let (Stage::Listening { tokens, .. }, Ok(request)) = (&self.stage, Request::new(event, self.key))
        else {
            return Ok(());
        };
        let Some((hello, &[high, low, ..])) = parse(request.info.private_data(), &tokens[0]) else {
            return Ok(());
        };
        let rules = self.group.context.rules(request.info.endpoints.peer().ip());
        let mtu = lower(rules.mtu, Some(u16::from_be_bytes([high, low]).into()).filter(|mtu| *mtu > 0));
        let tuning = tuning(&request.info.endpoints, PathPolicy { mtu, ..rules });
        let connection = setup::prepare_answer(self.key, &request.info, hello, tuning)?;
        let id = setup::send_answer(request, &connection, &tokens[1])?;
        self.stage = Stage::Answered { id, connection };
        Ok(())
    }

    /// Hands an established connection to the group, which sends its probes.
    fn attach(&mut self) {
        if let Stage::Answered { id, connection } = std::mem::replace(&mut self.stage, Stage::Resting) {
            connection.source().subscribe(Arc::new(RailWatcher(Arc::downgrade(&self.group))));
            self.group.with(|state| {
                state.mux.attach(connection.clone());
                state.catch_up();
            });
            self.stage = Stage::Attached { id, connection, up_since: None };
        }
    }

    /// The connection has failed, or has been silent for too long.
    pub fn fail_rail(&mut self, now: Instant) {
        let reason = match &self.stage {
            Stage::Attached { connection, .. } if connection.device.is_gone() => Reason::NoDevice,
            Stage::Attached { up_since: Some(_), .. } => Reason::Unreliable,
            _ if self.group.look(|state| state.mux.has_passed_only_small_packets()) => Reason::PathMtu,
            _ => Reason::NoAnswer,
        };
        self.fail(Failure::Own(reason), now);
    }

    pub fn fail(&mut self, failure: Failure, now: Instant) {
        let up_since = if let Stage::Attached { up_since, .. } = self.stage { up_since } else { None };
        let reason = match failure {
            Failure::Own(reason) => reason,
            Failure::Peers(obstacle) => Reason::of_peer(obstacle),
        };
        if let Failure::Own(reason) = failure {
            self.send(Message::RailDown { attempt: self.attempt, obstacle: reason.obstacle() });
        }
        if up_since.is_some() && self.group.look(|state| state.mux.lane_count()) > 0 {
            status::log(format_args!(
                "lost the RDMA path to {}: {reason}",
                self.group.context.hosts.peer.ip()
            ));
        }
        if let (None, 0, Some((server, client))) = (up_since, self.rounds, self.tried.last()) {
            status::log(format_args!("no RDMA path from {server} to {client}: {reason}"));
        }
        self.tear_down(Some(reason));
        resolve::doubt();
        waiting::wake_all(&self.group.context.hosts);
        if self.group.context.hosts.is_client {
            return;
        }
        if up_since.is_some_and(|since| now - since >= STABLE_AFTER) {
            self.in_trouble_since = None;
        }
        let is_new_trouble = self.in_trouble_since.is_none();
        let pause = retry_pause(now - *self.in_trouble_since.get_or_insert(now));
        let goes_on = if up_since.is_some() { is_new_trouble } else { !self.is_last_path };
        if up_since.is_some() {
            self.tried.drain(..self.tried.len().saturating_sub(1));
            self.rounds = 0;
        } else if self.is_last_path {
            self.tried.clear();
            self.rounds += 1;
        }
        self.deadline = Some(if goes_on { now } else { now + pause });
    }

    /// Destroys what the attempt has made. Every byte that has arrived reaches its lane first.
    pub fn tear_down(&mut self, reason: Option<Reason>) {
        self.group.has_rail.store(false, Relaxed);
        self.deadline = None;
        self.key = Owner::Lane.new_key();
        match std::mem::replace(&mut self.stage, Stage::Resting) {
            Stage::Dialling { outgoing, .. } => outgoing.abandon(),
            Stage::Answered { connection, .. } | Stage::Attached { connection, .. } => {
                connection.destroy_queue_pair();
                connection.source().clear();
            }
            Stage::Resting | Stage::Invited | Stage::Listening { .. } => {}
        }
        self.group.with(|state| {
            state.read_rail_to_end();
            state.mux.detach();
            state.rail_fault = None;
            let obstacle = reason.or(state.obstacle).or(Some(Reason::Unreliable));
            if std::mem::replace(&mut state.obstacle, obstacle) != obstacle {
                state.mux.tell_all();
            }
            state.mux.flush();
        });
        rdma::close_obsolete_devices();
    }
}
