//! One try at a lane's connection: the TCP server's dial, or the TCP client's answer, with the proofs of both.

use std::net::SocketAddr;
use std::sync::Arc;

use zerocopy::IntoBytes;

use crate::cm::connector::{Connector, Progress};
use crate::cm::event_loop::{self, Key};
use crate::cm::request::Request;
use crate::config::{settings, site_key};
use crate::proto::lane::handshake::{Ends, Party, Proof, RdmaHandshake, Transcript};
use crate::proto::rsocket::HELLO_LEN;
use crate::rdma::setup::{self, Outgoing};
use crate::rdma::{Connection, Hello, Peer, Protocol, Take, Transport, Tuning};
use crate::resolve;
use crate::runtime::notify::{Events, Watcher};
use crate::status::Reason;
use crate::sys::rdmacm::{Event, Id, Parameters, PortSpace};
use crate::sys::{self, Errno};

/// The settings do not apply to lanes, because a lane's window and its mailbox count on the default sizes.
const TUNING: Tuning = Tuning::DEFAULT;
/// The retry count is one short of the most, which Soft-RoCE takes to mean for ever. A lane would rather dial again.
const DIAL_PARAMETERS: Parameters = Parameters { retry_count: 6, ..Parameters::NO_READS };
/// Dials share this source port. One that the kernel chose could be where a TCP client on this host needs to listen.
const DIAL_PORT: u16 = 65535;

pub enum Side {
    /// We are the TCP server, and the connection is not established yet.
    Dialling(Box<Outgoing>),
    /// We are the TCP client. We have sent our reply, and wait for the server's proof.
    Answered(Arc<Connection>),
}

pub struct Attempt {
    pub rendezvous: Key,
    pub side: Side,
    transcript: Transcript,
}

/// A request whose private data is that of a lane.
pub struct LaneRequest {
    request: Request,
    hello: Hello,
    handshake: RdmaHandshake,
}

impl LaneRequest {
    /// `None` rejects the request. `key` is what the connection's events will carry.
    pub fn new(event: Event, key: Key) -> Option<Self> {
        let request = Request::new(event, key).ok()?;
        let (hello, handshake, _) = parse(request.info.private_data())?;
        Some(Self { request, hello, handshake })
    }

    /// The TCP address of the server that the request claims to come from.
    pub fn server(&self) -> SocketAddr {
        SocketAddr::new(self.request.info.endpoints.peer().ip(), self.handshake.server_port.get())
    }
}

/// Splits private data into the stream's hello, the lane's handshake and what follows. A lane's request has the form of
/// a reply, whatever the address family.
fn parse(data: &[u8]) -> Option<(Hello, RdmaHandshake, &[u8])> {
    let (handshake, rest) = RdmaHandshake::parse(data.get(HELLO_LEN..)?)?;
    Some((Hello::of_reply(Protocol::Rsocket, data).ok()?, handshake, rest))
}

fn secret() -> Option<&'static [u8]> {
    site_key().map(|key| key.bytes())
}

fn new_transcript(ends: Ends, theirs: Party) -> sys::Result<Transcript> {
    Ok(Transcript { ends, mine: Party { nonce: sys::random()?, queue_pair: 0 }, theirs })
}

fn our_handshake(Transcript { ends, mine, .. }: &Transcript) -> RdmaHandshake {
    RdmaHandshake::new(if ends.is_client { ends.peer.port() } else { ends.local.port() }, mine.nonce)
}

fn is_accepted(transcript: &Transcript, proof: &Proof) -> bool {
    settings().trusts(transcript.ends.peer.ip()) || transcript.is_proved(secret(), proof)
}

/// Has the event loop look at an answered attempt whenever its connection changes, since the proof may have arrived.
struct ProofWatcher(Key);

impl Watcher for ProofWatcher {
    fn notify(self: Arc<Self>, _: Events) {
        event_loop::notify(self.0);
    }
}

