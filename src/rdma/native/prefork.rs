//! How the processes of a prefork server accept on one port.
//!
//! Only the process that opened a CM channel can use it, so one process, the *owner*, has the port and every id. It puts
//! each request in the shared queue. The *worker* that takes a request makes the queue pair in its own verbs context,
//! and has the owner send the reply. The owner then relays that connection's events. The two talk over a *control
//! socket*, which the worker makes when it first accepts. When the owner exits, another process binds the port.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use libc::{POLLIN, POLLOUT};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::accept_queue::{AcceptQueue, AcceptQueues, REQUEST_LIFETIME, Role, Waiting};
use super::shared_queue::QueuedRequest;
use crate::cm::event_loop::{self, Key, Owner};
use crate::cm::request::Request;
use crate::proto::sdp::wire::HELLO_ACK_LEN;
use crate::rdma::connection::Connection;
use crate::rdma::stream::Protocol;
use crate::runtime::progress::{self, PollSet};
use crate::sys::packet::Port;
use crate::sys::rdmacm::Id;
use crate::sys::{Errno, kernel};

/// When the owner exits, workers let this pass before they try for the port, so that their master, which outlives them,
/// gets it.
const WORKER_DELAY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ControlMessage {
    kind: u32,
    queue_pair: u32,
    /// The owner's key for the request or connection.
    request: Key,
    is_sdp: u16,
    hello_len: u16,
    hello: [u8; HELLO_ACK_LEN],
}

impl ControlMessage {
    /// To the owner: send the reply, with this queue pair and hello.
    const ACCEPT: u32 = 1;
    /// To a worker: the peer has confirmed the connection.
    const ESTABLISHED: u32 = 2;
    /// Either way: the request is refused, or the connection is over.
    const END: u32 = 3;
    /// To a worker: the shared queue has a new request.
    const QUEUED: u32 = 4;

    fn new(kind: u32, request: Key) -> Self {
        Self { kind, request, ..Self::new_zeroed() }
    }
}

struct ControlSocket {
    port: Port,
    listener: Key,
    /// This is the owner's end.
    leads_to_worker: bool,
    unsent: VecDeque<ControlMessage>,
    /// In a worker: its own key for each of its connections, by the owner's key.
    connections: BTreeMap<Key, Key>,
}

impl ControlSocket {
    fn leads_to_worker_of(&self, listener: Key) -> bool {
        self.leads_to_worker && self.listener == listener
    }

    fn send(&mut self, message: ControlMessage) {
        self.unsent.push_back(message);
        self.flush();
        if self.unsent.len() == 1 {
            // The progress thread must now wait for the socket to have room.
            progress::kick();
        }
    }

    /// Other errors than EAGAIN are left for the next read, which finds that the other end has gone.
    fn flush(&mut self) {
        while self.unsent.front().is_some_and(|message| self.port.send(message, None) != Err(Errno::AGAIN)) {
            self.unsent.pop_front();
        }
    }
}

/// An id that the owner holds for the workers.
enum HeldId {
    /// The request is in the shared queue, or a worker is preparing its answer.
    Queued { listener: Key, request: Box<Request> },
    /// The worker at the end of this control socket has the connection.
    Accepted { control_socket: Key, id: Id },
}

/// Where a worker's connection has its id.
#[derive(Clone, Copy)]
pub struct RemoteId {
    pub control_socket: Key,
    /// The owner's key for it.
    pub request: Key,
}

/// What has become of one of this process's connections, whose id the owner holds.
pub enum RelayedEvent {
    Established(Key),
    Ended(Vec<Key>),
}

#[derive(Default)]
pub struct Prefork {
    held: BTreeMap<Key, HeldId>,
    control_sockets: BTreeMap<Key, ControlSocket>,
}

// The owner's side.
impl Prefork {
    pub fn has_workers(&self, listener: Key) -> bool {
        self.control_sockets.values().any(|socket| socket.leads_to_worker_of(listener))
    }

    /// Puts a request in the shared queue, and tells the workers. Returns the request if the queue is full.
    pub fn enqueue(&mut self, queue: &mut AcceptQueue, waiting: Waiting) -> Option<Box<Waiting>> {
        let Role::Owner { id, sockets } = &queue.role else { return None };
        let queued = QueuedRequest { owner: *id, key: waiting.key, info: waiting.request.info };
        if sockets.requests.send(&queued, None).is_err() {
            return Some(Box::new(waiting));
        }
        let listener = queue.listener.key;
        queue.in_progress += 1;
        queue.listener.announce_queued();
        event_loop::set_timer(waiting.key, Some(waiting.since + REQUEST_LIFETIME));
        self.held.insert(waiting.key, HeldId::Queued { listener, request: Box::new(waiting.request) });
        for socket in self.control_sockets.values_mut().filter(|socket| socket.leads_to_worker_of(listener)) {
            if !socket.unsent.iter().any(|message| message.kind == ControlMessage::QUEUED) {
                socket.send(ControlMessage::new(ControlMessage::QUEUED, 0));
            }
        }
        None
    }

