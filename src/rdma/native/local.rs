//! The local address of a listener or a connection, with the options that matter when it is bound.

use std::net::SocketAddr;

use crate::cm::event_loop::{self, Key};
use crate::rdma::stream::Protocol;
use crate::sys::Result;
use crate::sys::rdmacm::Id;
use crate::sys::sockaddr::Family;

#[derive(Clone, Copy, Debug)]
pub struct Local {
    pub address: SocketAddr,
    pub reuse_address: bool,
    /// SO_REUSEPORT. The kernel's connection manager has no such thing, so this process's sockets share one id.
    pub shares_port: bool,
    pub v6_only: bool,
    pub type_of_service: u8,
    pub protocol: Protocol,
}

impl Local {
    /// Whether a socket with this address joins one that is bound to `other` already.
    pub(super) fn joins(&self, other: &Self) -> bool {
        self.shares_port
            && other.shares_port
            && (self.address, self.protocol) == (other.address, other.protocol)
    }

    /// Makes an id whose events carry `key`, and binds it to this address.
    pub(super) fn bind_new_id(&self, key: Key) -> Result<Id> {
        let mut id = event_loop::new_id(key, self.protocol.port_space())?;
        if self.reuse_address {
            id.set_reuse_address()?;
        }
        if Family::of(self.address) == Family::V6 {
            id.set_one_family(self.v6_only)?;
        }
        id.bind(self.address)?;
        Ok(id)
    }
}