impl Attempt {
    /// Starts to dial the TCP client. The events of the dial carry `key`.
    pub fn dial(key: Key, rendezvous: Key, ends: Ends) -> sys::Result<Self> {
        let transcript = new_transcript(ends, Party::default())?;
        let (mut id, mut source) = (event_loop::new_id(key, PortSpace::Ib)?, ends.local);
        id.set_reuse_address()?;
        let mut bind = |port| {
            source.set_port(port);
            id.bind(source)
        };
        bind(DIAL_PORT).or_else(|_| bind(0))?;
        let connector = Connector::start(id, ends.peer, resolve::preferred(ends.local, ends.peer))?;
        Ok(Self { rendezvous, side: Side::Dialling(Box::new(Outgoing::new(connector))), transcript })
    }

    /// Takes a dial one step further. Returns the connection once it is established, with our proof on its way.
    pub fn advance_dial(&mut self, event: Event) -> Result<Option<Arc<Connection>>, Reason> {
        let Side::Dialling(outgoing) = &mut self.side else { return Ok(None) };
        let (key, peer_queue_pair) = (event.key, event.queue_pair);
        match outgoing.connector.handle(event)? {
            Progress::Wait => Ok(None),
            Progress::Routed(endpoints) => {
                self.transcript.mine.queue_pair =
                    outgoing.create_connection(key, &endpoints, false, TUNING, Arc::default())?;
                outgoing.send_request(&DIAL_PARAMETERS, our_handshake(&self.transcript).as_bytes())?;
                Ok(None)
            }
            Progress::Replied(data) => {
                let (hello, handshake, rest) = parse(&data).ok_or(Reason::PeerHasNoRsock)?;
                self.transcript.theirs = Party { nonce: handshake.nonce, queue_pair: peer_queue_pair };
                if !rest.first_chunk().is_some_and(|proof| is_accepted(&self.transcript, proof)) {
                    return Err(Reason::FailedProof);
                }
                let connection = outgoing.establish(hello)?;
                let proof = self.transcript.proof(secret());
                if connection.send(&[&proof], 0) != proof.len() {
                    return Err(Errno::PROTO.into());
                }
                Ok(Some(connection))
            }
        }
    }

    /// Answers the TCP server's dial, with our proof in the reply. EINVAL if the server has given up meanwhile.
    pub fn answer(
        key: Key,
        rendezvous: Key,
        ends: Ends,
        LaneRequest { request, hello, handshake }: LaneRequest,
    ) -> sys::Result<(Self, Arc<Connection>, Id)> {
        let mut transcript =
            new_transcript(ends, Party { nonce: handshake.nonce, queue_pair: request.queue_pair })?;
        let connection = setup::prepare_answer(key, &request.info, hello, TUNING)?;
        connection.source().subscribe(Arc::new(ProofWatcher(key)));
        transcript.mine.queue_pair = connection.queue_pair_number;
        let after_hello = [our_handshake(&transcript).as_bytes(), &transcript.proof(secret())].concat();
        let id = setup::send_answer(request, &connection, &after_hello)?;
        Ok((Self { rendezvous, side: Side::Answered(connection.clone()), transcript }, connection, id))
    }

    /// Looks for the server's proof on a connection that we have answered. Returns the connection if the proof is good.
    pub fn check_proof(&self) -> Result<Option<Arc<Connection>>, Reason> {
        let Side::Answered(connection) = &self.side else { return Ok(None) };
        let (mut proof, status) = (Proof::default(), connection.status());
        if status.unread < proof.len() {
            // If the server has left, it most likely did not accept our proof.
            return if status.peer == Peer::Open { Ok(None) } else { Err(Reason::FailedProof) };
        }
        connection.read(&mut [&mut proof], 0, Take { copy: true, consume: true });
        if is_accepted(&self.transcript, &proof) {
            Ok(Some(connection.clone()))
        } else {
            Err(Reason::FailedProof)
        }
    }

    pub fn abandon(self) {
        match self.side {
            Side::Dialling(outgoing) => outgoing.abandon(),
            Side::Answered(connection) => connection.destroy_queue_pair(),
        }
    }
}