    /// Stops holding a request that has no answer yet. The caller answers it, or drops it to reject it.
    pub fn take_unanswered(&mut self, queues: &mut AcceptQueues, key: Key) -> Option<Request> {
        self.held.get(&key).filter(|held| matches!(held, HeldId::Queued { .. }))?;
        let HeldId::Queued { listener, request } = self.held.remove(&key)? else { return None };
        event_loop::set_timer(key, None);
        queues.finish_request(listener);
        Some(*request)
    }

    /// If `key` is a worker's connection, tells the worker that it is established.
    pub fn relay_established(&mut self, key: Key) {
        if let Some(&HeldId::Accepted { control_socket, .. }) = self.held.get(&key) {
            self.send(control_socket, ControlMessage::new(ControlMessage::ESTABLISHED, key));
        }
    }

    /// If `key` is an id that is held for the workers, destroys it and tells the worker that has its connection.
    pub fn relay_end(&mut self, queues: &mut AcceptQueues, key: Key) {
        self.take_unanswered(queues, key);
        if let Some(HeldId::Accepted { control_socket, .. }) = self.held.remove(&key) {
            self.send(control_socket, ControlMessage::new(ControlMessage::END, key));
        }
    }

    fn handle_worker_message(
        &mut self,
        queues: &mut AcceptQueues,
        control_socket: Key,
        message: ControlMessage,
    ) {
        let key = message.request;
        let request = self.take_unanswered(queues, key);
        if message.kind != ControlMessage::ACCEPT {
            self.held.remove(&key);
            return;
        }
        let granted = if message.is_sdp == 0 { Protocol::Rsocket } else { Protocol::Sdp }.parameters();
        let hello = &message.hello[..HELLO_ACK_LEN.min(message.hello_len.into())];
        if let Some(Ok(id)) = request.map(|request| request.accept(message.queue_pair, &granted, hello)) {
            self.held.insert(key, HeldId::Accepted { control_socket, id });
        } else {
            self.send(control_socket, ControlMessage::new(ControlMessage::END, key));
        }
    }

    /// Takes the control sockets that new workers have sent.
    pub fn register_workers(&mut self, queues: &mut AcceptQueues, is_ready: impl Fn(RawFd) -> bool) {
        for (&listener, queue) in &mut queues.0 {
            while let Some(sockets) =
                queue.owner_sockets().filter(|sockets| is_ready(sockets.registrations.fd()))
                && let Ok((_, port)) = sockets.registrations.receive::<u8>()
            {
                if let Some(port) = port {
                    self.add_control_socket(port, listener, true);
                }
                // No worker can use a connection that was answered before the fork.
                if !queue.is_used {
                    queue.reset_ready();
                }
            }
        }
    }

    pub fn ids(&mut self) -> impl Iterator<Item = &mut Id> {
        self.held.values_mut().filter_map(|held| match held {
            HeldId::Queued { request, .. } => request.id_mut(),
            HeldId::Accepted { id, .. } => Some(id),
        })
    }
}

// A worker's side.
impl Prefork {
    pub fn has_control_socket(&self, control_socket: Key) -> bool {
        self.control_sockets.contains_key(&control_socket)
    }

    /// Has the owner send the reply for `connection`, which this process knows as `key`.
    pub fn accept_through_owner(&mut self, id: RemoteId, key: Key, connection: &Connection) {
        let Some(socket) = self.control_sockets.get_mut(&id.control_socket) else { return };
        let mut message = ControlMessage {
            queue_pair: connection.queue_pair_number,
            is_sdp: (connection.protocol() == Protocol::Sdp).into(),
            hello_len: connection.hello.len() as u16,
            ..ControlMessage::new(ControlMessage::ACCEPT, id.request)
        };
        message.hello[..connection.hello.len()].copy_from_slice(&connection.hello);
        socket.send(message);
        socket.connections.insert(id.request, key);
    }

    /// Has the owner destroy an id, which rejects its request or disconnects its connection.
    pub fn destroy_remote_id(&mut self, queues: &AcceptQueues, id: RemoteId) {
        if let Some(socket) = self.control_sockets.get_mut(&id.control_socket) {
            socket.connections.remove(&id.request);
            socket.send(ControlMessage::new(ControlMessage::END, id.request));
            self.close_unused_control_sockets(queues);
        }
    }

