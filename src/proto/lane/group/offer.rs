//! How a connection takes a slot in a group, and how the slot comes to be free again.
//!
//! The client writes an *offer* into the header of one of its own slots, and the server that has the other end *claims*
//! it. One word settles every race between the two:
//!
//! ```text
//!   offered --the server claims--> claimed --each end leaves--> free
//!       '--the client leaves--> free
//! ```
//!
//! The word also holds the offer's generation, so that a server cannot claim a later use of the slot by mistake.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use zerocopy::{FromZeros, IntoBytes};

use crate::proto::lane::chain::{End, HEADER_LEN, Header, OFFER, Side};
use crate::proto::lane::handshake::Pair;
use crate::proto::lane::shared::Shared;

const STATE: usize = OFFER;
const CLIENT_COOKIE: usize = OFFER + 8;
/// This is 0 until the server has claimed the slot. The kernel gives no socket that cookie.
const SERVER_COOKIE: usize = OFFER + 16;
const ADDRESSES: usize = OFFER + 24;

const OFFERED: u64 = 1;
const CLAIMED: u64 = 2;
const CLIENT_LEFT: u64 = 4;
const SERVER_LEFT: u64 = 8;
const GENERATION_SHIFT: u32 = 8;

/// The connection that an offer is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    pub pair: Pair,
    /// The kernel's number for the client's socket. Unlike the addresses, it is never used again.
    pub cookie: u64,
}

/// One use of a slot, from its offer until both ends have left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tenancy {
    /// Where the slot's header begins.
    pub header: usize,
    pub generation: u64,
}

impl Tenancy {
    fn state(self, flags: u64) -> u64 {
        self.generation << GENERATION_SHIFT | flags
    }

    /// Clears the header of a free slot, and writes an offer into it. The client is on this `side` of the group.
    pub fn offer<S: Shared>(self, memory: &S, side: Side, offer: &Offer) {
        for word in (self.header..self.header + HEADER_LEN).step_by(size_of::<u64>()) {
            memory.store(word, 0, Relaxed);
        }
        memory.store(self.header + CLIENT_COOKIE, offer.cookie, Relaxed);
        memory.write(self.header + ADDRESSES, offer.pair.as_bytes());
        End::announce(memory, Header::new(self.header, side));
        memory.store(self.header + STATE, self.state(OFFERED), Release);
    }

    /// Reads the offer that stands in a header. The client may be replacing it meanwhile, and then a claim will fail.
    pub fn read(memory: &impl Shared, header: usize) -> Option<(Self, Offer)> {
        let state = memory.load(header + STATE, Acquire);
        let tenancy = Self { header, generation: state >> GENERATION_SHIFT };
        let mut offer =
            Offer { pair: Pair::new_zeroed(), cookie: memory.load(header + CLIENT_COOKIE, Relaxed) };
        memory.read(header + ADDRESSES, offer.pair.as_mut_bytes());
        (state == tenancy.state(OFFERED)).then_some((tenancy, offer))
    }

    pub fn is_offered(self, memory: &impl Shared) -> bool {
        memory.load(self.header + STATE, Relaxed) == self.state(OFFERED)
    }

    /// Takes the slot for the server's socket that has this cookie. False if the offer no longer stands.
    #[must_use]
    pub fn claim(self, memory: &impl Shared, cookie: u64) -> bool {
        let is_claimed = memory.replace(self.header + STATE, self.state(OFFERED), self.state(CLAIMED));
        if is_claimed {
            memory.store(self.header + SERVER_COOKIE, cookie, Release);
        }
        is_claimed
    }

    /// The cookie of the socket for which the server has claimed the slot, if it has.
    pub fn answer(self, memory: &impl Shared) -> Option<u64> {
        Some(memory.load(self.header + SERVER_COOKIE, Acquire)).filter(|cookie| *cookie != 0)
    }

    /// Takes back an offer. If it is too late for that, this returns false and the client must [`Self::leave`].
    #[must_use]
    pub fn withdraw(self, memory: &impl Shared) -> bool {
        memory.replace(self.header + STATE, self.state(OFFERED), self.state(CLIENT_LEFT))
    }

    /// This end will touch neither the header nor the peer's blocks again.
    pub fn leave(self, memory: &impl Shared, is_client: bool) {
        memory.set_bits(self.header + STATE, if is_client { CLIENT_LEFT } else { SERVER_LEFT });
    }

    /// Whether the other end of a claimed slot has left. A client that uses the slot again has done so.
    pub fn has_peer_left(self, memory: &impl Shared, is_client: bool) -> bool {
        let state = memory.load(self.header + STATE, Acquire);
        state >> GENERATION_SHIFT != self.generation
            || state & if is_client { SERVER_LEFT } else { CLIENT_LEFT } != 0
    }
}
