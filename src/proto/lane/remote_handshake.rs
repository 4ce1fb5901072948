//! How two processes on different hosts open the TCP connections of a link group, and prove that they have the site key.
//!
//! The program's TCP server dials, and its client listens. The listener speaks first, with a [`Greeting`], so that a
//! program that happens to listen on its own source port is sent nothing. A [`Request`] and a [`Reply`] follow.

use hmac::{Hmac, Mac};
use sha2::Sha256;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::handshake::Pair;
use super::obstacle::Obstacle;

const MAGIC: [u8; 6] = *b"rsock/";
const VERSION: u8 = b'2';

pub type Nonce = [u8; 16];
type Proof = [u8; 32];

/// A group has three connections, which all begin with this handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Control,
    /// It holds the dialler's last will.
    DiallersWill,
    ListenersWill,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Greeting {
    magic: [u8; 6],
    version: u8,
    newline: u8,
    /// A name for the listener's process and its kind of socket, by which the dialler knows that it has a group for that.
    pub process: Nonce,
    nonce: Nonce,
}

impl Greeting {
    pub fn new(process: Nonce, nonce: Nonce) -> Self {
        Self { magic: MAGIC, version: VERSION, newline: b'\n', process, nonce }
    }

    pub fn is_from_rsock(&self) -> bool {
        self.magic == MAGIC
    }

    pub fn has_our_version(&self) -> bool {
        self.version == VERSION
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Request {
    version: u8,
    purpose: u8,
    /// Why the dialler wants no group, if it has dialled only to say so.
    obstacle: u8,
    zero: u8,
    /// The program's connection, as the dialler sees it.
    pub pair: Pair,
    /// A random name for the group, which is the same on its three connections.
    pub group: Nonce,
    proof: Proof,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Reply {
    obstacle: u8,
    proof: Proof,
}

/// What an end knows of the key.
#[derive(Clone, Copy)]
pub struct Credentials<'a> {
    pub key: Option<&'a [u8]>,
    /// The peer is in a trusted subnet, and need prove nothing.
    pub trusts_peer: bool,
}

impl Credentials<'_> {
    /// The proof covers both ends' random values and the role of its maker, so it is of no use anywhere else.
    fn mac(&self, greeting: &Greeting, request: &Request, is_diallers: bool) -> Option<Hmac<Sha256>> {
        let mac = Hmac::new_from_slice(self.key?).ok()?.chain_update(greeting.as_bytes());
        let fields = &request.as_bytes()[..size_of::<Request>() - size_of::<Proof>()];
        Some(mac.chain_update(fields).chain_update([u8::from(is_diallers)]))
    }

    fn prove(&self, greeting: &Greeting, request: &Request, is_diallers: bool) -> Proof {
        self.mac(greeting, request, is_diallers).map_or([0; 32], |mac| mac.finalize().into_bytes().into())
    }

    fn check(&self, mac: Option<Hmac<Sha256>>, proof: &Proof) -> Result<(), Obstacle> {
        match mac {
            _ if self.trusts_peer => Ok(()),
            Some(mac) => mac.verify_slice(proof).map_err(|_| Obstacle::FAILED_PROOF),
            None => Err(Obstacle::NO_KEY),
        }
    }
}

impl Request {
    pub fn new(
        greeting: &Greeting,
        (purpose, pair, group): (Purpose, Pair, Nonce),
        obstacle: Option<Obstacle>,
        credentials: Credentials<'_>,
    ) -> Self {
        let (purpose, obstacle) = (purpose as u8, Obstacle::code(obstacle));
        let unproved = Self { version: VERSION, purpose, obstacle, zero: 0, pair, group, proof: [0; 32] };
        Self { proof: credentials.prove(greeting, &unproved, true), ..unproved }
    }

    pub fn obstacle(&self) -> Option<Obstacle> {
        Obstacle::parse(self.obstacle)
    }

    /// The purpose of a request that the listener may grant.
    pub fn check(&self, greeting: &Greeting, credentials: Credentials<'_>) -> Result<Purpose, Obstacle> {
        let purposes = [Purpose::Control, Purpose::DiallersWill, Purpose::ListenersWill];
        let purpose = purposes.get(usize::from(self.purpose)).filter(|_| self.version == VERSION);
        let purpose = *purpose.ok_or(Obstacle::VERSION)?;
        credentials.check(credentials.mac(greeting, self, true), &self.proof).map(|()| purpose)
    }
}

impl Reply {
    pub fn granting(greeting: &Greeting, request: &Request, credentials: Credentials<'_>) -> Self {
        Self { obstacle: 0, proof: credentials.prove(greeting, request, false) }
    }

    pub fn declining(obstacle: Obstacle) -> Self {
        Self { obstacle: obstacle.0, proof: [0; 32] }
    }

    pub fn obstacle(&self) -> Option<Obstacle> {
        Obstacle::parse(self.obstacle)
    }

    pub fn check(
        &self,
        greeting: &Greeting,
        request: &Request,
        credentials: Credentials<'_>,
    ) -> Result<(), Obstacle> {
        credentials.check(credentials.mac(greeting, request, false), &self.proof)
    }
}
