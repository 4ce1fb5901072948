//! The interface between the address service and its sources of paths.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use super::{Address, Device, Failure, Port};
use crate::proto::route::Path;

/// A provider's own data for a device, a port or an endpoint. It is dropped when that closes: endpoints before their
/// port, and ports before their device. A running lookup keeps its endpoint's data alive.
pub type State = Arc<dyn Any + Send + Sync>;

/// One partition of an active port, and the addresses that it has.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Endpoint {
    /// Its device, with all its ports.
    pub device: Arc<Device>,
    /// Its port.
    pub port: Port,
    /// Its partition key.
    pub pkey: u16,
    /// IP addresses, and names from the address file.
    pub addresses: Vec<Address>,
    /// The provider that is asked last.
    pub provider: String,
}

impl Endpoint {
    /// Whether `address` is one of the endpoint's addresses, or its port's GID or LID.
    pub fn has(&self, address: &Address) -> bool {
        match address {
            Address::Gid(gid) => self.port.gid_index(gid).is_some(),
            Address::Lid(lid) => self.port.lid == *lid,
            _ => self.addresses.contains(address),
        }
    }
}

/// One question to a provider.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Lookup<'a> {
    /// Where the path starts.
    pub endpoint: &'a Endpoint,
    /// The source address, as the client or the routing table gave it.
    pub source: Option<&'a Address>,
    /// Where the path leads.
    pub destination: &'a Address,
    /// How long the provider may block. With zero it must not.
    pub timeout: Duration,
}

/// What a provider knows.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Found {
    /// The answer.
    Path(Path),
    /// Another name for the destination, about which the next provider is asked.
    Alias(Address),
}

/// A source of paths. The providers that serve a port are asked in turn, until one has a path or fails with
/// anything but [`Failure::NoData`]. Only `resolve` may block, or be called on several threads at once.
#[allow(unused_variables)]
pub trait Provider: Send + Sync {
    /// The provider's name, as listings of endpoints show it.
    fn name(&self) -> &str;

    /// Whether the provider can find paths from this port.
    fn serves(&self, port: &Port) -> bool;

    /// Called when the first port that the provider serves on this device becomes active.
    fn open_device(&self, device: &Device) -> State {
        Arc::new(())
    }

    /// Called when a port becomes active. A port is closed and opened again when its LID or its partitions change.
    fn open_port(&self, device: &State, port: &Port) -> State {
        Arc::new(())
    }

    /// Called before a partition gets its first address.
    fn open_endpoint(&self, port: &State, pkey: u16) -> State {
        Arc::new(())
    }

    /// Called when an endpoint gains an address.
    fn add_address(&self, endpoint: &State, address: &Address) {}

    /// Called when an endpoint loses an address. It loses all of them before it closes.
    fn remove_address(&self, endpoint: &State, address: &Address) {}

    /// Called when the subnet manager asks its clients to register again.
    fn handle_reregister(&self, port: &State) {}

    /// Finds a path.
    fn resolve(&self, endpoint: &State, lookup: &Lookup<'_>) -> Result<Found, Failure>;
}
