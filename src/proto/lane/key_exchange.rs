//! How two processes on one host prove the site key to each other, where the kernel cannot vouch for them.
//!
//! The guest sends a nonce, the host answers with its own and a proof, and the guest sends its proof. A proof covers
//! both nonces, its maker's role, and a *binding*: something that the two know of the socket between them. So a process
//! without the key cannot pass the messages on from one socket to another, and get at the memory that follows them.

use hmac::{Hmac, Mac};
use sha2::Sha256;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::chain::Side;
use super::handshake::{Address, Pair};

const PREFIX: [u8; 4] = *b"rkK\x02";

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct KeyMessage {
    prefix: [u8; 4],
    /// A random name for the sender's process, since its id means nothing in another namespace.
    pub process: [u8; 4],
    nonce: Address,
    /// It is zeros in the guest's first message, and in one that says that the other's proof has failed.
    proof: [u8; 32],
}

impl KeyMessage {
    pub fn new(process: [u8; 4], nonce: Address) -> Self {
        Self { prefix: PREFIX, process, nonce, proof: [0; 32] }
    }
}

/// What one end knows once it has had a message from the other.
pub struct Exchange<'a> {
    pub side: Side,
    pub own: KeyMessage,
    pub theirs: KeyMessage,
    pub key: &'a [u8],
    pub binding: &'a [u8],
}

impl Exchange<'_> {
    fn host_and_guest(&self) -> [&KeyMessage; 2] {
        if self.side == Side::Host { [&self.own, &self.theirs] } else { [&self.theirs, &self.own] }
    }

    fn mac(&self, maker: Side) -> Option<Hmac<Sha256>> {
        let mut mac = Hmac::new_from_slice(self.key).ok()?;
        for message in self.host_and_guest() {
            mac.update(KeyMessage { proof: [0; 32], ..*message }.as_bytes());
        }
        Some(mac.chain_update([maker as u8]).chain_update(self.binding))
    }

    /// This end's message with its proof.
    pub fn proved(&self) -> KeyMessage {
        let proof = self.mac(self.side).map_or([0; 32], |mac| mac.finalize().into_bytes().into());
        KeyMessage { proof, ..self.own }
    }

    pub fn has_peer_proved(&self) -> bool {
        let mac = self.mac(self.side.other()).filter(|_| self.theirs.prefix == PREFIX);
        mac.is_some_and(|mac| mac.verify_slice(&self.theirs.proof).is_ok())
    }

    /// The name under which the connection is offered. Its addresses would not do, since the two ends may see others.
    pub fn connection_name(&self) -> Pair {
        self.host_and_guest().map(|message| message.nonce)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_only_for_its_key_its_nonces_its_role_and_its_socket() {
        let (own, theirs) = (KeyMessage::new([1; 4], [2; 18]), KeyMessage::new([3; 4], [4; 18]));
        let host = Exchange { side: Side::Host, own, theirs, key: b"key", binding: b"socket" };
        let guest = || Exchange { side: Side::Guest, own: theirs, theirs: host.proved(), ..host };
        assert!(guest().has_peer_proved() && Exchange { theirs: guest().proved(), ..host }.has_peer_proved());
        assert_eq!(guest().connection_name(), host.connection_name());
        let reflected = KeyMessage { proof: host.proved().proof, ..theirs };
        let spoiled = [
            Exchange { key: b"other", ..guest() },
            Exchange { binding: b"other", ..guest() },
            Exchange { own: KeyMessage::new([3; 4], [5; 18]), ..guest() },
            Exchange { theirs: reflected, ..host },
        ];
        assert!(!spoiled.iter().any(Exchange::has_peer_proved));
    }
}
