//! What shows that the process at the other end of a rendezvous may share memory with this one.
//!
//! Usually the kernel does: it names that process's user as the owner of the connection's other end. Where it cannot,
//! the two prove the site key, and each connection then has to pass a challenge.

use super::place::Binding;
use crate::config::site_key;
use crate::proto::lane::chain::Side;
use crate::proto::lane::handshake::{Ends, Pair};
use crate::proto::lane::key_exchange::{Exchange, KeyMessage};
use crate::status::{FallbackCause, Reason};
use crate::sys::netlink::Netlink;
use crate::sys::packet::{Credentials, Port};
use crate::sys::process::{self, PerProcess};
use crate::sys::{self, Errno, tcp};

/// How a connection's two ends can find and check each other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Owner,
    /// They see the same addresses, but this end needs the key, for the reason given.
    Key(Reason),
    /// The other end is in another network namespace, or behind NAT.
    ClientPort,
}

impl Method {
    pub fn of(ends: &Ends) -> Result<Self, Reason> {
        let owners = Netlink::socket_diagnostics().map(|diagnostics| {
            [(ends.local, ends.peer), (ends.peer, ends.local)]
                .map(|(local, peer)| tcp::identify(&diagnostics, local, peer).map(|identity| identity.user))
        });
        let method = match owners {
            Err(errno @ (Errno::MFILE | Errno::NFILE)) => return Err(errno.into()),
            Ok([Ok(_), Err(Errno::NOENT)]) => Self::ClientPort,
            Ok([Ok(own), _]) if own != rustix::process::geteuid().as_raw() => {
                Self::Key(Reason::Exposed(FallbackCause::Credentials))
            }
            Ok([Ok(_), Ok(theirs)]) if !process::is_mapped_user(theirs) => Self::Key(Reason::UnmappedUser),
            Ok([Ok(_), _]) => Self::Owner,
            _ if ends.is_surely_local() => Self::Key(Reason::NoSocketDiagnostics),
            _ => Self::ClientPort,
        };
        match method {
            Self::Key(reason) if site_key().is_none() => Err(reason),
            Self::ClientPort if site_key().is_none() => Err(Reason::NoKey),
            method => Ok(method),
        }
    }
}

/// The process at the other end, once it has passed its check.
#[derive(Clone, Copy)]
pub struct Peer {
    pub credentials: Credentials,
    /// The name under which the connection is offered, if the peer has only proved the key.
    pub connection_name: Option<Pair>,
}

/// Asks the kernel whether the user at the other end of `port` owns the far end of the TCP connection.
pub fn check_owner(port: &Port, Ends { local, peer, .. }: Ends) -> Result<Peer, Reason> {
    let credentials = port.credentials()?;
    match tcp::owner(peer, local) {
        Ok(owner) if owner == credentials.user && process::is_mapped_user(owner) => {
            Ok(Peer { credentials, connection_name: None })
        }
        Ok(_) => Err(Reason::FailedProof),
        Err(errno @ (Errno::MFILE | Errno::NFILE)) => Err(errno.into()),
        Err(_) => Err(Reason::PeerHasNoRsock),
    }
}

struct ProcessName([u8; 4]);

impl Default for ProcessName {
    fn default() -> Self {
        Self(sys::random().unwrap_or_default())
    }
}

static OWN_NAME: PerProcess<ProcessName> = PerProcess::new();

/// An exchange of proofs that is under way.
pub struct KeyProof {
    pub port: Port,
    pub side: Side,
    binding: Binding,
    own: KeyMessage,
    has_sent_proof: bool,
}

impl KeyProof {
    pub fn start(side: Side, (port, binding): (Port, Binding)) -> sys::Result<Self> {
        let own = KeyMessage::new(OWN_NAME.get().0, sys::random()?);
        if side == Side::Guest {
            port.send(&own, None)?;
        }
        Ok(Self { port, side, binding, own, has_sent_proof: false })
    }

    /// Acts on the peer's next message. EAGAIN until the exchange is over, and EKEYREJECTED if it has failed.
    pub fn advance(&mut self) -> sys::Result<Peer> {
        let (theirs, _) = self.port.receive_fds::<KeyMessage>()?;
        let key = site_key().ok_or(Errno::NOKEY)?.bytes();
        let exchange = Exchange { side: self.side, own: self.own, theirs, key, binding: &self.binding };
        if self.side == Side::Host && !std::mem::replace(&mut self.has_sent_proof, true) {
            return self.port.send(&exchange.proved(), None).and(Err(Errno::AGAIN));
        }
        let is_proved = exchange.has_peer_proved();
        if self.side == Side::Guest {
            self.port.send(&if is_proved { exchange.proved() } else { self.own }, None)?;
        }
        // No socket has this owner, and no other process this id, so the group takes no connection without a challenge.
        let is_self = theirs.process == self.own.process;
        let process =
            if is_self { process::pid() as u32 } else { u32::from_be_bytes(theirs.process) | 1 << 31 };
        let credentials = Credentials { process, user: u32::MAX };
        let peer = Peer { credentials, connection_name: Some(exchange.connection_name()) };
        if is_proved { Ok(peer) } else { Err(Errno::KEYREJECTED) }
    }
}