    /// A worker needs its control socket while it has the listener, or any connection from it.
    fn close_unused_control_sockets(&mut self, queues: &AcceptQueues) {
        self.control_sockets.retain(|_, socket| {
            socket.leads_to_worker
                || !socket.connections.is_empty()
                || queues.0.contains_key(&socket.listener)
        });
    }
}

// Both sides.
impl Prefork {
    pub fn is_idle(&self) -> bool {
        self.control_sockets.is_empty()
    }

    pub fn add_control_socket(&mut self, port: Port, listener: Key, leads_to_worker: bool) -> Key {
        let key = Owner::Native.new_key();
        let socket = ControlSocket {
            port,
            listener,
            leads_to_worker,
            unsent: VecDeque::new(),
            connections: BTreeMap::new(),
        };
        self.control_sockets.insert(key, socket);
        key
    }

    fn send(&mut self, control_socket: Key, message: ControlMessage) {
        if let Some(socket) = self.control_sockets.get_mut(&control_socket) {
            socket.send(message);
        }
    }

    /// Lists the descriptors that the progress thread must sleep on.
    pub fn watch(&self, queues: &AcceptQueues, watch: &mut PollSet) {
        for queue in queues.0.values() {
            if let Some(sockets) = queue.owner_sockets() {
                watch.push(kernel::interest(sockets.registrations.fd(), POLLIN));
                if queue.is_closed {
                    // This hangs up when the last child has closed the listener too.
                    watch.push(kernel::interest(sockets.requests.fd(), 0));
                }
            }
        }
        for socket in self.control_sockets.values() {
            let events = if socket.unsent.is_empty() { POLLIN } else { POLLIN | POLLOUT };
            watch.push(kernel::interest(socket.port.fd(), events));
        }
    }

    pub fn ready_control_sockets(&self, is_ready: impl Fn(RawFd) -> bool) -> Vec<Key> {
        self.control_sockets
            .iter()
            .filter(|(_, socket)| is_ready(socket.port.fd()))
            .map(|(key, _)| *key)
            .collect()
    }

    /// Handles the messages on a control socket, until it has no more or one concerns a connection of this process.
    pub fn read_control_socket(&mut self, queues: &mut AcceptQueues, key: Key) -> Option<RelayedEvent> {
        loop {
            let socket = self.control_sockets.get_mut(&key)?;
            socket.flush();
            let message = match socket.port.receive::<ControlMessage>() {
                Ok((message, _)) => message,
                Err(Errno::AGAIN) => return None,
                Err(_) => return self.handle_exit(queues, key),
            };
            match (message.kind, socket.connections.get(&message.request)) {
                _ if socket.leads_to_worker => self.handle_worker_message(queues, key, message),
                (ControlMessage::ESTABLISHED, Some(&own)) => return Some(RelayedEvent::Established(own)),
                (ControlMessage::END, Some(&own)) => return Some(RelayedEvent::Ended(vec![own])),
                (ControlMessage::QUEUED, _) => {
                    if let Some(queue) = queues.get(socket.listener) {
                        queue.listener.announce_queued();
                    }
                }
                _ => {}
            }
        }
    }

    /// The process at the other end has exited, and taken its half of each connection with it.
    fn handle_exit(&mut self, queues: &mut AcceptQueues, key: Key) -> Option<RelayedEvent> {
        let socket = self.control_sockets.remove(&key)?;
        self.held.retain(
            |_, held| !matches!(held, HeldId::Accepted { control_socket, .. } if *control_socket == key),
        );
        if let Some(queue) = queues.get(socket.listener)
            && matches!(queue.role, Role::Worker { control_socket, .. } if control_socket == key)
        {
            queue.role = Role::Searching { pause: Duration::ZERO };
            let delay = if queue.is_used { WORKER_DELAY } else { Duration::ZERO };
            event_loop::set_timer(socket.listener, Some(Instant::now() + delay));
        }
        Some(RelayedEvent::Ended(socket.connections.into_values().collect()))
    }

    /// Removes a listener's accept queue, and rejects the requests that it had put in the shared queue.
    pub fn remove_listener(&mut self, queues: &mut AcceptQueues, key: Key) {
        queues.0.remove(&key);
        event_loop::set_timer(key, None);
        self.held.retain(|_, held| !matches!(held, HeldId::Queued { listener, .. } if *listener == key));
        self.close_unused_control_sockets(queues);
    }

    /// Frees the ports that were kept for children which have since closed them.
    pub fn remove_deserted_listeners(&mut self, queues: &mut AcceptQueues) {
        while let Some((&key, _)) = queues.0.iter().find(|(_, queue)| queue.is_deserted()) {
            self.remove_listener(queues, key);
        }
    }
}
